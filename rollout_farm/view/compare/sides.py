"""What one run brings to a comparison: a score for each task, under each of its harnesses."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import label_of, read_manifest
from rollout_farm.store.reader import open_run
from rollout_farm.store.run_names import distinct_names
from rollout_farm.store.status import read_spent
from rollout_farm.view.index import Index

_COLUMNS = ("taskset", "harness", "task_id", "task_digest", "group_id", "status", "reward")


@dataclass(slots=True)
class TaskScore:
    digest: str
    rewards: list[float] = field(default_factory=list)
    rollouts: int = 0
    failed: int = 0

    @property
    def mean(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None


Scores = dict[str, TaskScore]
"""By task id."""


@dataclass(eq=False, slots=True)
class Side:
    name: str
    index: Index
    scores: dict[str, dict[str, Scores]]
    """By taskset and harness."""
    versions: list[int]
    version: int | None
    """Those of its weights that a training run has evaluated on its held-out tasks, and the one in `scores`."""
    trained_on: set[str]
    """The tasksets whose scores come from many versions of the weights."""
    is_training: bool
    is_finished: bool
    spent: dict[str, Any]


def read_sides(runs: Sequence[str]) -> list[Side]:
    """Each is the place of a run, and may end in @VERSION."""
    places, versions = zip(*map(_split_version, runs), strict=True)
    indexes = {place: _read_whole(place) for place in dict.fromkeys(places)}
    return sides_of([indexes[place] for place in places], versions)


def sides_of(indexes: Sequence[Index], versions: Sequence[int | None]) -> list[Side]:
    return list(map(_side, distinct_names([index.run.folder.uri for index in indexes]), indexes, versions))


def _split_version(run: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.+)@([0-9]{1,18})", run)
    return (found[1], int(found[2])) if found and read_manifest(RunFolder(run)) is None else (run, None)


def _read_whole(place: str) -> Index:
    index = Index(open_run(place))
    while index.advance():
        pass
    if index.fault:
        raise StorageError(index.fault)
    return index


def _side(name: str, index: Index, asked: int | None) -> Side:
    snapshot, is_training = index.snapshot, index.manifest.get("command") == "serve"
    rows = list(snapshot.values(snapshot.last_leads, *_COLUMNS))
    rows = [row for row in rows if snapshot.dropped.get(row[4]) not in ("rolled_back", "changed")]
    held_out = {label_of(section) for section in index.config.get("held_out", ())}
    evaluated = Counter(_version(row[4]) for row in rows if row[0] in held_out)
    if asked is not None and asked not in evaluated:
        has = f"it has those of {', '.join(map(str, sorted(evaluated)))}" if evaluated else "it has none"
        raise ConfigError(f"{index.run.folder.uri} has no held-out evaluation of version {asked}; {has}")
    version = _latest_whole(evaluated) if asked is None else asked
    rows = [row for row in rows if (_version(row[4]) == version if row[0] in held_out else asked is None)]
    if is_training:
        latest = {row[:3]: row[4] for row in rows}
        rows = [row for row in rows if latest[row[:3]] == row[4]]

    scores: defaultdict[str, defaultdict[str, Scores]] = defaultdict(lambda: defaultdict(dict))
    for taskset, harness, task, digest, _, status, reward in rows:
        score = scores[taskset][harness].setdefault(task, TaskScore(digest))
        score.rollouts += 1
        score.failed += status == "failed"
        score.rewards += [] if reward is None else [reward]
    summary = None
    spent: dict[str, Any] = {"spent": {}, "spent_on": []}
    with suppress(StorageError):  # The scores stand without them.
        summary, spent = index.run.summary, read_spent(index.run.folder)
    return Side(
        name if asked is None else f"{name}@{asked}",
        index,
        {taskset: dict(by_harness) for taskset, by_harness in scores.items()},
        sorted(evaluated),
        version,
        scores.keys() - held_out if is_training else set(),
        is_training,
        (summary or {}).get("state") == "finished",
        spent,
    )


def _latest_whole(rollouts: Counter[int]) -> int | None:
    """An evaluation that is smaller than the one before is under way, and holds just the tasks that end soonest."""
    return max(sorted(rollouts)[-2:], key=lambda version: (rollouts[version], version), default=None)


def _version(held_out_group: str) -> int:
    return int(held_out_group.rpartition("-")[2])
