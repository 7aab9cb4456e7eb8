"""The commands that check a stored run, or write it out in another form."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollout_farm.cli.arguments import NewRun, RunPath, overrides_such_as
from rollout_farm.cli.running import run_async
from rollout_farm.cli.summary import describe_steps
from rollout_farm.config.source import apply_override
from rollout_farm.errors import ConfigError, RunError, counted
from rollout_farm.terminal import say

_SHOWN_PROBLEMS = 20


def audit(run: RunPath) -> None:
    """Recheck a run's tokens, storage and loss masks."""
    from rollout_farm.store import audit as auditing
    from rollout_farm.store.reader import open_run

    report = auditing.audit(open_run(run))
    say(f"{counted(report.traces, 'trace')}, {counted(report.samples, 'sample')}")
    for title, counts in (
        ("further branches", report.branches_by_cause),
        ("tokens without loss", report.excluded_tokens),
    ):
        say(f"{title}: {', '.join(f'{name} {count}' for name, count in counts.most_common()) or 'none'}")
    for problem in report.problems[:_SHOWN_PROBLEMS]:
        say(problem)
    if not report.ok:
        raise RunError(f"the audit found {counted(len(report.problems), 'problem')}")
    say("the audit is clean")


def export(
    run: RunPath,
    output: Annotated[str, typer.Option(metavar="PATH", help="A .jsonl or .parquet file; for atif, a folder.")],
    format: Annotated[Literal["sft", "preference", "atif"], typer.Option(help="What to write.")] = "sft",
    min_reward: Annotated[float | None, typer.Option(help="Leave out rollouts that scored less.")] = None,
    best: Annotated[int | None, typer.Option(min=1, metavar="N", help="Take only each group's best N.")] = None,
    margin: Annotated[float, typer.Option(help="A pair's rewards must differ by more than this.")] = 0.0,
    final_only: Annotated[bool, typer.Option("--final-only", help="Take only a rollout's final branch.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is at PATH.")] = False,
) -> None:
    """Write a run out as SFT data, preference pairs or ATIF."""
    from rollout_farm.store.reader import open_run
    from rollout_farm.trainers.export import Export

    exporter = Export(open_run(run), format, min_reward, best, margin, final_only)
    count = exporter.write(output, overwrite)
    for reason in exporter.left_out:
        say(f"left out: {reason}")
    unit = {"sft": ("conversation",), "preference": ("pair",), "atif": ("trajectory", "trajectories")}[format]
    say(f"wrote {counted(count, *unit)} to {output}")


def reshard(
    run: RunPath,
    output: NewRun,
    overrides: Annotated[list[str] | None, overrides_such_as("shards.ranks=8")] = None,
) -> None:
    """Rebuild a run's samples from its traces, into a new run."""
    from rollout_farm.farm.report.progress import NewsOnly
    from rollout_farm.farm.stored import reshard as resharding
    from rollout_farm.store.folder import RunFolder
    from rollout_farm.store.reader import open_run

    old, new = open_run(run), RunFolder(output)
    sections = resharding.SampleSettings.model_fields
    values = {name: section for name, section in old.config.items() if name in sections}
    for override in overrides or ():
        apply_override(values, override)
        if values.keys() - sections.keys():
            raise ConfigError(f"{override!r}: only keys of [shards], [advantages] and [signals] can change here")
    settings = resharding.SampleSettings.parse(values, Path.cwd())
    summary = run_async(resharding.reshard(old, new, settings, NewsOnly(say)))
    say(describe_steps(summary["steps"]))
    say(f"the run is in {new.uri}")
