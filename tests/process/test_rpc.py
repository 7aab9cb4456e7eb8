"""The contract of a Peer, over a pair of sockets and over a port, with each codec that the product uses."""

import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import pytest

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.process import rpc
from rollout_farm.proxy import control
from rollout_farm.scoring import messages as scoring
from rollout_farm.tasksets.verifiers.bridge import messages as bridge

CODECS = {
    "proxy": replace(control.CODEC, load=msgspec.msgpack.decode),
    "scoring": scoring.CODEC,
    "bridge": bridge.CODEC,
}


class Service:
    def __init__(self, error=None):
        self.holding, self.let_go, self.error = asyncio.Event(), asyncio.Event(), error

    async def __call__(self, method, argument):
        if method == "fail":
            raise self.error
        if method == "hold":
            self.holding.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.let_go.set()
        return "x" * argument if method == "fill" else argument


@asynccontextmanager
async def running(peer, connecting):
    task = asyncio.create_task(peer.run(connecting))
    try:
        await asyncio.sleep(0)
        yield peer
    finally:
        task.cancel()
        await asyncio.wait([task])


@asynccontextmanager
async def over_pair(codec, handle):
    ours, theirs = map(rpc.streams_of, socket.socketpair())
    async with running(rpc.Peer(codec, handle), theirs), running(rpc.Peer(codec), ours) as peer:
        yield peer


@asynccontextmanager
async def over_port(codec, handle):
    async with (
        rpc.listen("127.0.0.1", "secret", codec, handle) as port,
        running(rpc.Peer(codec), rpc.connect("127.0.0.1", port, "secret")) as peer,
    ):
        yield peer


@pytest.fixture(params=CODECS)
def codec(request):
    return CODECS[request.param]


@pytest.fixture(params=[over_pair, over_port])
def connected(request):
    return request.param


@pytest.mark.heavy
async def test_a_slow_call_holds_up_no_other_and_cancelling_it_cancels_its_handler(connected, codec):
    async with connected(codec, service := Service()) as peer:
        held = asyncio.create_task(peer.call("hold"))
        texts = [*map(str, range(500)), "x" * 10_000_000]
        assert await asyncio.gather(*(peer.call("echo", text) for text in texts)) == texts
        assert held.cancel()
        await service.let_go.wait()
        assert await peer.call("echo", "after") == "after"


async def test_a_handler_can_call_back(codec):
    async def ask_back(method, argument):
        return await far.call("fill", argument)

    ours, theirs = map(rpc.streams_of, socket.socketpair())
    async with running(rpc.Peer(codec, ask_back), theirs) as far, running(rpc.Peer(codec, Service()), ours) as near:
        assert await near.call("ask", 3) == "xxx"


@pytest.mark.parametrize(
    ("name", "error"),
    [
        *((name, kind("sandbox", "gone", False)) for name in ("proxy", "scoring") for kind in (Failure, Unexplained)),
        ("scoring", FileNotFoundError("missing")),
        ("bridge", bridge.Fault("grader", "why", False, "a traceback", True)),
    ],
)
async def test_an_error_keeps_its_type_and_fails_only_its_own_call(name, error):
    async with over_pair(CODECS[name], Service(error)) as peer:
        got, other = await asyncio.gather(peer.call("fail"), peer.call("echo", "fine"), return_exceptions=True)
    assert (type(got), str(got), vars(got), other) == (type(error), str(error), vars(error), "fine")


@pytest.mark.parametrize("error", [SystemExit(3), asyncio.CancelledError(), ValueError(lambda: "does not pickle")])
async def test_no_error_leaves_the_caller_waiting(codec, error):
    async with over_pair(codec, Service(error)) as peer:
        with pytest.raises(BaseException) as raised:
            await peer.call("fail")
        assert type(error).__name__ in f"{raised.typename} {raised.value}"
        assert await peer.call("echo", "after") == "after"


async def test_an_argument_or_result_that_is_too_large_fails_no_other_call(connected, codec):
    async with connected(replace(codec, max_bytes=10_000), Service()) as peer:
        large = [peer.call("echo", "x" * 10_000), peer.call("fill", 10_000)]
        small = [peer.call("echo", "x" * 4000) for _ in range(9)]
        answers = await asyncio.gather(*large, *small, return_exceptions=True)
    assert answers[2:] == ["x" * 4000] * 9
    assert all(isinstance(error, Exception) and "bytes are too many" in str(error) for error in answers[:2])


async def test_a_peer_that_ignores_the_limit_is_cut_off(codec):
    async with (
        rpc.listen("127.0.0.1", "secret", replace(codec, max_bytes=100), Service()) as port,
        running(rpc.Peer(codec), rpc.connect("127.0.0.1", port, "secret")) as peer,
    ):
        with pytest.raises(rpc.Closed):
            await peer.call("echo", "x" * 200)


async def test_a_caller_that_hangs_up_leaves_nothing_at_either_end(codec):
    async with rpc.listen("127.0.0.1", "secret", codec, service := Service()) as port:
        async with running(rpc.Peer(codec), rpc.connect("127.0.0.1", port, "secret")) as peer:
            held = asyncio.create_task(peer.call("hold"))
            await service.holding.wait()
        await service.let_go.wait()
    for call in (held, peer.call("echo")):
        with pytest.raises(rpc.Closed):
            await call


async def test_a_peer_that_dies_fails_the_calls_to_it(codec):
    ours, theirs = socket.socketpair()
    async with running(rpc.Peer(codec), rpc.streams_of(ours)) as peer:
        held = asyncio.create_task(peer.call("hold"))
        await asyncio.sleep(0)
        theirs.close()
        with pytest.raises(rpc.Closed):
            await held


async def test_nothing_is_decoded_without_the_secret():
    decoded = []
    codec = replace(CODECS["proxy"], load=decoded.append)
    async with rpc.listen("127.0.0.1", "secret", codec, Service()) as port:
        with pytest.raises(ConnectionRefusedError, match="did not accept the secret"):
            await rpc.connect("127.0.0.1", port, "guess")
        async with running(rpc.Peer(codec), asyncio.open_connection("127.0.0.1", port)) as peer:
            answers = await asyncio.gather(*(peer.call("echo", "x" * 50) for _ in range(3)), return_exceptions=True)
    assert ([type(answer) for answer in answers], decoded) == ([rpc.Closed] * 3, [])


def test_it_needs_only_the_standard_library():
    assert subprocess.run([sys.executable, "-I", "-S", rpc.__file__], check=False).returncode == 0
