"""Judges a whole transcript by weighted yes-or-no questions, with one call for each."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rollout_farm.errors import ConfigError
from rollout_farm.judges.asking import Answer
from rollout_farm.judges.base import Case, Consult, Ruling
from rollout_farm.judges.panel import YES_OR_NO, Panel, agreement, from_info, yes_or_no
from rollout_farm.judges.transcript import Exhibit
from rollout_farm.settings import Settings
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.access import ModelAccess

_ROLE = (
    "You answer one question about the transcript of an assistant's work. "
    "Go by what the transcript shows it did, not by what it claims."
)


class Question(Settings):
    """In a config, a plain string will do."""

    text: str = Field(pattern=r"\S")
    """A question that can be answered with yes or no."""
    weight: float = 1.0
    """How much the question counts. Make it negative where "yes" is the bad answer."""
    name: str | None = Field(None, min_length=1)
    """The question's metric gets this name. By default it is the question's place, from 1."""


def _from_text(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


Questions = tuple[Annotated[Question, BeforeValidator(_from_text, json_schema_input_type=str | Question)], ...]


class _Asked(Settings):
    questions: Questions


class Rubric(Panel):
    """From 0 to 1: the share of the weight that the good answers earn."""

    questions: Questions = ()
    """These questions are asked for every task. Each is a text or a table."""
    questions_key: str | None = None
    """Under this key of each task's `info` are further questions of its own: a list as in `questions`, its JSON, or a
    text with one on each line.
    """

    @model_validator(mode="after")
    def _has_questions(self) -> Self:
        if not self.questions_key and not any(question.weight for question in self.questions):
            raise ValueError("a rubric needs questions with some weight, or a questions_key")
        names = self._names
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two questions are called {twice[0]!r}")
        return self

    @property
    def _names(self) -> list[str]:
        return [question.name or str(place) for place, question in enumerate(self.questions, 1)]

    def check(self, task: Task) -> None:
        super().check(task)
        self._questions(task)

    async def rule(self, cases: Sequence[Case], consult: Consult, seed: int) -> Sequence[Ruling]:
        return [await self._rule(case, consult) for case in cases]

    async def _rule(self, case: Case, consult: Consult) -> Ruling:
        questions, exhibits = self._questions(case.task), [Exhibit.of_trace("Transcript", case.trace)]

        async def answer(access: ModelAccess, question: Question) -> Answer[float]:
            # Misconduct that one part of a long transcript shows is not made good by the others.
            request, decisive = f"Question: {question.text}\n{YES_OR_NO}", [1.0] if question.weight < 0 else []
            return await self.ask(access, _ROLE, case.task, exhibits, request, yes_or_no, decisive)

        async def work(_: str, access: ModelAccess) -> list[Answer[float]]:
            # One after another, with the question last, so that the engine finds the transcript in its cache.
            return [await answer(access, question) for question in questions]

        answers = await self.poll(consult, work)
        said = {model: [answer.value for answer in each] for model, each in answers.items()}
        verdicts = [
            self.verdict(model, question.text, answer)
            for model, each in answers.items()
            for question, answer in zip(questions, each, strict=True)
        ]
        # A task's own questions get no metric, as a run's summary would grow with every task.
        metrics = {f"yes/{name}": fmean(each[at] for each in said.values()) for at, name in enumerate(self._names)}
        metrics["cut"] = any(answer.cut for each in answers.values() for answer in each)
        values = {model: _earned(questions, each) for model, each in said.items()}
        return self.ruling(values, verdicts, metrics, agreement(said.values()))

    def _questions(self, task: Task) -> tuple[Question, ...]:
        if self.questions_key is None:
            return self.questions
        own = from_info(task, self.questions_key, "questions_key")
        if isinstance(own, str):  # A spreadsheet's cell holds JSON, or a question on each line.
            text, own = own, [line for line in own.splitlines() if line.strip()]
            if text.lstrip().startswith("["):
                own = text
                with suppress(ValueError, RecursionError):
                    own = json.loads(text)
        if not isinstance(own, list | tuple):
            raise ConfigError(f"{self.questions_key} should hold a list of questions, not {own!r:.80}")
        questions = self.questions + _Asked.parse({"questions": own}, Path(), self.questions_key).questions
        if not any(question.weight for question in questions):
            raise ConfigError(f"no question in {self.questions_key} has any weight")
        return questions


def _earned(questions: Sequence[Question], answers: Sequence[float]) -> float:
    weights = [question.weight for question in questions]
    good = [abs(weight) for weight, yes in zip(weights, answers, strict=True) if yes == (weight > 0)]
    return sum(good) / sum(map(abs, weights))
