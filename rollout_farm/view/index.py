"""Follows a run's commits, a few files at first and then more, so that a page need not wait for all of a large run."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from rollout_farm.errors import FarmError, StorageError
from rollout_farm.store.commits import Commit, Journal
from rollout_farm.store.labels import Label, read_labels
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.reader import Run
from rollout_farm.store.schemas import SCORES
from rollout_farm.store.scores import score_batches
from rollout_farm.store.status import SILENCE_SECONDS, read_status
from rollout_farm.view.snapshot import READ_COLUMNS, Snapshot, flatten

_FIRST_FILES, _MOST_FILES = 32, 1024
_BUCKET_READERS = 32
_LISTEN_SECONDS = 1.5


class Index:
    """One thread calls `advance`. Any other may read `snapshot`, which is replaced and never changed."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.manifest = read_manifest(run.folder) or {}
        self.config: dict[str, Any] = self.manifest.get("config", {})
        self.snapshot = Snapshot(flatten(pa.RecordBatch.from_pylist([], SCORES)))
        self.labels: dict[str, Label] = {}
        self.commits = 0
        self.caught_up = False
        self.state: str | None = None
        """As `status` gives it. None until a silent driver has had its time."""
        self.fault: str | None = None
        self._journal = Journal(run.folder)
        self._waiting: list[Commit] = []
        self._appetite = _FIRST_FILES
        self._label_files = 0
        self._labelling = threading.Lock()
        self._last_heard = time.monotonic()
        self._planned: dict[int, dict[str, Any]] = {}

    def advance(self) -> bool:
        """Read some more, and say whether there is more still. After a fault, the same files are tried again."""
        try:
            self.look_for_labels()
            try:
                more = self._gather()
            finally:
                self._take_in()
            if not more:
                self.caught_up = True
        except StorageError as error:
            self.fault, self._appetite = str(error), 1  # What comes before the fault can still be shown.
            return False
        self.fault, self._appetite = None, min(2 * self._appetite, _MOST_FILES)
        return more

    def look_for_labels(self) -> None:
        with self._labelling:  # Or an older reading could replace one that has the label just given.
            if (count := len(self.run.folder.list("labels"))) != self._label_files:
                self.labels, self._label_files = read_labels(self.run.folder), count

    def listen(self) -> None:
        """Look at the driver's heart for a moment, and not for as long as `status` does, which would delay Ctrl-C."""
        try:
            state = read_status(self.run.folder, _LISTEN_SECONDS)["state"]
        except FarmError:
            self.state, self._last_heard = None, time.monotonic()
            return
        if state != "dead":
            self.state, self._last_heard = state, time.monotonic()
        elif time.monotonic() - self._last_heard > SILENCE_SECONDS:
            self.state = state

    def _gather(self) -> bool:
        files = sum(len(commit.scores) or 1 for commit in self._waiting)
        for commit in self._journal.read() if files < self._appetite else ():
            self._waiting.append(commit)
            if (files := files + (len(commit.scores) or 1)) >= self._appetite:
                break
        return files >= self._appetite

    def _take_in(self) -> None:
        """The waiting commits, up to the first that has a file which cannot be read."""
        read: list[list[pa.RecordBatch]] = []
        with ThreadPoolExecutor(_BUCKET_READERS) as pool:
            try:
                for batches in (map if self.run.folder.local else pool.map)(self._scores, self._waiting):
                    read.append(batches)
            finally:
                if read:
                    self._publish(self._waiting[: len(read)], read)
                    del self._waiting[: len(read)]

    def _scores(self, commit: Commit) -> list[pa.RecordBatch]:
        """One batch for each file."""
        files = (list(score_batches(self.run.folder, file, READ_COLUMNS)) for file in commit.scores)
        return [batches[0] if len(batches) == 1 else pa.concat_batches(batches) for batches in files]

    def _publish(self, commits: list[Commit], read: list[list[pa.RecordBatch]]) -> None:
        old = self.snapshot
        rows, count, seconds = old.rows, len(old), defaultdict(float, old.seconds)
        files, steps, step_of, dropped = list(old.files), list(old.steps), dict(old.step_of), dict(old.dropped)
        for commit, batches in zip(commits, read, strict=True):
            for file, batch in zip(commit.scores, batches, strict=True):
                files.append((count, file))
                count += batch.num_rows
            for plan in commit.planned:
                step_of |= dict.fromkeys(plan.group_ids, plan.step)
                mean = fmean(trace.reward for trace in plan.traces) if plan.traces else None
                self._planned[plan.step] = {"step": plan.step, "mean_reward": mean, "samples": plan.num_samples}
            steps += [self._planned.pop(step) for step in commit.steps if step in self._planned]
            dropped |= commit.note.get("dropped", {})
        if count > len(old):
            new = pa.concat_batches([batch for batches in read for batch in batches])
            rows = pa.concat_batches([rows, flatten(new)])
            timing = new["timing"].filter(new["lead"])
            stages = timing.keys.dictionary_encode()
            sums = np.bincount(stages.indices.to_numpy(), timing.items.to_numpy())
            for stage, total in zip(stages.dictionary.to_pylist(), sums.tolist(), strict=True):
                seconds[stage] += total
        self.snapshot = Snapshot(rows, files, sorted(steps, key=lambda each: each["step"]), step_of, dropped, seconds)
        self.commits += len(commits)
