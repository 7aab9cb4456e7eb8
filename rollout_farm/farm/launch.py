"""From a config to a finished run: check it, take the run folder, read its past, and drive what is left."""

import asyncio
import signal
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol

from rollout_farm.config.config import Config
from rollout_farm.config.revisions import Revisions
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.farm.plan import Mode
from rollout_farm.farm.preflight import Survey
from rollout_farm.farm.ray.job import this_job
from rollout_farm.farm.ray.session import kept_up, with_ray
from rollout_farm.farm.readiness import check_ready, set_refused_aside
from rollout_farm.farm.recovery import Recovery, replay_with_turns, settings_digest
from rollout_farm.farm.report.logs import CommandLog, Log, secrets_of
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.report.status import StatusPublisher, StatusUpdate
from rollout_farm.farm.report.wandb import WeightsAndBiases, load_wandb
from rollout_farm.farm.resume.edited_code import why_begin_again
from rollout_farm.farm.resume.fingerprint import code_of
from rollout_farm.farm.resume.fresh import MOVING_TO, set_aside
from rollout_farm.farm.resume.recheck import changes_between
from rollout_farm.farm.resume.same_run import check_same_run, check_same_tasks
from rollout_farm.farm.resume.serving import roll_back, stored_revisions, take_up
from rollout_farm.farm.run_context import RunContext, check_output, on_cluster
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.policy import RunPolicy
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.task_source import IteratorSource, TaskSource, training_groups
from rollout_farm.store.checkpointer import Checkpointer
from rollout_farm.store.commits import Journal, has_results
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import read_manifest, write_manifest, write_summary
from rollout_farm.store.status import write_status
from rollout_farm.tasksets.task import Task

if TYPE_CHECKING:
    from rollout_farm.farm.executor import Executor


class OwnPlan(Protocol):
    """What a command runs in place of the config's plan, as `fork` does. It has checked its tasks itself."""

    @property
    def tasks(self) -> Mapping[str, Sequence[Task]]:
        """By taskset."""

    @property
    def manifest(self) -> dict[str, Any]:
        """More keys for run.json."""

    @property
    def policy(self) -> RunPolicy: ...

    async def begin(self, run_state: RunState) -> TaskSource:
        """It tells the tally of its groups."""


async def launch(
    source: Source,
    mode: Mode,
    reporter: Reporter,
    on_failure: Callable[[dict[str, Any]], None] | None = None,
    fresh: bool = False,
    keep_scores: bool = False,
    plan: OwnPlan | None = None,
) -> dict[str, Any]:
    """Gives the summary, whose `state` is "finished", or "stopped" by SIGINT, SIGTERM or the budget.

    If the run fails with some results, `on_failure` gets their summary before the error is raised.
    """
    with kept_up() if on_cluster() else nullcontext():  # The check may have to join the cluster already.
        return await _launch(source, mode, reporter, on_failure, fresh, keep_scores, plan)


async def _launch(
    source: Source,
    mode: Mode,
    reporter: Reporter,
    on_failure: Callable[[dict[str, Any]], None] | None,
    fresh: bool,
    keep_scores: bool,
    plan: OwnPlan | None,
) -> dict[str, Any]:
    output = RunFolder((given := Config.load(source)).run.output)
    check_output(output)
    fresh = fresh or MOVING_TO in (read_manifest(output) or {})
    start = await _prepare(given, source, mode, reporter, fresh, plan)
    manifest = start.manifest
    if not (fresh or keep_scores) and (
        reason := await why_begin_again(start.config, source.folder, manifest, reporter.say)
    ):
        reporter.say(f"the stored run cannot go on, so it begins again: {reason}")
        fresh = True
        start = await _prepare(given, source, mode, reporter, fresh) if start.revisions.changes else start
    if fresh and (place := await set_aside(output.uri, source.folder)):
        reporter.say(f"the earlier run is now at {place}")
    adopt(output, start.manifest)  # A refusal should leave the folder untouched, so this comes before the lease too.
    job = this_job()
    async with Lease(output, job=job.state.id if job else None) as lease, Checkpointer(output):
        with (
            CommandLog(reporter, output, secrets_of(given, source.values)) as log,
            kept_up() if mode == "serve" else nullcontext(),
        ):
            log.own.write("\n".join(f"warning: {warning}" for warning in start.found.warnings))
            while (summary := await _run(start, mode, output, lease, log, on_failure)) is None:
                code = (read_manifest(output) or {})["code"]  # This process keeps what it has imported.
                start = await _prepare(given, source, mode, log, fresh=False)
                start.manifest["code"] |= code
            for change in changes_between(start.manifest, {"code": code_of(start.config, source.folder)}):
                log.say(f"warning: {change.files} changed during the run, so some rollouts may have had the new code")
    return summary


@dataclass(frozen=True, slots=True)
class _Start:
    """What a command has made sure of before it takes the run folder."""

    revisions: Revisions
    config: Config
    found: Survey
    manifest: dict[str, Any]
    plan: OwnPlan | None


async def _prepare(
    given: Config, source: Source, mode: Mode, reporter: Reporter, fresh: bool, plan: OwnPlan | None = None
) -> _Start:
    if given.metrics.wandb_project:
        load_wandb()
    revisions = Revisions(given, source)
    if mode == "serve" and not fresh:
        revisions = await asyncio.to_thread(stored_revisions, RunFolder(given.run.output), given, source)
    config = revisions.first.config
    found = await check_ready(config, source.folder, mode, tasks=plan.tasks if plan else {})
    for refused in chain(*found.refused.values()) if plan else ():
        raise ConfigError(f"the task {refused.id!r} is refused: {refused.cause}")
    if config.metrics.port and on_cluster():
        found.warnings.append("metrics.port is not used on a cluster, where the metrics go to Ray's own endpoint")
    for warning in found.warnings:
        reporter.say(f"warning: {warning}")
    manifest = manifest_of(config, source, mode, found.fingerprint) | (plan.manifest if plan else {})
    return _Start(revisions, config, found, manifest, plan)


async def _run(
    start: _Start,
    mode: Mode,
    output: RunFolder,
    lease: Lease,
    log: CommandLog,
    on_failure: Callable[[dict[str, Any]], None] | None,
) -> dict[str, Any] | None:
    """Gives the summary, or None if the run has been rolled back and is to be taken up again."""
    config, found, manifest = start.config, start.found, adopt(output, start.manifest)
    run_state, journal = RunState(config, mode), Journal(output)
    await asyncio.to_thread(replay_with_turns, output, journal, run_state)
    if mode == "serve":
        run_state.revisions = start.revisions
    if config.serve.tasks != "requested" and (last := max(run_state.requests, default=-1)) >= run_state.next_step:
        raise ConfigError(f'step {last} has been requested, so keep serve.tasks = "requested" until it is made')
    set_refused_aside(config, mode, found, run_state)
    if run_state.task_digests:
        log.say(f"resuming {output.uri}")
        check_same_tasks(config, {} if start.plan else run_state.task_digests, output.uri)
    if mode == "serve":
        manifest |= await asyncio.to_thread(take_up, output, journal, run_state, log.say)
    write_manifest(output, manifest)
    if job := this_job():
        job.note(has_begun=True)
    for taskset in config.tasksets if mode != "serve" and not start.plan else ():
        own = config.of(taskset.label)
        for harness in own.harnesses:
            run_state.tally.plan(taskset.label, harness.label, (found.tasks[taskset.label] or 0) * own.run.group_size)

    run_context = RunContext.issue(manifest["run_id"], start.revisions.first.source, output, mode != "eval")
    run_context = replace(run_context, logs_turns=True)
    schedule, own_source = Schedule(config, mode, run_state), None
    if start.plan:
        schedule.policy, own_source = start.plan.policy, await start.plan.begin(run_state)
    async with StatusPublisher(log, run_state, endless=mode == "serve") as publisher:
        publisher.tell("status.json", partial(_write_status, output, lease.holder))
        if project := config.metrics.wandb_project:
            sizes = {label: (count or 0) * len(config.of(label).harnesses) for label, count in found.tasks.items()}
            name = output.uri.rpartition("/")[2]
            publisher.tell("W&B", WeightsAndBiases(project, name, manifest, run_state.summary(), sizes, log.say))
        publisher.wait_for("Ray to start")
        try:
            finished = await _drive(
                config,
                mode,
                run_context,
                found,
                run_state,
                schedule,
                journal,
                publisher,
                log.workers,
                own_source,
                lease,
            )
            publisher.state = "finished" if finished else "stopped"
        finally:
            for group in (
                *schedule.open_groups.unfinished(),
                *(list(g.values()) for g in run_state.open_earlier.values()),
            ):
                run_state.count_group(group)
            summary = run_state.summary() | {"state": publisher.state}
            with suppress(*(StorageError,) if publisher.state == "failed" else ()):
                write_summary(output, summary)
            if on_failure and publisher.state == "failed" and (summary["scored"] or summary["failed"]):
                on_failure(summary)
    if run_state.rollback is None or run_state.interrupted:
        return summary
    step = await asyncio.to_thread(roll_back, output, journal, run_state, run_state.rollback)
    log.say(f"rolled back to step {step}")
    return None


def _write_status(output: RunFolder, holder: str, update: StatusUpdate) -> None:
    write_status(output, holder, update.status)


def manifest_of(config: Config, source: Source, command: str, fingerprint: dict[str, str]) -> dict[str, Any]:
    return {
        "run_id": uuid.uuid4().hex[:16],
        "command": command,
        "release": version("rollout-farm"),
        "fingerprint": fingerprint,
        "config": config.resolved(source.folder),
        "code": code_of(config, source.folder),
    }


def adopt(output: RunFolder, manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest to store: `manifest`, as the same run if the folder has results that it may go on with."""
    stored = read_manifest(output)
    if stored is None:
        return manifest
    # A command that committed nothing, as when its model would not start, binds the folder to nothing.
    if has_results(output):
        check_same_run(stored, manifest, output.uri)
    return manifest | {"run_id": stored["run_id"]}


async def _drive(
    config: Config,
    mode: Mode,
    run_context: RunContext,
    found: Survey,
    run_state: RunState,
    schedule: Schedule,
    journal: Journal,
    publisher: StatusPublisher,
    workers_log: Log,
    own_source: TaskSource | None,
    lease: Lease,
) -> bool:
    recovery = Recovery(config, run_context.output, run_state, settings_digest(read_manifest(run_context.output) or {}))
    await asyncio.to_thread(recovery.read_held)
    groups = training_groups(config, mode, run_state)
    if own_source.ended if own_source else schedule.nothing_left(groups):
        return True

    async with _executor(config, run_context, found, publisher.say, not schedule.drained) as executor:
        from rollout_farm.farm.driver import Driver
        from rollout_farm.farm.requests import RequestSource

        source: TaskSource = own_source or IteratorSource(groups)
        if schedule.policy.takes_requests:
            source = RequestSource(config, run_context.folder, run_context.output, run_state)
        driver = Driver(config, run_context.output, journal, run_state, schedule, source, executor, publisher, recovery)

        def interrupt() -> None:
            run_state.interrupted = True
            driver.stop()

        with on_signals(interrupt), _cluster(config, run_context, publisher, workers_log, lease):
            publisher.wait_for("the nodes to be checked")
            return await driver.run()


@asynccontextmanager
async def _executor(
    config: Config, run_context: RunContext, found: Survey, say: Callable[[str], None], samples: bool
) -> AsyncIterator["Executor"]:
    from rollout_farm.farm.lone_replica import lone_replica

    async with lone_replica(config, run_context, say) if samples else nullcontext() as lone:
        from rollout_farm.farm.ray.executor import RayExecutor

        yield RayExecutor(config, run_context, read_manifest(run_context.output) or {}, found, lone)


@contextmanager
def _cluster(
    config: Config, run_context: RunContext, publisher: StatusPublisher, workers_log: Log, lease: Lease
) -> Iterator[None]:
    from rollout_farm.farm.ray.connect import actors_output
    from rollout_farm.farm.report.prometheus import Prometheus

    with actors_output(workers_log.write), ExitStack() as stack:
        with lease.kept_from_outside():
            stack.enter_context(with_ray(config.metrics.port))
        stack.enter_context(publisher.telling("Ray's metrics", Prometheus(run_context.output.uri)))
        yield


@contextmanager
def on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """The first SIGINT or SIGTERM calls `stop`. A second Ctrl-C ends the process at once, which loses no commit."""
    if threading.current_thread() is not threading.main_thread():  # Signals are then the caller's affair.
        yield
        return
    loop = asyncio.get_running_loop()

    def interrupted() -> None:
        stop()
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    loop.add_signal_handler(signal.SIGINT, interrupted)
    loop.add_signal_handler(signal.SIGTERM, stop)
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGINT)
        loop.remove_signal_handler(signal.SIGTERM)
