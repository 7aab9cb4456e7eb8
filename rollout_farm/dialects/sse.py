"""Splits a stream of server-sent events without changing a byte of it."""

import re
from collections.abc import Awaitable, Callable
from itertools import pairwise

import msgspec

Send = Callable[[bytes], Awaitable[None] | None]
"""Takes events for a client. It gives something to await only if they cannot leave at once."""

_BLANK_LINE = re.compile(rb"\n\r?\n")
_NEWLINE = ord("\n")


class Event(msgspec.Struct, gc=False):
    raw: bytes
    name: str
    data: bytes
    """Empty for a comment."""


class EventSplitter:
    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def is_empty(self) -> bool:
        """Whether no event has been begun."""
        return not self._buffer

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes."""
        start = max(0, len(self._buffer) - 3)
        self._buffer += chunk
        if not _BLANK_LINE.search(self._buffer, start):
            return []
        text = bytes(self._buffer)
        if b"\r" in text:
            ends = [0, *(match.end() for match in _BLANK_LINE.finditer(text))]
            del self._buffer[: ends[-1]]
            return [_event(text[start:end]) for start, end in pairwise(ends)]
        # There is an event for each token, so the usual one, a lone line of data, is not taken apart.
        *blocks, rest = text.split(b"\n\n")
        self._buffer[:] = rest
        return [
            Event(block + b"\n\n", "", block[6:])
            if block[:6] == b"data: " and _NEWLINE not in block
            else _event(block + b"\n\n")
            for block in blocks
        ]


def _event(raw: bytes) -> Event:
    name, data = b"", []
    for line in raw.splitlines():
        key, _, value = line.partition(b":")
        if key == b"event":
            name += value.strip()
        elif key == b"data":
            data.append(value.removeprefix(b" "))
    return Event(raw, name.decode(errors="replace"), b"\n".join(data))
