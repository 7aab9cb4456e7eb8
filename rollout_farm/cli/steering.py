"""The commands that steer a running `serve`. Each returns once the farm has answered."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollout_farm.cli.arguments import RunPath
from rollout_farm.config.source import parse_override
from rollout_farm.errors import ConfigError
from rollout_farm.terminal import say

if TYPE_CHECKING:
    from rollout_farm.trainers.feed import Feed


def change(
    run: RunPath,
    settings: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="Such as tasksets.NAME.weight=2.")],
    step: Annotated[int | None, typer.Option(min=0, help="By default, the first that can still change.")] = None,
) -> None:
    """Change the settings of a running `serve`."""
    values: dict[str, Any] = {".".join(key): value for key, value in map(parse_override, settings)}
    say(f"it holds from step {_feed(run).change(values, step)} on")


def pause(run: RunPath) -> None:
    """Have a running `serve` begin no more groups for now."""
    _feed(run).pause()
    say("paused: the groups under way go on, and no other begins")


def resume(run: RunPath) -> None:
    """End a pause."""
    _feed(run).resume()
    say("no longer paused")


def drain(run: RunPath) -> None:
    """Have a running `serve` finish the groups under way, and exit."""
    _feed(run).drain()
    say("draining: the farm exits once the groups under way have ended")


def roll_back(
    run: RunPath,
    step: Annotated[int, typer.Argument(min=0, metavar="STEP", help="How many steps the weights were trained on.")],
    weights: Annotated[Path, typer.Argument(metavar="FOLDER", help="Their checkpoint or adapter.")],
    lora: Annotated[bool, typer.Option("--lora", help="They are a LoRA adapter.")] = False,
) -> None:
    """Have a running `serve` abandon all from a step on, and go on from its weights."""
    _feed(run).roll_back(step, weights, kind="lora" if lora else "checkpoint")
    say(f"rolled back: the next step is {step}")


def _feed(run: str) -> "Feed":
    """A message to a farm that is not running would wait, and surprise whoever starts it next."""
    from rollout_farm.store.folder import RunFolder
    from rollout_farm.store.status import read_status
    from rollout_farm.trainers.feed import Feed

    if (state := read_status(RunFolder(run))["state"]) != "running":
        raise ConfigError(f"no farm is running {run} (it is {state}); start `rollout-farm serve` first")
    return Feed(run, None)
