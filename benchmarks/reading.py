"""Reading a step into tensors, beside bare pyarrow.

A step has 256 samples of 35 turns, or 2,048 of one, in 8 shards on a local disk. Every rank's share is read
in turn. Bare pyarrow and numpy make the same seven tensors from a whole shard at once, which is checked; ours also
reads the commits, verifies the checksums, packs micro-batches and agrees their number with all ranks. Each figure is
the least CPU time.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch

from benchmarks.frame import Bench, Figure
from rollout_farm import open_run
from rollout_farm.store.checksums import CheckingReader
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.steps import shard_path
from rollout_farm.store.traces import receipt_of, to_row, write_traces
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Trace
from rollout_farm.trainers.step import Step
from tests.store.runs import RunBuilder, identity, reply, say

_RANKS = 8
_TRACES = "traces/all.arrow"
_MAX_TOKENS = 65_536
Tensors = dict[str, torch.Tensor]


def figures(bench: Bench) -> Iterator[Figure]:
    shapes = {"35 turns": (256, 35), "one turn": (2048, 1)}
    for name, (samples, turns) in shapes.items():
        folder = bench.scratch / str(turns)
        _write_step(folder, 16 if bench.quick else samples, turns)
        tokens = _check_same(folder)
        seconds = {read: [] for read in (_ours, _bare, _stored_columns, _unchecked)}
        for _ in range(1 if bench.quick else 9):
            for read, found in seconds.items():
                found.append(_cpu_seconds(read, folder))
        ours, bare, floor, unchecked = (1000 * min(found) for found in seconds.values())
        note = f"{tokens:,} tokens. The floor copies the ids, mask and logprobs, and works nothing out."
        yield Figure(name, "CPU ms", ours, bare, "bare pyarrow", floor, within=True, reach=2, aim=1.1, note=note)
        yield Figure(f"{name}, checksums", "CPU ms", ours, unchecked, "ours without them", within=True, reach=1.2)


def _ours(folder: Path, rank: int) -> Iterator[Tensors]:
    return iter(Step(open_run(folder), 0, rank).micro_batches(_MAX_TOKENS))


def _unchecked(folder: Path, rank: int) -> Iterator[Tensors]:
    with patch.object(CheckingReader, "_check", lambda *_: None):
        return _ours(folder, rank)


def _bare(folder: Path, rank: int) -> Iterator[Tensors]:
    for batch in _batches(folder, rank):
        arrays = _stored(batch)
        offsets = batch["token_ids"].offsets.to_numpy()
        lengths, spans = np.diff(offsets), batch["spans"].values
        widths = spans.field("end").to_numpy() - spans.field("start").to_numpy()
        advantages = np.repeat(batch["advantage"].to_numpy().astype(np.float32), lengths)
        arrays["position_ids"] = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        arrays["advantages"] = advantages * arrays["loss_mask"]
        arrays["temperatures"] = np.repeat(spans.field("temperature").fill_null(1).to_numpy().astype("f4"), widths)
        arrays["policy_versions"] = np.repeat(spans.field("policy_version").fill_null(-1).to_numpy(), widths)
        yield {name: torch.from_numpy(values) for name, values in arrays.items()}


def _stored_columns(folder: Path, rank: int) -> Iterator[Tensors]:
    for batch in _batches(folder, rank):
        yield {name: torch.from_numpy(values) for name, values in _stored(batch).items()}


def _batches(folder: Path, rank: int) -> list[pa.RecordBatch]:
    return pa.ipc.open_file(pa.memory_map(str(folder / shard_path(0, rank)))).read_all().to_batches()


def _stored(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    return {
        "input_ids": batch["token_ids"].values.to_numpy().astype(np.int64),
        "loss_mask": batch["loss_mask"].values.to_numpy(zero_copy_only=False, writable=True),
        "logprobs": batch["logprobs"].values.to_numpy().copy(),
    }


def _cpu_seconds(read: Callable[[Path, int], Iterator[Tensors]], folder: Path) -> float:
    started = time.process_time()
    for rank in range(_RANKS):
        list(read(folder, rank))
    return time.process_time() - started


def _check_same(folder: Path) -> int:
    """Packing changes the order of samples, so the tokens are compared as sorted rows. Gives their number."""
    tokens = 0
    for rank in range(_RANKS):
        bare, ours = list(_bare(folder, rank)), list(_ours(folder, rank))
        mixed = [
            np.sort(
                sum(np.concatenate([each[name].ravel() for each in side]) * 1.37**at for at, name in enumerate(bare[0]))
            )
            for side in (bare, ours)
        ]
        if not np.array_equal(*mixed):
            raise RuntimeError(f"the two readers disagree on rank {rank}")
        tokens += len(mixed[0])
    return tokens


def _write_step(folder: Path, samples: int, turns: int) -> None:
    def tokens(least: int, most: int) -> list[int]:
        return draw.integers(50_000, size=draw.integers(least, most)).tolist()

    draw, builder, outcomes, rows = np.random.default_rng(0), RunBuilder(RunFolder(folder)), [], []
    for number in range(samples):
        who, trace, node = identity(str(number)), Trace("", stop="done"), None
        for _ in range(turns):
            node = reply(trace, say(trace, node, "user", tokens(100, 1300)), tokens(50, 350))
        rows.append(to_row(who, trace))
        outcomes.append(Outcome(who, "scored", 1.0, receipt=receipt_of(trace, _TRACES)))
    write_traces(builder.folder, _TRACES, rows)
    builder.shard(0, outcomes, _RANKS, advantages=[draw.uniform(-1, 1) for _ in outcomes])
