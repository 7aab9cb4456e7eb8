"""Weights in a run's bucket, for replicas that cannot see the trainer's disk. Every function blocks.

A file is stored in parts that each have a checksum. They travel many at a time, and a fault repeats only one.
"""

import os
import threading
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.store.exchange import CopiedFile, Offer, WeightCopy, count_offers
from rollout_farm.store.folder import RunFolder

T = TypeVar("T")

PART_BYTES = 32 << 20
_ROOT = "weight-copies"
_SUFFIXES = (".safetensors", ".json")
"""A trainer may keep its optimiser's state in the same folder."""
_AT_ONCE = 32


def with_copy(folder: RunFolder, offer: Offer, own_replicas: bool) -> Offer:
    """Uploads the offer's files, if the run is in a bucket. A server of the user's cannot fetch them."""
    if folder.local or offer.kind == "nccl" or not (offer.path and own_replicas):
        return offer
    return msgspec.structs.replace(offer, copy=_upload(folder, Path(offer.path)))


def _upload(folder: RunFolder, source: Path) -> WeightCopy:
    """The copy's name begins with the number that its offer will have, at the least."""
    name = f"{count_offers(folder):09}-{uuid.uuid4().hex}"
    try:
        paths = (path for path in source.iterdir() if path.suffix in _SUFFIXES and not path.name.startswith("."))
        sizes = {path.name: path.stat().st_size for path in sorted(paths)}

        def send(file: str, start: int) -> str:
            with (source / file).open("rb") as stream:
                stream.seek(start)
                data = stream.read(length := min(PART_BYTES, sizes[file] - start))
            if len(data) != length:
                raise ConfigError(f"{source / file} changed while it was read; publish weights once they are saved")
            folder.create(_part_path(name, file, start), data)
            return _checksum(data)

        parts = [(file, start) for file, size in sizes.items() for start in range(0, size, PART_BYTES)]
        sums = dict(zip(parts, _each(send, parts), strict=True))
    except OSError as error:
        raise ConfigError(f"cannot read {str(error.filename or source)!r:.300}: {error.strerror}") from None
    files = [
        CopiedFile(file, size, [sums[file, start] for start in range(0, size, PART_BYTES)])
        for file, size in sizes.items()
    ]
    return WeightCopy(name, PART_BYTES, files)


def download(folder: RunFolder, copy: WeightCopy, target: Path, stop: threading.Event) -> None:
    """Into the folder `target`. Raises StorageError if a part is missing or damaged, or once `stop` is set."""

    def receive(file: CopiedFile, number: int) -> None:
        path = _part_path(copy.name, file.name, start := number * copy.part_bytes)
        if stop.is_set():
            raise StorageError(f"the download of {folder.uri}/{path} was stopped")
        if (part := folder.content(path)) is None:
            raise StorageError(f"{folder.uri}/{path} is missing; publish the weights again")
        if _checksum(data := memoryview(part)) != file.checksums[number]:  # type: ignore[arg-type]
            raise StorageError(f"{folder.uri}/{path} does not match its checksum; publish the weights again")
        with (target / file.name).open("r+b") as stream:
            stream.seek(start)
            stream.write(data)

    for file in copy.files:
        (target / file.name).write_bytes(b"")
    _each(receive, [(file, number) for file in copy.files for number in range(len(file.checksums))])
    # The caller will mark the copy as whole, and that mark may outlive a power cut.
    for file in copy.files:
        with (target / file.name).open("rb") as stream:
            os.fsync(stream.fileno())


def delete_copies(folder: RunFolder, answered: int, needed: Callable[[], set[str]]) -> None:
    """Of those whose upload began before the offer `answered` was made, delete all but the `needed`, by name."""
    paths = [path for path in folder.list(_ROOT) if path < f"{_ROOT}/{answered:09}"]
    kept = needed() if paths else set()
    _each(folder.delete, [(path,) for path in paths if path.split("/")[1] not in kept])


def _part_path(copy: str, file: str, start: int) -> str:
    return f"{_ROOT}/{copy}/{file}/{start:015}"


def _checksum(data: bytes | memoryview) -> str:
    checksum = xxhash.xxh3_64()
    checksum.update(data)  # Unlike the one-line form, this lets other threads run.
    return checksum.hexdigest()


def _each(work: Callable[..., T], calls: Iterable[tuple[object, ...]]) -> list[T]:
    """After a first error, no further call begins."""
    with ThreadPoolExecutor(_AT_ONCE, "weights") as threads:
        return list(threads.map(lambda arguments: work(*arguments), calls))
