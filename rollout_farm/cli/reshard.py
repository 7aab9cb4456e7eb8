"""The `reshard` command."""

from pathlib import Path
from typing import Annotated

import typer

from rollout_farm.cli.text import say
from rollout_farm.config.source import apply_override
from rollout_farm.errors import ConfigError


def reshard(
    run: Annotated[str, typer.Argument(metavar="RUN", help="What run.output named.", show_default=False)],
    output: Annotated[str, typer.Option(metavar="NEW", help="A new folder, or an s3:// or gs:// URI.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as shards.ranks=8.", show_default=False)
    ] = None,
) -> None:
    """Rebuild a run's samples from its traces, into a new run."""
    from rollout_farm.store.folder import RunFolder
    from rollout_farm.store.reader import open_run
    from rollout_farm.trainers import reshard as resharding

    old, new = open_run(run), RunFolder(output)
    sections = resharding.Layout.model_fields
    values = {name: section for name, section in old.config.items() if name in sections}
    for override in overrides or ():
        apply_override(values, override)
        if values.keys() - sections.keys():
            raise ConfigError(f"{override!r}: only keys of [shards], [advantages] and [signals] can change here")
    steps = resharding.reshard(old, new, resharding.Layout.parse(values, Path.cwd()))
    groups, samples, tokens = (sum(step[key] for step in steps) for key in ("groups", "samples", "tokens"))
    say(f"{len(steps)} steps hold {groups:,} groups, with {samples:,} samples of {tokens:,} tokens in all")
    say(f"the run is in {new.uri}")
