"""The reference page of the config, made from its models."""

import json
from collections.abc import Collection, Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from rollout_farm.cli.schema import BASES, commands_sections, plugins
from rollout_farm.config.config import Config
from rollout_farm.config.taskset_run import TasksetRun
from rollout_farm.settings import Settings

_OPENING = """# Config reference

Every section and key. [Config](commands.md#config) says how a file is read. This page is made from the models' own
docstrings, by `python -m rollout_farm.cli.reference > docs/reference.md`."""


def page() -> str:
    return "\n\n".join((_OPENING, *_sections())) + "\n"


def _sections() -> Iterator[str]:
    shown: dict[type[Settings], str] = {}
    for name, field in Config.model_fields.items():
        for model in _models(field.annotation):
            holder = get_origin(field.annotation)
            heading = f"[[{name}]]" if holder is tuple else f"[{name}.NAME]" if holder is dict else f"[{name}]"
            if model in shown:
                yield f"## `{heading}`\n\n{Config.manual()[name]} The keys are those of {shown[model].lstrip('# ')}."
                continue
            yield from _section(f"## `{heading}`", model, (), shown, Config.manual()[name])
            if name == "tasksets":
                yield from _section("### `[tasksets.run]`", TasksetRun, (), shown)
            for group in (group for group, base in BASES.items() if base == model.__name__):
                for id, plugin in plugins(group):
                    if plugin.__module__.startswith("rollout_farm."):
                        yield from _section(f'### `id = "{id}"`', plugin, model.model_fields, shown)
    for name, model in commands_sections().items():
        yield from _section(f"## `[{name}]`", model, (), shown)


def _section(
    heading: str, model: type[Settings], inherited: Collection[str], shown: dict[type[Settings], str], about: str = ""
) -> Iterator[str]:
    shown[model] = heading
    yield heading
    if about:
        yield _cell(about)
    yield _table(model, inherited) or "It has no keys of its own."
    for name, field in model.model_fields.items():
        for inner in _models(field.annotation) if name not in inherited else ():
            if inner not in shown and inner.__name__ not in BASES.values():
                yield from _section(f"#### {inner.__name__}", inner, (), shown)


def _table(model: type[Settings], inherited: Collection[str]) -> str:
    fields = {field.alias or name: field for name, field in model.model_fields.items() if name not in inherited}
    manual = model.manual()
    listed = [(key, field) for key, field in fields.items() if key in manual]
    rows = [f"| `{key}` | {_default(field)} | {_meaning(field, manual[key])} |" for key, field in listed]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows]) if rows else ""


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default is None or isinstance(default, Settings) or default in ((), {}, [], ""):
        return ""
    text = json.dumps(to_jsonable_python(default))
    return _cell(f"`{text}`") if len(text) <= 40 else "built in"


def _meaning(field: FieldInfo, description: str) -> str:
    choices = [f"`{json.dumps(choice)}`" for choice in _choices(field.annotation)]
    tables = [model.__name__ for model in _models(field.annotation)]
    kind = (
        f"One of {', '.join(choices)}."
        if choices
        else f"Its keys are those of {' or '.join(tables)}."
        if tables
        else ""
    )
    return _cell(f"{description} {kind}")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in _choices(argument)]


def _models(annotation: Any) -> list[type[Settings]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models(argument)]


if __name__ == "__main__":
    print(page(), end="")
