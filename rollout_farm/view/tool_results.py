"""Whether a tool's result says that it failed. A trace has only the text, which each harness words in its own way."""

import re

from rollout_farm.trace.messages import Message

_EDGE = 400
"""Harnesses put the status before or after the output, which may quote any status itself."""
_WORDINGS = (
    r"^\[?exit (?:code|status):? ",
    r"\b(?:process|command) (?:exited|failed|finished) with (?:exit )?code:? ",
    r"^<returncode>",
    r'^[{\s]*"returncode": ',
)
_STATUS = re.compile(rf"(?:{'|'.join(_WORDINGS)})(-?[1-9]\d*)", re.IGNORECASE | re.MULTILINE)
_KILLED = re.compile(r"\[killed after \S+ seconds\]\Z")
_ERROR = ("Error: ", "<tool_use_error>")


def failure_in(message: Message) -> str | None:
    """A few words, such as "exit 1"."""
    if message.role != "tool":
        return None
    text = message.text.strip()
    if _KILLED.search(text[-_EDGE:]):
        return "timed out"
    if status := _STATUS.search(text[-_EDGE:]) or _STATUS.search(text[:_EDGE]):
        return f"exit {status[1]}"
    return "error" if text.startswith(_ERROR) else None
