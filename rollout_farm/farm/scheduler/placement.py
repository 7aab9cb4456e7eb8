"""Decides where a rollout runs, and when the pools grow and shrink. It has no Ray, sockets or clock inside.

A sandbox actor reserves a block of a node and packs sandboxes into it. A rollout uses a proxy on that same node.
Both are filled oldest first, so that when demand falls the youngest go idle and let their nodes go. A node that has had
the image goes before that.
"""

import heapq
import itertools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rollout_farm.config.sections import Workers
from rollout_farm.proxy.control import Address

UNDECLARED_CPUS = 1 / 8
"""What a sandbox counts as if its task declares no CPUs."""
_ROUNDING = 1e-6
_STUCK_SECONDS = 5
"""Ray places a block well within this time, if any node has room for it."""
_IMAGES = 50_000
_NODES_TRIED = 8
"""Of those that have an image, the latest to get it."""
_SOLO_WORKERS = 8
"""The most workers for tasks in quarantine. They reserve nothing, so that a full cluster has room for them."""


@dataclass(frozen=True, slots=True)
class Need:
    """Zero for a rollout without a sandbox."""

    cpus: float = 0
    memory_mb: float = 0
    solo_task: str = ""
    """Of a task in quarantine, which gets a worker that hosts no other."""

    def within(self, room: "Need") -> bool:
        return self.cpus <= room.cpus + _ROUNDING and self.memory_mb <= room.memory_mb + _ROUNDING

    def plus(self, other: "Need", times: float = 1) -> "Need":
        return Need(self.cpus + other.cpus * times, self.memory_mb + other.memory_mb * times)


@dataclass(eq=False, slots=True)
class Actor:
    """A worker or a proxy, as the scheduler sees it."""

    id: str
    kind: Literal["worker", "proxy"]
    slots: int
    idle_since: float
    node: str | None = None
    """A worker's is known only once Ray has placed it."""
    block: Need = Need()
    made_for: Need = Need()
    ready: bool = False
    free: Need = Need()
    running: int = 0
    unsettled: int = 0
    """Attempts whose trace and score may not be durable yet. The actor must stay until they are."""
    address: Address | None = None
    """Of a proxy that is ready."""

    def fits(self, need: Need) -> bool:
        has_room = self.running < self.slots and need.within(self.free)
        return self.ready and has_room and need.solo_task == self.made_for.solo_task


@dataclass(slots=True)
class Changes:
    start: list[Actor] = field(default_factory=list)
    stop: list[Actor] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Host:
    """The actors on one node that are ready."""

    node: str
    age: int
    workers: list[Actor] = field(default_factory=list)
    proxies: list[Actor] = field(default_factory=list)
    listed_for: set[Need] = field(default_factory=set)

    def actors_for(self, need: Need) -> tuple[Actor, Actor] | None:
        proxy = next((actor for actor in self.proxies if actor.running < actor.slots), None)
        worker = next((actor for actor in self.workers if actor.fits(need)), None) if proxy else None
        return (worker, proxy) if worker and proxy else None


class Placement:
    def __init__(self, settings: Workers, rollouts_per_proxy: int, concurrency: int | None) -> None:
        self.workers: list[Actor] = []
        self.proxies: list[Actor] = []
        self.node_sizes: list[Need] = []
        """Of the nodes that can take sandboxes, or that the autoscaler could add."""
        self.gaps: list[Need] = []
        """What nobody had reserved on each of the live ones, at the last look."""
        self._settings, self._per_proxy = settings, rollouts_per_proxy
        self.set_concurrency(concurrency)
        self._numbers, self._ages, self._turns = itertools.count(), itertools.count(), itertools.count()
        self._hosts: dict[str | None, _Host] = {}
        self._with_room: dict[Need, list[tuple[int, _Host]]] = {}
        """For each shape, a heap of the nodes that have not been found full since they last gained room."""
        self._images: OrderedDict[str, dict[str, None]] = OrderedDict()

    def set_concurrency(self, concurrency: int | None) -> None:
        self._concurrency = concurrency or 1 << 30

    def ready(self, actor: Actor, now: float) -> None:
        assert actor.node is not None
        actor.ready, actor.idle_since = True, now
        if actor in (self.workers if actor.kind == "worker" else self.proxies):
            host = self._hosts.setdefault(actor.node, _Host(actor.node, next(self._ages)))
            (host.workers if actor.kind == "worker" else host.proxies).append(actor)
            self._gained_room(host)

    def add_unlimited(self, proxy: Address, now: float) -> None:
        """Add a worker and a proxy that take any amount of work, in place of pools that grow and shrink."""
        self.workers.append(Actor("worker-0", "worker", 1 << 30, now, "local", free=Need(math.inf, math.inf)))
        self.proxies.append(Actor("proxy-0", "proxy", 1 << 30, now, "local", address=proxy))
        self.ready(self.workers[-1], now)
        self.ready(self.proxies[-1], now)

    def place(
        self, need: Need, image: str | None = None, node: str | None = None, beside: Iterable[Actor] = ()
    ) -> tuple[Actor, Actor] | None:
        """Work that belongs on `node` goes there even if it is full, and what comes after makes up for that.

        Other work goes to the first worker of `beside` that has room.
        """
        actors = self._on(node, need) or self._beside(beside, need)
        if not actors and (actors := self._oldest(need)) and image:
            actors = self._with_image(need, image, actors)
        if actors:
            actors[0].free = actors[0].free.plus(need, -1)
            for actor in actors:
                actor.running += 1
                actor.unsettled += 1
        return actors

    def _on(self, node: str | None, need: Need) -> tuple[Actor, Actor] | None:
        if not (host := self._hosts.get(node)):
            return None
        worker = next((actor for actor in host.workers if actor.made_for.solo_task == need.solo_task), None)
        return host.actors_for(need) or ((worker, host.proxies[0]) if worker and host.proxies else None)

    def _beside(self, workers: Iterable[Actor], need: Need) -> tuple[Actor, Actor] | None:
        for worker in workers:
            host = self._hosts.get(worker.node) if worker.fits(need) else None
            if host and worker in host.workers and (actors := host.actors_for(need)):
                return worker, actors[1]
        return None

    def _oldest(self, need: Need) -> tuple[Actor, Actor] | None:
        if need not in self._with_room:
            self._with_room[need] = [(host.age, host) for host in self._hosts.values()]
            for host in self._hosts.values():
                host.listed_for.add(need)
        heap = self._with_room[need]
        while heap:
            if actors := heap[0][1].actors_for(need):
                return actors
            heapq.heappop(heap)[1].listed_for.remove(need)
        return None

    def _with_image(self, need: Need, image: str, actors: tuple[Actor, Actor]) -> tuple[Actor, Actor]:
        holders = self._holders(image)
        if actors[0].node not in holders:
            for node in itertools.islice(reversed(holders), _NODES_TRIED):
                if node in self._hosts and (better := self._hosts[node].actors_for(need)):
                    return better
            holders[str(actors[0].node)] = None
        return actors

    @property
    def has_images(self) -> bool:
        return bool(self._images)

    def expect(self, image: str, need: Need, copies: int) -> list[Actor]:
        """A worker on each of `copies` nodes that should have the image, and that `place` will prefer for it.

        Those that have had it come first. The rest take turns, but for nodes that falling demand should let go.
        """
        workers: dict[str, Actor] = {}
        for host in self._hosts.values():
            suitable = (each for each in host.workers if need.within(self.capacity(each.block)) or not each.block.cpus)
            if worker := next((each for each in suitable if not each.made_for.solo_task), None):
                workers[host.node] = worker
                if len(workers) >= copies and host.actors_for(need):
                    break
        holders, in_turn = self._holders(image), deque(workers)
        in_turn.rotate(-next(self._turns) * copies)
        nodes = sorted(in_turn, key=lambda node: node not in holders)[:copies]
        holders.update(dict.fromkeys(nodes))
        return [workers[node] for node in nodes]

    def _holders(self, image: str) -> dict[str, None]:
        holders = self._images[image] = self._images.pop(image, {})
        if len(self._images) > _IMAGES:
            self._images.popitem(last=False)
        return holders

    def _gained_room(self, host: _Host) -> None:
        for need in self._with_room.keys() - host.listed_for:
            host.listed_for.add(need)
            heapq.heappush(self._with_room[need], (host.age, host))

    def finish(self, actors: tuple[Actor, Actor], need: Need) -> None:
        actors[0].free = actors[0].free.plus(need)
        for actor in actors:
            actor.running -= 1
        if host := self._hosts.get(actors[0].node):
            self._gained_room(host)

    def settle(self, actors: tuple[Actor, Actor], now: float) -> None:
        for actor in actors:
            actor.unsettled -= 1
            actor.idle_since = now

    def remove(self, actor: Actor) -> None:
        host = self._hosts.get(actor.node)
        for holder in (self, host) if host else (self,):
            if actor in (pool := holder.workers if actor.kind == "worker" else holder.proxies):
                pool.remove(actor)
        if host and not (host.workers or host.proxies):
            del self._hosts[host.node]
        for need in [need for need in self._with_room if need.solo_task] if actor.made_for.solo_task else ():
            for _, listed in self._with_room.pop(need):
                listed.listed_for.discard(need)

    def could_host(self, need: Need) -> bool:
        """Whether a running worker would have room for `need` once its present rollouts have ended."""
        usable = (
            actor for actor in self.workers if actor.ready and bool(actor.made_for.solo_task) == bool(need.solo_task)
        )
        return any(need.within(self.capacity(actor.block)) for actor in usable)

    def rebalance(self, demand: Mapping[Need, int], now: float) -> Changes:
        """Size both pools for the rollouts under way, and for the numbers of each shape that wait."""
        changes = Changes()
        expected = dict(self._pack(demand, now, changes))
        stuck = {
            actor.made_for
            for actor in self.workers
            if actor.node is None and expected[actor] and now - actor.idle_since >= _STUCK_SECONDS
            if not actor.made_for.solo_task
        }
        for actor in list(self.workers):
            # An idle block of the wrong shape may be all that stands between waiting work and its node.
            lingers = now - actor.idle_since < self._settings.idle_seconds and not (stuck or actor.made_for.solo_task)
            if not (actor.unsettled or expected[actor] or lingers):
                changes.stop.append(actor)
                self.remove(actor)
        for need in stuck if not changes.stop else ():
            changes.start += self._fill_gaps(need, now)
        if changes.start or changes.stop:
            self.gaps = []

        load: Counter[str] = Counter()
        for actor in self.workers:
            if actor.node is not None:
                load[actor.node] += actor.running + expected.get(actor, 0)
        proxies: defaultdict[str, list[Actor]] = defaultdict(list, {node: [] for node in load})
        for actor in self.proxies:
            proxies[str(actor.node)].append(actor)
        # A proxy takes seconds to start, so the next one is asked for when a quarter of the last is left.
        ahead = min(self._per_proxy // 4, max(self._concurrency - load.total(), 0))
        for node, actors in proxies.items():
            self._size_proxies(node, actors, load[node] and load[node] + ahead, now, changes)
        return changes

    def _pack(self, demand: Mapping[Need, int], now: float, changes: Changes) -> Iterator[tuple[Actor, int]]:
        """How many of the waiting rollouts each worker would take, with new workers for what none has room for."""
        room = {actor: (actor.slots - actor.running, actor.free) for actor in self.workers}
        for need, count in demand.items():
            # A pending block may stay so, and work of another shape must not wait for it.
            usable = [actor for actor in self.workers if actor.node or actor.made_for == need]
            actors = iter(
                sorted((actor for actor in usable if actor.made_for.solo_task == need.solo_task), key=_soonest)
            )
            while count:
                if (actor := next(actors, None)) is None:
                    solo_tasks = (
                        [each.made_for.solo_task for each in self.workers if each.made_for.solo_task]
                        if need.solo_task
                        else []
                    )
                    if need.solo_task in solo_tasks or len(solo_tasks) >= _SOLO_WORKERS:
                        break
                    actor = self._new_worker(need, self.block_for(need), now)
                    changes.start.append(actor)
                    room[actor] = (actor.slots, actor.free)
                slots, free = room[actor]
                if need.within(free):  # In a large, busy cluster nearly all are full.
                    taken = min(count, slots, _how_many(need, free))
                    room[actor], count = (slots - taken, free.plus(need, -taken)), count - taken
        return ((actor, actor.slots - actor.running - slots) for actor, (slots, _) in room.items())

    def _fill_gaps(self, need: Need, now: float) -> Iterator[Actor]:
        """Smaller blocks, for nodes that others hold part of. The stuck ones stay, as demand for the autoscaler."""
        whole = self.block_for(need)
        for gap in self.gaps:
            room = Need(math.floor(gap.cpus + _ROUNDING), gap.memory_mb)
            if not whole.within(room) and (block := self._block_in(need, room)).within(room):
                yield self._new_worker(need, block, now)

    def _new_worker(self, need: Need, block: Need, now: float) -> Actor:
        actor = Actor(f"worker-{next(self._numbers)}", "worker", self._settings.rollouts, now, None, block, need)
        actor.free = self.capacity(block)
        self.workers.append(actor)
        return actor

    def block_for(self, need: Need) -> Need:
        """As many sandboxes of this shape as suit the smallest node that can take one, and a CPU for the actor."""
        nodes = [size for size in self.node_sizes if need.within(size)] or [Need(self._settings.cpus, need.memory_mb)]
        return self._block_in(need, Need(min(size.cpus for size in nodes), min(size.memory_mb for size in nodes)))

    def _block_in(self, need: Need, room: Need) -> Need:
        settings = self._settings
        share = Need(need.cpus / settings.overcommit, need.memory_mb)
        room = Need(math.floor(min(settings.cpus, room.cpus)), room.memory_mb)
        count = max(1, min(_how_many(share, room), settings.rollouts, self._concurrency))
        return Need(max(math.ceil(share.cpus * count - _ROUNDING), math.ceil(need.cpus), 1), share.memory_mb * count)

    def capacity(self, block: Need) -> Need:
        return Need(block.cpus * self._settings.overcommit, block.memory_mb)

    def _size_proxies(self, node: str, proxies: list[Actor], load: int, now: float, changes: Changes) -> None:
        wanted = math.ceil(load / self._per_proxy)
        for _ in range(wanted - len(proxies)):
            changes.start.append(Actor(f"proxy-{next(self._numbers)}", "proxy", self._per_proxy, now, node))
            self.proxies.append(changes.start[-1])
        for actor in proxies[wanted:]:
            if not actor.unsettled and now - actor.idle_since >= self._settings.idle_seconds:
                changes.stop.append(actor)
                self.remove(actor)


def _soonest(actor: Actor) -> tuple[bool, float, float]:
    """Ready, then starting, then pending, of which the smallest is the likeliest to find room."""
    block = Need() if actor.node else actor.block
    return not actor.ready, block.cpus, block.memory_mb


def _how_many(need: Need, room: Need) -> int:
    pairs = ((need.cpus, room.cpus), (need.memory_mb, room.memory_mb))
    return min((math.floor(has / wants + _ROUNDING) for wants, has in pairs if wants), default=1 << 30)
