"""The stages, driven in virtual time."""

import heapq
import itertools
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.simulator.virtual_time import NOWHERE
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.engines.load import Load
from rollout_farm.farm.plan import Group
from rollout_farm.farm.scheduler.dispatch import FIXED_SLOTS, Dispatcher, Requirements
from rollout_farm.farm.scheduler.groups import OpenGroups
from rollout_farm.farm.scheduler.jobs import ReviewJob
from rollout_farm.farm.scheduler.placement import Actor
from rollout_farm.rollout.review import GroupReview
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome


class Stages:
    """Attempts without end, whose stages take about the given seconds. A tick is a second."""

    def __init__(self, setup, agent, grading, concurrency=None):
        config = Config.load(Source({"run": {"output": "unused", "concurrency": concurrency}}, Path()))
        self.dispatcher, self.open_groups, self.numbers = Dispatcher(config), OpenGroups(1, 0), itertools.count()
        self.dispatcher.admission.set_replicas([""])
        self.setup, self.agent, self.grading = setup, agent, grading
        self.now, self.events, self.most, self.agent_seconds = 0, [], Counter(), 0

    def job(self):
        self.open_groups.admit(Group(f"g-{next(self.numbers)}", "taskset", "chat", Task(id="t", prompt=""), "", 1))
        return self.open_groups.ready.popleft()

    def after(self, seconds, happen, id):
        number = next(self.numbers)
        heapq.heappush(self.events, (self.now + seconds * (0.5 + number * 0.618 % 1), number, happen, id))

    def run(self, seconds=400):
        dispatcher, self.agent_seconds = self.dispatcher, 0
        for _ in range(seconds):
            self.now += 1
            while self.events and self.events[0][0] <= self.now:
                _, _, happen, id = heapq.heappop(self.events)
                happen(id, self.now)
            for _ in range(dispatcher.room(self.now)):
                dispatcher.take(self.job(), Requirements(b"", sets_up=bool(self.setup)))
            self.carry_out()
            self.most |= dispatcher.stages + Counter(all=dispatcher.under_way)
            self.agent_seconds += dispatcher.stages["agent"]
        return self

    def carry_out(self):
        for assignment in self.dispatcher.dispatch(self.now).values():
            for order in assignment.orders:
                if not order.slot_requested:
                    self.after(self.setup, self.dispatcher.ask, order.id)
            for id, _ in assignment.grants:
                self.after(self.agent, self.grade, id)
        for actor in self.dispatcher.resize(self.now).start:
            actor.node, actor.address = "node", NOWHERE
            self.dispatcher.placement.ready(actor, self.now)

    def grade(self, id, now):
        self.dispatcher.release(id, now)
        self.after(self.grading, self.dispatcher.settle, id)


@pytest.mark.parametrize(("setup", "grading"), [(0, 0), (30, 0), (0, 30), (30, 30)])
def test_set_up_and_grading_as_slow_as_the_agent_leave_no_slot_empty(setup, grading):
    stages = Stages(setup, 30, grading).run(200).run(200)
    assert stages.most["agent"] == FIXED_SLOTS
    assert stages.agent_seconds > 0.97 * FIXED_SLOTS * 200


def test_few_sandboxes_wait_where_set_up_is_quick():
    stages = Stages(2, 100, 0).run(300)
    assert stages.dispatcher.stages["setup"] + stages.dispatcher.stages["waiting"] <= 6


@pytest.mark.parametrize(("setup", "grading"), [(10**6, 0), (100, 1), (1, 10**6)])
def test_a_stage_that_is_stuck_holds_a_bounded_number(setup, grading):
    assert Stages(setup, 2, grading).run().most["all"] <= 5 * FIXED_SLOTS


@pytest.mark.parametrize("metered", [False, True])
def test_an_explicit_number_is_the_most_under_way_in_all_stages(metered):
    stages = Stages(10, 10, 10, concurrency=100)
    if metered:
        stages.dispatcher.admission.observe("", Load(0, 0, 0, 60_000), 4000, 0)
    stages.run()
    assert stages.most["all"] == 100
    assert stages.most["agent"] == (60 if metered else 100)


def test_an_attempt_that_ends_in_any_stage_leaves_nothing_behind():
    stages = Stages(20, 20, 20).run(200)
    dispatcher = stages.dispatcher
    assert all(dispatcher.stages[stage] for stage in ("setup", "waiting", "agent", "grading"))
    for job in [job for worker in dispatcher.placement.workers for job in dispatcher.jobs_on(worker)]:
        dispatcher.settle(job.identity.attempt_id, stages.now)
    assert not (dispatcher.jobs or +dispatcher.stages or dispatcher.admission.stats.running)
    assert not dispatcher.dispatch(stages.now)
    assert not any(actor.running or actor.unsettled for actor in dispatcher.placement.workers)


def test_a_review_needs_no_slot():
    stages = Stages(0, 10**6, 0).run(10)
    job = stages.job()
    stages.dispatcher.take(
        ReviewJob("review", job.group, 0, GroupReview((Outcome(job.identity, "scored"),))), Requirements(b"")
    )
    stages.dispatcher.dispatch(stages.now)
    assert stages.dispatcher.jobs["review"].stage == "review"


def test_the_members_of_a_group_are_set_up_on_one_worker_while_it_has_room():
    dispatcher = Dispatcher(Config.load(Source({"run": {"output": "unused"}}, Path())))
    placement, open_groups, workers = dispatcher.placement, OpenGroups(1, 0), {}
    for name, kind in [("a", "worker"), ("b", "worker"), ("proxy", "proxy")]:
        actor = Actor(name, kind, 2 if kind == "worker" else 9, 0, "node", address=NOWHERE)
        (placement.workers if kind == "worker" else placement.proxies).append(actor)
        placement.ready(actor, 0)
    for name, size in [("first", 2), ("second", 3)]:
        open_groups.admit(Group(name, "taskset", "chat", Task(id="t", prompt=""), "", size))

    def place_next():
        dispatcher.take(job := open_groups.ready.popleft(), Requirements(b"", sets_up=True))
        [worker] = dispatcher.dispatch(0)
        workers[job.id] = worker.id

    for _ in range(3):
        place_next()
    dispatcher.settle(next(iter(workers)), 0)
    place_next()
    place_next()
    assert "".join(workers.values()) == "aabba"
