"""A taskset's Python tools, bound to one attempt."""

from typing import Protocol

from rollout_farm.trace.messages import Message, Tool, ToolCall


class Toolbox(Protocol):
    tools: tuple[Tool, ...]

    async def call(self, call: ToolCall) -> Message:
        """The tool's result. An unknown tool, bad arguments or an exception come back as text for the model."""
