"""Decides when a step is full and which groups it holds. It has no Ray, sockets or clock inside."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rollout_farm.config.config import Config
from rollout_farm.farm.plan import Group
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

ConfigAt = Callable[[int], Config]
"""Gives the settings of a step."""

_ALLOWANCE_KEPT = 0.99
"""From one step to the next."""


@dataclass(frozen=True, slots=True)
class _Waiting:
    """A whole group."""

    outcomes: list[Outcome]
    version: int
    """Of the oldest weights that sampled it."""


class StepPlanner:
    """Steps take the groups in the order in which they became whole."""

    def __init__(self, config_at: ConfigAt, next_step: int) -> None:
        self.next_step, self._config_at, self._serve = next_step, config_at, config_at(next_step).serve
        self._last_with = dict.fromkeys((each.label for each in self._config.tasksets), self._config)
        """By taskset: the latest settings that had it, as its last groups may end after it has been removed."""
        self.waiting: list[_Waiting] = []
        self.open_versions: Counter[int] = Counter()
        """How many groups under way began under each version."""
        self.baselines: dict[str, float] = {}
        """The estimator's running means."""

    @property
    def _config(self) -> Config:
        return self._config_at(self.next_step)

    @property
    def size(self) -> int:
        return self._config.shards.groups_per_step

    def expect(self, groups: Sequence[Group]) -> None:
        """Take groups that are yet to begin."""

    def add(self, outcomes: list[Outcome]) -> Drop | None:
        if not is_shardable(outcomes, self._config.shards.min_group_size):
            return "too_few"
        if self._serve.drop_equal_rewards and has_equal_rewards(outcomes, self._serve.drop_equal_rewards):
            return "equal_rewards"
        self.waiting.append(_Waiting(outcomes, oldest_version(outcomes) or 0))
        return None

    def expired(self) -> list[list[Outcome]]:
        """Take out the groups that are too stale for the next step."""
        return []

    def cut(self, now: float, last: bool) -> tuple[StepPlan, list[list[Outcome]]] | None:
        """The next step and its groups, if it is due. Call `expired` first. With `last`, it need not be full."""
        if len(self.waiting) < (1 if last else self.size):
            return None
        taken, self.waiting = self.waiting[: self.size], self.waiting[self.size :]
        return self._plan([each.outcomes for each in taken])

    def allow_spares(self, version: int, now: float) -> bool:
        """True at the moment when the next step may go without its last few groups."""
        return False

    def _plan(self, groups: list[list[Outcome]]) -> tuple[StepPlan, list[list[Outcome]]]:
        config, scored = self._config, []
        self._last_with |= dict.fromkeys((each.label for each in config.tasksets), config)
        for group in groups:
            label = group[0].identity.taskset
            advantages = self._last_with.get(label, config).of(label).advantages
            scored.append(with_advantages(group, partial(advantages.compute, baselines=self.baselines)))
        plan = plan_step(self.next_step, scored, config.shards.ranks, self.baselines)
        self.next_step += 1
        return plan, groups


class RequestPlanner(StepPlanner):
    """A step holds the groups that were requested for it, in their order, whenever and however they end."""

    def __init__(self, config_at: ConfigAt, next_step: int) -> None:
        super().__init__(config_at, next_step)
        self._steps: dict[int, list[str]] = {}
        self._whole: dict[str, list[Outcome]] = {}

    def expect(self, groups: Sequence[Group]) -> None:
        """All the groups of a step come in one call."""
        for group in groups:
            assert group.step is not None
            self._steps.setdefault(group.step, []).append(group.id)

    def add(self, outcomes: list[Outcome]) -> Drop | None:
        self._whole[outcomes[0].identity.group_id] = outcomes
        return None

    def cut(self, now: float, last: bool) -> tuple[StepPlan, list[list[Outcome]]] | None:
        ids = self._steps.get(self.next_step)
        if not ids or len(self._whole) < len(ids) or not all(id in self._whole for id in reversed(ids)):
            return None
        return self._plan([self._whole.pop(id) for id in self._steps.pop(self.next_step)])


class ServePlanner(StepPlanner):
    """Step N is trained on the weights of version N. Groups begin a few steps ahead, and steps take the oldest first.

    By default a slow group lands in whichever step is next when it ends, and others are begun in its place meanwhile.
    Under `max_staleness`, a group first sampled by version V must go into a step up to V + max_staleness, and a step
    waits for those that would otherwise miss theirs. Either way no group is lost for being slow, unless the user has
    bounded that wait: then spare groups are begun, and the first to end are taken.
    """

    def __init__(self, config_at: ConfigAt, next_step: int) -> None:
        super().__init__(config_at, next_step)
        self._full_since = self._awaited_since = self._overdue_at = math.inf
        self._spares = 0
        self._versions: Counter[int] = Counter()
        """Of those that wait."""
        self._allowance = 0.0
        """For slow groups, on top of the steps ahead: about the most that have lately been under way at once.

        If it fell as soon as they ended, none would begin for a while, and the next slow ones would leave a gap.
        """

    @property
    def _patience(self) -> float:
        return math.inf if self._serve.straggler_seconds is None else self._serve.straggler_seconds

    def has_room(self, version: int) -> bool:
        """Whether one more group, begun now, is expected in a step that the run has and that is not too far ahead."""

        def step_after(under_way: int) -> int:
            return self.next_step + (len(self.waiting) + under_way - self._spares) // self.size

        usable = self._usable()
        self._allowance = max(self._allowance, usable - self._recent())
        if step_after(usable - round(self._allowance)) > version + self._serve.steps_ahead:
            return False
        return step_after(usable) < (self._serve.steps or math.inf)

    def add(self, outcomes: list[Outcome]) -> Drop | None:
        if not (drop := super().add(outcomes)):
            self._versions[self.waiting[-1].version] += 1
        return drop

    def expired(self) -> list[list[Outcome]]:
        if (bound := self._serve.max_staleness) is None or min(
            self._versions, default=math.inf
        ) + bound >= self.next_step:
            return []
        stale = [each.outcomes for each in self.waiting if each.version + bound < self.next_step]
        self.waiting = [each for each in self.waiting if each.version + bound >= self.next_step]
        self._versions = Counter(each.version for each in self.waiting)
        return stale

    def cut(self, now: float, last: bool) -> tuple[StepPlan, list[list[Outcome]]] | None:
        if len(self.waiting) < (1 if last else self.size):
            self._full_since = math.inf
            return None
        self._full_since = min(self._full_since, now)
        if not self._spares and now - self._full_since < self._patience and self._would_expire_some():
            return None
        self._full_since = self._awaited_since = self._overdue_at = math.inf
        self._spares, self._allowance = 0, self._allowance * _ALLOWANCE_KEPT
        self.waiting.sort(key=lambda each: each.version)
        self._versions = Counter(each.version for each in self.waiting[self.size :])
        return super().cut(now, last)

    def allow_spares(self, version: int, now: float) -> bool:
        """That is when the trainer has waited for the last few groups as long as for the others."""
        if version < self.next_step or self._spares or self._serve.straggler_seconds is None:
            return False
        missing, self._awaited_since = self.size - len(self.waiting), min(self._awaited_since, now)
        if not 0 < missing <= min(max(self.size // 4, 1), self.size - 1) or self._usable() != missing:
            self._overdue_at = math.inf
        elif self._overdue_at == math.inf:
            self._overdue_at = now + max(self._patience, now - self._awaited_since)
        elif now >= self._overdue_at:
            self._spares = missing
        return bool(self._spares)

    def _recent(self) -> int:
        """How many groups under way began few enough steps ago to be on time for the next."""
        oldest = self.next_step - self._serve.steps_ahead
        return sum(count for version, count in self.open_versions.items() if version >= oldest)

    def _usable(self) -> int:
        """How many groups under way some step could still take."""
        return self.open_versions.total() if self._serve.max_staleness is None else self._recent()

    def _would_expire_some(self) -> bool:
        """Whether closing this step would leave more groups than the steps up to their deadlines can hold."""
        if (bound := self._serve.max_staleness) is None:
            return False
        size, whole, under_way = self.size, 0, 0
        for version in sorted({*self._versions, *self.open_versions}):
            if (steps_left := version + bound - self.next_step) >= 0:
                whole += self._versions[version]
                under_way += self.open_versions[version]
                if under_way and max(whole - size, 0) + under_way > steps_left * size:
                    return True
        return False
