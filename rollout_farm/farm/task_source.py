"""Where a driver's groups come from. Those of a run are the ones of its plan that it has yet to finish."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import xxhash

from rollout_farm.config.config import Config
from rollout_farm.errors import RunError
from rollout_farm.farm.overlap import HeldOutTasks
from rollout_farm.farm.plan import Group, Mode, groups_of, mixed, split_group_id
from rollout_farm.farm.run_state import RunState
from rollout_farm.harnesses.base import Harness
from rollout_farm.tasksets.base import Taskset

# Even a task that never varies is tried now and then: the model changes.
_LEAST_CHANCE = 0.1


class TaskSource(Protocol):
    @property
    def ended(self) -> bool:
        """Whether it has given its last group."""

    async def take(self, count: int) -> list[Group]:
        """The next groups, about `count` at most. One that has none for now is asked again at the next turn."""


class IteratorSource:
    """The iterator is advanced on a thread, so it may block."""

    def __init__(self, groups: Iterator[Group]) -> None:
        self._groups, self.ended = groups, False

    async def take(self, count: int) -> list[Group]:
        groups = await asyncio.to_thread(lambda: list(itertools.islice(self._groups, count)))
        self.ended = len(groups) < count
        return groups


def training_groups(config: Config, mode: Mode, run_state: RunState) -> Iterator[Group]:
    """Each taskset once, or for `serve` without end and mixed by weight. Advancing it runs users' code."""
    if mode == "serve":
        return _served(run_state)
    streams = []
    for taskset in config.tasksets:
        own = config.of(taskset.label)
        groups = _not_refused(taskset, own.harnesses, own.run.group_size, 0, config, run_state)
        streams.append((_not_set_aside(groups, run_state), taskset.weight))
    return not_closed(mixed(streams), run_state)


def held_out_groups(version: int, run_state: RunState) -> Iterator[Group]:
    revision = run_state.revision
    config = revision.config
    streams = (
        _not_refused(each, config.of(each.label).harnesses, 1, version, config, run_state) for each in config.held_out
    )
    groups = (replace(group, id=run_state.unused_id(group.id), revision=revision) for each in streams for group in each)
    return not_closed(groups, run_state)


def _served(run_state: RunState) -> Iterator[Group]:
    """Each group is drawn under the settings of that moment. A taskset keeps its place through every change."""
    streams: dict[str, Iterator[Group]] = {}
    harnesses: defaultdict[str, list[Harness]] = defaultdict(list)
    credit: defaultdict[str, float] = defaultdict(float)
    while True:
        revision = run_state.revision
        tasksets = revision.config.tasksets
        total = sum(each.weight for each in tasksets)
        for each in tasksets:
            credit[each.label] += each.weight / total
        taskset = max(tasksets, key=lambda each: credit[each.label])
        label, own = taskset.label, revision.config.of(taskset.label)
        credit[label] -= 1
        harnesses[label][:] = own.harnesses  # Its stream reads this list again for each task.
        if label not in streams:
            streams[label] = not_closed(_passes(taskset, harnesses[label], own, run_state), run_state)
        group = next(each for each in streams[label] if any(each.harness == h.label for h in own.harnesses))
        yield replace(group, size=own.run.group_size, revision=revision)


def _passes(taskset: Taskset, harnesses: Sequence[Harness], config: Config, run_state: RunState) -> Iterator[Group]:
    joined = _rounds_joined(taskset, config, run_state) if taskset.grows else {}
    # The check before the run cannot see the tasks that are yet to come.
    unchecked = taskset.endless or any(each.grows for each in (taskset, *config.held_out))
    have_begun: set[str] = set()
    for round in itertools.count():
        held_out = HeldOutTasks(config) if unchecked and config.held_out else None
        groups = _not_set_aside(_not_refused(taskset, harnesses, 1, round, config, run_state), run_state)
        for _, of_task in itertools.groupby(groups, lambda group: group.task.id):
            drawn = [
                (each, each.id in run_state.open_earlier or each.id in run_state.closed_earlier) for each in of_task
            ]
            have_begun.update(group.harness for group, begun in drawn if begun)
            for group, begun in drawn:
                pair = split_group_id(group.id)[0]
                # A harness that joined later is not owed what the others had done by then.
                is_late = group.harness not in have_begun and any(other for _, other in drawn)
                if is_late or round < joined.get(pair, 0) or (held_out and held_out.match(group.task)):
                    continue
                chance = max(0.5 ** run_state.equal_streaks[pair], _LEAST_CHANCE)
                if (
                    begun
                    or chance == 1
                    or xxhash.xxh3_64_intdigest(group.id.encode(), config.run.seed) / 2**64 < chance
                ):
                    yield group


def _not_refused(
    taskset: Taskset, harnesses: Sequence[Harness], size: int, round: int, config: Config, run_state: RunState
) -> Iterator[Group]:
    """A taskset that grows, or has no end, may refuse tasks that the check before the run did not see."""
    on_refused = partial(run_state.refuse, taskset.label)
    groups = groups_of(taskset, harnesses, size, config.run.seed, round, on_refused)
    return (group for group in groups if (group.taskset, group.task.id) not in run_state.refused)


def _rounds_joined(taskset: Taskset, config: Config, run_state: RunState) -> dict[str, int]:
    """The pass in which each task first ran, or else the latest. A resumed run owes it none of those before."""
    pairs = {split_group_id(group.id)[0] for group in groups_of(taskset, config.harnesses, 1, config.run.seed)}
    begun = map(split_group_id, (*run_state.closed_earlier, *run_state.open_earlier))
    latest_first = sorted(((pair, round) for pair, round in begun if pair in pairs), key=lambda each: -each[1])
    return dict.fromkeys(pairs, latest_first[0][1]) | dict(latest_first) if latest_first else {}


def _not_set_aside(groups: Iterator[Group], run_state: RunState) -> Iterator[Group]:
    any_left, broken = False, None
    for group in groups:
        if (key := (group.taskset, group.task.id)) in run_state.set_aside:
            broken = key
        else:
            any_left = True
            yield group
    if broken and not any_left:
        raise RunError(f"every task of {broken[0]} has been set aside; of {broken[1]!r}: {run_state.set_aside[broken]}")


def not_closed(groups: Iterator[Group], run_state: RunState) -> Iterator[Group]:
    for group in groups:
        if group.id in run_state.closed_earlier:
            run_state.closed_earlier.remove(group.id)
        else:
            yield group
