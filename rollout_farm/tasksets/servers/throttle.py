"""Bounds a process's calls to one server: half as many at once when it says 429, and more again as calls succeed."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from math import inf
from weakref import WeakValueDictionary


class Throttle:
    def __init__(self) -> None:
        self._limit, self._running, self._freed = inf, 0, asyncio.Event()

    @asynccontextmanager
    async def slot(self, waiting: Callable[[], AbstractContextManager[object]]) -> AsyncIterator[None]:
        while self._running >= self._limit:
            with waiting():
                await self._freed.wait()
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._freed.set()
            self._freed.clear()

    def narrow(self) -> None:
        self._limit = min(self._limit, max(1, self._running // 2))

    def widen(self) -> None:
        self._limit += 0.25


def throttle_of(url: str) -> Throttle:
    return _throttles.setdefault((asyncio.get_running_loop(), url), Throttle())


_throttles: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], Throttle] = WeakValueDictionary()
