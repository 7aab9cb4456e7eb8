"""Servers of the user's own, which come and go and may hold anything."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm import fleet as module
from rollout_farm.farm.fleet import Fleet
from rollout_farm.inference import inspection, retrying
from rollout_farm.inference.settings import Model
from rollout_farm.inference.weights import Weights
from rollout_farm.testing.engine import ScriptedEngine
from tests.inference.calls import until


@pytest.fixture
async def server(model_folder):
    async with ScriptedEngine(model_folder, lambda prompt: "") as server:
        yield server


@pytest.fixture
async def attach(server, engine_http, monkeypatch):
    """Gives a fleet, and the task that runs it."""
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_LOOKS", 0.001)
    async with AsyncExitStack() as stack:

        def attach(*weights):
            model = Model(name=server.name, engine="vllm", base_url=server.url)
            fleet = Fleet(model, "policy", None, weights, engine_http, lambda: None, lambda _: None)
            running = asyncio.create_task(fleet.run(1))
            stack.push_async_callback(asyncio.wait, [running])
            stack.callback(running.cancel)
            return fleet, running

        yield attach


@pytest.mark.parametrize("own", [[], [Weights(2, "lora", "/adapter")]])
async def test_a_server_that_holds_another_runs_weights_is_refused(server, attach, own):
    server.label = "7"
    with pytest.RaisesGroup(pytest.RaisesExc(ConfigError, match="still holds version 7")):
        await attach(*own)[1]


async def test_a_resumed_run_puts_its_own_weights_in_their_place(server, attach):
    server.label = "7"
    fleet, _ = attach(Weights(7, "checkpoint", "/seven"))
    await until(lambda: fleet.serving)
    assert (server.reloads, fleet.access.policy.version) == (["/seven"], 7)


async def test_a_server_that_is_down_is_waited_for_but_not_for_ever(server, attach, model_folder, monkeypatch):
    looks, inspect = [], module.inspect_server
    monkeypatch.setattr(module, "inspect_server", lambda *given: looks.append(given) or inspect(*given))
    fleet, running = attach()
    await until(lambda: fleet.serving)
    await server.__aexit__()
    await until(lambda: len(looks) > 20 or running.done())
    assert not (fleet.serving or running.done())
    async with ScriptedEngine(model_folder, lambda prompt: "", port=int(server.url.rpartition(":")[2])):
        await until(lambda: fleet.serving)
    monkeypatch.setattr(retrying, "OUTAGE_SECONDS", 0.05)
    with pytest.RaisesGroup(pytest.RaisesExc(RunError, match="none came back")):
        await running


async def test_a_server_on_a_cpu_is_given_no_adapter(server, attach, monkeypatch):
    monkeypatch.setattr(inspection, "takes_seeds", lambda *_: asyncio.sleep(0, False))
    fleet, _ = attach()
    await until(lambda: fleet.serving)
    assert "on a CPU" in await fleet.update(Weights(1, "lora", "/adapter"))
    assert (server.adapters, fleet.serving) == ({}, True)
