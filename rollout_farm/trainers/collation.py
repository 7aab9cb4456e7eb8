"""Joins a rank's samples into packed micro-batches of numpy arrays, in which position i describes token i."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollout_farm.store.sample_experts import expert_pieces
from rollout_farm.trainers.packing import Packing, Piece
from rollout_farm.trainers.sample import Sample

_OPTIONAL = {
    "advantages": np.float32,
    "rl_weights": np.float32,
    "kept_counts": np.int32,
    "ce_weights": np.float32,
    "ref_logprobs": np.float32,
    "ref_kl_weights": np.float32,
    "mm_token_type_ids": np.int64,
    "constrained_mask": np.bool_,
}
_WEIGHTS = ("loss_mask", "advantages", "rl_weights", "ce_weights", "ref_kl_weights", "mm_token_type_ids")
# A trainer's shift leaves one position.
_FILLER_TOKENS = 2


class Collation:
    """A rank with fewer micro-batches than the busiest ends with fillers, which take no loss."""

    def __init__(self, packing: Packing, rank: int) -> None:
        table, self._bins = packing.share(rank)
        self.filled = len(self._bins)
        """How many micro-batches come before the fillers."""
        self._table, batches = table, table.to_batches()
        self._optional = [name for name in _OPTIONAL if table[name].null_count < len(table)]
        offsets = [batch["token_ids"].offsets.to_numpy() for batch in batches]
        self._places = [(at, start) for at, starts in enumerate(offsets) for start in starts[:-1].tolist()]
        """By row: its record batch, and where its tokens start there."""
        self._per_token = {
            name: [_flat(batch[name], starts) for batch, starts in zip(batches, offsets, strict=True)]
            for name in ("token_ids", "loss_mask", "logprobs", *self._optional)
        }
        self._spans = _Spans(table["spans"].combine_chunks())
        self._advantages = table["advantage"].to_numpy().astype(np.float32)
        shapes = table["routed_experts_shape"]
        self._experts_shape = shapes.drop_null()[0].as_py()[1:] if shapes.null_count < len(table) else None

    @cached_property
    def _samples(self) -> list[Sample]:
        return Sample.all_of(self._table)

    def pieces(self, index: int) -> list[Piece]:
        return self._bins[index] if index < len(self._bins) else [(0, _FILLER_TOKENS)]

    def samples(self, index: int) -> list[tuple[Sample, int]]:
        """Those of one micro-batch, each with the number of its tokens that are kept."""
        return [(self._samples[row], length) for row, length in self.pieces(index)]

    def arrays(self, index: int) -> dict[str, NDArray[Any]]:
        def joined(name: str, dtype: type) -> NDArray[Any]:
            batches = [values.data for values in self._per_token[name]]  # Not kept, as they do not pickle.
            return _concatenated([batches[at][cut] for at, cut in cuts]).astype(dtype, copy=False)

        rows, lengths = zip(*self.pieces(index), strict=True)
        places = map(self._places.__getitem__, rows)
        cuts = [(at, slice(start, start + length)) for (at, start), length in zip(places, lengths, strict=True)]
        positions, mask = np.arange(max(lengths), dtype=np.int64).data, joined("loss_mask", np.bool_)
        chosen, kept = np.array(rows), np.array(lengths)
        advantages = self._advantages[chosen].repeat(kept)
        bits = advantages.view(np.int32)
        bits *= mask  # As floats, a negative one would leave -0.0.
        arrays = {
            "input_ids": joined("token_ids", np.int64),
            "position_ids": _concatenated([positions[:length] for length in lengths]),
            "loss_mask": mask,
            "advantages": advantages,
            "logprobs": joined("logprobs", np.float32),
            **self._spans.per_token(chosen, kept),
            **{name: joined(name, _OPTIONAL[name]) for name in self._optional},
        }
        if "kept_counts" in arrays:
            arrays["kept_ids"] = np.concatenate([sample.kept(length)[0] for sample, length in self.samples(index)])
        if self._experts_shape:
            arrays["routed_experts"], arrays["routed_mask"] = _routes(self.samples(index), self._experts_shape)
        for name in arrays.keys() & _WEIGHTS if index >= len(self._bins) else ():
            arrays[name][:] = 0
        return arrays

    def images(self, index: int) -> list[bytes] | None:
        """The files, in their order of appearance. None if the rank has no images at all."""
        if "mm_token_type_ids" not in self._optional:
            return None
        return [file for sample, _ in self.samples(index) if index < self.filled for file in sample.image_files()]


def _concatenated(parts: list[memoryview]) -> NDArray[Any]:
    """For short parts, this takes half the time of `np.concatenate`."""
    return np.frombuffer(bytearray().join(parts), parts[0].format)


def _flat(lists: pa.ListArray, offsets: NDArray[np.int32]) -> NDArray[Any]:
    """A value for each token of a record batch, and zeros in a null row. Where it can be, it is a view of the shard."""
    values = lists.values
    if values.type == pa.bool_():
        bits = np.unpackbits(np.frombuffer(values.buffers()[1] or b"", np.uint8), bitorder="little")
        flat: NDArray[Any] = bits[values.offset : values.offset + len(values)].view(np.bool_)
    else:
        flat = values.to_numpy()
    if not lists.null_count:
        return flat
    filled = np.zeros(offsets[-1], flat.dtype)
    filled[np.repeat(lists.is_valid().to_numpy(zero_copy_only=False), np.diff(offsets))] = flat
    return filled


class _Spans:
    """Those of a shard, which tile each sample."""

    def __init__(self, lists: pa.ListArray) -> None:
        self._offsets = lists.offsets.to_numpy()
        fields = map(lists.values.field, ("start", "end", "temperature", "policy_version"))
        self._starts, self._ends, temperatures, versions = (field.to_numpy(zero_copy_only=False) for field in fields)
        # Trainers divide by the temperature, and engines give a greedy token its unscaled logprob. A null is NaN here.
        self._temperatures = np.where(temperatures > 0, temperatures, 1).astype(np.float32)
        self._versions = np.where(versions >= 0, versions, -1).astype(np.int64)

    def per_token(self, rows: NDArray[np.intp], kept: NDArray[np.intp]) -> dict[str, NDArray[Any]]:
        """For the first `kept` tokens of each of `rows`."""
        ends = self._offsets[rows + 1]
        counts = ends - self._offsets[rows]
        spans = (ends - counts.cumsum()).repeat(counts) + np.arange(counts.sum())
        cuts = kept.repeat(counts)
        widths = np.minimum(self._ends[spans], cuts) - np.minimum(self._starts[spans], cuts)
        return {
            "temperatures": self._temperatures[spans].repeat(widths),
            "policy_versions": self._versions[spans].repeat(widths),
        }


def _routes(samples: list[tuple[Sample, int]], shape: list[int]) -> tuple[NDArray[np.int16], NDArray[np.bool_]]:
    # torch can do next to nothing with uint16.
    experts, at = np.zeros((sum(length for _, length in samples), *shape), np.int16), 0
    mask = np.zeros(len(experts), np.bool_)
    for sample, length in samples:
        for start, piece in expert_pieces(sample.batch, sample.row):
            if start >= length:
                break
            experts[at + start : at + min(start + len(piece), length)] = piece[: length - start]
        mask[at : at + min(sample["routed_experts_rows"] or 0, length)] = True
        at += length
    return experts, mask
