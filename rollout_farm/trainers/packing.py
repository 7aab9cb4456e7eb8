"""Decides which samples share a micro-batch, on every rank at once.

Each rank works this out for all of them from the sizes in its own shard's metadata, so they agree on the counts without
talking. Another rank's masks are read only for what sizes cannot say: what a cut loses, and how much is echoed.
"""

from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Literal, get_args

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollout_farm.errors import ConfigError
from rollout_farm.store.reader import Run
from rollout_farm.store.steps import RankSize
from rollout_farm.trainers.sample import Sample

Overlong = Literal["truncate", "drop", "error"]
Piece = tuple[int, int]
"""A row of a shard, and how many of its tokens are kept."""

_COLUMNS = ("sample_id", "loss_mask", "ce_weights", "image_order")
_SIZES = msgspec.json.Decoder(list[RankSize])


def check_overlong(overlong: Overlong) -> None:
    if overlong not in get_args(Overlong):
        raise ConfigError(f"overlong is 'error', 'truncate' or 'drop', not {overlong!r}")


def tokens_kept(sample: Sample, mask: NDArray[np.bool_], limit: int, overlong: Overlong) -> int:
    """How much of a sample's start a trainer gets, if it takes `limit` tokens. `mask` says which take loss."""
    if len(mask) <= limit:
        return len(mask)
    if overlong == "error":
        raise ConfigError(
            f"sample {sample['sample_id']} has {len(mask)} tokens, which is over the trainer's limit of {limit}: raise "
            "that or lower model.context_window, or choose to lose tokens with overlong='truncate' or 'drop'"
        )
    # A cut could part an image from its tokens.
    return 0 if overlong == "drop" or sample.has("image_order") or not mask[:limit].any() else limit


class Packing:
    """Its counts are of the whole step, and of what is left after `overlong` has been applied."""

    def __init__(self, run: Run, step: int, rank: int, max_tokens: int, overlong: Overlong) -> None:
        if type(max_tokens) is not int or max_tokens < 2:
            raise ConfigError(f"max_tokens is a whole number from 2, not {max_tokens!r}")
        check_overlong(overlong)
        self._run, self._step, self._max_tokens, self._overlong = run, step, max_tokens, overlong
        self._rank, self._shard = rank, run.samples(step, rank, unpack=False)
        metadata = self._shard.schema.metadata
        sizes, echoes = _SIZES.decode(metadata[b"sizes"]), metadata[b"echo"] != b"{}"
        need_masks = [at for at, size in enumerate(sizes) if size.lengths and (echoes or size.lengths[-1] > max_tokens)]
        self.loss_tokens = sum(size.loss_tokens for at, size in enumerate(sizes) if at not in need_masks)
        self.ce_tokens = self.truncated = self.dropped = self.lost_loss_tokens = 0
        self._kept: dict[int, list[int]] = {}
        """For the ranks whose masks were read, by row: how many tokens are kept."""
        with nullcontext() if run.folder.local else ThreadPoolExecutor(16) as pool:
            for at, masks in zip(need_masks, (pool.map if pool else map)(self._masks, need_masks), strict=True):
                self._kept[at] = [kept for batch in masks.to_batches() for kept in self._tokens_kept_of_batch(batch)]
        self._lengths = [sorted(self._kept[at]) if at in self._kept else size.lengths for at, size in enumerate(sizes)]
        self.count = _most_bins(self._lengths, max_tokens)

    def share(self, rank: int) -> tuple[pa.Table, list[list[Piece]]]:
        """A rank's shard, and the pieces of each of its micro-batches, of which there are `count` at most.

        A rank with nothing of its own gets another's shard, so that its fillers have the same keys.
        """
        if not any(self._lengths[rank]):
            return self._read(next((at for at, lengths in enumerate(self._lengths) if any(lengths)), rank)), []
        shard = self._read(rank)
        kept = self._kept.get(rank) or [n for masks in shard["loss_mask"].chunks for n in _lengths(masks).tolist()]
        return shard, _first_fit(kept, self._max_tokens)

    def _read(self, rank: int) -> pa.Table:
        return self._shard if rank == self._rank else self._run.samples(self._step, rank, unpack=False)

    def _masks(self, rank: int) -> pa.Table:
        return self._shard if rank == self._rank else self._run.samples(self._step, rank, _COLUMNS)

    def _tokens_kept_of_batch(self, batch: pa.RecordBatch) -> list[int]:
        """How many tokens of each sample are kept."""
        lengths = _lengths(batch["loss_mask"])
        if lengths.max() > self._max_tokens:
            return [self._tokens_kept(Sample(batch, row)) for row in range(batch.num_rows)]
        self.loss_tokens += batch["loss_mask"].flatten().true_count
        self.ce_tokens += int(np.count_nonzero(batch["ce_weights"].flatten().to_numpy()))
        return list(lengths.tolist())

    def _tokens_kept(self, sample: Sample) -> int:
        mask = sample.array("loss_mask")
        kept = tokens_kept(sample, mask, self._max_tokens, self._overlong)
        if kept < len(mask):
            self.truncated += bool(kept)
            self.dropped += not kept
            self.lost_loss_tokens += int(mask[kept:].sum())
        self.loss_tokens += int(mask[:kept].sum())
        if sample.has("ce_weights"):
            self.ce_tokens += int(np.count_nonzero(sample.array("ce_weights")[:kept]))
        return kept


def _lengths(lists: pa.ListArray) -> NDArray[np.int32]:
    offsets: NDArray[np.int32] = lists.offsets.to_numpy()
    return offsets[1:] - offsets[:-1]


def _most_bins(ranks: list[list[int]], size: int) -> int:
    """How many bins the busiest rank needs, given sorted lengths. One is packed only if it might need the most yet."""
    most = -(-max(map(sum, ranks)) // size)
    for lengths in ranks:
        # Every bin but the last was closed with less room than the longest sample takes.
        if lengths and sum(lengths) > most * (size - lengths[-1] + 1):
            most = max(most, len(_first_fit(lengths, size)))
    return most


def _first_fit(lengths: list[int], size: int) -> list[list[Piece]]:
    """Fills one bin at a time with the longest sample that still fits, which comes to first-fit decreasing."""
    sizes = np.array(lengths, np.intp)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)][::-1]
    rows, left = order.tolist(), sizes[order].tolist()
    bins: list[list[Piece]] = []
    while left:
        room, pieces = size, []
        while fitting := bisect_right(left, room):
            room -= (length := left.pop(fitting - 1))
            pieces.append((rows.pop(fitting - 1), length))
        bins.append(pieces)
    return bins
