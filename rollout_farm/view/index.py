"""Follows a run's commits, a few files at first and then more, so that a page need not wait for all of a large run."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from rollout_farm.errors import StorageError
from rollout_farm.store.checkpoints import ScoreReader
from rollout_farm.store.commits import Journal, Outline, with_summaries
from rollout_farm.store.events import GroupsDropped
from rollout_farm.store.labels import Label, Labels
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.reader import Run
from rollout_farm.store.schemas import SCORES
from rollout_farm.store.state import History
from rollout_farm.view.driver_status import DriverStatus
from rollout_farm.view.snapshot import READ_COLUMNS, Snapshot, flatten

_FIRST_FILES, _MOST_FILES = 32, 1024
_BUCKET_READERS = 32


class Index:
    """One thread calls `advance`. Any other may read `snapshot`, which is replaced and never changed."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.manifest = read_manifest(run.folder) or {}
        self.config: dict[str, Any] = self.manifest.get("config", {})
        self.snapshot = Snapshot(flatten(pa.RecordBatch.from_pylist([], SCORES)))
        self.all_labels = Labels(run.folder)
        self.caught_up = False
        self.driver = DriverStatus(run.folder)
        self.fault: str | None = None
        self._journal = Journal(run.folder)
        self._history = History(run.folder)
        self._scores = ScoreReader(run.folder, READ_COLUMNS)
        self._unread: Iterator[Outline] | None = None
        """Kept while catching up, which then costs no requests but those for the commits and their scores."""
        self._waiting: list[Outline] = []
        self._files_at_once = _FIRST_FILES
        self._dropped_at: dict[str, int] = {}

    @property
    def commits(self) -> int:
        return self._history.commits

    @property
    def labels(self) -> dict[str, Label]:
        return self.all_labels.standing

    def advance(self) -> bool:
        """Read some more, and say whether there is more still. After a fault, the same files are tried again."""
        try:
            try:
                more = self._queue_commits()
            finally:
                self._read_waiting()
            if not more:
                self.caught_up = True
        except StorageError as error:
            self.fault, self._files_at_once = str(error), 1  # What comes before the fault can still be shown.
            self._unread = None
            return False
        self.fault, self._files_at_once = None, min(2 * self._files_at_once, _MOST_FILES)
        return more

    def is_replaced(self) -> bool:
        """Whether the folder now holds another run. If not, this takes up its run.json, which a restart rewrites."""
        manifest = read_manifest(self.run.folder) or self.manifest
        if manifest.get("run_id") != self.manifest.get("run_id"):
            return True
        self.manifest, self.config = manifest, manifest.get("config", {})
        return False

    def _queue_commits(self) -> bool:
        if self._unread is None:
            self.all_labels.refresh()
            self._unread = self._journal.outlines()
        files = sum(len(commit.scores) or 1 for commit in self._waiting)
        while files < self._files_at_once:
            if (commit := next(self._unread, None)) is None:
                self._unread = None
                return False
            self._waiting.append(commit)
            files += len(commit.scores) or 1
        return True

    def _read_waiting(self) -> None:
        """The waiting commits, up to the first that has a file which cannot be read."""
        read: list[tuple[Outline, list[pa.RecordBatch]]] = []
        # A checkpoint is read in order, and needs no request for each file.
        in_order = self.run.folder.local or any(commit.copies for commit in self._waiting)
        with ThreadPoolExecutor(_BUCKET_READERS) as pool:
            try:
                for each in (map if in_order else pool.map)(self._read, self._waiting):
                    read.append(each)
            finally:
                if read:
                    self._replace_snapshot(read)
                    del self._waiting[: len(read)]

    def _read(self, commit: Outline) -> tuple[Outline, list[pa.RecordBatch]]:
        """The commit with its plans' summaries, and one batch for each of its score files."""
        files = (list(self._scores.batches([file])) for file in commit.score_files)
        scores = [batches[0] if len(batches) == 1 else pa.concat_batches(batches) for batches in files]
        return with_summaries(self.run.folder, commit), scores

    def _replace_snapshot(self, read: list[tuple[Outline, list[pa.RecordBatch]]]) -> None:
        old, history = self.snapshot, self._history
        rows, count, seconds, files = old.rows, len(old), defaultdict(float, old.seconds), list(old.files)
        for commit, batches in read:
            for event in commit.events:
                if isinstance(event, GroupsDropped):
                    filling = history.first_step + len(history.planned_ranks)
                    self._dropped_at |= dict.fromkeys(event.reasons, filling)
            history.add(commit)
            for file, batch in zip(commit.scores, batches, strict=True):
                files.append((count, file))
                count += batch.num_rows
        if count > len(old):
            new = pa.concat_batches([batch for _, batches in read for batch in batches])
            rows = pa.concat_batches([rows, flatten(new)])
            timing = new["timing"].filter(new["lead"])
            stages = timing.keys.dictionary_encode()
            sums = np.bincount(stages.indices.to_numpy(), timing.items.to_numpy())
            for stage, total in zip(stages.dictionary.to_pylist(), sums.tolist(), strict=True):
                seconds[stage] += total
        plans = map(history.plan, sorted(history.ranks))
        steps = [
            {"step": plan.step, "mean_reward": plan.mean_reward, "samples": plan.num_samples}
            | {"zero_advantage_tokens": plan.zero_advantage_tokens}
            for plan in plans
        ]
        replanned = len(steps) < len(old.steps) or any(commit.planned for commit, _ in read)
        step_of = history.step_of() if replanned else old.step_of
        self.snapshot = Snapshot(
            rows,
            files,
            steps,
            step_of,
            dict(history.dropped),
            seconds,
            list(history.run_again),
            dict(self._dropped_at),
            list(history.changes),
        )
