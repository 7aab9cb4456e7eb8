"""Numbers as people and models write them, in prose or LaTeX. Everything here takes linear time."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

_MAX_DIGITS = 1000
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    r"(?:(?<![\w)}])(?P<sign>-))?(?:(?<![0-9.,/])(?P<whole>[0-9]{1,30}) (?=[0-9]{1,30}/[0-9]))?"
    r"(?P<digits>(?:[1-9][0-9]{0,2}(?:,[0-9]{3}){1,30}(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?P<exponent>[eE][-+]?[0-9]{1,3}(?![0-9]))?(?:/(?P<denominator>[0-9]+(?:\.[0-9]+)?))?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_OPERATOR = r"[-+*/\u00d7\u00f7x]"
WORKING = re.compile(rf"[0-9)] ?{_OPERATOR} ?[(.]?[0-9][^=\n]{{0,80}}=")
"""A calculation, such as "9 * 2 =", in tidy text."""
# What makes a number a part of something larger: the 10 of 2^{10}, the 2 of \sqrt{2}, the 3 of 3\pi or of x + 3.
_BEFORE_A_PART = re.compile(
    r"(?:[A-Za-z]_(?:\{?\w+\}? )?|[\^\u221a\u00b1\u2264\u2265\u2260<]|\b\w ?>"
    r"|\\[a-zA-Z]+|[\]}]\{|[0-9]:(?! )"
    rf"|\b(?:sqrt|log|ln|sin|cos|tan|not|than)|(?:[0-9)}}\u03c0]|\b[a-z]|\\pi) ?{_OPERATOR}) ?[{{(\[]? ?\Z"
)
_AFTER_A_PART = re.compile(
    rf"\.?\\[a-zA-Z]| ?(?:\\[a-zA-Z]|[\^\u03c0\u221a\u00b1\u2264\u2265>\u00b2\u00b3\u2070-\u2079]"
    r"|<(?![/|a-z])|(?:pi|sqrt)\b)"
    rf"|:[0-9]|\([0-9a-z]\b| ?{_OPERATOR} ?(?:[(.]?[0-9]|\\[a-zA-Z]|\u03c0|(?!a [a-z])[a-gi-rt-z]\b(?![-']))"
    r"|(?!(?:[kcm]?[mgl]|s|h|hrs?|mins?|ft|in|lbs?|oz|mph|st|nd|rd|th|am|pm)\b)[a-z]{1,3}\b"
)


def _fraction(found: re.Match[str]) -> str:
    top, bottom = found["top"] or found["a"], found["bottom"] or found["b"]
    negative = (found["sign"] + top + bottom).count("-") % 2
    return f"{'-' if negative else ' '}{top.lstrip('-')}/{bottom.lstrip('-')}"


def _vulgar_fraction(found: re.Match[str]) -> str:
    return " " + unicodedata.normalize("NFKD", found[0]).replace("\N{FRACTION SLASH}", "/")


_STYLED = r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boldsymbol|bm|underline) ?\{([^{}]{0,300})\}"
_DECIMAL = r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?"
_REWRITES: list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\u2212|(?<![\w)])\u2013(?=[0-9])|(?<=[0-9])\u2013", "-"),
        (r"[\uff0d-\uff19]", lambda found: unicodedata.normalize("NFKC", found[0])),
        (r"(?<=[0-9])\*\*(?=[0-9])", "^"),
        (r"\*\*|__|`|\r|\\?[$€£¥₹]|\\!|\\(?:left|right|displaystyle)\b|\\(?=%)", ""),
        (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]{0,3}\}|\\\\(?![a-zA-Z(\[)\]])", "\n"),
        (r"\\{1,2}[()\[\],;: ]|\\q?quad\b|[~&\t\xa0\u2009\u202f]|\^\\circ|\^\{\\circ\}|\\degree\b|\u00b0", " "),
        (r"\{([,.])\}", r"\1"),
        (_STYLED, r" \1 "),
        (_STYLED, r" \1 "),
        (r"\\(?:times|cdot)(?![a-z])", "\u00d7"),
        (r"\\div(?![a-z])", "\u00f7"),
        (r"\\(?:approx|Rightarrow|implies)(?![a-z])|\u2248", "="),
        (r"  +", " "),
        (
            rf"(?P<sign>-?)\\[dtc]?frac ?(?:\{{ ?(?P<top>{_DECIMAL}) ?\}}|(?P<a>[0-9]))"
            rf" ?(?:\{{ ?(?P<bottom>{_DECIMAL}) ?\}}|(?P<b>[0-9]))",
            _fraction,
        ),
        (r"[\u00bc-\u00be\u2150-\u215e]", _vulgar_fraction),
        (r"  +", " "),
        (r"(?<![0-9.,/])[1-9][0-9]{0,2}(?: [0-9]{3}){1,30}(?![0-9/])", lambda found: found[0].replace(" ", ",")),
        (r"(?<=[0-9]) ?[\u00d7*x] ?10\^(?:\{([-+]?[0-9]{1,3})\}|([-+]?[0-9]{1,3})(?![0-9]))", r"e\1\2"),
        (r"(?<=[A-Za-z]) ?\^(?:[23]|\{[23]\})(?![0-9])", ""),
    )
]


@dataclass(frozen=True, slots=True)
class Number:
    start: int
    end: int
    value: Fraction | None
    """None where it is only a part of an expression."""


def tidy(text: str) -> str:
    """Without Markdown, currency signs and the LaTeX that only sets type, and with each number in one piece."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def parse_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    found = _NUMBER.fullmatch(text) or _NUMBER.fullmatch(tidy(text).strip("% \n").removeprefix("+"))
    return _value(found) if found else None


def numbers_in(text: str, question: str = "") -> list[Number]:
    """Of tidy text. "2 million" is 2 if the question asks for millions."""
    numbers = []
    for found in _NUMBER.finditer(text):
        start, end = found.span()
        is_part = _BEFORE_A_PART.search(text, max(start - 16, 0), start) or _AFTER_A_PART.match(text, end)
        value = None if is_part else _value(found)
        if value and (scale := found["scale"]) and re.search(rf"\b(?:in|many) {scale}", question):
            value /= _SCALES[scale]
        numbers.append(Number(start, end, value))
    return numbers


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _MAX_DIGITS or not (denominator := Fraction(found["denominator"] or 1)):
        return None
    size = Fraction(found["digits"].replace(",", "") + (found["exponent"] or "")) / denominator
    return (size + int(found["whole"] or 0)) * _SCALES.get(found["scale"], 1) * (-1 if found["sign"] else 1)
