"""Lets the later releases of verifiers and of Prime's SDK take what environments give the earlier ones."""

# mypy: disable-error-code="import-not-found"

import sys
from typing import Any

import verifiers as vf

from .messages import Json


def take_start_commands_as_text() -> None:
    """`SandboxEnv` gives a shell line, which the releases of Prime's SDK that verifiers 0.3.1 installs refuse."""
    try:
        from prime_sandboxes import CreateSandboxRequest, StartCommand
    except ImportError:
        return
    strict = CreateSandboxRequest.__init__

    def lenient(request: Any, **fields: Any) -> None:
        try:
            strict(request, **fields)
        except ValueError:
            if not isinstance(line := fields.get("start_command"), str):
                raise
            strict(request, **fields | {"start_command": StartCommand(executable="/bin/sh", args=["-c", line])})

    CreateSandboxRequest.__init__ = lenient  # type: ignore[method-assign,assignment]


class _OlderRow(dict[str, Any]):
    pass


def take_tasks_as_text() -> None:
    """Up to 0.1.11 a row's `task`, and its `info["task"]`, were free text. Later releases want a whole task there."""
    module: Any = sys.modules[vf.Environment.__module__]
    if not hasattr(module, "flatten_task_input"):
        return
    flatten, init_state = module.flatten_task_input, vf.Environment.init_state

    def lenient(row: Json) -> Any:
        try:
            return flatten(row)
        except (ValueError, TypeError):
            return _OlderRow(row)

    async def with_text(*args: Any, **kwargs: Any) -> Any:
        state = await init_state(*args, **kwargs)
        if isinstance(row := state["task"], _OlderRow) and "task" in row:
            state["task"] = row["task"]  # Which is also what reward functions get as `task`.
        return state

    module.flatten_task_input, vf.Environment.init_state = lenient, with_text
