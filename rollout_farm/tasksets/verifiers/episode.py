"""One attempt, as an episode in a bridge."""

import asyncio
import base64
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import dropwhile
from math import isfinite
from typing import Any, cast

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.hooks import Score
from rollout_farm.tasksets.verifiers.bridge.messages import Fault, Json
from rollout_farm.tasksets.verifiers.connection import Connection
from rollout_farm.tasksets.verifiers.translation import Row, message_from, trace_for_verifiers
from rollout_farm.trace.messages import Message, Tool
from rollout_farm.trace.trace import Trace

_SECONDS_FOR_A_STEP = 600
"""For a tool call, and for the next message of a scripted user."""
_SECONDS_TO_CLEAN_UP = 1800
_MOST_OUTPUT = 32 << 20


class Episode(ABC):
    tools: tuple[Tool, ...] = ()

    def __init__(self, connection: Connection, attempt: Attempt) -> None:
        self._connection, self._attempt, self._name = connection, attempt, secrets.token_hex(8)
        self._row = cast(Row, attempt.task).row

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        with self._connection.listening(self._name, self._answer):
            try:
                await self._begin()
                yield
            finally:
                await self._connection.close(self._name, {})

    async def score(self, trace: Trace) -> Score:
        scored = await self._call("score")
        metrics = {name: n for name, n in scored["metrics"].items() if isinstance(n, int | float) and isfinite(n)}
        return Score(scored["reward"], metrics, scored["log"])

    async def _call(self, method: str, **arguments: Any) -> Any:
        return await self._connection.call(method, self._attempt.logs, name=self._name, **arguments)

    @abstractmethod
    async def conduct(self) -> None: ...

    @abstractmethod
    async def _begin(self) -> None: ...

    @abstractmethod
    async def _answer(self, method: str, arguments: Json) -> Any:
        """What the episode in the bridge asks of the attempt."""


class ClassicEpisode(Episode):
    """Of a `load_environment` environment, which runs its own loop."""

    def __init__(self, connection: Connection, attempt: Attempt, system_prompt: str | None) -> None:
        super().__init__(connection, attempt)
        self._system_prompt = system_prompt

    async def _begin(self) -> None:
        await self._call("begin", row=self._row, system_prompt=self._system_prompt)

    async def conduct(self) -> None:
        await self._attempt.run_loop(self._play)
        # Many run their tests as they clean up. That has the same time whether or not a limit ended the loop.
        try:
            async with asyncio.timeout(_SECONDS_TO_CLEAN_UP):
                await self._call("clean_up")
        except TimeoutError:
            raise Unexplained("environment", f"its clean-up was not done after {_SECONDS_TO_CLEAN_UP} s") from None

    async def _play(self) -> None:
        model = self._attempt.model
        if await self._call("play", url=model.url, key=model.key, model=model.name):
            # A loop that gives up after the proxy has refused its prompt gets the stop "context_full".
            raise OverflowError("the environment found its prompt too long")

    async def _answer(self, method: str, arguments: Json) -> bool:
        """Whether a refused call met a limit. A full context is for the environment to deal with."""
        return await self._attempt.stopped() not in (None, "context_full")


class V1Episode(Episode):
    """Of a v1 taskset. `has_user` says that its `Env` may answer the agent, who then takes another turn."""

    def __init__(self, connection: Connection, attempt: Attempt, has_user: bool) -> None:
        super().__init__(connection, attempt)
        self._has_user = has_user

    async def _begin(self) -> None:
        attempt = self._attempt
        workdir = attempt.sandbox.workdir if attempt.task.sandbox else None
        self._turn: Json | None = await self._call("begin", row=self._row, workdir=workdir)
        if self._turn is None:
            await self._call("score")  # It raises what went wrong.
            raise Failure("setup", "the episode ended before the agent's first turn", retry=False)
        self.tools = tuple(Tool(**tool) for tool in self._turn["tools"])

    async def conduct(self) -> None:
        attempt = self._attempt
        history: list[Message] = []
        while turn := self._turn:
            # The harness puts the system prompt in front each time.
            messages = [*history, *map(message_from, turn["messages"])]
            prompt = list(dropwhile(lambda message: message.role == "system", messages))
            stop = await attempt.run_agent(prompt, timeout=turn["timeout"], user=turn["user"], env=turn["env"])
            if not self._has_user:
                return
            trace = await attempt.trace()
            history = trace.conversation
            try:
                async with asyncio.timeout(_SECONDS_FOR_A_STEP):
                    self._turn = await self._call("answer", trace=trace_for_verifiers(trace), stop=stop)
            except TimeoutError:
                raise Unexplained("environment", f"its user gave no answer in {_SECONDS_FOR_A_STEP} s") from None

    async def call_tool(self, name: str, arguments: Json) -> object:
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_STEP):
                content = await self._call("call_tool", tool=name, arguments=arguments)
        except TimeoutError:
            return f"Error: {name} did not finish in {_SECONDS_FOR_A_STEP} seconds."
        return message_from({"role": "user", "content": content}).content or ""

    async def should_stop(self, trace: Trace) -> bool:
        return bool(await self._call("should_stop", trace=trace_for_verifiers(trace)))

    async def score(self, trace: Trace) -> Score:
        if not self._has_user and self._turn:
            self._turn = None
            await self._call("answer", trace=trace_for_verifiers(trace), stop=trace.stop)
        return await super().score(trace)

    async def _answer(self, method: str, arguments: Json) -> Any:
        try:
            sandbox = self._attempt.sandbox
            if method == "run":
                # The stage's own limit bounds it.
                argv, env, user = arguments["argv"], arguments["env"], arguments["user"]
                ran = await sandbox.exec(argv, timeout=None, env=env, user=user, max_output=_MOST_OUTPUT)
                return ran.exit_code, ran.stdout, ran.stderr
            if method == "write":
                return await sandbox.write_file(arguments["path"], base64.b64decode(arguments["data"]))
            return base64.b64encode(await sandbox.read_file(arguments["path"], limit=arguments["limit"])).decode()
        except Failure as failure:
            ours = not isinstance(failure, Unexplained)
            raise Fault(failure.component, failure.message, failure.retry, ours=ours) from None
        except OSError as error:
            raise Fault("file", f"{method} {arguments.get('path')!r}: {error}") from None
