"""Rules that block or rewrite what passes between an agent and its model."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from pydantic import model_validator

from rollout_farm.errors import ConfigError, Unexplained, describe
from rollout_farm.plugins import load_object
from rollout_farm.settings import Settings
from rollout_farm.trace.messages import Hosted, Message, Part, Text, ToolCall

Target = Literal["tool_result", "tool_call", "hosted_result"]


@dataclass(frozen=True, slots=True)
class Block:
    """What a rewriting function returns in order to withhold a text. The agent gets `message` in its place."""

    message: str = "Blocked by policy."


Edit = Callable[[str], str | Block | None]


class Rewrite(Settings):
    """One `[[rewrites]]` section."""

    on: Target
    """The rule reads this kind of text. A "hosted_result" comes from a provider's own tool, such as its web search."""
    tool: str = "*"
    """The rule applies only where this glob matches the tool's name, or the type of a hosted block."""
    pattern: str | None = None
    """A match of this regular expression blocks the whole result or call, unless there is a `replace`."""
    replace: str | None = None
    """Each match becomes this text, as in `re.sub`."""
    message: str = Block().message
    """The agent is told this in place of a blocked result or call."""
    function: str | None = None
    """In place of a `pattern`, name a quick function as "file.py:name". It takes the text, and returns a new one, an
    `rf.Block`, or None for no change.
    """

    @model_validator(mode="after")
    def _one_way_to_match(self) -> Self:
        if (self.pattern is None) == (self.function is None) or (self.function and self.replace is not None):
            raise ValueError("give either a pattern, with or without replace, or a function")
        try:
            re.sub(self.pattern or "", self.replace or "", "")
        except (re.error, IndexError) as error:
            raise ValueError(f"the pattern or its replacement is not valid: {error}") from None
        return self

    def compile(self, folder: Path) -> Edit:
        if self.function:
            function: Edit = load_object(self.function, folder)
            if not callable(function):
                raise ConfigError(f"rewrites: {self.function} is not a function")
            return function
        pattern, replace = re.compile(self.pattern or ""), self.replace
        if replace is None:
            return lambda text: Block(self.message) if pattern.search(text) else None
        return lambda text: pattern.sub(replace, text)


class Rules:
    def __init__(self, rewrites: Sequence[Rewrite], folder: Path) -> None:
        self._rules = [(rewrite, rewrite.compile(folder)) for rewrite in rewrites]
        self.touch_results = any(rewrite.on == "tool_result" for rewrite in rewrites)
        self.touch_replies = any(rewrite.on != "tool_result" for rewrite in rewrites)

    def result(self, message: Message, tool: str) -> Message:
        edited = self._edit("tool_result", tool, message.text)
        if edited == message.text:
            return message
        content = (Text(edited.message),) if isinstance(edited, Block) else (Text(edited), *message.images)
        return msgspec.structs.replace(message, content=content)

    def reply(self, message: Message) -> Message:
        content: list[Part] = []
        calls: list[ToolCall] = []
        for part in message.content:
            if isinstance(part, Hosted):
                edited = self._edit_json("hosted_result", part.kind, part.json)
                part = Text(edited.message) if isinstance(edited, Block) else Hosted(part.dialect, part.kind, edited)
            content.append(part)
        for call in message.tool_calls:
            edited = self._edit_json("tool_call", call.name, call.arguments)
            if isinstance(edited, Block):
                content.append(Text(edited.message))
            else:
                calls.append(ToolCall(call.id, call.name, edited))
        rewritten = msgspec.structs.replace(message, content=tuple(content), tool_calls=tuple(calls))
        return message if rewritten == message else rewritten

    def _edit(self, target: Target, tool: str, text: str) -> str | Block:
        for rewrite, edit in self._rules:
            if rewrite.on != target or not fnmatch.fnmatchcase(tool, rewrite.tool):
                continue
            try:
                edited = edit(text)
                if not isinstance(edited, str | Block | None):
                    raise TypeError(f"it returned {type(edited).__name__}, not a text, a Block or None")
            except Exception as error:
                raise Unexplained("proxy", f"the rewrite {rewrite.function} failed: {describe(error)}") from error
            if isinstance(edited, Block):
                return edited
            text = text if edited is None else edited
        return text

    def _edit_json(self, target: Target, tool: str, json: str) -> str | Block:
        """Rules see each string as the tool would, so an escape hides nothing and an edit cannot break the JSON."""
        blocks: list[Block] = []

        def walk(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: walk(item) for key, item in value.items()}
            if isinstance(value, list):
                return [walk(item) for item in value]
            edited = self._edit(target, tool, value) if isinstance(value, str) else value
            if isinstance(edited, Block):
                blocks.append(edited)
            return edited

        try:
            before = msgspec.json.decode(json)
            after = walk(before)
        except (ValueError, RecursionError):
            return self._edit(target, tool, json)
        return blocks[0] if blocks else json if after == before else msgspec.json.encode(after).decode()


class RewrittenResults:
    """One trace's rewritten tool results. Each is judged once, so a rewrite holds on every later turn."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._by_digest: dict[bytes, Message] = {}
        self.originals: dict[bytes, Message] = {}
        """By the digest of the rewritten message."""

    def apply(self, messages: list[Message]) -> list[Message]:
        if not self._rules.touch_results:
            return messages
        tools = {call.id: call.name for message in messages for call in message.tool_calls}
        return [self._result(m, tools.get(m.tool_call_id, "")) if m.role == "tool" else m for m in messages]

    def _result(self, message: Message, tool: str) -> Message:
        if message.digest not in self._by_digest:
            rewritten = self._by_digest[message.digest] = self._rules.result(message, tool)
            if rewritten is not message:
                self.originals[rewritten.digest] = message
        return self._by_digest[message.digest]
