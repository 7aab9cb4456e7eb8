"""Runs the agents of a verifiers v1 `Env`. The environment decides who plays what, and when."""

import asyncio
from collections import Counter
from typing import cast

from rollout_farm.engines.settings import Sampling
from rollout_farm.errors import ConfigError, Unexplained
from rollout_farm.harnesses.chat import Chat
from rollout_farm.programs.base import Agent, Player, Program, Team
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.verifiers import Verifiers
from rollout_farm.tasksets.verifiers.bridge.messages import Json
from rollout_farm.tasksets.verifiers.episode import REWARD, score_from
from rollout_farm.tasksets.verifiers.seats import V1Episode
from rollout_farm.tasksets.verifiers.translation import Row, sandbox_from, task_from

_KEEPER = Agent(harness=Chat(id="chat"), trainable=False)
"""It holds a sandbox that the episode has opened for itself, and is never asked anything."""


class VerifiersEnv(Program):
    taskset: Verifiers

    async def run(self, team: Team) -> None:
        async with self.taskset.team_episode(team.task) as episode:
            await _Cast(self.taskset, team, episode).play()


class _Cast:
    def __init__(self, taskset: Verifiers, team: Team, episode: V1Episode) -> None:
        self._taskset, self._team, self._episode = taskset, team, episode
        self._players: dict[int, Player] = {}
        self._graded: dict[int, float] = {}
        self._counts, self._has_lead = Counter[str](), False

    async def play(self) -> None:
        async with asyncio.TaskGroup() as group:
            while needs := await self._episode.wait("arrival"):
                group.create_task(self._seat(needs) if "role" in needs else self._keep(needs))
        for place, scored in enumerate(await self._episode.call("result")):
            if scored:
                score, player = score_from(scored), self._players[place]
                player.reward(REWARD, score.value - self._graded.get(place, score.value))
                for name, value in score.metrics.items():
                    player.metric(name, value)

    async def _seat(self, needs: Json) -> None:
        place, team, episode = needs["number"], self._team, self._episode
        host = None if needs["shares"] is None else self._players[needs["shares"]]
        try:
            task = task_from(needs | {"id": team.task.id, "row": cast(Row, team.task).row})
        except ConfigError as error:
            raise Unexplained("environment", str(error)) from None
        agent = self._agent(needs["role"], needs["trainable"], task.system_prompt)
        task = task.model_copy(update={"sandbox": None} if host else {})
        with episode.at_work(), self._taskset.seating(episode, place):
            player = self._players[place] = await team.solver(self._name(needs["role"]), agent, task=task, sandbox=host)
        if episode.attempt is None or (agent.trains and not self._has_lead):
            team.lead, episode.attempt, self._has_lead = player, cast(Attempt, player), agent.trains
        if await episode.wait("turn", place=place):  # A game may end before one of its players has moved.
            await player.solve()
        with episode.at_work():
            await player.score()
        if (graded := cast(Attempt, player).state.get(REWARD)) is not None:
            self._graded[place] = graded
        await cast(Attempt, player).close_sandbox()

    async def _keep(self, needs: Json) -> None:
        place, episode = needs["number"], self._episode
        with episode.at_work():
            keeper = await self._team.join(self._name("sandbox"), _KEEPER, sandbox_from(needs["sandbox"]))
        self._players[place] = keeper
        await episode.sit(place, cast(Attempt, keeper))
        await episode.wait("turn", place=place)
        await cast(Attempt, keeper).close_sandbox()

    def _name(self, role: str) -> str:
        role = "main" if role == "agent" else role
        self._counts[role] += 1
        return role if self._counts[role] == 1 else f"{role}#{self._counts[role]}"

    def _agent(self, role: str, trainable: bool, system_prompt: str | None) -> Agent:
        cast, model = self._taskset.roles[role], self._taskset.models.get(role)
        trains = trainable and model is None
        return Agent(
            model=model,
            harness=cast["harness"],
            trainable=trains,
            system_prompt=None if trains else system_prompt or "",  # The config's own is for the policy.
            sampling=Sampling(**cast["sampling"]) if cast["sampling"] else None,
        )
