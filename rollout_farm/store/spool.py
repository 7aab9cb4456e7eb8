"""Streams rows into files: a file closes when it is large enough or about a second old.

The first failed write fails every file that is not yet durable, and the spool takes nothing more.
"""

import asyncio
import itertools
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

import msgspec
import pyarrow as pa

from rollout_farm.errors import Failure, StorageError, describe
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import size_of, write_outcomes
from rollout_farm.store.traces import TraceRow, receipt_of, to_row, write_traces
from rollout_farm.trace.outcome import Identity, Outcome, Receipt, every_agent
from rollout_farm.trace.trace import Trace

Row = TypeVar("Row")

_WRITE_SECONDS = 900
_INLINE_NODES = 16
"""A trace up to this long takes less time to prepare than to hand to a thread."""


@dataclass(frozen=True)
class Batching:
    seconds: float = 1.0
    file_bytes: int = 32 * 2**20
    unwritten_bytes: int = 128 * 2**20
    """While this much waits to be written, so does `add`."""


@dataclass
class _File(Generic[Row]):
    name: str
    due: float
    rows: list[Row] = field(default_factory=list)
    size: int = 0
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class _Spool(Generic[Row]):
    def __init__(
        self, folder: RunFolder, table: str, write: Callable[[RunFolder, str, list[Row]], None], batching: Batching
    ) -> None:
        self.error: StorageError | None = None
        self._folder, self._write, self._batching = folder, write, batching
        stem = f"{table}/{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:12]}"
        self._names = (f"{stem}-{number:06}.arrow" for number in itertools.count())
        self._unwritten: dict[str, _File[Row]] = {}
        self._writer: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            await self.flush()
        except StorageError:
            if kind is None:
                raise

    async def flush(self) -> None:
        """Write what has been added, now."""
        files = list(self._unwritten.values())
        for file in files:
            file.closed.set()
        if files:
            await files[-1].done.wait()
        self._raise_if_failed()

    def has_stored(self, file: str) -> bool:
        return file not in self._unwritten

    async def stored(self, file: str) -> None:
        """Wait until a file of this spool's is durable."""
        if waiting := self._unwritten.get(file):
            await waiting.done.wait()
            if file in self._unwritten:
                self._raise_if_failed()

    async def _add(self, rows: Sequence[Row], size: int) -> str:
        files = self._unwritten.values()
        while not self.error and sum(file.size for file in files) >= self._batching.unwritten_bytes:
            oldest = next(iter(files))
            oldest.closed.set()
            await oldest.done.wait()
        self._raise_if_failed()
        file = next(reversed(files), None)
        if file is None or file.closed.is_set():
            file = _File(next(self._names), time.monotonic() + self._batching.seconds)
            self._unwritten[file.name] = file
        file.rows += rows
        file.size += size
        if file.size >= self._batching.file_bytes:
            file.closed.set()
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._drain())
        return file.name

    async def _drain(self) -> None:
        try:
            while file := next(iter(self._unwritten.values()), None):
                with suppress(TimeoutError):
                    await asyncio.wait_for(file.closed.wait(), file.due - time.monotonic())
                file.closed.set()
                await self._store(file)
                del self._unwritten[file.name]
                file.done.set()
        except Exception as error:
            self.error = error if isinstance(error, StorageError) else StorageError(describe(error))
        except asyncio.CancelledError:
            self.error = StorageError(f"stopped before everything was written to {self._folder.uri}")
            raise
        finally:
            for file in self._unwritten.values():
                file.rows = []
                file.done.set()

    async def _store(self, file: _File[Row]) -> None:
        try:
            await asyncio.wait_for(asyncio.to_thread(self._write, self._folder, file.name, file.rows), _WRITE_SECONDS)
        except TimeoutError:
            raise StorageError(f"writing {self._folder.uri}/{file.name} took over {_WRITE_SECONDS} s") from None

    def _raise_if_failed(self) -> None:
        if self.error:
            raise self.error.with_traceback(None)


class TraceSpool(_Spool[TraceRow]):
    def __init__(self, folder: RunFolder, batching: Batching | None = None) -> None:
        super().__init__(folder, "traces", write_traces, batching or Batching())

    async def add(self, identity: Identity, trace: Trace) -> Receipt:
        """The receipt names the file that the trace will be in, once `stored` says so."""
        self._raise_if_failed()

        def prepare() -> tuple[TraceRow, Receipt]:
            return to_row(identity, trace), receipt_of(trace, "")

        try:
            row, receipt = prepare() if len(trace.nodes) <= _INLINE_NODES else await asyncio.to_thread(prepare)
        except (pa.ArrowException, OverflowError) as error:
            raise Failure("store", f"the trace holds a value that cannot be stored: {error}", retry=False) from error
        return msgspec.structs.replace(receipt, file=await self._add([row], row.size))


class ScoreSpool(_Spool[Outcome]):
    """`on_stored` is awaited after each durable file, in order. If it raises, that is the spool's `error`."""

    def __init__(
        self,
        folder: RunFolder,
        on_stored: Callable[[str, list[Outcome]], Awaitable[None]],
        batching: Batching | None = None,
    ) -> None:
        super().__init__(folder, "scores", write_outcomes, batching or Batching())
        self._on_stored = on_stored

    async def add(self, *outcomes: Outcome) -> None:
        """They go into one file, and so into one commit."""
        await self._add(outcomes, sum(map(size_of, every_agent(outcomes))))

    async def _store(self, file: _File[Outcome]) -> None:
        await super()._store(file)
        await self._on_stored(file.name, file.rows)
