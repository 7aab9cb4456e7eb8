"""The interface of a tool-call format. Its text is shielded, so a marker that is a token matches only that token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from rollout_farm.trace.messages import Tools


class WrittenCall(NamedTuple):
    """A call as the model wrote it. If it is broken or cut short, `arguments` is not valid JSON."""

    name: str
    arguments: str


class ToolFormat(ABC):
    opening: str
    """What a call starts with."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def read(self, text: str, tools: Tools) -> tuple[str, Sequence[tuple[str, str]]]:
        """The prose of a reply, and the name and the arguments of each call. It must not raise."""

    @abstractmethod
    def write(self, calls: Sequence[WrittenCall]) -> str:
        """`calls` as the model would write them. It is used only with a template that leaves earlier calls out."""


class TaggedFormat(ToolFormat):
    """Each call stands between `<tool_call>` and `</tool_call>`."""

    opening = "<tool_call>"
    closing = "</tool_call>"

    def read(self, text: str, tools: Tools) -> tuple[str, list[WrittenCall]]:
        prose, *blocks = text.split(self.opening)
        calls = []
        for block in blocks:
            body, closed, after = block.partition(self.closing)
            calls.append(self.read_call(body.lstrip(), bool(closed), tools))
            prose += after if after.strip() else ""
        return prose, calls

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return "\n".join(self.opening + self.write_call(call) + self.closing for call in calls)

    @abstractmethod
    def read_call(self, body: str, closed: bool, tools: Tools) -> WrittenCall: ...

    @abstractmethod
    def write_call(self, call: WrittenCall) -> str: ...
