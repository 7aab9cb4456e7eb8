"""Our trace, in the shape that a v1 task's rewards and stop conditions read."""

# mypy: disable-error-code="import-not-found"

from typing import Any

from verifiers.v1.graph import MessageNode
from verifiers.v1.trace import ModelCall
from verifiers.v1.types import Tool

from .messages import Json


def fill(trace: Any, ours: Json) -> None:
    """Replaces the messages and calls. The state, and whatever else the task has recorded, stay."""
    trace.nodes = [MessageNode.model_validate(node) for node in ours["nodes"]]
    trace.calls = [ModelCall.model_validate(call) for call in ours["calls"]]
    trace.tools = [Tool.model_validate(tool) for tool in ours["tools"]]
    trace.root_reply = ours["last_reply"]
    for node in trace.nodes:
        if node.parent is None:
            node.tools = trace.tools
