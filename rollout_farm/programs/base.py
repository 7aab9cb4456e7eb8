"""The interface of a program: a few lines of Python that run several agents in one rollout."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from pkgutil import resolve_name
from typing import Any, ClassVar, Protocol, Self, TypeVar

from pydantic import SerializeAsAny, ValidationInfo, field_validator, model_validator

from rollout_farm.engines.settings import Sampling
from rollout_farm.harnesses.base import Harness
from rollout_farm.plugins import load_section
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.settings import Settings, config_folder
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Verdict
from rollout_farm.trace.trace import Stop, Trace

T = TypeVar("T")
FollowUp = Callable[[str], Awaitable[str | None]]
"""Takes an agent's last reply, and gives what to say to it next, or None to let it go."""


class Agent(Settings):
    """Who plays a role. It is a field of a program, and so a table in the config."""

    model: str | None = None
    """The agent's model, as a name among `[models]`. By default it is `[model]`."""
    harness: SerializeAsAny[Harness] | None = None
    """The agent's harness, as an id or a table. By default it is the rollout's own, from `[[harnesses]]`."""
    system_prompt: str | None = None
    """The agent gets this system prompt in place of the task's."""
    sampling: Sampling | None = None
    """By default `[model]` samples as `[sampling]` says, and any other model as its harness asks, so set `max_tokens`
    here for those.
    """
    trainable: bool | None = None
    """Whether the agent's traces become samples. By default they do if its model is `[model]`, and no other model can
    be trained.
    """

    @field_validator("harness", mode="before", json_schema_input_type=str | Harness | None)
    @classmethod
    def _load_harness(cls, section: Any, info: ValidationInfo) -> Any:
        if not isinstance(section, str | dict):
            return section
        values = {"id": section} if isinstance(section, str) else section
        return load_section("harnesses", Harness, values, config_folder(info), "harness")  # type: ignore[type-abstract]

    @model_validator(mode="after")
    def _only_the_policy_trains(self) -> Self:
        if self.trainable and self.model is not None:
            raise ValueError(f"only [model] is trained, so an agent of models.{self.model} cannot be trainable")
        return self

    @property
    def trains(self) -> bool:
        return self.model is None and self.trainable is not False


class Player(Protocol):
    """One agent in one attempt, with a trace of its own."""

    @property
    def sandbox(self) -> Sandbox: ...

    @property
    def stop(self) -> Stop | None:
        """How its last run ended: "done", unless it crashed or met a limit."""

    async def solve(self, follow_up: FollowUp | None = None) -> None:
        """Work on the task, as a lone agent would. `follow_up` keeps it talking, before any grading."""

    async def say(self, text: str) -> str:
        """Go on with its conversation until it replies. Past a limit it replies with nothing."""

    async def trace(self) -> Trace:
        """Its trace so far."""

    async def score(self) -> float | None:
        """End its trace, and apply the taskset's rewards and the judges if it is a solver. Gives its reward so far."""

    def reward(self, name: str, value: float, *, weight: float = 1.0, verdict: Verdict | None = None) -> None:
        """Add to its reward."""

    def metric(self, name: str, value: float) -> None:
        """Store a number with its score."""


class Team(Protocol):
    """One attempt, as its program sees it. Agents whose names differ only after a "#" have the same role."""

    task: Task
    lead: Player | None
    """Whose reward stands for the rollout in the summary. By default the first to join."""

    async def solver(
        self,
        name: str,
        agent: Agent,
        *,
        keep_sandbox: bool = False,
        task: Task | None = None,
        sandbox: Player | None = None,
    ) -> Player:
        """An agent with the task's sandbox, set-up, tools and rewards.

        With `keep_sandbox`, a taskset that grades in another sandbox leaves this one open. `task` is one of the same
        taskset that the program has made, in place of the rollout's. With `sandbox` it works in that of another agent.
        """

    async def join(self, name: str, agent: Agent, sandbox: SandboxSpec | Player | None = None) -> Player:
        """An agent that knows only what it is told. It has a sandbox of its own, or shares that of another."""

    async def at_once(self, *work: Coroutine[Any, Any, T]) -> Sequence[T]:
        """Like `asyncio.gather`, but the first failure ends the rest."""


class Program(Settings, ABC):
    """The `[program]` section. A subclass's fields are its config keys, and each `Agent` among them is a role."""

    id: str = ""
    """Which program this is: an installed name, `file.py:Class` or `package.module:Class`."""

    needs_scores: ClassVar[bool] = False
    """Set it where `run` goes by what `Player.score` gives, so that a taskset without rewards is refused."""

    @model_validator(mode="before")
    @classmethod
    def _keep_agents_defaults(cls, values: Any) -> Any:
        """Setting one key of an agent in the config leaves its other keys as the program has them."""
        if not isinstance(values, dict):
            return values
        merged = dict(values)
        for name, field in cls.model_fields.items():
            if isinstance(default := field.default, Agent) and isinstance(values.get(name), dict):
                merged[name] = {key: getattr(default, key) for key in default.model_fields_set} | values[name]
        return merged

    @property
    def agents(self) -> dict[str, Agent]:
        return {name: value for name, value in self if isinstance(value, Agent)}

    @property
    def sandboxes(self) -> int:
        """How many it has open at once, at most, so that the farm can keep room for them."""
        return 1

    @abstractmethod
    async def run(self, team: Team) -> None:
        """Solvers that it has not scored are scored afterwards. An exception fails the rollout."""


def program_of(taskset: Taskset) -> Program | None:
    return resolve_name(taskset.own_program)(taskset=taskset) if taskset.own_program else None
