"""What every dialect becomes. Two messages that mean the same to a model are equal, and have the same digest."""

from functools import cached_property
from typing import Any, Literal, Self

import msgspec
import xxhash

Role = Literal["system", "user", "assistant", "tool"]


class Text(msgspec.Struct, frozen=True, tag="text"):
    text: str


class Image(msgspec.Struct, frozen=True, tag="image"):
    """A picture in a message, or in a tool's result."""

    url: str
    """A `data:` URL, or an http(s) one that only a hosted API may fetch."""


class Hosted(msgspec.Struct, frozen=True, tag="hosted"):
    """A block that only its own provider understands, such as a server-side web search or its result."""

    dialect: str
    kind: str
    json: str


Part = Text | Image | Hosted


class ToolCall(msgspec.Struct, frozen=True):
    """The model's request to run a tool."""

    id: str
    """What the result gives as its `tool_call_id`."""
    name: str
    """The name of the tool."""
    arguments: str
    """The arguments as the model wrote them: usually a JSON object, but possibly broken or cut short."""


class Message(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """One message of a conversation. It has the same form whichever API the agent spoke."""

    role: Role
    """Who speaks: `system`, `user`, `assistant` or `tool`."""
    content: tuple[Part, ...] = ()
    """Its parts in order, such as `Text("What is this?")` and `Image(url)`."""
    reasoning: str = ""
    """What the model thought before it replied, which is no part of `text`."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The tools that a reply asks to run."""
    tool_call_id: str = ""
    """In a tool's result, the id of the call that it answers."""
    signature: str = ""
    """A provider's opaque proof of `reasoning`, which it wants back on later turns."""

    @classmethod
    def of(cls, role: Role, text: str, **fields: Any) -> Self:
        """Make a message of plain text, as in `Message.of("user", "Hello")`."""
        return cls(role, (Text(text),) if text else (), **fields)

    @property
    def text(self) -> str:
        """Its text parts, joined by line breaks."""
        return "\n".join(part.text for part in self.content if isinstance(part, Text))

    @property
    def images(self) -> list[Image]:
        """Its images, in order."""
        return [part for part in self.content if isinstance(part, Image)]

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(msgspec.msgpack.encode(self))

    @cached_property
    def spellings(self) -> dict[object, msgspec.Raw]:
        """Where a dialect may keep the JSON that it wrote for this message. It is no part of the message."""
        return {}


def in_call_order(messages: list[Message]) -> list[Message]:
    """With the results of parallel calls in the order of the calls: many templates print no ids to tell them by."""
    ordered = messages
    for at in [at for at, message in enumerate(messages) if len(message.tool_calls) > 1]:
        ids, end = [call.id for call in messages[at].tool_calls], at + 1
        while end < len(messages) and messages[end].role != "assistant":
            end += 1
        places = [place for place in range(at + 1, end) if messages[place].role == "tool"]
        if [messages[place].tool_call_id for place in places] == ids or len(set(ids)) < len(ids):
            continue
        ranks = {id: rank for rank, id in enumerate(ids)}
        ordered = list(messages) if ordered is messages else ordered
        results = sorted((messages[place] for place in places), key=lambda m: ranks.get(m.tool_call_id, len(ids)))
        for place, result in zip(places, results, strict=True):
            ordered[place] = result
    return ordered


class Tool(msgspec.Struct, frozen=True):
    """A function that the model may call. Dialects map their other kinds of client-side tool onto this one."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    """A JSON Schema, with its keys in the client's order: templates print it as it is."""


class Tools(msgspec.Struct, frozen=True, dict=True):
    """The tool list of one request."""

    items: tuple[Tool, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.items)

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(msgspec.json.encode(self))
