"""Marks that travel through a template inside the text, and are taken out before it is tokenised.

They are lone surrogates, which `scrub` removes from all outside text, so no message can forge one.
"""

import re
from typing import NamedTuple

GUARD = "\udc00"
"""Put inside text that spells a control token, so that neither the template nor the tokenizer takes it for one."""
_START, _END, _CLOSE = "\udc01", "\udc02", "\udc03"
_MARK = re.compile(f"([{_START}{_END}])(\\d+){_CLOSE}")


class Span(NamedTuple):
    start: int
    end: int


def scrub(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, as JSON can carry them and tokenizers cannot."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def unguard(text: str) -> str:
    return text.replace(GUARD, "")


def mark(text: str, label: int, *, trimmed: bool = True) -> str:
    """If the template may trim `text`, the marks go inside its outer whitespace, where they do not prevent that."""
    core = text.strip() if trimmed else text
    before, _, after = text.partition(core) if core else (text, "", "")
    return f"{before}{_START}{label}{_CLOSE}{core}{_END}{label}{_CLOSE}{after}"


def unmark(marked: str) -> tuple[str, dict[int, Span]]:
    """The text without its marks, and where each label stood. Of a label printed twice, the first counts."""
    parts = _MARK.split(marked)
    starts: dict[int, int] = {}
    spans: dict[int, Span] = {}
    position = 0
    for text, kind, label in zip(parts[::3], parts[1::3], map(int, parts[2::3]), strict=False):
        position += len(text)
        if kind == _START:
            starts.setdefault(label, position)
        else:
            spans.setdefault(label, Span(starts.get(label, position), position))
    return "".join(parts[::3]), spans


class MarkedStr(str):
    """A string whose marks survive `repr`, which is how a template prints a list or a mapping."""

    def __repr__(self) -> str:
        escapes = r"\\(?:u(dc0[0-3])|.)"
        return re.sub(escapes, lambda match: chr(int(match[1], 16)) if match[1] else match[0], str.__repr__(self))
