"""Checks a full reward against a log that the task's test functions write as they pass.

An agent that is root where it is graded can rig all that stands between the tests and the reward: the shell, the
installers, Python's start-up, pytest and its plug-ins. None of that can be put back without undoing what some real
solution installed. So nothing is put back, and a full reward counts only if the test functions bear it out.
"""

import ast
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from rollout_farm.tasksets.harbor.script import pytest_calls

# It is added to the end of a test file, where it moves no line, and runs in whatever Python the task has.
_REPORTER = """

def _report_passes(log, file, names):
    import functools, os
    descriptor, session = os.open(log, os.O_WRONLY | os.O_APPEND), os.getpid()

    def say(word, name, write=os.write):
        write(descriptor, ("%s\\t%s\\t%s\\t%s\\n" % (file, session, word, name)).encode("utf-8"))

    def watched(name, test):
        left = [1]
        for mark in getattr(test, "pytestmark", ()):
            if mark.name == "parametrize" and len(mark.args) > 1 and hasattr(mark.args[1], "__len__"):
                left[0] *= len(mark.args[1])
        if not left[0]:
            say("passed", name)

        @functools.wraps(test)
        def run(*args, **kwargs):
            __tracebackhide__ = True
            try:
                result = test(*args, **kwargs)
            except BaseException:
                say("failed", name)
                raise
            left[0] -= 1
            if not left[0]:
                say("passed", name)
            return result
        return run

    try:
        assert not log
    except AssertionError:
        say("loaded", "")
    else:
        return  # Assertions are off, so passing would mean nothing.
    for name in names:
        owner, _, last = name.rpartition(".")
        if owner:
            setattr(globals()[owner], last, watched(name, getattr(globals()[owner], last)))
        else:
            globals()[last] = watched(name, globals()[last])

"""
# With any of these, pytest can succeed though a test did not run, or failed.
_SKIPS = re.compile(r"(?i)\.(skip|importorskip|xfail|flaky)|\b(skip\w*|xfail)\(|expectedFailure|__test__|import.*skip")
_CONFIGURED = re.compile(
    r"pytest_(?!configure|addoption)\w+|collect_ignore|addopts|python_[cf]|testpaths|norecursedirs"
)
_SETTINGS = ("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_HARMLESS_DECORATOR = re.compile(r"(pytest\.)?mark\.(?!forked)|(unittest\.)?(mock\.)?patch\b")


@dataclass(frozen=True, slots=True)
class PassCheck:
    required: dict[str, tuple[str, ...]]
    """The tests that must pass, by file under /tests. A file with none only shows that pytest was really run."""

    def instrument(self, tests: Path, log: str) -> None:
        """Change the copies in the folder `tests`, so that they report to the file `log` in the sandbox."""
        for file, names in self.required.items():
            with (tests / file).open("ab") as source:
                source.write(f"{_REPORTER}\n_report_passes({log!a}, {file!a}, {names!a})\n".encode())

    def why_unproven(self, log: str) -> str | None:
        """Why the log does not bear out a full reward. A file that was run several times must pass in one of them."""
        sessions: dict[str, dict[str, set[tuple[str, str]]]] = defaultdict(lambda: defaultdict(set))
        for line in log.splitlines():
            if len(fields := line.split("\t")) == 4:
                sessions[fields[0]][fields[1]].add((fields[2], fields[3]))
        if not sessions:
            return "pytest never loaded the tests"
        for file, names in self.required.items():
            unproven = [
                [name for name in names if ("passed", name) not in said or ("failed", name) in said]
                for said in sessions[file].values() or [set()]
            ]
            if fewest := min(unproven, key=len):
                return f"{file}::{fewest[0]} did not pass"
        return None


def find_pass_check(script: str, texts: Mapping[str, bytes]) -> PassCheck | None:
    """`texts` are the files of /tests. None where test.sh is not seen to run pytest on any."""
    settings = "".join(text.decode(errors="replace") for name, text in texts.items() if Path(name).name in _SETTINGS)
    plain = not (_SKIPS.search(settings) or _CONFIGURED.search(settings))
    required: dict[str, tuple[str, ...]] = {}
    for call in pytest_calls(script):
        for file in (file for path in call.paths for file in texts if _collects(posixpath.normpath(path), file)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    module = ast.parse(texts[file])
            except (SyntaxError, ValueError):
                continue
            tests, may_skip = _tests(module)
            if not may_skip:
                required[file] = tests if call.decides and plain else required.get(file, ())
    return PassCheck(required) if required else None


def _collects(path: str, file: str) -> bool:
    *folders, name = file.split("/")
    passed_over = any(
        folder.startswith(".") or folder in ("build", "dist", "node_modules", "venv") for folder in folders
    )
    is_test = (fnmatchcase(name, "test_*.py") or fnmatchcase(name, "*_test.py")) and not passed_over
    return (file == path and name.endswith(".py")) or (is_test and (path == "." or file.startswith(f"{path}/")))


def _tests(module: ast.Module) -> tuple[tuple[str, ...], bool]:
    """The tests that pytest is sure to run, and whether something else in the file may excuse them all."""
    found = dict(_functions(module))
    sure = tuple(
        name
        for name, function in found.items()
        if not _SKIPS.search(ast.unparse(function))
        and all(_HARMLESS_DECORATOR.match(ast.unparse(decorator)) for decorator in function.decorator_list)
    )
    in_tests = sum(
        len(_SKIPS.findall(ast.unparse(function)))
        for function in found.values()
        if not any("fixture" in ast.unparse(decorator) for decorator in function.decorator_list)
    )
    deletes = any(isinstance(node, ast.Delete) for node in module.body)
    return sure, deletes or len(_SKIPS.findall(ast.unparse(module))) > in_tests


def _functions(module: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    # Of two with one name, the later counts.
    named_last = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in named_last.values():
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            yield node.name, node
        elif isinstance(node, ast.ClassDef) and not node.decorator_list:
            methods = [method for method in node.body if isinstance(method, ast.FunctionDef)]
            named = node.name.startswith("Test") and all(method.name != "__init__" for method in methods)
            if named or any(ast.unparse(base).endswith("TestCase") for base in node.bases):
                yield from ((f"{node.name}.{m.name}", m) for m in methods if m.name.startswith("test"))
