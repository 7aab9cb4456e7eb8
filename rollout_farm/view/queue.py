"""The review queue. Each score file is read once, from when the queue is first asked for."""

import threading
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollout_farm.judges.review import agreement
from rollout_farm.judges.review_index import QueuedTrace, ReviewIndex
from rollout_farm.store.schemas import SCORES
from rollout_farm.store.scores import score_batches, to_outcomes
from rollout_farm.store.text import escape
from rollout_farm.trace.outcome import Outcome
from rollout_farm.view.index import Index
from rollout_farm.view.query import Query, page_of
from rollout_farm.view.reading import read_some
from rollout_farm.view.snapshot import mask_of

_COLUMNS = frozenset(SCORES.names) - {"logs", "artifacts", "timing"}


class Queue:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._review = ReviewIndex(index.config)
        self._files_read = 0
        self._lock = threading.Lock()

    def page(self, query: Query) -> dict[str, Any]:
        """`searched` is the share of the scores that it is of. Ask again to go on."""
        with self._lock:
            searched, labels = self._read_more(), self._index.labels
            waiting, agreed = self._review.queue(labels), agreement(self._review, labels)
        part, place = page_of(query, len(waiting))
        return place | {
            "rows": [_row(doubt) for doubt in waiting[part]],
            "total": len(waiting),
            "searched": searched,
            "labelled": len(labels),
            "agreement": [asdict(row) for row in agreed],
        }

    def labelled(self, query: Query) -> dict[str, Any]:
        """The traces that have a label, the latest first, each with what every person made of it."""
        labels = self._index.all_labels
        latest = sorted(labels.standing.values(), key=lambda label: -label.time)
        part, place = page_of(query, len(latest))
        snapshot, ids = self._index.snapshot, [label.trace_id for label in latest[part]]
        among = mask_of(pc.is_in(snapshot.rows["trace_id"], pa.array(escape(ids), pa.string())))
        scores = {row["trace_id"]: row for row in snapshot.records(np.flatnonzero(among))}
        return place | {"rows": [scores.get(id, {}) | {"trace_id": id, "labels": labels.held(id)} for id in ids]}

    def around(self, query: Query) -> dict[str, Any]:
        """Why one trace is doubted, and which to read after it. It keeps its place after it is labelled."""
        with self._lock:
            self._read_more()
            doubts = self._review.queue(())
        at = next((at for at, doubt in enumerate(doubts) if doubt.trace_id == query.get("id")), -1)
        rest = (doubt.trace_id for doubt in (*doubts[at + 1 :], *doubts[: max(at, 0)]))
        following = next((id for id in rest if id not in self._index.labels), None)
        return {"doubt": _row(doubts[at]) if at >= 0 else None, "next": following}

    def _read_more(self) -> float:
        files = [file for _, file in self._index.snapshot.files]
        for _, outcomes in read_some(self._index.run.folder, files[self._files_read :], self._outcomes):
            self._review.add(outcomes)
            self._files_read += 1
        return self._files_read / len(files) if files else 1.0

    def _outcomes(self, file: str) -> list[Outcome]:
        return [each for batch in score_batches(self._index.run.folder, file, _COLUMNS) for each in to_outcomes(batch)]


def _row(doubt: QueuedTrace) -> dict[str, Any]:
    outcome = doubt.outcome
    return {"identity": outcome.identity, "reward": outcome.reward, "kind": doubt.kind, "reasons": doubt.reasons}
