"""A table that gains rows while a run reads it."""

from typing import ClassVar

from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.table import Table


class Pool(Table):
    """`serve` reads the file anew for each pass. Its writer replaces it in one rename, and only ever adds rows."""

    path: ConfigPath
    """A JSONL, JSON, CSV, TSV, Parquet or xlsx file."""

    grows: ClassVar[bool] = True
    _refused = ("dataset", "split", "subset", "revision")  # `RowTaskset` takes none of them beside a `path`.
