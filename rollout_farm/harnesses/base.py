"""The interface of a harness."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import aiohttp

from rollout_farm.runtimes.base import Runtime, Sandbox
from rollout_farm.settings import Settings
from rollout_farm.tasksets.task import McpServer
from rollout_farm.tasksets.tools import Toolbox
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.messages import Message


@dataclass(frozen=True, slots=True, kw_only=True)
class Assignment:
    """All that a harness gets. The task's answer is not in it."""

    prompt: tuple[Message, ...]
    system_prompt: str | None
    model: ModelAccess
    toolbox: Toolbox
    sandbox: Sandbox | None
    """Never None for a harness that `needs_sandbox`."""
    http: aiohttp.ClientSession
    """Shared by the worker's rollouts."""
    user: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    mcp_servers: Sequence[McpServer] = ()
    skills: str | None = None
    solve: Callable[[], Awaitable[str | None]]
    """The taskset's own solution and its cheat, for the harnesses that test tasks."""
    cheat: Callable[[], Awaitable[str | None]]


@dataclass(frozen=True, slots=True)
class Exit:
    crashed: bool = False
    """The agent's program gave up or died. That is the agent's doing, so the rollout is still scored."""
    log: str = ""
    reply: str | None = None
    """The answer of a harness that uses no model."""


class Harness(Settings, ABC):
    """One `[[harnesses]]` section. A subclass's fields are its config keys."""

    id: str = ""
    """Which harness this is: an installed name, `file.py:Class` or `package.module:Class`."""
    name: str | None = None
    """The run calls the harness by this name. By default it is the id, or the class's name."""

    needs_sandbox: ClassVar[bool] = True
    uses_model: ClassVar[bool] = True
    declares_tools: ClassVar[bool] = True
    """Whether it offers the model tools of its own, so that the model's template must support tools."""
    takes_history: ClassVar[bool] = True
    """Whether a prompt may hold earlier turns. If not, a conversation is retold to it as text."""
    shows_images: ClassVar[bool] = False
    """Whether it always gives the model images, so that the engine must take them."""
    replayable: ClassVar[bool] = True
    """Whether it does the same again when it gets the same replies, and may."""

    @property
    def label(self) -> str:
        return self.name or self.id.rpartition(":")[2] or type(self).__name__

    @property
    def shares_key(self) -> bool:
        """Whether the model's commands may get at its key. A refused call may then be one that they made by hand."""
        return self.needs_sandbox

    def check(self, runtime: Runtime, has_tools: bool) -> None:
        """Raise ConfigError if it cannot work in `runtime`, or cannot pass on a taskset's tools. Starts nothing."""

    async def install(self) -> tuple[Path, ...]:
        """Make the program available on this node, and give the folders to mount. Called once per worker."""
        return ()

    async def probe(self, sandbox: Sandbox) -> None:
        """Raise ConfigError, with the reason, if the installed program cannot run in this sandbox's image."""

    @abstractmethod
    async def run(self, assignment: Assignment) -> Exit | None:
        """Drive the model until the agent is done. It is cancelled at a limit; an exception is a failure of ours."""
