"""Prompts and answers from a file or a dataset."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import PrivateAttr, field_validator

from rollout_farm.errors import ConfigError
from rollout_farm.plugins import load_object
from rollout_farm.tasksets import answers, hooks
from rollout_farm.tasksets.cells import number_of, prompt_of, text_of
from rollout_farm.tasksets.rows import Row, RowTaskset
from rollout_farm.tasksets.task import Task

_BUILT_IN = {
    function.__name__: hooks.reward(isolated=False)(function)
    for function in (answers.exact, answers.contains, answers.number)
}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|####+)")


class Table(RowTaskset):
    reward: str = "exact"
    """One of "exact", "contains", "number", "none", or a function of your own as "file.py:name"."""
    prompt_column: str | None = None
    """The column of the prompts. By default "prompt", or else "question"."""
    answer_column: str = "answer"
    """The column with the right answer."""
    id_column: str | None = None
    """The column of the ids. By default "id". Without one, a task's id comes from its content."""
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

    def tasks(self) -> Iterator[Task]:
        prompts = (self.prompt_column,) if self.prompt_column else ("prompt", "question")
        repeats: Counter[str] = Counter()
        places: dict[str, str] = {}
        for row in self.rows((*prompts, self.answer_column, self.id_column or "id")):
            if all(row.get(column) is None for column in row.values):
                continue
            task = self._task(row, prompts)
            if self.id_column or row.column("id"):
                name = text_of(row.require(self.id_column or "id"))
            else:
                name = task.digest()
                repeats[name] += 1
                name += f"-{repeats[name]}" if repeats[name] > 1 else ""
            if name in places:
                raise row.error(f"the id {name!r} is already that of {places[name]}; give each row its own")
            places[name] = row.where.rpartition(", ")[2]
            yield task.model_copy(update={"id": name})

    def _task(self, row: Row, prompts: tuple[str, ...]) -> Task:
        prompt = prompt_of(row, row.require(*prompts))
        system = row.get("system_prompt")
        used = {row.column(*prompts), *map(row.column, (self.answer_column, self.id_column or "id", "system_prompt"))}
        return Task(
            id="row",
            prompt=prompt,
            answer=self.answer_of(row),
            info={column: value for column, value in row.values.items() if column not in used},
            system_prompt=None if system is None else str(system),
        )

    def answer_of(self, row: Row) -> str | None:
        if self.reward not in _BUILT_IN:
            value = (row.get if self.answer_column == "answer" else row.require)(self.answer_column)
            return None if value is None else text_of(value)
        value = row.require(self.answer_column)
        if isinstance(value, list | dict):
            raise row.error(f"the answer {value!r:.60} is not one value; score it with a reward function of your own")
        if _SPREADSHEET_ERROR.fullmatch(str(value)):
            raise row.error(f"the answer is the spreadsheet error {value}; correct it or remove the row")
        return number_of(row, value, self.decimal) if self.reward == "number" else text_of(value)
