"""Holds a sandbox to its disk limit on a file system that has no quotas.

A sandbox has grown by no more than the free space has fallen. So we read the free space, which is one system call,
and measure the sandbox only when the falls add up to the room that it had left.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from rollout_farm.errors import Failure
from rollout_farm.runtimes.channels import Child
from rollout_farm.runtimes.output import Output

INTERVAL = 0.25
BLIND_INTERVAL = 15
"""Seconds between measurements where the free space cannot be read."""
MEASURE_TIMEOUT = 300
FILE_SIZE = 4096
"""What a file counts for at least, since a disk can also run out of inodes."""
NEARLY_FULL = 64 << 20


class DiskWatch:
    """`folder` is on the sandbox's disk, `measure` gives the bytes that it holds, and `stop` ends its writing.

    If it is a `guess` that `folder` is on that disk, the sandbox is also measured every `BLIND_INTERVAL`.
    """

    def __init__(
        self,
        limit_mb: int | None,
        folder: Path | None,
        measure: Callable[[], Awaitable[int]],
        stop: Callable[[], Awaitable[None]],
        guess: bool = False,
    ) -> None:
        self.over_limit: str | None = None
        self.outside: str | None = None
        """Set for good if the disk filled up while this sandbox was within its limit."""
        self._limit = limit_mb << 20 if limit_mb else float("inf")
        self._folder, self._measure, self._stop, self._guess = folder, measure, stop, guess
        self._free: tuple[int, int] | None = None
        self._was_full = False
        self._most_held = 0
        self._measured_at = time.monotonic()
        self._lock = asyncio.Lock()
        self.sample()
        self._task = asyncio.create_task(self._watch())

    def sample(self) -> None:
        """Also called when a command ends, since a disk may be full for less than `INTERVAL`."""
        if self._folder is None:
            return
        with suppress(OSError):
            disk = os.statvfs(self._folder)
            before, self._free = self._free, (disk.f_bfree * disk.f_frsize, disk.f_ffree * FILE_SIZE)
            if before:
                self._most_held += max(0, before[0] - self._free[0], before[1] - self._free[1])
            self._was_full |= disk.f_bavail * disk.f_frsize < min(NEARLY_FULL, disk.f_blocks * disk.f_frsize // 50)
            self._was_full |= disk.f_files > 0 and disk.f_favail < 16

    async def check(self) -> None:
        """Bring `over_limit` and `outside` up to date."""
        async with self._lock:
            self.sample()
            is_due = (self._guess or self._free is None) and time.monotonic() - self._measured_at > BLIND_INTERVAL
            was_full, unmeasured = self._was_full and not self.outside, self._most_held
            if self.over_limit or not (is_due or was_full or unmeasured > self._limit):
                return
            held, self._measured_at = min(unmeasured, self._limit), time.monotonic()
            with suppress(Failure, OSError):  # Then it is tried again soon.
                held = await self._measure()
            # One that sits just under its limit is not measured again for every small write of its neighbours'.
            self._most_held += int(min(held, self._limit * 0.99)) - unmeasured
            if held > self._limit:
                self.over_limit = f"it wrote more than its disk limit of {int(self._limit) >> 20} MB"
                self.outside = None
            elif was_full:
                self.outside = "the node's disk was full, though this sandbox was within its limit"

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _watch(self) -> None:
        while not self.over_limit:
            await asyncio.sleep(INTERVAL)
            await self.check()
        with suppress(Failure, OSError):
            await self._stop()


async def space_taken(folders: Sequence[Path]) -> int:
    """The bytes that folders take on the disk, so not the holes of sparse files."""
    return max(await _du("-k", folders) * 1024, await _du("--inodes", folders) * FILE_SIZE)


def deleted_but_open(proc: Path) -> int:
    """The bytes of files that only descriptors keep, among the processes in a sandbox's /proc."""
    sizes = {}
    for process in proc.glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    if not (file := link.stat()).st_nlink and not str(link.readlink()).startswith(("/memfd:", "/dev/")):
                        sizes[file.st_dev, file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())


async def _du(unit: str, folders: Sequence[Path]) -> int:
    # Its status is of no use: files come and go while it counts.
    child, output = Child(["du", "-sx", unit, "--", *map(str, folders)], {"PATH": os.defpath}), Output(1 << 16)
    try:
        async with asyncio.timeout(MEASURE_TIMEOUT):
            await child.pump(output.add, Output(0).add)
    finally:
        await child.kill()
    return sum(int(line.split()[0]) for line in output.text().splitlines())
