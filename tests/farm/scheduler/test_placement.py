import json
import random
from collections import Counter, deque
from pathlib import Path

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.sections import Workers
from rollout_farm.config.source import Source
from rollout_farm.farm.preflight import need_of
from rollout_farm.farm.scheduler.nodes import Node, addable
from rollout_farm.farm.scheduler.placement import Actor, Need, Placement
from rollout_farm.runtimes.spec import SandboxSpec

CONFIG = Config.load(Source({"run": {"output": "unused"}}, Path()))


class Cluster:
    """Drives a Placement as the pools do. A tick is a second, and Ray is a first fit that takes two."""

    def __init__(self, sizes, held=(), concurrency=64, per_proxy=32, **settings):
        self.placement = Placement(Workers(**settings), per_proxy, concurrency)
        self.placement.node_sizes = list(sizes)
        self.free = {str(at): size for at, size in enumerate(sizes)}
        for node, need in zip(self.free, held, strict=False):
            self.free[node] = self.free[node].plus(need, -1)
        self.queue, self.running, self.now, self.concurrency = deque(), [], 0, concurrency

    def tick(self, times=1):
        for _ in range(times):
            self.now += 1
            for job in [job for job in self.running if job[0] <= self.now]:
                self.running.remove(job)
                self.placement.finish(*job[1:])
                self.placement.settle(job[1], self.now)
            if self.now % 5 == 0:
                self.placement.gaps = list(self.free.values())
            for actor in self.placement.rebalance(self._dispatch(), self.now).stop:
                assert not actor.unsettled
                if actor.kind == "worker" and actor.node:
                    self.free[actor.node] = self.free[actor.node].plus(actor.block)
            self._start_actors()

    def _dispatch(self):
        waiting = []
        for need, seconds in [self.queue.popleft() for _ in list(self.queue)[: self.concurrency - len(self.running)]]:
            if actors := self.placement.place(need):
                assert actors[0].node == actors[1].node and Need().within(actors[0].free)
                self.running.append((self.now + seconds, actors, need))
            else:
                waiting.append((need, seconds))
        self.queue.extendleft(reversed(waiting))
        return Counter(need for need, _ in waiting)

    def _start_actors(self):
        for actor in (*self.placement.workers, *self.placement.proxies):
            if actor.node and not actor.ready:
                self.placement.ready(actor, self.now)
            if actor.node or self.now < actor.idle_since + 2:
                continue
            if node := next((at for at, free in self.free.items() if actor.block.within(free)), 0):
                actor.node, self.free[node] = node, self.free[node].plus(actor.block, -1)


def test_the_pools_grow_with_demand_and_end_when_idle():
    cluster = Cluster([Need(8, 32_000)] * 2, per_proxy=8, idle_seconds=10)
    cluster.queue += [(Need(0.5, 1000), 100)] * 32
    cluster.tick(10)
    assert len(cluster.running) == 32
    assert [actor.block for actor in cluster.placement.workers] == [Need(8, 16_000)] * 2
    assert Counter(actor.node for actor in cluster.placement.proxies) == {"0": 3, "1": 3}
    cluster.tick(110)
    assert cluster.placement.workers == cluster.placement.proxies == []


def test_work_with_no_room_stays_as_pending_blocks_for_the_autoscaler():
    cluster = Cluster([Need(4, 8000)])
    cluster.queue += [(Need(2), 1000)] * 6
    cluster.tick(60)
    assert [(actor.node, actor.block.cpus) for actor in cluster.placement.workers] == [("0", 4), (None, 4), (None, 4)]


def test_cpus_may_be_overcommitted_but_never_memory():
    for memory_mb, running in ((100, 16), (1000, 8)):
        cluster = Cluster([Need(4, 8000)], overcommit=4)
        cluster.queue += [(Need(1, memory_mb), 100)] * 30
        cluster.tick(20)
        assert len(cluster.running) == running


def test_sandboxes_that_declare_no_cpus_still_spread_over_nodes():
    cluster = Cluster([Need(8, 32_000)] * 4, concurrency=256)
    cluster.queue += [(need_of(SandboxSpec(), CONFIG), 100)] * 256
    cluster.tick(10)
    assert Counter(actors[0].node for _, actors, _ in cluster.running) == dict.fromkeys("0123", 64)


def test_rollouts_without_sandboxes_share_one_cpu():
    cluster = Cluster([Need(8, 32_000)], concurrency=256)
    cluster.queue += [(need_of(None, CONFIG), 100)] * 256
    cluster.tick(10)
    assert len(cluster.running) == 256 and cluster.free["0"].cpus == 7


def test_an_idle_block_of_the_wrong_shape_gives_way_at_once():
    cluster = Cluster([Need(8, 32_000)], idle_seconds=3600)
    cluster.queue.append((Need(1, 100), 1))
    cluster.tick(10)
    cluster.queue.append((Need(1, 16_000), 100))
    cluster.tick(15)
    assert len(cluster.running) == 1


def test_a_node_that_others_hold_part_of_gets_a_smaller_block():
    cluster = Cluster([Need(8, 32_000)], held=[Need(1.5)])
    cluster.queue += [(Need(1), 100)] * 8
    cluster.tick(30)
    assert len(cluster.running) == 6


def test_small_work_does_not_wait_behind_a_block_that_cannot_be_placed():
    cluster = Cluster([Need(8, 32_000)], held=[Need(3)])
    cluster.queue += [(Need(6), 100), (Need(1), 100)]
    cluster.tick(30)
    assert [need for _, _, need in cluster.running] == [Need(1)]


def emptied(nodes):
    """A placement whose `nodes` each have room for two sandboxes."""
    cluster = Cluster([Need(2, 8000)] * nodes, concurrency=2 * nodes)
    cluster.queue += [(Need(1), 5)] * 2 * nodes
    cluster.tick(20)
    assert not cluster.running and len(cluster.placement.workers) == nodes
    return cluster.placement


def test_a_node_that_has_the_image_goes_before_an_older_one_until_it_is_full():
    placement = emptied(3)
    first = [placement.place(Need(1), "common") for _ in range(2)]
    assert placement.place(Need(1), "rare")[0].node == "1"
    for actors in first:
        placement.finish(actors, Need(1))
    assert [placement.place(Need(1), image)[0].node for image in ("rare", "rare", "new")] == ["1", "0", "0"]


def test_placing_does_not_look_at_full_nodes_again(monkeypatch):
    placement, looks, fits = emptied(50), [], Actor.fits
    monkeypatch.setattr(Actor, "fits", lambda actor, need: looks.append(actor) or fits(actor, need))
    placed = [placement.place(Need(1), "image") for _ in range(100)]
    assert all(placed) and placement.place(Need(1)) is None
    looks.clear()
    placement.finish(placed[-1], Need(1))
    assert placement.place(Need(1), "image") == placed[-1] and placement.place(Need(1)) is None
    assert set(looks) == {placed[-1][0]}


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_work_that_some_node_has_room_for_is_finished(seed):
    chance = random.Random(seed)
    sizes = [Need(chance.choice([2, 4, 16]), chance.choice([4000, 64_000])) for _ in range(chance.randint(1, 3))]
    held = [Need(chance.choice([0, 0, 1]), chance.choice([0, 1500])) for _ in sizes]
    settings = {"overcommit": chance.choice([1, 4]), "idle_seconds": 10**6}
    cluster = Cluster(sizes, held, chance.choice([1, 8, 64]), 4, **settings)
    shapes = [Need(cpus, memory_mb) for cpus in (0.125, 1, 1.5, 3, 12) for memory_mb in (0, 500, 2500, 30_000)]
    shapes = [need for need in shapes if any(need.within(free) for free in cluster.free.values())]
    shapes = [Need(), *chance.sample(shapes, 4)]
    cluster.queue += [(chance.choice(shapes), chance.randint(1, 10)) for _ in range(60)]
    while cluster.queue or cluster.running:
        cluster.tick()
        assert cluster.now < 60 * 30 and len(cluster.placement.workers) < 100


@pytest.fixture
def autoscaler(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_USAGE_STATS_KUBERAY_IN_USE", raising=False)
    kinds = {
        "head": {"resources": {"CPU": 0}},
        "gpu": {"resources": {"CPU": 192, "GPU": 8}, "labels": {"role": "inference"}, "max_workers": 5},
        "cpu": {"resources": {"CPU": 64, "memory": 2**30}, "max_workers": 2},
    }
    config = {"head_node_type": "head", "max_workers": 7, "available_node_types": kinds}
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    return tmp_path / "ray_bootstrap_config.yaml"


def test_live_nodes_count_against_the_autoscalers_limit(autoscaler):
    live = [Node(192, 9000, 8, str(at), labels={"role": "inference"}) for at in range(3)]
    live += [Node(192, 9000, 8, "trainer", labels={"role": "trainer"})]
    assert [(node.cpus, node.memory_mb, node.count) for node in addable(live)] == [(192, 9000, 2), (64, 1024, 2)]
    live += [Node(64, 1024, 0, name, labels={}) for name in "xy"]
    (gpu,) = addable(live)
    assert gpu.has({"role": "inference", "ray.io/accelerator-type": "H200"}) and not gpu.has({"role": "inferense"})


def test_a_fixed_cluster_adds_nothing_and_kuberay_may_add_anything(autoscaler, monkeypatch):
    autoscaler.write_text("{}")
    assert addable([]) == []
    autoscaler.unlink()
    assert addable([]) == []
    monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
    (anything,) = addable([])
    assert anything.gpus > 1000 and anything.has({"any": "label"})
