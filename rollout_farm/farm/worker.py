"""Hosts many rollouts, stores their scores, and reports on them. `SandboxActor` is a shell round it."""

import asyncio
import pickle
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import aiohttp
import msgspec

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError, Failure, StorageError, describe
from rollout_farm.farm.slot import Slot
from rollout_farm.harnesses.base import Harness
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.proxy.control import Address
from rollout_farm.rollout.context import RolloutContext, sandbox_spec
from rollout_farm.rollout.controls import Controls
from rollout_farm.rollout.outcomes import failed_outcome
from rollout_farm.rollout.review import Review, is_held, review
from rollout_farm.rollout.running_tasks import RunningTasks
from rollout_farm.rollout.team import play
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import slim
from rollout_farm.store.spool import ScoreSpool
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.trace.outcome import Identity, Outcome, every_agent

# Rollouts that end within this many seconds of each other share one report.
_GATHER = 0.01
_Result = tuple[list[Outcome], bool]
"""Outcomes, and whether they are final."""


@dataclass(frozen=True, slots=True)
class Order:
    identity: Identity
    task: bytes
    """Pickled apart from the order, as its class may live in a file that only the worker's config loads."""
    seed: int
    proxy: Address
    review: Review | None = None
    """In place of an attempt."""
    asked: bool = False
    """Whether the driver counts it as wanting its slot already."""


@dataclass(slots=True)
class Report:
    wants: list[tuple[str, bool]] = field(default_factory=list)
    """In order: attempts that have come to want their slots, or have ceased to."""
    finished: list[str] = field(default_factory=list)
    """The attempts that no longer hold a sandbox or a proxy slot."""
    stored: list[tuple[str, list[Outcome]]] = field(default_factory=list)
    """Durable score files, whose traces are durable too."""
    held: list[Outcome] = field(default_factory=list)
    """Their traces are durable, but their scores wait for a review."""
    error: str | None = None
    """A storage fault, which ends the run."""
    last: bool = False
    """After `halt`: nothing more will come."""


@asynccontextmanager
async def contexts(
    config: Config, folder: Path, owner: Owner, http: aiohttp.ClientSession
) -> AsyncIterator[dict[tuple[str, str], RolloutContext]]:
    """A kit for each taskset and harness, by their labels, with every harness installed on this node."""
    mounts = {harness.label: await harness.install() for harness in config.harnesses}
    shared = [mount for harness in config.agents_harnesses for mount in await harness.install()]
    controls = Controls()
    async with AsyncExitStack() as stack:
        scorer = await stack.enter_async_context(Scorer(folder, config.limits.reward_timeout))
        running_tasks = stack.enter_context(closing(RunningTasks(owner)))
        yield {
            (taskset.label, harness.label): RolloutContext(
                taskset=taskset,
                hooks=Hooks(taskset),
                harness=harness,
                mounts=tuple(dict.fromkeys((*mounts[harness.label], *shared))),
                runtime=config.runtime,
                scorer=scorer,
                limits=config.limits,
                http=http,
                owner=owner,
                running_tasks=running_tasks,
                controls=controls,
                pass_reward=config.run.pass_reward,
                judges=config.judges_of(taskset.label),
                program=config.program,
            )
            for taskset in (*config.tasksets, *config.held_out)
            for harness in config.harnesses
        }


class Worker:
    def __init__(self, contexts: dict[tuple[str, str], RolloutContext], output: RunFolder) -> None:
        self._contexts, self._output = contexts, output
        self._denied: set[str] = set()
        self._halted = False
        self._scores = ScoreSpool(output, self._on_stored)
        self._playing: set[asyncio.Task[None]] = set()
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
                # An image that does not build is for that task's own rollouts to report.
                with suppress(Failure):
                    async with context.runtime.open(
                        spec.model_copy(update={"mounts": context.mounts}), context.owner
                    ) as sandbox:
                        try:
                            await context.harness.probe(sandbox)
                        except ConfigError as error:
                            raise ConfigError(f"{name} cannot run in the sandbox of {task.id!r}: {error}") from None

    def deny(self, addresses: frozenset[str]) -> None:
        """Close `addresses` to the sandboxes opened from now on, whatever their tasks allow."""
        new = sorted(addresses - self._denied)
        self._denied |= addresses
        for key, context in self._contexts.items() if new else ():
            if isinstance(context.runtime, IsolatedRuntime) and not context.runtime.is_remote:
                runtime = context.runtime.model_copy(update={"deny": (*context.runtime.deny, *new)})
                self._contexts[key] = replace(context, runtime=runtime)

    def submit(self, orders: Sequence[Order], grants: Sequence[tuple[str, str]]) -> None:
        """A grant is an attempt and its replica."""
        # Ray may deliver orders after the halt that followed them.
        for order in () if self._halted else orders:
            id, proxy = order.identity.attempt_id, ProxyClient(order.proxy)
            self._slots[id] = Slot(proxy, order.asked, partial(self._want, id))
            task = asyncio.create_task(self._host(order, proxy))
            self._playing.add(task)
            task.add_done_callback(self._playing.discard)
            task.add_done_callback(self._storing.discard)
        for id, replica in grants:
            if slot := self._slots.get(id):
                slot.grant(replica)

    async def report(self, seconds: float) -> Report:
        """What has happened since the last report, as soon as there is anything or after `seconds`."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), seconds)
            await asyncio.sleep(_GATHER)
        self._news.clear()
        report, self._report = self._report, Report()
        report.error = report.error or (str(self._scores.error) if self._scores.error else None)
        return report

    async def halt(self) -> None:
        """Cancel the rollouts under way, and store the scores of those that have finished."""
        self._halted = True
        for task in self._playing:
            task.cancel()
        await asyncio.gather(*self._storing, return_exceptions=True)
        with suppress(StorageError):
            await self._scores.flush()
        self._report.last = True
        self._news.set()

    async def close(self) -> None:
        """Wait until the cancelled rollouts have removed their sandboxes."""
        await asyncio.gather(*self._playing, return_exceptions=True)

    def _want(self, id: str, wanted: bool) -> None:
        self._report.wants.append((id, wanted))
        self._news.set()

    def _context(self, order: Order) -> RolloutContext:
        return self._contexts[order.identity.taskset, order.identity.harness]

    async def _host(self, order: Order, proxy: ProxyClient) -> None:
        identity, me = order.identity, asyncio.current_task()
        assert me is not None
        context = self._context(order)
        try:
            result: _Result | Failure = await self._carry_out(order, context, proxy)
        except (Exception, asyncio.CancelledError) as error:
            if me.cancelling():
                raise
            result = error if isinstance(error, Failure) else Failure("worker", describe(error))
        self._slots.pop(identity.attempt_id).close()
        self._playing.discard(me)
        self._storing.add(me)
        self._report.finished.append(identity.attempt_id)
        self._news.set()
        try:
            outcomes, final = await self._once_durable(order, result, proxy)
            if final:
                await self._scores.add(*outcomes)
            else:
                self._report.held += outcomes
                self._news.set()
        except StorageError as error:
            self._report.error = str(error)
            self._news.set()

    async def _carry_out(self, order: Order, context: RolloutContext, proxy: ProxyClient) -> _Result:
        task = pickle.loads(order.task)
        if order.review:
            return await review(order.review, task, order.seed, context, proxy, self._output)
        outcome = await play(
            order.identity, task, order.seed, context, proxy, self._slots[order.identity.attempt_id].held
        )
        return [outcome], not is_held(outcome, context)

    async def _on_stored(self, file: str, outcomes: list[Outcome]) -> None:
        self._report.stored.append((file, [slim(outcome) for outcome in outcomes]))
        self._news.set()

    async def _once_durable(self, order: Order, result: _Result | Failure, proxy: ProxyClient) -> _Result:
        """A score without its trace is worth nothing, so it becomes a failure."""
        outcomes = [] if isinstance(result, Failure) else result[0]
        try:
            if isinstance(result, Failure):
                raise result
            if outcomes[0].component == "store" and outcomes[0].retry:
                raise Failure("store", (outcomes[0].error or "").removeprefix("store: "))
            for file in {each.receipt.file for each in every_agent(outcomes) if each.receipt}:
                await asyncio.shield(self._stored(file, proxy))
        except Failure as failure:
            # A storage fault is the run's and not the rollout's, so it must not use up an attempt.
            if failure.component == "store":
                raise StorageError(failure.message) from failure
            if order.review and order.review.may_be_lost:
                return list(order.review.held), False
            lost = Failure(failure.component, failure.message)
            members = order.review.held if order.review else outcomes or [Outcome(order.identity, "unscored")]
            return [msgspec.structs.replace(failed_outcome(m.identity, lost), timing=m.timing) for m in members], True
        return result

    def _stored(self, file: str, proxy: ProxyClient) -> asyncio.Task[None]:
        """All the rollouts in a file share one request, which would otherwise hold a connection for each."""
        if file not in self._awaited_files:
            self._awaited_files[file] = asyncio.create_task(proxy.stored(file))
            self._awaited_files[file].add_done_callback(lambda _: self._awaited_files.pop(file))
        return self._awaited_files[file]
