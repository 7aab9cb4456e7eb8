"""Which agents may run, and on which replica. It has no Ray, sockets or clock inside.

A rollout holds a slot only while its agent runs. No decision here looks at every replica or at every agent.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rollout_farm.engines.load import Load
from rollout_farm.farm.scheduler.capacity import AgentStats, Capacity

_MOST_AHEAD = 16
"""How many agents a replica may be ahead of the emptiest, for a group to stay together on it."""
_SHARE_OVER_LIMIT = 1 / 8
"""And by what share it may pass its limit for that. A new member costs little, as it shares the others' prompt."""


@dataclass(eq=False, slots=True)
class _Replica:
    url: str
    limit: int = 1
    capacity: Capacity | None = None
    """None if it does not report its load."""
    agents: dict["Claim", None] = field(default_factory=dict)
    """Oldest first."""
    most_agents: int = 0
    heap_entry: int = -1
    """Which of its entries in the heap is the current one; -1 once it has gone."""

    @property
    def fill(self) -> float:
        return len(self.agents) / self.limit


@dataclass(eq=False, slots=True)
class GroupClaim:
    """The rollouts of one group that are under way."""

    rank: int
    """The lowest gets slots first."""
    members: int = 0
    preferred: _Replica | None = None
    """Where its latest member went, as they share a prompt."""


@dataclass(eq=False, slots=True)
class Claim:
    """One rollout's claim to a slot."""

    id: str
    group: GroupClaim
    waits: bool = False
    holds: bool = False
    replica: _Replica | None = None
    """Where it runs, or last ran."""
    moved: bool = False


class Admission:
    def __init__(self, fixed: int) -> None:
        """`fixed` is the number of slots where replicas do not report their load."""
        self.stats = AgentStats()
        self.metered = 0
        """How many replicas do."""
        self._fixed, self._limits = fixed, 0
        self._replicas: dict[str, _Replica] = {}
        self._by_fill: list[tuple[float, int, _Replica]] = []
        self._queue: list[tuple[int, int, Claim]] = []
        self._without_replica: dict[Claim, None] = {}
        self._overloaded: dict[_Replica, None] = {}
        self._numbers = itertools.count()

    @property
    def slots(self) -> int:
        return self._limits if self.metered else self._fixed

    @property
    def has_choice(self) -> bool:
        return len(self._replicas) > 1

    def agents_on(self, url: str) -> int:
        return len(replica.agents) if (replica := self._replicas.get(url)) else 0

    def set_fixed(self, fixed: int) -> None:
        self._fixed = fixed
        self.set_replicas(list(self._replicas))

    def set_replicas(self, urls: Sequence[str]) -> None:
        """The agents of one that is left out keep their slots, and are given another."""
        for url in sorted(self._replicas.keys() - set(urls)):
            gone = self._replicas.pop(url)
            gone.heap_entry = -1
            self._without_replica |= gone.agents
            self._overloaded.pop(gone, None)
        for url in urls:
            replica = self._replicas.setdefault(url, _Replica(url))
            if not replica.capacity:
                replica.limit = math.ceil(self._fixed / len(urls))
                self._rank_by_fill(replica)
        self._limits = sum(replica.limit for replica in self._replicas.values())
        self.metered = sum(replica.capacity is not None for replica in self._replicas.values())

    def observe(self, url: str, load: Load, context_window: int, now: float) -> None:
        if not (replica := self._replicas.get(url)):
            return
        if capacity := replica.capacity:
            capacity.observe(load, len(replica.agents), replica.most_agents, now)
        else:
            capacity = replica.capacity = Capacity(load, context_window, self.stats, now)
            self.metered += 1
        self._limits += capacity.limit - replica.limit
        replica.limit, replica.most_agents = capacity.limit, len(replica.agents)
        self._rank_by_fill(replica)
        if capacity.excess:
            self._overloaded[replica] = None

    def ask(self, claim: Claim) -> None:
        """One that has run before goes first, as its context is still in the cache."""
        if not (claim.waits or claim.holds):
            claim.waits = True
            heapq.heappush(self._queue, (-1 if claim.replica else claim.group.rank, next(self._numbers), claim))

    def release(self, claim: Claim, now: float) -> None:
        """Whether it holds a slot, waits for one or neither."""
        claim.waits = False
        if claim.holds:
            claim.holds = False
            self.stats.ended(now, self.slots)
            self._without_replica.pop(claim, None)
            self._leave(claim)

    def grant(self, now: float) -> Iterator[tuple[Claim, str]]:
        """Agents that may now start on a replica, and running ones that should go to another."""
        if not self._replicas:
            return
        while self._without_replica:
            claim = self._without_replica.popitem()[0]
            yield self._assign(claim, self._emptiest())
        yield from self._moves()
        while self._queue and (self.metered or self.stats.running < self._fixed):
            claim = self._queue[0][2]
            if claim.waits:
                if not (replica := self._choose(claim)):
                    return
                claim.waits, claim.holds, claim.group.preferred = False, True, replica
                self.stats.started(now)
                yield self._assign(claim, replica)
            heapq.heappop(self._queue)

    def _choose(self, claim: Claim) -> _Replica | None:
        emptiest = self._emptiest()
        for preferred in (claim.replica, claim.group.preferred):
            if preferred and preferred.heap_entry >= 0:
                near = len(preferred.agents) - emptiest.fill * preferred.limit < _MOST_AHEAD
                if near and preferred.fill < 1 + (_SHARE_OVER_LIMIT if self.stats.running < self.slots else 0):
                    return preferred
        return emptiest if emptiest.fill < 1 else None

    def _moves(self) -> Iterator[tuple[Claim, str]]:
        """A move costs one reading of the context. Where contexts no longer fit, staying costs one in every turn."""
        while self._overloaded and (target := self._emptiest()).fill < 1:
            source = next(iter(self._overloaded))
            assert source.capacity is not None
            claim = next((claim for claim in source.agents if not claim.moved), None)
            if claim is None or not source.capacity.excess or source is target:
                del self._overloaded[source]
                continue
            source.capacity.excess -= 1
            claim.moved = True
            self._leave(claim)
            yield self._assign(claim, target)

    def _assign(self, claim: Claim, replica: _Replica) -> tuple[Claim, str]:
        claim.replica, replica.agents[claim] = replica, None
        replica.most_agents = max(replica.most_agents, len(replica.agents))
        self._rank_by_fill(replica)
        return claim, replica.url

    def _leave(self, claim: Claim) -> None:
        if (replica := claim.replica) and replica.heap_entry >= 0:
            del replica.agents[claim]
            self._rank_by_fill(replica)

    def _rank_by_fill(self, replica: _Replica) -> None:
        replica.heap_entry = next(self._numbers)
        heapq.heappush(self._by_fill, (replica.fill, replica.heap_entry, replica))
        if len(self._by_fill) > 4 * len(self._replicas):
            self._by_fill = sorted(entry for entry in self._by_fill if entry[1] == entry[2].heap_entry)

    def _emptiest(self) -> _Replica:
        while (entry := self._by_fill[0])[1] != entry[2].heap_entry:
            heapq.heappop(self._by_fill)
        return entry[2]
