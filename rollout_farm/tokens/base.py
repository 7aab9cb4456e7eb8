"""The interface between the proxy and a model's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rollout_farm.trace.messages import Message, Tools
from rollout_farm.trace.trace import TokenIds, Tokens


@dataclass(frozen=True, slots=True)
class Rendering:
    pieces: list[Tokens]
    """One per message: the scaffolding that leads up to it, then its own text. An image is one placeholder."""
    opener: TokenIds
    """What follows the last message's text, up to where the model starts to write."""


class Renderer(Protocol):
    """Thread-safe. Messages or tools that the template would drop or cannot render raise ApiError("invalid")."""

    stop_ids: frozenset[int]
    context_window: int | None
    """The context window that the model's own config gives."""
    fingerprint: dict[str, str]
    """Hashes of the tokenizer and the template, and what probing found. Stored with the run."""
    supports_tools: bool
    """Whether the template shows tools to the model, and we can read the calls that it writes."""
    supports_images: bool

    def render(self, messages: Sequence[Message], tools: Tools) -> Rendering:
        """The tokens of a whole conversation, from its start."""

    def extend(self, history: Sequence[Message], sampled: TokenIds, new: Sequence[Message], tools: Tools) -> Rendering:
        """What follows the last message of `history`, a reply whose ids were `sampled`. Costs only what is `new`.

        The first piece (or the opener, if nothing is new) starts with whatever closes that reply: a separator after
        its end token, or the end token too if it was cut short.
        """

    def restarts(self, history: Sequence[Message], new: Sequence[Message]) -> bool:
        """Whether `new` changes how `history` must look, so that `render` is needed in place of `extend`."""

    def parse(self, opener: TokenIds, sampled: TokenIds, tools: Tools, stop: Sequence[str] = ()) -> Message:
        """The reply in `sampled`, with fresh call ids and its text cut at the first `stop` string. Never raises."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with control tokens spelled out."""
