"""What a client does with each dialect, written without the code under test."""

import json

from rollout_farm.dialects.base import Reply
from rollout_farm.dialects.chat import Chat
from rollout_farm.dialects.gemini import Gemini
from rollout_farm.dialects.interactions import Interactions
from rollout_farm.dialects.messages import Messages
from rollout_farm.dialects.responses import Responses
from rollout_farm.dialects.sse import EventSplitter
from rollout_farm.trace.calls import Usage

DIALECTS = {"chat": Chat, "responses": Responses, "messages": Messages, "interactions": Interactions, "gemini": Gemini}
HISTORY_FIELD = {
    "chat": "messages",
    "responses": "input",
    "messages": "messages",
    "interactions": "input",
    "gemini": "contents",
}
USAGE = Usage(input_tokens=120, output_tokens=7, cached_tokens=100)
QUESTION = {"role": "user", "content": "Hello"}
PNG = "data:image/png;base64,iVBORw0KGgo="
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "all": {"type": "boolean"}}}


def spelled(name, item):
    """A user's turn, which three dialects spell alike, as `name` spells it. Any other item stays as it is."""
    if (
        name not in ("interactions", "gemini")
        or not isinstance(item, dict)
        or item.get("role") != "user"
        or "parts" in item
    ):
        return item
    content = [{"type": "text", "text": item["content"]}] if isinstance(item["content"], str) else item["content"]
    if name == "gemini":
        parts = [{"text": part["text"]} for part in content] if isinstance(content, list) else content
        return {**{key: item[key] for key in item if key != "content"}, "parts": parts}
    return {"type": "user_input", **{key: item[key] for key in item if key != "role"}, "content": content}


def body(name, items=(QUESTION,), **fields):
    if name in ("interactions", "gemini") and (
        sampling := {key: fields.pop(key) for key in ("temperature", "top_p") & fields.keys()}
    ):
        fields["generation_config"] = sampling
    return json.dumps({"model": "m", HISTORY_FIELD[name]: [spelled(name, item) for item in items], **fields}).encode()


def parse(name, items=(QUESTION,), **fields):
    if name == "gemini":
        method = "streamGenerateContent" if fields.pop("stream", False) else "generateContent"
        return Gemini().parse_call(body(name, items, **fields), {"model": "m", "method": method, "alt": "sse"})
    return DIALECTS[name]().parse(body(name, items, **fields))


def echo(name, reply):
    """The items that a client appends to its history."""
    if name == "chat":
        return [reply["choices"][0]["message"]]
    if name == "interactions":
        return reply["steps"]
    if name == "gemini":
        return [reply["candidates"][0]["content"]]
    return reply["output"] if name == "responses" else [{"role": "assistant", "content": reply["content"]}]


def answer(name, message, finish="stop", **fields):
    dialect = DIALECTS[name]()
    return json.loads(dialect.reply_body(parse(name, **fields), dialect.new_id(), Reply(message, finish, USAGE)))


def read_stream(name, stream, request=None):
    reader = DIALECTS[name].upstream().read_stream(request or parse(name))
    for event in EventSplitter().feed(stream):
        if event.data:
            reader.feed(event.name, event.data)
    return reader.result()


def sse(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events).encode()
