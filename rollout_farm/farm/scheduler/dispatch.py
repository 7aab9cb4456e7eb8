"""Moves jobs through their stages, each of them bounded. It has no Ray, sockets or clock inside.

    queued -> setup -> waiting -> agent -> grading -> storing
       |                  ^-------------------'         ^
       '----------------------> review -----------------'

Only `agent` holds a slot. Set-up runs far enough ahead that a sandbox is waiting whenever a slot comes free.
"""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from rollout_farm.config.config import Config
from rollout_farm.farm.messages import Assignment, Order, Report
from rollout_farm.farm.scheduler.jobs import AttemptJob, Job, ReviewJob
from rollout_farm.farm.scheduler.placement import Actor, Changes, Need, Placement
from rollout_farm.farm.scheduler.quarantine import Quarantine
from rollout_farm.farm.scheduler.slots import Admission, Claim, GroupClaim

Stage = Literal["queued", "setup", "waiting", "agent", "grading", "review", "storing"]

FIXED_SLOTS = 64
"""Where no replica reports its load, and the config gives no number."""
_STAGE_SIZE = 2
"""Set-up may hold this many jobs for every slot, and so may grading and review together."""
_MARGIN = 2
"""On the set-ups that would just keep up, as they come in bursts and their times vary."""


@dataclass(frozen=True, slots=True)
class Requirements:
    """What the jobs of one group need."""

    task: bytes
    need: Need = field(default_factory=Need)
    image: str | None = None
    sets_up: bool = False


@dataclass(eq=False, slots=True)
class ActiveJob:
    job: Job
    requirements: Requirements
    claim: Claim
    number: int
    stage: Stage = "queued"
    placed_at: float = 0
    actors: tuple[Actor, Actor] = field(init=False)
    """Its sandbox actor and its proxy, once it has left the queue."""


class Dispatcher:
    def __init__(self, config: Config) -> None:
        self._most, self._group_size = config.run.concurrency, config.largest_group
        self.placement = Placement(config.workers, config.proxy.rollouts, self._most)
        self.admission = Admission(self._most or FIXED_SLOTS)
        self.stages: Counter[Stage] = Counter()
        self.jobs: dict[str, ActiveJob] = {}
        """Those whose outcomes have not been heard."""
        self.queues: dict[Need, deque[ActiveJob]] = {}
        self._nodes: dict[str, str | None] = {}
        """Ray's id of each node, by the name that outcomes have for it."""
        self.quarantine = Quarantine()
        self._group_claims: dict[str, GroupClaim] = {}
        self._group_workers: defaultdict[str, dict[Actor, None]] = defaultdict(dict)
        """Where the members of each group have been set up, as those on one worker can share a set-up."""
        self._numbers = itertools.count()
        self._setup_seconds, self._setups = 0.0, 0
        self._resize_at = -math.inf
        self._standby: Need | None = None

    def reconfigure(self, config: Config) -> None:
        """Rollouts under way go on, even if they are more than may now begin."""
        self._most, self._group_size = config.run.concurrency, config.largest_group
        self.placement.set_concurrency(self._most)
        self.admission.set_fixed(self._most or FIXED_SLOTS)

    def stand_by(self) -> None:
        """Keep one worker and its proxy while there is no work, so that a request never waits for them to start."""
        self._standby = Need()

    @property
    def under_way(self) -> int:
        return len(self.jobs) - self.stages["queued"] - self.stages["storing"]

    @property
    def _slot_for_each(self) -> bool:
        """Whether all that may be under way could run at once."""
        return self._most is not None and not self.admission.metered

    def room(self, now: float) -> int:
        """How many more jobs it should be given."""
        stages, slots = self.stages, self.admission.slots
        room = math.inf if self._most is None else self._most - self.under_way - stages["queued"]
        if not self._slot_for_each:
            if stages["grading"] + stages["review"] >= _STAGE_SIZE * slots:
                return 0
            stats = self.admission.stats
            known = 4 * stats.finished >= slots
            share = _MARGIN * self._setup_seconds / stats.lifetime(now) if known else 1 / 4
            ahead = min(self._group_size + math.ceil(share * slots), _STAGE_SIZE * slots)
            early = stages["queued"] + stages["setup"] + stages["waiting"]
            room = min(room, max(slots - stages["agent"], 0) + ahead - early)
        return int(max(room, 0))

    def take(self, job: Job, requirements: Requirements) -> None:
        number, id = next(self._numbers), job.id
        group = self._group_claims.setdefault(job.group.id, GroupClaim(number))
        group.members += 1
        active = self.jobs[id] = ActiveJob(job, requirements, Claim(id, group), number)
        self._enqueue(active)
        self.stages["queued"] += 1
        if self._standby is not None and isinstance(job, AttemptJob):
            self._standby = requirements.need

    def _enqueue(self, active: ActiveJob) -> None:
        job, requirements = active.job, active.requirements
        if (solo_task := self.quarantine.solo_task(job.identity)) != requirements.need.solo_task:
            requirements = active.requirements = replace(
                requirements, need=replace(requirements.need, solo_task=solo_task)
            )
        queue = self.queues.setdefault(requirements.need, deque())
        # The rest of its group is waiting for a review or a retry.
        (queue.appendleft if job.identity.attempt > 1 or isinstance(job, ReviewJob) else queue.append)(active)

    def dispatch(self, now: float) -> dict[Actor, Assignment]:
        """Place what there is room for, oldest first, and give out the slots that are free."""
        assignments: defaultdict[Actor, Assignment] = defaultdict(Assignment)
        placeable = dict(self.queues)
        while placeable:
            need = min(placeable, key=lambda need: placeable[need][0].number)
            queue = placeable[need]
            job = queue[0].job
            node = self._nodes.get(job.work.node) if isinstance(job, ReviewJob) and job.work.node else None
            beside = self._group_workers[job.group.id]
            if actors := self.placement.place(need, queue[0].requirements.image, node, beside):
                active = queue.popleft()
                if active.requirements.sets_up:
                    beside[actors[0]] = None
                active.actors, active.placed_at = actors, now
                assignments[actors[0]].orders.append(self._begin(active))
            if not queue:
                del self.queues[need]
            if not (queue and actors):
                del placeable[need]
        for claim, replica in self.admission.grant(now):
            active = self.jobs[claim.id]
            self._enter(active, "agent")
            assignments[active.actors[0]].grants.append((claim.id, replica if self.admission.has_choice else ""))
        return assignments

    def resize(self, now: float) -> Changes | None:
        """None if it is not due. It looks at every actor, so it is due the less often the more there are."""
        if now < self._resize_at:
            return None
        workers = len(self.placement.workers)
        self._resize_at = now + min(workers / 20, max(workers / 2000, 2))
        demand = {need: len(queue) for need, queue in self.queues.items()}
        return self.placement.rebalance(demand if self.jobs or self._standby is None else {self._standby: 1}, now)

    def hear(self, report: Report, now: float) -> None:
        for id, wanted in report.slot_requests:
            (self.ask if wanted else self.release)(id, now)
        for id in report.finished:
            self.finish(id, now)
        for outcome in report.held:
            if attempt := self.jobs.get(outcome.identity.attempt_id):
                self._nodes[outcome.node] = attempt.actors[0].node
        for id in report.settled:
            self.settle(id, now)

    def ask(self, id: str, now: float) -> None:
        """The attempt's agent is ready to run."""
        active = self.jobs[id]
        if active.stage == "setup":
            self._setups += 1
            weight = min(self._setups, 2 * self.admission.slots)
            self._setup_seconds += (now - active.placed_at - self._setup_seconds) / weight
        if active.stage in ("setup", "grading"):
            self._enter(active, "waiting")
            self.admission.ask(active.claim)

    def release(self, id: str, now: float) -> None:
        """Its agent has ended."""
        self.admission.release(self.jobs[id].claim, now)
        self._enter(self.jobs[id], "grading")

    def finish(self, id: str, now: float) -> None:
        """It no longer holds a sandbox or a place in its proxy."""
        if (active := self.jobs[id]).stage == "storing":
            return
        self.admission.release(active.claim, now)
        self.placement.finish(active.actors, active.requirements.need)
        self._enter(active, "storing")
        active.claim.group.members -= 1
        if not active.claim.group.members:
            del self._group_claims[active.job.group.id]
            self._group_workers.pop(active.job.group.id, None)

    def settle(self, id: str, now: float) -> None:
        """Its outcome has been heard."""
        active = self._remove(id, now)
        self.quarantine.survived(active.job.identity, active.requirements.need.solo_task)

    def lose(self, worker: Actor, running: Collection[str], now: float) -> tuple[list[Job], bool]:
        """The jobs that died with a worker, and whether their task is to blame. See `Quarantine.worker_died`."""
        jobs = [self._remove(job.id, now).job for job in self.jobs_on(worker)]
        blamed = self.quarantine.worker_died(worker.made_for.solo_task, [job.identity for job in jobs], running)
        queued, self.queues = [active for queue in self.queues.values() for active in queue], {}
        for active in queued:
            self._enqueue(active)
        return jobs, blamed

    def jobs_on(self, worker: Actor) -> list[Job]:
        active = (each for each in self.jobs.values() if each.stage != "queued")
        return [each.job for each in active if each.actors[0] is worker]

    def _remove(self, id: str, now: float) -> ActiveJob:
        self.finish(id, now)
        self.placement.settle((active := self.jobs.pop(id)).actors, now)
        self.stages["storing"] -= 1
        return active

    def _begin(self, active: ActiveJob) -> Order:
        """Where waiting to be asked would gain nothing, the slot goes with the order, which saves a round trip."""
        job, proxy = active.job, active.actors[1].address
        assert proxy is not None
        if not isinstance(job, AttemptJob):
            self._enter(active, "review")
        elif active.requirements.sets_up and not self._slot_for_each:
            self._enter(active, "setup")
        else:
            self._enter(active, "waiting")
            self.admission.ask(active.claim)
        task, asks = active.requirements.task, active.stage == "waiting"
        origin = job.origin if isinstance(job, AttemptJob) else None
        return Order(active.claim.id, job.work, task, job.seed, proxy, asks, job.group.revision, origin)

    def _enter(self, active: ActiveJob, stage: Stage) -> None:
        self.stages[active.stage] -= 1
        self.stages[stage] += 1
        active.stage = stage
