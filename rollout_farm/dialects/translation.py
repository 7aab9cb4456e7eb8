"""What the bodies that we send to providers share, whatever their dialect."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from rollout_farm.dialects.base import Request
from rollout_farm.dialects.reading import Json, decode
from rollout_farm.errors import ApiError
from rollout_farm.trace.messages import Hosted, Message, Text, Tool

Source = tuple[Sequence[Message], Sequence[msgspec.Raw]]
"""Some messages of a request, and the items that they were read from."""

PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
"""Anthropic limits the characters of a call id, and OpenAI its length."""
UNSIGNED_CALL = "skip_thought_signature_validator"
"""What Google takes in place of a signature, on a call that its model did not make."""


def fields_of(request: Request) -> Json:
    """The request's top-level fields, still unparsed."""
    return request.abridged.fields(request.body) if request.abridged else decode(request.body, dict[str, msgspec.Raw])


def items_in(field: msgspec.Raw) -> list[msgspec.Raw]:
    return decode(field, list[msgspec.Raw])


def encode(fields: Json) -> bytes:
    return msgspec.json.encode({key: value for key, value in fields.items() if value is not None})


def bearer(api_key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


def is_openai(model: str) -> bool:
    """OpenAI's own models refuse fields that servers of open models need."""
    return re.match(r"(openai/|ft:)?(gpt-(?!oss)|chatgpt|codex|o\d)", model) is not None


def schema_of(tool: Tool) -> Json:
    return {"type": "object", **(tool.parameters or {"properties": {}})}


def split_system(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    """The system messages that open a history, and the rest."""
    opening = list(takewhile(lambda message: message.role == "system", messages))
    return opening, messages[len(opening) :]


def as_reminder(message: Message) -> Message:
    """A later system message, for an API that takes one only at the start. Moving it there would break the cache."""
    return Message("user", (Text(f"<system-reminder>\n{message.text}\n</system-reminder>"),))


def splice(
    messages: Sequence[Message], sources: Iterable[Source], write: Callable[[Sequence[Message]], list[Json]]
) -> list[Any]:
    """Items for `messages`: the harness's own where unchanged, which keeps cache marks and ids, else written anew."""
    known: defaultdict[bytes, deque[Source]] = defaultdict(deque)
    for source in sources:
        known[source[0][0].digest].append(source)
    items: list[Any] = []
    written = index = 0
    while index < len(messages):
        candidates = known[messages[index].digest]
        same = next((s for s in candidates if list(s[0]) == list(messages[index : index + len(s[0])])), None)
        if same is None:
            index += 1
            continue
        candidates.remove(same)
        items += [*write(messages[written:index]), *same[1]]
        written = index = index + len(same[0])
    return [*items, *write(messages[written:])]


def portable(request: Request, messages: Sequence[Message], dialect: str) -> list[Message]:
    """`messages` with call ids that any provider accepts. Refuses what `dialect` has no way to say."""
    for kind in request.hosted_tools:
        raise untranslatable(f"the hosted tool `{kind}`", dialect, "tools")
    for message in messages:
        for part in message.content:
            if isinstance(part, Hosted) and part.dialect != dialect:
                raise untranslatable(f"`{part.kind}` content", dialect)
        if message.role not in ("user", "tool") and message.images:
            raise untranslatable(f"an image in a message of role {message.role}", dialect)
    return _with_plain_ids(messages)


def untranslatable(what: str, dialect: str, param: str | None = None) -> ApiError:
    return ApiError("invalid", f"{what} cannot be sent to this model, whose API speaks the {dialect} dialect", param)


def _with_plain_ids(messages: Sequence[Message]) -> list[Message]:
    # A new id depends only on what came before it, so the provider's prefix cache holds from turn to turn.
    used: set[str] = set()
    unanswered: defaultdict[str, deque[str]] = defaultdict(deque)
    result = []
    for message in messages:
        if message.tool_calls:
            calls = []
            for call in message.tool_calls:
                unanswered.pop(call.id, None)
            for call in message.tool_calls:
                plain = call.id
                if plain in used or not PLAIN_ID.fullmatch(plain):
                    plain = f"call_{xxhash.xxh3_64_hexdigest(plain.encode(), len(used))}"
                used.add(plain)
                unanswered[call.id].append(plain)
                calls.append(call if plain == call.id else replace(call, id=plain))
            if tuple(calls) != message.tool_calls:
                message = replace(message, tool_calls=tuple(calls))
        elif message.role == "tool" and unanswered[message.tool_call_id]:
            plain = unanswered[message.tool_call_id].popleft()
            message = message if plain == message.tool_call_id else replace(message, tool_call_id=plain)
        result.append(message)
    return result
