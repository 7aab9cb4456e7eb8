"""Servers of the user's own, which come and go and may hold anything."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from rollout_farm.engines import inspection, retrying
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Weights
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm import replica_pool as module
from rollout_farm.farm.replica_pool import ReplicaPool
from rollout_farm.testing.engine import ScriptedEngine
from tests.engines.calls import until


@pytest.fixture
async def server(model_folder):
    async with ScriptedEngine(model_folder, lambda prompt: "") as server:
        yield server


@pytest.fixture
async def attach(server, engine_http, monkeypatch):
    """Gives a fleet, and the task that runs it."""
    monkeypatch.setattr(module, "_RECONNECT_SECONDS", 0.001)
    async with AsyncExitStack() as stack:

        def attach(*weights):
            model = Model(name=server.name, engine="vllm", base_url=server.url)
            replica_pool = ReplicaPool(model, "policy", None, weights, engine_http, lambda: None, lambda _: None)
            running = asyncio.create_task(replica_pool.run())
            stack.push_async_callback(asyncio.wait, [running])
            stack.callback(running.cancel)
            return replica_pool, running

        yield attach


@pytest.mark.parametrize("own", [[], [Weights(2, "lora", "/adapter")]])
async def test_a_server_that_holds_another_runs_weights_is_refused(server, attach, own):
    server.label = "7"
    with pytest.RaisesGroup(pytest.RaisesExc(ConfigError, match="still holds version 7")):
        await attach(*own)[1]


async def test_a_resumed_run_puts_its_own_weights_in_their_place(server, attach):
    server.label = "7"
    replica_pool, _ = attach(Weights(7, "checkpoint", "/seven"))
    await until(lambda: replica_pool.serving)
    assert (server.reloads, replica_pool.access.policy.version) == (["/seven"], 7)


@pytest.mark.heavy
async def test_a_server_that_is_down_is_waited_for_but_not_for_ever(server, attach, model_folder, monkeypatch):
    looks, inspect = [], module.inspect_server
    monkeypatch.setattr(module, "inspect_server", lambda *given: looks.append(given) or inspect(*given))
    replica_pool, running = attach()
    await until(lambda: replica_pool.serving)
    await server.__aexit__()
    await until(lambda: len(looks) > 20 or running.done())
    assert not (replica_pool.serving or running.done())
    async with ScriptedEngine(model_folder, lambda prompt: "", port=int(server.url.rpartition(":")[2])):
        await until(lambda: replica_pool.serving)
    monkeypatch.setattr(retrying, "OUTAGE_SECONDS", 0.05)
    with pytest.RaisesGroup(pytest.RaisesExc(RunError, match="none came back")):
        await running


async def test_a_server_on_a_cpu_is_given_no_adapter(server, attach, monkeypatch):
    monkeypatch.setattr(inspection, "takes_seeds", lambda *_: asyncio.sleep(0, False))
    replica_pool, _ = attach()
    await until(lambda: replica_pool.serving)
    assert "on a CPU" in await replica_pool.update(Weights(1, "lora", "/adapter"))
    assert (server.adapters, replica_pool.serving) == ({}, True)
