"""Decides which samples share a micro-batch, on every rank at once.

Each rank works this out for all of them from the shards' masks, so they agree on the counts without talking.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal, get_args

import numpy as np
import pyarrow as pa

from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.store.reader import Run
from rollout_farm.store.steps import shard_path
from rollout_farm.trainers.sample import Sample

Overlong = Literal["truncate", "drop", "error"]
Piece = tuple[int, int]
"""A row of a shard, and how many of its tokens are kept."""

_COLUMNS = ("sample_id", "loss_mask", "ce_weights", "image_order")


class Packing:
    """Its counts are of the whole step, and of what is left after `overlong` has been applied."""

    def __init__(self, run: Run, step: int, max_tokens: int, overlong: Overlong) -> None:
        if type(max_tokens) is not int or max_tokens < 2:
            raise ConfigError(f"max_tokens is a whole number from 2, not {max_tokens!r}")
        if overlong not in get_args(Overlong):
            raise ConfigError(f"overlong is 'truncate', 'drop' or 'error', not {overlong!r}")
        self.run, self.step, self._max_tokens, self._overlong = run, step, max_tokens, overlong
        self.loss_tokens = self.ce_tokens = self.truncated = self.dropped = self.lost_loss_tokens = 0
        self.bins: list[list[list[Piece]]] = []
        """By rank, and then by micro-batch."""
        with ThreadPoolExecutor(16) as pool:
            for masks in pool.map(self._read_masks, range(run.ranks(step))):
                pieces = [(row, self._keep(sample)) for row, sample in enumerate(Sample.all_of(masks))]
                self.bins.append(_first_fit([piece for piece in pieces if piece[1]], max_tokens))
        self.count = max(map(len, self.bins))

    def _read_masks(self, rank: int) -> pa.Table:
        """From an object store this fetches a few columns, where the reader would download the other ranks' shards."""
        folder, path = self.run.folder, shard_path(self.step, rank)
        if folder.local or (source := folder.open(path, sparse=True)) is None:
            return self.run.samples(self.step, rank, _COLUMNS)
        try:
            fields = list(map(pa.ipc.open_file(source).schema.get_field_index, _COLUMNS))
            options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
            return pa.ipc.open_file(source, options=options).read_all()
        except (pa.ArrowException, OSError) as error:
            raise StorageError(f"{folder.uri}/{path} is damaged: {error}") from error

    def _keep(self, sample: Sample) -> int:
        mask = sample.array("loss_mask")
        kept = min(len(mask), self._max_tokens)
        if kept < len(mask):
            if self._overlong == "error":
                raise ConfigError(
                    f"sample {sample['sample_id']} of step {self.step} has {len(mask)} tokens, which is over "
                    f"max_tokens ({kept}): raise that, or lower model.context_window"
                )
            # A cut could part an image from its tokens.
            if self._overlong == "drop" or sample.has("image_order") or not mask[:kept].any():
                kept = 0
            self.truncated += bool(kept)
            self.dropped += not kept
            self.lost_loss_tokens += int(mask[kept:].sum())
        self.loss_tokens += int(mask[:kept].sum())
        if sample.has("ce_weights"):
            self.ce_tokens += int(np.count_nonzero(sample.array("ce_weights")[:kept]))
        return kept


def _first_fit(pieces: list[Piece], size: int) -> list[list[Piece]]:
    bins: list[list[Piece]] = []
    room = np.full(len(pieces), size)
    for piece in sorted(pieces, key=lambda piece: -piece[1]):
        at = int(np.argmax(room[: len(bins) + 1] >= piece[1]))
        if at == len(bins):
            bins.append([])
        bins[at].append(piece)
        room[at] -= piece[1]
    return bins
