"""Calls a provider that speaks Interactions.

A `previous_interaction_id` never reaches the provider, which under one key would resolve any rollout's id, and none
that we made up. It gets the history that the id stands for.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice, takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from rollout_farm.dialects import arguments, translation
from rollout_farm.dialects.base import Reply, Request, StreamReader, Upstream
from rollout_farm.dialects.interactions.reply import ERROR_CODES
from rollout_farm.dialects.interactions.request import Quirks
from rollout_farm.dialects.interactions.steps import CONTENT, NAME, assistant_steps, merge, read_step, write_part
from rollout_farm.dialects.reading import NULL, Json, decode, provider_reply, take, token_count, usage_of
from rollout_farm.dialects.refusals import read_error_event
from rollout_farm.dialects.writing import UNSIGNED, settled
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Finish, SamplingParams
from rollout_farm.trace.messages import Message, Text

_FINISH: dict[str, Finish] = {
    "completed": "stop",
    "requires_action": "stop",
    "incomplete": "length",
    "budget_exceeded": "length",
    "requires_continuation": "length",
}
_BLOCKED = ("safety", "recitation", "prohibited_content", "spii", "blocklist", "content_blocked")


class InteractionsUpstream(Upstream):
    path = "/interactions"

    def headers(self, api_key: str | None, relayed: Mapping[str, str]) -> dict[str, str]:
        # No bearer token beside it: Google would take that for an OAuth one.
        return {"x-goog-api-key": api_key} if api_key else {}

    def translate(self, request: Request, messages: Sequence[Message], model: str, sampling: SamplingParams) -> bytes:
        if request.dialect == NAME:
            fields = _saying(request, messages, model)
            return _encode({**fields, "stream": None}, _generation(fields), model, sampling)
        system, rest = _split_system(translation.portable(request, messages, NAME))
        fields = {"system_instruction": system, "input": _Writer(rest, model).write(rest), "store": False}
        generation = {"stop_sequences": request.stop or None, "tool_choice": _tool_choice(request)}
        return _encode({**fields, **_options(request)}, generation, model, sampling)

    def relay(self, request: Request, model: str, sampling: SamplingParams) -> bytes:
        continues = request.quirks.previous_id
        fields = _saying(request, request.messages, model) if continues else translation.fields_of(request)
        return _encode({**fields, "stream": request.stream or None}, _generation(fields), model, sampling)

    def parse_reply(self, request: Request, body: bytes) -> tuple[str, Reply]:
        with provider_reply():
            interaction = decode(body, Json)
        return _reply(interaction)

    def read_stream(self, request: Request) -> StreamReader:
        return _Reader()


def _generation(fields: Json) -> Json:
    given: Any = decode(fields.get("generation_config", NULL), dict[str, msgspec.Raw] | None)  # type: ignore[arg-type]
    return given or {}


def _encode(fields: Json, generation: Json, model: str, sampling: SamplingParams) -> bytes:
    settings = msgspec.structs.asdict(sampling)
    settings["max_output_tokens"] = settings.pop("max_tokens")
    config = {key: value for key, value in (generation | settings).items() if value is not None}
    ours = {"model": model, "generation_config": config or None, "previous_interaction_id": None}
    return translation.encode(fields | ours)


def _saying(request: Request, messages: Sequence[Message], model: str) -> Json:
    quirks: Quirks = request.quirks
    fields = translation.fields_of(request)
    if tuple(messages[:1]) == quirks.system:
        rest = messages[1:]
    else:
        fields["system_instruction"], rest = _split_system(messages)
    steps = iter(translation.items_in(fields["input"]) if quirks.turns else ())
    sources = [([message], list(islice(steps, count))) for message, count in quirks.turns]
    return {**fields, "input": translation.splice(rest, sources, _Writer(rest, model).write)}


def _split_system(messages: Sequence[Message]) -> tuple[str | None, Sequence[Message]]:
    opening, rest = translation.split_system(messages)
    return "\n\n".join(message.text for message in opening) or None, rest


def _tool_choice(request: Request) -> str | Json | None:
    if request.forced_tool:
        return {"allowed_tools": {"mode": "any", "tools": [request.forced_tool]}}
    return {"required": "any", "none": "none"}.get(request.tool_choice) if request.tools else None


def _options(request: Request) -> Json:
    tools = [
        {"type": "function", "name": t.name, "description": t.description, "parameters": translation.schema_of(t)}
        for t in request.tools.items
    ]
    fields: Json = {"tools": tools or None}
    if request.response_format is not None:
        schema = {"schema": request.response_format} if request.response_format else {}
        fields["response_format"] = {"type": "text", "mime_type": "application/json", **schema}
    return fields


class _Writer:
    """Writes parts of one history. A result names its call's tool, wherever that is."""

    def __init__(self, history: Sequence[Message], model: str) -> None:
        self._names = {call.id: call.name for message in history for call in message.tool_calls}
        self._checks_signatures = "gemini" in model.lower()

    def write(self, messages: Sequence[Message]) -> list[Json]:
        return [step for message in messages for step in self._steps(message)]

    def _steps(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            if self._checks_signatures and not message.signature:
                message = replace(message, reasoning="")
            steps = assistant_steps(message)
            return [{key: value for key, value in s.items() if (key, value) != ("signature", UNSIGNED)} for s in steps]
        content = [write_part(part) for part in message.content]
        if message.role != "tool":
            return [{"type": f"{message.role}_input", "content": content}]
        plain = len(content) < 2 and all(isinstance(part, Text) for part in message.content)
        name = {"name": self._names[message.tool_call_id]} if message.tool_call_id in self._names else {}
        result = message.text if plain else content
        return [{"type": "function_result", "call_id": message.tool_call_id, **name, "result": result}]


def _error(error: Any) -> ApiError:
    """One that came under status 200."""
    invalid = isinstance(error, dict) and error.get("code") == ERROR_CODES["invalid"]
    return read_error_event({**error, "code": 400} if invalid else error)


def _reply(interaction: Json) -> tuple[str, Reply]:
    if interaction.get("error"):
        raise _error(interaction["error"])
    with provider_reply():
        status, errors = take(interaction, "status", str), take(interaction, "errors", list, [])
        blocked = any(take(error, "code", str, "") in _BLOCKED for error in errors)
    if not blocked and status not in _FINISH:
        raise _error(errors[0] if errors else f"the interaction's status is {status!r:.40}")
    with provider_reply():
        steps = take(interaction, "steps", list, [])
        if fault := next(filter(None, (take(step, "error", dict, {}) for step in steps)), None):
            raise ApiError("invalid", f"a step failed: {fault!r:.300}")
        # An interaction may repeat its input before what the model added.
        said = list(takewhile(lambda piece: piece.role == "assistant", map(read_step, reversed(steps))))
        message = merge(reversed(said))
        counts = take(interaction, "usage", dict, {})
        output = token_count(counts, "total_output_tokens") + token_count(counts, "total_thought_tokens")
        prompt = token_count(counts, "total_input_tokens") + token_count(counts, "total_tool_use_tokens")
        usage = usage_of(prompt, output, token_count(counts, "total_cached_tokens"))
        finish = settled("refusal" if blocked else _FINISH[status], message)
        return take(interaction, "id", str, ""), Reply(message, finish, usage)


class _Reader(StreamReader):
    def __init__(self) -> None:
        self._interaction: Json = {}
        self._steps: dict[int, tuple[Json, list[Json]]] = {}
        self._error: ApiError | None = None
        self._completed = False

    def is_delta(self, raw: bytes) -> bool:
        return raw.startswith(b"event: step.delta\n")

    def feed(self, event: str, data: bytes) -> bool:
        if data.strip() != b"[DONE]":
            with provider_reply():
                fields = decode(data, Json)
                match kind := take(fields, "event_type", str, event):
                    case "interaction.created" | "interaction.completed":
                        self._interaction |= take(fields, "interaction", dict)
                        self._completed |= kind == "interaction.completed"
                    case "step.start":
                        self._steps[take(fields, "index", int)] = (take(fields, "step", dict), [])
                    case "step.delta":
                        if (index := take(fields, "index", int)) not in self._steps:
                            raise ApiError("invalid", f"step {index} has a delta but no start")
                        self._steps[index][1].append(take(fields, "delta", dict))
                    case "error":
                        self._error = _error(fields.get("error"))
        return self._completed or self._error is not None

    def result(self) -> tuple[str, Reply]:
        if self._error:
            raise self._error
        if not self._completed:
            raise ApiError("unavailable", "the stream ended before the interaction was complete")
        with provider_reply():
            steps = [_assembled(start, deltas) for start, deltas in self._steps.values()]
        # Clients keep the steps as they arrive. The closing copy may be missing.
        return _reply({**self._interaction, "steps": steps or self._interaction.get("steps")})


def _assembled(start: Json, deltas: list[Json]) -> Json:
    def of(*kinds: str) -> list[Json]:
        return [delta for delta in deltas if take(delta, "type", str) in kinds]

    match take(start, "type", str):
        case "model_output":
            return {**start, "content": list(_joined([*take(start, "content", list, []), *of(*CONTENT)]))}
        case "thought":
            summary = [*take(start, "summary", list, []), *(delta.get("content") for delta in of("thought_summary"))]
            signatures = filter(None, (each.get("signature") for each in reversed([start, *of("thought_signature")])))
            return {**start, "summary": list(_joined(filter(None, summary))), "signature": next(signatures, None)}
        case "function_call":
            if not (written := "".join(take(delta, "arguments", str, "") for delta in of("arguments_delta"))):
                return start
            value = arguments.parsed(written)
            return {**start, "arguments": {arguments.MALFORMED: written} if value is None else value}
        case kind:  # A hosted tool's step, whose deltas bear its own type and more of its fields.
            return {key: value for each in (start, *of(kind)) for key, value in each.items()}


def _joined(content: Iterable[Any]) -> Iterator[Json]:
    for kind, run in groupby(content, lambda block: take(block, "type", str)):
        if kind == "text":
            yield {"type": kind, "text": "".join(take(block, "text", str) for block in run)}
        else:
            yield from run
