"""The tree of rollouts that began at one another's turns, with the value of each such turn."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from rollout_farm.store.text import escape
from rollout_farm.trace.outcome import Identity
from rollout_farm.view.index import Index

Row = dict[str, Any]


def forks(index: Index, who: Identity, runs: Mapping[str, Index]) -> list[dict[str, Any]]:
    """The tree that holds this trace, from each run that has one. `fork` puts its endings into a run of their own."""
    found = []
    for id, run in runs.items():
        snapshot = run.snapshot
        if snapshot.rows["parent"].null_count == len(snapshot):
            continue
        of_task = snapshot.last_leads & snapshot.equals("task_id", escape(who.task_id))
        rows = {row["trace_id"]: row for row in snapshot.records(np.flatnonzero(of_task))}
        if run is not index and who.trace_id in rows:
            continue  # A copy, as `rescore` makes.
        root = who.trace_id
        while root in rows and rows[root]["parent"]:
            root = rows[root]["parent"]
        children: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows.values():
            children[row["parent"]].append(row)
        if root in children:
            elsewhere = _find(root, runs) or {"trace_id": root, "run": None, "reward": None}
            tree, _ = _tree(rows.get(root, elsewhere), children, id, counts=root in rows)
            found.append(tree)
    return found


def _find(trace_id: str, runs: Mapping[str, Index]) -> Row | None:
    for id, run in runs.items():
        for row in run.snapshot.records(np.flatnonzero(run.snapshot.equals("trace_id", trace_id))):
            return row | {"run": id}
    return None


def _tree(row: Row, children: Mapping[str, list[Row]], run: str, counts: bool = True) -> tuple[Row, float | None]:
    """And its value where it begins. A turn's value is the mean of the ways that leave it, as in scoring/tree.py.

    The forked rollout's own way `counts` only within one run, so that a fork's values are those of its fork.json.
    """
    value = row["reward"] if counts else None
    turns: list[Row] = []
    begun = children.get(row["trace_id"], [])
    for turn in sorted({each["parent_turn"] for each in begun}, reverse=True):
        ways = [_tree(each, children, run) for each in begun if each["parent_turn"] == turn]
        values = [each for each in (value, *(start for _, start in ways)) if each is not None]
        mean = fmean(values) if values else None
        turns.insert(0, {"turn": turn, "value": mean, "ways": len(values), "endings": [tree for tree, _ in ways]})
        value = mean if counts else None
    shown = {name: row.get(name) for name in ("trace_id", "status", "reward", "num_turns")}
    return shown | {"run": row.get("run", run), "turns": turns}, value
