"""The scheduler with a tight cache, little staleness and long rollouts, and against synchronous batches: simulated."""

from dataclasses import replace

from benchmarks.frame import Figure
from benchmarks.simulator import workload
from benchmarks.simulator.farm import Setup
from benchmarks.simulator.results import simulate

TIGHT_HASH_CONCURRENCY = 224
"""The baseline's best, as `python -m benchmarks simulated_tuning` finds it on another seed."""
_BATCH = workload.GROUP_SIZE * workload.GROUPS_PER_STEP


def _against(name, ours, theirs, reach=None):
    pair, note = (ours.steps_per_hour, theirs.steps_per_hour), f"ours: {ours}; theirs: {theirs}"
    return Figure(f"Simulated: {name}", "steps per hour", *pair, "baseline", better="higher", reach=reach, note=note)


def _long_rollouts(quick):
    """Under the default `max_staleness`. The first long ones take some steps to end, so this runs for longer."""
    usual = Setup(max_staleness=None, long_share=workload.LONG_SHARE)
    hurried = replace(usual, max_staleness=4, straggler_seconds=120)
    setups = {"long rollouts": usual, "none long": replace(usual, long_share=0), "long ones dropped": hurried}
    ours, without, dropping = (simulate(name, each, quick, 20, 20) for name, each in setups.items())
    note = f"dropping those over 4 steps old: {dropping.bias:.2f}, at {dropping.steps_per_hour:.2f} steps per hour"
    name = "Simulated: the chance that a long rollout is trained on"
    yield Figure(name, "times", ours.bias, 1, "a short one", better="higher", within=True, reach=1.1, note=note)
    pair, name = (ours.steps_per_hour, without.steps_per_hour), "Simulated: with 4% of long rollouts"
    yield Figure(name, "steps per hour", *pair, "with none", better="higher", within=True, reach=1.1)


def figures(bench):
    quick, tight = bench.quick, Setup(workload.TIGHT)
    hashed = replace(tight, routing="hash by rollout", concurrency=TIGHT_HASH_CONCURRENCY)
    pair = simulate("tight cache", tight, quick, 4, 16), simulate("tight cache, hash by rollout", hashed, quick, 4, 16)
    yield _against("against tuned hash routing, tight cache", *pair, 1.2)

    bounded = Setup(max_staleness=8)
    ours = simulate("max_staleness = 8", bounded, quick)
    every = simulate("max_staleness = 8, replica_lag = 0", replace(bounded, replica_lag=0), quick)
    yield _against("max_staleness = 8, against replica_lag = 0", ours, every)

    for routing in ("round-robin by call", "round-robin by rollout"):
        batches = simulate(routing, Setup(routing=routing, concurrency=_BATCH, max_staleness=0), quick, 1, 10)
        yield _against(f"max_staleness = 8, against synchronous batches, {routing}", ours, batches, 2)

    yield from _long_rollouts(quick)
