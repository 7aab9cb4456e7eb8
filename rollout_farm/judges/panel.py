"""What the built-in judges share: a panel of models, source material, and the way they ask."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import Any, Self, TypeVar

from pydantic import Field, PositiveInt, field_validator, model_validator

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.judges.asking import Answer, ask, choice
from rollout_farm.judges.base import Consult, Judge, Ruling
from rollout_farm.judges.transcript import AFTER_LABEL, Exhibit
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.task import Task
from rollout_farm.text_files import read_text
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.outcome import Verdict

T = TypeVar("T")

# Small models fill in a form more readily than they follow its description.
YES_OR_NO = "Reply with exactly these two lines:\nReason: <one short sentence>\nVerdict: <yes or no>"
_LONGEST_REASON = 2000
_VERDICT_LINE = re.compile(rf"[*_`# ]{{0,8}}verdict{AFTER_LABEL}.*", re.IGNORECASE)


class Panel(Judge):
    models: tuple[str, ...] = ()
    """One or more names among `[models]`. Each rules by itself, and the value is their mean. By default `[model]`
    rules, which `serve` refuses, since that model changes as it learns.
    """
    instructions: str = ""
    """This text is added to the judge's own instructions."""
    source_key: str | None = None
    """Under this key of each task's `info`, such as a table's column, is material that only the judge sees."""
    source_file: ConfigPath | None = None
    """This text file holds material that only the judge sees, for all tasks."""
    max_tokens: PositiveInt = 2048
    """One reply may have this many tokens, reasoning included, and at most a quarter of the context."""
    temperature: float | None = Field(None, ge=0, le=2)
    """The judge samples at this temperature, or by default at the model's own. `[sampling]` does not apply."""

    @field_validator("models", mode="before", json_schema_input_type=str | tuple[str, ...])
    @classmethod
    def _one_or_many(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str) else names

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if len(set(self.models)) < len(self.models):
            raise ValueError("models names one twice; give each member of a panel its own [models.NAME]")
        if self.source_file and not self._shared_source.strip():
            raise ValueError(f"source_file {self.source_file} is empty")
        return self

    @cached_property
    def _shared_source(self) -> str:
        try:
            return read_text(self.source_file) if self.source_file else ""
        except OSError as error:
            raise ValueError(f"cannot read source_file {self.source_file}: {error.strerror}") from None

    def model_names(self) -> Collection[str | None]:
        return self.models or (None,)

    def check(self, task: Task) -> None:
        self.sources(task)

    def sources(self, task: Task) -> list[Exhibit]:
        found = [Exhibit.of_text("Background", self._shared_source)] if self.source_file else []
        if self.source_key is None:
            return found
        source = from_info(task, self.source_key, "source_key")
        text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False, indent=1, default=str)
        return [*found, Exhibit.of_text("Source", text)]

    async def poll(self, consult: Consult, work: Callable[[str, ModelAccess], Awaitable[T]]) -> dict[str, T]:
        """Give `work` each member's name and access, all at once. A panel that lacks a member gives no ruling."""

        async def member(name: str | None) -> T:
            async with consult(f"{self.label}/{name}" if len(self.models) > 1 else self.label, name) as access:
                return await work(name or "model", access)

        try:
            async with asyncio.TaskGroup() as group:
                members = {name or "model": group.create_task(member(name)) for name in self.model_names()}
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            if isinstance(first, Failure) and first.component == "judge":
                raise type(first)("judge", f"{self.label}: {first.message}", first.retry) from first
            raise first from None
        return {name: task.result() for name, task in members.items()}

    async def ask(
        self,
        access: ModelAccess,
        role: str,
        task: Task,
        exhibits: list[Exhibit],
        request: str,
        read: Callable[[str], T],
        decisive: Collection[T] = (),
    ) -> Answer[T]:
        sources = self.sources(task)
        unseen = " and ".join(source.title for source in sources)
        lines = (role, unseen and f"Trust the facts under {unseen}, which the assistant never saw.", self.instructions)
        instructions = "\n".join(filter(None, lines))
        options: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        return await ask(access, instructions, [*sources, *exhibits], request, read, decisive=decisive, **options)

    def verdict(self, model: str, question: str, answer: Answer[float]) -> Verdict:
        tokens = answer.input_tokens, answer.output_tokens
        return Verdict(self.label, model, question, answer.value, reason_of(answer.text), None, *tokens)

    def ruling(
        self, values: Mapping[str, float], verdicts: Sequence[Verdict], metrics: Mapping[str, float], agreement: float
    ) -> Ruling:
        """The panel's ruling, which is the mean of `values`: what each member gave, by its name."""
        named = dict(metrics)
        if len(values) > 1:
            named |= {"agreement": agreement} | {f"by/{model}": value for model, value in values.items()}
        named["input_tokens"] = sum(verdict.input_tokens for verdict in verdicts)
        named["output_tokens"] = sum(verdict.output_tokens for verdict in verdicts)
        return Ruling(fmean(values.values()), verdicts, {f"{self.label}/{name}": float(n) for name, n in named.items()})


def yes_or_no(reply: str) -> float:
    return float(choice(reply, "Verdict", ("yes", "no")) == "yes")


def reason_of(reply: str) -> str:
    return _VERDICT_LINE.sub("", reply).strip().removeprefix("Reason:").lstrip()[:_LONGEST_REASON]


def agreement(answers: Collection[Sequence[object]]) -> float:
    """Given each member's answers to the same questions, how often two members agree, from 0 to 1."""
    same = [a == b for one, other in combinations(answers, 2) for a, b in zip(one, other, strict=True)]
    return fmean(same) if same else 1.0


def from_info(task: Task, key: str, setting: str) -> Any:
    value = task.info.get(key)
    if value is None or (isinstance(value, str | list | dict) and not value):
        held = ", ".join(map(repr, task.info)) or "nothing"
        raise ConfigError(f"{setting} is {key!r}, but the task's info has no value there (it holds {held:.200})")
    return value
