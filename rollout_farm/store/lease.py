"""Keeps a second driver off a live run, without comparing clocks or process ids.

Each driver creates the next numbered file in lease/ and keeps rewriting it. A newcomer watches the newest: if it
changes, the run is live. This only refuses early: what protects the data is that a commit number is taken once.
A driver need not watch an earlier one of its own Ray job, since their supervisor has seen that one end.

The file also says how many commits there are, so that a reader can tell a journal that has lost its end. Beside it lies
the driver's anchor: if that goes, the folder has been deleted or replaced, and the driver and its actors write no more.
"""

import asyncio
import itertools
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from rollout_farm.errors import RunError, StorageError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_record, read_record, record_numbers

_BEATS_MISSED = 5


class Lease:
    # GCS allows one write a second to an object.
    def __init__(self, folder: RunFolder, beat_seconds: float = 1.0, job: str | None = None) -> None:
        self._folder, self._job = folder, job
        self._beat_seconds = beat_seconds
        self.holder = uuid.uuid4().hex
        self._holder = {"holder": self.holder, "host": socket.gethostname()} | ({"job": job} if job else {})
        self._anchor = _anchor(self.holder)
        self._stop = threading.Event()

    async def __aenter__(self) -> Self:
        newest = await asyncio.to_thread(_newest, self._folder)
        earlier = await self._wait_for_silence(_path(newest)) if newest >= 0 else None
        self._folder.commits = (earlier or {}).get("commits", 0)
        self._path = path = _path(newest + 1)
        await asyncio.to_thread(self._claim, path)
        if earlier and self._is_of_this_job(earlier):  # Its actors may not all have ended yet.
            await asyncio.to_thread(self._folder.delete, _anchor(earlier["holder"]))
        # A thread of its own, so that a busy event loop does not look like a dead driver.
        self._thread = threading.Thread(target=self._write_heartbeats, args=(path,), name="lease", daemon=True)
        self._thread.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._stop.set()
        await asyncio.to_thread(self._thread.join, 30)
        await asyncio.to_thread(self._remove_anchor)

    @contextmanager
    def kept_from_outside(self) -> Iterator[None]:
        """For a block that stops every thread of this process, as Ray does while it starts, by holding the GIL."""
        arguments = (self._folder.uri, self._anchor, self._path, str(self._beat_seconds))
        command = [sys.executable, "-P", "-m", "rollout_farm.store.lease_keeper", *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
            yield

    async def _wait_for_silence(self, path: str) -> dict[str, Any] | None:
        """Returns the earlier driver's last record. Raises RunError if that driver is still writing."""
        first = now = await asyncio.to_thread(read_record, self._folder, path)
        for _ in range(2 * _BEATS_MISSED):
            if now is None or now.get("released") or self._is_of_this_job(now):
                break
            await asyncio.sleep(self._beat_seconds / 2)
            now = await asyncio.to_thread(read_record, self._folder, path)
            if now and now != first and not now.get("released"):
                raise self._refusal(now.get("host"))
        return now

    def _is_of_this_job(self, record: dict[str, Any]) -> bool:
        return self._job is not None and record.get("job") == self._job

    def _claim(self, path: str) -> None:
        if not self._folder.create(path, self._record()):
            found = read_record(self._folder, path) or {}
            if found.get("holder") != self.holder:
                raise self._refusal(found.get("host"))
        self._folder.put(self._anchor, b"")
        self._folder.anchor = self._anchor

    def _remove_anchor(self) -> None:
        with suppress(StorageError):
            self._folder.delete(self._anchor)
        self._folder.anchor = None

    def _record(self, **fields: Any) -> bytes:
        return encode_record({**self._holder, "commits": self._folder.commits, **fields})

    def _write_heartbeats(self, path: str) -> None:
        for beat in itertools.count():
            released = self._stop.wait(self._beat_seconds)
            # A storage fault is for the next commit to report.
            with suppress(StorageError):
                self._folder.put(path, self._record(beat=beat, released=released))
            if released:
                return

    def _refusal(self, host: object) -> RunError:
        return RunError(f"another driver (on {host}) is running {self._folder.uri}: stop it, or change run.output")


def newest_lease(folder: RunFolder) -> dict[str, Any] | None:
    return None if (newest := _newest(folder)) < 0 else read_record(folder, _path(newest))


def _newest(folder: RunFolder) -> int:
    return max(record_numbers(folder, "lease"), default=-1)


def _anchor(holder: str) -> str:
    return f"lease/{holder}.anchor"


def _path(number: int) -> str:
    return f"lease/{number:06}.json"
