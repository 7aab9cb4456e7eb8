"""From a `[[tasksets]]` section to its tasks."""

import logging
import random
import re
import time
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping
from inspect import isabstract
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollout_farm.errors import ConfigError, counted, describe
from rollout_farm.plugins import load_plugin
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.listing import Listing
from rollout_farm.tasksets.rows.taskset import read_rows
from rollout_farm.tasksets.task import Refused, Task

# An endless taskset is checked for repeated ids among this many tasks, so that memory stays bounded.
_ENDLESS_IDS = 1_000_000
_ENDLESS_REFUSALS = 10_000
_SHOWN_CAUSES = 100
_PROGRESS_SECONDS = 3

_listings: dict[int, Listing] = {}
"""Of the shuffled tasksets that are alive, so that a command lists each once. They are not all hashable."""
_log = logging.getLogger(__name__)


def load_taskset(values: Mapping[str, Any], folder: Path, where: str) -> Taskset:
    name = values.get("id")
    if not name or not isinstance(name, str):
        raise ConfigError(f"{where}.id is required: the name of a taskset, or 'file.py:Class'")
    folder = folder.absolute()
    try:
        cls = load_plugin("tasksets", name, folder)
    except ConfigError as error:
        raise ConfigError(f"{where}.id: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Taskset)):
        raise ConfigError(f"{where}.id: {name!r} is not a subclass of rollout_farm.Taskset")
    if isabstract(cls):
        raise ConfigError(f"{where}.id: {name!r} must define {', '.join(sorted(cls.__abstractmethods__))}()")
    if "run" not in cls.model_fields:  # `Config` reads `[tasksets.run]`.
        values = {key: value for key, value in values.items() if key != "run"}
    try:
        return cls.parse(values, folder, where)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{where}: {name!r} could not be made: {_located(error)}") from error


def iter_tasks(taskset: Taskset, seed: int, may_be_empty: bool = False, any_order: bool = False) -> Iterator[Task]:
    """The tasks of a run, in order, without those that the taskset refuses."""
    return (task for task in iter_listed(taskset, seed, may_be_empty, any_order) if isinstance(task, Task))


def iter_listed(
    taskset: Taskset, seed: int, may_be_empty: bool = False, any_order: bool = False
) -> Iterator[Task | Refused]:
    """With the refused ones, which count towards `limit`: mending one must not change which others are taken.

    Without `shuffle`, none is made before it is asked for. `any_order` is for a caller that goes through all of them
    at once: it gets the same tasks, in the order that costs least.
    """
    if taskset.endless and taskset.shuffle:
        raise ConfigError(f"taskset {taskset.label!r} is endless, so it cannot be shuffled; remove `shuffle`")
    tasks = _only(taskset, taskset.only) if taskset.only else _checked(taskset, may_be_empty)
    if (any_order or taskset.shuffle) and not taskset.endless:
        tasks = _with_progress(taskset.label, tasks)
    if taskset.shuffle:
        tasks = _shuffled(taskset, tasks, seed, any_order and taskset.limit is None)
    any_usable, in_a_row = False, list[Refused]()
    for task in islice(tasks, taskset.limit):
        if isinstance(task, Task):
            any_usable = True
            in_a_row.clear()
        else:
            in_a_row.append(task)
            if taskset.endless and len(in_a_row) >= _ENDLESS_REFUSALS:
                raise none_usable(taskset.label, in_a_row)
        yield task
    if in_a_row and not any_usable:
        raise none_usable(taskset.label, in_a_row)


def _with_progress(label: str, tasks: Iterator[Task | Refused]) -> Iterator[Task | Refused]:
    said = time.monotonic()
    for count, task in enumerate(tasks, 1):
        if count % 1000 == 0 and time.monotonic() - said > _PROGRESS_SECONDS:
            said = time.monotonic()
            _log.warning("%s: %s tasks read so far", label, f"{count:,}")
        yield task


def _shuffled(
    taskset: Taskset, tasks: Iterator[Task | Refused], seed: int, any_order: bool
) -> Iterator[Task | Refused]:
    if listing := _listings.get(id(taskset)):
        yield from listing.in_order() if any_order else listing.shuffled(seed)
        return
    listing, any_task = Listing(), False
    for task in listing.fill(tasks):
        any_task = True
        if any_order:
            yield task
    if any_task and not taskset.grows:
        _listings[id(taskset)] = listing
        weakref.finalize(taskset, _listings.pop, id(taskset), None)
    if not any_order:
        yield from listing.shuffled(seed)


def none_usable(label: str, refusals: Iterable[Refused]) -> ConfigError:
    """It gives each cause once."""
    alike: dict[str, list[Refused]] = {}
    for refused in refusals:
        alike.setdefault(re.sub(r"\b(line|row|item) \d+", "", refused.cause), []).append(refused)
    lines = [
        f"task {first.id!r}: {first.cause}" + (f" ({counted(len(rest), 'more task')} likewise)" if rest else "")
        for first, *rest in islice(alike.values(), _SHOWN_CAUSES)
    ]
    return ConfigError(("\n  " if lines[1:] else " ").join([f"taskset {label!r} has no usable task:", *lines]))


def system_prompt(taskset: Taskset, task: Task) -> str | None:
    """The config's, else the task's, else the taskset's default. An empty one means none."""
    if "system_prompt" in taskset.model_fields_set or task.system_prompt is None:
        return taskset.system_prompt or None
    return task.system_prompt or None


def _only(taskset: Taskset, file: Path) -> Iterator[Task | Refused]:
    wanted = {str(row.require("id")).strip() for row in read_rows(file, ("id",))}
    if not wanted:
        raise ConfigError(f"taskset {taskset.label!r} has no tasks, as {file} names none")
    for task in islice(_checked(taskset), _ENDLESS_IDS if taskset.endless else None):
        if task.id in wanted:
            wanted.remove(task.id)
            yield task
            if not wanted:
                return
    raise ConfigError(f"{file} names the task {min(wanted)!r}, which the taskset {taskset.label!r} does not have")


def _checked(taskset: Taskset, may_be_empty: bool = False) -> Iterator[Task | Refused]:
    seen: set[str] = set()
    try:
        for number, task in enumerate(taskset.tasks(), 1):
            if not isinstance(task, (Task, Refused)):
                raise ConfigError(f"item {number} of tasks() is {task!r:.80}, not a rollout_farm.Task")
            if task.id in seen:
                raise ConfigError(f"two tasks have the id {task.id!r}; give each its own")
            if not taskset.endless or len(seen) < _ENDLESS_IDS:
                seen.add(task.id)
            yield task
    except ConfigError as error:
        raise ConfigError(f"taskset {taskset.label!r}: {error}") from error
    except (Exception, SystemExit) as error:
        raise ConfigError(f"taskset {taskset.label!r}: tasks() raised {_located(error)}") from error
    if not (seen or may_be_empty):
        raise ConfigError(f"taskset {taskset.label!r} has no tasks")


def _located(error: BaseException) -> str:
    """The exception in one line, with the last place that it passed in code other than a library's."""
    if isinstance(error, ValidationError):
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}".removeprefix(": ") for e in error.errors())
        text = f"an invalid {error.title} ({'; '.join(problems)})"
    else:
        text = describe(error)
    libraries = (str(Path(__file__).parents[1]), str(Path(random.__file__).parent), "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename:
            return f"{text} at {Path(frame.filename).name}, line {frame.lineno}"
    return text
