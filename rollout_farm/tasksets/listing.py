"""A taskset's tasks in a temporary file, so that they can be shuffled with only their places in memory."""

import os
import pickle
import random
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from itertools import islice

from rollout_farm.tasksets.task import Refused, Task

# Pickled together, tasks cost a third as much to write. Each that is drawn costs reading its batch.
_BATCH = 16

Listed = Task | Refused


class Listing:
    """`fill` must have run to its end before the others are called. Those may run on several threads."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self._unpicklable: dict[int, list[Listed]] = {}
        self._count = 0

    def fill(self, tasks: Iterator[Listed]) -> Iterator[Listed]:
        """Passes them on as it keeps them."""
        while batch := list(islice(tasks, _BATCH)):
            try:
                data = pickle.dumps(batch)
            except Exception:  # Whoever sends such a task to a worker says what is wrong with it.
                self._unpicklable[len(self._ends) - 1], data = batch, b""
            self._ends.append(self._ends[-1] + self._file.write(data))
            self._count += len(batch)
            yield from batch
        self._file.flush()

    def in_order(self) -> Iterator[Listed]:
        for number in range(len(self._ends) - 1):
            yield from self._batch(number)

    def shuffled(self, seed: int) -> Iterator[Listed]:
        places = array("q", range(self._count))
        random.Random(seed).shuffle(places)
        for place in places:
            yield self._batch(place // _BATCH)[place % _BATCH]

    def _batch(self, number: int) -> list[Listed]:
        start, end = self._ends[number : number + 2]
        return self._unpicklable.get(number) or pickle.loads(os.pread(self._file.fileno(), end - start, start))
