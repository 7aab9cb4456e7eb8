"""A rollout's calls to its proxy. Whatever goes wrong with the proxy is a Failure.

All the rollouts of a worker share one connection to each proxy. A request for each call would cost more than a short
rollout's model call, and each long `watch` would hold a connection.
"""

import asyncio
from typing import TypeVar

import msgspec

from rollout_farm.errors import Failure
from rollout_farm.process import rpc
from rollout_farm.proxy.control import (
    CODEC,
    Address,
    Keep,
    Open,
    Opened,
    Peek,
    Seal,
    Sealed,
    Sighting,
    Steer,
    Stored,
    Watch,
)
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.outcome import Receipt
from rollout_farm.trace.trace import Trace

T = TypeVar("T")
_TIMEOUT = 600
_connections: dict[tuple[asyncio.AbstractEventLoop, Address], tuple[rpc.Peer, asyncio.Task[None]]] = {}


class ProxyClient:
    def __init__(self, address: Address) -> None:
        self.address = address

    async def open(self, request: Open) -> Opened:
        return await self._call("open", request, Opened)

    def access(self, trace_id: str, opened: Opened) -> ModelAccess:
        url = f"{self.address.agents}/r/{trace_id}"
        return ModelAccess(url, opened.key, opened.model, opened.context_window, opened.max_tokens, opened.dialect)

    async def peek(self, trace_id: str) -> Trace:
        return await self._call("peek", Peek(trace_id), Trace)

    async def watch(self, request: Watch) -> Sighting:
        return await self._call("watch", request, Sighting, request.seconds)

    async def steer(self, trace_id: str, replica: str) -> None:
        await self._call("steer", Steer(trace_id, replica), bool)

    async def seal(self, request: Seal) -> Sealed:
        return await self._call("seal", request, Sealed)

    async def keep(self, request: Keep) -> Receipt:
        return await self._call("keep", request, Receipt)

    async def stored(self, file: str) -> None:
        await self._call("stored", Stored(file), bool)

    async def _call(self, method: str, request: object, reply: type[T], waits: float = 0) -> T:
        try:
            async with asyncio.timeout(waits + _TIMEOUT):
                body = await _peer(self.address).call(method, request)
        except rpc.Closed as error:
            raise Failure("proxy", f"no answer to {method!r}: {error}") from error
        except TimeoutError as error:
            raise Failure("proxy", f"no answer to {method!r}: none in {waits + _TIMEOUT:g} s") from error
        return msgspec.msgpack.decode(body, type=reply)


def _peer(address: Address) -> rpc.Peer:
    """A connection lasts until its proxy or its event loop ends. The next call then connects anew."""
    key = asyncio.get_running_loop(), address
    if key not in _connections:
        _connections[key] = (peer := rpc.Peer(CODEC)), asyncio.create_task(_run(peer, address))
    return _connections[key][0]


async def _run(peer: rpc.Peer, address: Address) -> None:
    key = asyncio.get_running_loop(), address
    try:
        await peer.run(rpc.connect(*address.control, address.secret))
    finally:
        del _connections[key]
