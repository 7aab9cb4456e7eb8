"""Whether the simulated baselines still run at their best concurrency, on a seed that no other measure reports."""

from dataclasses import replace

from benchmarks.frame import Figure
from benchmarks.simulated import HASH_CONCURRENCY
from benchmarks.simulated_cases import TIGHT_HASH_CONCURRENCY
from benchmarks.simulator import workload
from benchmarks.simulator.farm import Setup
from benchmarks.simulator.results import simulate

_HASHED = Setup(routing="hash by rollout", seed=100)


def _climb(name, setup, first, stride, quick, *length):
    """From `first` to a concurrency whose neighbours on both sides are worse."""
    tried, wanted = {}, [first] if quick else [first - stride, first, first + stride]
    while wanted:
        for each in wanted:
            result = simulate(f"{name}, at {each}", replace(setup, concurrency=each), quick, *length)
            tried[each] = result.steps_per_hour
        best = max(tried, key=tried.get)
        wanted = [each for each in (best - stride, best + stride) if each > 0 and each not in tried and not quick]
    name, note = f"Simulated: hash routing at {first}, {name}", f"the best is at {best}"
    return Figure(name, "steps per hour", tried[first], tried[best], "its best", better="higher", reach=1, note=note)


def figures(bench):
    yield _climb("whole cache", _HASHED, HASH_CONCURRENCY, 64, bench.quick)
    tight = replace(_HASHED, hardware=workload.TIGHT)
    yield _climb("tight cache", tight, TIGHT_HASH_CONCURRENCY, 16, bench.quick, 4, 16)
