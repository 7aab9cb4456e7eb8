"""Responses items to and from messages. One assistant message is a run of items."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from rollout_farm.dialects import options, reading
from rollout_farm.dialects.reading import Json, take
from rollout_farm.dialects.responses.references import Unresolved, is_reference
from rollout_farm.dialects.responses.tools import Origin, Toolset, read_call, read_tools, write_call
from rollout_farm.dialects.writing import UNSIGNED, real_signature
from rollout_farm.errors import ApiError
from rollout_farm.trace.messages import Hosted, Message, Part, Text, ToolCall

NAME = "responses"

HOSTED_CONTENT = ("input_file", "input_audio", "input_video", "encrypted_content")
"""Hosted parts that sit inside a message. All others are items of their own."""

_PROVIDER_ITEMS = ("mcp_list_tools", "mcp_approval_request", "tool_search_output", "program", "program_output")


class Item(msgspec.Struct, frozen=True):
    """What one item adds to a request."""

    message: Message | None = None
    toolset: Toolset | None = None


def read_item(item: Any) -> Item:
    kind = take(item, "type", str, "")
    by_client = item.get("execution") != "server" and item.get("call_id") is not None
    if is_reference(item):
        raise Unresolved("invalid", "an `item_reference` cannot stand here")
    match kind or "message":
        case "message":
            return Item(Message(options.role(take(item, "role", str)), reading.parts(item.get("content"), _part)))
        case "reasoning":
            return Item(_reasoning(item))
        case "function_call" | "custom_tool_call":
            return Item(Message("assistant", tool_calls=(read_call(item),)))
        case "function_call_output" | "custom_tool_call_output":
            output = reading.parts(item.get("output"), _part)
            return Item(Message("tool", output, tool_call_id=take(item, "call_id", str)))
        case "tool_search_call" if by_client:
            return Item(Message("assistant", tool_calls=(read_call(item),)))
        case "tool_search_output" if by_client:
            found = read_tools(item.get("tools"))
            text = "\n".join(f"Tool loaded: {name}" for name in found.origins) or "No tools found."
            return Item(Message.of("tool", text, tool_call_id=take(item, "call_id", str)), found)
        case "additional_tools":
            return Item(toolset=read_tools(item.get("tools")))
        case "agent_message":
            sender = Text(f"Message from {take(item, 'author', str, 'another agent')}:")
            return Item(Message("user", (sender, *reading.parts(item.get("content"), _agent_part))))
        case "compaction_trigger":
            raise ApiError("invalid", "`compaction_trigger` items are not supported here; send the history itself")
        case _:
            by_provider = kind.endswith("_call") or kind in _PROVIDER_ITEMS
            message = Message("assistant" if by_provider else "user", (reading.hosted(NAME, item),))
            return Item(message, read_tools(item.get("tools")) if kind == "tool_search_output" else None)


def merge(pieces: Iterable[Message]) -> Message:
    content: list[Part] = []
    calls: list[ToolCall] = []
    reasoning = signature = ""
    for piece in pieces:
        # Encrypted reasoning belongs before the item that followed it, so only an opening one becomes `reasoning`.
        if piece.signature and (signature or reasoning or content):
            content.append(reading.hosted(NAME, _reasoning_item(piece)))
        else:
            reasoning = "\n\n".join(filter(None, (reasoning, piece.reasoning)))
            signature = signature or piece.signature
        content += piece.content
        calls += piece.tool_calls
    return Message("assistant", tuple(content), reasoning, tuple(calls), signature=signature)


def assistant_items(message: Message, origins: Mapping[str, Origin]) -> list[Json]:
    """Never empty, so that an empty reply still has its turn in the echo."""
    items = [_reasoning_item(message)] if message.reasoning or message.signature else []
    for part in message.content:
        if isinstance(part, Text):
            items.append(_text_item(part.text))
        elif isinstance(part, Hosted) and part.dialect == NAME:
            items.append(msgspec.json.decode(part.json))
    return [*items, *(write_call(call, origins) for call in message.tool_calls)] or [_text_item("")]


def _text_item(text: str) -> Json:
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }


def _reasoning_item(message: Message) -> Json:
    # In `summary`, because Kimi leaves `content` out of its echo.
    summary = [{"type": "summary_text", "text": message.reasoning}] if message.reasoning else []
    return {"type": "reasoning", "summary": summary, "encrypted_content": message.signature or UNSIGNED}


def _reasoning(item: Json) -> Message:
    parts = take(item, "content", list, []) or take(item, "summary", list, [])
    text = "\n\n".join(take(part, "text", str) for part in parts)
    return Message("assistant", reasoning=text, signature=real_signature(take(item, "encrypted_content", str, "")))


def _part(part: Any) -> Part:
    match kind := take(part, "type", str):
        case "input_text" | "output_text" | "text":
            return Text(take(part, "text", str))
        case "refusal":
            return Text(take(part, "refusal", str))
        case "input_image":
            reading.refuse({"file_id": part.get("file_id")})
            return reading.image(take(part, "image_url", str))
        case _ if kind in HOSTED_CONTENT:
            return reading.hosted(NAME, part)
        case _:
            raise ApiError("invalid", f"content of type {kind!r:.60} is not supported")


def _agent_part(part: Any) -> Part:
    # Codex copies the task from the parent's tool call, which only OpenAI's models encrypt.
    if take(part, "type", str) == "encrypted_content":
        return Text(take(part, "encrypted_content", str))
    return _part(part)
