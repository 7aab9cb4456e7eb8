"""The command for writing an environment."""

import gc
import signal
from typing import Annotated

import typer

from rollout_farm.cli.arguments import ConfigFile, Overrides


def try_one(
    config: ConfigFile,
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="By default the first.")] = None,
    taskset: Annotated[str | None, typer.Option(metavar="NAME", help="By default the first with that task.")] = None,
    harness: Annotated[str | None, typer.Option(metavar="NAME", help="By default the first.")] = None,
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Print the prompt as the model saw it.")] = False,
) -> None:
    """Run one rollout in this process, and print it as it goes. Stores nothing."""
    from rollout_farm.trying.rollout import try_rollout

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it too closes the sandboxes.
    result = try_rollout(config, *overrides or (), task=task, taskset=taskset, harness=harness, show_prompt=show_prompt)
    gc.freeze()  # Python would otherwise take apart all that was imported, only to exit.
    raise typer.Exit(0 if result.graded else 1)
