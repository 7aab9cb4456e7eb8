"""The command that reads another tool's config."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from rollout_farm.errors import ConfigError
from rollout_farm.terminal import say


def convert(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="The config of a verifiers v1 evaluation.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The config to write.")] = Path("farm.toml"),
    package: Annotated[
        list[str] | None, typer.Option(metavar="REQUIREMENT", help="What to install, if not from the Hub. Repeatable.")
    ] = None,
    python: Annotated[Path | None, typer.Option(metavar="FILE", help="An interpreter that has it already.")] = None,
) -> None:
    """Write a config of ours from one of verifiers v1."""
    import tomli_w

    from rollout_farm.config.source import read_source
    from rollout_farm.tasksets.verifiers import conversion

    if package and python:
        raise ConfigError("give --package or --python, not both")
    # Paths in a config start at its folder.
    packages = [f"./{os.path.relpath(each, output.parent)}" if each[:1] == "." else each for each in package or ()]
    interpreter = {"package": packages} if package else {"python": str(python.absolute())} if python else {}
    made = conversion.convert(read_source(config).values, interpreter, config.stem)
    try:
        text = tomli_w.dumps(made.config)
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except TypeError as error:
        raise ConfigError(f"{config} has a null, which TOML cannot say; remove it ({error})") from None
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}; choose another with --output") from None
    for note in made.notes:
        say(f"note: {note}")
    say(f"wrote {output}. Next: rollout-farm check {shlex.quote(str(output))}")
