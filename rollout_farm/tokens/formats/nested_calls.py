"""MiniMax M3's format, in which lists and objects are tags too. A token of its own comes before every tag."""

import re
from collections.abc import Sequence
from typing import Any

from rollout_farm.tokens.formats.base import WrittenCall
from rollout_farm.tokens.formats.marked import MarkedFormat, Reading, broken
from rollout_farm.tokens.formats.tagged_values import branches, typed, types_of
from rollout_farm.tokens.formats.values import members, to_json
from rollout_farm.tokens.marks import unguard
from rollout_farm.trace.messages import Tools

_SIGN = "]<]minimax[>["
_TAG = re.compile(re.escape(_SIGN) + r"<(/?)([^<>\n]*+)>")
_NAME = re.compile(r"""\s*+["']?([^"'<>\s]*+)["']?\s*+>""")
_DEEPEST = 100

_Content = str | list[tuple[str, "_Content"]]


class MiniMaxM3(MarkedFormat):
    """`<invoke name="ls"><paths><item>.</item></paths></invoke>`, in a list."""

    opening = f"{_SIGN}<tool_call>"
    opens = re.escape(_SIGN) + r"<(?:tool_call>|invoke\s++name\s*+=)"
    closes = re.escape(_SIGN) + "</(?:tool_call|invoke)>"
    head = re.escape(_SIGN)
    value_tag = re.compile(re.escape(_SIGN) + r"<(?P<closes>/)?+(?!invoke\b|tool_call>)[^<>\n]*+>")

    def read_body(self, body: str, closed: bool, tools: Tools) -> Reading:
        if not (name := _NAME.match(body)):
            return [broken("", body)], ""
        schema = next((tool.parameters for tool in tools.items if tool.name == name[1]), {})
        arguments = _elements(body[name.end() :]) if closed else None
        if arguments is None:
            return [broken(name[1], body[name.end() :])], ""
        return [WrittenCall(name[1], _object(arguments, schema, schema))], ""

    def write(self, calls: Sequence[WrittenCall]) -> str:
        written = (f'{_SIGN}<invoke name="{name}">{_write(members(text))}{_SIGN}</invoke>\n' for name, text in calls)
        return f"{self.opening}\n{''.join(written)}{_SIGN}</tool_call>"


def _elements(text: str) -> list[tuple[str, _Content]] | None:
    """None if the tags do not pair up, or text stands between them."""
    stack: list[tuple[str, list[tuple[str, _Content]]]] = [("", [])]
    position = 0
    for tag in _TAG.finditer(text):
        before, position = text[position : tag.start()], tag.end()
        if not tag[1] and not before.strip() and len(stack) < _DEEPEST:
            stack.append((tag[2], []))
        elif tag[1] and len(stack) > 1 and tag[2] == stack[-1][0] and not (stack[-1][1] and before.strip()):
            key, children = stack.pop()
            stack[-1][1].append((unguard(key), children or unguard(before)))
        elif not tag[1] or tag[2] == "item" or not text.endswith(tag[0], 0, tag.start()):
            return None  # A doubled end is let pass, unless it may be that of an empty item.
    return stack[0][1] if len(stack) == 1 and not text[position:].strip() else None


def _object(elements: list[tuple[str, _Content]], schema: Any, root: dict[str, Any]) -> str:
    listed = [each["properties"] for each in branches(schema, root) if isinstance(each.get("properties"), dict)]
    values = (_value(content, {"anyOf": [each.get(key) for each in listed]}, root) for key, content in elements)
    return "{" + ", ".join(f"{to_json(key)}: {value}" for (key, _), value in zip(elements, values, strict=True)) + "}"


def _value(content: _Content, schema: Any, root: dict[str, Any]) -> str:
    types = types_of(schema, root)
    if isinstance(content, str) and (content.strip() or "string" in types):
        return typed(content, types)
    if isinstance(content, str):
        return "[]" if "array" in types else "{}" if "object" in types else "null"
    if any(key != "item" for key, _ in content) or ("object" in types and "array" not in types):
        return _object(content, schema, root)
    items = {"anyOf": [each.get("items") for each in branches(schema, root)]}
    return "[" + ", ".join(_value(item, items, root) for _, item in content) + "]"


def _write(value: Any, depth: int = _DEEPEST // 2) -> str:
    if depth and isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else (("item", item) for item in value)
        return "".join(f"{_SIGN}<{key}>{_write(item, depth - 1)}{_SIGN}</{key}>" for key, item in pairs)
    return value if isinstance(value, str) else "" if value is None else to_json(value)
