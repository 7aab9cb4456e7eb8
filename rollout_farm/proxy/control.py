"""What a rollout and its proxy say to each other, on a port that no sandbox is given."""

from typing import Any, Literal

import msgspec

from rollout_farm.errors import Component, Failure, StorageError, Unexplained, describe
from rollout_farm.process.rpc import Codec
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Identity, Receipt
from rollout_farm.trace.trace import Stop, Trace


class Address(msgspec.Struct, frozen=True):
    agents: str
    """The URL at which agents call the model."""
    control: tuple[str, int]
    """The host and the port for the messages in this file."""
    secret: str
    turn_log: str = ""
    """The name of its `TurnLog`, if it keeps one."""


class Open(msgspec.Struct, frozen=True):
    identity: Identity
    seed: int
    worker: str = ""
    """Who runs the rollout, so that its traces can be dropped if it dies."""
    gated: bool = False
    """Hold each turn until a `Watch` has given its verdict."""
    model: str | None = None
    """A name among `[models]`, in place of `[model]`."""
    part: Literal["trained", "untrained", "consultation"] = "trained"
    """A consultation is free of the run's limits, sampling settings and rewrites."""
    sampling: dict[str, Any] | None = None
    """In place of `[sampling]`."""
    limits: tuple[int, int | None] | None = None
    """`max_turns` and `max_tokens`, in place of those of `[limits]`."""
    secrets: dict[str, str] = {}
    """Values to mask in whatever the agent sends, by name."""
    shares_key: bool = False
    """Whether the model's own commands can get at the key, and so make calls by hand."""
    prefix: bytes | None = None
    """A packed `Prefix`, whose turns are answered from the record."""
    pauses: bool = False
    """Leave the first call after those unanswered."""


class Opened(msgspec.Struct, frozen=True):
    key: str
    model: str
    context_window: int | None
    max_tokens: int | None
    dialect: str = "chat"


class Watch(msgspec.Struct, frozen=True):
    """Wait up to `seconds` for the trace to end, or for a turn to reach the gate."""

    trace_id: str
    seconds: float
    halt: bool | None = None
    """The verdict on the turn that is at the gate."""


class Sighting(msgspec.Struct, frozen=True):
    waited: float
    """Seconds so far that were not the agent's."""
    stop: Stop | None
    at_gate: Trace | None
    overflowed: bool
    """Whether the agent's latest prompt did not fit."""
    replay: Literal["under_way", "done", "paused"] | None = None
    """How far the agent is through the kept turns. In a trace that `pauses`, it is paused once it asks for more."""


class Peek(msgspec.Struct, frozen=True):
    """Ask for an open trace as it is now, without tokens."""

    trace_id: str


class Steer(msgspec.Struct, frozen=True):
    """Send a trace's next calls to this replica, for as long as it answers them."""

    trace_id: str
    replica: str


class Seal(msgspec.Struct, frozen=True):
    trace_id: str
    stop: Stop
    conversation: list[Message] = []
    """From a harness that uses no model."""
    wrecked: bool = False
    """Whether the agent went down with its sandbox. Then a call that it left waiting did not end it."""


class Sealed(msgspec.Struct, frozen=True):
    trace: Trace
    """Without tokens."""
    receipt: Receipt
    waited: float
    failure: tuple[Component, str, bool] | None
    refusal: str | None
    """Why the agent's last call was refused, if it was."""
    unexplained: bool = False
    """Whether `failure` may as well be the agent's doing."""

    @property
    def error(self) -> Failure | None:
        return (Unexplained if self.unexplained else Failure)(*self.failure) if self.failure else None


class Keep(msgspec.Struct, frozen=True):
    """Store a trace of calls that were made elsewhere, as by an environment's own judge."""

    identity: Identity
    trace: Trace


class Stored(msgspec.Struct, frozen=True):
    """Wait until a file of traces is durable."""

    file: str


def _dump_error(error: BaseException) -> bytes:
    if not isinstance(error, Failure):
        error = Failure("store" if isinstance(error, StorageError) else "proxy", describe(error))
    message = error.message.encode(errors="replace").decode()
    return msgspec.msgpack.encode((isinstance(error, Unexplained), error.component, message, error.retry))


def _load_error(data: bytes) -> Failure:
    unexplained, component, message, retry = msgspec.msgpack.decode(data)
    return (Unexplained if unexplained else Failure)(component, message, retry)


CODEC = Codec(msgspec.msgpack.encode, bytes, _dump_error, _load_error, max_bytes=1 << 30)
"""A message arrives as bytes, and is decoded by the code that knows its type. Every error arrives as a Failure."""
