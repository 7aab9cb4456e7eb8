"""What people made of a run's traces. Labels lie beside the run and outside its commits, so a live run can take them.

Each is a numbered file that is created only if absent, and is never changed. A trace's latest label stands.
"""

import itertools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, get_args

import msgspec

from rollout_farm.errors import ConfigError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_checked, read_struct, record_numbers

Grade = Literal["good", "bad", "hack"]
GRADES: tuple[Grade, ...] = get_args(Grade)

_LONGEST_NOTE = 10_000


class Label(msgspec.Struct, frozen=True):
    trace_id: str
    grade: Grade
    note: str = ""
    time: float = msgspec.field(default_factory=time.time)


def add_label(folder: RunFolder, label: Label) -> None:
    if label.grade not in GRADES:
        raise ConfigError(f"a label is one of {', '.join(GRADES)}, not {label.grade!r:.40}")
    if len(label.note) > _LONGEST_NOTE:
        raise ConfigError(f"a label's note may have {_LONGEST_NOTE:,} characters, not {len(label.note):,}")
    data = encode_checked(msgspec.structs.asdict(label) | {"writer": uuid.uuid4().hex})
    for number in itertools.count(max(record_numbers(folder, "labels"), default=-1) + 1):
        # A retried request finds its own first try there.
        if folder.create(_path(number), data) or folder.get(_path(number)) == data:
            return


def read_labels(folder: RunFolder) -> dict[str, Label]:
    """The label that stands, by trace."""
    with ThreadPoolExecutor(1 if folder.local else 32) as pool:
        labels = pool.map(lambda number: read_struct(folder, _path(number), Label), record_numbers(folder, "labels"))
        return {label.trace_id: label for label in labels if label}


def copy_labels(source: RunFolder, target: RunFolder) -> None:
    """Those that stand, for the traces that have none in `target`."""
    there = read_labels(target)
    for label in read_labels(source).values():
        if label.trace_id not in there:
            add_label(target, label)


def _path(number: int) -> str:
    return f"labels/{number:09}.json"
