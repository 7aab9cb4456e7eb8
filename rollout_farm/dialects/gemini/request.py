"""From a `generateContent` call to messages. The model's name, and whether to stream, are in the URL."""

from collections.abc import Mapping
from functools import partial
from itertools import groupby, zip_longest
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from rollout_farm.dialects import options, reading
from rollout_farm.dialects.base import Dialect, Request
from rollout_farm.dialects.gemini.contents import NAME, Content, merge, read_content, read_parts, with_call_ids
from rollout_farm.dialects.gemini.spelling import camel, json_schema
from rollout_farm.dialects.history import History
from rollout_farm.dialects.reading import NULL, Json, Memo, inside, take
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import SamplingParams, Thinking
from rollout_farm.trace.messages import Message, Tool, ToolCall, Tools

_MODES = {"any": "required", "validated": "auto", "mode_unspecified": "auto"}


class _Generation(msgspec.Struct, rename="camel"):
    temperature: reading.Temperature | None = None
    top_p: reading.TopP | None = None
    top_k: Annotated[float, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    """Google's Python SDK sends 40 as 40.0."""
    max_output_tokens: reading.MaxTokens | None = None
    seed: reading.Seed | None = None
    stop_sequences: list[str] | None = None
    response_mime_type: str = "text/plain"
    response_schema: Json | None = None
    response_json_schema: Json | None = None
    response_modalities: list[str] = []
    response_logprobs: bool = False
    candidate_count: int = 1
    thinking_config: Json = {}


class _Body(msgspec.Struct):
    contents: list[msgspec.Raw] = []
    tools: msgspec.Raw = NULL
    systemInstruction: msgspec.Raw = NULL
    system_instruction: msgspec.Raw = NULL
    generationConfig: Json | None = None
    generation_config: Json | None = None
    toolConfig: Json | None = None
    tool_config: Json | None = None
    cachedContent: Any = None
    cached_content: Any = None
    generateContentRequest: msgspec.Raw = NULL
    """`countTokens` takes a whole request here."""
    generate_content_request: msgspec.Raw = NULL


class Quirks(msgspec.Struct):
    system: tuple[Message, ...]
    turns: list[tuple[tuple[Message, ...], int]]
    """The messages of `contents`, in runs, each with the number of its items."""
    generation: Json


class Parser(Dialect):
    def __init__(self) -> None:
        self._system: Memo[tuple[Message, ...]] = Memo()
        self._history = History("contents", partial(_read, Memo[Content]()))
        self._completed: Memo[Message] = Memo()
        self._tools: Memo[tuple[Tools, tuple[str, ...]]] = Memo()

    def parse_call(self, body: bytes, url: Mapping[str, str]) -> Request:
        stream = url.get("method") == "streamGenerateContent"
        if stream and url.get("alt") != "sse":
            raise ApiError("invalid", "a stream is served only as events: add `?alt=sse` to the URL", "alt")
        return replace(self.parse(body), model=url["model"], stream=stream)

    def parse(self, raw: bytes) -> Request:
        body, contents, abridged = self._history.decode(raw, _Body)
        if (inner := _either(body.generateContentRequest, body.generate_content_request)) != NULL:
            body, contents, abridged = self._history.decode(raw := bytes(inner), _Body)
        reading.refuse({"cachedContent": body.cachedContent or body.cached_content})
        reading.require(contents, "contents")
        instruction = _either(body.systemInstruction, body.system_instruction)
        system, turns = self._system.read(_system, "systemInstruction", instruction), self._turns(contents)
        tools, hosted = self._tools.read(_tools, "tools", body.tools)
        with inside("toolConfig"):
            choice, forced = options.tool_choice(*_choice(body.toolConfig or body.tool_config, tools), tools, hosted)
        with inside("generationConfig"):
            generation = camel(reading.shallow(body.generationConfig or body.generation_config or {}))
            config = reading.decode(msgspec.json.encode(generation), _Generation)
            others = {kind.lower() for kind in config.response_modalities} - {"text"}
            reading.refuse({"candidateCount": config.candidate_count > 1, "responseModalities": others})
            reading.refuse({"responseLogprobs": config.response_logprobs})
            response_format, thinking = _response_format(config), _thinking(camel(config.thinking_config))
        other = options.unread_in_body(raw, abridged, body)
        neutral = [key for key in ("presencePenalty", "frequencyPenalty") if not generation.get(key)]
        other |= options.unread(generation, [*config.__struct_encode_fields__, *neutral], "generationConfig.")
        top_k = options.top_k(int(config.top_k or 0))
        return Request(
            dialect=NAME,
            body=raw,
            abridged=abridged,
            model="",
            messages=[*system, *(message for messages, _ in turns for message in messages)],
            tools=tools,
            hosted_tools=hosted,
            sampling=SamplingParams(config.temperature, config.top_p, top_k, config.max_output_tokens, config.seed),
            stop=reading.stop_strings(config.stop_sequences),
            tool_choice=choice,
            forced_tool=forced,
            response_format=response_format,
            prefill=options.can_be_continued(turns[-1][0][-1]),
            thinking=thinking,
            other_options=other,
            quirks=Quirks(system, turns, generation),
        )

    def _turns(self, contents: list[tuple[Content, int]]) -> list[tuple[tuple[Message, ...], int]]:
        turns: list[tuple[tuple[Message, ...], int]] = []
        unanswered: list[ToolCall] = []
        for by_model, run in groupby(contents, lambda pair: pair[0].by_model):
            if not by_model:
                turns += [(self._paired(content, size, unanswered), 1) for content, size in run]
                continue
            pieces, sizes = zip(*((content.messages[0], size) for content, size in run), strict=True)
            key = b"".join([piece.digest for piece in pieces])
            reply = self._completed.get(key, sum(sizes), partial(_reply, pieces))
            turns.append(((reply,), len(pieces)))
            unanswered = list(reply.tool_calls)
        return turns

    def _paired(self, content: Content, size: int, unanswered: list[ToolCall]) -> tuple[Message, ...]:
        """A result without its call's id answers the first open call of its tool."""
        messages = []
        for message, tool in zip_longest(content.messages, content.tools):
            if tool is not None:
                calls = [call for call in unanswered if call.id == message.tool_call_id]
                if not calls and (calls := [call for call in unanswered if call.name == tool]):
                    named = partial(replace, message, tool_call_id=calls[0].id)
                    message = self._completed.get(message.digest + calls[0].id.encode(), size, named)
                if calls:
                    unanswered.remove(calls[0])
            messages.append(message)
        return tuple(messages)


def _read(known: Memo[Content], raw: msgspec.Raw, index: int) -> tuple[Content, int]:
    return known.read(read_content, "contents", raw, index), len(raw)


def _reply(pieces: tuple[Message, ...]) -> Message:
    return with_call_ids(merge(pieces))


def _either(one: msgspec.Raw, other: msgspec.Raw) -> msgspec.Raw:
    return other if one == NULL else one


def _system(given: Any) -> tuple[Message, ...]:
    content = () if given is None else read_parts(take(given, "parts", list, []))
    return (Message("system", content),) if content else ()


def _tools(declared: Any) -> tuple[Tools, tuple[str, ...]]:
    functions, hosted = [], []
    for spec in map(camel, take({"tools": declared}, "tools", list, [])):
        functions += [_function(camel(each)) for each in take(spec, "functionDeclarations", list, [])]
        hosted += [kind for kind in spec if kind != "functionDeclarations"]
    return Tools(tuple(functions)), tuple(hosted)


def _function(spec: Json) -> Tool:
    if "parameters" in spec:
        spec = {**spec, "parametersJsonSchema": json_schema(reading.shallow(spec["parameters"]))}
    return reading.function(spec, "parametersJsonSchema")


def _choice(config: Json | None, tools: Tools) -> tuple[str, str | None]:
    calling = camel(camel(config or {}).get("functionCallingConfig", {}))
    mode, names = take(calling, "mode", str, "auto").lower(), take(calling, "allowedFunctionNames", list, [])
    if mode == "any" and len(names) == 1:
        return "required", take({"allowedFunctionNames": names[0]}, "allowedFunctionNames", str)
    if names and mode != "none" and any(tool.name not in names for tool in tools.items):
        raise ApiError("invalid", "`allowedFunctionNames` must name all of `tools`, or one of them with the mode ANY")
    return _MODES.get(mode, mode), None


def _thinking(config: Json) -> Thinking:
    """A budget of 0 turns it off, and one of -1 leaves it to the model. Thoughts are sent whether asked for or not."""
    budget, level = config.get("thinkingBudget"), take(config, "thinkingLevel", str, "")
    effort = None if level.upper() == "THINKING_LEVEL_UNSPECIFIED" else level
    return options.thinking(None if budget is None else budget != 0, effort, budget)


def _response_format(config: _Generation) -> Json | None:
    if config.response_mime_type not in ("text/plain", "application/json"):
        raise ApiError("invalid", f"the `responseMimeType` {config.response_mime_type!r:.60} is not supported")
    schema = config.response_json_schema or json_schema(config.response_schema or {})
    return schema if schema or config.response_mime_type == "application/json" else None
