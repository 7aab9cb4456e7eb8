"""A ReAct loop with a shell in the sandbox, which summarises its history when the context fills up."""

import msgspec
from pydantic import Field, PositiveFloat, PositiveInt

from rollout_farm.errors import ApiError, Failure
from rollout_farm.harnesses.base import Assignment, Exit, Harness
from rollout_farm.harnesses.model import ask
from rollout_farm.trace.messages import Message, Tool, ToolCall, Tools

SHELL = Tool(
    "bash",
    "Run a shell command and return its output. Each command starts a new shell in the working folder.",
    {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The command to run."}},
        "required": ["command"],
    },
)
SUMMARISE = (
    "Your context is nearly full and will be cleared. Without calling a tool, write down all that you need in order "
    "to go on: what you have done, what you have found, and what is left."
)
# A low guess at characters per token, for text that no engine has counted yet.
_CHARACTERS_PER_TOKEN = 3


class _Arguments(msgspec.Struct):
    command: str


class Bash(Harness):
    """Ends at the first reply without a tool call."""

    system_prompt: str = "You solve tasks with a shell. When you are done, give your answer without calling a tool."
    """Used where neither the taskset nor the task has one."""
    command_timeout: PositiveFloat = 180
    max_output: PositiveInt = 16_000
    """Bytes of each of a command's two streams that the model sees. The middle of a longer one is left out."""
    compact_at: float | None = Field(0.8, gt=0, lt=1)
    """The share of the context window at which the history is summarised; null for never."""

    async def run(self, assignment: Assignment) -> Exit | None:
        if assignment.mcp_servers:
            raise Failure("harness", "`bash` cannot reach the task's MCP servers; use an agent that can", retry=False)
        if any(tool.name == SHELL.name for tool in assignment.toolbox.tools):
            raise Failure("harness", "the taskset has a tool named 'bash', as has this harness", retry=False)
        try:
            await self._loop(assignment, Tools((SHELL, *assignment.toolbox.tools)))
        except ApiError as refusal:
            return Exit(crashed=True, log=str(refusal))
        return None

    async def _loop(self, assignment: Assignment, tools: Tools) -> None:
        task = [Message.of("system", assignment.system_prompt or self.system_prompt), *assignment.prompt]
        opening = task
        turns: list[list[Message]] = []
        window = assignment.model.context_window
        while True:
            try:
                reply = await ask(assignment, _history(opening, turns), tools)
            except ApiError as refusal:
                if not (refusal.kind == "overflow" and turns and self.compact_at):
                    raise
                full = True
            else:
                if not reply.message.tool_calls:
                    return
                results = [await self._call(assignment, call) for call in reply.message.tool_calls]
                turns.append([reply.message, *results])
                unread = sum(len(result.text) for result in results) // _CHARACTERS_PER_TOKEN
                used = reply.usage.input_tokens + reply.usage.output_tokens + unread
                full = bool(window and self.compact_at and used > window * self.compact_at)
            if full:
                summary = await _summarise(assignment, opening, turns, tools)
                opening, turns = [*task, Message.of("user", f"Your notes on the work so far:\n\n{summary}")], []

    async def _call(self, assignment: Assignment, call: ToolCall) -> Message:
        if call.name != SHELL.name and any(tool.name == call.name for tool in assignment.toolbox.tools):
            return await assignment.toolbox.call(call)
        return Message.of("tool", await self._shell(assignment, call), tool_call_id=call.id)

    async def _shell(self, assignment: Assignment, call: ToolCall) -> str:
        if call.name != SHELL.name:
            names = ", ".join(tool.name for tool in (SHELL, *assignment.toolbox.tools))
            return f"Error: there is no tool named {call.name!r}. The tools are: {names}."
        try:
            command = msgspec.json.decode(call.arguments, type=_Arguments).command
        except (ValueError, RecursionError) as error:
            return f'Error: the arguments must be JSON like {{"command": "ls"}}: {error}'
        if "\0" in command:
            return "Error: a command cannot hold a null character."
        assert assignment.sandbox is not None
        result = await assignment.sandbox.exec(
            command,
            timeout=self.command_timeout,
            env=assignment.env,
            user=assignment.user,
            max_output=min(self.max_output, assignment.model.context_window or self.max_output),
        )
        output = "\n".join(stream.rstrip("\n") for stream in (result.stdout, result.stderr) if stream)
        if result.timed_out:
            return f"{output}\n[killed after {self.command_timeout:g} seconds]".lstrip("\n")
        return f"{output}\n[exit status {result.exit_code}]".lstrip("\n") if result.exit_code or not output else output


def _history(opening: list[Message], turns: list[list[Message]]) -> list[Message]:
    return [*opening, *(message for turn in turns for message in turn)]


async def _summarise(assignment: Assignment, opening: list[Message], turns: list[list[Message]], tools: Tools) -> str:
    """The request extends the history, tools and all, so it stays on the same branch and in the engine's cache."""
    while True:
        try:
            messages = [*_history(opening, turns), Message.of("user", SUMMARISE)]
            return (await ask(assignment, messages, tools, "compaction")).message.text
        except ApiError as refusal:
            if refusal.kind != "overflow" or not turns:
                raise
            turns = turns[:-1]
