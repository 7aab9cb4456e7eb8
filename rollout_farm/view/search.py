"""Finds a text in ids, errors and messages. What a trace file held of a text is remembered."""

import threading
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollout_farm.store.arrow_file import ArrowFile
from rollout_farm.store.folder import RunFolder
from rollout_farm.view.reading import read_some
from rollout_farm.view.snapshot import Mask, Snapshot, mask_of

_REMEMBERED = 8
_TEXT_FIELDS = frozenset({"content", "text", "json", "reasoning", "tool_calls", "name", "arguments"})
"""The fields of a stored message that lead to its words."""


@dataclass
class _Found:
    files: set[str] = field(default_factory=set)
    trace_ids: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Search:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._progress = lru_cache(_REMEMBERED)(lambda text: _Found())

    def find(self, snapshot: Snapshot, among: Mask, text: str) -> tuple[Mask, float]:
        """The rows found so far, and the share of their trace files that has been read. Ask again to go on."""
        names, codes = snapshot.coded("file")
        files = [names[code] for code in np.unique(codes[among]) if names[code]]
        progress = self._progress(text)
        with progress.lock:
            unread = [file for file in files if file not in progress.files]
            for file, trace_ids in read_some(self._folder, unread, partial(self._traces_with, text)):
                progress.trace_ids.update(trace_ids)
                progress.files.add(file)
            found = mask_of(pc.is_in(snapshot.rows["trace_id"], pa.array(progress.trace_ids, pa.string())))
            share = sum(file in progress.files for file in files) / len(files) if files else 1.0
        found = found | _contains(snapshot.rows["task_id"], text) | _contains(snapshot.rows["error"], text)
        if len(text) >= 8:  # A shorter text would be the start of some random id by chance.
            found |= mask_of(pc.starts_with(snapshot.rows["trace_id"], text))
        return among & found, share

    def _traces_with(self, text: str, file: str) -> list[str]:
        batches = ArrowFile(self._folder, file, ("trace_id", "messages"))
        return [
            id for batch in batches for id in batch["trace_id"].filter(_contains(batch["messages"], text)).to_pylist()
        ]


def _contains(values: pa.Array, text: str) -> Mask:
    if pa.types.is_string(values.type):
        return mask_of(pc.match_substring(values, text, ignore_case=True))
    found = np.zeros(len(values), np.bool_)
    if pa.types.is_list(values.type):
        found[pc.list_parent_indices(values).to_numpy()[_contains(values.flatten(), text)]] = True
    else:
        for name in _TEXT_FIELDS.intersection(values.type.names):
            found |= _contains(values.field(name), text)
    return found
