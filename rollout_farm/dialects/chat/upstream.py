"""Calls a provider that speaks Chat."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from rollout_farm.dialects import arguments, translation
from rollout_farm.dialects.base import Reply, Request, StreamReader, Upstream
from rollout_farm.dialects.chat.reply import write_call
from rollout_farm.dialects.chat.request import NAME, read_message
from rollout_farm.dialects.chat.state import ON_CALL, ON_MESSAGE, add_state, with_state
from rollout_farm.dialects.messages.upstream import CACHED, goes_on
from rollout_farm.dialects.reading import Json, decode, provider_reply, take, token_count, usage_of
from rollout_farm.dialects.refusals import read_error_event, require_answer
from rollout_farm.dialects.translation import UNSIGNED_CALL
from rollout_farm.dialects.writing import settled
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Finish, SamplingParams
from rollout_farm.trace.messages import Image, Message, Part, Text

_FINISH: dict[str, Finish] = {"length": "length", "model_length": "length", "content_filter": "refusal"}
_ENDINGS = {*_FINISH, "stop", "tool_calls", "eos", "eos_token", "end_turn", "stop_sequence", "malformed_function_call"}
_CUT_SHORT = ("error", "abort", "insufficient_system_resource")
_SYSTEM_FIRST = re.compile(r"system message must be at the beginning|roles must alternate|role 'system' after", re.I)
_UNSIGNED = msgspec.json.encode({"tool_calls": [{"extra_content": {"google": {"thought_signature": UNSIGNED_CALL}}}]})


class ChatUpstream(Upstream):
    path = "/chat/completions"
    effort_field = ("reasoning_effort",)

    def __init__(self) -> None:
        self._refuses_max_tokens = False
        self._refuses_later_system = False
        self._refuses_unsigned_calls = False

    def headers(self, api_key: str | None, relayed: Mapping[str, str]) -> dict[str, str]:
        return translation.bearer(api_key)

    def translate(self, request: Request, messages: Sequence[Message], model: str, sampling: SamplingParams) -> bytes:
        reasoning = not translation.is_openai(model)

        def write(some: Sequence[Message]) -> list[Any]:
            return [_item(message, reasoning) for message in some]

        if request.dialect == NAME:
            fields = translation.fields_of(request)
            sent = zip(request.messages, translation.items_in(fields["messages"]), strict=False)
            fields["messages"] = translation.splice(messages, (([m], [item]) for m, item in sent), write)
        else:
            messages = _images_after_results(translation.portable(request, messages, NAME))
            if self._refuses_later_system:
                messages = _system_first(messages)
            if self._refuses_unsigned_calls:
                messages = [*map(_signed, messages)]
            fields = {"messages": write(messages), **_options(request)}
            # OpenRouter names Anthropic's models so, and has them cache only when it is asked to.
            if model.startswith("anthropic/") and goes_on(request, messages):
                fields["cache_control"] = CACHED
        return self._encode({**fields, "stream": None, "stream_options": None}, model, sampling)

    def relay(self, request: Request, model: str, sampling: SamplingParams) -> bytes:
        options = {**request.quirks.stream_options, "include_usage": True} if request.stream else None
        fields = {**translation.fields_of(request), "stream": request.stream or None, "stream_options": options}
        return self._encode(fields, model, sampling)

    def parse_reply(self, request: Request, body: bytes) -> tuple[str, Reply]:
        with provider_reply():
            completion = decode(body, Json)
        if completion.get("error"):
            raise read_error_event(completion["error"])
        return _reply(completion)

    def read_stream(self, request: Request) -> StreamReader:
        return _Reader(bool(request.quirks.stream_options.get("include_usage")))

    def adapt(self, refusal: ApiError) -> None:
        if re.search("max_tokens.{1,40}not supported.{1,60}max_completion_tokens", refusal.message):
            self._refuses_max_tokens = True
        if _SYSTEM_FIRST.search(refusal.message):
            self._refuses_later_system = True
        if "missing a thought_signature" in refusal.message:
            self._refuses_unsigned_calls = True

    def _encode(self, fields: Json, model: str, sampling: SamplingParams) -> bytes:
        # OpenAI's reasoning models refuse the old name, and several other servers silently ignore the new one.
        new_name = self._refuses_max_tokens or translation.is_openai(model)
        settings = {**msgspec.structs.asdict(sampling), "max_tokens": None, "max_completion_tokens": None}
        settings["max_completion_tokens" if new_name else "max_tokens"] = sampling.max_tokens
        return translation.encode({**fields, "model": model, **settings})


def _options(request: Request) -> Json:
    fields: Json = {"stop": request.stop or None}
    if request.tools:
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": translation.schema_of(tool)}
            for tool in request.tools.items
        ]
        fields["tools"] = [{"type": "function", "function": function} for function in functions]
        if request.forced_tool:
            fields["tool_choice"] = {"type": "function", "function": {"name": request.forced_tool}}
        elif request.tool_choice != "auto":
            fields["tool_choice"] = request.tool_choice
    if schema := request.response_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    elif schema is not None:
        fields["response_format"] = {"type": "json_object"}
    return fields


def _images_after_results(messages: Sequence[Message]) -> list[Message]:
    """A Chat tool message holds only text, and nothing may come between the results of one turn."""
    result = []
    for role, run in groupby(messages, lambda message: message.role):
        moved: list[Part] = []
        for message in run:
            if role == "tool" and message.images:
                moved += [Text(f"From tool call {message.tool_call_id}:"), *message.images]
                message = Message.of("tool", message.text or "See the image below.", tool_call_id=message.tool_call_id)
            result.append(message)
        if moved:
            result.append(Message("user", tuple(moved)))
    return result


def _system_first(messages: Sequence[Message]) -> list[Message]:
    opening, rest = translation.split_system(messages)
    rest = [translation.as_reminder(m) if m.role == "system" else m for m in rest]
    return [Message.of("system", "\n\n".join(m.text for m in opening)), *rest] if opening else rest


def _signed(message: Message) -> Message:
    """Gemini refuses a call without a signature, such as those of a control."""
    return replace(message, signature=_UNSIGNED.decode()) if message.tool_calls and not message.signature else message


def _item(message: Message, reasoning: bool) -> msgspec.Raw:
    """A history is written again on every turn, so each message keeps its own JSON."""
    if (item := message.spellings.get((NAME, reasoning))) is None:
        item = message.spellings[NAME, reasoning] = msgspec.Raw(msgspec.json.encode(_message(message, reasoning)))
    return item


def _message(message: Message, reasoning: bool) -> Json:
    plain = all(isinstance(part, Text) for part in message.content) or message.role == "assistant"
    written: Json = {"role": message.role, "content": message.text if plain else [*map(_part, message.content)]}
    if message.role == "tool":
        written["tool_call_id"] = message.tool_call_id
    if message.reasoning and reasoning:
        written["reasoning_content"] = written["reasoning"] = message.reasoning
    if message.tool_calls:
        calls = [replace(call, arguments=arguments.well_formed(call.arguments)) for call in message.tool_calls]
        written |= {"content": message.text or None, "tool_calls": [*map(write_call, calls)]}
    return with_state(written, message.signature)


def _part(part: Part) -> Any:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    return msgspec.Raw(part.json)


def _reply(completion: Json) -> tuple[str, Reply]:
    with provider_reply():
        choice: Any = next(iter(take(completion, "choices", list)), None)
        said = take(choice, "message", dict)
        message = read_message({**said, "role": "assistant"})
        reason = take(choice, "finish_reason", str, "")
        counts = take(completion, "usage", dict, {})
        details = take(counts, "prompt_tokens_details", dict, {})
        cache = token_count(details, "cached_tokens"), token_count(details, "cache_write_tokens")
        usage = usage_of(token_count(counts, "prompt_tokens"), token_count(counts, "completion_tokens"), *cache)
        reply_id = take(completion, "id", str, "")
    if reason in _CUT_SHORT:
        raise ApiError("unavailable", f"the provider cut the reply short, with finish_reason {reason!r}")
    require_answer(message, reason, _ENDINGS)
    finish = settled(_FINISH.get(reason, "refusal" if said.get("refusal") else "stop"), message)
    stop = choice.get("stop_reason")
    return reply_id, Reply(message, finish, usage, stop if isinstance(stop, str) else None)


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None
    provider_specific_fields: Any = None


class _Delta(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[_CallDelta] | None = None
    extra_content: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: Any = None
    stop_reason: Any = None


class _Chunk(msgspec.Struct):
    id: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class _Reader(StreamReader):
    def __init__(self, wants_usage: bool) -> None:
        self._wants_usage = wants_usage
        self._only_usage = False
        self._id: Any = None
        self._usage: Any = None
        self._texts: dict[str, list[str]] = {"content": [], "refusal": [], "reasoning": []}
        self._calls: dict[int, tuple[str, str, list[str]]] = {}
        self._state: Json = {}
        self._call_state: defaultdict[int, Json] = defaultdict(dict)
        self._ending: Json = {}
        self._error: ApiError | None = None
        self._final = False

    def feed(self, event: str, data: bytes) -> bool:
        try:
            chunk = _CHUNK.decode(data)
        except (ValueError, RecursionError):
            if data.strip() == b"[DONE]":
                self._only_usage, self._final = False, True
                return True
            with provider_reply():
                chunk = decode(data, _Chunk)
        if chunk.error:
            self._error, self._final = read_error_event(chunk.error), True
        self._id, self._usage = chunk.id or self._id, chunk.usage or self._usage
        self._only_usage = not chunk.choices and bool(chunk.usage)
        for choice in chunk.choices or ():
            if choice.delta is not None:
                self._add(choice.delta)
            if choice.finish_reason:
                self._ending = {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
                self._final = True
        return self._final

    def is_delta(self, raw: bytes) -> bool:
        # Within a JSON string, these quotes would be escaped.
        return (b'"finish_reason":null' in raw or b'"finish_reason": null' in raw) and b'"error"' not in raw

    def unasked(self) -> bool:
        # A client that did not ask for usage may read `choices[0]` of every chunk.
        return self._only_usage and not self._wants_usage

    def result(self) -> tuple[str, Reply]:
        if self._error:
            raise self._error
        if not self._ending:
            raise ApiError("unavailable", "the stream ended before a finish_reason")
        message: Json = {key: "".join(pieces) for key, pieces in self._texts.items()}
        message["tool_calls"] = [
            {"id": call_id, "function": {"name": name, "arguments": "".join(pieces)}, **self._call_state[index]}
            for index, (call_id, name, pieces) in self._calls.items()
        ]
        message |= self._state
        return _reply({"id": self._id, "usage": self._usage, "choices": [{**self._ending, "message": message}]})

    def _add(self, delta: _Delta) -> None:
        if delta.content:
            self._texts["content"].append(delta.content)
        if delta.refusal:
            self._texts["refusal"].append(delta.refusal)
        if isinstance(reasoning := delta.reasoning_content or delta.reasoning, str):
            self._texts["reasoning"].append(reasoning)
        if delta.extra_content or delta.reasoning_details or delta.thinking_blocks:
            for key in ON_MESSAGE:
                add_state(self._state, key, getattr(delta, key))
        for call in delta.tool_calls or ():
            function = call.function or _Function()
            # Gemini sends each call whole, with no index.
            index = len(self._calls) if call.index is None else call.index
            call_id, name, pieces = self._calls.get(index, ("", "", []))
            pieces.append(function.arguments or "")
            self._calls[index] = (call_id or call.id or "", name or function.name or "", pieces)
            for key in ON_CALL:
                add_state(self._call_state[index], key, getattr(call, key))
