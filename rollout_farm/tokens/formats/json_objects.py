"""Reads JSON that holds a call, or the arguments of one. Valid arguments keep the model's own spelling."""

import re

from rollout_farm.tokens.formats.base import LabelledCall, WrittenCall
from rollout_farm.tokens.formats.marked import Reading, broken
from rollout_farm.tokens.formats.values import read_json, to_json

CALL_START = r"""{\s*["']?(?:name|arguments|parameters|type|function)["':]"""

_KEY = re.compile(r"""\s*+(?:[{,]\s*+["']?|")([^"'\s:{}]*+)["']?\s*+:\s*+""")
_NAME = re.compile(r"""\bname["'\s:]{2,9}([^"'\s,]*)""")
_OBJECT_END = re.compile(r"\s*+,?\s*+}")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_FENCE = re.compile(r"\s*+(?:```\w*+)?\s*+")
_LIST_START = re.compile(_FENCE.pattern + r"\[?\s*+")
_BETWEEN = re.compile(r"[\s,;]*+(?={)")
_DEBRIS = re.compile(r"[\s,;}\]]*+(?:```\s*+)?")


def write_object(call: WrittenCall, key: str = "arguments") -> str:
    return f'{{"name": {to_json(call.name)}, "{key}": {call.arguments}}}'


def read_objects(text: str, closed: bool) -> Reading:
    """One or more of `{"name": ..., "arguments": ...}`, perhaps in a list or a code fence."""
    calls, position = [], _end_of(_LIST_START, text, 0)
    while True:
        call, end = _read_object(text, position, closed)
        if not (following := _BETWEEN.match(text, end)):
            break
        calls.append(call)
        position = following.end()
    prose = _prose_after(text, end, closed)
    return [*calls, broken(call.name, text[position:]) if prose is None else call], prose or ""


def read_arguments(name: str, text: str, closed: bool) -> Reading:
    """The call of `name` whose arguments are the JSON at the start of `text`."""
    start = _end_of(_FENCE, text, 0)
    if closed and not text[start:].strip("` \n"):
        return [WrittenCall(name, "{}")], ""
    written = text[start:].rstrip().removesuffix("```").rstrip()
    # The last brace may be missing, unless it could as well be an inner one.
    mended = written + "}" if closed and written != "{" and not written.endswith(("}", ",")) else text[start:]
    try:
        value, spelled, end = read_json(mended)
    except ValueError:
        return [broken(name, written)], ""
    prose = _prose_after(mended, end, closed)
    return [broken(name, text) if prose is None else WrittenCall(name, _arguments(value, spelled))], prose or ""


def _end_of(optional: re.Pattern[str], text: str, position: int) -> int:
    found = optional.match(text, position)
    return found.end() if found else position


def _prose_after(text: str, end: int, closed: bool) -> str | None:
    """None if the rest may be more of the arguments, which a stray quote or brace has ended early."""
    rest = text[_end_of(_DEBRIS, text, end) :]
    if not rest:
        return ""
    return None if closed or rest[0] in "\"'" or rest.rstrip("]` \n").endswith("}") else text[end:].lstrip(",;}]")


def _arguments(value: object, spelled: str) -> str:
    """Some models write their arguments as a string that holds JSON, as the OpenAI API does."""
    return "{}" if value is None else value.strip() or "{}" if isinstance(value, str) else spelled


def _read_object(text: str, start: int, closed: bool) -> tuple[WrittenCall, int]:
    """The call at `start`, and its end. It is read key by key, so that broken arguments still have their name."""
    values, arguments, position = {}, None, start
    while key := _KEY.match(text, position):
        try:
            value, spelled, position = read_json(text, key.end())
        except ValueError:
            if key[1] not in _ARGUMENT_KEYS:
                break
            written = text[key.end() :].strip()
            # Broken arguments run to the end of the call, whose own last brace is not theirs.
            surplus = closed and written.endswith("}") and written.count("}") > written.count("{")
            return broken(_name_in(text, start), written[:-1] if surplus else written), len(text)
        if key[1] == "function" and isinstance(value, dict) and "function" not in value:
            inner = _read_object(spelled, 0, closed=True)[0]
            values["name"], arguments = inner
        elif key[1] in _ARGUMENT_KEYS and arguments is None:
            arguments = _arguments(value, spelled)
        else:
            values[key[1]] = value
    name = values.pop("name", None)
    end = _OBJECT_END.match(text, position)
    # The last brace may be missing, unless it could as well be an inner one. An id that is cut short does no harm.
    at_end = not end and text[position:].strip() in ("", "]") and not re.search(r"[^{]}\s*+}\Z", arguments or "")
    finished = end or (arguments and (at_end or (key and key[1] == "id")))
    if values.get("type") == "function":
        del values["type"]
    label = values.pop("id", None) if arguments else None
    if not (finished and isinstance(name, str)) or (arguments and values):
        return broken(_name_in(text, start), text[start:]), len(text)
    call = WrittenCall(name.strip(), arguments or to_json(values))  # Some write the arguments beside the name.
    return LabelledCall.of(call, label) if isinstance(label, str) else call, end.end() if end else len(text)


def _name_in(text: str, start: int) -> str:
    return found[1] if (found := _NAME.search(text, start)) else ""
