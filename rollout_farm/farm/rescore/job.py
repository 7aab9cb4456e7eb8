"""Marks and commits the groups that a rescore still owes, many at once and within the budget.

A trace has one score for good. So a group on which the new scoring fails is committed only at the end, and only if such
failures are within `run.max_failed`; otherwise the same command tries it again.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from rollout_farm.config.config import Config
from rollout_farm.errors import Failure, RunError, counted, first_of
from rollout_farm.farm.launch import on_signals
from rollout_farm.farm.report.progress import Progress, Reporter
from rollout_farm.farm.rescore.engines import judges_proxy
from rollout_farm.farm.rescore.marking import Marked, Marker
from rollout_farm.farm.rescore.results import Results
from rollout_farm.farm.rescore.stock import Stock, task_of
from rollout_farm.farm.run_context import RunContext
from rollout_farm.judges.base import Case
from rollout_farm.proxy.answerers import http_session
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.store.spool import ScoreSpool
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome, every_agent

_CONCURRENCY = 64
_UNCOMMITTED = 4096
"""The most groups that may be marked and waiting for storage."""


class Job:
    def __init__(
        self,
        config: Config,
        stock: Stock,
        tasks: Mapping[tuple[str, str], Task],
        marker: Marker,
        results: Results,
        reporter: Reporter,
    ) -> None:
        self._config, self._stock, self._tasks = config, stock, tasks
        self._marker, self._results, self._reporter = marker, results, reporter
        self._running: dict[str, int] = {}
        """The size of each group that is being marked."""
        self._failed: list[list[Outcome]] = []
        self._failures: list[Outcome] = []
        self._durable: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_UNCOMMITTED)
        self._news = asyncio.Event()

    async def run(self, run_context: RunContext) -> None:
        """Ends early, with what has finished committed, at SIGINT, SIGTERM or the end of the budget."""

        def stop() -> None:
            if not work.cancelling():
                work.cancel()

        async with ScoreSpool(run_context.output, self._commit) as scores:
            work = asyncio.create_task(self._work(run_context, scores))
            with on_signals(stop):
                await asyncio.wait([work])
            if error := None if work.cancelled() else work.exception():
                error = first_of(error)
                raise RunError(str(error)) if isinstance(error, Failure) else error
            if self._too_many_failed:
                first = self._failures[0]
                raise RunError(
                    f"the new scoring failed on {len(self._failures)} of {counted(self._results.planned, 'rollout')}, "
                    f"which is over run.max_failed ({self._config.run.max_failed:g}); the same command tries again. "
                    f"On {first.identity.task_id!r}: {first.error:.400}"
                )
            for group in () if work.cancelled() or self._results.budget_spent else self._failed:
                await scores.add(*group)

    @property
    def _too_many_failed(self) -> bool:
        return len(self._failures) > self._config.run.max_failed * self._results.planned

    @property
    def _has_room(self) -> bool:
        if self._config.judges and self._results.meter.room(len(self._running)) == 0:
            return False
        return sum(self._running.values()) < (self._config.run.concurrency or _CONCURRENCY)

    async def _work(self, run_context: RunContext, scores: ScoreSpool) -> None:
        async with (
            http_session() as http,
            asyncio.TaskGroup() as keepers,
            judges_proxy(self._config, run_context, http, keepers, self._reporter.say) as proxy,
            asyncio.TaskGroup() as marking,
        ):
            for id in list(self._results.owed):
                await self._slots.acquire()
                while self._running and not self._has_room:
                    await self._wait()
                if self._too_many_failed or not self._has_room:
                    self._results.budget_spent = not self._too_many_failed
                    break
                group, cases = await asyncio.to_thread(self._read, id)
                self._running[id] = len(group)
                marking.create_task(self._mark(id, group, cases, proxy, scores))
            while self._running:
                await self._wait()

    def _read(self, id: str) -> tuple[list[Outcome], dict[str, Case]]:
        group, cases = self._stock.whole(id), {}
        for outcome in filter(self._marker.takes, every_agent(group)):
            who, trace = outcome.identity, self._stock.run.trace(outcome, tokens=False)
            assert trace is not None
            cases[who.trace_id] = Case(self._tasks.get((who.taskset, who.task_id)) or task_of(outcome, trace), trace)
        return group, cases

    async def _mark(
        self, id: str, group: list[Outcome], cases: dict[str, Case], proxy: ProxyClient, scores: ScoreSpool
    ) -> None:
        marked = await self._marker.mark(group, cases, proxy)
        self._results.meter.pay(Outcome(group[0].identity, "unscored", others=tuple(marked.consultations)))
        self._failures += marked.failures
        del self._running[id]
        self._news.set()
        await self._once_durable(marked, proxy)
        if marked.failures:
            self._failed.append(marked.group)
        else:
            await scores.add(*marked.group)
        self._slots.release()

    async def _once_durable(self, marked: Marked, proxy: ProxyClient) -> None:
        """All the groups in a file share one request."""
        for file in {outcome.receipt.file for outcome in marked.consultations if outcome.receipt}:
            if file not in self._durable:
                self._durable[file] = asyncio.create_task(proxy.stored(file))
            await self._durable[file]

    async def _commit(self, file: str, outcomes: list[Outcome]) -> None:
        await asyncio.to_thread(self._results.commit, file, outcomes)
        self._show()

    async def _wait(self) -> None:
        self._show()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), 1)
        self._news.clear()

    def _show(self) -> None:
        results, running = self._results, sum(self._running.values())
        finished, failed, mean = results.finished, len(self._failures), results.tally.total.mean
        self._reporter.show(Progress(results.planned, finished, failed, mean, running, 1, 1, 0, 0, None))
