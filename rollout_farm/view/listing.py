"""One page of rollouts: filtered, sorted, and with each group's members together."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_farm.view.index import Index
from rollout_farm.view.query import PAGE_ROWS, Query, choice, number, paging
from rollout_farm.view.search import ROLES, Search
from rollout_farm.view.snapshot import Mask, Snapshot

_FACETS = ("taskset", "harness", "agent", "status", "stop", "component")
_SORTS = ("order", "task_id", "reward", "num_turns", "branches", "input_tokens", "output_tokens", "seconds")


def listing(index: Index, search: Search, query: Query) -> dict[str, Any]:
    snapshot = index.snapshot
    mask, searched = _filtered(snapshot, query), 1.0
    if label := query.get("label"):
        labelled = {id for id, each in index.labels.items() if each.grade == label}
        mask &= np.array([id in labelled for id in snapshot.rows["trace_id"].to_pylist()], np.bool_)
    text, role = query.get("q", "").strip(), choice(query, "role", ("", *ROLES))
    if text:
        mask, searched = search.find(snapshot, mask, text, role)
    whole = snapshot.last & (snapshot.equals("agent", query["agent"]) if query.get("agent") else snapshot.flags("lead"))
    every, pages = _arranged(snapshot, np.flatnonzero(mask), whole, query)
    place = paging(query, int(pages.max(initial=0)) + 1)
    shown = snapshot.records(rows := every[pages == place["page"] - 1])
    snippets = search.snippets(shown, text, role) if text else [None] * len(shown)
    return place | {
        "rows": [
            row | {"label": index.labels.get(row["trace_id"]), "snippet": snippet}
            for row, snippet in zip(shown, snippets, strict=True)
        ],
        "groups": _groups(snapshot, rows, whole),
        "total": len(every),
        "searched": searched,
        "facets": {name: sorted(filter(None, snapshot.coded(name).names), key=_natural) for name in _FACETS},
    }


def _groups(snapshot: Snapshot, rows: NDArray[np.intp], whole: Mask) -> list[dict[str, Any]]:
    """The groups of these rows, with all their members, whatever the filters hide."""
    (names, codes), rewards = snapshot.coded("group_id"), snapshot.numbers("reward")
    members = np.flatnonzero(whole & np.isin(codes, codes[rows]))
    groups = []
    for code in np.unique(codes[rows]):
        own = rewards[members[codes[members] == code]]
        scored = own[~np.isnan(own)]
        groups.append({"id": names[code], "size": len(own), "mean": float(scored.mean()) if len(scored) else None})
    return groups


def _filtered(snapshot: Snapshot, query: Query) -> Mask:
    mask = np.ones(len(snapshot), np.bool_) if query.get("agent") else snapshot.flags("lead").copy()
    if choice(query, "attempts", ("last", "all")) == "last":
        mask &= snapshot.last
    for column in (*_FACETS, "task_id", "group_id"):
        if query.get(column):
            mask &= snapshot.equals(column, query[column])
    if query.get("flagged"):
        mask &= snapshot.flags("flagged")
    if (least := number(query, "min")) is not None:
        mask &= snapshot.numbers("reward") >= least
    if (most := number(query, "max")) is not None:
        mask &= snapshot.numbers("reward") <= most
    if (step := number(query, "step")) is not None:
        names, codes = snapshot.coded("group_id")
        mask &= np.array([snapshot.step_of.get(name) == step for name in names], np.bool_)[codes]
    return mask


def _arranged(
    snapshot: Snapshot, rows: NDArray[np.intp], whole: Mask, query: Query
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows in order, and the page of each, from 0. No page ends inside a group.

    Groups sort by the mean of all their members, which `whole` marks.
    """
    sort = choice(query, "sort", _SORTS)
    keys = _keys(snapshot, sort) * (-1 if choice(query, "order", ("up", "down")) == "down" else 1)
    groups = np.arange(len(snapshot)) if query.get("flat") else snapshot.coded("group_id").codes
    known = ~np.isnan(keys) & (whole | bool(query.get("flat")))
    with np.errstate(invalid="ignore"):
        means = np.bincount(groups, np.where(known, keys, 0)) / np.bincount(groups, known)
    keys, groups = keys[rows], groups[rows]
    order = np.lexsort((keys, groups, means[groups]))  # NaN comes last.
    begins = np.diff(groups[order], prepend=-1) != 0
    first_of_group = np.flatnonzero(begins)[np.cumsum(begins) - 1]
    return rows[order], np.unique(first_of_group // PAGE_ROWS, return_inverse=True)[1]


def _keys(snapshot: Snapshot, sort: str) -> NDArray[np.float64]:
    if sort == "order":
        return np.arange(len(snapshot), dtype=np.float64)
    if sort == "task_id":
        names, codes = snapshot.coded(sort)
        ranked = sorted(range(len(names)), key=lambda at: _natural(names[at]))
        return np.argsort(ranked).astype(np.float64)[codes]
    return snapshot.numbers(sort)


def _natural(name: str) -> list[tuple[int, str]]:
    """A key by which task-9 comes before task-10."""
    parts = enumerate(re.split(r"0*([0-9]+)", name))
    return [(len(part) if at % 2 else 0, part) for at, part in parts]
