"""A taskset whose every rollout makes one thing, or says why not."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollout_farm.judges.asking import Unreadable
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.base import Attempt, Taskset
from rollout_farm.tasksets.hooks import Score, reward
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome

# A rollout stores only so much of each log, so a product is stored as several.
_PIECE = 16_000
_MOST_PIECES = 256


class Dropped(Exception):
    """Raised by `make` for an item that fails a gate. `reason` is a fixed word, and `detail` is for a person."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class ItemTaskset(Taskset):
    """`Runner.make` runs it. A subclass names the models that it consults in `model_names`."""

    path: ConfigPath
    """The items, one to a line."""

    @abstractmethod
    async def make(self, item: dict[str, Any], attempt: Attempt, metrics: dict[str, float]) -> Any:
        """Gives anything that JSON holds, or raises Dropped. What it puts in `metrics` is stored either way."""

    def task_of(self, item: dict[str, Any]) -> Task:
        """Override it to give the rollout a `sandbox`."""
        return Task(id=item["id"], prompt="", info=item)

    def tasks(self) -> Iterator[Task]:
        with self.path.open("rb") as lines:
            yield from (self.task_of(json.loads(line)) for line in lines)

    async def conduct(self, attempt: Attempt) -> None:
        metrics: dict[str, float] = {}
        try:
            product = json.dumps(await self.make(attempt.task.info, attempt, metrics))
            if len(product) > _PIECE * _MOST_PIECES:
                raise Dropped("too_large", f"it takes {len(product):,} characters")
        except Dropped as drop:
            attempt.logs.update(dropped=drop.reason, why=drop.detail)
        except Unreadable as failure:
            attempt.logs.update(dropped="unreadable_reply", why=failure.message)
        else:
            attempt.logs.update((f"product.{at}", product[at : at + _PIECE]) for at in range(0, len(product), _PIECE))
        attempt.state["made"] = Score("dropped" not in attempt.logs, metrics)

    @reward(isolated=False)
    def kept(self, state: dict[str, Any]) -> Score:
        score: Score = state["made"]
        return score


@dataclass(frozen=True, slots=True)
class ItemResult:
    item: dict[str, Any]
    product: Any
    metrics: dict[str, float]


def product_of(outcome: Outcome) -> Any:
    """What an `ItemTaskset`'s rollout made. Raises Dropped if it made nothing."""
    if outcome.status == "failed":
        raise Dropped("failed", outcome.error or "")
    if "dropped" in outcome.logs:
        raise Dropped(outcome.logs["dropped"], outcome.logs.get("why", ""))
    return json.loads("".join(outcome.logs.get(f"product.{at * _PIECE}", "") for at in range(_MOST_PIECES)))
