"""The audit of routed experts. A step's are too large to hold, so those of samples are compared by digest."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import xxhash

from rollout_farm.store.sample_experts import experts_of
from rollout_farm.trace.trace import Tokens, Trace

Description = tuple[tuple[int, ...], str, int, bytes] | str | None
"""Their shape, type, real rows and digest; or why they cannot be read; or None if there are none."""
_UNREADABLE = (pa.ArrowException, OSError, ValueError, TypeError)


def check_experts(trace: Trace) -> Iterator[str]:
    """A call's rows end before the last token that it sampled, at the latest."""
    ends: list[int] = []
    for index, node in enumerate(trace.nodes):
        tokens = node.tokens
        ends.append((0 if node.parent is None else ends[node.parent]) + (len(tokens.ids) if tokens else 0))
        if tokens and (experts := tokens.experts):
            try:
                rows = len(experts.array())
            except _UNREADABLE as error:
                yield f"the routed experts of node {index} cannot be read ({error})"
            else:
                if experts.start + rows >= ends[index] and not trace.untrainable:
                    yield f"node {index} has routed experts for tokens that it did not feed to the model"


def describe_experts(batch: pa.RecordBatch, row: int) -> Description:
    if not any(batch[name][row].is_valid for name in ("routed_experts", "packed_experts")):
        return None
    try:
        experts = experts_of(batch, row)
    except _UNREADABLE as error:
        return str(error)
    return experts.shape, experts.dtype.name, batch["routed_experts_rows"][row].as_py(), _digest(experts)


def true_experts(path: list[Tokens]) -> Description:
    """Each position has the row of the first call that reported it, up to the first position that none did."""
    if not (pieces := [tokens.experts for tokens in path if tokens.experts]):
        return None
    length, real = sum(len(tokens.ids) for tokens in path), 0
    experts = np.zeros((length, pieces[0].layers, pieces[0].top_k), pieces[0].dtype)
    try:
        for piece in pieces:
            if piece.start > real:
                break
            new = piece.array()[real - piece.start :][: length - real]
            experts[real : real + len(new)] = new
            real += len(new)
    except _UNREADABLE:
        return "the trace's cannot be read"
    return experts.shape, experts.dtype.name, real, _digest(experts)


def _digest(experts: np.ndarray) -> bytes:
    return xxhash.xxh3_128_digest(experts.data)
