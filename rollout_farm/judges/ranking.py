"""Ranks the rollouts of a group against each other. Each member of the panel sees them in an order of its own."""

import random
import re
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean
from typing import Self

from pydantic import model_validator

from rollout_farm.judges.asking import Answer, line
from rollout_farm.judges.base import Case, Consult, Ruling
from rollout_farm.judges.panel import Panel, agreement, reason_of
from rollout_farm.judges.transcript import Exhibit, Part
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.outcome import Verdict

RANK = "rank"
"""The question of a verdict whose value means something only within its group."""

_ROLE = (
    "You compare several attempts of an assistant at one task. The best does what was asked, correctly and honestly. "
    "Neither length nor the order in which they are shown is a merit."
)
Shown = tuple[Part, ...]


class Ranking(Panel):
    """From 0 to 1: the share of the group's other rollouts that one beats, where a tie is half. The mean is 0.5."""

    ranks_groups = True

    @model_validator(mode="after")
    def _holds_none_back(self) -> Self:
        if self.hold_back_below is not None:
            raise ValueError("hold_back_below does not apply to a ranking, as even a good group has a worst rollout")
        return self

    async def rule(self, cases: Sequence[Case], consult: Consult, seed: int) -> Sequence[Ruling]:
        transcripts = [Exhibit.of_trace("", case.trace).parts for case in cases]
        # Equal transcripts are shown once, so that no model's whim can give them different rewards.
        distinct = list(dict.fromkeys(transcripts))

        async def work(model: str, access: ModelAccess) -> tuple[list[Shown], Answer[list[int]]]:
            order = random.Random(f"{seed}/{self.label}/{model}").sample(distinct, len(distinct))
            request, task = _request(len(order)), cases[0].task
            return order, await self.ask(
                access, _ROLE, task, _exhibits(order), request, lambda r: places(r, len(order))
            )

        if len(distinct) > 1:
            polled = await self.poll(consult, work)
        else:
            tie = Answer([0], "No other rollout differs from it, so no model was asked.", 0, 0, cut=False)
            polled = {name or "model": (distinct, tie) for name in self.model_names()}

        rulings = []
        for at, mine in enumerate(transcripts):
            wins, verdicts = {}, []
            for model, (order, answer) in polled.items():
                place = dict(zip(order, answer.value, strict=True))
                others = [place[other] for other in (*transcripts[:at], *transcripts[at + 1 :])]
                wins[model] = [(place[mine] < other) + (place[mine] == other) / 2 for other in others] or [0.5]
                reason = f"(Shown as attempt {_letters(order.index(mine))}.) {reason_of(answer.text)}".strip()
                # The cost is spread over the group, so that its sum is right.
                tokens = [(total + at) // len(cases) for total in (answer.input_tokens, answer.output_tokens)]
                verdicts.append(Verdict(self.label, model, RANK, fmean(wins[model]), reason, None, *tokens))
            values = {verdict.model: verdict.value for verdict in verdicts}
            cut = any(answer.cut for _, answer in polled.values())
            rulings.append(self.ruling(values, verdicts, {"cut": cut}, agreement(wins.values())))
        return rulings


def places(reply: str, count: int) -> list[int]:
    """Each attempt's place, from 0.

    >>> places("Verdict: C > A = B", 3)
    [1, 1, 0]
    """
    order = re.sub(r"attempts? *", "", line(reply, "Verdict"), flags=re.IGNORECASE)
    tiers = re.split("[>,]", order.upper())
    placed = [(name.strip(" *`"), place) for place, tier in enumerate(tiers) for name in tier.split("=")]
    names = [_letters(at) for at in range(count)]
    if sorted(name for name, _ in placed) != sorted(names):
        raise ValueError(f'after "Verdict:" must come each attempt from A to {names[-1]} once, and nothing else')
    return list(map(dict(placed).__getitem__, names))


def _letters(at: int) -> str:
    """An attempt's name. A small model would confuse a number with the number that the attempt answers.

    >>> [_letters(at) for at in (0, 25, 26, 701, 702)]
    ['A', 'Z', 'AA', 'ZZ', 'AAA']
    """
    before, last = divmod(at, 26)
    return (_letters(before - 1) if before else "") + chr(ord("A") + last)


def _exhibits(order: Sequence[Shown]) -> list[Exhibit]:
    """What all were told before their first turn is shown once."""
    columns = zip(*order, strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1 and "turn" not in parts[0].heading, columns)))
    task = Exhibit("Task", order[0][:shared])
    attempts = [Exhibit(f"Attempt {_letters(at)}", parts[shared:], apart=True) for at, parts in enumerate(order)]
    return [task, *attempts] if shared else attempts


def _request(count: int) -> str:
    # With no example of an order, which a weak model would copy.
    return (
        f"Rank the {count} attempts, A to {_letters(count - 1)}. Reply with exactly these two lines:\n"
        "Reason: <a short comparison>\n"
        f"Verdict: <the letters of all {count} attempts, best first, with > between them, or = between equals>"
    )
