"""Rows in SWE-bench's columns from any other repository. They name no command, so their ids are run with pytest."""

import json
import re
from typing import ClassVar

import msgspec

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe.grading import GradedTask, Grading, Verdict
from rollout_farm.tasksets.swe.instance import Options, SweTask, commit, usual_columns
from rollout_farm.tasksets.swe.repository import TEST_FILE, Repository, files_of_patch, files_of_tests, script, tail

_PYTHON = '"$(command -v python || command -v python3)"'
_TEST_SUPPORT = re.compile(r"^test(ing)?/|(^|/)(tests/|conftest\.py$)")


class PytestTask(GradedTask):
    pytest_options: ClassVar[tuple[str, ...]] = ()

    async def install_tests(self, repository: Repository) -> list[str]:
        if (result := await repository.run(f"{_PYTHON} -c 'import pytest'")).exit_code:
            raise Failure("grader", f"pytest cannot be run in the task's image: {tail(result)}", retry=False)
        tests = await self._tests_in_reference(repository)
        if tests and (result := await repository.apply_part(self.patch, tests)).exit_code:
            raise Failure("grader", f"the tests in the task's patch do not apply: {tail(result)}", retry=False)
        await super().install_tests(repository)
        return tests

    async def _tests_in_reference(self, repository: Repository) -> list[str]:
        """A row's patch may be the whole pull request. Its tests count where the row's other columns rely on them."""
        if self.patch_is_bug:
            return []
        deciding, own = set(files_of_tests(self)), set(files_of_patch(self.test_patch))
        tests = {
            path
            for path in files_of_patch(self.patch)
            if _TEST_SUPPORT.search(path) or (path in deciding and TEST_FILE.search(path))
        }
        if tests & own and not await repository.applies(self.test_patch):
            return sorted(tests)
        failing = {test.partition("::")[0] for test in self.fail_to_pass}
        return sorted(tests - own) if failing & (tests - own) else []

    async def run_tests(self, grading: Grading) -> Verdict:
        runner = await grading.repository.put(script("run_tests.py.txt"))
        wanted = await grading.repository.put(json.dumps(self.fail_to_pass + self.pass_to_pass))
        result = await grading.run(f'{_PYTHON} "$@"', runner, wanted, f"{wanted}.out", *self.pytest_options)
        try:
            written = await grading.repository.sandbox.read_file(f"{wanted}.out")
            outcomes = msgspec.json.decode(written, type=dict[str, set[str]])
        except (OSError, msgspec.DecodeError):
            raise Unexplained("grader", f"pytest could not start, or was cut short: {tail(result)}") from None
        good, may_skip = {"passed", "xfailed"}, set(self.pass_to_pass) - set(self.fail_to_pass)
        held = {test for test, seen in outcomes.items() if seen <= (good | {"skipped"} if test in may_skip else good)}
        return Verdict(held)


def check_ids(row: Row, task: SweTask, lack: str = "the row has no eval_script that could run it") -> None:
    for test in task.fail_to_pass + task.pass_to_pass:
        if not re.search(r"::|\.py$", test):
            raise row.error(f"{test!r:.80} is not a pytest id, and {lack}")


def task_of(row: Row, options: Options) -> PytestTask:
    task = PytestTask(**usual_columns(row), base_commit=commit(row), sandbox=options.sandbox(row))
    check_ids(row, task)
    return task
