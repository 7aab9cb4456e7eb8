"""Decides when a step is full and which groups it holds. It has no Ray, sockets or clock inside.

Step N is trained on the weights of version N, so a group first sampled by version V may go into steps up to
V + max_staleness: its deadline. Admission is paced so that every open group can meet its deadline, steps take the most
urgent groups first, and a step waits a little for those that would otherwise miss it. So slow tasks are trained too.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rollout_farm.config.sections import Serve, Shards
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.store.steps import StepPlan, is_shardable, oldest_version, plan_step
from rollout_farm.trace.outcome import Outcome

Drop = Literal["too_few", "equal_rewards", "stale"]


@dataclass(frozen=True, slots=True)
class _Whole:
    outcomes: list[Outcome]
    deadline: float


class Batcher:
    def __init__(self, shards: Shards, advantages: Advantages, serve: Serve | None, next_step: int = 0) -> None:
        self.next_step = next_step
        self._shards, self._advantages, self._serve = shards, advantages, serve
        self.waiting: list[_Whole] = []
        self._full_since: float | None = None

    def has_room(self, open_groups: int, version: int) -> bool:
        """Whether one more group, begun now, would still be fresh at the step where it is expected to land."""
        if self._serve is None:
            return True
        step = self.next_step + (len(self.waiting) + open_groups) // self._shards.groups_per_step
        return step <= version + self._serve.max_staleness and step < (self._serve.steps or math.inf)

    def add(self, outcomes: list[Outcome]) -> Drop | None:
        if not is_shardable(outcomes, self._shards.min_group_size):
            return "too_few"
        deadline = math.inf
        if self._serve:
            if self._serve.drop_equal_rewards and len({outcome.reward for outcome in outcomes} - {None}) == 1:
                return "equal_rewards"
            deadline = (oldest_version(outcomes) or 0) + self._serve.max_staleness
        self.waiting.append(_Whole(outcomes, deadline))
        return None

    def expired(self) -> list[list[Outcome]]:
        """Take out the groups that are too stale for the next step."""
        stale = [whole.outcomes for whole in self.waiting if whole.deadline < self.next_step]
        self.waiting = [whole for whole in self.waiting if whole.deadline >= self.next_step]
        return stale

    def cut(self, open_versions: Iterable[int], now: float, last: bool) -> tuple[StepPlan, list[list[Outcome]]] | None:
        """The next step and its groups, if it is due. Call `expired` first. With `last`, it need not be full."""
        size = self._shards.groups_per_step
        if len(self.waiting) < (1 if last else size):
            self._full_since = None
            return None
        self.waiting.sort(key=lambda whole: whole.deadline)
        if self._serve:
            self._full_since = now if self._full_since is None else self._full_since
            left = [whole.deadline for whole in self.waiting[size:]]
            left += [version + self._serve.max_staleness for version in open_versions]
            if self._strands(left) and now - self._full_since < self._serve.straggler_seconds:
                return None
        groups = [whole.outcomes for whole in self.waiting[:size]]
        scored = [list(zip(group, self._advantages.compute(group), strict=True)) for group in groups]
        plan = plan_step(self.next_step, scored, self._shards.ranks)
        self.waiting, self._full_since = self.waiting[size:], None
        self.next_step += 1
        return plan, groups

    def _strands(self, deadlines: list[float]) -> bool:
        """Whether closing this step would leave more groups than the steps up to their deadlines can hold."""
        savable = sorted(deadline for deadline in deadlines if deadline >= self.next_step)
        first = self.next_step + 1
        return any(first + at // self._shards.groups_per_step > deadline for at, deadline in enumerate(savable))
