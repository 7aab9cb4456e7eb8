"""The schedule and the stages together, with news in any order, and replicas and actors that die."""

import itertools
import random
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.simulator.virtual_time import NOWHERE, InstantSource, start_jobs
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.engines.load import Load
from rollout_farm.errors import Failure
from rollout_farm.farm.plan import Group, group_id
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.dispatch import Dispatcher, Requirements
from rollout_farm.farm.scheduler.jobs import ReviewJob
from rollout_farm.farm.scheduler.placement import Need
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome

GROUPS, SIZE = 12, 4


class Upsets:
    """It plays the executor and the workers. Every other group has a judge that ranks it."""

    def __init__(self, seed):
        self.chance, self.now, self.names = random.Random(seed), 0, itertools.count()
        concurrency = self.chance.choice([None, 1, 5])
        run = {"output": "unused", "group_size": SIZE, "concurrency": concurrency}
        config = Config.load(Source({"run": run, "workers": {"rollouts": 6}}, Path()))
        self.schedule, self.dispatcher = Schedule(config, "eval", RunState(config, "eval")), Dispatcher(config)
        tasks = [Task(id=str(number), prompt="") for number in range(GROUPS)]
        groups = [Group(group_id("set", "chat", task.id, 0), "set", "chat", task, "", SIZE) for task in tasks]
        self.source = InstantSource(groups)
        self.lives, self.granted, self.stored, self.final, self.replicas = {}, set(), [], [], ["first"]
        self.dispatcher.admission.set_replicas(self.replicas)

    def live(self, job, asked):
        """Each `yield` is a wait."""
        id, dispatcher, open_groups = job.id, self.dispatcher, self.schedule.open_groups
        held = job.work.held if isinstance(job, ReviewJob) else ()
        for _ in range(0 if held else self.chance.randint(0, 2)):
            if not asked:
                dispatcher.ask(id, self.now)
            while id not in self.granted and self.chance.random() > 0.01:
                yield
            yield
            asked = False
            self.granted.discard(id)
            dispatcher.release(id, self.now)
            yield
        dispatcher.finish(id, self.now)
        yield
        dispatcher.settle(id, self.now)
        if self.chance.random() < 0.1:
            self.stored += [Outcome(each.identity, "failed", retry=True) for each in held or [job]]
        elif held:
            self.stored += [Outcome(each.identity, "scored", 2.0) for each in held]
        elif int(job.group.task.id) % 2:
            open_groups.hold(Outcome(job.identity, "scored", 0.0))
        else:
            self.stored.append(Outcome(job.identity, "scored", 1.0))

    def upset(self):
        chance, dispatcher = self.chance, self.dispatcher
        if chance.random() < 0.1:
            new = [f"replica-{next(self.names)}" for _ in range(chance.randint(0, 2))]
            self.replicas = [url for url in self.replicas if chance.random() < 0.6] + new
            dispatcher.admission.set_replicas(self.replicas or [""])
        for url in (url for url in self.replicas if chance.random() < 0.3):
            load = Load(chance.randint(0, 9), chance.randint(0, 9), chance.uniform(0, 1000), 1000)
            dispatcher.admission.observe(url, load, 400, self.now)
        if chance.random() < 0.03 and dispatcher.placement.workers:
            dispatcher.placement.remove(dead := chance.choice(dispatcher.placement.workers))
            running = [job.identity.trace_id for job in dispatcher.jobs_on(dead)[:2]]
            for job in dispatcher.lose(dead, running, self.now)[0]:
                del self.lives[job.id]
                self.stored += self.schedule.open_groups.lose(job, Failure("worker", "it died"), excused=False)

    def requirements(self, job):
        return Requirements(b"", Need(1), sets_up=True) if int(job.group.task.id) % 3 else Requirements(b"")

    def turn(self):
        schedule, dispatcher = self.schedule, self.dispatcher
        if self.chance.random() < 0.5:
            self.final += schedule.settle(self.stored, self.now)
            self.stored = []
        for assignment in start_jobs(schedule, dispatcher, self.source, self.now, self.requirements).values():
            for order in assignment.orders:
                self.lives[order.id] = self.live(dispatcher.jobs[order.id].job, order.slot_requested)
            self.granted.update(id for id, _ in assignment.grants)
            assert {url for _, url in assignment.grants} <= set(self.replicas if len(self.replicas) > 1 else [""])
        for actor in dispatcher.resize(self.now).start:
            actor.node, actor.address = "node", NOWHERE
            dispatcher.placement.ready(actor, self.now)

    def run(self):
        while not self.schedule.done:
            self.now += 1
            assert self.now < 5000, f"stuck at {self.dispatcher.stages}"
            self.upset()
            self.turn()
            for id in self.chance.sample(sorted(self.lives), (len(self.lives) + 1) // 2):
                if next(self.lives[id], "ended"):
                    del self.lives[id]
        return self


@pytest.mark.heavy
def test_every_rollout_ends_once_and_every_slot_and_seat_comes_back():
    for seed in range(40):
        farm = Upsets(seed).run()
        assert list(Counter(each.identity.rollout_id for each in farm.final).values()) == [1] * GROUPS * SIZE
        assert {each.reward for each in farm.final} - {None} == {1.0, 2.0}
        dispatcher, placement = farm.dispatcher, farm.dispatcher.placement
        assert not (
            any(dispatcher.stages.values()) or dispatcher.admission.stats.running or farm.schedule.open_groups.owed
        )
        assert not any(replica.agents for replica in dispatcher.admission._replicas.values())
        assert not any(actor.running or actor.unsettled for actor in (*placement.workers, *placement.proxies))
