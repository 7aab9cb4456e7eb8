"""One agent's attempt while it is under way: its sandbox, its trace, and the running of its harness."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, contextmanager
from typing import Any

import msgspec

from rollout_farm.errors import Failure
from rollout_farm.harnesses.base import Assignment
from rollout_farm.programs.base import Agent
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.proxy.control import Open, Seal, Sealed
from rollout_farm.rollout.context import RolloutContext
from rollout_farm.rollout.grading import Grading
from rollout_farm.rollout.limits import Supervisor, Work
from rollout_farm.rollout.sandbox import Workplace
from rollout_farm.rollout.side_calls import Consultations
from rollout_farm.rollout.stages import Stages
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.spec import Network, SandboxSpec
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.source import system_prompt
from rollout_farm.tasksets.task import McpServer, Task
from rollout_farm.tasksets.tools import Toolbox
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.messages import Message, ToolCall
from rollout_farm.trace.outcome import Identity, Mishap
from rollout_farm.trace.trace import Stop, Trace

_DEFAULT_TIMEOUT = 3600
_LAST_OUTPUT = 4000
_ERROR = re.compile(r"^[\w.]*(Error|Exception)\b")
_VARYING = re.compile(r"/[^\s'\"]+|\b[0-9a-f-]{8,}\b|\d{4,}")
_LONE_AGENT = Agent()

Hold = Callable[[str], AbstractAsyncContextManager[None]]
"""Waits for the attempt's inference slot, and keeps it while the agent of the given trace runs."""


class LiveAttempt:
    """The taskset sees it as its `Attempt`."""

    def __init__(
        self,
        identity: Identity,
        task: Task,
        seed: int,
        context: RolloutContext,
        proxy: ProxyClient,
        hold: Hold | None = None,
        agent: Agent = _LONE_AGENT,
    ) -> None:
        self.identity, self.task, self.seed, self.context, self.agent = identity, task, seed, context, agent
        self.given_task = task
        """As the driver has it. `task` becomes this node's copy."""
        self.state: dict[str, Any] = {}
        self.logs: dict[str, str] = {}
        self.mishaps: dict[tuple[str, str], Mishap] = {}
        self.tools_returned: set[str] = set()
        self.stage, self.workplace = Stages(), Workplace(context)
        self.grading = Grading(self.workplace, context.limits.outage_timeout, self._needed_hosts)
        self.consultations = Consultations(identity, seed, proxy, context.owner.worker)
        self.converse: Callable[[Assignment, float | None], Awaitable[Stop]] = self.run_harness
        """What `run_agent` does with an assignment. An agent of a team may take several turns at it."""
        self.solves = True
        """False for an agent of a team that is not given the task."""
        self.began = False
        """Whether the agent has been started."""
        self.stop: Stop | None = None
        """How the agent's latest run ended."""
        self.failure: Failure | None = None
        """The first in any of its runs, even if the taskset caught it."""
        self.sealed: Sealed | None = None
        self.proxy, self._hold = proxy, hold
        self._supervisor = Supervisor(proxy, identity.trace_id, self._should_stop if context.hooks.has_stops else None)
        self._access: ModelAccess | None = None
        self._conversation: list[Message] = []

    async def localize(self) -> None:
        if type(self.context.taskset).localize is not Taskset.localize:
            self.task = await asyncio.to_thread(self.context.taskset.localize, self.given_task)

    def in_tasks_code(self) -> AbstractContextManager[None]:
        """Around the taskset's own code, which could take the whole worker down."""
        return self.context.running_tasks.running(self.identity.trace_id)

    async def open_trace(self) -> None:
        agent, context = self.agent, self.context
        order = Open(
            self.identity,
            self.seed,
            context.owner.worker,
            gated=context.hooks.has_stops,
            model=agent.model,
            part="trained" if agent.trains else "untrained",
            sampling=agent.sampling.model_dump() if agent.sampling else None,
            secrets=dict(context.taskset.secrets()),
            shares_key=context.taskset.drives_model or context.harness.shares_key,
        )
        self._access = self.proxy.access(self.identity.trace_id, await self.proxy.open(order))

    async def seal_trace(self, stop: Stop) -> Sealed:
        self.sealed = await self.proxy.seal(Seal(self.identity.trace_id, stop, self._conversation))
        return self.sealed

    async def run_harness(self, assignment: Assignment, timeout: float | None) -> Stop:
        return await self._supervise(lambda: self.context.harness.run(assignment), timeout, assignment.prompt)

    async def _supervise(self, work: Work, timeout: float | None, prompt: Sequence[Message] = ()) -> Stop:
        seconds = self.context.limits.timeout or timeout or _DEFAULT_TIMEOUT
        async with AsyncExitStack() as slot:
            if self._hold:
                async with self.stage("slot", "worker"):
                    await slot.enter_async_context(self._hold(self.identity.trace_id))
            async with self.stage("agent", "harness"):
                self.began = True
                self.stop, exit = await self._supervisor.run(work, seconds)
        self.logs["harness"] = self.logs.get("harness", "") + exit.log
        if self.stop == "crashed":
            self.note(
                Mishap("crash", f"{self.context.harness.label}: {_last_words(exit.log)}", exit.log[-_LAST_OUTPUT:])
            )
        if exit.reply is not None:
            self._conversation += [*prompt, Message.of("assistant", exit.reply)]
        if self.stop == "failed":
            raise Failure("engine", "a model call failed")  # The seal brings the proxy's own account.
        return self.stop

    async def _should_stop(self, trace: Trace) -> bool:
        condition = await self.context.scorer.should_stop(self.context.taskset, self, trace)
        self.logs["stop"] = condition or ""
        return condition is not None

    async def _needed_hosts(self, hosts: set[str]) -> set[str]:
        return await self.context.controls.needed(self, hosts) if self.context.controls else set()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.failure = self.failure or failure
            raise

    # What follows is the `Attempt` interface.

    async def run_agent(
        self,
        prompt: str | Sequence[Message],
        *,
        timeout: float | None = None,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        network: Network | None = None,
        mcp_servers: Sequence[McpServer] = (),
        skills: str | None = None,
    ) -> Stop:
        context, own_prompt = self.context, self.agent.system_prompt
        assignment = Assignment(
            prompt=(Message.of("user", prompt),) if isinstance(prompt, str) else tuple(prompt),
            system_prompt=system_prompt(context.taskset, self.task) if own_prompt is None else own_prompt or None,
            model=self.model,
            toolbox=_WatchedToolbox(context.hooks.toolbox(self, timeout=context.limits.tool_timeout), self),
            sandbox=self.workplace.sandbox,
            http=context.http,
            user=user,
            env=env or {},
            mcp_servers=mcp_servers,
            skills=skills,
            solve=lambda: context.taskset.solve(self),
            cheat=lambda: context.taskset.cheat(self),
        )
        with self._noting_failure():
            async with self.workplace.occupied(network):
                return await self.converse(assignment, timeout)

    async def run_loop(self, loop: Work, *, timeout: float | None = None) -> Stop:
        with self._noting_failure():
            return await self._supervise(loop, timeout)

    @property
    def sandbox(self) -> Sandbox:
        if self.workplace.sandbox is None:
            raise Failure("setup", "this attempt has no open sandbox; give the task a `sandbox`", retry=False)
        return self.workplace.sandbox

    @property
    def model(self) -> ModelAccess:
        if self._access is None:
            raise Failure("setup", "the agent's trace opens after set-up; use `consult` before that", retry=False)
        return self._access

    def consult(self, name: str, model: str | None = None) -> AbstractAsyncContextManager[ModelAccess]:
        return self.consultations.open(name, model)

    async def trace(self) -> Trace:
        return self.sealed.trace if self.sealed else await self.proxy.peek(self.identity.trace_id)

    @property
    def outage_timeout(self) -> float:
        return self.context.limits.outage_timeout

    def note(self, mishap: Mishap) -> None:
        first = self.mishaps.get(key := (mishap.kind, mishap.cause))
        self.mishaps[key] = msgspec.structs.replace(first, count=first.count + mishap.count) if first else mishap

    async def graded(self, grading: Callable[[], Awaitable[float | None]]) -> float | None:
        return await self.grading("grader", grading, lambda reward: not self.context.passes(reward))

    def waiting(self) -> AbstractContextManager[None]:
        return self._supervisor.waiting()

    def halt(self) -> None:
        self._supervisor.halt()

    async def stopped(self) -> Stop | None:
        sighting = await self._supervisor.look()
        return sighting.stop or ("context_full" if sighting.overflowed else None)

    async def set_network(self, network: Network) -> None:
        await self.sandbox.set_network(self.context.runtime.tighten("grading", network))

    async def close_sandbox(self) -> None:
        await self.workplace.close()

    def open_sandbox(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        return self.workplace.another(spec)


class _WatchedToolbox:
    def __init__(self, toolbox: Toolbox, attempt: LiveAttempt) -> None:
        self.tools, self._toolbox, self._attempt = toolbox.tools, toolbox, attempt

    async def call(self, call: ToolCall) -> Message:
        with self._attempt.in_tasks_code():
            return await self._toolbox.call(call)


def _last_words(log: str) -> str:
    """The line that says why a program died, without what differs from one attempt to the next."""
    lines = [line.strip() for line in log[-_LAST_OUTPUT:].splitlines() if line.strip()] or ["it left no word"]
    line = next((line for line in reversed(lines) if _ERROR.search(line)), lines[-1])
    return _VARYING.sub("...", line[:200])
