"""A ReAct loop with a shell in the sandbox, which summarises its history when the context fills up."""

from functools import partial

import msgspec
from pydantic import Field, PositiveFloat, PositiveInt

from rollout_farm.harnesses.base import Assignment, Exit, Harness
from rollout_farm.harnesses.react import Loop
from rollout_farm.trace.messages import Tool

SHELL = Tool(
    "bash",
    "Run a shell command and return its output. Each command starts a new shell in the working folder.",
    {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The command to run."}},
        "required": ["command"],
    },
)


class _Arguments(msgspec.Struct):
    command: str


class Bash(Harness):
    """Ends at the first reply without a tool call."""

    system_prompt: str = "You solve tasks with a shell. When you are done, give your answer without calling a tool."
    """This system prompt is used where neither the taskset nor the task has one."""
    command_timeout: PositiveFloat = 180
    """After this many seconds, a command and its children are killed."""
    max_output: PositiveInt = 16_000
    """The model sees this many bytes of each of a command's two streams. The middle of a longer one is left out."""
    compact_at: float | None = Field(0.8, gt=0, lt=1)
    """The history is summarised when it fills this share of the context window. With null it never is."""

    @property
    def shares_key(self) -> bool:
        return False

    async def run(self, assignment: Assignment) -> Exit | None:
        return await Loop(
            assignment=assignment,
            system_prompt=self.system_prompt,
            tool=SHELL,
            use=partial(self._shell, assignment),
            compact_at=self.compact_at,
        ).run()

    async def _shell(self, assignment: Assignment, arguments: str) -> str:
        try:
            command = msgspec.json.decode(arguments, type=_Arguments).command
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
