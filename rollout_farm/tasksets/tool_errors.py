"""Tells a tool that is broken from one that the agent has called badly, as far as one exception can."""

import dis
import inspect
import re
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from rollout_farm.trace.outcome import Mishap

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<")
_RAISE = dis.opmap["RAISE_VARARGS"]
_NEVER_A_REFUSAL = (NameError, AttributeError, ImportError, NotImplementedError)
_TRACEBACK_CHARACTERS = 4000


def mishap_of(
    error: BaseException, title: str, name: str, function: Callable[..., Any], arguments: Mapping[str, Any]
) -> Mishap:
    """`error` came out of `function`, which is the tool `name`. `arguments` are the agent's."""
    home = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")
    entries = _entries(error.__traceback__)
    entries = entries[next((at for at, entry in enumerate(entries) if _file(entry) == home), 0) :]
    own = next((entry for entry in reversed(entries) if _is_own(_file(entry), home)), entries[-1])
    cause = f"{title}: {type(error).__name__} at {Path(_file(own)).name}:{own.tb_lineno}"
    text = "".join(traceback.format_exception(type(error), error, entries[0]))
    if len(text) > _TRACEBACK_CHARACTERS:
        text = f"{text[: _TRACEBACK_CHARACTERS // 2]}\n[...]\n{text[-_TRACEBACK_CHARACTERS // 2 :]}"

    on_purpose = own is entries[-1] and own.tb_frame.f_code.co_code[own.tb_lasti] == _RAISE
    refused = not isinstance(error, _NEVER_A_REFUSAL) and (on_purpose or _quotes(error, arguments))
    # As when a calculator passes its argument to `eval`.
    in_agents_code = "<string>" in (_file(entries[-1]), isinstance(error, SyntaxError) and error.filename)
    broken = None if refused or in_agents_code else name
    return Mishap("tool_exception", cause, text.encode(errors="replace").decode(), broken_tool=broken)


def _entries(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _file(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


def _is_own(file: str, home: str) -> bool:
    return Path(file).parent == Path(home).parent or not file.startswith(_LIBRARIES)


def _quotes(error: BaseException, arguments: Mapping[str, Any]) -> bool:
    """Whether the error quotes an argument, as `KeyError: 'pear'` does, or `invalid literal for int()`."""
    message = str(error)[:_TRACEBACK_CHARACTERS].casefold()
    texts = (str(value).strip().casefold() for value in arguments.values())
    return any(text and text in message and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", message) for text in texts)
