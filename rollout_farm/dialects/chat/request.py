"""From a Chat body to messages."""

from functools import partial
from typing import Annotated, Any

import msgspec

from rollout_farm.dialects import arguments, options, reading
from rollout_farm.dialects.base import Dialect, Request
from rollout_farm.dialects.chat.state import read_state
from rollout_farm.dialects.history import History
from rollout_farm.dialects.reading import NULL, Json, Memo, inside, take
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import SamplingParams, Thinking
from rollout_farm.trace.messages import Message, Part, Text, ToolCall, Tools

NAME = "chat"


class _Body(msgspec.Struct):
    messages: Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1)]
    model: str = ""
    tools: msgspec.Raw = NULL
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    stop: str | list[str] | None = None
    temperature: reading.Temperature | None = None
    top_p: reading.TopP | None = None
    top_k: reading.TopK | None = None
    max_tokens: reading.MaxTokens | None = None
    max_completion_tokens: reading.MaxTokens | None = None
    seed: reading.Seed | None = None
    web_search_options: Json | None = None
    n: int | None = None
    logprobs: bool | None = None
    logit_bias: Json | None = None
    functions: list[Any] | None = None
    audio: Json | None = None
    reasoning_effort: str | None = None
    reasoning: Json | None = None
    """OpenRouter's."""
    thinking: Json | None = None
    enable_thinking: bool | None = None
    """Alibaba's. Those below are vLLM's."""
    chat_template_kwargs: Json | None = None
    thinking_token_budget: int | None = None
    continue_final_message: bool | None = None


class Quirks(msgspec.Struct):
    stream_options: Json


class Parser(Dialect):
    def __init__(self) -> None:
        self._history = History("messages", partial(Memo[Message]().read, read_message, "messages"))
        self._tools: Memo[tuple[Tools, tuple[str, ...]]] = Memo()

    def parse(self, raw: bytes) -> Request:
        body, messages, abridged = self._history.decode(raw, _Body)
        reading.refuse(
            {
                "n": body.n not in (None, 1),
                "logprobs": body.logprobs,
                "logit_bias": body.logit_bias,
                "functions": body.functions,
                "audio": body.audio,
            }
        )
        tools, hosted = self._tools.read(_tools, "tools", body.tools)
        if body.web_search_options is not None:
            hosted += ("web_search_options",)
        with inside("tool_choice"):
            choice, forced = options.tool_choice(*_choice(body.tool_choice), tools, hosted)
        with inside("response_format"):
            spec = body.response_format
            response_format = options.response_format(spec, spec and spec.get("json_schema"))
        max_tokens = body.max_completion_tokens or body.max_tokens
        with inside("reasoning"):
            thinking = _thinking(body)
        other = options.unread_in_body(raw, abridged, body)
        other |= options.unread(body.reasoning, ("enabled", "effort", "max_tokens"), "reasoning.")
        other |= options.unread(body.thinking, ("type", "budget_tokens"), "thinking.")
        if prefill := _asks_to_continue(body, messages[-1], raw):
            other.pop("add_generation_prompt", None)
        return Request(
            dialect=NAME,
            body=raw,
            abridged=abridged,
            model=body.model,
            messages=messages,
            tools=tools,
            hosted_tools=hosted,
            sampling=SamplingParams(body.temperature, body.top_p, options.top_k(body.top_k), max_tokens, body.seed),
            stream=bool(body.stream),
            stop=reading.stop_strings(body.stop),
            tool_choice=choice,
            forced_tool=forced,
            response_format=response_format,
            prefill=prefill,
            thinking=thinking,
            other_options=other,
            quirks=Quirks(reading.shallow(body.stream_options or {})),
        )


def read_message(item: Any) -> Message:
    role = take(item, "role", str)
    content = reading.parts(item.get("content"), _part)
    if role == "tool":
        return Message("tool", content, tool_call_id=take(item, "tool_call_id", str))
    if role != "assistant":
        return Message(options.role(role), content)
    reading.refuse({"function_call": item.get("function_call")})
    content = content or reading.parts(take(item, "refusal", str, ""), _part)
    return Message("assistant", content, _reasoning(item), _calls(item), signature=read_state(item))


def _thinking(body: _Body) -> Thinking:
    reasoning = body.reasoning or {}
    switches = (body.enable_thinking, reasoning.get("enabled"), options.is_switched_on(body.thinking))
    return options.thinking(
        next((switch for switch in switches if switch is not None), None),
        body.reasoning_effort or reasoning.get("effort"),
        body.thinking_token_budget or reasoning.get("max_tokens") or (body.thinking or {}).get("budget_tokens"),
        body.chat_template_kwargs,
    )


def _asks_to_continue(body: _Body, last: Message, raw: bytes) -> bool:
    """In vLLM's words, or on the message itself: `prefix` is DeepSeek's and Mistral's, and `partial` Moonshot's."""
    if not options.can_be_continued(last):
        if body.continue_final_message:
            raise ApiError("invalid", "only the text of an assistant's message can be continued", "messages")
        return False
    item = reading.decode(reading.decode(raw, _Body).messages[-1], Json)
    return bool(body.continue_final_message or item.get("prefix") or item.get("partial"))


def _reasoning(item: Json) -> str:
    """Not OpenAI's field: DeepSeek, SGLang and LiteLLM use the first name, vLLM and OpenRouter the second."""
    found = item.get("reasoning_content") or item.get("reasoning")
    return found if isinstance(found, str) else ""


def _calls(item: Json) -> tuple[ToolCall, ...]:
    calls = []
    for call in take(item, "tool_calls", list, []):
        function = take(call, "function", dict)
        given = function.get("arguments")
        text = arguments.from_object(given) if isinstance(given, dict) else take(function, "arguments", str, "")
        calls.append(ToolCall(take(call, "id", str, ""), take(function, "name", str), text))
    return tuple(calls)


def _part(part: Any) -> Part:
    match kind := take(part, "type", str):
        case "text" | "refusal":
            return Text(take(part, kind, str))
        case "image_url":
            source = part.get("image_url")
            return reading.image(source if isinstance(source, str) else take(source, "url", str))
        case _:
            return reading.hosted(NAME, part)


def _tools(declared: Any) -> tuple[Tools, tuple[str, ...]]:
    functions, hosted = [], []
    for spec in take({"tools": declared}, "tools", list, []):
        match kind := take(spec, "type", str, "function"):
            case "function":
                functions.append(reading.function(take(spec, "function", dict)))
            case "custom":
                raise ApiError("invalid", "`custom` tools are supported only in the Responses dialect")
            case _:
                hosted.append(kind)
    return Tools(tuple(functions)), tuple(hosted)


def _choice(choice: str | Json | None) -> tuple[str, str | None]:
    if not isinstance(choice, dict):
        return choice or "auto", None
    if (kind := take(choice, "type", str)) != "function":
        return kind, None
    return "required", take(take(choice, "function", dict), "name", str)
