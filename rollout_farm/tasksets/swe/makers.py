"""Asks the data sets' makers' packages, in another process, as their parsers run patterns over untrusted text."""

import asyncio
import json
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rollout_farm.errors import ConfigError, Unexplained, install_command
from rollout_farm.tasksets.rows import Row

_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("official.py")))
_SECONDS = 300


def require(row: Row, package: str, extra: str = "swebench") -> None:
    if not find_spec(package):
        raise row.error(f"grading this row takes the package {package!r}: {install_command(extra)}")


async def ask(function: str, **arguments: Any) -> Any:
    """Call a function of official.py."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*_COMMAND, function, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        output, errors = await asyncio.wait_for(process.communicate(json.dumps(arguments).encode()), _SECONDS)
    except TimeoutError:
        raise Unexplained("grader", f"{function} did not finish in {_SECONDS} seconds") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise Unexplained("grader", f"{function} failed: {errors.decode(errors='replace')[-500:]}")
    return json.loads(output.splitlines()[-1])


def names(function: str, **arguments: str) -> frozenset[str]:
    """The same while rows are read, for a function that lists what a package knows. It is called once."""
    if isinstance(answer := _names_or_error(function, json.dumps(arguments)), str):
        raise ConfigError(f"{function} failed: {answer}")
    return answer


@cache
def _names_or_error(function: str, arguments: str) -> frozenset[str] | str:
    done = subprocess.run([*_COMMAND, function], input=arguments, capture_output=True, text=True, check=False)
    return done.stderr[-500:] if done.returncode else frozenset(json.loads(done.stdout.splitlines()[-1]))
