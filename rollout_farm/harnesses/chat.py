"""The model and the taskset's tools, and nothing else."""

from rollout_farm.errors import ApiError, Failure
from rollout_farm.harnesses.base import Assignment, Exit, Harness
from rollout_farm.harnesses.model import ask
from rollout_farm.trace.messages import Message, Tools


class Chat(Harness):
    """Ends at the first reply without a tool call."""

    needs_sandbox = False
    declares_tools = False

    async def run(self, assignment: Assignment) -> Exit | None:
        if assignment.mcp_servers:
            raise Failure("harness", "`chat` cannot reach the task's MCP servers; use an agent that can", retry=False)
        system = [Message.of("system", assignment.system_prompt)] if assignment.system_prompt else []
        messages = [*system, *assignment.prompt]
        tools = Tools(assignment.toolbox.tools)
        while True:
            try:
                reply = (await ask(assignment, messages, tools)).message
            except ApiError as refusal:
                return Exit(crashed=True, log=str(refusal))
            if not (reply.tool_calls and tools):
                return None
            messages += [reply, *[await assignment.toolbox.call(call) for call in reply.tool_calls]]
