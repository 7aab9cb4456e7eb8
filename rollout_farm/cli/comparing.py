"""The commands that set runs side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from rollout_farm.cli.arguments import ConfigFile
from rollout_farm.cli.running import KeepScores, refuse_fresh_and_keep, run_async, take_stdout
from rollout_farm.cli.summary import print_table
from rollout_farm.config.source import read_source
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.terminal import say

AsJson = Annotated[bool, typer.Option("--json", help="Print the comparison as JSON, and all else on stderr.")]


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN RUN...",
            help="The first is the baseline. RUN@20 is a training run's held-out evaluation of version 20.",
            show_default=False,
        ),
    ],
    by_id: Annotated[bool, typer.Option("--by-id", help="Pair tasks of one id even if their content differs.")] = False,
    json: AsJson = False,
) -> None:
    """Compare runs task by task, in one table."""
    from rollout_farm.store.format import encode_record

    found = _compared(runs, by_id)
    if json:
        print(encode_record(found).decode(), end="")
    else:
        _print_comparison(found)


def eval_models(
    config: ConfigFile,
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL... [KEY=VALUE]...",
            help="Each is a model.name, a checkpoint's folder, or the NAME of a [models.NAME] section.",
            show_default=False,
        ),
    ],
    json: AsJson = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Set aside these models' runs, and begin again.")] = False,
    keep_scores: KeepScores = False,
) -> None:
    """Evaluate each model into a run of its own, and compare them."""
    from rollout_farm.cli.display import Display
    from rollout_farm.farm.model_list import evaluate_each, sources_for
    from rollout_farm.store.format import encode_record

    refuse_fresh_and_keep(fresh, keep_scores)
    overrides = [each for each in models if "=" in each and not Path(each).is_dir()]
    if not (models := [each for each in models if each not in overrides]):
        raise ConfigError("name the models to evaluate, after the config")
    stdout = take_stdout() if json else None
    sources = sources_for(read_source(config, overrides), models)
    with Display() as display:
        outputs, problems = run_async(evaluate_each(sources, display, fresh, keep_scores))
    found = _compared(outputs) if outputs else {"runs": [], "results": [], "notes": []}
    if outputs:
        _print_comparison(found)
        say(f"the runs are in {outputs[0].rpartition('/')[0]}")
    if stdout:
        with stdout:
            stdout.write(encode_record(found | {"problems": problems}))
    if problems:
        lines = "".join(f"\n  {model}: {problem}" for model, problem in problems.items())
        raise RunError(f"not every model was evaluated in full; the same command goes on from here{lines}")


def _compared(runs: Sequence[str], by_id: bool = False) -> dict[str, Any]:
    from rollout_farm.view.compare import table
    from rollout_farm.view.compare.sides import read_sides

    return table.compare(read_sides(runs), by_id)


def _print_comparison(found: Mapping[str, Any]) -> None:
    from rollout_farm.view.compare.table import cells

    print_table(*cells(found["results"]))
    for note in ("", *found["notes"]) if found["notes"] else ():
        say(note)
    if any(row["changed_tasks"] and not row["paired_tasks"] for row in found["results"]):
        say("To pair tasks whose content differs, add --by-id.")
