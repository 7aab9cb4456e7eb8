"""Splits a stream of server-sent events without changing a byte of it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")


class Event(NamedTuple):
    raw: bytes
    name: str
    data: bytes
    """Empty for a comment."""


class EventSplitter:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[Event]:
        """The events that `chunk` completes."""
        start = max(0, len(self._buffer) - 3)
        self._buffer += chunk
        while end := _BLANK_LINE.search(self._buffer, start):
            raw = bytes(self._buffer[: end.end()])
            del self._buffer[: len(raw)]
            start = 0
            fields = [line.partition(b":") for line in raw.splitlines()]
            name = b"".join(value.strip() for key, _, value in fields if key == b"event")
            data = b"\n".join(value.removeprefix(b" ") for key, _, value in fields if key == b"data")
            yield Event(raw, name.decode(errors="replace"), data)
