"""Finds secrets by their shape, or by the name that they stand under. Every pattern takes linear time."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

MARK = "[REDACTED]"

_NAME = (
    r"(?:password|passwd|passphrase|[_-]pass|[_;-]pwd|(?-i:_KEY)|secret|token|credentials?"
    r"|(?:api|access|account|private|secret|signing|encryption)[ _-]?key)"
)
_VALUE = r"""(?:\\?"(?P<a>[^"\n]{1,4096}?)\\?"|'(?P<b>[^'\n]{1,4096})'|(?P<c>[^\s"'\\]{4,}))"""
_BY_SHAPE = (
    r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,9}-----.*?(?:-----END [A-Z ]{0,50}-----|\Z)",
    r"(?:(?<![A-Za-z0-9])|(?<=\\n))(?i:sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-"
    r"|AIza|ya29\.|hf_|npm_|pypi-|gsk_|xai-)(?=[\w-]{0,200}[A-Z0-9])[\w-]{16,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",
    r"hooks\.slack\.com/services/(?P<a>[\w/]+)",
    r"://[^\s/:@]{0,200}:(?P<a>[^\s/]{1,200})@",
    r"(?i)\b(?:bearer|authorization\\?[\"']?[:=] ?\\?[\"']?(?:basic|token)) +(?P<a>[\w.~+/=-]{12,})",
    r"(?i)\bcookie: *(?P<a>[\w.-]{1,100}=[^\n\"']+)",
    r"\bcurl\b[^\n]{0,300}? (?:-u|--user) *[\"']?[^\s:]{1,100}:(?P<a>[^\s\"']+)",
    r"(?i)[?&](?:key|sig|signature|x-amz-signature)=(?P<a>[\w%.~+/=-]{8,})",
)
_BY_NAME = (
    rf"""(?i){_NAME}\\?["']?[ \t]{{0,9}}(?::=|=>|[:=](?!=))[ \t]{{0,9}}{_VALUE}""",
    # As a label in Markdown, and as an element of XML.
    rf"(?i){_NAME}(?::(?:\*\*|__)|(?:\*\*|__|`):)[ \t]{{0,9}}{_VALUE}",
    rf"(?i)<[\w:.-]{{0,40}}{_NAME}>(?P<a>[^<\n]{{1,4096}})</",
    rf"(?i)--[\w-]{{0,30}}{_NAME} +(?!-){_VALUE}",
    # In prose, only a word with a digit or in quotes is taken for the secret: "my password is wrong" has none.
    rf"""(?i){_NAME} (?:is|was):? (?=["']|\S{{0,200}}\d){_VALUE}""",
)
_IS_NAME = re.compile(rf"(?i)(?:{_NAME}|authorization|cookie)\Z")
_RANDOM = re.compile(r"[A-Za-z0-9+_-]{32,}")
_CODE = re.compile(r"[$<{\[(]|[A-Za-z_.]+[(\[]|(?:None|null|true|false|True|False|str|string|bytes)\W*\Z")
# From the widest to the narrowest, as a secret may hold punctuation, or stand between it in a path or an address.
_WORDS = tuple(map(re.compile, (r"""[^\s"'`\\]+""", r"""[^\s"'`=:,;()<>\[\]{}\\]+""", r"[\w-]+")))
_PUNCTUATION = ".,;:!?)]}`"
_MOST_KNOWN = 1_000_000


class Redactor:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [re.compile(pattern) for pattern in (*_BY_SHAPE, *_BY_NAME)]
        self._users_patterns = [re.compile(pattern) for pattern in patterns]
        self._known: set[str] = set()

    def learn(self, text: str) -> None:
        """A secret that this text gives away is from now on also found where it stands alone."""
        for start, end in self._spans(text):
            secret = text[start:end].rstrip(_PUNCTUATION)
            if 8 <= len(secret) <= 200 and re.search(r"\d", secret) and len(self._known) < _MOST_KNOWN:
                self._known.add(_match_key(secret))

    def text(self, text: str) -> str:
        found = (word for pattern in _WORDS for word in pattern.finditer(text))
        words = ((word.start(), word[0].rstrip(_PUNCTUATION)) for word in found)
        known = [(start, start + len(word)) for start, word in words if _match_key(word) in self._known]
        pieces, done = [], 0
        for start, end in sorted([*self._spans(text), *known]):
            if start >= done:
                pieces += [text[done:start], MARK]
            done = max(done, end)
        return "".join(pieces) + text[done:]

    def value(self, value: Any, name: str = "") -> Any:
        """Anything that JSON holds."""
        if isinstance(value, dict):
            return {self.text(key): self.value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, name) for item in value]
        if value and type(value) in (str, int) and _IS_NAME.search(name):
            return MARK
        return self.text(value) if isinstance(value, str) else value

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for found in (found for pattern in self._patterns for found in pattern.finditer(text)):
            start, end = found.span(found.lastgroup or 0)
            if found.lastgroup != "c":
                yield start, end
            elif not _CODE.match(found["c"]):
                yield start, start + len(found["c"].rstrip(",;.)]}`") or found["c"])
        yield from (found.span() for found in _RANDOM.finditer(text) if _looks_random(found[0]))
        yield from (found.span() for pattern in self._users_patterns for found in pattern.finditer(text) if found[0])


def _match_key(word: str) -> str:
    """A model that repeats a secret may change its case, or stop before its end."""
    start = word[:12]
    return (start if any(map(str.isdigit, start)) else word).lower()


def _looks_random(word: str) -> bool:
    """It changes between capitals, small letters and digits more often than a name does. A hash has only two kinds."""
    kinds = [char.isupper() + 2 * char.isdigit() for char in word if char.isalnum()]
    changes = sum(one != other for one, other in pairwise(kinds))
    return len(set(kinds)) == 3 and changes > 0.42 * len(kinds)
