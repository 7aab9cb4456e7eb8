"""Decides when a step is full and which groups it holds. It has no Ray, sockets or clock inside.

Step N is trained on the weights of version N, so a group first sampled by version V may go into steps up to
V + max_staleness: its deadline. Admission is paced so that every open group can meet its deadline, steps take the most
urgent groups first, and a step waits a little for those that would otherwise miss it. So slow tasks are trained too.
Where that pacing leaves a step waiting for its last few groups, spare ones are begun, and the first to end are taken.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from rollout_farm.config.sections import Serve, Shards
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.store.steps import (
    StepPlan,
    has_equal_rewards,
    is_shardable,
    oldest_version,
    plan_step,
    with_advantages,
)
from rollout_farm.trace.outcome import Outcome

Drop = Literal["too_few", "equal_rewards", "stale"]


@dataclass(frozen=True, slots=True)
class _Whole:
    outcomes: list[Outcome]
    deadline: float


class StepPlanner:
    def __init__(
        self, shards: Shards, advantages: Advantages, serve: Serve | None, drop_equal_rewards: bool, next_step: int = 0
    ) -> None:
        self.next_step, self._drop_equal_rewards = next_step, drop_equal_rewards
        self._shards, self._advantages, self._serve = shards, advantages, serve
        self.waiting: list[_Whole] = []
        self.open_versions: Counter[int] = Counter()
        """How many groups under way began under each version."""
        self._deadlines: Counter[float] = Counter()
        """Of those that wait."""
        self._full_since: float | None = None
        self._awaited_since = self._overdue_at = math.inf
        self._spares = 0

    def has_room(self, version: int) -> bool:
        """Whether one more group, begun now, would still be fresh at the step where it is expected to land."""
        if self._serve is None:
            return True
        step = self.next_step + (len(self.waiting) + self._savable() - self._spares) // self._shards.groups_per_step
        return step <= version + self._serve.max_staleness and step < (self._serve.steps or math.inf)

    def watch(self, version: int, now: float) -> bool:
        """Allow spare groups once the trainer has waited for the last few as long as for the others. True just then."""
        size, serve = self._shards.groups_per_step, self._serve
        if serve is None or version < self.next_step or self._spares:
            return False
        missing, self._awaited_since = size - len(self.waiting), min(self._awaited_since, now)
        if not 0 < missing <= min(max(size // 4, 1), size - 1) or self._savable() != missing:
            self._overdue_at = math.inf
        elif self._overdue_at == math.inf:
            self._overdue_at = now + max(serve.straggler_seconds, now - self._awaited_since)
        elif now >= self._overdue_at:
            self._spares = missing
        return bool(self._spares)

    def _savable(self) -> int:
        """The groups under way that some step could still take."""
        oldest = self.next_step - (self._serve.max_staleness if self._serve else 0)
        return sum(count for version, count in self.open_versions.items() if version >= oldest)

    def add(self, outcomes: list[Outcome]) -> Drop | None:
        if not is_shardable(outcomes, self._shards.min_group_size):
            return "too_few"
        if self._drop_equal_rewards and has_equal_rewards(outcomes):
            return "equal_rewards"
        deadline = (oldest_version(outcomes) or 0) + self._serve.max_staleness if self._serve else math.inf
        self.waiting.append(_Whole(outcomes, deadline))
        self._deadlines[deadline] += 1
        return None

    def expired(self) -> list[list[Outcome]]:
        """Take out the groups that are too stale for the next step."""
        if min(self._deadlines, default=math.inf) >= self.next_step:
            return []
        stale = [whole.outcomes for whole in self.waiting if whole.deadline < self.next_step]
        self._keep([whole for whole in self.waiting if whole.deadline >= self.next_step])
        return stale

    def cut(self, now: float, last: bool) -> tuple[StepPlan, list[list[Outcome]]] | None:
        """The next step and its groups, if it is due. Call `expired` first. With `last`, it need not be full."""
        size = self._shards.groups_per_step
        if len(self.waiting) < (1 if last else size):
            self._full_since = None
            return None
        if self._serve and not self._spares:
            self._full_since = now if self._full_since is None else self._full_since
            if now - self._full_since < self._serve.straggler_seconds and self._strands(self._serve.max_staleness):
                return None
        self.waiting.sort(key=lambda whole: whole.deadline)
        groups = [whole.outcomes for whole in self.waiting[:size]]
        scored = [with_advantages(group, self._advantages.compute) for group in groups]
        plan = plan_step(self.next_step, scored, self._shards.ranks)
        self._keep(self.waiting[size:])
        self._full_since, self._spares = None, 0
        self._awaited_since = self._overdue_at = math.inf
        self.next_step += 1
        return plan, groups

    def _keep(self, waiting: list[_Whole]) -> None:
        self.waiting, self._deadlines = waiting, Counter(whole.deadline for whole in waiting)

    def _strands(self, max_staleness: int) -> bool:
        """Whether closing this step would leave more groups than the steps up to their deadlines can hold."""
        size, whole, under_way = self._shards.groups_per_step, 0, 0
        for deadline in sorted({*self._deadlines, *(version + max_staleness for version in self.open_versions)}):
            if deadline >= self.next_step:
                whole += self._deadlines[deadline]
                under_way += self.open_versions[int(deadline) - max_staleness]
                if max(whole - size, 0) + under_way > (deadline - self.next_step) * size:
                    return True
        return False
