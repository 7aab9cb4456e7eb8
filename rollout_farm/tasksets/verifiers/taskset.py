"""An installed verifiers environment as a taskset. Its code runs in a bridge, under an interpreter of its own."""

import json
import re
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, PrivateAttr, field_validator

from rollout_farm.errors import ConfigError
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.base import Attempt, Taskset
from rollout_farm.tasksets.hooks import Score, reward, stop
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.tasksets.tools import ToolSource
from rollout_farm.tasksets.verifiers.bridge.messages import Json
from rollout_farm.tasksets.verifiers.connection import BridgeSpec, connect
from rollout_farm.tasksets.verifiers.episode import ClassicEpisode, Episode, V1Episode
from rollout_farm.tasksets.verifiers.translation import task_from
from rollout_farm.trace.messages import Tool
from rollout_farm.trace.trace import Trace

_EPISODE = "verifiers_episode"
_LARGEST_PAGE = 512


class Verifiers(Taskset, ToolSource):
    env: str
    """An installed environment, such as "primeintellect/gsm8k", or a module beside the config."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The arguments of its `load_environment`, or the config of its v1 taskset."""
    python: ConfigPath | None = None
    """The interpreter that has it and verifiers, at the same path on every node. By default our own."""
    split: Literal["train", "eval"] | None = None
    """Which dataset of a `load_environment` environment. By default "train", if it has one."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _description: Json | None = PrivateAttr(None)

    def model_post_init(self, context: Any) -> None:
        self._folder = Path((context or {}).get("folder", self._folder))

    @field_validator("env")
    @classmethod
    def _is_an_id(cls, env: str) -> str:
        if not re.fullmatch(r"([\w.-]+/)?\w[\w-]*(@[\w.+-]+)?", env):
            raise ValueError(f"{env!r} is not an environment's name, such as 'gsm8k' or 'primeintellect/gsm8k'")
        return env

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
            connection.forget(name)

    def _task_from(self, listed: Json) -> Task | Refused:
        try:
            return task_from(listed)
        except ConfigError as error:
            if self.endless:  # It might never come to a task that can run.
                raise
            return Refused(listed["id"], str(error).removeprefix(f"task {listed['id']!r}: "))

    @asynccontextmanager
    async def attend(self, attempt: Attempt) -> AsyncIterator[None]:
        connection = connect(self._bridge_spec())
        episode: Episode
        if self.drives_model:
            chosen = (self.system_prompt or "") if "system_prompt" in self.model_fields_set else None
            episode = ClassicEpisode(connection, attempt, chosen)
        else:
            episode = V1Episode(connection, attempt, self._has("has_user"))
        attempt.state[_EPISODE] = episode
        async with episode.opened():
            yield

    async def conduct(self, attempt: Attempt) -> None:
        await attempt.state[_EPISODE].conduct()

    def tools_of(self, attempt: Attempt) -> Sequence[Tool]:
        episode: Episode = attempt.state[_EPISODE]
        return episode.tools

    async def call_tool(self, attempt: Attempt, name: str, arguments: dict[str, Any]) -> object:
        return await attempt.state[_EPISODE].call_tool(name, arguments)

    @reward(isolated=False)
    async def environment(self, state: dict[str, Any], trace: Trace) -> Score:
        episode: Episode = state[_EPISODE]
        return await episode.score(trace)

    def _bridge_spec(self) -> BridgeSpec:
        environment = json.dumps({"env": self.env, "args": self.args, "split": self.split})
        return BridgeSpec(self.python or Path(sys.executable), self._folder, environment)

    def _has(self, trait: str) -> bool:
        return bool(self._describe().get(trait))

    def _describe(self) -> Json:
        """The first call waits until the environment is loaded."""
        if self._description is None:
            connection = None
            try:
                connection = connect(self._bridge_spec())
                self._description = connection.ask("describe")
            except ConfigError as error:
                if connection:
                    connection.hang_up()
                raise ConfigError(f"the environment {self.env!r}: {error}") from None
        return self._description


@stop(isolated=False)
async def _stop_condition(state: dict[str, Any], trace: Trace) -> bool:
    episode: V1Episode = state[_EPISODE]
    return await episode.should_stop(trace)
