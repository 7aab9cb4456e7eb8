"""What it takes to run any program as a harness: a folder of its own in the sandbox, its files, and the launch."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakValueDictionary

from pydantic import Field

from rollout_farm.errors import ConfigError, Failure, Unexplained
from rollout_farm.harnesses.agents.mcp_checks import check_servers
from rollout_farm.harnesses.base import Assignment, Exit, Harness
from rollout_farm.runtimes.base import Result, Sandbox
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.mcp import serve_tools
from rollout_farm.tasksets.task import McpServer
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.messages import Message

TOOLS_SERVER = "task"
"""The name under which an agent sees the taskset's Python tools."""
_LOG_BYTES = 8000
_used_sandboxes: WeakValueDictionary[int, Sandbox] = WeakValueDictionary()
"""The sandboxes in which a program has run, and so may have left a trap for its next step."""

# Agents print their folder's path in their prompts, so the name is not random: rollouts then share a cached prefix.
# Codex leaves out apply_patch if its home is in the temporary folder, so that comes last.
_MAKE_HOME = """
for parent in "$HOME" /var/tmp "${TMPDIR:-/tmp}"; do
    case "$parent/" in "$PWD"/* | /) [ "$PWD" = / ] || continue;; esac
    [ -d "$parent" ] && [ -w "$parent" ] || continue
    n=1
    while [ $n -le 4096 ]; do
        [ ! -e "$parent/.agent-$n" ] && mkdir -m 700 "$parent/.agent-$n" && echo "$parent/.agent-$n" && exit
        n=$((n + 1))
    done
done
echo "none of \\$HOME, /var/tmp and /tmp is writable" >&2; exit 1
"""
_GATHER_SKILLS = """
to=$1; shift; mkdir "$to" || exit
while [ $# -gt 0 ]; do [ ! -d "$1" ] || cp -RL "$1/." "$to/$2" || exit; shift 2; done
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentInputs:
    """An assignment as a program inside the sandbox sees it. Paths and URLs hold there."""

    messages: tuple[Message, ...]
    system_prompt: str
    model: ModelAccess
    home: str
    """A fresh folder, outside the task's, for the program's own files."""
    mcp_servers: tuple[McpServer, ...]
    skills: str | None

    @property
    def prompt(self) -> str:
        if any(message.role != "user" or message.images for message in self.messages):
            problem = "this agent takes its task as text, but the prompt has images, or turns that are not the user's"
            raise Failure("harness", problem, retry=False)
        return "\n\n".join(message.text for message in self.messages)

    @property
    def reply_budget(self) -> int | None:
        """For an agent that keeps a reply's worth of the window free, so that a small window needs a small one."""
        window, limit = self.model.context_window, self.model.max_tokens
        return min(limit or 32_000, window // 4) if window else limit


@dataclass(frozen=True, slots=True)
class Launch:
    command: str | Sequence[str]
    files: Mapping[str, str] = field(default_factory=dict)
    """By name, in the agent's home."""
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: str = ""


class ExternalAgent(Harness):
    env: dict[str, str] = Field(default_factory=dict)
    """The program also gets these environment variables, which win over ours."""
    skills: tuple[ConfigPath, ...] = ()
    """The agent gets these skills beside the task's own. Each is a folder with a `SKILL.md`, or a folder of such
    folders.
    """

    takes_history = False

    @abstractmethod
    def launch(self, inputs: AgentInputs) -> Launch: ...

    def check_output(self, stdout: str) -> None:
        """Raise Failure if its output shows that it went to work without something that we owed it."""

    def exit_reason(self, stdout: str) -> str:
        """Why it gave up, for a program that says so among its events and not on stderr."""
        return ""

    def check_folders(self, key: str, *folders: Path | None) -> None:
        for folder in folders:
            if folder is not None and not folder.is_dir():
                raise ConfigError(f"harness {self.label!r}: {key} names {folder}, which is not a folder")

    async def install(self) -> tuple[Path, ...]:
        return tuple(folder.resolve() for folder in self.skills)

    async def run(self, assignment: Assignment) -> Exit:
        sandbox, key, env = assignment.sandbox, assignment.model.key, {**assignment.env, **self.env}
        assert sandbox is not None
        await check_servers(assignment, env, started=False)
        is_first, _used_sandboxes[id(sandbox)] = id(sandbox) not in _used_sandboxes, sandbox
        try:
            result = await self._execute(assignment)
        except asyncio.CancelledError as cancellation:
            # The program is dead by now, and what it had printed is the best clue to why it met a limit.
            exit = Exit(log=_log(getattr(cancellation, "__notes__", ()), key))
        else:
            if is_first:
                self.check_output(result.stdout)
            exit = Exit(log=_log((result.stdout, result.stderr), key))
            if result.exit_code != 0:
                ending = f"{self.label} exited with status {result.exit_code}"
                exit = Exit(
                    crashed=True, log=_log((ending, result.stdout, result.stderr, self.exit_reason(result.stdout)), key)
                )
        await check_servers(assignment, env, started=True)
        return exit

    async def _execute(self, assignment: Assignment) -> Result:
        sandbox, user = assignment.sandbox, assignment.user
        assert sandbox is not None
        async with AsyncExitStack() as stack:
            servers = tuple(assignment.mcp_servers)
            if assignment.toolbox.tools:
                if any(server.name == TOOLS_SERVER for server in servers):
                    problem = f"the MCP server name {TOOLS_SERVER!r} is taken by the taskset's tools: rename it"
                    raise Failure("harness", problem, retry=False)
                url = await sandbox.expose(await stack.enter_async_context(serve_tools(assignment.toolbox)))
                servers += (McpServer(name=TOOLS_SERVER, transport="streamable-http", url=url),)
            inputs = await self._prepare(assignment, sandbox, servers)
            launch = self.launch(inputs)
            write = '{ [ -d "${1%/*}" ] || mkdir -p "${1%/*}"; } && cat > "$1"'
            await asyncio.gather(
                *(
                    _shell(sandbox, user, write, f"{inputs.home}/{name}", stdin=text)
                    for name, text in launch.files.items()
                )
            )
            return await sandbox.exec(
                launch.command,
                timeout=None,  # The rollout cancels us at its limit.
                env={**assignment.env, **launch.env, **self.env},
                user=user,
                stdin=launch.stdin.encode(errors="replace"),
                max_output=2 * _LOG_BYTES,
            )

    async def _prepare(self, assignment: Assignment, sandbox: Sandbox, servers: tuple[McpServer, ...]) -> AgentInputs:
        user = assignment.user
        home = (await _shell(sandbox, user, _MAKE_HOME)).stdout.strip()
        skills = [word for folder in self.skills for word in _source_and_name(folder.resolve())]
        skills += [assignment.skills, ""] if assignment.skills else []
        if skills:
            await _shell(sandbox, user, _GATHER_SKILLS, f"{home}/skills", *skills)
        system = [assignment.system_prompt, *(m.text for m in assignment.prompt if m.role == "system")]
        return AgentInputs(
            messages=tuple(message for message in assignment.prompt if message.role != "system"),
            system_prompt="\n\n".join(filter(None, system)),
            model=replace(assignment.model, url=(await sandbox.expose(assignment.model.url)).rstrip("/")),
            home=home,
            mcp_servers=servers,
            skills=f"{home}/skills" if skills else None,
        )


def mcp_json(servers: Sequence[McpServer], kind_key: str = "type") -> dict[str, object]:
    """The `mcpServers` file that most agents read. They differ in the key that names the transport."""
    entries: dict[str, object] = {}
    for server in servers:
        if server.transport == "stdio":
            entries[server.name] = {kind_key: "stdio", "command": server.command, "args": server.args}
        else:
            kind = "sse" if server.transport == "sse" else "http"
            entries[server.name] = {kind_key: kind, "url": server.url, "headers": server.headers}
    return {"mcpServers": entries}


def last_event(stdout: str) -> object:
    """Of a program that prints a line of JSON for each."""
    try:
        return json.loads(stdout.strip().rpartition("\n")[2])
    except (ValueError, RecursionError):
        return None


def _log(streams: Sequence[str], key: str) -> str:
    masked = (stream.replace(key, "[key]") if key else stream for stream in streams)
    return "\n".join(filter(None, (stream[-_LOG_BYTES:].strip() for stream in masked)))


async def _shell(sandbox: Sandbox, user: str | None, script: str, *arguments: str, stdin: str = "") -> Result:
    command = ["sh", "-c", script, "sh", *arguments]
    result = await sandbox.exec(command, user=user, stdin=stdin.encode(errors="replace"), timeout=120)
    if result.exit_code != 0:
        # An agent that has been here may have filled the disk, or taken away its own home.
        raise Unexplained("harness", f"could not put the agent's files in the sandbox: {result.stderr.strip()[-500:]}")
    return result


def _source_and_name(folder: Path) -> tuple[str, str]:
    """One skill keeps its folder's name. A folder of skills is merged with the others."""
    return str(folder), folder.name if (folder / "SKILL.md").is_file() else ""
