"""A trace: the message graph of one agent in one attempt.

Each message is stored once; a node is a position that points at one. Along any path from a root, the nodes' tokens
concatenate to exactly what the engine was given and what it sampled. Parents come before their children.
"""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import msgspec
import xxhash

from rollout_farm.trace.calls import Call
from rollout_farm.trace.experts import PackedExperts, RoutedExperts
from rollout_farm.trace.messages import Message, Tools

# Of type codes "i" and "f": four bytes a token. Python 3.11 cannot subscript `array` at run time.
if TYPE_CHECKING:
    TokenIds = array[int]
    Logprobs = array[float]
else:
    TokenIds = Logprobs = array

Cause = Literal[
    "compaction",  # the history was summarised
    "subagent",
    "side_call",
    "resampled",  # the same prompt was answered again
    "tools_changed",
    "history_edited",  # the harness changed or dropped an earlier message
    "template",  # the same messages render to other tokens, as when earlier reasoning is stripped
    "rewritten",  # a rule of ours replaced a reply
    "new_conversation",
]
"""Why a branch began."""

Exclusion = Literal["side_call", "undelivered", "rewritten", "defective", "replayed"]
"""Why a reply's tokens take no loss in any branch. One that is "replayed" is another trace's, and context here."""

Stop = Literal["done", "max_turns", "max_tokens", "timeout", "context_full", "crashed", "condition", "failed", "idle"]
"""How the agent's part ended."""

LIMITS = ("max_turns", "max_tokens", "timeout", "context_full")
"""The stops that cut an agent off."""


def token_digest(pieces: Iterable[TokenIds]) -> str:
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


class VersionSpan(msgspec.Struct, frozen=True):
    """The weights that sampled tokens `start` to `end` of one reply, counted from its first sampled token."""

    version: int
    start: int
    end: int


class Stretch(msgspec.Struct, frozen=True):
    """Tokens `start` to `end` of one reply, counted from its first sampled token."""

    start: int
    end: int


class Tokens(msgspec.Struct):
    """One node's stretch of a branch: template scaffolding first, then the message's own text."""

    ids: TokenIds
    """With images expanded, as the model saw them."""
    body_start: int = 0
    """`ids[body_start:body_end]` is the message's own text. That of a reply starts at its first sampled token."""
    body_end: int = 0
    logprobs: Logprobs | None = None
    """One per token of the body, and 0 where `forced`. None for context, and for a defective reply."""
    ref_logprobs: Logprobs | None = None
    """The teacher's, for the same tokens."""
    versions: tuple[VersionSpan, ...] = ()
    unexpanded: TokenIds | None = None
    """With one placeholder per image, as engines take them; None without images."""
    experts: RoutedExperts | PackedExperts | None = None
    """On a reply: the rows that its call added, which cover the new prompt nodes too."""
    forced: tuple[Stretch, ...] = ()
    """What we wrote between sampled tokens, such as the start of a required call. It takes no loss."""
    constrained: tuple[Stretch, ...] = ()
    """What was sampled under a grammar. Its logprobs are those among the tokens that the grammar allowed."""
    kept_ids: TokenIds | None = None
    """Under top_p or top_k: the ids that each token of the body was drawn among, one token's after another's."""
    kept_counts: TokenIds | None = None
    """How many of those each token of the body has; 0 where `forced`."""

    @property
    def num_forced(self) -> int:
        return sum(stretch.end - stretch.start for stretch in self.forced)


class Node(msgspec.Struct):
    parent: int | None
    message: int
    """An index into `Trace.messages`: the message as it was delivered."""
    tools: int | None = None
    """On a root: an index into `Trace.tool_lists`."""
    call: int | None = None
    """On a reply that the model gave at this position: an index into `Trace.calls`. Every other node is context."""
    cause: Cause | None = None
    """Set on the first node of every branch but the first."""
    excluded: Exclusion | None = None
    original: int | None = None
    """The message that stood here before a rule rewrote it."""
    tokens: Tokens | None = None
    """None with an `endpoint` engine, and in the copy that rewards see."""


class Trace(msgspec.Struct):
    """The record of all that one agent sent to its model and got back.

    A plain conversation is one branch of it. Another begins wherever the harness does not just add to what went before,
    as when it summarises its history or starts a subagent.
    """

    id: str
    messages: list[Message] = []
    """Every distinct message of every branch, once each."""
    tool_lists: list[Tools] = []
    nodes: list[Node] = []
    calls: list[Call] = []
    """Each call to the model, with its `seconds`, its `usage.input_tokens` and its `usage.output_tokens`."""
    unanswered: list[int] = []
    """Messages that the harness sent last and that got no reply, such as the tool result at the turn limit."""
    stop: Stop | None = None
    """How the agent's part ended: `done` if it ended by itself, and None while it is at work.

    The limits are `max_turns`, `max_tokens`, `timeout` and `context_full`. `condition` is a stop condition or `halt`,
    and `crashed` is an agent that exited with an error.
    """
    history: Literal["restored", "as-sent"] = "restored"
    """Whether a reply that the harness tidied was shown to the model as it had been sampled."""
    untrainable: str | None = None
    """What was wrong with the engine's tokens or logprobs, if anything."""
    model: str | None = None
    """Who answered: "policy", "models.NAME", or the name of a model that an environment called by itself."""

    @classmethod
    def of(cls, *conversation: Message) -> "Trace":
        """Make a trace of one plain conversation, as for testing a reward function."""
        messages = list(dict.fromkeys(conversation))
        nodes = [Node(at - 1 if at else None, messages.index(message)) for at, message in enumerate(conversation)]
        return cls(id="", messages=messages, nodes=nodes, stop="done")

    @property
    def num_turns(self) -> int:
        """How many replies the model gave. Side calls, such as one for a title, do not count."""
        return sum(call.node is not None and call.kind != "side" for call in self.calls)

    @property
    def turn_nodes(self) -> list[int]:
        """The node of each turn's reply, in the order of the calls."""
        return [call.node for call in self.calls if call.node is not None and call.kind != "side"]

    @property
    def replies(self) -> list[Message]:
        """What the model said in each turn, those of subagents and abandoned branches too. Turn 1 is the first."""
        if not self.calls:
            return [message for message in self.conversation if message.role == "assistant"]
        return [self.messages[self.nodes[index].message] for index in self.turn_nodes]

    @property
    def leaves(self) -> list[int]:
        """One per branch, oldest first."""
        parents = {node.parent for node in self.nodes}
        return [index for index in range(len(self.nodes)) if index not in parents]

    @property
    def final_node(self) -> int | None:
        """Where the main agent ended: not in a subagent, a summary or a side call."""
        for call in reversed(self.calls):
            if call.kind == "main" and call.node is not None and self.nodes[call.node].excluded != "undelivered":
                # What a rule delivered in place of a reply is the node right after it.
                return call.node + (self.nodes[call.node].excluded == "rewritten")
        return len(self.nodes) - 1 if self.nodes and all(node.call is None for node in self.nodes) else None

    @property
    def conversation(self) -> list[Message]:
        """The messages of the main agent's last branch, in order."""
        indexes = [self.nodes[index].message for index in self.path(self.final_node)]
        return [self.messages[index] for index in (*indexes, *self.unanswered)]

    @property
    def last_reply(self) -> str:
        """The text of the main agent's last reply, without its reasoning; empty if there was none."""
        if (index := self.final_node) is None:
            return ""
        message = self.messages[self.nodes[index].message]
        return message.text if message.role == "assistant" else ""

    def path(self, node: int | None) -> list[int]:
        """The nodes from a root down to `node`."""
        path = []
        while node is not None:
            path.append(node)
            node = self.nodes[node].parent
        return path[::-1]

    def without_tokens(self) -> "Trace":
        return msgspec.structs.replace(self, nodes=[msgspec.structs.replace(node, tokens=None) for node in self.nodes])
