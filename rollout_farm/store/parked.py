"""Reads back the routed experts that `parking.py` has put in files."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import xxhash

from rollout_farm.errors import StorageError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import damaged
from rollout_farm.trace.experts import Parked

AT_ONCE = 8
"""Requests to an object store."""


def fetch(folder: RunFolder, pieces: Iterable[bytes | Parked]) -> Iterator[bytes]:
    """The bytes of each, of which only a few are held at a time."""

    def read(piece: bytes | Parked) -> bytes:
        if isinstance(piece, bytes):
            return piece
        if (data := folder.get(piece.file)) is None:
            raise StorageError(f"{folder.uri}/{piece.file} is missing")
        if xxhash.xxh3_64_intdigest(data) != piece.checksum:
            raise damaged(f"{folder.uri}/{piece.file}", "it does not match its checksum")
        return data

    if folder.local:
        yield from map(read, pieces)
        return
    with ThreadPoolExecutor(AT_ONCE) as pool:
        rest = iter(pieces)
        while some := list(itertools.islice(rest, AT_ONCE)):
            yield from pool.map(read, some)
