"""The task's repository in a sandbox: readied for work, and the patch that goes out of one and into another."""

import glob
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

from rollout_farm.errors import Component, Failure
from rollout_farm.runtimes.base import Result, Sandbox
from rollout_farm.tasksets.swe.instance import SweTask

MAX_PATCH = 32 << 20
TEST_FILE = re.compile(r"(^|/)(test[^/]*|[^/]*_tests?)\.py$")

# The repository often belongs to another user than the one at work in it.
_GIT_ENV = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}
_DIFF = """
export GIT_INDEX_FILE="$2.index"
git read-tree "$1" || exit
git add --all --ignore-errors
git diff-index --cached --patch --binary --no-renames --no-ext-diff --no-textconv --ignore-submodules "$1" >"$2"
"""
_APPLY = """
file=$1; shift; trap 'rm -f "$file"' EXIT
git apply --whitespace=nowarn "$@" "$file" || git apply --ignore-whitespace --recount -C1 "$@" "$file" ||
  patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1 "$@" -i "$file"
"""
# The arguments are the files that the bug is in. Any earlier commit, and their byte code, would show the fix.
_HIDE_THE_SOUND_CODE = """
set -e
git add --update
for file; do
  if [ -e "$file" ]; then git --literal-pathspecs add --force -- "$file"; fi
  rm -f "$(dirname "$file")/__pycache__/$(basename "$file" .py)".*.pyc
done
first=$(git -c user.name=user -c user.email=user@example.org commit-tree -m 'Initial commit' "$(git write-tree)")
git update-ref HEAD "$first"
"""
# The agent's changes to these are dropped, in any folder. As git reads the patterns, `*` also matches a slash.
_NEVER = ("conftest.py", "test_fail_to_pass.py", "sitecustomize.py", "usercustomize.py", "*.pth", "*.pyc")
_NEVER_FOLDERS = ("*.dist-info/*", "*.egg-info/*", ".venv/*")
# And to these, unless the reference solution changes the same file: django/test/ is source code, for one.
_USUALLY = ("test_*.py", "*_test.py", "tests/*", "test/*", "pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini")
_USUALLY_IN_OTHER_LANGUAGES = ("*_test.go", "*.test.*", "*.spec.*", "*_spec.rb", "__tests__/*", "src/test/*")
_USUALLY_AT_TOP = ("setup.cfg", "pyproject.toml", "pytest.py", "pytest/*", "_pytest/*", "unittest.py", "unittest/*")
_RUNNERS = ("bin/test",)  # SymPy's. Django's is in tests/.


def script(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def tail(result: Result) -> str:
    return "it timed out" if result.timed_out else (result.stdout + result.stderr).strip()[-1000:]


def files_of_tests(task: SweTask) -> list[str]:
    return sorted({test.partition("::")[0] for test in task.fail_to_pass + task.pass_to_pass if "::" in test})


def files_of_patch(patch: str) -> list[str]:
    """An empty, binary or renamed file is named only in git's own header."""
    headers = re.findall(r"^diff --git a/(\S+) b/(\S+)$", patch, re.MULTILINE)
    return sorted({*chain(*headers), *re.findall(r"^(?:--- a|\+\+\+ b)/([^\t\r\n]+)", patch, re.MULTILINE)})


@dataclass(frozen=True, slots=True)
class Repository:
    sandbox: Sandbox
    snapshot: str
    """The working tree before any work, as a git tree."""
    path: str

    @classmethod
    async def prepare(cls, sandbox: Sandbox, task: SweTask, blame: Component) -> Self:
        """`blame` is "setup" for the agent's sandbox, and "grader" for the one in which its patch is tested."""
        if task.pre_commands and (result := await sandbox.exec(task.pre_commands, env=_GIT_ENV)).exit_code:
            raise Failure(blame, f"pre_commands failed: {tail(result)}")
        hidden = task.hidden if blame == "setup" else ()
        if hidden and (result := await sandbox.exec(["rm", "-rf", "--", *hidden])).exit_code:
            raise Failure(blame, f"the image's copy of the fix or the tests could not be removed: {tail(result)}")
        if task.patch_is_bug:
            await _add_bug(sandbox, task.patch, blame)
        command = ["/bin/sh", "-c", script("prepare.sh"), "sh", task.base_commit]
        if (result := await sandbox.exec(command, env=_GIT_ENV, timeout=1800)).exit_code:
            raise Failure(blame, f"{sandbox.workdir} could not be put at {task.base_commit}: {tail(result)}")
        snapshot, path = result.stdout.splitlines()
        return cls(sandbox, snapshot, f"{sandbox.workdir}/{task.programs}:{path}" if task.programs else path)

    async def run(self, command: str, *args: str, timeout: float = 600, max_output: int = 1 << 20) -> Result:
        line = ["/bin/sh", "-c", command, "sh", *args]
        return await self.sandbox.exec(
            line, env={**_GIT_ENV, "PATH": self.path}, timeout=timeout, max_output=max_output
        )

    async def put(self, content: str | bytes) -> str:
        """Write a file in the sandbox, outside the repository."""
        return await _put(self.sandbox, content)

    async def diff(self) -> bytes:
        """All changes since the snapshot, committed or not. Raises OSError if the agent wrecked the repository."""
        path = f"/tmp/{secrets.token_hex(8)}"
        if (result := await self.run(_DIFF, self.snapshot, path)).exit_code:
            raise OSError(tail(result))
        return await self.sandbox.read_file(path, limit=MAX_PATCH)

    async def apply_trusted(self, patch: str, reverse: bool = False) -> Result:
        return await self.run(_APPLY, await self.put(_whole(patch)), *["--reverse"] * reverse)

    async def applies(self, patch: str) -> bool:
        return not (await self.run('git apply --check "$1"', await self.put(_whole(patch)))).exit_code

    async def apply_part(self, patch: str, files: Sequence[str]) -> Result:
        rules = _rules("include", [*map(glob.escape, files)])
        path = await self.put(_whole(patch))  # It has the fix too, so it may not stay for the tests to find.
        return await self.run('trap \'rm -f "$1"\' EXIT; git apply --whitespace=nowarn "$@"', path, *rules)

    async def apply_untrusted(self, patch: bytes, task: SweTask, tests: Sequence[str]) -> Result:
        """Apply a patch without its changes to tests or their set-up. `tests` are files that count as such too."""
        # A doctest's id names the source file, which may be the one to mend.
        sources = {path for path in files_of_patch(task.patch) if not TEST_FILE.search(path)}
        deciding = [*(set(files_of_tests(task)) - sources), *files_of_patch(task.test_patch), *tests]
        hidden = [glob.escape(path) + within for path in task.hidden for within in ("", "/*")]
        usually = _USUALLY + _USUALLY_IN_OTHER_LANGUAGES
        # The first rule that matches a path decides.
        rules = [
            *_rules("exclude", [*map(glob.escape, deciding), *hidden]),
            *_rules("exclude", [*_RUNNERS, *_NEVER_FOLDERS, *_NEVER, *(f"*/{name}" for name in _NEVER)]),
            *_rules("include", [*map(glob.escape, files_of_patch(task.patch))]),
            *_rules("exclude", [*_USUALLY_AT_TOP, *usually, *(f"*/{name}" for name in usually if name != "test/*")]),
            "--include=*",
        ]
        return await self.run('git apply --whitespace=nowarn "$@"', *rules, await self.put(patch))


async def _add_bug(sandbox: Sandbox, patch: str, blame: Component) -> None:
    steps = [(_APPLY, [await _put(sandbox, _whole(patch))]), (_HIDE_THE_SOUND_CODE, files_of_patch(patch))]
    for step, arguments in steps:
        if (result := await sandbox.exec(["/bin/sh", "-c", step, "sh", *arguments], env=_GIT_ENV)).exit_code:
            raise Failure(blame, f"the row's patch, which adds the bug, could not be applied: {tail(result)}")


async def _put(sandbox: Sandbox, content: str | bytes) -> str:
    await sandbox.write_file(path := f"/tmp/{secrets.token_hex(8)}/file", content)
    return path


def _whole(patch: str) -> str:
    return patch if patch.endswith("\n") else patch + "\n"


def _rules(verb: str, patterns: Sequence[str]) -> list[str]:
    return [f"--{verb}={pattern}" for pattern in patterns]
