"""From a reply to a Chat completion, whole or as chunks."""

import time

from rollout_farm.dialects.base import Reply, Request, StreamWriter
from rollout_farm.dialects.chat.state import ON_MESSAGE, with_state
from rollout_farm.dialects.reading import Json
from rollout_farm.dialects.refusals import openai_error
from rollout_farm.dialects.writing import COMMENT, data_event, settled
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.messages import Message, ToolCall

_DONE = b"data: [DONE]\n\n"


def completion(request: Request, id: str, reply: Reply) -> Json:
    choice = {"index": 0, "message": _message(reply.message), "logprobs": None, **_ending(reply)}
    return {**_head(request, id, "chat.completion"), "choices": [choice], "usage": _usage(reply.usage)}


class ChatStream(StreamWriter):
    def __init__(self, request: Request, id: str) -> None:
        super().__init__(request, id)
        self._head = _head(request, id, "chat.completion.chunk")
        self._wants_usage = bool(request.quirks.stream_options.get("include_usage"))

    def open(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def heartbeat(self) -> bytes:
        return COMMENT + self._chunk({})

    def reply(self, reply: Reply) -> bytes:
        message = reply.message
        deltas: list[Json] = [{"reasoning_content": message.reasoning}] if message.reasoning else []
        deltas += [{"content": message.text}] if message.text else []
        whole = _message(message)
        deltas += [{key: whole[key]} for key in ON_MESSAGE if key in whole]
        deltas += [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(whole.get("tool_calls", ()))]
        events = [*map(self._chunk, deltas), self._chunk({}, **_ending(reply))]
        if self._wants_usage:
            events.append(data_event({**self._head, "choices": [], "usage": _usage(reply.usage)}))
        return b"".join([*events, _DONE])

    def error(self, error: ApiError) -> bytes:
        return data_event(openai_error(error)) + _DONE

    def _chunk(self, delta: Json, **ending: str) -> bytes:
        return data_event({**self._head, "choices": [{"index": 0, "delta": delta, "finish_reason": None, **ending}]})


def write_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _head(request: Request, id: str, kind: str) -> Json:
    return {"id": id, "object": kind, "created": int(time.time()), "model": request.model}


def _message(message: Message) -> Json:
    written: Json = {"role": "assistant", "content": message.text or (None if message.tool_calls else "")}
    if message.reasoning:
        written["reasoning_content"] = message.reasoning
    if message.tool_calls:
        written["tool_calls"] = [write_call(call) for call in message.tool_calls]
    return with_state(written, message.signature)


def _ending(reply: Reply) -> dict[str, str]:
    finish = settled(reply.finish, reply.message)
    ending: dict[str, str] = {"finish_reason": "content_filter" if finish == "refusal" else finish}
    # `stop_reason` is vLLM's field for the string that matched.
    return {**ending, "stop_reason": reply.stop_string} if reply.stop_string else ending


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
