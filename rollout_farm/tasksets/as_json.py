"""A task as plain JSON, in which a trainer sends a new one. The farm never unpickles what it is sent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from pydantic import BaseModel

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Message


def fields_of(task: Task | dict[str, Any]) -> dict[str, Any]:
    """Those that were set. Tuples and arrays become lists."""
    try:
        return dict(_plain(task, "task"))
    except RecursionError:
        raise ConfigError("a new task holds itself, or is nested too deeply for JSON") from None


def task_from(fields: Mapping[str, Any], kind: type[Task], folder: Path) -> Task:
    """A message's content may be given as one text."""
    if isinstance(prompt := fields.get("prompt"), list):
        try:
            fields = {**fields, "prompt": tuple(map(_message, prompt))}
        except msgspec.ValidationError as error:
            raise ConfigError(f"prompt has a message that cannot be read: {error}") from None
    return kind.parse(fields, folder)


def _message(value: Any) -> Message:
    if isinstance(value, dict):
        if unknown := sorted(value.keys() - {*Message.__struct_fields__}):
            raise msgspec.ValidationError(f"unknown key {unknown[0]!r}")
        if isinstance(text := value.get("content"), str):
            value = value | {"content": [{"type": "text", "text": text}] if text else []}
    return msgspec.convert(value, Message)


def _plain(value: Any, where: str) -> Any:
    match value:
        case _ if hasattr(value, "tolist"):
            return _plain(value.tolist(), where)
        case None | bool() | int() | float() | str():
            return value
        case Path():
            return str(value)
        case Message():
            return msgspec.json.decode(msgspec.json.encode(value))
        case BaseModel():
            given = (
                (name, field) for name, field in type(value).model_fields.items() if name in value.model_fields_set
            )
            return _plain({field.alias or name: getattr(value, name) for name, field in given}, where)
        case Mapping() if all(isinstance(key, str) for key in value):
            return {str(key): _plain(item, f"{where}.{key}") for key, item in value.items()}
        case list() | tuple():
            return [_plain(item, where) for item in value]
    raise ConfigError(f"{where} holds {value!r:.80}, which JSON would change; use texts, numbers, lists and text keys")
