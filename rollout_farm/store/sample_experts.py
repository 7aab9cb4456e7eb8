"""Reads the routed experts of a shard's rows, whether it holds them packed or not."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollout_farm.trace.experts import unpack

COLUMNS = ("packed_experts", "routed_experts_dtype", "routed_experts_shape")
"""What `routed_experts` is made from, where it is packed."""


def expert_pieces(batch: pa.RecordBatch, row: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """Stretches of a sample's experts, each with its first position. Those that are left out are zeros."""
    dtype, shape = batch["routed_experts_dtype"][row].as_py(), batch["routed_experts_shape"][row].as_py()
    if (raw := batch["routed_experts"][row]).is_valid:
        yield 0, np.frombuffer(raw.as_buffer(), dtype).reshape(shape)
        return
    start = 0
    for piece in batch["packed_experts"][row].values or ():
        rows = piece["rows"].as_py()
        yield start, unpack(piece["data"].as_buffer(), (rows, shape[1], shape[2]), dtype)
        start += rows


def experts_of(batch: pa.RecordBatch, row: int) -> NDArray[Any]:
    """Of the shape (tokens, layers, top-k). It is a view of the shard, unless that is packed."""
    if batch["routed_experts"][row].is_valid:
        return next(expert_pieces(batch, row))[1]
    experts = np.zeros(batch["routed_experts_shape"][row].as_py(), batch["routed_experts_dtype"][row].as_py())
    for start, piece in expert_pieces(batch, row):
        experts[start : start + len(piece)] = piece
    return experts


def unpacked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """With the columns of a shard that is not packed."""
    if batch["packed_experts"].null_count == len(batch):
        return batch
    present = batch["packed_experts"].is_valid().to_pylist()
    rows = [experts_of(batch, row).data.cast("B") if has else None for row, has in enumerate(present)]
    for name, values in (("routed_experts", rows), ("packed_experts", [None] * len(batch))):
        field = batch.schema.field(name)
        batch = batch.set_column(batch.schema.get_field_index(name), field, pa.array(values, field.type))
    return batch
