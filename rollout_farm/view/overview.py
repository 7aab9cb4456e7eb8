"""A run at a glance. Scores go through the summary's own code, as a live or killed run has no up-to-date summary."""

from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from rollout_farm.errors import StorageError
from rollout_farm.farm.report.dollars import in_dollars, unpriced
from rollout_farm.farm.report.summary import Results
from rollout_farm.store.held_out import held_out_tasksets
from rollout_farm.store.manifest import own_settings
from rollout_farm.store.status import read_spent
from rollout_farm.trace.outcome import Identity, Outcome, role_of
from rollout_farm.view.index import Index
from rollout_farm.view.snapshot import Mask, Snapshot

_NO_IDENTITY = Identity("", "", 1, "", "", "", "", "")
_SHOWN_RESULTS = ("scored", "failed", "unscored", "mean_reward", "interval", "pass_at_k")


def overview(index: Index) -> dict[str, Any]:
    snapshot, summary = index.snapshot, _summary(index)
    counted = {row["taskset"]: row for row in (*summary.get("results", ()), *summary.get("held_out", ()))}
    results = results_of(index, snapshot, snapshot.last_leads)
    return {
        "results": [row | _task_counts(counted.get(row["taskset"], {})) for row in results],
        "set_aside": summary.get("set_aside", []),
        "steps": snapshot.steps,
        "failures": _failures(snapshot),
        "attempts": int(snapshot.flags("lead").sum()),
        "seconds": snapshot.seconds,
        "fates": _fates(summary),
        "zero_advantage_tokens": _zero_advantage_tokens(snapshot, summary),
        "agents": _tokens_by_agent(snapshot),
        "config": index.config,
        "dollars": _dollars(index),
    }


def _dollars(index: Index) -> dict[str, Any] | None:
    with suppress(StorageError):
        if (total := (report := read_spent(index.run.folder))["spent"].get("dollars")) is not None:
            return {"total": in_dollars(total), "unpriced": unpriced(report["spent_on"])}
    return None


def _summary(index: Index) -> dict[str, Any]:
    """Only it knows of refused tasks, which have no scores, and of each rollout's fate."""
    with suppress(StorageError):
        return index.run.summary or {}
    return {}


def _task_counts(row: dict[str, Any]) -> dict[str, int | None]:
    return {"tasks": row.get("tasks"), "set_aside": row.get("refused_tasks", 0) + row.get("broken_tasks", 0)}


def results_of(index: Index, snapshot: Snapshot, among: Mask) -> list[dict[str, Any]]:
    """A row for each taskset and harness, and for each version of a held-out taskset."""
    run, sizes = index.config.get("run", {}), own_settings(index.config, "group_size")
    held_out = held_out_tasksets(index.run)
    groups: defaultdict[tuple[str, str, str], list[Outcome]] = defaultdict(list)
    columns = ("taskset", "harness", "group_id", "status", "reward")
    for taskset, harness, group, status, reward in snapshot.values(snapshot.last_leads & among, *columns):
        groups[taskset, harness, group].append(Outcome(_NO_IDENTITY, status, reward))
    pairs: defaultdict[tuple[str, str, int], Results] = defaultdict(Results)
    for (taskset, harness, group), members in groups.items():
        if taskset in held_out and snapshot.dropped.get(group) == "rolled_back":
            continue
        version = held_out_version(group) if taskset in held_out else -1
        size = sizes.get(taskset) or run.get("group_size", 1)
        pairs[taskset, harness, version].add(members, run.get("pass_reward", 1.0), size)
    return [
        {"taskset": taskset, "harness": harness, "version": None if version < 0 else version}
        | {key: value for key, value in results.as_dict().items() if key in _SHOWN_RESULTS}
        for (taskset, harness, version), results in sorted(pairs.items())
    ]


def held_out_version(group_id: str) -> int:
    from rollout_farm.farm.plan import split_group_id  # It loads tasksets and harnesses, which no other page needs.

    return split_group_id(group_id)[1]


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


def _fates(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """The summary's `spending`, over all tasksets. An evaluation has none."""
    rollouts, tokens = Counter[str](), Counter[str]()
    for row in summary.get("spending", ()):
        rollouts[row["fate"]] += row["rollouts"]
        tokens[row["fate"]] += row["output_tokens"]
    return [{"name": fate, "rollouts": rollouts[fate], "output": output} for fate, output in tokens.most_common()]


def _zero_advantage_tokens(snapshot: Snapshot, summary: dict[str, Any]) -> int | None:
    """In the steps that the summary has. None if an earlier release, which did not count them, planned any."""
    known = {each["step"] for each in summary.get("steps", ())}
    counts = [each["zero_advantage_tokens"] for each in snapshot.steps if each["samples"] and each["step"] in known]
    return sum(sum(each.values()) for each in counts) if counts and all(counts) else None


def _tokens_by_agent(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Of every attempt."""
    names, codes = snapshot.coded("agent")
    read, sampled = Counter[str](), Counter[str]()
    for counter, column in ((read, "input_tokens"), (sampled, "output_tokens")):
        for agent, total in zip(names, np.bincount(codes, np.nan_to_num(snapshot.numbers(column))), strict=True):
            counter[role_of(agent)] += int(total)
    return [{"name": role, "input": read[role], "output": output} for role, output in sampled.most_common()]
