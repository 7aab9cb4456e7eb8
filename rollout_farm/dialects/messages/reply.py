"""From a reply to an Anthropic message, whole or as events."""

from collections.abc import Iterator

import msgspec

from rollout_farm.dialects import arguments
from rollout_farm.dialects.base import Reply, Request, StreamWriter
from rollout_farm.dialects.messages.request import NAME
from rollout_farm.dialects.reading import Json
from rollout_farm.dialects.refusals import anthropic_error
from rollout_farm.dialects.writing import COMMENT, UNSIGNED, named_event, settled
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Finish
from rollout_farm.trace.messages import Hosted, Message, Text

_STOP_REASON: dict[Finish, str] = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "refusal": "refusal",
}


def whole_message(request: Request, id: str, reply: Reply) -> Json:
    finish = settled(reply.finish, reply.message)
    stop = reply.stop_string if finish in ("stop", "tool_calls") else None
    usage = reply.usage
    return {
        "id": id,
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": assistant_blocks(reply.message),
        "stop_reason": "pause_turn" if reply.paused else "stop_sequence" if stop else _STOP_REASON[finish],
        "stop_sequence": stop,
        # Clients add the three input counts up.
        "usage": {
            "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
        },
    }


def assistant_blocks(message: Message) -> list[Json]:
    blocks: list[Json] = []
    if message.reasoning or message.signature:
        blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": message.signature or UNSIGNED})
    for part in message.content:
        if isinstance(part, Text):
            blocks.append({"type": "text", "text": part.text})
        elif isinstance(part, Hosted) and part.dialect == NAME:
            blocks.append(msgspec.json.decode(part.json))
    for call in message.tool_calls:
        blocks.append(
            {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments.to_object(call.arguments)}
        )
    return blocks


class MessagesStream(StreamWriter):
    """`message_start` waits for the reply: it carries the size of the prompt, on which clients decide to compact."""

    def open(self) -> bytes:
        return named_event("ping")

    def heartbeat(self) -> bytes:
        return COMMENT + named_event("ping")

    def reply(self, reply: Reply) -> bytes:
        whole = whole_message(self._request, self._id, reply)
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        start = {**whole, **dict.fromkeys(ending), "content": [], "usage": {**whole["usage"], "output_tokens": 0}}
        events = [named_event("message_start", message=start)]
        for index, block in enumerate(whole["content"]):
            events += _block_events(index, block)
        events += [named_event("message_delta", delta=ending, usage=whole["usage"]), named_event("message_stop")]
        return b"".join(events)

    def error(self, error: ApiError) -> bytes:
        return named_event("error", error=anthropic_error(error)["error"])


def _block_events(index: int, block: Json) -> Iterator[bytes]:
    empty: Json = {}
    deltas = []
    if block["type"] in ("text", "thinking"):
        empty = {key: "" for key in ("text", "thinking", "signature") if key in block}
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
    elif "input" in block:
        empty = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": msgspec.json.encode(block["input"]).decode()}]
    yield named_event("content_block_start", index=index, content_block={**block, **empty})
    for delta in deltas:
        yield named_event("content_block_delta", index=index, delta=delta)
    yield named_event("content_block_stop", index=index)
