"""The base of every config section, and the folders that settings refer to."""

import ast
import difflib
import inspect
import os
import textwrap
from collections.abc import Collection, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    GetJsonSchemaHandler,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from rollout_farm.errors import ConfigError, describe


class Settings(BaseModel):
    """A frozen config section that refuses unknown keys. The docstring under a field is its manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    _refused: ClassVar[Collection[str]] = ()
    """Inherited keys that this class cannot honour. It refuses a value for one, and its manual leaves them out."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], folder: Path, where: str = "") -> Self:
        """Validate `values`, with paths relative to `folder`. `where` is the section's name in messages."""
        try:
            return cls.model_validate(values, context={"folder": folder})
        except ValidationError as error:
            raise ConfigError("; ".join(_explain(problem, where) for problem in error.errors())) from None
        except (OSError, OverflowError, RecursionError) as error:  # Such as from a name too long for a path.
            raise ConfigError(f"{where or 'a value'} cannot be used: {describe(error):.200}") from error

    @classmethod
    def manual(cls) -> dict[str, str]:
        """The docstrings of the fields, by key. Reading them as each class is made would slow every process's start."""
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, Settings)]
        docstrings = {name: text for base in bases for name, text in _docstrings(base).items()}
        fields = [(name, field) for name, field in cls.model_fields.items() if name not in cls._refused]
        return {field.alias or name: field.description or docstrings.get(name, "") for name, field in fields}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        for key in cls._refused:
            properties.pop(key, None)
        for key, text in cls.manual().items():
            if text and key in properties:
                properties[key]["description"] = text
        return schema

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_config.get("extra") == "forbid":
            known = sorted(field.alias or name for name, field in cls.model_fields.items())
            for key in values:
                if key not in known:
                    close = difflib.get_close_matches(str(key), known, n=1)
                    hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
                    raise ValueError(f"unknown key {key!r} ({hint})")
        return values

    @field_validator("*", mode="wrap")
    @classmethod
    def _true_is_no_number(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        validated = validate(value)
        if isinstance(value, bool) and type(validated) in (int, float):
            raise ValueError(f"input should be a number, not {value}")
        return validated


@cache
def _docstrings(cls: type) -> dict[str, str]:
    try:
        body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0].body  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError):  # It was typed at a prompt, say.
        return {}
    found = {}
    for pair in pairwise(body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = inspect.cleandoc(text)
    return found


def _explain(problem: Mapping[str, Any], where: str) -> str:
    key = ".".join(str(part) for part in (where, *problem["loc"]) if part != "")
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
    else:
        given = "" if {"env", "headers", "config"} & {*problem["loc"]} else f", not {problem['input']!r:.80}"  # A key?
        reason = f"{problem['msg'][0].lower()}{problem['msg'][1:]}{given}"
    return f"{key}: {reason}" if key else reason


def config_folder(info: ValidationInfo) -> Path:
    """Inside a validator: the folder that relative paths start from."""
    return Path((info.context or {}).get("folder", Path.cwd()))


def beside_config(path: Path, info: ValidationInfo) -> Path:
    try:
        return config_folder(info) / path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]!r} is nobody's home folder; did you mean '~/'?") from None


ConfigPath = Annotated[Path, AfterValidator(beside_config)]
"""A path that is relative to the config file."""


def cache_folder(name: str) -> Path:
    """This node's cache for `name`: installed agents, unpacked images, fetched tasks."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollout-farm"
    folder = Path(os.environ.get("ROLLOUT_FARM_CACHE") or default) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
