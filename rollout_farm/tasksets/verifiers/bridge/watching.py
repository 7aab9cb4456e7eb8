"""Sees what a `load_environment` environment keeps to itself: errors that it scores as 0, and a halted rollout."""

# mypy: disable-error-code="import-not-found"

import asyncio
import functools
import inspect
import logging
import os
import sys
from collections.abc import Awaitable
from concurrent.futures import BrokenExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import verifiers as vf

from .messages import Fault, causes


@dataclass
class Observed:
    state: Any = None
    """The episode's state from its start, as a rollout that is cancelled returns none."""
    fault: Fault | None = None
    halted: bool = False
    """Whether we have cancelled the rollout."""
    awaits_group: bool = False
    """Whether the rewards of a whole group are left for later."""
    values: dict[tuple[int, int], float] = field(default_factory=dict)
    """What each reward function gave, by the ids of the state and of the function."""


current: ContextVar[Observed] = ContextVar("observed")


def watch() -> None:
    """Wraps methods of verifiers' base classes, for the whole process. Before 0.1.8 there is less to see."""
    logging.getLogger("verifiers").addHandler(_LoggedFailures())
    if hasattr(vf.Rubric, "call_reward_func"):
        vf.Rubric.call_reward_func = functools.partialmethod(_call_older_reward, vf.Rubric.call_reward_func)
        return
    init_state, rollout, call_tool = vf.Environment.init_state, vf.MultiTurnEnv.rollout, vf.ToolEnv.call_tool
    call_reward, call_group_reward = vf.Rubric._call_individual_reward_func, vf.Rubric._call_group_reward_func

    async def watched_init_state(*args: Any, **kwargs: Any) -> Any:
        state = await init_state(*args, **kwargs)
        if (seen := current.get(None)) and seen.state is None:
            seen.state = state
        return state

    async def watched_rollout(env: Any, *args: Any, **kwargs: Any) -> Any:
        # Caught this far in, a halt lets the rollout's callers finish: an EnvGroup notes whose rubric applies.
        return await until_halted(env, rollout(env, *args, **kwargs))

    async def watched_call_tool(*args: Any, **kwargs: Any) -> Any:
        try:
            return await call_tool(*args, **kwargs)
        except Exception as error:
            if is_infra(error):
                _note(Fault.of("environment", error, "a tool"))
            raise

    async def watched_call_reward(rubric: Any, func: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        seen, key = current.get(None) or Observed(), (id(state), id(func))
        if seen.state is not None or key not in seen.values:  # Only a group's states come with their values.
            seen.values[key] = await call_reward(rubric, _watched(func, float), state, *args, **kwargs)
        return seen.values[key]

    async def watched_call_group_reward(rubric: Any, func: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
        if (seen := current.get(None)) and seen.awaits_group:
            return [0.0] * len(states)
        return await call_group_reward(rubric, _watched(func, list), states, *args, **kwargs)

    vf.Environment.init_state = watched_init_state
    vf.MultiTurnEnv.rollout = watched_rollout
    vf.ToolEnv.call_tool = watched_call_tool
    vf.Rubric._call_individual_reward_func = watched_call_reward
    vf.Rubric._call_group_reward_func = watched_call_group_reward


async def _call_older_reward(rubric: Any, call_reward: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    return await call_reward(rubric, _watched(func, float), *args, **kwargs)


def _watched(func: Any, kind: type) -> Any:
    @functools.wraps(func)
    async def watched(**objects: Any) -> Any:
        try:
            result = func(**objects)
            return kind(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            _note(Fault.of("grader", error, f"the reward function {getattr(func, '__name__', func)}"))
            raise

    return watched


def is_infra(error: BaseException) -> bool:
    return any(isinstance(link, getattr(vf, "InfraError", ())) for link in causes(error))


async def until_halted(env: Any, rollout: Awaitable[Any]) -> Any:
    """The state of a rollout, as far as it got."""
    try:
        return await rollout
    except asyncio.CancelledError:
        seen = current.get()
        if not seen.halted or seen.state is None:
            raise
    seen.state.update(is_completed=True, is_truncated=True, stop_condition="limit_reached")
    render = getattr(env, "render_completion", None) or getattr(env, "_render_completion", None)
    if seen.state.get("completion") is None and render:
        # In the older releases, a cancelled rollout skips these.
        await render(seen.state)
        await (getattr(env, "cleanup", None) or env._cleanup)(seen.state)
    return seen.state


class _LoggedFailures(logging.Handler):
    """`MathRubric` and `EnvGroup` tell only the log that they could not score."""

    def emit(self, record: logging.LogRecord) -> None:
        message = str(record.msg)
        if message.startswith(("Math verification failed", "Math verification hit hard", "No environment found")):
            pool_is_broken = isinstance(sys.exc_info()[1], BrokenExecutor)
            _note(Fault("grader", message, ours=pool_is_broken))
            if pool_is_broken:  # It stays broken, so only a new bridge can score again.
                asyncio.get_running_loop().call_later(1, os._exit, 1)


def _note(fault: Fault) -> None:
    if seen := current.get(None):
        seen.fault = seen.fault or fault
