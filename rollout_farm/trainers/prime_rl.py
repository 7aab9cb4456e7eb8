"""Stands in for prime-rl's orchestrator: writes its trainer's micro-batch files, and follows its weight broadcasts.

prime-rl counts steps from 1, so our step N is its step N + 1, after which it broadcasts version N + 1.
"""

import logging
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollout_farm.errors import ConfigError, counted
from rollout_farm.store.folder import RunFolder
from rollout_farm.trainers.collation import Collation
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.packing import Overlong, Packing
from rollout_farm.trainers.step import Step
from rollout_farm.trainers.waiting import waiting

_log = logging.getLogger(__name__)


def follow(
    feed: Feed, output_dir: str | os.PathLike[str], seq_len: int, *, start: int = 0, overlong: Overlong = "error"
) -> None:
    """Run until the farm has no more steps. `start` is the step of the checkpoint that the trainer resumes from."""
    _refuse_later_broadcasts(Path(output_dir), start)
    if start:
        _publish(feed, Path(output_dir), start)
    for step in feed.steps(start):
        write_step(step, output_dir, seq_len, overlong)
        # The trainer deletes a broadcast two steps after it, so the farm may not fall further behind than this.
        feed.wait_for_weights()
        _publish(feed, Path(output_dir), step.number + 1)
    feed.wait_for_weights()


def write_step(step: Step, output_dir: str | os.PathLike[str], seq_len: int, overlong: Overlong = "error") -> None:
    """Write `rollouts/step_N/rank_R.bin` for every rank. Each file appears whole."""
    packing = Packing(step.run, step.number, 0, seq_len, overlong)
    if not packing.count:
        raise ConfigError(f"no sample of step {step.number} takes loss within seq_len ({seq_len}): raise that")
    if packing.truncated or packing.dropped:
        truncated = counted(packing.truncated, "sample")
        _log.warning("step %d: seq_len truncates %s and drops %d", step.number, truncated, packing.dropped)
    for rank in range(step.ranks):
        collation = Collation(packing, rank)
        data = msgspec.msgpack.encode([_micro_batch(collation, index) for index in range(packing.count)])
        RunFolder(output_dir).put(f"rollouts/step_{step.number + 1}/rank_{rank}.bin", data)


def _micro_batch(collation: Collation, index: int) -> list[Any]:
    """The fields of prime-rl's `MicroBatch`, whose order is the format."""
    samples, arrays = collation.samples(index), collation.arrays(index)
    for sample, _ in samples:
        sample.refuse_images("prime-rl")
    lengths = [length for _, length in samples]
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
        None,  # mm_kwargs
        None,  # mm_token_type_ids
        None,  # rl_weights
        listed("ce_weights"),
        listed("ref_kl_weights"),
    ]


def _env_name(taskset: str) -> str:
    # prime-rl files the metrics of all environments under this name.
    return "all-taskset" if taskset == "all" else taskset


def _refuse_later_broadcasts(output_dir: Path, start: int) -> None:
    """They would be published as the weights of steps that have yet to be trained."""
    for folder in (marker.parent for marker in sorted(output_dir.glob("broadcasts/step_*/STABLE"))):
        if (number := folder.name.removeprefix("step_")).isdecimal() and int(number) > start:
            raise ConfigError(
                f"{folder} holds weights from after step {start}: delete it, or pass the trainer's step as `start`"
            )


def _publish(feed: Feed, output_dir: Path, version: int) -> None:
    folder = output_dir / "broadcasts" / f"step_{version}"
    for _ in waiting(f"prime-rl to write {folder / 'STABLE'}", feed.timeout, 0.1):
        if (folder / "STABLE").exists():
            break
    feed.publish(
        version, folder, kind="lora" if (folder / "adapter_config.json").exists() else "checkpoint", wait=False
    )
