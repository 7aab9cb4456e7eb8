"""Holds a sandbox's commands to its CPU, memory and pid limits, with cgroups of version 1 or 2.

A sandbox's files are in memory and count against its group, as files on a disk would not. So the kernel's limit has
room for a full disk, and a watcher holds the processes themselves to `memory_mb`.
"""

import asyncio
import errno
import os
import signal
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rollout_farm.errors import Failure, describe
from rollout_farm.runtimes import leases
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.spec import SandboxSpec

CONTROLLERS = {"cpus": "cpu", "memory_mb": "memory", "pids": "pids"}
CPU_PERIOD = 100_000
_PREFIX = "rollout-farm."
_FASTEST_GROWTH = 4 << 30
"""Bytes a second. The watcher looks again before a sandbox could reach its limit at this rate."""
_LEAST_PAUSE, _REMOVAL_SECONDS = 0.05, 60


@dataclass(frozen=True, slots=True)
class Group:
    folder: Path
    version: int


@cache
def find_parents(process: Path = Path("/proc/self")) -> dict[str, Group]:
    """For each limit that this node can enforce, the group in which to make those of sandboxes."""
    try:
        memberships = [line.split(":", 2)[1:] for line in (process / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (process / "mountinfo").read_text().splitlines()]
    except OSError:
        return {}
    own = {name: Path(path) for names, path in memberships for name in names.split(",")}
    parents = {}
    for key, controller in CONTROLLERS.items():
        for _, _, _, root, mount, *_, kind, _, options in mounts:
            is_ours = kind == "cgroup" and controller in options.split(",") if controller in own else kind == "cgroup2"
            with suppress(KeyError, ValueError, OSError):
                if is_ours:
                    folder = Path(mount) / own[controller if kind == "cgroup" else ""].relative_to(root)
                    parent = folder if kind == "cgroup" else _nearest_parent(folder, Path(mount), controller)
                    if parent and os.access(parent, os.W_OK):
                        parents[key] = Group(parent, 1 if kind == "cgroup" else 2)
    # In version 2 a process has one group. The highest parent has all the controllers that those below it have.
    unified = sorted((group for group in parents.values() if group.version == 2), key=lambda group: group.folder)
    return {key: unified[0] if group.version == 2 else group for key, group in parents.items()}


def _nearest_parent(own: Path, mount: Path, controller: str) -> Path | None:
    """In version 2 a group with processes has no limited children. We go above it, but never past a limit."""
    for folder in (each for each in (own, *own.parents) if each.is_relative_to(mount)):
        if controller in (folder / "cgroup.subtree_control").read_text().split():
            return folder
        limits = [folder / name for name in ("cpu.max", "memory.max", "memory.high")]
        if any(limit.exists() and not limit.read_text().startswith("max") for limit in limits):
            break
    return None


@asynccontextmanager
async def limited(spec: SandboxSpec, files_mb: int) -> AsyncIterator[list[str]]:
    """Gives the files to which a command writes 0 to come under those limits of `spec` that this node can enforce."""
    name, stack = f"{_PREFIX}{leases.maker()}.{uuid.uuid4().hex[:12]}", AsyncExitStack()
    groups = {
        key: Group(parent.folder / name, parent.version) for key, parent in find_parents().items() if getattr(spec, key)
    }
    try:
        try:
            for group in set(groups.values()):
                stack.push_async_callback(_remove_when_empty, group.folder)
                # A level down, since a command in a user namespace can mount its own group and change its settings.
                (group.folder / "commands").mkdir(parents=True)
            for key, group in groups.items():
                _set(group, key, getattr(spec, key) + (files_mb if key == "memory_mb" else 0))
        except OSError as error:
            raise Failure("sandbox", f"cannot make the sandbox's cgroup: {describe(error)}") from error
        if spec.memory_mb and "memory_mb" in groups:
            stack.callback(asyncio.create_task(_watch_memory(groups["memory_mb"], spec.memory_mb << 20)).cancel)
        # Moving one thread, as `tasks` does, takes no lock on the whole node.
        yield [str(g.folder / "commands" / ("tasks" if g.version == 1 else "cgroup.procs")) for g in {*groups.values()}]
    finally:
        await finish(stack.aclose())


def remove_orphans() -> None:
    """The empty groups that killed workers left."""
    for parent in set(find_parents().values()):
        for folder in parent.folder.glob(f"{_PREFIX}*"):
            if leases.is_dead(folder.name.split(".")[1]):
                with suppress(OSError):
                    _remove(folder)


def _set(group: Group, key: str, limit: float) -> None:
    quota = max(1000, round(limit * CPU_PERIOD))
    name, value = {
        "cpus": ("cpu.cfs_quota_us", quota) if group.version == 1 else ("cpu.max", f"{quota} {CPU_PERIOD}"),
        "memory_mb": ("memory.limit_in_bytes" if group.version == 1 else "memory.max", int(limit) << 20),
        "pids": ("pids.max", limit),
    }[key]
    try:
        (group.folder / name).write_text(str(value))
    except OSError as error:
        if error.errno != errno.EINVAL:  # It is above the worker's own limit or the kernel's, which then holds.
            raise


async def _watch_memory(group: Group, limit: int) -> None:
    used = 0
    while True:
        await asyncio.sleep(max(_LEAST_PAUSE, (limit - used) / _FASTEST_GROWTH))
        with suppress(OSError, ValueError):
            counts = dict(map(str.split, (group.folder / "memory.stat").read_text().splitlines()))
            if (used := int(counts["total_rss" if group.version == 1 else "anon"])) > limit:
                listed = (path.read_text().split() for path in group.folder.rglob("cgroup.procs"))
                await _kill_largest(int(pid) for pids in listed for pid in pids)


async def _kill_largest(pids: Iterable[int]) -> None:
    """Returns when it has ended, since its memory counts until then."""
    loop, ended, victim = asyncio.get_running_loop(), asyncio.Event(), os.pidfd_open(max(pids, key=_resident_pages))
    try:
        signal.pidfd_send_signal(victim, signal.SIGKILL)
        loop.add_reader(victim, ended.set)
        await ended.wait()
    finally:
        loop.remove_reader(victim)
        os.close(victim)


def _resident_pages(pid: int) -> int:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return 0


async def _remove_when_empty(folder: Path) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_REMOVAL_SECONDS):
            while folder.exists():
                with suppress(OSError):
                    _remove(folder)
                    return
                await asyncio.sleep(_LEAST_PAUSE)


def _remove(folder: Path) -> None:
    for path, _, _ in os.walk(folder, topdown=False):
        Path(path).rmdir()
