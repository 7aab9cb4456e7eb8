"""The driver: takes groups from a task source, gives their jobs to an executor, commits the results and cuts steps.

It sees summaries, never tokens.
"""

import asyncio
import time
from collections.abc import Collection, Coroutine
from contextlib import suppress
from typing import Any

import aiohttp

from rollout_farm.config.config import Config
from rollout_farm.engines.weights import Weights
from rollout_farm.errors import Failure, RunError, StorageError, first_of
from rollout_farm.farm.changes import ChangeWatcher
from rollout_farm.farm.commits import Committer
from rollout_farm.farm.executor import Executor
from rollout_farm.farm.messages import Report
from rollout_farm.farm.models import Models
from rollout_farm.farm.ray.job import this_job
from rollout_farm.farm.recovery import Recovery
from rollout_farm.farm.report.progress import Progress, Reporter
from rollout_farm.farm.requests import RequestSource
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.dispatch import Dispatcher
from rollout_farm.farm.scheduler.placement import Actor
from rollout_farm.farm.scheduler.prefetch import Prefetcher
from rollout_farm.farm.scheduler.requirements import RequirementsFinder
from rollout_farm.farm.scheduler.rotation import Rotation
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.task_source import TaskSource
from rollout_farm.farm.weight_sender import WeightSender
from rollout_farm.farm.weights import WeightWatcher, current_weights
from rollout_farm.proxy.answerers import http_session
from rollout_farm.rollout.consultations import is_cancelled
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import GroupsDropped
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import write_summary
from rollout_farm.store.steps import StepPlan
from rollout_farm.trace.outcome import Outcome

_TICK = 0.25
"""The longest wait between two turns. Any news ends it."""
_SUMMARY_SECONDS = 5


class Driver:
    def __init__(
        self,
        config: Config,
        output: RunFolder,
        journal: Journal,
        run_state: RunState,
        schedule: Schedule,
        source: TaskSource,
        executor: Executor,
        reporter: Reporter,
        recovery: Recovery | None = None,
    ) -> None:
        self._config, self._output, self._run_state, self._schedule = config, output, run_state, schedule
        self._source, self._executor, self._reporter, self._recovery = source, executor, reporter, recovery
        self._committer = Committer(output, journal, run_state, self.wake)
        self._dispatcher, self._requirements = Dispatcher(config), RequirementsFinder(config)
        self._prefetcher = Prefetcher(schedule, self._dispatcher, self._requirements)
        self._revision = run_state.revision
        self._weight_watcher: WeightWatcher | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()
        self._error: BaseException | None = None
        self._stopping = False
        self._shown_at = 0.0

    async def run(self) -> bool:
        """True if the work is finished, false if `stop` came first. Either way, what has finished is committed."""
        async with http_session() as http:
            try:
                await self._start(http)
                while not (self._error or self._stopping or self._finished):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_TICK):  # `wait_for` can swallow a cancellation.
                            await self._news.wait()
                    self._news.clear()
                    if not (self._error or self._stopping):
                        await self._turn()
            except Exception as error:
                self.fail(error)
            finally:
                await self._shut_down()
        if self._error:
            raise self._error
        return self._finished and not self._run_state.draining

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    # The executor reports through the next five.

    def hear(self, report: Report) -> None:
        self._dispatcher.hear(report, time.monotonic())
        for outcome in report.held:
            self._schedule.open_groups.hold(outcome)
        for group_id in report.skipped:
            self._schedule.skip(group_id)
        self._committer.stored += report.stored
        if self._recovery:
            self._recovery.hear(report)
        if report.error:
            self.fail(report.error)
        if report.slot_requests or report.finished or report.settled:
            self.wake()

    def worker_died(self, worker: Actor, running: Collection[str], cause: str) -> None:
        quarantine = self._dispatcher.quarantine
        alone, known = bool(worker.made_for.solo_task), set(quarantine.tasks)
        jobs, blamed = self._dispatcher.lose(worker, running, time.monotonic())
        failure = Failure("worker", f"its sandbox actor died{' while it hosted this task alone' * alone}: {cause}")
        for job in jobs:
            self._committer.unstored += self._schedule.open_groups.lose(job, failure, excused=not blamed)
        for task in sorted(quarantine.tasks.keys() - known):
            self.say(f"the task {task!r} may have killed {worker.id}, so it gets a worker of its own for now")
        self.wake()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or first_of(error)
        self.wake()

    def say(self, news: str) -> None:
        self._reporter.say(news)

    def wake(self) -> None:
        self._news.set()

    @property
    def _finished(self) -> bool:
        watcher = self._weight_watcher
        return self._schedule.done and (watcher is None or watcher.done or self._run_state.draining)

    async def _start(self, http: aiohttp.ClientSession) -> None:
        executor, schedule = self._executor, self._schedule
        await executor.start(self._dispatcher, self)
        weights = await asyncio.to_thread(current_weights, self._output, self._run_state)
        key = executor.replica_key
        self._models = Models(executor.models, executor.launcher, weights, http, self._replicas_changed, self.say, key)
        self._replicas_changed()
        if not schedule.drained:
            self._spawn(self._models.run())
        if schedule.policy.has_trainer:
            pool = self._models.pools["policy"]
            rotation = Rotation(self._config, schedule.policy, self._dispatcher.admission)
            sender = WeightSender(rotation, lambda: pool.versions, self._update)
            self._weight_watcher = WeightWatcher(
                self._config, self._output, self._run_state, schedule, sender, self._committer.commit, self.say
            )
            self._spawn(self._weight_watcher.run())
            self._spawn(ChangeWatcher(self._output, self._run_state, executor, self._committer.commit, self.say).run())
        if isinstance(self._source, RequestSource):
            self._dispatcher.stand_by()
            self._spawn(self._source.run(self._committer.commit, self.say))
        for plan in self._run_state.unwritten.values():
            self._spawn(self._write_step(plan))
        self._spawn(self._keep_summary())

    async def _turn(self) -> None:
        """It comes after every piece of news, so all but `_show` must cost the same in a cluster of any size."""
        schedule, dispatcher = self._schedule, self._dispatcher
        schedule.check(await self._commit_results())
        self._read_loads()
        await self._commit_decisions()
        if self._revision is not self._run_state.revision:
            self._revision = self._run_state.revision
            dispatcher.reconfigure(self._revision.config)
        now, unsettled = time.monotonic(), len(dispatcher.jobs) + self._committer.uncommitted
        for job in await schedule.next_jobs(self._source, dispatcher.room(now), now, dispatcher.under_way, unsettled):
            if held := self._recovery and self._recovery.held_for(job):
                schedule.open_groups.hold(held)
                self.wake()
            else:
                dispatcher.take(job, self._requirements.of(job))
        self._committer.unstored += schedule.open_groups.take_final()
        if self._committer.unstored or schedule.decision_due:
            self.wake()
        if self._run_state.budget_spent or self._run_state.rollback is not None:
            self.stop()
        now = time.monotonic()
        for worker, assignment in dispatcher.dispatch(now).items() if self._models.serving else ():
            if recovery := self._recovery:
                jobs = ((order, dispatcher.jobs[order.id]) for order in assignment.orders)
                assignment.orders = [recovery.prepare(order, active.job, active.actors[1]) for order, active in jobs]
            self._executor.send(worker, assignment)
        for worker, assignment in self._prefetcher.plan(now).items():
            self._executor.send(worker, assignment)
        self._executor.resize(now)
        if now - self._shown_at >= _TICK / 2:
            self._shown_at = now
            self._executor.expect_steps(schedule.expects_steps)
            if self._weight_watcher:
                self._weight_watcher.check_trainer(now, self._models.pools["policy"].awaits_checkpoint)
            self._show()

    async def _commit_results(self) -> list[Outcome]:
        """Gives the last outcome of each rollout that has now ended."""
        open_groups, proxies = self._schedule.open_groups, self._dispatcher.placement.proxies
        outcomes = await self._committer.commit_results(open_groups.open)
        if (job := this_job()) and job.state.deaths and any(each.status != "failed" for each in outcomes):
            job.note(deaths=0)
        if recovery := self._recovery:
            for identity in await recovery.settle(outcomes, proxies, self._committer.commit, self._executor.release):
                open_groups.excuse(identity)
        return self._schedule.settle(outcomes, time.monotonic())

    def _read_loads(self) -> None:
        pool = self._models.pools.get("policy")
        while pool and pool.loads:
            self._dispatcher.admission.observe(*pool.loads.popitem(), pool.context_window, time.monotonic())

    async def _commit_decisions(self) -> None:
        decisions = self._schedule.decide(time.monotonic())
        if slow := ", ".join(map(repr, decisions.stragglers)):
            self.say(f"step {self._run_state.next_step} waits only for {slow:.300}, so spare groups are begun")
        if decisions.plans or decisions.dropped:
            await self._committer.commit(planned=tuple(decisions.plans), events=[GroupsDropped(decisions.dropped)])
        for plan in decisions.plans:
            self._spawn(self._write_step(plan))

    async def _write_step(self, plan: StepPlan) -> None:
        await asyncio.gather(*(self._executor.write_shard(plan, rank) for rank in range(plan.ranks)))
        # Steps are committed in order, so a reader never sees a gap.
        while self._run_state.steps_written < plan.step:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await self._committer.commit(steps=(plan.step,))

    def _replicas_changed(self) -> None:
        if (engines := self._models.engines) is not None:
            self._executor.set_engines(engines)
            self._run_state.engines = engines
        # An endpoint, or no model at all, counts as one replica without a name.
        access = pool.access if (pool := self._models.pools.get("policy")) else None
        self._dispatcher.admission.set_replicas((access and access.replicas) or [""])
        self.wake()

    async def _update(self, weights: Weights, only: Collection[str] | None) -> str | None:
        refusal = await self._models.pools["policy"].update(weights, only)
        await self._executor.engines_heard()
        return refusal

    async def _keep_summary(self) -> None:
        written = None
        while True:
            await asyncio.sleep(_SUMMARY_SECONDS)
            await asyncio.to_thread(self._output.check)
            if (summary := self._run_state.summary()) != written:
                await asyncio.to_thread(write_summary, self._output, (written := summary) | {"state": "running"})

    def _show(self) -> None:
        run_state, open_groups, dispatcher = self._run_state, self._schedule.open_groups, self._dispatcher
        counts = run_state.tally.total.counts
        # The tally counts whole groups only. With few open, their finished rollouts are worth adding.
        early = [each for group in open_groups.unfinished() for each in group] if len(open_groups.open) < 256 else []
        waiting_for, queued = None, open_groups.ready or dispatcher.queues
        if not dispatcher.under_way:
            serving = self._models.serving
            waiting_for = "the model" if not serving else "workers" if queued else self._schedule.waiting_for()
        stages: dict[str, int] = dict(dispatcher.stages.items())
        stages["queued"] = stages.get("queued", 0) + len(open_groups.ready)
        self._reporter.show(
            Progress(
                planned=None if self._weight_watcher else run_state.tally.total.planned,
                finished=counts["scored"] + counts["failed"] + counts["unscored"] + len(early),
                failed=counts["failed"] + sum(outcome.status == "failed" for outcome in early),
                mean_reward=run_state.tally.total.mean,
                running=dispatcher.under_way,
                workers=sum(actor.ready for actor in dispatcher.placement.workers),
                proxies=sum(actor.ready for actor in dispatcher.placement.proxies),
                steps=run_state.steps_written,
                version=run_state.version,
                waiting_for=waiting_for,
                stages=stages,
            )
        )

    async def _shut_down(self) -> None:
        try:
            await self._executor.halt()
            # After a storage fault this fails again, and the next command runs those rollouts anew.
            with suppress(*(RunError,) if self._error else ()):
                await self._commit_results()
        except StorageError as error:
            self.fail(error)
        finally:
            async with self._committer.busy:
                for task in self._tasks:
                    task.cancel()
            await asyncio.gather(self._executor.close(), *self._tasks, return_exceptions=True)
        # Otherwise the logs stay, and the next command finds out from the journal what of them is committed.
        if self._recovery and not self._error and not is_cancelled():
            await self._recovery.close(self._committer.commit, self._finished and not self._run_state.draining)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
