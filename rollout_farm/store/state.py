"""What a run's commits add up to. Whoever needs the state of a run folds its journal with the classes here."""

import threading
from bisect import bisect_right, insort
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollout_farm.errors import StorageError
from rollout_farm.store.arrow_file import merged
from rollout_farm.store.checkpoints import ScoreFile, ScoreReader
from rollout_farm.store.commits import Commit, Journal, Outline, PlanFile, summary_of
from rollout_farm.store.events import (
    ChangeAnswered,
    Drop,
    GroupsDropped,
    OfferAccepted,
    OfferRefused,
    RequestAccepted,
    RequestRefused,
    RolledBack,
    RunAgain,
    SettingsChanged,
)
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import label_of, read_manifest
from rollout_farm.store.schemas import SCORES
from rollout_farm.store.scores import SLIM_COLUMNS
from rollout_farm.store.steps import PlanSummary
from rollout_farm.store.text import escape, unescape
from rollout_farm.trace.outcome import Outcome

_ATTEMPT_COLUMNS = ("trace_id", "rollout_id", "attempt")
_GROUP_COLUMNS = ("group_id", "taskset")


class JournalState:
    """Steps, pruning, weights and the attempts to run again. It keeps nothing for each rollout or commit."""

    def __init__(self) -> None:
        self.planned_ranks: dict[int, int] = {}
        self.ranks: dict[int, int] = {}
        """By step: how many shards it will have, and the same for the steps whose shards are all there."""
        self.first_step = self.pruned_before = 0
        self.changes: list[SettingsChanged] = []
        """In the order of their steps."""
        self.changes_answered, self.paused = 0, False
        self.run_again: set[str] = set()
        """Scored attempts that a bug struck, by the lead's trace id."""
        self.version = 0
        self.offers_answered = 0
        self.accepted_offers: list[int] = []
        """The offers whose weights were loaded, but for adapters that the next has replaced."""
        self._accepted_versions: list[int] = []
        self._serves_adapter = False
        self.requests: dict[int, RequestAccepted] = {}
        """By step."""
        self.requests_answered = 0

    def committed(self, commit: Commit | Outline) -> None:
        for plan in commit.planned:
            self.planned_ranks[plan.step] = plan.ranks
        for step in commit.steps:
            if step not in self.planned_ranks:
                raise StorageError(f"commit {commit.number} has step {step} with no plan")
            self.ranks[step] = self.planned_ranks[step]
        self.pruned_before = max(self.pruned_before, commit.pruned_before or 0)
        for event in commit.events:
            match event:
                case RunAgain(trace_ids):
                    self.run_again.update(trace_ids)
                case RequestAccepted(request, step):
                    self.requests_answered = request + 1
                    self.requests.setdefault(step, event)
                case RequestRefused(request):
                    self.requests_answered = request + 1
                case OfferRefused(offer):
                    self.offers_answered = offer + 1
                case OfferAccepted(offer, version, restored, adapter):
                    self.offers_answered = offer + 1
                    if version > self.version or restored:
                        if adapter and self._serves_adapter:
                            del self.accepted_offers[-1], self._accepted_versions[-1]
                        self.accepted_offers.append(offer)
                        self._accepted_versions.append(version)
                        self.version, self._serves_adapter = version, adapter
                case SettingsChanged():
                    insort(self.changes, event, key=lambda change: change.step)
                case ChangeAnswered(change, _, action):
                    self.changes_answered = change + 1
                    self.paused = action == "pause" or (self.paused and action != "resume")
                case RolledBack(step):
                    self._roll_back(step)

    def _roll_back(self, step: int) -> None:
        for by_step in (self.planned_ranks, self.ranks, self.requests):
            for later in [each for each in by_step if each >= step]:
                del by_step[later]
        self.pruned_before = min(self.pruned_before, step)
        if not self.planned_ranks:
            self.first_step = self.pruned_before = step
        kept = bisect_right(self._accepted_versions, step)
        del self.accepted_offers[kept:], self._accepted_versions[kept:]
        self._serves_adapter = False
        moved = (each if each.pinned else replace(each, step=min(each.step, step)) for each in self.changes)
        self.changes = sorted(moved, key=lambda change: change.step)


class History(JournalState):
    """The state of a stored run, with its score files and the fate of each group. `refresh` reads on."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self.commits = 0
        self.score_files: list[ScoreFile] = []
        self.trace_files: dict[str, None] = {}
        self.plans: dict[int, PlanFile] = {}
        self._dropped: dict[str, Drop] = {}
        self._drops_by: dict[int, int] = {}
        """By step: how many groups had been dropped once it was planned."""
        self._before_rollback: list[ScoreFile] = []
        """The score files from before the last rollback, until `dropped` has read them."""
        self.answers: dict[int, OfferAccepted | OfferRefused] = {}
        """By the number of the offer."""
        self.refused_requests: dict[int, str] = {}
        """By the number of the request: why."""
        self.change_answers: dict[int, ChangeAnswered] = {}
        self._journal = Journal(folder)
        self._refreshing = threading.Lock()
        self._summaries: dict[int, PlanSummary] = {}

    def refresh(self, commits: int | None = None) -> None:
        """Fold the commits made since the last call, or only as many as bring the total to `commits`."""
        with self._refreshing:
            for commit in islice(self._journal.outlines(), None if commits is None else commits - self.commits):
                self.add(commit)

    def add(self, commit: Outline) -> None:
        self.committed(commit)
        self.commits += 1
        self.score_files += commit.score_files
        self.trace_files.update(dict.fromkeys(commit.traces))
        for event in commit.events:
            if isinstance(event, GroupsDropped):
                self._dropped.update(event.reasons)
            elif isinstance(event, OfferAccepted | OfferRefused):
                self.answers[event.offer] = event
            elif isinstance(event, RequestRefused):
                self.refused_requests[event.request] = event.reason
            elif isinstance(event, ChangeAnswered):
                self.change_answers[event.change] = event
            elif isinstance(event, RolledBack):
                self.plans = {step: plan for step, plan in self.plans.items() if step < event.step}
                self._summaries, self._before_rollback = {}, list(self.score_files)
                kept = self._drops_by[max(self.plans)] if self.plans else 0
                self._dropped.update(dict.fromkeys(list(self._dropped)[kept:], "rolled_back"))
        for plan in commit.planned:
            self.plans[plan.step], self._drops_by[plan.step] = plan, len(self._dropped)

    @property
    def dropped(self) -> dict[str, Drop]:
        """Why no step takes a group. A rollback counts from its own commit, before the farm has named its groups."""
        with self._refreshing:
            if self._before_rollback:
                stepped, config = self.step_of(), (read_manifest(self.folder) or {}).get("config", {})
                held_out = {label_of(section) for section in config.get("held_out", ())}
                for batch in ScoreReader(self.folder, _GROUP_COLUMNS).batches(self._before_rollback):
                    for id, taskset in zip(
                        *(unescape(batch[name].to_pylist()) for name in _GROUP_COLUMNS), strict=True
                    ):
                        if id not in stepped and taskset not in held_out:
                            self._dropped.setdefault(id, "rolled_back")
                self._before_rollback = []
        return self._dropped

    def plan(self, step: int) -> PlanSummary:
        if step not in self._summaries:
            self._summaries[step] = summary_of(self.folder, self.plans[step])
        return self._summaries[step]

    def step_of(self) -> dict[str, int]:
        """The groups that steps have taken, in the order of the steps."""
        return {id: step for step in list(self.plans) for id in self.plan(step).group_ids}

    def scores(self, columns: Collection[str], last: bool) -> Iterator[pa.RecordBatch]:
        """Rows of the scores table in the order of their commits: all, or those of the attempts that count."""
        files = list(self.score_files)
        counting, start = self._counting_rows(files) if last else None, 0
        for batch in ScoreReader(self.folder, columns).batches(files):
            keep = None if counting is None else counting[start : start + len(batch)]
            start += len(batch)
            yield batch if keep is None or keep.all() else batch.filter(keep)

    def groups(self) -> dict[str, list[tuple[Outcome, str]]]:
        """By group: the attempt that counts of each rollout, without text, and the score file that has it in full.

        The groups that steps took come first, in the order of the steps.
        """
        files = list(self.score_files)
        counting, row, reader = self._counting_rows(files), 0, ScoreReader(self.folder, SLIM_COLUMNS)
        groups: dict[str, dict[str, tuple[Outcome, str]]] = {id: {} for id in self.step_of()}
        for file in files:
            for outcome in reader.outcomes(file):
                if counting[row]:
                    groups.setdefault(outcome.identity.group_id, {})[outcome.identity.rollout_id] = outcome, file.path
                row += 1 + len(outcome.others)
        return {id: [members[rollout] for rollout in sorted(members)] for id, members in groups.items() if members}

    def _counting_rows(self, files: list[ScoreFile]) -> NDArray[np.bool_]:
        batches = ScoreReader(self.folder, _ATTEMPT_COLUMNS).batches(files)
        joined = merged((batch.select(_ATTEMPT_COLUMNS) for batch in batches), most_bytes=2**24)
        table = pa.Table.from_batches(joined, pa.schema(map(SCORES.field, _ATTEMPT_COLUMNS)))
        return counting_rows(table, list(self.run_again))


def counting_rows(scores: pa.Table | pa.RecordBatch, run_again: Collection[str]) -> NDArray[np.bool_]:
    """Which rows are of the attempt that counts: their rollout's latest, unless that is to run again."""
    import pyarrow.compute as pc  # A feed never needs it, and it is slow to load.

    rollouts = np.asarray(pc.index_in(scores["rollout_id"], pc.unique(scores["rollout_id"])), np.int64)
    attempts = np.asarray(scores["attempt"], np.int64)
    struck = np.asarray(pc.is_in(scores["trace_id"], pa.array(escape(list(run_again)), pa.string())), np.int64)
    counting = np.zeros(len(scores), np.int64)
    np.maximum.at(counting, rollouts, attempts + struck)
    return np.asarray(attempts == counting[rollouts])
