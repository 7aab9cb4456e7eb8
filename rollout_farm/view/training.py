"""A training run over its steps: each taskset's figures, the changes to its config, and one task's history."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_farm.config.patches import leaves
from rollout_farm.store.held_out import held_out_tasksets
from rollout_farm.view.index import Index
from rollout_farm.view.overview import held_out_version, results_of
from rollout_farm.view.query import Query
from rollout_farm.view.snapshot import Mask, Snapshot

Numbers = NDArray[np.float64]


def training(index: Index) -> dict[str, Any]:
    """Each figure is a list with a value for each of `steps`, or None where a taskset has none."""
    snapshot, held_out = index.snapshot, held_out_tasksets(index.run)
    steps = [each["step"] for each in snapshot.steps]
    taken, closed = (_places(snapshot, by_group, steps) for by_group in (snapshot.step_of, _closed_at(snapshot)))
    competes = snapshot.last & snapshot.equals("status", "scored") & snapshot.flags("trainable")
    competes &= ~snapshot.flags("flagged") & (taken >= 0)
    rollouts = snapshot.last_leads & ~snapshot.equals("status", "failed") & (taken >= 0)
    sampled = np.nan_to_num(snapshot.numbers("output_tokens"))
    means = {
        "reward": (_with_capped_floors(snapshot, competes), competes),
        "tokens": (snapshot.numbers("output_tokens"), rollouts),
        "turns": (snapshot.numbers("num_turns"), rollouts),
        "tool_errors": (snapshot.numbers("tool_errors"), rollouts),
    }
    if index.manifest.get("command") == "serve":  # Other commands have one version, whatever the step.
        means["staleness"] = np.array([*steps, 0])[taken] - snapshot.numbers("policy_start"), competes

    def sums(places: NDArray[np.intp], values: Numbers, mask: Mask) -> Numbers:
        return np.bincount(places[mask], values[mask], len(steps)).astype(np.float64)

    def figures(taskset: str) -> dict[str, list[float | None]]:
        own, shown = snapshot.equals("taskset", taskset), {}
        for name, (values, among) in means.items():
            mask = own & among & ~np.isnan(values)
            shown[name] = _ratios(sums(taken, values, mask), sums(taken, np.ones(len(values)), mask))
        spent = sums(closed, sampled, own & snapshot.flags("trainable") & (closed >= 0))
        used = sums(taken, sampled, own & competes & (snapshot.numbers("loss_tokens") > 0))
        used -= [each["zero_advantage_tokens"].get(taskset, 0) for each in snapshot.steps]
        return shown | {"waste": _ratios(spent - used, spent)}

    tasksets = {name for (name,) in snapshot.values(snapshot.last_leads & (closed >= 0), "taskset")}
    evaluated = np.array([name in held_out for name in snapshot.coded("taskset").names], np.bool_)
    return {
        "steps": steps,
        "tasksets": [{"name": name} | figures(name) for name in sorted(tasksets)],
        "held_out": results_of(index, snapshot, evaluated[snapshot.coded("taskset").codes]),
        "changes": _changes(snapshot),
    }


def task_history(index: Index, query: Query) -> dict[str, Any]:
    """Every group of one task, in the order of the steps. A held-out group stands at the version that it measured."""
    snapshot, taskset = index.snapshot, query.get("taskset", "")
    mask = snapshot.last_leads & snapshot.equals("taskset", taskset)
    mask &= snapshot.equals("task_id", query.get("task_id", ""))
    is_held_out, closed = taskset in held_out_tasksets(index.run), _closed_at(snapshot)
    groups: dict[str, dict[str, Any]] = {}
    for row in snapshot.records(np.flatnonzero(mask)):
        id = row["group_id"]
        fate = snapshot.dropped.get(id) or ("held_out" if is_held_out else "trained" if id in closed else None)
        step = held_out_version(id) if fate == "held_out" else closed.get(id)
        about = {"group_id": id, "harness": row["harness"], "step": step, "fate": fate}
        groups.setdefault(id, about | {"rollouts": []})["rollouts"].append(row)
    ordered = sorted(groups.values(), key=lambda group: (group["step"] is None, group["step"] or 0))
    return {"groups": ordered, "changes": _changes(snapshot)}


def _closed_at(snapshot: Snapshot) -> dict[str, int]:
    """By group: the step that took it, or the one that was being filled when it was dropped."""
    kept = {id: step for id, step in snapshot.dropped_at.items() if snapshot.dropped.get(id) != "rolled_back"}
    return kept | dict(snapshot.step_of)


def _places(snapshot: Snapshot, by_group: Any, steps: list[int]) -> NDArray[np.intp]:
    """For each row: where its group's step is in `steps`, or -1."""
    (names, codes), place = snapshot.coded("group_id"), {step: at for at, step in enumerate(steps)}
    return np.array([place.get(by_group.get(name), -1) for name in names], np.intp)[codes]


def _with_capped_floors(snapshot: Snapshot, competes: Mask) -> Numbers:
    """The rewards as a step has them: no floor is above the least that its role was graded in its group."""
    rewards, floored, agents = snapshot.numbers("reward"), snapshot.flags("floored"), snapshot.coded("agent")
    if not floored.any():
        return rewards
    roles = np.unique([agent.partition("#")[0] for agent in agents.names], return_inverse=True)[1][agents.codes]
    peers = snapshot.coded("group_id").codes.astype(np.intp) * len(agents.names) + roles
    least = np.full(peers.max() + 1, np.inf)
    np.minimum.at(least, peers[graded := competes & ~floored], rewards[graded])
    return np.where(floored, np.minimum(rewards, least[peers]), rewards)


def _ratios(above: Numbers, below: Numbers) -> list[float | None]:
    return [a / b if b else None for a, b in zip(above.tolist(), below.tolist(), strict=True)]


def _changes(snapshot: Snapshot) -> list[dict[str, Any]]:
    return [
        {"step": each.step, "settings": [(".".join(key), value) for key, value in leaves(each.settings)]}
        for each in snapshot.changes
    ]
