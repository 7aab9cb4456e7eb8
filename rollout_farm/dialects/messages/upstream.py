"""Calls a provider that speaks Messages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from rollout_farm.dialects import arguments, translation
from rollout_farm.dialects.base import Reply, Request, StreamReader, Upstream
from rollout_farm.dialects.messages.reply import assistant_blocks
from rollout_farm.dialects.messages.request import NAME, Quirks, read_assistant
from rollout_farm.dialects.reading import Json, decode, provider_reply, take, token_count
from rollout_farm.dialects.refusals import read_error_event, require_answer
from rollout_farm.dialects.writing import inline_image, settled
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Finish, SamplingParams, Usage
from rollout_farm.trace.messages import Hosted, Message, Part, Text

DEFAULT_MAX_TOKENS = 8192
"""The API requires a limit; the other dialects' clients often send none."""

CACHED = {"type": "ephemeral"}

_MIN_THINKING = 1024
_FINISH: dict[str, Finish] = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "refusal"}
_ENDINGS = {*_FINISH, "end_turn", "stop_sequence", "tool_use", "pause_turn"}


class MessagesUpstream(Upstream):
    path = "/messages"
    effort_field = ("output_config", "effort")
    count_path = "/messages/count_tokens"
    count_fields = ("model", "messages", "system", "tools", "tool_choice", "thinking")

    def headers(self, api_key: str | None, relayed: Mapping[str, str]) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01"}
        if betas := [value for name, value in relayed.items() if name.lower() == "anthropic-beta"]:
            headers["anthropic-beta"] = ",".join(betas)
        # Anthropic reads the first; vLLM and most gateways read only the second.
        return {**headers, "x-api-key": api_key, **translation.bearer(api_key)} if api_key else headers

    def translate(self, request: Request, messages: Sequence[Message], model: str, sampling: SamplingParams) -> bytes:
        if request.dialect != NAME:
            system, rest = _split_system(translation.portable(request, messages, NAME))
            fields = {"system": system, "messages": _turns(rest, model), **_options(request)}
            if goes_on(request, messages):
                _mark_for_caching(fields)
            return _encode(fields, model, sampling, {})
        quirks: Quirks = request.quirks
        fields = translation.fields_of(request)
        if quirks.system and tuple(messages[:1]) == quirks.system:
            rest = messages[1:]
        else:
            fields["system"], rest = _split_system(messages)
        items = translation.items_in(fields["messages"])
        sources = ((turn, [item]) for turn, item in zip(quirks.turns, items, strict=True) if turn)
        fields["messages"] = translation.splice(rest, sources, lambda some: _turns(some, model))
        return _encode({**fields, "stream": None}, model, sampling, quirks.thinking)

    def relay(self, request: Request, model: str, sampling: SamplingParams) -> bytes:
        fields = {**translation.fields_of(request), "stream": request.stream or None}
        return _encode(fields, model, sampling, request.quirks.thinking)

    def parse_reply(self, request: Request, body: bytes) -> tuple[str, Reply]:
        with provider_reply():
            message = decode(body, Json)
        if message.get("error"):
            raise read_error_event(message["error"])
        return _reply(message)

    def read_stream(self, request: Request) -> StreamReader:
        return _Reader()


def _encode(fields: Json, model: str, sampling: SamplingParams, thinking: Json) -> bytes:
    limit = sampling.max_tokens or DEFAULT_MAX_TOKENS
    settings = {**msgspec.structs.asdict(sampling), "max_tokens": limit, "seed": None}
    # Anthropic's SDK has no `temperature`, and 1 is its default. Other servers have defaults of their own.
    if sampling.temperature == 1 and "claude" in model.lower():
        settings["temperature"] = None
    # The harness chose its budget for its own limit, and the API refuses one that is not below the limit.
    if isinstance(budget := thinking.get("budget_tokens"), int) and budget >= limit:
        settings["thinking"] = {**thinking, "budget_tokens": limit - 1} if limit > _MIN_THINKING else None
    return translation.encode({**fields, "model": model, **settings})


def goes_on(request: Request, messages: Sequence[Message]) -> bool:
    """Whether a later call is likely to repeat this prompt. Anthropic charges more for one that it caches."""
    return bool(request.tools) or any(message.role == "assistant" for message in messages)


def _mark_for_caching(fields: Json) -> None:
    """Marks the end of what all tasks share, of the last prompt, and of this one.

    The API looks back only 20 blocks from a mark, which one turn of parallel calls can pass.
    """
    prompts = [turn["content"] for turn in fields["messages"] if turn["role"] == "user"]
    for blocks in filter(None, [fields["system"] or fields.get("tools"), *prompts[-2:]]):
        blocks[-1]["cache_control"] = CACHED


def _options(request: Request) -> Json:
    fields: Json = {"stop_sequences": request.stop or None}
    if request.tools:
        fields["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": translation.schema_of(tool)}
            for tool in request.tools.items
        ]
        if request.forced_tool:
            fields["tool_choice"] = {"type": "tool", "name": request.forced_tool}
        elif request.tool_choice != "auto":
            fields["tool_choice"] = {"type": "any" if request.tool_choice == "required" else "none"}
    if request.response_format:
        fields["output_config"] = {"format": {"type": "json_schema", "schema": request.response_format}}
    elif request.response_format is not None:
        raise translation.untranslatable("a `response_format` without a schema", NAME, "response_format")
    return fields


def _split_system(messages: Sequence[Message]) -> tuple[list[Json] | None, Sequence[Message]]:
    opening, rest = translation.split_system(messages)
    return [block for message in opening for block in _blocks(message)] or None, rest


def _turns(messages: Sequence[Message], model: str) -> list[Json]:
    turns: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if not (blocks := _turn_blocks(message, model)):
            continue
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += blocks
    for turn in turns:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    return turns


def _turn_blocks(message: Message, model: str) -> list[Json]:
    match message.role:
        case "assistant":
            # Anthropic checks signatures; servers of open models do not, and their templates want the reasoning.
            if "claude" in model.lower() and not message.signature:
                message = replace(message, reasoning="")
            return assistant_blocks(replace(message, content=_not_blank(message)))
        case "tool":
            content = {"content": blocks} if (blocks := _blocks(message)) else {}
            return [{"type": "tool_result", "tool_use_id": message.tool_call_id, **content}]
        case "system":
            return _blocks(translation.as_reminder(message))
        case "user":
            return _blocks(message) or [{"type": "text", "text": "(empty)"}]


def _not_blank(message: Message) -> tuple[Part, ...]:
    """The API refuses a text block that holds only white space."""
    return tuple(part for part in message.content if not isinstance(part, Text) or part.text.strip())


def _blocks(message: Message) -> list[Json]:
    return [_block(part) for part in _not_blank(message)]


def _block(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Hosted):
        return msgspec.json.decode(part.json, type=Json)
    if inline := inline_image(part):
        return {"type": "image", "source": {"type": "base64", "media_type": inline[0], "data": inline[1]}}
    return {"type": "image", "source": {"type": "url", "url": part.url}}


def _reply(whole: Json) -> tuple[str, Reply]:
    # Anthropic says to discard such a reply and not to run its calls, which no other dialect could pass on.
    if whole.get("stop_reason") == "schema_enforcement_failed":
        raise ApiError("unavailable", "the provider withdrew the reply, with stop_reason 'schema_enforcement_failed'")
    with provider_reply():
        message = read_assistant(take(whole, "content", list))
        reason, stop = take(whole, "stop_reason", str, ""), take(whole, "stop_sequence", str, "") or None
        finish = settled(_FINISH.get(reason, "stop"), message)
        counts = take(whole, "usage", dict, {})
        cached, written = (token_count(counts, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
        prompt = token_count(counts, "input_tokens") + written + cached
        usage = Usage(prompt, token_count(counts, "output_tokens"), cached, written)
        reply_id = take(whole, "id", str, "")
    require_answer(message, reason, _ENDINGS)
    return reply_id, Reply(message, finish, usage, stop, paused=reason == "pause_turn")


class _Reader(StreamReader):
    def __init__(self) -> None:
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._error: ApiError | None = None
        self._final = False

    def is_delta(self, raw: bytes) -> bool:
        return raw.startswith(b"event: content_block_delta\n")

    def feed(self, event: str, data: bytes) -> bool:
        if data.strip() == b"[DONE]":
            return self._final
        with provider_reply():
            fields = decode(data, Json)
            match kind := take(fields, "type", str, event):
                case "message_start":
                    self._message = take(fields, "message", dict)
                    self._usage = take(self._message, "usage", dict, {})
                case "content_block_start":
                    self._blocks[take(fields, "index", int)] = take(fields, "content_block", dict)
                case "content_block_delta":
                    index, delta = take(fields, "index", int), take(fields, "delta", dict)
                    if index not in self._blocks:
                        raise ApiError("invalid", f"block {index} has a delta but no start")
                    for key in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
                        self._pieces[index, key].append(take(delta, key, str, ""))
                case "message_delta":
                    self._message |= take(fields, "delta", dict)
                    self._usage |= {key: count for key, count in take(fields, "usage", dict, {}).items() if count}
                case "error":
                    self._error = read_error_event(fields.get("error"))
        self._final |= kind in ("message_delta", "message_stop", "error")
        return self._final

    def result(self) -> tuple[str, Reply]:
        if self._error:
            raise self._error
        if not self._message.get("stop_reason"):
            raise ApiError("unavailable", "the stream ended before a stop_reason")
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        with provider_reply():
            for (index, key), pieces in self._pieces.items():
                if key == "signature":  # It comes whole, and replaces any earlier one.
                    blocks[index][key] = pieces[-1]
                elif key != "partial_json":
                    blocks[index][key] = take(blocks[index], key, str, "") + "".join(pieces)
                elif written := "".join(pieces):
                    value = arguments.parsed(written)
                    blocks[index]["input"] = {arguments.MALFORMED: written} if value is None else value
        return _reply({**self._message, "content": list(blocks.values()), "usage": self._usage})
