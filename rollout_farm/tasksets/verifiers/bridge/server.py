"""Hosts one environment, with many episodes at once, until its owner hangs up."""

import asyncio
import functools
import itertools
import json
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollout_farm.process.rpc import Peer, streams_of

from . import calls
from .loading import load
from .messages import CODEC, Fault, Json

_PAGE_BYTES = 1 << 20


class _Server:
    def __init__(self, host: Any) -> None:
        self._host = host
        self._peer = Peer(CODEC, self._handle)
        self._listings: dict[str, Iterator[Json]] = {}
        self._episodes: dict[str, Any] = {}
        self._closing: set[asyncio.Task[Any]] = set()

    async def run(self, connection: socket.socket) -> None:
        await self._peer.run(streams_of(connection))
        # Our output may have lost its reader, and a `print` must not break the clean-up.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        with suppress(Exception):
            await asyncio.wait([self._close(name) for name in list(self._episodes)] + [*self._closing], timeout=15)
        with suppress(Exception):
            await self._host.close()
        os._exit(0)  # Threads and pools of the environment's would hold up an ordinary exit.

    async def _handle(self, method: str, arguments: Json) -> Any:
        if isinstance(self._host, Fault):
            raise self._host
        name, place = arguments.pop("name", ""), arguments.pop("place", None)
        if method == "describe":
            return self._host.describe()
        if method == "list":
            return await asyncio.to_thread(self._page, name, arguments["count"])
        if method == "close":
            self._listings.pop(name, None)
            return await asyncio.shield(self._close(name)) if name in self._episodes else None
        if method in ("begin", "score_group") and name not in self._episodes:
            self._episodes[name] = self._host.episode(functools.partial(self._ask, name=name))
        episode = self._episodes[name]
        return await getattr(episode if place is None else episode.places[place], method)(**arguments)

    async def _ask(self, method: str, **arguments: Any) -> Any:
        return await self._peer.call(method, arguments)

    def _page(self, name: str, count: int) -> list[Json]:
        """The next tasks of a listing; none at its end."""
        if name not in self._listings:
            self._listings[name] = self._host.tasks()
        page, size = [], 0
        for task in itertools.islice(self._listings[name], count):
            page.append(task)
            if (size := size + len(task["row"])) > _PAGE_BYTES:
                break
        return page

    def _close(self, name: str) -> "asyncio.Task[Any]":
        task = asyncio.create_task(self._episodes.pop(name).close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task


def serve(connection: socket.socket) -> None:
    # Loading comes before the event loop, as some environments run one of their own meanwhile.
    try:
        host = load(**json.loads(os.environ.pop("ROLLOUT_FARM_ENVIRONMENT")))
    except (Exception, SystemExit) as error:
        host = Fault.of("config", error, "loading it")
    calls.watch()
    asyncio.run(_Server(host).run(connection))
