"""From a Messages body to messages."""

import re
from functools import partial
from itertools import chain
from typing import Annotated, Any

import msgspec

from rollout_farm.dialects import arguments, options, reading
from rollout_farm.dialects.base import Dialect, Request
from rollout_farm.dialects.history import History
from rollout_farm.dialects.reading import NULL, Json, Memo, inside, take
from rollout_farm.dialects.writing import real_signature
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.messages import Message, Part, Text, ToolCall, Tools

NAME = "messages"

# Claude Code opens its system prompt with this line, whose hash changes between requests.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _Body(msgspec.Struct):
    messages: Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1)]
    model: str = ""
    system: msgspec.Raw = NULL
    tools: msgspec.Raw = NULL
    tool_choice: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None
    thinking: Json | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: reading.Temperature | None = None
    top_p: reading.TopP | None = None
    top_k: reading.TopK | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    """0 asks only to warm the prompt cache."""
    mcp_servers: list[Any] | None = None
    container: Any = None


class Quirks(msgspec.Struct):
    system: tuple[Message, ...]
    turns: list[tuple[Message, ...]]
    """The messages of each item."""
    thinking: Json


class Parser(Dialect):
    def __init__(self) -> None:
        self._system: Memo[tuple[Message, ...]] = Memo()
        self._history = History("messages", partial(Memo[tuple[Message, ...]]().read, _turn, "messages"))
        self._tools: Memo[tuple[Tools, tuple[str, ...]]] = Memo()

    def parse(self, raw: bytes) -> Request:
        body, turns, abridged = self._history.decode(raw, _Body)
        system = self._system.read(_system, "system", body.system)
        messages = [*system, *chain.from_iterable(turns)]
        reading.require(messages, "messages")
        tools, hosted = self._tools.read(_tools, "tools", body.tools)
        hosted += tuple(key for key in ("mcp_servers", "container") if getattr(body, key))
        with inside("tool_choice"):
            choice, forced = options.tool_choice(*_choice(body.tool_choice), tools, hosted)
        with inside("output_config"):
            spec = (body.output_config or {}).get("format") or body.output_format
            response_format = options.response_format(spec, spec)
        with inside("thinking"):
            effort, budget = (body.output_config or {}).get("effort"), (body.thinking or {}).get("budget_tokens")
            thinking = options.thinking(options.is_switched_on(body.thinking), effort, budget)
        other = options.unread_in_body(raw, abridged, body)
        other |= options.unread(body.tool_choice, ("type", "name"), "tool_choice.")
        other |= options.unread(body.output_config, ("format", "effort"), "output_config.")
        other |= options.unread(body.thinking, ("type", "budget_tokens"), "thinking.")
        return Request(
            dialect=NAME,
            body=raw,
            abridged=abridged,
            model=body.model,
            messages=messages,
            tools=tools,
            hosted_tools=hosted,
            sampling=SamplingParams(body.temperature, body.top_p, options.top_k(body.top_k), body.max_tokens),
            stream=bool(body.stream),
            stop=reading.stop_strings(body.stop_sequences),
            tool_choice=choice,
            forced_tool=forced,
            response_format=response_format,
            prefill=options.can_be_continued(messages[-1]),
            thinking=thinking,
            other_options=other,
            quirks=Quirks(system, turns, reading.shallow(body.thinking or {})),
        )


def read_assistant(content: Any) -> Message:
    if not isinstance(content, list):
        return Message("assistant", reading.parts(content, _part))
    reasoning = signature = ""
    calls: list[ToolCall] = []
    rest: list[Json] = []
    for block in content:
        kind = take(block, "type", str)
        if kind == "tool_use":
            written = arguments.from_object(take(block, "input", dict, {}))
            calls.append(ToolCall(take(block, "id", str), take(block, "name", str), written))
        elif kind == "thinking":
            proof = real_signature(take(block, "signature", str, ""))
            # A signature covers one block, in its place, so only an opening one can become `reasoning`.
            if signature or (proof and (reasoning or rest)):
                rest.append(block)
            else:
                reasoning, signature = reasoning + take(block, "thinking", str, ""), proof
        else:
            rest.append(block)
    return Message("assistant", reading.parts(rest, _part), reasoning, tuple(calls), signature=signature)


def _system(content: Any) -> tuple[Message, ...]:
    cleaned = (Text(_BILLING.sub("", p.text)) if isinstance(p, Text) else p for p in reading.parts(content, _part))
    kept = tuple(part for part in cleaned if part != Text(""))
    return (Message("system", kept),) if kept else ()


def _turn(item: Any) -> tuple[Message, ...]:
    role = options.role(take(item, "role", str))
    content = item.get("content")
    if role == "system":
        return _system(content)
    if role == "assistant":
        return (read_assistant(content),)
    results = []
    if isinstance(content, list):
        results = [_result(block) for block in content if take(block, "type", str) == "tool_result"]
        content = [block for block in content if block["type"] != "tool_result"]
    said = reading.parts(content, _part)
    return (*results, Message("user", said)) if said or not results else tuple(results)


def _result(block: Json) -> Message:
    return Message("tool", reading.parts(block.get("content"), _part), tool_call_id=take(block, "tool_use_id", str))


def _part(block: Any) -> Part:
    match take(block, "type", str):
        case "text":
            return Text(take(block, "text", str))
        case "tool_reference":
            return Text(f"Tool loaded: {take(block, 'tool_name', str)}")
        case "image":
            source = take(block, "source", dict)
            if take(source, "type", str) == "base64":
                return reading.image(f"data:{take(source, 'media_type', str)};base64,{take(source, 'data', str)}")
            reading.refuse({"file_id": source.get("file_id")})
            return reading.image(take(source, "url", str))
        case "document" if take(block, "source", dict).get("type") == "text":
            return Text(take(block["source"], "data", str))
        case _:
            return reading.hosted(NAME, block)


def _tools(declared: Any) -> tuple[Tools, tuple[str, ...]]:
    functions, hosted = [], []
    for spec in take({"tools": declared}, "tools", list, []):
        if (kind := take(spec, "type", str, "custom")) == "custom":
            functions.append(reading.function(spec, "input_schema"))
        else:
            hosted.append(kind)
    return Tools(tuple(functions)), tuple(hosted)


def _choice(choice: Json | None) -> tuple[str, str | None]:
    kind = take(choice, "type", str) if choice else "auto"
    if kind == "tool":
        return "required", take(choice, "name", str)
    return "required" if kind == "any" else kind, None
