"""Turns the arguments of `Feed.request` into a request that the farm can read."""

import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any

from rollout_farm.errors import ConfigError
from rollout_farm.store.requests import Request, RequestedTask


def request_of(step: Any, tasks: Any, taskset: Any, group_size: Any) -> Request:
    """A new task may also be a dict of its fields."""
    step = _whole(step, 0, "a step")
    size = None if group_size is None else _whole(group_size, 1, "group_size")
    if not (tasks := _listed(tasks, "tasks should be a list of ids or rf.Task objects")):
        raise ConfigError(f"the request for step {step} has no tasks")
    one_for_all = taskset is None or isinstance(taskset, str)
    names = [taskset] * len(tasks) if one_for_all else _listed(taskset, "taskset should be a name, or a list of names")
    if len(names) != len(tasks) or not all(name is None or isinstance(name, str) for name in names):
        raise ConfigError(f"taskset should be a name, or one name for each of the {len(tasks)} tasks")
    return Request(step, tuple(map(_requested, tasks, names)), size)


def _requested(task: Any, taskset: str | None) -> RequestedTask:
    from rollout_farm.tasksets.as_json import fields_of
    from rollout_farm.tasksets.task import Task

    taskset = None if taskset is None else str(taskset)
    if isinstance(task, str):
        return RequestedTask(str(task), taskset)
    if isinstance(task, Task):
        return RequestedTask(task.id, taskset, fields_of(task), type(task).__name__)
    if isinstance(task, dict) and isinstance(task.get("id"), str):
        return RequestedTask(task["id"], taskset, fields_of(task))
    raise ConfigError(f"a task is an id, which is a text, or a new task with such an id, not {task!r:.80}")


def _listed(values: Any, rule: str) -> list[Any]:
    """A set is refused, as its order would differ from rank to rank."""
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable) or hasattr(values, "prompt"):
        raise ConfigError(f"{rule}, not {values!r:.80}")
    return list(values)


def _whole(value: Any, least: int, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= operator.index(value) < 2**63:
        raise ConfigError(f"{what} is a whole number from {least}, not {value!r:.80}")
    return operator.index(value)
