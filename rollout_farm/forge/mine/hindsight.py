"""The model calls of `mine`: find what went wrong, word it as questions, and try those on the traces."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from rollout_farm.forge.item_taskset import Dropped, ItemTaskset
from rollout_farm.forge.stored_runs import TraceTaskset
from rollout_farm.judges.asking import Unreadable, ask, fields, line
from rollout_farm.judges.base import Case
from rollout_farm.judges.rubric import Rubric
from rollout_farm.judges.transcript import Exhibit
from rollout_farm.tasksets.base import Attempt

_POINT = (
    "Find the first turn at which the assistant went wrong. Reply with exactly these two lines:\n"
    "Mistake: <one sentence on the kind of mistake, in words that would fit other tasks too>\n"
    "Turn: <the number of that turn, or 0 if it made no mistake>"
)
_DISTIL = (
    "Which kinds of mistake recur? For each, up to {count}, write a short question that a reader of one transcript "
    "can answer, where yes means that the mistake was made. Put each on a line of its own:\n"
    "Question: Did the assistant ...?"
)
_QUESTION = re.compile(r"^[\W\d_]*Question[\W\d_]*?:[\s*]*(\w.*\?)", re.IGNORECASE | re.MULTILINE)


class Hindsight(TraceTaskset):
    judges: tuple[str | None, ...]
    guidance: str

    def model_names(self) -> Collection[str | None]:
        return self.judges

    async def make(self, item: dict[str, Any], attempt: Attempt, metrics: dict[str, float]) -> Any:
        trace = await self.trace_of(item)
        grading = json.dumps(item["grading"], ensure_ascii=False, indent=1)
        exhibits = [Exhibit.of_trace("Transcript", trace, reasoning=True), Exhibit.of_text("How it ended", grading)]

        def read(reply: str) -> tuple[int, str]:
            if not (turn := line(reply, "Turn")).isdecimal() or int(turn) > trace.num_turns:
                raise ValueError(f'after "Turn:" must come a number from 0 to {trace.num_turns}')
            return int(turn), fields(reply, "Mistake", "Turn")["Mistake"] if int(turn) else ""

        role, findings = f"You review an assistant's work in hindsight. {self.guidance}".strip(), []
        for name in self.judges:
            with suppress(*(Unreadable,) if len(self.judges) > 1 else ()):
                async with attempt.consult("hindsight", name) as access:
                    labels = ("Turn", "Mistake")
                    said = await ask(access, role, exhibits, _POINT, read, labels=labels, max_tokens=self.max_tokens)
                findings.append({"judge": name or "model", "turn": said.value[0], "mistake": said.value[1]})

        turns = Counter(finding["turn"] for finding in findings if finding["turn"])
        if 2 * turns.total() < len(self.judges):
            raise Dropped("no_mistake_found" if len(findings) == len(self.judges) else "unreadable_reply")
        turn = min(turns, key=lambda turn: (-turns[turn], turn))
        metrics["agreement"] = turns[turn] / len(self.judges)
        return {"turn": turn, "agreement": metrics["agreement"], "findings": findings}


class Distil(ItemTaskset):
    writer: str | None
    count: int
    max_tokens: int

    def model_names(self) -> Collection[str | None]:
        return {self.writer}

    async def make(self, item: dict[str, Any], attempt: Attempt, metrics: dict[str, float]) -> Any:
        def read(reply: str) -> list[str]:
            if not (questions := _QUESTION.findall(reply)):
                raise ValueError('it has no line that starts with "Question:" and ends with a question mark')
            return questions[: self.count]

        mistakes = [Exhibit.of_text("Mistakes", "\n".join(" ".join(each.split()) for each in item["mistakes"]))]
        async with attempt.consult("writer", self.writer) as access:
            request = _DISTIL.format(count=self.count)
            said = await ask(
                access, "You write rubrics.", mistakes, request, read, labels=(), max_tokens=self.max_tokens
            )
        return said.value


class Answers(TraceTaskset):
    """Asks the questions of each trace, with the same judge that will use them."""

    checker: str | None
    questions: tuple[str, ...]

    def model_names(self) -> Collection[str | None]:
        return {self.checker}

    async def make(self, item: dict[str, Any], attempt: Attempt, metrics: dict[str, float]) -> Any:
        rubric = Rubric.model_validate(rubric_of(self.questions, self.checker, self.max_tokens))
        [ruling] = await rubric.rule([Case(attempt.task, await self.trace_of(item))], attempt.consult, seed=0)
        return [verdict.value for verdict in ruling.verdicts]


def rubric_of(questions: Sequence[str], model: str | None, max_tokens: int) -> dict[str, Any]:
    """The questions as a `[[judges]]` section."""
    judge = {"id": "rubric", "name": "mined", **({"models": [model]} if model else {}), "max_tokens": max_tokens}
    return judge | {"questions": [{"text": question, "weight": -1} for question in questions]}
