"""Which nodes hear of an image, and when, in virtual time."""

import heapq
import math
import random
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.simulator.virtual_time import NOWHERE, InstantSource, at_once
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.dispatch import Dispatcher, Requirements
from rollout_farm.farm.scheduler.placement import Actor, Need
from rollout_farm.farm.scheduler.prefetch import Prefetcher
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.task_source import training_groups
from rollout_farm.trace.outcome import Outcome

PULL_SECONDS = 60


class Cluster:
    """Each task has its own image, and a rollout takes 2 to 10 minutes."""

    def __init__(self, nodes, room, concurrency, size=16, groups=50):
        sections = {"tasksets": [{"id": "arithmetic", "count": groups}]}
        sections["run"] = {"output": "unused", "group_size": size, "concurrency": concurrency}
        config = Config.load(Source(sections, Path()))
        self.schedule, self.dispatcher = Schedule(config, "eval", state := RunState(config, "eval")), Dispatcher(config)
        self.source = InstantSource(training_groups(config, "eval", state))
        self.prefetcher, placement = Prefetcher(self.schedule, self.dispatcher, self), self.dispatcher.placement
        self.dispatcher.admission.set_replicas([""])
        for node in map(str, range(nodes)):
            placement.workers.append(Actor(node, "worker", room, 0, node, Need(room), free=Need(room)))
            placement.proxies.append(Actor(node, "proxy", room, 0, node, address=NOWHERE))
            placement.ready(placement.workers[-1], 0)
            placement.ready(placement.proxies[-1], 0)
        self.arrives, self.kept, self.found, self.used = {}, set(), Counter(), set()

    def of_group(self, group):
        return Requirements(b"", Need(1), group.id)

    def run(self, until=math.inf):
        schedule, dispatcher, ends, now, chance = self.schedule, self.dispatcher, [], 0, random.Random(0)
        while not schedule.done and now < until:
            now += 5
            while ends and ends[0][0] <= now:
                job = dispatcher.jobs[heapq.heappop(ends)[1]].job
                dispatcher.settle(job.id, now)
                schedule.settle([Outcome(job.identity, "scored", reward=1.0)], now)
            jobs = schedule.next_jobs(self.source, dispatcher.room(now), now, dispatcher.under_way, len(ends))
            for job in at_once(jobs):
                dispatcher.take(job, self.of_group(job.group))
            for worker, assignment in dispatcher.dispatch(now).items():
                for order in assignment.orders:
                    self.used.add(key := (worker.node, order.work.group_id))
                    wait = max(self.arrives.setdefault(key, now + PULL_SECONDS) - now, 0)
                    self.found[not wait] += now > 2 * PULL_SECONDS
                    heapq.heappush(ends, (now + wait + chance.uniform(120, 600), order.id))
            for worker, assignment in self.prefetcher.plan(now).items():
                for id, coming in assignment.images.items():
                    assert coming or id not in schedule.open_groups.open
                    (self.kept.add if coming else self.kept.remove)((worker.node, id))
                    self.arrives.setdefault((worker.node, id), now + PULL_SECONDS)
        return self


@pytest.mark.parametrize("room", [32, 48])
def test_nearly_every_rollout_finds_its_image_and_few_pulls_are_wasted(room):
    cluster = Cluster(nodes=4, room=room, concurrency=128).run()
    assert cluster.found[True] > 0.85 * cluster.found.total()
    assert len(cluster.arrives) < 1.2 * len(cluster.used)
    assert len({group for _, group in cluster.kept}) <= 1


def test_a_node_that_is_not_needed_gets_no_image():
    cluster = Cluster(nodes=4, room=128, concurrency=64).run()
    assert {node for node, _ in cluster.arrives} == {"0"}


def test_another_worker_is_told_when_one_is_gone():
    cluster = Cluster(nodes=2, room=32, concurrency=16).run(until=5)
    gone, groups = cluster.dispatcher.placement.workers[0], {id for _, id in cluster.kept}
    cluster.dispatcher.placement.remove(gone)
    [(worker, assignment)] = cluster.prefetcher.plan(10).items()
    assert worker.node == "1" and assignment.images.keys() == groups != set()
