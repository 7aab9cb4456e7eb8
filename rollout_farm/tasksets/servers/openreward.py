"""An OpenReward environment server: a session for each episode, and tool results as server-sent events."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import aiohttp
import msgspec
from msgspec import Struct
from pydantic import Field

from rollout_farm.dialects.sse import EventSplitter
from rollout_farm.errors import ConfigError, counted
from rollout_farm.tasksets.servers.catalog import Listing, choose_env, count_tasks, route
from rollout_farm.tasksets.servers.connection import Answer, Connection
from rollout_farm.tasksets.servers.episode import Episode, Step, final_reply
from rollout_farm.tasksets.servers.taskset import ServerTaskset, secret
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Image, Message, Text, Tool, ToolCall
from rollout_farm.trace.trace import Trace

PAGE = 256
_REATTACHMENTS = 3


class _Text(Struct, tag="text"):
    text: str


class _Image(Struct, tag="image", rename="camel"):
    data: str
    mime_type: str


class _Reasoning(Struct, tag="reasoning"):
    text: str


class _Call(Struct, tag="tool_call"):
    id: str
    name: str
    input: dict[str, Any]


class _Result(Struct, tag="tool_result"):
    tool_call_id: str
    blocks: list[_Text | _Image]


class _Turn(Struct):
    role: Literal["system", "user", "assistant"]
    blocks: list[_Text | _Image | _Reasoning | _Call | _Result]


class _Tool(Struct):
    name: str
    description: str = ""
    input_schema: dict[str, Any] | None = None


class _Terminal(Struct):
    name: str
    arg: str | None = None


class _Tools(Struct):
    tools: list[_Tool]
    terminal_tool: _Terminal | None = None


class _Output(Struct):
    blocks: list[_Text | _Image]
    reward: float | None = None
    finished: bool = False


class _Reply(Struct):
    ok: bool
    output: _Output | None = None
    error: str = ""
    reason: str | None = None


class OpenReward(ServerTaskset):
    split: str = "train"
    """Take the tasks of this split."""
    env: str | None = None
    """Use this one of the server's environments, if it has several."""
    secrets_env: dict[str, str] = Field(default_factory=dict)
    """For each secret that the environment takes, this names the variable that holds it on every node, as in `{
    openai_api_key = "JUDGE_KEY" }`.
    """

    def key_header(self, key: str) -> Mapping[str, str]:
        return {"x-api-key": key}

    def secrets(self) -> Mapping[str, str]:
        return {name: secret(variable, f"secrets_env.{name}") for name, variable in self.secrets_env.items()}

    def tasks(self) -> Iterator[Task]:
        env, count = self.ask_once("catalog", self._catalog)
        for start in range(0, count, PAGE):
            page = partial(self._page, env, start, min(start + PAGE, count))
            for index, spec in enumerate(self.ask_once(f"page {start}", page), start):
                yield Task(id=f"{self.split}-{index}", prompt="", info={"env": env, "spec": spec})

    def episode(self, server: Connection, task: Task) -> Episode:
        return _Session(server, task.info["env"], task.info["spec"], self.secrets())

    async def _catalog(self, server: Connection) -> tuple[str, int]:
        # Of the routes that need no session, this alone tells it from an OpenEnv server.
        if (await server.request("/create_session")).status in (200, 404):
            raise ConfigError(f"{server.url} is not an OpenReward server, or not of a version with /create_session")
        env = await choose_env(server, self.env)
        await server.ask(route(env, "tools"), _Tools)
        return env, await count_tasks(server, env, self.split)

    async def _page(self, env: str, start: int, stop: int, server: Connection) -> list[Any]:
        asked = {"split": self.split, "start": start, "stop": stop}
        specs = (await server.ask(route(env, "task_range"), Listing, asked)).tasks
        if len(specs) != stop - start:
            raise server.failure(f"gave {counted(len(specs), 'task')} for {start} to {stop} of {self.split!r}")
        return specs


class _Session(Episode):
    def __init__(self, server: Connection, env: str, spec: object, secrets: Mapping[str, str]) -> None:
        super().__init__(server)
        self._env, self._spec, self._secrets = env, spec, secrets
        self._terminal: _Terminal | None = None

    async def open(self) -> Sequence[Message]:
        server = self.server
        server.headers["x-session-id"], _ = await self._events("/create_session", {})
        secrets = {name: {"value": value, "allowed_domains": []} for name, value in self._secrets.items()}
        headers = {"x-secrets": base64.b64encode(msgspec.json.encode(secrets)).decode()} if secrets else {}
        asked = {"env_name": self._env, "task_spec": self._spec}
        server.value(await server.open_in_turn(lambda: server.send("/create", asked, headers)), dict[str, Any])
        self.keep_alive()

        # The prompt waits for the environment's set-up, on which a task's tools may depend.
        answer = await server.request(route(self._env, "messages"))
        if answer.status == 404:  # Before 0.1.157.
            blocks = await server.ask(route(self._env, "prompt"), list[_Text | _Image])
            prompt = [Message("user", self._parts(blocks))]
        else:
            prompt = [message for turn in server.value(answer, list[_Turn]) for message in self._messages(turn)]
        listed = await server.ask(route(self._env, "task_tools"), _Tools)
        nothing = {"type": "object", "properties": {}}
        self.tools = tuple(Tool(tool.name, tool.description, tool.input_schema or nothing) for tool in listed.tools)
        self._terminal = listed.terminal_tool
        return prompt

    async def call(self, name: str, arguments: dict[str, Any]) -> Step:
        path = route(self._env, "call")
        _, result = await self._events(path, {"name": name, "input": arguments})
        reply = self.server.read(result, _Reply, f"POST {path}")
        if reply.ok and reply.output:
            return Step(self._parts(reply.output.blocks), reply.output.reward, reply.output.finished)
        if reply.ok or reply.reason not in (None, "not_found", "input_validation", "episode_finished"):
            raise self.server.failure(f"could not run {name!r} ({reply.reason}): {reply.error}")
        return Step.of(f"Error: {reply.error}", finished=reply.reason == "episode_finished")

    async def conclude(self, trace: Trace) -> None:
        if (terminal := self._terminal) and (reply := final_reply(trace)):
            await self.record(lambda each: each.call(terminal.name, {terminal.arg: reply.text} if terminal.arg else {}))

    async def check(self) -> None:
        self.server.value(await self.server.send("/ping", {}), dict[str, Any])

    async def can_grade_again(self, was_lost: bool) -> bool:
        """A terminal tool that raised has not ended the episode."""
        return not was_lost

    async def ping(self) -> None:
        await self.server.send("/ping", {})

    async def close(self) -> None:
        if "x-session-id" in self.server.headers:
            await self.server.ask("/delete", dict[str, Any], {})

    async def _events(self, path: str, body: dict[str, Any]) -> tuple[str, bytes]:
        """The id of the server's work, and its result. A stream that breaks is taken up again by that id."""
        server, request, work = self.server, f"POST {path}", ""

        async def listen() -> bytes | None:
            nonlocal work
            splitter, pieces = EventSplitter(), []
            async with server.stream(path, {**body, "task_id": work} if work else body) as response:
                if response.status != 200:
                    raise server.refusal(Answer(request, response.status, await response.content.read(4096)))
                async for chunk in server.chunks(response):
                    for event in splitter.feed(chunk):
                        if event.name == "task_id":
                            work = event.data.decode(errors="replace").strip()
                        elif event.name == "error":
                            raise server.failure(f"failed in {request}: {event.data.decode(errors='replace')}")
                        elif event.name in ("chunk", "end"):
                            pieces.append(event.data)
                        if event.name == "end":
                            return b"".join(pieces)
            return None

        async def attach() -> bytes | None:
            async with server.with_timeout(request):
                try:
                    return await listen()
                except aiohttp.ClientError as error:
                    if not work or isinstance(error, aiohttp.ClientConnectorError):
                        raise
                    return None

        for _ in range(1 + _REATTACHMENTS):
            result = await server.retry_while_busy(attach)
            if not work:
                break  # Asking again might run it twice.
            if result is not None:
                return work, result
        raise server.lost(f"broke off its answer to {request}")

    def _parts(self, blocks: Sequence[object]) -> tuple[Text | Image, ...]:
        return tuple(
            Text(self.server.redact(block.text))
            if isinstance(block, _Text)
            else Image(f"data:{block.mime_type};base64,{block.data}")
            for block in blocks
            if isinstance(block, _Text | _Image)
        )

    def _messages(self, turn: _Turn) -> Iterator[Message]:
        """Tool results ride in user turns there, and are messages of their own here."""
        results = [block for block in turn.blocks if isinstance(block, _Result)]
        for result in results:
            yield Message("tool", self._parts(result.blocks), tool_call_id=result.tool_call_id)
        if (content := self._parts(turn.blocks)) or not results:
            reasoning = "\n\n".join(block.text for block in turn.blocks if isinstance(block, _Reasoning))
            calls = [block for block in turn.blocks if isinstance(block, _Call)]
            made = tuple(ToolCall(call.id, call.name, msgspec.json.encode(call.input).decode()) for call in calls)
            yield Message(turn.role, content, reasoning, made)
