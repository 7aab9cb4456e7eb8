"""The commands that take a config."""

import gc
import os
import sys
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from rollout_farm.cli.arguments import ConfigFile, Overrides
from rollout_farm.cli.summary import print_summary, print_table, raise_if_stopped
from rollout_farm.config.source import Source, read_source
from rollout_farm.errors import ConfigError, RunError, counted
from rollout_farm.terminal import say

if TYPE_CHECKING:
    from rollout_farm.config.config import Config
    from rollout_farm.farm.plan import Mode

T = TypeVar("T")
AsJson = Annotated[bool, typer.Option("--json", help="Print the summary as JSON, and all else on stderr.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set aside the run at run.output, and begin again.")]
KeepScores = Annotated[
    bool, typer.Option("--keep-scores", help="Resume after an edit of your code that leaves the stored scores right.")
]


def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    json: AsJson = False,
    fresh: Fresh = False,
    keep_scores: KeepScores = False,
) -> None:
    """Store traces and scores, with any engine."""
    _launch(config, overrides or (), "eval", json, fresh, keep_scores)


def generate(
    config: ConfigFile,
    overrides: Overrides = None,
    json: AsJson = False,
    fresh: Fresh = False,
    keep_scores: KeepScores = False,
) -> None:
    """Store traces and scores, and shards for a trainer."""
    _launch(config, overrides or (), "generate", json, fresh, keep_scores)


def serve(
    config: ConfigFile,
    overrides: Overrides = None,
    json: AsJson = False,
    fresh: Fresh = False,
    keep_scores: KeepScores = False,
) -> None:
    """Generate without end, following a trainer's weights."""
    _launch(config, overrides or (), "serve", json, fresh, keep_scores)


def proxy(
    config: ConfigFile,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1; 0 takes any free one.")],
    overrides: Overrides = None,
) -> None:
    """Record an agent that you run yourself, without Ray."""
    from rollout_farm.farm.report.progress import NewsOnly
    from rollout_farm.farm.stored.recorder import run_proxy

    summary = run_async(run_proxy(read_source(config, overrides or ()), port, NewsOnly(say)))
    say(f"the run holds {counted(summary['unscored'], 'trace')}")


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Validate config, data and compatibility. Starts nothing."""
    run_async(_check(read_source(config, overrides or ())))
    gc.freeze()  # Python would otherwise take apart all that was imported, only to exit.


def validate(config: ConfigFile, overrides: Overrides = None) -> None:
    """List the tasks that are refused, unsolvable, free or cheatable."""
    from rollout_farm.cli.display import Display
    from rollout_farm.farm import validation

    with Display() as display:
        found = run_async(validation.validate(read_source(config, overrides or ()), display))
    if found.flaws:
        rows = ((flaw.taskset, flaw.task_id, flaw.kind, flaw.detail[:300]) for flaw in found.flaws)
        print_table(("taskset", "task", "flaw", "why"), rows)
    tasks = counted(found.tasks, "task is", "tasks are")
    say(f"{found.sound:,} of {tasks} sound; the attempts are in {found.output}")
    for label, file in found.lists.items():
        say(f'to take just the sound tasks of {label}, set only = "{file}"')
    raise typer.Exit(1 if found.flaws else 0)


def clean(config: Annotated[Path | None, typer.Argument(help="Clean only this config's runtime.")] = None) -> None:
    """Remove the sandboxes that dead runs left on this machine."""
    from rollout_farm.plugins import installed

    if config:
        from rollout_farm.config.config import Config

        loaded = Config.load(read_source(config))
        runtimes = loaded.runtimes_of(loaded.per_taskset) or [loaded.runtime]
    else:
        runtimes = [entry.load().parse({"id": name}, Path.cwd()) for name, entry in installed("runtimes").items()]
    for runtime in runtimes:
        if runtime.is_remote and not config:
            say(f"{runtime.id}: skipped, as a service is asked only for a config that names it")
            continue
        try:
            run_async(runtime.probe())
        except ConfigError as error:
            say(f"{runtime.id}: skipped, as {error}")
        else:
            say(f"{runtime.id}: removed {counted(run_async(runtime.reap()), 'sandbox', 'sandboxes')}")


def run_async(work: Coroutine[Any, Any, T]) -> T:
    import uvloop

    return uvloop.run(work)


def refuse_fresh_and_keep(fresh: bool, keep_scores: bool) -> None:
    if fresh and keep_scores:
        raise ConfigError("--fresh begins again, and --keep-scores resumes; give only one of them")


def _launch(config: Path, overrides: Sequence[str], mode: "Mode", json: bool, fresh: bool, keep_scores: bool) -> None:
    from rollout_farm.farm.ray.job import supervise_in_ray_job, this_job

    refuse_fresh_and_keep(fresh, keep_scores)
    supervise_in_ray_job()
    job = this_job()
    source = (job and job.state.source) or read_source(config, overrides)
    if job:
        job.note(source=source)
    is_first = not (job and job.state.has_begun)
    _run(source, mode, json, fresh and is_first, keep_scores and is_first)


def _run(source: Source, mode: "Mode", json: bool, fresh: bool, keep_scores: bool) -> None:
    from rollout_farm.cli.display import Display
    from rollout_farm.config.config import Config
    from rollout_farm.farm.launch import launch
    from rollout_farm.store.format import encode_record

    stdout = take_stdout() if json else None
    run = Config.load(source).run

    def report(summary: dict[str, Any]) -> None:
        print_summary(summary, run.output)
        if stdout:
            with stdout:
                stdout.write(encode_record(summary))

    with Display() as display:
        summary = run_async(launch(source, mode, display, report, fresh, keep_scores))
    report(summary)
    if summary["budget_spent"] or mode != "serve":
        raise_if_stopped(summary)
    # `serve` has drawn other tasks in place of those without an image, so its steps lack nothing.
    made_up_for = summary["failures"].get("image", 0) if mode == "serve" and summary["scored"] else 0
    if summary["failed"] - made_up_for > run.max_failed * summary["planned"]:
        raise RunError(
            f"{summary['failed']:,} of {counted(summary['planned'], 'rollout')} failed, which is over run.max_failed "
            f"({run.max_failed:g}); the same command runs them again"
        )


def take_stdout() -> IO[bytes]:
    """From here on, whatever else prints goes to stderr: a user's code, Ray, and the programs that they start."""
    sys.stdout.flush()
    taken = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return taken


async def _check(source: Source) -> None:
    from rollout_farm.config.config import Config
    from rollout_farm.farm.overlap import refuse_overlap
    from rollout_farm.farm.preflight import survey
    from rollout_farm.farm.run_context import check_output
    from rollout_farm.farm.sizes import refuse_too_large
    from rollout_farm.store.folder import RunFolder

    config = Config.load(source)
    endless = any(taskset.endless and taskset.limit is None for taskset in config.tasksets)
    mode: Mode = "serve" if endless or "serve" in source.values else "eval"
    check_output(RunFolder(config.run.output))
    found = await survey(config, source.folder, mode, installs=False)
    refuse_too_large(config, found)
    if mode == "eval" and not config.optimize:  # `optimize` leaves the held-out tasks out by itself.
        refuse_overlap(config)
    for warning in (*found.warnings, *await _missing_here(config, found.sandboxed)):
        say(f"warning: {warning}")
    if refusals := [(label, each.id, each.cause) for label, own in found.refused.items() for each in own]:
        print_table(("taskset", "refused task", "why"), refusals)
    for label, count in found.tasks.items():
        refused = f", and {len(found.refused[label]):,} refused, which a run sets aside" if found.refused[label] else ""
        say(f"{label}: {'endless' if count is None else counted(count, 'task')}{refused}")
    ways = {taskset.label: _describe(config.of(taskset.label)) for taskset in config.tasksets}
    alike = len(set(ways.values())) == 1
    told = {way if alike else f"{label} has {way}": None for label, way in ways.items()}
    say(f"the config is good: {'; '.join(told)}")


def _describe(config: "Config") -> str:
    harnesses = ", ".join(harness.label for harness in config.harnesses)
    return f"groups of {config.run.group_size} under {harnesses}, in {config.runtime.id}"


async def _missing_here(config: "Config", sandboxed: set[str]) -> list[str]:
    """Only warnings, as the run may be meant for other machines."""

    missing = []

    @contextmanager
    def as_warning() -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            missing.append(f"on this machine, {error}")

    if config.metrics.wandb_project:
        from rollout_farm.farm.report.wandb import load_wandb

        with as_warning():
            load_wandb()
    for runtime in config.runtimes_of(sandboxed):
        with as_warning():
            await runtime.probe()
    if config.uses_model and config.model and not config.model.base_url:
        with as_warning():
            config.model.plugin.check_installed()
    return missing
