"""Runs a config from Python."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from rollout_farm.config.source import read_source
from rollout_farm.errors import ConfigError, RunError, describe
from rollout_farm.store.reader import Run, open_run


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *overrides: str,
    command: Literal["eval", "generate"] = "eval",
    fresh: bool = False,
    keep_scores: bool = False,
) -> Run:
    """Run a config file, or a dict of its sections, to the end, and open the result.

        scores = rf.run("farm.toml", "run.group_size=8").traces(["task_id", "reward"])

    The run is a process of its own, so it leaves the caller's event loop, signals and Ray alone, and classes that the
    config names must be in files. Relative paths in a dict start from the working folder. `fresh` and
    `keep_scores` are the command's flags.
    """
    if command not in ("eval", "generate"):
        raise ConfigError(f"command should be 'eval' or 'generate', not {command!r}")
    with ExitStack() as stack:
        path = _as_file(config, stack) if isinstance(config, Mapping) else Path(config)
        source = read_source(path, overrides)
        flags = [flag for flag, given in (("--fresh", fresh), ("--keep-scores", keep_scores)) if given]
        _call([command, *flags, "--", str(path), *overrides])
    output = source.values["run"]["output"]
    return open_run(output if "://" in output else source.folder / Path(output).expanduser())


def _as_file(config: Mapping[str, Any], stack: ExitStack) -> Path:
    try:
        text = json.dumps(dict(config), default=os.fspath)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"a config holds only what JSON can, and paths: {describe(error)}") from None
    file = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix=".farm-", suffix=".json", dir=Path.cwd()))  # noqa: SIM115
    file.write(text)
    file.flush()
    return Path(file.name)


def _call(arguments: list[str]) -> None:
    """A notebook shows only what is written to `sys.stdout`, so the output is passed on line by line."""
    program = [sys.executable, "-u", "-m", "rollout_farm", *arguments]
    with subprocess.Popen(
        program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", process_group=0
    ) as process:
        assert process.stdout is not None
        error = ""
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                error = line.removeprefix("error: ") if line.startswith("error: ") else error and error + line
        except BaseException:
            process.send_signal(signal.SIGINT)  # It commits what has finished, so the same call resumes.
            process.communicate()
            raise
    if process.returncode:
        kind = ConfigError if process.returncode == 2 else RunError
        raise kind(error.strip() or f"the run ended with status {process.returncode}")
