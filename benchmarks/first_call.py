"""What passes before the first model call: for a shuffled table of a million tasks, and for the quick start."""

import asyncio
import json
import random
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.commands import Ours, cpu_seconds, family, running, solve
from benchmarks.frame import Bench, Figure
from rollout_farm import open_run
from rollout_farm.testing.engine import ScriptedEngine
from rollout_farm.testing.model_folder import write_model_folder

_ROWS = 1_000_000
_QUICK_START = Path(__file__).resolve().parents[1] / "examples/quickstart.toml"
_READ_ALONE = "import json, random; rows = [json.loads(line) for line in open('../tasks.jsonl')]; random.shuffle(rows)"
_LOAD_ALONE = "import transformers as t; t.AutoModelForCausalLM.from_pretrained('HuggingFaceTB/SmolLM2-135M-Instruct')"


def figures(bench: Bench) -> Iterator[Figure]:
    yield from asyncio.run(_large_table(bench))
    yield asyncio.run(_quick_start(bench))


async def _large_table(bench: Bench) -> list[Figure]:
    """The rows have no ids, so each gets one from its content."""
    numbers, rows = random.Random(0), 1000 if bench.quick else _ROWS
    with (bench.scratch / "tasks.jsonl").open("w") as file:
        for _ in range(rows):
            first, second = numbers.randrange(10**6), numbers.randrange(10**6)
            print(json.dumps({"prompt": f"What is {first} + {second}?", "answer": str(first + second)}), file=file)
    used: list[tuple[float, float, float]] = []

    def answer(prompt):
        if not used:
            driver = psutil.Process(process.pid)
            used.append((sum(driver.cpu_times()[:2]), _peak_mb(driver), cpu_seconds(family(process.pid))))
        return solve(prompt.text)

    write_model_folder(folder := bench.scratch / "model")
    async with ScriptedEngine(folder, answer, record=False) as engine:
        command = Ours.of(
            "serve",
            bench.scratch / "table",
            0,
            tasksets=[{"id": "table", "path": "../tasks.jsonl", "shuffle": True}],
            model={"name": str(folder), "engine": "vllm", "base_url": engine.url},
            run={"group_size": 2},
            shards={"groups_per_step": 2},
            serve={"steps": 1},
        )
        async with running(command) as process:
            pass
    (seconds, memory, with_ray), *_ = used
    floor, _ = await _cost(replace(command, argv=[sys.executable, "-c", _READ_ALONE]))
    name, note = f"A shuffled table of {rows:,} tasks", f"With Ray's processes and the actors, {with_ray:.1f} CPU-s."
    return [
        Figure(
            f"{name}: the driver's CPU", "CPU-seconds", seconds, 10, "limit", floor, within=True, reach=1, note=note
        ),
        Figure(f"{name}: the driver's peak memory", "MB", memory, 400, "limit", within=True, reach=1),
    ]


async def _quick_start(bench: Bench) -> Figure:
    command = Ours.of("generate", bench.scratch / "quick", 0)
    shutil.copy(_QUICK_START, command.folder / "config.toml")
    command.argv.extend(["run.output=run", "tasksets.0.limit=1"])
    seconds, floors = [], []
    for _ in range(1 if bench.quick else 3):
        shutil.rmtree(command.folder / "run", ignore_errors=True)
        began = time.time()
        async with running(command):
            pass
        seconds.append(_first_start(command.folder / "run") - began)
        floors.append((await _cost(replace(command, argv=[sys.executable, "-c", _LOAD_ALONE])))[1])
    note = "The floor is importing transformers and loading the model."
    name = "The quick start, until its first rollout runs"
    return Figure(name, "seconds", min(seconds), 10, "limit", min(floors), within=True, reach=1, note=note)


def _first_start(folder: Path) -> float:
    return min(trace.calls[0].started for _, trace in open_run(folder).rollouts())


async def _cost(command: Ours) -> tuple[float, float]:
    """In CPU time, and by the clock."""
    us, began = psutil.Process(), time.monotonic()
    before = sum(us.cpu_times()[2:4])
    async with running(command):
        pass
    return sum(us.cpu_times()[2:4]) - before, time.monotonic() - began


def _peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
