"""Asks a model about some exhibits until its reply can be read. One that never can is a failure, never a default.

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
from rollout_farm.judges.sdks import Completion, complete
from rollout_farm.judges.transcript import AFTER_LABEL, NOTICE, Exhibit, present, well_formed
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
    """Of all tries together, as are `output_tokens`."""
    output_tokens: int
    cut: bool
    """Whether the exhibits had to be cut."""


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
) -> Answer[T]:
    """`instructions` come before the exhibits and `request` after them, so neither may hold untrusted text.

    `read` raises ValueError for a reply that will not do, and the model is told why. `labels` are the words that it
    looks for, which are disarmed in the exhibits. These are cut to three characters for each token of free context,
    and to half as much whenever the model finds them too long.
    """
    system = f"{instructions}\n\n{NOTICE}" if exhibits else instructions
    window = access.context_window or _ASSUMED_WINDOW
    max_tokens = min(max_tokens, window // 4)
    room = max((window - max_tokens) * _CHARACTERS_PER_TOKEN - len(system) - 2 * len(request), _LEAST_ROOM)
    replies: list[Completion] = []
    corrections: list[str] = []
    while True:
        shown, cut = present(exhibits, room, labels)
        turns = [f"{shown}\n\n{request}".lstrip(), *corrections]
        try:
            reply = await complete(access, system, turns, max_tokens, temperature)
        except ApiError as refusal:
            room = min(room, len(shown)) // 2
            if refusal.kind in ("overflow", "too_large") and room >= _LEAST_ROOM:
                continue
            kind = Unexplained if refusal.kind in ("invalid", "overflow", "too_large") else Failure
            raise kind("judge", f"{access.name} refused a call: {refusal}") from refusal
        replies.append(reply)
        if reply.filtered:
            raise Unreadable("judge", f"the content filter of {access.name} stopped its reply")
        try:
            if reply.cut_short:
                raise ValueError(f"it was too long, and was cut off after {reply.output_tokens} tokens")
            value = read(reply.text)
        except ValueError as fault:
            if len(replies) >= _TRIES:
                reason = f"{access.name} gave no readable reply in {_TRIES} tries: {fault}: {reply.text[-200:]!r}"
                raise Unreadable("judge", reason) from None
            said = well_formed(reply.text[:1000]).strip() or "(nothing)"
            # They add up, or a greedy model would be asked the same again.
            corrections += [said, well_formed(f"That reply cannot be used: {fault}.\n{request}")]
            if reply.input_tokens + max_tokens > window:
                room = max(min(room, len(shown)) // 2, _LEAST_ROOM)
        else:
            spent = sum(each.input_tokens for each in replies), sum(each.output_tokens for each in replies)
            return Answer(value, reply.text, *spent, cut)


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
