"""Spaces out the creations of all the workers on a node, since the services limit their rate."""

import asyncio
import fcntl
import os
import struct
import time
from weakref import WeakKeyDictionary

from rollout_farm.settings import cache_folder

_TIME = struct.Struct("d")
_queues: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


async def take_turn(service: str, per_second: float) -> None:
    """Wait until a sandbox may be created. Nothing is booked ahead, so a cancelled wait delays nobody."""
    async with _queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        while pause := _claim(service, 1 / per_second):  # noqa: ASYNC110
            await asyncio.sleep(pause)


def _claim(service: str, gap: float) -> float:
    """0 if the turn is ours, or else the time until the next."""
    fd = os.open(cache_folder("locks") / f"{service}.pace", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (last,) = _TIME.unpack(os.pread(fd, _TIME.size, 0).ljust(_TIME.size, b"\0"))
        now = time.time()
        if 0 <= now - last < gap:
            return float(gap - (now - last))
        os.pwrite(fd, _TIME.pack(now), 0)
        return 0
    except BlockingIOError:
        return gap
    finally:
        os.close(fd)
