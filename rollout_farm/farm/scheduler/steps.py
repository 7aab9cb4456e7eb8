"""Decides when a step is full and which groups it holds. It has no Ray, sockets or clock inside."""

import math
from collections import Counter
from dataclasses import dataclass

from rollout_farm.config.config import Config
from rollout_farm.store.events import Drop
from rollout_farm.store.steps import (
    StepPlan,
    has_equal_rewards,
    is_shardable,
    oldest_version,
    plan_step,
    with_advantages,
)
from rollout_farm.trace.outcome import Outcome


@dataclass(frozen=True, slots=True)
class _Waiting:
    """A whole group, and the last step that may take it."""

    outcomes: list[Outcome]
    deadline: float


class StepPlanner:
    """Steps take the groups in the order in which they became whole."""

    def __init__(self, config: Config, next_step: int) -> None:
        self.next_step, self._size = next_step, config.shards.groups_per_step
        self._shards, self._advantages, self._serve = config.shards, config.advantages, config.serve
        self.waiting: list[_Waiting] = []
        self.open_versions: Counter[int] = Counter()
        """How many groups under way began under each version."""
        self._deadlines: Counter[float] = Counter()
        """Of those that wait."""

    def add(self, outcomes: list[Outcome]) -> Drop | None:
        if not is_shardable(outcomes, self._shards.min_group_size):
            return "too_few"
        if self._serve.drop_equal_rewards and has_equal_rewards(outcomes):
            return "equal_rewards"
        self.waiting.append(waiting := _Waiting(outcomes, self._deadline(outcomes)))
        self._deadlines[waiting.deadline] += 1
        return None

    def expired(self) -> list[list[Outcome]]:
        """Take out the groups that are too stale for the next step."""
        if min(self._deadlines, default=math.inf) >= self.next_step:
            return []
        stale = [each.outcomes for each in self.waiting if each.deadline < self.next_step]
        self._keep([each for each in self.waiting if each.deadline >= self.next_step])
        return stale

    def cut(self, now: float, last: bool) -> tuple[StepPlan, list[list[Outcome]]] | None:
        """The next step and its groups, if it is due. Call `expired` first. With `last`, it need not be full."""
        if len(self.waiting) < (1 if last else self._size):
            return None
        self.waiting.sort(key=lambda each: each.deadline)
        groups = [each.outcomes for each in self.waiting[: self._size]]
        scored = [with_advantages(group, self._advantages.compute) for group in groups]
        plan = plan_step(self.next_step, scored, self._shards.ranks)
        self._keep(self.waiting[self._size :])
        self.next_step += 1
        return plan, groups

    def allow_spares(self, version: int, now: float) -> bool:
        """True at the moment when the next step may go without its last few groups."""
        return False

    def _deadline(self, outcomes: list[Outcome]) -> float:
        return math.inf

    def _keep(self, waiting: list[_Waiting]) -> None:
        self.waiting, self._deadlines = waiting, Counter(each.deadline for each in waiting)


class ServePlanner(StepPlanner):
    """Step N is trained on the weights of version N, so a group first sampled by version V has a deadline.

    It may go into steps up to V + max_staleness. Admission is paced so that every open group can meet its deadline,
    steps take the most urgent groups first, and a step waits a little for those that would otherwise miss it. So slow
    tasks are trained too. Where that pacing leaves a step waiting for its last few groups, spare ones are begun, and
    the first to end are taken.
    """

    def __init__(self, config: Config, next_step: int) -> None:
        super().__init__(config, next_step)
        self._full_since = self._awaited_since = self._overdue_at = math.inf
        self._spares = 0

    def has_room(self, version: int) -> bool:
        """Whether one more group, begun now, would still be fresh at the step where it is expected to land."""
        step = self.next_step + (len(self.waiting) + self._still_fresh() - self._spares) // self._size
        return step <= version + self._serve.max_staleness and step < (self._serve.steps or math.inf)

    def cut(self, now: float, last: bool) -> tuple[StepPlan, list[list[Outcome]]] | None:
        if len(self.waiting) < (1 if last else self._size):
            self._full_since = math.inf
            return None
        self._full_since = min(self._full_since, now)
        if not self._spares and now - self._full_since < self._serve.straggler_seconds and self._would_expire_some():
            return None
        self._full_since = self._awaited_since = self._overdue_at = math.inf
        self._spares = 0
        return super().cut(now, last)

    def allow_spares(self, version: int, now: float) -> bool:
        """That is when the trainer has waited for the last few groups as long as for the others."""
        if version < self.next_step or self._spares:
            return False
        missing, self._awaited_since = self._size - len(self.waiting), min(self._awaited_since, now)
        if not 0 < missing <= min(max(self._size // 4, 1), self._size - 1) or self._still_fresh() != missing:
            self._overdue_at = math.inf
        elif self._overdue_at == math.inf:
            self._overdue_at = now + max(self._serve.straggler_seconds, now - self._awaited_since)
        elif now >= self._overdue_at:
            self._spares = missing
        return bool(self._spares)

    def _deadline(self, outcomes: list[Outcome]) -> float:
        return (oldest_version(outcomes) or 0) + self._serve.max_staleness

    def _still_fresh(self) -> int:
        """How many groups under way some step could still take."""
        oldest = self.next_step - self._serve.max_staleness
        return sum(count for version, count in self.open_versions.items() if version >= oldest)

    def _would_expire_some(self) -> bool:
        """Whether closing this step would leave more groups than the steps up to their deadlines can hold."""
        size, staleness, whole, under_way = self._size, self._serve.max_staleness, 0, 0
        for deadline in sorted({*self._deadlines, *(version + staleness for version in self.open_versions)}):
            if deadline >= self.next_step:
                whole += self._deadlines[deadline]
                under_way += self.open_versions[int(deadline) - staleness]
                if max(whole - size, 0) + under_way > (deadline - self.next_step) * size:
                    return True
        return False
