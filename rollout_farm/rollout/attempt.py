"""One agent's attempt at one task: its sandbox is opened, its harness is called, its trace is sealed and scored.

Read `LiveAttempt` from the top. It needs a proxy and a runtime, but no Ray. What the agent did is scored, and a fault
of ours gets no reward. Where it could be either, the outcome is left in doubt: see `scoring/blame.py`.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from rollout_farm.errors import Component, Failure, Unexplained
from rollout_farm.harnesses.base import Assignment
from rollout_farm.programs.base import Agent
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.proxy.control import Open, Seal, Sealed
from rollout_farm.rollout import outcomes
from rollout_farm.rollout.artifacts import Artifacts
from rollout_farm.rollout.consultations import Consultations
from rollout_farm.rollout.context import RolloutContext, sandbox_spec
from rollout_farm.rollout.grading import Grading
from rollout_farm.rollout.sandbox import Sandboxes
from rollout_farm.rollout.supervisor import Supervisor, Work
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.spec import Network, SandboxSpec
from rollout_farm.scoring import blame
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.source import system_prompt
from rollout_farm.tasksets.task import McpServer, Task
from rollout_farm.tasksets.thread import HookThread
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Identity, Mishap, Outcome
from rollout_farm.trace.prefix import Prefix
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Stop, Trace

_DEFAULT_TIMEOUT = 3600
_LONE_AGENT = Agent()

HoldSlot = Callable[[str], AbstractAsyncContextManager[None]]
"""Waits for the attempt's inference slot, and keeps it while the agent of the given trace runs."""


class LiveAttempt:
    """`run` is the whole story. A taskset sees only the part that `Attempt`, in tasksets/base.py, describes."""

    _pauses = False

    def __init__(
        self,
        identity: Identity,
        task: Task,
        seed: int,
        context: RolloutContext,
        proxy: ProxyClient,
        hold_slot: HoldSlot | None = None,
        agent: Agent = _LONE_AGENT,
        prefix: Prefix | None = None,
    ) -> None:
        self.identity, self.seed, self.context, self.proxy, self.agent = identity, seed, context, proxy, agent
        self.prefix = prefix  # The recorded turns that it begins with.
        self.task = self.given_task = task  # `localize` makes `task` this node's copy.
        self.state: dict[str, Any] = {}
        self.logs: dict[str, str] = {}
        self.artifacts = Artifacts()
        self.timing: dict[str, float] = {}
        self.mishaps: list[Mishap] = []
        self.tools_returned: set[str] = set()
        self.thread, self.sandboxes = HookThread(), Sandboxes(context)
        self.grading = Grading(self.sandboxes, context.limits.outage_timeout, self)
        self.consultations = Consultations(identity, seed, proxy, context.owner.worker)
        self.has_the_task = True  # False for an agent of a team that is not given the task.
        self.was_run = self.agent_began = False
        self.stop: Stop | None = None  # How the agent's latest run ended.
        self.sealed: Sealed | None = None
        self.scored_so_far = Outcome(
            identity, "unscored"
        )  # What is scored already, should the rest of the scoring fail.
        self._hold_slot, self._held_by_taskset = hold_slot, AsyncExitStack()
        self._supervisor = Supervisor(proxy, identity.trace_id, self._should_stop if context.hooks.has_stops else None)
        self._model: ModelAccess | None = None
        self._agent_failure: Failure | None = None  # It stands even if the taskset catches it.
        self._said_without_model: list[Message] = []

    async def run(self) -> Outcome:
        """The whole attempt of a lone agent. Raises nothing but cancellation."""
        outcome: Outcome | None = None
        try:
            async with self.stage("total", "sandbox"), AsyncExitStack() as stack:
                await self.set_up(stack)
                await self.conduct()
                outcome = await self.grade()
        except Failure as failure:
            # A sandbox that resists removal takes nothing from a score that we already have.
            outcome = outcome or outcomes.floored(self, failure) or blame.voided(self.scored_so_far, failure)
        return outcomes.completed(self, outcome)

    async def set_up(self, stack: AsyncExitStack) -> None:
        """Open the sandbox, let the taskset prepare it, and open the trace. `stack` closes what must be closed."""
        context, agent = self.context, self.agent
        stack.callback(self.thread.close)
        async with self.stage("setup", "setup", context.limits.setup_timeout) as deadline:
            await self.localize()
            await self._open_sandbox(stack, deadline)
            await stack.enter_async_context(self._held_by_taskset)
            await self._held_by_taskset.enter_async_context(context.taskset.attend(self))
            with self._in_tasks_code():
                await context.hooks.setup(self)
        sampling = agent.sampling or (context.sampling if agent.model is None else None)
        request = Open(
            self.identity,
            self.seed,
            context.owner.worker,
            gated=context.hooks.has_stops,
            model=agent.model,
            part="trained" if agent.trains else "untrained",
            sampling=sampling.model_dump() if sampling else None,
            limits=(context.limits.max_turns, context.limits.max_tokens),
            secrets=dict(context.taskset.secrets()),
            shares_key=context.taskset.drives_model or context.harness.shares_key,
            prefix=self.prefix.pack() if self.prefix else None,
            pauses=self._pauses,
        )
        self._model = self.proxy.access(self.identity.trace_id, await self.proxy.open(request))

    async def conduct(self) -> None:
        """Run the agent. The taskset does it, by calling `run_agent` below: once, unless the task has several steps."""
        self.was_run, failure = True, None
        try:
            async with self.stage("run", "grader"):
                await self.context.taskset.conduct(self)
        except Failure as raised:
            failure = raised
        if failure := self._agent_failure or failure:
            failure = blame.with_evidence(failure, await self.sandboxes.evidence(), self.sandboxes.exposed) or failure
            await self.seal(await outcomes.stop_after(self, failure))
            raise failure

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
            toolbox=context.hooks.toolbox(self, context.limits.tool_timeout, self._in_tasks_code),
            sandbox=self.sandboxes.own,
            http=context.http,
            user=user,
            env=env or {},
            mcp_servers=mcp_servers,
            skills=skills,
            solve=lambda: context.taskset.solve(self),
            cheat=lambda: context.taskset.cheat(self),
        )
        async with self._keeping_failure(), self.sandboxes.occupied(network):
            return await self.run_harness(assignment, timeout)

    async def run_harness(self, assignment: Assignment, timeout: float | None) -> Stop:
        return await self._within_limits(lambda: self.context.harness.run(assignment), timeout, assignment.prompt)

    async def _within_limits(self, work: Work, timeout: float | None, prompt: Sequence[Message] = ()) -> Stop:
        seconds = self.context.limits.timeout or timeout or _DEFAULT_TIMEOUT
        async with AsyncExitStack() as slot:
            if self._hold_slot:
                async with self.stage("slot", "worker"):
                    await slot.enter_async_context(self._hold_slot(self.identity.trace_id))
            async with self.stage("agent", "harness"):
                self.agent_began = True
                self.stop, exit = await self._supervisor.run(work, seconds)
        self.logs["harness"] = self.logs.get("harness", "") + exit.log
        if self.stop == "crashed":
            self.note(outcomes.crash(self.context.harness.label, exit.log))
        if exit.reply is not None:
            self._said_without_model += [*prompt, Message.of("assistant", exit.reply)]
        if self.stop == "failed":
            raise Failure("engine", "a model call failed")  # The seal brings the proxy's own account.
        return self.stop

    async def seal(self, stop: Stop) -> Trace:
        """Close the trace. Raises Failure if it is not fit to be scored."""
        wrecked = isinstance(self._agent_failure, Unexplained) and self._agent_failure.component == "sandbox"
        self.sealed = await self.proxy.seal(Seal(self.identity.trace_id, stop, self._said_without_model, wrecked))
        if failure := self.sealed.error or outcomes.never_called_model(self, self.sealed, stop):
            raise failure
        return self.sealed.trace

    async def grade(self) -> Outcome:
        """Seal the trace, and apply the taskset's rewards and then the judges."""
        context, in_doubt = self.context, False

        async def step(component: Component, score: Callable[[], Awaitable[Outcome]]) -> Outcome:
            nonlocal in_doubt
            if component == "judge":
                async with self.stage("judge", "judge"):
                    self.scored_so_far = await self.grading("judge", score, lambda _: False)
            else:
                async with self.stage("score", "grader"):
                    with self._in_tasks_code():
                        self.scored_so_far = await self.grading(
                            "grader", score, lambda got: not context.passes(got.reward)
                        )
                in_doubt = bool(context.controls and context.controls.doubts(self, self.scored_so_far.reward))
            return self.scored_so_far

        trace = await self.seal(self.stop or "done")
        outcome = await context.pipeline.score(self.scored_so_far, self, trace, step)
        return blame.doubted(outcome) if in_doubt else outcome

    # What those steps lean on.

    async def _open_sandbox(self, stack: AsyncExitStack, deadline: asyncio.Timeout) -> None:
        """Open its own, if it needs one and shares no other agent's, and see to the taskset's shared set-up."""

        async def shared_setup(sandbox: Sandbox) -> dict[str, Any]:
            with self._in_tasks_code():
                return await context.hooks.shared_setup(self, sandbox)

        context, sandboxes = self.context, self.sandboxes
        program = context.program if self.has_the_task else None
        if sandboxes.own:
            self.state |= await shared_setup(sandboxes.own)
        elif spec := sandbox_spec(self.task, context.hooks, context.harness, context.runtime, program):
            await sandboxes.keep_images(spec, stack, deadline)
            if context.shared_setups:
                membership = context.shared_setups.member(self.identity, context.group_size)
                sandboxes.group = await stack.enter_async_context(membership)
            if context.hooks.of("shared_setup"):
                key = self.given_task.digest()
                self.state |= await sandboxes.open_set_up(spec, stack, key, shared_setup, self.logs, deadline)
            else:
                await sandboxes.open(spec, stack)

    @asynccontextmanager
    async def stage(
        self, name: str, component: Component, seconds: float | None = None
    ) -> AsyncIterator[asyncio.Timeout]:
        """Time the stage `name`, and blame `component` for what goes wrong in it."""
        started, deadline = time.monotonic(), asyncio.timeout(seconds)
        try:
            with outcomes.blaming(component):
                async with deadline:
                    yield deadline
        except Failure as failure:
            if deadline.expired():
                raise Failure(component, f"not done after {seconds:g} s (limits.{name}_timeout)") from failure
            raise
        finally:
            self.timing[name] = self.timing.get(name, 0) + time.monotonic() - started

    async def localize(self) -> None:
        if type(self.context.taskset).localize is not Taskset.localize:
            self.task = await asyncio.to_thread(self.context.taskset.localize, self.given_task)

    def _in_tasks_code(self) -> AbstractContextManager[None]:
        """Around the taskset's own code, which could take the whole worker down."""
        return self.context.running_tasks.running(self.identity.trace_id)

    @asynccontextmanager
    async def _keeping_failure(self) -> AsyncIterator[None]:
        try:
            yield
        except Failure as failure:
            self._agent_failure = self._agent_failure or failure
            raise

    async def _should_stop(self, trace: Trace) -> bool:
        condition = await self.context.scorer.should_stop(self.context.taskset, self, trace)
        self.logs["stop"] = condition or ""
        return condition is not None

    async def needed_hosts(self, hosts: set[str]) -> set[str]:
        """This and the next are `Mirrors`, in grading.py."""
        return await self.context.controls.needed(self, hosts) if self.context.controls else set()

    async def downloads_work(self) -> bool:
        return await self.context.controls.downloads_work(self) if self.context.controls else False

    # The rest of what a taskset may call. `Attempt` in tasksets/base.py describes each.

    @property
    def sandbox(self) -> Sandbox:
        if self.sandboxes.own is None:
            raise Failure("setup", "this attempt has no open sandbox; give the task a `sandbox`", retry=False)
        return self.sandboxes.own

    @property
    def model(self) -> ModelAccess:
        if self._model is None:
            raise Failure("setup", "the agent's trace opens after set-up; use `consult` before that", retry=False)
        return self._model

    @property
    def outage_timeout(self) -> float:
        return self.context.limits.outage_timeout

    async def run_loop(self, loop: Work, *, timeout: float | None = None) -> Stop:
        async with self._keeping_failure(), self.sandboxes.occupied(None):
            return await self._within_limits(loop, timeout)

    def consult(self, name: str, model: str | None = None) -> AbstractAsyncContextManager[ModelAccess]:
        return self.consultations.open(name, model)

    async def record(self, name: str, trace: Trace) -> None:
        await self.consultations.keep(name, trace)

    async def trace(self) -> Trace:
        return self.sealed.trace if self.sealed else await self.proxy.peek(self.identity.trace_id)

    def keep(self, name: str, content: bytes) -> None:
        self.artifacts.add(name, content, Secrets(self.context.taskset.secrets()))
        self.logs["artifacts"] = self.artifacts.log

    def note(self, mishap: Mishap) -> None:
        outcomes.add_mishap(self.mishaps, mishap)

    async def graded(self, grading: Callable[[], Awaitable[float | None]]) -> float | None:
        return await self.grading("grader", grading, lambda reward: not self.context.passes(reward))

    def waiting(self) -> AbstractContextManager[None]:
        return self._supervisor.waiting()

    def halt(self) -> None:
        self._supervisor.halt()

    async def stopped(self) -> Stop | None:
        seen = await self._supervisor.look()
        return seen.stop or ("context_full" if seen.overflowed else None)

    async def set_network(self, network: Network) -> None:
        await self.sandbox.set_network(self.context.runtime.tighten("grading", network))

    async def close_sandbox(self) -> None:
        await self.sandboxes.close()

    def open_sandbox(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        return self.sandboxes.another(spec)

    def open_prepared(
        self, spec: SandboxSpec, name: str, prepare: Callable[[Sandbox], Awaitable[Any]]
    ) -> AbstractAsyncContextManager[tuple[Sandbox, Any]]:
        return self.sandboxes.another_set_up(spec, (name, self.given_task.digest()), prepare, self.logs)
