"""The scheduler against baselines, and the driver's CPU from 6 to 512 nodes: all simulated, in virtual time."""

import sys
from dataclasses import dataclass, replace

from benchmarks.frame import Figure
from benchmarks.simulator import workload
from benchmarks.simulator.farm import Farm, HollowFarm, Setup

_WARM_UP, _STEPS = 4, 16
_BATCH = workload.GROUP_SIZE * workload.GROUPS_PER_STEP


@dataclass(frozen=True)
class Result:
    setup: Setup
    steps_per_hour: float
    idle: float
    """The share of the engines' time in which they compute nothing, pauses for new weights included."""
    bias: float


def simulate(setup, quick, warm_up=_WARM_UP, steps=_STEPS):
    warm_up, steps = (0, 1) if quick else (warm_up, steps)
    farm = Farm(setup).run(warm_up + steps)
    marks = [(0, 0, 0, 0), *farm.trained_at]
    seconds, busy, read, sampled = (end - start for start, end in zip(marks[warm_up], marks[-1], strict=True))
    result = Result(setup, 3600 * steps / seconds, 1 - busy / seconds / len(farm.engines), farm.bias())
    dropped = sum(row["rollouts"] for row in farm.run_state.spending.as_rows() if row["fate"] == "stale")
    print(
        f"  cache {setup.hardware.cache_tokens:,}, {setup.routing}, concurrency {setup.concurrency}, staleness "
        f"{setup.max_staleness}: {result.steps_per_hour:.2f} steps/h, long rollouts trained {result.bias:.2f} times as "
        f"often, idle {result.idle:.1%}, {sampled / seconds:,.0f} tokens/s, "
        f"{read / sampled:.1f} read for each sampled, {farm.moves} moves, {dropped} dropped as stale",
        file=sys.stderr,
        flush=True,
    )
    return result


def best_fixed(setup, first, stride, quick):
    """Climb from `first` to a concurrency whose neighbours on both sides are worse."""
    tried, wanted = {}, [first] if quick else [first - stride, first, first + stride]
    while wanted:
        tried |= {each: simulate(replace(setup, concurrency=each), quick) for each in wanted}
        best = max(tried, key=lambda each: tried[each].steps_per_hour)
        wanted = [each for each in (best - stride, best + stride) if each > 0 and each not in tried and not quick]
    return tried[best]


def driver_ms(nodes, quick):
    """CPU for each rollout, over the same stretch of a run. A small cluster is run more often, to finish enough."""
    seconds = finished = 0
    for seed in range(1 if quick else max(48 // nodes, 1)):
        farm = HollowFarm(Setup(nodes=nodes, seed=seed)).run(until=0 if quick else 650)
        seconds, finished = seconds - farm.driver_seconds, finished - farm.finished
        farm.run(until=300 if quick else 900)
        seconds, finished = seconds + farm.driver_seconds, finished + farm.finished
    return 1000 * seconds / finished


def _against(name, ours, theirs, reach=None):
    setup = theirs.setup
    note = f"theirs: {setup.routing}, concurrency {setup.concurrency}, engines idle {theirs.idle:.1%}"
    note += f"; long rollouts are trained {ours.bias:.2f} times as often as others, and {theirs.bias:.2f} in theirs"
    pair = ours.steps_per_hour, theirs.steps_per_hour
    return Figure(f"Simulated: {name}", "steps per hour", *pair, "baseline", better="higher", reach=reach, note=note)


def _long_rollouts(quick):
    """Under the default `max_staleness`. The first long ones take some steps to end, so this runs for longer."""
    usual = Setup(max_staleness=None, long_share=workload.LONG_SHARE)
    hurried = replace(usual, max_staleness=4, straggler_seconds=120)
    ours, without, dropping = (simulate(each, quick, 20, 40) for each in (usual, replace(usual, long_share=0), hurried))
    note = f"dropping those over 4 steps old: {dropping.bias:.2f}, at {dropping.steps_per_hour:.2f} steps per hour"
    name = "Simulated: the chance that a long rollout is trained on"
    yield Figure(name, "times", ours.bias, 1, "a short one", better="higher", within=True, reach=1.1, note=note)
    pair, name = (ours.steps_per_hour, without.steps_per_hour), "Simulated: with 4% of long rollouts"
    yield Figure(name, "steps per hour", *pair, "with none", better="higher", within=True, reach=1.1)


def figures(bench):
    quick, roomy, tight = bench.quick, Setup(), Setup(workload.TIGHT)
    ours = {setup: simulate(setup, quick) for setup in (roomy, tight)}
    for name, result in zip(("whole", "tight"), ours.values(), strict=True):
        yield Figure(
            f"Simulated: engines idle, {name} cache", "%", 100 * result.idle, 10, "limit", within=True, reach=1
        )

    for routing in ("round-robin by call", "round-robin by rollout"):
        batches = simulate(replace(roomy, routing=routing, concurrency=_BATCH, max_staleness=0), quick)
        yield _against(f"against synchronous batches, {routing}", ours[roomy], batches, 2)

    sweeps = [
        best_fixed(replace(tight, routing=routing), first, stride, quick)
        for routing, first, stride in (("hash by rollout", 208, 16), ("hash by group", 128, 32))
    ]
    best = max(sweeps, key=lambda result: result.steps_per_hour)
    yield _against("against hash routing at its best concurrency, tight cache", ours[tight], best, 1.2)
    best = best_fixed(replace(roomy, routing="hash by rollout"), 640, 128, quick)
    yield _against("against hash routing at its best concurrency, whole cache", ours[roomy], best)

    yield from _long_rollouts(quick)

    small, large = (driver_ms(nodes, quick) for nodes in (workload.NODES, 8 if quick else 512))
    name = "Simulated: the scheduler's CPU for each rollout at 512 nodes"
    yield Figure(name, "ms", large, small, "6 nodes", within=True, reach=1.25)
