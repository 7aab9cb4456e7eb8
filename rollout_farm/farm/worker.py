"""Runs many jobs at once, stores their scores, and reports on them. On Ray, a `SandboxActor` holds it."""

import asyncio
import pickle
import uuid
from contextlib import suppress
from functools import partial

import msgspec

from rollout_farm.errors import ConfigError, Failure, RunError, StorageError, describe
from rollout_farm.farm.coming_images import ComingImages
from rollout_farm.farm.contexts import Contexts
from rollout_farm.farm.messages import Assignment, Order, Report
from rollout_farm.farm.plan import Regrade
from rollout_farm.farm.slot import Slot
from rollout_farm.harnesses.base import Harness
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.context import RolloutContext, sandbox_spec
from rollout_farm.rollout.outcomes import failed_outcome
from rollout_farm.rollout.resuming import why_not_replayable
from rollout_farm.rollout.review import GroupReview, is_held, review
from rollout_farm.rollout.team import play
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import slim
from rollout_farm.store.spool import Batching, ScoreSpool
from rollout_farm.store.traces import TraceFile
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Identity, Outcome, every_agent
from rollout_farm.trace.prefix import Prefix

# Rollouts that end within this many seconds of each other share one report.
_GATHER_SECONDS = 0.01
_Outcomes = tuple[list[Outcome], bool]
"""Outcomes, and whether they are final."""


class Worker:
    def __init__(
        self,
        contexts: Contexts,
        output: RunFolder,
        batching: Batching | None = None,
    ) -> None:
        self._contexts, self._output = contexts, output
        self._halted = False
        self._coming_images = ComingImages(contexts)
        self._scores = ScoreSpool(output, self._on_stored, batching)
        self._jobs_in_spool: dict[str, str] = {}
        """By the trace id of their first outcome."""
        self._running: set[asyncio.Task[None]] = set()
        self._storing: set[asyncio.Task[None]] = set()
        self._awaited_files: dict[str, asyncio.Task[None]] = {}
        self._slots: dict[str, Slot] = {}
        self._report = Report()
        self._news = asyncio.Event()

    async def probe(self, tasks: dict[str, bytes]) -> None:
        """Raise ConfigError if a harness cannot run in the image of a taskset's first task."""
        for (label, name), context in self._contexts.items():
            if label not in tasks or type(context.harness).probe is Harness.probe:
                continue
            task = await asyncio.to_thread(context.taskset.localize, pickle.loads(tasks[label]))
            if spec := sandbox_spec(task, context.hooks, context.harness, context.runtime, context.program):
                # An image that does not build, or meets a rate limit, is left to that task's own rollouts.
                spec = spec.model_copy(update={"mounts": context.mounts})
                with suppress(Failure):
                    async with (
                        context.runtime.keep_images(spec, context.owner),
                        context.runtime.open(spec, context.owner) as sandbox,
                    ):
                        try:
                            await context.harness.probe(sandbox)
                        except ConfigError as error:
                            raise ConfigError(f"{name} cannot run in the sandbox of {task.id!r}: {error}") from None

    def deny(self, addresses: frozenset[str]) -> None:
        """Close `addresses` to the sandboxes opened from now on, whatever their tasks allow."""
        self._contexts.deny(addresses)

    def submit(self, assignment: Assignment) -> None:
        # Ray may deliver orders after the halt that followed them.
        for order in () if self._halted else assignment.orders:
            proxy, work = ProxyClient(order.proxy), order.work
            if isinstance(work, Identity):
                self._slots[order.id] = Slot(proxy, order.slot_requested, partial(self._request_slot, order.id))
            task = asyncio.create_task(
                self._run(order, work, proxy)
                if isinstance(work, Identity | GroupReview)
                else self._regrade(order, work, proxy)
            )
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            task.add_done_callback(self._storing.discard)
        self._coming_images.update({} if self._halted else assignment.images)
        for id, replica in assignment.grants:
            if slot := self._slots.get(id):
                slot.grant(replica)

    async def report(self, seconds: float) -> Report:
        """What has happened since the last report, as soon as there is anything or after `seconds`."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), seconds)
            await asyncio.sleep(_GATHER_SECONDS)
        self._news.clear()
        report, self._report = self._report, Report()
        report.error = report.error or self._scores.error
        return report

    async def halt(self) -> None:
        """Cancel the rollouts under way, and store the scores of those that have finished."""
        self._halted = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._storing, return_exceptions=True)
        with suppress(StorageError):
            await self._scores.flush()
        self._report.last = True
        self._news.set()

    async def close(self) -> None:
        """Wait until the cancelled rollouts have removed their sandboxes."""
        await asyncio.gather(*self._running, self._coming_images.close(), return_exceptions=True)

    def _request_slot(self, id: str, wanted: bool) -> None:
        self._report.slot_requests.append((id, wanted))
        self._news.set()

    async def _run(self, order: Order, work: Identity | GroupReview, proxy: ProxyClient) -> None:
        try:
            result: _Outcomes | Failure = await self._attempt_or_review(order, work, proxy)
        except (Exception, asyncio.CancelledError) as error:
            if _this_task().cancelling():
                raise
            result = error if isinstance(error, Failure) else Failure("worker", describe(error))
        self._finish(order)
        try:
            outcomes, final = await self._once_durable(work, result, proxy)
            if final:
                await self._store(order, outcomes)
            else:
                self._report.held += outcomes
                self._report.settled.append(order.id)
                self._news.set()
        except StorageError as error:
            self._fail(error)

    async def _attempt_or_review(self, order: Order, work: Identity | GroupReview, proxy: ProxyClient) -> _Outcomes:
        identity = work.held[0].identity if isinstance(work, GroupReview) else work
        context = (await self._contexts.under(order.revision))[identity.taskset, identity.harness]
        task = pickle.loads(order.task)
        if isinstance(work, GroupReview):
            return await review(work, task, order.seed, context, proxy, self._output)
        logs = {}
        if order.lost:
            outcome = await self._resume(order, order.lost, identity, task, context, proxy)
            if isinstance(outcome, Outcome):
                return [outcome], not is_held(outcome, context)
            logs["replay"] = f"it was interrupted, and started afresh: {outcome}"
            identity = msgspec.structs.replace(identity, trace_id=uuid.uuid4().hex)
        prefix = await asyncio.to_thread(order.origin.prefix, self._output) if order.origin else None
        outcome = await play(identity, task, order.seed, context, proxy, self._slots[order.id].held, prefix)
        return [msgspec.structs.replace(outcome, logs=outcome.logs | logs)], not is_held(outcome, context)

    async def _resume(
        self, order: Order, lost: Outcome, identity: Identity, task: Task, context: RolloutContext, proxy: ProxyClient
    ) -> Outcome | str:
        """Or why the attempt must begin afresh. Finding that out has cost no model call."""
        who, receipt = lost.identity, lost.receipt
        assert receipt is not None
        refusal = why_not_replayable(task, context.taskset, context.harness, context.program)
        if refusal or who.agent != identity.agent:
            self._report.taken_up.append("not_replayable")
            return refusal or "its agent had no turn yet"
        try:
            _, trace = await asyncio.to_thread(lambda: TraceFile(self._output, receipt.file).read(who.trace_id))
        except StorageError as error:
            self._report.taken_up.append("unreadable")
            return str(error)
        prefix = order.origin.resumed(trace) if order.origin else Prefix(trace, trace.num_turns)
        outcome = await play(identity, task, order.seed, context, proxy, self._slots[order.id].held, prefix)
        differs = outcome.component == "replay"
        self._report.taken_up.append("world_differs" if differs else "resumed")
        return (outcome.error or "").removeprefix("replay: ") if differs else outcome

    async def _regrade(self, order: Order, regrade: Regrade, proxy: ProxyClient) -> None:
        """A stored rollout cannot be run again, so an error here ends the run."""
        try:
            outcomes = await regrade(proxy)
            self._finish(order)
            await self._await_traces(outcomes, proxy)
            if outcomes:
                await self._store(order, outcomes)
            else:
                self._report.skipped.append(order.id)
                self._report.settled.append(order.id)
                self._news.set()
        except Exception as error:
            self._fail(RunError(str(error)) if isinstance(error, Failure) else error)

    def _finish(self, order: Order) -> None:
        """From here on, `halt` waits for the job and does not cancel it."""
        if slot := self._slots.pop(order.id, None):
            slot.close()
        self._running.discard(task := _this_task())
        self._storing.add(task)
        self._report.finished.append(order.id)
        self._news.set()

    async def _store(self, order: Order, outcomes: list[Outcome]) -> None:
        self._jobs_in_spool[outcomes[0].identity.trace_id] = order.id
        await self._scores.add(*outcomes)

    async def _on_stored(self, file: str, outcomes: list[Outcome]) -> None:
        self._report.stored.append((file, [slim(outcome) for outcome in outcomes]))
        jobs = (self._jobs_in_spool.pop(outcome.identity.trace_id, None) for outcome in outcomes)
        self._report.settled += filter(None, jobs)
        self._news.set()

    def _fail(self, error: Exception) -> None:
        self._report.error = self._report.error or error
        self._news.set()

    async def _once_durable(
        self, work: Identity | GroupReview, result: _Outcomes | Failure, proxy: ProxyClient
    ) -> _Outcomes:
        """A score without its trace is worth nothing, so it becomes a failure."""
        outcomes = [] if isinstance(result, Failure) else result[0]
        try:
            if isinstance(result, Failure):
                raise result
            if outcomes[0].component == "store" and outcomes[0].retry:
                raise Failure("store", (outcomes[0].error or "").removeprefix("store: "))
            await self._await_traces(outcomes, proxy)
        except Failure as failure:
            # A storage fault is the run's and not the rollout's, so it must not use up an attempt.
            if failure.component == "store":
                raise StorageError(failure.message) from failure
            if isinstance(work, GroupReview) and work.may_be_lost:
                return list(work.held), False
            lost = Failure(failure.component, failure.message)
            members = work.held if isinstance(work, GroupReview) else outcomes or [Outcome(work, "unscored")]
            return [msgspec.structs.replace(failed_outcome(m.identity, lost), timing=m.timing) for m in members], True
        return result

    async def _await_traces(self, outcomes: list[Outcome], proxy: ProxyClient) -> None:
        """All the rollouts in a file share one request, which would otherwise hold a connection for each."""
        for file in {each.receipt.file for each in every_agent(outcomes) if each.receipt}:
            if file not in self._awaited_files:
                self._awaited_files[file] = asyncio.create_task(proxy.stored(file), name=file)
                self._awaited_files[file].add_done_callback(lambda task: self._awaited_files.pop(task.get_name()))
            await asyncio.shield(self._awaited_files[file])


def _this_task() -> asyncio.Task[None]:
    task = asyncio.current_task()
    assert task is not None
    return task
