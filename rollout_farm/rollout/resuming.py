"""Which attempts can be taken up at a recorded turn, and an attempt that stops there with its sandbox open."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.harnesses.base import Assignment, Harness
from rollout_farm.programs.base import Program
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.attempt import LiveAttempt
from rollout_farm.rollout.context import RolloutContext
from rollout_farm.rollout.supervisor import Work
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Identity
from rollout_farm.trace.prefix import Prefix
from rollout_farm.trace.trace import Stop

_SECONDS_BETWEEN_LOOKS = 0.05


def why_not_replayable(task: Task, taskset: Taskset, harness: Harness, program: Program | None) -> str | None:
    """It starts nothing, so ask it first."""
    if reason := taskset.why_not_replayable(task):
        return f"the task {task.id!r} of {taskset.label!r} cannot be replayed: {reason}"
    if program or taskset.own_program:
        name = type(program).__name__ if program else taskset.own_program
        return f"the rollouts of {taskset.label!r} cannot be replayed: the program {name} runs them as a team"
    if not (harness.replayable and harness.uses_model):
        return f"the harness {harness.label!r} cannot be replayed" + (
            "" if harness.uses_model else ": it calls no model"
        )
    return None


class PausedAttempt(LiveAttempt):
    """Its agent waits for the reply after the kept turns, or has ended. All that it started is still running."""

    _pauses = True
    assignment: Assignment | None = None
    """It has the `user` and the `env` of the agent's commands."""
    reached: asyncio.Future[None]

    async def run_harness(self, assignment: Assignment, timeout: float | None) -> Stop:
        self.assignment = assignment
        return await super().run_harness(assignment, timeout)

    async def _within_limits(self, work: Work, timeout: float | None, prompt: Sequence[Message] = ()) -> Stop:
        running = asyncio.create_task(super()._within_limits(work, timeout, prompt))
        try:
            while not running.done() and (await self._supervisor.look()).replay != "paused":
                await asyncio.wait([running], timeout=_SECONDS_BETWEEN_LOOKS)
            if running.done():
                stop = running.result()
                if (await self._supervisor.look()).replay == "under_way":
                    return stop  # The record goes on in the task's next step.
            with self.waiting():
                self.reached.set_result(None)
                return await asyncio.Future[Stop]()
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)


@asynccontextmanager
async def paused_at(
    prefix: Prefix, identity: Identity, task: Task, seed: int, context: RolloutContext, proxy: ProxyClient
) -> AsyncIterator[PausedAttempt]:
    """The attempt as it was once the tools of the last kept turn had run. It calls no model, and scores nothing.

    Raises ConfigError if it cannot be replayed, and Failure if set-up fails or the world differs.
    """
    if reason := why_not_replayable(task, context.taskset, context.harness, context.program):
        raise ConfigError(reason)
    attempt = PausedAttempt(identity, task, seed, context, proxy, prefix=prefix)
    attempt.reached = asyncio.get_running_loop().create_future()
    async with AsyncExitStack() as stack:
        await attempt.set_up(stack)
        conducting = asyncio.create_task(attempt.conduct())
        try:
            await asyncio.wait([conducting, attempt.reached], return_when=asyncio.FIRST_COMPLETED)
            if not attempt.reached.done():
                conducting.result()
                await attempt.seal(attempt.stop or "done")  # It raises if turns are left.
            yield attempt
        finally:
            conducting.cancel()
            await asyncio.gather(conducting, return_exceptions=True)
            if not attempt.sealed:
                with suppress(Failure):
                    await attempt.seal("failed")
