"""What never changes of one trace once it is stored: its messages, its score and its files."""

import base64
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from rollout_farm.errors import ConfigError
from rollout_farm.store.schemas import BULKY, SCORES
from rollout_farm.store.scores import score_batches, to_outcomes
from rollout_farm.store.traces import TraceFile
from rollout_farm.store.turns import log_names, read_log
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Trace
from rollout_farm.view.index import Index
from rollout_farm.view.lanes import lanes
from rollout_farm.view.query import Query
from rollout_farm.view.tool_results import failure_in


def outcome_of(index: Index, trace_id: str, bulky: Collection[str] = ()) -> Outcome:
    """With its judges' reasons, from the one file that has them, and with those of the `bulky` columns."""
    columns = (set(SCORES.names) - BULKY) | set(bulky)
    batches = score_batches(index.run.folder, index.snapshot.score_file(trace_id), columns)
    rows = (
        batch.take([at]) for batch in batches for at, id in enumerate(batch["trace_id"].to_pylist()) if id == trace_id
    )
    return to_outcomes(next(rows))[0]


def trace_of(index: Index, outcome: Outcome) -> Trace | None:
    # A file of its own for each request, as they are served on several threads.
    receipt = outcome.receipt
    return TraceFile(index.run.folder, receipt.file).read(outcome.identity.trace_id)[1] if receipt else None


def detail(index: Index, trace_id: str) -> dict[str, Any]:
    outcome = outcome_of(index, trace_id, BULKY)
    trace = trace_of(index, outcome)
    return {
        "identity": outcome.identity,
        "outcome": replace(outcome, artifacts={}),
        "floored": outcome.floored,
        "files": [{"name": name, "bytes": len(content)} for name, content in outcome.artifacts.items()],
        "trace": trace and _trace_json(trace),
    }


def under_way(index: Index, query: Query) -> dict[str, Any] | None:
    """A trace that is not yet committed, as far as its proxy has logged it. The `log` that had it is read first."""
    folder, trace_id = index.run.folder, query.get("id")
    for name in sorted(log_names(folder), key=lambda name: name != query.get("log")):
        for logged in read_log(folder, name, lambda who: who.trace_id == trace_id):
            trace = (logged.trace or logged.read(folder)).without_tokens()
            return {"identity": logged.identity, "log": name, "files": [], "trace": _trace_json(trace)}
    return None


def artifact(index: Index, query: Query) -> dict[str, str]:
    files = list(outcome_of(index, query.get("id", ""), ["artifacts"]).artifacts.values())
    if (number := query.get("file", "")) not in map(str, range(len(files))):
        raise ConfigError(f"this trace has no file {number!r:.40}")
    return {"base64": base64.b64encode(files[int(number)]).decode()}


def _trace_json(trace: Trace) -> dict[str, Any]:
    return {
        "messages": [_message_json(message) for message in trace.messages],
        "tool_lists": [tools.items for tools in trace.tool_lists],
        "nodes": trace.without_tokens().nodes,
        "calls": trace.calls,
        "turns": trace.turn_nodes,
        "unanswered": trace.unanswered,
        "untrainable": trace.untrainable,
        "has_tokens": any(node.tokens for node in trace.nodes),
        "lanes": lanes(trace),
    }


def _message_json(message: Message) -> dict[str, Any]:
    """With the fields that are at their defaults too."""
    fields = ("role", "content", "reasoning", "tool_calls", "tool_call_id")
    return {name: getattr(message, name) for name in fields} | {"failure": failure_in(message)}
