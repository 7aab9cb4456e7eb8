"""Writes a question about a passage, and tests it with the passage and without."""

import re
from collections.abc import Collection
from typing import Any

from rollout_farm.forge.item_taskset import Dropped, ItemTaskset
from rollout_farm.judges.asking import ask, fields
from rollout_farm.judges.transcript import Exhibit
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.corpus.matching import gives, mentions, words
from rollout_farm.tasksets.corpus.taskset import HOW_TO_ANSWER

_ANSWER_WORDS = 12
_CHECKS = 2
"""How often the checker answers with the source, and how often without."""
_WRITE = (
    "Write one question about a specific fact in the source. It will be put to someone who has not seen the source "
    "and must search many documents, so name what it is about. Its answer must be a name, a number or a few words, "
    "copied from the source. Reply with two lines:\nQuestion: ...\nAnswer: ..."
)
_POINTS_AT_SOURCE = re.compile(
    r"\b(this|(according to|in|from) the( given| above| provided)?) (source|passage|text|document|excerpt)\s*([,?]|$)"
    r"|\b(this|the above) (source|passage|text|document|excerpt)\b",
    re.IGNORECASE,
)


class Questions(ItemTaskset):
    writer: str | None
    checker: str | None
    guidance: str
    max_tokens: int

    def model_names(self) -> Collection[str | None]:
        return {self.writer, self.checker}

    async def make(self, item: dict[str, Any], attempt: Attempt, metrics: dict[str, float]) -> Any:
        source = Exhibit.of_text("Source", f"{item['document']}\n\n{item['text']}")
        async with attempt.consult("writer", self.writer) as access:
            instructions = f"You write quiz questions. {self.guidance}".strip()
            draft = await ask(access, instructions, [source], _WRITE, _read, labels=(), max_tokens=self.max_tokens)
        question, answer = draft.value
        shown = f"{question} ({answer})"
        if not mentions(item["text"], answer):
            raise Dropped("answer_not_in_source", shown)
        if mentions(question, answer):
            raise Dropped("answer_in_question", shown)
        if _POINTS_AT_SOURCE.search(question):
            raise Dropped("points_at_source", shown)

        asked = Exhibit.of_text("Question", question)
        informed = await self._answers(attempt, "with_source", [source, asked])
        blind = await self._answers(attempt, "without_source", [asked])
        # Each side errs against the question: one must earn the learner's reward, the other need only name the answer.
        metrics["with_source"] = sum(gives(reply, answer) for reply in informed) / _CHECKS
        metrics["without_source"] = sum(mentions(reply, answer) for reply in blind) / _CHECKS
        metrics["gap"] = metrics["with_source"] - metrics["without_source"]
        if metrics["with_source"] < 0.5:
            raise Dropped("unanswerable", f"{shown}; the checker said: {informed[0]}")
        if metrics["without_source"]:
            raise Dropped("answerable_without_source", shown)
        return {"prompt": question, "answer": answer}

    async def _answers(self, attempt: Attempt, name: str, exhibits: list[Exhibit]) -> list[str]:
        replies = []
        for _ in range(_CHECKS):
            async with attempt.consult(name, self.checker) as access:
                request = f"Answer the question. If you do not know, give your best guess. {HOW_TO_ANSWER}"
                reply = await ask(
                    access, "You answer questions.", exhibits, request, str, labels=(), max_tokens=self.max_tokens
                )
            replies.append(reply.text)
        return replies


def _read(reply: str) -> tuple[str, str]:
    found = fields(reply, "Question", "Answer")
    answer = found["Answer"].splitlines()[0].strip(' *`"').removesuffix(".")
    if not 0 < len(words(answer)) <= _ANSWER_WORDS:
        raise ValueError(f"the answer must have 1 to {_ANSWER_WORDS} words")
    return found["Question"], answer
