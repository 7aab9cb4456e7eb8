"""The built-in ways to compare a reply with an answer. They run in the actor's loop, so each takes linear time."""

import re
import unicodedata
from fractions import Fraction

from rollout_farm.tasksets.task import Task
from rollout_farm.trace.trace import Trace

_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<sign>-)[$€£]?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3}){1,30}(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?P<exponent>[eE][-+]?[0-9]{1,3}(?![0-9]))?(?:/(?P<denominator>[0-9]+))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}")
_MIXED_FRACTION = re.compile(r"(?<![0-9.,])([0-9]{1,30}) ?\\[dt]?frac\{([0-9]{1,30})\}\{([0-9]{1,30})\}")
_LATEX_GROUPING = re.compile(r"(?<=[0-9])(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=[0-9]{3})")
_DASH_AS_MINUS = re.compile(r"\u2212|(?<![\w)])\u2013(?=[0-9])")
_POWER_OF_UNIT = re.compile(r"(?<=[A-Za-z}])\^(?:[23]|\{[23]\})(?![0-9])")
# What makes a number a part of something larger: the 10 of 2^{10}, the 2 of \sqrt{2}, the 3 of 3\pi.
_BEFORE_A_PART = re.compile(r"(?:\^|\\sqrt|\u221a)[{(]?\Z")
_AFTER_A_PART = re.compile(r" ?(?:\\pi\b|\u03c0|\\sqrt|\u221a)")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,200}\}){0,200})\}")
_MARKED = re.compile(r"####[ \t]*([-$€£0-9.,/]+)[ \t]*$", re.MULTILINE)
_ZERO_DECIMALS = re.compile(r"(-?[0-9]+)\.0+")
_MAX_DIGITS = 1000


def plain(text: str) -> str:
    """The text stripped, and "4.0" as "4": tools that save tables turn one into the other."""
    text = text.strip()
    return found[1] if (found := _ZERO_DECIMALS.fullmatch(text)) else text


def parse_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    found = _NUMBER.fullmatch(_tidy(text).strip("$€£% ").removeprefix("+"))
    return _value(found) if found else None


def final_number(reply: str) -> Fraction | None:
    """The one number that counts as the reply's answer, so that listing many gains nothing.

    It is the last number in the last \\boxed{}, else that of the last "#### N" line, else the last one of all.
    """
    text = _POWER_OF_UNIT.sub("", _tidy(reply))
    text = (_BOXED.findall(text) or _MARKED.findall(text) or [text])[-1]
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    start, end = numbers[-1].span()
    is_part = _BEFORE_A_PART.search(text[max(start - 8, 0) : start]) or _AFTER_A_PART.match(text, end)
    return None if is_part else _value(numbers[-1])


def _tidy(text: str) -> str:
    text = _LATEX_GROUPING.sub(",", _DASH_AS_MINUS.sub("-", text)).replace("{,}", ",").replace("\\$", "$").strip()
    text = _MIXED_FRACTION.sub(lambda found: f"{int(found[1]) * int(found[3]) + int(found[2])}/{found[3]}", text)
    return _LATEX_FRACTION.sub(r"\1/\2", text)


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _MAX_DIGITS or not (denominator := int(found["denominator"] or 1)):
        return None
    return Fraction((found["sign"] or "") + found["digits"].replace(",", "") + (found["exponent"] or "")) / denominator


def _comparable(text: str) -> str:
    return plain(unicodedata.normalize("NFC", text))


def exact(task: Task, trace: Trace) -> bool:
    return _comparable(trace.last_reply) == _comparable(task.answer or "")


def contains(task: Task, trace: Trace) -> bool:
    """Whether the reply holds the answer, in any case, and not as part of a longer word or number."""
    answer = _comparable(task.answer or "").casefold()
    # Only scripts that put spaces between words have edges to check: these end before the CJK blocks.
    letter = r"[^\W\u0e00-\U0010ffff]"
    before = rf"(?<!{letter})" if re.match(letter, answer) else ""
    after = rf"(?!{letter})" if re.match(letter, answer[-1:]) else ""
    if parse_number(answer) is not None:
        before += r"(?<![0-9][.,])(?<!-)"
        after = (r"0*" if "." in answer else r"(?:\.0+)?") + after + r"(?![.,][0-9])"
    return re.search(before + re.escape(answer) + after, _comparable(trace.last_reply).casefold()) is not None


def number(task: Task, trace: Trace) -> bool:
    if (expected := parse_number(task.answer or "")) is None:
        raise ValueError(f"the answer of task {task.id!r} is not a number: {task.answer!r:.60}")
    given = final_number(trace.last_reply)
    # Whole answers are exact. Others allow for the 15 digits that a spreadsheet keeps.
    return given is not None and abs(given - expected) <= (0 if expected.denominator == 1 else abs(expected) / 10**9)
