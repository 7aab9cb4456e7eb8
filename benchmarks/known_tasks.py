"""A taskset whose rewards are known in advance, and the script of an engine that always solves it.

Task N earns `reward_of(N)`, which is never 0, so a failure that was scored shows. Files in the folder `control` steer
the engine and record where things ran.
"""

import asyncio
import json
import os
import random
import re
from pathlib import Path

import rollout_farm as rf


def reward_of(number):
    return (number % 4 + 1) / 4


class Known(rf.Taskset):
    count: int
    control: str | None = None
    cpus: list[float | None] | None = None
    """Task N has a sandbox of `cpus[N % len(cpus)]` CPUs."""
    sandbox: rf.SandboxSpec | None = None
    padding: int = 0
    """Tokens added to each prompt."""

    def tasks(self):
        for number in range(self.count):
            sandbox = rf.SandboxSpec(cpus=self.cpus[number % len(self.cpus)]) if self.cpus else self.sandbox
            yield rf.Task(id=str(number), prompt=f"Square {number}.{'~' * self.padding}", sandbox=sandbox)

    async def conduct(self, attempt):
        if self.control:
            _note(self.control, "attempts", task=int(attempt.task.id))
        await super().conduct(attempt)

    @rf.reward(isolated=False)
    def correct(self, task: rf.Task, trace: rf.Trace) -> float:
        number = int(task.id)
        return reward_of(number) if trace.last_reply.startswith(f"{number * number},") else 0


async def script(prompt):
    """Uses the shell if there is one. The reply depends on the seed, so that each rollout has its own."""
    number = int(re.search(r"Square (\d+)\.", prompt.text)[1])
    if control := os.environ.get("CONTROL"):
        _note(control, "calls", task=number, salt=prompt.request.cache_salt)
        which = number, "second" if "<tool_response>" in prompt.text else "first"
        while _holds(Path(control), which):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    if result := re.search(r"<tool_response>(\d+)", prompt.text):
        return f"{result[1]}, with the seed {prompt.sampling.seed}"
    if '"bash"' in prompt.text:
        command = f"echo $(({number} * {number})); {os.environ.get('COMMAND', 'true')}"
        return f"<tool_call>{json.dumps({'name': 'bash', 'arguments': {'command': command}})}</tool_call>"
    return f"{number * number}, with the seed {prompt.sampling.seed}"


async def long_script(prompt):
    """Takes TURNS turns. Each command counts on in a file, and the answer is right only if no count was wrong.

    The file "answered" gets a byte for each reply. A call whose client hangs up is cancelled, and gets none.
    """
    number, control = int(re.search(r"Square (\d+)\.", prompt.text)[1]), Path(os.environ["CONTROL"])
    counts = re.findall(r"<tool_response>(\d*)", prompt.text)
    while _holds(control, ()):  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    await asyncio.sleep(random.uniform(0.1, 0.5))
    _count_answer(control)
    if counts != [str(count + 1) for count in range(len(counts))]:
        return "The sandbox has lost count."
    if len(counts) + 1 == int(os.environ["TURNS"]):
        return f"{number * number}, with the seed {prompt.sampling.seed}"
    command = "[ -e count ] && read n < count; echo $((n + 1)) > count; echo $((n + 1))"
    return f"<tool_call>{json.dumps({'name': 'bash', 'arguments': {'command': command}})}</tool_call>"


def _count_answer(control):
    with (control / "answered").open("ab") as file:
        file.write(b".")


def _holds(control, which):
    return (control / "hold").exists() or any((control / f"hold-{each}").exists() for each in which)


def _note(control, log, **facts):
    node = os.environ.get("RAY_NODE_TYPE_NAME") or os.environ.get("LOCAL_NODE")
    with Path(control, log).open("a") as file:
        file.write(json.dumps({"node": node, "pid": os.getpid(), **facts}) + "\n")
