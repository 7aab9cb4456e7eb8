"""Messages to prompt text: put them in a shape that the template accepts, and find each one in what it prints."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

from msgspec.structs import replace

from rollout_farm.errors import ApiError
from rollout_farm.tokens.formats.base import WrittenCall
from rollout_farm.tokens.marks import MarkedStr, Span, mark, unmark
from rollout_farm.tokens.replies import label_of
from rollout_farm.tokens.template import Template, TemplateRefusal, TemplateTurn
from rollout_farm.tokens.traits import TemplateTraits
from rollout_farm.tokens.vocabulary import Vocabulary
from rollout_farm.trace.messages import Hosted, Image, Message, Text, Tool, ToolCall, Tools

_Parts = list[str | None]
"""Marked text, and None for an image."""


@dataclass(frozen=True, slots=True)
class PromptText:
    """A conversation as the template printed it."""

    text: str
    spans: list[Span | None]
    """Where each message's own text is. None if the template printed nothing of it."""


@dataclass(frozen=True, slots=True)
class Layout:
    template: Template
    vocabulary: Vocabulary
    traits: TemplateTraits

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, opener: bool = True) -> PromptText:
        """Raises TemplateRefusal, or ApiError for content that the template would lose."""
        schemas = [self.vocabulary.shield_json(_schema(tool)) for tool in tools]
        prompt = self._render_marked(messages, schemas, opener, mark_blanks=False)
        if None in prompt.spans:
            # Marks make an empty message non-empty, so they can be trusted only if the text comes out the same.
            try:
                marked = self._render_marked(messages, schemas, opener, mark_blanks=True)
            except TemplateRefusal:
                return prompt
            return marked if marked.text == prompt.text else prompt
        return prompt

    def render_request(self, messages: Sequence[Message], tools: Tools) -> PromptText:
        """As `render`, for a client's request: every failure is an ApiError."""
        try:
            try:
                return self.render(messages, tools.items)
            except TemplateRefusal:
                # gpt-oss, for one, takes no turn that has reasoning, text and calls all together.
                plainer = [replace(m, reasoning="") if m.tool_calls and m.text else m for m in messages]
                return self.render(plainer, [self._printable(tool) for tool in tools.items])
        except TemplateRefusal as error:
            raise ApiError("invalid", f"the model's chat template refuses this conversation: {error}") from None
        except RecursionError:
            raise ApiError("invalid", "a tool's schema is nested too deeply", "tools") from None

    def _printable(self, tool: Tool) -> Tool:
        """`tool`, with its schema moved into its description if the template fails on that schema."""
        try:
            self.render([Message.of("user", "Hello")], [tool])
        except TemplateRefusal:
            description = f"{tool.description}\nParameters: {json.dumps(tool.parameters, ensure_ascii=False)}"
            return Tool(tool.name, description, {"type": "object", "properties": {}, "required": []})
        return tool

    def _render_marked(
        self, messages: Sequence[Message], schemas: list[Any], opener: bool, *, mark_blanks: bool
    ) -> PromptText:
        builder = _TurnBuilder(self.vocabulary, self.traits, mark_blanks)
        described = ""
        if schemas and self.traits.describes_tools:
            described = self.traits.history_format.describe(Tools(tuple(Tool(**s["function"]) for s in schemas)))
        turns = builder.turns(messages, described)
        try:
            marked = self.template.render(turns, schemas, opener=opener)
        except TemplateRefusal:
            lead = sum(1 for _ in takewhile(lambda turn: turn["role"] == "system", turns))
            if turns[lead:] and turns[lead]["role"] == "user":
                raise
            # Many templates insist that a user speaks first.
            turns.insert(lead, {"role": "user", "content": builder.content([])})
            marked = self.template.render(turns, schemas, opener=opener)
        text, found = unmark(marked)

        own: list[list[Span]] = [[] for _ in messages]
        for label, (index, required) in enumerate(builder.labels):
            if label in found:
                own[index].append(found[label])
            elif required:
                raise ApiError("invalid", f"the model's chat template would drop a {messages[index].role} message")
        position = 0
        for index, message in enumerate(messages):
            for _ in message.images:
                token = self.traits.image_token or ""
                if (position := text.find(token, position)) < 0:
                    raise ApiError("invalid", "the model's chat template would drop an image of this conversation")
                own[index].append(Span(position, position := position + len(token)))
        return PromptText(
            text, [Span(min(s.start for s in spans), max(s.end for s in spans)) if spans else None for spans in own]
        )


class _TurnBuilder:
    """Turns messages into the turns that one rendering gives to the template, and marks their text."""

    def __init__(self, vocabulary: Vocabulary, traits: TemplateTraits, mark_blanks: bool) -> None:
        self._vocabulary, self._traits, self._mark_blanks = vocabulary, traits, mark_blanks
        self.labels: list[tuple[int, bool]] = []
        """For each mark: its message, and whether the template must print it."""
        self._calls: dict[str, tuple[str, str]] = {}
        """For the id of each call so far: the id that the template gets, and the tool's name."""
        self._count = 0

    def turns(self, messages: Sequence[Message], described: str = "") -> list[TemplateTurn]:
        """`described` is the list of tools, where it is to go at the end of the system prompt."""
        traits = self._traits
        turns: list[TemplateTurn] = []
        leading = True
        for index, message in enumerate(messages):
            leading = leading and message.role == "system"
            role = message.role
            if role == "system" and not (traits.first_system if leading else traits.later_system):
                role = "user"
            if role == "tool" and not traits.tool_role:
                role = "user"
            parts = self._parts(index, message, role)
            if role == "assistant" and not (traits.empty_replies or message.tool_calls or message.text.strip()):
                continue
            previous = turns[-1]["role"] if turns else None
            if role == previous and ((leading and not traits.later_system) or (role == "user" and traits.alternates)):
                turns[-1]["content"] += ["\n\n", *parts]
            elif role == "assistant":
                turns += self._assistant(index, message, parts)
            else:
                turns.append({"role": role, "content": parts})
                if role == "tool":
                    call_id, name = self._calls.get(message.tool_call_id) or self._shown(message.tool_call_id, "")
                    turns[-1] |= {"tool_call_id": call_id, "name": name}
        if described and turns and turns[0]["role"] == "system":
            turns[0]["content"] += ["\n\n", described]
        elif described:
            turns.insert(0, {"role": "system", "content": [described]})
        if traits.alternates:
            for position, (first, second) in reversed(list(enumerate(pairwise(turns), 1))):
                if first["role"] == second["role"] == "assistant":
                    turns.insert(position, {"role": "user", "content": []})
        return [turn | {"content": self.content(turn["content"])} for turn in turns]

    def content(self, parts: _Parts) -> str | list[dict[str, str]]:
        if None not in parts:
            text = "".join(part or "" for part in parts)
            return [{"type": "text", "text": MarkedStr(text)}] if self._traits.content_lists else text
        return [{"type": "image"} if part is None else {"type": "text", "text": MarkedStr(part)} for part in parts]

    def _shown(self, call_id: str, name: str) -> tuple[str, str]:
        shown = self._traits.history_format.shown_id(call_id, name, label_of(call_id), self._count)
        return self._vocabulary.shield(shown), self._vocabulary.shield(name)

    def _mark(self, index: int, shielded: str, *, required: bool, trimmed: bool = True) -> str:
        self.labels.append((index, required))
        return MarkedStr(mark(shielded, len(self.labels) - 1, trimmed=trimmed))

    def _parts(self, index: int, message: Message, role: str) -> _Parts:
        parts: _Parts = []
        for part in message.content:
            match part:
                case Hosted():
                    raise ApiError("invalid", f"a {part.kind!r} block is understood only by its own provider's API")
                case Image() if not self._traits.image_token:
                    raise ApiError("invalid", "the model's chat template has no place for images")
                case Image():
                    parts.append(None)
                case Text() if parts and parts[-1] is not None:
                    parts[-1] += "\n" + part.text
                case Text():
                    parts.append(part.text)
        if not parts and not message.tool_calls:
            parts.append("")
        trimmed = role not in self._traits.verbatim_roles
        # Some templates print either the text of a turn or its calls.
        required = not message.tool_calls
        for position, text in enumerate(parts):
            if text is not None and (text.strip() or (self._mark_blanks and not message.tool_calls)):
                shielded = self._vocabulary.shield(text)
                parts[position] = self._mark(index, shielded, required=required and bool(text.strip()), trimmed=trimmed)
        return parts

    def _assistant(self, index: int, message: Message, parts: _Parts) -> list[TemplateTurn]:
        traits, shield = self._traits, self._vocabulary.shield
        turn: TemplateTurn = {"role": "assistant", "content": parts}
        ids = []
        for call in message.tool_calls:
            self._calls[call.id] = self._shown(call.id, call.name)
            self._count += 1
            ids.append(self._calls[call.id][0])
        if message.tool_calls and traits.arguments is None:
            calls = [WrittenCall(shield(call.name), shield(call.arguments or "{}")) for call in message.tool_calls]
            parts.append(self._mark(index, traits.history_format.write(calls), required=True))
        if message.reasoning.strip() and traits.reasoning_key:
            reasoning = self._mark(index, shield(message.reasoning), required=False)
            if traits.reasoning_key == "content" and traits.thinking_tags:
                parts.insert(0, reasoning.join(traits.thinking_tags))
            else:
                turn[traits.reasoning_key] = reasoning
        if not message.tool_calls or traits.arguments is None:
            return [turn]
        first, *rest = (self._call(index, *pair) for pair in zip(message.tool_calls, ids, strict=True))
        if traits.text_after_results and message.text.strip():
            return [turn, {"role": "assistant", "content": [], "tool_calls": [first, *rest]}]
        if traits.parallel_calls:
            return [turn | {"tool_calls": [first, *rest]}]
        return [
            turn | {"tool_calls": [first]},
            *({"role": "assistant", "content": [], "tool_calls": [c]} for c in rest),
        ]

    def _call(self, index: int, call: ToolCall, shown_id: str) -> dict[str, Any]:
        shield = self._vocabulary.shield
        arguments: Any = shield(call.arguments.strip() or "{}")
        if self._traits.arguments != "string":
            try:
                parsed = self._vocabulary.shield_json(json.loads(call.arguments.strip() or "{}"))
            except (ValueError, RecursionError):
                parsed = None
            if isinstance(parsed, dict):
                arguments = parsed
            elif self._traits.arguments == "object":
                arguments = {"arguments": arguments}
        name = self._mark(index, shield(call.name), required=not self._traits.names_in_ids)
        if self._traits.names_in_ids:
            shown_id = self._mark(index, shown_id, required=True)
        return {"id": shown_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _schema(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
