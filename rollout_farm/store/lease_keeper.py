"""A process that renews a driver's lease whenever that stands still. It ends with its input, and so with the driver."""

import itertools
import select
import sys
from contextlib import suppress

from rollout_farm.errors import StorageError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_record, read_record


def keep(folder: RunFolder, path: str, beat_seconds: float) -> None:
    seen = None
    for number in itertools.count():
        with suppress(StorageError):
            if (record := read_record(folder, path)) and record == seen:
                folder.put(path, encode_record(record := record | {"kept": number}))
            seen = record
        if select.select([sys.stdin], [], [], 1.25 * beat_seconds)[0]:
            return


if __name__ == "__main__":
    keep(RunFolder(sys.argv[1], anchor=sys.argv[2]), sys.argv[3], float(sys.argv[4]))
