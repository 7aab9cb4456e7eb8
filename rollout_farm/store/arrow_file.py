"""Reads and writes one Arrow IPC file of a run. Whatever is read has been checked against the file's checksums."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from rollout_farm.errors import StorageError
from rollout_farm.store.checksums import CheckingReader, SummingWriter
from rollout_farm.store.folder import RANGE_BYTES, RunFolder
from rollout_farm.store.format import check_format, damaged
from rollout_farm.store.schemas import TABLES


def write_file(
    folder: RunFolder, path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], compress: bool
) -> None:
    options = pa.ipc.IpcWriteOptions(compression="zstd" if compress else None, use_threads=False)
    with folder.writing(path) as file:
        with pa.ipc.new_file(summing := SummingWriter(file), schema, options=options) as writer:
            for batch in batches:
                writer.write_batch(batch)
                del batch  # Or it would be held while the next is made.
        summing.finish()


def merged(batches: Iterable[pa.RecordBatch], most_bytes: int) -> Iterator[pa.RecordBatch]:
    """Joins small batches, since each costs time and memory for every column. It splits none."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        if batch.num_rows:
            held.append(batch)
            size += batch.get_total_buffer_size()
        if size >= most_bytes or len(held) >= 256:
            yield pa.concat_batches(held)
            held, size = [], 0
    if held:
        yield pa.concat_batches(held)


def copy_file(source: RunFolder, target: RunFolder, path: str) -> None:
    data = ArrowFile(source, path).content()
    with target.writing(path) as copy:
        copy.write(data)


class ArrowFile:
    """Its batches hold only `columns`. Of a file in an object store, `sparse` downloads only the parts that are read.

    They have this release's schema, whichever wrote them: a column or field that the file lacks is null, and one that
    the schema lacks is left out.
    """

    def __init__(
        self, folder: RunFolder, path: str, columns: Collection[str] | None = None, sparse: bool = False
    ) -> None:
        self.where = f"{folder.uri}/{path}"
        if (data := folder.content(path, sparse)) is None:
            raise StorageError(f"{self.where} is missing")
        self._checked = CheckingReader(data, self.where)
        # Checking all of a small file takes less time than pyarrow's calls for its parts.
        whole = len(data) <= RANGE_BYTES or (columns is None and not sparse)
        source = self._checked.whole() if whole else pa.PythonFile(self._checked, mode="r")
        with self._as_damage():
            self._reader = self._checking = _open(source)
            schema = self._reader.schema
            self.metadata = {key.decode(): value.decode() for key, value in (schema.metadata or {}).items()}
            check_format(self.metadata.get("format"), self.where, self._checked.has_checksums)
            self._names = None if columns is None else [name for name in schema.names if name in columns]
            declared, self._wanted = TABLES.get(self.metadata.get("table", ""), schema), None
            if not schema.equals(declared):
                self._wanted = pa.struct(field for field in declared if columns is None or field.name in columns)
            if self._names is not None and len(self._names) < len(schema):
                self._reader = self._checking = _open(source, list(map(schema.get_field_index, self._names)))
                # Leaving columns out copies the others. An uncompressed shard is read so only to check them.
                if folder.local and self.metadata.get("table") == "samples":
                    self._reader = _open(data)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return map(self.batch, range(self._reader.num_record_batches))

    def batch(self, index: int) -> pa.RecordBatch:
        with self._as_damage():
            if self._checking is not self._reader:
                self._checking.get_batch(index)
            batch = self._reader.get_batch(index)
            batch = batch if self._names is None else batch.select(self._names)
            if self._wanted is not None:
                return pa.RecordBatch.from_struct_array(batch.to_struct_array().cast(self._wanted))
            return batch

    def content(self) -> pa.Buffer:
        """Every byte of the file, checked."""
        return self._checked.whole()

    @contextmanager
    def _as_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise damaged(self.where, error) from error


def _open(source: Any, fields: list[int] | None = None) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields))
