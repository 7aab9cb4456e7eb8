"""Keeps the routed experts of open traces out of a proxy's memory, in a file for each call.

The log of turns only names those files, so it stays small however often it begins anew. A trace's own file gets their
content, and they are deleted once its attempt is committed.
"""

import asyncio
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import xxhash
from msgspec.structs import replace

from rollout_farm.store.folder import RunFolder
from rollout_farm.store.parked import AT_ONCE, fetch
from rollout_farm.trace.experts import PackedExperts, Parked
from rollout_farm.trace.outcome import Identity
from rollout_farm.trace.trace import Tokens, Trace

SUFFIX = "-experts"
"""Follows a log's name, in the name of the folder beside it."""
_LEAST_BYTES = 16 * 1024
"""Less than this is not worth a file, and stays in memory and in the log."""


@dataclass(slots=True)
class _Files:
    """Those of one trace."""

    attempt_id: str
    names: list[str] = field(default_factory=list)
    committed: bool = False
    closed: bool = False
    stored_in: str | None = None


class Parking:
    def __init__(self, folder: RunFolder, log: str) -> None:
        self._folder = folder
        self._names = (f"turns/{log}{SUFFIX}/{number:09}.zst" for number in itertools.count())
        self._traces: dict[str, _Files] = {}

    async def park(self, identity: Identity, tokens: Tokens | None) -> None:
        """Write the experts of `tokens`, and leave the file's name in their place."""
        if not tokens or not isinstance(experts := tokens.experts, PackedExperts):
            return
        if isinstance(data := experts.packed, bytes) and len(data) >= _LEAST_BYTES:
            name = next(self._names)
            self._traces.setdefault(identity.trace_id, _Files(identity.attempt_id)).names.append(name)
            await asyncio.to_thread(self._folder.put, name, data)
            tokens.experts = replace(experts, packed=Parked(name, len(data), xxhash.xxh3_64_intdigest(data)))

    def close(self, trace_id: str, stored_in: str | None) -> None:
        """The trace is on its way to that file, or will never be stored by this proxy."""
        if files := self._traces.get(trace_id):
            files.closed, files.stored_in = True, stored_in

    def release(self, attempt_ids: Collection[str]) -> None:
        for files in self._traces.values():
            files.committed |= files.attempt_id in attempt_ids

    def take_unneeded(self, has_stored: Callable[[str], bool]) -> list[str]:
        """An attempt that gave up on its seal is committed while its trace has yet to be written."""
        done = [
            id
            for id, files in self._traces.items()
            if files.committed and files.closed and (files.stored_in is None or has_stored(files.stored_in))
        ]
        return [name for id in done for name in self._traces.pop(id).names]


def bring_back(folder: RunFolder, trace: Trace) -> None:
    found = list(_packed(trace))
    for (tokens, experts), data in zip(found, fetch(folder, [each.packed for _, each in found]), strict=True):
        tokens.experts = replace(experts, packed=data)


def delete_files(folder: RunFolder, files: Iterable[str]) -> None:
    with ThreadPoolExecutor(1 if folder.local else AT_ONCE) as pool:
        list(pool.map(folder.delete, files))


def _packed(trace: Trace) -> Iterator[tuple[Tokens, PackedExperts]]:
    for node in trace.nodes:
        if node.tokens and isinstance(node.tokens.experts, PackedExperts):
            yield node.tokens, node.tokens.experts
