"""The interface of a runtime and its sandboxes.

A command that fails, or runs out of time, is a result, and an OSError is about a path in the sandbox. A sandbox that
cannot run a command or make a transfer raises Failure("sandbox") if its node or service is at fault, and
Unexplained("sandbox") if what ran inside may have broken it, as by deleting the shell.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from rollout_farm.runtimes.spec import Network, Phase, SandboxSpec
from rollout_farm.settings import Settings

MAX_OUTPUT = 1 << 20


@dataclass(frozen=True, slots=True)
class Result:
    """How a command ended."""

    exit_code: int
    """The command's exit status, which is 0 if it succeeded."""
    stdout: str
    """What it printed on standard output."""
    stderr: str
    """What it printed on standard error."""
    timed_out: bool = False
    """Whether it was killed at its `timeout`."""
    truncated: bool = False
    """Whether the middle of a stream was left out, because it was longer than `max_output`."""


@dataclass(frozen=True, slots=True)
class Owner:
    """Who made a sandbox. It goes into the sandbox's labels, so that it can be found when its maker is gone."""

    run: str
    worker: str


@dataclass(frozen=True, slots=True)
class Downloads:
    """A sandbox's connections to one host: those that its policy allowed, and those that the config denied a grader."""

    tries: int = 0
    failures: int = 0
    fault: str = ""
    """The latest failure."""


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a runtime has seen go wrong with one sandbox since it opened, each in a sentence."""

    outside: str | None = None
    """A fault that nothing inside could have caused, such as a dead daemon or a disk that a neighbour filled."""
    over_limit: str | None = None
    """A limit of its own that it passed, and that spoils its work for good, such as that on its disk."""
    downloads: Mapping[str, Downloads] = field(default_factory=dict)
    """The downloads through the gateway, by `host:port`."""


class Process(Protocol):
    """A running command, with streams both ways."""

    async def write(self, data: bytes) -> None:
        """Send bytes to its standard input."""

    async def close_stdin(self) -> None:
        """Tell it that no more input will come."""

    async def read(self) -> bytes:
        """The next bytes of its standard output. They are empty once that has ended."""

    async def wait(self) -> int:
        """Wait until it exits, and give its exit status."""


class Sandbox(ABC):
    """The place where one rollout's commands run. It has the same methods under every runtime."""

    workdir: str
    """The folder in which commands start, and under which relative paths lie."""

    @abstractmethod
    async def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = 600,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | None = None,
        stdin: bytes = b"",
        max_output: int = MAX_OUTPUT,
        service: str = "main",
    ) -> Result:
        """Run a shell line, or a list of arguments with no shell. A command that fails or times out raises nothing.

        It returns when the command exits. A server that the command left running lives until the sandbox ends. A
        timeout, or cancellation, kills the command with all its descendants. Of each stream, only the first and last
        `max_output / 2` bytes are kept, and a cancellation carries the output so far in its `__notes__`. `service`
        names the container of a compose file in which to run.
        """

    @abstractmethod
    def spawn(
        self, command: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None
    ) -> AbstractAsyncContextManager[Process]:
        """Start a command that you want to talk to while it runs. It is killed when the `async with` ends."""

    @abstractmethod
    async def write_file(self, path: str, data: bytes | str, *, mode: int = 0o644) -> None:
        """Write a file, and make its parent folders. The sandbox's user owns it."""

    @abstractmethod
    async def read_file(self, path: str, *, limit: int = 64 << 20) -> bytes:
        """Read a file. It raises OSError if the path is missing, or is not a plain file of at most `limit` bytes."""

    @abstractmethod
    async def upload(self, source: Path, destination: str) -> None:
        """Copy a file, or the contents of a folder, from the node to `destination` in the sandbox."""

    @abstractmethod
    async def download(self, source: str, destination: Path, *, service: str = "main", limit: int = 1 << 30) -> None:
        """Copy a file, or the contents of a folder, to the node. Nothing lands outside `destination`, even by links."""

    @abstractmethod
    async def set_network(self, network: Network) -> None:
        """Apply a network policy from now on, to open connections too."""

    @abstractmethod
    async def expose(self, url: str) -> str:
        """Let the sandbox reach a server on the node, whatever its network policy. It gives the URL to use inside."""

    @abstractmethod
    async def alive(self) -> bool:
        """Whether the sandbox is still running."""

    async def evidence(self) -> Evidence:
        """It is asked several times in each attempt, of a dead sandbox too, so it is cheap and never raises."""
        return Evidence()

    def with_agent(self) -> AbstractContextManager[None]:
        """Around the time in which an agent works here, when one command may leave something ready for the next."""
        return nullcontext()


class Runtime(Settings, ABC):
    """The `[runtime]` section, and the maker of sandboxes. Subclasses add their own keys."""

    id: str
    """Which runtime this is: an installed name, `file.py:Class` or `package.module:Class`."""
    isolates: ClassVar[bool] = True
    """Whether a sandbox has a file system and a network of its own."""
    is_remote: ClassVar[bool] = False
    """Whether sandboxes run at a service, where they take none of the node's CPUs and memory."""

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        """`spec` with this section's defaults filled in. Raises ConfigError if this runtime cannot honour it."""
        return spec

    def network(self, spec: SandboxSpec, phase: Phase) -> Network:
        """The policy of a phase: what the task declares, or the default, tightened by the config."""
        return self.tighten(phase, spec.network.get(phase) or Network(mode="none" if phase == "agent" else "open"))

    def tighten(self, phase: Phase, network: Network) -> Network:
        """As much of `network` as the config allows in a phase."""
        return network

    def hide(self, sections: Iterable[Settings]) -> None:
        """For a runtime that shows the node's files: keep from sandboxes those that `sections` of the config name."""

    def can_copy(self, spec: SandboxSpec) -> bool:
        """For the built-in runtimes: whether such a sandbox has a `snapshot`, and `open` takes a `CopySpec`."""
        return False

    async def probe(self) -> None:
        """Raise ConfigError, saying what to install or start, if this node cannot make sandboxes."""

    def keep_images(
        self, spec: SandboxSpec, owner: Owner, ahead: asyncio.Semaphore | None = None
    ) -> AbstractAsyncContextManager[object]:
        """Bring the images of `spec` to this node, and keep them there until the context ends.

        If nobody needs them yet, a download first acquires `ahead`, and waits until there is room for it.
        """
        return nullcontext()

    @abstractmethod
    def open(self, spec: SandboxSpec, owner: Owner) -> AbstractAsyncContextManager[Sandbox]:
        """A sandbox under its set-up policy, removed however the context ends. `spec` has been through `resolve`."""

    @abstractmethod
    async def reap(self, run: str | None = None) -> int:
        """Remove this node's sandboxes whose maker is dead, of one run or of any, and say how many."""
