"""Writes a step as the micro-batch files that prime-rl's trainer reads."""

import base64
import logging
import os
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollout_farm.errors import ConfigError, counted
from rollout_farm.store.folder import RunFolder
from rollout_farm.trainers.collation import Collation
from rollout_farm.trainers.packing import Overlong, Packing
from rollout_farm.trainers.padding import padded
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.step import Step

_WEIGHTS = ("loss_mask", "advantages", "rl_weights", "ce_weights", "ref_kl_weights")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Batch:
    collation: Collation
    index: int
    is_filler: bool = False

    @property
    def tokens(self) -> int:
        return sum(length for _, length in self.collation.pieces(self.index))

    @property
    def has_images(self) -> bool:
        return any(sample.has("image_order") for sample, _ in self.collation.samples(self.index))


def write_step(
    step: Step,
    output_dir: str | os.PathLike[str],
    seq_len: int,
    overlong: Overlong = "error",
    *,
    ranks: int | None = None,
    pad_to: int = 1,
) -> None:
    """Write `batches/step_N/rank_R.bin` for each of the trainer's `ranks`. Each file appears whole."""
    packing = Packing(step.run, step.number, 0, seq_len, overlong)
    if not packing.count:
        raise ConfigError(f"no sample of step {step.number} takes loss within seq_len ({seq_len}): raise that")
    if packing.truncated or packing.dropped:
        truncated = counted(packing.truncated, "sample")
        _log.warning("step %d: seq_len truncates %s and drops %d", step.number, truncated, packing.dropped)
    collations = [Collation(packing, rank) for rank in range(step.ranks)]
    batches = [_Batch(collation, index) for collation in collations for index in range(collation.filled)]
    for rank, share in enumerate(_dealt(batches, ranks or step.ranks)):
        data = msgspec.msgpack.encode([_fields(batch, pad_to) for batch in share])
        RunFolder(output_dir).put(f"batches/step_{step.number + 1}/rank_{rank}.bin", data)


def _dealt(batches: list[_Batch], ranks: int) -> list[list[_Batch]]:
    """Ranks run their batches side by side, and a sharded vision encoder hangs unless all or none have images."""
    order: list[_Batch] = []
    for has_images in (True, False):
        kind = sorted((each for each in batches if each.has_images == has_images), key=lambda each: -each.tokens)
        order += kind + [replace(kind[-1], is_filler=True) for _ in range(-len(kind) % ranks)]
    return [order[rank::ranks] for rank in range(ranks)]


def _fields(batch: _Batch, pad_to: int) -> list[Any]:
    """Those of prime-rl's `MicroBatch`, whose order is the format."""
    samples, arrays = batch.collation.samples(batch.index), padded(batch.collation.arrays(batch.index), pad_to)
    for name in arrays.keys() & _WEIGHTS if batch.is_filler else ():
        arrays[name] = np.zeros_like(arrays[name])
    lengths = [length for _, length in samples]
    starts = np.cumsum([0, *lengths[:-1]]).tolist()
    images = [each for (sample, _), start in zip(samples, starts, strict=True) for each in _images(sample, start)]
    # As prime-rl pads: the last sample grows.
    lengths[-1] += len(arrays["input_ids"]) - sum(lengths)
    experts = arrays.get("routed_experts")

    def listed(name: str) -> Any:
        return arrays[name].tolist() if name in arrays else None

    return [
        listed("input_ids"),
        listed("loss_mask"),
        listed("advantages"),
        listed("logprobs"),
        listed("position_ids"),
        lengths,
        listed("temperatures"),
        np.repeat([_env_name(sample["taskset"]) for sample, _ in samples], lengths).tolist(),
        lengths,
        listed("ref_logprobs"),
        None if experts is None else [experts.tobytes(), experts.shape, experts.dtype.name],
        [images] if images else None,
        listed("mm_token_type_ids") if images else None,
        listed("rl_weights"),
        listed("ce_weights"),
        listed("ref_kl_weights"),
        [_int32(arrays["kept_ids"]), _int32(arrays["kept_counts"])] if "kept_ids" in arrays else None,
    ]


def _images(sample: Sample, start: int) -> list[tuple[str, int, int]]:
    """Each file, and the offset and the length of its tokens. The trainer's own processor makes the pixels."""
    if not (files := sample.image_files()):
        return []
    runs = np.flatnonzero(np.diff(sample.array("mm_token_type_ids"), prepend=0, append=0)).reshape(-1, 2).tolist()
    if len(runs) != len(files):
        raise ConfigError(f"prime-rl needs one run of tokens for each image, which sample {sample['sample_id']} lacks")
    urls = [f"data:image/*;base64,{base64.b64encode(file).decode()}" for file in files]
    return [(url, start + first, end - first) for url, (first, end) in zip(urls, runs, strict=True)]


def _int32(values: NDArray[Any]) -> bytes:
    return values.astype(np.int32).tobytes()


def _env_name(taskset: str) -> str:
    # prime-rl files the metrics of all environments under this name.
    return "all-taskset" if taskset == "all" else taskset
