"""Calls a provider that speaks `generateContent`."""

from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Any

from msgspec.structs import replace

from rollout_farm.dialects import translation
from rollout_farm.dialects.base import Reply, Request, StreamReader, Upstream
from rollout_farm.dialects.gemini import contents
from rollout_farm.dialects.gemini.contents import NAME, model_parts, write_part
from rollout_farm.dialects.gemini.request import Quirks
from rollout_farm.dialects.gemini.spelling import camel_name
from rollout_farm.dialects.reading import Json, decode, provider_reply, take, token_count, usage_of
from rollout_farm.dialects.refusals import read_error_event, require_answer
from rollout_farm.dialects.translation import UNSIGNED_CALL
from rollout_farm.dialects.writing import settled
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Finish, SamplingParams
from rollout_farm.trace.messages import Message, Text

_OURS = ("system_instruction", "generation_config", "tool_config")
_BLOCKED = ("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII")
_FINISH: dict[str, Finish] = {"MAX_TOKENS": "length", **dict.fromkeys(_BLOCKED, "refusal")}
_ENDINGS = {*map(str.lower, _FINISH), "stop", "malformed_function_call", "unexpected_tool_call", "too_many_tool_calls"}


class GeminiUpstream(Upstream):
    version = "v1beta"
    path = "/models/{model}:generateContent"
    stream_path = "/models/{model}:streamGenerateContent?alt=sse"
    count_path = "/models/{model}:countTokens"
    count_fields = ("contents", "systemInstruction", "tools", "toolConfig")
    count_key = "totalTokens"

    def headers(self, api_key: str | None, relayed: Mapping[str, str]) -> dict[str, str]:
        return {"x-goog-api-key": api_key} if api_key else {}

    def translate(self, request: Request, messages: Sequence[Message], model: str, sampling: SamplingParams) -> bytes:
        if request.dialect != NAME:
            system, rest = _split_system(translation.portable(request, messages, NAME))
            fields = {"systemInstruction": system, "contents": _Writer(rest, model).write(rest), **_tools(request)}
            return _encode(fields, _generation(request), sampling)
        quirks: Quirks = request.quirks
        fields = _fields_of(request)
        if quirks.system and tuple(messages[:1]) == quirks.system:
            rest = messages[1:]
        else:
            fields["systemInstruction"], rest = _split_system(messages)
        items = iter(translation.items_in(fields["contents"]))
        sources = [(turn, list(islice(items, count))) for turn, count in quirks.turns]
        fields["contents"] = translation.splice(rest, sources, _Writer(rest, model).write)
        return _encode(fields, quirks.generation, sampling)

    def relay(self, request: Request, model: str, sampling: SamplingParams) -> bytes:
        return _encode(_fields_of(request), request.quirks.generation, sampling)

    def count_request(self, fields: Json, model: str) -> Json:
        return {"generateContentRequest": {"model": f"models/{model}", **fields}}

    def parse_reply(self, request: Request, body: bytes) -> tuple[str, Reply]:
        reader = _Reader()
        reader.feed("", body)
        return reader.result()

    def read_stream(self, request: Request) -> StreamReader:
        return _Reader()


def _fields_of(request: Request) -> Json:
    """With one spelling of each field that we set. The URL names the model."""
    fields = translation.fields_of(request)
    return {camel_name(key) if key in _OURS else key: value for key, value in fields.items() if key != "model"}


def _encode(fields: Json, generation: Json, sampling: SamplingParams) -> bytes:
    settings = {"temperature": sampling.temperature, "topP": sampling.top_p, "topK": sampling.top_k}
    settings |= {"maxOutputTokens": sampling.max_tokens, "seed": sampling.seed}
    config = {key: value for key, value in (generation | settings).items() if value is not None}
    return translation.encode({**fields, "generationConfig": config or None})


def _split_system(messages: Sequence[Message]) -> tuple[Json | None, Sequence[Message]]:
    opening, rest = translation.split_system(messages)
    parts = [write_part(part) for message in opening for part in message.content]
    return {"parts": parts} if parts else None, rest


def _tools(request: Request) -> Json:
    if not request.tools:
        return {}
    functions = [
        {"name": tool.name, "description": tool.description, "parametersJsonSchema": translation.schema_of(tool)}
        for tool in request.tools.items
    ]
    calling: Json = {"mode": {"auto": "AUTO", "none": "NONE", "required": "ANY"}[request.tool_choice]}
    if request.forced_tool:
        calling["allowedFunctionNames"] = [request.forced_tool]
    return {"tools": [{"functionDeclarations": functions}], "toolConfig": {"functionCallingConfig": calling}}


def _generation(request: Request) -> Json:
    config: Json = {"stopSequences": request.stop or None}
    if request.response_format is not None:
        config |= {"responseMimeType": "application/json", "responseJsonSchema": request.response_format or None}
    return config


class _Writer:
    """Writes parts of one history. A result names its call's tool, wherever that is."""

    def __init__(self, history: Sequence[Message], model: str) -> None:
        self._names = {call.id: call.name for message in history for call in message.tool_calls}
        self._checks_signatures = "gemini" in model.lower()

    def write(self, messages: Sequence[Message]) -> list[Json]:
        written: list[Json] = []
        for role, run in groupby(messages, lambda message: message.role):
            if role == "tool":  # The results of one turn must share a content.
                written.append({"role": "user", "parts": [*map(self._result, run)]})
            else:
                written += map(self._model if role == "assistant" else _user, run)
        return written

    def _model(self, message: Message) -> Json:
        if self._checks_signatures and not message.signature:
            message = replace(message, reasoning="", signature=UNSIGNED_CALL if message.tool_calls else "")
        return {"role": "model", "parts": model_parts(message)}

    def _result(self, message: Message) -> Json:
        result: Json = {"id": message.tool_call_id, "name": self._names.get(message.tool_call_id, "")}
        result["response"] = {"output": message.text}
        if media := [write_part(part) for part in message.content if not isinstance(part, Text)]:
            result["parts"] = media
        return {"functionResponse": result}


def _user(message: Message) -> Json:
    content = (translation.as_reminder(message) if message.role == "system" else message).content
    return {"role": "user", "parts": [*map(write_part, content or [Text("(empty)")])]}


class _Reader(StreamReader):
    """A whole response is a stream of one chunk."""

    def __init__(self) -> None:
        self._id = self._reason = ""
        self._usage: Json = {}
        self._pieces: list[Message] = []
        self._error: ApiError | None = None

    def feed(self, event: str, data: bytes) -> bool:
        with provider_reply():
            chunk = decode(data, Json)
            if chunk.get("error"):
                self._error = read_error_event(chunk["error"])
            self._id = take(chunk, "responseId", str, self._id)
            self._usage |= take(chunk, "usageMetadata", dict, {})
            if take(chunk, "promptFeedback", dict, {}).get("blockReason"):
                self._reason = "SAFETY"
            candidate: Any = next(iter(take(chunk, "candidates", list, [])), {})
            self._reason = take(candidate, "finishReason", str, self._reason)
            self._pieces += contents.read_content({**take(candidate, "content", dict, {}), "role": "model"}).messages
        return bool(self._reason or self._error)

    def result(self) -> tuple[str, Reply]:
        if self._error:
            raise self._error
        if not self._reason:
            raise ApiError("unavailable", "the reply ended before a finishReason")
        with provider_reply():
            counts = self._usage
            prompt = token_count(counts, "promptTokenCount") + token_count(counts, "toolUsePromptTokenCount")
            output = token_count(counts, "candidatesTokenCount") + token_count(counts, "thoughtsTokenCount")
            usage = usage_of(prompt, output, token_count(counts, "cachedContentTokenCount"))
        message = contents.with_call_ids(contents.merge(self._pieces))
        require_answer(message, self._reason, _ENDINGS)
        return self._id, Reply(message, settled(_FINISH.get(self._reason, "stop"), message), usage)
