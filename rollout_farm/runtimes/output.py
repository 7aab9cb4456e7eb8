"""Holds a stream of any length in a fixed amount of memory."""

import codecs

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Output:
    """The first and the last `limit / 2` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._head = bytearray()
        self._tail = bytearray()
        self._cut = 0

    @property
    def truncated(self) -> bool:
        return self._cut > 0

    async def add(self, data: bytes) -> None:
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(0, len(self._head) + len(self._tail) - self._limit)
        del self._tail[:excess]
        self._cut += excess

    def text(self) -> str:
        if not self.truncated:
            return (self._head + self._tail).decode(errors="replace")
        # A character that the cut divides is dropped, on both sides.
        head = codecs.getincrementaldecoder("utf-8")(errors="replace").decode(self._head)
        tail = (self._tail[:3].lstrip(_CONTINUATION_BYTES) + self._tail[3:]).decode(errors="replace")
        return f"{head}\n[... {self._cut} bytes cut ...]\n{tail}"
