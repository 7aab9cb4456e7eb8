"""Runs what a container would run as its first process. Here it is an ordinary one, beside the sandbox's commands."""

import asyncio
import posixpath
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Process, Sandbox
from rollout_farm.runtimes.docker.compose import Healthcheck, Service
from rollout_farm.runtimes.docker.images import Image
from rollout_farm.runtimes.output import Output
from rollout_farm.runtimes.spec import SandboxSpec

HEAD_START = 5
"""The most seconds to wait for an entrypoint to reach its command. One that is a server never does."""

_REACHED = "rollout-farm: the entrypoint is done"
_IDLE = ("sh", "-c", f"echo '{_REACHED}'; sleep infinity")
# No `&`, after which a shell would have the program ignore SIGINT and SIGQUIT.
_START = 'exec 2>&1 </dev/null; [ -d "$0" ] || mkdir -p "$0"; cd "$0" && exec "$@"'


@asynccontextmanager
async def run_entrypoint(sandbox: Sandbox, spec: SandboxSpec, image: Image, main: Service) -> AsyncIterator[None]:
    """`main` is what a compose file says, which wins over the image."""
    inherited = image.entrypoint if spec.entrypoint else ()
    entrypoint = inherited if main.entrypoint is None else main.entrypoint
    command = main.command or (_IDLE if entrypoint and spec.entrypoint else ())
    if not (entrypoint or command):
        yield
        return
    workdir = posixpath.join(image.workdir, main.working_dir or ".")
    async with sandbox.spawn(["/bin/sh", "-c", _START, workdir, *entrypoint, *command]) as process:
        output, reached = Output(2000), asyncio.Event()
        reading = asyncio.create_task(_read(process, output, reached))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(reached.wait(), HEAD_START if entrypoint else 0)
            if reading.done() and (code := reading.result()):
                problem = f"the entrypoint {' '.join(entrypoint)!r:.200} ended with status {code}: {output.text()}"
                raise Failure("sandbox", problem.strip())
            if spec.entrypoint and not main.healthcheck:
                await _await_health(sandbox, Healthcheck().over(image.healthcheck))
            yield
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)


async def _read(process: Process, output: Output, reached: asyncio.Event) -> int:
    """Read for as long as it writes, since a full pipe would stop it."""
    try:
        while data := await process.read():
            if not reached.is_set():
                await output.add(data)
                if _REACHED in output.text():
                    reached.set()
        return await process.wait()
    finally:
        reached.set()


async def _await_health(sandbox: Sandbox, check: Healthcheck) -> None:
    if not check.argv:
        return
    deadline = time.monotonic() + check.patience
    while (result := await sandbox.exec(check.argv, timeout=check.timeout)).exit_code:
        if time.monotonic() > deadline:
            said = (result.stdout + result.stderr).strip()[-500:]
            raise Failure("sandbox", f"the image's HEALTHCHECK still fails after {check.patience:g} s: {said}")
        await asyncio.sleep(min(check.interval, 0.5))
