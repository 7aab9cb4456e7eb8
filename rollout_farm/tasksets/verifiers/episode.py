"""An episode in a bridge, and that of a `load_environment` environment."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from math import isfinite
from typing import Any, cast

from rollout_farm.errors import Unexplained
from rollout_farm.tasksets.base import GROUP_NOTE, Attempt, GroupScore
from rollout_farm.tasksets.hooks import Score
from rollout_farm.tasksets.verifiers.bridge.messages import Json
from rollout_farm.tasksets.verifiers.connection import Connection
from rollout_farm.tasksets.verifiers.own_calls import traces_of
from rollout_farm.tasksets.verifiers.translation import Row
from rollout_farm.trace.trace import Trace

REWARD = "environment"
_SECONDS_FOR_TESTS = 1800


class Episode:
    def __init__(self, connection: Connection, attempt: Attempt | None) -> None:
        self.attempt = attempt
        """It is given the environment's traceback, and the calls of its judges."""
        self._connection, self._name = connection, secrets.token_hex(8)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        with self._connection.listening(self._name, self._answer):
            try:
                yield
            finally:
                calls = await self._connection.close(self._name)
                task = asyncio.current_task()
                if calls and self.attempt and not (task and task.cancelling()):
                    for model, trace in traces_of(calls).items():
                        await self.attempt.record(f"{REWARD}/{model}", trace)

    async def call(self, method: str, logs: dict[str, str] | None = None, **arguments: Any) -> Any:
        logs = logs if logs is not None else self.attempt.logs if self.attempt else {}
        return await self._connection.call(method, logs, name=self._name, **arguments)

    async def _answer(self, method: str, arguments: Json) -> Any:
        """What the episode in the bridge asks of us."""


class ClassicEpisode(Episode):
    """Of a `load_environment` environment, which runs its own loop."""

    attempt: Attempt
    tools = ()

    async def begin(self, system_prompt: str | None) -> None:
        await self.call("begin", row=cast(Row, self.attempt.task).row, system_prompt=system_prompt)

    async def conduct(self) -> None:
        await self.attempt.run_loop(self._play)
        # Many run their tests as they clean up. That has the same time whether or not a limit ended the loop.
        await self._call_within_limit("its clean-up", "clean_up")

    async def score(self, trace: Trace) -> Score:
        scored = await self.call("score")
        if "note" in scored:
            self.attempt.logs[GROUP_NOTE] = scored["note"]
        return score_from(scored)

    async def score_group(self, notes: Sequence[str]) -> list[GroupScore]:
        scores = map(score_from, await self._call_within_limit("its group's reward", "score_group", notes=notes))
        return [GroupScore(REWARD, score.value, score.metrics) for score in scores]

    async def _call_within_limit(self, what: str, method: str, **arguments: Any) -> Any:
        try:
            async with asyncio.timeout(_SECONDS_FOR_TESTS):
                return await self.call(method, **arguments)
        except TimeoutError:
            raise Unexplained("environment", f"{what} was not done after {_SECONDS_FOR_TESTS} s") from None

    async def _play(self) -> None:
        model = self.attempt.model
        if await self.call("play", url=model.url, key=model.key, model=model.name):
            # A loop that gives up after the proxy has refused its prompt gets the stop "context_full".
            raise OverflowError("the environment found its prompt too long")

    async def _answer(self, method: str, arguments: Json) -> bool:
        """Whether a refused call met a limit. A full context is for the environment to deal with."""
        return await self.attempt.stopped() not in (None, "context_full")


def score_from(scored: Json) -> Score:
    if not isfinite(scored["reward"]):
        raise Unexplained("grader", f"the environment's reward is {scored['reward']}")
    metrics = {name: n for name, n in scored["metrics"].items() if isinstance(n, int | float) and isfinite(n)}
    return Score(scored["reward"], metrics, scored.get("log", ""))
