"""An OpenEnv server. The model acts through the environment's MCP tools, or else through one tool, `step`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import msgspec
from msgspec import Struct
from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, PrivateAttr, model_validator

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.servers.catalog import choose_env, count_tasks
from rollout_farm.tasksets.servers.connection import Busy, Connection
from rollout_farm.tasksets.servers.episode import Episode, Step
from rollout_farm.tasksets.servers.openenv_socket import Frame, Socket
from rollout_farm.tasksets.servers.taskset import ServerTaskset
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Image, Message, Text, Tool

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
# OpenEnv guesses an error's type from its words, so these, with which FastMCP reports an exception, say more.
_CRASHES = ("Error calling tool", "Rate limited by upstream", "Upstream request timed out")
_KINDS: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
}


class _Schemas(Struct):
    action: dict[str, Any]


class _Observed(Struct):
    observation: dict[str, Any]
    reward: float | bool | None = None
    done: bool = False


class _Tool(Struct):
    name: str
    description: str = ""
    input_schema: dict[str, Any] = {}


class _ToolError(Struct):
    error_type: str
    message: str


class _Called(Struct):
    result: Any = None
    error: _ToolError | None = None


class OpenEnv(ServerTaskset):
    split: str | None = None
    """Take the tasks of this split, from a server that lists tasks."""
    seeds: PositiveInt | None = None
    """Without a `split`, take this many tasks, each of which is a seed."""
    first_seed: NonNegativeInt = 0
    """The seed of the first task. Each further task takes the next, so give a held-out taskset seeds of its own."""
    reset: dict[str, JsonValue] = Field(default_factory=dict)
    """The environment's `reset` also gets these arguments."""

    _unmarked: dict[str, bool] = PrivateAttr(default_factory=dict)
    """By tool, where it is known: whether OpenEnv calls it without FastMCP, so that its exceptions bear no mark."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.split is None) == (self.seeds is None):
            raise ValueError("give either `split` (of the server's tasks) or `seeds` (a number of them)")
        if taken := sorted(self.reset.keys() & ({"seed", "split", "index"} if self.split else {"seed"})):
            raise ValueError(f"reset.{taken[0]} is what tells the tasks apart, so it cannot be set")
        return self

    def tasks(self) -> Iterator[Task]:
        action, count = self.ask_once("catalog", self._catalog)
        for index in range(count):
            # A task of a split gets a seed too, so that the rollouts of a group meet the same episode.
            seed = self.first_seed + index
            reset = {**self.reset, "seed": seed, **({"split": self.split, "index": index} if self.split else {})}
            id = f"{self.split}-{index}" if self.split else f"seed-{seed}"
            yield Task(id=id, prompt="", info={"reset": reset, "action": action})

    def episode(self, server: Connection, task: Task) -> Episode:
        return _Episode(server, task.info["reset"], task.info["action"], self._unmarked)

    async def _catalog(self, server: Connection) -> tuple[dict[str, Any], int]:
        answer = await server.request("/schema")
        if answer.status in (308, 404):
            raise ConfigError(f"{server.url} is not an OpenEnv server, or not of a version with /schema")
        action = server.value(answer, _Schemas).action
        count = await count_tasks(server, await choose_env(server, None), self.split) if self.split else self.seeds
        socket = Socket(server)
        try:
            with suppress(Busy):
                await socket.open()
        finally:
            await socket.close()
        return action, count or 0


class _Episode(Episode):
    def __init__(
        self, server: Connection, reset: dict[str, Any], action: dict[str, Any], unmarked: dict[str, bool]
    ) -> None:
        super().__init__(server)
        self._unmarked = unmarked
        self._tool_errors: dict[str, str] = {}
        self._socket, self._reset, self._action_schema = Socket(server), reset, action
        self._fields: dict[str, Any] = action.get("properties", {})
        kind = self._fields.get("type", {})
        self._is_mcp = action.get("title") in _MCP_ACTIONS or "call_tool" in kind.get("enum", [kind.get("const")])

    async def open(self) -> Sequence[Message]:
        await self.server.open_in_turn(self._socket.open)
        self.keep_alive()
        first = self._observed(await self._socket.exchange({"type": "reset", "data": self._reset}), "reset")
        if first.done:
            raise self.server.failure(f"ended the episode at its reset: {_shown(first.observation)}")
        self.tools = await self._list_tools() if self._is_mcp else (self._step_tool(),)
        return [Message.of("user", self.server.redact(_shown(first.observation)) or "Begin.")]

    async def call(self, name: str, arguments: dict[str, Any]) -> Step:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if self._is_mcp else arguments
        frame = await self._socket.exchange({"type": "step", "data": action})
        if frame.error == "VALIDATION_ERROR" and (mistakes := self._mistakes(frame, action)):
            return Step.of(f"Error: bad arguments for {name}. {mistakes}")
        seen = self._observed(frame, "step")
        if not (self._is_mcp and seen.observation.keys() >= {"tool_name", "result"}):
            return Step.of(_shown(seen.observation), seen.reward, seen.done)
        called = self.server.read(seen.observation, _Called, "a tool call")
        if (error := called.error) is None:
            return Step(_content(called.result), seen.reward, seen.done)
        if self._crashed(name, arguments, error):
            raise self.server.failure(f"failed in the tool {name!r}: {error.message}")
        return Step.of(f"Error: {error.message}", seen.reward, seen.done)

    async def review(self) -> None:
        """Only FastMCP refuses an unknown argument as such. Asking is a step, so it waits until the agent is done."""
        for name, message in self._tool_errors.items():
            if name not in self._unmarked:
                await self._socket.exchange({"type": "reset", "data": self._reset})
                action = {"type": "call_tool", "tool_name": name, "arguments": {"no such argument": 0}}
                match (await self._socket.exchange({"type": "step", "data": action})).data:
                    case {"observation": {"error": {"error_type": "execution_error"}}}:
                        self._unmarked[name] = True
                    case _:
                        self._unmarked[name] = False
            if self._unmarked[name]:
                raise self.server.failure(f"failed in the tool {name!r}: {message}")

    async def ping(self) -> None:
        await self._socket.ping()

    async def close(self) -> None:
        await self._socket.close()

    def _crashed(self, name: str, arguments: dict[str, Any], error: _ToolError) -> bool:
        if error.error_type in ("timeout", "transport_error") or error.message.startswith(_CRASHES):
            return True
        # A tool of the environment's own `self.tool` gets its arguments unchecked, so bad ones raise too.
        schema = next((tool.parameters for tool in self.tools if tool.name == name), {})
        if error.error_type != "execution_error" or not _fits(arguments, schema):
            return False
        self._tool_errors.setdefault(name, error.message)
        return self._unmarked.get(name, False)

    def _observed(self, frame: Frame, what: str) -> _Observed:
        if frame.type != "observation":
            raise self.server.failure(f"failed in {what}: {frame}")
        return self.server.read(frame.data, _Observed, what)

    def _mistakes(self, frame: Frame, action: dict[str, Any]) -> str:
        """Empty unless the action is at fault: the same error comes when the environment makes a bad observation."""
        mistakes = []
        for error in frame.data.get("errors", []):
            where, given = error.get("loc", []), error.get("input")
            if error.get("type") == "missing" and len(where) == 1:
                ours = given == action
            else:
                ours = where[0] in action if where else given == action
            if self._is_mcp or not ours:
                return ""
            mistakes.append(f"{'.'.join(map(str, where)) or 'arguments'}: {error.get('msg')}")
        return "; ".join(mistakes)

    async def _list_tools(self) -> tuple[Tool, ...]:
        frame = await self._socket.exchange({"type": "step", "data": {"type": "list_tools"}})
        listed = self._observed(frame, "list_tools").observation
        if not listed.get("tools"):
            raise self.server.failure(f"listed no tools: {_shown(listed)} {listed.get('metadata') or ''}")
        tools = self.server.read(listed["tools"], list[_Tool], "list_tools")
        return tuple(Tool(tool.name, tool.description, tool.input_schema) for tool in tools)

    def _step_tool(self) -> Tool:
        schema = {key: value for key, value in self._action_schema.items() if key not in ("title", "description")}
        schema["properties"] = {name: field for name, field in self._fields.items() if name != "metadata"}
        description = f"Take one action in the environment. {self._action_schema.get('description', '')}"
        return Tool("step", description.strip(), schema)


def _fits(arguments: dict[str, Any], schema: dict[str, Any]) -> bool:
    """Whether the arguments fit the schema, by their names and outermost types."""
    fields = schema.get("properties", {})
    return set(schema.get("required", ())) <= arguments.keys() <= fields.keys() and all(
        isinstance(value, kind)
        for name, value in arguments.items()
        for word, kind in _KINDS.items()
        if fields[name].get("type") == word
    )


def _shown(observation: dict[str, Any]) -> str:
    """`metadata` is for whoever debugs the environment, unless it is all there is."""
    fields = {name: value for name, value in observation.items() if name != "metadata"} or observation.get("metadata")
    if isinstance(fields, dict) and len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only
    return _text(fields or "")


def _content(result: Any) -> list[Text | Image]:
    blocks = result.get("content") if isinstance(result, dict) else None
    if not (blocks and isinstance(blocks, list)):
        return [Text(_text(result.get("structured_content") if blocks == [] else result))]
    parts: list[Text | Image] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append(Text(text))
            case {"type": "image", "data": str(data), "mimeType": str(kind)}:
                parts.append(Image(f"data:{kind};base64,{data}"))
            case _:
                parts.append(Text(_text(block)))
    return parts


def _text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else msgspec.json.encode(value).decode()
