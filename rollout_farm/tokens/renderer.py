"""The renderer for any chat template.

A later turn is rendered after a tiny stand-in for the history, and only what follows the stand-in is tokenised.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import takewhile

import msgspec

from rollout_farm.errors import ApiError
from rollout_farm.plugins import installed
from rollout_farm.tokens.base import Rendering
from rollout_farm.tokens.layout import Layout, PromptText
from rollout_farm.tokens.leads import Leads
from rollout_farm.tokens.marks import GUARD, Span
from rollout_farm.tokens.probe import ARGUMENTS, LAST_ARGUMENT
from rollout_farm.tokens.replies import read_reply
from rollout_farm.tokens.switches import Switches, switches_for, with_args
from rollout_farm.trace.calls import Thinking
from rollout_farm.trace.messages import Message, Text, ToolCall, Tools
from rollout_farm.trace.trace import TokenIds, Tokens

_QUESTION, _ANSWER = Message.of("user", "Question"), Message.of("assistant", "Answer")
_NO_TOOLS = Tools()
_CHEAP_CHARACTERS = 1 << 17
"""Less text than this is simply tokenised."""


class TemplateRenderer:
    """Implements `Renderer`."""

    def __init__(
        self,
        layout: Layout,
        stop_ids: Iterable[int],
        *,
        strip_reasoning: bool,
        context_window: int | None,
        fingerprint: dict[str, str],
    ) -> None:
        self._layout, self._vocabulary, self._traits = layout, layout.vocabulary, layout.traits
        self._strip_reasoning = strip_reasoning
        self.stop_ids = frozenset(stop_ids)
        self.context_window = context_window
        self.fingerprint = fingerprint
        self.supports_tools = self._traits.shows_tools and self._traits.tool_format is not None
        self.supports_images = self._traits.image_token is not None
        stops = [re.escape(text) for text, token in self._vocabulary.controls.items() if token in self.stop_ids]
        self._stop = re.compile("|".join(stops) or "(?!)")
        self._control = re.compile(rf"\s*({self._vocabulary.pattern.pattern})")
        self._cached_changes_opener = lru_cache(32)(self._changes_opener)
        self._cached_switches = lru_cache(32)(partial(switches_for, layout))
        self._variants = lru_cache(32)(self._variant)

    def render(self, messages: Sequence[Message], tools: Tools, task_prompt: int = 0) -> Rendering:
        self._check(tools)
        if not messages:
            raise ApiError("invalid", "the conversation has no messages", "messages")
        prompt = self._layout.render_request(messages, tools)
        if task_prompt and GUARD in prompt.text:
            prompt = self._with_markup(prompt, task_prompt)
        spans = self._bodies(prompt, messages, prompt.spans, 0)
        first_prompt = sum(1 for _ in takewhile(lambda message: message.role != "assistant", messages))
        shared = spans[first_prompt].start if first_prompt < len(spans) else len(prompt.text)
        return _rendering(*self._vocabulary.encode(prompt.text, spans, shared=shared))

    def extend(self, history: Sequence[Message], sampled: TokenIds, new: Sequence[Message], tools: Tools) -> Rendering:
        self._check(tools)
        stand_in = self._stand_in(history)
        prompt = self._layout.render_request(
            [*stand_in, *new], tools if self._traits.tools_in_later_turns else _NO_TOOLS
        )
        start = self._end_of_reply(prompt, stand_in)
        end_token = self._sampled_end(prompt.text, start, sampled)
        if end_token is not None:
            start = end_token  # Tokenised with the rest and then left out, as it may swallow the whitespace after it.
        spans = self._bodies(prompt, new, prompt.spans[len(stand_in) :], start)
        spans = [Span(span.start - start, span.end - start) for span in spans]
        return _rendering(
            *self._vocabulary.encode(prompt.text[start:], spans, continues=True), int(end_token is not None)
        )

    def restarts(self, history: Sequence[Message], new: Sequence[Message]) -> bool:
        traits = self._traits
        if not self._strip_reasoning or traits.drops_reasoning == "never":
            return False
        if traits.drops_reasoning == "always":
            return bool(history and history[-1].reasoning)
        as_user = {"user": True, "system": not traits.later_system, "tool": not traits.tool_role, "assistant": False}
        if not any(as_user[message.role] for message in new):
            return False
        return any(message.reasoning for message in takewhile(lambda m: not as_user[m.role], reversed(history)))

    def far_over(self, messages: Sequence[Message], tools: Tools, limit: int) -> int | None:
        texts = [part.text for message in messages for part in message.content if type(part) is Text]
        texts += [call.arguments for message in messages for call in message.tool_calls]
        if self._traits.reasoning_key:
            keeps_all = self._traits.drops_reasoning == "never"
            texts += [m.reasoning for m in takewhile(lambda m: keeps_all or m.role != "user", reversed(messages))]
        texts += [msgspec.json.encode(tools).decode()] if tools else []
        if sum(map(len, texts)) < max(_CHEAP_CHARACTERS, 2 * limit):
            return None
        return fewest if (fewest := self._vocabulary.fewest_tokens(texts)) > limit else None

    def switches(self, asked: Thinking) -> Switches:
        return self._cached_switches(asked)

    def with_args(self, template_args: str) -> "TemplateRenderer":
        return self._variants(template_args) if template_args else self

    @cached_property
    def preamble(self) -> str:
        return self._layout.render_request([_QUESTION], _NO_TOOLS).text.partition(_QUESTION.text)[0]

    @cached_property
    def leads(self) -> Leads:
        return Leads(self._layout)

    def parse(self, opener: TokenIds, sampled: TokenIds, tools: Tools, stop: Sequence[str] = ()) -> Message:
        ids = sampled[:-1] if sampled and sampled[-1] in self.stop_ids else sampled
        return read_reply(self._vocabulary, self._traits, opener, ids, tools, stop, finished=len(ids) < len(sampled))

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode(ids)

    def _variant(self, template_args: str) -> "TemplateRenderer":
        return TemplateRenderer(
            with_args(self._layout, template_args),
            self.stop_ids,
            strip_reasoning=self._strip_reasoning,
            context_window=self.context_window,
            fingerprint=self.fingerprint,
        )

    def _with_markup(self, prompt: PromptText, messages: int) -> PromptText:
        # A tag of several tokens, such as gpt-oss's, is made of those that divide messages.
        tags = self._traits.thinking_tags or ()
        tags = tags if all(tag in self._vocabulary.controls for tag in tags) else ()
        text, guards = self._vocabulary.with_markup(prompt.text, filter(None, prompt.spans[:messages]), tags)
        spans = [span and Span(*(edge - bisect_left(guards, edge) for edge in span)) for span in prompt.spans]
        return PromptText(text, spans)

    def _check(self, tools: Tools) -> None:
        if tools and not self._traits.shows_tools:
            problem = "the model's chat template would drop the tools; use another model, or set model.chat_template"
            raise ApiError("invalid", problem, "tools")
        if tools and not self.supports_tools:
            known = ", ".join(sorted(installed("tool_formats")))
            problem = f"the model's chat template writes tool calls in no known tool_format ({known})"
            raise ApiError("invalid", problem, "tools")

    def _stand_in(self, history: Sequence[Message]) -> list[Message]:
        """All that later turns can depend on: the reply's calls, and a system prompt such as SmolLM3's `/no_think`."""
        calls = tuple(ToolCall(call.id, call.name, ARGUMENTS) for call in history[-1].tool_calls)
        reply = Message("assistant", tool_calls=calls) if calls and self._traits.arguments else _ANSWER
        if history[0].role == "system" and self._cached_changes_opener(history[0].text):
            return [history[0], _QUESTION, reply]
        return [_QUESTION, reply]

    def _changes_opener(self, system: str) -> bool:
        chats = ([_QUESTION], [Message.of("system", system), _QUESTION])
        return (
            len({self._layout.render_request(chat, _NO_TOOLS).text.rpartition(_QUESTION.text)[2] for chat in chats}) > 1
        )

    def _end_of_reply(self, prompt: PromptText, stand_in: Sequence[Message]) -> int:
        span = prompt.spans[len(stand_in) - 1]
        assert span, "a layout refuses to drop text or calls"
        if not stand_in[-1].tool_calls:
            return span.end
        position = prompt.text.find(LAST_ARGUMENT, span.end) + len(LAST_ARGUMENT)
        if position > span.end:
            ending = self._traits.call_ending
            if ending is not None and prompt.text.startswith(ending, position):
                return position + len(ending)
            if stop := self._stop.search(prompt.text, position):
                return stop.start()
        raise ApiError("invalid", "the model's chat template does not show where a turn with tool calls ends")

    def _sampled_end(self, text: str, position: int, sampled: TokenIds) -> int | None:
        """Where the template has the token that the model already ended its reply with, or one that does its job."""
        if not sampled or sampled[-1] not in self.stop_ids:
            return None
        first = match = self._control.match(text, position)
        if self._traits.end_token is None:
            # The model guessed who speaks next. If it guessed wrong, the right role token must still follow.
            return first.start(1) if first and self._vocabulary.controls[first[1]] == sampled[-1] else None
        while match and self._vocabulary.controls[match[1]] not in self.stop_ids:
            match = self._control.match(text, match.end())
        closer = match or first
        if closer and (controls := self._vocabulary.controls)[closer[1]] != sampled[-1]:
            # The token that ends calls may also open their result, as Gemma's does. No other does that job.
            after_calls = self._traits.history_format.end_token
            opens_result = closer[1] == after_calls and not self._control.match(text, closer.end())
            if opens_result or sampled[-1] == controls.get(after_calls or ""):
                return None
        return closer.start(1) if closer else None

    def _bodies(
        self, prompt: PromptText, messages: Sequence[Message], spans: Sequence[Span | None], start: int
    ) -> list[Span]:
        """One span a message, in order. That of a message which the template omits or moves is empty."""
        limits, limit = [], len(prompt.text)
        for span in reversed(spans):
            limits.append(limit)
            limit = min(limit, span.start) if span else limit
        bodies = []
        for message, span, limit in zip(messages, spans, reversed(limits), strict=True):
            if span is None or span.start < start or span.end > limit:
                span = Span(start, start)
            elif message.tool_calls and self._traits.arguments:
                span = self._with_calls(prompt.text, span, start, limit)
            bodies.append(span)
            start = span.end
        return bodies

    def _with_calls(self, text: str, span: Span, start: int, limit: int) -> Span:
        """Only the names of calls are marked, so widen `span` over their markup and arguments."""
        opening = self._traits.history_format.opening
        reach = text.rfind(opening, max(start, span.start - len(opening) - 16), span.start)
        stop = self._stop.search(text, span.end, limit)
        return Span(reach if reach >= 0 else span.start, stop.start() if stop else span.end)


def _rendering(ids: TokenIds, spans: Sequence[Span], start: int = 0) -> Rendering:
    pieces = []
    for span in spans:
        end = max(span.end, start)
        pieces.append(Tokens(ids[start:end], max(span.start, start) - start, end - start))
        start = end
    return Rendering(pieces, ids[start:])
