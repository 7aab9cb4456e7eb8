"""`set_up_task.py` as a taskset of verifiers, for its own Python. Its texts are in `task.json`, beside it."""

import json
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.harnesses.mini_swe_agent import harness

__all__ = ["SetUpTasks"]

_GIVEN = json.loads(Path(__file__).with_name("task.json").read_text())
harness.PROGRAM_SOURCE = _GIVEN["agent"]  # Its own program with our versions, for which it has no key.


class SetUpTask(vf.Task[vf.TaskData]):
    async def setup(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        await runtime.run(_GIVEN["set_up"], {})

    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.strip() == _GIVEN["answer"])


class SetUpConfig(vf.TasksetConfig):
    count: int = 1


class SetUpTasks(vf.Taskset[SetUpTask, SetUpConfig]):
    def load(self) -> list[SetUpTask]:
        return [SetUpTask(vf.TaskData(prompt=_GIVEN["prompt"]), self.config.task) for _ in range(self.config.count)]
