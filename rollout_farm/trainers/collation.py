"""Joins a rank's samples into packed micro-batches of numpy arrays, in which position i describes token i."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_farm.trainers.packing import Packing
from rollout_farm.trainers.sample import Sample

_OPTIONAL = {
    "ce_weights": np.float32,
    "ref_logprobs": np.float32,
    "ref_kl_weights": np.float32,
    "mm_token_type_ids": np.int64,
}
_WEIGHTS = ("loss_mask", "advantages", "ce_weights", "ref_kl_weights", "mm_token_type_ids")
# A trainer's shift leaves one position.
_FILLER_TOKENS = 2


class Collation:
    """A rank with fewer micro-batches than the busiest ends with fillers, which take no loss."""

    def __init__(self, packing: Packing, rank: int) -> None:
        self._bins = packing.bins[rank]
        # A rank with nothing of its own takes its fillers from another's shard, so that they have the same keys.
        source = rank if self._bins else next((other for other, bins in enumerate(packing.bins) if bins), rank)
        self._samples = Sample.all_of(packing.run.samples(packing.step, source))
        self._optional = [name for name in _OPTIONAL if any(sample.has(name) for sample in self._samples)]
        routed = next((sample.experts() for sample in self._samples if sample.has("routed_experts")), None)
        self._experts_shape = None if routed is None else routed.shape[1:]

    def samples(self, index: int) -> list[tuple[Sample, int]]:
        """Those of one micro-batch, each with the number of its tokens that are kept."""
        pieces = self._bins[index] if index < len(self._bins) else [(0, _FILLER_TOKENS)]
        return [(self._samples[row], length) for row, length in pieces]

    def arrays(self, index: int) -> dict[str, NDArray[Any]]:
        pieces = [self._columns(sample, length) for sample, length in self.samples(index)]
        arrays = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        for name in arrays.keys() & _WEIGHTS if index >= len(self._bins) else ():
            arrays[name][:] = 0
        return arrays

    def images(self, index: int) -> list[bytes | None] | None:
        """The files, in their order of appearance. None if the rank has no images at all."""
        if "mm_token_type_ids" not in self._optional:
            return None
        found = []
        for sample, _ in self.samples(index) if index < len(self._bins) else ():
            files = sample["images"]
            found += [files[at] for at in sample["image_order"] or ()]
        return found

    def _columns(self, sample: Sample, length: int) -> dict[str, NDArray[Any]]:
        mask = sample.array("loss_mask")[:length]
        temperatures, versions = np.ones(length, np.float32), np.full(length, -1, np.int64)
        for span in sample["spans"]:
            # Trainers divide by the temperature, and engines give a greedy token its unscaled logprob.
            temperatures[span["start"] : span["end"]] = span["temperature"] or 1.0
            if span["policy_version"] is not None:
                versions[span["start"] : span["end"]] = span["policy_version"]
        columns = {
            "input_ids": sample.array("token_ids")[:length].astype(np.int64),
            "position_ids": np.arange(length, dtype=np.int64),
            "loss_mask": mask,
            "advantages": np.where(mask, np.float32(sample["advantage"]), np.float32(0)),
            "logprobs": sample.array("logprobs")[:length],
            "temperatures": temperatures,
            "policy_versions": versions,
        }
        for name in self._optional:
            values = sample.array(name)[:length] if sample.has(name) else np.zeros(length)
            columns[name] = values.astype(_OPTIONAL[name], copy=False)
        if self._experts_shape:
            routed = sample.experts()[:length] if sample.has("routed_experts") else 0
            # torch can do next to nothing with uint16.
            columns["routed_experts"] = np.broadcast_to(routed, (length, *self._experts_shape)).astype(np.int16)
            columns["routed_mask"] = np.arange(length) < (sample["routed_experts_rows"] or 0)
        return columns
