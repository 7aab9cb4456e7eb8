"""The sandbox actors and proxies, as Ray actors. It carries out what `Dispatcher` decides, and reports what happens."""

import asyncio
import random
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError, FarmError, RunError, StorageError, counted
from rollout_farm.farm.executor import Listener
from rollout_farm.farm.messages import Assignment, Report
from rollout_farm.farm.preflight import Survey
from rollout_farm.farm.proxy_host import Engines
from rollout_farm.farm.ray import actors
from rollout_farm.farm.ray.connect import NODE_ID, RayError, brief, on_node, ray, result
from rollout_farm.farm.run_context import RunContext
from rollout_farm.farm.scheduler.dispatch import Dispatcher
from rollout_farm.farm.scheduler.nodes import Node
from rollout_farm.farm.scheduler.placement import Actor
from rollout_farm.farm.scheduler.sandbox_nodes import SandboxNodes

_REPORT_SECONDS = 2
_IDLE_REPORTS_PER_SECOND = 100
_FAILED_STARTS = 10
_CLOSE_SECONDS = 120
_DROP_SECONDS = 5


class WorkerPool:
    def __init__(
        self, config: Config, run_context: RunContext, survey: Survey, dispatcher: Dispatcher, listener: Listener
    ) -> None:
        self._dispatcher, self._placement = dispatcher, dispatcher.placement
        self.sandbox_nodes = SandboxNodes(config.workers.labels, dispatcher.placement)
        self._settings, self._run_context, self._survey, self._listener = config.workers, run_context, survey, listener
        self._engines: Engines | None = None
        self._engines_number = 0
        self._engines_known = asyncio.Event()
        self._handles: dict[Actor, Any] = {}
        self._supervisors: dict[Actor, asyncio.Task[None]] = {}
        self._removals: set[asyncio.Task[None]] = set()
        self._ready_proxies: set[Actor] = set()
        self._released: dict[Actor, list[str]] = {}
        """By proxy: the committed attempts that it will hear of with its next report."""
        self._outboxes: dict[Actor, asyncio.Queue[Assignment]] = {}
        self._nodes_to_reap: set[str] = set()
        """The nodes on which a sandbox actor has died."""
        self._sandboxed = [(run_context, survey.sandboxed)] if survey.sandboxed else []
        """The tasksets that may have left sandboxes, under each config that gave them a runtime."""
        self._failed_starts = 0
        self._probed = False
        self._unplaceable_since: float | None = None

    def see_nodes(self, nodes: list[Node]) -> None:
        if self.sandbox_nodes.see(nodes, time.monotonic()):
            # A pending actor keeps the selector that it was made with.
            for actor in [actor for actor in self._placement.workers if actor.node is None]:
                self._placement.remove(actor)
                # A task that is cancelled before it has begun runs none of its clean-up.
                asyncio.get_running_loop().call_soon(self._supervisors[actor].cancel)

    def expect_sandboxes(self, run_context: RunContext, tasksets: set[str]) -> None:
        self._sandboxed.append((run_context, tasksets))

    @property
    def used_nodes(self) -> list[str]:
        """That of the oldest sandbox actor first."""
        return list(dict.fromkeys(actor.node for actor in self._placement.workers if actor.ready and actor.node))

    def set_engines(self, engines: Engines) -> None:
        if engines != self._engines:
            self._engines, self._engines_number = engines, self._engines_number + 1
            self._engines_known.set()
            for actor in self._ready_proxies:
                self._send_engines(actor)

    async def engines_heard(self) -> None:
        """Wait until every proxy knows of the engines as they are now."""
        calls = [self._send_engines(actor) for actor in self._ready_proxies]
        await asyncio.gather(*(result(call, self._settings.silence_timeout) for call in calls), return_exceptions=True)

    def send(self, worker: Actor, assignment: Assignment) -> None:
        if worker in self._outboxes:
            self._outboxes[worker].put_nowait(assignment)

    def release(self, proxy: Actor, attempt_id: str) -> None:
        if proxy in self._ready_proxies:
            self._released.setdefault(proxy, []).append(attempt_id)

    def resize(self, now: float) -> None:
        if (changes := self._dispatcher.resize(now)) is None:
            return
        for actor in changes.stop:
            self._supervisors[actor].cancel()
        for actor in changes.start:
            self._handles[actor] = self._create(actor)
            self._supervisors[actor] = asyncio.create_task(self._supervise(actor))
        self._check_pending_timeout(now)

    async def halt(self) -> None:
        """Cancel what is under way, and hear from each worker what it has finished."""
        workers = [actor for actor in self._placement.workers if actor.ready]
        for actor in workers:
            self._handles[actor].halt.remote()
        if supervisors := [self._supervisors[actor] for actor in workers]:
            await asyncio.wait(supervisors, timeout=_CLOSE_SECONDS)

    async def close(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.cancel()
        await asyncio.gather(*self._supervisors.values(), return_exceptions=True)
        await asyncio.gather(*self._removals, return_exceptions=True)
        await asyncio.gather(*map(self._reap, self._nodes_to_reap))

    def _check_pending_timeout(self, now: float) -> None:
        unplaceable = [need for need in self._dispatcher.queues if not self._placement.could_host(need)]
        self._unplaceable_since = (self._unplaceable_since or now) if unplaceable else None
        if self._unplaceable_since and now - self._unplaceable_since > self._settings.pending_timeout:
            block, excluded = self._placement.block_for(unplaceable[0]), list(self.sandbox_nodes.exclusions.items())
            raise RunError(
                f"no node had {counted(int(block.cpus), 'CPU')} and {block.memory_mb:g} MB free for sandboxes "
                f"in {self._settings.pending_timeout:g} s (workers.pending_timeout)"
                + "".join(f"; on the node {id[:8]}, {each.reason}" for id, each in excluded[:1])
            )

    def _create(self, actor: Actor) -> Any:
        if actor.kind == "proxy":
            return ray.remote(actors.ProxyActor).options(**on_node(str(actor.node))).remote()
        if actor.made_for.solo_task and self.sandbox_nodes.suitable:
            node = random.choice(self.used_nodes or self.sandbox_nodes.suitable)
            return ray.remote(actors.SandboxActor).options(**on_node(node)).remote()
        unfit = ",".join(self.sandbox_nodes.unfit)
        selector = dict(self._settings.labels) | ({NODE_ID: f"!in({unfit})"} if unfit else {})
        block = {"num_cpus": actor.block.cpus, "memory": int(actor.block.memory_mb * 2**20) or None}
        return ray.remote(actors.SandboxActor).options(label_selector=selector, **block).remote()

    async def _supervise(self, actor: Actor) -> None:
        """One actor, from its start to its end, however that comes."""
        handle, death = self._handles[actor], None
        try:
            await (self._run_worker if actor.kind == "worker" else self._run_proxy)(actor, handle)
        except actors.Unfit as error:
            self._exclude(str(actor.node), str(error))
        except FarmError as error:
            self._listener.fail(error)
        except (RayError, TimeoutError) as error:
            death = brief(error)
        except Exception as error:
            self._listener.fail(error)
        finally:
            self._placement.remove(actor)
            self._ready_proxies.discard(actor)
            self._released.pop(actor, None)
            del self._supervisors[actor], self._handles[actor]
            self._start_removal(self._remove_actor(actor, handle, death))
            self._listener.wake()

    async def _run_worker(self, actor: Actor, handle: Any) -> None:
        actor.node = await result(handle.node.remote())
        self._listener.wake()
        probe = {} if self._probed else self._survey.first_tasks
        start = handle.start.remote(self._run_context, actor.id, self._survey.sandboxed, probe)
        await result(start, self._settings.pending_timeout)
        self._probed = True
        outbox = self._outboxes[actor] = asyncio.Queue()
        sender = asyncio.create_task(self._send_assignments(handle, outbox))
        self._ready(actor)
        try:
            while True:
                report: Report = await self._next_report(handle)
                self._listener.hear(report)
                if report.last:
                    return
        finally:
            sender.cancel()
            del self._outboxes[actor]

    async def _run_proxy(self, actor: Actor, handle: Any) -> None:
        if self._engines is None:
            await result(handle.warm_up.remote(), self._settings.silence_timeout)
        await self._engines_known.wait()
        start = handle.start.remote(self._run_context, self._engines)
        address = await result(start, self._settings.silence_timeout)
        sent = None
        while sent != self._engines_number:
            sent = self._engines_number
            await result(self._send_engines(actor), self._settings.silence_timeout)
        actor.address = address
        self._ready_proxies.add(actor)
        self._ready(actor)
        while not (error := await self._next_report(handle, self._released.pop(actor, []))):
            pass
        raise StorageError(error)

    def _send_engines(self, proxy: Actor) -> Any:
        return self._handles[proxy].update.remote(self._engines_number, self._engines)

    async def _next_report(self, handle: Any, *news: object) -> Any:
        """A worker with news answers at once. With many actors, the quiet ones are heard from less often."""
        patience = self._settings.silence_timeout
        seconds = max(min(len(self._supervisors) / _IDLE_REPORTS_PER_SECOND, patience / 4), _REPORT_SECONDS)
        return await result(handle.report.remote(seconds, *news), patience)

    def _ready(self, actor: Actor) -> None:
        self._placement.ready(actor, time.monotonic())
        self._failed_starts = 0
        self._listener.wake()

    async def _send_assignments(self, handle: Any, outbox: asyncio.Queue[Assignment]) -> None:
        """One call at a time: Ray may reorder an actor's calls, and a grant must not overtake its order."""
        denied: frozenset[str] = frozenset()
        try:
            while True:
                due = await outbox.get()
                for later in (outbox.get_nowait() for _ in range(outbox.qsize())):
                    due.orders += later.orders
                    due.grants += later.grants
                    due.images |= later.images
                news = frozenset() if denied is self.sandbox_nodes.addresses else self.sandbox_nodes.addresses
                denied = self.sandbox_nodes.addresses
                await result(handle.submit.remote(due, news), self._settings.silence_timeout)
        except (RayError, TimeoutError):
            ray.kill(handle)  # Whether the orders arrived is unknown, and its death settles them either way.
        except Exception as error:
            self._listener.fail(error)

    def _exclude(self, node: str, reason: str) -> None:
        """Until some node has worked, the fault may be the config's."""
        if node in self.sandbox_nodes.unfit:
            return
        seconds = self.sandbox_nodes.exclude(node, reason, time.monotonic())
        try:
            if not self._probed:
                self.sandbox_nodes.refuse_impossible(self._survey.sizes)
            self._listener.say(f"no sandboxes will go to the node {node[:8]} for {seconds:g} s: {reason}")
        except ConfigError as error:
            self._listener.fail(error)

    async def _remove_actor(self, actor: Actor, handle: Any, death: str | None) -> None:
        """Nothing more is heard from a dead actor, so a late result of an old attempt can never be committed."""
        if death is None and actor.node:
            with suppress(RayError, TimeoutError, FarmError):
                await result(handle.close.remote(), _CLOSE_SECONDS)
        ray.kill(handle)
        if death is not None:
            await self._report_death(actor, death)
        if actor.kind == "worker" and actor.node and self._sandboxed and death:
            self._nodes_to_reap.add(actor.node)
            await asyncio.sleep(1)  # A sandbox is reaped only once its maker's process is gone.
            await self._reap(actor.node)

    async def _reap(self, node: str) -> None:
        for run_context, tasksets in list(self._sandboxed):
            with suppress(RayError, TimeoutError, FarmError):
                reaping = ray.remote(actors.reap).options(**on_node(node, soft=True))
                await result(reaping.remote(run_context, tasksets), _CLOSE_SECONDS)

    async def _report_death(self, actor: Actor, death: str) -> None:
        self._listener.say(f"{actor.id} has died, and its rollouts will run again: {death}")
        self._failed_starts += not actor.ready
        if self._failed_starts >= _FAILED_STARTS + len(self._supervisors):
            self._listener.fail(RunError(f"{self._failed_starts} actors in a row died while starting: {death}"))
        # A dead proxy's rollouts find out by themselves, and their workers report them.
        if not self._dispatcher.jobs_on(actor):
            return
        drops = [
            self._handles[proxy].drop.remote(actor.id) for proxy in self._ready_proxies if proxy.node == actor.node
        ]
        answers = await asyncio.gather(*(result(drop, _DROP_SECONDS) for drop in drops), return_exceptions=True)
        running = {trace_id for answer in answers if isinstance(answer, list) for trace_id in answer}
        self._listener.worker_died(actor, running, death)

    def _start_removal(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._removals.add(task)
        task.add_done_callback(self._removals.discard)
