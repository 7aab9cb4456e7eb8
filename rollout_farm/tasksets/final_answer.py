"""Finds the one answer that a reply gives. It never sees the right one, so a list of guesses cannot gain."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from rollout_farm.tasksets.numbers import WORKING, Number, numbers_in, tidy

# These bound the work on a reply of any length.
_MOST_STATEMENTS = 32
_LONGEST_BOX = 2000
_LONGEST_SENTENCE = 1200

_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?\{| (?=[-0-9]))")
_MARK = re.compile(
    r"####(?= ?-?[0-9.][0-9.,/]{0,99}(?<![0-9]\.)(?:%| [a-z]{1,20})?\.? ?$)"
    r"|<answer>|\u7b54\u6848[\u662f\u4e3a:\uff1a]{1,2}"
    r"|\b(?i:answer)(?:(?: to (?:the|this|your) \w{1,12})? (?:is|would be|should be|must be)\b ?:?"
    r"|\"? ?[:=\uff1a]| ?$)",
    re.MULTILINE,
)
_SENTENCE_END = re.compile(r"[.!?](?= [^a-z0-9]| ?$)|[\n\u3002]|</answer>")
_ALTERNATIVE = r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may)(?: also)? be)\b"
_FILLER = r"(?:it|it's|is|be|could|might|may|also|even|else|just|about|the|answer|boxed)\b"
_OFFERS_ANOTHER = re.compile(rf"{_ALTERNATIVE}(?:\W{{1,4}}{_FILLER}){{0,5}}\W{{0,6}}\Z", re.IGNORECASE)
_LISTS_ANOTHER = re.compile(r"[%} ]{0,3}(?:[,;|/]|,? ?and|to)? ?")
_BULLET = re.compile(r"[-*\u2022,;.\s]*")
_ASIDE = re.compile(
    rf"(?<=[\w%.}}] )\((?! ?{_ALTERNATIVE})"
    r"(?=[^()\n]{0,200}(?:[A-Za-z]{2}|[0-9] ?[*+\u00d7]))[^()\n]{0,200}\)"
)
_RETRACTION = re.compile(
    r"\b(?:wait|actually|oops|mistake|error|wrong|incorrect|correction|not right"
    r"|re-?(?:check|calculat|comput|consider))",
    re.IGNORECASE,
)
_SUPPOSING = re.compile(r"\b(?:if|whether|suppose|assume|assuming)(?: that)? the \Z", re.IGNORECASE)
_LEAD_IN = re.compile(r"[\s:=\"'*_\[(]*(?:(?:about|approximately|exactly|therefore|thus),? )?")
_DENIAL = r"(?:not|n['\u2019]t|never)(?: be| equal(?: to)?)?"
_DENIED = re.compile(rf"{_DENIAL} \Z", re.IGNORECASE)
_BOUND = re.compile(r"(?:\A\W*|\b(?:is|be|it's) )(?:at least|at most|up to|over|under|above|below) \Z", re.IGNORECASE)
_OPEN_ENDED = re.compile(r" or (?:more|less|fewer|higher|lower)\b")
_ASKS_FOR_BOUND = re.compile(r"\b(?:least|most|m(?:in|ax)imum|fewest|(?:small|larg|great|low|high)est|need|must)", re.I)
_SECOND_THOUGHT = re.compile(r"(?:[.!?] |\n)\W{0,6}(?:Alternatively|Or|Maybe|Perhaps|It (?:could|might|may) also be)\b")
_FORMULA = r"\$\$[^$]{1,2000}\$\$|\$[^$\n]{1,2000}\$|\\\(.{1,2000}?\\\)|\\\[(?s:.{1,2000}?)\\\]"
_ROUNDED = r",? or (?:about|approximately|roughly) \$?-?[0-9.]+\$?"
_BOLD = re.compile(r"\*\*([^*\n]{1,80})\*\*")
_VARIABLE = re.compile(r"[0-9}] ?(?<![a-z])[a-fi-kn-rt-z](?![a-z.])|[0-9]!")


@dataclass(frozen=True, slots=True)
class Statement:
    """A place where a reply says what its answer is."""

    start: int
    end: int
    text: str


def final_number(reply: str, question: str = "") -> Fraction | None:
    """The number that the reply states as its answer, or else ends on. None if it offers several, or an expression."""
    reply = reply.rpartition("</think>")[2]
    if any(_VARIABLE.search(re.sub(r"\\text\w*\{[^{}]*\}", ";", box.text)) for box in boxes(reply)[-1:]):
        return None
    answers = _Reader(reply, question).answers()
    return answers.pop() if len(answers) == 1 else None


def boxes(text: str) -> list[Statement]:
    """What the last few \\boxed{} hold. One that is empty, as where the reply quotes its instructions, is left out."""
    found = []
    for box in list(_BOX.finditer(text))[-_MOST_STATEMENTS:]:
        rest, depth = text[box.end() : box.end() + _LONGEST_BOX], 1
        if not box[0].endswith("{"):
            bare = re.split(r"[\s$]", rest)[0].rstrip(".")
            found.append(Statement(box.start(), box.end() + len(bare), bare))
            continue
        for brace in re.finditer(r"\\.|[{}]", rest):
            if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
                found.append(Statement(box.start(), box.end() + brace.end(), rest[: brace.start()].strip()))
                break
    return [box for box in found if box.text]


def standing(text: str, statements: Sequence[Statement]) -> list[Statement]:
    """The last, and those before it that the reply has neither taken back nor worked on from."""
    kept = list(statements[-1:])
    for later, earlier in pairwise(reversed(statements)):
        between = tidy(text[earlier.end : later.start])
        is_offered = re.search(rf"(?:^|[.,;\n])\W{{0,6}}{_ALTERNATIVE}", between, re.IGNORECASE)
        if not _OFFERS_ANOTHER.search(between[-80:]) and (
            _RETRACTION.search(between) or (WORKING.search(between) and not is_offered)
        ):
            break
        kept.insert(0, earlier)
    return kept


def hedges(reply: str, question: str) -> bool:
    """Whether the reply gives a choice of numbers for its answer, or only a bound, or only what it is not."""
    reader = _Reader(reply, question)
    return len(reader.answers() - {None}) > 1 or reader.saw_a_choice


def hedges_formulas(reply: str, question: str) -> bool:
    """As `hedges`, with each formula read as a number of its own. A rounded value is no other answer."""
    numbers: dict[str, int] = {}

    def as_number(formula: re.Match[str]) -> str:
        value = re.sub(r"[\s${}]|\\[()\[\]]", "", formula[0]).rpartition("=")[2]
        return f"{numbers.setdefault(value, 900_000 + len(numbers))} units"

    return hedges(re.sub(_FORMULA, as_number, re.sub(_ROUNDED, "", reply)), question)


def without_asides(reply: str) -> str:
    """The reply without the formulas that it rules out, and without rounded values."""
    return re.sub(rf"{_DENIAL} \**(?:{_FORMULA})|{_ROUNDED}", "", reply)


def _bold_numbers(reply: str) -> set[Fraction | None]:
    """Those that the last line with any digit stresses."""
    lines = reply[-_LONGEST_SENTENCE:].splitlines()
    line = next((line for line in reversed(lines) if re.search("[0-9]", line)), "")
    return {number.value for bold in _BOLD.findall(line) for number in numbers_in(tidy(bold))} - {None}


class _Reader:
    def __init__(self, reply: str, question: str) -> None:
        self._text, self._question, self._bold = _ASIDE.sub("", tidy(reply)), tidy(question), _bold_numbers(reply)
        self.saw_a_choice = False

    def answers(self) -> set[Fraction | None]:
        """All that the reply stands by. None stands for one that is not one number."""
        values = {box: self._boxed(box) for box in boxes(self._text)} | dict(self._marked())
        stated = standing(self._text, sorted(values, key=lambda each: each.start))
        if not stated:
            return {self._closing()}
        answers = {values[statement] for statement in stated}
        if other := _SECOND_THOUGHT.search(self._text, stated[-1].end):
            # Another way to the same answer has a sentence that ends on it.
            sentences = _SENTENCE_END.split(self._text[other.end() : other.end() + _LONGEST_SENTENCE])
            ends = {number.value for each in sentences for number in numbers_in(each, self._question)[-1:]}
            if ends and not ends & answers:
                return answers | ends
        return answers

    def _boxed(self, box: Statement) -> Fraction | None:
        """A box holds one number, with a name before it and a unit after it at most."""
        sides = box.text.split("=")
        if len(sides) > 2 and re.search(r",|;|\b(?:or|and)\b", " ".join(sides[1:-1])):
            return None
        numbers = numbers_in(sides[-1], self._question)
        if len(numbers) != 1 or re.search(r"\\[a-zA-Z]|[+^]", sides[-1].strip().removeprefix("+")):
            return None
        # Its neighbours may offer others: "17 or \boxed{18}".
        before, after = self._text[max(box.start - 100, 0) : box.start], self._text[box.end : box.end + 100]
        value, before = numbers[0].value, before.rpartition("\n")[2]
        gaps = [(other, before[other.end :]) for other in numbers_in(before, self._question)[-1:]]
        gaps += [(other, after[: other.start]) for other in numbers_in(after, self._question)[:1]]
        if any(other.value not in (None, value) and _OFFERS_ANOTHER.search(gap) for other, gap in gaps):
            self.saw_a_choice = True
            return None
        return value

    def _marked(self) -> Iterator[tuple[Statement, Fraction | None]]:
        """What follows "####", "Answer:", "the answer is" and the like."""
        last_working = max((found.start() for found in WORKING.finditer(self._text)), default=-1)
        for mark in list(_MARK.finditer(self._text))[-_MOST_STATEMENTS:]:
            rest = self._text[mark.end() : mark.end() + _LONGEST_SENTENCE]
            start = lead.end() if (lead := _LEAD_IN.match(rest)) else 0
            end = found.start() if (found := _SENTENCE_END.search(rest, start)) else len(rest)
            numbers = numbers_in(rest, self._question)
            own = [number for number in numbers if number.start < end]
            if not own or _BOX.search(rest, 0, end) or _SUPPOSING.search(self._text[: mark.start()][-24:]):
                continue
            if own[0].start <= start and own[0].value is not None and not rest[own[0].end :].lstrip().startswith("="):
                chosen = own[0]
            elif last_working > mark.end() + end:
                continue  # "Answer:" only heads the solution.
            else:
                chosen = self._chosen(rest, own)
            if _DENIED.search(rest, 0, chosen.start):
                continue
            statement = Statement(mark.start(), mark.end() + chosen.end, rest[start:end])
            yield statement, self._unless_hedged(rest, numbers, chosen)

    def _closing(self) -> Fraction | None:
        """Of the last sentence that has a number."""
        last_digit = max(map(self._text.rfind, "0123456789"))
        text = self._text[max(last_digit - _LONGEST_SENTENCE, 0) : last_digit + 100]
        if not (numbers := numbers_in(text, self._question)):
            return None
        start = max(
            (found.end() for found in _SENTENCE_END.finditer(text) if found.end() <= numbers[-1].start), default=0
        )
        chosen = self._chosen(text, [number for number in numbers if number.start >= start])
        earlier = {number.value for number in numbers if number.start < start}
        if earlier and chosen.value not in earlier and _SECOND_THOUGHT.search(text, max(start - 2, 0), chosen.start):
            self.saw_a_choice = True
            return None
        return self._unless_hedged(text, numbers, chosen)

    def _chosen(self, text: str, sentence: Sequence[Number]) -> Number:
        """The last, unless another is in bold, or it only repeats the question, as in "64 for the 16 glasses"."""
        if len(self._bold) == 1 and (bold := [number for number in sentence if number.value in self._bold]):
            return bold[-1]
        for before, number in reversed(list(pairwise(sentence))):
            noun = re.compile(r"[ -][A-Za-z]{2,}").match(text, number.end)
            repeats = noun and re.search(rf"(?<![0-9.,]){re.escape(text[number.start : noun.end()])}", self._question)
            if not repeats or before.value is None or "=" in text[sentence[0].start : number.start]:
                return number
        return sentence[0]

    def _unless_hedged(self, text: str, numbers: Sequence[Number], chosen: Number) -> Fraction | None:
        is_bound = _BOUND.search(text, 0, chosen.start) or _OPEN_ENDED.match(text, chosen.end)
        if _DENIED.search(text, 0, chosen.start) or (is_bound and not _ASKS_FOR_BOUND.search(self._question)):
            self.saw_a_choice = True
            return None
        at = numbers.index(chosen)
        for first, second in pairwise(numbers[max(at - 1, 0) : at + 2]):
            if first.value == second.value or None in (first.value, second.value):
                continue
            gap, line_start = text[first.end : second.start], text.rfind("\n", 0, first.start) + 1
            is_column = "\n" in gap and _BULLET.fullmatch(text[line_start : first.start] + gap)
            is_clause = gap == ", " and re.match(r" \w+ \w", text[second.end :])  # "After day 3, 18 are left".
            ends_line = text[second.end :].partition("\n")[0]
            if (_is_choice(gap) and not is_clause) or (is_column and second is chosen and _BULLET.fullmatch(ends_line)):
                self.saw_a_choice = True
                return None
        return chosen.value


def _is_choice(gap: str) -> bool:
    """Whether the text between two numbers offers both."""
    return bool(_LISTS_ANOTHER.fullmatch(gap) or (len(gap) <= 80 and _OFFERS_ANOTHER.search(gap)))
