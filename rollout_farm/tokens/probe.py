"""Finds a template's traits by rendering small conversations and looking at what comes out."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from rollout_farm.errors import ApiError
from rollout_farm.tokens.formats import installed_formats, load_format
from rollout_farm.tokens.formats.base import ToolFormat
from rollout_farm.tokens.layout import Layout
from rollout_farm.tokens.template import Template, TemplateRefusal
from rollout_farm.tokens.traits import TemplateTraits
from rollout_farm.tokens.vocabulary import Vocabulary
from rollout_farm.trace.messages import Message, Tool, ToolCall, Tools

LAST_ARGUMENT = "ProbeValue"
ARGUMENTS = json.dumps({"probe_key": LAST_ARGUMENT})

_THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
_PARAMETERS = {"probe_key": {"type": "string", "description": "A key."}}
_TOOL = Tool("probe_tool", "ProbeDescription", {"type": "object", "properties": _PARAMETERS, "required": ["probe_key"]})
# Mistral's templates take only ids of nine characters.
_CALL, _OTHER_CALL = ToolCall("probe0001", _TOOL.name, ARGUMENTS), ToolCall("probe0002", "other_tool", ARGUMENTS)
_SYSTEM, _NOTE = Message.of("system", "ProbeSystem"), Message.of("system", "ProbeNote")
_USER, _AGAIN = Message.of("user", "ProbeUser"), Message.of("user", "ProbeAgain")
_REPLY = Message.of("assistant", "ProbeReply")
_CALLING = Message("assistant", tool_calls=(_CALL,))
_RESULT = Message.of("tool", "ProbeResult", tool_call_id=_CALL.id)


def probe(
    template: Template, vocabulary: Vocabulary, stops: Collection[str], tool_format: ToolFormat | None
) -> TemplateTraits:
    """Raises TemplateRefusal if the template cannot hold a plain conversation."""
    prober = _Prober(Layout(template, vocabulary, TemplateTraits()), set(stops))
    prober.plain_turns()
    prober.tools(tool_format)
    prober.system_messages()
    prober.reasoning()
    prober.trimming()
    prober.images()
    return prober.layout.traits


class _Prober:
    def __init__(self, layout: Layout, stops: set[str]) -> None:
        self.layout = layout
        self._stops = stops
        self._tools: tuple[Tool, ...] = ()

    def _record(self, **traits: Any) -> None:
        self.layout = self._assuming(**traits)

    def _assuming(self, **traits: Any) -> Layout:
        return replace(self.layout, traits=replace(self.layout.traits, **traits))

    def _text(self, messages: Sequence[Message], tools: Sequence[Tool] = (), opener: bool = True, **traits: Any) -> str:
        """What the template prints with these traits. It is empty if the template raises, or drops a message."""
        try:
            return self._assuming(**traits).render(messages, tools, opener=opener).text
        except (TemplateRefusal, ApiError):
            return ""

    def _prints_in_order(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        text = self._text(messages, tools)
        places = [text.find(message.text) for message in messages if message.text]
        return all(0 <= first < second for first, second in pairwise(places))

    def plain_turns(self) -> None:
        chat = [_USER, _REPLY, _AGAIN]
        self._record(content_lists=not self._prints_in_order(chat))
        if not self._prints_in_order(chat):
            self.layout.template.render([{"role": "user", "content": "Hello"}])
            raise TemplateRefusal("it does not print a user's and an assistant's messages in order")
        self._record(alternates=not self._prints_in_order([_USER, _AGAIN]))
        self._record(empty_replies=self._prints_in_order([_USER, Message("assistant"), _AGAIN]))

        closing = self._text([_USER, _REPLY], opener=False).partition(_REPLY.text)[2]
        controls = self.layout.vocabulary.pattern.findall(closing)
        end_token = next((token for token in controls if token in self._stops), controls[0] if controls else None)
        self._stops.update([end_token] if end_token else [])
        self._record(end_token=end_token)

    def tools(self, tool_format: ToolFormat | None) -> None:
        offer = self._text([_USER], [_TOOL])
        self._record(shows_tools=_TOOL.name in offer)
        tools = self._tools = (_TOOL,) if self.layout.traits.shows_tools else ()

        as_object = self._text([_USER, _CALLING], tools, arguments="object")
        as_string = self._text([_USER, _CALLING], tools, arguments="string")
        if LAST_ARGUMENT in as_object:
            self._record(arguments="either" if as_string == as_object else "object")
        elif LAST_ARGUMENT in as_string:
            self._record(arguments="string")
        if not self._prints_in_order([_USER, _CALLING, _RESULT], tools):
            self._record(tool_role=False)
        both = Message("assistant", tool_calls=(_CALL, _OTHER_CALL))
        self._record(parallel_calls=bool(self._text([_USER, both], tools)))

        exchange = self._text([_USER, _CALLING, _RESULT], tools).partition(_RESULT.text)[0]
        before, argument, after = exchange.rpartition(LAST_ARGUMENT)
        ending = min((after.partition(stop)[0] for stop in self._stops if stop in after), key=len, default=None)
        self._record(call_ending=ending)
        if self.layout.traits.arguments is None:
            named = (each for each in map(load_format, ("granite", "hermes")) if each.opening in offer)
            self._record(tool_format=tool_format or next(named, None), call_ending=None)
        elif tool_format or ending is None:
            self._record(tool_format=tool_format)
        else:
            # An opener's `<think>` starts as `<tool_call>` does.
            reply = before[len(re.sub(r"<\w*$", "", commonprefix([before, offer]))) :]  # noqa: RUF071
            self._record(tool_format=_format_of(reply + argument + ending))

        later = ([_USER, _REPLY], [_USER, _REPLY, _AGAIN], [_USER, _REPLY, _AGAIN, _CALLING, _RESULT])
        tails = [[self._text(chat, given).partition(_REPLY.text)[2] for chat in later] for given in (tools, ())]
        self._record(tools_in_later_turns=tails[0] != tails[1])

    def system_messages(self) -> None:
        self._record(first_system=bool(self._text([_SYSTEM, _USER])))
        chats = (
            [_SYSTEM, _NOTE, _USER],
            [_USER, _REPLY, _NOTE],
            [_SYSTEM, _USER, _REPLY, _NOTE, _AGAIN],
            [_USER, _CALLING, _RESULT, _NOTE, _REPLY, _AGAIN],
        )
        in_place = all(self._prints_in_order(chat, tools) for chat in chats for tools in ((), self._tools))
        self._record(later_system=self.layout.traits.first_system and in_place)

    def reasoning(self) -> None:
        source, controls = self.layout.template.source, self.layout.vocabulary.controls
        tags = next((tags for tags in _THINKING_TAGS if tags[0] in source or tags[1] in source), None)
        self._record(thinking_tags=tags or next((tags for tags in _THINKING_TAGS if tags[1] in controls), None))

        thought = "ProbeThought"
        reply = Message.of("assistant", _REPLY.text, reasoning=thought)
        calling = Message("assistant", reasoning=thought, tool_calls=(_CALL,))
        for key in ("reasoning_content", "reasoning", "thinking"):
            last = self._text([_USER, reply], opener=False, reasoning_key=key)
            if thought in last + self._text([_USER, calling, _RESULT], self._tools, reasoning_key=key):
                self._record(reasoning_key=key)
                break
        else:
            if not tags:
                return
            self._record(reasoning_key="content")
        if thought not in self._text([_USER, reply, _AGAIN]):
            kept = thought in self._text([_USER, calling, _RESULT], self._tools)
            self._record(drops_reasoning="at_user" if kept else "always")

    def trimming(self) -> None:
        chat = [_SYSTEM, _USER, _CALLING, _RESULT, _NOTE, _REPLY, _AGAIN]
        verbatim = []
        for role in ("system", "user", "tool"):
            padded = [
                Message.of(m.role, f"\n {m.text} \n", tool_call_id=m.tool_call_id) if m.role != "assistant" else m
                for m in chat
            ]
            texts = [
                (self._text(padded, tools), self._text(padded, tools, verbatim_roles=(role,)))
                for tools in ((), self._tools)
            ]
            if all(inside and inside == outside for inside, outside in texts):
                verbatim.append(role)
        self._record(verbatim_roles=tuple(verbatim))

    def images(self) -> None:
        def controls(images: int) -> list[str]:
            content = [*[{"type": "image"}] * images, {"type": "text", "text": _USER.text}]
            try:
                text = self.layout.template.render([{"role": "user", "content": content}])
            except TemplateRefusal:
                return []
            return self.layout.vocabulary.pattern.findall(text)

        one, two = controls(1), controls(2)
        added = [token for token in dict.fromkeys(two) if (one.count(token), two.count(token)) == (1, 2)]
        # Of a start token, a placeholder and an end token, the placeholder.
        self._record(image_token=added[len(added) // 2] if added else None)


def _format_of(call: str) -> ToolFormat | None:
    """The format that reads back the call which the template wrote. Of several, one that opens its calls that way."""

    def reads_back(candidate: ToolFormat) -> bool:
        calls = candidate.read(call, Tools((_TOOL,)))[1]
        found = [(name, arguments.replace(" ", "")) for name, arguments in calls]
        return found == [(_TOOL.name, ARGUMENTS.replace(" ", ""))]

    return min(filter(reads_back, installed_formats()), key=lambda each: each.opening not in call, default=None)
