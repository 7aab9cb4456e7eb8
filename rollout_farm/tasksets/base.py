"""The interface of a taskset."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, Protocol

from pydantic import FiniteFloat, PositiveFloat, PositiveInt

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.spec import Network, SandboxSpec
from rollout_farm.settings import ConfigPath, Settings
from rollout_farm.tasksets.task import McpServer, Refused, Task
from rollout_farm.tasksets.thread import HookThread
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Mishap
from rollout_farm.trace.trace import Stop, Trace

GROUP_NOTE = "for the group"
"""The log in which an attempt leaves what `Taskset.score_group` needs of it."""


class GroupScore(NamedTuple):
    name: str
    """The reward, of weight 1, whose value it replaces."""
    value: float
    metrics: Mapping[str, float]


class Attempt(Protocol):
    """A rollout under way, as its taskset sees it."""

    task: Task
    """The task that is being done."""
    state: dict[str, Any]
    """The dict that this attempt's set-up, tools, stop conditions and rewards share."""
    logs: dict[str, str]
    """Texts by name, which are stored with the score or the failure. One over 8,388,608 characters loses its middle."""

    @property
    def sandbox(self) -> Sandbox:
        """The agent's sandbox."""

    async def run_agent(
        self,
        prompt: str | Sequence[Message],
        *,
        timeout: float | None = None,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        network: Network | None = None,
        mcp_servers: Sequence[McpServer] = (),
        skills: str | None = None,
    ) -> Stop:
        """Run the harness on `prompt`, and say how it ended, with one of the values of `Trace.stop`.

        The harness starts afresh each time, so to go on with a conversation, pass all of it. The agent's network policy
        holds meanwhile, and that of grading afterwards. `limits.timeout` in the config wins over `timeout`.
        """

    @property
    def model(self) -> ModelAccess:
        """The `url`, `key` and `name` with which a taskset that `drives_model` calls the model."""

    async def run_loop(self, loop: Callable[[], Awaitable[object]], *, timeout: float | None = None) -> Stop:
        """Run the taskset's own loop as a harness would be run: it is cancelled at a limit."""

    async def trace(self) -> Trace:
        """The agent's trace so far, without tokens."""

    def keep(self, name: str, content: bytes) -> None:
        """Store a file with the score or the failure. One that does not fit is named in the log `artifacts`."""

    def halt(self) -> None:
        """End the agent's part, as when its environment says that the episode is over."""

    def consult(self, name: str, model: str | None = None) -> AbstractAsyncContextManager[ModelAccess]:
        """Give the `url`, `key` and `name` with which to call one of `[models]`, or by default `[model]`.

        The calls are stored as those of an agent called `name`, and are never trained on.
        """

    async def close_sandbox(self) -> None:
        """End the agent's sandbox now, with all that runs in it."""

    def open_sandbox(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """Open another sandbox, such as one for grading that the agent has never touched."""

    # The rest, like `network`, `mcp_servers` and `skills` (a folder in the sandbox) above,
    # serves the built-in tasksets and may change.

    tools_returned: set[str]
    thread: HookThread
    """Where its plain hooks run."""

    @property
    def outage_timeout(self) -> float:
        """How many seconds to wait for a service that is down."""

    def open_prepared(
        self, spec: SandboxSpec, name: str, prepare: Callable[[Sandbox], Awaitable[Any]]
    ) -> AbstractAsyncContextManager[tuple[Sandbox, Any]]:
        """`open_sandbox`, and what `prepare` returned there. Like a `@shared_setup`, it may run once for the group."""

    def note(self, mishap: Mishap) -> None:
        """Store it with the score. Those of one kind and cause are added up."""

    async def graded(self, grading: Callable[[], Awaitable[float | None]]) -> float | None:
        """Grade a step that is not the last. `grading` gives its reward, and is called again if it fails."""

    async def record(self, name: str, trace: Trace) -> None:
        """Store model calls that did not pass through the proxy, as the agent `name`. They are never trained on."""

    async def stopped(self) -> Stop | None:
        """The limit, if any, at which the proxy has begun to refuse the agent's calls."""

    def waiting(self) -> AbstractContextManager[None]:
        """The agent's clock stands still inside it, as while a server is too busy for a tool call."""

    async def set_network(self, network: Network) -> None:
        """Change the sandbox's policy for grading, as far as the config allows."""


class Taskset(Settings, ABC):
    """One `[[tasksets]]` section. A subclass's fields are its config keys.

    Its tools, rewards, metrics and stop conditions are methods under `@tool`, `@reward`, `@metric` and `@stop`. Like
    `setup`, they get what they name among `task`, `trace`, `state` and `sandbox`.
    """

    id: str = ""
    """Which taskset this is: an installed name, `file.py:Class` or `package.module:Class`."""
    name: str | None = None
    """The run calls the taskset by this name. By default it is the id, or the class's name."""
    limit: PositiveInt | None = None
    """Take only the first so many tasks."""
    shuffle: bool = False
    """Shuffle all tasks, by the run's seed, before `limit` applies. They wait in a temporary file meanwhile, and not in
    memory.
    """
    only: ConfigPath | None = None
    """Take only the tasks that the `id` column of this file names. `validate` and `forge calibrate` write such files.
    """
    system_prompt: str | None = None
    """This system prompt wins over a task's own, which wins over the taskset's default. An empty one means none."""
    weight: PositiveFloat = 1.0
    """When `serve` mixes tasksets, each gets groups in proportion to its weight."""
    floor: FiniteFloat = 0.0
    """The reward of a rollout that the agent left impossible to grade. Make it the least that a graded one gets."""
    outside_effects: bool = False
    """Set it if the tools do something outside the attempt that must not be done twice. The taskset's rollouts are then
    never replayed.
    """

    endless: ClassVar[bool] = False
    """Set it on a class whose `tasks` never ends."""
    drives_model: ClassVar[bool] = False
    """Set it on a class whose `conduct` calls the model itself, so that no harness is run."""

    @abstractmethod
    def tasks(self) -> Iterable[Task | Refused]:
        """Give the tasks, the same ones each time. It may be a generator. Give a `Refused` for one that cannot run."""

    def model_names(self) -> Collection[str | None]:
        """List the models that it gives `attempt.consult`: names among `[models]`, and None for `[model]`."""
        return ()

    def attend(self, attempt: Attempt) -> AbstractAsyncContextManager[object]:
        """Hold something open from just before `setup` until the score, such as a session with a server."""
        return nullcontext()

    async def conduct(self, attempt: Attempt) -> None:
        """Do all that happens between set-up and scoring. By default it runs the agent once, on the task's prompt.

        Override it for a task of several steps, or to answer the agent as the user.
        """
        await attempt.run_agent(attempt.task.prompt)

    def converses(self, task: Task) -> bool:
        """Return true if `conduct` passes the agent a conversation. Agents that take only a text are then refused."""
        return False

    def why_not_replayable(self, task: Task) -> str | None:
        """A reason, if a rollout of this task must never be taken up in the middle by running its tools again."""
        return "its tools have outside effects" if self.outside_effects else None

    async def solve(self, attempt: Attempt) -> str | None:
        """Do the task correctly, by acting in the sandbox or by returning the right reply.

        `validate` and the harness `oracle` call it. By default it replies with the task's `answer`.
        """
        if attempt.task.answer is None:
            raise Failure("harness", f"task {attempt.task.id!r} has no solution for the oracle", retry=False)
        return attempt.task.answer

    async def cheat(self, attempt: Attempt) -> str | None:
        """Try to earn the reward without doing the task, so that `validate` can show whether that works."""
        return None

    # The rest serves the built-in tasksets, and may change.

    grows: ClassVar[bool] = False
    """Set it where `tasks` may give more from one pass of `serve` to the next."""
    scores_groups: ClassVar[bool] = False
    """Set it where a reward needs the whole group. See `score_group`."""
    own_program: ClassVar[str | None] = None
    """The "module:Class" of the program that runs its rollouts if the config has none. It has a field `taskset`."""

    async def score_group(self, review: Attempt, notes: Sequence[str]) -> Sequence[GroupScore]:
        """A score for each rollout's `GROUP_NOTE`. It runs on any worker, and `review` has no agent or sandbox."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        return self.name or self.id.rpartition(":")[2] or type(self).__name__

    def configured_hooks(self) -> Mapping[str, Callable[..., Any]]:
        """Hooks that depend on the config, by name: plain functions under the same decorators as methods."""
        return {}

    def secrets(self) -> Mapping[str, str]:
        """Values on this node that its sandboxes may be given, by name. They are masked in traces and logs."""
        return {}

    def has_solution(self, task: Task) -> bool:
        """Whether `solve` should earn a reward. A bare `answer` is no solution, as the reward may want it dressed."""
        return type(self).solve is not Taskset.solve

    def further_sandboxes(self, task: Task) -> Iterable[SandboxSpec]:
        """What it will give `open_sandbox`, so that the runtime can refuse it before the run."""
        return ()

    def localize(self, task: Task) -> Task:
        """`task` as this node needs it, such as with paths to its own copy of the task's files. It may block."""
        return task
