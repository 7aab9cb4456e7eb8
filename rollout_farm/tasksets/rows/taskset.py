"""The keys that say where rows come from, and the choice of a reader."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ValidationInfo, field_validator, model_validator

from rollout_farm.errors import ConfigError, describe, install_command
from rollout_farm.settings import ConfigPath, config_folder
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.rows.delimited import delimited_rows
from rollout_farm.tasksets.rows.jsonl import json_rows
from rollout_farm.tasksets.rows.row import Row
from rollout_farm.tasksets.rows.workbook import workbook_rows
from rollout_farm.text_files import read_lines

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")


class RowTaskset(Taskset):
    """A taskset made of the rows of a file or a dataset."""

    path: ConfigPath | None = None
    """Read the rows from this JSONL, JSON, CSV, TSV, Parquet or xlsx file."""
    sheet: str | None = None
    """Read this sheet of a workbook that has several with tasks."""
    encoding: str | None = None
    """The encoding of the file at `path`. Without it, the encoding is detected."""
    dataset: str | None = None
    """Read the rows from this Hugging Face dataset, by name or as a folder. It needs the extra `datasets`."""
    split: str = "train"
    """Read this split of the dataset."""
    subset: str | None = None
    """Read this subset of a `dataset` that has several."""
    revision: str | None = None
    """The branch, tag or commit of a `dataset`."""

    needs_source: ClassVar[bool] = True

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding that Python knows") from None
        return encoding

    @field_validator("dataset")
    @classmethod
    def _local_dataset(cls, dataset: str | None, info: ValidationInfo) -> str | None:
        return str(config_folder(info) / dataset) if dataset and (config_folder(info) / dataset).is_dir() else dataset

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path and self.dataset) or (self.needs_source and not (self.path or self.dataset)):
            raise ValueError("give either `path` (a file) or `dataset` (a Hugging Face dataset)")
        for key in ("split", "subset", "revision"):
            if self.path and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"`{key}` selects from a dataset, and does nothing to `path`; remove it")
        if self.sheet and not (self.path and self.path.suffix.lower() == ".xlsx"):
            raise ValueError("`sheet` goes with a `path` that ends in .xlsx; remove it")
        return self

    def rows(self, wanted: Sequence[str]) -> Iterator[Row]:
        """`wanted` are the columns by which a header row is known."""
        return read_rows(self.path, wanted, self.encoding, self.sheet) if self.path else self._dataset_rows()

    def _dataset_rows(self) -> Iterator[Row]:
        try:
            import datasets  # type: ignore[import-untyped, import-not-found, unused-ignore]
        except ImportError:
            raise ConfigError(f"`dataset` needs another package: {install_command('datasets')}") from None
        try:
            rows = datasets.load_dataset(self.dataset, self.subset, split=self.split, revision=self.revision)
        except Exception as error:
            raise ConfigError(f"the dataset {self.dataset!r} could not be loaded: {describe(error)}") from error
        for number, values in enumerate(rows, 1):
            yield Row(values, f"{self.dataset}, row {number}")


def read_rows(
    path: Path, wanted: Sequence[str], encoding: str | None = None, sheet: str | None = None
) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise ConfigError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    if suffix not in _SUFFIXES:
        raise ConfigError(f"{path}: the name must end in one of {', '.join(_SUFFIXES)}; save other workbooks as xlsx")
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
            return
        if suffix == ".xlsx":
            yield from workbook_rows(path, wanted, sheet)
            return
        with path.open("rb") as file:
            if file.read(4).startswith(_NOT_TEXT):
                raise ConfigError(
                    f"{path} is a workbook, an archive or Parquet, not text; give its name the right ending"
                )
        lines = read_lines(path, encoding)
        if suffix in (".csv", ".tsv"):
            yield from delimited_rows(lines, str(path), wanted, "," if suffix == ".csv" else "\t")
        else:
            for row in json_rows(lines, str(path)):
                yield from _unwrapped(row, wanted) if row.values.keys().isdisjoint(wanted) else (row,)
    except OSError as error:
        raise ConfigError(f"{path} could not be read: {error.strerror or error}") from error


def _unwrapped(row: Row, wanted: Sequence[str]) -> Iterator[Row]:
    """The rows inside a wrapper such as {"version": 1, "data": [...]}; any other row as it is."""
    lists: list[Any] = [key for key, value in row.values.items() if isinstance(value, list) and value]
    if len(lists) != 1 or row.column(*wanted) or not all(isinstance(item, dict) for item in row.values[lists[0]]):
        yield row
        return
    inner = [Row(item, f"{row.where}, item {n} of {lists[0]!r}") for n, item in enumerate(row.values[lists[0]], 1)]
    yield from inner if inner[0].column(*wanted) else [row]


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            rows = (values for batch in file.iter_batches(256) for values in batch.to_pylist())
            for number, values in enumerate(rows, 1):
                yield Row(values, f"{path}, row {number}")
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise ConfigError(f"{path} is not a readable Parquet file: {error}") from error
