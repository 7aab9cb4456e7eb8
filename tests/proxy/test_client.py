"""What the proxy's client adds to `process/rpc.py`: every problem is a Failure, and it connects again."""

import asyncio
import socket
from contextlib import asynccontextmanager

import msgspec
import pytest

from rollout_farm.errors import Failure, FarmError, StorageError, Unexplained
from rollout_farm.process import rpc
from rollout_farm.proxy import client
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.proxy.control import CODEC, Address, Stored

ERRORS = {
    "store": StorageError("why"),
    "ours": FarmError("why"),
    "bug": KeyError("why"),
    "surrogate": FarmError("\ud800"),
    "final": Failure("engine", "why", retry=False),
    "unexplained": Unexplained("engine", "why"),
}


@asynccontextmanager
async def proxy(port=0, holding=None):
    async def stored(method, body):
        file = msgspec.msgpack.decode(body, type=Stored).file
        if file in ERRORS:
            raise ERRORS[file]
        if holding:
            holding.set()
            await asyncio.Event().wait()
        return True

    async with rpc.listen("127.0.0.1", "secret", CODEC, stored, port) as port:
        yield Address("", ("127.0.0.1", port), "secret")


@pytest.fixture
def port():
    """It stays bound, so that no other test is given it while nothing listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


async def test_an_error_names_the_component_and_clients_share_one_connection():
    async with proxy() as address:
        calls = [ProxyClient(address).stored(file) for file in (*ERRORS, "fine")]
        *errors, fine = await asyncio.gather(*calls, return_exceptions=True)
        assert [key for key in client._connections if key[1] == address] == [(asyncio.get_running_loop(), address)]
    assert fine is None
    assert [(type(error), str(error), error.retry) for error in errors] == [
        (Failure, "store: why", True),
        (Failure, "proxy: why", True),
        (Failure, "proxy: KeyError: 'why'", True),
        (Failure, "proxy: ?", True),
        (Failure, "engine: why", False),
        (Unexplained, "engine: why", True),
    ]


async def test_a_silent_proxy_is_a_failure(monkeypatch):
    monkeypatch.setattr(client, "_TIMEOUT", 0.05)
    async with proxy(holding=asyncio.Event()) as address:
        with pytest.raises(Failure, match=r"proxy: no answer to 'stored': none in 0\.05 s"):
            await ProxyClient(address).stored("file")


async def test_a_proxy_that_ends_fails_its_calls_and_a_later_call_connects_anew(port):
    async with proxy(port, holding := asyncio.Event()) as address:
        held = asyncio.create_task(ProxyClient(address).stored("file"))
        await holding.wait()
    with pytest.raises(Failure, match="proxy: no answer to 'stored'"):
        await held
    with pytest.raises(Failure, match="proxy: no answer to 'stored': ConnectionRefusedError"):
        await ProxyClient(address).stored("file")
    assert all(key[1] != address for key in client._connections)
    async with proxy(port):
        await ProxyClient(address).stored("file")


async def test_the_wrong_secret_is_a_failure():
    async with proxy() as address:
        with pytest.raises(Failure, match="did not accept the secret"):
            await ProxyClient(msgspec.structs.replace(address, secret="guess")).stored("file")
