"""Runs an agent until it ends by itself or at a limit. Its clock stands still while it waits for the engine."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.harnesses.base import Exit
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.proxy.control import Sighting, Watch
from rollout_farm.trace.trace import Stop, Trace

Work = Callable[[], Awaitable[object]]
_SECONDS_TO_WIND_DOWN = 60


@dataclass(slots=True)
class Supervisor:
    """Of one trace."""

    proxy: ProxyClient
    trace_id: str
    should_stop: Callable[[Trace], Awaitable[bool]] | None
    """Asked between turns."""
    _now: Callable[[], float] = field(default_factory=lambda: asyncio.get_running_loop().time)
    """The loop's clock, which `try` stops while the user is in a debugger."""
    _halted: bool = False
    _ran: bool = False
    _running: Sequence[asyncio.Task[Any]] = ()
    _waits: int = 0
    _waited: float = 0
    _waiting_since: float = 0

    def halt(self) -> None:
        self._halted = True
        for task in self._running:
            task.cancel()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waited, self._waiting_since, self._waits = self._untimed_seconds(), self._now(), self._waits + 1
        try:
            yield
        finally:
            self._waited, self._waiting_since, self._waits = self._untimed_seconds(), self._now(), self._waits - 1

    def _untimed_seconds(self) -> float:
        return self._waited + (self._now() - self._waiting_since if self._waits else 0)

    async def look(self) -> Sighting:
        return await self.proxy.watch(Watch(self.trace_id, 0))

    async def run(self, work: Work, seconds: float) -> tuple[Stop, Exit]:
        earlier = await self.look() if self._ran else None
        self._ran = True
        if stop := (earlier and earlier.stop) or (self._halted and "condition"):
            return stop, Exit()
        agent = asyncio.create_task(_without_system_exit(work))
        watcher = asyncio.create_task(self._watch(seconds, earlier.waited if earlier else 0))
        self._running = agent, watcher
        try:
            await asyncio.wait([agent, watcher], return_when=asyncio.FIRST_COMPLETED)
        finally:
            unfinished = [task for task in (agent, watcher) if task.cancel()]
            stuck = unfinished and (await asyncio.wait(unfinished, timeout=_SECONDS_TO_WIND_DOWN))[1]
        if stuck:
            raise Unexplained("harness", f"it did not stop within {_SECONDS_TO_WIND_DOWN} s of being told to")
        if agent in unfinished or (self._halted and agent.cancelled()):
            if not agent.cancelled() and isinstance(error := agent.exception(), Failure):
                raise error  # As it wound down, it found that something of ours had failed it.
            last = agent.result() if not agent.cancelled() and not agent.exception() else Exit()
            return "condition" if self._halted else watcher.result(), Exit(log=last.log)

        try:
            exit = agent.result()
        except Failure:
            raise
        except Exception:
            # An SDK raises when the proxy refuses a call, and a refusal at a limit is no fault of the harness.
            sighting = await self.look()
            if sighting.stop or sighting.overflowed:
                return sighting.stop or "context_full", Exit()
            raise
        if exit.crashed:
            return (await self.look()).stop or "crashed", exit
        return "condition" if self._halted else "done", exit

    async def _watch(self, seconds: float, waited: float) -> Stop:
        """Return once the agent must stop."""
        deadline, halt = self._now() + seconds - waited - self._untimed_seconds(), None
        if not self.should_stop:
            await asyncio.sleep(min(seconds, 1))  # Most short rollouts end before they need a watch at all.
        while True:
            left = deadline + waited + self._untimed_seconds() - self._now()
            sighting = await self.proxy.watch(Watch(self.trace_id, min(max(left, 0.1), 60), halt))
            waited, halt = sighting.waited, None
            if sighting.stop:
                return sighting.stop
            if sighting.at_gate and self.should_stop:
                started = self._now()
                halt = await self.should_stop(sighting.at_gate)
                deadline += self._now() - started
            elif self._now() >= deadline + waited + self._untimed_seconds():
                return "timeout"


async def _without_system_exit(work: Work) -> Exit:
    try:
        exit = await work()
    except SystemExit as error:  # Out of a task, it would end the event loop and every rollout in it.
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error
    return exit if isinstance(exit, Exit) else Exit()
