"""Grows a trace: finds where a request leaves the known graph, and adds what is new."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec

from rollout_farm.trace.messages import Message, Tools
from rollout_farm.trace.trace import Cause, Node, Tokens, Trace


@dataclass(frozen=True, slots=True)
class Position:
    """A request, split at the last reply of ours that it continues."""

    tools: Tools
    path: list[int]
    """The nodes from a root down to that reply; empty if there is none."""
    history: list[Message]
    """Their messages, with our replies as we gave them."""
    new: list[Message]

    def from_the_start(self) -> "Position":
        return Position(self.tools, [], [], [*self.history, *self.new])

    def before_last(self, trace: Trace) -> "Position":
        """That of the same request without its last message."""
        if self.new:
            return Position(self.tools, self.path, self.history, self.new[:-1])
        ends = [at for at, node in enumerate(self.path[:-1], 1) if trace.nodes[node].call is not None]
        length = max(ends, default=0)
        return Position(self.tools, self.path[:length], self.history[:length], self.history[length:-1])


@dataclass(slots=True)
class _Trail:
    """How far the latest request matched exactly one node a message. That holds until the graph forks."""

    root: int | None = None
    sent: list[Message] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)
    history: list[Message] = field(default_factory=list)

    def keep_shared(self, messages: list[Message]) -> None:
        if messages[: len(self.sent)] != self.sent:
            pairs = enumerate(zip(messages, self.sent, strict=False))
            shared = next((at for at, (one, other) in pairs if one is not other and one != other), len(messages))
            del self.nodes[shared:], self.history[shared:]
        # The harness will send these very objects again, and those compare quickest.
        self.sent = messages[: len(self.nodes)]


class Graph:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._messages: dict[bytes, int] = {}
        self._tool_lists: dict[bytes, int] = {}
        # The messages that we gave as replies. A harness tidies them wherever they stand, as context too.
        self._given: set[int] = set()
        # A root hangs from its tool list, which is numbered below zero here.
        self._children: dict[int, list[int]] = defaultdict(list)
        self._trail = _Trail()
        # A trace that is taken up comes with its first turns.
        self._messages |= {message.digest: index for index, message in enumerate(trace.messages)}
        self._tool_lists |= {tools.digest: index for index, tools in enumerate(trace.tool_lists)}
        for index, node in enumerate(trace.nodes):
            self._children[-1 - (node.tools or 0) if node.parent is None else node.parent].append(index)
            if node.call is not None or node.cause == "rewritten":
                self._given.add(node.message)

    def locate(self, messages: Sequence[Message], tools: Tools) -> Position:
        trace, messages = self.trace, list(messages)
        if (tool_list := self._tool_lists.get(tools.digest)) is None:
            return Position(tools, [], [], messages)
        if self._trail.root != -1 - tool_list:
            self._trail = _Trail(-1 - tool_list)
        trail = self._trail
        trail.keep_shared(messages)
        last_reply = next((node for node in reversed(trail.nodes) if trace.nodes[node].call is not None), None)
        # One message can stand twice under a parent, as a reply and as context, so all matches are followed.
        reached = trail.nodes[-1:] or [-1 - tool_list]
        for at in range(len(trail.nodes), len(messages)):
            message = messages[at]
            reached = [child for node in reached for child in self._children.get(node, ()) if self._is(child, message)]
            if not reached:
                break
            if replies := [node for node in reached if trace.nodes[node].call is not None]:
                last_reply = max(replies, key=partial(self._likeness, message))
            if len(reached) == 1 and at == len(trail.nodes):
                trail.sent.append(message)
                trail.nodes.append(reached[0])
                trail.history.append(self._restored(reached[0], message))

        if last_reply is not None and last_reply in trail.nodes:
            length = trail.nodes.index(last_reply) + 1
            return Position(tools, trail.nodes[:length], trail.history[:length], messages[length:])
        path = trace.path(last_reply)
        return Position(tools, path, list(map(self._restored, path, messages)), messages[len(path) :])

    def add_prompt(
        self,
        position: Position,
        pieces: Sequence[Tokens] | None,
        cause: Cause | None,
        originals: Mapping[bytes, Message] = {},
    ) -> int | None:
        """Add the new messages as context, and return the last node. `cause` is the reason if they begin a branch."""
        nodes = self.trace.nodes
        for index in position.path:
            if nodes[index].excluded == "undelivered":  # The harness has just shown that it got this reply after all.
                nodes[index].excluded = None
        parent = position.path[-1] if position.path else None
        for at, message in enumerate(position.new):
            tokens = pieces[at] if pieces else None
            node = self._context_node(self._slot(parent, position.tools), message, tokens)
            if node is None:
                node = self._add(Node(parent, self.intern(message), tokens=tokens), position, cause)
                if original := originals.get(message.digest):
                    nodes[node].original = self.intern(original)
            parent = node
        return parent

    def add_reply(
        self,
        position: Position,
        parent: int | None,
        call: int,
        reply: Message,
        tokens: Tokens | None,
        cause: Cause | None,
    ) -> int:
        self._give(reply)
        return self._add(Node(parent, self.intern(reply), call=call, tokens=tokens), position, cause)

    def replace_reply(self, position: Position, replacement: Message) -> None:
        """Put `replacement` beside the reply that was just added. It gets its tokens when a request repeats it."""
        reply = self.trace.nodes[-1]
        reply.excluded = "rewritten"
        self._give(replacement)
        self._add(Node(reply.parent, self.intern(replacement), original=reply.message), position, "rewritten")

    def intern(self, message: Message) -> int:
        index = self._messages.setdefault(message.digest, len(self.trace.messages))
        if index == len(self.trace.messages):
            self.trace.messages.append(message)
        return index

    def _give(self, reply: Message) -> None:
        if (index := self._messages.get(reply.digest)) is not None and index not in self._given:
            self._trail = _Trail()  # Where it already stands as context, more messages now match it.
        self._given.add(self.intern(reply))

    def _restored(self, index: int, sent: Message) -> Message:
        ours = self.trace.messages[self.trace.nodes[index].message]
        # Where a harness made up its own call ids, its tool results refer to those.
        return ours if ours is sent or _same_call_ids(sent, ours) else sent

    def _slot(self, parent: int | None, tools: Tools) -> int:
        if parent is not None:
            return parent
        index = self._tool_lists.setdefault(tools.digest, len(self.trace.tool_lists))
        if index == len(self.trace.tool_lists):
            self.trace.tool_lists.append(tools)
        return -1 - index

    def _is(self, index: int, message: Message) -> bool:
        node = self.trace.nodes[index]
        ours = self.trace.messages[node.message]
        if node.excluded == "rewritten":
            return False
        if ours.digest == message.digest:
            return True
        return node.message in self._given and self.trace.history == "restored" and echoes(message, ours)

    def _likeness(self, sent: Message, index: int) -> tuple[bool, bool, bool, int]:
        """Replies to one prompt may differ only in reasoning or call ids. The closest is meant, or else the latest."""
        node = self.trace.nodes[index]
        ours = self.trace.messages[node.message]
        return ours.digest == sent.digest, _same_call_ids(sent, ours), node.excluded is None, index

    def _context_node(self, slot: int, message: Message, tokens: Tokens | None) -> int | None:
        for index in self._children.get(slot, ()):
            node = self.trace.nodes[index]
            if node.call is not None:
                continue
            known = self.trace.messages[node.message]
            awaited = node.tokens is None and node.original is not None and echoes(message, known)
            if awaited or known.digest == message.digest:
                node.tokens = node.tokens or tokens
                if tokens is None or (node.tokens is not None and node.tokens.ids == tokens.ids):
                    return index
        return None

    def _add(self, node: Node, position: Position, cause: Cause | None) -> int:
        nodes = self.trace.nodes
        slot = self._slot(node.parent, position.tools)
        if node.parent is None:
            node.tools = -1 - slot
        if self._children.get(slot) or (node.parent is None and nodes):
            node.cause = cause or self._evident_cause(node, slot, position)
            self._trail = _Trail()
        self._children[slot].append(len(nodes))
        nodes.append(node)
        return len(nodes) - 1

    def _evident_cause(self, node: Node, slot: int, position: Position) -> Cause:
        nodes, message = self.trace.nodes, self.trace.messages[node.message]
        siblings = self._children.get(slot, ())
        if node.call is not None:
            return "resampled" if any(nodes[index].call is not None for index in siblings) else "history_edited"
        if any(self._is(index, message) for index in siblings):
            return "template"
        if not position.path and all(earlier.role != "assistant" for earlier in position.new):
            # A request that only adds to an earlier prompt has dropped the reply to that prompt.
            return "history_edited" if any(nodes[index].call is not None for index in siblings) else "new_conversation"
        if node.parent is None and any(other.parent is None and other.message == node.message for other in nodes):
            return "tools_changed"
        return "history_edited"


def echoes(sent: Message, ours: Message) -> bool:
    """Whether `sent` is our reply as a harness tidied it: arguments respelled, reasoning or outer spaces dropped."""
    if sent.role != "assistant" or ours.role != "assistant" or len(sent.tool_calls) != len(ours.tool_calls):
        return False
    if sent.tool_calls and _same_call_ids(sent, ours):
        return True
    return sent.text.strip() == ours.text.strip() and all(
        theirs.name == mine.name and _parsed(theirs.arguments) == _parsed(mine.arguments)
        for theirs, mine in zip(sent.tool_calls, ours.tool_calls, strict=True)
    )


def _same_call_ids(one: Message, other: Message) -> bool:
    return [call.id for call in one.tool_calls] == [call.id for call in other.tool_calls]


def _parsed(arguments: str) -> object:
    try:
        return msgspec.json.decode(arguments)
    except (ValueError, RecursionError):
        return arguments
