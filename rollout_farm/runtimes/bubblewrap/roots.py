"""Finds an image's root folder, unpacking it into this node's cache the first time."""

import asyncio
import json
import shutil
import tarfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rollout_farm.errors import BadImage, ConfigError, Failure, describe
from rollout_farm.runtimes.bubblewrap.layers import unpack_image
from rollout_farm.runtimes.bubblewrap.pulls import pull_archive
from rollout_farm.runtimes.bubblewrap.runtime import ARCHIVE, FOLDER
from rollout_farm.runtimes.bubblewrap.unpacked import FORMAT, UnpackedImages, folder_for
from rollout_farm.runtimes.docker.builds import obtain
from rollout_farm.runtimes.docker.engine import Engine
from rollout_farm.runtimes.docker.images import Build, Image
from rollout_farm.runtimes.images import cache
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.once import once
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.settings import cache_folder

Fetch = Callable[[Path], Path]
"""Given a scratch folder, returns the path of the image's archive."""

_MOST_REMEMBERED = 1024
_remembered: dict[tuple[str, str, str], tuple[Path, Image]] = {}


@asynccontextmanager
async def find_root(
    spec: SandboxSpec, run: str, runtime: IsolatedRuntime, ahead: asyncio.Semaphore | None = None
) -> AsyncIterator[tuple[Path, Image]]:
    """The folder stays until the context ends.

    A worker asks the engine about a name once in a run, since asking takes as long as making the sandbox.
    """
    engine = Engine(runtime.host)
    key = (spec.image or "", engine.host, run)
    async with AsyncExitStack() as stack:
        if found := _remembered.get(key):
            await stack.enter_async_context(cache.kept(found[0].parent.name))
        if found is None or not found[0].is_dir():
            found = await _Search(engine, run, runtime, ahead, stack).look_up(spec)
            if spec.image and not spec.image.startswith((FOLDER, ARCHIVE)):
                _remembered[key] = found
            if len(_remembered) > _MOST_REMEMBERED:
                del _remembered[next(iter(_remembered))]
        yield found


@dataclass(frozen=True, slots=True)
class _Search:
    engine: Engine
    run: str
    runtime: IsolatedRuntime
    ahead: asyncio.Semaphore | None
    stack: AsyncExitStack
    """What is found stays until this closes."""

    async def look_up(self, spec: SandboxSpec) -> tuple[Path, Image]:
        name, engine, runtime = spec.image or str(spec.build), self.engine, self.runtime
        if name.startswith((FOLDER, ARCHIVE)):
            path = Path(name.partition(":")[2])
            if not (path.is_dir() if name.startswith(FOLDER) else path.is_file()):
                raise Failure("image", f"{name} is not on this node", retry=False)
            if name.startswith(FOLDER):
                return path, Image.of(name, {})
            return await self._unpacked(name, f"{path}:{path.stat().st_size}:{path.stat().st_mtime_ns}", lambda _: path)
        if not await _answers(engine):
            if spec.image is None:
                raise Failure("image", f"building {name} takes an engine; none is at {engine.host}", retry=False)
            return await self._unpacked(name, name, partial(pull_archive, name, runtime.registries))
        async with obtain(engine, spec.image or Build(Path(name)), self.run, runtime, spec, self.ahead) as image:
            return await self._unpacked(name, image.id, partial(_save, engine, image.id))

    async def _unpacked(self, name: str, key: str, fetch: Fetch) -> tuple[Path, Image]:
        def make() -> None:
            if not folder.is_dir():
                with cache.room_for_one(UnpackedImages(), budget):
                    _unpack(name, fetch, folder)

        folder, budget = folder_for(key), self.runtime.image_cache_gb
        await self.stack.enter_async_context(cache.kept(folder.name))
        if not folder.is_dir():
            async with cache.turn_to_fetch(UnpackedImages(), budget, self.ahead):
                await once(str(folder), self.run, make)
        return folder / "root", Image.of(key, json.loads((folder / "image.json").read_text())["config"])


async def _answers(engine: Engine) -> bool:
    try:
        await engine.probe()
    except ConfigError:
        return False
    return True


def _unpack(name: str, fetch: Fetch, folder: Path) -> None:
    partial_folder = folder.with_suffix(".partial")
    with cache.kept_blocking(partial_folder.name):
        shutil.rmtree(partial_folder, ignore_errors=True)
        try:
            (partial_folder / "scratch").mkdir(parents=True)
            partial_folder.chmod(0o700)
            (bases := cache_folder("bases")).chmod(0o700)
            config = unpack_image(fetch(partial_folder / "scratch"), partial_folder / "root", bases)
            (partial_folder / "image.json").write_text(json.dumps({"format": FORMAT, "config": config}))
            shutil.rmtree(partial_folder / "scratch")
            partial_folder.rename(folder)
        except OSError as error:
            raise Failure("image", f"cannot unpack {name}: {describe(error)}") from error
        except (EOFError, LookupError, ValueError, tarfile.TarError) as error:
            raise BadImage("image", f"cannot unpack {name}: {describe(error)}", retry=False) from error
        finally:
            shutil.rmtree(partial_folder, ignore_errors=True)


def _save(engine: Engine, image: str, scratch: Path) -> Path:
    with engine.client() as client, (scratch / "image.tar").open("wb") as archive:
        archive.writelines(client.get_image(image))
    return scratch / "image.tar"
