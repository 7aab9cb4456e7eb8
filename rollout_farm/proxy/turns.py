"""One model call on its way through the proxy, and the interface of what answers it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from rollout_farm.dialects.base import Reply, Request
from rollout_farm.engines.routing import Route
from rollout_farm.engines.wire import Speller
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.graph import Position
from rollout_farm.trace.trace import Tokens, Trace

Send = Callable[[bytes], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Question:
    request: Request
    headers: Mapping[str, str]
    trace: Trace
    position: Position
    sampling: SamplingParams
    route: Route
    speller: Speller
    edited: bool = False
    """Whether a rule changed any of the request's messages."""
    send: Send | None = None
    """Takes a relayed stream's events as they arrive; None if the reply must be whole before any of it leaves."""


@dataclass(frozen=True, slots=True)
class Turn:
    reply: Reply
    position: Position
    sampling: SamplingParams
    """What was really used."""
    pieces: list[Tokens] | None = None
    """The tokens of `position.new`, and below those of the reply."""
    tokens: Tokens | None = None
    prompt_digest: str = ""
    defect: str | None = None
    id: str | None = None
    """The provider's own id for the reply, its own body, and what is left to send of its own stream."""
    body: bytes | None = None
    tail: bytes | None = None


class Answerer(Protocol):
    """Raises ApiError where the request is refused, and Failure where the engine is at fault."""

    name: str
    context_window: int | None
    safe_max_tokens: int
    """It accepts any limit on a reply up to this."""

    def relays(self, request: Request) -> bool:
        """Whether it passes on the provider's own stream."""

    def held_up_since(self, moment: float) -> bool:
        """Whether an outage or a rate limit has delayed calls since then, by the monotonic clock."""

    async def answer(self, question: Question) -> Turn: ...

    async def count(self, question: Question) -> int: ...
