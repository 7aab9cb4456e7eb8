"""Reads checkpoints: copies of a stretch of the journal and of its score files, in two files in place of thousands.

A checkpoint holds nothing that the journal does not, and nothing that depends on the config. So it gives the same state
as the journal, and whoever cannot read one reads the originals, which are never deleted.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from rollout_farm.errors import StorageError
from rollout_farm.store.arrow_file import ArrowFile
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_checked, read_struct
from rollout_farm.store.schemas import BULKY
from rollout_farm.store.scores import gathered, score_batches, to_outcomes
from rollout_farm.trace.outcome import Outcome

INDEX = "checkpoints/index.json"


class Checkpoint(msgspec.Struct, frozen=True):
    first: int
    end: int
    """It covers the commits from `first` up to `end`, which is not among them."""
    files: int
    """How many commits, plans and score files it stands for."""
    size: int
    """The bytes of its tables before compression."""

    @property
    def commits(self) -> str:
        """A table of each commit's outline as JSON, and the number of rows in each of its score files."""
        return f"checkpoints/{self.first:09}-{self.end:09}.commits.arrow"

    @property
    def scores(self) -> str:
        """The rows of those files in order, without their logs."""
        return f"checkpoints/{self.first:09}-{self.end:09}.scores.arrow"


class _Index(msgspec.Struct, frozen=True):
    journal: str
    """A digest of the first commit, so that checkpoints left behind by a deleted journal are not taken for ours."""
    checkpoints: list[Checkpoint]
    """From commit 0, without gaps."""


def read_index(folder: RunFolder, first_commit: bytes) -> list[Checkpoint]:
    index = read_struct(folder, INDEX, _Index)
    return index.checkpoints if index and index.journal == xxh3_64_hexdigest(first_commit) else []


def write_index(folder: RunFolder, first_commit: bytes, checkpoints: list[Checkpoint]) -> None:
    folder.put(INDEX, encode_checked(msgspec.to_builtins(_Index(xxh3_64_hexdigest(first_commit), checkpoints))))


class ScoreFile(NamedTuple):
    path: str
    checkpoint: Checkpoint | None = None
    start: int = 0
    rows: int = 0
    """Where the checkpoint has its rows. They are all in one record batch."""


class ScoreReader:
    """Reads score files from their checkpoints where it can. It is quickest in the order of the commits."""

    def __init__(self, folder: RunFolder, columns: Collection[str]) -> None:
        self._folder, self._columns = folder, columns
        self._open: tuple[Checkpoint, ArrowFile] | None = None
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch | None = None
        self._start = self._end = 0
        self._outcomes: list[Outcome] = []

    def batches(self, files: Iterable[ScoreFile]) -> Iterator[pa.RecordBatch]:
        """The rows of `files` in order. Neighbours in a checkpoint come in one batch."""
        held, start, end = None, 0, 0
        for file in files:
            batch = self._seek(file)
            if held is not None and (batch is not held or file.start - self._start != end):
                yield held[start:end]
                held = None
            if batch is None:
                yield from score_batches(self._folder, file.path, self._columns)
                continue
            if held is None:
                held, start = batch, file.start - self._start
            end = file.start - self._start + file.rows
        if held is not None:
            yield held[start:end]

    def outcomes(self, file: ScoreFile) -> list[Outcome]:
        """One for each attempt, as they were written."""
        if (batch := self._seek(file)) is None:
            return gathered(row for batch in self.batches([file]) for row in to_outcomes(batch))
        self._outcomes = self._outcomes or to_outcomes(batch)
        return gathered(self._outcomes[file.start - self._start : file.start - self._start + file.rows])

    def _seek(self, file: ScoreFile) -> pa.RecordBatch | None:
        """The batch of a checkpoint that has the file's rows. None if the file itself must be read."""
        checkpoint = file.checkpoint
        if checkpoint is None or not file.rows or not BULKY.isdisjoint(self._columns):
            return None
        if checkpoint.scores in self._folder.unreadable:
            return None
        with suppress(StorageError, StopIteration):
            if self._open is None or self._open[0] != checkpoint:
                self._open = checkpoint, ArrowFile(self._folder, checkpoint.scores, self._columns)
                self._batch = None
            if self._batch is None or file.start < self._start:
                self._batches, self._start, self._end = iter(self._open[1]), 0, 0
            while file.start >= self._end:
                self._batch, self._outcomes = next(self._batches), []
                self._start, self._end = self._end, self._end + len(self._batch)
            return self._batch
        self._open = None
        self._folder.unreadable.add(checkpoint.scores)
        return None
