"""What a worker's rollouts of one taskset under one harness share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import aiohttp

from rollout_farm.engines.settings import Sampling
from rollout_farm.harnesses.base import Harness
from rollout_farm.judges.base import Judge
from rollout_farm.programs.base import Program
from rollout_farm.proxy.settings import Limits
from rollout_farm.rollout.running_tasks import RunningTasks
from rollout_farm.rollout.shared_setups import SharedSetups
from rollout_farm.runtimes.base import Owner, Runtime
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.scoring.blame import Trial
from rollout_farm.scoring.pipeline import Pipeline
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome

if TYPE_CHECKING:
    from rollout_farm.rollout.attempt import LiveAttempt


class Controls(Protocol):
    """See `controls.py`."""

    def doubts(self, attempt: "LiveAttempt", reward: float | None) -> bool: ...

    async def needed(self, attempt: "LiveAttempt", hosts: set[str]) -> set[str]: ...

    async def downloads_work(self, attempt: "LiveAttempt") -> bool: ...

    async def solution(self, attempt: "LiveAttempt") -> Trial | None: ...

    async def idle(self, attempt: "LiveAttempt") -> Outcome | None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutContext:
    taskset: Taskset
    hooks: Hooks
    harness: Harness
    mounts: tuple[Path, ...]
    runtime: Runtime
    scorer: Scorer
    limits: Limits
    sampling: Sampling | None
    """Of the policy. None leaves it to the harness."""
    http: aiohttp.ClientSession
    owner: Owner
    running_tasks: RunningTasks
    controls: Controls | None
    """None in the rollout of a control."""
    pass_reward: float
    judges: tuple[Judge, ...] = ()
    program: Program | None = None
    shared_setups: SharedSetups | None = None
    group_size: int = 1

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.taskset, self.judges, self.scorer, self.limits.outage_timeout, self.hooks)

    def passes(self, reward: float | None) -> bool:
        return reward is None or reward >= self.pass_reward


def sandbox_spec(
    task: Task, hooks: Hooks, harness: Harness, runtime: Runtime, program: Program | None = None
) -> SandboxSpec | None:
    """The sandbox of a rollout, or None if nothing in it needs one."""
    harnesses = [agent.harness or harness for agent in program.agents.values()] if program else []
    if task.sandbox or hooks.needs_sandbox or any(each.needs_sandbox for each in harnesses or [harness]):
        return runtime.resolve(task.sandbox or SandboxSpec())
    return None
