"""From a config to a finished run: check it, take the run folder, read its past, and drive what is left."""

import asyncio
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, StorageError, counted
from rollout_farm.farm.plan import Mode
from rollout_farm.farm.preflight import Survey, survey
from rollout_farm.farm.ray.session import kept_up, with_ray
from rollout_farm.farm.report.logs import CommandLog, Log, secrets_of
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.report.status import StatusPublisher, StatusUpdate
from rollout_farm.farm.report.wandb import WeightsAndBiases, load_wandb
from rollout_farm.farm.resume.edited_code import why_begin_again
from rollout_farm.farm.resume.fingerprint import code_of
from rollout_farm.farm.resume.fresh import MOVING_TO, set_aside
from rollout_farm.farm.resume.recheck import changes_between
from rollout_farm.farm.resume.same_run import check_same_run, check_same_tasks
from rollout_farm.farm.run_context import RunContext, check_output, on_cluster
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.sizes import refuse_too_large
from rollout_farm.farm.task_source import IteratorSource, TaskSource, training_groups
from rollout_farm.store.checkpointer import Checkpointer
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import read_manifest, write_manifest, write_summary
from rollout_farm.store.status import write_status

if TYPE_CHECKING:
    from rollout_farm.farm.executor import Executor


async def launch(
    source: Source,
    mode: Mode,
    reporter: Reporter,
    on_failure: Callable[[dict[str, Any]], None] | None = None,
    fresh: bool = False,
    keep_scores: bool = False,
) -> dict[str, Any]:
    """Gives the summary, whose `state` is "finished", or "stopped" by SIGINT, SIGTERM or the budget.

    If the run fails with some results, `on_failure` gets their summary before the error is raised.
    """
    with kept_up() if on_cluster() else nullcontext():  # The check may have to join the cluster already.
        return await _launch(source, mode, reporter, on_failure, fresh, keep_scores)


async def _launch(
    source: Source,
    mode: Mode,
    reporter: Reporter,
    on_failure: Callable[[dict[str, Any]], None] | None,
    fresh: bool,
    keep_scores: bool,
) -> dict[str, Any]:
    config = Config.load(source)
    output = RunFolder(config.run.output)
    check_output(output)
    if config.metrics.wandb_project:
        load_wandb()
    found = await survey(config, source.folder, mode, installs=not on_cluster())
    for runtime in () if on_cluster() else config.runtimes_of(found.sandboxed):
        await runtime.probe()
    refuse_too_large(config, found)
    for label, refused in found.refused.items():
        if refused:
            tasks = counted(len(refused), "refused task")
            found.warnings.append(f"{label} runs without {tasks}, which `rollout-farm check` lists")
    if config.metrics.port and on_cluster():
        found.warnings.append("metrics.port is not used on a cluster, where the metrics go to Ray's own endpoint")
    for warning in found.warnings:
        reporter.say(f"warning: {warning}")

    manifest = manifest_of(config, source, mode, found.fingerprint)
    fresh = fresh or MOVING_TO in (read_manifest(output) or {})
    if not (fresh or keep_scores) and (reason := await why_begin_again(config, source.folder, manifest, reporter.say)):
        reporter.say(f"the stored run cannot go on, so it begins again: {reason}")
        fresh = True
    if fresh and (place := await set_aside(output.uri, source.folder)):
        reporter.say(f"the earlier run is now at {place}")
    adopt(output, manifest)  # A refusal should leave the folder untouched, so this comes before the lease too.
    async with Lease(output) as lease, Checkpointer(output), AsyncExitStack() as stack:
        manifest = adopt(output, manifest)
        reporter = log = stack.enter_context(CommandLog(reporter, output, secrets_of(config, source.values)))
        log.own.write("\n".join(f"warning: {warning}" for warning in found.warnings))
        run_state, journal = RunState(config, mode), Journal(output)
        await asyncio.to_thread(run_state.replay, output, journal)
        _set_refused_aside(config, mode, found, run_state)
        if run_state.task_digests:
            reporter.say(f"resuming {output.uri}")
            check_same_tasks(config, run_state.task_digests, output.uri)
        write_manifest(output, manifest)
        for taskset in config.tasksets if mode != "serve" else ():
            own = config.of(taskset.label)
            for harness in own.harnesses:
                run_state.tally.plan(
                    taskset.label, harness.label, (found.tasks[taskset.label] or 0) * own.run.group_size
                )

        run_context = RunContext.issue(manifest["run_id"], source, output, mode != "eval")
        schedule = Schedule(config, mode, run_state)
        async with StatusPublisher(reporter, run_state, endless=mode == "serve") as publisher:
            publisher.tell("status.json", partial(_write_status, output, lease.holder))
            if project := config.metrics.wandb_project:
                sizes = {label: (count or 0) * len(config.of(label).harnesses) for label, count in found.tasks.items()}
                name = output.uri.rpartition("/")[2]
                publisher.tell(
                    "W&B", WeightsAndBiases(project, name, manifest, run_state.summary(), sizes, reporter.say)
                )
            publisher.wait_for("Ray to start")
            try:
                finished = await _drive(
                    config, mode, run_context, found, run_state, schedule, journal, publisher, log.workers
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
        for change in changes_between(manifest, {"code": code_of(config, source.folder)}):
            reporter.say(f"warning: {change.files} changed during the run, so some rollouts may have had the new code")
    return summary


def _set_refused_aside(config: Config, mode: Mode, found: Survey, run_state: RunState) -> None:
    for label, refusals in found.refused.items():
        count, grows = found.tasks[label], mode == "serve" and config.taskset(label).grows
        run_state.tally.set_aside.totals[label] = None if count is None or grows else count + len(refusals)
        for refused in refusals:
            if (label, refused.id) in run_state.task_digests:
                raise ConfigError(
                    f"cannot resume {config.run.output}: it has results for the task {refused.id!r} of {label!r}, "
                    f"which is now refused: {refused.cause}. Mend that, add --fresh, or give the run a new run.output"
                )
            run_state.refuse(label, refused)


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
    if next(Journal(output).read(), None) is not None:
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
) -> bool:
    groups = training_groups(config, mode, run_state)
    if schedule.nothing_left(groups):
        return True

    from rollout_farm.farm.driver import Driver
    from rollout_farm.farm.requests import RequestSource

    executor = _executor(config, run_context, found)
    source: TaskSource = IteratorSource(groups)
    if schedule.policy.takes_requests:
        source = RequestSource(config, run_context.folder, run_context.output, run_state)
    driver = Driver(config, run_context.output, journal, run_state, schedule, source, executor, publisher)
    with on_signals(driver.stop), _cluster(config, run_context, publisher, workers_log):
        publisher.wait_for("the nodes to be checked")
        return await driver.run()


def _executor(config: Config, run_context: RunContext, found: Survey) -> "Executor":
    from rollout_farm.farm.ray.executor import RayExecutor

    return RayExecutor(config, run_context, read_manifest(run_context.output) or {}, found)


@contextmanager
def _cluster(config: Config, run_context: RunContext, publisher: StatusPublisher, workers_log: Log) -> Iterator[None]:
    from rollout_farm.farm.ray.connect import actors_output
    from rollout_farm.farm.report.prometheus import Prometheus

    with (
        actors_output(workers_log.write),
        with_ray(config.metrics.port),
        publisher.telling("Ray's metrics", Prometheus(run_context.output.uri)),
    ):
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
