"""Keeps the tasks whose pass rate lies in a band, such as "above 0 and below 1"."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from rollout_farm.errors import ConfigError
from rollout_farm.forge.item_taskset import Dropped
from rollout_farm.forge.runner import Runner
from rollout_farm.forge.step import Step
from rollout_farm.forge.stored_runs import passes
from rollout_farm.trace.outcome import Outcome

_GROUP_SIZE = 8


@dataclass(frozen=True, slots=True)
class PassCount:
    """All the rollouts of one task, under every harness."""

    passes: int
    rollouts: int
    error: str | None
    """Why one of them has no score. Such a task has no pass rate, as the rest may not be a fair sample."""

    @property
    def pass_rate(self) -> float:
        return self.passes / self.rollouts


class PassRateStep(Step):
    min_pass_rate: float | None = Field(None, ge=0, le=1)
    """A task is kept only if its pass rate is at least this. By default any rate above 0 will do."""
    max_pass_rate: float | None = Field(None, ge=0, le=1)
    """A task is kept only if its pass rate is at most this. By default any rate below 1 will do."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.max_pass_rate is not None and (self.min_pass_rate or 0) > self.max_pass_rate:
            raise ValueError("min_pass_rate is above max_pass_rate")
        return self

    def check_pass_rate(self, count: PassCount) -> None:
        """Raises Dropped for a task outside the band."""
        rate, detail = count.pass_rate, f"{count.passes} of {count.rollouts} rollouts passed"
        if count.error is not None:
            raise Dropped("failed", count.error)
        if rate == 0 if self.min_pass_rate is None else rate < self.min_pass_rate:
            raise Dropped("too_hard" if rate else "never_solved", detail)
        if rate == 1 if self.max_pass_rate is None else rate > self.max_pass_rate:
            raise Dropped("too_easy" if rate < 1 else "always_solved", detail)

    def group_size(self, runner: Runner) -> int:
        """Raises ConfigError if no result of so many rollouts would lie in the band."""
        config = runner.config()
        size = config.run.group_size if "group_size" in config.run.model_fields_set else _GROUP_SIZE
        rollouts = size * len(config.harnesses)
        for passed in range(rollouts + 1):
            try:
                self.check_pass_rate(PassCount(passed, rollouts, None))
            except Dropped:
                continue
            return size
        raise ConfigError(f"no pass rate out of {rollouts} lies in the band; raise run.group_size, or widen the band")

    async def count_passes(self, runner: Runner, name: str, **sections: Any) -> dict[tuple[str, str], PassCount]:
        """Run the tasks, and count by taskset and task. A stopped run gives only the tasks that it finished."""
        size, config = self.group_size(runner), runner.config(**sections)
        run = await runner.run(name, run={"group_size": size}, **sections)
        tried: defaultdict[tuple[str, str], list[Outcome]] = defaultdict(list)
        for outcome in run.outcomes():
            if outcome.lead:
                tried[outcome.identity.taskset, outcome.identity.task_id].append(outcome)
        return {
            task: PassCount(
                sum(passes(each, config.run.pass_reward) for each in outcomes),
                len(outcomes),
                next((each.error or "it has no reward" for each in outcomes if each.reward is None), None),
            )
            for task, outcomes in tried.items()
            if len(outcomes) == size * len(config.of(task[0]).harnesses)
        }
