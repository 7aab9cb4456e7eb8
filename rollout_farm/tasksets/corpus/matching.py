"""Compares short answers by their words, so that case, punctuation and the way a number is written do not count."""

import re
import unicodedata

from rollout_farm.tasksets.numbers import parse_number

_UNSPACED = r"\u0e00-\u0eff\u3040-\u9fff"
# To `re`, the vowel signs of Indic scripts are not letters.
_LETTER = rf"[^\W0-9_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff]"
_WORD = re.compile(rf"(?:(?<!\w)-)?[0-9]+(?:[.,][0-9]+)*|[{_UNSPACED}]|(?:{_LETTER})+[+#]*")
_MARK = re.compile(r"\banswer[*_]{0,2}(?: is\b:?|:)", re.IGNORECASE)


def words(text: str) -> tuple[str, ...]:
    found = _WORD.findall(unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-"))
    return tuple(word if word[-1].isalpha() or (n := parse_number(word)) is None else str(n) for word in found)


def gives(reply: str, answer: str) -> bool:
    """Whether what follows the reply's last "Answer:", or else all of it, is `answer` and no more.

    So listing candidates or pasting a passage gains nothing.
    """
    return bool(wanted := _bare(answer)) and _bare(_MARK.split(reply)[-1]) == wanted


def mentions(text: str, answer: str) -> bool:
    return bool(wanted := _bare(answer)) and f" {' '.join(wanted)} " in f" {' '.join(words(text))} "


def _bare(answer: str) -> tuple[str, ...]:
    found = words(answer)
    return found[1:] if len(found) > 1 and found[0] in ("a", "an", "the") else found
