"""An installed verifiers environment as a taskset. Its code runs in a bridge, under an interpreter of its own."""

import json
import re
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, Self, cast

from pydantic import Field, JsonValue, PrivateAttr, field_validator, model_validator

from rollout_farm.errors import ConfigError
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.base import Attempt, GroupScore, Taskset
from rollout_farm.tasksets.hooks import Score, reward, stop
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.tasksets.tools import ToolSource
from rollout_farm.tasksets.verifiers.bridge.messages import Json
from rollout_farm.tasksets.verifiers.connection import BridgeSpec, connect
from rollout_farm.tasksets.verifiers.episode import REWARD, ClassicEpisode
from rollout_farm.tasksets.verifiers.install import interpreter_for
from rollout_farm.tasksets.verifiers.seats import Seat, V1Episode
from rollout_farm.tasksets.verifiers.translation import Row, task_from
from rollout_farm.trace.messages import Tool
from rollout_farm.trace.trace import Trace

_PART = "verifiers"
"""In an attempt's state: its `ClassicEpisode`, or its `Seat` in a v1 episode."""
_LARGEST_PAGE = 512
_seating: ContextVar[tuple[V1Episode, int]] = ContextVar("seating")


class Verifiers(Taskset, ToolSource):
    env: str
    """The environment's module, in its package or beside the config. An owner and an "@version" are ignored, so
    "primeintellect/gsm8k" is "gsm8k". That is also the taskset's default `name`.
    """
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """These are the arguments of its `load_environment`, or the config of its v1 taskset. Relative paths start at the
    config's folder.
    """
    env_config: dict[str, JsonValue] = Field(default_factory=dict)
    """This is the rest of a v1 config's `[env]`: the `id` of an `Env`, its own keys, and those of its agents, as in `{
    id = "best-of-n", n = 4 }` or `{ agent.harness.id = "compact" }`.
    """
    models: dict[str, str] = Field(default_factory=dict)
    """For each role of a v1 `Env`, this names the one of `[models]` that plays it. The other roles are played by
    `[model]`.
    """
    package: tuple[str, ...] = ()
    """The environment's interpreter is made from this: "./folder", "hub:owner/name@version", any requirement of pip's,
    or a list of those.
    """
    python: ConfigPath | None = None
    """In place of `package`, use this interpreter, which has the environment and verifiers and is at the same path on
    every node. By default it is ours.
    """
    split: Literal["train", "eval"] | None = None
    """Take this dataset of a `load_environment` environment, by default "train" if it has one. It is the same under
    every command, so set "eval" to compare with `vf-eval`.
    """

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _python: Path | None = PrivateAttr(None)
    _description: Json | None = PrivateAttr(None)

    def model_post_init(self, context: Any) -> None:
        self._folder = Path((context or {}).get("folder", self._folder))

    @field_validator("env")
    @classmethod
    def _is_an_id(cls, env: str) -> str:
        if not re.fullmatch(r"([\w.-]+/)?\w[\w-]*(@[\w.+-]+)?", env):
            raise ValueError(f"{env!r} is not an environment's name, such as 'gsm8k' or 'primeintellect/gsm8k'")
        return env

    @field_validator("package", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_interpreter(self) -> Self:
        if self.package and self.python:
            raise ValueError("give `package` or `python`, not both")
        for each in self.package:
            if each.startswith("-") or not re.fullmatch(r"(?!hub:).+|hub:[\w.-]+/[\w-]+(@[\w.+-]+)?", each):
                raise ValueError(f"the package {each!r} is no requirement, './folder' or 'hub:owner/name'")
        if "taskset" in self.env_config:
            raise ValueError("the taskset's own keys go in `args`, not in `env_config`")
        return self

    @property
    def label(self) -> str:
        return self.name or self.env.rpartition("/")[2].partition("@")[0]

    @property
    def endless(self) -> bool:  # type: ignore[override]
        return self._has("endless")

    @property
    def drives_model(self) -> bool:  # type: ignore[override]
        return self._has("drives_model")

    def why_not_replayable(self, task: Task) -> str:
        return "its environment is run by verifiers, whose tools may have outside effects"

    @property
    def scores_groups(self) -> bool:  # type: ignore[override]
        return self._has("scores_groups")

    @property
    def own_program(self) -> str | None:  # type: ignore[override]
        return "rollout_farm.programs.verifiers:VerifiersEnv" if self._has("is_team") or self.models else None

    @property
    def roles(self) -> Json:
        return dict(self._describe()["roles"])

    def model_names(self) -> Collection[str | None]:
        return set(self.models.values())

    def offers_tools(self) -> bool:
        return self._has("has_tools")

    def converses(self, task: Task) -> bool:
        return self._has("has_user")

    def configured_hooks(self) -> Mapping[str, Callable[..., Any]]:
        return {"stop_condition": _stop_condition} if self._has("has_stops") else {}

    def tasks(self) -> Iterator[Task | Refused]:
        self._describe()
        connection, name, count = connect(self._bridge_spec()), secrets.token_hex(8), 8
        try:
            while page := connection.ask("list", name=name, count=count):
                yield from map(self._task_from, page)
                count = min(2 * count, _LARGEST_PAGE)
        finally:
            connection.tell("close", name=name)

    def _task_from(self, listed: Json) -> Task | Refused:
        try:
            return task_from(listed)
        except ConfigError as error:
            if self.endless:  # It might never come to a task that can run.
                raise
            return Refused(listed["id"], str(error).removeprefix(f"task {listed['id']!r}: "))

    @asynccontextmanager
    async def attend(self, attempt: Attempt) -> AsyncIterator[None]:
        if seated := _seating.get(None):
            episode, place = seated
            seat = attempt.state[_PART] = Seat(episode, place, attempt, alone=False)
            try:
                await seat.begin()
                yield
            finally:
                episode.leave(place)
        elif self._has("is_v1"):
            async with self._v1_episode(attempt.task, attempt) as episode:
                if await episode.call("arrival") is None:
                    await episode.call("result")  # It raises what went wrong.
                seat = attempt.state[_PART] = Seat(episode, 0, attempt, alone=True)
                await seat.begin()
                yield
        else:
            classic = attempt.state[_PART] = ClassicEpisode(connect(self._bridge_spec()), attempt)
            async with classic.opened():
                await classic.begin((self.system_prompt or "") if "system_prompt" in self.model_fields_set else None)
                yield

    def team_episode(self, task: Task) -> AbstractAsyncContextManager[V1Episode]:
        return self._v1_episode(task, None)

    @contextmanager
    def seating(self, episode: V1Episode, place: int) -> Iterator[None]:
        """An attempt that is set up inside it takes this place, and begins no episode of its own."""
        token = _seating.set((episode, place))
        try:
            yield
        finally:
            _seating.reset(token)

    @asynccontextmanager
    async def _v1_episode(self, task: Task, attempt: Attempt | None) -> AsyncIterator[V1Episode]:
        episode = V1Episode(connect(self._bridge_spec()), attempt, self.drives_model)
        async with episode.opened():
            with episode.at_work():
                await episode.call("begin", row=cast(Row, task).row, alone=attempt is not None)
            yield episode

    async def conduct(self, attempt: Attempt) -> None:
        await attempt.state[_PART].conduct()

    def tools_of(self, attempt: Attempt) -> Sequence[Tool]:
        part: ClassicEpisode | Seat = attempt.state[_PART]
        return part.tools

    async def call_tool(self, attempt: Attempt, name: str, arguments: dict[str, Any]) -> object:
        return await attempt.state[_PART].call_tool(name, arguments)

    @reward(isolated=False)
    async def environment(self, state: dict[str, Any], trace: Trace) -> Score:
        score: Score = await state[_PART].score(trace)
        state[REWARD] = score.value
        return score

    async def score_group(self, review: Attempt, notes: Sequence[str]) -> Sequence[GroupScore]:
        episode = ClassicEpisode(connect(self._bridge_spec()), review)
        async with episode.opened():
            return await episode.score_group(notes)

    def _bridge_spec(self) -> BridgeSpec:
        if self._python is None:
            module = self.env.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()
            made = interpreter_for(self.package, module, self._folder) if self.package else None
            self._python = made or self.python or Path(sys.executable)
        environment = {"env": self.env, "args": self.args, "env_config": self.env_config, "split": self.split}
        return BridgeSpec(self._python, self._folder, json.dumps(environment))

    def _check_roles(self, roles: Json) -> None:
        for role in sorted(self.models.keys() - roles.keys()):
            raise ConfigError(f"`models` names the agent {role!r}, and it has {', '.join(roles) or 'none by name'}")
        for role, each in roles.items():
            if each["model"] and role not in self.models:
                raise ConfigError(
                    f"its agent {role!r} is played by {each['model']}; add a [models.NAME] section for that, and "
                    f'give the taskset models = {{ {role} = "NAME" }}'
                )

    def _has(self, trait: str) -> bool:
        return bool(self._describe().get(trait))

    def _describe(self) -> Json:
        """The first call waits until the environment is loaded."""
        if self._description is None:
            connection = None
            try:
                connection = connect(self._bridge_spec())
                description = connection.ask("describe")
                self._check_roles(description.get("roles", {}))
                self._description = description
            except ConfigError as error:
                if connection:
                    connection.hang_up()
                raise ConfigError(f"the environment {self.env!r}: {error}") from None
        return self._description


@stop(isolated=False)
async def _stop_condition(state: dict[str, Any], trace: Trace) -> bool:
    seat: Seat = state[_PART]
    return await seat.should_stop(trace)
