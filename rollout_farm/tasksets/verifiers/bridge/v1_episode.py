"""Runs verifiers' episode in a task, and tells the farm of each agent and each sandbox that it comes to need."""

# mypy: disable-error-code="import-not-found,misc"

import asyncio
import dataclasses
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from verifiers.v1 import agent, rollout
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.envs.isolated_verifier import env as isolated_verifier
from verifiers.v1.interception import server

from . import calls
from .messages import Fault, Json
from .v1_runtime import SandboxRuntime
from .v1_seat import Handover, Place, Seat
from .v1_tasks import intercepts, listed, sandbox_of

_current: ContextVar["Episode"] = ContextVar("episode")


def take_over() -> None:
    """For the whole process."""
    agent.Rollout = _Rollout
    agent.provision_runtime = isolated_verifier.provision_runtime = _provision
    rollout.make_runtime = lambda config, name: _current.get().runtimes[name]
    server.resolve_api_key = lambda config: getattr(config, "key", "none")


class Episode:
    def __init__(self, host: Any, ask: Callable[..., Awaitable[Any]]) -> None:
        self.host, self._ask, self.calls = host, ask, calls.CallLog()
        self.places: list[Place] = []
        self.runtimes: dict[str, SandboxRuntime] = {}
        self._arrivals: asyncio.Queue[Json | None] = asyncio.Queue()
        self._running: asyncio.Task[Any] | None = None
        self._fault: Fault | None = None

    async def begin(self, row: str, alone: bool) -> None:
        """`alone` says that the farm has room for only one agent."""
        self._alone, task = alone, self.host.task(row)
        await asyncio.shield(self.host.serve())
        self._running = asyncio.create_task(self._run(task))
        self._running.add_done_callback(self._ended)

    async def _run(self, task: Any) -> Any:
        _current.set(self)
        calls.current.set(self.calls)
        # Each seat is given its own way to the model. Without these, verifiers would read Prime's credentials.
        client = EvalClientConfig(base_url="http://127.0.0.1:0/v1", api_key_var="ROLLOUT_FARM_NO_KEY")
        try:
            return await self.host.env.run_episode(task, ModelContext("policy", client))
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from None

    def _ended(self, _: object) -> None:
        self._arrivals.put_nowait(None)
        for place in self.places:
            place.end()

    async def arrival(self) -> Json | None:
        """The next agent or sandbox that it needs. None once it has ended."""
        return await self._arrivals.get()

    async def admit(self, place: Place, needs: Json, config: Any) -> SandboxRuntime:
        """Waits until the farm has made room for it."""
        if self._alone and (self.places or not isinstance(place, Seat)):
            raise self.refuse("it needs several agents or sandboxes, and so cannot run under a [program]")
        number = len(self.places)
        self.places.append(place)
        self._arrivals.put_nowait(needs | {"number": number})
        return SandboxRuntime(config, number, await place.workdir, functools.partial(self._ask, place=number))

    def refuse(self, reason: str) -> Fault:
        self._fault = Fault("config", reason, retry=False)
        return self._fault

    async def result(self) -> list[Json | None]:
        """For each place, the score of its agent once the episode has compared them all."""
        assert self._running is not None
        episode = await asyncio.shield(self._running)
        seats = [place for place in self.places if isinstance(place, Seat)]
        boxes = [place.runtime for place in self.places if place.runtime and not isinstance(place, Seat)]
        if fault := self._fault or next((box.fault for box in boxes if box.fault), None):
            raise fault
        for error in episode.errors:
            blame = "environment" if any(seat.has_played for seat in seats) else "setup"
            raise Fault(blame, f"{error.type}: {error.message}", details=error.traceback or "")
        if all(trace.ok and not trace.rewards for trace in episode.traces):
            raise Fault("grader", "the taskset recorded no reward", retry=False)
        return [place.score_so_far() if isinstance(place, Seat) else None for place in self.places]

    async def close(self) -> list[Json]:
        for place in self.places:
            await place.leave()
        if self._running:
            self._running.cancel()
            await asyncio.gather(self._running, return_exceptions=True)
        return self.calls.take()


class _Rollout(rollout.Rollout):
    """One agent's run. It waits for its seat before set-up, and for our word before it is scored."""

    def __init__(self, *, timeouts: Any, **options: Any) -> None:
        # The agent's time is ours to keep, without its waits for the engine.
        super().__init__(timeouts=dataclasses.replace(timeouts, agent=None), **options)
        self._episode = _current.get()
        self._seat = Seat(self, timeouts.agent, self._episode.calls, self._episode.host.uses_own_harness)

    async def open(self) -> bool:
        episode, seat, box = self._episode, self._seat, self.runtime
        if box is not None and not isinstance(box, SandboxRuntime):
            raise episode.refuse("it starts containers by itself, as for Compose; our `harbor` taskset runs those")
        if not seat.uses_own_harness:
            if intercepts(self.task):
                raise episode.refuse(f"its {type(self.task).__name__} intercepts calls, and its first task does not")
            self.harness: Any = Handover(self.harness.config)
        needs = listed(self.task, self.runtime_config, seat.uses_own_harness or self._collect_artifacts)
        needs |= {"role": self.trace.agent.name, "trainable": self.trace.agent.trainable, "shares": box and box.place}
        seat.is_first = not any(isinstance(place, Seat) and place.has_played for place in episode.places)
        own = episode.runtimes[self.trace.id] = await episode.admit(seat, needs, self.runtime_config)
        seat.runtime = box or own
        opened: bool = await super().open()
        await seat.opened()
        return opened

    async def close(self) -> Any:
        if self.closed:
            return self.trace
        await self._seat.await_grading()
        task = self.task
        score = functools.partial(self._seat.score_until_done, task.score)
        self.task: Any = SimpleNamespace(data=task.data, finalize=task.finalize, score=score)
        try:
            return await super().close()
        finally:
            self._seat.end()

    async def abort(self) -> None:
        try:
            await super().abort()
        finally:
            self._seat.end()


@asynccontextmanager
async def _provision(config: Any, name: str | None = None, env: dict[str, str] | None = None) -> AsyncIterator[Any]:
    """A sandbox of the episode's own, which its agents may share."""
    place = Place()
    try:
        runtime = place.runtime = await _current.get().admit(place, {"sandbox": sandbox_of(config)}, config)
        runtime.env, runtime.is_box = dict(env or {}), True
        yield runtime
    finally:
        place.end()
