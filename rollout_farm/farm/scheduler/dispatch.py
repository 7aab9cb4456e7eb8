"""Moves attempts through their stages, each of them bounded. It has no Ray, sockets or clock inside.

    queued -> setup -> waiting -> agent -> grading -> storing
                          ^-------------------'

Only `agent` holds a slot. Set-up runs far enough ahead that a sandbox is waiting whenever a slot comes free.
"""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from rollout_farm.config.config import Config
from rollout_farm.farm.scheduler.groups import Job
from rollout_farm.farm.scheduler.placement import Changes, Need, Placement, Seat
from rollout_farm.farm.scheduler.quarantine import Quarantine
from rollout_farm.farm.scheduler.slots import Admission, Claim, Party

Stage = Literal["queued", "setup", "waiting", "agent", "grading", "storing"]

FIXED_SLOTS = 64
"""Where no replica reports its load, and the config gives no number."""
_STAGE_SIZE = 2
"""Set-up and grading may each hold this many attempts for every slot."""
_MARGIN = 2
"""On the set-ups that would just keep up, as they come in bursts and their times vary."""


@dataclass(frozen=True, slots=True)
class Parcel:
    """What the attempts of one group have in common."""

    task: bytes
    need: Need = field(default_factory=Need)
    image: str | None = None
    sets_up: bool = False


@dataclass(eq=False, slots=True)
class Placed:
    job: Job
    parcel: Parcel
    claim: Claim
    number: int
    stage: Stage = "queued"
    placed_at: float = 0
    seats: tuple[Seat, Seat] = field(init=False)
    """Its sandbox actor and its proxy, once it has left the queue."""


@dataclass(slots=True)
class Errand:
    """For one sandbox actor."""

    starts: list[tuple[Placed, bool]] = field(default_factory=list)
    """Each with whether its slot has been asked for already."""
    grants: list[tuple[str, str]] = field(default_factory=list)
    """An attempt, and the replica for its agent."""


class Dispatcher:
    def __init__(self, config: Config) -> None:
        self._most, self._group_size = config.run.concurrency, config.run.group_size
        self.placement = Placement(config.workers, config.proxy.rollouts, self._most)
        self.admission = Admission(self._most or FIXED_SLOTS)
        self.stages: Counter[Stage] = Counter()
        self.attempts: dict[str, Placed] = {}
        """Those whose outcomes have not been heard."""
        self.queues: dict[Need, deque[Placed]] = {}
        self.nodes: dict[str, str | None] = {}
        """By the name that outcomes have for it."""
        self._quarantine = Quarantine()
        self._parties: dict[str, Party] = {}
        self._numbers = itertools.count()
        self._setup_seconds, self._setups = 0.0, 0
        self._resize_at = -math.inf

    @property
    def under_way(self) -> int:
        return len(self.attempts) - self.stages["queued"] - self.stages["storing"]

    @property
    def _slot_each(self) -> bool:
        """Whether all that may be under way could run at once."""
        return self._most is not None and not self.admission.metered

    def room(self, now: float) -> int:
        """How many more jobs it should be given."""
        stages, slots = self.stages, self.admission.slots
        room = math.inf if self._most is None else self._most - self.under_way - stages["queued"]
        if not self._slot_each:
            if stages["grading"] >= _STAGE_SIZE * slots:
                return 0
            habits = self.admission.habits
            known = 4 * habits.finished >= slots
            share = _MARGIN * self._setup_seconds / habits.lifetime(now) if known else 1 / 4
            ahead = min(self._group_size + math.ceil(share * slots), _STAGE_SIZE * slots)
            early = stages["queued"] + stages["setup"] + stages["waiting"]
            room = min(room, max(slots - stages["agent"], 0) + ahead - early)
        return int(max(room, 0))

    def take(self, job: Job, parcel: Parcel) -> None:
        number, id = next(self._numbers), job.identity.attempt_id
        party = self._parties.setdefault(job.group.id, Party(number))
        party.members += 1
        placed = self.attempts[id] = Placed(job, parcel, Claim(id, party), number)
        self._enqueue(placed)
        self.stages["queued"] += 1

    def _enqueue(self, placed: Placed) -> None:
        job, parcel = placed.job, placed.parcel
        if (lane := self._quarantine.lane(job.identity)) != parcel.need.lane:
            parcel = placed.parcel = replace(parcel, need=replace(parcel.need, lane=lane))
        queue = self.queues.setdefault(parcel.need, deque())
        # The rest of its group is waiting for a review or a retry.
        (queue.appendleft if job.review or job.identity.attempt > 1 else queue.append)(placed)

    def dispatch(self, now: float) -> dict[Seat, Errand]:
        """Place what there is room for, oldest first, and give out the slots that are free."""
        errands: defaultdict[Seat, Errand] = defaultdict(Errand)
        hopeful = dict(self.queues)
        while hopeful:
            need = min(hopeful, key=lambda need: hopeful[need][0].number)
            queue = hopeful[need]
            review = queue[0].job.review
            node = self.nodes.get(review.node) if review and review.node else None
            if seats := self.placement.place(need, queue[0].parcel.image, node):
                placed = queue.popleft()
                placed.seats, placed.placed_at = seats, now
                errands[seats[0]].starts.append((placed, self._begin(placed)))
            if not queue:
                del self.queues[need]
            if not (queue and seats):
                del hopeful[need]
        for claim, replica in self.admission.grant(now):
            placed = self.attempts[claim.id]
            self._enter(placed, "agent")
            errands[placed.seats[0]].grants.append((claim.id, replica))
        return errands

    def resize(self, now: float) -> Changes | None:
        """None if it is not due. It looks at every actor, so it is due the less often the more there are."""
        if now < self._resize_at:
            return None
        workers = len(self.placement.workers)
        self._resize_at = now + min(workers / 20, max(workers / 2000, 2))
        return self.placement.rebalance({need: len(queue) for need, queue in self.queues.items()}, now)

    def ask(self, id: str, now: float) -> None:
        """The attempt's agent is ready to run."""
        placed = self.attempts[id]
        if placed.stage == "setup":
            self._setups += 1
            weight = min(self._setups, 2 * self.admission.slots)
            self._setup_seconds += (now - placed.placed_at - self._setup_seconds) / weight
        if placed.stage in ("setup", "grading"):
            self._enter(placed, "waiting")
            self.admission.ask(placed.claim)

    def release(self, id: str, now: float) -> None:
        """Its agent has ended."""
        self.admission.release(self.attempts[id].claim, now)
        self._enter(self.attempts[id], "grading")

    def finish(self, id: str, now: float) -> None:
        """It no longer holds a sandbox or a place in its proxy."""
        if (placed := self.attempts[id]).stage == "storing":
            return
        self.admission.release(placed.claim, now)
        self.placement.finish(placed.seats, placed.parcel.need)
        self._enter(placed, "storing")
        placed.claim.party.members -= 1
        if not placed.claim.party.members:
            del self._parties[placed.job.group.id]

    def settle(self, id: str, now: float) -> None:
        """Its outcome has been heard."""
        placed = self._remove(id, now)
        self._quarantine.survived(placed.job.identity, placed.parcel.need.lane)

    def lose(self, worker: Seat, running: Collection[str], now: float) -> list[Job]:
        """The jobs that died with a worker. `running` are the traces whose tasks' own code it was in."""
        jobs = [self._remove(job.identity.attempt_id, now).job for job in self.on(worker)]
        self._quarantine.worker_died(worker.made_for.lane, [job.identity for job in jobs], running)
        queued, self.queues = [placed for queue in self.queues.values() for placed in queue], {}
        for placed in queued:
            self._enqueue(placed)
        return jobs

    def on(self, worker: Seat) -> list[Job]:
        placed = (each for each in self.attempts.values() if each.stage != "queued")
        return [each.job for each in placed if each.seats[0] is worker]

    def _remove(self, id: str, now: float) -> Placed:
        self.finish(id, now)
        self.placement.settle((placed := self.attempts.pop(id)).seats, now)
        self.stages["storing"] -= 1
        return placed

    def _begin(self, placed: Placed) -> bool:
        """Where waiting to be asked would gain nothing, the slot goes with the order, which saves a round trip."""
        if placed.job.review:
            self._enter(placed, "grading")
        elif placed.parcel.sets_up and not self._slot_each:
            self._enter(placed, "setup")
        else:
            self._enter(placed, "waiting")
            self.admission.ask(placed.claim)
        return placed.stage == "waiting"

    def _enter(self, placed: Placed, stage: Stage) -> None:
        self.stages[placed.stage] -= 1
        self.stages[stage] += 1
        placed.stage = stage
