"""Prompts and answers from a file or a dataset."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import PrivateAttr, field_validator

from rollout_farm.errors import ConfigError
from rollout_farm.plugins import load_object
from rollout_farm.tasksets import answers, hooks
from rollout_farm.tasksets.cells import DecimalMarks, number_of, prompt_of, text_of
from rollout_farm.tasksets.rows import Row, RowTaskset
from rollout_farm.tasksets.rows.row import filled
from rollout_farm.tasksets.task import Refused, Task

_BUILT_IN = {
    function.__name__: hooks.reward(isolated=False)(function)
    for function in (answers.exact, answers.contains, answers.number)
} | {"math": hooks.reward(answers.math)}
_VERL_ANSWER = "reward_model.ground_truth"
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|####+)")
_STATE = {
    "__pydantic_fields_set__": {"id", "prompt", "answer", "info", "system_prompt"},
    "__pydantic_extra__": None,
    "__pydantic_private__": None,
}


class _Columns(NamedTuple):
    """What holds for every row with the same header."""

    prompts: tuple[str, ...]
    system: str | None
    images: str | None
    info: list[str]


def _unvalidated(fields: dict[str, Any]) -> Task:
    """As pickle makes one. Cells have their types already, and validating them again would double a row's cost."""
    task = Task.__new__(Task)
    task.__setstate__({"__dict__": fields, **_STATE})
    return task


def _is_blank(row: Row) -> bool:
    for value in row.values.values():  # noqa: SIM110
        if filled(value) is not None:
            return False
    return True


class Table(RowTaskset):
    reward: str = "exact"
    """A reply is scored by "exact", "contains", "number" or "math", by a function of your own as "file.py:name", or
    with "none" not at all.
    """
    prompt_column: str | None = None
    """This column holds the prompt, as a text or as a list of chat messages that ends with the user's. By default it is
    "prompt", or else "question".
    """
    answer_column: str = "answer"
    """This column holds the right answer. Without it, a built-in reward takes verl's `reward_model.ground_truth`. In
    any column's name, "a.b" is the field `b` within the column `a`.
    """
    id_column: str | None = None
    """This column holds the ids, and is by default "id". Without one, a task's id comes from its content, and repeats
    get "-2", "-3" and so on.
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark of the answers, for the reward "number"."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    def model_post_init(self, context: Any) -> None:
        self._folder = Path((context or {}).get("folder", self._folder))

    @field_validator("reward")
    @classmethod
    def _known_reward(cls, reward: str) -> str:
        if reward not in (*_BUILT_IN, "none") and ":" not in reward:
            raise ValueError(f"{reward!r} is none of {', '.join(_BUILT_IN)}, none and 'file.py:function'")
        return reward

    def configured_hooks(self) -> Mapping[str, Callable[..., Any]]:
        if ":" not in self.reward:
            return {name: function for name, function in _BUILT_IN.items() if name == self.reward}
        function = load_object(self.reward, self._folder)
        role = hooks.role_of(function)
        if not callable(function) or isinstance(function, type) or (role and role.kind != "reward"):
            raise ConfigError(f"the reward {self.reward!r} is not a reward function")
        return {self.reward.rpartition(":")[2]: function if role else hooks.reward(function)}

    def tasks(self) -> Iterator[Task | Refused]:
        prompts = (self.prompt_column,) if self.prompt_column else ("prompt", "question")
        repeats: Counter[str] = Counter()
        places: dict[str, str] = {}
        marks = DecimalMarks() if self.reward == "number" and self.decimal is None else None
        header, columns = None, None
        for row in self.rows((*prompts, self.answer_column, self.id_column or "id")):
            if not row.flaw and _is_blank(row):
                continue
            name, answer, place = None, None, row.place
            try:
                if self.id_column or row.column("id"):
                    name = text_of(row.require(self.id_column or "id"))
                answer = row.get(*self._answer_columns) if marks else None
                if columns is None or header != tuple(row.values):
                    columns, header = self._columns(row, prompts), tuple(row.values)
                task = self._task(row, columns)
                if name is None:
                    name = task.digest()
                    if name in places:
                        repeats[name] += 1
                        name += f"-{repeats[name] + 1}"
                task.__dict__["id"] = name  # Nothing else holds it yet.
                made: Task | Refused = self.complete(task)
            except ConfigError as error:
                if name is None:
                    repeats[place] += 1  # A JSON array may be all on one line.
                    name = place + (f"-{repeats[place]}" if repeats[place] > 1 else "")
                made = Refused(name, str(error))
            if marks:
                marks.see(row, answer)
            if made.id in places:
                raise row.error(f"the id {made.id!r} is already that of {places[made.id]}; give each row its own")
            places[made.id] = place
            yield made

    def complete(self, task: Task) -> Task:
        """A subclass's last word on a row's task. A ConfigError refuses that task alone."""
        return task

    @cached_property
    def _answer_columns(self) -> tuple[str, ...]:
        is_default = self.answer_column == "answer" and self.reward in _BUILT_IN
        return (self.answer_column, _VERL_ANSWER) if is_default else (self.answer_column,)

    def _columns(self, row: Row, prompts: tuple[str, ...]) -> _Columns:
        system = row.column("system_prompt")
        used = {row.column(*prompts), row.column(self.answer_column), row.column(self.id_column or "id"), system}
        return _Columns(prompts, system, row.column("images"), [each for each in row.values if each not in used])

    def _task(self, row: Row, columns: _Columns) -> Task:
        prompt = prompt_of(row, row.require(*columns.prompts))
        if columns.images and row.get(columns.images):
            texts = [prompt] if isinstance(prompt, str) else [message.text for message in prompt]
            if any("<image>" in text for text in texts):
                raise row.error(
                    "the model would not see the column 'images'; put them in the prompt as 'image_url' parts"
                )
        system = row.get(columns.system) if columns.system else None
        fields = {
            "id": "row",
            "prompt": prompt,
            "answer": self.answer_of(row),
            "info": {column: row.values[column] for column in columns.info},
            "system_prompt": None if system is None else str(system),
            "sandbox": None,
        }
        return _unvalidated(fields)

    def answer_of(self, row: Row) -> str | None:
        if self.reward not in _BUILT_IN:
            value = (row.get if self.answer_column == "answer" else row.require)(self.answer_column)
            return None if value is None else text_of(value)
        if (value := row.get(*self._answer_columns)) is None:
            row.require(row.column(*self._answer_columns) or self.answer_column)
        if isinstance(value, (list, dict)):
            raise row.error(f"the answer {value!r:.60} is not one value; score it with a reward function of your own")
        if _SPREADSHEET_ERROR.fullmatch(str(value)):
            raise row.error(f"the answer is the spreadsheet error {value}; correct it or remove the row")
        return number_of(row, value, self.decimal) if self.reward == "number" else text_of(value)
