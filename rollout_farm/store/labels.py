"""What people made of a run's traces. Labels lie beside the run and outside its commits, so a live run can take them.

Each is a numbered file that is created only if absent, and is never changed. A person's label of a trace replaces their
own earlier one, and one without a name. Of the labels that are left, the latest stands for the trace.
"""

import getpass
import itertools
import threading
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, get_args

import msgspec

from rollout_farm.errors import ConfigError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_checked, read_struct, record_numbers

Grade = Literal["good", "bad", "hack"]
GRADES: tuple[Grade, ...] = get_args(Grade)

_LONGEST_NOTE = 10_000
_LONGEST_NAME = 100


class Label(msgspec.Struct, frozen=True):
    trace_id: str
    grade: Grade | None
    """None removes the person's label."""
    note: str = ""
    time: float = msgspec.field(default_factory=time.time)
    by: str = ""
    """Who gave it. Format 1 has no names."""


class Labels:
    """Every label of a run. `refresh` reads the new ones, and replaces the attributes without changing them."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self.files: dict[int, Label] = {}
        self.history: dict[str, list[Label]] = {}
        """By trace, oldest first."""
        self.standing: dict[str, Label] = {}

    def refresh(self) -> "Labels":
        with self._lock:  # Or an older reading could replace one that has the label just given.
            if (numbers := record_numbers(self._folder, "labels")) == list(self.files):
                return self
            with ThreadPoolExecutor(1 if self._folder.local else 32) as pool:
                new = [number for number in numbers if number not in self.files]
                known = self.files | dict(zip(new, pool.map(self._read, new), strict=True))
            files = {number: label for number in numbers if (label := known[number])}
            history: dict[str, list[Label]] = {}
            for label in files.values():
                history.setdefault(label.trace_id, []).append(label)
            self.standing = {id: held[-1] for id, given in history.items() if (held := still_held(given))}
            self.history, self.files = history, files
        return self

    def held(self, trace_id: str) -> list[Label]:
        return still_held(self.history.get(trace_id, ()))

    def own(self, trace_id: str, person: str) -> Label | None:
        """The label that this person's next would replace."""
        return next((label for label in self.held(trace_id) if label.by in (person, "")), None)

    def _read(self, number: int) -> Label | None:
        return read_struct(self._folder, _path(number), Label)


def still_held(history: Iterable[Label]) -> list[Label]:
    """Of one trace's labels, each person's latest, oldest first."""
    held: list[Label] = []
    for label in history:
        held = [each for each in held if each.by not in (label.by, "")] + ([label] if label.grade else [])
    return held


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "someone"


def add_label(folder: RunFolder, label: Label) -> None:
    if label.grade not in (*GRADES, None):
        raise ConfigError(f"a label is one of {', '.join(GRADES)}, not {label.grade!r:.40}")
    for what, text, most in (("note", label.note, _LONGEST_NOTE), ("name", label.by, _LONGEST_NAME)):
        if len(text) > most:
            raise ConfigError(f"a label's {what} may have {most:,} characters, not {len(text):,}")
    data = encode_checked(msgspec.structs.asdict(label) | {"writer": uuid.uuid4().hex})
    for number in itertools.count(max(record_numbers(folder, "labels"), default=-1) + 1):
        # A retried request finds its own first try there.
        if folder.create(_path(number), data) or folder.get(_path(number)) == data:
            return


def read_labels(folder: RunFolder) -> dict[str, Label]:
    """The label that stands, by trace."""
    return Labels(folder).refresh().standing


def copy_labels(source: RunFolder, target: RunFolder) -> None:
    """Each person's, but where they have labelled that trace in `target`."""
    there = Labels(target).refresh().history
    for trace_id, history in Labels(source).refresh().history.items():
        people = {label.by for label in there.get(trace_id, ())}
        for label in still_held(history):
            if label.by not in people and (label.by or not people):
                add_label(target, label)


def _path(number: int) -> str:
    return f"labels/{number:09}.json"
