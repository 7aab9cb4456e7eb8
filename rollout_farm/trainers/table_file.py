"""Streams rows into a JSON Lines or Parquet file that `datasets` loads."""

import json
import re
from collections.abc import Iterable
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollout_farm.store.format import FORMAT

OBJECTS = pa.list_(pa.json_())
"""Messages and tools differ in their keys, so no struct type fits them all."""

_ROW_GROUP_BYTES = 32 * 2**20
_HALF_PAIR = re.compile("[\ud800-\udfff]")
_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


def write_jsonl(file: IO[bytes], rows: Iterable[dict[str, Any]], schema: pa.Schema) -> int:
    count = 0
    for row in rows:
        file.write(to_json({name: row[name] for name in schema.names} | {"format": FORMAT}).encode() + b"\n")
        count += 1
    return count


def write_parquet(file: IO[bytes], rows: Iterable[dict[str, Any]], schema: pa.Schema) -> int:
    schema = schema.with_metadata({"format": str(FORMAT)})
    plain = pa.schema(field.with_type(pa.list_(pa.string())) if field.type == OBJECTS else field for field in schema)
    held: list[dict[str, Any]] = []
    count = size = 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for row in rows:
            held.append({name: _cell(row[name]) for name in schema.names})
            count += 1
            size += sum(len(text) for cell in held[-1].values() if isinstance(cell, list) for text in cell)
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(held, plain).cast(schema))
                held, size = [], 0
        if held:
            writer.write_table(pa.Table.from_pylist(held, plain).cast(schema))
    return count


def to_json(value: Any) -> str:
    """On one line for any reader, and without half surrogate pairs, which Arrow's parser refuses."""
    text = _HALF_PAIR.sub("\ufffd", json.dumps(value, ensure_ascii=False))
    return _LINE_BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return [to_json(item) for item in value]
    return _HALF_PAIR.sub("\ufffd", value) if isinstance(value, str) else value
