"""The rollouts that are under way, from the logs in which their proxies keep their turns."""

from typing import Any

from rollout_farm.store.turns import Logged, log_names, read_log
from rollout_farm.view.index import Index
from rollout_farm.view.query import Query, page_of

_LATEST_CHARACTERS = 200


def running(index: Index, query: Query) -> dict[str, Any]:
    """The traces that have made a call and have no committed score, the oldest first."""
    folder, scored = index.run.folder, set(index.snapshot.coded("trace_id").names)
    logged = (
        each for name in log_names(folder) for each in read_log(folder, name, lambda who: who.trace_id not in scored)
    )
    rows = sorted(map(_row, logged), key=lambda row: (row["started"] is None, row["started"], row["identity"].trace_id))
    part, place = page_of(query, len(rows))
    return place | {"rows": rows[part], "total": len(rows)}


def _row(logged: Logged) -> dict[str, Any]:
    """Once its agent has ended, the log has only the trace's receipt."""
    row = {"identity": logged.identity, "started": None}
    if (trace := logged.trace) is None:
        assert logged.receipt
        return row | {"turns": logged.receipt.num_turns, "output_tokens": logged.receipt.output_tokens}
    replies = [trace.messages[trace.nodes[node].message] for node in trace.turn_nodes[-1:]]
    said = [f"{call.name} {call.arguments}" for reply in replies for call in reply.tool_calls]
    return row | {
        "started": trace.calls[0].started,
        "answered": max(call.started + call.seconds for call in trace.calls),
        "turns": trace.num_turns,
        "output_tokens": sum(call.usage.output_tokens for call in trace.calls),
        "latest": " ".join(said or [reply.text for reply in replies])[:_LATEST_CHARACTERS],
    }
