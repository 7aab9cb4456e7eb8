"""A run of a few chosen tasks through the real driver, which stays up until its caller has looked at it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.config.taskset_run import without_own
from rollout_farm.errors import RunError
from rollout_farm.farm.launch import launch
from rollout_farm.farm.plan import Group, Mode, group_id
from rollout_farm.farm.proxy_host import Engines
from rollout_farm.farm.report.progress import Progress, Reporter
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.policy import RunPolicy
from rollout_farm.farm.scheduler.steps import StepPlanner
from rollout_farm.store.events import Drop
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome

T = TypeVar("T")
_PENDING_SECONDS = 900
"""Time for a cloud to start a node."""
_LEFT_OUT = ("held_out", "metrics", "tree", "forge", "optimize")
_KEPT_OF_SERVE = ("first_step", "checkpoint")
_A_DAY = 86_400


class Interrupted(Exception):
    """A signal has stopped the rehearsal."""


def small_source(source: Source, config: Config, labels: Sequence[str], output: str) -> Source:
    """The config with only these tasksets, at its smallest: one try at one rollout, and a step for each group."""
    values = {key: value for key, value in source.values.items() if key not in _LEFT_OUT}
    sections = (*source.values.get("tasksets", ()), *source.values.get("held_out", ()))
    by_label = dict(zip(config.per_taskset, sections, strict=True))
    values["tasksets"] = without_own([by_label[label] for label in labels], ("group_size", "tree"))
    judges = zip(values.get("judges", ()), config.judges, strict=True)
    values["judges"] = [
        section | {"tasksets": own}
        for section, judge in judges
        if (own := [label for label in labels if judge in config.judges_of(label)])
    ]
    size = 2 if config.ranked_tasksets & set(labels) else 1
    values["run"] = values["run"] | {"output": output, "group_size": size, "attempts": 1, "max_failed": 1}
    values["shards"] = {"groups_per_step": 1, "min_group_size": 1}
    values["serve"] = {key: value for key, value in values.get("serve", {}).items() if key in _KEPT_OF_SERVE}
    values["serve"]["trainer_timeout"] = _A_DAY
    pending = min(config.workers.pending_timeout, _PENDING_SECONDS)
    values["workers"] = values.get("workers", {}) | {"pending_timeout": pending}
    return Source(values, source.folder)


class Rehearsal(RunPolicy):
    """The `OwnPlan` of launch.py. It is also the run's policy, task source and reporter."""

    def __init__(self, source: Source, mode: Mode, tasks: Mapping[str, Task], reporter: Reporter) -> None:
        self.config = Config.load(source)
        self.has_trainer = mode == "serve"
        planner = StepPlanner(lambda _: self.config, self.config.serve.first_step) if self.has_trainer else None
        super().__init__(self.config, planner)
        self.tasks = {label: [task] for label, task in tasks.items()}
        self.outcomes: list[Outcome] = []
        self.run_state = RunState(self.config, mode)
        self.news: list[str] = []
        self._source, self._mode, self._reporter = source, mode, reporter
        size = self.config.run.group_size
        self._groups = [
            Group(group_id(label, harness.label, task.id, 0), label, harness.label, task, task.digest(), size)
            for label, task in tasks.items()
            for harness in self.config.of(label).harnesses
        ]
        self._open = self._undecided = len(self._groups)
        self._fit_for_a_step = self._over = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving it ends the run in good order."""
        self._run = asyncio.create_task(launch(self._source, self._mode, self, plan=self))
        try:
            yield
        finally:
            self._over = True
            if self._open:
                self._run.cancel()
            await asyncio.wait([self._run])
        if not self._run.cancelled():
            self._run.result()

    async def wait(self, work: Awaitable[T]) -> T:
        """Raises the run's own error if that ends first."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self._run], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            if self._run.result()["budget_spent"]:
                raise RunError("the rehearsal has spent the config's [budget]")
            raise Interrupted
        finally:
            task.cancel()

    async def until(self, condition: Callable[[], object]) -> None:
        async def poll() -> None:
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.1)

        await self.wait(poll())

    async def rollouts(self) -> list[Outcome]:
        """Once all have ended."""
        await self.until(lambda: not self._open)
        return self.outcomes

    async def has_step(self) -> bool:
        """Once it is written. False if no group is fit for one."""
        await self.until(lambda: self._fit_for_a_step or not self._undecided)
        await self.until(
            lambda: not self._fit_for_a_step or self.run_state.steps_written > self.config.serve.first_step
        )
        return self._fit_for_a_step

    @property
    def engines(self) -> Engines:
        return self.run_state.engines

    # The rest is for the driver.

    @property
    def manifest(self) -> dict[str, Any]:
        return {}

    @property
    def policy(self) -> RunPolicy:
        return self

    async def begin(self, run_state: RunState) -> "_Groups":
        self.run_state = run_state
        for group in self._groups:
            run_state.tally.plan(group.taskset, group.harness, group.size)
        return _Groups(self._groups, lambda: self._over)

    def observe(self, group: list[Outcome]) -> None:
        self.outcomes += group
        self._open -= 1

    def accepted(self) -> None:
        self._fit_for_a_step = True

    def dropped(self, group: list[Outcome], reason: Drop) -> bool:
        self._undecided -= 1
        return True

    def say(self, news: str) -> None:
        if not news.startswith("warning: "):  # Those of the real config are findings, and ours are of no interest.
            self.news.append(news)
            self._reporter.say(news)

    def show(self, progress: Progress) -> None:
        self._reporter.show(progress)


class _Groups:
    def __init__(self, groups: list[Group], is_over: Callable[[], bool]) -> None:
        self._groups, self._is_over = groups, is_over

    @property
    def ended(self) -> bool:
        return self._is_over()

    async def take(self, count: int) -> list[Group]:
        groups, self._groups = self._groups, []
        return groups
