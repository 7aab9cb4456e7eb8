"""A v1 taskset with a shared tool server, state, a stop condition, and a set-up and a reward that use the runtime."""

import verifiers.v1 as vf

__all__ = ["Vault"]


class Visits(vf.State):
    opened: list[str] = []


class Doors(vf.Toolset[vf.SharedToolsetConfig, Visits]):
    @vf.tool
    async def open(self, door: str) -> str:
        """Open a door."""
        self.state.opened.append(door)
        return f"Behind {door} lies gold."


class Data(vf.TaskData):
    answer: str


class Heist(vf.Task[Data, Visits]):
    async def setup(self, runtime):
        await runtime.write("expected", self.data.answer.encode())

    def runtime_env(self):
        return {"LOOT": "loot"}

    @vf.stop
    async def gave_up(self, trace: vf.Trace):
        return "trapdoor" in trace.state.opened and trace.num_turns > 0

    @vf.reward(weight=2)
    async def named(self, trace, runtime):
        if trace.last_reply == "break the reward":
            raise ValueError("the checker is broken")
        if trace.last_reply == "outlast the judge":
            trace.state.opened.append("court")
            if len(trace.state.opened) < 3:
                raise ConnectionRefusedError("the judge is away")
            return 1.0
        return float((await runtime.read("expected")).decode() == trace.last_reply)

    @vf.reward(weight=0.5)
    async def carried(self, runtime):
        return float((await runtime.run(["sh", "-c", 'test -f "$LOOT"'], {})).exit_code == 0)

    @vf.metric
    async def visits(self, trace):
        return {"doors": len(trace.state.opened), "results": len(trace.tool_messages), "turns": trace.num_turns}


class Config(vf.TasksetConfig):
    treasure: str = "lead"


class Vault(vf.Taskset[Heist, Config]):
    @classmethod
    def toolsets(cls, config):
        return [Doors(vf.SharedToolsetConfig())]

    def load(self):
        data = Data(id="vault", prompt="What is inside?", system_prompt="You are a thief.", answer=self.config.treasure)
        yield Heist(data, self.config.task)


if __name__ == "__main__":
    Doors.run()
