"""The relay's two ends, with a pipe in place of a service."""

import asyncio
import os
import shutil
import struct

import pytest

from rollout_farm.errors import Failure
from rollout_farm.runtimes.channels import Child
from rollout_farm.runtimes.output import Output
from rollout_farm.runtimes.remote import relay as relays
from rollout_farm.runtimes.remote.relay import WINDOW, Relay
from tests.needs import need
from tests.runtimes.sandboxing import eventually


def frame(kind, number, payload=b""):
    return struct.pack(">cII", kind, number, len(payload)) + payload


class Canned:
    def __init__(self, output):
        self.output, self.written = output, b""

    async def write(self, data):
        self.written += data

    async def pump(self, stdout, stderr):
        await stdout(self.output)
        await asyncio.Future()


@pytest.mark.parametrize(
    "output",
    [
        b"Welcome to this image!\n",
        frame(b"D", 1, bytes(WINDOW)) + frame(b"X", 1, b"more"),
        frame(b"N", 1 << 31, b"7"),
        frame(b"A", 1, b"many"),
    ],
    ids=["no frame", "past the window", "no such listener", "no number"],
)
async def test_output_that_breaks_the_protocol_ends_the_relay_and_its_commands(output):
    relay, heard = Relay(Canned(output)), Output(10)
    await relay.run(["true"], "0").pump(heard.add, heard.add)
    assert "broke off" in relay.end_reason
    with pytest.raises(Failure, match="has ended"):
        relay.run(["true"], "0")
    await relay.close()


async def test_an_idle_worker_sends_heartbeats(monkeypatch):
    monkeypatch.setattr(relays, "HEARTBEAT", 0.01)
    relay = Relay(link := Canned(b""))
    await eventually(lambda: link.written.startswith(frame(b"P", 0) * 2))
    await relay.close()


@pytest.mark.heavy
async def test_the_far_end_exits_when_its_worker_falls_silent():
    need(shutil.which("perl"), "perl")
    relay = Relay(child := Child([*relays.command()[:-1], "1"], {}))
    assert await relay.handshake() == os.path.realpath(os.curdir)
    await eventually(lambda: relay.end_reason)
    assert relay.end_reason == "its relay has ended"
    await relay.close()
    await child.kill()
