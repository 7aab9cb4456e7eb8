"""Makes a fresh sandbox what a Harbor task expects."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from rollout_farm.errors import Failure, Unexplained, counted
from rollout_farm.runtimes.base import Result, Sandbox
from rollout_farm.tasksets.harbor.files import upload
from rollout_farm.tasksets.harbor.manifest import Healthcheck
from rollout_farm.tasksets.harbor.plan import SandboxPlan

Fault = Callable[[str], Failure]
"""Makes the failure for a message. Which one depends on whether the agent may have caused it."""

_FOLDERS = """
mkdir -p /logs/agent /logs/artifacts /logs/verifier && chmod 777 /logs/agent /logs/artifacts || exit
if [ -e /tests ]; then echo tests; fi
"""


def setup_failure(message: str) -> Failure:
    return Failure("setup", message)


def grading_failure(message: str) -> Failure:
    return Unexplained("grader", message)


def output_of(result: Result) -> str:
    return result.stdout + result.stderr + ("\n[timed out]" if result.timed_out else "")


async def as_root(sandbox: Sandbox, script: str, fault: Fault, *args: str) -> str:
    result = await sandbox.exec(["/bin/sh", "-c", script, "sh", *args], user="root", workdir="/", timeout=120)
    if result.exit_code:
        raise fault(f"the folders of a Harbor task could not be prepared: {output_of(result)[-500:]}")
    return result.stdout


async def make_ready(sandbox: Sandbox, sandbox_plan: SandboxPlan, root: Path, fault: Fault) -> bool:
    """Says whether the image has a /tests of its own."""
    has_tests = "tests" in await as_root(sandbox, _FOLDERS, fault)
    if sandbox_plan.files:
        await upload(sandbox, [sandbox_plan.files], root, sandbox.workdir)
    await wait_until_healthy(sandbox, sandbox_plan.healthcheck, None, fault)
    return has_tests


async def wait_until_healthy(sandbox: Sandbox, check: Healthcheck | None, user: str | None, fault: Fault) -> None:
    """As Docker does it: failures in the start period are not counted."""
    if check is None:
        return
    counted_from, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        starting = time.monotonic() < counted_from
        result = await sandbox.exec(check.command, timeout=check.timeout_sec, user=user)
        if result.exit_code == 0:
            return
        failures += not starting
        if not starting and failures >= check.retries:
            times = counted(failures, "time")
            raise fault(f"the healthcheck {check.command!r} failed {times}: {output_of(result)[-500:]}")
        await asyncio.sleep(check.start_interval_sec if starting else check.interval_sec)
