"""Finds a taskset's tasks by id. They are kept in a temporary file, so a large taskset costs no memory."""

import pickle
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from rollout_farm.errors import ConfigError
from rollout_farm.farm.plan import has_new_task, requested_position, requested_step
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import record_numbers
from rollout_farm.store.requests import read_request
from rollout_farm.tasksets.as_json import task_from
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.source import iter_listed
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.trace.outcome import Identity

_SEARCHED_OF_ENDLESS = 100_000
"""Beyond the furthest task that has been found."""


class TaskIndex:
    """Its methods run users' code, so call them on a thread, one at a time."""

    def __init__(self, taskset: Taskset, seed: int, stopping: threading.Event) -> None:
        self.taskset, self._seed, self._stopping = taskset, seed, stopping
        self.endless = taskset.endless and taskset.limit is None
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute("CREATE TABLE tasks (id BLOB PRIMARY KEY, place INTEGER, task BLOB)")
        self._classes: dict[str, type[Task]] = {}
        self._unread: Iterator[Task | Refused] | None = None
        self._read = self._furthest = 0

    def close(self) -> None:
        self._table.close()

    def load(self) -> None:
        """Read ahead, so that no request waits for the listing."""
        self._read_until(None, 1 if self.endless else None)

    def find(self, id: str) -> Task | Refused | None:
        if (found := self._stored(id)) is None:
            self._read_until(id, self._furthest + _SEARCHED_OF_ENDLESS if self.endless else None)
            if (found := self._stored(id)) is None and self.taskset.grows and not self.endless:
                self._unread, self._read = None, 0
                self._read_until(id, None)
                found = self._stored(id)
        return found

    def make(self, fields: Mapping[str, Any], class_name: str, folder: Path) -> Task:
        """A new task is of the taskset's own class of that name, or else of the class of its first task."""
        self.load()
        return task_from(fields, self._classes.get(class_name) or next(iter(self._classes.values()), Task), folder)

    def _stored(self, id: str) -> Task | Refused | None:
        row = self._table.execute("SELECT place, task FROM tasks WHERE id = ?", [_key(id)]).fetchone()
        self._furthest = max(self._furthest, row[0] if row else 0)
        return pickle.loads(row[1]) if row else None

    def _read_until(self, id: str | None, count: int | None) -> None:
        """Stops at the task `id`, or when `count` have been read in all."""
        self._unread = self._unread or iter_listed(self.taskset, self._seed, may_be_empty=True, any_order=True)
        try:
            for task in islice(self._unread, None if count is None else max(count - self._read, 0)):
                self._read += 1
                self._add(task)
                if task.id == id or self._stopping.is_set():
                    return
        except BaseException:
            self._unread, self._read = None, 0  # Or the tasks after the fault would seem not to exist.
            raise

    def _add(self, task: Task | Refused) -> None:
        if isinstance(task, Task):
            self._classes.setdefault(type(task).__name__, type(task))
        try:
            data = pickle.dumps(task)
        except Exception as error:
            data = pickle.dumps(Refused(task.id, f"it cannot be sent to a worker: {error}"))
        self._table.execute("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?)", [_key(task.id), self._read, data])


def task_key(who: Identity) -> str:
    """What tells a rollout's task from the others of its taskset. A trainer may give many new tasks the same id."""
    return who.group_id if has_new_task(who.group_id) else who.task_id


def new_tasks(folder: RunFolder, taskset: Taskset, seed: int, of: Iterable[Identity]) -> dict[str, Task]:
    """By `task_key`: the tasks of those rollouts that came with a request, if they can be made again."""
    wanted: defaultdict[int | None, dict[str, Identity]] = defaultdict(dict)
    for who in of:
        if has_new_task(who.group_id):
            wanted[requested_step(who.group_id)][who.group_id] = who
    found: dict[str, Task] = {}
    with closing(TaskIndex(taskset, seed, threading.Event())) as index:
        for number in record_numbers(folder, "requests") if wanted else ():
            if (request := read_request(folder, number)) is None:
                continue
            for id, who in wanted[request.step].items():
                asked = next(islice(request.tasks, requested_position(id), None), None)
                if asked and asked.fields is not None and asked.id == who.task_id:
                    with suppress(ConfigError):  # The request may be one that was refused, or rolled back.
                        task = index.make(asked.fields, asked.class_name, Path())
                        found |= {id: task} if task.digest() == who.task_digest else {}
    return found


def _key(id: str) -> bytes:
    return id.encode(errors="surrogatepass")
