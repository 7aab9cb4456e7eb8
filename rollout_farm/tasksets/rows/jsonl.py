"""JSON objects, one to a line or in an array, whichever the file's name promised."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from rollout_farm.documents import flaw_in
from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.rows.row import Row

_SPACE = re.compile(r"\s*")
_NEXT_ROW = re.compile(r"\n(?=[^\s\]}])")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def json_rows(lines: Iterator[str], name: str) -> Iterator[Row]:
    """Lazy while each line is one object. From the first that is not, the rest is read as one text."""
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            continue
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError):
            value, end = None, 0
        if not isinstance(value, dict) or end < len(text):
            yield from _document_rows("".join(chain([line], lines)), name, number)
            return
        yield _row(value, text, f"{name}, line {number}")


def _document_rows(text: str, name: str, line: int) -> Iterator[Row]:
    at, counted, in_array = 0, 0, False
    while (at := _skip_space(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] in (",]" if in_array else ",["):
            in_array = in_array if text[at] == "," else text[at] == "["
            at += 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            flaw = str(error)
            if isinstance(error, json.JSONDecodeError):
                found = line + text.count("\n", at, error.pos)
                place = f"column {error.colno}" if found == line else f"line {found}"
                flaw = f"this is not valid JSON ({error.msg}, at {place})"
            if in_array:
                raise ConfigError(f"{name}, line {line}: {flaw}") from None
            yield Row({}, f"{name}, line {line}", flaw=flaw)
            at = following.end() if (following := _NEXT_ROW.search(text, at)) else len(text)
            continue
        yield _row(value, text[at:end], f"{name}, line {line}")
        at = end
    if in_array:
        raise ConfigError(f"{name}, line {line}: the file ends before the array's closing ']'; was it cut short?")


def _skip_space(text: str, at: int) -> int:
    return found.end() if (found := _SPACE.match(text, at)) else at


def _row(value: Any, source: str, where: str) -> Row:
    if not isinstance(value, dict):
        return Row({}, where, flaw=f"a row must be a JSON object, not {value!r:.60}")
    if "\\u" in source and _SURROGATE_ESCAPE.search(source):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return Row({}, where, flaw="a \\u escape is half of a character; was the text cut short?")
    if len(source) > 100 and source.count("[") + source.count("{") > 100 and (flaw := flaw_in(value)):
        return Row({}, where, flaw=flaw)
    return Row(value, where)
