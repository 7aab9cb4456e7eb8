"""The thread on which one attempt's plain hooks run, so that they can share such things as an SQLite connection."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from rollout_farm.errors import describe

_Queue = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Overdue(Exception):
    """A hook has passed its time limit. A TimeoutError may be the hook's own."""


class HookThread:
    """It starts at its first call. It is a daemon and in no pool, so one that hangs holds up nothing, not even exit."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        """Callers take turns with it, so that a call's time limit need not cover its wait."""
        self._queue: _Queue | None = None
        self._latest: Future[Any] | None = None
        self._closed = False

    @property
    def started(self) -> bool:
        return self._queue is not None

    async def run(self, function: Callable[[], Any]) -> Any:
        """While a call that timed out still occupies the thread, each later call gets a thread of its own."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        if self._closed or (self._latest and not self._latest.done()):
            threading.Thread(target=settle, args=(function, future), name="spare hooks", daemon=True).start()
        else:
            if self._queue is None:
                queue = _Queue()
                threading.Thread(target=_serve, args=(queue,), name="hooks", daemon=True).start()
                self._queue = queue
            self._latest = future
            self._queue.put((function, future))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._closed = True
        if self._queue:
            self._queue.put(None)


def _serve(queue: _Queue) -> None:
    while call := queue.get():
        settle(*call)


def settle(function: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        # asyncio cannot carry StopIteration in a future, and would let SystemExit end the loop.
        carried = error
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            carried = RuntimeError(describe(error))
            carried.__cause__ = error
        future.set_exception(carried)
