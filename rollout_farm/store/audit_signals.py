"""The audit of what a trainer weighs tokens by: advantages, weights, kept ids and versions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_farm.store.steps import PlannedTrace
from rollout_farm.trace.credit import Credit, Parts
from rollout_farm.trace.trace import Tokens, Trace

SIGNAL_COLUMNS = ("advantages", "rl_weights", "kept_ids", "kept_counts", "spans")


def check_kept_ids(trace: Trace) -> Iterator[str]:
    for index, node in enumerate(trace.nodes):
        if (tokens := node.tokens) and tokens.kept_ids:
            body, counts = np.asarray(tokens.ids[tokens.body_start : tokens.body_end]), np.asarray(tokens.kept_counts)
            fits = counts.shape == body.shape and counts.min() >= 0 and counts.sum() == len(tokens.kept_ids)
            found = np.count_nonzero(np.asarray(tokens.kept_ids) == body.repeat(counts)) if fits else None
            if found != len(body) - tokens.num_forced:
                yield f"a sampled token of node {index} is not among its kept ids"


def check_signals(
    planned: PlannedTrace, trace: Trace, pieces: list[tuple[int, Tokens]], row: dict[str, Any]
) -> Iterator[str]:
    """The names of the columns that are wrong in a sample, whose nodes are `pieces` and whose masks are right."""
    loss, sampled = (row[name].to_numpy(zero_copy_only=False) for name in ("loss_mask", "sampled_mask"))
    turn_of = {index: turn for turn, index in enumerate(trace.turn_nodes, 1)}
    turns, counts = np.zeros((2, len(loss)), int)
    versions, kept, start = np.full(len(loss), -1), b"", 0
    for index, tokens in pieces:
        if tokens.logprobs:
            body = slice(start + tokens.body_start, start + tokens.body_end)
            turns[body] = turn_of.get(index, 0)
            for span in tokens.versions:
                versions[body][span.start : span.end] = span.version
            if tokens.kept_ids and len(tokens.kept_counts or ()) == len(counts[body]):
                counts[body], kept = tokens.kept_counts, kept + tokens.kept_ids.tobytes()
        start += len(tokens.ids)

    credit = planned.credit or Credit(planned.advantage)
    given = {"advantages": (planned.advantage, credit.advantages), "rl_weights": (credit.weight, credit.weights)}
    for name, (whole, parts) in given.items():
        if planned.credit or row[name] is not None:
            true = np.zeros(len(loss), np.float32)
            true[loss] = _credited(trace, turns[loss], whole, parts)
            if not _equal(row[name], true):
                yield name
    has_any = kept or row["kept_ids"] is not None
    if has_any and not (_equal(row["kept_ids"], np.frombuffer(kept, np.int32)) and _equal(row["kept_counts"], counts)):
        yield "kept ids"
    stored = np.full(len(loss), -1)
    for span in row["spans"].to_pylist():
        if span["policy_version"] is not None:
            stored[span["start"] : span["end"]] = span["policy_version"]
    if not np.array_equal(stored[sampled], versions[sampled]):
        yield "policy versions"


def _credited(trace: Trace, turns: NDArray[Any], whole: float, parts: Parts | None) -> list[float]:
    """`turns` has the turn of each token of a sample that takes loss."""
    if not isinstance(parts, list):
        return [(parts or {}).get(turn, whole) for turn in turns.tolist()]
    places, used = {}, 0
    for turn, index in enumerate(trace.turn_nodes, 1):
        places[turn], node = used, trace.nodes[index]
        if node.tokens and node.tokens.logprobs and not node.excluded:
            used += len(node.tokens.logprobs) - node.tokens.num_forced
    values = []
    for turn in turns.tolist():
        at = places.get(turn, len(parts))
        values.append(parts[at] if at < len(parts) else np.nan)
        places[turn] = at + 1
    return values


def _equal(stored: Any, true: NDArray[Any]) -> bool:
    return stored is not None and np.array_equal(stored.to_numpy(), true)
