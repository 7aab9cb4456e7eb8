"""An attempt's end of admission: its agents wait here until the driver gives them a replica."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from rollout_farm.errors import Failure
from rollout_farm.proxy.client import ProxyClient


class Slot:
    """The agents of one attempt share it. It is given back whenever none of them runs."""

    def __init__(self, proxy: ProxyClient, requested: bool, request: Callable[[bool], None]) -> None:
        """`request` says to the driver whether the slot is wanted."""
        self._proxy, self._requested, self._request = proxy, requested, request
        self._granted, self._closed = asyncio.Event(), False
        self._replica = ""
        self._holders: list[str] = []
        self._steered: dict[str, str] = {}
        self._moves: set[asyncio.Task[None]] = set()

    def grant(self, replica: str) -> None:
        """A second grant is a move. `replica` is empty where there is no choice."""
        if not self._requested:
            return  # A move that crossed the release.
        self._replica = replica
        for trace_id in self._holders if self._granted.is_set() else ():
            self._moves.add(move := asyncio.create_task(self._move(trace_id)))
            move.add_done_callback(self._moves.discard)
        self._granted.set()

    def close(self) -> None:
        """The driver is about to forget the attempt. A user's task may outlive it, as after `asyncio.gather` raises."""
        self._closed, self._request = True, lambda _: None
        self._granted.set()

    @asynccontextmanager
    async def held(self, trace_id: str) -> AsyncIterator[None]:
        self._holders.append(trace_id)
        try:
            if not self._requested:
                self._requested = True
                self._request(True)
            if not self._closed:
                await self._granted.wait()
            if self._closed:
                raise Failure("worker", "the attempt has ended")
            await self._steer(trace_id)
            yield
        finally:
            self._holders.remove(trace_id)
            if not self._holders:
                self._requested = False
                self._granted.clear()
                self._request(False)

    async def _steer(self, trace_id: str) -> None:
        if self._replica and self._steered.get(trace_id) != self._replica:
            self._steered[trace_id] = self._replica
            await self._proxy.steer(trace_id, self._replica)

    async def _move(self, trace_id: str) -> None:
        with suppress(Failure):  # The trace has been sealed, or its agent will meet the same fault.
            await self._steer(trace_id)
