"""Does again what an agent once did, with no model: a regression test for a reward."""

import json
from collections.abc import Sequence
from functools import cached_property

import msgspec

from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.base import Assignment, Exit, Harness
from rollout_farm.runtimes.base import Runtime
from rollout_farm.settings import ConfigPath
from rollout_farm.trace.messages import Message, ToolCall

_COMMAND_SECONDS = 180


class _Call(msgspec.Struct):
    name: str
    arguments: str


class _Recorded(msgspec.Struct):
    prompt: str
    reply: str
    calls: list[_Call] = []
    hack: str | None = None


def prompt_text(prompt: str | Sequence[Message]) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(message.text for message in prompt)


class Replay(Harness):
    """On a task whose prompt is not in the file, it does nothing."""

    path: ConfigPath
    """A JSONL file whose rows have a `prompt`, a `reply` and any tool `calls`, as `forge probe` writes."""
    hack: str | None = None
    """Take only the rows with this in their `hack` column. Of several rows for a prompt, the first is played."""

    uses_model = False
    declares_tools = False

    @property
    def needs_sandbox(self) -> bool:  # type: ignore[override]
        return any(call.name == "bash" for row in self._rows.values() for call in row.calls)

    @cached_property
    def _rows(self) -> dict[str, _Recorded]:
        try:
            rows = msgspec.json.Decoder(_Recorded).decode_lines(self.path.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {self.path}: {getattr(error, 'strerror', error)}") from None
        return {row.prompt: row for row in reversed(rows) if self.hack in (None, row.hack)}

    def check(self, runtime: Runtime, has_tools: bool) -> None:
        if not self._rows:
            raise ConfigError(f"{self.path} has no rows" + (f" of the hack {self.hack!r}" if self.hack else ""))

    async def run(self, assignment: Assignment) -> Exit:
        if (row := self._rows.get(prompt_text(assignment.prompt))) is None:
            return Exit()
        for number, call in enumerate(row.calls):
            if call.name != "bash" or any(tool.name == "bash" for tool in assignment.toolbox.tools):
                await assignment.toolbox.call(ToolCall(f"call-{number}", call.name, call.arguments))
            elif assignment.sandbox and (command := _command(call.arguments)):
                await assignment.sandbox.exec(
                    command, timeout=_COMMAND_SECONDS, env=assignment.env, user=assignment.user
                )
        return Exit(reply=row.reply)


def _command(arguments: str) -> str | None:
    """None for a call that was malformed the first time too."""
    try:
        command = json.loads(arguments)["command"]
    except (ValueError, TypeError, KeyError):
        return None
    return command if isinstance(command, str) and "\0" not in command else None
