"""A NeMo Gym resources server with its rows. We stand in for its agent and model servers."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from rollout_farm.dialects.responses import Responses
from rollout_farm.errors import ApiError, ConfigError, Failure
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.rows import Row, RowTaskset
from rollout_farm.tasksets.servers.connection import Connection
from rollout_farm.tasksets.servers.episode import Episode, Step, final_reply
from rollout_farm.tasksets.servers.nemo_response import agent_messages, response, was_cut
from rollout_farm.tasksets.servers.restarts import RestartDetector
from rollout_farm.tasksets.servers.taskset import ServerTaskset, episode_of
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.trace.messages import Message, Tool, ToolCall
from rollout_farm.trace.trace import Trace

_PARAMS = "responses_create_params"
_OWN_ROUTES = ("verify", "seed_session", "close_session", "aggregate_metrics", "mcp", ".", "..")
# Servers that open a session with one of these need an agent server made for them.
_FOR_OTHER_AGENTS = ("obs", "sandbox_access", "sandbox_handle")
# Any other status from a tool is no mistake of the model's. With 404, the row declares a tool that is only verified.
_FOR_THE_MODEL = (400, 404, 405, 409, 413, 422)


class NemoTask(Task):
    """`info` is the row."""

    tools: tuple[Tool, ...]
    stepwise: bool


class _Verified(Struct):
    reward: float
    reward_components: dict[str, float] | None = None
    mask_sample: bool = False
    instance_config: Any = None
    failure_kind: str | None = None
    failure_reason: str | None = None
    failure_class: str | None = msgspec.field(default=None, name="_ng_failure_class")
    """NeMo Gym sets such a rollout aside unscored, and some servers say it in no other way."""


class _Observed(Struct):
    observation: str | None = None
    reward: float | None = None
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] = {}


class _ToolOutput(Struct):
    output: str


class NemoGym(ServerTaskset, RowTaskset):
    def tasks(self) -> Iterator[Task | Refused]:
        stepwise = self.ask_once("kind", _is_stepwise)
        for index, row in enumerate(self.rows((_PARAMS,))):
            try:
                prompt, tools = _read(row)
                if not stepwise and (taken := [tool.name for tool in tools if tool.name in _OWN_ROUTES]):
                    raise row.error(f"the tool {taken[0]!r} would give the model a route of the server's own")
            except ConfigError as error:
                yield Refused(f"row-{index}", str(error))
            else:
                yield NemoTask(id=f"row-{index}", prompt=prompt, info=row.values, tools=tools, stepwise=stepwise)

    def offers_tools(self) -> bool:
        for row in self.rows((_PARAMS,)):
            with suppress(ConfigError):
                if _read(row)[1]:
                    return True
        return False

    def converses(self, task: Task) -> bool:
        return isinstance(task, NemoTask) and task.stepwise

    def episode(self, server: Connection, task: Task) -> Episode:
        assert isinstance(task, NemoTask)
        return _Stepwise(server, task) if task.stepwise else _Verifying(server, task)

    async def conduct(self, attempt: Attempt) -> None:
        if not isinstance(episode := episode_of(attempt), _Stepwise):
            return await super().conduct(attempt)
        assert not isinstance(attempt.task.prompt, str)
        history, seen = list(attempt.task.prompt), 0
        while await attempt.run_agent(history) == "done":
            trace = await attempt.trace()
            new = agent_messages(trace)[seen:]
            if not new or (step := await episode.answer_reply(trace)).finished:
                break
            history += [*new, *([Message.of("user", step.text)] if step.text else [])]
            seen += len(new)
        return None


def _read(row: Row) -> tuple[tuple[Message, ...], tuple[Tool, ...]]:
    if not isinstance(params := row.require(_PARAMS), dict):
        raise row.error(f"{_PARAMS} must be an object with `input`")
    asked = {key: params.get(key) for key in ("input", "instructions", "tools")}
    try:
        request = Responses().parse(msgspec.json.encode(asked))
    except ApiError as error:
        raise row.error(f"{_PARAMS}: {error}") from error
    if request.hosted_tools:
        raise row.error(f"the tool {request.hosted_tools[0]!r} is one that a provider runs, not the server")
    return tuple(request.messages), request.tools.items


async def _is_stepwise(server: Connection) -> bool:
    """It has no route that describes it, but says 405 to a GET of one that takes POST."""

    async def has(path: str) -> bool:
        answer = await server.request(path)
        if answer.status in (401, 403) or answer.status >= 500:
            raise server.refusal(answer)
        return answer.status == 405

    if await has("/verify") and await has("/seed_session"):
        return False
    if await has("/step") and await has("/aggregate_metrics"):  # OpenEnv has a /step too.
        return True
    if await has("/run"):
        raise ConfigError(f"{server.url} is an agent server of NeMo Gym; give the URL of its resources server")
    raise ConfigError(f"{server.url} is not a resources server of NeMo Gym, or not of a version with /verify")


class _Episode(Episode):
    """The server knows it by a cookie, which it still accepts after a restart has lost the session's state."""

    def __init__(self, server: Connection, task: NemoTask) -> None:
        super().__init__(server)
        assert not isinstance(task.prompt, str)
        self.tools, self._prompt, self._row = task.tools, task.prompt, task.info
        self._restarts = RestartDetector(server)
        self._needs_session = True

    async def ping(self) -> None:
        await self._restarts.renew()

    async def check(self) -> None:
        await (self._restarts.renew() if self._needs_session else super().check())

    async def _release(self, path: str) -> None:
        """Servers that hold something for a cookie release it for an empty body; the others refuse that."""
        self._restarts.close()
        if len(self.server.http.cookie_jar) and (answer := await self.server.request(path, {})).status >= 500:
            raise self.server.refusal(answer)

    async def _begin(self, path: str) -> dict[str, Any]:
        server = self.server
        begun = server.value(await server.open_in_turn(lambda: server.send(path, self._row)), dict[str, Any])
        if not len(server.http.cookie_jar):
            raise server.failure("set no session cookie, without which it would give 0 for any answer", retry=False)
        await self._restarts.renew()
        self.keep_alive()
        return begun

    async def _submit(self, path: str, messages: Sequence[Message], cut: bool) -> dict[str, Any]:
        """What the server makes of the agent's messages."""
        body = {**self._row, "response": response(messages, [tool.name for tool in self.tools], cut)}
        answer = await self.server.request(path, body)
        if self._needs_session:
            await self._restarts.renew()
        return self.server.value(answer, dict[str, Any])


class _Verifying(_Episode):
    """Each tool is a route, and /verify judges the whole."""

    async def open(self) -> Sequence[Message]:
        seeded = await self._begin("/seed_session")
        if found := [key for key in _FOR_OTHER_AGENTS if seeded.get(key)]:
            raise self.server.failure(f"needs an agent of its own: its session comes with {found[0]!r}", retry=False)
        return self._prompt

    async def call(self, name: str, arguments: dict[str, Any]) -> Step:
        answer = await self.server.request(f"/{quote(name, safe='')}", arguments)
        if not (200 <= answer.status < 300 or answer.status in _FOR_THE_MODEL):
            raise self.server.refusal(answer)
        return Step.of(answer.text)

    async def conclude(self, trace: Trace) -> None:
        await self.record(lambda each: each._verify(trace))

    async def can_grade_again(self, was_lost: bool) -> bool:
        """Many servers forget a session as they verify it, and would then give 0. Tools may have met a restart."""
        with suppress(Failure):
            if not (was_lost and self.steps) and await self.server.ask("/reverify_mode", str) == "stateless":
                self._needs_session = False
        return not self._needs_session

    async def close(self) -> None:
        await self._release("/close_session")

    async def _verify(self, trace: Trace) -> Step:
        fields = await self._submit("/verify", agent_messages(trace), was_cut(trace))
        verified = self.server.read(fields, _Verified, "POST /verify")
        trouble = ": ".join(filter(None, (verified.failure_kind or verified.failure_class, verified.failure_reason)))
        older = verified.instance_config
        if verified.mask_sample or verified.failure_class or (isinstance(older, dict) and older.get("mask_sample")):
            raise self.server.failure(f"says that its reward is no measurement. {trouble}".strip())
        added = {key: value for key, value in fields.items() if key not in (*self._row, "reward", "mask_sample")}
        for name, value in (added | (verified.reward_components or {})).items():
            if isinstance(value, int | float) and isfinite(value):
                self.metrics[name] = value
        return Step.of(trouble, verified.reward, finished=True)


class _Stepwise(_Episode):
    """A Gymnasium-style server, to which each tool call and each plain reply is a step."""

    async def open(self) -> Sequence[Message]:
        first = self.server.read(await self._begin("/reset"), _Observed, "POST /reset")
        return [*self._prompt, *([Message.of("user", first.observation)] if first.observation else [])]

    async def call(self, name: str, arguments: dict[str, Any]) -> Step:
        call = ToolCall(f"call_{secrets.token_hex(8)}", name, msgspec.json.encode(arguments).decode())
        return await self._step(Message("assistant", tool_calls=(call,)))

    async def answer_reply(self, trace: Trace) -> Step:
        """The server's answer to the agent's last reply. Without one, there is nothing to go on with."""
        reply = final_reply(trace)
        return await self.take(lambda each: each._step(reply, was_cut(trace))) if reply else Step(finished=True)

    async def close(self) -> None:
        await self._release("/close")

    async def _step(self, reply: Message, cut: bool = False) -> Step:
        seen = self.server.read(await self._submit("/step", [reply], cut), _Observed, "POST /step")
        outputs = self.server.read(seen.info.get("tool_outputs", []), list[_ToolOutput], "POST /step")
        text = "\n\n".join(filter(None, (*(output.output for output in outputs), seen.observation)))
        return Step.of(text, seen.reward, seen.terminated or seen.truncated)
