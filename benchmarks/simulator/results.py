"""Runs one simulation, and says what its steps came to."""

import gc
import statistics
import sys
from dataclasses import dataclass, fields

from benchmarks.simulator import workload
from benchmarks.simulator.farm import Farm, Mark, Setup
from benchmarks.simulator.limit import Work, least_work


@dataclass(frozen=True)
class Result:
    """The shares are of the engines' time, and ages are in steps."""

    setup: Setup
    steps_per_hour: float
    limit: float
    """The most steps per hour that the engines could give of the same rollouts. See `limit.py`."""
    tokens: float
    """The share that the limit counts for computing each token once."""
    least_iterations: float
    """The share that the limit counts for iterations."""
    idle: float
    paused: float
    rereading: float
    """Computing again what new weights emptied from the cache."""
    token_age: float
    """The mean over the sampled tokens."""
    group_age: float
    """The mean over the groups, of the oldest token of each."""
    oldest: int
    bias: float
    dropped: int

    @property
    def lost(self):
        return self.paused + self.rereading

    def __str__(self):
        return (
            f"{self.steps_per_hour:.2f} steps/h of {self.limit:.2f}; tokens {self.tokens:.1%}, least iterations "
            f"{self.least_iterations:.1%}, idle {self.idle:.1%}, paused {self.paused:.1%}, reading again "
            f"{self.rereading:.1%}; age of tokens {self.token_age:.1f}, of groups {self.group_age:.1f}, at most "
            f"{self.oldest}; long rollouts trained {self.bias:.2f} times as often; {self.dropped} dropped as stale"
        )


def simulate(name, setup, quick, warm_up=10, steps=15):
    warm_up, steps = (0, 1) if quick else (warm_up, steps)
    gc.collect()
    gc.disable()  # A run makes millions of small objects and few cycles.
    try:
        farm = Farm(setup).run(warm_up + steps)
    finally:
        gc.enable()
    first, last = [Mark(), *farm.trained_at][warm_up], farm.trained_at[-1]
    spent = Mark(*(end - start for start, end in zip(first, last, strict=True)))
    available = spent.now * len(farm.engines)
    groups = [(step, group) for step in range(warm_up, warm_up + steps) for group in farm.steps[step]]
    works = (least_work([each.script for each in group], setup.hardware) for _, group in groups)
    least = Work(*map(sum, zip(*works, strict=True)))
    ages = [step - min(each.oldest_version for each in group) for step, group in groups]
    token_ages = sum(step * each.tokens - each.token_versions for step, group in groups for each in group)
    result = Result(
        setup,
        steps_per_hour=3600 * steps / spent.now,
        limit=3600 / max(sum(least) / len(farm.engines) / steps, workload.TRAINING_SECONDS),
        tokens=(least.prefill + least.decode) / available,
        least_iterations=least.iterations / available,
        idle=max(1 - (spent.busy + spent.paused) / available, 0),
        paused=spent.paused / available,
        rereading=spent.rereading / available,
        token_age=token_ages / sum(each.tokens for _, group in groups for each in group),
        group_age=statistics.mean(ages),
        oldest=max(ages),
        bias=farm.bias(),
        dropped=sum(row["rollouts"] for row in farm.run_state.spending.as_rows() if row["fate"] == "stale"),
    )
    print(f"  {name}, seed {setup.seed}: {result}", file=sys.stderr, flush=True)
    return result


def mean_of(results):
    means = {each.name: statistics.mean(getattr(one, each.name) for one in results) for each in fields(Result)[1:]}
    worst = {"oldest": max(one.oldest for one in results), "dropped": sum(one.dropped for one in results)}
    return Result(results[0].setup, **means | worst)
