"""One trace, with its score, its graph's lanes, and the traces that it belongs with."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from rollout_farm.store.schemas import SCORES
from rollout_farm.store.scores import score_batches, to_outcomes
from rollout_farm.store.text import escape
from rollout_farm.store.traces import TraceFile
from rollout_farm.trace.branches import branches
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Trace
from rollout_farm.view.index import Index


def outcome_of(index: Index, trace_id: str, logs: bool = False) -> Outcome:
    """With its judges' reasons, from the one file that has them."""
    columns = set(SCORES.names) - ({"artifacts"} if logs else {"logs", "artifacts"})
    batches = score_batches(index.run.folder, index.snapshot.score_file(trace_id), columns)
    rows = (
        batch.take([at]) for batch in batches for at, id in enumerate(batch["trace_id"].to_pylist()) if id == trace_id
    )
    return to_outcomes(next(rows))[0]


def trace_of(index: Index, outcome: Outcome) -> Trace | None:
    # A file of its own for each request, as they are served on several threads.
    receipt = outcome.receipt
    return TraceFile(index.run.folder, receipt.file).read(outcome.identity.trace_id)[1] if receipt else None


def takes_label(outcome: Outcome) -> bool:
    """As in the review queue: not a lost trace, and not a judge's own."""
    return outcome.receipt is not None and bool(outcome.lead or outcome.rewards)


def detail(index: Index, trace_id: str) -> dict[str, Any]:
    snapshot, outcome = index.snapshot, outcome_of(index, trace_id, logs=True)
    who, trace = outcome.identity, trace_of(index, outcome)
    return {
        "outcome": outcome,
        "trace": trace and _trace_json(trace),
        "step": snapshot.step_of.get(who.group_id),
        "dropped": snapshot.dropped.get(who.group_id),
        "label": index.labels.get(who.trace_id),
        "takes_label": takes_label(outcome),
        "rollout": snapshot.records(np.flatnonzero(snapshot.equals("rollout_id", escape(who.rollout_id)))),
        "group": snapshot.records(
            np.flatnonzero(snapshot.last_leads & snapshot.equals("group_id", escape(who.group_id)))
        ),
    }


def _trace_json(trace: Trace) -> dict[str, Any]:
    cut, lanes = {branch.nodes[-1]: branch for branch in branches(trace)}, _lanes(trace)
    turns = [call.node for call in trace.calls if call.node is not None and call.kind != "side"]
    return {
        "messages": [_message_json(message) for message in trace.messages],
        "tool_lists": [tools.items for tools in trace.tool_lists],
        "nodes": [replace(node, tokens=None) for node in trace.nodes],
        "calls": trace.calls,
        "turns": turns,
        "unanswered": trace.unanswered,
        "untrainable": trace.untrainable,
        "has_tokens": any(node.tokens for node in trace.nodes),
        "lanes": [
            {
                "nodes": lane,
                "branch": cut[lane[-1]].index,
                "tokens": cut[lane[-1]].num_tokens,
                "loss_tokens": cut[lane[-1]].num_loss_tokens,
                "final": trace.final_node in lane,
            }
            for lane in lanes
        ],
    }


def _lanes(trace: Trace) -> list[list[int]]:
    """For each branch, its nodes from the one that has its cause to its leaf. Those with one root stay together."""
    lanes: list[list[int]] = []
    ending_at: dict[int | None, list[int]] = {}
    for index, node in enumerate(trace.nodes):
        if (lane := ending_at.pop(node.parent, None)) is None:
            lanes.append(lane := [])
        lane.append(index)
        ending_at[index] = lane
    return sorted(lanes, key=lambda lane: trace.path(lane[0])[0])


def _message_json(message: Message) -> dict[str, Any]:
    """With the fields that are at their defaults too."""
    return {name: getattr(message, name) for name in ("role", "content", "reasoning", "tool_calls", "tool_call_id")}
