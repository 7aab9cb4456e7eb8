"""One attempt of one rollout, from set-up to score. It needs a proxy and a runtime, but no Ray.

Users' code and ours raise ordinary exceptions, and this is the one place that assigns the blame: what the agent did
is scored, and anything else is a failure with no reward.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from rollout_farm.errors import Component, ConfigError, Failure, describe
from rollout_farm.harnesses.base import Assignment, Exit, Harness, ModelAccess
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.proxy.control import Open, Opened, Seal, Sealed, Watch
from rollout_farm.proxy.settings import Limits
from rollout_farm.runtimes.base import Owner, Runtime, Sandbox
from rollout_farm.runtimes.spec import Mount, Network, SandboxSpec
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.source import system_prompt
from rollout_farm.tasksets.task import McpServer, Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Identity, Outcome
from rollout_farm.trace.trace import Stop

DEFAULT_TIMEOUT = 3600
_LOG_CHARACTERS = 16_000
_SECONDS_TO_WIND_DOWN = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class Kit:
    """What a worker's rollouts of one taskset under one harness share."""

    taskset: Taskset
    hooks: Hooks
    harness: Harness
    mounts: tuple[Mount, ...]
    runtime: Runtime
    scorer: Scorer
    limits: Limits
    http: aiohttp.ClientSession
    owner: Owner
    grader_failure_is_zero: bool = False


def sandbox_spec(task: Task, hooks: Hooks, harness: Harness, runtime: Runtime) -> SandboxSpec | None:
    """The sandbox of a rollout, or None if nothing in it needs one."""
    if task.sandbox or harness.needs_sandbox or hooks.needs_sandbox:
        return runtime.resolve(task.sandbox or SandboxSpec())
    return None


class Rollout:
    """The taskset sees this object as its `Attempt`."""

    def __init__(self, identity: Identity, task: Task, seed: int, kit: Kit, proxy: ProxyClient) -> None:
        self.task = task
        self.state: dict[str, Any] = {}
        self.logs: dict[str, str] = {}
        self._identity, self._seed, self._kit, self._proxy = identity, seed, kit, proxy
        self._timing: dict[str, float] = {}
        self._sandboxes = AsyncExitStack()
        self._sandbox: Sandbox | None = None
        self._spec = SandboxSpec()
        self._opened: Opened | None = None
        self._sealed: Sealed | None = None
        self._stop: Stop | None = None
        self._conversation: list[Message] = []

    async def run(self) -> Outcome:
        """Raises nothing but cancellation."""
        outcome: Outcome | None = None
        try:
            async with self._stage("total", "sandbox"), self._sandboxes:
                outcome = await self._play()
        except Failure as failure:
            # A sandbox that resists removal takes nothing from a score that we already have.
            outcome = outcome or self._failed(failure)
        sealed = self._sealed
        return msgspec.structs.replace(
            outcome,
            stop=sealed.trace.stop if sealed else None,
            receipt=sealed.receipt if sealed else None,
            timing=self._timing | ({"engine": sealed.waited} if sealed else {}),
            logs={name: _clipped(log) for name, log in self.logs.items() if log},
        )

    async def _play(self) -> Outcome:
        kit = self._kit
        async with self._stage("setup", "setup", kit.limits.setup_timeout):
            await self._set_up()

        self._opened = await self._proxy.open(Open(self._identity, self._seed, kit.owner.worker, kit.hooks.has_stops))
        try:
            async with self._stage("run", "grader"):
                await kit.taskset.conduct(self)
        except Failure as failure:
            await self._seal(self._stop if failure.component == "grader" and self._stop else "failed")
            raise
        sealed = await self._seal(self._stop or "done")

        if not kit.hooks.has_rewards:
            return Outcome(self._identity, "unscored")
        async with self._stage("score", "grader"):
            scores = await kit.scorer.score(kit.taskset, self, sealed.trace)
        return Outcome(self._identity, "scored", scores.reward, scores.rewards, scores.metrics)

    async def _set_up(self) -> None:
        kit = self._kit
        if type(kit.taskset).localize is not Taskset.localize:
            self.task = await asyncio.to_thread(kit.taskset.localize, self.task)
        if spec := sandbox_spec(self.task, kit.hooks, kit.harness, kit.runtime):
            self._spec = spec.model_copy(update={"mounts": spec.mounts + kit.mounts})
            self._sandbox = await self._sandboxes.enter_async_context(kit.runtime.open(self._spec, kit.owner))
        await kit.hooks.setup(self)

    async def _seal(self, stop: Stop) -> Sealed:
        """Close the trace, and raise what the proxy knows against scoring it."""
        sealed = self._sealed = await self._proxy.seal(Seal(self._identity.trace_id, stop, self._conversation))
        if sealed.failure:
            raise Failure(*sealed.failure)
        if stop != "failed" and self._kit.harness.uses_model and not sealed.trace.num_turns:
            if sealed.refusal:
                raise Failure("harness", f"its first model call was refused: {sealed.refusal}", retry=False)
            last_words = self.logs.get("harness", "").strip()[-300:]
            raise Failure("harness", f"it ended ({stop}) without calling the model. {last_words}".strip())
        return sealed

    def _failed(self, failure: Failure) -> Outcome:
        # A taskset's `conduct` can also fail before the agent has done anything, and that earns no 0.
        acted = self._sealed and (self._stop or self._sealed.trace.num_turns)
        if failure.component == "grader" and self._kit.grader_failure_is_zero and acted:
            self.logs["grader_failure"] = failure.message
            return Outcome(self._identity, "scored", 0.0, metrics={"grader_failed": 1.0})
        error = _clipped(str(failure))
        return Outcome(self._identity, "failed", error=error, component=failure.component, retry=failure.retry)

    @asynccontextmanager
    async def _stage(self, name: str, component: Component, seconds: float | None = None) -> AsyncIterator[None]:
        """Time a stage, and blame `component` for any exception that blames nobody else."""
        started, deadline = time.monotonic(), asyncio.timeout(seconds)
        try:
            async with deadline:
                yield
        except Failure:
            raise
        except (Exception, SystemExit) as error:
            reason = f"not done after {seconds:g} s (limits.{name}_timeout)" if deadline.expired() else describe(error)
            raise Failure(component, reason, retry=not isinstance(error, ConfigError)) from error
        finally:
            self._timing[name] = self._timing.get(name, 0) + time.monotonic() - started

    # What follows is the `Attempt` interface.

    @property
    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            raise Failure("setup", "this attempt has no open sandbox; give the task a `sandbox`", retry=False)
        return self._sandbox

    async def set_network(self, network: Network) -> None:
        await self.sandbox.set_network(self._kit.runtime.tighten("grading", network))

    async def close_sandbox(self) -> None:
        self._sandbox = None
        await self._sandboxes.aclose()

    def open_sandbox(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        return self._kit.runtime.open(self._kit.runtime.resolve(spec), self._kit.owner)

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
        kit, opened, sandbox = self._kit, self._opened, self._sandbox
        assert opened is not None
        url = f"{self._proxy.address.agents}/r/{self._identity.trace_id}"
        assignment = Assignment(
            prompt=(Message.of("user", prompt),) if isinstance(prompt, str) else tuple(prompt),
            system_prompt=system_prompt(kit.taskset, self.task),
            model=ModelAccess(url, opened.key, opened.model, opened.context_window, opened.max_tokens),
            toolbox=kit.hooks.toolbox(self, timeout=kit.limits.tool_timeout),
            sandbox=sandbox,
            http=kit.http,
            user=user,
            env=env or {},
            mcp_servers=mcp_servers,
            skills=skills,
            solve=lambda: kit.taskset.solve(self),
            cheat=lambda: kit.taskset.cheat(self),
        )
        if sandbox:
            declared = kit.runtime.tighten("agent", network) if network else kit.runtime.network(self._spec, "agent")
            await sandbox.set_network(declared)
        try:
            async with self._stage("agent", "harness"):
                self._stop = await self._supervise(assignment, kit.limits.timeout or timeout or DEFAULT_TIMEOUT)
        finally:
            if sandbox and not _is_cancelled() and not await sandbox.alive():
                raise Failure("sandbox", "it died while the agent ran")
        if self._stop == "failed":
            raise Failure("engine", "a model call failed")  # The seal brings the proxy's own account.
        if sandbox:
            await sandbox.set_network(kit.runtime.network(self._spec, "grading"))
        return self._stop

    async def _supervise(self, assignment: Assignment, seconds: float) -> Stop:
        """Run the harness until it ends by itself or at a limit."""
        earlier = await self._proxy.watch(Watch(self._identity.trace_id, 0)) if self._stop else None
        if earlier and earlier.stop:
            return earlier.stop
        agent = asyncio.create_task(_contained(self._kit.harness, assignment))
        watcher = asyncio.create_task(self._watch(seconds, earlier.waited if earlier else 0))
        try:
            await asyncio.wait([agent, watcher], return_when=asyncio.FIRST_COMPLETED)
        finally:
            unfinished = [task for task in (agent, watcher) if task.cancel()]
            stuck = unfinished and (await asyncio.wait(unfinished, timeout=_SECONDS_TO_WIND_DOWN))[1]
        if stuck:
            raise Failure("harness", f"it did not stop within {_SECONDS_TO_WIND_DOWN} s of being told to")
        if agent in unfinished:
            if not agent.cancelled() and not agent.exception() and (last := agent.result()):
                self.logs["harness"] = self.logs.get("harness", "") + last.log
            return watcher.result()

        try:
            exit = agent.result() or Exit()
        except Failure:
            raise
        except Exception:
            # An SDK raises when the proxy refuses a call, and a refusal at a limit is no fault of the harness.
            sighting = await self._proxy.watch(Watch(self._identity.trace_id, 0))
            if sighting.stop or sighting.overflowed:
                return sighting.stop or "context_full"
            raise
        self.logs["harness"] = self.logs.get("harness", "") + exit.log
        if exit.reply is not None:
            self._conversation += [*assignment.prompt, Message.of("assistant", exit.reply)]
        if exit.crashed:
            return (await self._proxy.watch(Watch(self._identity.trace_id, 0))).stop or "crashed"
        return "done"

    async def _watch(self, seconds: float, waited: float) -> Stop:
        """Return once the agent must stop. Its clock stands still while it waits for the engine or for us."""
        kit, trace_id = self._kit, self._identity.trace_id
        deadline, halt = time.monotonic() + seconds - waited, None
        if not kit.hooks.has_stops:
            await asyncio.sleep(min(seconds, 1))  # Most short rollouts end before they need a watch at all.
        while True:
            left = deadline + waited - time.monotonic()
            sighting = await self._proxy.watch(Watch(trace_id, min(max(left, 0.1), 60), halt))
            waited, halt = sighting.waited, None
            if sighting.stop:
                return sighting.stop
            if sighting.at_gate:
                started = time.monotonic()
                condition = await kit.scorer.should_stop(kit.taskset, self, sighting.at_gate)
                self.logs["stop"], halt = condition or "", condition is not None
                deadline += time.monotonic() - started
            elif time.monotonic() >= deadline + waited:
                return "timeout"


async def _contained(harness: Harness, assignment: Assignment) -> Exit | None:
    try:
        return await harness.run(assignment)
    except SystemExit as error:  # Out of a task, it would end the event loop and every rollout in it.
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _clipped(text: str) -> str:
    half = _LOG_CHARACTERS // 2
    return text if len(text) <= _LOG_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
