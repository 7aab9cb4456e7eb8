"""A world's files, and the running of its code, which is never imported on a node."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rollout_farm.errors import ConfigError, Failure, Unexplained
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.text_files import read_text
from rollout_farm.trace.messages import Tool

_FORMAT = 1
_SECONDS = 60
_LARGEST_ANSWER = 16 << 20
_NOT_FOUND = (126, 127)
_PLAY = Path(__file__).with_name("play.py.txt")


class Broken(Unexplained):
    """The world's code did not load, hung, or ended its process."""


class Played(msgspec.Struct, frozen=True):
    results: list[str]
    errors: int
    """How many calls raised."""
    state: dict[str, Any]


class _Manifest(msgspec.Struct, frozen=True):
    format: int
    tools: tuple[Tool, ...]


def write_world(folder: Path, code: str, tools: Sequence[dict[str, Any]]) -> None:
    (folder / "backend.py").write_bytes(code.encode(errors="replace"))
    (folder / "world.json").write_text(json.dumps({"format": _FORMAT, "tools": tools}, indent=2) + "\n")


def read_world(folder: Path) -> tuple[str, tuple[Tool, ...]]:
    try:
        manifest = msgspec.json.decode((folder / "world.json").read_bytes(), type=_Manifest)
        code = read_text(folder / "backend.py")
    except (OSError, ValueError) as error:
        raise ConfigError(f"{folder} is not a world, with a world.json and a backend.py: {error}") from None
    if manifest.format > _FORMAT:
        raise ConfigError(f"{folder} has format {manifest.format}, and this rollout-farm reads up to {_FORMAT}")
    return code, manifest.tools


@dataclass(frozen=True, slots=True)
class Backend:
    sandbox: Sandbox
    code: str

    async def start(self) -> dict[str, Any]:
        """The code's own `STATE`."""
        return (await self.play(None, [])).state

    async def play(self, state: dict[str, Any] | None, calls: Sequence[tuple[str, dict[str, Any]]]) -> Played:
        order = json.dumps({"code": self.code, "state": state, "calls": calls}).encode()
        result = await self.sandbox.exec(
            ["python3", "-s", "-c", _PLAY.read_text()],
            stdin=order,
            env={"PYTHONHASHSEED": "0"},
            timeout=_SECONDS,
            max_output=_LARGEST_ANSWER,
        )
        if result.exit_code != 0 and (outside := (await self.sandbox.evidence()).outside):
            raise Failure("environment", f"the world's sandbox failed: {outside}")
        if result.timed_out:
            raise Broken("environment", f"the world's code did not finish in {_SECONDS} seconds")
        if result.exit_code in _NOT_FOUND and not calls:
            raise Failure("environment", f"a world's image needs python3: {result.stderr[-300:]}", retry=False)
        try:
            played = msgspec.json.decode(result.stdout, type=Played)
            if len(played.results) != len(calls):
                raise ValueError("it has another number of results")
        except (ValueError, RecursionError) as error:
            raise Broken("environment", f"the world's code failed: {result.stderr.strip()[-500:] or error}") from None
        return played
