"""A user's folder, and the real command run in it."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import tomli_w

TASKS = """
import os, signal, time
import rollout_farm as rf

class Addition(rf.Taskset):
    count: int = 8

    def tasks(self):
        for n in range(self.count):
            yield rf.Task(id=f"add-{n}", prompt=f"What is {n} + {n}?", answer=str(2 * n))

    @rf.reward
    def correct(self, task: rf.Task, trace: rf.Trace) -> float:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # Works on a main thread only.
        broken = os.environ.get("BROKEN", "").split()
        if task.id in broken[:1]:
            while True:
                pass
        if task.id in broken:
            raise ValueError("the checker is broken \\x1b[31m")
        return float(trace.last_reply.strip() == task.answer)

class Endless(Addition):
    endless = True

    def tasks(self):
        n = 100
        while n := n + 1:
            yield rf.Task(id=f"add-{n}", prompt=f"What is {n} + {n}?", answer=str(2 * n))
"""

ODD = """
import rollout_farm as rf

class Odd(rf.Taskset):
    def tasks(self):
        yield rf.Refused("unread", "its file is torn")
        yield rf.Task(id="composed", prompt="?", answer="4", sandbox=rf.SandboxSpec(compose="/compose.yaml"))
        yield rf.Task(id="huge", prompt="?", answer="4", sandbox=rf.SandboxSpec(cpus=9999))
        yield from (rf.Task(id=id, prompt="?", answer="4") for id in "ab")

    @rf.reward(isolated=False)
    def correct(self, task, trace):
        return trace.last_reply == task.answer
"""

# Right where the call's seed is even. While the file `hold` exists, sums from 4 on get no answer.
SCRIPT = """
import asyncio, re
from pathlib import Path

async def answer(prompt):
    n = int(re.search(r"What is (\\d+)", prompt.text)[1])
    while n >= 4 and Path(__file__).with_name("hold").exists():
        await asyncio.sleep(0.05)
    return str(2 * n + prompt.sampling.seed % 2)
"""


class Project:
    def __init__(self, folder, model_folder):
        self.folder, self.output, self.started = folder, folder / "out", []
        (folder / "tasks.py").write_text(TASKS)
        (folder / "script.py").write_text(SCRIPT)
        model = {"name": str(model_folder), "engine": "vllm", "gpus": 0}
        model["executable"] = [sys.executable, "-m", "rollout_farm.testing.engine"]
        model["args"] = ["--script", f"{folder}/script.py:answer"]
        self.config = {
            "model": model,
            "tasksets": [{"id": "tasks.py:Addition"}],
            "run": {"output": "out", "group_size": 4},
            "shards": {"groups_per_step": 3, "ranks": 2},
        }

    def start(self, command, *arguments, **env):
        (self.folder / "farm.toml").write_text(tomli_w.dumps(self.config))
        first = self.output if command == "audit" else self.folder / "farm.toml"
        log = self.folder / f"log-{len(self.started)}"
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", "rollout_farm", command, str(first), *arguments],
                env={key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"} | env,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        process.said = log.read_text
        self.started.append(process)
        return process

    def run(self, command, *arguments, status=0, **env):
        return self.finish(self.start(command, *arguments, **env), status)

    def finish(self, process, status=0):
        assert process.wait(500) == status, process.said()
        assert "\nTraceback" not in f"\n{process.said()}"  # Those of a user's code are indented.
        return process.said()

    def until(self, condition, process):
        deadline = time.monotonic() + 400
        while not (found := condition()):
            assert process.poll() is None and time.monotonic() < deadline, process.said()
            time.sleep(0.1)
        return found

    def opened(self):
        from rollout_farm import open_run

        return open_run(self.output)

    def committed(self):
        return list(self.opened().outcomes("all")) if (self.output / "run.json").exists() else []

    @property
    def summary(self):
        return json.loads((self.output / "summary.json").read_text())

    def close(self):
        for process in self.started:
            if process.poll() is None:
                for child in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.Error):
                        child.kill()
                process.wait()
