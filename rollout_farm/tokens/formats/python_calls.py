"""Formats that write a call much as a program would: `ls(path=".")`, or Gemma's `call:ls{path:<|"|>.<|"|>}`.

Python's own parser would refuse a tool named `web-search`, an argument named `from`, and a string of several lines.
"""

import re
from collections.abc import Sequence
from typing import Any

from rollout_farm.tokens.formats.base import WrittenCall
from rollout_farm.tokens.formats.json_objects import CALL_START, read_arguments, read_objects
from rollout_farm.tokens.formats.marked import MarkedFormat, Reading, broken
from rollout_farm.tokens.formats.values import GEMMA_QUOTE, members, read_value, skip_space, to_json, unescape
from rollout_farm.trace.messages import Tools

_NAME = re.compile(r"[\s,;\[]*+([\w.-]++)\s*+\(")
_KEY = re.compile(r"\s*+([^\s=,()'\"]++)\s*+=\s*+")
_LIST_END = re.compile(r"[\s,;\]]*+\Z")
_AFTER_VALUE = r"\s*+(?:,\s*+[\w.-]++\s*+=|,?\s*+\)(?:[\s,;\]]*+\Z|[\s,;]++[\w.-]++\())"
_VALUE_END = re.compile(_AFTER_VALUE)


class _PythonFormat(MarkedFormat):
    head = r"\[?(?<![\w.-])[\w.-]++\("
    quote = r"""(?<!\\)["']"""

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        if re.match(rf"\[?\s*+{CALL_START}", body):
            return read_objects(body, closed)
        calls: list[WrittenCall] = []
        position = 0
        while name := _NAME.match(body, position):
            try:
                arguments, position = _read_arguments(body, name.end(), _parameters(name[1], tools))
            except ValueError:
                return [*calls, broken(name[1], body[name.end() - 1 :])], ""
            calls.append(WrittenCall(name[1], to_json(arguments)))
        if calls and _LIST_END.match(body, position):
            return calls, ""
        if calls and not closed and body.startswith("]", position):
            return calls, body[position + 1 :]
        if calls and (following := re.match(r"[\s,;]++([\w.-]++)", body[position:])):
            return [*calls, broken(following[1], body[position:])], ""
        # What is left may be more of the last call, which a stray quote has ended early.
        return [*calls[:-1], broken(calls[-1].name if calls else "", body)], ""


class Lfm2(_PythonFormat):
    """`<|tool_call_start|>[ls(path='.')]<|tool_call_end|>`."""

    opening = "<|tool_call_start|>"
    opens = r"<\|tool_call_start\|>"
    closes = r"<\|tool_call_end\|>"

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return f"{self.opening}[{', '.join(map(_write_call, calls))}]<|tool_call_end|>"


class Olmo3(_PythonFormat):
    """`<function_calls>ls(path=".")</function_calls>`, with a line for each call."""

    opening = opens = "<function_calls>"
    closes = "</function_calls>"

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return self.opening + "\n".join(map(_write_call, calls)) + self.closes


class Gemma4(MarkedFormat):
    """`<|tool_call>call:ls{path:<|"|>.<|"|>}<tool_call|>`. Strings are not escaped."""

    opening = "<|tool_call>"
    end_token = "<|tool_response>"
    opens = r"<\|tool_call>"
    closes = r"<tool_call\|>"
    head = r"call:"
    bare = r"call:[\w.-]++\{"
    quote = re.escape(GEMMA_QUOTE)
    _NAME = re.compile(r"(?:call\s*+:|:)?\s*+([\w.:-]*+)")

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        name = self._NAME.match(body)
        assert name, "all of the pattern is optional"
        return read_arguments(name[1], body[name.end() :], closed)

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "".join(f"{self.opening}call:{name}{_gemma_value(members(text))}<tool_call|>" for name, text in calls)


def _gemma_value(value: Any, depth: int = 100) -> str:
    if isinstance(value, dict) and depth:
        return "{" + ",".join(f"{key}:{_gemma_value(item, depth - 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and depth:
        return "[" + ",".join(_gemma_value(item, depth - 1) for item in value) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)


def _write_call(call: WrittenCall) -> str:
    return f"{call.name}({', '.join(f'{key}={to_json(value)}' for key, value in members(call.arguments).items())})"


def _parameters(name: str, tools: Tools) -> list[str]:
    properties = next((tool.parameters.get("properties") for tool in tools.items if tool.name == name), None)
    return list(properties) if isinstance(properties, dict) else []


def _read_arguments(text: str, position: int, parameters: list[str]) -> tuple[dict[str, Any], int]:
    """The arguments up to the closing bracket, and its end. Those without a name take the schema's, in order."""
    arguments: dict[str, Any] = {}
    while not text.startswith(")", position := skip_space(text, position)):
        if key := _KEY.match(text, position):
            name, start = key[1], key.end()
        elif list(arguments) == parameters[: len(arguments)] != parameters:
            name, start = parameters[len(arguments)], position
        else:
            raise ValueError("an argument without a name")
        if name in arguments:
            raise ValueError("an argument is given twice")
        arguments[name], position = read_value(text, start, python=True)
        if key and text[start] in "'\"" and not _VALUE_END.match(text, position):
            arguments[name], position = _unescaped_string(text, start) or (arguments[name], position)
        position = skip_space(text, position)
        if not text.startswith((",", ")"), position):
            raise ValueError("no comma")
        position += text[position] == ","
    return arguments, position + 1


def _unescaped_string(text: str, start: int) -> tuple[str, int] | None:
    """Some of LFM2's templates do not escape quotes, so the model writes `code='print('a')'`."""
    quote = text[start]
    end = re.compile(f"{quote}(?={_AFTER_VALUE})").search(text, start + 1)
    if not end:
        return None
    inner = text[start + 1 : end.start()]
    quotes = re.findall(rf"(?<![\w\\]){quote}|(?<!\\){quote}(?!\w)", inner)  # But not the one in "it's".
    if len(quotes) % 2 or re.search(rf"{quote}(?:[\w.-]++=|\)?[\s,;]++[\w.-]++\s*+[(=])", inner):
        return None
    return unescape(inner, python=True), end.end()
