"""The command for writing an environment."""

import gc
import signal
from typing import Annotated

import typer

from rollout_farm.cli.arguments import ConfigFile, Overrides
from rollout_farm.errors import ConfigError


def try_one(
    config: ConfigFile,
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="By default the first.")] = None,
    taskset: Annotated[str | None, typer.Option(metavar="NAME", help="By default the first with that task.")] = None,
    harness: Annotated[str | None, typer.Option(metavar="NAME", help="By default the first.")] = None,
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Print the prompt as the model saw it.")] = False,
) -> None:
    """Run one rollout in this process, and print it as it goes. Stores nothing."""
    from rollout_farm.trace.secrets import Secrets
    from rollout_farm.tracebacks import chain, is_in_users_code
    from rollout_farm.trying.printing import Printer
    from rollout_farm.trying.rollout import try_rollout

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it too closes the sandboxes.
    try:
        result = try_rollout(
            config, *overrides or (), task=task, taskset=taskset, harness=harness, show_prompt=show_prompt
        )
    except ConfigError as error:
        # It may stand for an exception at import or in `tasks`.
        if cause := next((each for each in chain(error) if is_in_users_code(each)), None):
            Printer(Secrets({})).exception(cause)
        raise
    gc.freeze()  # Python would otherwise take apart all that was imported, only to exit.
    raise typer.Exit(0 if result.graded else 1)
