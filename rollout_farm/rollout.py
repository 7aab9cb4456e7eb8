"""One attempt of one rollout, from set-up to score. It needs a proxy and a runtime, but no Ray.

What the agent did is scored. Anything else that goes wrong is a failure, which names its component and has no reward.
"""

import asyncio
from contextlib import AsyncExitStack

from msgspec.structs import replace

from rollout_farm.attempt.kit import sandbox_spec
from rollout_farm.attempt.live import LiveAttempt
from rollout_farm.errors import Failure
from rollout_farm.judges.base import Case, judged
from rollout_farm.tasksets.base import Taskset
from rollout_farm.trace.outcome import Identity, Outcome, Status
from rollout_farm.trace.trace import Stop, Trace

_LOG_CHARACTERS = 16_000


class Rollout:
    """`run` is the whole of a lone agent's attempt. For an agent of a team, its program calls the stages."""

    def __init__(self, attempt: LiveAttempt) -> None:
        self._attempt, self._identity, self._kit, self._stage = attempt, attempt.identity, attempt.kit, attempt.stage
        self._attending = AsyncExitStack()
        self._conducted = False
        self._so_far = Outcome(attempt.identity, "unscored")

    async def run(self) -> Outcome:
        """Raises nothing but cancellation."""
        outcome: Outcome | None = None
        try:
            async with self._stage("total", "sandbox"), AsyncExitStack() as stack:
                await self.set_up(stack)
                await self.conduct()
                outcome = await self.score()
        except Failure as failure:
            # A sandbox that resists removal takes nothing from a score that we already have.
            outcome = outcome or self.zero_for(failure) or self.failed(failure)
        return self.completed(outcome)

    async def set_up(self, stack: AsyncExitStack) -> None:
        """Open the sandbox, let the taskset prepare it, and open the trace. `stack` closes what must be closed."""
        attempt, kit = self._attempt, self._kit
        async with self._stage("setup", "setup", kit.limits.setup_timeout):
            if type(kit.taskset).localize is not Taskset.localize:
                attempt.task = await asyncio.to_thread(kit.taskset.localize, attempt.task)
            shared = attempt.workplace.sandbox is not None
            if not shared and (spec := sandbox_spec(attempt.task, kit.hooks, kit.harness, kit.runtime, kit.program)):
                await attempt.workplace.open(spec, stack)
            await stack.enter_async_context(self._attending)
            await self._attending.enter_async_context(kit.taskset.attend(attempt))
            await kit.hooks.setup(attempt)
        await attempt.open_trace()

    async def conduct(self) -> None:
        """The taskset runs the harness: once, unless the task has several steps."""
        attempt, self._conducted = self._attempt, True
        failure = None
        try:
            async with self._stage("run", "grader"):
                await self._kit.taskset.conduct(attempt)
        except Failure as raised:
            failure = raised
        if failure := attempt.failure or failure:
            await self._seal(attempt.stop if failure.component == "grader" and attempt.stop else "failed")
            raise failure

    async def score(self) -> Outcome:
        """Seal the trace, and apply the taskset's rewards and then the judges."""
        attempt, kit = self._attempt, self._kit
        trace = await self._seal(attempt.stop or "done")
        if kit.hooks.has_rewards or kit.hooks.of("metric"):
            async with self._stage("score", "grader"):
                scores = await kit.scorer.score(kit.taskset, attempt, trace)
            status: Status = "unscored" if scores.reward is None else "scored"
            self._so_far = Outcome(self._identity, status, scores.reward, scores.rewards, scores.metrics)
        for judge in (judge for judge in kit.judges if not judge.ranks_groups):
            async with self._stage("judge", "judge"):
                cases = [Case(attempt.task, trace)]
                [self._so_far] = await judged(judge, [self._so_far], cases, attempt.consult, attempt.seed)
        return self._so_far

    async def leave(self) -> None:
        """Give back early what the taskset attends, such as a place on a server."""
        await self._attending.aclose()

    def zero_for(self, failure: Failure) -> Outcome | None:
        """A score in place of a grader's failure, if `run.grader_failure` asks for that."""
        attempt = self._attempt
        # A taskset's `conduct` can also fail before the agent has done anything, and that earns no 0.
        acted = attempt.sealed and (attempt.stop or attempt.sealed.trace.num_turns)
        if not (failure.component == "grader" and self._kit.grader_failure_is_zero and acted):
            return None
        attempt.logs["grader_failure"] = failure.message
        return Outcome(self._identity, "scored", 0.0, metrics={"grader_failed": 1.0})

    def failed(self, failure: Failure) -> Outcome:
        return voided(self._so_far, failure)

    def completed(self, outcome: Outcome) -> Outcome:
        """`outcome` with all else that is stored beside a score."""
        attempt, sealed = self._attempt, self._attempt.sealed
        return replace(
            outcome,
            stop=sealed.trace.stop if sealed else None,
            receipt=sealed.receipt if sealed else None,
            timing=self._stage.timing | ({"engine": sealed.waited} if sealed else {}),
            logs={name: _clipped(log) for name, log in attempt.logs.items() if log},
            mishaps=(*outcome.mishaps, *attempt.mishaps.values()),
            tools_returned=tuple(sorted(attempt.tools_returned)),
            trainable=attempt.agent.trains,
            others=tuple(attempt.consultations.outcomes),
        )

    async def _seal(self, stop: Stop) -> Trace:
        """Close the trace, and raise what the proxy knows against scoring it."""
        sealed = await self._attempt.seal_trace(stop)
        if sealed.failure:
            raise Failure(*sealed.failure)
        if stop != "failed" and self._owes_a_call() and not sealed.trace.num_turns:
            if sealed.refusal:
                raise Failure("harness", f"its first model call was refused: {sealed.refusal}", retry=False)
            last_words = self._attempt.logs.get("harness", "").strip()[-300:]
            raise Failure("harness", f"it ended ({stop}) without calling the model. {last_words}".strip())
        return sealed.trace

    def _owes_a_call(self) -> bool:
        if not (self._conducted or self._attempt.stop):
            return False  # An agent of a team that was never asked anything.
        if self._kit.taskset.drives_model:
            return not self._attempt.consultations.outcomes
        return self._kit.harness.uses_model


def voided(outcome: Outcome, failure: Failure) -> Outcome:
    """No agent of it has a reward. The parts that were worked out stay, so that a rescore can finish the job."""
    return replace(
        outcome,
        status="failed",
        reward=None,
        flagged=False,
        error=_clipped(str(failure)),
        component=failure.component,
        retry=failure.retry,
        others=tuple(voided(other, failure) if other.status == "scored" else other for other in outcome.others),
    )


def failed_outcome(identity: Identity, failure: Failure) -> Outcome:
    return voided(Outcome(identity, "unscored"), failure)


def _clipped(text: str) -> str:
    half = _LOG_CHARACTERS // 2
    return text if len(text) <= _LOG_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
