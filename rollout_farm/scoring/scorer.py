"""Calls a taskset's rewards, metrics and stop conditions. One that misbehaves fails its own rollout, and no other."""

import asyncio
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any, Self

from rollout_farm.errors import Failure, Unexplained, counted, describe
from rollout_farm.scoring.messages import TasksetSpec
from rollout_farm.scoring.result import HookResult, failed, not_run, raised, returned
from rollout_farm.scoring.reward_process import RewardProcess
from rollout_farm.tasksets.base import Attempt, Taskset
from rollout_farm.tasksets.hooks import Hook, Hooks
from rollout_farm.tasksets.thread import Overdue
from rollout_farm.trace.outcome import Mishap, TurnReward
from rollout_farm.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class Scores:
    reward: float | None
    """The weighted sum of `rewards`; None if the taskset has no reward."""
    rewards: dict[str, float]
    metrics: dict[str, float]
    turns: tuple[TurnReward, ...] = ()


class Scorer:
    """Shared by many attempts. `timeout` is for each hook, and leaves out the wait for one of the `processes`."""

    def __init__(self, folder: Path, timeout: float, processes: int = 8) -> None:
        self._folder = folder.absolute()
        self._timeout = timeout
        self._slots = asyncio.Semaphore(processes)
        self._idle: list[RewardProcess] = []
        self._processes: set[RewardProcess] = set()
        # By identity, as settings need not be hashable. Holding the taskset keeps its id from being reused.
        self._hooks: dict[int, tuple[Taskset, Hooks]] = {}
        self._specs: dict[int, TasksetSpec] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        processes, self._processes, self._idle = self._processes, set(), []
        for process in processes:
            process.kill()
        for process in processes:
            await process.wait()

    async def score(
        self, taskset: Taskset, attempt: Attempt, trace: Trace, only: Sequence[Hook] | None = None
    ) -> Scores:
        hooks = self._hooks_of(taskset)
        rewards, metrics, total = {}, {}, 0.0
        turns: list[TurnReward] = []
        for hook in (*hooks.of("reward"), *hooks.of("metric")) if only is None else only:
            result = await self._call(taskset, hook, attempt, trace)
            metrics.update(result.metrics)
            if hook.role.kind == "reward":
                rewards[hook.name] = result.value
                total += hook.role.weight * result.value
                turns += _turn_rewards(hook, result, attempt, trace) if result.turns else ()
        if not isfinite(total + sum(abs(each.weight * each.value) for each in turns)):
            raise Unexplained("grader", f"the weighted sum of {rewards} is not finite")
        return Scores(total if rewards else None, rewards, metrics, tuple(turns))

    async def should_stop(self, taskset: Taskset, attempt: Attempt, trace: Trace) -> str | None:
        """The name of the first stop condition that holds."""
        for hook in self._hooks_of(taskset).of("stop"):
            if (await self._call(taskset, hook, attempt, trace)).value:
                return hook.name
        return None

    def _hooks_of(self, taskset: Taskset) -> Hooks:
        if id(taskset) not in self._hooks:
            self._hooks[id(taskset)] = taskset, Hooks(taskset)
        return self._hooks[id(taskset)][1]

    async def _call(self, taskset: Taskset, hook: Hook, attempt: Attempt, trace: Trace) -> HookResult:
        arguments = hook.arguments(attempt, trace.without_tokens() if "trace" in hook.wants else None)
        timeout = hook.role.timeout or self._timeout
        if hook.role.isolated:
            result = await self.call_isolated(taskset, hook, arguments, timeout)
        else:
            result = await _call_here(hook, attempt, arguments, timeout)
        if result.log:
            attempt.logs[hook.name] = result.log
        if (failure := result.failure) and hook.role.kind == "metric" and isinstance(failure, Unexplained):
            # A metric is no part of the reward, so it must not cost the agent one.
            attempt.note(Mishap("grader_exception", failure.cause or failure.message, failure.traceback))
        elif failure:
            raise failure
        return result

    async def call_isolated(
        self, taskset: Taskset, hook: Hook, arguments: dict[str, Any], timeout: float
    ) -> HookResult:
        """In a process that can be killed."""
        if id(taskset) not in self._specs:
            self._specs[id(taskset)] = _taskset_spec(taskset, self._folder)
        spec = self._specs[id(taskset)]
        async with self._slots:
            while self._idle and not self._idle[-1].alive:
                await self._discard(self._idle.pop())
            try:
                process = self._idle.pop() if self._idle else RewardProcess()
            except OSError as error:
                return not_run(hook, f"could not be given a process: {describe(error)}", retry=True)
            self._processes.add(process)
            try:
                return await process.call(spec, hook, arguments, timeout)
            finally:
                if process.alive:
                    self._idle.append(process)
                else:
                    await self._discard(process)

    async def _discard(self, process: RewardProcess) -> None:
        process.kill()
        await process.wait()
        self._processes.discard(process)


def _turn_rewards(hook: Hook, result: HookResult, attempt: Attempt, trace: Trace) -> list[TurnReward]:
    """A reward for a turn that never came is reported, and must not cost an agent that was quick its grade."""
    count = len(trace.replies)
    if (last := max(result.turns)) > count:
        detail = f"it rewarded turn {last} of a rollout of {counted(count, 'turn')}: see `trace.replies`"
        attempt.note(Mishap("grader_exception", f"{hook.title}: it rewarded a turn after the last", detail))
    turns = sorted(result.turns.items())
    return [TurnReward(hook.name, turn, value, hook.role.weight) for turn, value in turns if turn <= count]


async def _call_here(hook: Hook, attempt: Attempt, arguments: dict[str, Any], timeout: float) -> HookResult:
    try:
        return returned(hook, await hook.call(attempt, arguments, timeout))
    except Overdue as late:
        return failed(hook, str(late))
    except (Exception, SystemExit) as error:
        return raised(hook, error)


def _taskset_spec(taskset: Taskset, folder: Path) -> TasksetSpec:
    cls = type(taskset)
    module = sys.modules.get(cls.__module__)
    if cls.__module__ == "__main__" or getattr(module, cls.__name__, None) is not cls:
        reason = f"{cls.__name__} must be at the top level of an importable file, or its hooks need isolated=False"
        raise Failure("grader", reason, retry=False)
    # A file that the config names is loaded under a made-up module name, which no import finds.
    source = getattr(module, "__file__", "") if cls.__module__.startswith("_rollout_farm_") else cls.__module__
    try:
        settings = pickle.dumps(taskset.model_dump(by_alias=True, exclude_unset=True, round_trip=True, warnings=False))
    except Exception as error:
        raise Failure("grader", f"the settings of {taskset.label} do not pickle: {describe(error)}", False) from error
    return TasksetSpec(f"{source}:{cls.__name__}", settings, str(folder))
