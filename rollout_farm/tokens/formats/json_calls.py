"""Formats in which a call is a JSON object with a name and arguments."""

import re
from collections.abc import Sequence
from itertools import islice

from rollout_farm.tokens.formats.base import WrittenCall
from rollout_farm.tokens.formats.json_objects import CALL_START, read_arguments, read_objects, write_object
from rollout_farm.tokens.formats.marked import MarkedFormat, Reading
from rollout_farm.trace.messages import Tools

_UNMARKED = re.compile(rf"(?:```(?:json)?\n)?(?:\[\s{{0,9}})?{CALL_START}|\A\s*+\"name\":")
_MOST_TRIES = 20


class _ObjectFormat(MarkedFormat):
    head = CALL_START
    unmarked_after_prose = False

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        return read_objects(body, closed)

    def read(self, text: str, tools: Tools) -> tuple[str, list[WrittenCall]]:
        """JSON with no marker is a call only if it names one of the tools, and nothing follows it."""
        prose, calls = super().read(text, tools)
        for start in () if calls else islice(_UNMARKED.finditer(text), _MOST_TRIES):
            if (before := text[: start.start()]).strip() and not self.unmarked_after_prose:
                break
            found, after = read_objects(text[start.start() :], closed=False)
            if not after.strip() and any(tool.name == found[0].name for tool in tools.items):
                return before, found
        return prose, calls


class Hermes(_ObjectFormat):
    """Qwen2.5, Qwen3 and others: `<tool_call>{"name": "ls", "arguments": {}}</tool_call>`."""

    opening = opens = "<tool_call>"
    closes = "</tool_call>"

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "\n".join(f"<tool_call>\n{write_object(call)}\n</tool_call>" for call in calls)


class MiniMaxM1(_ObjectFormat):
    """`<tool_calls>`, a line of `{"name": "ls", "arguments": {}}` for each call, and `</tool_calls>`."""

    opening = opens = "<tool_calls>"
    closes = "</tool_calls>"

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "\n".join(["<tool_calls>", *map(write_object, calls), "</tool_calls>"])


class Llama3(_ObjectFormat):
    """The whole reply is `{"name": "ls", "parameters": {}}`, perhaps after `<|python_tag|>`.

    Meta's prompts also teach `<function=ls>{}</function>`.
    """

    opening = '{"name"'
    opens = (
        r'<\|python_tag\|>|<function=|\A\s*+(?={\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
        r'"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")'
    )
    closes = "</function>"
    unmarked_after_prose = True

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        name = re.match(r"([\w.-]+)>", body)
        return read_arguments(name[1], body[name.end() :], closed) if name else read_objects(body, closed)

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "; ".join(write_object(call, "parameters") for call in calls)


class Granite(_ObjectFormat):
    """Granite 3: `<|tool_call|>[{"name": "ls", "arguments": {}}]`.

    Granite 3.1 also spells the marker `<tool_call>`, in ordinary tokens, or leaves it out.
    """

    opening = "<|tool_call|>"
    opens = r'<\|tool_call\|>|<tool_call>(?=\s*[\[{])|\A\s*+\[(?=\s*{\s*(?:"name"\s*:\s*"[^"]*"\s*,\s*)?"arguments")'

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return f"{self.opening}[{', '.join(map(write_object, calls))}]"


class Inkling(MarkedFormat):
    """A message of its own for each call: `ls<|content_invoke_tool_json|>{"name": "ls", "args": {}}`."""

    opening = "<|content_invoke_tool_json|>"
    opens = r"(?:<\|message_model\|>[^<]*+)?<\|content_invoke_tool_\w+\|>"
    closes = r"<\|end_message\|>"

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        return read_objects(body, closed)

    def write(self, calls: Sequence[WrittenCall]) -> str:
        written = (f"{call.name}{self.opening}{write_object(call, 'args')}<|end_message|>" for call in calls)
        return "<|message_model|>".join(written)
