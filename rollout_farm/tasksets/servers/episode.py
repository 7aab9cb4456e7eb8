"""One attempt's session with a server, whatever the protocol.

An error in an action is `Unexplained` if the server lives, still has the session, and works for others.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from typing import Any, Self

from rollout_farm.errors import Failure, Unexplained, describe
from rollout_farm.tasksets.servers.connection import GRACE, Busy, Connection, Lost
from rollout_farm.trace.messages import Image, Message, Text, Tool
from rollout_farm.trace.trace import Trace

KEEP_ALIVE = 10.0
"""Seconds between signs of life."""
_SECONDS_FOR_A_CHECK = 30


@dataclass(frozen=True, slots=True)
class Step:
    """What came of one action."""

    content: Sequence[Text | Image] = ()
    reward: float | None = None
    finished: bool = False

    @classmethod
    def of(cls, text: str, reward: float | None = None, finished: bool = False) -> "Step":
        return cls([Text(text)], reward, finished)

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, Text))


Action = Callable[[Any], Awaitable[Step]]
"""A function of the episode, so that it can be taken again in another."""


class Episode(ABC):
    """Actions are taken one at a time, and one that was sent is seen through even if the agent is stopped meanwhile.

    So its reward counts, and a server that hangs fails the attempt instead of passing for a slow agent.
    """

    def __init__(self, server: Connection) -> None:
        self.server = server
        self.tools: tuple[Tool, ...] = ()
        self.rewards: list[float] = []
        self.steps = 0
        self.last = Step()
        self.metrics: dict[str, float] = {}
        self.taken: list[tuple[Action, str]] = []
        """Each action, with the text that came of it."""
        self.control: Callable[[], Awaitable[Failure | None]] | None = None
        """Gives the server's failure on work that it once got through."""
        self._concluded = self._ended = False
        self._lock = asyncio.Lock()
        self._action: asyncio.Task[Step] | None = None
        self._heartbeat: asyncio.Task[None] | None = None

    @abstractmethod
    async def open(self) -> Sequence[Message]:
        """Take a session, set `tools`, and give the prompt."""

    @abstractmethod
    async def call(self, name: str, arguments: dict[str, Any]) -> Step:
        """A mistake of the model's is a step like any other; an error of the server's is a `Failure`."""

    async def conclude(self, trace: Trace) -> None:  # noqa: B027
        """The last word with the server, if it has not ended the episode by the time the agent is done."""

    async def review(self) -> None:  # noqa: B027
        """Raise Failure if a step that looked like a refusal was an error of the server's. No action follows."""

    async def check(self) -> None:
        """Raise Failure or Busy unless the server answers, and has this session as far as its protocol tells."""
        if (answer := await self.server.send("/health")).status >= 500:
            raise self.server.refusal(answer)

    async def can_grade_again(self, was_lost: bool) -> bool:
        """Whether `conclude` gives the true reward when it is repeated after an outage."""
        return False

    async def ping(self) -> None:  # noqa: B027
        """Called now and then, after `keep_alive`."""

    @abstractmethod
    async def close(self) -> None:
        """Give back the session, however far `open` came."""

    def keep_alive(self) -> None:
        self._heartbeat = asyncio.create_task(self._send_heartbeats())

    async def take(self, action: Callable[[Self], Awaitable[Step]]) -> Step:
        async with self._lock:
            await self.settle()
            if self.last.finished:
                return Step.of("The episode is over.", finished=True)
            self._action = asyncio.create_task(self._act(action))
            return await asyncio.shield(self._action)

    async def grade(self, trace: Trace) -> None:
        """Bring `rewards` to their end. It may be called again after a failure."""
        await self.settle()
        try:
            if not (self.last.finished or self._concluded):
                await self.conclude(trace)
                self._concluded = True
            await self.review()
        except Failure as error:
            failure = await self._classify(error)
            if not isinstance(failure, Unexplained) and await self.can_grade_again(isinstance(failure, Lost)):
                raise Failure("grader", failure.message, failure.retry) from error
            raise failure from None

    async def settle(self) -> None:
        """Wait for the latest action, and raise its failure, again if need be."""
        if self._action:
            await asyncio.shield(self._action)

    async def end(self) -> str | None:
        """Says why, if the session could not be given back. That takes nothing from a score."""
        tasks = [task for task in (self._action, self._heartbeat) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return await self._close_session()

    async def _close_session(self) -> str | None:
        if self._ended:
            return None
        if self._heartbeat:
            self._heartbeat.cancel()
        self.server.stop_waiting()
        try:
            async with asyncio.timeout(GRACE):
                await self.close()
        except Exception as error:
            return f"The session may still be open: {self.server.redact(describe(error))}"
        self._ended = True
        return None

    async def _act(self, action: Action) -> Step:
        try:
            return await self.record(action)
        except Failure as error:
            raise await self._classify(error, close_session=True) from None

    async def _classify(self, error: Failure, close_session: bool = False) -> Failure:
        """`close_session` frees this session's place, which the control may need."""
        if isinstance(error, Lost):
            return error
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_CHECK):
                await self.check()
        except (Failure, Busy, TimeoutError) as trouble:
            return Lost("environment", f"{error.message}; then {getattr(trouble, 'message', describe(trouble))}")
        if close_session:
            await self._close_session()
        if self.control and await self.control():
            return Failure("environment", f"{error.message}; it now also fails on an episode that it had got through")
        return Unexplained("environment", error.message)

    async def record(self, action: Callable[[Self], Awaitable[Step]]) -> Step:
        step = await action(self)
        if step.reward is not None:
            if not isfinite(step.reward):
                raise self.server.failure(f"gave the reward {step.reward}")
            self.rewards.append(float(step.reward))
        content = [Text(self.server.redact(part.text)) if isinstance(part, Text) else part for part in step.content]
        self.steps, self.last = self.steps + 1, Step(content, step.reward, step.finished)
        self.taken.append((action, self.last.text))
        return self.last

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            with suppress(Failure, Busy):  # If the session is lost, the next action finds out.
                await self.ping()


def final_reply(trace: Trace) -> Message | None:
    """The agent's last message, if that calls no tool."""
    node = trace.final_node
    message = None if node is None else trace.messages[trace.nodes[node].message]
    return message if message and message.role == "assistant" and not message.tool_calls else None
