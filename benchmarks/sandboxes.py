"""The time until a `bubblewrap` sandbox has run its first command, beside `docker run`.

Each side makes a sandbox of one Debian image with no network, makes a working folder, runs `echo`, and removes the
sandbox. Ours also starts its gateway. The sides take turns, and each figure is a median of wall time.
"""

import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager

import uvloop

from benchmarks.frame import Bench, Figure
from benchmarks.private_docker import IMAGE, IMAGE_FOLDER, private_docker
from rollout_farm.runtimes.base import Owner, Runtime, Sandbox
from rollout_farm.runtimes.bubblewrap import Bubblewrap
from rollout_farm.runtimes.docker import Docker
from rollout_farm.runtimes.spec import SandboxSpec

_ECHO = ["echo", "ready"]


def figures(bench: Bench) -> Iterator[Figure]:
    with private_docker() as host:
        times = uvloop.run(_take_turns(host, 1 if bench.quick else 21))
        passed_on, new = uvloop.run(_docker_commands(host, 1 if bench.quick else 35))
    median = {
        side: [1000 * statistics.median(each) for each in zip(*rows, strict=True)] for side, rows in times.items()
    }
    for column, name in enumerate(("until the first command has answered", "the same, and removal")):
        ours, alone, docker, floor = (median[side][column] for side in ("ours", "alone", "docker", "floor"))
        note = f"Ours has another sandbox open, as in a run; alone it takes {alone:.0f}. The floor is bare bwrap."
        yield Figure(name, "ms", ours, docker, "Docker", floor, reach=10, aim=30, note=note)
    yield Figure("each further command", "ms", median["further"][0])
    yield Figure("an agent's command under `docker`", "ms", 1000 * passed_on, 1000 * new, "a new exec", reach=5)


async def _take_turns(host: str, rounds: int) -> dict[str, list[tuple[float, ...]]]:
    runtime = Bubblewrap(image=IMAGE, host=host)
    docker = ["docker", "--host", host, "run", "--rm", "--network", "none", "--workdir", "/work", IMAGE, *_ECHO]
    bwrap = ["bwrap", "--unshare-all", "--overlay-src", str(IMAGE_FOLDER), "--tmp-overlay", "/", "--proc", "/proc"]
    bwrap += ["--dev", "/dev", "--dir", "/work", "--chdir", "/work", *_ECHO]
    times: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for _ in range(1 + rounds):
        times["docker"].append(_program(docker))
        times["floor"].append(_program(bwrap))
        times["alone"].append(await _ours(runtime))
        async with _opened(runtime) as neighbour:
            times["ours"].append(await _ours(runtime))
            started = time.perf_counter()
            await _echo(neighbour)
            times["further"].append((time.perf_counter() - started,))
    # The first round unpacks the image.
    return {side: rows[1:] for side, rows in times.items()}


async def _docker_commands(host: str, count: int) -> tuple[float, float]:
    """On a stream that the last command passed on, and on a new one."""

    async def median(sandbox: Sandbox) -> float:
        seconds = []
        for _ in range(1 + count):
            started = time.perf_counter()
            await _echo(sandbox)
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds[1:])

    async with _opened(Docker(image=IMAGE, host=host)) as sandbox:
        with sandbox.with_agent():
            passed_on = await median(sandbox)
        return passed_on, await median(sandbox)


def _opened(runtime: Runtime) -> AbstractAsyncContextManager[Sandbox]:
    return runtime.open(runtime.resolve(SandboxSpec(workdir="/work")), Owner("benchmark", "worker"))


async def _echo(sandbox: Sandbox) -> None:
    if (result := await sandbox.exec(_ECHO)).stdout != "ready\n":
        raise RuntimeError(f"the command gave {result}")


async def _ours(runtime: Runtime) -> tuple[float, float]:
    started = time.perf_counter()
    async with _opened(runtime) as sandbox:
        await _echo(sandbox)
        ready = time.perf_counter()
    return ready - started, time.perf_counter() - started


def _program(argv: list[str]) -> tuple[float, float]:
    started = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        ready = time.perf_counter()
    if process.returncode or line != b"ready\n":
        raise RuntimeError(f"{argv[0]} said {line!r}, and ended with status {process.returncode}")
    return ready - started, time.perf_counter() - started
