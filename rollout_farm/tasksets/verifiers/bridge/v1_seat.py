"""One agent of a v1 episode, as the farm leads it: sit, then turn and answer until there is no turn, then grade."""

# mypy: disable-error-code="import-not-found,misc"

import asyncio
import copy
import functools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

import httpx
import verifiers.v1 as vf
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

from . import calls
from .messages import Fault, Json
from .v1_runtime import SandboxRuntime
from .v1_tasks import messages_of
from .v1_trace import fill

_STOPS = {"max_tokens": "max_output_tokens", "timeout": "agent_timeout"}


class Handover(vf.Harness[vf.HarnessConfig]):
    """Stands in for verifiers' harness where one of ours takes the turns."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = True

    async def launch(self, *args: Any) -> Any:
        raise NotImplementedError("its seat takes the turns")


class Place:
    """Something that the episode asked the farm for. By itself it is a sandbox, which never gets a turn."""

    def __init__(self) -> None:
        self.runtime: SandboxRuntime | None = None
        self.workdir: asyncio.Future[str | None] = asyncio.Future()
        self._turn: asyncio.Future[Json | None] = asyncio.Future()
        self._ended: asyncio.Future[None] = asyncio.Future()

    async def sit(self, workdir: str | None) -> list[Json]:
        """Its sandbox is open. Gives its tools, once it has been set up."""
        _settle(self.workdir, workdir)
        return []

    async def turn(self) -> Json | None:
        await _either(self._turn, self._ended)
        return None if self._ended.done() else self._turn.result()

    def end(self) -> None:
        _settle(self._ended, None)

    async def leave(self) -> None:
        """The farm is done with it, perhaps early."""


class Seat(Place):
    def __init__(self, rollout: Any, timeout: float | None, log: calls.CallLog, uses_own_harness: bool) -> None:
        super().__init__()
        self._rollout, self._timeout, self._log, self.uses_own_harness = rollout, timeout, log, uses_own_harness
        self._trace, self._session = rollout.trace, rollout._session
        self.has_played, self.is_first, self._has_left = False, True, False
        self._tools: asyncio.Future[list[Json]] = asyncio.Future()
        self._answered, self._may_score = asyncio.Event(), asyncio.Event()
        self._scoring_fault: asyncio.Future[Fault] = asyncio.Future()
        self._connections = AsyncExitStack()
        adopt = self._session.adopt

        def adopt_handler(task: Any) -> None:
            calls.current.set(log)  # Interceptors run in the handlers of verifiers' server, and may ask a judge.
            adopt(task)

        self._session.adopt = adopt_handler

    # What verifiers' rollout calls.

    async def opened(self) -> None:
        tools: list[Json] = []
        if harness := self._rollout._harness_session:
            self._log.agents_urls.add(harness.endpoint)
            self._take_turn, harness.turn = harness.turn, self._hand_over
            if self.uses_own_harness:
                await harness.runtime.expose_to_sandbox([harness.endpoint, *harness.mcp_urls.values()])
            else:
                servers = {"mcpServers": {name: {"url": url} for name, url in harness.mcp_urls.items()}}
                schemas, self._routes, self._servers = await connect_mcp(servers, self._connections)
                tools = [schema["function"] for schema in schemas]
        _settle(self._tools, tools)

    async def _hand_over(self, messages: Any = None) -> None:
        harness, self._said, self.has_played = self._rollout._harness_session, messages, True
        turn = {"messages": messages_of(harness.data.prompt if messages is None else messages)}
        turn |= {"env": harness.runtime.env, "user": harness.data.agent_user}
        self._answered.clear()
        _settle(self._turn, turn | {"timeout": self._timeout, "may_go_on": self._rollout._has_user})
        if not self._has_left:
            await self._answered.wait()
        if self._has_left:
            raise Fault("environment", "its agent's attempt has ended")

    async def await_grading(self) -> None:
        _settle(self._turn, None)
        await self._connections.aclose()
        await self._may_score.wait()
        if self._has_left and not self._rollout.failure:
            self._rollout.fail(vf.TaskError("its agent's attempt has ended"))

    async def score_until_done(self, score: Callable[..., Awaitable[None]], *args: Any) -> None:
        """verifiers would end the run at an error in scoring. Here it is held, until we ask again or leave."""
        runtime = self.runtime
        assert runtime is not None
        if runtime.fault:  # No second try mends what went wrong before.
            return await score(*args)
        while True:
            try:
                await score(*args)
                if runtime.fault:
                    raise runtime.fault
                return None
            except Exception as error:
                fault = runtime.fault or Fault.of("grader", error)
            runtime.fault = fault  # It stands if the task's time for scoring ends meanwhile.
            self._may_score.clear()
            self._scoring_fault.set_result(fault)
            if not self._has_left:
                await self._may_score.wait()
            runtime.fault = None
            if self._has_left:
                raise fault

    # What the farm calls.

    async def sit(self, workdir: str | None) -> list[Json]:
        await super().sit(workdir)
        await _either(self._tools, self._ended)
        # An episode may build a task from what an earlier agent said.
        blame = "setup" if self.is_first else "environment"
        self._raise_any_fault(blame)
        if not self._tools.done():
            raise Fault(blame, "the episode ended during an agent's set-up")
        return self._tools.result()

    async def play(self, url: str, key: str, model: str) -> bool:
        """The turn under verifiers' harness, whose calls pass its hooks and then our proxy. True if they stopped it."""
        session = self._session
        self._log.agents_urls.add(url)
        config = _KeyedConfig(base_url=f"{url}/v1", api_key_var="ROLLOUT_FARM_NO_KEY", key=key)
        session.ctx, session.client = ModelContext(model, config, session.ctx.sampling), copy.copy(session.client)
        session.client.base_url, session.client.api_key, session.client.client = config.base_url, key, _http()
        calls.current.set(self._log)
        try:
            await self._take_turn(self._said)
        except Exception as error:
            if not session.stopped:
                assert self.runtime is not None
                raise self.runtime.fault or Fault.of("harness", session.error or error) from error
        return bool(session.stopped)

    async def call_tool(self, tool: str, arguments: Json) -> Any:
        try:
            return await call_mcp(self._servers, self._routes, tool, arguments)
        except Exception as error:
            raise Fault.of("environment", error, f"the server of the tool {tool}") from error

    async def should_stop(self, trace: Json) -> bool:
        calls.current.set(self._log)
        fill(self._trace, trace)
        return await self._session.refused() is not None

    async def answer(self, trace: Json | None, stop: str) -> None:
        """End the agent's turn. Under its own harness, verifiers has the trace already."""
        if trace:
            fill(self._trace, trace)
        if stop not in ("done", "crashed"):
            self._trace.stop(_STOPS.get(stop, stop))
        self._turn = asyncio.Future()
        self._answered.set()

    async def grade(self) -> Json:
        """By its task's rewards. The episode may add more."""
        if self._scoring_fault.done():
            self._scoring_fault = asyncio.Future()
        self._may_score.set()
        await _either(self._scoring_fault, self._ended)
        if self._scoring_fault.done():
            raise self._scoring_fault.result()
        self._raise_any_fault("grader")
        if not self._trace.ok:
            raise Fault("environment", "the episode ended while its agent was at work")
        if None in self._trace.rewards.values():
            raise Fault("grader", "the taskset recorded no reward", retry=False)
        return self.score_so_far()

    def score_so_far(self) -> Json:
        trace = self._trace
        metrics = {name: reward.score for name, reward in trace.rewards.items() if reward} | trace.metrics
        return {"reward": trace.reward, "metrics": metrics, "log": f"stop condition: {trace.stop_condition}"}

    async def leave(self) -> None:
        self._has_left = True
        self._answered.set()
        self._may_score.set()

    def _raise_any_fault(self, blame: str) -> None:
        if self.runtime and self.runtime.fault:
            raise self.runtime.fault
        if (error := self._rollout.failure) is not None:
            raise Fault.of(blame if blame == "setup" or isinstance(error, vf.TaskError) else "environment", error)
        if self._trace.is_timeout:
            raise Fault(blame, f"the task's own time limit ran out ({self._trace.stop_condition})")


class _KeyedConfig(EvalClientConfig):
    key: str


@functools.cache
def _http() -> httpx.AsyncClient:
    """The proxy bounds each call, and a proxy server named in the environment variables must not catch loopback."""
    return httpx.AsyncClient(timeout=None, trust_env=False, limits=httpx.Limits(max_connections=None))


async def _either(*futures: "asyncio.Future[Any]") -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def _settle(future: "asyncio.Future[Any]", value: Any) -> None:
    if not future.done():
        future.set_result(value)
