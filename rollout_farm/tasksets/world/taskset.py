"""The `world` taskset. The backend has a sandbox of its own, so an agent reaches the state through the tools alone."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import xxhash
from pydantic import PrivateAttr

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.spec import SandboxSpec, offline
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets import answers, hooks
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.table import Table
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.tasksets.tools import ToolSource
from rollout_farm.tasksets.world.backend import Backend, read_world
from rollout_farm.tasksets.world.states import patched, same
from rollout_farm.trace.messages import Tool
from rollout_farm.trace.trace import Trace

_ANSWER_CHECKS = {check.__name__: check for check in (answers.exact, answers.contains, answers.number)}


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    tool: str
    arguments: dict[str, Any] = {}


class _Columns(msgspec.Struct):
    state: dict[str, Any] = {}
    end_state: dict[str, Any] | None = None
    solution: list[_Call] = []


@dataclass(slots=True)
class _Session:
    backend: Backend
    start: dict[str, Any]
    errors: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class World(Table, ToolSource):
    world: ConfigPath
    """The folder of the world, with a backend.py and a world.json, as `forge world` writes."""
    image: str | None = None
    """The backend runs in this image, which must have `python3`. By default it is `runtime.image`."""

    # Apart from `attempt.state`, which is sent to the process of a user's reward function.
    _sessions: dict[int, _Session] = PrivateAttr(default_factory=dict)

    @cached_property
    def _files(self) -> tuple[str, tuple[Tool, ...]]:
        return read_world(self.world)

    @cached_property
    def _digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(self._files))

    def tasks(self) -> Iterator[Task | Refused]:
        if self.reward == "math":
            raise ConfigError('a world cannot be scored by "math", which would leave its end state unchecked')
        _ = self._digest  # A world that cannot be read is no fault of any one task.
        yield from super().tasks()

    def complete(self, task: Task) -> Task:
        if _columns(task).end_state is None and task.answer is None and self.reward in _ANSWER_CHECKS:
            raise ConfigError("it has nothing to check; give it an `answer` or an `end_state`")
        return task.model_copy(update={"info": task.info | {"world_digest": self._digest}})

    def answer_of(self, row: Row) -> str | None:
        return None if row.get(self.answer_column) is None else super().answer_of(row)

    def further_sandboxes(self, task: Task) -> list[SandboxSpec]:
        return [offline(self.image)]

    @asynccontextmanager
    async def attend(self, attempt: Attempt) -> AsyncIterator[None]:
        async with attempt.open_sandbox(offline(self.image)) as sandbox:
            backend = Backend(sandbox, self._files[0])
            start = attempt.state["world"] = patched(await backend.start(), _columns(attempt.task).state)
            self._sessions[id(attempt.state)] = _Session(backend, start)
            try:
                yield
            finally:
                del self._sessions[id(attempt.state)]

    def tools_of(self, attempt: Attempt) -> Sequence[Tool]:
        return self._files[1]

    async def call_tool(self, attempt: Attempt, name: str, arguments: dict[str, Any]) -> str:
        session = self._sessions[id(attempt.state)]
        async with session.turn:
            played = await session.backend.play(attempt.state["world"], [(name, arguments)])
            attempt.state["world"] = played.state
        session.errors += played.errors
        return played.results[0]

    def configured_hooks(self) -> Mapping[str, Callable[..., Any]]:
        if self.reward not in _ANSWER_CHECKS:
            return super().configured_hooks()

        @hooks.reward(isolated=False)
        def solved(task: Task, trace: Trace, state: dict[str, Any]) -> hooks.Score:
            session, checks = self._sessions[id(state)], {}
            if task.answer is not None:
                checks["answer"] = float(_ANSWER_CHECKS[self.reward](task=task, trace=trace))
            if (change := _columns(task).end_state) is not None:
                checks["end_state"] = float(same(state["world"], patched(session.start, change)))
            return hooks.Score(min(checks.values()), checks | {"world_errors": session.errors})

        return {"solved": solved}

    def has_solution(self, task: Task) -> bool:
        return bool(_columns(task).solution) and self.reward in _ANSWER_CHECKS

    async def solve(self, attempt: Attempt) -> str | None:
        columns = _columns(attempt.task)
        if not columns.solution and (columns.end_state or attempt.task.answer is None):
            raise Failure("harness", f"task {attempt.task.id!r} has no `solution` for the oracle", retry=False)
        for call in columns.solution:
            await self.call_tool(attempt, call.tool, call.arguments)
        return attempt.task.answer


def _columns(task: Task) -> _Columns:
    """A CSV file has them as JSON text."""
    cells = {name: cell for name in _Columns.__struct_fields__ if (cell := task.info.get(name)) not in (None, "")}
    try:
        values = {name: msgspec.json.decode(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}
        return msgspec.convert(values, _Columns)
    except ValueError as error:
        raise ConfigError(f"its state, end_state or solution cannot be read: {error}") from None
