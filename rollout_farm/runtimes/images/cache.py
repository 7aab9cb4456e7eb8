"""Keeps a node's images within a budget, by removing those that were used longest ago.

Whoever uses an image, or is about to, holds a shared lock on a file for it, and removing it takes that lock
exclusively. So this is safe across workers and runs, and a killed worker holds nothing. The file's time is that of the
last use.
"""

import asyncio
import fcntl
import os
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import xxhash

from rollout_farm.settings import cache_folder

_REMOVAL_POLL, _ROOM_POLL = 0.05, 2


class Store(Protocol):
    """The images of one kind that the farm has put on this node, by key."""

    def sizes(self) -> dict[str, int]:
        """In bytes."""

    def folder(self) -> Path:
        """One that is on their disk."""

    def remove(self, key: str) -> bool:
        """False if it has to stay."""


def make_room(store: Store, budget_gb: float | None, for_another: bool = False) -> bool:
    """Says whether the images now fit, with one more of the usual size if `for_another`."""
    with _lock_file("eviction") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (sizes := store.sizes()):
            return True
        total = sum(sizes.values())
        budget = (total + shutil.disk_usage(store.folder()).free) / 2 if budget_gb is None else budget_gb * 2**30
        excess = total + for_another * total / len(sizes) - budget
        for key in sorted(sizes, key=_last_use) if excess > 0 else ():
            with if_unused(key) as is_unused:
                if is_unused and store.remove(key) and (excess := excess - sizes[key]) <= 0:
                    break
        return excess <= 0


@asynccontextmanager
async def turn_to_fetch(store: Store, budget_gb: float | None, ahead: asyncio.Semaphore | None) -> AsyncIterator[None]:
    """An image that is needed now is fetched whatever the budget. One `ahead` of need waits its turn, and for room."""
    if ahead is None:
        yield
        return
    async with ahead:
        while not await asyncio.to_thread(make_room, store, budget_gb, True):  # noqa: ASYNC110
            await asyncio.sleep(_ROOM_POLL)
        yield


@contextmanager
def room_for_one(store: Store, budget_gb: float | None) -> Iterator[None]:
    """Around a fetch, whose size is known only afterwards."""
    make_room(store, budget_gb, for_another=True)
    yield
    make_room(store, budget_gb)


@asynccontextmanager
async def kept(key: str) -> AsyncIterator[None]:
    """Inside it, nobody removes the image. It need not be there yet."""
    with _lock_file(key) as file:
        while not _try_lock(file, fcntl.LOCK_SH):  # noqa: ASYNC110
            await asyncio.sleep(_REMOVAL_POLL)
        try:
            yield
        finally:
            os.utime(file, ns=(time.time_ns(),) * 2)  # The file system's own clock is too coarse.


@contextmanager
def kept_blocking(key: str) -> Iterator[None]:
    with _lock_file(key) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


@contextmanager
def if_unused(key: str) -> Iterator[bool]:
    """If it gives true, nobody can begin to use the image inside it."""
    with _lock_file(key) as file:
        yield _try_lock(file, fcntl.LOCK_EX)


def _try_lock(file: int, kind: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, kind | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def _lock_file(key: str) -> Iterator[int]:
    file = os.open(_path(key), os.O_CREAT | os.O_RDWR, 0o600)
    try:
        yield file
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile would keep the lock.
        os.close(file)


def _last_use(key: str) -> int:
    with suppress(FileNotFoundError):
        return _path(key).stat().st_mtime_ns
    return 0


def _path(key: str) -> Path:
    return cache_folder("locks") / f"{xxhash.xxh3_128_hexdigest(key.encode())}.use"
