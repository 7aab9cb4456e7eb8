"""The episode of a v1 taskset. Each agent that it runs has a seat, which is one attempt of ours."""

import asyncio
import base64
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from typing import Any

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.hooks import Score
from rollout_farm.tasksets.verifiers.bridge.messages import Fault, Json
from rollout_farm.tasksets.verifiers.connection import Connection
from rollout_farm.tasksets.verifiers.episode import Episode, score_from
from rollout_farm.tasksets.verifiers.translation import message_from, trace_for_verifiers
from rollout_farm.trace.messages import Message, Tool
from rollout_farm.trace.trace import Trace

_SECONDS_FOR_A_STEP = 600
"""For a tool call, and for what the episode does between its agents' turns."""
_MOST_OUTPUT = 32 << 20


class V1Episode(Episode):
    def __init__(self, connection: Connection, attempt: Attempt | None, uses_own_harness: bool) -> None:
        super().__init__(connection, attempt)
        self.uses_own_harness = uses_own_harness
        self.holders: dict[int, Attempt] = {}
        """By place: the attempt whose sandbox it has."""
        self._at_work, self._idle_since = 0, time.monotonic()

    async def wait(self, method: str, **arguments: Any) -> Any:
        """A call that may last as long as any agent is at work."""
        call = asyncio.ensure_future(self.call(method, **arguments))
        try:
            while not (await asyncio.wait([call], timeout=_SECONDS_FOR_A_STEP / 10))[0]:
                if not self._at_work and time.monotonic() - self._idle_since > _SECONDS_FOR_A_STEP:
                    raise Unexplained("environment", f"its episode did nothing for {_SECONDS_FOR_A_STEP} s")
            return call.result()
        finally:
            call.cancel()

    @contextmanager
    def at_work(self) -> Iterator[None]:
        self._at_work += 1
        try:
            yield
        finally:
            self._at_work, self._idle_since = self._at_work - 1, time.monotonic()

    async def sit(self, place: int, attempt: Attempt) -> list[Json]:
        self.holders[place] = attempt
        workdir = attempt.sandbox.workdir if attempt.task.sandbox else None
        with self.at_work():
            tools: list[Json] = await self.call("sit", attempt.logs, place=place, workdir=workdir)
        return tools

    def leave(self, place: int) -> None:
        """An agent that has not been graded is then a failed one to the episode, which goes on."""
        self._connection.tell("leave", name=self._name, place=place)

    async def _answer(self, method: str, arguments: Json) -> Any:
        try:
            with self.at_work():
                return await _use_sandbox(self.holders[arguments["place"]], method, arguments)
        except Failure as failure:
            ours = not isinstance(failure, Unexplained)
            raise Fault(failure.component, failure.message, failure.retry, ours=ours) from None
        except OSError as error:
            raise Fault("file", f"{method} {arguments.get('path')!r}: {error}") from None


async def _use_sandbox(attempt: Attempt, method: str, arguments: Json) -> Any:
    sandbox = attempt.sandbox
    if method == "run":
        # The stage's own limit bounds it.
        argv, env, user = arguments["argv"], arguments["env"], arguments["user"]
        ran = await sandbox.exec(argv, timeout=None, env=env, user=user, max_output=_MOST_OUTPUT)
        return ran.exit_code, ran.stdout, ran.stderr
    if method == "expose":
        return await sandbox.expose(arguments["url"])
    if method == "restrict":
        network = attempt.task.sandbox and attempt.task.sandbox.network.get("grading")
        return await attempt.set_network(network) if network else None
    if method == "write":
        return await sandbox.write_file(arguments["path"], base64.b64decode(arguments["data"]))
    return base64.b64encode(await sandbox.read_file(arguments["path"], limit=arguments["limit"])).decode()


class Seat:
    tools: tuple[Tool, ...] = ()

    def __init__(self, episode: V1Episode, place: int, attempt: Attempt, alone: bool) -> None:
        """An agent that is `alone` gets the episode's last word on its score. In a team, the program adds that."""
        self._episode, self._place, self._attempt, self._alone = episode, place, attempt, alone
        self._owes_answer = False

    async def begin(self) -> None:
        self.tools = tuple(Tool(**tool) for tool in await self._episode.sit(self._place, self._attempt))

    async def conduct(self) -> None:
        history: list[Message] = []
        while turn := await self._episode.wait("turn", place=self._place):
            with self._episode.at_work():
                stop = await self._take(turn, history)
            if not turn["may_go_on"]:
                self._owes_answer = True  # It is given the sealed trace.
                return
            trace = await self._attempt.trace()
            history = trace.conversation
            await self._answer(trace, stop)

    async def _take(self, turn: Json, history: list[Message]) -> str:
        if self._episode.uses_own_harness:
            return await self._attempt.run_loop(self._play, timeout=turn["timeout"])
        # The harness puts the system prompt in front each time.
        messages = [*history, *map(message_from, turn["messages"])]
        prompt = list(dropwhile(lambda message: message.role == "system", messages))
        return await self._attempt.run_agent(prompt, timeout=turn["timeout"], user=turn["user"], env=turn["env"])

    async def _play(self) -> None:
        model = self._attempt.model
        try:
            if await self._call("play", url=model.url, key=model.key, model=model.name):
                self._attempt.halt()
        except Unexplained:
            if await self._attempt.stopped():
                raise OverflowError("its harness gave up at a limit of ours") from None
            raise

    async def _answer(self, trace: Trace, stop: str | None) -> None:
        await self._call(
            "answer", trace=None if self._episode.uses_own_harness else trace_for_verifiers(trace), stop=stop
        )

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
        if self._owes_answer:
            self._owes_answer = False
            await self._answer(trace, trace.stop)
        with self._episode.at_work():
            scored = await self._call("grade")
        return score_from((await self._episode.call("result"))[self._place] if self._alone else scored)

    async def _call(self, method: str, **arguments: Any) -> Any:
        return await self._episode.call(method, self._attempt.logs, place=self._place, **arguments)
