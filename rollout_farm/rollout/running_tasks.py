"""Which tasks' own code a worker is running, in a file that outlasts it, so that its death can be traced to one."""

import heapq
import mmap
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollout_farm.runtimes.base import Owner

_ENTRY = struct.Struct("d32s")
_ENTRIES = 4096
_SUSPECTS = 4


class RunningTasks:
    """It is written through memory, so an entry costs no system call."""

    def __init__(self, owner: Owner) -> None:
        self._path = _path(owner)
        self._path.unlink(missing_ok=True)
        with self._path.open("x+b") as file:
            file.truncate(_ENTRY.size * _ENTRIES)
            self._entries = mmap.mmap(file.fileno(), 0)
        self._free = list(range(_ENTRIES))

    @contextmanager
    def running(self, trace_id: str) -> Iterator[None]:
        if not self._free:
            yield
            return
        offset = (entry := self._free.pop()) * _ENTRY.size
        _ENTRY.pack_into(self._entries, offset, time.monotonic(), trace_id.encode())
        try:
            yield
        finally:
            _ENTRY.pack_into(self._entries, offset, 0, b"")
            self._free.append(entry)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)


def last_running(owner: Owner) -> list[str]:
    """The traces whose tasks' code a dead worker of this node had entered last, and never left. Removes its file."""
    with suppress(OSError, struct.error):
        data = _path(owner).read_bytes()
        _path(owner).unlink()
        return [id.rstrip(b"\0").decode() for when, id in heapq.nlargest(_SUSPECTS, _ENTRY.iter_unpack(data)) if when]
    return []


def _path(owner: Owner) -> Path:
    return Path(tempfile.gettempdir(), f"rollout-farm-{owner.run}-{owner.worker}.running")
