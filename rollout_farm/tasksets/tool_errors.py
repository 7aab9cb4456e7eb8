"""Tells a tool that is broken, or whose service is down, from one that the agent has called badly."""

import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from rollout_farm.trace.outcome import Mishap
from rollout_farm.tracebacks import (
    chain,
    file_of,
    frames,
    instruction_of,
    own_frame,
    place_of,
    source_of,
    was_turned_away,
)

_NEVER_A_REFUSAL = (NameError, AttributeError, ImportError, NotImplementedError)
_TRACEBACK_CHARACTERS = 4000


def mishap_of(
    error: BaseException, title: str, name: str, function: Callable[..., Any], arguments: Mapping[str, Any]
) -> Mishap:
    """`error` came out of `function`, which is the tool `name`. `arguments` are the agent's."""
    home, entries = source_of(function), frames(error)
    first, own = next((entry for entry in entries if file_of(entry) == home), entries[0]), own_frame(error, home)
    text = "".join(traceback.format_exception(type(error), error, first))
    if len(text) > _TRACEBACK_CHARACTERS:
        text = f"{text[: _TRACEBACK_CHARACTERS // 2]}\n[...]\n{text[-_TRACEBACK_CHARACTERS // 2 :]}"

    on_purpose = own is entries[-1] and instruction_of(own) == "RAISE_VARARGS"
    # As when `json.loads` is given one.
    in_library = (value for entry in entries[entries.index(own) + 1 :] for value in entry.tb_frame.f_locals.values())
    unreadable = isinstance(error, ValueError | re.error) and any(
        isinstance(value, str) and value in arguments.values() for value in in_library
    )
    refused = not isinstance(error, _NEVER_A_REFUSAL) and (on_purpose or unreadable or _quotes(error, arguments))
    # As when a calculator passes its argument to `eval`.
    in_agents_code = "<string>" in (file_of(entries[-1]), isinstance(error, SyntaxError) and error.filename)
    broken = None if refused or in_agents_code else name
    cause = f"{title}: {place_of(error, home)}"
    return Mishap("tool_exception", cause, text.encode(errors="replace").decode(), broken_tool=broken)


def service_is_down(error: BaseException, arguments: Mapping[str, Any]) -> bool:
    """Whether a service turned the tool away, at an address that the agent did not choose."""
    if not was_turned_away(error):
        return False
    # Every HTTP client of note, and `socket` itself, holds the address under these names.
    held = (frame.tb_frame.f_locals for each in chain(error) for frame in frames(each))
    address = {str(names[key]) for names in held for key in ("host", "port") if isinstance(names.get(key), str | int)}
    texts = [str(value) for value in arguments.values()]
    return not any("://" in text or address & {*re.split(r"[:/]", text)} - {""} for text in texts)


def _quotes(error: BaseException, arguments: Mapping[str, Any]) -> bool:
    """Whether the error quotes an argument, as `KeyError: 'pear'` does, or `invalid literal for int()`."""
    message = str(error)[:_TRACEBACK_CHARACTERS].casefold()
    texts = (str(value).strip().casefold() for value in arguments.values())
    return any(text and text in message and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", message) for text in texts)
