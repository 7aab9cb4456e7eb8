"""Writes checkpoints on a thread of its own, beside the driver that commits.

Files come first and then the index that names them, and nothing is deleted, so a crash at any point loses nothing.
Small checkpoints are merged eight at a time up to a largest size, so each row is rewritten only a few times.
"""

import asyncio
import json
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Self

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from rollout_farm.errors import StorageError
from rollout_farm.store.arrow_file import ArrowFile, merged, write_file
from rollout_farm.store.checkpoints import Checkpoint, read_index, write_index
from rollout_farm.store.commits import commit_path, read_outline, with_summaries
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import CHECKED_FORMAT
from rollout_farm.store.schemas import BULKY, SCORES
from rollout_farm.store.scores import score_batches

_FEWEST_FILES = 48
"""A checkpoint is due once a reader would need so many files for the commits after the last."""
_MOST_FILES = 1024
_MERGED_AT_ONCE = 8
_LARGEST_BYTES = 256 * 2**20
_BATCH_BYTES = 2**20
_POLL_SECONDS = 1.0
_BUCKET_READERS = 16

_COMMITS = pa.schema([("commit", pa.string()), ("rows", pa.list_(pa.int32()))], {"format": str(CHECKED_FORMAT)})
_SCORES = pa.schema([field for field in SCORES if field.name not in BULKY], SCORES.metadata)
_log = logging.getLogger(__name__)


class Checkpointer:
    """Enter it inside the `Lease` on the same `folder`, whose anchor fences its writes."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._checkpoints: list[Checkpoint] = []
        self._first_commit: bytes | None = None
        self._stop = threading.Event()
        self._begin_at(0)

    async def __aenter__(self) -> Self:
        self._thread = threading.Thread(target=self._run, name="checkpoints", daemon=True)
        self._thread.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._stop.set()
        await asyncio.to_thread(self._thread.join)

    def advance(self) -> bool:
        """Write the next checkpoint if it is due, and say whether it was."""
        if not self._folder.commits:
            return False
        if self._first_commit is None:
            self._first_commit = self._folder.get(commit_path(0)) or b""
            with suppress(StorageError):  # A damaged index is written anew.
                self._checkpoints = read_index(self._folder, self._first_commit)
            self._begin_at(self._checkpoints[-1].end if self._checkpoints else 0)
        self._forget_unreadable()
        self._read_commits()
        if self._files < _FEWEST_FILES:
            return False
        self._checkpoints.append(self._write_new())
        self._begin_at(self._checkpoints[-1].end)
        while (at := _next_merge(self._checkpoints)) is not None:
            self._checkpoints[at:] = [self._write_merged(self._checkpoints[at:])]
        write_index(self._folder, self._first_commit, self._checkpoints)
        return True

    def _run(self) -> None:
        wait, last_fault = _POLL_SECONDS, ""
        while True:
            stopping = self._stop.wait(wait)
            if not (stopping or self._folder.appended):
                continue  # A resume reads no more than it must until work is under way.
            try:
                wait = 0 if self.advance() else _POLL_SECONDS
            except StorageError as error:  # The run needs no checkpoint, and its next commit reports a lasting fault.
                if str(error) != last_fault:
                    _log.info("a checkpoint was not written: %s", last_fault := str(error))
                wait = 10 * _POLL_SECONDS
            if stopping:
                return

    def _begin_at(self, number: int) -> None:
        self._first, self._files = number, 0
        self._commits: list[tuple[str, tuple[str, ...]]] = []
        """Those after the last checkpoint, each as JSON and with its score files."""

    def _forget_unreadable(self) -> None:
        """From the first checkpoint that could not be read on, they are made again from the journal."""
        for at, checkpoint in enumerate(self._checkpoints):
            if self._folder.unreadable & {checkpoint.commits, checkpoint.scores}:
                del self._checkpoints[at:]
                self._begin_at(checkpoint.first)
                self._folder.unreadable.clear()
                return

    def _read_commits(self) -> None:
        while (number := self._first + len(self._commits)) < self._folder.commits and self._files < _MOST_FILES:
            if (commit := read_outline(self._folder, number)) is None:
                raise StorageError(f"{self._folder.uri}/{commit_path(number)} is missing")
            record = json.dumps(msgspec.to_builtins(with_summaries(self._folder, commit)), separators=(",", ":"))
            self._commits.append((record, commit.scores))
            self._files += 1 + len(commit.planned) + len(commit.scores)

    def _write_new(self) -> Checkpoint:
        def read(path: str) -> pa.RecordBatch:
            batches = [batch.select(_SCORES.names) for batch in score_batches(self._folder, path, _SCORES.names)]
            return batches[0] if len(batches) == 1 else pa.concat_batches(batches)

        checkpoint = Checkpoint(self._first, self._first + len(self._commits), self._files, size=0)
        paths, rows, size = [path for _, files in self._commits for path in files], dict[str, int](), 0

        def scores() -> Iterator[pa.RecordBatch]:
            nonlocal size
            with nullcontext() if self._folder.local else ThreadPoolExecutor(_BUCKET_READERS) as pool:
                for path, batch in zip(paths, (pool.map if pool else map)(read, paths), strict=True):
                    rows[path], size = len(batch), size + batch.get_total_buffer_size()
                    yield batch

        write_file(self._folder, checkpoint.scores, _SCORES, merged(scores(), _BATCH_BYTES), compress=True)
        columns = [[record for record, _ in self._commits], [[rows[f] for f in files] for _, files in self._commits]]
        commits = pa.record_batch(columns, schema=_COMMITS)
        write_file(self._folder, checkpoint.commits, _COMMITS, [commits], compress=True)
        return replace(checkpoint, size=size + commits.nbytes)

    def _write_merged(self, parts: Sequence[Checkpoint]) -> Checkpoint:
        def batches(paths: list[str], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
            for path in paths:
                try:
                    yield from ArrowFile(self._folder, path, schema.names)
                except StorageError:
                    self._folder.unreadable.add(path)
                    raise

        whole = Checkpoint(parts[0].first, parts[-1].end, sum(p.files for p in parts), sum(p.size for p in parts))
        for path, schema, paths in (
            (whole.scores, _SCORES, [part.scores for part in parts]),
            (whole.commits, _COMMITS, [part.commits for part in parts]),
        ):
            write_file(self._folder, path, schema, merged(batches(paths, schema), _BATCH_BYTES), compress=True)
        return whole


def _next_merge(checkpoints: Sequence[Checkpoint]) -> int | None:
    """The place from which on they should become one: the first that those after it have far outgrown."""
    for at, checkpoint in enumerate(checkpoints):
        outgrown = sum(each.files for each in checkpoints[at:]) >= _MERGED_AT_ONCE * checkpoint.files
        if outgrown and sum(each.size for each in checkpoints[at:]) <= _LARGEST_BYTES:
            return at
    return None
