"""The driver: admits rollouts, commits their results and has steps written. It sees summaries, never tokens."""

import asyncio
import time
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import aiohttp

from rollout_farm.config.config import Config
from rollout_farm.engines.weights import Weights
from rollout_farm.errors import ConfigError, RunError, StorageError, first_of
from rollout_farm.farm.commits import Committer
from rollout_farm.farm.plan import Group, Mode
from rollout_farm.farm.preflight import Survey
from rollout_farm.farm.ray import actors
from rollout_farm.farm.ray import connect as cluster
from rollout_farm.farm.ray.connect import RayError, ray
from rollout_farm.farm.ray.replica_pool import ReplicaPool
from rollout_farm.farm.ray.worker_pool import Pools
from rollout_farm.farm.ray.writer_pool import Writers
from rollout_farm.farm.report.progress import Progress, Reporter
from rollout_farm.farm.run_context import RunContext
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.dispatch import Dispatcher
from rollout_farm.farm.scheduler.needs import Parcels
from rollout_farm.farm.scheduler.nodes import Node
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.weights import WeightWatcher, current_weights
from rollout_farm.store.commits import Journal
from rollout_farm.store.manifest import write_summary
from rollout_farm.store.steps import StepPlan
from rollout_farm.trace.outcome import Outcome

_TICK = 0.25
_SLOW_TICK = 5
_WITNESS_SECONDS = 180


class Driver:
    def __init__(
        self,
        config: Config,
        mode: Mode,
        run_context: RunContext,
        survey: Survey,
        run_state: RunState,
        schedule: Schedule,
        journal: Journal,
        reporter: Reporter,
    ) -> None:
        self._config, self._mode, self._run_context, self._survey = config, mode, run_context, survey
        self._run_state, self._schedule, self._reporter = run_state, schedule, reporter
        self._output = run_context.output
        self._committer = Committer(run_context.output, journal, run_state, self.wake)
        self._dispatcher, self._parcels = Dispatcher(config), Parcels(config)
        self._pools = Pools(config, run_context, survey, self._dispatcher, self)
        self._replica_pools: dict[str, ReplicaPool] = {}
        self._weight_watcher: WeightWatcher | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()
        self._error: BaseException | None = None
        self._stopping = False
        self._idle_since, self._tended_at = time.monotonic(), 0.0

    async def run(self, supply: Iterator[Group], http: aiohttp.ClientSession, metadata: Mapping[str, str]) -> bool:
        """True if the plan is finished, false if `stop` came first. Either way, what has finished is committed."""
        self._writers = Writers(self._run_context, metadata, self._writers_homes, self._config.shards.ranks)
        try:
            await self._start(http)
            while not (self._error or self._stopping or self._finished):
                await self._turn(supply)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), _TICK)
                self._news.clear()
        except Exception as error:
            self.fail(error)
        await self._wind_down()
        if self._error:
            raise self._error
        return self._finished

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    # The pools report through the next six.

    def stored(self, file: str, outcomes: list[Outcome]) -> None:
        self._committer.stored.append((file, outcomes))

    def held(self, outcome: Outcome) -> None:
        self._schedule.open_groups.hold(outcome)

    def lost(self, outcomes: list[Outcome], excused: bool) -> None:
        for outcome in outcomes if excused else ():
            self._schedule.open_groups.excuse(outcome.identity)
        self._committer.lost += outcomes

    def fail(self, error: BaseException) -> None:
        self._error = self._error or first_of(error)
        self.wake()

    def say(self, news: str) -> None:
        self._reporter.say(news)

    def wake(self) -> None:
        self._news.set()

    @property
    def _finished(self) -> bool:
        return self._schedule.done and (self._weight_watcher is None or self._weight_watcher.done)

    async def _start(self, http: aiohttp.ClientSession) -> None:
        config, nodes = self._config, await asyncio.to_thread(cluster.nodes)
        self._pools.see_nodes(nodes)
        self._pools.sandbox_nodes.refuse_impossible(self._survey.needs)
        for role, model in config.engines.items():
            weights = (
                await asyncio.to_thread(current_weights, self._output, self._run_state) if role == "policy" else []
            )
            self._replica_pools[role] = ReplicaPool(
                model, role, self._run_context, weights, http, self._tell_proxies, self.say
            )
        gpus = 0
        for replica_pool in self._replica_pools.values():
            gpus += replica_pool.reserve(nodes, gpus)
        self._tell_proxies()
        if not cluster.EMBEDDED:
            await asyncio.gather(*(self._witness(node) for node in nodes if node.id))
        if self._schedule.open_groups.owed or not self._schedule.supply_ended or self._schedule.upcoming:
            for replica_pool in self._replica_pools.values():
                self._spawn(replica_pool.run(config.workers.pending_timeout))
        if self._mode == "serve":
            self._weight_watcher = WeightWatcher(
                config, self._output, self._run_state, self._schedule, self._update, self._committer.commit, self.say
            )
            self._spawn(self._weight_watcher.run())
        for plan in self._run_state.unwritten.values():
            self._spawn(self._write_step(plan))
        self._spawn(self._keep_up())

    async def _witness(self, node: Node) -> None:
        reaps = self._survey.uses_sandboxes and node.id in self._pools.sandbox_nodes.suitable
        call = ray.remote(actors.witness).options(**cluster.on_node(str(node.id))).remote(self._run_context, reaps)
        try:
            await cluster.result(call, _WITNESS_SECONDS)
        except (RayError, TimeoutError) as error:
            if any(alive.id == node.id for alive in await asyncio.to_thread(cluster.nodes)):
                raise ConfigError(
                    f"rollout_farm does not run on the node {node.address}: {cluster.brief(error)}"
                ) from None

    async def _turn(self, supply: Iterator[Group]) -> None:
        """It comes after every piece of news, so all but `_tend` must cost the same in a cluster of any size."""
        schedule, dispatcher = self._schedule, self._dispatcher
        schedule.check(await self._commit_results())
        await self._commit_decisions()
        self._take_readings()
        room = dispatcher.room(time.monotonic())
        schedule.admit(room, time.monotonic(), dispatcher.under_way)
        while count := schedule.wants:
            groups = await asyncio.to_thread(lambda: list(islice(supply, count)))
            schedule.expect(groups, last=len(groups) < count)
            schedule.admit(room, time.monotonic(), dispatcher.under_way)
        room = schedule.within_budget(room, len(dispatcher.attempts) + self._committer.uncommitted)
        if self._run_state.budget_spent:
            self.stop()
        for job in [schedule.open_groups.ready.popleft() for _ in range(min(room, len(schedule.open_groups.ready)))]:
            dispatcher.take(job, self._parcels.of(job))
        serving = all(replica_pool.serving for replica_pool in self._replica_pools.values())
        self._pools.dispatch(hold=not serving)
        if time.monotonic() - self._tended_at >= _TICK / 2:
            self._tend(serving)

    def _take_readings(self) -> None:
        if replica_pool := self._replica_pools.get("policy"):
            while replica_pool.loads:
                self._dispatcher.admission.observe(
                    *replica_pool.loads.popitem(), replica_pool.context_window, time.monotonic()
                )

    def _tend(self, serving: bool) -> None:
        self._tended_at = time.monotonic()
        self._writers.tend(self._mode != "eval" and bool(self._schedule.open_groups.open or self._run_state.unwritten))
        self._bound_the_wait_for_weights()
        self._show(serving)

    async def _commit_results(self) -> list[Outcome]:
        """Commit what the workers have stored, and only then count it. Gives the rollouts' last outcomes."""
        return self._schedule.settle(await self._committer.commit_results(), time.monotonic())

    async def _commit_decisions(self) -> None:
        decisions = self._schedule.decide(time.monotonic())
        if slow := ", ".join(map(repr, decisions.stragglers)):
            self.say(f"step {len(self._run_state.steps)} waits only for {slow:.300}, so spare groups are begun")
        if decisions.plans or decisions.dropped:
            note = {"dropped": decisions.dropped} if decisions.dropped else {}
            await self._committer.commit(planned=tuple(decisions.plans), note=note)
        for plan in decisions.plans:
            self._spawn(self._write_step(plan))

    async def _write_step(self, plan: StepPlan) -> None:
        await asyncio.gather(*(self._writers.write(plan, rank) for rank in range(plan.ranks)))
        # Steps are committed in order, so a reader never sees a gap.
        while self._run_state.steps_written < plan.step:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await self._committer.commit(steps=(plan.step,))

    def _writers_homes(self) -> list[str]:
        return self._pools.used_nodes or (self._pools.sandbox_nodes.suitable if self._run_state.unwritten else [])

    def _tell_proxies(self) -> None:
        engines = {
            role: access for role, replica_pool in self._replica_pools.items() if (access := replica_pool.access)
        }
        if len(engines) == len(self._replica_pools):
            self._pools.set_engines(engines)
        # An endpoint, or no model at all, counts as one replica without a name.
        replicas = engines["policy"].replicas if "policy" in engines else ()
        self._dispatcher.admission.set_replicas(replicas or [""])
        self.wake()

    async def _update(self, weights: Weights) -> str | None:
        refusal = await self._replica_pools["policy"].update(weights)
        await self._pools.engines_heard()
        return refusal

    def _bound_the_wait_for_weights(self) -> None:
        now, patience = time.monotonic(), self._config.serve.trainer_timeout
        run_state, stranded = (
            self._run_state,
            any(replica_pool.awaits_checkpoint for replica_pool in self._replica_pools.values()),
        )
        busy = (
            self._weight_watcher is None
            or self._weight_watcher.busy
            or self._schedule.open_groups.owed
            or run_state.unwritten
        )
        if busy and not stranded:
            self._idle_since = now
        elif now - self._idle_since > patience:
            wanted = f"version {run_state.version}{'' if self._schedule.evaluating else ' or later'}"
            lack = (
                f"no replica has the weights sent by NCCL, and no checkpoint of {wanted} has"
                if stranded
                else f"step {len(run_state.steps) - 1} is written, "
                f"but no weights after version {run_state.version} have"
            )
            raise RunError(f"{lack} come in {patience:g} s (serve.trainer_timeout)")

    async def _keep_up(self) -> None:
        summarised = None
        while True:
            await asyncio.sleep(_SLOW_TICK)
            await asyncio.to_thread(self._output.check)
            self._pools.see_nodes(await asyncio.to_thread(cluster.nodes))
            if (summary := self._run_state.summary()) != summarised:
                await asyncio.to_thread(write_summary, self._output, (summarised := summary) | {"state": "running"})

    def _show(self, serving: bool) -> None:
        run_state, open_groups, placement = self._run_state, self._schedule.open_groups, self._dispatcher.placement
        counts = run_state.tally.total.counts
        early = (
            [outcome for group in open_groups.unfinished() for outcome in group] if len(open_groups.open) < 256 else []
        )
        waiting_for, queued = None, open_groups.ready or self._dispatcher.queues
        if not self._dispatcher.under_way:
            waiting_for = "the model" if not serving else "workers" if queued else self._schedule.holding_for()
        stages: dict[str, int] = dict(self._dispatcher.stages.items())
        stages["queued"] = stages.get("queued", 0) + len(open_groups.ready)
        self._reporter.show(
            Progress(
                planned=None if self._mode == "serve" else run_state.tally.total.planned,
                finished=counts["scored"] + counts["failed"] + counts["unscored"] + len(early),
                failed=counts["failed"] + sum(outcome.status == "failed" for outcome in early),
                mean_reward=run_state.tally.total.mean,
                running=self._dispatcher.under_way,
                workers=sum(seat.ready for seat in placement.workers),
                proxies=sum(seat.ready for seat in placement.proxies),
                steps=run_state.steps_written,
                version=run_state.version,
                waiting_for=waiting_for,
                stages=stages,
            )
        )

    async def _wind_down(self) -> None:
        try:
            await self._pools.halt()
            # After a storage fault this fails again, and the next command runs those rollouts anew.
            with suppress(*(RunError,) if self._error else ()):
                await self._commit_results()
        except StorageError as error:
            self.fail(error)
        finally:
            async with self._committer.busy:
                for task in self._tasks:
                    task.cancel()
            await asyncio.gather(self._pools.close(), *self._tasks, return_exceptions=True)
            self._writers.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
