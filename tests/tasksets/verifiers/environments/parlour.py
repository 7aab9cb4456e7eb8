"""A v1 `Env` with three roles, and one task for each way in which they play together."""

import asyncio

import verifiers.v1 as vf

__all__ = ["Games", "Parlour"]


class Data(vf.TaskData):
    answer: str = "plum"


class Say(vf.Task[Data]):
    @vf.reward
    async def said(self, trace):
        if trace.last_reply == "break the reward":
            raise ValueError("the checker is broken")
        return float(self.data.answer in trace.last_reply)


class Leave(vf.Task[Data]):
    async def finalize(self, trace, runtime):
        await runtime.write("note", trace.last_reply.encode())


class Find(vf.Task[Data]):
    @vf.reward
    async def found(self, trace, runtime):
        return float((await runtime.read("note")).decode() == trace.last_reply)


class Config(vf.EnvConfig):
    first: vf.AgentConfig = vf.AgentConfig()
    second: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"})
    guest: vf.AgentConfig = vf.AgentConfig(max_turns=2)


class Parlour(vf.Env[Config]):
    async def setup(self, agents):
        agents.guest.trainable = False

    async def run(self, task, agents):
        await getattr(self, task.data.id)(task, agents)

    async def collect(self, task, agents):
        await agents.first.run(task, collect_artifacts=True)

    async def twice(self, task, agents):
        async with asyncio.TaskGroup() as group:
            for _ in "ab":
                group.create_task(agents.first.run(task))

    async def duel(self, task, agents):
        seats = [vf.Task(vf.TaskData(prompt=None, system_prompt=f"You sit {side}.")) for side in ("north", "south")]
        async with agents.first.interaction(seats[0]) as north, agents.second.interaction(seats[1]) as south:
            bid = (await north.turn("Bid.")).last_reply
            won = bid != "fold" and int(bid) > int((await south.turn(f"Beat {bid}.")).last_reply)
        north.trace.record_reward("payoff", 1 if won else -1)
        south.trace.record_reward("payoff", -1 if won else 1)

    async def visit(self, task, agents):
        prompts = [type(task)(task.data.model_copy(update={"prompt": None})), vf.Task(vf.TaskData(prompt=None))]
        async with agents.guest.interaction(prompts[1]) as guest, agents.first.interaction(prompts[0]) as host:
            heard = "Welcome."
            while not (said := await guest.turn(heard)).terminated:
                heard = (await host.turn(said.last_reply)).last_reply

    async def share(self, task, agents):
        async with agents.first.provision(task) as box:
            await agents.first.run(Leave(Data(prompt="Leave a note.")), runtime=box)
            await agents.second.run(Find(Data(prompt="Guess the note.")), runtime=box)

    async def finalize(self, task, episode):
        for trace in episode.traces if task.data.id == "twice" else ():
            is_shortest = len(trace.last_reply) == min(len(each.last_reply) for each in episode.traces)
            trace.record_reward("shortest", float(is_shortest), 0.5)
            trace.record_metric("rivals", len(episode.traces) - 1)


class Games(vf.Taskset[Say]):
    def load(self):
        return [
            Say(Data(id=id, prompt="Name a fruit."), self.config.task)
            for id in ("twice", "duel", "visit", "share", "collect")
        ]
