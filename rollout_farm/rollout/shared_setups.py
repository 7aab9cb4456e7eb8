"""Runs a set-up once for a group's members on one worker, and gives each of them a copy of the sandbox.

The snapshot is taken before any agent or other hook has been there. Where there is none, or a copy does not open, the
member runs the set-up itself: a copy saves time, and decides nothing.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field
from typing import Any

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.container import Container
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.snapshots import CopySpec, NotCopyable, Snapshot
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.trace.outcome import Identity

LINGER_SECONDS = 10.0
"""How long snapshots wait for a member that has yet to come, and may have gone to another worker."""
LOG = "shared set-up"

Opener = Callable[[SandboxSpec], AbstractAsyncContextManager[Sandbox]]


@dataclass(frozen=True, slots=True)
class Setup:
    """One member's wish for a sandbox that is set up."""

    key: Hashable
    """Set-ups with the same key and spec do the same."""
    spec: SandboxSpec
    open: Opener
    run: Callable[[Sandbox], Awaitable[Any]]
    logs: dict[str, str]
    uncounted: Callable[[], AbstractContextManager[None]] = nullcontext
    """Around the time that sharing takes, which must not count against the member's limit."""

    async def afresh(self, stack: AsyncExitStack) -> tuple[Sandbox, Any]:
        sandbox = await stack.enter_async_context(self.open(self.spec))
        return sandbox, await self.run(sandbox)


@dataclass(slots=True)
class _Shared:
    spec: SandboxSpec
    done: asyncio.Event = field(default_factory=asyncio.Event)
    snapshot: Snapshot | None = None
    result: Any = None
    why_not: str = "the member that ran it first did not finish"


class Group:
    def __init__(self, size: int) -> None:
        self.size, self.present = size, 0
        self.seen: set[str] = set()
        self.lingering: asyncio.TimerHandle | None = None
        self._shared: dict[Hashable, list[_Shared]] = {}
        self._snapshots: list[Snapshot] = []

    async def open(self, setup: Setup, stack: AsyncExitStack) -> tuple[Sandbox, Any]:
        """A sandbox that ends with `stack`, and what its set-up returned."""
        known = self._shared.setdefault(setup.key, [])
        if shared := next((each for each in known if each.spec == setup.spec), None):
            return await self._follow(setup, shared, stack)
        if self.size == self.present == 1:
            return await setup.afresh(stack)
        known.append(shared := _Shared(setup.spec))
        try:
            return await self._lead(setup, shared, stack)
        except BaseException:
            known.remove(shared)  # Those that wait go on alone, and the next to come leads.
            raise
        finally:
            shared.done.set()

    async def remove(self) -> None:
        for snapshot in self._snapshots:
            with suppress(Failure):  # `reap` finds it later.
                await snapshot.remove()

    async def _follow(self, setup: Setup, shared: _Shared, stack: AsyncExitStack) -> tuple[Sandbox, Any]:
        with setup.uncounted():
            await shared.done.wait()
        why_not = shared.why_not
        if shared.snapshot:
            try:
                sandbox = await stack.enter_async_context(setup.open(CopySpec.of(setup.spec, shared.snapshot)))
                return sandbox, copy.deepcopy(shared.result)
            except Failure as failure:
                why_not = f"its copy did not open: {failure.message}"
        setup.logs[LOG] = f"It ran again for this rollout, as {why_not}."
        return await setup.afresh(stack)

    async def _lead(self, setup: Setup, shared: _Shared, stack: AsyncExitStack) -> tuple[Sandbox, Any]:
        """The leader moves to a copy too. That shows that copies open, and gives all members the same start."""
        first = await stack.enter_async_context(AsyncExitStack())
        sandbox = await first.enter_async_context(setup.open(setup.spec))
        assert isinstance(sandbox, Container)
        before = await sandbox.left_out()
        result = await setup.run(sandbox)
        with setup.uncounted():
            try:
                if not _is_plain(result):
                    raise NotCopyable("it put more than plain data in `state`")
                snapshot = await finish(self._keep(sandbox.snapshot(before)))
                copied = await stack.enter_async_context(setup.open(CopySpec.of(setup.spec, snapshot)))
            except (NotCopyable, Failure) as error:
                shared.why_not = f"its copy failed: {error.message}" if isinstance(error, Failure) else str(error)
                setup.logs[LOG] = f"It was not shared, as {shared.why_not}."
                return sandbox, result
            shared.snapshot, shared.result = snapshot, copy.deepcopy(result)
            shared.done.set()
            with suppress(Failure):
                await first.aclose()
        return copied, result

    async def _keep(self, taking: Awaitable[Snapshot]) -> Snapshot:
        self._snapshots.append(snapshot := await taking)
        return snapshot


class SharedSetups:
    """One for each worker."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], Group] = {}
        self._removals: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def member(self, identity: Identity, size: int) -> AsyncIterator[Group]:
        """The group's snapshots last while any member is inside."""
        key = identity.taskset, identity.group_id
        group = self._groups.setdefault(key, Group(size))
        if group.lingering:
            group.lingering.cancel()
        group.present += 1
        group.seen.add(identity.rollout_id)
        try:
            yield group
        finally:
            group.present -= 1
            if not group.present and key in self._groups:
                seconds = LINGER_SECONDS if len(group.seen) < group.size else 0
                group.lingering = asyncio.get_running_loop().call_later(seconds, self._end, key)

    async def aclose(self) -> None:
        for key in list(self._groups):
            self._end(key)
        await finish(asyncio.gather(*self._removals))

    def _end(self, key: tuple[str, str]) -> None:
        if group := self._groups.pop(key, None):
            self._removals.add(removal := asyncio.create_task(group.remove()))
            removal.add_done_callback(self._removals.discard)


def _is_plain(value: object, depth: int = 50) -> bool:
    """Anything else may stand for something outside it, such as a connection or a folder of the node's."""
    if isinstance(value, dict | list | tuple | set) and type(value) in (dict, list, tuple, set):
        parts = value.items() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)
    return value is None or type(value) in (str, bytes, int, float, bool)
