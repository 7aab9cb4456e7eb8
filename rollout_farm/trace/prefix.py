"""The first turns of a recorded trace, at which a new attempt takes it up."""

from array import array
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from rollout_farm.errors import ConfigError, counted
from rollout_farm.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class Prefix:
    trace: Trace
    """With its tokens. Give all of it: what follows the kept turns shows what the last one's tools should say."""
    turns: int
    """How many of its replies are kept."""
    takes_loss: bool = True
    """False where the kept replies take their loss in another trace."""
    model: str | None = None
    """The name of the model that gave them, if another goes on. They are then context for that one, and take no loss.

    The agent is told this name and the window below, since its prompts and its summaries depend on them.
    """
    context_window: int | None = None
    is_converted: bool = False
    """Whether that other model has gone on before, so that the trace already has its tokens."""

    def __post_init__(self) -> None:
        if not 0 <= self.turns <= (most := self.trace.num_turns):
            raise ConfigError(f"there is no turn {self.turns}: the trace {self.trace.id} has {counted(most, 'turn')}")

    @property
    def is_foreign(self) -> bool:
        return self.model is not None and not self.is_converted

    def kept(self) -> Trace:
        """A copy of the trace as it stood after the last kept turn, with its calls marked as replayed."""
        calls = self.trace.calls
        ends = [0, *(at for at, call in enumerate(calls, 1) if call.node is not None and call.kind != "side")]
        end = ends[self.turns]
        while end < len(calls) and calls[end].kind == "side" and calls[end].node is not None:
            end += 1
        trace = first_calls(replace(self.trace, unanswered=[]), end)
        trace.calls = [replace(call, replayed=call.replayed + 1) for call in trace.calls]
        if not any(node.excluded == "defective" for node in trace.nodes) or self.is_foreign:
            trace.untrainable = None
        for node in trace.nodes:
            if node.call is not None and (self.is_foreign or not self.takes_loss):
                node.excluded = node.excluded or "replayed"
            if self.is_foreign:
                node.tokens = None
        if self.is_foreign:
            # Only the model that signed its reasoning accepts the signature.
            trace.messages = [replace(message, signature="") for message in trace.messages]
            for call in trace.calls:
                call.prompt_digest = call.sampled_digest = ""
        return trace

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=lambda ids: (ids.typecode, ids.tobytes()))

    @staticmethod
    def unpack(packed: bytes) -> "Prefix":
        return msgspec.msgpack.decode(packed, type=Prefix, dec_hook=lambda _, fields: array(*fields))


def first_calls(trace: Trace, count: int) -> Trace:
    """The open trace that `trace` was after so many calls. Each call adds its nodes at the end."""
    calls = trace.calls[:count]
    last = max((call.node for call in calls if call.node is not None), default=None)
    nodes = [] if last is None else trace.nodes[: last + 1 + (trace.nodes[last].excluded == "rewritten")]
    used = {index for node in nodes for index in (node.message, node.original) if index is not None}
    places = {index: place for place, index in enumerate(sorted({*used, *trace.unanswered}))}
    return replace(
        trace,
        messages=[trace.messages[index] for index in places],
        tool_lists=trace.tool_lists[: max((node.tools + 1 for node in nodes if node.tools is not None), default=0)],
        nodes=[
            replace(
                node, message=places[node.message], original=None if node.original is None else places[node.original]
            )
            for node in nodes
        ],
        calls=calls,
        unanswered=[places[index] for index in trace.unanswered],
        stop=None,
    )
