"""The commands that take a stored rollout up at one of its turns."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from rollout_farm.cli.arguments import NewRun, RunPath, overrides_such_as
from rollout_farm.cli.running import run_async, take_stdout
from rollout_farm.cli.summary import print_dollars, print_table, raise_if_stopped
from rollout_farm.errors import ConfigError, RunError, counted
from rollout_farm.terminal import printable, say

_COUNTS = ("passed", "scored", "failed")
TraceId = Annotated[str, typer.Argument(metavar="TRACE", help="A trace's id, or its start.", show_default=False)]
OtherConfig = Annotated[Path | None, typer.Option(metavar="FILE", help="In place of the config that the run stores.")]


def fork(
    run: RunPath,
    trace: TraceId,
    output: NewRun,
    overrides: Annotated[list[str] | None, overrides_such_as("model.name=Qwen/Qwen3-32B")] = None,
    turn: Annotated[list[int] | None, typer.Option(metavar="K", help="Keep the first K replies. Repeatable.")] = None,
    search: Annotated[bool, typer.Option("--search", help="Find the turn at which the rollout was lost.")] = False,
    count: Annotated[int, typer.Option(min=1, metavar="N", help="Endings from each turn.")] = 8,
    config: OtherConfig = None,
    json: Annotated[bool, typer.Option("--json", help="Print the values as JSON, and all else on stderr.")] = False,
) -> None:
    """Sample new endings of a stored rollout, into a new run."""
    from rollout_farm.cli.display import Display
    from rollout_farm.config.config import Config
    from rollout_farm.farm.forks.fork import prepare_fork
    from rollout_farm.farm.forks.recorded import find_outcome, source_of, with_overrides
    from rollout_farm.farm.launch import launch
    from rollout_farm.store.folder import RunFolder
    from rollout_farm.store.format import encode_record
    from rollout_farm.store.reader import open_run

    if bool(turn) == search:
        raise ConfigError("give either --turn K, to keep the first K replies, or --search, to find the lost turn")
    stdout = take_stdout() if json else None
    old = open_run(run)
    outcomes = [find_outcome(old, trace)]
    source = with_overrides(source_of(old, outcomes, Path.cwd(), config), overrides or ())
    made = prepare_fork(old, outcomes, source, turn or None, count, output)
    for warning in made.warnings:
        say(warning)
    with Display() as display:
        summary = run_async(launch(made.source, "eval", display, plan=made.plan))
    report, settings = made.report(made.plan.rollouts[0]), Config.load(made.source).run
    RunFolder(settings.output).put("fork.json", encode_record(report, indent=2))
    _print_values(report, search and summary["state"] == "finished")
    say(f"the endings are in {settings.output}")
    if stdout:
        with stdout:
            stdout.write(encode_record(report))
    print_dollars(summary)
    raise_if_stopped(summary)
    if summary["failed"] > settings.max_failed * summary["planned"]:
        raise RunError(
            f"{summary['failed']:,} of {counted(summary['planned'], 'ending')} failed, and the same command runs them "
            f"again. One said: {summary['failed_tasks'][0]['error']:.400}"
        )


def shell(
    run: RunPath,
    trace: TraceId,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="By default a shell.", show_default=False)
    ] = None,
    turn: Annotated[int | None, typer.Option(metavar="K", help="After the first K replies. By default all.")] = None,
    config: OtherConfig = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change the config. Repeatable.")
    ] = None,
) -> None:
    """Open a shell in a stored rollout's sandbox, as it was then."""
    from rollout_farm.store.reader import open_run
    from rollout_farm.trying.shell import open_shell

    def remark(news: str) -> None:
        print(printable(news), file=sys.stderr, flush=True)

    raise typer.Exit(run_async(open_shell(open_run(run), trace, turn, command or (), config, overrides or (), remark)))


def _print_values(report: Mapping[str, Any], searched: bool) -> None:
    turns, reward = report["turns"], "no reward" if report["reward"] is None else f"the reward {report['reward']:g}"
    say(f"trace {report['trace_id']} of {report['task_id']} has {counted(report['num_turns'], 'turn')} and {reward}")
    rows = (
        (each["turn"], "-" if each["value"] is None else f"{each['value']:.3f}", *map(each.get, _COUNTS))
        for each in turns
    )
    print_table(("turn", "value", *_COUNTS), rows)
    if lost := report["lost_at"]:
        before = next(each for each in turns if each["turn"] == lost - 1)
        after = "it was the last" if lost == report["num_turns"] else "none after it"
        say(f"it was lost at turn {lost}: {before['passed']} of {before['scored']} endings pass before it, and {after}")
    elif searched and all(each["scored"] for each in turns):
        say("no turn is to blame: no ending passes, even from the start")
    elif searched:
        say("the search could not go on, as a turn has no scored ending")
