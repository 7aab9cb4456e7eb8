"""Two runs, task by task. A task's score is the mean reward of its scored rollouts."""

import math
from collections import defaultdict
from statistics import fmean, stdev
from typing import Any

from rollout_farm.view.query import Query, choice, page_of
from rollout_farm.view.snapshot import Snapshot

_SAME = 1e-9


def compare(a: Snapshot, b: Snapshot, query: Query) -> dict[str, Any]:
    left, right = _tasks(a, query.get("harness_a")), _tasks(b, query.get("harness_b"))
    rows = [_row(task, left.get(task), right.get(task)) for task in left | right]
    paired = [row for row in rows if row["change"] is not None]
    changes = [row["change"] for row in paired]
    kinds = {
        "all": rows,
        "better": [row for row in paired if row["change"] > _SAME],
        "worse": [row for row in paired if row["change"] < -_SAME],
        "same": [row for row in paired if abs(row["change"]) <= _SAME],
        "unpaired": [row for row in rows if row["change"] is None],
    }
    shown = sorted(
        kinds[choice(query, "show", kinds)], key=lambda row: (row["change"] is None, -abs(row["change"] or 0))
    )
    part, place = page_of(query, len(shown))
    half = _half_interval(changes)
    return place | {
        "rows": shown[part],
        "counts": {kind: len(each) for kind, each in kinds.items()},
        "means": [fmean(row[side]["mean"] for row in paired) if paired else None for side in "ab"],
        "change": fmean(changes) if changes else None,
        "interval": None if half is None else (fmean(changes) - half, fmean(changes) + half),
        "harnesses": [sorted(side.coded("harness").names) for side in (a, b)],
    }


def _half_interval(changes: list[float]) -> float | None:
    """Student's, at 95%. Changes that happen to be equal do not make their mean certain."""
    if (freedom := len(changes) - 1) < 1 or (spread := stdev(changes)) <= _SAME:
        return None
    # From five degrees of freedom, Fisher's series is right to two decimals.
    series = 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
    return {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}.get(freedom, series) * spread / math.sqrt(len(changes))


def _tasks(snapshot: Snapshot, harness: str | None) -> dict[tuple[str, str], dict[str, Any]]:
    mask = snapshot.last_leads & snapshot.equals("harness", harness) if harness else snapshot.last_leads
    rewards: defaultdict[tuple[str, str], list[float | None]] = defaultdict(list)
    digests = {}
    for taskset, task, digest, reward in snapshot.values(mask, "taskset", "task_id", "task_digest", "reward"):
        rewards[taskset, task].append(reward)
        digests[taskset, task] = digest
    tasks = {}
    for task, every in rewards.items():
        scored = [reward for reward in every if reward is not None]
        mean = fmean(scored) if scored else None
        tasks[task] = {"mean": mean, "scored": len(scored), "rollouts": len(every), "digest": digests[task]}
    return tasks


def _row(task: tuple[str, str], a: dict[str, Any] | None, b: dict[str, Any] | None) -> dict[str, Any]:
    change = b["mean"] - a["mean"] if a and b and a["scored"] and b["scored"] else None
    edited = bool(a and b and a["digest"] != b["digest"])
    return {"taskset": task[0], "task_id": task[1], "a": a, "b": b, "change": change, "edited": edited}
