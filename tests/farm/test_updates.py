"""A pool of replicas takes new weights, while some of them are slow, broken or dead."""

import asyncio
import json
from array import array
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from rollout_farm.engines import server as server_module
from rollout_farm.engines import switching
from rollout_farm.engines.client import TokenEngine
from rollout_farm.engines.routing import Route
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Weights, update_replica
from rollout_farm.errors import Failure, RunError, StorageError
from rollout_farm.farm.node_weights import NodeWeights
from rollout_farm.farm.replica_pool import ReplicaPool, RunningReplica
from rollout_farm.testing.engine import Say, ScriptedEngine
from rollout_farm.trace.calls import SamplingParams
from tests.engines.calls import until
from tests.engines.test_load import PAGE
from tests.engines.test_weights import SHAPES, save

NAMES = list(SHAPES)


class Fleet:
    """Scripted servers. `before[stage, index]` is awaited as a replica comes to "start", "fetch" or "load"."""

    def __init__(self, folder, model_folder, http):
        self.folder, self.model_folder, self.http = folder, model_folder, http
        self.before, self.servers, self.deaths, self.starts, self.said, self.received = {}, {}, {}, Counter(), [], []
        self.release = asyncio.Event()
        save(folder / "base/model.safetensors", SHAPES)
        (folder / "base/config.json").write_text(json.dumps({"num_hidden_layers": 1}))

    async def start(self, replicas, serving=None, weights=()):
        args = ("--weight-transfer-config", "{}")
        self.model = Model(name=str(self.folder / "base"), engine="vllm", replicas=replicas, args=args, lora=True)
        self.pool = ReplicaPool(self.model, "policy", self.launch, weights, self.http, self.changed, self.said.append)
        self.engine = TokenEngine(self.model, None, self.http)
        self.running = asyncio.create_task(self.pool.run())
        await until(lambda: len(self.pool.versions) == (serving or replicas) or self.running.done())
        await until(lambda: self.pool.serving or self.running.done())

    def changed(self):
        if access := self.pool.access:
            self.engine.set_replicas(access.replicas, access.engine_counts)
            self.engine.set_policy(access.policy, access.other_policies)

    @property
    def versions(self):
        return [self.pool.versions.get(self.servers[index].url) for index in sorted(self.servers)]

    def checkpoint(self, version, shapes=SHAPES):
        return Weights(version, path=str(save(self.folder / f"{version}/model.safetensors", shapes).parent))

    async def ask(self, index, route=None, prompt=1):
        (route := route or Route("")).replica = self.servers[index].url
        return await self.engine.generate(array("i", [prompt]), SamplingParams(), route, stop_ids=())

    async def reach(self, stage, index):
        if hook := self.before.get((stage, index)):
            await hook()

    async def script(self, prompt):
        if prompt.ids == [2]:
            await self.release.wait()
        return Say([100, 101])

    @asynccontextmanager
    async def launch(self, index, api_key):
        self.starts[index] += 1
        await self.reach("start", index)
        server = ScriptedEngine(self.model_folder, self.script, name=self.model.name, cache_tokens=1000)
        server.reload = lambda path: server.reloads.append(path) or self.reach("load", index)

        async def fetch(weights):
            await self.reach("fetch", index)
            return await node.fetch(weights)

        async def update(weights):
            if weights.kind != "nccl":
                await update_replica(server.url, weights, self.model, None, self.http)
                return None
            self.received.append((weights.version, index, weights.transfer.get("init_info")))
            await self.reach("load", index)
            return ["the group is slow"]

        async with server, NodeWeights(self.model, None) as node:
            self.servers[index], self.deaths[index] = server, asyncio.Future()
            yield RunningReplica(index, server.url, update, lambda: self.deaths[index], fetch)


@pytest.fixture
async def fleet(tmp_path, model_folder, engine_http):
    yield (fleet := Fleet(tmp_path, model_folder, engine_http))
    fleet.running.cancel()
    await asyncio.wait([fleet.running])


def failing(error, times=1):
    left = iter(range(times))

    async def hook():
        if next(left, None) is not None:
            raise error

    return hook


def by_nccl(version, init_info=None, names=NAMES):
    update = {"names": names, "shapes": [SHAPES[name] for name in names], "dtype_names": ["float16"] * len(names)}
    return Weights(version, "nccl", transfer={"update_info": update, "init_info": init_info})


async def test_busy_replicas_serve_while_they_fetch_and_then_switch_in_turn(fleet):
    await fleet.start(3)
    calls = [asyncio.create_task(fleet.ask(index, prompt=2)) for index in range(3)]
    await until(lambda: all(server.requests for server in fleet.servers.values()))
    fetched, loaded = asyncio.Event(), asyncio.Semaphore(0)
    fleet.before = {
        (stage, n): wait for n in range(3) for stage, wait in [("fetch", fetched.wait), ("load", loaded.acquire)]
    }
    update = asyncio.create_task(fleet.pool.update(fleet.checkpoint(1)))
    assert [(await fleet.ask(index)).versions[0].version for index in range(3)] == [0, 0, 0]
    fetched.set()
    for turn in (1, 2, 3):
        await until(lambda turn=turn: sum(bool(server.reloads) for server in fleet.servers.values()) >= turn)
        others = [index for index, server in fleet.servers.items() if server.resumed.is_set()]
        sampled = [(await fleet.ask(index)).versions[0].version for index in others]
        assert sampled == [len(fleet.servers[index].reloads) for index in others]
        assert sorted(sampled) == [0] * (3 - turn) + [1] * (turn - 1) and not update.done()
        loaded.release()
    assert (await update, fleet.versions) == (None, [1, 1, 1])
    fleet.release.set()
    assert {reply.versions[0].version for reply in await asyncio.gather(*calls)} == {1}


async def test_idle_replicas_switch_together(fleet):
    await fleet.start(3)
    together = asyncio.Barrier(3)
    fleet.before = {("load", index): together.wait for index in range(3)}
    assert await asyncio.wait_for(fleet.pool.update(fleet.checkpoint(1)), 50) is None


async def test_a_rollout_keeps_its_salt_across_a_switch_unless_a_cache_may_outlive_that(fleet):
    await fleet.start(1)
    outside = TokenEngine(fleet.model.model_copy(update={"args": ("--kv-transfer-config={}",)}), None, fleet.http)
    outside.set_replicas([fleet.servers[0].url])
    route = Route("")
    for version in (1, 2):
        await fleet.pool.update(fleet.checkpoint(version))
        outside.set_policy(fleet.pool.access.policy)
        await fleet.ask(0, route)
        await outside.generate(array("i", [1]), SamplingParams(), route, stop_ids=())
    salts = [prompt.request.cache_salt for prompt in fleet.servers[0].requests]
    assert salts[0] == salts[2] and salts[1] != salts[3]


async def test_a_rollout_stays_on_one_engine_of_a_data_parallel_replica(fleet, monkeypatch):
    ranks, generate = [], server_module._Routes.generate

    async def noting(routes, request):
        ranks.append(request.headers.get("X-data-parallel-rank"))
        return await generate(routes, request)

    async def metrics(routes, request):
        return web.Response(text=PAGE + PAGE.replace('"0"', '"1"'))

    monkeypatch.setattr(server_module._Routes, "generate", noting)
    monkeypatch.setattr(server_module._Routes, "metrics", metrics)
    await fleet.start(1)
    ranks.clear()
    for route in [Route("g"), Route("g")] * 2:
        await fleet.ask(0, route)
    assert ranks[:2] == ranks[2:] and {*ranks} == {"0", "1"}


async def test_a_checkpoint_that_does_not_fit_pauses_nobody_even_if_it_comes_before_the_replicas(fleet):
    started = asyncio.Event()
    fleet.before = {("start", index): started.wait for index in range(2)}
    starting = asyncio.create_task(fleet.start(2))
    await until(lambda: fleet.starts)
    update = asyncio.create_task(fleet.pool.update(fleet.checkpoint(1, {NAMES[0]: SHAPES[NAMES[0]]})))
    started.set()
    assert f"it lacks {NAMES[1]}" in await update
    await starting
    assert (fleet.versions, fleet.starts) == ([0, 0], {0: 1, 1: 1})
    assert not any(server.reloads for server in fleet.servers.values())


@pytest.mark.parametrize("stage", ["fetch", "load"])
async def test_a_late_replica_stops_serving_until_it_has_caught_up(fleet, stage, monkeypatch):
    await fleet.start(2)
    monkeypatch.setattr(switching, "GRACE_SECONDS", 0.05)
    fleet.before[stage, 1] = fleet.release.wait
    for version in (1, 2):
        assert await fleet.pool.update(fleet.checkpoint(version)) is None
        assert fleet.versions == [version, None]
    assert fleet.said == ["replica 1 does not serve until it has version 1: it is late"]
    fleet.release.set()
    await until(lambda: fleet.versions == [2, 2])
    assert ((await fleet.ask(1)).versions[0].version, fleet.starts[1]) == (2, 1)


@pytest.mark.parametrize(("stage", "starts"), [("fetch", 1), ("load", 2)])
async def test_a_replica_that_fails_leaves_the_others_their_update_and_follows(fleet, stage, starts):
    await fleet.start(2)
    fleet.before[stage, 0] = failing(StorageError("the disk is full"))
    assert await fleet.pool.update(fleet.checkpoint(1)) is None
    assert fleet.versions in ([None, 1], [1, 1]) and "the disk is full" in fleet.said[0]
    await until(lambda: fleet.versions == [1, 1])
    assert fleet.starts == {0: starts, 1: 1}


async def test_weights_that_no_replica_can_load_are_refused_and_the_old_ones_go_on(fleet):
    await fleet.start(1, weights=[fleet.checkpoint(1)])

    async def load():
        if fleet.servers[0].reloads[-1].endswith("2"):
            raise ValueError("a tensor is not finite")

    fleet.before["load", 0] = load
    assert "a tensor is not finite" in await fleet.pool.update(fleet.checkpoint(2))
    await until(lambda: fleet.versions == [1])


async def test_only_the_chosen_switch_and_one_that_restarts_takes_the_newest(fleet):
    await fleet.start(3)
    weights = fleet.checkpoint(1)
    await fleet.pool.update(weights, only=[fleet.servers[1].url])
    assert fleet.versions == [(await fleet.ask(index)).versions[0].version for index in range(3)] == [0, 1, 0]
    fleet.deaths[0].set_result("killed")
    await until(lambda: fleet.versions == [1, 1, 0])
    await fleet.pool.update(weights)
    assert (fleet.versions, [len(server.reloads) for server in fleet.servers.values()]) == ([1, 1, 1], [1, 1, 1])


async def test_a_reply_whose_adapter_had_its_base_replaced_is_defective(fleet):
    await fleet.start(1)
    server = fleet.servers[0]
    (fleet.folder / "adapter").mkdir()
    (fleet.folder / "adapter/adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    halves = {
        NAMES[1].replace("weight", f"lora_{half}.weight"): shape for half, shape in [("A", (2, 4)), ("B", (6, 2))]
    }
    save(fleet.folder / "adapter/adapter_model.safetensors", halves)
    assert await fleet.pool.update(Weights(1, "lora", str(fleet.folder / "adapter"))) is None
    call = asyncio.create_task(fleet.ask(0, prompt=2))
    await until(lambda: server.requests)
    await fleet.pool.update(fleet.checkpoint(2))
    fleet.release.set()
    assert "under the adapter were replaced" in (await call).defect
    assert ((await fleet.ask(0)).defect, server.requests[-1].request.model) == (None, server.name)


async def test_with_a_group_each_a_dead_replica_fails_no_nccl_update_and_can_join_a_whole_one(fleet):
    await fleet.start(2)
    fleet.before["load", 1] = failing(Failure("engine", "it died"))
    assert await fleet.pool.update(by_nccl(1, [{"master_port": 1}, {"master_port": 2}])) is None
    await until(lambda: any("missed weights sent by NCCL" in news for news in fleet.said))
    for weights in (by_nccl(2), by_nccl(3, [None, {"master_port": 3}], NAMES[:1])):
        assert await fleet.pool.update(weights) is None
        assert fleet.versions == [weights.version, None]
    assert await fleet.pool.update(by_nccl(4, [None, {"master_port": 4}])) is None
    await until(lambda: fleet.versions == [4, 4])
    assert await fleet.pool.update(by_nccl(5)) is None
    assert [each for each in fleet.received if each[1] == 1] == [
        (1, 1, {"master_port": 2, "rank_offset": 1}),
        (4, 1, {"master_port": 4, "rank_offset": 1}),
        (5, 1, None),
    ]


async def test_with_a_group_each_a_late_replica_holds_no_nccl_update_up_and_can_be_restored(fleet, monkeypatch):
    await fleet.start(2)
    monkeypatch.setattr(switching, "GRACE_SECONDS", 0.05)
    fleet.before["load", 1] = fleet.release.wait
    for weights in (by_nccl(1, [{"master_port": 1}, {"master_port": 2}]), by_nccl(2)):
        assert await fleet.pool.update(weights) is None
        assert fleet.versions == [weights.version, None]
    fleet.release.set()
    await until(lambda: any("missed weights sent by NCCL" in news for news in fleet.said))
    assert fleet.versions == [2, None]
    assert await fleet.pool.update(fleet.checkpoint(2)) is None
    await until(lambda: fleet.versions == [2, 2])
    assert fleet.starts == {0: 1, 1: 1}


async def test_a_shared_nccl_group_that_has_lost_a_member_pauses_nobody(fleet):
    await fleet.start(2)
    assert await fleet.pool.update(by_nccl(1, {"world_size": 3})) is None
    assert sorted(joining["rank_offset"] for _, _, joining in fleet.received) == [1, 2]
    assert sum("warned as it loaded version 1: the group is slow" in news for news in fleet.said) == 1
    fleet.deaths[1].set_result("killed")
    await until(lambda: fleet.versions == [1, None])
    assert "replica 1 cannot take part" in await fleet.pool.update(by_nccl(2))
    assert (len(fleet.received), fleet.versions) == (2, [1, None])
    await fleet.pool.update(fleet.checkpoint(2))
    await until(lambda: fleet.versions == [2, 2])


@pytest.mark.heavy
async def test_one_failed_first_start_among_five_does_not_end_the_run(fleet):
    downloaded = asyncio.Event()
    fleet.before = {("start", index): downloaded.wait for index in range(5)}
    fleet.before["start", 2] = failing(RunError("the download broke off"))
    starting = asyncio.create_task(fleet.start(5))
    await until(lambda: fleet.said or (fleet.starts and fleet.running.done()))
    downloaded.set()
    await starting
    assert fleet.versions == [0] * 5 and "the download broke off" in fleet.said[0]


@pytest.mark.heavy
@pytest.mark.parametrize("replicas", [1, 3])
async def test_a_fault_that_stops_every_first_start_ends_the_run(fleet, replicas):
    fleet.before = {("start", index): failing(RunError("no such flag"), 99) for index in range(replicas)}
    await fleet.start(replicas)
    with pytest.RaisesGroup(pytest.RaisesExc(RunError, match="no such flag")):
        await fleet.running
