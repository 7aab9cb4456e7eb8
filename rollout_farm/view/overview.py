"""A run at a glance. It is worked out from the scores, as a live or killed run has no up-to-date summary."""

from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from rollout_farm.errors import StorageError
from rollout_farm.farm.report.summary import Results
from rollout_farm.store.held_out import held_out_tasksets
from rollout_farm.trace.outcome import Identity, Outcome
from rollout_farm.view.index import Index
from rollout_farm.view.snapshot import Snapshot

_NO_IDENTITY = Identity("", "", 1, "", "", "", "", "")
_SHOWN_RESULTS = ("scored", "failed", "unscored", "mean_reward", "interval", "pass_at_k")


def overview(index: Index) -> dict[str, Any]:
    snapshot = index.snapshot
    held_out = held_out_tasksets(index.run)
    results, summary = _results(snapshot, index.config.get("run", {}), held_out), _summary(index)
    counted = {row["taskset"]: row for row in (*summary.get("results", ()), *summary.get("held_out", ()))}
    return {
        "results": [row | _task_counts(counted.get(row["taskset"], {})) for row in results],
        "set_aside": summary.get("set_aside", []),
        "steps": snapshot.steps,
        "failures": _failures(snapshot),
        "attempts": int(snapshot.flags("lead").sum()),
        "seconds": snapshot.seconds,
        **_tokens(snapshot, held_out),
        "config": index.config,
    }


def _summary(index: Index) -> dict[str, Any]:
    """Only it knows of refused tasks, which have no scores."""
    with suppress(StorageError):
        return index.run.summary or {}
    return {}


def _task_counts(row: dict[str, Any]) -> dict[str, int | None]:
    return {"tasks": row.get("tasks"), "set_aside": row.get("refused_tasks", 0) + row.get("broken_tasks", 0)}


def _results(snapshot: Snapshot, run: dict[str, Any], held_out: set[str]) -> list[dict[str, Any]]:
    groups: defaultdict[tuple[str, str, str], list[Outcome]] = defaultdict(list)
    columns = ("taskset", "harness", "group_id", "status", "reward")
    for taskset, harness, group, status, reward in snapshot.values(snapshot.last_leads, *columns):
        groups[taskset, harness, group].append(Outcome(_NO_IDENTITY, status, reward))
    pairs: defaultdict[tuple[str, str, int], Results] = defaultdict(Results)
    for (taskset, harness, group), members in groups.items():
        if taskset in held_out and snapshot.dropped.get(group) == "rolled_back":
            continue
        version = _version(group) if taskset in held_out else -1
        pairs[taskset, harness, version].add(members, run.get("pass_reward", 1.0), run.get("group_size", 1))
    return [
        {"taskset": taskset, "harness": harness, "version": None if version < 0 else version}
        | {key: value for key, value in results.as_dict().items() if key in _SHOWN_RESULTS}
        for (taskset, harness, version), results in sorted(pairs.items())
    ]


def _version(held_out_group: str) -> int:
    from rollout_farm.farm.plan import split_group_id  # It loads tasksets and harnesses, which no other page needs.

    return split_group_id(held_out_group)[1]


def _failures(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Attempts that failed, and how many of them were their rollout's last."""
    failed = snapshot.equals("status", "failed") & snapshot.flags("lead")
    final = Counter(component for (component,) in snapshot.values(failed & snapshot.last, "component"))
    errors: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    for component, error in snapshot.values(failed, "component", "error"):
        errors[component][error] += 1
    return [
        {"component": name, "attempts": seen.total(), "final": final[name], "error": seen.most_common(1)[0][0]}
        for name, seen in sorted(errors.items(), key=lambda item: -item[1].total())
    ]


def _tokens(snapshot: Snapshot, held_out: set[str]) -> dict[str, list[dict[str, Any]]]:
    """Every trace is in one row of each table."""
    groups, tasksets, agents = (snapshot.coded(column) for column in ("group_id", "taskset", "agent"))
    ends = [
        "in a step" if group in snapshot.step_of else f"dropped: {why}" if why else "in no step"
        for group, why in ((group, snapshot.dropped.get(group)) for group in groups.names)
    ]
    fates = np.array(ends, object)[groups.codes]
    fates[np.array([name in held_out for name in tasksets.names], np.bool_)[tasksets.codes]] = "held out"
    fates[snapshot.flags("flagged")] = "held back by a judge"
    fates[~snapshot.flags("trainable")] = "judges and untrained agents"
    fates[snapshot.equals("status", "failed") | ~snapshot.last] = "failed attempts"
    roles = np.array([agent.partition("#")[0] for agent in agents.names], object)[agents.codes]
    read, sampled = (np.nan_to_num(snapshot.numbers(column)) for column in ("input_tokens", "output_tokens"))

    def table(keys: Any) -> list[dict[str, Any]]:
        masks = {name: keys == name for name in sorted(set(keys))}
        rows = [
            {"name": name, "input": read[mask].sum(), "output": sampled[mask].sum()} for name, mask in masks.items()
        ]
        return sorted(rows, key=lambda row: -row["output"])

    return {"fates": table(fates), "agents": table(roles)}
