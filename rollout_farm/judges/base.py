"""The interface of a judge."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, ClassVar

import msgspec
from pydantic import Field

from rollout_farm.errors import Failure, Unexplained, describe, first_of
from rollout_farm.settings import Settings
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.outcome import Outcome, Verdict
from rollout_farm.trace.trace import Trace

Consult = Callable[[str, str | None], AbstractAsyncContextManager[ModelAccess]]
"""Takes a name for the calls' own trace, and a name among `[models]`, or None for `[model]`."""


@dataclass(frozen=True, slots=True)
class Case:
    task: Task
    trace: Trace


@dataclass(frozen=True, slots=True)
class Ruling:
    """What one judge makes of one case."""

    value: float
    verdicts: Sequence[Verdict] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    flagged: bool = False
    """Keep the rollout out of training."""


class Judge(Settings, ABC):
    """One `[[judges]]` section. A subclass's fields are its config keys."""

    id: str = ""
    """Which judge this is: an installed name, `file.py:Class` or `package.module:Class`."""
    name: str | None = Field(None, pattern="^[^/#]+$")
    """The judge's reward and metrics get this name. By default it is the id, or the class's name."""
    weight: float = 1.0
    """The judge's value, times this, is added to the reward. At 0 the value is only recorded."""
    tasksets: tuple[str, ...] = ()
    """It judges only the tasksets with these names. By default it judges all."""
    hold_back_below: float | None = None
    """A rollout to which it gives less is flagged: it is stored, but is in no baseline and no shard. A judge that ranks
    does not take this key.
    """

    ranks_groups: ClassVar[bool] = False
    """Whether it gets all the rollouts of a group at once, and not one at a time."""

    @property
    def label(self) -> str:
        return self.name or self.id.rpartition(":")[2] or type(self).__name__

    @abstractmethod
    def model_names(self) -> Collection[str | None]:
        """The models that it consults."""

    def check(self, task: Task) -> None:
        """Raise ConfigError if it could not judge `task`. Called for every task before the run."""

    @abstractmethod
    async def rule(self, cases: Sequence[Case], consult: Consult, seed: int) -> Sequence[Ruling]:
        """One ruling for each case, in order. If it raises, it may be asked again about the same cases."""


def stored_weights(config: Mapping[str, Any]) -> dict[str, float]:
    """The weight of each judge in a run's stored config, by name. It loads no plug-in."""
    return {each["name"] or each["id"].rpartition(":")[2]: each["weight"] for each in config.get("judges", ())}


async def judged(
    judge: Judge, outcomes: Sequence[Outcome], cases: Sequence[Case], consult: Consult, seed: int
) -> list[Outcome]:
    """`outcomes` with the judge's rulings added. Raises only Failure: `Unexplained` if a case may be the cause."""
    try:
        rulings = await judge.rule(cases, consult, seed)
        return [_with_ruling(outcome, judge, ruling) for outcome, ruling in zip(outcomes, rulings, strict=True)]
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(cause := first_of(error), Failure):
            raise cause from None
        raise Unexplained("judge", f"{judge.label} raised {describe(cause)}") from cause


def _with_ruling(outcome: Outcome, judge: Judge, ruling: Ruling) -> Outcome:
    if not all(map(isfinite, (ruling.value, *ruling.metrics.values()))):
        raise Unexplained("judge", f"{judge.label} gave a number that is not finite")
    reward = (outcome.reward or 0.0) + judge.weight * ruling.value if judge.weight else outcome.reward
    too_low = judge.hold_back_below is not None and ruling.value < judge.hold_back_below
    return msgspec.structs.replace(
        outcome,
        status="unscored" if reward is None else "scored",
        reward=reward,
        rewards=outcome.rewards | {judge.label: float(ruling.value)},
        weights=outcome.weights | {judge.label: judge.weight},
        metrics=outcome.metrics | dict(ruling.metrics),
        verdicts=(*outcome.verdicts, *ruling.verdicts),
        flagged=outcome.flagged or ruling.flagged or too_low,
    )
