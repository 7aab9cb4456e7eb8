"""What a step leaves in its output folder: tasksets, a report, and the reason for all that it dropped."""

import json
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import FORMAT, encode_record, read_record

_REPORT = "report.json"
_DETAIL = 1000


class StepOutput:
    """Every command counts from nothing, as it reads all of its runs again. A file appears whole or not at all."""

    def __init__(self, folder: Path, step: str) -> None:
        self.folder = folder
        self.files = RunFolder(folder)
        self.kept = 0
        """How many items were kept. The step sets it."""
        self.dropped: Counter[str] = Counter()
        self.details: dict[str, Any] = {}
        """The step's own part of the report."""
        self._step = step
        self._drops: list[dict[str, Any]] = []
        self._tasksets: list[dict[str, Any]] = []

    def drop(self, id: str, reason: str, detail: str = "") -> None:
        """`reason` is one of the step's few fixed words, such as "always_solved"."""
        self.dropped[reason] += 1
        self._drops.append({"id": id, "reason": reason, "detail": detail[:_DETAIL], "format": FORMAT})

    @property
    def last_drop(self) -> str:
        """The latest drop, as an example to show in a message."""
        return "{id}: {detail}".format_map(self._drops[-1]) if self._drops else ""

    def write_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> Path:
        """A JSONL file in the folder."""
        with self.files.writing(name) as file:
            for row in rows:
                # Half of a character, which a model can write, would make the file unreadable.
                file.write(json.dumps(row, ensure_ascii=False).encode(errors="replace") + b"\n")
        return self.folder / name

    @contextmanager
    def write_folder(self, name: str) -> Iterator[Path]:
        """An empty folder to fill, which takes the place of `name` if the block ends without an error."""
        target = self.folder / name
        new, old = (self.folder / f".{uuid.uuid4().hex}.partial" for _ in range(2))
        try:
            new.mkdir(parents=True)
            yield new
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                target.rename(old)
            new.rename(target)
        except OSError as error:
            raise StorageError(f"cannot write {target}: {error}") from error
        finally:
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)

    def add_taskset(self, section: Mapping[str, Any]) -> None:
        """Tell the user the `[[tasksets]]` section that runs what was kept."""
        self._tasksets.append({key: os.fspath(v) if isinstance(v, Path) else v for key, v in section.items()})

    def claim(self) -> None:
        """Refuse a folder where this step would write over something else."""
        for place in (self.folder, *self.folder.parents):
            if place.exists() and not place.is_dir():
                raise ConfigError(f"--output must be a folder, but {place} is a file")
        try:
            report = read_record(self.files, _REPORT)
        except StorageError as error:
            raise ConfigError(f"--output: {error}") from None
        if report is None and any(self.folder.glob("[!.]*")):
            raise ConfigError(f"{self.folder} holds files that forge did not write; give --output a new folder")
        if report is None:
            self.files.put(_REPORT, encode_record({"step": self._step, "state": "begun"}, indent=2))
        elif report.get("step") != self._step:
            raise ConfigError(f"{self.folder} belongs to `forge {report.get('step')}`; give --output a new folder")

    def close(self, state: str, usage: Mapping[str, Any]) -> dict[str, Any]:
        report = {
            "step": self._step,
            "state": state,
            "kept": self.kept,
            "dropped": dict(self.dropped.most_common()),
            "details": self.details,
            "tasksets": self._tasksets,
            **usage,
        }
        self.write_rows("dropped.jsonl", self._drops)
        self.files.put(_REPORT, encode_record(report, indent=2))
        return report


def describe_drops(reasons: Mapping[str, int]) -> str:
    """The counts in words, such as "3 always solved, 1 duplicate"."""
    return ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in Counter(reasons).most_common())
