"""An attempt's sandboxes: the agent's own, if it has one, and any that are opened only for grading."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.rollout.consultations import is_cancelled
from rollout_farm.rollout.context import RolloutContext
from rollout_farm.rollout.outcomes import blaming
from rollout_farm.rollout.shared_setups import Group, Setup
from rollout_farm.runtimes.base import Downloads, Evidence, Sandbox
from rollout_farm.runtimes.images.pulling import patiently
from rollout_farm.runtimes.spec import Network, SandboxSpec
from rollout_farm.scoring import blame

_NO_EVIDENCE = Evidence()


@dataclass(slots=True)
class _AgentSandbox:
    """Several agents of a team may share it."""

    sandbox: Sandbox
    spec: SandboxSpec
    agents_running: int = 0


class Sandboxes:
    def __init__(self, context: RolloutContext) -> None:
        self.kept = False
        """Whether it outlasts a taskset's `close_sandbox`, for another agent to look at."""
        self.used = False
        """Whether the attempt has had any sandbox, be it only for grading."""
        self.latest = _NO_EVIDENCE
        """What `evidence` last gave."""
        self.group: Group | None = None
        """With which it shares set-ups."""
        self._context, self._closing = context, AsyncExitStack()
        self._own: _AgentSandbox | None = None
        self._of_others: list[Evidence] = []

    @property
    def own(self) -> Sandbox | None:
        return self._own.sandbox if self._own else None

    @property
    def exposed(self) -> bool:
        """Whether the agent's commands ran on the node itself."""
        return self.used and not self._context.runtime.isolates

    async def keep_images(self, spec: SandboxSpec, stack: AsyncExitStack, deadline: asyncio.Timeout) -> None:
        """They stay until `stack` ends, for grading too. A pull has its own limits, so `deadline` stands still."""
        context = self._context
        with _paused(deadline):
            await patiently(lambda: stack.enter_async_context(context.runtime.keep_images(spec, context.owner)))

    async def open(self, spec: SandboxSpec, stack: AsyncExitStack) -> None:
        """It ends with `stack` at the latest."""
        await stack.enter_async_context(self._closing)
        spec = self._with_mounts(spec)
        self._own, self.used = _AgentSandbox(await self._closing.enter_async_context(self._open(spec)), spec), True

    async def open_set_up(
        self,
        spec: SandboxSpec,
        stack: AsyncExitStack,
        key: Hashable,
        run: Callable[[Sandbox], Awaitable[Any]],
        logs: dict[str, str],
        deadline: asyncio.Timeout,
    ) -> Any:
        """`open`, and what `run` returned in that sandbox or in the one that it is a copy of. See `Setup`."""
        await stack.enter_async_context(self._closing)
        spec = self._with_mounts(spec)
        setup = Setup(key, spec, self._open, run, logs, partial(_paused, deadline))
        sandbox, result = await self._set_up(setup, self._closing)
        self._own, self.used = _AgentSandbox(sandbox, spec), True
        return result

    def share(self, host: "Sandboxes") -> None:
        if host._own is None:
            raise Failure("setup", "the agent whose sandbox it should share has none that is open", retry=False)
        self._own, self.used = host._own, True

    async def close(self) -> None:
        if not self.kept:
            await self.evidence()
            self._own = None
            await self._closing.aclose()

    def another(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """A sandbox that the agent never touched."""
        return self._watched(self._context.runtime.resolve(spec))

    @asynccontextmanager
    async def another_set_up(
        self, spec: SandboxSpec, key: Hashable, run: Callable[[Sandbox], Awaitable[Any]], logs: dict[str, str]
    ) -> AsyncIterator[tuple[Sandbox, Any]]:
        async with AsyncExitStack() as stack:
            yield await self._set_up(Setup(key, self._context.runtime.resolve(spec), self._watched, run, logs), stack)

    async def _set_up(self, setup: Setup, stack: AsyncExitStack) -> tuple[Sandbox, Any]:
        if self.group and self._context.runtime.can_copy(setup.spec):
            return await self.group.open(setup, stack)
        return await setup.afresh(stack)

    def _with_mounts(self, spec: SandboxSpec) -> SandboxSpec:
        return spec.model_copy(update={"mounts": spec.mounts + self._context.mounts})

    def _open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        return self._context.runtime.open(spec, self._context.owner)

    @asynccontextmanager
    async def _watched(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        self.used = True
        async with self._open(spec) as sandbox:
            try:
                yield sandbox
            finally:
                if not is_cancelled():
                    self._of_others.append(await sandbox.evidence())

    async def evidence(self) -> Evidence:
        """Of the agent's own sandbox."""
        if self._own:
            self.latest = await self._own.sandbox.evidence()
        return self.latest

    async def begin_watch(self) -> Evidence:
        self._of_others = []
        return await self.evidence()

    async def seen_since(self, before: Evidence) -> Evidence:
        """In all the attempt's sandboxes, since `begin_watch` gave `before`."""
        if not self.used:
            return _NO_EVIDENCE
        own = await self.evidence()
        downloads = {}
        for host, now in own.downloads.items():
            if now != (was := before.downloads.get(host, Downloads())):
                downloads[host] = Downloads(now.tries - was.tries, now.failures - was.failures, now.fault)
        for other in self._of_others:
            downloads |= {
                host: each for host, each in other.downloads.items() if each.failures or host not in downloads
            }
        every = (own, *self._of_others)
        return Evidence(
            outside=next((each.outside for each in every if each.outside), None),
            over_limit=next((each.over_limit for each in every if each.over_limit), None),
            downloads=downloads,
        )

    @asynccontextmanager
    async def occupied(self, network: Network | None) -> AsyncIterator[None]:
        """Inside it the network is the agent's, and after it that of grading.

        What befell the sandbox outweighs whatever the agent seemed to do.
        """
        if (own := self._own) is None:
            yield
            return
        runtime = self._context.runtime
        own.agents_running += 1
        try:
            with blaming("sandbox"):
                declared = runtime.tighten("agent", network) if network else runtime.network(own.spec, "agent")
                await own.sandbox.set_network(declared)
            with own.sandbox.with_agent():
                yield
        finally:
            own.agents_running -= 1
            with blaming("sandbox"):
                if not is_cancelled():
                    death = None if await own.sandbox.alive() else Unexplained("sandbox", "it died while the agent ran")
                    if failure := blame.with_evidence(death, await own.sandbox.evidence()):
                        raise failure
        if not own.agents_running:
            with blaming("sandbox"):
                await own.sandbox.set_network(runtime.network(own.spec, "grading"))


@contextmanager
def _paused(deadline: asyncio.Timeout) -> Iterator[None]:
    now = asyncio.get_running_loop().time
    due, began = deadline.when(), now()
    deadline.reschedule(None)
    yield
    deadline.reschedule(due and due + now() - began)
