"""Formats in which a call is the tool's name, a separator, and the arguments as a JSON object."""

import re
from collections.abc import Sequence

import xxhash

from rollout_farm.tokens.formats.base import LabelledCall, WrittenCall
from rollout_farm.tokens.formats.json_objects import read_arguments, read_objects
from rollout_farm.tokens.formats.marked import MarkedFormat, Reading
from rollout_farm.tokens.formats.values import to_json
from rollout_farm.trace.messages import Tools


def _deepseek_token(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = map(
    _deepseek_token, ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end")
)


class DeepSeekV3(MarkedFormat):
    """DeepSeek V3 and R1: `function`, a separator, the name, and the arguments in a code fence."""

    opening = _CALLS
    opens = f"{_CALLS}|{_CALL}"
    closes = f"{_CALL_END}|{_CALLS_END}"
    head = bare = rf"(?<![\w.-])[\w.-]++{_SEPARATOR}"
    _NAME = re.compile(rf"(?:function\s*+{_SEPARATOR}\s*+(?=\w))?([\w.-]*+)\s*+(?:{_SEPARATOR})?")

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        name = self._NAME.match(body)
        assert name, "all of the pattern is optional"
        return read_arguments(name[1], body[name.end() :], closed)

    def write(self, calls: Sequence[WrittenCall]) -> str:
        written = (f"{_CALL}function{_SEPARATOR}{name}\n```json\n{text}\n```{_CALL_END}" for name, text in calls)
        return _CALLS + "\n".join(written) + _CALLS_END

    def describe(self, tools: Tools) -> str:
        """These templates print calls and results, but no tools. The layout follows DeepSeek V3.1's model card."""
        listed = "".join(
            f"\n### {tool.name}\nDescription: {tool.description}\n\nParameters: {to_json(tool.parameters)}\n"
            for tool in tools.items
        )
        example = self.write([WrittenCall("tool_call_name", "tool_call_arguments")])
        return (
            f"## Tools\nYou have access to the following tools:\n{listed}\n"
            f"IMPORTANT: ALWAYS adhere to this exact format for tool use:\n{example}\n\n"
            "`tool_call_name` is the name of one of the tools, and `tool_call_arguments` is JSON that follows its "
            "parameters. To call several tools, write one call after another."
        )


class DeepSeekV31(DeepSeekV3):
    """DeepSeek V3.1: the name, a separator and the arguments."""

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return _CALLS + "".join(f"{_CALL}{name}{_SEPARATOR}{text}{_CALL_END}" for name, text in calls) + _CALLS_END


class KimiK2(MarkedFormat):
    """`<|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>{}<|tool_call_end|>`, in a section of calls."""

    opening = "<|tool_calls_section_begin|>"
    opens = r"<\|tool_calls?(?:_section)?_begin\|>"
    closes = r"<\|tool_calls?(?:_section)?_end\|>"
    head = r"functions\."
    bare = r"[\w.:-]++<\|tool_call_argument_begin\|>"
    _NAME = re.compile(r"(?:functions\.)?([\w.-]*+)(?::(\d*+))?\s*+(?:<\|tool_call_argument_begin\|>)?")

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        name = self._NAME.match(body)
        assert name, "all of the pattern is optional"
        [call], prose = read_arguments(name[1], body[name.end() :], closed)
        return [LabelledCall.of(call, name[2] or "")], prose

    def write(self, calls: Sequence[WrittenCall]) -> str:
        written = "".join(
            f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{text}<|tool_call_end|>"
            for number, (name, text) in enumerate(calls)
        )
        return f"{self.opening}{written}<|tool_calls_section_end|>"

    def shown_id(self, call_id: str, name: str, label: str, number: int) -> str:
        """The id is all that names the tool in the prompt, and the model copies its form."""
        return f"functions.{name}:{label if label.isdigit() else number}"


class Mistral(MarkedFormat):
    """`[TOOL_CALLS]ls[ARGS]{}`. Before 2025 it was `[TOOL_CALLS][{"name": "ls", "arguments": {}, "id": "..."}]`."""

    opening = "[TOOL_CALLS]"
    opens = r"\[TOOL_CALLS\]"
    _NAME = re.compile(r"([\w.-]++)\s*+(?:\[CALL_ID\](\w*+))?(?:\[ARGS\])?")
    _UNMARKED = re.compile(r"(?:\A|(?<=[}\n]))[\w.-]++(?:\[CALL_ID\]\w*+)?\[ARGS\]")
    _ID_LENGTH = 9

    def read(self, text: str, tools: Tools) -> tuple[str, list[WrittenCall]]:
        if "[ARGS]" in text:
            text = self._UNMARKED.sub(lambda start: self.opening + start[0], text)
        return super().read(text, tools)

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        if not (name := self._NAME.match(body)):
            return read_objects(body, closed)
        [call], prose = read_arguments(name[1], body[name.end() :], closed)
        return [LabelledCall.of(call, name[2] or "")], prose

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "".join(f"{self.opening}{name}[ARGS]{text}" for name, text in calls)

    def shown_id(self, call_id: str, name: str, label: str, number: int) -> str:
        """The templates that print ids take only those of nine characters."""
        fitting = (each for each in (label, call_id) if len(each) == self._ID_LENGTH)
        return next(fitting, None) or xxhash.xxh3_64_hexdigest(call_id.encode(errors="replace"))[: self._ID_LENGTH]


class Harmony(MarkedFormat):
    """gpt-oss: a message to the tool, as in ` to=functions.ls<|channel|>commentary json<|message|>{}<|call|>`."""

    opening = " to=functions."
    end_token = "<|call|>"
    opens = r"<\|start\|>assistant|\A(?= to=)"
    closes = r"<\|(?:call|end)\|>"
    _RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]*)")

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        header, begun, arguments = body.partition("<|message|>")
        if not begun and (start := body.find("{")) >= 0:
            header, arguments = body[:start], body[start:]
        name = self._RECIPIENT.search(header)
        return read_arguments(name[1] if name else "", arguments, closed and bool(begun))

    def write(self, calls: Sequence[WrittenCall]) -> str:
        written = (f"{self.opening}{name}<|channel|>commentary json<|message|>{text}" for name, text in calls)
        return "<|call|><|start|>assistant".join(written)
