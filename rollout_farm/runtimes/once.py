"""Slow work on an image, done once on a node however many rollouts and workers want it."""

import asyncio
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from rollout_farm.errors import BadImage, Failure
from rollout_farm.runtimes import leases
from rollout_farm.settings import cache_folder

FORMAT = 2
LOCK_TIMEOUT = 4 * 3600

_threads = ThreadPoolExecutor(8, "images")
_under_way: dict[tuple[str, str], Future[None]] = {}


async def once(key: str, run: str, make: Callable[[], None]) -> None:
    """Call `make`, which must first look whether its work is done, under the node's lock for `key`.

    A failure that no retry would mend is remembered for this run, for as long as the worker that met it lives.
    Cancellation leaves the work running, for the others that wait.
    """
    future = _under_way.get((key, run))
    if future is None or future.done():
        future = _under_way[key, run] = _threads.submit(once_blocking, key, run, make)
        future.add_done_callback(lambda _: _under_way.pop((key, run), None))
    waiter = asyncio.wrap_future(future)
    waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.shield(waiter)


def once_blocking(key: str, run: str, make: Callable[[], None]) -> None:
    """For work that is already inside `once`, and must not wait for one of its threads."""
    name = cache_folder("locks") / xxhash.xxh3_128_hexdigest(key.encode())
    record = name.with_suffix(".failed")
    with _lock(name, key):
        with suppress(OSError, ValueError, KeyError):
            past = json.loads(record.read_text())
            if past["format"] == FORMAT and past["run"] == run and not leases.is_dead(past["maker"]):
                raise (BadImage if past["is_bad"] else Failure)(past["component"], past["message"], retry=False)
        try:
            make()
        except Failure as failure:
            if not failure.retry:
                fields = {"format": FORMAT, "run": run, "maker": leases.maker(), "message": failure.message}
                fields |= {"component": failure.component, "is_bad": isinstance(failure, BadImage)}
                record.write_text(json.dumps(fields))
            raise
        record.unlink(missing_ok=True)


@contextmanager
def _lock(name: Path, key: str) -> Iterator[None]:
    try:
        with FileLock(os.fspath(name) + ".lock", timeout=LOCK_TIMEOUT):
            yield
    except Timeout:
        raise Failure("image", f"another worker has been preparing {key} for {LOCK_TIMEOUT} s") from None
