"""Grades a patch in a sandbox that the agent never touched.

What goes wrong before the patch is applied is the grader's failure. Tests that hang or never run after that may be the
patch's doing or the task's, and so are `Unexplained`.
"""

from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes.base import Result
from rollout_farm.tasksets.hooks import Score
from rollout_farm.tasksets.swe.instance import SweTask
from rollout_farm.tasksets.swe.repository import Repository, tail
from rollout_farm.tasksets.toolbox import clip

_MAX_LOG = 32 << 20


@dataclass(frozen=True, slots=True)
class Grading:
    repository: Repository
    patch: bytes
    """The agent's, as it was taken."""
    timeout: float
    logs: dict[str, str]
    log_parsers: Path | None

    async def run(self, command: str, *args: str) -> Result:
        """Run the tests, with both of their streams as one log."""
        result = await self.repository.run(f"{command} 2>&1", *args, timeout=self.timeout, max_output=_MAX_LOG)
        self.logs["tests"] = clip(result.stdout)
        if result.timed_out:
            raise Unexplained("grader", f"the tests did not finish in {self.timeout:g} s")
        return result

    async def run_script(self, script: str, options: str = "") -> Result:
        return await self.run(f'bash {options} "$1"', await self.repository.put(script))


@dataclass(frozen=True, slots=True)
class Verdict:
    held: Set[str]
    """The tests that did as the row says they must."""
    objection: str = ""
    """Why the data set's makers would not count the patch, whatever became of the row's tests."""


class GradedTask(SweTask, ABC):
    """Each data set has a subclass, which runs the tests as its makers do."""

    async def grade(self, grading: Grading) -> Score:
        repository, patch = grading.repository, grading.patch
        tests = await self.install_tests(repository)
        if patch and (applied := await repository.apply_untrusted(patch, self, tests)).exit_code:
            return Score(0, {"patch_applied": 0}, f"The patch does not apply: {tail(applied)}")
        verdict = await self.run_tests(grading)
        faults = [f"not passed: {test}" for test in self.fail_to_pass + self.pass_to_pass if test not in verdict.held]
        faults += filter(None, [verdict.objection])
        metrics = {
            name: sum(test in verdict.held for test in tests) / len(tests) if tests else 1
            for name, tests in (("fail_to_pass", self.fail_to_pass), ("pass_to_pass", self.pass_to_pass))
        }
        return Score(not faults, {"patch_applied": 1, **metrics}, "".join(f"{fault}\n" for fault in faults))

    async def install_tests(self, repository: Repository) -> list[str]:
        """Gives any files that it took from the reference patch, which the agent's must then leave alone."""
        if self.test_patch and (result := await repository.apply_trusted(self.test_patch)).exit_code:
            raise Failure("grader", f"the task's test patch does not apply: {tail(result)}", retry=False)
        return []

    @abstractmethod
    async def run_tests(self, grading: Grading) -> Verdict: ...
