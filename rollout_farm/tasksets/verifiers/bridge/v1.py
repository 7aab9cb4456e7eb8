"""A v1 taskset. verifiers runs each episode, from set-up to score, and hands the agent's turns back to our harness."""

# mypy: disable-error-code="import-not-found,misc"

import asyncio
import inspect
import json
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from contextvars import ContextVar
from typing import Any

import verifiers.v1 as vf
from verifiers.v1 import rollout
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.harness import HarnessSession
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import ProgramResult
from verifiers.v1.session import call_hook, hook_boundary
from verifiers.v1.utils import loaders
from verifiers.v1.utils.decorators import discover_decorated

from .loading import refusal
from .messages import Fault, Json
from .v1_runtime import SandboxRuntime
from .v1_trace import fill

# verifiers finds a harness by the name of a module that exports one.
__all__ = ["Handover"]
_HARNESS = "rollout_farm_harness"
_STOPS = {"max_tokens": "max_output_tokens", "timeout": "agent_timeout"}

_current: ContextVar["Episode"] = ContextVar("episode")


class Host:
    def __init__(self, name: str, args: Json) -> None:
        sys.modules[_HARNESS] = sys.modules[__name__]
        rollout.make_runtime = lambda config, name: _current.get().runtime(config, name)
        values: Json = {"taskset": {**args, "id": name}}
        roles = list(agent_config_fields(loaders.resolve_env_config(values)))
        if len(roles) != 1:
            raise refusal(f"it has several agents ({', '.join(roles)}); write that part as a [program]")
        if loaders.default_harness_id(name) == name:
            raise refusal("it brings a harness of its own, and only ours can run here")
        # No container is started: with this type, verifiers lets a task name an image and a network policy.
        values[roles[0]] = {"harness": {"id": _HARNESS}, "runtime": {"type": "docker"}, "network_notice": False}
        self.env = loaders.load_environment(loaders.resolve_env_config(values))
        self._type, self._config = self.env.taskset.task_type(), self.env.taskset.config.task
        score = self._type.score
        self._type.score = lambda *args, **kwargs: _current.get().score_until_done(lambda: score(*args, **kwargs))
        self._serving, self._starting, self._is_serving = AsyncExitStack(), asyncio.Lock(), False
        self._traits = self._examine(self._type(self._type.data_type().model_construct(), self._config))

    def _examine(self, task: Any) -> Json:
        toolsets = task.toolsets(self._config)
        _check_generation(task, bool(toolsets))
        _check_generation(self.env.taskset, bool(self.env.taskset.toolsets(self.env.taskset.config)))
        stops = task.hooks("stop")
        rewriters = [*discover_decorated(task, "intercept")]
        rewriters += [stop for stop in stops if hook_boundary(stop, allow_trace=True) is not vf.Trace]
        if rewriters:
            names = ", ".join(hook.__name__ for hook in rewriters)
            raise refusal(f"it intercepts model calls ({names}), which only our proxy sees; [[rewrites]] can do that")
        if any(getattr(toolset.config, "colocated", False) for toolset in toolsets):
            raise refusal("a toolset is `colocated` in the agent's sandbox; turn that off in `args`")
        if any(field.exclude for field in type(task.data).model_fields.values()):
            raise refusal("its task data has fields with `exclude=True`, which would not reach the workers")
        hooks = [*task.hooks("reward"), *task.hooks("metric"), *(judge.score for judge in task.plugged_judges())]
        for name in ("setup", "finalize"):
            hooks += [getattr(task, name)] if getattr(self._type, name) is not getattr(vf.Task, name) else []
        self._uses_runtime = any("runtime" in inspect.signature(hook).parameters for hook in hooks)
        return {
            "endless": self.env.taskset.INFINITE,
            "has_tools": bool(toolsets or self.env.taskset.toolsets(self.env.taskset.config)),
            "has_stops": bool(stops),
            "has_user": type(self.env).run is not vf.SingleAgentEnv.run,
        }

    def describe(self) -> Json:
        return self._traits

    def tasks(self) -> Iterator[Json]:
        for task in self.env.taskset:
            data = task.data.model_dump(mode="json")
            needs_sandbox = self._uses_runtime or task.NEEDS_CONTAINER
            yield {
                "id": data["id"] or str(data["idx"]),
                "prompt": _messages(task.data.prompt),
                "system_prompt": data["system_prompt"],
                "answer": data["answer"] if isinstance(data.get("answer"), str) else None,
                "sandbox": {"needed": needs_sandbox, "container": task.NEEDS_CONTAINER}
                | {key: data[key] for key in ("image", "workdir", "resources", "network_allow", "network_block")},
                "skills": data["skills"],
                "row": json.dumps(data),
            }

    def episode(self, ask: Callable[..., Awaitable[Any]]) -> "Episode":
        return Episode(self, ask)

    def task(self, row: str) -> Any:
        return self._type(self._type.data_type().model_validate_json(row), self._config)

    async def serve(self) -> None:
        """Start the shared tool servers, which a bridge that only lists tasks has no use for."""
        async with self._starting:
            if not self._is_serving:
                await self._serving.enter_async_context(self.env.serving())
                self._is_serving = True

    async def close(self) -> None:
        await self._serving.aclose()


class Handover(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_SKILLS = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def session(self, *args: Any) -> Any:
        return _Session(self, *args)

    async def launch(self, *args: Any) -> Any:
        raise NotImplementedError("its session takes the turns")


class _Session(HarnessSession):
    async def _run(self, messages: Any) -> Any:
        await _current.get().hand_over(self, _messages(self.data.prompt if messages is None else messages))
        return ProgramResult(0, "", "")

    async def close(self) -> None:
        await _current.get().await_scoring()
        await super().close()


class Episode:
    """Runs verifiers' episode in a task, and holds it at each turn of the agent's and again before it is scored."""

    def __init__(self, host: Host, ask: Callable[..., Awaitable[Any]]) -> None:
        self._host, self._ask = host, ask
        self._episode: asyncio.Task[Any] | None = None
        self._turn: asyncio.Future[Json | None] = asyncio.Future()
        self._answered, self._may_score = asyncio.Event(), asyncio.Event()
        self._scoring_fault: asyncio.Future[Fault] = asyncio.Future()
        self._connections = AsyncExitStack()
        self._runtime: SandboxRuntime | None = None
        self._tools: list[Json] | None = None
        self._trace: Any = None

    async def begin(self, row: str, workdir: str | None) -> Json | None:
        """Set the task up, and give the agent's first turn."""
        self._workdir, task = workdir, self._host.task(row)
        # The agent's time is ours to keep, without its waits for the engine.
        self._timeout = task.data.timeout.agent
        self._task = task.with_data(timeout=task.data.timeout.model_copy(update={"agent": None}))
        await asyncio.shield(self._host.serve())
        self._episode = asyncio.create_task(self._run())
        return await self._next_turn()

    async def _run(self) -> Any:
        _current.set(self)
        # The model is never called through verifiers. Without these it would read Prime's credentials for it.
        client = EvalClientConfig(base_url="http://127.0.0.1:0/v1", api_key_var="ROLLOUT_FARM_NO_KEY")
        try:
            return await self._host.env.run_episode(self._task, ModelContext("policy", client))
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from None

    def runtime(self, config: Any, name: str) -> SandboxRuntime:
        if self._runtime:
            raise Fault("environment", "it runs its agent more than once in an episode", retry=False)
        self._runtime = SandboxRuntime(config, name, self._workdir, self._ask)
        return self._runtime

    async def hand_over(self, session: Any, messages: list[Json]) -> None:
        self._trace = session.trace
        if self._tools is None:
            servers = {"mcpServers": {name: {"url": url} for name, url in session.mcp_urls.items()}}
            schemas, self._routes, self._servers = await connect_mcp(servers, self._connections)
            self._tools = [schema["function"] for schema in schemas]
        turn = {"messages": messages, "tools": self._tools, "env": session.runtime.env, "timeout": self._timeout}
        self._answered.clear()
        self._turn.set_result(turn | {"user": session.data.agent_user})
        await self._answered.wait()

    async def await_scoring(self) -> None:
        if not self._turn.done():
            self._turn.set_result(None)
        await self._connections.aclose()
        await self._may_score.wait()

    async def _next_turn(self) -> Json | None:
        assert self._episode is not None
        await asyncio.wait([self._turn, self._episode], return_when=asyncio.FIRST_COMPLETED)
        return self._turn.result() if self._turn.done() else None

    async def call_tool(self, tool: str, arguments: Json) -> Any:
        try:
            return await call_mcp(self._servers, self._routes, tool, arguments)
        except Exception as error:
            raise Fault.of("environment", error, f"the server of the tool {tool}") from error

    async def should_stop(self, trace: Json) -> bool:
        fill(self._trace, trace)
        for stop in self._task.hooks("stop"):
            if await call_hook(stop, {vf.Trace: self._trace}):
                self._trace.stop(stop.__name__)
                return True
        return False

    async def answer(self, trace: Json, stop: str) -> Json | None:
        """End the agent's turn, and give its next if there is one."""
        fill(self._trace, trace)
        if stop not in ("done", "crashed"):
            self._trace.stop(_STOPS.get(stop, stop))
        self._turn = asyncio.Future()
        self._answered.set()
        return await self._next_turn()

    async def score_until_done(self, score: Callable[[], Awaitable[None]]) -> None:
        """verifiers would end the episode at an error in scoring. Here it is held, until we ask again or close it."""
        runtime = self._runtime
        if runtime is None or runtime.fault:  # No second try mends what went wrong before.
            return await score()
        while True:
            try:
                await score()
                if runtime.fault:
                    raise runtime.fault
                return None
            except Exception as error:
                fault = runtime.fault or Fault.of("grader", error)
            runtime.fault = fault  # It stands if the task's time for scoring ends meanwhile.
            self._may_score.clear()
            self._scoring_fault.set_result(fault)
            await self._may_score.wait()
            runtime.fault = None

    async def score(self) -> Json:
        assert self._episode is not None
        if self._scoring_fault.done():
            self._scoring_fault = asyncio.Future()
        self._may_score.set()
        await asyncio.wait([self._episode, self._scoring_fault], return_when=asyncio.FIRST_COMPLETED)
        if self._scoring_fault.done():
            raise self._scoring_fault.result()
        episode = self._episode.result()
        blame = "grader" if self._trace else "setup"
        if self._runtime and self._runtime.fault:
            raise self._runtime.fault
        for error in (*(error for trace in episode.traces for error in trace.errors), *episode.errors):
            blamed = blame if error.type == "TaskError" else "environment"
            raise Fault(blamed, f"{error.type}: {error.message}", details=error.traceback or "")
        (trace,) = episode.traces
        if trace.is_timeout:
            raise Fault(blame, f"the task's own time limit ran out ({trace.stop_condition})")
        if not trace.rewards or None in trace.rewards.values():
            raise Fault("grader", "the taskset recorded no reward", retry=False)
        metrics = {name: reward.score for name, reward in trace.rewards.items()} | trace.metrics
        return {"reward": trace.reward, "metrics": metrics, "log": f"stop condition: {trace.stop_condition}"}

    async def close(self) -> None:
        self._may_score.set()
        if self._episode:
            self._episode.cancel()
            await asyncio.gather(self._episode, return_exceptions=True)
        await self._connections.aclose()


def _check_generation(owner: Any, has_toolsets: bool) -> None:
    """verifiers no longer reads what a task or taskset of 0.2 declared, and would run it without, for a silent 0."""
    kind = type(owner)
    tools, user = getattr(kind, "tools", None), getattr(kind, "user", None)
    declared = tools if isinstance(tools, tuple | list) else [tools]
    has_tools = any(isinstance(tool, type) and issubclass(tool, vf.Toolset) for tool in declared)
    add_toolsets = "return the toolsets from a classmethod `toolsets(cls, config)`"
    play_user = "play the user in the `run` of an `Env`"
    for name, is_ignored, remedy in (
        ("tools", (has_tools or inspect.isfunction(tools)) and not has_toolsets, add_toolsets),
        ("tool_servers", hasattr(kind, "tool_servers") and not has_toolsets, add_toolsets),
        ("user", isinstance(user, type), play_user),
        ("user_server", hasattr(kind, "user_server"), play_user),
        ("score_group", hasattr(kind, "score_group"), "compare the rollouts of a group with a `ranking` judge"),
    ):
        if is_ignored:
            raise refusal(f"{kind.__name__}.{name} is from verifiers 0.2, and later releases ignore it; {remedy}")


def _messages(prompt: Any) -> list[Json]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [message.model_dump(mode="json") for message in prompt or ()]
