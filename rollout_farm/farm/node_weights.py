"""Brings weights to a replica's node and checks them there, against the model, while the replica still serves.

The replicas of a node share each copy, and hold it by a file lock. Whoever finds a copy that nobody holds deletes it,
so that a killed process leaves nothing behind for long.
"""

import asyncio
import fcntl
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import OLD_ADAPTERS_KEPT, Weights, check_weights
from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.settings import cache_folder
from rollout_farm.store.exchange import WeightCopy, read_offer
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.weight_copies import download

_READERS = 8
_ELSEWHERE = "set ROLLOUT_FARM_CACHE on that node to a folder on a larger disk"


class NodeWeights:
    """For one replica, or one stage of it. It holds the newest checkpoint, and the adapters that the replica keeps."""

    def __init__(self, model: Model, output: RunFolder | None) -> None:
        self._model, self._output = model, output
        self._held: dict[str, list[IO[bytes]]] = {"checkpoint": [], "lora": []}
        self._thread = ThreadPoolExecutor(1, "weights")
        self._stops: set[threading.Event] = set()
        """Of the fetches under way."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for stop in self._stops:
            stop.set()
        closing = self._thread.submit(self._close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closing))

    async def fetch(self, weights: Weights) -> Weights:
        """Gives them as the replica can load them. Raises ConfigError if they do not fit, or else StorageError."""
        self._stops.add(stop := threading.Event())
        try:
            async with asyncio.timeout(seconds := self._model.start_timeout):
                return await asyncio.wrap_future(self._thread.submit(self._fetch, weights, stop))
        except TimeoutError:
            raise StorageError(f"fetching the weights took over {seconds:g} s (model.start_timeout)") from None
        except OSError as error:
            raise StorageError(f"the replica's node cannot store or read the weights: {error}") from None
        finally:
            stop.set()
            self._stops.remove(stop)

    def _fetch(self, weights: Weights, stop: threading.Event) -> Weights:
        if not weights.in_bucket:
            check_weights(weights, self._model)
            if weights.kind == "checkpoint":
                _read_ahead(Path(weights.path), stop)
            return weights
        assert self._output is not None
        if not (offer := read_offer(self._output, weights.offer)) or not offer.copy:
            raise StorageError(f"the replica's node does not find offer {weights.offer} in {self._output.uri}")
        folder, held = cache_folder("weights") / offer.copy.name, self._held[weights.kind]
        # An engine has its checkpoint in memory, but may read an adapter again.
        while len(held) > (OLD_ADAPTERS_KEPT + 1 if weights.kind == "lora" else 0):
            held.pop(0).close()
        held.append(_hold(folder))
        try:
            _sweep()
            _fill(folder, self._output, offer.copy, stop)
            check_weights(fetched := replace(weights, fetched_to=str(folder)), self._model)
        except BaseException as error:
            held.pop().close()
            _sweep()
            if isinstance(error, ConfigError):  # The user knows the folder by the trainer's name for it.
                raise ConfigError(str(error).replace(str(folder), weights.path)) from None
            raise
        return fetched

    def _close(self) -> None:
        locks = [lock for held in self._held.values() for lock in held]
        for lock in locks:
            lock.close()
        if locks:
            _sweep()


def _locked(path: Path, how: int) -> IO[bytes]:
    """Closing the file ends the lock."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, how)
    except BaseException:
        file.close()
        raise
    return file


def _hold(folder: Path) -> IO[bytes]:
    with _locked(folder.with_name(".lock"), fcntl.LOCK_EX):
        folder.mkdir(exist_ok=True)
        return _locked(folder / ".held", fcntl.LOCK_SH)


def _sweep() -> None:
    root = cache_folder("weights")
    with _locked(root / ".lock", fcntl.LOCK_EX):
        for folder in filter(Path.is_dir, root.iterdir()):
            with suppress(BlockingIOError), _locked(folder / ".held", fcntl.LOCK_EX | fcntl.LOCK_NB):
                (folder / ".whole").unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)


def _fill(folder: Path, output: RunFolder, copy: WeightCopy, stop: threading.Event) -> None:
    with _locked(folder / ".filling", fcntl.LOCK_EX):
        if (folder / ".whole").exists():
            return
        for file in copy.files:
            (folder / file.name).unlink(missing_ok=True)
        if (size := sum(file.size for file in copy.files)) > (free := shutil.disk_usage(folder).free):
            raise StorageError(
                f"the weights take {size / 1e9:.1f} GB, but {folder.parent} has {free / 1e9:.1f} GB free; {_ELSEWHERE}"
            )
        download(output, copy, folder, stop)
        (folder / ".whole").touch()


def _read_ahead(folder: Path, stop: threading.Event) -> None:
    """Into the node's page cache, so that the engine's pause does not include a shared disk's time."""

    def read(file: Path) -> None:
        buffer = bytearray(8 << 20)
        with file.open("rb", buffering=0) as stream:
            while not stop.is_set() and stream.readinto(buffer):
                pass

    with ThreadPoolExecutor(_READERS) as threads:
        list(threads.map(read, folder.glob("*.safetensors")))
