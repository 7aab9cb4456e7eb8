"""The commands for starting a project."""

import json
import keyword
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from rollout_farm.errors import ConfigError
from rollout_farm.terminal import say

_TEMPLATES = Path(__file__).with_name("templates")


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Its name becomes the package's.")] = Path(
        "my-tasks"
    ),
    harness: Annotated[bool, typer.Option("--harness", help="Write a harness, and not a taskset.")] = False,
) -> None:
    """Write a small taskset or harness, with a config and a test."""
    name = folder.resolve().name
    module = name.lower().replace("-", "_")
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", module) or keyword.iskeyword(module):
        raise ConfigError(f"{name!r} cannot name a package; use letters, digits and dashes, such as my-tasks")
    kind = "harness" if harness else "taskset"
    words = {"name": name, "module": module, "cls": module.title().replace("_", "")}
    words["group"] = "harnesses" if harness else "tasksets"
    templates = {
        f"{module}.py": f"{kind}/module.py",
        f"test_{module}.py": f"{kind}/test.py",
        "farm.toml": f"{kind}/farm.toml",
        "pyproject.toml": "pyproject.toml",
    }
    files = {
        file: Template((_TEMPLATES / f"{each}.txt").read_text()).substitute(words) for file, each in templates.items()
    }
    files["farm.schema.json"] = _schema()

    if taken := [file for file in files if (folder / file).exists()]:
        raise ConfigError(f"{folder} already has {', '.join(taken)}; nothing was written")
    if module in sys.stdlib_module_names or ((found := find_spec(module)) and found.origin):
        raise ConfigError(f"{module!r} is the name of an installed module; choose another")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / file).write_text(text)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
    say(f"wrote {', '.join(files)}. Next:")
    say(f"    cd {shlex.quote(str(folder))}")
    for step in ("pytest", "rollout-farm try farm.toml", "rollout-farm eval farm.toml"):
        say(f"    {step}")


def schema() -> None:
    """Print the config's JSON Schema. It covers the installed plug-ins."""
    sys.stdout.write(_schema())


def _schema() -> str:
    from rollout_farm.cli.schema import config_schema

    return json.dumps(config_schema(), indent=1) + "\n"
