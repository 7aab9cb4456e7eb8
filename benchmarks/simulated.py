"""Steps per hour against the engines' limit and a tuned baseline, and what new weights cost: all simulated."""

from collections import defaultdict
from dataclasses import replace

from benchmarks.frame import Figure
from benchmarks.simulator.farm import Setup
from benchmarks.simulator.results import mean_of, simulate
from benchmarks.simulator.trainer import Updates

SEEDS = range(5)
"""Nothing was tuned on these."""
HASH_CONCURRENCY = 896
"""The baseline's best, as `python -m benchmarks simulated_tuning` finds it on another seed."""
_TRANSFER_SECONDS = 212 / 2.5
"""Assumed: the checkpoint's gigabytes, at 2.5 a second to or from one node."""
_DISK_SECONDS = 212 / 7
"""Assumed: the same, at 7 a second from a node's own disk, where they do not stay in its memory."""

_SCHEDULERS = {
    "ours": Setup(),
    "all replicas take every version": Setup(updates=Updates(together=True)),
    "hash by rollout": Setup(routing="hash by rollout", concurrency=HASH_CONCURRENCY),
}
_BUCKET = Updates(upload_seconds=_TRANSFER_SECONDS, fetch_seconds=_TRANSFER_SECONDS, trainer_waits=False)
_UPDATES = {
    "through the bucket": _BUCKET,
    "through the bucket, with a trainer that waits": replace(_BUCKET, trainer_waits=True),
    "through the bucket, and loaded from the node's disk": replace(_BUCKET, pause_seconds=_DISK_SECONDS),
    "all replicas pause to read a shared disk": Updates(pause_seconds=_TRANSFER_SECONDS, together=True),
}


def _steps(quick):
    results = defaultdict(list)
    for seed in SEEDS[:1] if quick else SEEDS:
        for name, setup in _SCHEDULERS.items():
            results[name].append(simulate(name, replace(setup, seed=seed), quick))
    ours, every, hashed = map(mean_of, results.values())

    def figure(name, theirs, against, note, **targets):
        pair = ours.steps_per_hour, theirs
        return Figure(f"Simulated: {name}", "steps per hour", *pair, against, better="higher", note=note, **targets)

    yield figure("against the target", 18, "the target", f"ours: {ours}", reach=1, aim=24 / 18)
    yield figure("our share of the engines' limit", ours.limit, "the limit", "see benchmarks/simulator/limit.py")
    yield figure("against updating all replicas at every step", every.steps_per_hour, "baseline", f"theirs: {every}")
    yield figure("against tuned hash routing", hashed.steps_per_hour, "baseline", f"theirs: {hashed}")

    kept = simulate("if caches were kept", Setup(updates=Updates(keep_cache=True)), quick)
    name = "Simulated: against keeping caches, on one seed"
    pair = results["ours"][0].steps_per_hour, kept.steps_per_hour
    yield Figure(name, "steps per hour", *pair, "inexact", better="higher", note=f"theirs: {kept}")


def _lost_time(quick):
    results = {name: simulate(name, Setup(updates=each), quick) for name, each in _UPDATES.items()}
    ours = results.pop("through the bucket")
    targets = {"against": "limit", "within": True, "reach": 1, "aim": 1 / 3}
    note = "; ".join(f"{name}: {each.paused:.1%}" for name, each in results.items())
    yield Figure("Simulated: engine time paused for new weights", "%", 100 * ours.paused, 3, note=note, **targets)
    note = "; ".join(f"{name}: {each.lost:.1%}" for name, each in results.items())
    yield Figure("Simulated: the same, and reading contexts again", "%", 100 * ours.lost, 3, note=note, **targets)


def figures(bench):
    yield from _steps(bench.quick)
    yield from _lost_time(bench.quick)
