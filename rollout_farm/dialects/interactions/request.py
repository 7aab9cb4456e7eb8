"""From an Interactions body to messages, with the history that `previous_interaction_id` stands for."""

from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from rollout_farm.dialects import options, reading
from rollout_farm.dialects.base import Dialect, Reply, Request
from rollout_farm.dialects.continuations import Continuations
from rollout_farm.dialects.history import History
from rollout_farm.dialects.interactions.steps import CONTENT, NAME, merge, read_content, read_step
from rollout_farm.dialects.reading import NULL, Json, Memo, inside, take
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.messages import Message, Tools

_REFUSED = ("agent", "background", "cached_content", "continuation_token", "environment", "webhook_config")
_MODES = {"any": "required", "validated": "auto"}


class _Generation(msgspec.Struct):
    temperature: reading.Temperature | None = None
    top_p: reading.TopP | None = None
    top_k: reading.TopK | None = None
    max_output_tokens: reading.MaxTokens | None = None
    seed: reading.Seed | None = None
    stop_sequences: list[str] | None = None
    tool_choice: str | Json | None = None
    thinking_level: str | None = None


class _WholeConfig(msgspec.Struct):
    generation_config: dict[str, msgspec.Raw] | None = None


class _Body(msgspec.Struct):
    input: str | Json | list[msgspec.Raw] | None = None
    model: str = ""
    system_instruction: msgspec.Raw = NULL
    previous_interaction_id: str | None = None
    store: bool | None = None
    tools: msgspec.Raw = NULL
    generation_config: _Generation | None = None
    response_format: Json | list[Json] | None = None
    response_mime_type: str | None = None
    response_modalities: list[str] | None = None
    stream: bool | None = None
    agent: Any = None
    background: bool | None = None
    cached_content: Any = None
    continuation_token: Any = None
    environment: Any = None
    webhook_config: Any = None


class _Piece(NamedTuple):
    """What one item of `input` says."""

    message: Message
    run: str
    """Neighbours with the same one make one message: the model's steps, or content outside a step. Else empty."""


class Quirks(msgspec.Struct):
    system: tuple[Message, ...]
    turns: list[tuple[Message, int]]
    """The messages of `input`, each with the number of its steps. Empty if `input` is not a list of steps."""
    previous_id: str | None
    store: bool


class Parser(Dialect):
    def __init__(self) -> None:
        self._system: Memo[tuple[Message, ...]] = Memo()
        self._history = History("input", partial(_read, Memo[_Piece]()))
        self._turns: Memo[Message] = Memo()
        self._tools: Memo[tuple[Tools, tuple[str, ...]]] = Memo()
        self._remembered: Continuations[list[Message]] = Continuations()

    def parse(self, raw: bytes) -> Request:
        body, pieces, abridged = self._history.decode(raw, _Body)
        reading.refuse({key: getattr(body, key) for key in _REFUSED})
        reading.refuse({"response_modalities": {kind.lower() for kind in body.response_modalities or ()} - {"text"}})
        earlier = self._recall(body.previous_interaction_id)
        if body.input and not isinstance(body.input, list):
            with inside("input"):
                only = {"type": "text", "text": body.input} if isinstance(body.input, str) else body.input
                pieces = [(_piece(only), len(raw))]
        turns = self._merged(pieces)
        reading.require(earlier or turns, "input")
        system = self._system.read(_system, "system_instruction", body.system_instruction)
        tools, hosted = self._tools.read(_tools, "tools", body.tools)
        config = body.generation_config or _Generation()
        with inside("generation_config"), inside("tool_choice"):
            choice, forced = options.tool_choice(*_choice(config.tool_choice, tools), tools, hosted)
        with inside("response_format"):
            response_format = _response_format(body.response_format, body.response_mime_type)
        in_steps = isinstance(body.input, list) and all(piece.run != "content" for piece, _ in pieces)
        top_k = options.top_k(config.top_k)
        other = options.unread_in_body(raw, abridged, body)
        if body.generation_config:
            given = reading.decode(abridged.text if abridged else raw, _WholeConfig).generation_config
            other |= options.unread(given, config.__struct_fields__, "generation_config.")
        return Request(
            dialect=NAME,
            body=raw,
            abridged=abridged,
            model=body.model,
            messages=[*system, *earlier, *(message for message, _ in turns)],
            tools=tools,
            hosted_tools=hosted,
            sampling=SamplingParams(config.temperature, config.top_p, top_k, config.max_output_tokens, config.seed),
            stream=bool(body.stream),
            stop=reading.stop_strings(config.stop_sequences),
            tool_choice=choice,
            forced_tool=forced,
            response_format=response_format,
            thinking=options.thinking(effort=config.thinking_level),
            other_options=other,
            quirks=Quirks(system, turns if in_steps else [], body.previous_interaction_id, body.store is not False),
        )

    def remember(self, request: Request, id: str, reply: Reply) -> None:
        quirks: Quirks = request.quirks
        if quirks.store:
            # As in Google's API, `system_instruction` and `tools` do not carry over.
            self._remembered.add(id, [*request.messages[len(quirks.system) :], reply.message])

    def _recall(self, id: str | None) -> list[Message]:
        if not id:
            return []
        if (recalled := self._remembered.get(id)) is None:
            raise ApiError(
                "not_found", f"the previous interaction {id!r:.200} was not found", "previous_interaction_id"
            )
        return recalled

    def _merged(self, pieces: list[tuple[_Piece, int]]) -> list[tuple[Message, int]]:
        turns: list[tuple[Message, int]] = []
        for run, members in groupby(pieces, lambda pair: pair[0].run):
            sized = list(members)
            messages = [piece.message for piece, _ in sized]
            if not run or len(messages) == 1:
                turns += [(message, 1) for message in messages]
            else:
                key, size = b"".join([message.digest for message in messages]), sum(size for _, size in sized)
                turns.append((self._turns.get(key, size, partial(merge, messages)), len(messages)))
        return turns


def _read(known: Memo[_Piece], raw: msgspec.Raw, index: int) -> tuple[_Piece, int]:
    return known.read(_piece, "input", raw, index), len(raw)


def _piece(item: Any) -> _Piece:
    if take(item, "type", str) in CONTENT:
        return _Piece(Message("user", read_content([item])), "content")
    message = read_step(item)
    return _Piece(message, "model" if message.role == "assistant" else "")


def _system(given: Any) -> tuple[Message, ...]:
    text = take({"system_instruction": given}, "system_instruction", str, "")
    return (Message.of("system", text),) if text else ()


def _tools(declared: Any) -> tuple[Tools, tuple[str, ...]]:
    functions, hosted = [], []
    for spec in take({"tools": declared}, "tools", list, []):
        if (kind := take(spec, "type", str)) == "function":
            functions.append(reading.function(spec))
        else:
            hosted.append(kind)
    return Tools(tuple(functions)), tuple(hosted)


def _choice(choice: str | Json | None, tools: Tools) -> tuple[str, str | None]:
    if not isinstance(choice, dict):
        return _MODES.get(choice or "", choice or "auto"), None
    allowed = take(choice, "allowed_tools", dict, {})
    mode, names = take(allowed, "mode", str, "auto"), take(allowed, "tools", list, [])
    if mode == "any" and len(names) == 1:
        return "required", take({"tools": names[0]}, "tools", str)
    if names and mode != "none" and any(tool.name not in names for tool in tools.items):
        raise ApiError("invalid", "`allowed_tools` must name all of `tools`, or one of them with the mode 'any'")
    return _MODES.get(mode, mode), None


def _response_format(given: Json | list[Json] | None, mime_type: str | None) -> Json | None:
    specs = [given] if isinstance(given, dict) else given or []
    if len(specs) > 1 or any(spec.get("type") in ("audio", "image", "video") for spec in specs):
        raise ApiError("invalid", "only one format is supported, and it must be text")
    spec = specs[0] if specs else {"type": "text"}
    if spec.get("type") != "text":  # The older form, a JSON Schema and nothing else.
        return reading.shallow(spec)
    schema, mime_type = take(spec, "schema", dict, {}), take(spec, "mime_type", str, mime_type or "")
    return reading.shallow(schema) if schema or mime_type == "application/json" else None
