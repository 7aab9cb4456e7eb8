"""Gemini's contents to and from messages. One assistant message is a run of the model's contents."""

import json
import mimetypes
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from rollout_farm.dialects import arguments, reading
from rollout_farm.dialects.gemini.spelling import as_bytes, camel, from_bytes, standard_base64
from rollout_farm.dialects.reading import Json, take
from rollout_farm.dialects.translation import UNSIGNED_CALL
from rollout_farm.dialects.writing import inline_image
from rollout_farm.errors import ApiError
from rollout_farm.trace.messages import Hosted, Message, Part, Text, ToolCall

NAME = "gemini"


_ABOUT_A_PART = ("thought", "thoughtSignature", "partMetadata", "mediaResolution", "videoMetadata")


class Content(NamedTuple):
    """What one item of `contents` says."""

    messages: tuple[Message, ...]
    tools: tuple[str, ...] = ()
    """The tool that each of the opening results names."""

    @property
    def by_model(self) -> bool:
        return self.messages[0].role == "assistant"


def read_content(item: Any) -> Content:
    role, parts = take(item, "role", str, "") or "user", [*map(camel, take(item, "parts", list, []))]
    if role == "model":
        return Content((merge(map(_model_part, parts)),))
    if role not in ("user", "function", "tool"):
        raise ApiError("invalid", f"the role {role!r:.60} is not supported")
    responses = [camel(part["functionResponse"]) for part in parts if "functionResponse" in part]
    said = read_parts([part for part in parts if "functionResponse" not in part])
    user = [Message("user", said)] if said or not responses else []
    return Content((*map(_result, responses), *user), tuple(take(each, "name", str, "") for each in responses))


def read_parts(parts: list[Any]) -> tuple[Part, ...]:
    return reading.parts(parts, _part)


def merge(pieces: Iterable[Message]) -> Message:
    """The model's text comes in parts that are cut anywhere. It signs a reply once."""
    content: list[Part] = []
    calls: list[ToolCall] = []
    reasoning = signature = ""
    for piece in pieces:
        for part in piece.content:
            if isinstance(part, Text) and content and isinstance(last := content[-1], Text):
                content[-1] = Text(last.text + part.text)
            else:
                content.append(part)
        calls += piece.tool_calls
        reasoning, signature = reasoning + piece.reasoning, signature or piece.signature
    return Message("assistant", tuple(content), reasoning, tuple(calls), signature=signature)


def with_call_ids(message: Message) -> Message:
    """A call need not have an id. The one that it gets here is the same in every echo."""
    calls = [
        call if call.id else replace(call, id=f"call_{xxhash.xxh32_hexdigest(call.name.encode())}_{number}")
        for number, call in enumerate(message.tool_calls)
    ]
    return replace(message, tool_calls=tuple(calls))


def model_parts(message: Message) -> list[Json]:
    """Never empty, so that an empty reply still has its turn in the echo."""
    thought = [{"text": message.reasoning, "thought": True}] if message.reasoning else []
    said = [write_part(part) for part in message.content if not isinstance(part, Hosted) or part.dialect == NAME]
    calls: list[Json] = [
        {"functionCall": {"id": call.id, "name": call.name, "args": arguments.to_object(call.arguments)}}
        for call in message.tool_calls
    ]
    if not said and not calls:
        said = [{"text": ""}]
    if message.signature:
        (calls[0] if calls else said[-1])["thoughtSignature"] = as_bytes(message.signature)
    return [*thought, *said, *calls]


def write_part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    if isinstance(part, Hosted):
        return msgspec.json.decode(part.json, type=Json)
    if inline := inline_image(part):
        return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
    guess = mimetypes.guess_type(part.url.partition("?")[0].rpartition("/")[2])[0] or ""
    return {"fileData": {"mimeType": guess if guess.startswith("image/") else "image/jpeg", "fileUri": part.url}}


def _model_part(part: Json) -> Message:
    signature = from_bytes(take(part, "thoughtSignature", str, ""))
    signed = Message("assistant", signature="" if signature == UNSIGNED_CALL else signature)
    if "functionCall" in part:
        call = take(part, "functionCall", dict)
        written = arguments.from_object(take(call, "args", dict, {}))
        return replace(signed, tool_calls=(ToolCall(take(call, "id", str, ""), take(call, "name", str), written),))
    if take(part, "thought", bool, False):
        return replace(signed, reasoning=take(part, "text", str, ""))
    return replace(signed, content=read_parts([part]))


def _result(response: Json) -> Message:
    value = reading.shallow(take(response, "response", dict, {}))
    # An object is required, so a tool that gives text has it wrapped. Google's documentation names the key.
    plain = value.keys() <= {"output"} and isinstance(value.get("output", ""), str)
    text = value.get("output", "") if plain else json.dumps(value, ensure_ascii=False)
    content = read_parts([{"text": text}, *take(response, "parts", list, [])])
    return Message("tool", content, tool_call_id=take(response, "id", str, ""))


def _part(given: Any) -> Part:
    part = camel(given)
    kind = next((key for key in part if key not in _ABOUT_A_PART), "text")
    if "text" in part or kind == "text":
        return Text(take(part, "text", str, ""))
    if kind in ("functionCall", "functionResponse"):
        raise ApiError("invalid", f"a `{kind}` cannot stand in a content of this role")
    if kind in ("inlineData", "fileData"):
        source = camel(part[kind])
        if (media_type := take(source, "mimeType", str, "")).startswith("image/"):
            if kind == "inlineData":
                return reading.image(f"data:{media_type};base64,{standard_base64(take(source, 'data', str))}")
            return reading.image(take(source, "fileUri", str))
    return Hosted(NAME, kind, msgspec.json.encode(reading.shallow(part), order="sorted").decode())
