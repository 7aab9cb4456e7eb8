"""The `export` command."""

from typing import Annotated, Literal

import typer

from rollout_farm.cli.text import say


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="What run.output named.", show_default=False)],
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

    job = Export(open_run(run), format, min_reward, best, margin, final_only)
    count = job.write(output, overwrite)
    for reason, number in (+job.left_out).most_common():
        say(f"left out: {number} {reason}")
    unit = {"sft": "conversations", "preference": "pairs", "atif": "trajectories"}[format]
    say(f"wrote {count} {unit} to {output}")
