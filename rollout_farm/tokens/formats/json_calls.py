"""Formats in which a call is a JSON object with a name and arguments."""

import json
import re
from collections.abc import Sequence

from rollout_farm.tokens.formats.base import TaggedFormat, ToolFormat, WrittenCall
from rollout_farm.trace.messages import Tools

_DECODER = json.JSONDecoder(strict=False)
_KEY = re.compile(r'\s*[{,]\s*"([^"]*)"\s*:\s*')
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']*)""")
_OBJECT_END = re.compile(r"\s*}")


class Hermes(TaggedFormat):
    """Qwen2.5, Qwen3 and others: `<tool_call>{"name": "ls", "arguments": {}}</tool_call>`."""

    def read_call(self, body: str, closed: bool, tools: Tools) -> WrittenCall:
        call = _read_object(body)[0]
        if closed and call.arguments.endswith("}") and _is_broken(call.arguments):
            # Broken arguments run to the end of the call, whose own last brace is not theirs.
            # With that brace alone gone they would be empty, which tools take for no arguments.
            surplus = call.arguments != "}" and call.arguments.count("}") > call.arguments.count("{")
            return WrittenCall(call.name, call.arguments[:-1] if surplus else call.arguments)
        return call

    def write_call(self, call: WrittenCall) -> str:
        return f"\n{_write_object(call)}\n"


class Llama3(ToolFormat):
    """The whole reply is `{"name": "ls", "parameters": {}}`, perhaps after `<|python_tag|>`."""

    opening = '{"name"'
    _START = re.compile(
        r'<\|python_tag\|>\s*(?={)|\A\s*(?={\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
        r'"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")'
    )

    def read(self, text: str, tools: Tools) -> tuple[str, list[WrittenCall]]:
        start = self._START.search(text)
        return _read_objects(text[: start.start()], text[start.end() :]) if start else (text, [])

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "; ".join(_write_object(call, "parameters") for call in calls)


class Granite(ToolFormat):
    """Granite 3: `<|tool_call|>[{"name": "ls", "arguments": {}}]`.

    Granite 3.1 also spells the marker `<tool_call>`, in ordinary tokens, or leaves it out.
    """

    opening = "<|tool_call|>"
    _START = re.compile(
        r"<\|tool_call\|>\s*\[?|<tool_call>\s*(?:\[|(?={))"
        r'|\A\s*\[(?=\s*{\s*(?:"name"\s*:\s*"[^"]*"\s*,\s*)?"arguments")'
    )

    def read(self, text: str, tools: Tools) -> tuple[str, list[WrittenCall]]:
        start = self._START.search(text)
        return _read_objects(text[: start.start()], text[start.end() :]) if start else (text, [])

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return f"{self.opening}[{', '.join(map(_write_object, calls))}]"


def _is_broken(arguments: str) -> bool:
    try:
        _DECODER.decode(arguments)
    except (ValueError, RecursionError):
        return True
    return False


def _write_object(call: WrittenCall, key: str = "arguments") -> str:
    return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{key}": {call.arguments}}}'


def _read_objects(prose: str, text: str) -> tuple[str, list[WrittenCall]]:
    calls = []
    while True:
        call, text = _read_object(text)
        calls.append(call)
        text = text.lstrip(",; \n")
        if not text.startswith("{"):
            return prose + text.removeprefix("]"), calls


def _read_object(text: str) -> tuple[WrittenCall, str]:
    """The call at the start of `text`, and what follows it. Read key by key, to keep the arguments' own spelling."""
    name, arguments, position = None, None, 0
    while key := _KEY.match(text, position):
        is_arguments = key[1] in ("arguments", "parameters")
        try:
            value, position = _DECODER.raw_decode(text, key.end())
        except (ValueError, RecursionError):
            arguments = text[key.end() :].rstrip("\n") if is_arguments else arguments
            break
        if key[1] == "name" and isinstance(value, str):
            name = value
        elif is_arguments:
            arguments = value if isinstance(value, str) else text[key.end() : position]
    end = _OBJECT_END.match(text, position)
    if name is None:
        name = found[1] if (found := _NAME.search(text)) else ""
    if end and name:
        return WrittenCall(name, arguments or "{}"), text[end.end() :]
    return WrittenCall(name, arguments or text.strip() or "{"), ""
