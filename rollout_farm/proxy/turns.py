"""One model call on its way through the proxy, and the interface of what answers it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from rollout_farm.dialects.base import Reply, Request
from rollout_farm.dialects.sse import Send
from rollout_farm.engines.routing import Route
from rollout_farm.engines.wire import RequestEncoder
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.graph import Position
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Tokens, Trace


@dataclass(frozen=True, slots=True)
class Question:
    """An agent's request, with its place in the trace and the sampling settings that apply."""

    request: Request
    headers: Mapping[str, str]
    trace: Trace
    position: Position
    sampling: SamplingParams
    route: Route
    encoder: RequestEncoder
    edited: bool = False
    """Whether a rule changed any of the request's messages."""
    send: Send | None = None
    """Takes a relayed stream's events as they arrive; None if the reply must be whole before any of it leaves."""
    task_prompt: Collection[bytes] = ()
    """The digests of the messages that were sent before the model's first reply, and so before any tool's result."""
    trains: bool = False
    """Whether the reply is sampled to be trained on."""


@dataclass(frozen=True, slots=True)
class Turn:
    """The model's reply to a `Question`, before it is recorded."""

    reply: Reply
    position: Position
    sampling: SamplingParams
    """The settings that the engine was really given."""
    pieces: list[Tokens] | None = None
    """The tokens of each message in `position.new`."""
    tokens: Tokens | None = None
    """The tokens of the reply."""
    prompt_digest: str = ""
    defect: str | None = None
    id: str | None = None
    """The provider's own id for the reply."""
    body: bytes | None = None
    """The provider's own body, to pass on as it is."""
    tail: bytes | None = None
    """What is left to send of the provider's own stream, once the reply is recorded."""
    sampled_digest: str = ""
    template_args: str = ""
    overruled: Mapping[str, str] = field(default_factory=dict)
    """These three are as in `Call`. What the run's sampling settings overrule is added later."""
    prefill: Message | None = None
    """The start of `reply` that the client wrote itself, and does not expect back."""

    def continuation(self, reply: Reply) -> Reply:
        """What the client gets of `reply`."""
        return after_prefill(self.prefill, reply)


def after_prefill(begun: Message | None, reply: Reply) -> Reply:
    if begun is None:
        return reply
    whole = reply.message
    text = _after(begun.text, whole.text)
    rest = Message.of(
        "assistant", text, reasoning=_after(begun.reasoning, whole.reasoning), tool_calls=whole.tool_calls
    )
    return msgspec.structs.replace(reply, message=rest)


class Answerer(Protocol):
    """Gets replies from one model. Raises ApiError where the request is refused, and Failure where the engine fails."""

    name: str
    context_window: int | None
    safe_max_tokens: int
    """The highest `max_tokens` that the model is sure to accept."""

    def relays(self, request: Request) -> bool:
        """Whether it passes on the provider's own stream."""

    def held_up_since(self, moment: float) -> bool:
        """Whether an outage or a rate limit has delayed calls since then, by the monotonic clock."""

    async def answer(self, question: Question) -> Turn: ...

    async def count(self, question: Question) -> int: ...


def _after(start: str, whole: str) -> str:
    """Reading a reply may have trimmed it."""
    return whole.removeprefix(start) if whole.startswith(start) else whole.removeprefix(start.strip())
