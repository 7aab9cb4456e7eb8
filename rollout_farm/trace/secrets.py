"""Masks the values of a taskset's secrets in text and in messages."""

import json
import re
from collections.abc import Mapping
from urllib.parse import quote

from msgspec.structs import replace

from rollout_farm.trace.messages import Hosted, Message, Part, Text

_LONG_LINE = 20
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.-]+")


class Secrets:
    """A value such as "1" or "prod" is in any text by chance, so it is masked only where it follows its name."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._masks: dict[str, str] = {}
        clues = set()
        for name, value in values.items():
            mask, value = f"[masked {name}]", value.strip()
            if _is_distinctive(value):
                # A terminal changes the line ends of a private key.
                texts = [value, *(line for line in map(str.strip, value.splitlines()) if len(line) >= _LONG_LINE)]
                found = dict.fromkeys([*texts, quote(value, safe="", errors="replace")], mask)
            else:
                found = {name + joint + value: name + joint + mask for joint in ("=", '="', '": "', "': '") if value}
            for text, masked in found.items():
                clues.add(max(_NEVER_ESCAPED.findall(text), key=len, default=""))
                self._masks[text] = masked
                # Tool arguments are JSON inside JSON, and many a tool's output is too.
                for ascii_only in True, False:
                    self._masks[_escaped(text, ascii_only)] = _escaped(masked, ascii_only)
        self._clues = [clue.encode() for clue in clues]
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._masks, key=len, reverse=True))) or "(?!)")

    def __bool__(self) -> bool:
        return bool(self._masks)

    def may_be_in(self, encoded: bytes) -> bool:
        """A quick look at JSON that has not been decoded."""
        return any(clue in encoded for clue in self._clues)

    def mask(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._masks[match[0]], text) if self._masks else text

    def mask_message(self, message: Message) -> Message:
        """The same object, if it holds none."""
        if not self._masks:
            return message
        calls = [
            replace(call, name=self.mask(call.name), arguments=self.mask(call.arguments)) for call in message.tool_calls
        ]
        content = tuple(map(self._mask_part, message.content))
        masked = replace(message, content=content, reasoning=self.mask(message.reasoning), tool_calls=tuple(calls))
        masked = replace(masked, signature=self.mask(message.signature))  # In Chat it may repeat the reasoning.
        return message if masked == message else masked

    def _mask_part(self, part: Part) -> Part:
        if isinstance(part, Hosted):
            return replace(part, json=self.mask(part.json))
        return Text(self.mask(part.text)) if isinstance(part, Text) else part


def _is_distinctive(value: str) -> bool:
    return len(value) >= 8 or (len(value) >= 6 and not (value.isalpha() or value.isdigit()))


def _escaped(text: str, ascii_only: bool) -> str:
    return json.dumps(text, ensure_ascii=ascii_only)[1:-1]
