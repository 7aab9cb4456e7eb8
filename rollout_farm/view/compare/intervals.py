"""What a mean over tasks says about other tasks of their kind."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

SAME = 1e-9
"""Rewards that differ by less are equal."""
ENOUGH_TASKS = 6
"""With fewer, chance alone moves every task the same way more than one time in twenty."""
_FIRST_QUANTILES = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469)


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's, at 95%. Values that happen to be equal do not make their mean certain, and get none."""
    if len(values) < 2 or (spread := stdev(values)) <= SAME:
        return None
    mean, half = fmean(values), t_quantile(len(values) - 1) * spread / math.sqrt(len(values))
    return mean - half, mean + half


def mean_interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """Scores that all lie from 0 to 1 are taken to be bounded by those, as in a run's summary."""
    ends = interval(scores)
    return (max(ends[0], 0.0), min(ends[1], 1.0)) if ends and all(0 <= each <= 1 for each in scores) else ends


def t_quantile(freedom: int) -> float:
    """At 97.5%. Beyond the table, Fisher's series is right to four decimals."""
    if freedom <= len(_FIRST_QUANTILES):
        return _FIRST_QUANTILES[freedom - 1]
    terms = (NormalDist().inv_cdf(0.975), 2.372271, 2.822499, 2.555850, 1.589534)
    return sum(term / freedom**power for power, term in enumerate(terms))


def verdict(changes: Sequence[float]) -> str:
    if len(changes) < ENOUGH_TASKS:
        return "too few tasks"
    low, high = interval(changes) or (changes[0], changes[0])
    if low > SAME or high < -SAME:
        return "better" if low > 0 else "worse"
    return "no task moved" if low == high else "unclear"
