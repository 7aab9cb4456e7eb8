"""The unpacked images in the cache folder. Each is a folder in `roots/`, and shares files with those in `bases/`."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import xxhash

from rollout_farm.runtimes.bubblewrap.layers import BASES_USED
from rollout_farm.runtimes.images.cache import if_unused
from rollout_farm.settings import cache_folder

FORMAT = 2


def folder_for(key: str) -> Path:
    return cache_folder("roots") / f"v{FORMAT}-{xxhash.xxh3_128_hexdigest(key.encode())}"


class UnpackedImages:
    """A `Store` whose keys are the folders' names."""

    def __init__(self) -> None:
        self._roots, self._bases = cache_folder("roots"), cache_folder("bases")

    def sizes(self) -> dict[str, int]:
        for folder in list(self._roots.glob("*.*")):
            with if_unused(folder.name) as is_unused:
                if is_unused:  # A worker was killed while it made or removed this.
                    shutil.rmtree(folder, ignore_errors=True)
        return {folder.name: _size(folder) for folder in self._roots.iterdir() if not folder.suffix}

    def folder(self) -> Path:
        return self._roots

    def remove(self, key: str) -> bool:
        self._discard(self._roots / key)
        needed: set[str] = set()
        for folder in list(self._roots.iterdir()):
            with suppress(OSError):
                needed.update((folder / BASES_USED).read_text().split())
        for base in list(self._bases.iterdir()):
            with if_unused(base.name) as is_unused:
                if is_unused and base.name not in needed:
                    self._discard(base)
        return not (self._roots / key).exists()

    def _discard(self, folder: Path) -> None:
        """Renamed first, so that half of it is never taken for the whole."""
        with suppress(OSError):
            shutil.rmtree(folder.rename(self._roots / f"{folder.name}.removed"), ignore_errors=True)


def _size(folder: Path) -> int:
    """It is measured once."""
    with suppress(FileNotFoundError, ValueError):
        return int((folder / "size").read_text())
    paths = (f"{parent}/{name}" for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    size = 512 * sum({status.st_ino: status.st_blocks for status in map(os.lstat, paths)}.values())
    with suppress(OSError):  # The disk may be full.
        (folder / "size").write_text(str(size))
    return size
