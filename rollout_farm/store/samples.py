"""Writes the shards of a step. The same plan and traces always give the same bytes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import asdict

from rollout_farm.errors import StorageError
from rollout_farm.store.arrow_file import write_file
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.layout import by_reply, lay_out, on_loss_mask
from rollout_farm.store.schemas import SAMPLES
from rollout_farm.store.signals import Signals
from rollout_farm.store.steps import PlannedTrace, StepPlan, rank_sizes, shard_path, step_folder
from rollout_farm.store.text import escape
from rollout_farm.store.traces import TraceFile
from rollout_farm.trace.branches import branches
from rollout_farm.trace.credit import Credit
from rollout_farm.trace.outcome import Identity
from rollout_farm.trace.trace import LIMITS, Trace

_BATCH_BYTES = 16 * 2**20
_BYTES_PER_TOKEN = 24


def write_shard(folder: RunFolder, plan: StepPlan, rank: int, metadata: Mapping[str, str], signals: Signals) -> None:
    """`metadata` goes into the file's schema. Memory holds one trace and one record batch at a time."""
    ours = {key.decode(): value.decode() for key, value in SAMPLES.metadata.items()}
    ours |= {"step": str(plan.step), "rank": str(rank), "ranks": str(plan.ranks)}
    ours["sizes"] = msgspec.json.encode(rank_sizes(plan)).decode()
    ours["echo"] = msgspec.json.encode(signals.echo, order="sorted").decode()
    schema = SAMPLES.with_metadata(dict(sorted(escape({**metadata, **ours}).items())))
    if not plan.has_experts:
        signals = signals.model_copy(update={"pack_experts": False})
    if signals.pack_experts:  # A reader that expects the column must fail, and not take it for null.
        schema = schema.remove(schema.get_field_index("routed_experts"))
    batches = _batches(_rows(folder, plan, rank, signals), schema)
    write_file(folder, shard_path(plan.step, rank), schema, batches, compress=False)


def delete_step(folder: RunFolder, step: int) -> None:
    """Remove a step's shards. Commit `pruned_before` first."""
    for path in folder.list(step_folder(step)):
        folder.delete(path)
    if folder.local:
        with suppress(OSError):
            (folder.local / step_folder(step)).rmdir()


def _rows(folder: RunFolder, plan: StepPlan, rank: int, signals: Signals) -> Iterator[dict[str, Any]]:
    wanted = [planned for planned in plan.traces if any(sample.rank == rank for sample in planned.samples)]
    per_token = any(planned.credit for planned in plan.traces)
    for name, members in groupby(sorted(wanted, key=lambda planned: planned.file), lambda planned: planned.file):
        file = TraceFile(folder, name)
        for planned in sorted(members, key=lambda planned: file.place(planned.trace_id)):
            for row in _samples(planned, *file.read(planned.trace_id), rank, signals, per_token):
                yield row | {"step": plan.step, "rank": rank}


def _samples(
    planned: PlannedTrace, identity: Identity, trace: Trace, rank: int, signals: Signals, per_token: bool
) -> Iterator[dict[str, Any]]:
    """`per_token` fills `advantages` and `rl_weights`, which every sample of a step has, or none."""
    cut = [branch for branch in branches(trace) if branch.num_loss_tokens]
    found = [(each.index, each.num_tokens, each.num_loss_tokens) for each in cut]
    if found != [(each.branch, each.num_tokens, each.num_loss_tokens) for each in planned.samples]:
        raise StorageError(f"the trace {planned.trace_id!r} in {planned.file} does not match its receipt")
    shared = asdict(identity) | {
        "group_size": planned.group_size,
        "branch_count": len(cut),
        "reward": planned.reward,
        "rewards": planned.rewards,
        "floored": planned.floored,
        "advantage": planned.advantage,
        "rollout_loss_tokens": sum(branch.num_loss_tokens for branch in cut),
        "stop": planned.stop or trace.stop,
        "num_turns": trace.num_turns,
        "metrics": planned.metrics,
    }
    shared = escape(shared)
    final_node = trace.final_node
    final = next((branch for branch in cut if final_node in branch.nodes), cut[-1])
    credit = planned.credit or Credit(planned.advantage)
    given = {"advantages": (credit.advantage, credit.advantages), "rl_weights": (credit.weight, credit.weights)}
    credited = {name: by_reply(trace, cut, *values) for name, values in given.items() if per_token}
    earlier: set[int] = set()
    for branch, sample in zip(cut, planned.samples, strict=True):
        if sample.rank == rank:
            calls = [trace.calls[call] for index in branch.nodes if (call := trace.nodes[index].call) is not None]
            columns = lay_out(trace, branch, earlier, signals)
            yield {
                **shared,
                **columns,
                **{name: on_loss_mask(values, branch, columns["loss_mask"]) for name, values in credited.items()},
                "sample_id": f"{shared['trace_id']}/{branch.index}",
                "branch": branch.index,
                "is_final_branch": branch is final,
                "truncated": shared["stop"] in LIMITS or any(call.finish == "length" for call in calls[-1:]),
            }
        earlier.update(branch.nodes)


def _batches(rows: Iterable[dict[str, Any]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    held: list[dict[str, Any]] = []
    size = 0
    for row in rows:
        held.append(row)
        size += _BYTES_PER_TOKEN * len(row["token_ids"]) + len(row.get("routed_experts", b""))
        size += sum(len(image or b"") for image in row.get("images", ())) + 4 * len(row.get("kept_ids", ()))
        size += sum(len(piece["data"]) for piece in row.get("packed_experts", ()))
        del row
        if size >= _BATCH_BYTES:
            yield _batch(held, schema)
            held, size = [], 0
    if held:
        yield _batch(held, schema)


def _batch(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([_column([row.get(field.name) for row in rows], field.type) for field in schema], schema)


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.large_binary() and len(values) == 1 and values[0] is not None:  # It fills a batch: spare a copy.
        offsets = pa.py_buffer(np.array([0, len(values[0])], np.int64))
        return pa.Array.from_buffers(kind, 1, [None, offsets, pa.py_buffer(values[0])])
    if kind != pa.list_(pa.bool_()):
        return pa.array(values, kind)
    # pyarrow copies arrays of numbers whole, but would visit each boolean as a Python object.
    masks = [np.zeros(0, np.bool_) if mask is None else mask for mask in values]
    offsets = np.cumsum([0, *map(len, masks)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, np.concatenate(masks), mask=pa.array([mask is None for mask in values]))
