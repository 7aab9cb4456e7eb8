"""The commands that make tasks and improve a system prompt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from rollout_farm.cli.arguments import ConfigFile, Overrides, overrides_such_as
from rollout_farm.cli.running import run_async
from rollout_farm.cli.summary import raise_if_stopped
from rollout_farm.config.source import read_source
from rollout_farm.errors import ConfigError, counted
from rollout_farm.terminal import say


def forge(
    step: Annotated[
        str, typer.Argument(metavar="STEP", help="docs, code, traces, world, calibrate, evolve, mine or probe.")
    ],
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file, with a [forge.STEP] section.")],
    output: Annotated[str, typer.Option(metavar="PATH", help="A folder. Running again with the same one resumes.")],
    overrides: Annotated[list[str] | None, overrides_such_as("budget.calls=500")] = None,
) -> None:
    """Make verified tasks from documents, code or traces."""
    from rollout_farm.cli.display import Display
    from rollout_farm.forge.step import run_step
    from rollout_farm.store.folder import RunFolder

    if not output or "://" in output or (folder := RunFolder(output).local) is None:
        raise ConfigError(f"--output must be a folder, as tasksets are read from files, and not {output!r}")
    source = read_source(config, overrides or ())
    with Display() as display:
        report = run_async(run_step(step, source, folder, display))
    _print_report(report, folder)
    raise_if_stopped(report)


def _print_report(report: Mapping[str, Any], folder: Path) -> None:
    import tomli_w

    from rollout_farm.forge.output import describe_drops

    say(f"kept {report['kept']}; dropped {describe_drops(report['dropped']) or 'none'}")
    _print_spent(**report["spent"])
    say(f"report.json and dropped.jsonl are in {folder}")
    for section in report["tasksets"]:
        say("\n" + tomli_w.dumps({"tasksets": section}).replace("[tasksets]", "[[tasksets]]", 1).rstrip())


def optimize(config: ConfigFile, overrides: Overrides = None) -> None:
    """Improve a system prompt with GEPA, and give held-out scores."""
    from rollout_farm.cli.display import Display
    from rollout_farm.config.config import Config
    from rollout_farm.forge.optimize import Optimize
    from rollout_farm.forge.step import run_loaded_step

    source = read_source(config, overrides or ())
    if "://" in (output := Config.load(source).run.output):
        raise ConfigError(f"run.output must be a folder for `optimize`, and not {output!r}")
    step = Optimize.parse(source.values.get("optimize", {}), source.folder, "optimize")
    folder = Path(f"{output}-optimize")
    with Display() as display:
        report = run_async(run_loaded_step(step, "optimize", source, folder, display))
    for name, scores in report["details"].get("held_out", {}).items():
        say(f"held-out reward {name}: {_in_words(scores) if scores else 'not measured'}")
    _print_spent(**report["spent"])
    say(f"the best prompt is in {folder / 'system_prompt.txt'}" if report["kept"] else "no prompt beat the first")
    raise_if_stopped(report)


def _print_spent(calls: int, tokens: int, dollars: float | None = None) -> None:
    from rollout_farm.farm.report.dollars import in_dollars

    cost = "" if dollars is None else f", and {in_dollars(dollars)} on the models that have a price"
    say(f"spent {counted(calls, 'call')} and {counted(tokens, 'token')}{cost}")


def _in_words(scores: Mapping[str, Any]) -> str:
    interval = "{:.3f} to {:.3f}, ".format(*scores["interval"]) if scores["interval"] else ""
    counts = f"{counted(scores['scored'], 'rollout')} scored, {scores['failed']} failed"
    return f"{scores['mean_reward']:.3f} ({interval}{counts})"
