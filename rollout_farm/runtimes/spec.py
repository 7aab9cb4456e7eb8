"""What a task asks of its sandbox."""

import re
from ipaddress import ip_network
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rollout_farm.settings import Settings

_NAME = re.compile(r"(\*\.)?[\w-]+(\.[\w-]+)*\.?")


class Network(Settings):
    """What a sandbox may reach, apart from the services that we expose to it."""

    mode: Literal["none", "allowlist", "open"]
    """What the sandbox reaches besides our proxy and tools: nothing, the `hosts`, or any public address."""
    hosts: tuple[str, ...] = ()
    """An allowlist reaches these host names, `*.suffix` patterns, addresses and CIDR ranges."""

    @model_validator(mode="after")
    def _hosts_suit_mode(self) -> Self:
        if self.hosts and self.mode != "allowlist":
            raise ValueError(f"hosts belong to the mode 'allowlist', not {self.mode!r}")
        for host in self.hosts:
            if not _NAME.fullmatch(host):
                try:
                    ip_network(host, strict=False)
                except ValueError:
                    raise ValueError(
                        f"{host!r} is not a host name, '*.suffix', address or range (leave out scheme and port)"
                    ) from None
        return self


Phase = Literal["setup", "agent", "grading"]
Need = Literal["ENTRYPOINT", "mknod", "setcap"]


class SandboxSpec(Settings):
    """What a task asks of its sandbox. `[runtime]` fills in the rest, and refuses what it cannot honour."""

    image: str | None = None
    """The container image, such as `python:3.13-slim`."""
    build: Path | None = None
    """A folder with a Dockerfile, which is built if there is no `image`."""
    compose: Path | None = None
    """A compose file. Its service `main` is the sandbox, and the others are sidecars."""
    # The next three are left out of a task's digest.
    compose_variables: dict[str, str] = Field(default_factory=dict, exclude=True)
    """The values that fill `${NAME}` in the compose file, besides those of `env`."""
    entrypoint: bool = Field(False, exclude=True)
    """Whether the image's entrypoint runs, with an endless sleep as its command."""
    needs: dict[Need, Path] = Field(default_factory=dict, exclude=True)
    """What the task uses that not every runtime has, each with the file that shows it."""
    build_timeout: PositiveFloat = 600
    """The most seconds that building the image may take."""
    build_policy: Network | None = None
    """What a build may reach. By default it is what set-up may, and it is never more than `runtime.network.setup`."""
    cpus: PositiveFloat | None = None
    """How many CPUs the sandbox may use. That many are reserved for it on its node."""
    memory_mb: PositiveInt | None = None
    """The most memory that the sandbox may use. That much is reserved for it on its node."""
    pids: PositiveInt | None = None
    """The most processes and threads that may run in it at once."""
    disk_mb: PositiveInt | None = None
    """The most that the sandbox may write, on top of its image and with its sidecars."""
    user: str | None = None
    """The user who runs commands. By default it is the image's."""
    workdir: str | None = None
    """The folder in which commands start. By default it is the image's."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables for every command, the agent's included."""
    network: dict[Phase, Network] = Field(default_factory=dict)
    """What it may reach in the phases `setup`, `agent` and `grading`, as in `{"agent": {"mode": "open"}}`.

    By default set-up and grading are open, and the agent reaches its proxy alone.
    """
    mounts: tuple[Path, ...] = ()
    """Folders of the node's, which every user of the sandbox finds at the same paths, read-only."""


def offline(image: str | None, workdir: str | None = None) -> SandboxSpec:
    """A sandbox with no network, for untrusted code. A runtime that does not isolate refuses it."""
    none = Network(mode="none")
    return SandboxSpec(image=image, workdir=workdir, network={"setup": none, "agent": none, "grading": none})
