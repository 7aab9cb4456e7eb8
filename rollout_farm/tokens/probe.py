"""Finds a template's traits by rendering small conversations and looking at what comes out."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, pairwise
from os.path import commonprefix
from typing import Any

from rollout_farm.errors import ApiError
from rollout_farm.tokens.formats import installed_formats, load_format
from rollout_farm.tokens.formats.base import ToolFormat, WrittenCall
from rollout_farm.tokens.layout import Layout
from rollout_farm.tokens.reasoning import CHANNEL_TAGS, THINKING_TAGS
from rollout_farm.tokens.replies import read_text
from rollout_farm.tokens.template import Template, TemplateRefusal
from rollout_farm.tokens.traits import TemplateTraits
from rollout_farm.tokens.vocabulary import Vocabulary
from rollout_farm.trace.messages import Message, Tool, ToolCall, Tools

LAST_ARGUMENT = "ProbeValue"
ARGUMENTS = json.dumps({"probe_key": LAST_ARGUMENT})

_OF_THINKING = re.compile("think|thought|reasoning", re.IGNORECASE)
_INSEPARABLE = (
    "we cannot tell the model's reasoning from its answer, so rewards would read both; "
    "set model.tool_format to a class whose thinking_tags say what the reasoning stands between"
)
_PARAMETERS = {"probe_key": {"type": "string", "description": "A key."}}
_TOOL = Tool("probe_tool", "ProbeDescription", {"type": "object", "properties": _PARAMETERS, "required": ["probe_key"]})
_TOOLS = Tools((_TOOL,))
# Mistral's templates take only ids of nine characters.
_CALL, _OTHER_CALL = ToolCall("probe0001", _TOOL.name, ARGUMENTS), ToolCall("probe0002", "other_tool", ARGUMENTS)
_SYSTEM, _NOTE = Message.of("system", "ProbeSystem"), Message.of("system", "ProbeNote")
_USER, _AGAIN = Message.of("user", "ProbeUser"), Message.of("user", "ProbeAgain")
_REPLY = Message.of("assistant", "ProbeReply")
_THINKING = Message.of("assistant", _REPLY.text, reasoning="ProbeThought")
_CALLING = Message("assistant", tool_calls=(_CALL,))
_RESULT = Message.of("tool", "ProbeResult", tool_call_id=_CALL.id)


def probe(
    template: Template, vocabulary: Vocabulary, stops: Collection[str], tool_format: ToolFormat | None
) -> TemplateTraits:
    """Raises TemplateRefusal if the template cannot hold a plain conversation."""
    prober = _Prober(Layout(template, vocabulary, TemplateTraits()), set(stops))
    prober.plain_turns()
    prober.channels()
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

    def channels(self) -> None:
        source = self.layout.template.source
        if tags := next((tags for tags in CHANNEL_TAGS if tags[0].strip() in source and tags[1] in source), None):
            self._record(channels=CHANNEL_TAGS[tags], thinking_tags=tags)

    def tools(self, tool_format: ToolFormat | None) -> None:
        source, controls = self.layout.template.source, self.layout.vocabulary.controls
        formats = [tool_format] if tool_format else installed_formats()
        offer = self._text([_USER], [_TOOL])
        shown = _TOOL.name in offer
        tools = self._tools = (_TOOL,) if shown else ()
        self._arguments(tools)
        if not self._prints_in_order([_USER, _CALLING, _RESULT], tools):
            self._record(tool_role=False)
        both = Message("assistant", tool_calls=(_CALL, _OTHER_CALL))
        self._record(parallel_calls=bool(self._text([_USER, both], tools)))
        talking = self._text([_USER, Message.of("assistant", _REPLY.text, tool_calls=(_CALL,)), _RESULT], tools)
        self._record(text_after_results=_REPLY.text in talking.partition(_RESULT.text)[2])

        if tool_format is None and self.layout.traits.arguments:
            tool_format = self._format_of_calls(formats, offer)
        elif tool_format is None and shown:
            # The template tells the model how to call, or else the model has a token for it that only one format uses.
            openings = [each.opening for each in formats]
            told = (each for each in map(load_format, ("granite", "hermes")) if each.opening in offer)
            own = (each for each in formats if each.opening in controls and openings.count(each.opening) == 1)
            tool_format = next(chain(told, own), None)
        elif tool_format is None:
            known = (each for each in formats if each.opening in controls and each.opening in source)
            tool_format = next((each for each in known if each.describe(_TOOLS)), None)
        self._record(tool_format=tool_format)
        describes = bool(not shown and tool_format and tool_format.describe(_TOOLS))
        self._record(shows_tools=shown or describes, describes_tools=describes)
        tools = self._tools = (_TOOL,) if shown or describes else ()
        if self.layout.traits.arguments:
            self._record(call_ending=self._call(tool_format)[1])

        later = ([_USER, _REPLY], [_USER, _REPLY, _AGAIN], [_USER, _REPLY, _AGAIN, _CALLING, _RESULT])
        tails = [[self._text(chat, given).partition(_REPLY.text)[2] for chat in later] for given in (tools, ())]
        self._record(tools_in_later_turns=tails[0] != tails[1])

    def _arguments(self, tools: Sequence[Tool]) -> None:
        for names_in_ids in (False, True):
            as_object = self._text([_USER, _CALLING], tools, arguments="object", names_in_ids=names_in_ids)
            as_string = self._text([_USER, _CALLING], tools, arguments="string", names_in_ids=names_in_ids)
            if LAST_ARGUMENT in as_object:
                self._record(arguments="either" if as_string == as_object else "object", names_in_ids=names_in_ids)
                return
            if LAST_ARGUMENT in as_string:
                self._record(arguments="string", names_in_ids=names_in_ids)
                return

    def _call(self, tool_format: ToolFormat | None) -> tuple[str, str | None]:
        """The prompt up to a call's last argument, and from there to the end token if there is one."""
        exchange = self._text([_USER, _CALLING, _RESULT], self._tools, tool_format=tool_format)
        before, argument, after = exchange.partition(_RESULT.text)[0].rpartition(LAST_ARGUMENT)
        stops = {*self._stops, tool_format.end_token if tool_format else None}
        endings = (after.partition(stop)[0] for stop in stops if stop and stop in after)
        return before + argument, min(endings, key=len, default=None)

    def _format_of_calls(self, formats: Sequence[ToolFormat], offer: str) -> ToolFormat | None:
        """The format that reads back a call which the template wrote. Of several, the one that writes most like it."""
        found, printed = {}, cache(self._call)
        for each in formats:
            # Most formats change nothing in what is printed, and rendering is slow.
            call, ending = printed(each if each.end_token or self.layout.traits.names_in_ids else None)
            # An opener's `<think>` starts as `<tool_call>` does.
            reply = call[len(re.sub(r"<[^<>]*$", "", commonprefix([call, offer]))) :] + (ending or "")  # noqa: RUF071
            read = read_text(self.layout.vocabulary, replace(self.layout.traits, tool_format=each), "", reply, _TOOLS)
            calls = [(made.name, _squeezed(made.arguments)) for made in read.tool_calls]
            if ending is not None and calls == [(_TOOL.name, _squeezed(ARGUMENTS))]:
                written = _squeezed(each.write([WrittenCall(_TOOL.name, ARGUMENTS)]))
                # Formats forgive much, so one whose own marker is missing has only found the JSON in another's call.
                if each.opening in reply or written in _squeezed(reply):
                    found[each] = (-len(read.text), written in _squeezed(reply), len(each.opening))
        return max(found, key=found.__getitem__, default=None)

    def system_messages(self) -> None:
        # Mistral Nemo's template moves it to the newest user message, and drops it after a tool's result.
        moves = _SYSTEM.text in self._text([_SYSTEM, _USER, _REPLY, _AGAIN]).partition(_REPLY.text)[2]
        self._record(first_system=bool(self._text([_SYSTEM, _USER])) and not moves)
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
        tags = self.layout.traits.history_format.thinking_tags
        tags = tags or next((tags for tags in THINKING_TAGS if tags[0] in source or tags[1] in source), None)
        if not self.layout.traits.channels:
            self._record(thinking_tags=tags or next((tags for tags in THINKING_TAGS if tags[1] in controls), None))

        thought = _THINKING.reasoning
        reply = _THINKING
        calling = Message("assistant", reasoning=thought, tool_calls=(_CALL,))
        for key in ("reasoning_content", "reasoning", "thinking"):
            last = self._text([_USER, reply], opener=False, reasoning_key=key)
            if thought in last + self._text([_USER, calling, _RESULT], self._tools, reasoning_key=key):
                self._record(reasoning_key=key)
                self._check_reasoning(last)
                break
        else:
            if not tags:
                self._unprinted_reasoning()
                return
            self._record(reasoning_key="content")
        if thought not in self._text([_USER, reply, _AGAIN]):
            kept = thought in self._text([_USER, calling, _RESULT], self._tools)
            self._record(drops_reasoning="at_user" if kept else "always")

    def _check_reasoning(self, printed: str) -> None:
        """A reply as the template `printed` it must read back, if need be with the tags that stand around it there."""
        before, thought, after = printed.partition(_USER.text)[2].partition(_THINKING.reasoning)
        closing, answer, end = after.partition(_REPLY.text)
        if not thought:
            self._unprinted_reasoning()
            return
        end = min((end.partition(stop)[0] for stop in self._stops if stop in end), key=len, default="")
        opener = self._text([_USER]).partition(_USER.text)[2]
        # Where the template's own opener leaves off, or would if it did not close the reasoning.
        start = len(re.sub(r"[<\[][^<>\[\]]*$", "", commonprefix([opener, before])))  # noqa: RUF071
        candidates = [self.layout.traits.thinking_tags]
        opening = "".join(re.findall(r"[<\[][^<>\[\]]+[>\]]", before)[-1:])
        # Any other token there is one that every reply follows, whether it reasons or not.
        if closing.strip() and (_OF_THINKING.search(opening) or closing.strip().replace("/", "") == opening):
            candidates.append((opening, closing.strip()))
        for tags in candidates:
            traits = replace(self.layout.traits, thinking_tags=tags)
            reply = before[start:] + thought + closing + answer + end
            read = read_text(self.layout.vocabulary, traits, before[:start], reply, Tools())
            if (read.reasoning, read.text.strip()) == (thought, _REPLY.text):
                self._record(thinking_tags=tags)
                return
        raise TemplateRefusal(_INSEPARABLE)

    def _unprinted_reasoning(self) -> None:
        """The template prints no reasoning in a plain reply, but its tokens or its opener may betray some."""
        if self.layout.traits.thinking_tags:
            return
        named = [token for token in self.layout.vocabulary.controls if _OF_THINKING.search(token)]
        ends = [token for token in named if re.search("/|end|close", token, re.IGNORECASE)]
        if len(named) == 2 and len(ends) == 1:
            self._record(thinking_tags=(named[1 - named.index(ends[0])], ends[0]))
        elif _OF_THINKING.search(self._text([_USER]).partition(_USER.text)[2]):
            raise TemplateRefusal(_INSEPARABLE)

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


def _squeezed(text: str) -> str:
    return "".join(text.split())
