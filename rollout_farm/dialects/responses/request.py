"""From a Responses body to messages, with the history that `previous_response_id` stands for."""

from functools import partial
from typing import Any, NamedTuple

import msgspec
import xxhash

from rollout_farm.dialects import options, reading
from rollout_farm.dialects.base import Dialect, Reply, Request
from rollout_farm.dialects.continuations import Continuations
from rollout_farm.dialects.history import History
from rollout_farm.dialects.reading import NULL, Json, Memo, inside, take
from rollout_farm.dialects.responses.items import NAME, Item, merge, read_item
from rollout_farm.dialects.responses.references import References, Unresolved
from rollout_farm.dialects.responses.reply import output_items
from rollout_farm.dialects.responses.tools import Origin, Toolset, flat_name, join, read_tools
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.messages import Message


class _Body(msgspec.Struct):
    input: str | list[msgspec.Raw] | None = None
    model: str = ""
    instructions: msgspec.Raw = NULL
    previous_response_id: str | None = None
    store: bool | None = None
    tools: msgspec.Raw = NULL
    tool_choice: str | Json | None = None
    text: Json | None = None
    stream: bool | None = None
    temperature: reading.Temperature | None = None
    top_p: reading.TopP | None = None
    top_k: reading.TopK | None = None
    max_output_tokens: reading.MaxTokens | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    top_logprobs: int | None = None
    reasoning: Json | None = None
    chat_template_kwargs: Json | None = None


Declaration = tuple[msgspec.Raw, Item]
"""An item that declares tools."""


class _Read(NamedTuple):
    message: Message | None
    size: int
    declaration: Declaration | None


class Quirks(msgspec.Struct):
    instructions: tuple[Message, ...]
    pieces: list[Message | None]
    """What each item of `input` says."""
    recalled: list[Declaration]
    """Those of `declarations` that came with earlier requests."""
    declarations: list[Declaration]
    origins: dict[str, Origin]
    previous_id: str | None
    store: bool


class Parser(Dialect):
    def __init__(self) -> None:
        self._instructions: Memo[tuple[Message, ...]] = Memo()
        self._history = History("input", partial(_read, Memo[Item]()))
        self._turns: Memo[Message] = Memo()
        self._tools: Memo[Toolset] = Memo()
        self._remembered: Continuations[tuple[list[Message], list[Declaration]]] = Continuations()
        self._references = References()

    def parse(self, raw: bytes) -> Request:
        try:
            body, items, abridged = self._history.decode(raw, _Body)
        except Unresolved:
            body, items, abridged = self._history.decode(raw := self._references.resolved(raw), _Body)
        reading.refuse({key: getattr(body, key) for key in ("background", "conversation", "prompt", "top_logprobs")})
        earlier, recalled = self._recall(body.previous_response_id)
        if body.input and isinstance(body.input, str):
            items = [_Read(Message.of("user", body.input), len(body.input), None)]
        instructions = self._instructions.read(_instructions, "instructions", body.instructions)
        messages = [*instructions, *earlier, *self._messages(items)]
        reading.require(messages, "input")

        declarations = [*recalled, *(item.declaration for item in items if item.declaration)]
        toolset = self._toolset(body.tools, declarations)
        with inside("tool_choice"):
            choice, forced = options.tool_choice(*_choice(body.tool_choice), toolset.tools, toolset.hosted)
        with inside("text"):
            spec = (body.text or {}).get("format")
            response_format = options.response_format(spec, spec)
        store, pieces = body.store is not False, [item.message for item in items]
        with inside("reasoning"):
            effort = (body.reasoning or {}).get("effort")
            thinking = options.thinking(effort=effort, template_args=body.chat_template_kwargs)
        other = options.unread_in_body(raw, abridged, body) | options.unread(body.text, ("format",), "text.")
        # Reasoning is always given whole, as its summary.
        other |= options.unread(body.reasoning, ("effort", "summary"), "reasoning.")
        return Request(
            dialect=NAME,
            body=raw,
            abridged=abridged,
            model=body.model,
            messages=messages,
            tools=toolset.tools,
            hosted_tools=toolset.hosted,
            sampling=SamplingParams(body.temperature, body.top_p, options.top_k(body.top_k), body.max_output_tokens),
            stream=bool(body.stream),
            tool_choice=choice,
            forced_tool=forced,
            response_format=response_format,
            thinking=thinking,
            other_options=other,
            quirks=Quirks(
                instructions, pieces, recalled, declarations, toolset.origins, body.previous_response_id, store
            ),
        )

    def remember(self, request: Request, id: str, reply: Reply) -> None:
        quirks: Quirks = request.quirks
        if quirks.store:
            # As in OpenAI's API, `instructions` do not carry over.
            history = [*request.messages[len(quirks.instructions) :], reply.message]
            self._remembered.add(id, (history, quirks.declarations))
            self._references.add(output_items(request, id, reply))

    def remember_relayed(self, request: Request, sent: bytes) -> None:
        if request.quirks.store:
            self._references.add_relayed(sent)

    def _recall(self, id: str | None) -> tuple[list[Message], list[Declaration]]:
        if not id:
            return [], []
        if (recalled := self._remembered.get(id)) is None:
            raise ApiError("invalid", f"Previous response with id '{id:.200}' not found.", "previous_response_id")
        return recalled

    def _messages(self, items: list[_Read]) -> list[Message]:
        """A run of the assistant's items is one message."""
        messages: list[Message] = []
        run: list[Message] = []
        run_size = 0
        for message, size, _ in items:
            if message is None:
                continue
            if message.role == "assistant":
                run.append(message)
                run_size += size
                continue
            if run:
                messages.append(self._turn(run, run_size))
                run, run_size = [], 0
            messages.append(message)
        return [*messages, self._turn(run, run_size)] if run else messages

    def _turn(self, pieces: list[Message], size: int) -> Message:
        if len(pieces) == 1:
            return pieces[0]
        return self._turns.get(b"".join([piece.digest for piece in pieces]), size, lambda: merge(pieces))

    def _toolset(self, declared: msgspec.Raw, declarations: list[Declaration]) -> Toolset:
        toolset = self._tools.read(read_tools, "tools", declared)
        if not declarations:
            return toolset
        raws = [declared, *(raw for raw, _ in declarations)]
        toolsets = [toolset, *(item.toolset for _, item in declarations if item.toolset)]
        return self._tools.get(b"".join(map(xxhash.xxh3_128_digest, raws)), sum(map(len, raws)), lambda: join(toolsets))


def _read(known: Memo[Item], raw: msgspec.Raw, index: int) -> _Read:
    item = known.read(read_item, "input", raw, index)
    # A Raw is a view of the whole body, which must not be kept alive.
    return _Read(item.message, len(raw), (raw.copy(), item) if item.toolset else None)


def _instructions(given: Any) -> tuple[Message, ...]:
    text = take({"instructions": given}, "instructions", str, "")
    return (Message.of("system", text),) if text else ()


def _choice(choice: str | Json | None) -> tuple[str, str | None]:
    if not isinstance(choice, dict):
        return choice or "auto", None
    if (kind := take(choice, "type", str)) not in ("function", "custom"):
        return kind, None
    return "required", flat_name(take(choice, "namespace", str, ""), take(choice, "name", str))
