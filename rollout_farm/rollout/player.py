"""One agent of several. Its program leads its rollout through the stages, and may keep it talking."""

import json
import math
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.harnesses.base import Assignment
from rollout_farm.programs.base import FollowUp
from rollout_farm.rollout.attempt import Rollout
from rollout_farm.rollout.live import LiveAttempt
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Outcome, Verdict
from rollout_farm.trace.trace import Stop, Trace

_RETOLD = "This is your conversation so far, as JSON. Go on from its last message."
_MOST_SILENCES = 1000


class NoWork(Taskset):
    """That of an agent that is not a solver."""

    def tasks(self) -> list[Task]:
        return []


class Player:
    def __init__(self, attempt: LiveAttempt) -> None:
        self.attempt, self._rollout, self._name = attempt, Rollout(attempt), attempt.identity.agent
        attempt.converse = self._converse
        self._solving = False
        self._follow_up: FollowUp | None = None
        self._exchange: list[Message] = []
        self._outcome: Outcome | None = None
        self._failure: Failure | None = None
        self._silences = 0
        self._awards: list[tuple[str, float, float, Verdict | None]] = []

    # What a program calls.

    @property
    def sandbox(self) -> Sandbox:
        return self.attempt.sandbox

    @property
    def stop(self) -> Stop | None:
        return self.attempt.stop

    async def trace(self) -> Trace:
        return await self.attempt.trace()

    async def solve(self, follow_up: FollowUp | None = None) -> None:
        if not self.attempt.solves:
            raise ConfigError(f"{self._name!r} has no task to solve; make it with `team.solver`")
        self._solving, self._follow_up = True, follow_up
        try:
            with self._for_good(), self._unless_ungraded():
                await self._rollout.conduct()
        finally:
            self._solving, self._follow_up = False, None

    async def say(self, text: str) -> str:
        with self._for_good():
            if self.attempt.sealed:
                raise ConfigError(f"{self._name!r} has been scored, and cannot go on")
            if self.stop in (None, "done"):
                await self.attempt.run_agent(text)
                return self._exchange[-1].text
        # Nothing is awaited here, so a program that waits for a reply would hold up the worker's loop for ever.
        self._silences += 1
        if self._silences > _MOST_SILENCES:
            raise ConfigError(f"it keeps asking {self._name!r}, which has stopped ({self.stop}); see `stop`")
        return ""

    async def score(self) -> float | None:
        with self._for_good(), self._unless_ungraded():
            self._outcome = self._outcome or await self._rollout.score()
        # Another agent may be waiting for its place on a server. Trouble here takes nothing from the score.
        with suppress(Exception):
            await self._rollout.leave()
        return self._awarded().reward

    def reward(self, name: str, value: float, *, weight: float = 1.0, verdict: Verdict | None = None) -> None:
        if not math.isfinite(value * weight):
            raise ValueError(f"the reward {name!r} of {self._name!r} is {value * weight}")
        self._awards.append((name, float(value), weight, verdict))

    # What its team calls.

    async def begin(self, stack: AsyncExitStack, host: "Player | None") -> None:
        with self._for_good():
            if host:
                self.attempt.workplace.share(host.attempt.workplace)
            await self._rollout.set_up(stack)

    async def abandon(self, failure: Failure) -> Failure | None:
        """Seal its trace if that is still open, and give the proxy's account of a fault."""
        if not self.attempt.sealed:  # Even one that was cancelled while the proxy opened it.
            with suppress(Failure):
                await self._rollout.interrupt(failure)
        return self.attempt.sealed.error if self.attempt.sealed else None

    def floor(self, failure: Failure) -> Outcome | None:
        """For a failure of its whole team, if it is a solver or is being trained, and may have been the cause."""
        return self._rollout.ungraded(failure) if self.attempt.solves or self.attempt.agent.trains else None

    def outcome(self, failure: Failure | None, ungraded: bool) -> Outcome:
        if failure is None:
            own = self._awarded()
        elif not ungraded:
            own = self._rollout.failed(failure)
        else:
            own = self.floor(failure) or Outcome(self.attempt.identity, "unscored")
        return replace_fields(self._rollout.completed(own), lead=False)

    def _awarded(self) -> Outcome:
        outcome = self._outcome
        assert outcome is not None
        for name, value, weight, verdict in () if outcome.floored else self._awards:
            outcome = replace_fields(
                outcome,
                status="scored",
                reward=(outcome.reward or 0.0) + weight * value,
                rewards=outcome.rewards | {name: outcome.rewards.get(name, 0.0) + value},
                verdicts=(*outcome.verdicts, verdict) if verdict else outcome.verdicts,
            )
        return outcome

    @contextmanager
    def _for_good(self) -> Iterator[None]:
        """A failure stands even if the program catches it, or what is left of the agent's work would be scored."""
        if self._failure:
            raise self._failure
        try:
            yield
        except Failure as failure:
            self._failure = failure
            raise

    @contextmanager
    def _unless_ungraded(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            # An agent that is no solver has no grader of its own, so its trouble is its team's.
            self._outcome = self._rollout.ungraded(failure) if self.attempt.solves else None
            if self._outcome is None:
                raise

    async def _converse(self, assignment: Assignment, timeout: float | None) -> Stop:
        if self._solving:  # Each step of a task of several begins afresh, as it does for a lone agent.
            self._exchange = []
        stop = await self._turn(assignment, timeout)
        while stop == "done" and self._follow_up:
            async with self.attempt.stage("follow_up", "program"):
                said = await self._follow_up(self._exchange[-1].text)
            if said is None:
                break
            stop = await self._turn(replace(assignment, prompt=(Message.of("user", said),)), timeout)
        return stop

    async def _turn(self, assignment: Assignment, timeout: float | None) -> Stop:
        before, said = await self.trace(), assignment.prompt
        if self._exchange and self.attempt.context.harness.takes_history:
            # The harness puts its own system prompt first again.
            ours = [message for message in self._exchange if message.role == "system"]
            history = [message for message in before.conversation if message.role != "system"]
            assignment = replace(assignment, prompt=(*ours, *history, *said))
        elif self._exchange:
            told = [{"role": message.role, "text": message.text} for message in (*self._exchange, *said)]
            retold = Message.of("user", f"{_RETOLD}\n{json.dumps(told, ensure_ascii=False)}")
            assignment = replace(assignment, prompt=(retold,))
        stop = await self.attempt.run_harness(assignment, timeout)
        after = await self.trace()
        reply = after.last_reply if after.num_turns > before.num_turns else ""
        self._exchange += [*said, Message.of("assistant", reply)]
        return stop
