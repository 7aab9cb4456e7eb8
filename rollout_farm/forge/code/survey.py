"""Tries a draft in a sandbox: whether its answer lies about, and which tests that answer mends."""

import asyncio
import json
from pathlib import Path
from typing import Any

import msgspec

from rollout_farm.errors import Failure
from rollout_farm.forge.code.folders import PYTHON, REPOSITORY, WORKDIR, script
from rollout_farm.forge.item_taskset import Dropped, ItemTaskset
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.spec import offline
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.harbor.files import upload
from rollout_farm.tasksets.harbor.readiness import output_of
from rollout_farm.tasksets.task import Task

_PASSED = "/tests/passed.json"


class Survey(ItemTaskset):
    drafts: ConfigPath
    image: str
    test_timeout: float

    def task_of(self, item: dict[str, Any]) -> Task:
        return Task(id=item["id"], prompt="", info=item, sandbox=offline(self.image, WORKDIR))

    async def make(self, item: dict[str, Any], attempt: Attempt, metrics: dict[str, float]) -> Any:
        sandbox, folder = attempt.sandbox, self.drafts / item["id"]
        await upload(sandbox, [folder / "environment"], folder, WORKDIR)
        if (result := await sandbox.exec(f"{PYTHON} -I -c 'import pytest'")).exit_code:
            raise Dropped("tests_do_not_run", f"{self.image} needs Python and pytest: {output_of(result)[-300:]}")
        await _refuse_copies(sandbox, folder / "solution/files")

        await upload(sandbox, [folder / "tests"], folder, "/tests")
        before, _ = await self._passing(sandbox)
        await upload(sandbox, [folder / "solution/files"], folder, REPOSITORY)
        after, output = await self._passing(sandbox)
        if not after:
            raise Dropped("tests_do_not_run", f"no test passes with the reference: {output[-800:]}")
        if after - before:  # A test that passes only now and then must not decide a task.
            after &= (await self._passing(sandbox))[0]
        if not after - before:
            raise Dropped("no_test_needs_it", "every test that passes with the reference passes without it")
        metrics.update(fail_to_pass=len(after - before), pass_to_pass=len(after & before))
        return {"fail_to_pass": sorted(after - before), "pass_to_pass": sorted(after & before)}

    async def _passing(self, sandbox: Sandbox) -> tuple[set[str], str]:
        command = f"rm -f {_PASSED}; {PYTHON} -I /tests/run_tests.py {REPOSITORY} /tests/plan.json {_PASSED} 2>&1"
        result = await sandbox.exec(command, timeout=self.test_timeout, user="root")
        if result.timed_out:
            raise Dropped("tests_too_slow", f"they took over test_timeout, {self.test_timeout:g} seconds")
        try:
            return msgspec.json.decode(await sandbox.read_file(_PASSED), type=set[str]), result.stdout
        except (OSError, msgspec.DecodeError):
            raise Dropped("tests_do_not_run", result.stdout[-800:]) from None


async def _refuse_copies(sandbox: Sandbox, answer: Path) -> None:
    def order() -> bytes:
        paths = (path for path in answer.rglob("*") if path.is_file())
        files = {str(path.relative_to(answer)): path.read_bytes().decode("latin-1") for path in paths}
        return json.dumps({"repository": REPOSITORY, "files": {k: v for k, v in files.items() if v.strip()}}).encode()

    command = ["/bin/sh", "-c", f'exec {PYTHON} -I -c "$0"', script("find_answer")]
    result = await sandbox.exec(command, stdin=await asyncio.to_thread(order))
    if result.exit_code:
        raise Failure("grader", f"the search for copies of the answer failed: {output_of(result)[-500:]}")
    if place := result.stdout.strip():
        reason = "answer_in_repository" if place.startswith(f"{REPOSITORY}/") else "answer_in_image"
        raise Dropped(reason, f"{place} holds it")
