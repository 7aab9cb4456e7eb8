"""The tokens that lead a reply to its answer or to a call, read off a stand-in reply that the template prints."""

import json
import re
from array import array
from collections.abc import Iterable
from functools import cache
from os.path import commonprefix
from typing import Literal

from rollout_farm.errors import ApiError
from rollout_farm.tokens.base import shared
from rollout_farm.tokens.formats.base import WrittenCall
from rollout_farm.tokens.layout import Layout
from rollout_farm.tokens.template import TemplateRefusal
from rollout_farm.trace.messages import Message, Tool, ToolCall
from rollout_farm.trace.trace import TokenIds

Reasoning = Literal["absent", "possible", "open", "closed"]
"""How far a reply's reasoning is. It is absent if the model has none, or if the template has already closed it."""

_QUESTION, _THOUGHT, _ANSWER = Message.of("user", "LeadQuestion"), "LeadThought", "LeadAnswer"
_PARAMETERS = {"key": {"type": "string", "description": "A key."}}
_TOOL = Tool("lead_tool", "A tool.", {"type": "object", "properties": _PARAMETERS, "required": ["key"]})
# What these have in common is the lead. Their ids end in labels that differ, as a model numbers its calls itself.
_CALLS = (
    ToolCall(f"call_{'a' * 24}_1", _TOOL.name, json.dumps({"key": "a"})),
    ToolCall(f"call_{'b' * 24}_2", _TOOL.name, "{}"),
)


class Leads:
    """Each method takes the template's `opener`, and the `ids` of the reply so far."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._vocabulary = layout, layout.vocabulary
        self._opening, closing = layout.traits.thinking_tags or ("", "")
        control = self._vocabulary.pattern.search(closing)
        self._closing = control[0] if control else closing
        self.closing: int | str = self._vocabulary.controls.get(self._closing, closing)
        """The token or the text at which reasoning ends."""
        self.opening_length = len(self._encode(self._opening))
        self._turn = cache(self._printed_turn)

    def reasoning(self, opener: TokenIds, ids: TokenIds) -> Reasoning:
        if not self._opening:
            return "absent"
        before = self._vocabulary.decode_shielded(opener)
        if before.rstrip().endswith(self._closing):
            return "absent"
        text = before + self._vocabulary.decode_shielded(ids)
        opening = self._opening.strip()
        start = before.rfind(opening) if opening in before else text.find(opening)
        if start < 0 or text[len(before) : start].strip():
            return "possible"
        end = text.find(self._closing, start + len(opening))
        return "open" if end < 0 else "closed" if end >= len(before) else "absent"

    def to_close(self) -> TokenIds:
        """What ends open reasoning, and leaves the model free in what follows."""
        return self._encode(self._closing)

    def to_answer(self, opener: TokenIds, ids: TokenIds) -> TokenIds:
        return self._encode(self._answer_text(self.reasoning(opener, ids), ids))

    def to_calls(self, opener: TokenIds, ids: TokenIds, names: Iterable[str]) -> list[TokenIds]:
        """For each tool, up to its arguments. It ends where the tokens would end, whatever the arguments are."""
        state = self.reasoning(opener, ids)
        texts = [self._text(state, ids, call) for call in _CALLS]
        # In `ls(`, tokens join the bracket to what follows it. Without it, the model could make the name longer.
        before, bracketed, _ = texts[0].partition(f"{_TOOL.name}(")
        texts = [before + bracketed] if bracketed else texts
        shielded = map(self._vocabulary.shield, names)
        return [shared([self._encode(text.replace(_TOOL.name, name)) for text in texts]) for name in shielded]

    def prefill(self, opener: TokenIds, begun: Message) -> TokenIds:
        """A reply as far as the client wrote it. It may have stopped inside the reasoning."""
        state, vocabulary, none = self.reasoning(opener, array("i")), self._vocabulary, array("i")
        text = vocabulary.shield(begun.text)
        if state in ("possible", "open") and (begun.reasoning or begun.text.lstrip().startswith(self._opening)):
            opening = "" if state == "open" else self._opening
            if begun.reasoning:
                text = vocabulary.shield(begun.reasoning) + (text and self._answer_text("open", none) + text)
            else:
                text = vocabulary.shield(begun.text.lstrip().removeprefix(self._opening))
                text = text.replace(vocabulary.shield(self._closing), self._closing, 1)
            return self._encode(opening + text)
        return self._encode(self._answer_text(state, none) + text)

    def spelled(self, ids: TokenIds) -> list[int | str]:
        """The control tokens among `ids`, and the text between them."""
        return self._vocabulary.pieces(ids)

    def _encode(self, text: str) -> TokenIds:
        return self._vocabulary.encode(text, continues=True)[0]

    def _answer_text(self, state: Reasoning, ids: TokenIds) -> str:
        return self._text(state, ids, None).partition(_ANSWER)[0]

    def _text(self, state: Reasoning, ids: TokenIds, call: ToolCall | None) -> str:
        """What follows `ids` in a reply that is `call`, or else the stand-in answer."""
        plain, closing = self._turn(call, ""), self._closing
        if state == "possible" or not closing:
            return plain
        # The same token may also close the answer.
        is_empty_thought = closing in plain.partition(_TOOL.name if call else _ANSWER)[0]
        bare = plain.partition(closing)[2] if is_empty_thought else plain
        if state == "absent":
            return bare.lstrip()
        ending = self._turn(call, _THOUGHT).partition(_THOUGHT)[2]
        ending = ending if closing in ending else closing + bare
        if state == "open":
            return ending
        # A token may have run on past a closing tag that is only text.
        beyond = self._vocabulary.decode_shielded(ids).rpartition(closing)[2]
        return ending.partition(closing)[2].removeprefix(beyond)

    def _printed_turn(self, call: ToolCall | None, thought: str) -> str:
        """A stand-in reply, from where it departs from the template's opener."""
        layout, traits = self._layout, self._layout.traits
        reply = Message.of("assistant", "" if call else _ANSWER, reasoning=thought, tool_calls=(call,) if call else ())
        tools = [_TOOL] if call and traits.shows_tools else []
        try:
            text = layout.render([_QUESTION, reply], tools, opener=False).text.rpartition(_QUESTION.text)[2]
            opener = layout.render([_QUESTION], tools).text.rpartition(_QUESTION.text)[2]
        except (TemplateRefusal, ApiError):
            text = opener = ""
        # An opener's `<think>` starts as `<tool_call>` does.
        start = len(re.sub(r"<[^<>\s]*$", "", commonprefix([text, opener])))  # noqa: RUF071
        start = next((m.start() for m in self._vocabulary.pattern.finditer(text) if m.start() < start < m.end()), start)
        if call and _TOOL.name not in text[start:]:
            return traits.history_format.write([WrittenCall(call.name, call.arguments)])
        return text[start:]
