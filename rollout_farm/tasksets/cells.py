"""From the cells of a row to a task's prompt and answer."""

import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rollout_farm.tasksets.answers import plain
from rollout_farm.tasksets.numbers import parse_number
from rollout_farm.tasksets.rows import Row
from rollout_farm.trace.messages import Image, Message, Part, Role, Text

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}\b)")
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}(\.\d{3})+)(,\d+([eE][-+]?\d+)?)?", re.ASCII)


def text_of(value: Any) -> str:
    """The same text for 4, 4.0 and "4"."""
    if isinstance(value, str):
        return plain(value)
    if isinstance(value, float | Decimal):
        return plain(format(Decimal(str(value)), "f"))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return plain(str(value))


class DecimalMarks:
    """Watches the answers of a file with no declared decimal mark, for one such as 1,234 that could have either."""

    def __init__(self) -> None:
        self._has_decimal_comma = False
        self._doubtful: tuple[Row, str] | None = None

    def see(self, row: Row, value: Any) -> None:
        text = _bare(value) if isinstance(value, str) else ""
        if _EITHER_MARK.fullmatch(text):
            self._doubtful = self._doubtful or (row, value)
            # Spreadsheets use semicolons where the comma is the decimal mark, and tabs everywhere.
            self._has_decimal_comma |= row.delimiter == ";" or (row.delimiter == "\t" and "," in text)
        elif "," in text and _DECIMAL_COMMA.fullmatch(text):
            self._has_decimal_comma = True
        if self._doubtful and self._has_decimal_comma:
            row, value = self._doubtful
            raise row.error(f'the answer {value!r} reads two ways; set decimal = "." or decimal = ","')


def _bare(number: str) -> str:
    return _GROUPING_SPACE.sub("", number.strip()).replace("\N{MINUS SIGN}", "-").strip("$€£% \xa0")


def number_of(row: Row, value: Any, decimal: str | None) -> str:
    """A numeric answer with a decimal point and no grouping. `decimal` is the file's decimal mark, if known."""
    text = text_of(value)
    if isinstance(value, str):
        text = _bare(value)
        comma = decimal == "," or (decimal is None and row.delimiter in (";", "\t") and "," in text)
        if comma and _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
    if (number := parse_number(text)) is None:
        hint = 'set decimal = ","' if _DECIMAL_COMMA.fullmatch(text) else 'correct it, or try reward = "math"'
        raise row.error(f"the answer {value!r:.60} is not a number; {hint}")
    decimals = Decimal(number.numerator) / number.denominator
    is_decimal = number.denominator > 1 and "/" not in text and ("." in text or Fraction(decimals) == number)
    return format(decimals, "f") if is_decimal else str(number)


def prompt_of(row: Row, value: Any) -> str | tuple[Message, ...]:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return text_of(value)
    if not isinstance(value, list) or not value:
        raise row.error(f"the prompt must be text or a list of chat messages, not {value!r:.60}")
    messages = tuple(_message(row, item) for item in value)
    if messages[-1].role != "user":
        raise row.error(f"the prompt's last message must be the user's, not the {messages[-1].role}'s")
    return messages


def _message(row: Row, item: Any) -> Message:
    role = _ROLES.get(str(item.get("role")).lower()) if isinstance(item, dict) else None
    if role is None or not isinstance(item.get("content"), str | list) or item.get("tool_calls"):
        raise row.error(f"a chat message needs a role ({', '.join(_ROLES)}) and content alone, not {item!r:.100}")
    if isinstance(item["content"], str):
        return Message.of(role, item["content"])
    return Message(role, tuple(_part(row, part) for part in item["content"]))


def _part(row: Row, part: Any) -> Part:
    match part:
        case {"type": "text", "text": str(text)}:
            return Text(text)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return Image(url)
    raise row.error(f"a message's parts must be of type 'text' or 'image_url', not {part!r:.100}")
