"""Arguments that stand between tags. Strings have no quotes there, so the tool's schema gives the types."""

import re
from collections.abc import Iterator
from typing import Any

from rollout_farm.tokens.formats.base import UnclosedCall, WrittenCall
from rollout_farm.tokens.formats.marked import broken
from rollout_farm.tokens.formats.values import members, read_json, to_json
from rollout_farm.tokens.marks import unguard
from rollout_farm.trace.messages import Tools

_SCHEMA_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_SAID_TYPES = {"true": {"string"}, "false": {"boolean", "number", "array", "object"}}
_TAG_REMAINS = re.compile(r"</?(?:\S*param|arg_)|(?:parameter|_value|_key)[>=]|</\w*\Z")


class ArgumentTags:
    """`opens` is a pattern with a group `key`, and perhaps one named `string` that says whether the value is one."""

    def __init__(self, opens: str, closes: str, *, own_lines: bool = False) -> None:
        self.tag = re.compile(f"{opens}|(?P<closes>{closes})")
        self._own_lines = own_lines

    def read(self, name: str, text: str, closed: bool, tools: Tools) -> WrittenCall:
        """The call of `name` with the arguments in `text`. An unfinished call becomes unfinished JSON."""
        schema = next((tool.parameters for tool in tools.items if tool.name == name), {})
        properties = found if isinstance(found := schema.get("properties"), dict) else {}
        try:
            values = list(self._values(text, properties))
        except ValueError:
            return broken(name, text)
        written: dict[str, str] = {}
        for tag, value, ended in values:
            key, value = _key(tag), unguard(value)
            value = value.removeprefix("\n") if self._own_lines else value
            value = value.removesuffix("\n") if self._own_lines or not ended else value
            if not (ended or closed) and tag is values[-1][0]:
                written[key] = to_json(value)[:-1]
                break
            said = tag.groupdict().get("string")
            types = _SAID_TYPES.get(said or "") or types_of(properties.get(key), schema)
            if written.setdefault(key, as_json := typed(value, types)) != as_json:
                return broken(name, text)
        arguments = "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in written.items())
        if closed:
            return WrittenCall(name, arguments + "}")
        return (UnclosedCall if values and values[-1][2] else WrittenCall)(name, arguments)

    def _values(self, text: str, properties: dict[str, Any]) -> Iterator[tuple[re.Match[str], str, bool]]:
        """Each argument's opening tag, its value, and whether that has an end. A value may itself hold tags."""
        tags = list(self.tag.finditer(text))
        missing = sum(-1 if tag["closes"] else 1 for tag in tags)
        current, depth, position = None, 0, 0
        for tag, following in zip(tags, [*tags[1:], None], strict=False):
            if current is None:
                if text[position : tag.start()].strip():
                    raise ValueError("text between arguments")
                current, position = None if tag["closes"] else tag, tag.end()
            elif tag[0] == current[0] and tag.start() == position and missing > 0:
                position, missing = tag.end(), missing - 1  # The tag is doubled.
            elif not tag["closes"]:
                before = text[tag.start() - 1]
                if missing > 0 and (before == "\n" or (before not in " '\"" and _key(tag) in properties)):
                    yield current, _without_end(text[position : tag.start()]), False
                    current, position, missing = tag, tag.end(), missing - 1
                else:
                    depth += 1
            elif depth and missing <= 0:
                depth -= 1
            elif not _is_in_value(tag, following, properties, self._own_lines):
                yield current, text[position : tag.start()], True
                current, depth, position = None, 0, tag.end()
        if current:
            yield current, _without_end(text[position:]), False
        elif text[position:].strip():
            raise ValueError("text after the arguments")


def spelled(call: WrittenCall) -> list[tuple[str, str, bool]]:
    """Each argument's name, its value as it stands between tags, and whether it is a string."""
    items = members(call.arguments).items()
    return [(key, value, True) if isinstance(value, str) else (key, to_json(value), False) for key, value in items]


def _key(tag: re.Match[str]) -> str:
    return unguard(tag["key"]).strip().strip("\"'")


def _without_end(value: str) -> str:
    """A value whose closing tag is missing. If the tag is only mangled, nobody knows where the value ends."""
    if _TAG_REMAINS.search(value.rstrip()[-40:]):
        raise ValueError("a mangled tag")
    return value


def _is_in_value(
    tag: re.Match[str], following: re.Match[str] | None, properties: dict[str, Any], own_lines: bool
) -> bool:
    """Whether this closing tag is followed by more of the value, and not by an argument whose tag is mangled."""
    text = tag.string
    if not (following and following["closes"] and (more := text[tag.end() : following.start()].strip())):
        return False
    first = more[:80].partition("\n")[0]
    names_key = any(re.search(rf"(?<![\w\\]){re.escape(key)}(?!\w)", first) for key in properties)
    if text[tag.start() - 1] != " " and (_TAG_REMAINS.search(first) or names_key):
        return False
    as_taught = text[tag.end()] == "\n" and (text[tag.start() - 1] == "\n" or not own_lines)
    return not as_taught or more.startswith("<")


def branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """`schema`, and those that it refers to or chooses between."""
    found: dict[int, dict[str, Any]] = {}
    waiting = [schema]
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += options if isinstance(options := schema.get(key), list) else ()
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)
    return list(found.values())


def types_of(schema: Any, root: dict[str, Any]) -> set[str]:
    types = set()
    for branch in branches(schema, root):
        kinds = branch.get("type")
        types |= {kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if isinstance(kind, str)}
        if isinstance(values := [branch["const"]] if "const" in branch else branch.get("enum"), list):
            types |= {_SCHEMA_TYPES.get(type(value), "string") for value in values}
    return types


def typed(value: str, types: set[str]) -> str:
    """`value` as JSON. What does not fit its type stays a string, for the tool to complain of."""
    if types == {"string"}:
        return to_json(value)
    try:
        parsed, literal, end = read_json(written := value.strip())
    except ValueError:
        return to_json(value)
    kind = _SCHEMA_TYPES.get(type(parsed))
    declared = kind in types or (kind == "integer" and "number" in types)
    # Some templates print values as Python does, so the models write `True` and `['a']`. But "none" is a word.
    plain = literal == written or written in ("True", "False", "None")
    fits = (declared and (plain or kind != "null")) or (plain and "string" not in types)
    return literal if kind and fits and end == len(written) else to_json(value)
