"""One attempt with several agents. It stands or falls as one: if any part fails, no agent has a reward."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, TypeVar, cast

from msgspec.structs import replace as replace_fields

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.programs import base
from rollout_farm.programs.base import Agent, Program
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.attempt import Rollout, failed_outcome
from rollout_farm.rollout.context import RolloutContext
from rollout_farm.rollout.live import Hold, LiveAttempt
from rollout_farm.rollout.player import NoWork, Player
from rollout_farm.rollout.side_calls import companion
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.scoring import blame
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Identity, Outcome, every_agent

T = TypeVar("T")
_NO_WORK = NoWork()


async def play(
    identity: Identity, task: Task, seed: int, context: RolloutContext, proxy: ProxyClient, hold: Hold | None = None
) -> Outcome:
    """One attempt, of a lone agent or of a team. Raises nothing but cancellation."""
    if context.program is None:
        return await Rollout(LiveAttempt(identity, task, seed, context, proxy, hold)).run()
    return await Team(identity, task, seed, context, proxy, hold).run(context.program)


class Team:
    def __init__(
        self,
        identity: Identity,
        task: Task,
        seed: int,
        context: RolloutContext,
        proxy: ProxyClient,
        hold: Hold | None = None,
    ) -> None:
        self.task = task
        self.lead: base.Player | None = None
        self._identity, self._seed, self._context, self._proxy, self._hold = identity, seed, context, proxy, hold
        self._players: dict[str, Player] = {}
        self._stack = AsyncExitStack()

    async def run(self, program: Program) -> Outcome:
        started, failure, scored = time.monotonic(), None, False
        try:
            async with self._stack:
                await program.run(self)
                if not any(self.lead is player for player in self._players.values()):
                    raise ConfigError("it started no agent, or `team.lead` is not one of them")
                for player in self._players.values():
                    await player.score()
                scored = True
        except (Exception, SystemExit) as error:
            # A sandbox that resists removal takes nothing from a score that we already have.
            failure = None if scored else blame.of_exception("program", error, type(program).__name__)
        for player in self._players.values() if failure else ():
            assert failure is not None
            failure = await player.abandon(failure) or failure
        return self._outcome(failure, time.monotonic() - started)

    def _outcome(self, failure: Failure | None, seconds: float) -> Outcome:
        if failure and not self._players:
            return failed_outcome(self._identity, failure)
        players = sorted(self._players.values(), key=lambda player: player is not self.lead)
        ungraded = bool(failure and players[0].floor(failure) and all(player.attempt.sealed for player in players))
        rows = every_agent(player.outcome(failure, ungraded) for player in players)
        lead, *others = (replace_fields(row, others=()) for row in rows)
        return replace_fields(lead, lead=True, others=tuple(others), timing=lead.timing | {"total": seconds})

    async def solver(self, name: str, agent: Agent, *, keep_sandbox: bool = False) -> Player:
        player = await self._add(name, agent, self.task, self._context, None)
        player.attempt.workplace.kept = keep_sandbox
        return player

    async def join(self, name: str, agent: Agent, sandbox: SandboxSpec | base.Player | None = None) -> Player:
        spec, host = (sandbox, None) if isinstance(sandbox, SandboxSpec) else (None, cast(Player | None, sandbox))
        context = replace(self._context, taskset=_NO_WORK, hooks=Hooks(_NO_WORK), judges=())
        return await self._add(name, agent, Task(id=self.task.id, prompt="", sandbox=spec), context, host)

    async def at_once(self, *work: Coroutine[Any, Any, T]) -> Sequence[T]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
        return [task.result() for task in tasks]

    async def _add(self, name: str, agent: Agent, task: Task, context: RolloutContext, host: Player | None) -> Player:
        if name in self._players:
            raise ConfigError(f"two agents are called {name!r}; name those of one role '{name}#1' and '{name}#2'")
        identity, seed = companion(self._identity, self._seed, name)
        context = replace(context, harness=agent.harness or context.harness)
        player = self._players[name] = Player(
            LiveAttempt(identity, task, seed, context, self._proxy, self._hold, agent)
        )
        player.attempt.solves = context.taskset is not _NO_WORK
        self.lead = self.lead or player
        await player.begin(self._stack, host)
        return player
