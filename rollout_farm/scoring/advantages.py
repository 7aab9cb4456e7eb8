"""Turns the rewards of one group into advantages."""

import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import Field, ValidationInfo, field_validator

from rollout_farm.errors import ConfigError, RunError, counted, describe
from rollout_farm.plugins import load_object
from rollout_farm.settings import Settings, config_folder
from rollout_farm.trace.outcome import Outcome, capped_floors


def _mean(rewards: list[float]) -> list[float]:
    # statistics.mean is exact, so equal rewards give exactly zero.
    baseline = statistics.mean(rewards)
    return [reward - baseline for reward in rewards]


def _scaled(rewards: list[float]) -> list[float]:
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [advantage / (spread + 1e-6) for advantage in _mean(rewards)]


def _leave_one_out(rewards: list[float]) -> list[float]:
    return [advantage * len(rewards) / max(len(rewards) - 1, 1) for advantage in _mean(rewards)]


def _floors_last(values: list[float], members: list[Outcome]) -> list[float]:
    pairs = list(zip(values, members, strict=True))
    least = min((value for value, member in pairs if not member.floored), default=math.inf)
    return [min(value, least) if member.floored else value for value, member in pairs]


_ESTIMATORS: dict[str, Callable[[list[float]], list[float]]] = {
    "mean": _mean,
    "scaled": _scaled,
    "leave-one-out": _leave_one_out,
}


class Advantages(Settings):
    """The `[advantages]` section."""

    estimator: str = "mean"
    """`mean` subtracts the group's mean reward, and `scaled` also divides by its standard deviation. `leave-one-out`
    subtracts the mean of the others. `file.py:function` is called with (rewards, outcomes), and returns a number each.
    """
    length_penalty: float = Field(0.0, ge=0)
    """Taken first from the reward of the rollout that sampled the most tokens, and in proportion from the others."""

    @field_validator("estimator")
    @classmethod
    def _find_estimator(cls, estimator: str, info: ValidationInfo) -> str:
        if estimator in _ESTIMATORS:
            return estimator
        source, _, name = estimator.rpartition(":")
        if not source:
            raise ValueError(f"{estimator!r} should be one of {', '.join(_ESTIMATORS)}, or 'file.py:function'")
        try:
            function = load_object(estimator, config_folder(info))
        except ConfigError as error:
            raise ValueError(str(error)) from error
        if not callable(function):
            raise ValueError(f"{estimator} is not a function")
        return f"{config_folder(info) / source}:{name}" if source.endswith(".py") else estimator

    def compute(self, outcomes: Sequence[Outcome]) -> list[float]:
        """One advantage for each outcome of a group. Agents of the same role are compared.

        An outcome without a score, or held back, is in no baseline. Its place holds 0.0, and it gives no sample.
        One that got the floor is never ahead of one that was graded, whatever the estimator and the length penalty.
        """
        outcomes = capped_floors(outcomes)
        by_role: dict[str, dict[int, float]] = {}
        for place, outcome in enumerate(outcomes):
            if outcome.competes and outcome.reward is not None:
                by_role.setdefault(outcome.identity.role, {})[place] = float(outcome.reward)
        advantages = [0.0] * len(outcomes)
        for rewards in by_role.values():
            members = [outcomes[place] for place in rewards]
            if len({(member.identity.rollout_id, member.identity.agent) for member in members}) < len(members):
                raise RunError(f"the group {members[0].identity.group_id} has two scores for one rollout")
            estimated = self._estimate(self._penalised(list(rewards.values()), members), members)
            for place, advantage in zip(rewards, _floors_last(estimated, members), strict=True):
                advantages[place] = advantage
        return advantages

    def _penalised(self, rewards: list[float], members: list[Outcome]) -> list[float]:
        lengths = [member.receipt.output_tokens if member.receipt else 0 for member in members]
        longest = max(*lengths, 1)
        penalties = (self.length_penalty * length / longest for length in lengths)
        return _floors_last([reward - penalty for reward, penalty in zip(rewards, penalties, strict=True)], members)

    def _estimate(self, rewards: list[float], members: list[Outcome]) -> list[float]:
        if self.estimator in _ESTIMATORS:
            return _ESTIMATORS[self.estimator](rewards)
        where = f"advantages.estimator {self.estimator}, on the group {members[0].identity.group_id},"
        try:
            result = load_object(self.estimator, Path.cwd())(list(rewards), list(members))
        except Exception as error:
            raise RunError(f"{where} raised {describe(error)}") from error
        try:
            values = [] if isinstance(result, (dict, set)) else list(result)
            if len(values) == len(members) and all(map(math.isfinite, values)):
                return [float(value) for value in values]
        except (TypeError, OverflowError):
            pass
        wanted = counted(len(members), "finite number")
        raise RunError(f"{where} returned {result!r:.120}; it must return a list of {wanted}")
