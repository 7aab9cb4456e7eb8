"""What came of calling one hook, in a form that can cross a pipe. Anything but a finite number is a failure."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isfinite
from numbers import Integral
from typing import Any

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.scoring import blame
from rollout_farm.tasksets.hooks import Hook, Score
from rollout_farm.tasksets.toolbox import clip
from rollout_farm.tracebacks import source_of


@dataclass(slots=True)
class HookResult:
    value: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    log: str = ""
    failure: Failure | None = None
    turns: dict[int, float] = field(default_factory=dict)


def failed(hook: Hook, what: str, log: str = "") -> HookResult:
    """In a way that the agent's work may have caused."""
    return HookResult(log=log, failure=Unexplained("grader", f"{hook.title} {what}"))


def not_run(hook: Hook, why: str, retry: bool) -> HookResult:
    return HookResult(failure=Failure("grader", f"{hook.title} {why}", retry))


def raised(hook: Hook, error: BaseException) -> HookResult:
    log = "" if isinstance(error, Failure) else clip("".join(traceback.format_exception(error)))
    return HookResult(log=log, failure=blame.of_exception("grader", error, hook.title, source_of(hook.function)))


def returned(hook: Hook, result: Any) -> HookResult:
    try:
        if hook.role.kind == "stop":
            return HookResult(float(bool(result)))
        if hook.role.kind == "metric":
            return HookResult(metrics=_numbers(result) if isinstance(result, Mapping) else {hook.name: _number(result)})
        if isinstance(result, Score):
            if not _are_turns(result.turns):
                return _unusable(hook, result, "`turns` is a dict by turn, counted from 1", "it returned no such turn")
            turns = {int(turn): _number(value) for turn, value in result.turns.items()}
            return HookResult(_number(result.value), _numbers(result.metrics), clip(str(result.log)), turns=turns)
        return HookResult(_number(result))
    except Exception:
        return _unusable(hook, result, "only finite numbers will do", "it returned no finite number")


def _unusable(hook: Hook, result: Any, rule: str, cause: str) -> HookResult:
    wrong = Unexplained("grader", f"{hook.title} returned {result!r:.200}, where {rule}")
    wrong.cause, wrong.traceback = f"{hook.title}: {cause}", wrong.message
    return HookResult(failure=wrong)


def _are_turns(turns: Any) -> bool:
    return isinstance(turns, Mapping) and all(isinstance(turn, Integral) and int(turn) >= 1 for turn in turns)


def _number(value: Any) -> float:
    if isinstance(value, str | bytes) or not isfinite(number := float(value)):
        raise ValueError(value)
    return number


def _numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    return {str(name): _number(value) for name, value in values.items()}
