"""Calls a provider that speaks Responses.

A `previous_response_id` never reaches the provider, which under one key would resolve any rollout's id, and none that
we made up. It gets the history that the id stands for.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from rollout_farm.dialects import arguments, translation
from rollout_farm.dialects.base import Reply, Request, StreamReader, Upstream
from rollout_farm.dialects.reading import NULL, Json, decode, hosted, provider_reply, take, token_count, usage_of
from rollout_farm.dialects.refusals import read_error_event, require_answer
from rollout_farm.dialects.responses.items import HOSTED_CONTENT, NAME, assistant_items, merge, read_item
from rollout_farm.dialects.responses.request import Quirks
from rollout_farm.dialects.responses.tools import Origin
from rollout_farm.dialects.writing import UNSIGNED, settled
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Finish, SamplingParams
from rollout_farm.trace.messages import Hosted, Image, Message, Part, Text

_ENDINGS = ("completed", "content_filter", "max_output_tokens", "max_tokens")
_FEATURE_HEADERS = ("openai-beta", "x-codex-beta-features")


class ResponsesUpstream(Upstream):
    path = "/responses"
    effort_field = ("reasoning", "effort")
    count_path = "/responses/input_tokens"
    count_fields = ("model", "input", "instructions", "tools", "tool_choice", "text", "reasoning")

    def __init__(self) -> None:
        self._labels_phases = False

    def headers(self, api_key: str | None, relayed: Mapping[str, str]) -> dict[str, str]:
        flags = {name.lower(): value for name, value in relayed.items() if name.lower() in _FEATURE_HEADERS}
        return {**flags, **translation.bearer(api_key)}

    def translate(self, request: Request, messages: Sequence[Message], model: str, sampling: SamplingParams) -> bytes:
        if request.dialect == NAME:
            fields = {**_saying(request, messages, model), "stream": None, "stream_options": None}
        else:
            messages = translation.portable(request, messages, NAME)
            items = _Writer(messages, {}, model, self._labels_phases).write(messages)
            fields = {"input": items, "store": False, **_options(request)}
        return _encode(fields, model, sampling)

    def relay(self, request: Request, model: str, sampling: SamplingParams) -> bytes:
        continues = request.quirks.previous_id
        fields = _saying(request, request.messages, model) if continues else translation.fields_of(request)
        if not request.stream:
            fields |= {"stream": None, "stream_options": None}
        return _encode(fields, model, sampling)

    def parse_reply(self, request: Request, body: bytes) -> tuple[str, Reply]:
        with provider_reply():
            response = decode(body, Json)
        reply_id, reply = _reply(response)
        self._labels_phases |= bool(reply.phases)
        return reply_id, reply

    def read_stream(self, request: Request) -> StreamReader:
        return _Reader()


def _encode(fields: Json, model: str, sampling: SamplingParams) -> bytes:
    settings = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
    return translation.encode(
        {**fields, "model": model, **settings, "max_output_tokens": sampling.max_tokens, "previous_response_id": None}
    )


def _saying(request: Request, messages: Sequence[Message], model: str) -> Json:
    quirks: Quirks = request.quirks
    fields = translation.fields_of(request)
    if tuple(messages[:1]) == quirks.instructions:
        messages = messages[1:]
    else:
        fields["instructions"] = None
    declarations = [raw for raw, item in quirks.declarations if item.message is None]
    sources = _sources(quirks, fields.get("input", NULL))
    items = translation.splice(messages, sources, _Writer(messages, quirks.origins, model).write)
    return {**fields, "input": [*declarations, *items]}


def _sources(quirks: Quirks, given: msgspec.Raw) -> list[translation.Source]:
    """The items behind each message, those that declared tools in earlier requests included."""
    raws: Any = decode(given, str | list[msgspec.Raw] | None) or []  # type: ignore[arg-type]
    if isinstance(raws, str):
        raws = [msgspec.Raw(msgspec.json.encode({"role": "user", "content": raws}))]
    sources: list[translation.Source] = [([item.message], [raw]) for raw, item in quirks.recalled if item.message]
    said = ((raw, piece) for raw, piece in zip(raws, quirks.pieces, strict=True) if piece is not None)
    for role, run in groupby(said, lambda pair: pair[1].role):
        if role == "assistant":
            items, pieces = zip(*run, strict=True)
            sources.append(([merge(pieces)], items))
        else:
            sources += [([piece], [raw]) for raw, piece in run]
    return sources


def _options(request: Request) -> Json:
    if request.stop:
        raise translation.untranslatable("`stop` strings", NAME, "stop")
    fields: Json = {}
    if request.tools:
        # `strict` is on by default here, and would make every optional argument required.
        fields["tools"] = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": translation.schema_of(tool),
                "strict": False,
            }
            for tool in request.tools.items
        ]
        forced = request.forced_tool
        fields["tool_choice"] = {"type": "function", "name": forced} if forced else request.tool_choice
    if schema := request.response_format:
        fields["text"] = {"format": {"type": "json_schema", "name": "reply", "schema": schema, "strict": False}}
    elif schema is not None:
        fields["text"] = {"format": {"type": "json_object"}}
    return fields


class _Writer:
    """Writes parts of one history. A result's item type follows from its call's, wherever that is."""

    def __init__(
        self, history: Sequence[Message], origins: Mapping[str, Origin], model: str, phases: bool = False
    ) -> None:
        self._phases = phases
        self._origins = origins
        self._openai = translation.is_openai(model)
        calls = (call for message in history for call in message.tool_calls)
        self._kinds = {call.id: origins[call.name].kind for call in calls if call.name in origins}

    def write(self, messages: Sequence[Message]) -> list[Json]:
        return [item for message in messages for item in self._items(message)]

    def _items(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return self._assistant(message)
        if message.role == "tool":
            kind = self._kinds.get(message.tool_call_id, "function_call")
            call = {"call_id": message.tool_call_id}
            if kind == "tool_search_call":
                return [{"type": "tool_search_output", **call, "execution": "client", "tools": []}]
            return [{"type": f"{kind}_output", **call, "output": _content(message)}]
        match message.content:
            case [Hosted(kind=item_type, json=item)] if item_type not in HOSTED_CONTENT:
                return [msgspec.json.decode(item)]
        return [{"type": "message", "role": message.role, "content": _content(message)}]

    def _assistant(self, message: Message) -> list[Json]:
        # OpenAI takes back only reasoning that it encrypted; servers of open models read `content`.
        if self._openai and not message.signature:
            message = replace(message, reasoning="")
        items = assistant_items(message, self._origins)
        for item in items:
            # A message keeps no phase, but the answer is the text that ends a reply without calls.
            if self._phases and item["type"] == "message":
                item["phase"] = "final_answer" if item is items[-1] else "commentary"
            if item["type"] == "function_call":
                item["arguments"] = arguments.well_formed(item["arguments"])
            elif item["type"] == "message":
                # With parts, strict servers would also want an id and a status.
                item["content"] = item["content"][0]["text"]
            elif item.get("encrypted_content") == UNSIGNED:
                del item["encrypted_content"]
                content = [{"type": "reasoning_text", "text": message.reasoning}]
                item |= {"id": f"rs_{message.digest.hex()}", "summary": [], "content": content}
        return items


def _content(message: Message) -> str | list[Any]:
    if len(message.content) < 2 and all(isinstance(part, Text) for part in message.content):
        return message.text
    return [_part(part) for part in message.content]


def _part(part: Part) -> Any:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    return msgspec.Raw(part.json)


def _reply(response: Json) -> tuple[str, Reply]:
    if response.get("error"):
        raise read_error_event(response["error"])
    with provider_reply():
        if (status := take(response, "status", str, "completed")) not in ("completed", "incomplete"):
            raise ApiError("invalid", f"its status is {status!r:.40}")
        output = take(response, "output", list)
        pieces = [_piece(item) for item in output]
        message = merge(pieces)
        labels = zip(pieces, (take(item, "phase", str, "") for item in output), strict=True)
        phases = {part.text: phase for piece, phase in labels if phase for part in piece.content if type(part) is Text}
        finish: Finish = "refusal" if any(map(_refuses, output)) else "stop"
        reason = response.get("status")
        if status == "incomplete":
            reason = take(response, "incomplete_details", dict, {}).get("reason")
            finish = "refusal" if reason == "content_filter" else "length"
        counts = take(response, "usage", dict, {})
        details = take(counts, "input_tokens_details", dict, {})
        cache = token_count(details, "cached_tokens"), token_count(details, "cache_write_tokens")
        usage = usage_of(token_count(counts, "input_tokens"), token_count(counts, "output_tokens"), *cache)
        reply_id = take(response, "id", str, "")
    require_answer(message, reason, _ENDINGS)
    return reply_id, Reply(message, settled(finish, message), usage, phases=phases)


def _piece(item: Any) -> Message:
    take(item, "type", str)
    return read_item(item).message or Message("assistant", (hosted(NAME, item),))


def _refuses(item: Json) -> bool:
    content = item.get("content") if item["type"] == "message" else None
    return isinstance(content, list) and any(part["type"] == "refusal" for part in content)


class _Reader(StreamReader):
    def __init__(self) -> None:
        self._items: list[Json] = []
        self._response: Json | None = None
        self._error: ApiError | None = None

    def is_delta(self, raw: bytes) -> bool:
        return raw.startswith(b"event: response.") and raw.partition(b"\n")[0].endswith(b".delta")

    def feed(self, event: str, data: bytes) -> bool:
        if data.strip() != b"[DONE]":
            with provider_reply():
                fields = decode(data, Json)
                match take(fields, "type", str, event):
                    case "response.output_item.done":
                        self._items.append(take(fields, "item", dict))
                    case "response.completed" | "response.incomplete" | "response.failed" as kind:
                        self._response = {**take(fields, "response", dict)}
                        self._response.setdefault("status", kind.removeprefix("response."))
                    case "error":
                        self._error = read_error_event(fields.get("error") or fields)
        return self._response is not None or self._error is not None

    def result(self) -> tuple[str, Reply]:
        if self._error:
            raise self._error
        if self._response is None:
            raise ApiError("unavailable", "the stream ended before the response was complete")
        # Clients keep the items as they finish. The closing copy may be missing, or encrypted afresh.
        return _reply({**self._response, "output": self._items or self._response.get("output") or []})
