"""The part of `audit` that holds each checkpoint against the commits and score files that it was copied from."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

import pyarrow as pa
from msgspec.structs import replace

from rollout_farm.errors import StorageError
from rollout_farm.store.arrow_file import ArrowFile
from rollout_farm.store.checkpoints import INDEX, Checkpoint, read_index
from rollout_farm.store.commits import commit_path, read_checkpoint, read_outline, with_summaries
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.schemas import BULKY, SCORES

_COLUMNS = [name for name in SCORES.names if name not in BULKY]


def check_checkpoints(folder: RunFolder) -> Iterator[str]:
    for checkpoint in read_index(folder, folder.get(commit_path(0)) or b""):
        try:
            if difference := _difference(folder, checkpoint):
                yield f"{difference}: delete {INDEX}, and the next resume writes the checkpoints again"
        except StorageError as error:
            yield str(error)


def _difference(folder: RunFolder, checkpoint: Checkpoint) -> str | None:
    """It compares text, in which a NaN equals itself."""
    copied_rows = _rows(ArrowFile(folder, checkpoint.scores, _COLUMNS))
    for number, copy in zip_longest(range(checkpoint.first, checkpoint.end), read_checkpoint(folder, checkpoint)):
        if number is None or copy is None:
            return f"{checkpoint.commits} has the wrong number of commits"
        if (commit := read_outline(folder, number)) is None:
            raise StorageError(f"{folder.uri}/{commit_path(number)} is missing")
        if repr(replace(copy, copies=())) != repr(with_summaries(folder, commit)):
            return f"{checkpoint.commits} differs from {commit_path(number)}"
        for file in copy.copies:
            if list(_rows(ArrowFile(folder, file.path, _COLUMNS))) != [next(copied_rows, "") for _ in range(file.rows)]:
                return f"{checkpoint.scores} differs from {file.path}"
    return None


def _rows(batches: Iterable[pa.RecordBatch]) -> Iterator[str]:
    return (repr(row) for batch in batches for row in batch.to_pylist())
