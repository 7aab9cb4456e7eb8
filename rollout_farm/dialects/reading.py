"""Reads JSON that someone else wrote. Whatever is wrong with it becomes an ApiError that says where."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import xxhash

from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.messages import Hosted, Image, Part, Text, Tool

T = TypeVar("T")
Json = dict[str, Any]

NULL = msgspec.Raw(b"null")
Temperature = Annotated[float, msgspec.Meta(ge=0, le=2)]
TopP = Annotated[float, msgspec.Meta(ge=0, le=1)]
TopK = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]
MaxTokens = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Seed = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

MAX_DEPTH = 100
_MEMO_BYTES = 32 << 20
_ENTRY_BYTES = 400
_SURROGATES = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_IMAGE_URL = re.compile(r"data:[^,]*;base64,|https?://")
_NO_TEXT = Text("")
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


class Unsupported(ApiError):
    """The request is well formed, but asks for what we cannot do."""


def decode(raw: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(raw, type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)|required field `(\w+)", str(error))
        raise ApiError("invalid", str(error), field and (field[1] or field[2])) from None
    except RecursionError:
        raise ApiError("invalid", "the JSON is nested too deeply") from None
    except ValueError as error:
        # JavaScript harnesses cut long output by UTF-16 unit, which can leave half of an emoji.
        mended = _SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], bytes(raw))
        if mended == bytes(raw):
            raise ApiError("invalid", f"not valid JSON: {error}") from None
    return decode(mended, kind)


def take(source: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """A field of an object. Null counts as absent, and without a default the field is required."""
    if not isinstance(source, dict):
        raise ApiError("invalid", f"expected an object with `{key}`, not {source!r:.60}")
    value = source.get(key)
    if value is None:
        if default is None:
            raise ApiError("invalid", f"`{key}` is required")
        return default
    if type(value) is not kind:
        raise ApiError("invalid", f"`{key}` must be {_KINDS[kind]}, not {value!r:.60}")
    return value


def token_count(source: Json, key: str) -> int:
    if not 0 <= (count := take(source, key, int, 0)) < 2**31:
        raise ApiError("invalid", f"`{key}` is not a number of tokens")
    return count


def usage_of(prompt: int, output: int, cached: int, written: int = 0) -> Usage:
    """A server that counts more cached tokens than prompt tokens has left them out of the prompt's count."""
    return Usage(prompt if cached <= prompt else prompt + cached, output, cached, written)


def shallow(value: T) -> T:
    """Free-form JSON is encoded again later, further down the stack, where deep nesting would overflow it."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        nested = [node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)]
        if not (level := [child for node in nested for child in node]):
            return value
    raise ApiError("invalid", f"the JSON is nested more than {MAX_DEPTH} deep")


@contextmanager
def inside(field: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise type(error)(error.kind, f"{field}: {error.message}", field) from None


@contextmanager
def provider_reply() -> Iterator[None]:
    """The code that reads a harness's history also reads a provider's reply, where a fault is not the harness's."""
    try:
        yield
    except ApiError as error:
        raise ApiError("unavailable", f"the reply cannot be read: {error.message}") from None


def refuse(asked: Mapping[str, object]) -> None:
    """Refuses, by its name, the first feature whose value is true."""
    for name, value in asked.items():
        if value:
            raise Unsupported("invalid", f"`{name}` is not supported here; leave it out", name)


def require(messages: Sized, field: str) -> None:
    if not len(messages):
        raise ApiError("invalid", f"`{field}` must hold at least one message", field)


def parts(content: Any, read: Callable[[Any], Part]) -> tuple[Part, ...]:
    """Content in normal form: a string is one text part, and empty text is none."""
    if content is None or isinstance(content, str):
        return (Text(content),) if content else ()
    if not isinstance(content, list):
        raise ApiError("invalid", f"content must be a string or a list, not {content!r:.60}")
    return tuple(part for part in map(read, content) if part != _NO_TEXT)


def image(url: str) -> Image:
    if not _IMAGE_URL.match(url):
        raise ApiError("invalid", f"an image must be a base64 `data:` URL or an http(s) one, not {url!r:.60}")
    return Image(url)


def hosted(dialect: str, block: Json) -> Hosted:
    kept = {key: value for key, value in shallow(block).items() if key != "cache_control"}
    return Hosted(dialect, block["type"], msgspec.json.encode(kept, order="sorted").decode())


def function(spec: Any, schema_key: str = "parameters") -> Tool:
    if not (name := take(spec, "name", str)):
        raise ApiError("invalid", "a tool's `name` is empty")
    schema = shallow(take(spec, schema_key, dict, {}))
    try:
        msgspec.msgpack.encode(schema)  # A trace travels so.
    except OverflowError:
        raise ApiError("invalid", "a tool's schema holds an integer of more than 64 bits") from None
    return Tool(name, take(spec, "description", str, ""), schema)


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))


class Memo(Generic[T]):
    """Results by the hash of their input, so that an item is parsed once however often a harness resends it.

    Entries age through two generations of `limit` bytes of input each, and a hit makes one young again.
    """

    def __init__(self, limit: int = _MEMO_BYTES) -> None:
        self._limit = limit
        self._young: dict[bytes, T] = {}
        self._old: dict[bytes, T] = {}
        self._size = 0

    def get(self, key: bytes, size: int, build: Callable[[], T]) -> T:
        if key in self._young:
            return self._young[key]
        value = self._old.pop(key) if key in self._old else build()
        if self._size > self._limit:
            self._old, self._young, self._size = self._young, {}, 0
        self._young[key] = value
        self._size += size + _ENTRY_BYTES
        return value

    def read(self, parse: Callable[[Any], T], field: str, raw: msgspec.Raw, index: int | None = None) -> T:
        key = xxhash.xxh3_128_digest(raw)
        if key in self._young:
            return self._young[key]
        with inside(field if index is None else f"{field}[{index}]"):
            return self.get(key, len(raw), lambda: parse(decode(raw, object)))
