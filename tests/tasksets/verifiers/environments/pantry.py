"""A v1 taskset that declares its tools as verifiers 0.2 did."""

import verifiers.v1 as vf

__all__ = ["Pantry"]


class Shelf(vf.Toolset[vf.ToolsetConfig]):
    @vf.tool
    def peek(self) -> str:
        """What is on the shelf."""
        return "plum"


class Find(vf.Task[vf.TaskData]):
    tools = (Shelf,)


class Pantry(vf.Taskset[Find, vf.TasksetConfig]):
    def load(self):
        return [Find(vf.TaskData(idx=0, prompt="Name the fruit."), self.config.task)]
