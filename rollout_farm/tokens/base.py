"""The interface between the proxy and a model's tokens."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Protocol

from rollout_farm.trace.calls import Thinking
from rollout_farm.trace.messages import Message, Tools
from rollout_farm.trace.trace import TokenIds, Tokens

if TYPE_CHECKING:  # A process that only relays loads no tokenizer and no Jinja.
    from rollout_farm.tokens.leads import Leads
    from rollout_farm.tokens.switches import Switches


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

    def render(self, messages: Sequence[Message], tools: Tools, task_prompt: int = 0) -> Rendering:
        """The tokens of a whole conversation, from its start.

        In the first `task_prompt` messages, markup such as `<think>` gets its token. In all others it stays text.
        """

    def extend(self, history: Sequence[Message], sampled: TokenIds, new: Sequence[Message], tools: Tools) -> Rendering:
        """What follows the last message of `history`, a reply whose ids were `sampled`. Costs only what is `new`.

        The first piece (or the opener, if nothing is new) starts with whatever closes that reply: a separator after
        its end token, or the end token too if it was cut short.
        """

    def restarts(self, history: Sequence[Message], new: Sequence[Message]) -> bool:
        """Whether `new` changes how `history` must look, so that `render` is needed in place of `extend`."""

    def far_over(self, messages: Sequence[Message], tools: Tools, limit: int) -> int | None:
        """A low estimate of the tokens of `messages`, if even that is above `limit`. It costs little at any size."""

    def switches(self, asked: Thinking) -> "Switches":
        """The template's variables for what a request asks, and what is overruled."""

    def with_args(self, template_args: str) -> "Renderer":
        """The renderer with these further variables, from `switches`."""

    @property
    def preamble(self) -> str:
        """The start of a stand-in conversation. Two renderers that differ in it cannot share a branch."""

    @property
    def leads(self) -> "Leads": ...

    def parse(self, opener: TokenIds, sampled: TokenIds, tools: Tools, stop: Sequence[str] = ()) -> Message:
        """The reply in `sampled`, with fresh call ids and its text cut at the first `stop` string. Never raises."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with control tokens spelled out."""


def shared(leads: Sequence[TokenIds]) -> TokenIds:
    """The tokens that all of `leads` begin with."""
    alike = takewhile(lambda column: len(set(column)) == 1, zip(*leads, strict=False))
    return array("i", [column[0] for column in alike])
