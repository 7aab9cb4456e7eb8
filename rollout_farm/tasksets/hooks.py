"""The decorators that give a taskset's methods their roles, and the finding of those methods.

Users' code raises ordinary exceptions. Whoever calls a hook assigns the blame.
"""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import dropwhile
from math import isfinite
from typing import Any, Literal, TypeVar, overload

from rollout_farm.errors import ConfigError, Failure, describe
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.tasksets.base import Attempt, Taskset
from rollout_farm.tasksets.thread import Overdue
from rollout_farm.tasksets.toolbox import FunctionTool, FunctionToolbox
from rollout_farm.tasksets.tools import Toolbox, ToolSource
from rollout_farm.trace.trace import Trace

Kind = Literal["reward", "metric", "stop", "tool", "setup", "shared_setup"]
Function = TypeVar("Function", bound=Callable[..., Any])

_ROLE = "__rollout_farm_role__"
_INJECTED = ("task", "trace", "state", "sandbox", "attempt")

exception_reporter: ContextVar[Callable[[BaseException], None] | None] = ContextVar("exception_reporter", default=None)
"""`try` sets it, to show an exception in the user's code before it is turned into a tool result or a failure."""


def report_exception(error: BaseException) -> None:
    if reporter := exception_reporter.get():
        reporter(error)


@dataclass(frozen=True, slots=True)
class Score:
    """What a reward returns when it has more to say than a number."""

    value: float
    """The reward, before its weight is applied."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Numbers that are stored beside the reward, and do not count towards it."""
    log: str = ""
    """Text that is stored with the score, such as the output of the tests."""
    turns: Mapping[int, float] = field(default_factory=dict)
    """Rewards for single turns, counted from 1 as in `trace.replies`. Each is added to the advantage of its turn."""


@dataclass(frozen=True, slots=True)
class Role:
    kind: Kind
    weight: float = 1.0
    isolated: bool = False
    timeout: float | None = None


def _assign(function: Any, role: Role) -> Any:
    def decorate(function: Function) -> Function:
        if not callable(function):
            raise TypeError(f"@{role.kind} takes its options by name, not as {function!r}")
        setattr(function, _ROLE, role)
        return function

    return decorate if function is None else decorate(function)


@overload
def reward(function: Function, /) -> Function: ...
@overload
def reward(
    *, weight: float = 1.0, isolated: bool = True, timeout: float | None = None
) -> Callable[[Function], Function]: ...
def reward(function: Any = None, /, *, weight: float = 1.0, isolated: bool = True, timeout: float | None = None) -> Any:
    """Marks a method that scores a finished rollout, with a number, a bool or a `Score`.

    A rollout's reward is the sum of all these, each times its `weight`. The method runs in a separate process, which is
    killed after `timeout` seconds, or else after `limits.reward_timeout`. With `isolated=False` it runs beside other
    rollouts in the worker itself, and then it must never block.
    """
    if not isfinite(weight):
        raise ValueError(f"a reward's weight must be finite, not {weight}")
    return _assign(function, Role("reward", weight, isolated, timeout))


@overload
def metric(function: Function, /) -> Function: ...
@overload
def metric(*, isolated: bool = True) -> Callable[[Function], Function]: ...
def metric(function: Any = None, /, *, isolated: bool = True) -> Any:
    """Marks a method that returns a number, or a dict of numbers, which is stored but is no part of the reward."""
    return _assign(function, Role("metric", isolated=isolated))


@overload
def stop(function: Function, /) -> Function: ...
@overload
def stop(*, isolated: bool = True) -> Callable[[Function], Function]: ...
def stop(function: Any = None, /, *, isolated: bool = True) -> Any:
    """Marks a method that is asked between turns. If it returns true, the agent is stopped and the rollout scored."""
    return _assign(function, Role("stop", isolated=isolated))


def tool(function: Function, /) -> Function:
    """Marks a method that the model may call.

    The model is told its name, its docstring, and its arguments other than `task`, `state`, `sandbox` and `attempt`.
    It may return text, anything that JSON can hold, an `Image`, or a list of texts and images.
    """
    _assign(function, Role("tool"))
    return function


def shared_setup(function: Function, /) -> Function:
    """Marks a method that prepares the sandbox's files in the same way for every rollout of a task, before `setup`.

    It may run only once for a group, whose members then get copies of the sandbox and of `state`.
    """
    _assign(function, Role("shared_setup"))
    return function


def role_of(function: object) -> Role | None:
    if not (callable(function) or isinstance(function, classmethod)):
        return None
    role = getattr(function, _ROLE, None) or getattr(getattr(function, "__func__", None), _ROLE, None)
    return role if isinstance(role, Role) else None


class Hook:
    """One function in its role. `wants` is what it named of the things that we pass."""

    def __init__(self, owner: str, name: str, function: Callable[..., Any], role: Role) -> None:
        self.name = name
        self.function = function
        self.role = role
        self.title = f"{role.kind} {owner}.{name}" if "setup" not in role.kind else f"{owner}.{name}"
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function))
        parameters = inspect.signature(function).parameters
        self.wants = tuple(name for name in parameters if name in _INJECTED)
        for parameter in parameters.values():
            self._check(parameter)
        if role.kind == "shared_setup" and "sandbox" not in self.wants:
            raise ConfigError(f"{self.title}: @shared_setup is for a method that takes `sandbox`")

    def _check(self, parameter: inspect.Parameter) -> None:
        kind, name = self.role.kind, parameter.name
        withheld = "trace" if kind in ("tool", "setup") else "attempt" if self.role.isolated else None
        offered = [known for known in _INJECTED if known != withheld]
        if kind == "shared_setup" and name in ("trace", "attempt"):
            raise ConfigError(f"{self.title}: it serves a whole group, so it has no {name!r}; use that in `setup`")
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"{self.title}: arguments are passed by name, so {parameter} cannot be filled")
        if name == withheld == "attempt":
            raise ConfigError(f"{self.title}: 'attempt' needs @{kind}(isolated=False)")
        if name == withheld or (name not in offered and kind != "tool" and parameter.default is parameter.empty):
            raise ConfigError(f"{self.title}: nothing can be passed as {name!r}; it may take {', '.join(offered)}")
        if name == "sandbox" and not self.is_async:
            raise ConfigError(f"{self.title}: a sandbox's methods are awaited, so make it `async def`")

    def arguments(self, attempt: Attempt, trace: Trace | None = None) -> dict[str, Any]:
        given = {"attempt": attempt, "trace": trace}
        return {name: given[name] if name in given else getattr(attempt, name) for name in self.wants}

    async def call(self, attempt: Attempt, arguments: Mapping[str, Any], timeout: float | None = None) -> Any:
        """Call it in this process. Raises Overdue after `timeout`, and otherwise whatever it raises."""
        threaded, function = self._needs_thread(attempt), partial(self.function, **arguments)
        async with attempt.thread.lock if threaded else nullcontext():
            deadline = asyncio.timeout(timeout if timeout is None or isfinite(timeout) else None)
            try:
                async with deadline:
                    result = await attempt.thread.run(function) if threaded else function()
                    return await result if inspect.isawaitable(result) else result
            except (Exception, SystemExit) as error:
                if deadline.expired() and not (self.role.kind == "tool" and isinstance(error, Failure)):
                    raise Overdue(f"did not finish in {timeout:g} s") from error
                report_exception(error)
                raise

    def _needs_thread(self, attempt: Attempt) -> bool:
        """A plain set-up or tool may block. Any other plain hook follows them there, if it can see what they made."""
        if self.is_async:
            return False
        sees_state = "state" in self.wants or "attempt" in self.wants
        return self.role.kind in ("setup", "tool") or (sees_state and attempt.thread.started)


class Hooks:
    """All of a taskset's hooks, base classes' first. An override keeps the role of the method that it replaces."""

    def __init__(self, taskset: Taskset) -> None:
        roles: dict[str, Role] = {}
        for cls in reversed(type(taskset).__mro__):
            roles |= {name: role for name, value in vars(cls).items() if (role := role_of(value))}
        functions: dict[str, Any] = {name: getattr(taskset, name, None) for name in (*roles, "setup")}
        for name, function in taskset.configured_hooks().items():
            if (role := role_of(function)) is None:
                raise ConfigError(f"{taskset.label}.{name} needs one of @reward, @metric, @stop and @tool")
            functions[name], roles[name] = function, role
        roles.setdefault("setup", Role("setup"))
        roles = {name: role for name, role in roles.items() if callable(functions[name])}
        # Only an override's own author can say that it may be shared, and the set-ups after it may build on it.
        shared = [name for name, role in roles.items() if role.kind == "shared_setup"]
        roles |= dict.fromkeys(dropwhile(lambda name: role_of(functions[name]), shared), Role("setup"))
        self.named = {name: Hook(taskset.label, name, functions[name], role) for name, role in roles.items()}
        self._tools = [FunctionTool(hook) for hook in self.of("tool")]
        self._source = taskset if isinstance(taskset, ToolSource) else None
        self.has_stops = bool(self.of("stop"))
        self.has_rewards = bool(self.of("reward"))
        self.needs_sandbox = any("sandbox" in hook.wants for hook in self.named.values())

    @cached_property
    def has_tools(self) -> bool:
        return bool(self._tools or (self._source and self._source.offers_tools()))

    def of(self, kind: Kind) -> list[Hook]:
        return [hook for hook in self.named.values() if hook.role.kind == kind]

    async def setup(self, attempt: Attempt) -> None:
        for hook in self.of("setup"):
            await _set_up(hook, attempt, hook.arguments(attempt))

    async def shared_setup(self, attempt: Attempt, sandbox: Sandbox) -> dict[str, Any]:
        """Returns what they put in `state`."""
        state: dict[str, Any] = {}
        given = {"task": attempt.task, "state": state, "sandbox": sandbox}
        for hook in self.of("shared_setup"):
            await _set_up(hook, attempt, {name: given[name] for name in hook.wants})
        return state

    def toolbox(
        self,
        attempt: Attempt,
        timeout: float | None = 600,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Toolbox:
        """`around` is entered for each call."""
        return FunctionToolbox(self._tools, attempt, timeout, self._source, around)


async def _set_up(hook: Hook, attempt: Attempt, arguments: Mapping[str, Any]) -> None:
    try:
        await hook.call(attempt, arguments)
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        raise Failure("setup", f"{hook.title} raised {describe(error)}") from error
