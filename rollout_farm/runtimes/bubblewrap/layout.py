"""A sandbox's file system. All that the sandbox can write to lies in one tmpfs of a fixed size, its *scratch*."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from rollout_farm.runtimes.container import HOSTNAME
from rollout_farm.settings import cache_folder

_USUAL_MB = 10240
_FILES_PER_MB = 256
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Layout:
    """What to make in the scratch, by relative names, and the options with which bwrap then puts it together."""

    def __init__(self, disk_mb: int | None) -> None:
        self.size_mb = min(disk_mb, _memory_mb() // 2) if disk_mb else min(_USUAL_MB, _memory_mb() // 8)
        self.scratch = cache_folder("scratch").absolute()  # Stays empty on the node: each sandbox mounts its own.
        self.folders: dict[str, int] = {}
        self.files: dict[str, str] = {}
        self.overlays: dict[str, str] = {}
        self.options: list[str] = []

    @property
    def tmpfs_options(self) -> str:
        # Empty files take memory too.
        return f"size={self.size_mb}m,nr_inodes={1024 + self.size_mb * _FILES_PER_MB},mode=755"

    @property
    def written(self) -> list[str]:
        """The names in the scratch that hold what the sandbox has written."""
        return [*self.folders, *self.files, *(f"{name}.upper" for name in self.overlays)]

    def overlay(self, source: Path, target: str) -> None:
        """Mount a folder of the node's so that writes to it are thrown away."""
        self.overlays[self._bind(target)] = str(source.absolute())

    def read_only(self, path: Path) -> None:
        self.options += ["--ro-bind", str(path), str(path)]

    def folder(self, target: str, mode: int = 0o755) -> str:
        """Mount an empty folder over whatever is at `target`. Returns its name in the scratch."""
        self.folders[name := self._bind(target)] = mode
        return name

    def file(self, target: str, text: str = "") -> None:
        self.files[self._bind(target)] = text

    def kernel_folders(self) -> None:
        self.options += ["--proc", "/proc", "--dev", "/dev"]
        self.folder("/dev/shm", 0o1777)
        self.options += ["--remount-ro", "/dev"]  # It is a tmpfs of no limit.
        self.file("/etc/hosts", f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n")

    def _bind(self, target: str) -> str:
        name = str(len(self.options))
        self.options += ["--bind", str(self.scratch / name), target]
        return name


def show_image(layout: Layout, root: Path, mounts: tuple[Path, ...]) -> None:
    layout.overlay(root, "/")
    layout.kernel_folders()
    for mount in mounts:
        layout.read_only(mount)


@cache
def _memory_mb() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) >> 20
