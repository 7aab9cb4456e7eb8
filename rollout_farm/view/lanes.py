"""A trace's branches as a reader thinks of them: each with a name, and a subagent's with the call that began it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollout_farm.trace.branches import branches
from rollout_farm.trace.trace import Trace

_SHORTEST_ERRAND = 12
_NAMING_ARGUMENTS = ("description", "name", "task_name", "subagent_type", "agent_type")


class Errand(NamedTuple):
    node: int
    call: int
    """An index into the tool calls of that node's message."""
    title: str


def lanes(trace: Trace) -> list[dict[str, Any]]:
    """For each branch, its own nodes: from the one that has its cause to its leaf. The oldest comes first."""
    cut, final = {branch.nodes[-1]: branch for branch in branches(trace)}, trace.final_node
    found: list[dict[str, Any]] = []
    for nodes in _own_nodes(trace):
        kinds = {trace.calls[call].kind for node in nodes if (call := trace.nodes[node].call) is not None}
        cause: str | None = trace.nodes[nodes[0]].cause
        errand = None
        if kinds == {"side"}:
            cause = "side_call"
        elif all(lane["cause"] == "side_call" for lane in found):
            cause = None
        elif cause == "compaction" and "compaction" not in kinds:
            cause = "after_compaction"
        # Some harnesses do not say which calls are a subagent's.
        elif cause in ("subagent", "new_conversation") and (errand := _errand(trace, nodes)):
            cause = "subagent"
        branch = cut[nodes[-1]]
        found.append(
            {
                "nodes": nodes,
                "branch": branch.index,
                "cause": cause,
                "errand": errand and errand._asdict(),
                "tokens": branch.num_tokens,
                "loss_tokens": branch.num_loss_tokens,
                "final": final in nodes,
            }
        )
    return found


def _own_nodes(trace: Trace) -> list[list[int]]:
    found: list[list[int]] = []
    ending_at: dict[int | None, list[int]] = {}
    for index, node in enumerate(trace.nodes):
        if (lane := ending_at.pop(node.parent, None)) is None:
            found.append(lane := [])
        lane.append(index)
        ending_at[index] = lane
    return found


def _errand(trace: Trace, nodes: list[int]) -> Errand | None:
    """The earlier tool call with the longest argument that this branch was then told. The latest wins a tie."""
    first_reply = next((at for at, node in enumerate(nodes) if trace.nodes[node].call is not None), len(nodes))
    prompt = (trace.messages[trace.nodes[node].message] for node in nodes[:first_reply])
    told = [message.text for message in prompt if message.role == "user"]
    quoted = (
        (len(text), Errand(node, at, next((texts[key] for key in _NAMING_ARGUMENTS if key in texts), text)[:80]))
        for node, at, texts in _tool_calls(trace, before=nodes[0])
        for text in texts.values()
        if any(text == each.strip() or (len(text) >= _SHORTEST_ERRAND and text in each) for each in told)
    )
    return max(quoted, default=(0, None))[1]


def _tool_calls(trace: Trace, before: int) -> Iterator[tuple[int, int, dict[str, str]]]:
    """Each one's node, its place there, and those of its arguments that are text."""
    for node in (node for node in trace.turn_nodes if node < before):
        for at, call in enumerate(trace.messages[trace.nodes[node].message].tool_calls):
            try:
                given = json.loads(call.arguments)
            except (ValueError, RecursionError):
                continue
            if isinstance(given, dict):
                yield node, at, {key: text.strip() for key, text in given.items() if isinstance(text, str) and text}
