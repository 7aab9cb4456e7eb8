"""Publishes an Atropos trainer's checkpoints. Its protocol names their folder, but does not announce them."""

import logging
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from rollout_farm.errors import ConfigError
from rollout_farm.trainers.link import Link
from rollout_farm.trainers.waiting import waiting

_POLL_SECONDS = 2.0
# As Atropos's own trainer names them.
_NAME = re.compile(r"(?:adapter_)?step_(\d+)|final_(?:model|adapter)")
_log = logging.getLogger(__name__)


class CheckpointWatcher:
    """`version_of` gives the version of the weights that have been trained on so many batches, of `last` in all."""

    def __init__(self, link: Link, folder: Path, last: int, version_of: Callable[[int], int]) -> None:
        self._link, self._folder, self._last, self._version_of = link, folder, last, version_of
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._watch, daemon=True)
        self._version = 0
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join(_POLL_SECONDS)

    def newest(self) -> tuple[int, Path] | None:
        """The checkpoint with the most batches, and their number."""
        named = ((_NAME.fullmatch(each.name), each) for each in self._folder.glob("*"))
        return max(((int(name[1] or self._last), each) for name, each in named if name), default=None)

    def check(self) -> None:
        if self._error:
            raise self._error

    def wait_for(self, version: int) -> None:
        for _ in waiting(f"the trainer to save version {version} in {self._folder}", self._link.feed.timeout, 0.1):
            self.check()
            if self._version >= version:
                return

    def _watch(self) -> None:
        seen = offered = None
        try:
            while not self._stop.wait(_POLL_SECONDS):
                before, seen = seen, self._files()
                # Files that have stopped growing may be whole. The farm checks that, and they are offered again if not.
                if seen and seen == before and seen != offered:
                    offered = seen
                    self._offer(self._version_of(seen[0]), seen[1])
        except Exception as error:
            self._error = error

    def _files(self) -> tuple[int, Path, dict[str, int]] | None:
        try:
            newest = self.newest()
            return newest and (*newest, {file.name: file.stat().st_size for file in newest[1].iterdir()})
        except FileNotFoundError:
            return None

    def _offer(self, version: int, folder: Path) -> None:
        try:
            if version > self._version:
                self._link.publish(version, folder)
                self._version = version
        except ConfigError as error:
            _log.warning("%s", error)
