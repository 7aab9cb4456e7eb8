"""Answers an agent's first calls from a recorded trace, while the agent rebuilds its world by running its tools again.

The new trace begins as a copy of the kept turns. A request gets a recorded reply if it says the same as that reply's
prompt. From then on the recorded messages stand in for the agent's own, so the model's context stays what it was.

Replies leave in their recorded order, and nothing is sampled before the last has left. That cannot block an agent that
does as it did: no call that was answered earlier can have depended on a later reply.
"""

import asyncio
import re
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from rollout_farm.dialects.base import Reply
from rollout_farm.dialects.refusals import Provoked, is_overflow
from rollout_farm.dialects.writing import settled
from rollout_farm.errors import ApiError, Failure
from rollout_farm.proxy.comparing import difference, difference_of_tools
from rollout_farm.proxy.notices import Notices
from rollout_farm.proxy.renaming import Names, with_texts
from rollout_farm.trace.calls import Call, CallKind
from rollout_farm.trace.messages import Message, Tools
from rollout_farm.trace.prefix import Prefix, first_calls
from rollout_farm.trace.trace import Trace

PATIENCE_SECONDS = 30.0
"""How long a recorded call may be overdue while another call waits for it."""
_HEAD_START_SECONDS = 30.0
"""Work in the background went on while the model wrote. For this long after it begins, replies take as long again."""
_IN_BACKGROUND = re.compile(r'[^&>|]&(?:\s|"|\\n)|yield_time_ms|run_in_background|"keystrokes"|\b(?:start|up -d)\b')


@dataclass(eq=False, slots=True)
class Recorded:
    """One answered call of the record."""

    index: int
    call: Call
    turn: int
    """How many turns came before it."""
    prompt: list[Message]
    tools: Tools
    gap: float | None
    """The seconds that the agent took before it; None if the record does not tell."""
    replied: int
    """The length of the prompt up to the end of its last reply."""


class Replay:
    def __init__(self, prefix: Prefix, pauses: bool = False) -> None:
        self.trace = prefix.kept()
        self.clock_credit = 0.0
        """The seconds by which the agent has been slower than in the record."""
        self.prefix, kept = prefix, len(self.trace.calls)
        self._kept, calls = kept, _answered(prefix.trace)
        self.first_prompt = next((each.prompt for each in calls if each.call.kind != "side" and each.index < kept), [])
        self._expected = [each for each in calls if each.index < kept and not self._was_asked_again(each)]
        self._due = deque(each for each in self._expected if each.call.kind != "side" and self._was_delivered(each))
        self._expected += _next_calls(calls, kept)
        self._refusals = deque(index for index, call in enumerate(self.trace.calls) if call.node is None)
        self._names, self._notices = Names(), Notices(each.prompt for each in self._expected)
        self._stand_ins: dict[tuple[int | None, bytes], Message] = {}
        """By the place and the digest of what the agent sends. The place is None for a message that may move."""
        self._tool_lists: dict[bytes, Tools] = {}
        self._said: dict[str, str] = {}
        self._played, self._pauses, self._paused = 0, pauses, False
        self._moved = asyncio.Event()
        self._last_reply_at = self._head_start = self._credit_seen = 0.0

    @property
    def done(self) -> bool:
        return not self._due

    @property
    def state(self) -> Literal["under_way", "done", "paused"]:
        return "paused" if self._paused else "done" if self.done else "under_way"

    async def pause(self, kind: CallKind, ended: asyncio.Event) -> None:
        """Where the trace is to go no further than the record, hold a new call until its end."""
        if self._pauses:
            if kind != "side":
                self._paused = True
                await ended.wait()
            raise ApiError("invalid", "this rollout is only replayed, and the record has no such call")

    def sets_clock(self) -> bool:
        """Whether it has set the agent's clock since this was last asked, or may yet."""
        before, self._credit_seen = self._credit_seen, self.clock_credit
        return not self.done or before != self.clock_credit

    def so_far(self) -> Trace:
        """The trace without the turns that the agent has not yet reached."""
        return first_calls(self.trace, self._due[0].index) if self._due else self.trace

    def failure(self, what: str, turn: int | None = None) -> Failure:
        turn = self._played if turn is None else turn
        return Failure(
            "replay", f"the world differs from the record {f'after turn {turn}' if turn else 'at the start'}: {what}"
        )

    async def find(self, messages: list[Message], tools: Tools, kind: CallKind) -> Recorded | None:
        """The kept call that this request repeats, once it is that call's turn. None if the model is to answer.

        Raises Failure if the world differs, and ApiError where the record has a refusal.
        """
        found, problem = self._match(self._notices.in_place(messages, self._names.as_recorded), tools, kind)
        if found is None and kind != "side":
            if self._refusals and self._due and self._refusals[0] < self._due[0].index:
                error = self.trace.calls[self._refusals.popleft()].error or ""
                raise ApiError("overflow", error) if is_overflow(error) else Provoked("invalid", error)
            if problem:
                raise problem
        is_kept = found is not None and found.index < self._kept
        if (found.call.kind if found else kind) == "side":
            return found
        try:
            await self._wait_for_calls_before(found.index if is_kept and found else self._kept)
            if found and is_kept and self._head_start > 0:
                await asyncio.sleep(min(found.call.seconds, self._head_start))
        except asyncio.CancelledError:
            self._expected = sorted([*self._expected, *filter(None, [found])], key=lambda each: each.index)
            raise
        return found if is_kept else None

    def play(self, recorded: Recorded) -> tuple[Reply, int]:
        """Its reply as the agent got it, and its node."""
        trace, call, now = self.trace, recorded.call, time.monotonic()
        assert call.node is not None and call.finish is not None
        node = trace.nodes[call.node]
        message, finish = trace.messages[node.message], call.finish
        if node.excluded == "rewritten":
            if (replacement := trace.nodes[call.node + 1]).message == node.message:
                raise self.failure("the next reply held a secret, which the record does not keep")
            message = trace.messages[replacement.message]
            finish = settled(finish, message)
        if node.excluded == "undelivered":
            node.excluded = None if self.prefix.takes_loss and not self.prefix.is_foreign else "replayed"
        if call.kind != "side":
            if recorded.gap is not None and recorded.replied and self._played:
                self.clock_credit += now - self._last_reply_at - recorded.gap
            said = [message.text, *(each.arguments for each in message.tool_calls)]
            begins_work = any(map(_IN_BACKGROUND.search, said))
            self._head_start = _HEAD_START_SECONDS if begins_work else self._head_start - call.seconds
            self._played, self._last_reply_at = recorded.turn + 1, now
            if self._due and self._due[0] is recorded:
                self._due.popleft()
            while self._refusals and self._refusals[0] < recorded.index:
                self._refusals.popleft()
            self._moved.set()
            self._moved.clear()
        return Reply(message, finish, call.usage), call.node

    def for_model(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """A request as it would be had the recorded play gone on."""
        stand_ins, shown = self._stand_ins, []
        for at, sent in enumerate(self._notices.in_place(messages, self._names.as_recorded)):
            if (message := stand_ins.get((at, sent.digest)) or stand_ins.get((None, sent.digest))) is None:
                message = stand_ins[at, sent.digest] = self._with_recorded_names(sent, self._names)
                if self._names and self.done and sent.role != "assistant":
                    self._names.forget_reused(sent.text)
            shown.append(message)
        return shown, self._tool_lists.get(tools.digest, tools)

    def for_agent(self, reply: Message) -> Message:
        """With the names that things have now."""

        def rename(text: str) -> str:
            self._said[new := self._names.as_new(text)] = text
            return new

        return with_texts(reply, rename) if self._names else reply

    def _with_recorded_names(self, sent: Message, names: Names) -> Message:
        said = self._said if sent.role == "assistant" else {}
        return with_texts(sent, lambda text: said.get(text) or names.as_recorded(text)) if names else sent

    def _match(self, messages: list[Message], tools: Tools, kind: CallKind) -> tuple[Recorded | None, Failure | None]:
        """Without a match, the failure is for a request that goes on where a recorded one did, but otherwise."""
        replied, problem = _replied(messages), None
        candidates = [each for each in self._expected if each.replied == replied]
        # Subagents may begin with prompts that are alike, so one that ends in the very same words comes first.
        for each in sorted(candidates, key=lambda each: each.prompt[-1:] != messages[-1:]):
            names = self._names.copy()
            shared, what = self._compare(each, messages, names)
            if (what := what or difference_of_tools(each.tools, tools, names)) is None:
                self._accept(each, messages, tools, names)
                return each, None
            is_first = kind == "main" and not (self._played or each.turn) and bool(tools) == bool(each.tools)
            must_come = each in self._due or (each.call.kind != "side" and len(each.prompt) == len(messages))
            if must_come and (shared >= replied > 0 or is_first):
                problem = problem or self.failure(what, each.turn)
        return None, problem

    def _compare(self, recorded: Recorded, messages: list[Message], names: Names) -> tuple[int, str | None]:
        """How many messages at the start say the same, and how the next differs."""
        reply = None
        for at, (old, sent) in enumerate(zip(recorded.prompt, messages, strict=False)):
            if old.digest != sent.digest and self._stand_ins.get((at, sent.digest)) is not old:
                new = self._with_recorded_names(sent, names) if sent.role == "assistant" else sent
                if what := difference(old, new, reply, names):
                    return at, what
            reply = old if old.role == "assistant" else reply
        if len(messages) != len(recorded.prompt):
            what = f"the agent sent {len(messages)} messages where {len(recorded.prompt)} were recorded"
            return min(len(messages), len(recorded.prompt)), what
        return len(messages), None

    def _accept(self, recorded: Recorded, messages: list[Message], tools: Tools, names: Names) -> None:
        self._expected.remove(recorded)
        self._names, self._tool_lists[tools.digest], opening = names, recorded.tools, True
        for at, (old, sent) in enumerate(zip(recorded.prompt, messages, strict=True)):
            if sent.role == "assistant":  # The graph knows a reply again, however the agent has tidied it.
                opening = False
            else:
                self._stand_ins[at, sent.digest] = old
                if opening or sent.tool_call_id:
                    self._stand_ins.setdefault((None, sent.digest), old)

    async def _wait_for_calls_before(self, index: int) -> None:
        while self._due and (due := self._due[0]).index < index:
            try:
                async with asyncio.timeout(
                    PATIENCE_SECONDS + _HEAD_START_SECONDS * (self._head_start > 0) + 2 * (due.gap or 0)
                ):
                    await self._moved.wait()
            except TimeoutError:
                raise self.failure("the agent made another call than the recorded one") from None

    def _was_delivered(self, recorded: Recorded) -> bool:
        return self.trace.nodes[recorded.call.node or 0].excluded != "undelivered"

    def _was_asked_again(self, recorded: Recorded) -> bool:
        """Whether its reply was lost on the way, and the agent got another."""
        if self._was_delivered(recorded):
            return False
        lost, *later = self.trace.nodes[recorded.call.node :]
        return any(node.call is not None and node.parent == lost.parent for node in later)


def _answered(trace: Trace) -> list[Recorded]:
    found: list[Recorded] = []
    turn, before = 0, None
    for index, call in enumerate(trace.calls):
        if call.node is None:
            continue
        nodes = [trace.nodes[node] for node in trace.path(call.node)]
        prompt = [trace.messages[node.message] for node in nodes[:-1]]
        # Between the calls of two attempts lies an interruption, which was not the agent's time.
        same_play = before is not None and before.replayed == call.replayed
        gap = max(call.started - before.started - before.seconds, 0) if before and same_play else None
        found.append(Recorded(index, call, turn, prompt, trace.tool_lists[nodes[0].tools or 0], gap, _replied(prompt)))
        if call.kind != "side":
            turn, before = turn + 1, call
    return found


def _next_calls(calls: list[Recorded], kept: int) -> list[Recorded]:
    """The calls that hold the results of the last kept turns: those made before any later reply was known."""
    later = [each for each in calls if each.index >= kept and each.call.kind != "side"]
    return later[:1] + [each for each in later[1:] if each.call.started < later[0].call.started + later[0].call.seconds]


def _replied(messages: list[Message]) -> int:
    return next((at for at in range(len(messages), 0, -1) if messages[at - 1].role == "assistant"), 0)
