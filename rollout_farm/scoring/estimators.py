"""The estimators: each turns the rewards of the rollouts that are compared into an advantage for each."""

import math
import statistics
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from rollout_farm.errors import RunError, counted, describe
from rollout_farm.plugins import load_object
from rollout_farm.trace.credit import Credit, Parts, values_of
from rollout_farm.trace.outcome import Outcome


def _mean(rewards: list[float]) -> list[float]:
    # statistics.mean is exact, so equal rewards give exactly zero.
    baseline = statistics.mean(rewards)
    return [reward - baseline for reward in rewards]


def _scaled(rewards: list[float]) -> list[float]:
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [advantage / (spread + 1e-6) for advantage in _mean(rewards)]


def _leave_one_out(rewards: list[float]) -> list[float]:
    return [advantage * len(rewards) / max(len(rewards) - 1, 1) for advantage in _mean(rewards)]


def _max_rl(rewards: list[float]) -> list[float]:
    mean = statistics.mean(rewards)
    # Rewards of both signs, such as 0.1, 0.2 and -0.3, can leave a mean that is above 0 only by rounding.
    is_positive = mean > 1e-9 * max(map(abs, rewards))
    return [advantage / mean if is_positive else 0.0 for advantage in _mean(rewards)]


OF_A_GROUP: dict[str, Callable[[list[float]], list[float]]] = {
    "mean": _mean,
    "scaled": _scaled,
    "leave-one-out": _leave_one_out,
    "max-rl": _max_rl,
}


def against_running_mean(rewards: list[float], baseline: float, decay: float) -> tuple[list[float], float]:
    """The advantages, and the new baseline. Each reward moves the baseline only after it was compared with it."""
    advantages = []
    for reward in rewards:
        advantages.append(reward - baseline)
        baseline = decay * baseline + (1 - decay) * reward
    return advantages, baseline


def by_user(estimator: str, rewards: list[float], members: list[Outcome]) -> list[Credit]:
    """Raises RunError if the function raises, or returns what no trainer could use."""
    where = f"advantages.estimator {estimator}, on the group {members[0].identity.group_id},"
    try:
        result = load_object(estimator, Path.cwd())(list(rewards), list(members))
    except Exception as error:
        raise RunError(f"{where} raised {describe(error)}") from error
    try:
        values = [] if isinstance(result, (dict, set)) else list(result)
        if len(values) == len(members):
            return [_checked(value, member, where) for value, member in zip(values, members, strict=True)]
    except (TypeError, ValueError, OverflowError):
        pass
    wanted = counted(len(members), "finite number")
    raise RunError(f"{where} returned {result!r:.120}; it must return a list of {wanted}, or an rf.Credit for any")


def _checked(value: Any, member: Outcome, where: str) -> Credit:
    if not isinstance(value, Credit):
        return Credit(_finite(value))
    where = f"{where} gave {member.identity.rollout_id}"
    credit = Credit(
        _finite(value.advantage),
        _finite(value.weight),
        _checked_parts(value.advantages, member, f"{where} advantages"),
        _checked_parts(value.weights, member, f"{where} weights"),
    )
    if (least := min(values_of(credit.weight, credit.weights))) < 0:
        raise RunError(f"{where} the weight {least}; a weight is 0 or more")
    return credit


def _checked_parts(parts: Any, member: Outcome, where: str) -> Parts | None:
    if parts is None:
        return None
    turns, tokens = (member.receipt.num_turns, member.receipt.loss_tokens) if member.receipt else (0, 0)
    if isinstance(parts, Mapping):
        for turn in parts:
            if not (isinstance(turn, Integral) and 1 <= int(turn) <= turns):
                raise RunError(f"{where} for turn {turn!r}, but it has {counted(turns, 'turn')}, counted from 1")
        return {int(turn): _finite(value) for turn, value in parts.items()}
    if len(values := [_finite(value) for value in parts]) != tokens:
        raise RunError(
            f"{where} for {counted(len(values), 'token')}, but its receipt.loss_tokens is {tokens}; "
            "give a list with a number for each of those, or a dict by turn"
        )
    return values


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)
