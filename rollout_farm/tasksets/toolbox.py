"""Python functions as tools: a schema from the signature, and a bounded result for the model."""

import errno
import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from rollout_farm.errors import ConfigError, Failure, Unexplained, counted, describe
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.thread import Overdue
from rollout_farm.tasksets.tool_errors import mishap_of, service_is_down
from rollout_farm.tasksets.tools import ToolSource
from rollout_farm.trace.messages import Image, Message, Part, Text, Tool, ToolCall
from rollout_farm.trace.outcome import Mishap

if TYPE_CHECKING:
    from rollout_farm.tasksets.hooks import Hook

MAX_TEXT = 64 << 10
MAX_IMAGE_BYTES = 16 << 20

_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_GOOGLE_ARGS = re.compile(r"^(?:Args|Arguments|Parameters|Params):\n(?:[ \t]+.*\n?|\n)+", re.MULTILINE)


def clip(text: str, limit: int = MAX_TEXT) -> str:
    """The start and the end of a long text, as valid Unicode."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{counted(len(text) - limit, 'character')} left out]\n{text[-(limit // 2) :]}"
    return text.encode(errors="replace").decode()


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The tool's description and each argument's, from a docstring in the style of Google, NumPy or Sphinx."""
    from docstring_parser import DocstringStyle, compose, parse

    parsed = parse(docstring)
    notes = {
        name.strip(): " ".join(each.description.split())
        for each in parsed.params
        if each.description
        for name in each.arg_name.split(",")
    }
    if not notes:
        return docstring, notes
    if parsed.style is DocstringStyle.GOOGLE:  # The parser drops the prose after a section, which the model must see.
        return _GOOGLE_ARGS.sub("", docstring), notes
    parsed.meta = [each for each in parsed.meta if each not in parsed.params]
    return compose(parsed), notes


class FunctionTool:
    def __init__(self, hook: "Hook") -> None:
        self.hook = hook
        try:
            description, notes = _split_docstring(inspect.getdoc(hook.function) or "")
            self._model = self._arguments_model(notes)
            schema = self._model.model_json_schema(schema_generator=_Untitled)
        except Exception as error:
            reason = describe(error).splitlines()[0]
            raise ConfigError(f"{hook.title}: its arguments cannot be described as JSON: {reason}") from error
        del schema["title"]
        self.tool = Tool(hook.name, description.strip(), {"type": "object", **schema})

    def _arguments_model(self, notes: dict[str, str]) -> type[BaseModel]:
        namespace = getattr(inspect.unwrap(self.hook.function), "__globals__", {})
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.hook.function).parameters.items():
            if name in self.hook.wants:
                continue
            kind: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
            kind = eval(kind, namespace) if isinstance(kind, str) else kind
            field = Field(alias=name, description=notes[name]) if name in notes else Field(alias=name)
            # The prefix keeps arguments such as `json` or `copy` clear of BaseModel's own attributes.
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"argument_{name}"] = (Annotated[kind, field], default)
        return create_model(self.hook.name, __config__=ConfigDict(extra="forbid"), **fields)

    def parse(self, arguments: str) -> dict[str, Any]:
        parsed = self._model.model_validate_json(arguments.strip() or "{}")
        return {name.removeprefix("argument_"): value for name, value in parsed}


class FunctionToolbox:
    def __init__(
        self,
        functions: Sequence[FunctionTool],
        attempt: Attempt,
        timeout: float | None,
        source: ToolSource | None,
        around: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.tools = (*(function.tool for function in functions), *(source.tools_of(attempt) if source else ()))
        self._names = [tool.name for tool in self.tools]
        if twice := {name for name in self._names if self._names.count(name) > 1}:
            raise Failure("setup", f"two of the taskset's tools are named {min(twice)!r}", retry=False)
        self._functions = {function.tool.name: function for function in functions}
        self._source = source
        self._attempt = attempt
        self._timeout = timeout
        self._around = around

    async def call(self, call: ToolCall) -> Message:
        with self._around():
            return Message("tool", _parts(await self._result(call)), tool_call_id=call.id)

    async def _result(self, call: ToolCall) -> object:
        if call.name not in self._names:
            return f"Error: there is no tool {call.name!r}. The tools are: {', '.join(self._names) or 'none'}."
        if self._source and call.name not in self._functions:
            return await self._from_source(self._source, call)
        function = self._functions[call.name]
        try:
            arguments = function.parse(call.arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc'])) or 'arguments'}: {e['msg']}" for e in error.errors())
            return f"Error: bad arguments for {call.name}. {'; '.join(problems)}"
        hook = function.hook
        try:
            result = await hook.call(self._attempt, arguments | hook.arguments(self._attempt), self._timeout)
        except Failure:
            raise
        except Overdue as late:
            self._attempt.note(Mishap("tool_exception", f"{hook.title}: {late}", broken_tool=call.name))
            return f"Error: {call.name} {late}."
        except (Exception, SystemExit) as error:
            self._attempt.note(mishap_of(error, hook.title, call.name, hook.function, arguments))
            # With the sandbox in its hands, the tool may have called a service that the agent had stopped.
            if service_is_down(error, arguments) and not {"sandbox", "attempt"} & {*hook.wants}:
                raise Failure("tool", f"{call.name} could not reach its service: {describe(error)}") from error
            # The node may be short of room, or the agent may have asked for too much.
            if isinstance(error, OSError) and error.errno in _SHORTAGES:
                raise Unexplained("tool", f"{call.name} ran out of room: {describe(error)}") from error
            return f"Error: {describe(error)}"
        self._attempt.tools_returned.add(call.name)
        return result

    async def _from_source(self, source: ToolSource, call: ToolCall) -> object:
        try:
            arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            return f"Error: the arguments for {call.name} must be a JSON object. {error}"
        try:
            result = await source.call_tool(self._attempt, call.name, arguments)
        except Failure:
            raise
        except Exception as error:
            self._attempt.note(mishap_of(error, f"tool {call.name}", call.name, source.call_tool, arguments))
            raise Unexplained("tool", f"{call.name} raised {describe(error)}") from error
        self._attempt.tools_returned.add(call.name)
        return result


def _parts(result: object) -> tuple[Part, ...]:
    mixed = isinstance(result, list | tuple) and any(isinstance(item, Image | Text) for item in result)
    items = result if mixed and isinstance(result, list | tuple) else [result]
    parts: list[Part] = []
    text_room, image_room = MAX_TEXT, MAX_IMAGE_BYTES
    for item in items:
        if isinstance(item, Image):
            if len(item.url) <= image_room:
                image_room -= len(item.url)
                parts.append(item)
                continue
            item = "[an image was left out: too large]"
        if text_room > 1 and (text := clip(_text(item), text_room)):
            text_room -= len(text)
            parts.append(Text(text))
    return tuple(parts)


def _text(item: object) -> str:
    if item is None or isinstance(item, str):
        return item or ""
    if isinstance(item, Text):
        return item.text
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    try:
        return to_json(item, fallback=str).decode()
    except ValueError:
        return str(item)
