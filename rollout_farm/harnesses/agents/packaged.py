"""A program that we install from its makers' package."""

import asyncio
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, PositiveFloat

from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.agents.external import ExternalAgent
from rollout_farm.harnesses.agents.install import add_packages, folder_of, install_once
from rollout_farm.harnesses.agents.packages import Packages
from rollout_farm.runtimes.base import Runtime, Sandbox
from rollout_farm.settings import ConfigPath


def _exact(version: str) -> str:
    if not re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9][0-9A-Za-z.+-]*", version):
        raise ValueError(f"name one release in full, such as '1.2.3', not {version!r:.60}; or leave it out for ours")
    return version


Version = Annotated[str, AfterValidator(_exact)]
"""Exact, since nodes that install on different days must get the same program."""


class PackagedAgent(ExternalAgent):
    version: Version
    """The exact release to install. Only the default is pinned in all its dependencies."""
    path: ConfigPath | None = None
    """A folder that holds the program, on every node. Nothing is installed then."""
    disabled_tools: tuple[str, ...] = ()
    """The model is not offered these tools, which go by the agent's own names. Unknown names are ignored, except by
    Codex.
    """
    system_prompt_mode: Literal["append", "replace"] = "append"
    """With "append" a taskset's system prompt follows the agent's own, and with "replace" it takes its place."""
    idle_timeout: PositiveFloat = 3600
    """The agent waits this many seconds for a silent model or tool server. Keep it above 5, the seconds between the
    proxy's heartbeats.
    """
    config: dict[str, Any] = Field(default_factory=dict)
    """These settings, in the agent's own format, are laid over ours."""

    lowest: ClassVar[str] = "0.0.0"
    """The oldest release that has been seen to honour all that `launch` asks of it."""
    needs: ClassVar[tuple[str, ...]] = ()
    """Programs that the image must have, unless they are installed beside the agent."""

    @property
    @abstractmethod
    def packages(self) -> Packages: ...

    @abstractmethod
    def self_test(self) -> Sequence[str]:
        """A quick command that succeeds where the program can run."""

    @property
    def folder(self) -> Path:
        return self.path.resolve() if self.path else folder_of(self.packages)

    def is_before(self, version: str) -> bool:
        """A pre-release, such as 1.2.0-alpha.1, comes before its release."""
        return _order(self.version) < _order(version)

    def find(self, *patterns: str) -> str:
        """The first file of the installed folder that one of `patterns` matches."""
        for pattern in patterns:
            for match in sorted(self.folder.glob(pattern)):
                if match.is_file():
                    return str(match)
        raise ConfigError(f"harness {self.label!r}: {self.folder} holds none of {', '.join(patterns)}")

    def check(self, runtime: Runtime, has_tools: bool) -> None:
        if self.is_before(self.lowest):
            raise ConfigError(
                f"harness {self.label!r}: version {self.version} is too old for the settings that we give it: "
                f"use {self.lowest} or later, or run it your own way with the `command` harness"
            )
        for key in self._refused:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ConfigError(f"harness {self.label!r} does not support {key}: remove that key")
        self.check_folders("path", self.path)
        self.check_folders("skills", *self.skills)

    async def install(self) -> tuple[Path, ...]:
        if self.path is None:
            unlisted = self.version != type(self).model_fields["version"].default
            fill = partial(add_packages, packages=self.packages, resolve=unlisted)
            await asyncio.to_thread(install_once, self.folder, fill)
        self.self_test()  # Finds the program, or says that the folder lacks it.
        return (self.folder, *await super().install())

    async def probe(self, sandbox: Sandbox) -> None:
        refusal = f"harness {self.label!r} cannot run in this image"
        result = await sandbox.exec(self.self_test(), timeout=120)
        if result.exit_code != 0:
            if (await sandbox.exec("ls /lib/ld-musl-*", timeout=120)).exit_code == 0:
                raise ConfigError(f"{refusal}: it is built for glibc, and the image has musl (as Alpine does)")
            output = (result.stderr or result.stdout).strip()[-500:]
            raise ConfigError(f"{refusal}: {self.self_test()[0]} exited with status {result.exit_code}: {output}")
        script = 'for name; do command -v "$name" >/dev/null || echo "$name"; done'
        wanted = [name for name in self.needs if not (self.folder / "bin" / name).exists()]
        if missing := (await sandbox.exec(["sh", "-c", script, "sh", *wanted], timeout=120)).stdout.split():
            raise ConfigError(f"{refusal}: it needs {' and '.join(missing)}; add that to the image")

    @property
    def idle_ms(self) -> int:
        # JavaScript's timers fire at once when set beyond this.
        return min(int(self.idle_timeout * 1000), 2**31 - 1)


def _order(version: str) -> tuple[int, ...]:
    *numbers, rest = re.split(r"^(\d+)\.(\d+)\.(\d+)", version)[1:]
    return (*map(int, numbers), not rest or rest.startswith(("+", ".post")))


def merged_config(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`under` with the values of `over`, table by table, and without Nones, which TOML cannot say."""
    merged = {}
    for key, value in {**under, **over}.items():
        if isinstance(value, Mapping):
            below = under.get(key)
            merged[key] = merged_config(below if isinstance(below, Mapping) else {}, value)
        elif value is not None:
            merged[key] = value
    return merged
