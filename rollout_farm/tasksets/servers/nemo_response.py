"""What an agent did, as the Responses object that NeMo Gym's verifiers read."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from rollout_farm.tasksets.servers.episode import final_reply
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Trace

_MCP_PREFIX = re.compile(r"^mcp__.+?__")


def agent_messages(trace: Trace) -> list[Message]:
    """The main agent's replies and their tool results, in order, those before a summary of the history included."""
    if not trace.calls:  # A harness without a model.
        return [reply] if (reply := final_reply(trace)) else []
    kept = set()
    for call in trace.calls:
        if call.kind == "main" and call.node is not None and trace.nodes[call.node].excluded != "undelivered":
            kept.add(call.node + (trace.nodes[call.node].excluded == "rewritten"))
    for index, node in enumerate(trace.nodes):
        if node.parent in kept and trace.messages[node.message].role == "tool":
            kept.add(index)
    unanswered = [index for index in trace.unanswered if trace.messages[index].role == "tool"]
    return [trace.messages[index] for index in (*(trace.nodes[at].message for at in sorted(kept)), *unanswered)]


def was_cut(trace: Trace) -> bool:
    finishes = [call.finish for call in trace.calls if call.kind == "main" and call.node is not None]
    return finishes[-1:] == ["length"]


def response(messages: Sequence[Message], tools: Collection[str], cut: bool = False) -> dict[str, Any]:
    """`tools` are the row's names, which an agent that reaches them over MCP knows with a prefix."""
    output = [item for number, message in enumerate(messages) for item in _items(message, number, tools)]
    return {
        "id": "resp_rollout_farm",
        "object": "response",
        "created_at": 0,
        "model": "policy",
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _items(message: Message, number: int, tools: Collection[str]) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": message.text}
        return
    if message.reasoning:
        summary = [{"type": "summary_text", "text": message.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{number}", "summary": summary}
    # Verifiers tell a bare tool call by the lack of a message, and many read the last item without looking.
    if message.text or not (message.tool_calls or message.reasoning):
        content = [{"type": "output_text", "text": message.text, "annotations": []}]
        yield {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": content}
    for call in message.tool_calls:
        bare = _MCP_PREFIX.sub("", call.name)
        name = bare if call.name not in tools and bare in tools else call.name
        yield {"type": "function_call", "call_id": call.id, "name": name, "arguments": call.arguments}
