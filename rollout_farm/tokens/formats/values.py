"""Values as models write them: JSON, Python's literals, Gemma's, or a mixture. What is in doubt is a ValueError."""

import json
import re
from typing import Any, NoReturn

GEMMA_QUOTE = '<|"|>'

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""('{3}|"{3}|'|")((?:\\.|(?!\1)[^\\])*+)\1""", re.DOTALL)
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?(?![\w.])", re.ASCII)
_WORD = re.compile(r"(?i:true|false|null|none)\b")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_BARE_KEY = re.compile(r"[^\s:,{}\[\]<\"'][^:,{}\[\]<\"'\n]*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", **{char: char for char in "\\'\"/"}}
_BRACKETS = {"[": "]", "(": ")", "{": "}"}


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_constant=_no_constant)


def is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def members(arguments: str) -> dict[str, Any]:
    """The arguments of a call by name, for a format that cannot write them as they are."""
    try:
        return dict(json.loads(arguments).items())
    except (ValueError, AttributeError, RecursionError):
        return {"arguments": arguments}


def skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def read_json(text: str, position: int = 0) -> tuple[Any, str, int]:
    """The value at `position`, its JSON, and its end. The JSON is the model's own spelling, if that is valid."""
    try:
        value, end = _DECODER.raw_decode(text, position)
    except (ValueError, RecursionError):
        value, end = read_value(text, position)
        return value, to_json(value), end
    return value, text[position:end], end


def read_value(
    text: str, position: int, *, python: bool = False, depth: int = 100, in_list: bool = False
) -> tuple[Any, int]:
    """The value at `position`, and its end. Only in `python` does an unknown escape stand for itself."""
    position = skip_space(text, position)
    if text.startswith(GEMMA_QUOTE, position):
        end = text.index(GEMMA_QUOTE, start := position + len(GEMMA_QUOTE))
        return text[start:end], end + len(GEMMA_QUOTE) * (1 + text.startswith(GEMMA_QUOTE * 2, end))
    if string := _STRING.match(text, position):
        return unescape(string[2], python=python), string.end()
    if (number := _NUMBER.match(text, position)) and abs(float(number[0])) != float("inf"):
        return json.loads(number[0]), number.end()
    if word := _WORD.match(text, position):
        return _WORDS[word[0].lower()], word.end()
    if not depth or not (closer := _BRACKETS.get(text[position : position + 1])):
        raise ValueError("no value")
    keys, values = [], []
    position = skip_space(text, position + 1)
    while not text.startswith(closer, position):
        if closer == "}":
            bare = _BARE_KEY.match(text, position)
            key, position = (bare[0].rstrip(), bare.end()) if bare else read_value(text, position, depth=0)
            keys.append(key)
            position = _after(":", text, position)
        value, position = read_value(text, position, python=python, depth=depth - 1, in_list=closer == "]")
        values.append(value)
        position = skip_space(text, position)
        if closer == "}" and text.startswith("]", position) and not isinstance(value, dict) and in_list:
            return dict(zip(keys, values, strict=True)), position  # The list's end is also that of its last item.
        if text.startswith(",", position) or not (
            text.startswith(closer, position) or _ends_gemma_string(text, position)
        ):
            position = _after(",", text, position)
    return dict(zip(keys, values, strict=True)) if closer == "}" else values, position + 1


def unescape(written: str, *, python: bool) -> str:
    def meant(escape: re.Match[str]) -> str:
        if len(escape[1]) > 1:
            return chr(int(escape[1][1:], 16))
        if escape[1] not in _ESCAPED and not python:
            raise ValueError("an unknown escape")  # In "C:\dir\new", it shows that the known one is not meant either.
        return _ESCAPED.get(escape[1], escape[0])

    text = _ESCAPE.sub(meant, written)
    # Halves of a pair are joined now, as the second half could be taken for a mark.
    return re.sub("[\ud800-\udbff][\udc00-\udfff]", lambda pair: json.loads(json.dumps(pair[0])), text)


def _ends_gemma_string(text: str, position: int) -> bool:
    """Its quote is a token that no string holds, so a comma after it adds nothing."""
    return text.endswith(GEMMA_QUOTE, 0, position) and bool(re.match(r"\w+:", text[position : position + 80]))


def _after(sign: str, text: str, position: int) -> int:
    position = skip_space(text, position)
    if not text.startswith(sign, position):
        raise ValueError(f"no {sign}")
    return skip_space(text, position + 1)
