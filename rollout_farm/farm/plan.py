"""The groups of a run, in an order that depends on the config alone."""

import random
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Literal, TypeVar

import xxhash

from rollout_farm.config.revisions import Revision
from rollout_farm.farm.origin import Origin
from rollout_farm.harnesses.base import Harness
from rollout_farm.store.events import Drop
from rollout_farm.store.requests import AcceptedGroup
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.source import iter_listed
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.trace.outcome import Outcome

if TYPE_CHECKING:
    from rollout_farm.proxy.client import ProxyClient

T = TypeVar("T")
Mode = Literal["eval", "generate", "serve"]
Regrade = Callable[["ProxyClient"], Awaitable[list[Outcome]]]
"""Gives a stored group's rollouts with new scores, or none to leave the group for the next command."""

# Tasks are shuffled this many at a time, so that a lazy taskset stays lazy.
_WINDOW = 1024
_NEW = "new"
_REQUESTED = re.compile(rf"\.(?P<new>{_NEW})?(?P<position>\d+)-(?P<step>\d+)$")


@dataclass(frozen=True, slots=True)
class Group:
    id: str
    taskset: str
    harness: str
    task: Task
    task_digest: str
    size: int
    stored: tuple[Outcome, ...] = ()
    """Its rollouts, if they have run already. Without `regrade` they are committed as they are."""
    regrade: Regrade | None = None
    trains: bool = True
    """Whether a step may take it."""
    dropped: Drop | None = None
    """Why an earlier run left it out of its steps, if that still holds. This run records the same."""
    step: int | None = None
    """The step that the trainer requested it for."""
    revision: Revision | None = None
    """The settings that all of its rollouts run under, in a run whose settings can change."""
    origin: Origin | None = None
    """Where all of its rollouts begin, if it is a fork's."""

    @property
    def rollout_ids(self) -> list[str]:
        return [each.identity.rollout_id for each in self.stored] or [f"{self.id}-{at}" for at in range(self.size)]


def rollout_seed(rollout_id: str, run_seed: int) -> int:
    return xxhash.xxh3_64_intdigest(rollout_id.encode(), run_seed) >> 1


def group_id(taskset: str, harness: str, task_id: str, round: int) -> str:
    """`round` counts the passes over a taskset, or is the version of the weights in a held-out evaluation."""
    return f"{xxhash.xxh3_64_hexdigest(repr((taskset, harness, task_id)).encode())}-{round}"


def split_group_id(id: str) -> tuple[str, int]:
    """What stays the same for a task under a harness, and the round."""
    pair, _, round = id.rpartition("-")
    return pair, int(round)


def requested_group_id(group: AcceptedGroup, step: int, is_new: bool) -> str:
    """Its round is its step. A task may be asked for twice in one, and the trainer may give two new ones one id."""
    pair, _ = split_group_id(group_id(group.taskset, group.harness, group.task_digest if is_new else group.task_id, 0))
    return f"{pair}.{_NEW * is_new}{group.position}-{step}"


def requested_step(id: str) -> int | None:
    """None for a group that the farm chose."""
    return int(found["step"]) if (found := _REQUESTED.search(id)) else None


def has_new_task(id: str) -> bool:
    """Whether the group's task came with a request, so that no taskset lists it."""
    return bool((found := _REQUESTED.search(id)) and found["new"])


def requested_position(id: str) -> int | None:
    return int(found["position"]) if (found := _REQUESTED.search(id)) else None


def groups_of(
    taskset: Taskset,
    harnesses: Sequence[Harness],
    size: int,
    seed: int,
    round: int = 0,
    on_refused: Callable[[Refused], None] = lambda _: None,
) -> Iterator[Group]:
    """One pass over a taskset."""
    tasks, order = iter_listed(taskset, seed), random.Random(f"{seed}/{round}")
    while window := list(islice(tasks, _WINDOW)):
        order.shuffle(window)
        for task in window:
            if isinstance(task, Refused):
                on_refused(task)
                continue
            digest = task.digest()
            for harness in tuple(harnesses):
                id = group_id(taskset.label, harness.label, task.id, round)
                yield Group(id, taskset.label, harness.label, task, digest, size)


def mixed(streams: Iterable[tuple[Iterator[T], float]]) -> Iterator[T]:
    """Takes from each stream in proportion to its weight, evenly spread, until all have ended."""
    due = {stream: [0.5 / weight, 1 / weight] for stream, weight in streams}
    while due:
        stream = min(due, key=lambda stream: due[stream][0])
        try:
            yield next(stream)
            due[stream][0] += due[stream][1]
        except StopIteration:
            del due[stream]
