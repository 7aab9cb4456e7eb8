"""Keys and values of the sequences in the batch, and attention over them.

A step feeds the model one packed row of tokens from many sequences, so no padding goes through its linear layers.
Sequences of like length share a pool of padded rows, which lets one call attend for all that are decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

_SMALLEST_ROW = 256


def capacity_for(length: int) -> int:
    return max(_SMALLEST_ROW, 1 << (length - 1).bit_length())


@dataclass(eq=False, slots=True)
class Row:
    pool: "RowPool"
    index: int

    def read(self, length: int) -> list[torch.Tensor]:
        """Views, which the next change to the cache may overwrite."""
        return [tensor[self.index, :, :length] for tensor in self.pool.tensors]

    def write(self, states: Sequence[torch.Tensor]) -> None:
        for tensor, state in zip(self.pool.tensors, states, strict=True):
            tensor[self.index, :, : state.shape[1]] = state


class RowPool:
    def __init__(self, capacity: int, examples: Sequence[torch.Tensor]) -> None:
        self.capacity = capacity
        self.rows: list[Row] = []
        self.tensors = [each.new_zeros(0, each.shape[1], capacity, each.shape[3]) for each in examples]
        """Each layer's keys, then its values, of shape (rows, heads, capacity, width)."""

    def add(self) -> Row:
        if len(self.rows) == len(self.tensors[0]):
            self._resize(max(1, 2 * len(self.rows)))
        self.rows.append(row := Row(self, len(self.rows)))
        for tensor in self.tensors:
            tensor[row.index] = 0  # A mask does not hide a NaN.
        return row

    def remove(self, row: Row) -> None:
        if (last := self.rows.pop()) is not row:
            row.write(last.read(self.capacity))
            last.index = row.index
            self.rows[row.index] = last
        if len(self.rows) <= len(self.tensors[0]) // 4:
            self._resize(2 * len(self.rows))

    def _resize(self, size: int) -> None:
        for at, old in enumerate(self.tensors):
            self.tensors[at] = old.new_empty(size, *old.shape[1:])
            self.tensors[at][: len(self.rows)] = old[: len(self.rows)]


class Cache:
    def __init__(self, examples: Sequence[torch.Tensor]) -> None:
        """`examples` are each layer's keys and values for one token."""
        self.bytes_per_token = sum(each.nbytes for each in examples)
        self._examples = examples
        self._pools: dict[int, RowPool] = {}

    def fit(self, row: Row | None, length: int) -> Row:
        """A row for `length` tokens that holds what `row` did."""
        if row and row.pool.capacity >= length:
            return row
        if (capacity := capacity_for(length)) not in self._pools:
            self._pools[capacity] = RowPool(capacity, self._examples)
        larger = self._pools[capacity].add()
        if row:
            larger.write(row.read(row.pool.capacity))
            row.pool.remove(row)
        return larger


@dataclass(frozen=True, slots=True)
class Segment:
    """Positions `start` to `end` of one sequence, which lie from `offset` on among the step's tokens."""

    row: Row
    start: int
    end: int
    offset: int

    @property
    def packed(self) -> slice:
        return slice(self.offset, self.offset + self.end - self.start)


class Attention:
    """For one step. Tensors come as (1, heads, tokens, width), and the result is (1, tokens, heads, width)."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        single: dict[RowPool, list[Segment]] = {}
        self._parts: list[_Chunk | _Decoding] = []
        for segment in segments:
            if segment.end - segment.start == 1:
                single.setdefault(segment.row.pool, []).append(segment)
            else:
                self._parts.append(_Chunk(segment, device))
        self._parts += [_Decoding(pool, members, device) for pool, members in single.items()]
        self._layer = 0

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for part in self._parts:
            keys, values = part.pool.tensors[2 * self._layer : 2 * self._layer + 2]
            part.store(keys, key)
            part.store(values, value)
            output[part.packed] = part.attend(
                query[part.packed], keys, values, options.get("scaling"), options.get("sliding_window")
            )
        self._layer += 1
        return output[None]


def _masks(positions: torch.Tensor, length: int) -> Any:
    @cache
    def visible(window: int | None) -> torch.Tensor:
        distance = positions[:, None] - torch.arange(length, device=positions.device)
        return (distance >= 0) & (distance < (window or length))

    return visible


class _Chunk:
    """Several tokens of one sequence."""

    def __init__(self, segment: Segment, device: torch.device) -> None:
        self.pool, self.packed, self._feed = segment.row.pool, segment.packed, segment
        self._visible = _masks(torch.arange(segment.start, segment.end, device=device), segment.end)

    def store(self, stored: torch.Tensor, new: torch.Tensor) -> None:
        stored[self._feed.row.index, :, self._feed.start : self._feed.end] = new[self.packed].transpose(0, 1)

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        keys, values = (each[None, self._feed.row.index, :, : self._feed.end] for each in (keys, values))
        return scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys, values, self._visible(window), scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


class _Decoding:
    """One token each of several sequences in a pool. The pool's other rows get a blank query."""

    def __init__(self, pool: RowPool, segments: Sequence[Segment], device: torch.device) -> None:
        self.pool = pool
        table = torch.tensor(
            [(segment.offset, segment.row.index, segment.start) for segment in segments], device=device
        )
        self.packed, self._rows, self._positions = table.unbind(1)
        self._length = max(segment.end for segment in segments)
        everyone = self._positions.new_zeros(len(pool.rows)).index_copy_(0, self._rows, self._positions)
        self._visible = _masks(everyone, self._length)

    def store(self, stored: torch.Tensor, new: torch.Tensor) -> None:
        stored[self._rows, :, self._positions] = new[self.packed]

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        count, (_, heads, width) = len(self.pool.rows), query.shape
        # The heads that share a key head stand in for query positions, so that keys are read once.
        spread = query.new_zeros(count, heads, width).index_copy_(0, self._rows, query)
        keys, values = keys[:count, :, : self._length], values[:count, :, : self._length]
        mask = self._visible(window)[:, None, None]
        result = scaled_dot_product_attention(
            spread.view(count, keys.shape[1], -1, width), keys, values, mask, scale=scale
        )
        return result.reshape(count, heads, -1)[self._rows]
