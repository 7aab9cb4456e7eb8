"""What controls add to the sandbox time of a healthy run.

Harbor tasks run under `bash` in `bubblewrap`, through Ray. A scripted model takes a second for each of its four turns,
and solves the tasks with chances of 0, 1/4, 1/2 and 3/4, so that over a quarter of the groups earn nothing and need a
control. Both times are from one run's own `timing` column.
"""

import asyncio
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

import uvloop

from benchmarks.commands import Ours, running
from benchmarks.frame import Bench, Figure
from benchmarks.private_docker import IMAGE, IMAGE_FOLDER
from rollout_farm import open_run
from rollout_farm.testing.engine import Prompt, ScriptedEngine
from rollout_farm.testing.model_folder import write_model_folder

_FILES = {
    "task.toml": f'[environment]\ndocker_image = "{IMAGE}"\n',
    "solution/solve.sh": "#!/bin/bash\necho 4 >/answer\n",
    "tests/test.sh": "#!/bin/bash\npython3 -m pytest /tests/check.py; echo $((1 - $?)) >/logs/verifier/reward.txt\n",
    "tests/check.py": "def test_answer():\n    assert open('/answer').read() == '4\\n'\n",
}


def figures(bench: Bench) -> Iterator[Figure]:
    for size, tasks, reach in ((8, 16, 1.05), (1, 32, None)):
        folder = bench.scratch / f"groups-of-{size}"
        uvloop.run(_run(folder, 2 if bench.quick else tasks, size, 0 if bench.quick else 1))
        outcomes = list(open_run(folder / "run").outcomes())
        if any(outcome.status != "scored" or outcome.floored for outcome in outcomes):
            raise RuntimeError(f"the run was not healthy: {[outcome.blame for outcome in outcomes]}")
        own, controls = (sum(outcome.timing.get(stage, 0) for outcome in outcomes) for stage in ("total", "control"))
        note = f"{sum('control' in outcome.timing for outcome in outcomes)} controls for {len(outcomes)} rollouts."
        name = f"sandbox time in groups of {size}"
        yield Figure(name, "s", own + controls, own, "without controls", within=True, reach=reach, note=note)


async def _run(folder: Path, tasks: int, group_size: int, seconds: float) -> None:
    async def script(prompt: Prompt) -> str:
        await asyncio.sleep(seconds)
        turn, task = prompt.text.count("<|im_start|>assistant"), int(re.findall(r"Task (\d+)", prompt.text)[0])
        solves = random.Random(prompt.sampling.seed).random() < task % 4 / 4
        commands = {1: "ls /", 2: "python3 -V", 3: f"echo {4 if solves else 5} >/answer"}
        call = {"name": "bash", "arguments": {"command": commands.get(turn)}}
        return f"<tool_call>{json.dumps(call)}</tool_call>" if turn in commands else "Done."

    source = folder.with_name(f"{folder.name}-tasks")
    for number in range(tasks):
        for name, text in (_FILES | {"instruction.md": f"Task {number}"}).items():
            (path := source / f"task-{number}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    write_model_folder(model := folder.with_name(f"{folder.name}-model"))
    async with ScriptedEngine(model, script) as engine:
        command = Ours.of(
            "eval",
            folder,
            0,
            model={"name": str(model), "engine": "vllm", "base_url": engine.url},
            tasksets=[{"id": "harbor", "path": str(source)}],
            harnesses=[{"id": "bash"}],
            runtime={"id": "bubblewrap", "images": {IMAGE: f"dir:{IMAGE_FOLDER}"}},
            run={"group_size": group_size, "concurrency": 4},
        )
        async with running(command):
            pass
