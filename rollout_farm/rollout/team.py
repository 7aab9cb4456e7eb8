"""One attempt with several agents, which a program leads. If any part of it fails, no agent has a reward."""

import asyncio
import json
import math
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from msgspec.structs import replace as replace_fields

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.harnesses.base import Assignment
from rollout_farm.programs import base
from rollout_farm.programs.base import Agent, FollowUp, Program, program_of
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout import outcomes
from rollout_farm.rollout.attempt import HoldSlot, LiveAttempt
from rollout_farm.rollout.consultations import another_agent
from rollout_farm.rollout.context import RolloutContext
from rollout_farm.rollout.resuming import why_not_replayable
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.scoring import blame
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hooks, report_exception
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Identity, Outcome, Verdict, every_agent
from rollout_farm.trace.prefix import Prefix
from rollout_farm.trace.trace import Stop, Trace

T = TypeVar("T")
_RETOLD = "This is your conversation so far, as JSON. Go on from its last message."
_MOST_ASKS_AFTER_STOP = 1000


class _NoTasks(Taskset):
    """The taskset of an agent that is not a solver."""

    def tasks(self) -> list[Task]:
        return []


_NO_TASKS = _NoTasks()


async def play(
    identity: Identity,
    task: Task,
    seed: int,
    context: RolloutContext,
    proxy: ProxyClient,
    hold_slot: HoldSlot | None = None,
    prefix: Prefix | None = None,
) -> Outcome:
    """One attempt, of a lone agent or of a team, maybe from recorded turns on. Raises nothing but cancellation."""
    if prefix and (reason := why_not_replayable(task, context.taskset, context.harness, context.program)):
        return outcomes.failed_outcome(identity, Failure("replay", reason))
    if context.program is None and context.taskset.own_program:
        context = replace(context, program=program_of(context.taskset))
    if context.program is None:
        return await LiveAttempt(identity, task, seed, context, proxy, hold_slot, prefix=prefix).run()
    return await Team(identity, task, seed, context, proxy, hold_slot).run(context.program)


@dataclass(eq=False)
class Team:
    _identity: Identity
    task: Task
    _seed: int
    _context: RolloutContext
    _proxy: ProxyClient
    _hold_slot: HoldSlot | None
    lead: base.Player | None = None
    _players: dict[str, "Player"] = field(default_factory=dict)
    _stack: AsyncExitStack = field(default_factory=AsyncExitStack)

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
            report_exception(error)
            # A sandbox that resists removal takes nothing from a score that we already have.
            failure = None if scored else blame.of_exception("program", error, type(program).__name__)
        for player in self._players.values() if failure else ():
            assert failure is not None
            failure = await player.abandon(failure) or failure
        return self._outcome(failure, time.monotonic() - started)

    def _outcome(self, failure: Failure | None, seconds: float) -> Outcome:
        if failure and not self._players:
            return outcomes.failed_outcome(self._identity, failure)
        players = sorted(self._players.values(), key=lambda player: player is not self.lead)
        suspects = [each for each in players if failure and each.floor(failure)]
        # One that is trained must not escape its floor because the lead had yet to act.
        suspect = next((each for each in suspects if each is self.lead or each.agent.trains), None)
        floored = suspect is not None and all(player.sealed or not player.agent_began for player in players)
        players.sort(key=lambda player: floored and player is not suspect)
        rows = every_agent(player.outcome(failure, floored) for player in players)
        lead, *others = (replace_fields(row, others=()) for row in rows)
        return replace_fields(lead, lead=True, others=tuple(others), timing=lead.timing | {"total": seconds})

    async def solver(
        self,
        name: str,
        agent: Agent,
        *,
        keep_sandbox: bool = False,
        task: Task | None = None,
        sandbox: base.Player | None = None,
    ) -> "Player":
        player = await self._add(name, agent, task or self.task, self._context, cast(Player | None, sandbox))
        player.sandboxes.kept = keep_sandbox
        return player

    async def join(self, name: str, agent: Agent, sandbox: SandboxSpec | base.Player | None = None) -> "Player":
        spec, host = (sandbox, None) if isinstance(sandbox, SandboxSpec) else (None, cast(Player | None, sandbox))
        context = replace(self._context, taskset=_NO_TASKS, hooks=Hooks(_NO_TASKS), judges=())
        return await self._add(name, agent, Task(id=self.task.id, prompt="", sandbox=spec), context, host)

    async def at_once(self, *work: Coroutine[Any, Any, T]) -> Sequence[T]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
        return [task.result() for task in tasks]

    async def _add(
        self, name: str, agent: Agent, task: Task, context: RolloutContext, host: "Player | None"
    ) -> "Player":
        if name in self._players:
            raise ConfigError(f"two agents are called {name!r}; name those of one role '{name}#1' and '{name}#2'")
        identity, seed = another_agent(self._identity, self._seed, name)
        context = replace(context, harness=agent.harness or context.harness)
        player = self._players[name] = Player(identity, task, seed, context, self._proxy, self._hold_slot, agent)
        self.lead = self.lead or player
        await player.begin(self._stack, host)
        return player


class Player(LiveAttempt):
    """One agent of a team. Its program takes it through the steps of an attempt, and may keep it talking."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_the_task = self.context.taskset is not _NO_TASKS
        self._name, self._solving, self._asks_after_stop = self.identity.agent, False, 0
        self._follow_up: FollowUp | None = None
        self._exchange: list[Message] = []
        self._outcome: Outcome | None = None
        self._failure: Failure | None = None
        self._rewards: list[tuple[str, float, float, Verdict | None]] = []
        self._metrics: dict[str, float] = {}

    # What a program calls. `Player` in programs/base.py describes each.

    async def solve(self, follow_up: FollowUp | None = None) -> None:
        if not self.has_the_task:
            raise ConfigError(f"{self._name!r} has no task to solve; make it with `team.solver`")
        self._solving, self._follow_up = True, follow_up
        try:
            with self._keeping_any_failure(), self._flooring_if_unexplained():
                await self.conduct()
        finally:
            self._solving, self._follow_up = False, None

    async def say(self, text: str) -> str:
        with self._keeping_any_failure():
            if self.sealed:
                raise ConfigError(f"{self._name!r} has been scored, and cannot go on")
            if self.stop in (None, "done"):
                await self.run_agent(text)
                return self._exchange[-1].text
        # Nothing is awaited here, so a program that waits for a reply would hold up the worker's loop for ever.
        self._asks_after_stop += 1
        if self._asks_after_stop > _MOST_ASKS_AFTER_STOP:
            raise ConfigError(f"it keeps asking {self._name!r}, which has stopped ({self.stop}); see `stop`")
        return ""

    async def score(self) -> float | None:
        with self._keeping_any_failure(), self._flooring_if_unexplained():
            self._outcome = self._outcome or await self.grade()
        # Another agent may be waiting for its place on a server. Trouble here takes nothing from the score.
        with suppress(Exception):
            await self._held_by_taskset.aclose()
        return self._with_rewards().reward

    def reward(self, name: str, value: float, *, weight: float = 1.0, verdict: Verdict | None = None) -> None:
        if not math.isfinite(value * weight):
            raise ValueError(f"the reward {name!r} of {self._name!r} is {value * weight}")
        self._rewards.append((name, float(value), float(weight), verdict))

    def metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._metrics[name] = float(value)

    # What its team calls.

    async def begin(self, stack: AsyncExitStack, host: "Player | None") -> None:
        with self._keeping_any_failure():
            if host:
                self.sandboxes.share(host.sandboxes)
            await self.set_up(stack)

    async def seal(self, stop: Stop) -> Trace:
        """Another agent's failure cancels this one, and a trace can be sealed only once."""
        return await finish(super().seal(stop))

    async def abandon(self, failure: Failure) -> Failure | None:
        """Seal its trace if that is still open, and give the proxy's account of a fault."""
        if not self.sealed:  # Even one that was cancelled while the proxy opened it.
            with suppress(Failure):
                await self.seal(await outcomes.stop_after(self, failure))
        return self.sealed.error if self.sealed else None

    def floor(self, failure: Failure) -> Outcome | None:
        """For a failure of its whole team, if it is a solver or is being trained, and may have been the cause."""
        return outcomes.floored(self, failure) if self.has_the_task or self.agent.trains else None

    def outcome(self, failure: Failure | None, floored: bool) -> Outcome:
        if failure is None:
            own = self._with_rewards()
        elif floored:
            own = self.floor(failure) or Outcome(self.identity, "unscored")
        else:
            own = blame.voided(self.scored_so_far, failure)
        return replace_fields(outcomes.completed(self, own), lead=False)

    def _with_rewards(self) -> Outcome:
        """Its outcome, with the rewards that its program has added."""
        outcome = self._outcome
        assert outcome is not None
        for name, value, weight, verdict in () if outcome.floored else self._rewards:
            outcome = replace_fields(
                outcome,
                status="scored",
                reward=(outcome.reward or 0.0) + weight * value,
                rewards=outcome.rewards | {name: outcome.rewards.get(name, 0.0) + value},
                weights=outcome.weights | {name: weight},
                verdicts=(*outcome.verdicts, verdict) if verdict else outcome.verdicts,
            )
        return replace_fields(outcome, metrics=outcome.metrics | self._metrics)

    @contextmanager
    def _keeping_any_failure(self) -> Iterator[None]:
        """A failure stands even if the program catches it, or what is left of the agent's work would be scored."""
        if self._failure:
            raise self._failure
        try:
            yield
        except Failure as failure:
            self._failure = failure
            raise

    @contextmanager
    def _flooring_if_unexplained(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            # An agent that is no solver has no grader of its own, so its trouble is its team's.
            self._outcome = outcomes.floored(self, failure) if self.has_the_task else None
            if self._outcome is None:
                raise

    async def run_harness(self, assignment: Assignment, timeout: float | None) -> Stop:
        """Once, and again for each follow-up of the program's."""
        if self._solving:  # Each step of a task of several begins afresh, as it does for a lone agent.
            self._exchange = []
        stop = await self._turn(assignment, timeout)
        while stop == "done" and self._follow_up:
            async with self.stage("follow_up", "program"):
                said = await self._follow_up(self._exchange[-1].text)
            if said is None:
                break
            stop = await self._turn(replace(assignment, prompt=(Message.of("user", said),)), timeout)
        return stop

    async def _turn(self, assignment: Assignment, timeout: float | None) -> Stop:
        before, said = await self.trace(), assignment.prompt
        if self._exchange and self.context.harness.takes_history:
            # The harness puts its own system prompt first again.
            ours = [message for message in self._exchange if message.role == "system"]
            history = [message for message in before.conversation if message.role != "system"]
            assignment = replace(assignment, prompt=(*ours, *history, *said))
        elif self._exchange:
            told = [{"role": message.role, "text": message.text} for message in (*self._exchange, *said)]
            retold = Message.of("user", f"{_RETOLD}\n{json.dumps(told, ensure_ascii=False)}")
            assignment = replace(assignment, prompt=(retold,))
        stop = await super().run_harness(assignment, timeout)
        after = await self.trace()
        reply = after.last_reply if after.num_turns > before.num_turns else ""
        self._exchange += [*said, Message.of("assistant", reply)]
        return stop
