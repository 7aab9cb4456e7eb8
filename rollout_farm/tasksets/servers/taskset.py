"""What the tasksets of all environment servers share: their keys, an episode for each attempt, and its reward."""

import asyncio
import os
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial
from math import fsum, inf
from typing import Any, Literal, TypeVar, cast
from urllib.parse import urlsplit

from pydantic import PositiveFloat, PrivateAttr, field_validator

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.shielding import finish
from rollout_farm.tasksets import hooks
from rollout_farm.tasksets.base import Attempt, Taskset
from rollout_farm.tasksets.servers.connection import GRACE, Connection, Full
from rollout_farm.tasksets.servers.episode import Action, Episode
from rollout_farm.tasksets.task import Task
from rollout_farm.tasksets.tools import ToolSource
from rollout_farm.trace.messages import Message, Tool
from rollout_farm.trace.trace import Trace

T = TypeVar("T")

_WAIT_BEFORE_THE_RUN = 120
_WAIT_FOR_A_CONTROL = 120


class ServerTaskset(Taskset, ToolSource):
    url: str
    """The server's address, as seen from every node."""
    api_key_env: str | None = None
    """This environment variable holds the server's key, on every node. The key is sent as `X-API-Key` to OpenReward,
    and as a bearer token to the others.
    """
    step_rewards: Literal["sum", "last"] = "sum"
    """The rollout's reward is the sum of its steps' rewards, or the last one that was given."""
    request_timeout: PositiveFloat = 600
    """The server may take this many seconds for one answer, in place of `limits.tool_timeout` and
    `limits.reward_timeout`.
    """
    capacity_timeout: PositiveFloat = 1500
    """A rollout waits this many seconds for a server that is full, or still starting a session. Keep it under
    `limits.setup_timeout`.
    """

    _known: dict[str, Any] = PrivateAttr(default_factory=dict)
    _last_graded: tuple[Task, list[tuple[Action, str]]] | None = PrivateAttr(None)
    """The latest episode of this process that took an action and was graded."""

    @field_validator("url")
    @classmethod
    def _plain_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in url or parts.query or parts.fragment:
            raise ValueError("it is stored with the run, so it takes no password or query; see api_key_env")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"{url!r} is not a URL such as 'http://127.0.0.1:8000'")
        return url.rstrip("/")

    @abstractmethod
    def episode(self, server: Connection, task: Task) -> Episode: ...

    def why_not_replayable(self, task: Task) -> str:
        return "its environment lives on a server"

    def key_header(self, key: str) -> Mapping[str, str]:
        return {"authorization": f"Bearer {key}"}

    def secrets(self) -> Mapping[str, str]:
        """What the environment is given besides the key, by name."""
        return {}

    def ask_once(self, topic: str, question: Callable[[Connection], Awaitable[T]]) -> T:
        """Ask the server from `tasks`. The answer is kept, so every pass has the same tasks."""

        async def ask() -> T:
            async with self._connection(_WAIT_BEFORE_THE_RUN) as server:
                return await question(server)

        if topic not in self._known:
            try:
                with ThreadPoolExecutor(1) as pool:  # This thread may be running a loop already.
                    self._known[topic] = pool.submit(asyncio.run, ask()).result()
            except Failure as failure:
                raise ConfigError(failure.message) from failure
        return cast(T, self._known[topic])

    @asynccontextmanager
    async def attend(self, attempt: Attempt) -> AsyncIterator[None]:
        async with self._connection(inf, attempt.outage_timeout, attempt.waiting) as server:
            episode = attempt.state["episode"] = self.episode(server, attempt.task)
            episode.control = partial(self._control, attempt.waiting)

            async def end() -> None:
                if trouble := await episode.end():
                    attempt.logs["clean_up"] = trouble

            try:
                attempt.task = _prompted(attempt.task, await episode.open())
                server.has_session = True
                yield
            finally:
                await finish(end())

    def tools_of(self, attempt: Attempt) -> Sequence[Tool]:
        return episode_of(attempt).tools

    async def call_tool(self, attempt: Attempt, name: str, arguments: dict[str, Any]) -> object:
        episode = episode_of(attempt)
        step = await episode.take(lambda each: each.call(name, arguments))
        if step.finished:
            attempt.halt()
            await asyncio.sleep(GRACE)  # Until we are cancelled: given the result, the harness would call the model.
        return list(step.content) or ""

    @hooks.reward(isolated=False, timeout=inf)
    async def environment(self, attempt: Attempt, trace: Trace) -> hooks.Score:
        episode = episode_of(attempt)
        await episode.grade(trace)
        if episode.taken:
            self._last_graded = attempt.task, episode.taken
        rewards = episode.rewards
        metrics = episode.metrics | {"steps": episode.steps, "finished": episode.last.finished}
        log = f"Rewards: {rewards}\n{episode.last.text}"
        return hooks.Score(fsum(rewards if self.step_rewards == "sum" else rewards[-1:]), metrics, log.strip())

    async def _control(self, waiting: Callable[[], AbstractContextManager[object]]) -> Failure | None:
        """Play a good episode again. If it takes another course, as in a random game, that shows nothing."""
        if self._last_graded is None:
            return None
        task, taken = self._last_graded
        async with self._connection(_WAIT_FOR_A_CONTROL) as server:
            episode = self.episode(server, task)
            try:
                with waiting():
                    await episode.open()
                    for action, text in taken:
                        if (await episode.record(action)).text != text:
                            break
            except Failure as failure:
                return None if isinstance(failure, Full) else failure
            finally:
                await finish(episode.end())
        return None

    def _connection(
        self,
        at_most: float,
        outage_timeout: float = 0,
        waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Connection:
        keys = [] if self.api_key_env is None else [secret(self.api_key_env, "api_key_env")]
        return Connection(
            self.url,
            headers=self.key_header(keys[0]) if keys else {},
            secrets=[*keys, *self.secrets().values()],
            request_timeout=self.request_timeout,
            capacity_timeout=min(self.capacity_timeout, at_most),
            outage_timeout=outage_timeout,
            waiting=waiting,
        )


def episode_of(attempt: Attempt) -> Episode:
    if not isinstance(episode := attempt.state.get("episode"), Episode):
        raise Failure("environment", "its reward needs the live episode, which has ended", retry=False)
    return episode


def secret(variable: str, key: str) -> str:
    # The message leaves out the variable's name, in case that is the secret itself.
    if not (value := os.environ.get(variable, "").strip()):
        raise ConfigError(f"the environment variable that {key} names is not set (it takes a name, not a value)")
    return value


def _prompted(task: Task, messages: Sequence[Message]) -> Task:
    """An opening system message becomes the task's system prompt, which one in the config replaces."""
    if len(messages) > 1 and messages[0].role == "system" and not messages[0].images:
        return task.model_copy(update={"prompt": tuple(messages[1:]), "system_prompt": messages[0].text})
    return task.model_copy(update={"prompt": tuple(messages)})
