"""Sets a run aside, so that another can begin at its `run.output`. Nothing is deleted."""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rollout_farm.errors import ConfigError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import read_manifest, write_manifest

MOVING_TO = "moving_to"
"""The key of run.json that says where the run was going, if a move in an object store has been interrupted."""
_MOVES_AT_ONCE = 32


async def set_aside(uri: str, config_folder: Path) -> str | None:
    """Gives the run's new place, or None if there was no run. A live run is refused."""
    output = RunFolder(uri)
    if (manifest := read_manifest(output)) is None:
        if output.list("commits"):
            raise ConfigError(f"{output.uri} is not a run (it has no run.json), so it is not moved; change run.output")
        return None
    if reason := _why_not(output, config_folder):
        raise _refusal(output, reason)
    above, _, name = output.uri.rpartition("/")
    new = manifest.pop(MOVING_TO, None) or _free_name(above, name)

    def move(files: list[str]) -> None:
        parent = RunFolder(above)
        with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
            list(pool.map(lambda file: parent.move(f"{name}/{file}", f"{new}/{file}"), files))

    async with Lease(output):
        if not output.local:
            write_manifest(RunFolder(f"{above}/{new}"), manifest)
            write_manifest(output, manifest | {MOVING_TO: new})
            await asyncio.to_thread(
                move, [file for file in output.list() if not file.startswith(("lease/", "run.json"))]
            )
    if output.local:
        try:
            output.local.rename(output.local.with_name(new))
        except OSError as error:
            raise _refusal(output, f"it cannot be renamed ({error.strerror})") from error
    else:
        move(output.list("lease"))
        output.delete("run.json")
    return f"{above}/{new}"


def _why_not(output: RunFolder, config_folder: Path) -> str:
    if not output.local and "/" not in output.uri.partition("://")[2]:
        return "it is a whole bucket"
    if output.local and any(place.resolve().is_relative_to(output.local) for place in (config_folder, Path.cwd())):
        return "it holds the config or the working folder"
    inner = next((file for file in output.list() if file.endswith("/run.json")), None)
    return f"it holds another run, {inner.removesuffix('/run.json')}" if inner else ""


def _free_name(above: str, name: str) -> str:
    first = f"{name}-old-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
    return next(each for each in names if not RunFolder(f"{above}/{each}").list())


def _refusal(output: RunFolder, reason: str) -> ConfigError:
    return ConfigError(f"{output.uri} cannot be set aside, as {reason}; give the new run another run.output")
