"""How long a trainer's request takes to reach the engine, through a real `serve` on a local disk."""

import asyncio
import random
import statistics
import time
from collections.abc import Iterator

from benchmarks.commands import Ours, running, solve
from benchmarks.frame import Bench, Figure
from rollout_farm import Feed, Task
from rollout_farm.tasksets.arithmetic import Arithmetic
from rollout_farm.testing.engine import ScriptedEngine
from rollout_farm.testing.model_folder import write_model_folder

_TASKS = 20_000
_IDLE_SECONDS = 1


def figures(bench: Bench) -> Iterator[Figure]:
    seconds = asyncio.run(_seconds(bench, 1 if bench.quick else 10))
    note = f"Of {len(seconds)}, the median is {statistics.median(seconds):.3f} and the least {min(seconds):.3f}."
    name = "The slowest request, from `feed.request` to the engine"
    yield Figure(name, "seconds", max(seconds), 0.5, "limit", within=True, reach=1, note=note)


async def _seconds(bench: Bench, count: int) -> list[float]:
    arrivals: list[float] = []

    def answer(prompt):
        arrivals.append(time.monotonic())
        return solve(prompt.text)

    write_model_folder(folder := bench.scratch / "model")
    listed = list(Arithmetic(count=_TASKS, digits=6).tasks())
    async with ScriptedEngine(folder, answer, record=False) as engine:
        command = Ours.of(
            "serve",
            bench.scratch / "ours",
            _TASKS,
            model={"name": str(folder), "engine": "vllm", "base_url": engine.url},
            run={"group_size": 2},
            serve={"tasks": "requested", "steps": count + 1, "max_staleness": count},
            workers={"idle_seconds": _IDLE_SECONDS},
        )
        async with running(command):
            feed, seconds = Feed(command.folder / "run"), []
            for step in range(count + 1):
                tasks = [
                    Task(id=f"new-{step}", prompt="What is 1 + 1?", answer="2"),
                    *(task.id for task in random.sample(listed, 15)),
                ]
                arrivals.clear()
                began = time.monotonic()
                await asyncio.to_thread(feed.request, step, tasks)
                await asyncio.to_thread(feed.step, step)
                seconds.append(arrivals[0] - began)
                await asyncio.sleep(1.5 * _IDLE_SECONDS)
    return seconds[1:]  # The first waits for the farm to start.
