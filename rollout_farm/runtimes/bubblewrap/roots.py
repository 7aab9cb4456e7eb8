"""Finds an image's root folder, unpacking it into this node's cache the first time."""

import json
import shutil
import subprocess
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import xxhash

from rollout_farm.errors import ConfigError, Failure, describe
from rollout_farm.runtimes.bubblewrap.layers import unpack_image
from rollout_farm.runtimes.bubblewrap.runtime import ARCHIVE, FOLDER
from rollout_farm.runtimes.docker.builds import obtain
from rollout_farm.runtimes.docker.engine import Engine
from rollout_farm.runtimes.docker.images import PULL_TIMEOUT, Build, Image, pull_failure
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.once import once
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.settings import cache_folder

FORMAT = 2

Fetch = Callable[[Path], Path]
"""Given a scratch folder, returns the path of the image's archive."""

_MOST_REMEMBERED = 1024
_remembered: dict[tuple[str, str, str], tuple[Path, Image]] = {}


async def find_root(spec: SandboxSpec, engine: Engine, run: str, runtime: IsolatedRuntime) -> tuple[Path, Image]:
    """A worker asks the engine about a name once in a run, since asking takes as long as making the sandbox."""
    if spec.image is None or spec.image.startswith((FOLDER, ARCHIVE)):
        return await _look_up(spec, engine, run, runtime)
    key = (spec.image, engine.host, run)
    if (found := _remembered.get(key)) is None or not found[0].is_dir():
        found = _remembered[key] = await _look_up(spec, engine, run, runtime)
        if len(_remembered) > _MOST_REMEMBERED:
            del _remembered[next(iter(_remembered))]
    return found


async def _look_up(spec: SandboxSpec, engine: Engine, run: str, runtime: IsolatedRuntime) -> tuple[Path, Image]:
    name = spec.image or str(spec.build)
    if name.startswith((FOLDER, ARCHIVE)):
        path = Path(name.partition(":")[2])
        if not (path.is_dir() if name.startswith(FOLDER) else path.is_file()):
            raise Failure("image", f"{name} is not on this node", retry=False)
        if name.startswith(FOLDER):
            return path, Image.of(name, {})
        return await _unpacked(name, f"{path}:{path.stat().st_size}:{path.stat().st_mtime_ns}", run, lambda _: path)
    if not await _answers(engine):
        if spec.image is None:
            raise Failure("image", f"building {name} takes an engine; none is at {engine.host}", retry=False)
        return await _unpacked(name, name, run, partial(_pull, name))
    image = await obtain(engine, spec.image or Build(Path(name)), run, runtime, spec)
    return await _unpacked(name, image.id, run, partial(_save, engine, image.id))


async def _answers(engine: Engine) -> bool:
    try:
        await engine.probe()
    except ConfigError:
        return False
    return True


async def _unpacked(name: str, key: str, run: str, fetch: Fetch) -> tuple[Path, Image]:
    folder = cache_folder("roots") / f"v{FORMAT}-{xxhash.xxh3_128_hexdigest(key.encode())}"

    def make() -> None:
        if folder.is_dir():
            return
        partial_folder = folder.with_suffix(".partial")
        shutil.rmtree(partial_folder, ignore_errors=True)
        try:
            (partial_folder / "scratch").mkdir(parents=True)
            partial_folder.chmod(0o700)
            (bases := cache_folder("bases")).chmod(0o700)
            config = unpack_image(fetch(partial_folder / "scratch"), partial_folder / "root", bases)
            (partial_folder / "image.json").write_text(json.dumps({"format": FORMAT, "config": config}))
            shutil.rmtree(partial_folder / "scratch")
            partial_folder.rename(folder)
        except (OSError, EOFError, LookupError, ValueError, tarfile.TarError) as error:
            raise Failure("image", f"cannot unpack {name}: {describe(error)}", isinstance(error, OSError)) from error
        finally:
            shutil.rmtree(partial_folder, ignore_errors=True)

    if not folder.is_dir():
        await once(str(folder), run, make)
    return folder / "root", Image.of(key, json.loads((folder / "image.json").read_text())["config"])


def _save(engine: Engine, image: str, scratch: Path) -> Path:
    with engine.client() as client, (scratch / "image.tar").open("wb") as archive:
        archive.writelines(client.get_image(image))
    return scratch / "image.tar"


def _pull(name: str, scratch: Path) -> Path:
    archive = scratch / "image.tar"
    # Neither program assumes Docker Hub for a bare name, as task authors do.
    registry = name.partition("/")[0] if "/" in name else ""
    full = name if "." in registry or ":" in registry or registry == "localhost" else f"docker.io/{name}"
    if shutil.which("skopeo"):
        commands = [["skopeo", "copy", "--quiet", f"docker://{full}", f"docker-archive:{archive}"]]
    elif shutil.which("podman"):
        commands = [["podman", "pull", "--quiet", "--", full], ["podman", "save", "-o", str(archive), "--", full]]
    else:
        remedy = "install skopeo or podman, or map it to 'archive:FILE' or 'dir:FOLDER' in runtime.images"
        raise Failure("image", f"nothing on this node can pull {name}: {remedy}", retry=False)
    for command in commands:
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PULL_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise pull_failure(name, f"not done in {PULL_TIMEOUT} s") from None
        if done.returncode:
            raise pull_failure(name, done.stderr[-2000:].decode(errors="replace").strip())
    return archive
