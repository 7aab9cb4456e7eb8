"""The built-in ways to compare a reply with an answer. All but `math` run in the actor's loop, in linear time."""

import re
import unicodedata
from contextlib import suppress
from itertools import product
from typing import Any

from rollout_farm.tasksets.final_answer import boxes, final_number, hedges, hedges_formulas, standing, without_asides
from rollout_farm.tasksets.numbers import parse_number
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.trace import Trace

_ZERO_DECIMALS = re.compile(r"(-?[0-9]+)\.0+")
_PROSE = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{3}|\$|\\[(\[]")
_IN_MATH_MODE = re.compile(r"\$+([^$]+)\$+|\\[(\[](.+)\\[)\]]", re.DOTALL)


def plain(text: str) -> str:
    """The text stripped, and "4.0" as "4": tools that save tables turn one into the other."""
    text = text.strip()
    return found[1] if (found := _ZERO_DECIMALS.fullmatch(text)) else text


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
    given = final_number(trace.last_reply, _question(task))
    # Whole answers are exact. Others allow for the 15 digits that a spreadsheet keeps.
    return given is not None and abs(given - expected) <= (0 if expected.denominator == 1 else abs(expected) / 10**9)


def _question(task: Task) -> str:
    return (task.prompt if isinstance(task.prompt, str) else "".join(each.text for each in task.prompt[-1:]))[-4000:]


def math(task: Task, trace: Trace) -> bool:
    """Whether math-verify finds the reply's answer equal to the task's. It uses signals, so it needs a main thread."""
    from math_verify.errors import TimeoutException

    try:
        return _verify(task, trace.last_reply.rpartition("</think>")[2].strip())
    except TimeoutException:
        # By itself math-verify would give 0, even where the node was only busy. After an exception it is asked again.
        raise TimeoutError("math-verify ran out of time on the reply") from None


def _verify(task: Task, reply: str) -> bool:
    from math_verify import parse

    def read(latex: str) -> list[Any]:
        return list(parse(f"\\boxed{{{latex}}}", raise_on_error=True))

    if reply == (answer := task.answer or ""):
        return True
    if worked := boxes(answer):
        answer = worked[-1].text
    elif found := _IN_MATH_MODE.fullmatch(answer):
        answer = found[1] or found[2]
    expected, given = read(answer), list(dict.fromkeys(box.text for box in standing(reply, boxes(reply))))
    if (value := parse_number(answer)) is not None:
        # math-verify takes the last number in prose, whatever the words round it say.
        if hedges(reply, _question(task)):
            return False
        if (stated := final_number(reply, _question(task))) is not None and (stated == value or not given):
            return round(stated, 6) == round(value, 6)  # As math-verify rounds.
    if given:  # Several boxes are one answer in several forms, or the members of a set.
        if all(_same(expected, read(each)) for each in given):
            return True
        return len(given) > 1 and _same(expected, read(",".join(given)))
    # "$x = 1$ or $x = 2$" is one answer where a set is asked for.
    is_set = any(getattr(each, "is_FiniteSet", False) and len(each) > 1 for each in expected)
    if _PROSE.search(reply) and not is_set and hedges_formulas(reply, _question(task)):
        return False
    reply = without_asides(reply)
    # A bare expression has nothing round it by which math-verify could find it.
    return _same(expected, parse(reply, raise_on_error=True) if _PROSE.search(reply) else read(reply.removesuffix(".")))


def _same(expected: list[Any], given: list[Any]) -> bool:
    """Each holds what math-verify made of a text: an expression if it could, and the text."""
    from math_verify import verify

    for one, other in product(expected, given):
        with suppress(Exception):  # SymPy raises all sorts on things that cannot be compared.
            if verify(one, other, raise_on_error=True):
                return True
    return False
