"""The checksums inside an Arrow file: one for each block of it, so that any part can be checked without the rest.

They follow the footer's own content, within the length that the file gives for the footer, where Arrow's readers pass
over them. Nothing is parsed or decompressed before it has been checked.
"""

import io
import os
import struct
from typing import IO, Any

import pyarrow as pa
from xxhash import xxh3_64, xxh3_64_digest

from rollout_farm.store.folder import RANGE_BYTES, Ranges
from rollout_farm.store.format import damaged

BLOCK_BYTES = 64 * 1024
_SUM_BYTES = 8
_MARK = b"XXH3SUMS"
_ARROW_END = struct.Struct("<i6s")
"""The footer's length, and Arrow's magic word."""
_END = struct.Struct("<8sQ8s10s")
"""After the blocks' sums: the sum of all else from their start on, the bytes that they cover, the mark, Arrow's end."""


class SummingWriter(io.RawIOBase):
    """Takes an Arrow file, and passes it on to `file`. `finish` adds the checksums."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._covered, self._block, self._sums = file, 0, xxh3_64(), bytearray()
        self._held = b""
        """The last bytes, which may be Arrow's end."""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view, kept = memoryview(data).cast("B"), _ARROW_END.size
        end = self._held + view[-kept:]
        self._held = end[-kept:]
        self._pass_on(memoryview(end)[:-kept])
        self._pass_on(view[:-kept])  # Not joined to the rest, as it may be large.
        return len(view)

    def _pass_on(self, view: memoryview) -> None:
        self._file.write(view)
        while view:
            room = BLOCK_BYTES - self._covered % BLOCK_BYTES
            self._block.update(view[:room])
            self._covered += min(room, len(view))
            if self._covered % BLOCK_BYTES == 0:
                self._end_block()
            view = view[room:]

    def finish(self) -> None:
        if self._covered % BLOCK_BYTES:
            self._end_block()
        footer, magic = _ARROW_END.unpack(self._held)
        arrow_end = _ARROW_END.pack(footer + len(self._sums) + _END.size - _ARROW_END.size, magic)
        rest = _END.pack(b"", self._covered, _MARK, arrow_end)[_SUM_BYTES:]
        self._file.write(self._sums + xxh3_64_digest(self._sums + rest) + rest)

    def _end_block(self) -> None:
        self._sums += self._block.digest()
        self._block.reset()


class CheckingReader(io.RawIOBase):
    """A file that checks the blocks that are read from it. One of format 1 has no checksums, and is taken as it is."""

    def __init__(self, data: pa.Buffer | Ranges, where: str) -> None:
        self._data, self._where, self._position = data, where, 0
        self._held: tuple[int, pa.Buffer] = (0, pa.py_buffer(b""))
        self._covered, self._sums = self._read_sums()

    @property
    def has_checksums(self) -> bool:
        return bool(self._sums)

    def whole(self) -> pa.Buffer:
        return self._slice(0, len(self._data))

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(size))

    def read_buffer(self, size: int = -1) -> pa.Buffer:
        """pyarrow prefers this to `read`, and copies nothing."""
        start = min(self._position, len(self._data))
        self._position = len(self._data) if size < 0 else min(len(self._data), start + size)
        return self._slice(start, self._position)

    def _slice(self, start: int, stop: int) -> pa.Buffer:
        first, blocks = self._held
        if start < first or stop > first + len(blocks):
            first = start - start % BLOCK_BYTES
            # A request costs more than the bytes that the next few columns take.
            reach = max(stop, first + RANGE_BYTES) if isinstance(self._data, Ranges) else stop
            blocks = self._data[first : min(reach + -reach % BLOCK_BYTES, len(self._data))]
            self._check(first, blocks)
            self._held = first, blocks
        return blocks[start - first : stop - first]

    def _check(self, first: int, blocks: pa.Buffer) -> None:
        view = memoryview(blocks)[: max(self._covered - first, 0)]
        for at in range(0, len(view), BLOCK_BYTES):
            place = (first + at) // BLOCK_BYTES * _SUM_BYTES
            if xxh3_64_digest(view[at : at + BLOCK_BYTES]) != self._sums[place : place + _SUM_BYTES]:
                raise damaged(self._where, f"the block at byte {first + at:,} does not match its checksum")

    def _read_sums(self) -> tuple[int, bytes]:
        stop = len(self._data) - _END.size
        if stop < 0:
            return 0, b""
        end = bytes(self._data[stop : len(self._data)])
        expected, covered, mark, _ = _END.unpack(end)
        if mark != _MARK:
            return 0, b""
        fits = covered + -(-covered // BLOCK_BYTES) * _SUM_BYTES == stop
        if not fits or xxh3_64_digest((sums := bytes(self._data[covered:stop])) + end[_SUM_BYTES:]) != expected:
            raise damaged(self._where, "its length or its list of checksums is wrong")
        return covered, sums
