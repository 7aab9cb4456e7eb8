"""`serve` in virtual time. `Schedule` and `Dispatcher` are the farm's own, and are called as the driver calls them.

What is modelled is all that lies beyond them: actors, sandboxes, agents, engines and the trainer.
"""

import functools
import heapq
import itertools
import math
import random
import statistics
import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from benchmarks.simulator import workload
from benchmarks.simulator.engine import Engine, Hardware, Request
from benchmarks.simulator.trainer import Trainer, Updates
from benchmarks.simulator.virtual_time import NOWHERE, InstantSource, start_jobs
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.engines.load import Load
from rollout_farm.farm.plan import Group, group_id
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.capacity import reading_seconds
from rollout_farm.farm.scheduler.dispatch import Dispatcher, Requirements
from rollout_farm.farm.scheduler.placement import Need
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.store.commits import Commit
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome, Receipt

Routing = Literal["admission", "round-robin by call", "round-robin by rollout", "hash by group", "hash by rollout"]
_REPORT_SECONDS = 0.01
_script_of = functools.lru_cache(10_000)(workload.script_of)
"""Runs of one seed draw the same scripts."""


@dataclass(frozen=True)
class Setup:
    hardware: Hardware = workload.H200
    routing: Routing = "admission"
    """All but the first are baselines. Their engines' load is not read, so a rollout holds its place from set-up on."""
    concurrency: int | None = None
    max_staleness: int | None = workload.MAX_STALENESS
    straggler_seconds: float | None = None
    long_share: float = 0
    nodes: int = workload.NODES
    seed: int = 0
    replica_lag: int | None = None
    updates: Updates = Updates()  # noqa: RUF009


class Mark(NamedTuple):
    """The time, and the totals of all engines by then: seconds, and then the counts of `Costs`."""

    now: float = 0
    busy: float = 0
    paused: float = 0
    rereading: float = 0
    iterations: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    decode_context: float = 0
    prefill_context: float = 0


class Sampled(NamedTuple):
    """A rollout that has ended."""

    script: workload.Script
    oldest_version: int
    tokens: int
    token_versions: int


@dataclass(eq=False, slots=True)
class _Rollout:
    id: str
    job: object
    script: workload.Script
    began: float
    asked: bool
    ready_at: float = math.inf
    replica: int | None = None
    tokens: int = 0
    turn: int = 0
    read_tokens: int = 0
    oldest_version: float = math.inf
    token_versions: int = 0
    """The sum over its sampled tokens. A whole reply counts with the version at its call."""
    waited: float = 0


class Farm:
    _TICK = 1
    """Seconds between the driver's turns while it has no news."""

    def __init__(self, setup):
        self.setup, replicas = setup, setup.nodes - 1
        sections = {
            "run": {"output": "unused", "group_size": workload.GROUP_SIZE, "concurrency": setup.concurrency},
            "shards": {"groups_per_step": round(workload.GROUPS_PER_STEP * replicas / (workload.NODES - 1))},
            "serve": {"max_staleness": setup.max_staleness, "max_unread_mb": 16_384 * replicas},
            "workers": {"overcommit": workload.OVERCOMMIT},
        }
        sections["serve"] |= {"straggler_seconds": setup.straggler_seconds, "replica_lag": setup.replica_lag}
        config = Config.load(Source(sections, Path()))
        self.run_state = RunState(config, "serve")
        self.schedule, self.dispatcher = Schedule(config, "serve", self.run_state), Dispatcher(config)
        self.dispatcher.placement.node_sizes = [Need(*workload.SANDBOX_NODE)]
        self.dispatcher.admission.set_replicas([str(at) for at in range(replicas)])
        self.engines = [Engine(setup.hardware) for _ in range(replicas)]
        self.now = self.driver_seconds = self.finished = self.moves = 0
        self.trained_at = []
        """A `Mark` for each step, from when the farm had taken its weights."""
        self.steps = []
        """The groups of each step, each as a list of `Sampled`."""
        self._trainer, self._sampled = Trainer(self, config, setup.updates), defaultdict(list)
        self._lengths, self._is_trained = [], {}
        self._events, self._numbers, self._turns = [], itertools.count(), itertools.count()
        self._source = InstantSource(map(self._group, itertools.count()))
        self._rollouts, self._images, self._news, self._outcomes = {}, {}, [], []
        self._vacant, self._nodes = deque(), itertools.count()
        self._turn_due = False
        self.after(0, self._tick)
        for replica in range(replicas) if setup.routing == "admission" else ():
            self.after(replica / replicas, self._read, replica)

    def run(self, steps=math.inf, until=math.inf):
        events = self._events
        while len(self.trained_at) < steps and self.now < until:
            self.now, _, happen, arguments = heapq.heappop(events)
            happen(*arguments)
        return self

    def bias(self):
        """How likely one of the longest rollouts is to be trained on, as a multiple of the others. 1 is no bias.

        It counts the groups that have been put in a step or dropped.
        """
        fates = [self._is_trained[id] for _, id in sorted(self._lengths, reverse=True) if id in self._is_trained]
        longest = max(round(workload.LONG_SHARE * len(fates)), 1)
        return statistics.mean(fates[:longest]) / statistics.mean(fates[longest:])

    def after(self, seconds, happen, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._numbers), happen, arguments))

    def _group(self, number):
        round, task = divmod(number, workload.TASKS)
        id = group_id("swe", "bash", f"{self.setup.seed}/{task}", round)
        return Group(id, "swe", "bash", Task(id=str(task), prompt=""), "", workload.GROUP_SIZE)

    # The driver.

    def _tick(self):
        self.after(self._TICK, self._tick)
        self._turn()

    def _report(self, hear, *arguments):
        self._news.append((hear, arguments))
        if not self._turn_due:
            self._turn_due = True
            self.after(_REPORT_SECONDS, self._turn)

    def _turn(self):
        schedule, dispatcher, now, started = self.schedule, self.dispatcher, self.now, time.thread_time()
        for hear, arguments in self._news:
            hear(*arguments, now)
        schedule.check(schedule.settle(self._outcomes, now))
        self._news, self._outcomes, self._turn_due = [], [], False
        for plan in (decisions := schedule.decide(now)).plans:
            self.run_state.committed(Commit(0, steps=(plan.step,)))
        assignments = start_jobs(schedule, dispatcher, self._source, now, self._requirements)
        changes = dispatcher.resize(now)
        self.driver_seconds += time.thread_time() - started

        for id in decisions.dropped:
            self._is_trained[id] = False
        for plan in decisions.plans:
            self._is_trained |= dict.fromkeys(plan.group_ids, True)
            self.steps.append([self._sampled.pop(id) for id in plan.group_ids])
        if changes:
            self._resize(changes)
        for worker, assignment in assignments.items():
            for order in assignment.orders:
                self._set_up(dispatcher.jobs[order.id].job, worker.node, order.slot_requested)
            for id, replica in assignment.grants:
                self._granted(self._rollouts.get(id), int(replica or 0))
        self._trainer.turn()

    def _requirements(self, job):
        return Requirements(b"", Need(*workload.SANDBOX), job.group.task.id, sets_up=True)

    def _read(self, replica):
        self.after(reading_seconds(len(self.engines)), self._read, replica)
        if self.now >= self.engines[replica].paused_until:
            reading = (str(replica), self._load(replica), workload.CONTEXT_WINDOW)
            self._news.append((self.dispatcher.admission.observe, reading))

    def _load(self, replica):
        engine = self.engines[replica]
        return Load(len(engine.running), len(engine.waiting), engine.used, engine.hardware.cache_tokens)

    # Ray and the trainer.

    def _resize(self, changes):
        self._vacant.extendleft(actor.node for actor in changes.stop if actor.kind == "worker")
        for actor in changes.start:
            if actor.kind == "worker":
                if not self._vacant:
                    self._vacant += [f"node-{next(self._nodes)}"] * int(workload.SANDBOX_NODE[0] // actor.block.cpus)
                actor.node = self._vacant.popleft()
            actor.address = NOWHERE
            self.after(workload.ACTOR_SECONDS, self._report, self.dispatcher.placement.ready, actor)

    def pause(self, replica, seconds, keep_cache):
        self.engines[replica].pause(self.now, seconds, keep_cache)
        self._expect(replica)

    def mark(self):
        """A step's weights have been taken."""
        totals = [(each.busy_seconds, each.paused_seconds, each.rereading_seconds, *each.work) for each in self.engines]
        self.trained_at.append(Mark(self.now, *map(sum, zip(*totals, strict=True))))

    # One rollout.

    def _set_up(self, job, node, asked):
        task, member = int(job.group.task.id), int(job.identity.rollout_id.rpartition("-")[2])
        script = self._script(task, member)
        if self.setup.long_share and random.Random(job.seed).random() < self.setup.long_share:
            (reply, result, seconds), *rest = script.turns
            script = replace(script, turns=[(reply, result, seconds + workload.LONG_SECONDS), *rest])
        rollout = self._rollouts[job.identity.attempt_id] = _Rollout(
            job.identity.attempt_id, job, script, self.now, asked, tokens=script.prompt_tokens
        )
        pulled_at = self._images.setdefault((node, task), self.now + script.pull_seconds)
        self.after(max(pulled_at - self.now, 0) + script.setup_seconds, self._prepared, rollout)

    def _script(self, task, member):
        return _script_of(self.setup.seed, task, member)

    def _prepared(self, rollout):
        rollout.ready_at = self.now
        if rollout.replica is not None:
            self._start(rollout)
        elif not rollout.asked:
            self._report(self.dispatcher.ask, rollout.id)

    def _granted(self, rollout, replica):
        moved, rollout.replica = rollout.replica is not None, replica
        self.moves += moved
        if not moved and rollout.ready_at <= self.now:
            self._start(rollout)

    def _start(self, rollout):
        rollout.waited = self.now - rollout.ready_at
        identity, routing = rollout.job.identity, self.setup.routing
        if routing == "round-robin by rollout":
            rollout.replica = next(self._turns) % len(self.engines)
        elif routing.startswith("hash"):
            key = identity.group_id if routing == "hash by group" else identity.rollout_id
            rollout.replica = xxhash.xxh3_64_intdigest(key.encode()) % len(self.engines)
        self._call(rollout)

    def _call(self, rollout):
        if self.setup.routing == "round-robin by call":
            rollout.replica = next(self._turns) % len(self.engines)
        engine, script = self.engines[rollout.replica], rollout.script
        rollout.read_tokens += rollout.tokens
        due, reply = engine.due, script.turns[rollout.turn][0]
        version = self._trainer.held[str(rollout.replica)]
        rollout.token_versions += reply * version
        if version < rollout.oldest_version:
            rollout.oldest_version = version
        engine.submit(Request(rollout, rollout.job.group.id, script.prompt_tokens, rollout.tokens, reply), self.now)
        if engine.due != due:
            self._expect(rollout.replica)

    def _expect(self, replica):
        engine = self.engines[replica]
        heapq.heappush(self._events, (engine.due, next(self._numbers), self._advance, (replica,)))

    def _advance(self, replica):
        engine = self.engines[replica]
        if engine.due != self.now:
            return
        for request in engine.advance():
            rollout = request.conversation
            turns = rollout.script.turns
            _, result, seconds = turns[rollout.turn]
            rollout.tokens, rollout.turn = request.tokens + result, rollout.turn + 1
            self.after(seconds, self._call if rollout.turn < len(turns) else self._grade, rollout)
        if engine.due < math.inf:
            heapq.heappush(self._events, (engine.due, next(self._numbers), self._advance, (replica,)))

    def _grade(self, rollout):
        self._report(self.dispatcher.release, rollout.id)
        self.after(rollout.script.grading_seconds, self._finish, rollout, self.run_state.version)

    def _finish(self, rollout, version):
        turns, identity = rollout.script.turns, rollout.job.identity
        sampled = sum(reply for reply, _, _ in turns)
        sizes = (len(turns), rollout.read_tokens, sampled, 0, (rollout.tokens,), (sampled,))
        receipt = Receipt("", *sizes, rollout.oldest_version, version, None)
        timing = {"total": self.now - rollout.began, "slot": rollout.waited}
        self._outcomes.append(Outcome(identity, "scored", len(turns) % 2, timing=timing, receipt=receipt))
        self._report(self.dispatcher.settle, self._rollouts.pop(rollout.id).id)
        self._lengths.append((timing["total"] - timing["slot"], identity.group_id))
        self._sampled[identity.group_id].append(
            Sampled(rollout.script, rollout.oldest_version, sampled, rollout.token_versions)
        )
        self.finished += 1


class HollowFarm(Farm):
    """For the driver's cost, which never sees a turn. An agent is one event, and its engine has a steady pace."""

    _TICK = 0.25
    _TOKEN_SECONDS, _SHARE_RUNNING, _CONTEXT = 0.028, 0.7, 21_000

    def __init__(self, setup):
        super().__init__(setup)
        self._agents, self._scripts = [0] * len(self.engines), {}

    def _script(self, task, member):
        """A few are used again and again, as one turn that takes as long as all."""
        if (key := (task % 256, member)) not in self._scripts:
            script = super()._script(*key)
            seconds = sum(reply * self._TOKEN_SECONDS + tool for reply, _, tool in script.turns)
            self._scripts[key] = replace(script, turns=[(1, 0, seconds)])
        return self._scripts[key]

    def _call(self, rollout):
        self._agents[rollout.replica] += 1
        rollout.oldest_version = self._trainer.held[str(rollout.replica)]
        self.after(rollout.script.turns[0][2], self._end, rollout, rollout.replica)

    def _end(self, rollout, replica):
        self._agents[replica] -= 1
        self._grade(rollout)

    def _load(self, replica):
        running = math.ceil(self._agents[replica] * self._SHARE_RUNNING)
        return Load(running, 0, running * self._CONTEXT, self.setup.hardware.cache_tokens)
