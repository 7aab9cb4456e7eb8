"""Formats that write each argument between tags. Strings have no quotes, so the tool's schema gives the types."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from rollout_farm.tokens.formats.base import TaggedFormat, WrittenCall
from rollout_farm.tokens.marks import unguard
from rollout_farm.trace.messages import Tools

# Qwen3-Coder's and Nemotron's templates print these as Python does, so the models write them that way.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCHEMA_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class Qwen3Coder(TaggedFormat):
    """Also Qwen3.5 and Nemotron 3: `<tool_call><function=ls><parameter=path>.</parameter></function></tool_call>`."""

    _NAME = re.compile(r"<function=([^>\n]*)>?")
    # A value may itself hold `</parameter>`: the real one is followed by another tag of the call.
    _ARGUMENT = re.compile(
        r"\s*<parameter=([^>\n]*)>\n?(.*?)(?:\n?(</parameter>)(?=\s*(?:<parameter=|</function>|\Z))|\Z)", re.DOTALL
    )

    def read_call(self, body: str, closed: bool, tools: Tools) -> WrittenCall:
        if not (name := self._NAME.match(body)):
            return WrittenCall("", body or "{")
        rest = body[name.end() :]
        ended = rest.rstrip().endswith("</function>")
        rest = rest.rstrip().removesuffix("</function>") if ended else rest
        return _read_arguments(name[1].strip(), rest, self._ARGUMENT, closed or ended, tools)

    def write_call(self, call: WrittenCall) -> str:
        arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _spelled(call))
        return f"\n<function={call.name}>\n{arguments}</function>\n"


class Glm(TaggedFormat):
    """GLM-4.5 and later: `<tool_call>ls<arg_key>path</arg_key><arg_value>.</arg_value></tool_call>`."""

    _ARGUMENT = re.compile(r"\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)(?:(</arg_value>)|\Z)", re.DOTALL)

    def read_call(self, body: str, closed: bool, tools: Tools) -> WrittenCall:
        name = re.split(r"[\n<{]", body, maxsplit=1)[0]
        return _read_arguments(name.strip(), body[len(name) :], self._ARGUMENT, closed, tools)

    def write_call(self, call: WrittenCall) -> str:
        arguments = "".join(
            f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in _spelled(call)
        )
        return f"{call.name}\n{arguments}"


def _read_arguments(name: str, text: str, argument: re.Pattern[str], closed: bool, tools: Tools) -> WrittenCall:
    """`argument` captures a key, a value and its closing tag. An unfinished call becomes unfinished JSON."""
    schema = next((tool.parameters for tool in tools.items if tool.name == name), {})
    properties = schema.get("properties")
    members, position = [], 0
    while match := argument.match(text, position):
        key, value, position = unguard(match[1]).strip(), unguard(match[2]), match.end()
        if not match[3]:
            members.append(f"{_quoted(key)}: {_quoted(value)[:-1]}")
            return WrittenCall(name, "{" + ", ".join(members))
        types = set(_types(properties.get(key), schema, set())) if isinstance(properties, dict) else set()
        members.append(f"{_quoted(key)}: {_typed(value, types)}")
    if closed and text[position:].strip():
        return WrittenCall(name, text.strip())
    return WrittenCall(name, "{" + ", ".join(members) + "}" * closed)


def _types(schema: Any, root: dict[str, Any], seen: set[tuple[int, int]], depth: int = 4) -> Iterator[str]:
    if not isinstance(schema, dict) or not depth or (id(schema), depth) in seen:
        return
    seen.add((id(schema), depth))
    kinds = schema.get("type")
    yield from (kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if isinstance(kind, str))
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        yield from (_SCHEMA_TYPES.get(type(value), "string") for value in values)
    for key in ("anyOf", "oneOf", "allOf"):
        for option in options if isinstance(options := schema.get(key), list) else ():
            yield from _types(option, root, seen, depth - 1)
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        yield from _types(target, root, seen, depth - 1)


def _typed(value: str, types: set[str]) -> str:
    """`value` as JSON. What does not fit its type stays a string, for the tool to complain of."""
    literal = _PYTHON_WORDS.get(value.strip(), value.strip())
    try:
        kind = _SCHEMA_TYPES.get(type(msgspec.json.decode(literal)))
    except (ValueError, RecursionError):
        return _quoted(value)
    fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return literal if kind and fits else _quoted(value)


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _spelled(call: WrittenCall) -> list[tuple[str, str]]:
    try:
        arguments = json.loads(call.arguments).items()
        return [(key, value if isinstance(value, str) else _quoted(value)) for key, value in arguments]
    except (ValueError, AttributeError, RecursionError):
        return [("arguments", call.arguments)]
