"""The sandbox actors and proxies, as Ray actors. It carries out what `Dispatcher` decides, and reports what happens."""

import asyncio
import random
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError, Failure, FarmError, RunError, StorageError, counted
from rollout_farm.farm.preflight import Survey
from rollout_farm.farm.proxy_host import Engines
from rollout_farm.farm.ray import actors
from rollout_farm.farm.ray.connect import NODE_ID, RayError, brief, on_node, ray, result
from rollout_farm.farm.run_context import RunContext
from rollout_farm.farm.scheduler.dispatch import Dispatcher, Placed
from rollout_farm.farm.scheduler.nodes import Node
from rollout_farm.farm.scheduler.placement import Seat
from rollout_farm.farm.scheduler.sandbox_nodes import SandboxNodes
from rollout_farm.farm.worker import Order, Report
from rollout_farm.proxy.control import Address
from rollout_farm.scoring.blame import voided
from rollout_farm.trace.outcome import Outcome

_REPORT_SECONDS = 2
_IDLE_REPORTS_PER_SECOND = 100
_FAILED_STARTS = 10
_CLOSE_SECONDS = 120
_DROP_SECONDS = 5

_Errand = tuple[list[Order], list[tuple[str, str]]]


class Listener(Protocol):
    def stored(self, file: str, outcomes: list[Outcome]) -> None: ...

    def held(self, outcome: Outcome) -> None: ...

    def lost(self, outcomes: list[Outcome], excused: bool) -> None:
        """Attempts that ended with their actor, and that nobody has stored. Excused, they use up no attempt."""

    def fail(self, error: BaseException) -> None: ...

    def say(self, news: str) -> None: ...

    def wake(self) -> None: ...


class Pools:
    def __init__(
        self, config: Config, run_context: RunContext, survey: Survey, dispatcher: Dispatcher, listener: Listener
    ) -> None:
        self._dispatcher, self._placement = dispatcher, dispatcher.placement
        self.sandbox_nodes = SandboxNodes(config.workers.labels, dispatcher.placement)
        self._settings, self._run_context, self._survey, self._listener = config.workers, run_context, survey, listener
        self._engines: Engines | None = None
        self._engines_number = 0
        self._engines_known = asyncio.Event()
        self._handles: dict[Seat, Any] = {}
        self._lives: dict[Seat, asyncio.Task[None]] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._addresses: dict[Seat, Address] = {}
        self._errands: dict[Seat, asyncio.Queue[_Errand]] = {}
        self._bereft: set[str] = set()
        """The nodes on which a sandbox actor has died."""
        self._failed_starts = 0
        self._probed = False
        self._starved_since: float | None = None

    def see_nodes(self, nodes: list[Node]) -> None:
        if self.sandbox_nodes.see(nodes, time.monotonic()):
            # A pending actor keeps the selector that it was made with.
            for seat in [seat for seat in self._placement.workers if seat.node is None]:
                self._placement.remove(seat)
                # A task that is cancelled before it has begun runs none of its clean-up.
                asyncio.get_running_loop().call_soon(self._lives[seat].cancel)

    @property
    def used_nodes(self) -> list[str]:
        """That of the oldest sandbox actor first."""
        return list(dict.fromkeys(seat.node for seat in self._placement.workers if seat.ready and seat.node))

    def set_engines(self, engines: Engines) -> None:
        if engines != self._engines:
            self._engines, self._engines_number = engines, self._engines_number + 1
            self._engines_known.set()
            for seat in self._addresses:
                self._tell(seat)

    async def engines_heard(self) -> None:
        """Wait until every proxy knows of the engines as they are now."""
        calls = [self._tell(seat) for seat in self._addresses]
        await asyncio.gather(*(result(call, self._settings.silence_timeout) for call in calls), return_exceptions=True)

    def dispatch(self, hold: bool) -> None:
        """Start what can start, and size the pools for the rest. With `hold`, only size the pools."""
        now, steers = time.monotonic(), self._dispatcher.admission.has_choice
        for worker, errand in () if hold else self._dispatcher.dispatch(now).items():
            orders = [self._order(placed, asked) for placed, asked in errand.starts]
            if worker in self._errands:
                self._errands[worker].put_nowait((orders, [(id, url if steers else "") for id, url in errand.grants]))
        if (changes := self._dispatcher.resize(now)) is None:
            return
        for seat in changes.stop:
            self._lives[seat].cancel()
        for seat in changes.start:
            self._handles[seat] = self._create(seat)
            self._lives[seat] = asyncio.create_task(self._live(seat))
        self._bound_the_wait(now)

    async def halt(self) -> None:
        """Cancel what is under way, and hear from each worker what it has finished."""
        workers = [seat for seat in self._placement.workers if seat.ready]
        for seat in workers:
            self._handles[seat].halt.remote()
        if lives := [self._lives[seat] for seat in workers]:
            await asyncio.wait(lives, timeout=_CLOSE_SECONDS)

    async def close(self) -> None:
        for life in self._lives.values():
            life.cancel()
        await asyncio.gather(*self._lives.values(), return_exceptions=True)
        await asyncio.gather(*self._chores, return_exceptions=True)
        await asyncio.gather(*map(self._reap, self._bereft))

    def _order(self, placed: Placed, asked: bool) -> Order:
        job = placed.job
        return Order(job.identity, placed.parcel.task, job.seed, self._addresses[placed.seats[1]], job.review, asked)

    def _bound_the_wait(self, now: float) -> None:
        starved = [need for need in self._dispatcher.queues if not self._placement.could_host(need)]
        self._starved_since = (self._starved_since or now) if starved else None
        if self._starved_since and now - self._starved_since > self._settings.pending_timeout:
            block, excluded = self._placement.block_for(starved[0]), list(self.sandbox_nodes.exclusions.items())
            raise RunError(
                f"no node had {counted(int(block.cpus), 'CPU')} and {block.memory_mb:g} MB free for sandboxes "
                f"in {self._settings.pending_timeout:g} s (workers.pending_timeout)"
                + "".join(f"; on the node {id[:8]}, {each.reason}" for id, each in excluded[:1])
            )

    def _create(self, seat: Seat) -> Any:
        if seat.kind == "proxy":
            return ray.remote(actors.ProxyActor).options(**on_node(str(seat.node))).remote()
        if seat.made_for.lane and self.sandbox_nodes.suitable:
            home = random.choice(self.used_nodes or self.sandbox_nodes.suitable)
            return ray.remote(actors.SandboxActor).options(**on_node(home)).remote()
        unfit = ",".join(self.sandbox_nodes.unfit)
        selector = dict(self._settings.labels) | ({NODE_ID: f"!in({unfit})"} if unfit else {})
        block = {"num_cpus": seat.block.cpus, "memory": int(seat.block.memory_mb * 2**20) or None}
        return ray.remote(actors.SandboxActor).options(label_selector=selector, **block).remote()

    async def _live(self, seat: Seat) -> None:
        """One actor, from its start to its end, however that comes."""
        handle, death = self._handles[seat], None
        try:
            await (self._work if seat.kind == "worker" else self._proxy)(seat, handle)
        except actors.Unfit as error:
            self._exclude(str(seat.node), str(error))
        except FarmError as error:
            self._listener.fail(error)
        except (RayError, TimeoutError) as error:
            death = brief(error)
        except Exception as error:
            self._listener.fail(error)
        finally:
            self._placement.remove(seat)
            self._addresses.pop(seat, None)
            del self._lives[seat], self._handles[seat]
            self._chore(self._bury(seat, handle, death))
            self._listener.wake()

    async def _work(self, seat: Seat, handle: Any) -> None:
        seat.node = await result(handle.node.remote())
        self._listener.wake()
        probe = {} if self._probed else self._survey.first_tasks
        start = handle.start.remote(self._run_context, seat.id, self._survey.uses_sandboxes, probe)
        await result(start, self._settings.pending_timeout)
        self._probed = True
        errands = self._errands[seat] = asyncio.Queue()
        courier = asyncio.create_task(self._submit(handle, errands))
        self._ready(seat)
        try:
            while True:
                report: Report = await self._report(handle)
                self._hear(report)
                if report.last:
                    return
        finally:
            courier.cancel()
            del self._errands[seat]

    async def _proxy(self, seat: Seat, handle: Any) -> None:
        await self._engines_known.wait()
        start = handle.start.remote(self._run_context, self._engines)
        address = await result(start, self._settings.silence_timeout)
        told = None
        while told != self._engines_number:
            told = self._engines_number
            await result(self._tell(seat), self._settings.silence_timeout)
        self._addresses[seat] = address
        self._ready(seat)
        while not (error := await self._report(handle)):
            pass
        raise StorageError(error)

    def _tell(self, proxy: Seat) -> Any:
        return self._handles[proxy].update.remote(self._engines_number, self._engines)

    async def _report(self, handle: Any) -> Any:
        """A worker with news answers at once. With many actors, the quiet ones are heard from less often."""
        patience = self._settings.silence_timeout
        seconds = max(min(len(self._lives) / _IDLE_REPORTS_PER_SECOND, patience / 4), _REPORT_SECONDS)
        return await result(handle.report.remote(seconds), patience)

    def _ready(self, seat: Seat) -> None:
        self._placement.ready(seat, time.monotonic())
        self._failed_starts = 0
        self._listener.wake()

    async def _submit(self, handle: Any, errands: asyncio.Queue[_Errand]) -> None:
        """One call at a time: Ray may reorder an actor's calls, and a grant must not overtake its order."""
        denied: frozenset[str] = frozenset()
        try:
            while True:
                due = [await errands.get(), *(errands.get_nowait() for _ in range(errands.qsize()))]
                orders, grants = ([item for part in parts for item in part] for parts in zip(*due, strict=True))
                news = frozenset() if denied is self.sandbox_nodes.addresses else self.sandbox_nodes.addresses
                denied = self.sandbox_nodes.addresses
                await result(handle.submit.remote(orders, grants, news), self._settings.silence_timeout)
        except (RayError, TimeoutError):
            ray.kill(handle)  # Whether the orders arrived is unknown, and its death settles them either way.
        except Exception as error:
            self._listener.fail(error)

    def _hear(self, report: Report) -> None:
        dispatcher, now = self._dispatcher, time.monotonic()
        for attempt_id, wanted in report.wants:
            (dispatcher.ask if wanted else dispatcher.release)(attempt_id, now)
        for attempt_id in report.finished:
            dispatcher.finish(attempt_id, now)
        for outcome in report.held:
            # Of the rollouts in a review, only the first has a place.
            if placed := dispatcher.attempts.get(outcome.identity.attempt_id):
                if not placed.job.review:
                    dispatcher.nodes[outcome.node] = placed.seats[0].node
                dispatcher.settle(outcome.identity.attempt_id, now)
            self._listener.held(outcome)
        for file, outcomes in report.stored:
            for outcome in outcomes:
                if outcome.identity.attempt_id in dispatcher.attempts:
                    dispatcher.settle(outcome.identity.attempt_id, now)
            self._listener.stored(file, outcomes)
        if report.error:
            self._listener.fail(StorageError(report.error))
        if report.wants or report.finished or report.stored or report.held:
            self._listener.wake()

    def _exclude(self, node: str, reason: str) -> None:
        """Until some node has worked, the fault may be the config's."""
        if node in self.sandbox_nodes.unfit:
            return
        seconds = self.sandbox_nodes.exclude(node, reason, time.monotonic())
        try:
            if not self._probed:
                self.sandbox_nodes.refuse_impossible(self._survey.needs)
            self._listener.say(f"no sandboxes will go to the node {node[:8]} for {seconds:g} s: {reason}")
        except ConfigError as error:
            self._listener.fail(error)

    async def _bury(self, seat: Seat, handle: Any, death: str | None) -> None:
        """Nothing more is heard from a dead actor, so a late result of an old attempt can never be committed."""
        if death is None and seat.node:
            with suppress(RayError, TimeoutError, FarmError):
                await result(handle.close.remote(), _CLOSE_SECONDS)
        ray.kill(handle)
        if death is not None:
            await self._mourn(seat, death)
        if seat.kind == "worker" and seat.node and self._survey.uses_sandboxes and death:
            self._bereft.add(seat.node)
            await asyncio.sleep(1)  # A sandbox is reaped only once its maker's process is gone.
            await self._reap(seat.node)

    async def _reap(self, node: str) -> None:
        with suppress(RayError, TimeoutError, FarmError):
            reaping = ray.remote(actors.reap).options(**on_node(node, soft=True))
            await result(reaping.remote(self._run_context), _CLOSE_SECONDS)

    async def _mourn(self, seat: Seat, death: str) -> None:
        self._listener.say(f"{seat.id} has died, and its rollouts will run again: {death}")
        self._failed_starts += not seat.ready
        if self._failed_starts >= _FAILED_STARTS + len(self._lives):
            self._listener.fail(RunError(f"{self._failed_starts} actors in a row died while starting: {death}"))
        # A dead proxy's rollouts find out by themselves, and their workers report them.
        if not self._dispatcher.on(seat):
            return
        drops = [self._handles[proxy].drop.remote(seat.id) for proxy in self._addresses if proxy.node == seat.node]
        answers = await asyncio.gather(*(result(drop, _DROP_SECONDS) for drop in drops), return_exceptions=True)
        running = {trace_id for answer in answers if isinstance(answer, list) for trace_id in answer}
        alone = bool(seat.made_for.lane)
        failure = Failure("worker", f"its sandbox actor died{' while it hosted this task alone' * alone}: {death}")
        for job in self._dispatcher.lose(seat, running, time.monotonic()):
            if job.review and job.review.may_be_lost:
                for outcome in job.review.held:
                    self._listener.held(outcome)
                continue
            lost = [each.identity for each in job.review.held] if job.review else [job.identity]
            self._listener.lost([voided(Outcome(identity, "unscored"), failure) for identity in lost], not alone)
        self._listener.wake()

    def _chore(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
