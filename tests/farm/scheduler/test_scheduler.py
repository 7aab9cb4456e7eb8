"""The scheduler's decisions, driven in virtual time."""

import heapq
import math
import random
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from benchmarks.simulator.virtual_time import InstantSource, at_once
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import RunError
from rollout_farm.farm.plan import mixed
from rollout_farm.farm.report.summary import Results
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.task_source import training_groups
from rollout_farm.store.commits import Commit
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Identity, Outcome, Receipt


def member(job):
    return int(job.identity.rollout_id.rpartition("-")[2])


def parity(job):
    return int(job.group.task.answer) % 2


class Simulation:
    """`reward(job)` is None for a failure. The trainer takes `train` seconds a step."""

    def __init__(self, mode, reward=member, seconds=lambda job: 1, train=1, **sections):
        sections = {"tasksets": [{"id": "arithmetic", "count": 20}], "shards": {"groups_per_step": 4}} | sections
        sections["run"] = {"output": "unused", "group_size": 4, "concurrency": 64} | sections.get("run", {})
        self.config = Config.load(Source(sections, Path()))
        self.run_state = RunState(self.config, mode)
        self.schedule = Schedule(self.config, mode, self.run_state)
        self.source = InstantSource(training_groups(self.config, mode, self.run_state))
        self.reward, self.seconds, self.train, self.stragglers = reward, seconds, train, []
        self.now, self.trained_at, self.running, self.started, self.plans, self.outcomes = 0, None, [], [], [], {}

    def ended(self, job, outcome):
        return outcome

    def run(self, until=10_000):
        while not self.schedule.done and self.now < until:
            self.tick()
        return self

    def tick(self):
        schedule, run_state = self.schedule, self.run_state
        self.now += 0.5
        due = []
        while self.running and self.running[0][0] <= self.now:
            due.append(heapq.heappop(self.running)[2])
        schedule.check(schedule.settle(due, self.now))
        decisions = schedule.decide(self.now)
        self.stragglers += decisions.stragglers
        for plan in decisions.plans:
            self.plans.append(plan)
            run_state.committed(Commit(0, steps=(plan.step,)))
        if self.trained_at is not None and self.now >= self.trained_at:
            run_state.version, self.trained_at = run_state.version + 1, None
        if self.trained_at is None and run_state.version < run_state.steps_written:
            self.trained_at = self.now + self.train

        room = self.config.run.concurrency - len(self.running)
        for job in at_once(schedule.next_jobs(self.source, room, self.now, len(self.running), len(self.running))):
            self.started.append(job)
            receipt = Receipt("file", 1, 10, 5, 0, (15,), (5,), run_state.version, run_state.version, None)
            timing = {"total": self.seconds(job)}
            if (reward := self.reward(job)) is None:
                outcome = Outcome(job.identity, "failed", error="engine: down", component="engine", retry=True)
            else:
                outcome = Outcome(job.identity, "scored", float(reward), timing=timing, receipt=receipt)
            self.outcomes[job.identity.trace_id] = outcome = self.ended(job, outcome)
            heapq.heappush(self.running, (self.now + timing["total"], len(self.started), outcome))

    def trained(self):
        return [(plan.step, self.outcomes[trace.trace_id], trace) for plan in self.plans for trace in plan.traces]

    def fates(self):
        return {row["fate"]: row["rollouts"] for row in self.run_state.spending.as_rows()}


def test_every_rollout_is_sharded_once_and_the_last_step_may_be_short():
    run = Simulation("generate", shards={"groups_per_step": 8}, run={"concurrency": 6}).run()
    assert [len(plan.group_ids) for plan in run.plans] == [8, 8, 4]
    assert set(Counter(outcome.identity.rollout_id for _, outcome, _ in run.trained()).values()) == {1}
    assert len(run.trained()) == 80


def test_a_failure_is_retried_as_a_new_attempt_with_the_same_seed():
    run = Simulation("generate", reward=lambda job: 1 if job.identity.attempt == 3 else None).run()
    tries = [job for job in run.started if job.identity.rollout_id == run.started[0].identity.rollout_id]
    assert [job.identity.attempt for job in tries] == [1, 2, 3]
    assert (len({job.identity.trace_id for job in tries}), len({job.seed for job in tries})) == (3, 1)
    assert (run.run_state.summary()["failed"], run.fates()) == (0, {"failed": 160, "trained": 80})


def test_a_failed_member_stays_out_of_its_groups_baseline():
    run = Simulation("generate", reward=lambda job: [1, None, 0, 0][member(job)]).run()
    assert [trace.advantage for trace in run.plans[0].traces[:3]] == pytest.approx([2 / 3, -1 / 3, -1 / 3])
    summary = run.run_state.summary()
    assert (summary["scored"], summary["failed"], summary["mean_reward"]) == (60, 20, pytest.approx(1 / 3))


def test_a_group_with_one_survivor_is_not_sharded():
    run = Simulation("generate", reward=lambda job: 1 if member(job) == 0 or parity(job) else None).run()
    assert {trace.group_size for _, _, trace in run.trained()} == {4}
    assert run.fates()["too_few"] == 20 - len(run.trained()) // 4 > 0


def test_a_run_in_which_nearly_everything_fails_stops_early_and_says_why():
    run = Simulation("eval", reward=lambda job: None, tasksets=[{"id": "arithmetic", "count": 1000}])
    with pytest.raises(RunError, match="32 of the last 32 rollouts failed, most often with: engine: down"):
        run.run()
    assert len(run.started) < 1000


def test_strict_mode_stops_at_the_first_failure():
    with pytest.raises(RunError, match="max_failed is 0: engine: down"):
        Simulation("eval", reward=lambda job: member(job) or None, run={"max_failed": 0}).run()


@pytest.mark.parametrize("max_staleness", [0, 1, 3])
def test_slow_tasks_are_trained_too_and_no_sample_is_too_stale(max_staleness):
    serve = {"steps": 20, "max_staleness": max_staleness}
    run = Simulation("serve", seconds=lambda job: 30 if parity(job) else 1, train=5, serve=serve).run()
    assert (len(run.plans), run.fates()) == (20, {"trained": 320})
    assert max(step - outcome.receipt.policy_start for step, outcome, _ in run.trained()) == max_staleness


def test_a_straggler_holds_a_step_only_so_long_and_the_open_groups_shows_who_was_dropped():
    serve = {"steps": 10, "max_staleness": 2, "straggler_seconds": 2}
    slow = set()

    def seconds(job):
        slow.update([] if slow else [job.group.id])
        return 6 if job.group.id in slow else 1

    run = Simulation("serve", seconds=seconds, serve=serve).run()
    assert len(run.plans) == 10
    assert run.fates()["stale"] == 4
    assert not slow & {outcome.identity.group_id for _, outcome, _ in run.trained()}
    assert max(step - outcome.receipt.policy_start for step, outcome, _ in run.trained()) <= 2


def with_long_rollouts(share, group_size, **serve):
    """That share of the rollouts, on any task, take as long as 15 of the trainer's steps."""

    def seconds(job):
        return 30 if random.Random(job.seed).random() < share else 1

    run = {"group_size": group_size, "concurrency": 1024, "seed": 17}
    return Simulation("serve", seconds=seconds, train=2, serve=serve, run=run)


def shares_trained(run, jobs):
    """Of the long ones, and of the short."""
    trained = {outcome.identity for _, outcome, _ in run.trained()}
    kinds = ([job.identity in trained for job in jobs if run.seconds(job) == seconds] for seconds in (30, 1))
    return [sum(kind) / len(kind) for kind in kinds]


@pytest.mark.heavy
@pytest.mark.parametrize("group_size", [4, 16])
def test_by_default_long_rollouts_are_trained_as_often_as_short_ones_at_nearly_the_same_pace(group_size):
    steps = []
    for share in (0, 0.04):
        run = with_long_rollouts(share, group_size).run(until=100)
        begun, first = list(run.started), run.run_state.version
        steps.append(run.run(until=300).run_state.version - first)
    assert shares_trained(run, begun) == [1, 1]
    assert steps[1] > 0.95 * steps[0] == 0.95 * 100
    ages = [step - outcome.receipt.policy_start for step, outcome, _ in run.trained()]
    assert 15 <= max(ages) <= 25


@pytest.mark.parametrize("max_staleness", [None, 4, 0])
def test_a_run_with_a_last_step_trains_every_long_rollout_that_it_began(max_staleness):
    run = with_long_rollouts(0.04, 4, steps=40, max_staleness=max_staleness).run()
    assert (len(run.plans), shares_trained(run, run.started)) == (40, [1, 1])
    if max_staleness is not None:
        assert max(step - outcome.receipt.policy_start for step, outcome, _ in run.trained()) == max_staleness


def test_only_a_bound_on_the_wait_brings_the_bias():
    run = with_long_rollouts(0.04, 4, steps=40, max_staleness=4, straggler_seconds=2).run()
    long, short = shares_trained(run, run.started)
    assert long < 0.2 < 0.8 < short


def test_a_farm_that_gets_no_weights_stops_four_steps_ahead_by_default():
    run = Simulation("serve", train=math.inf).run(until=100)
    assert (len(run.plans), run.running) == (5, [])


def one_slow_group(seconds, others=1):
    slow = set()

    def seconds_of(job):
        slow.update([] if slow else [job.group.id])
        return seconds if job.group.id in slow else others

    return seconds_of


@pytest.mark.parametrize(("steps", "max_staleness"), [(40, 0), (2, 4)])
def test_a_spare_group_takes_the_place_of_a_straggler_that_pacing_would_wait_for(steps, max_staleness):
    serve = {"steps": steps, "max_staleness": max_staleness, "straggler_seconds": 10}
    run = Simulation("serve", seconds=one_slow_group(60), serve=serve).run(until=20)
    assert len(run.plans) >= 2
    run.run()
    assert [len(plan.group_ids) for plan in run.plans] == [4] * steps
    assert max(step - outcome.receipt.policy_start for step, outcome, _ in run.trained()) <= max_staleness
    assert (len(run.started), run.stragglers) == (16 * steps + 4, [run.started[0].group.task.id])
    assert run.fates().get("stale") == (None if max_staleness else 4)


@pytest.mark.parametrize("seconds", [one_slow_group(9), one_slow_group(190, others=100)])
def test_no_spare_is_begun_for_a_group_that_is_only_somewhat_slower(seconds):
    serve = {"steps": 10, "max_staleness": 0, "straggler_seconds": 10}
    run = Simulation("serve", seconds=seconds, serve=serve).run()
    assert (len(run.started), run.fates()) == (160, {"trained": 160})


def test_serve_starts_the_tasks_first_that_took_longest_before():
    tasksets, serve = [{"id": "arithmetic", "count": 4}], {"steps": 4, "max_staleness": 0}
    lengths = {}

    def seconds(job):
        return lengths.setdefault(job.group.task.id, 1 + len(lengths))

    run = Simulation("serve", seconds=seconds, tasksets=tasksets, serve=serve).run()
    assert [lengths[job.group.task.id] for job in run.started[32::4]] == [4, 3, 2, 1] * 2


def test_eval_ends_sooner_for_starting_long_tasks_first_but_not_under_a_budget(monkeypatch):
    monkeypatch.setattr(Task, "expected_seconds", property(lambda task: 1 + int(task.answer)))
    runs = [
        Simulation("eval", seconds=lambda job: job.group.task.expected_seconds, run={"concurrency": 16}, **budget).run()
        for budget in ({}, {"budget": {"calls": 10**6}})
    ]
    ordered, plain = ([job.group.task.expected_seconds for job in run.started] for run in runs)
    assert ordered == sorted(plain, reverse=True) != plain
    assert runs[0].now < runs[1].now


def test_eval_learns_which_taskset_is_slow():
    tasksets = [{"id": "arithmetic", "name": name, "count": 20} for name in ("quick", "slow")]
    seconds = {"quick": 1, "slow": 10}
    run = Simulation("eval", seconds=lambda job: seconds[job.group.taskset], tasksets=tasksets, run={"concurrency": 8})
    assert {job.group.taskset for job in run.run().started[-40:]} == {"quick"}


@pytest.mark.parametrize(
    ("serve", "steps"), [({"max_staleness": 2}, 3), ({"max_staleness": 50, "max_unread_mb": 0.001}, 4)]
)
def test_a_paused_trainer_stops_admission(serve, steps):
    run = Simulation("serve", train=math.inf, serve=serve).run(until=100)
    assert (len(run.plans), run.running) == (steps, [])
    assert run.schedule.holding_for() == "the trainer's weights after version 0"


def test_routed_experts_count_towards_the_unread_shards():
    class WithExperts(Simulation):
        def ended(self, job, outcome):
            return msgspec.structs.replace(outcome, receipt=msgspec.structs.replace(outcome.receipt, expert_bytes=360))

    serve = {"max_staleness": 20, "max_unread_mb": 0.1}
    plain, routed = (kind("serve", train=math.inf, serve=serve).run(until=100) for kind in (Simulation, WithExperts))
    assert len(routed.plans) <= 4 < len(plain.plans)


def test_groups_with_equal_rewards_are_replaced_but_still_measured():
    serve = {"steps": 5, "max_staleness": 0, "drop_equal_rewards": True}
    run = Simulation("serve", reward=lambda job: parity(job) * (member(job) % 2), serve=serve).run()
    assert [len(plan.group_ids) for plan in run.plans] == [4] * 5
    assert all(trace.advantage for _, _, trace in run.trained())
    summary = run.run_state.summary()
    assert summary["scored"] == 80 + run.fates()["equal_rewards"]
    assert summary["mean_reward"] == pytest.approx(40 / summary["scored"])


def test_generate_drops_groups_with_equal_rewards_too_and_may_drop_them_all():
    serve = {"drop_equal_rewards": True}
    run = Simulation("generate", reward=lambda job: parity(job) * (member(job) % 2), serve=serve).run()
    assert run.trained() and all(trace.advantage for _, _, trace in run.trained())
    assert run.fates() == {"trained": len(run.trained()), "equal_rewards": 80 - len(run.trained())}
    run = Simulation("generate", reward=lambda job: 0, tasksets=[{"id": "arithmetic", "count": 150}], serve=serve)
    assert run.run().fates() == {"equal_rewards": 600}


def test_a_run_that_drops_every_group_says_so():
    with pytest.raises(RunError, match="were all dropped"):
        Simulation("serve", reward=lambda job: 0, serve={"drop_equal_rewards": True}).run()


def test_the_curriculum_favours_tasks_whose_rewards_vary_and_forgets_none():
    shares = []
    for curriculum in (False, True):
        serve = {"steps": 100, "curriculum": curriculum}
        late = Simulation("serve", reward=lambda job: parity(job) * member(job), serve=serve).run().started[800:]
        shares.append(sum(map(parity, late)) / len(late))
    assert 0 < 1 - shares[1] < (1 - shares[0]) / 3


def test_tasksets_mix_by_weight():
    tasksets = [{"id": "arithmetic", "name": "a", "weight": 3}, {"id": "arithmetic", "name": "b", "count": 2}]
    run = Simulation("serve", tasksets=tasksets, serve={"steps": 10}).run()
    assert Counter(outcome.identity.taskset for _, outcome, _ in run.trained()) == {"a": 120, "b": 40}
    assert "".join(mixed([(iter("aaaa"), 2), (iter("bbbb"), 1)])) == "abaababb"


def test_the_seed_alone_sets_the_order_of_tasks():
    orders = [[job.group.task.id for job in Simulation("eval", run={"seed": seed}).run().started] for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[0]) == sorted(orders[2])


def results_of(*groups):
    results, identity = Results(), Identity("", "", 1, "", "", "", "", "")
    for rewards in groups:
        results.add([Outcome(identity, "scored", reward) for reward in rewards], 1.0, len(rewards))
    return results


def test_pass_at_k_is_the_unbiased_estimate():
    passes = results_of([1, 0, 0, 0], [0, 0, 0, 0]).as_dict()["pass_at_k"]
    assert passes == pytest.approx({"1": 0.125, "2": 0.25, "4": 0.5})


def test_the_interval_takes_tasks_and_not_rollouts_as_independent():
    once, repeated = (results_of(*[[1] * n, [0] * n] * 50).interval() for n in (1, 16))
    assert [*once, *repeated] == pytest.approx([0.403, 0.597] * 2, abs=0.001)
    assert results_of(*[[0]] * 10).interval() == pytest.approx((0, 0.2775), abs=0.001)
    assert results_of([2], [4]).interval() == pytest.approx((1.04, 4.96))
    assert results_of([1, -0.25], [-0.25, 1]).interval() is None
