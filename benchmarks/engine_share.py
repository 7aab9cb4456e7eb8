"""The farm's tokens per second on real vLLM on the CPU, beside a bare client's on the same server.

One `generate` reaches vLLM through a gate, which lets a round of its calls pass and then holds the rest. Meanwhile a
bare client sends that round's requests again, at the same concurrency and straight to vLLM. Rounds are short, since a
machine's speed drifts. It needs what .ci/install-vllm and .ci/install-models install.
"""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web

from benchmarks.commands import Ours, running
from benchmarks.frame import Bench, Figure
from rollout_farm import open_run
from rollout_farm.engines import wire
from rollout_farm.engines.replica import Replica
from rollout_farm.engines.settings import Model
from rollout_farm.proxy.answerers import http_session
from rollout_farm.proxy.listening import listening
from tests.fixtures.engines import ON_A_CPU, VLLM
from tests.fixtures.models import SMOLLM, downloaded

_CONCURRENCY, _GROUP_SIZE, _CALLS_IN_ROUND, _MAX_TOKENS = 8, 4, 24, 32
_JSON = {"content-type": "application/json"}


@dataclass(frozen=True)
class Round:
    tokens: int
    seconds: float
    queued: float
    """Of those seconds, how long vLLM's computing thread was ready to run and had no core."""


class Gate:
    """Passes everything on to vLLM, but holds the farm's calls outside its rounds."""

    def __init__(self, url: str, http: aiohttp.ClientSession) -> None:
        self.url, self.http = url, http
        self.held = 0
        self.bodies: list[bytes] = []
        self._passes = asyncio.Semaphore(0)
        self._tokens: asyncio.Queue[int] = asyncio.Queue()

    async def pass_on(self, request: web.Request) -> web.Response:
        body = await request.read()
        if counts := request.path == wire.GENERATE and wire.PROBE_PREFIX.encode() not in body:
            self.held += 1
            await self._passes.acquire()
            self.held -= 1
            self.bodies.append(body)
        async with self.http.request(request.method, self.url + request.path_qs, data=body, headers=_JSON) as reply:
            answer = await reply.read()
        if counts:
            self._tokens.put_nowait(_tokens_in(answer))
        return web.Response(status=reply.status, body=answer, content_type=reply.content_type)

    async def farms_round(self) -> int:
        self.bodies = []
        for _ in range(_CALLS_IN_ROUND):
            self._passes.release()
        return sum([await self._tokens.get() for _ in range(_CALLS_IN_ROUND)])

    async def bare_round(self) -> int:
        async def send(body: bytes) -> int:
            async with room, self.http.post(self.url + wire.GENERATE, data=body, headers=_JSON) as reply:
                return _tokens_in(await reply.read())

        room = asyncio.Semaphore(_CONCURRENCY)
        return sum(await asyncio.gather(*map(send, self.bodies)))


def figures(bench: Bench) -> Iterator[Figure]:
    # The first pair of rounds warms both sides up.
    farm, bare = (rounds[1:] for rounds in uvloop.run(_take_turns(bench.scratch, 2 if bench.quick else 5)))
    for name, seconds in (
        ("in wall time", lambda each: each.seconds),
        ("without the time that vLLM waited for a core", lambda each: each.seconds - each.queued),
    ):
        rates = [sum(each.tokens for each in side) / sum(map(seconds, side)) for side in (farm, bare)]
        ratios = [a.tokens / seconds(a) * seconds(b) / b.tokens for a, b in zip(farm, bare, strict=True)]
        note = f"Round by round: {', '.join(f'{ratio:.2f}' for ratio in ratios)}."
        yield Figure(name, "tokens per second", *rates, "a bare client", better="higher", reach=0.95, note=note)


async def _take_turns(scratch: Path, pairs: int) -> tuple[list[Round], list[Round]]:
    name, rollouts = downloaded(SMOLLM), pairs * _CALLS_IN_ROUND
    vllm = {"executable": [str(VLLM)], "args": ["--enforce-eager"], "env": ON_A_CPU}
    vllm["dtype"] = "float32"  # A CPU without bfloat16 instructions would spend its time imitating them.
    async with Replica(Model(name=name, engine="vllm", context_window=2048, **vllm)) as replica, http_session() as http:
        await replica.ready()
        gate, app = Gate(replica.url, http), web.Application()
        app.router.add_route("*", "/{rest:.*}", gate.pass_on)
        async with listening(app, "127.0.0.1") as url:
            command = Ours.of(
                "generate",
                scratch / "ours",
                rollouts // _GROUP_SIZE,
                model={"name": name, "engine": "vllm", "base_url": url},
                sampling={"temperature": 1.0, "max_tokens": _MAX_TOKENS},
                run={"group_size": _GROUP_SIZE, "concurrency": _CONCURRENCY},
                shards={"groups_per_step": _CALLS_IN_ROUND // _GROUP_SIZE},
            )
            farm, bare, threads = [], [], _threads_of(psutil.Process().children(recursive=True))
            async with running(command) as process:
                for _ in range(pairs):
                    while gate.held < _CONCURRENCY:
                        if process.returncode is not None:
                            raise RuntimeError(f"the farm ended early:\n{command.log()}")
                        await asyncio.sleep(0.05)
                    farm.append(await _timed(gate.farms_round, threads))
                    bare.append(await _timed(gate.bare_round, threads))
    if open_run(command.folder / "run").samples().num_rows != rollouts:
        raise RuntimeError(f"not every rollout is in a shard:\n{command.log()}")
    return farm, bare


async def _timed(work, threads: list[Path]) -> Round:
    before, started = _scheduling(threads), time.perf_counter()
    tokens = await work()
    seconds, after = time.perf_counter() - started, _scheduling(threads)
    _, queued = max((ran - before[thread][0], queued - before[thread][1]) for thread, (ran, queued) in after.items())
    return Round(tokens, seconds, queued / 1e9)


def _threads_of(processes: list[psutil.Process]) -> list[Path]:
    return [path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")]


def _scheduling(threads: list[Path]) -> dict[Path, list[int]]:
    """The nanoseconds for which each has run, and has waited for a core."""
    found = {}
    for thread in threads:
        with suppress(OSError):
            found[thread] = [int(number) for number in thread.read_text().split()[:2]]
    return found


def _tokens_in(answer: bytes) -> int:
    if "choices" not in (reply := json.loads(answer)):
        raise RuntimeError(f"vLLM refused a call: {reply}")
    return len(reply["choices"][0]["token_ids"])
