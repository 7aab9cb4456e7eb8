"""The CPU time of `try`: what it costs to see one rollout after an edit.

It counts the command and its children, but not the scripted endpoint. The taskset is a file with a set-up, a tool and
an isolated reward, and its rollout has two turns. The file is changed before each run. The figure is the median.
"""

import asyncio
import resource
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.commands import Command, Ours, running
from benchmarks.frame import Bench, Figure
from rollout_farm.dialects.base import Request
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.messages import Message, ToolCall

_LIMIT = 1.5
_TASKSET = """
import rollout_farm as rf

class Lookup(rf.Taskset):
    def tasks(self):
        for n in range(100):
            yield rf.Task(id=f"lookup-{n}", prompt="What is the number?", answer=str(n))

    def setup(self, task, state):
        state["number"] = task.answer

    @rf.tool
    def look(self, state):
        return state["number"]

    @rf.reward
    def correct(self, task, trace):
        return trace.last_reply == task.answer
"""


def figures(bench: Bench) -> Iterator[Figure]:
    yield asyncio.run(_figure(bench))


def _script(request: Request) -> Message:
    if (last := request.messages[-1]).role == "tool":
        return Message.of("assistant", last.text)
    return Message("assistant", tool_calls=(ToolCall("call", "look", "{}"),))


async def _figure(bench: Bench) -> Figure:
    ours, floor = [], []
    async with ScriptedEndpoint(_script) as endpoint:
        model = {"name": "scripted", "engine": "endpoint", "base_url": endpoint.url}
        command = Ours.of("try", bench.scratch / "ours", 0, model=model, tasksets=[{"id": "lookup.py:Lookup"}])
        imports = replace(command, argv=[sys.executable, "-c", "import aiohttp.web, pydantic.main, tomllib"])
        for edit in range(1 if bench.quick else 7):
            (command.folder / "lookup.py").write_text(f"{_TASKSET}# Edit {edit}\n")
            ours.append(await _cpu_seconds(command))
            if "total reward 1 " not in command.log():
                raise RuntimeError(f"the rollout did not score 1:\n{command.log()}")
            floor.append(await _cpu_seconds(imports))
    return Figure(
        "try",
        "CPU-seconds",
        statistics.median(ours),
        _LIMIT,
        against="the limit",
        floor=statistics.median(floor),
        reach=1,
        note="The floor is importing an HTTP client and server, and pydantic.",
    )


async def _cpu_seconds(command: Command) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    async with running(command):
        pass
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
