"""Packed micro-batches as a torch dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from rollout_farm.trainers.collation import Collation
from rollout_farm.trainers.packing import Packing
from rollout_farm.trainers.padding import padded


class MicroBatches(Dataset):  # type: ignore[misc]
    """As long on every rank. Each item is a dict whose per-token tensors have the shape (1, tokens).

    The counts are of the whole step, over all ranks: divide a summed loss by `loss_tokens`.
    """

    loss_tokens: int
    ce_tokens: int
    truncated: int
    dropped: int
    lost_loss_tokens: int

    def __init__(self, packing: Packing, rank: int, pad_to: int = 1) -> None:
        self._pad_to = pad_to
        self._count, self._collation = packing.count, Collation(packing, rank)
        self.loss_tokens, self.ce_tokens = packing.loss_tokens, packing.ce_tokens
        self.truncated, self.dropped = packing.truncated, packing.dropped
        self.lost_loss_tokens = packing.lost_loss_tokens

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._count))

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(self._count)[index]
        arrays = padded(self._collation.arrays(index), self._pad_to)
        batch = {name: torch.from_numpy(values[None]) for name, values in arrays.items()}
        lengths = [length for _, length in self._collation.pieces(index)]
        if padding := len(arrays["input_ids"]) - sum(lengths):
            lengths.append(padding)
        batch["sequence_lengths"] = torch.from_numpy(np.array(lengths, np.int32))
        if (images := self._collation.images(index)) is not None:
            batch["images"] = images
        return batch
