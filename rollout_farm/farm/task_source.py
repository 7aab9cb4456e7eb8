"""Where a driver's groups come from. Those of a run are the ones of its plan that it has yet to finish."""

import asyncio
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Protocol

import xxhash

from rollout_farm.config.config import Config
from rollout_farm.errors import RunError
from rollout_farm.farm.overlap import HeldOutTasks
from rollout_farm.farm.plan import Group, Mode, groups_of, mixed, split_group_id
from rollout_farm.farm.run_state import RunState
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
    streams = [
        (_passes(taskset, config.of(taskset.label), mode, run_state), taskset.weight) for taskset in config.tasksets
    ]
    return not_closed(mixed(streams), run_state)


def held_out_groups(config: Config, version: int, run_state: RunState) -> Iterator[Group]:
    streams = (_not_refused(each, config.of(each.label), 1, version, run_state) for each in config.held_out)
    return not_closed(itertools.chain.from_iterable(streams), run_state)


def _passes(taskset: Taskset, config: Config, mode: Mode, run_state: RunState) -> Iterator[Group]:
    run = config.run
    joined = _rounds_joined(taskset, config, run_state) if taskset.grows and mode == "serve" else {}
    # The check before the run cannot see the tasks that are yet to come.
    unchecked = mode == "serve" and (taskset.endless or any(each.grows for each in (taskset, *config.held_out)))
    for round in itertools.count() if mode == "serve" else [0]:
        held_out = HeldOutTasks(config) if unchecked and config.held_out else None
        for group in _not_set_aside(_not_refused(taskset, config, run.group_size, round, run_state), run_state):
            pair = split_group_id(group.id)[0]
            if round < joined.get(pair, 0) or (held_out and held_out.match(group.task)):
                continue
            begun = group.id in run_state.open_earlier or group.id in run_state.closed_earlier
            chance = max(0.5 ** run_state.equal_streaks[pair], _LEAST_CHANCE)
            if begun or chance == 1 or xxhash.xxh3_64_intdigest(group.id.encode(), run.seed) / 2**64 < chance:
                yield group


def _not_refused(taskset: Taskset, config: Config, size: int, round: int, run_state: RunState) -> Iterator[Group]:
    """A taskset that grows, or has no end, may refuse tasks that the check before the run did not see."""
    on_refused = partial(run_state.refuse, taskset.label)
    groups = groups_of(taskset, config.harnesses, size, config.run.seed, round, on_refused)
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
