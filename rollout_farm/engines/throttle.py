"""Lets fewer calls go at once while an engine answers with rate limits, and more again afterwards."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

HOLD_SECONDS = 1.0
"""How long a call that was turned away keeps its slot, or the next would follow it at once."""
_GROWTH = 0.25


class Throttle:
    """There is no limit until the first rate limit. Each halves it, and every four replies raise it by one."""

    def __init__(self) -> None:
        self.limit = math.inf
        self._active = 0
        self._halvings = 0
        self._queue: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int]:
        """Calls go in the order in which they came. Yields the ticket for `slow_down`."""
        if self._queue or self._active + 1 > self.limit:
            await self._wait()
        else:
            self._active += 1
        try:
            yield self._halvings
        finally:
            self._leave()

    @property
    def holding(self) -> bool:
        return bool(self._queue)

    def slow_down(self, ticket: int) -> None:
        # Calls that went out together are refused together, which counts once.
        if ticket == self._halvings:
            self._halvings += 1
            self.limit = max(1, min(self.limit, self._active) / 2)

    def speed_up(self) -> None:
        self.limit += _GROWTH

    async def _wait(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._queue.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._leave()
            raise

    def _leave(self) -> None:
        self._active -= 1
        while self._queue and self._active + 1 <= self.limit:
            if not (turn := self._queue.popleft()).cancelled():
                self._active += 1
                turn.set_result(None)
