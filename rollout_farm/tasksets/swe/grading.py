"""Grades a patch in a sandbox that the agent never touched.

What goes wrong before the patch is applied is the grader's failure. Tests that hang or never run after that may be the
patch's doing or the task's, and so are `Unexplained`.
"""

import asyncio
import json
import re
import sys
from typing import Any

import msgspec

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes.base import Result
from rollout_farm.tasksets.hooks import Score
from rollout_farm.tasksets.swe.instance import SweTask
from rollout_farm.tasksets.swe.repository import Repository, files_of_patch, files_of_tests, script, tail
from rollout_farm.tasksets.toolbox import clip

_PYTHON = '"$(command -v python || command -v python3)"'
_TEST_SUPPORT = re.compile(r"^test(ing)?/|(^|/)(tests/|conftest\.py$)")
_TEST_FILE = re.compile(r"(^|/)(test[^/]*|[^/]*_tests?)\.py$")
_MAX_LOG = 32 << 20
_SWEBENCH_SECONDS = 300
# SWE-bench's markers. With the runner's exit code in the log, it disbelieves a failed run that printed only passes.
_START_OF_TESTS = ">>>>> Start Test Output"
_END_OF_TESTS = re.compile(r"^.*>>>>> End Test Output.*$", re.MULTILINE)
_WITH_EXIT_CODE = r'exit_code=$?\n\g<0>\necho ">>>>> Test Exit Code: $exit_code"'


async def grade(repository: Repository, task: SweTask, patch: bytes, timeout: float, logs: dict[str, str]) -> Score:
    tests = await _install_tests(repository, task) if task.evaluation is None else []
    if patch and (applied := await repository.apply_untrusted(patch, task, tests)).exit_code:
        return Score(0, {"patch_applied": 0}, f"The patch does not apply: {tail(applied)}")
    run = _run_pytest if task.evaluation is None else _run_eval_script
    held = await run(repository, task, timeout, logs)
    broken = [test for test in task.fail_to_pass + task.pass_to_pass if test not in held]
    metrics = {
        name: sum(test in held for test in tests) / len(tests) if tests else 1
        for name, tests in (("fail_to_pass", task.fail_to_pass), ("pass_to_pass", task.pass_to_pass))
    }
    return Score(not broken, {"patch_applied": 1, **metrics}, "".join(f"not passed: {test}\n" for test in broken))


async def _install_tests(repository: Repository, task: SweTask) -> list[str]:
    """Gives the files that it took from the reference patch."""
    if (result := await repository.run(f"{_PYTHON} -c 'import pytest'")).exit_code:
        raise Failure("grader", f"pytest cannot be run in the task's image: {tail(result)}", retry=False)
    tests = await _tests_in_reference(repository, task)
    if tests and (result := await repository.apply_part(task.patch, tests)).exit_code:
        raise Failure("grader", f"the tests in the task's patch do not apply: {tail(result)}", retry=False)
    if task.test_patch and (result := await repository.apply_trusted(task.test_patch)).exit_code:
        raise Failure("grader", f"the task's test patch does not apply: {tail(result)}", retry=False)
    if task.test_script:
        await repository.sandbox.write_file("test_fail_to_pass.py", task.test_script)
    return tests


async def _tests_in_reference(repository: Repository, task: SweTask) -> list[str]:
    """A row's patch may be the whole pull request. Its tests count where the row's other columns rely on them."""
    if task.patch_is_bug:
        return []
    deciding, own = set(files_of_tests(task)), set(files_of_patch(task.test_patch))
    tests = {
        path
        for path in files_of_patch(task.patch)
        if _TEST_SUPPORT.search(path) or (path in deciding and _TEST_FILE.search(path))
    }
    if tests & own and not await repository.applies(task.test_patch):
        return sorted(tests)
    failing = {test.partition("::")[0] for test in task.fail_to_pass}
    return sorted(tests - own) if failing & (tests - own) else []


def _record(result: Result, timeout: float, logs: dict[str, str]) -> None:
    logs["tests"] = clip(result.stdout)
    if result.timed_out:
        raise Unexplained("grader", f"the tests did not finish in {timeout:g} s")


async def _run_pytest(repository: Repository, task: SweTask, timeout: float, logs: dict[str, str]) -> set[str]:
    runner = await repository.put(script("run_tests.py.txt"))
    wanted = await repository.put(json.dumps(task.fail_to_pass + task.pass_to_pass))
    # ScaleSWE's lists were made without the repository's own options, and all others' with them.
    options = ["-o", "addopts="] if task.is_scale_swe else []
    result = await repository.run(f'{_PYTHON} "$@" 2>&1', runner, wanted, f"{wanted}.out", *options, timeout=timeout)
    _record(result, timeout, logs)
    try:
        written = await repository.sandbox.read_file(f"{wanted}.out")
        outcomes = msgspec.json.decode(written, type=dict[str, set[str]])
    except (OSError, msgspec.DecodeError):
        raise Unexplained("grader", f"pytest could not start, or was cut short: {tail(result)}") from None
    good = {"passed", "xfailed"} if task.skips_allowed else {"passed"}
    may_skip = set(task.pass_to_pass) - set(task.fail_to_pass) if task.skips_allowed else set()
    return {test for test, seen in outcomes.items() if seen <= (good | {"skipped"} if test in may_skip else good)}


async def _run_eval_script(repository: Repository, task: SweTask, timeout: float, logs: dict[str, str]) -> set[str]:
    row: dict[str, Any] = {"instance_id": task.id, "FAIL_TO_PASS": task.fail_to_pass, "PASS_TO_PASS": task.pass_to_pass}
    row |= task.evaluation or {}
    path = await repository.put(_END_OF_TESTS.sub(_WITH_EXIT_CODE, row.pop("eval_script"), 1))
    result = await repository.run('bash -uxo pipefail "$1" 2>&1', path, timeout=timeout, max_output=_MAX_LOG)
    _record(result, timeout, logs)
    if _START_OF_TESTS not in result.stdout:
        raise Unexplained("grader", f"the eval_script ended before its tests began: {tail(result)}")
    report = await _ask_swebench({"row": row, "log": result.stdout})
    if report["never_ran"]:
        raise Unexplained("grader", f"the eval_script ran no tests: {report['never_ran']}")
    return set(report["held"])


async def _ask_swebench(request: dict[str, Any]) -> Any:
    """Run swebench in a process of its own, since its parsers run patterns over untrusted text."""
    pipe = asyncio.subprocess.PIPE
    module = "rollout_farm.tasksets.swe.official"
    process = await asyncio.create_subprocess_exec(sys.executable, "-Pm", module, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        output, errors = await asyncio.wait_for(process.communicate(json.dumps(request).encode()), _SWEBENCH_SECONDS)
    except TimeoutError:
        raise Unexplained("grader", f"swebench did not read the log in {_SWEBENCH_SECONDS} seconds") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise Unexplained("grader", f"swebench failed: {errors.decode(errors='replace')[-500:]}")
    return json.loads(output.splitlines()[-1])
