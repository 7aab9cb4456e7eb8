"""What a sandbox's containers hold on the engine's disk, and its limit."""

import asyncio
import json
import os
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from rollout_farm.errors import Failure
from rollout_farm.runtimes import disk
from rollout_farm.runtimes.container import ROOT
from rollout_farm.runtimes.docker.engine import Client, Engine
from rollout_farm.runtimes.docker.project import Project
from rollout_farm.runtimes.scripts.odd_files import odd_file

_quotas: dict[str, bool] = {}


async def quota(project: Project, image: str, limit_mb: int | None) -> dict[str, str]:
    """A container's `StorageOpt`, if the driver has quotas. It is a little wide, so that we see the limit passed."""

    def has_quotas(client: Client) -> bool:
        info = _info(project.engine.host)
        if info["Driver"] not in ("btrfs", "zfs") and "xfs" not in str(info["DriverStatus"]):
            return False
        try:  # Nothing else tells whether the file system was mounted with them.
            made = client.create_container_from_config(
                {"Image": image, "Entrypoint": ["true"], "Labels": project.labels, "HostConfig": {"StorageOpt": option}}
            )
        except OSError:
            return False
        client.remove_container(made, v=True)
        return True

    if not limit_mb:
        return {}
    option = {"size": f"{limit_mb + limit_mb // 10 + 1}M"}
    if project.engine.host not in _quotas:
        _quotas[project.engine.host] = await project.engine.call(has_quotas)
    return option if _quotas[project.engine.host] else {}


async def watch(project: Project, limit_mb: int | None) -> disk.DiskWatch:
    # The engine's folder may not be in our file system, but a container's root reports the disk beneath it.
    folder = project.process and project.process / "root"
    if guess := not (folder and os.access(folder, os.F_OK)):
        folder = Path((await project.engine.call(lambda _: _info(project.engine.host)))["DockerRootDir"])
    return disk.DiskWatch(limit_mb, folder, partial(_measure, project), partial(_stop, project), guess)


async def lost_in_commit(project: Project) -> str | None:
    """A file of the sandbox's that an image cannot hold as it is."""
    folders, _ = await _folders(project)
    if folders:
        try:
            return await asyncio.to_thread(odd_file, str(folders[0]), 0)
        except OSError as error:
            raise Failure("sandbox", f"cannot read the sandbox's layer: {error}") from error
    # The layer is out of our sight, so the whole image is walked, by a container that sees the sandbox's processes.
    beside = {"PidMode": f"container:{project.containers['main']}", "NetworkMode": "none"}
    output = await project.run_script("odd_files.py", ["/proc/1/root", str(project.began)], ROOT, beside)
    try:
        path: str | None = json.loads(output)
    except ValueError:
        raise Failure("sandbox", f"cannot read the sandbox's files: {output.strip()[-500:]}") from None
    return path


async def _folders(project: Project) -> tuple[list[Path], dict[str, str]]:
    """Those that hold its writes, first that of `main`, or none if we cannot read them. Then its volumes by name."""
    names = [project.containers["main"], *project.sidecars.values()]
    containers = await project.engine.call(lambda client: [client.inspect_container(name) for name in names])
    volumes = {mount["Name"]: mount["Source"] for each in containers for mount in each["Mounts"] if mount.get("Name")}
    layers = [((each.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir") for each in containers]
    with suppress(psutil.Error):
        if project.process and all(layers):
            # A container's parent is the engine's own process, and sees its folders.
            engine_root = f"/proc/{psutil.Process(int(project.process.name)).ppid()}/root"
            folders = [Path(f"{engine_root}{path}") for path in (*layers, *volumes.values())]
            if all(os.access(folder, os.R_OK) for folder in folders):
                return folders, volumes
    return [], volumes


async def _measure(project: Project) -> int:
    folders, volumes = await _folders(project)
    if folders and project.process:
        hidden = await asyncio.to_thread(disk.deleted_but_open, project.process / "root/proc")
        return hidden + await disk.space_taken(folders)

    def ask(client: Client) -> int:
        sizes = [each.get("SizeRw") for each in client.containers(all=True, size=True, filters={"name": project.name})]
        for volume in (client.df()["Volumes"] or ()) if volumes else ():
            sizes.append(volume["UsageData"]["Size"] if volume["Name"] in volumes else 0)
        return sum(size or 0 for size in sizes)

    return await project.engine.call(ask)


async def _stop(project: Project) -> None:
    for name in list(project.containers.values()):
        with suppress(Failure):
            await project.engine.call(partial(_kill, name))
    await asyncio.sleep(2 * disk.INTERVAL)  # If it has filled the disk, its neighbours must first see that.
    await project.remove()


def _kill(name: str, client: Client) -> None:
    client.kill(name)


@cache
def _info(host: str) -> Any:
    with Engine(host).client() as client:
        return client.info()
