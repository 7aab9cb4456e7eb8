"""One attempt of one rollout, from set-up to score. It needs a proxy and a runtime, but no Ray.

What the agent did is scored, and a fault of ours is a failure with no reward. Where it could be either, the outcome is
left in doubt for the review of its group: see `blame.py`.
"""

import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack

from msgspec.structs import replace

from rollout_farm.errors import Component, Failure, Unexplained
from rollout_farm.rollout.context import sandbox_spec
from rollout_farm.rollout.live import LiveAttempt
from rollout_farm.scoring import blame
from rollout_farm.tasksets.toolbox import clip
from rollout_farm.trace.outcome import Identity, Mishap, Outcome
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Stop, Trace

MAX_LOG_CHARACTERS = 8 << 20
_NODE = socket.gethostname()


class Rollout:
    """`run` is the whole of a lone agent's attempt. For an agent of a team, its program calls the stages."""

    def __init__(self, attempt: LiveAttempt) -> None:
        self._attempt, self._identity, self._context, self._stage = (
            attempt,
            attempt.identity,
            attempt.context,
            attempt.stage,
        )
        self._attending = AsyncExitStack()
        self._conducted = self._in_doubt = False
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
            outcome = outcome or self.ungraded(failure) or self.failed(failure)
        return self.completed(outcome)

    async def set_up(self, stack: AsyncExitStack) -> None:
        """Open the sandbox, let the taskset prepare it, and open the trace. `stack` closes what must be closed."""
        attempt, context = self._attempt, self._context
        async with self._stage("setup", "setup", context.limits.setup_timeout):
            await attempt.localize()
            shared = attempt.workplace.sandbox is not None
            program = context.program if attempt.solves else None
            if not shared and (
                spec := sandbox_spec(attempt.task, context.hooks, context.harness, context.runtime, program)
            ):
                await attempt.workplace.open(spec, stack)
            await stack.enter_async_context(self._attending)
            await self._attending.enter_async_context(context.taskset.attend(attempt))
            with attempt.in_tasks_code():
                await context.hooks.setup(attempt)
        await attempt.open_trace()

    async def conduct(self) -> None:
        """The taskset runs the harness: once, unless the task has several steps."""
        attempt, self._conducted = self._attempt, True
        failure = None
        try:
            async with self._stage("run", "grader"):
                await self._context.taskset.conduct(attempt)
        except Failure as raised:
            failure = raised
        if failure := attempt.failure or failure:
            failure = blame.weighed(failure, await attempt.workplace.evidence(), attempt.workplace.exposed) or failure
            await self.interrupt(failure)
            raise failure

    async def interrupt(self, failure: Failure) -> None:
        """Seal the trace after a failure. One that may yet get the floor must stay fit for training."""
        attempt = self._attempt
        stands = isinstance(failure, Unexplained) and attempt.began
        if stands and (not self._owes_a_call() or (await attempt.trace()).num_turns):
            await self._seal(attempt.stop if attempt.stop not in (None, "failed") else "crashed")
        else:
            await self._seal(attempt.stop if failure.component == "grader" and attempt.stop else "failed")

    async def score(self) -> Outcome:
        """Seal the trace, and apply the taskset's rewards and then the judges."""
        attempt, context = self._attempt, self._context
        trace = await self._seal(attempt.stop or "done")
        outcome = await context.pipeline.score(self._so_far, attempt, trace, self._grade)
        return blame.doubted(outcome) if self._in_doubt else outcome

    async def _grade(self, component: Component, grade: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """One stage of the scoring pipeline: timed, watched for evidence, and repeated if that could help."""
        attempt, context = self._attempt, self._context
        if component == "judge":
            async with self._stage("judge", "judge"):
                self._so_far = await attempt.grading("judge", grade, lambda _: False)
            return self._so_far
        async with self._stage("score", "grader"):
            with attempt.in_tasks_code():
                self._so_far = await attempt.grading("grader", grade, lambda each: not context.passes(each.reward))
        self._in_doubt = bool(context.controls and context.controls.doubts(attempt, self._so_far.reward))
        return self._so_far

    async def leave(self) -> None:
        """Give back early what the taskset attends, such as a place on a server."""
        await self._attending.aclose()

    def ungraded(self, failure: Failure) -> Outcome | None:
        """The floor, pending a control, if the agent has acted and may have caused `failure`."""
        attempt, context = self._attempt, self._context
        acted = attempt.began and attempt.sealed and (attempt.sealed.trace.num_turns or not self._owes_a_call())
        if not (isinstance(failure, Unexplained) and acted and (context.pipeline.reward_names or context.program)):
            return None
        return context.pipeline.floored(self._so_far, failure)

    def failed(self, failure: Failure) -> Outcome:
        return blame.voided(self._so_far, failure)

    def completed(self, outcome: Outcome) -> Outcome:
        """`outcome` with all else that is stored beside a score."""
        attempt, sealed = self._attempt, self._attempt.sealed
        mask = Secrets(self._context.taskset.secrets()).mask
        mishaps = (*outcome.mishaps, *attempt.mishaps.values(), *(_cut_off(sealed.trace) if sealed else ()))
        return replace(
            outcome,
            stop=sealed.trace.stop if sealed else None,
            receipt=sealed.receipt if sealed else None,
            timing=self._stage.timing | ({"engine": sealed.waited} if sealed else {}),
            logs={name: clip(mask(log), MAX_LOG_CHARACTERS) for name, log in attempt.logs.items() if log},
            error=outcome.error and mask(outcome.error),
            blame=outcome.blame and replace(outcome.blame, evidence=mask(outcome.blame.evidence)),
            mishaps=tuple(replace(each, cause=mask(each.cause), traceback=mask(each.traceback)) for each in mishaps),
            tools_returned=tuple(sorted(attempt.tools_returned)),
            trainable=attempt.agent.trains,
            node=_NODE,
            others=tuple(attempt.consultations.outcomes),
        )

    async def _seal(self, stop: Stop) -> Trace:
        """Close the trace, and raise what the proxy knows against scoring it."""
        sealed = await self._attempt.seal_trace(stop)
        if failure := sealed.error:
            raise failure
        if stop != "failed" and self._owes_a_call() and not sealed.trace.num_turns:
            if sealed.refusal:
                raise Failure("harness", f"its first model call was refused: {sealed.refusal}", retry=False)
            last_words = self._attempt.logs.get("harness", "").strip()[-300:]
            raise Failure("harness", f"it ended ({stop}) without calling the model. {last_words}".strip())
        return sealed.trace

    def _owes_a_call(self) -> bool:
        if not (self._conducted or self._attempt.stop):
            return False  # An agent of a team that was never asked anything.
        if self._context.taskset.drives_model:
            return not self._attempt.consultations.outcomes
        return self._context.harness.uses_model


def _cut_off(trace: Trace) -> Iterator[Mishap]:
    if count := sum(call.finish == "length" and call.kind != "side" for call in trace.calls):
        yield Mishap("cut_off", "a reply reached its limit of tokens", count=count)


def failed_outcome(identity: Identity, failure: Failure) -> Outcome:
    return replace(blame.voided(Outcome(identity, "unscored"), failure), node=_NODE)
