"""The task's repository in a sandbox: readied for work, and the patch that goes out of one and into another."""

import glob
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollout_farm.errors import Component, Failure
from rollout_farm.runtimes.base import Result, Sandbox
from rollout_farm.tasksets.swe.instance import SweTask

MAX_PATCH = 32 << 20

# The repository often belongs to another user than the one at work in it.
_GIT_ENV = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}
_DIFF = """
export GIT_INDEX_FILE="$2.index"
git read-tree "$1" || exit
git add --all --ignore-errors
git diff-index --cached --patch --binary --no-renames --no-ext-diff --no-textconv --ignore-submodules "$1" >"$2"
"""
_APPLY = """
git apply --whitespace=nowarn "$1" || git apply --ignore-whitespace --recount -C1 "$1" ||
  patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1 -i "$1"
"""
# The agent's changes to these are dropped, in any folder. As git reads the patterns, `*` also matches a slash.
_NEVER = ("conftest.py", "test_fail_to_pass.py", "sitecustomize.py", "usercustomize.py", "*.pth", "*.pyc")
_NEVER_FOLDERS = ("*.dist-info/*", "*.egg-info/*")
# And to these, unless the reference solution changes the same file: django/test/ is source code, for one.
_USUALLY = ("test_*.py", "*_test.py", "tests/*", "test/*", "pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini")
_USUALLY_AT_TOP = ("setup.cfg", "pyproject.toml", "pytest.py", "pytest/*", "_pytest/*", "unittest.py", "unittest/*")


def script(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def tail(result: Result) -> str:
    return "it timed out" if result.timed_out else (result.stdout + result.stderr).strip()[-1000:]


def files_of_tests(task: SweTask) -> list[str]:
    return sorted({test.partition("::")[0] for test in task.fail_to_pass + task.pass_to_pass if "::" in test})


def _files_of_patch(patch: str) -> list[str]:
    return sorted(set(re.findall(r"^(?:--- a|\+\+\+ b)/([^\t\r\n]+)", patch, re.MULTILINE)))


@dataclass(frozen=True, slots=True)
class Repository:
    sandbox: Sandbox
    snapshot: str
    """The working tree before any work, as a git tree."""
    path: str

    @classmethod
    async def prepare(cls, sandbox: Sandbox, task: SweTask, blame: Component) -> Self:
        if task.pre_commands and (result := await sandbox.exec(task.pre_commands, env=_GIT_ENV)).exit_code:
            raise Failure(blame, f"pre_commands failed: {tail(result)}")
        command = ["/bin/sh", "-c", script("prepare.sh"), "sh", task.base_commit]
        if (result := await sandbox.exec(command, env=_GIT_ENV, timeout=1800)).exit_code:
            raise Failure(blame, f"{sandbox.workdir} could not be put at {task.base_commit}: {tail(result)}")
        return cls(sandbox, *result.stdout.splitlines())

    async def run(self, command: str, *args: str, timeout: float = 600, max_output: int = 1 << 20) -> Result:
        line = ["/bin/sh", "-c", command, "sh", *args]
        return await self.sandbox.exec(
            line, env={**_GIT_ENV, "PATH": self.path}, timeout=timeout, max_output=max_output
        )

    async def put(self, content: str | bytes) -> str:
        """Write a file in the sandbox, outside the repository."""
        await self.sandbox.write_file(path := f"/tmp/{secrets.token_hex(8)}/file", content)
        return path

    async def diff(self) -> bytes:
        """All changes since the snapshot, committed or not. Raises OSError if the agent wrecked the repository."""
        path = f"/tmp/{secrets.token_hex(8)}"
        if (result := await self.run(_DIFF, self.snapshot, path)).exit_code:
            raise OSError(tail(result))
        return await self.sandbox.read_file(path, limit=MAX_PATCH)

    async def apply_trusted(self, patch: str) -> Result:
        return await self.run(_APPLY, await self.put(patch if patch.endswith("\n") else patch + "\n"))

    async def apply_untrusted(self, patch: bytes, task: SweTask) -> Result:
        """Apply a patch without its changes to tests or their set-up. The first rule that matches a path decides."""
        rules = [
            *_rules("exclude", [*map(glob.escape, files_of_tests(task) + _files_of_patch(task.test_patch))]),
            *_rules("exclude", [*_NEVER_FOLDERS, *_NEVER, *(f"*/{name}" for name in _NEVER)]),
            *_rules("include", [*map(glob.escape, _files_of_patch(task.patch))]),
            *_rules("exclude", [*_USUALLY_AT_TOP, *_USUALLY, *(f"*/{name}" for name in _USUALLY if name != "test/*")]),
            "--include=*",
        ]
        return await self.run('git apply --whitespace=nowarn "$@"', *rules, await self.put(patch))


def _rules(verb: str, patterns: Sequence[str]) -> list[str]:
    return [f"--{verb}={pattern}" for pattern in patterns]
