"""Asks a model about some exhibits until its reply can be read. If none can, it raises: there is no default.

async with attempt.consult("critic", "big") as access:
    answer = await ask(
        access,
        "You check questions.",
        [Exhibit.of_text("Question", question)],
        'Is it clear? End with the line "Verdict: yes" or "Verdict: no".',
        lambda reply: choice(reply, "Verdict", ("yes", "no")),
    )
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rollout_farm.errors import ApiError, Failure, Unexplained
from rollout_farm.judges.reading import Reading
from rollout_farm.judges.sdks import Completion, complete
from rollout_farm.judges.transcript import AFTER_LABEL, NOTICE, Exhibit, well_formed
from rollout_farm.trace.access import ModelAccess

T = TypeVar("T")

_TRIES = 3
_CHARACTERS_PER_TOKEN = 3
_ASSUMED_WINDOW = 128_000
_LEAST_ROOM = 500
_DECORATION = " \t\r*_`\"'."


class Unreadable(Unexplained):
    """The model answered, and no reply would do."""


@dataclass(frozen=True, slots=True)
class Answer(Generic[T]):
    value: T
    text: str
    """The reply that gave `value`."""
    input_tokens: int
    """This and `output_tokens` count all tries together."""
    output_tokens: int
    cut: bool
    """Whether the exhibits had to be cut into parts."""


async def ask(
    access: ModelAccess,
    instructions: str,
    exhibits: Sequence[Exhibit],
    request: str,
    read: Callable[[str], T],
    *,
    labels: Sequence[str] = ("Verdict",),
    max_tokens: int = 1024,
    temperature: float | None = None,
    decisive: Collection[T] = (),
) -> Answer[T]:
    """`instructions` come before the exhibits and `request` after them, so neither may hold untrusted text.

    `read` raises ValueError for a reply that will not do, and the model is told why. `labels` are the words that it
    looks for, which are disarmed in the exhibits. These get three characters for each token of free context, and half
    as many whenever the model finds them too long. What does not fit is read in parts, and a value among `decisive`
    stands as soon as one part gives it.
    """
    system = f"{instructions}\n\n{NOTICE}" if exhibits else instructions
    model = _Model(access, system, max_tokens, temperature)
    free = (model.window - model.max_tokens) * _CHARACTERS_PER_TOKEN
    room = max(free - len(system) - 2 * len(request), _LEAST_ROOM)
    while True:
        reading = Reading(model.answer, request, read, labels, decisive, room)
        try:
            value, text = await reading.of(exhibits)
        except _TooLong as refusal:
            if (room := min(room, refusal.length) // 2) < _LEAST_ROOM:
                raise Unexplained("judge", f"{access.name} refused a call: {refusal}") from None
        else:
            return Answer(value, text, model.input_tokens, model.output_tokens, reading.in_parts)


class _TooLong(Exception):
    def __init__(self, reason: str, length: int) -> None:
        super().__init__(reason)
        self.length = length


class _Model:
    def __init__(self, access: ModelAccess, system: str, max_tokens: int, temperature: float | None) -> None:
        self._access, self._system, self._temperature = access, system, temperature
        self.window = access.context_window or _ASSUMED_WINDOW
        self.max_tokens = min(max_tokens, self.window // 4)
        self.input_tokens = self.output_tokens = 0

    async def answer(self, shown: str, request: str, read: Callable[[str], T]) -> tuple[T, str]:
        """The value, and the reply that gave it."""
        turns = [f"{shown}\n\n{request}".lstrip()]
        while True:
            reply = await self._complete(turns, len(shown))
            try:
                if reply.cut_short:
                    raise ValueError(f"it was too long, and was cut off after {reply.output_tokens} tokens")
                return read(reply.text), reply.text
            except ValueError as fault:
                if len(turns) // 2 + 1 >= _TRIES:
                    reason = f"gave no readable reply in {_TRIES} tries: {fault}: {reply.text[-200:]!r}"
                    raise Unreadable("judge", f"{self._access.name} {reason}") from None
                if reply.input_tokens + self.max_tokens > self.window and len(shown) >= 2 * _LEAST_ROOM:
                    raise _TooLong("there is no room for its reply", len(shown)) from None
                said = well_formed(reply.text[:1000]).strip() or "(nothing)"
                # They add up, or a greedy model would be asked the same again.
                turns += [said, well_formed(f"That reply cannot be used: {fault}.\n{request}")]

    async def _complete(self, turns: Sequence[str], shown: int) -> Completion:
        name = self._access.name
        try:
            reply = await complete(self._access, self._system, turns, self.max_tokens, self._temperature)
        except ApiError as refusal:
            if refusal.kind in ("overflow", "too_large"):
                raise _TooLong(str(refusal), shown) from refusal
            kind = Unexplained if refusal.kind == "invalid" else Failure
            raise kind("judge", f"{name} refused a call: {refusal}") from refusal
        self.input_tokens += reply.input_tokens
        self.output_tokens += reply.output_tokens
        if reply.filtered:
            raise Unreadable("judge", f"the content filter of {name} stopped its reply")
        return reply


def line(reply: str, label: str) -> str:
    """What follows "LABEL:" to the end of its line. The label may stand twice only with the same value."""
    # A model that was corrected may mention the label, in quotation marks as we do.
    found: list[str] = re.findall(rf'(?<![^\W_]){re.escape(label)}{AFTER_LABEL}(?!")(.*)', reply, re.IGNORECASE)
    values = {value.lower(): value for value in (each.strip(_DECORATION) for each in found)}
    if len(values) != 1:
        raise ValueError(f'it has {"several different lines" if values else "no line"} with "{label}:"')
    return values.popitem()[1]


def choice(reply: str, label: str, choices: Collection[str]) -> str:
    """The one of `choices`, which are in lower case, that stands alone after "LABEL:"."""
    if (value := line(reply, label).lower()) not in choices:
        raise ValueError(f'after "{label}:" must come {" or ".join(choices)}, and nothing else')
    return value


def fields(reply: str, *labels: str) -> dict[str, str]:
    """The text after each "LABEL:" that starts a line, up to the next of them. Each must stand once, and say something.

    >>> fields("Question: Who?\\nAnswer: She\\nand he.", "Question", "Answer")
    {'Question': 'Who?', 'Answer': 'She\\nand he.'}
    """
    names = "|".join(f"({re.escape(label)})" for label in labels)
    marks = list(re.finditer(rf"^[ \t#*_-]*(?:{names}){AFTER_LABEL}(?:\*\*|__)?", reply, re.IGNORECASE | re.MULTILINE))
    found: dict[str, str] = {}
    for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(reply)], strict=False):
        label = labels[(mark.lastindex or 1) - 1]
        if label in found:
            raise ValueError(f'it has several lines that start with "{label}:"')
        found[label] = reply[mark.end() : end].strip()
    for label in labels:
        if not found.get(label):
            raise ValueError(f'it has no line that starts with "{label}:" and goes on')
    return found
