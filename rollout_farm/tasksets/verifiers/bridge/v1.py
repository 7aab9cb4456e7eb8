"""A v1 taskset. verifiers runs each episode, from set-up to score, and we give each of its agents a seat."""

# mypy: disable-error-code="import-not-found,misc"

import asyncio
import inspect
import json
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, suppress
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.acp import ACPHarness
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils import loaders
from verifiers.v1.utils.compile import resolve_runtime_config

from . import v1_episode
from .loading import refusal
from .messages import Json
from .v1_tasks import intercepts, listed

_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens")
_OUR_HARNESSES = {"null": "chat", "bash": "bash"}


class Host:
    def __init__(self, name: str, args: Json, env_config: Json) -> None:
        v1_episode.take_over()
        config = loaders.resolve_env_config({**env_config, "taskset": {**args, "id": name}})
        roles = agent_config_fields(config)
        roles = {role: each.model_copy(update={"runtime": _as_docker(each.runtime)}) for role, each in roles.items()}
        self.env = loaders.load_environment(config.model_copy(update=roles))
        self._type, self._config = self.env.taskset.task_type(), self.env.taskset.config.task
        self._roles = agent_config_fields(self.env.config)
        self._serving, self._starting, self._is_serving = AsyncExitStack(), asyncio.Lock(), False
        task = self._type(self._type.data_type().model_construct(), self._config)
        is_chosen = len(roles) == 1 and "harness" in env_config.get(next(iter(roles)), ())
        self.uses_own_harness = is_chosen or intercepts(task) or any(map(self._needs_own_harness, self._roles))
        self._traits = self._examine(task)

    def _needs_own_harness(self, role: str) -> bool:
        """Ours stands in for one of verifiers' own, unless several agents have been given theirs."""
        pinned, harness = self._roles[role].harness, self.env._harnesses[role]
        is_built_in = harness.config.id.replace("-", "_") in loaders.builtin_harness_ids()
        return not is_built_in or bool(len(self._roles) > 1 and pinned and pinned.id not in _OUR_HARNESSES)

    def _examine(self, task: Any) -> Json:
        toolsets, shared = task.toolsets(self._config), self.env.taskset.toolsets(self.env.taskset.config)
        _check_generation(task, bool(toolsets))
        _check_generation(self.env.taskset, bool(shared))
        for role, harness in self.env._harnesses.items() if self.uses_own_harness else ():
            if isinstance(harness, ACPHarness):
                raise refusal(
                    f"it needs verifiers' {type(harness).__name__}, which talks to a live process in the sandbox, and "
                    f'ours only run commands; choose another, as in env_config = {{ {role}.harness.id = "bash" }}'
                )
        if any(getattr(toolset.config, "colocated", False) for toolset in toolsets):
            raise refusal("a toolset is `colocated` in the agent's sandbox; turn that off in `args`")
        if any(field.exclude for field in type(task.data).model_fields.values()):
            raise refusal("its task data has fields with `exclude=True`, which would not reach the workers")
        roles, has_own_run = self._roles.values(), type(self.env).run is not vf.SingleAgentEnv.run
        has_limits = any(getattr(each, limit) is not None for each in roles for limit in _LIMITS)
        return {
            "endless": self.env.taskset.INFINITE,
            "drives_model": self.uses_own_harness,
            "is_v1": True,
            "has_tools": bool(toolsets or shared),
            # With several roles, the episode may make tasks of other kinds.
            "has_stops": not self.uses_own_harness and bool(task.hooks("stop") or has_limits or len(roles) > 1),
            "has_user": has_own_run and not self.uses_own_harness and _may_interact(type(self.env)),
            "is_team": has_own_run or any(each.model or each.sampling for each in roles),
            "roles": {role: self._cast(each) for role, each in self._roles.items()},
        }

    def _cast(self, role: Any) -> Json:
        is_ours = role.harness and len(self._roles) > 1 and not self.uses_own_harness
        sampling = role.sampling.model_dump(exclude_none=True) if role.sampling and not self.uses_own_harness else {}
        if others := sampling.keys() - {"temperature", "top_p", "top_k", "max_tokens"}:
            raise refusal(f"an agent's sampling has {', '.join(sorted(others))}, which our harnesses do not send")
        return {
            "model": role.model,
            "harness": _OUR_HARNESSES[role.harness.id] if is_ours else None,
            "sampling": sampling,
        }

    def describe(self) -> Json:
        return self._traits

    def tasks(self) -> Iterator[Json]:
        runtime = next(iter(self._roles.values())).runtime
        for task in self.env.taskset:
            row = {"id": task.data.id or str(task.data.idx), "row": json.dumps(task.data.model_dump(mode="json"))}
            try:
                yield listed(task, resolve_runtime_config(runtime, task), self.uses_own_harness) | row
            except ValueError as error:
                yield row | {"refused": str(error)}

    def episode(self, ask: Callable[..., Awaitable[Any]]) -> v1_episode.Episode:
        return v1_episode.Episode(self, ask)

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


def _as_docker(runtime: Any) -> Any:
    """No container is started: with this type, verifiers lets a task name an image and a network policy."""
    kept = runtime.model_dump(exclude_defaults=True, include=set(vf.DockerConfig.model_fields) - {"type"})
    return vf.DockerConfig(**kept)


def _may_interact(env: type) -> bool:
    """Whether it may answer an agent, which only `Agent.interaction` allows."""
    with suppress(OSError, TypeError):
        written = env.__mro__[: env.__mro__.index(vf.Env)]
        return any(".interaction(" in inspect.getsource(sys.modules[each.__module__]) for each in written)
    return True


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
        ("score_group", hasattr(kind, "score_group"), "compare the traces in the `finalize` of an `Env`"),
    ):
        if is_ignored:
            raise refusal(f"{kind.__name__}.{name} is from verifiers 0.2, and later releases ignore it; {remedy}")
