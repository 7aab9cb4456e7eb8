"""Finds a text in ids, errors and messages. What a trace file held of a text is remembered."""

import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollout_farm.store.arrow_file import ArrowFile
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.text import unescape
from rollout_farm.view.reading import read_some
from rollout_farm.view.snapshot import Mask, Snapshot, mask_of

ROLES = ("system", "user", "assistant", "tool")
_REMEMBERED, _REMEMBERED_SNIPPETS = 8, 2000
_BUCKET_READERS = 8
_TEXT_FIELDS = ("reasoning", "content", "text", "json", "tool_calls", "name", "arguments")
"""The fields of a stored message that lead to its words."""


@dataclass
class _Found:
    files: set[str] = field(default_factory=set)
    trace_ids: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Search:
    """With a `role`, only its messages are searched."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._progress = lru_cache(_REMEMBERED)(lambda text, role: _Found())
        self._snippet = lru_cache(_REMEMBERED_SNIPPETS)(self._read_snippet)

    def find(self, snapshot: Snapshot, among: Mask, text: str, role: str) -> tuple[Mask, float]:
        """The rows found so far, and the share of their trace files that has been read. Ask again to go on."""
        names, codes = snapshot.coded("file")
        files = [names[code] for code in np.unique(codes[among]) if names[code]]
        progress, pattern = self._progress(text, role), _pattern(text)
        with progress.lock:
            unread = [file for file in files if file not in progress.files]
            for file, trace_ids in read_some(self._folder, unread, partial(self._traces_with, pattern, role)):
                progress.trace_ids.update(trace_ids)
                progress.files.add(file)
            found = mask_of(pc.is_in(snapshot.rows["trace_id"], pa.array(progress.trace_ids, pa.string())))
            share = sum(file in progress.files for file in files) / len(files) if files else 1.0
        if not role:
            found = found | _contains(snapshot.rows["task_id"], pattern) | _contains(snapshot.rows["error"], pattern)
            if len(text) >= 8:  # A shorter text would be the start of some random id by chance.
                found |= mask_of(pc.starts_with(snapshot.rows["trace_id"], text))
        return among & found, share

    def snippets(self, rows: Sequence[dict[str, Any]], text: str, role: str) -> list[dict[str, Any] | None]:
        """For each row that `find` found in a message: the first such message, and the words around the text."""
        in_messages = self._progress(text, role).trace_ids

        def of(row: dict[str, Any]) -> dict[str, Any] | None:
            return self._snippet(row["file"], row["trace_id"], text, role) if row["trace_id"] in in_messages else None

        with ThreadPoolExecutor(_BUCKET_READERS) as pool:
            return list((map if self._folder.local else pool.map)(of, rows))

    def _batches(self, file: str) -> ArrowFile:
        return ArrowFile(self._folder, file, ("trace_id", "messages"))

    def _traces_with(self, pattern: str, role: str, file: str) -> list[str]:
        ids: list[str] = []
        for batch in self._batches(file):
            said = batch["messages"]
            traces = pc.list_parent_indices(said).to_numpy()[_hits(said.flatten(), pattern, role)]
            ids += batch["trace_id"].take(np.unique(traces)).to_pylist()
        return ids

    def _read_snippet(self, file: str, trace_id: str, text: str, role: str) -> dict[str, Any]:
        places = ((batch, pc.index(batch["trace_id"], trace_id).as_py()) for batch in self._batches(file))
        messages = next(batch["messages"][at].values for batch, at in places if at >= 0)
        hits = np.flatnonzero(_hits(messages, pattern := _pattern(text), role))
        first = messages[hits[0]].as_py()
        around = f"(?is)(?P<before>.{{0,40}}?)(?P<found>{pattern})(?P<after>.{{0,200}})"
        parts = pc.extract_regex(pa.array(_texts(first)), around).drop_null()[0].as_py()
        return {"message": int(hits[0]), "messages": len(hits), "role": first["role"], **unescape(parts)}


def _pattern(text: str) -> str:
    """Matches `text` as it is, and as JSON may spell it, however many times it has been escaped."""

    def spellings(character: str) -> str:
        if character == " " or (character.isascii() and character.isalnum()):
            return character
        plain = rf"\x{{{ord(character):x}}}"
        cases = {character, character.lower(), character.upper()}
        units = (re.findall("....", each.encode("utf-16-be").hex()) for each in sorted(cases))
        escaped = ["".join(rf"\\+u{unit}" for unit in each) for each in units]
        if character == "\t":
            escaped.append(r"\\+t")
        return "(?:" + "|".join([rf"\\*{plain}" if character in '\\"/' else plain, *escaped]) + ")"

    return "".join(map(spellings, text))


def _hits(messages: pa.StructArray, pattern: str, role: str) -> Mask:
    if not role:
        return _contains(messages, pattern)
    found = mask_of(pc.equal(messages.field("role"), role)).copy()
    found[found] = _contains(messages.filter(found), pattern)
    return found


def _contains(values: pa.Array, pattern: str) -> Mask:
    if pa.types.is_string(values.type):
        return mask_of(pc.match_substring_regex(values, pattern, ignore_case=True))
    found = np.zeros(len(values), np.bool_)
    if pa.types.is_list(values.type):
        found[pc.list_parent_indices(values).to_numpy()[_contains(values.flatten(), pattern)]] = True
    else:
        for name in set(_TEXT_FIELDS).intersection(values.type.names):
            found |= _contains(values.field(name), pattern)
    return found


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [value.get(name) for name in _TEXT_FIELDS]
    return [text for each in value for text in _texts(each)] if isinstance(value, list) else [value] if value else []
