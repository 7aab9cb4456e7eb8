"""The interface of a tool-call format. Its text is shielded, so a marker that is a token matches only that token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from rollout_farm.trace.messages import Tools


class WrittenCall(NamedTuple):
    """A call as the model wrote it. If it is broken or cut short, `arguments` is not valid JSON."""

    name: str
    arguments: str


class UnclosedCall(WrittenCall):
    """A call that lacks only its end. If the model ended the reply itself, no more arguments were to come."""

    def closed(self) -> WrittenCall:
        return WrittenCall(self.name, self.arguments + "}")


class LabelledCall(WrittenCall):
    """A call that the model gave an id of its own, by which it expects to find the result."""

    label: str

    @classmethod
    def of(cls, call: WrittenCall, label: str) -> "LabelledCall":
        labelled = cls(*call)
        labelled.label = label
        return labelled


class ToolFormat(ABC):
    opening: str
    """What a call starts with."""
    end_token: str | None = None
    """The token that ends a reply with calls, if other replies end with another."""
    thinking_tags: tuple[str, str] | None = None
    """What the model's reasoning stands between, if probing cannot tell."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def read(self, text: str, tools: Tools) -> tuple[str, Sequence[tuple[str, str]]]:
        """The prose of a reply, and the name and the arguments of each call. It must not raise."""

    @abstractmethod
    def write(self, calls: Sequence[WrittenCall]) -> str:
        """`calls` as the model would write them."""

    def find(self, text: str, start: int = 0) -> int:
        """Where the next call may begin, or -1."""
        return text.find(self.opening, start)

    def describe(self, tools: Tools) -> str:
        """What to add to the system prompt where the template itself shows no tools. Without it they are refused."""
        return ""

    def shown_id(self, call_id: str, name: str, label: str, number: int) -> str:
        """The id that the template gets for call `number`. `label` is that of a `LabelledCall`, or empty."""
        return call_id
