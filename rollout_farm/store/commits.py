"""The journal: numbered records that say which files belong to the run. Files come first, then their commit.

A missing commit is the journal's end only if nothing else in the folder shows that it was made.
"""

import json
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from rollout_farm.errors import RunError, StorageError
from rollout_farm.store.arrow_file import ArrowFile
from rollout_farm.store.checkpoints import Checkpoint, ScoreFile, read_index
from rollout_farm.store.events import Event, from_note, to_note
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_checked, read_record, read_struct, record_numbers
from rollout_farm.store.lease import newest_lease
from rollout_farm.store.manifest import read_summary
from rollout_farm.store.steps import PlanSummary, StepPlan

_READ_AHEAD = 32
T = TypeVar("T", "Commit", "Outline")


class Commit(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int
    """From 0, without gaps."""
    scores: tuple[str, ...] = ()
    traces: tuple[str, ...] = ()
    planned: tuple[StepPlan, ...] = ()
    """Steps whose content is now fixed. Whoever writes their shards, and however often, the bytes are the same."""
    steps: tuple[int, ...] = ()
    """Planned steps whose shards are all there."""
    pruned_before: int | None = None
    note: dict[str, Any] = {}

    @property
    def events(self) -> list[Event]:
        return list(from_note(self.note))


class PlanFile(msgspec.Struct, frozen=True, omit_defaults=True):
    step: int
    ranks: int
    file: str
    summary: PlanSummary | None = None
    """Only a checkpoint has it. Use `summary_of`."""


class Outline(msgspec.Struct, frozen=True, omit_defaults=True):
    """A commit as it is stored. A plan lists every sample, so it has a file of its own, which few readers need."""

    number: int
    scores: tuple[str, ...] = ()
    traces: tuple[str, ...] = ()
    planned: tuple[PlanFile, ...] = ()
    steps: tuple[int, ...] = ()
    pruned_before: int | None = None
    note: dict[str, Any] = {}
    copies: tuple[ScoreFile, ...] = ()
    """If it was read from a checkpoint: where that has the rows of `scores`."""

    @property
    def events(self) -> list[Event]:
        return list(from_note(self.note))

    @property
    def score_files(self) -> tuple[ScoreFile, ...]:
        return self.copies or tuple(map(ScoreFile, self.scores))


class Journal:
    """A position in a run's commits, which reading and appending both move on."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next = self._steps = 0
        self._first_commit: bytes | None = None
        self._listed = False
        self._checkpointed: Iterator[Outline] | None = None
        self._writer = uuid.uuid4().hex
        self._appending = threading.Lock()

    def read(self) -> Iterator[Commit]:
        """The commits that this journal has neither read nor appended, each from its own file and with its plans."""
        self._check_same_journal()
        yield from self._read(self._commit)

    def outlines(self) -> Iterator[Outline]:
        """The same commits in outline, from the checkpoints as far as they go."""
        self._check_same_journal()
        if self._checkpointed is None and self._first_commit:
            self._checkpointed = self._from_checkpoints(self._first_commit)
        for commit in self._checkpointed or ():
            if commit.number == self._next:
                self._move_past(commit)
                yield commit
        yield from self._read(partial(read_outline, self._folder))

    def _from_checkpoints(self, first_commit: bytes) -> Iterator[Outline]:
        """It ends early at one that cannot be read, and the commits' own files serve from there."""
        with suppress(StorageError):
            for checkpoint in read_index(self._folder, first_commit):
                try:
                    yield from read_checkpoint(self._folder, checkpoint) if checkpoint.end > self._next else ()
                except StorageError:
                    self._folder.unreadable.add(checkpoint.commits)
                    return

    def _read(self, load: Callable[[int], T | None]) -> Iterator[T]:
        window = 1
        with nullcontext() if self._folder.local else ThreadPoolExecutor(_READ_AHEAD) as pool:
            while True:
                numbers = range(self._next, self._next + window)
                for found in (pool.map if pool and window > 1 else map)(load, numbers):
                    if (commit := found or self._load_if_made(load)) is None:
                        return
                    self._move_past(commit)
                    yield commit
                # A long run has a commit for every second, and an object store takes a round trip for each.
                window = 1 if self._folder.local else min(2 * window, _READ_AHEAD)

    def _check_same_journal(self) -> None:
        first = self._folder.get(commit_path(0))
        if self._first_commit not in (None, first):
            raise StorageError(
                f"{self._folder.uri}/{commit_path(0)} has changed or gone since it was read: if the run has been "
                "deleted or replaced, open it again"
            )
        self._first_commit = first

    def _move_past(self, commit: Commit | Outline) -> None:
        self._next += 1
        self._folder.commits = max(self._folder.commits, self._next)
        self._steps = max([self._steps, *(step + 1 for step in commit.steps)])

    def _load_if_made(self, load: Callable[[int], T | None]) -> T | None:
        """Looks again for the next commit, if other files show that it was made. If it is gone, that is an error."""
        if (evidence := self._evidence_of_next()) is None:
            return None
        if (commit := load(self._next)) is None:
            self._folder.list("commits")  # NFS remembers that a file was absent until its folder is looked at.
            commit = load(self._next)
        if commit is None:
            raise StorageError(
                f"{self._folder.uri}/{commit_path(self._next)} is missing, though {evidence}: restore it"
            )
        return commit

    def _evidence_of_next(self) -> str | None:
        """The lease's count is a second old at most, so a reader that polls has to list the commits only once."""
        counted = (newest_lease(self._folder) or {}).get("commits")
        if counted is not None and counted > self._next:
            return f"the newest file in lease/ counts {counted:,} commits"
        if counted is not None and self._listed:
            return None
        after = commit_path(self._next - 1) if self._next else ""
        if (last := max(record_numbers(self._folder, "commits", after), default=-1)) >= self._next:
            return f"{commit_path(last)} is there"
        with suppress(StorageError):  # The summary is made anew from the commits, so damage to it must not hide them.
            if (steps := len((read_summary(self._folder) or {}).get("steps", ()))) > self._steps:
                return f"summary.json has step {steps - 1}"
        self._listed = True
        return None

    def append(self, planned: Sequence[StepPlan] = (), events: Iterable[Event] = (), **fields: Any) -> Commit:
        """Commit the fields of a `Commit` under the next number. Read to the end first."""
        if note := to_note(events):
            fields["note"] = note
        with self._appending:
            if self._next and not self._folder.has(before := commit_path(self._next - 1)):
                self._folder.check()
                raise StorageError(f"{self._folder.uri}/{before} was deleted during the run, so this stops")
            plans = {"planned": list(map(self._write_plan, planned))} if planned else {}
            while True:
                commit = Commit(self._next, **fields)
                path = commit_path(commit.number)
                data = encode_checked(msgspec.to_builtins(commit) | plans | {"writer": self._writer})
                # A retried request finds its own first try there.
                if self._folder.create(path, data) or self._folder.get(path) == data:
                    self._move_past(commit)
                    self._folder.appended = True
                    return replace(commit, planned=tuple(planned))
                if (read_record(self._folder, path) or {}).get("writer") != self._writer:
                    raise RunError(f"another driver has taken over {self._folder.uri} (it wrote {path}), so this stops")
                # An earlier append of ours reported a fault, yet had arrived.
                self._move_past(read_outline(self._folder, self._next) or commit)

    def _write_plan(self, plan: StepPlan) -> dict[str, Any]:
        # A name of its own, so that a driver that has been taken over replaces nothing.
        file = f"plans/step-{plan.step:06}-{uuid.uuid4().hex[:12]}.json"
        self._folder.put(file, encode_checked(msgspec.to_builtins(plan)))
        return {"step": plan.step, "ranks": plan.ranks, "file": file}

    def _commit(self, number: int) -> Commit | None:
        if (outline := read_outline(self._folder, number)) is None:
            return None
        fields = asdict(outline)
        fields["planned"] = tuple(read_plan(self._folder, plan) for plan in outline.planned)
        del fields["copies"]
        return Commit(**fields)


def has_results(folder: RunFolder) -> bool:
    """Whether a commit binds the folder to its config. Interrupted turns do not: other settings pass them over."""
    notes = ((commit.scores, commit.note.keys()) for commit in Journal(folder).outlines())
    return any(scores or not keys & {"interrupted", "taken_up"} for scores, keys in notes)


def read_outline(folder: RunFolder, number: int) -> Outline | None:
    return read_struct(folder, commit_path(number), Outline)


def read_checkpoint(folder: RunFolder, checkpoint: Checkpoint) -> Iterator[Outline]:
    start = 0
    for batch in ArrowFile(folder, checkpoint.commits):
        for record, rows in zip(batch["commit"].to_pylist(), batch["rows"].to_pylist(), strict=True):
            commit = msgspec.convert(json.loads(record), Outline)
            places = zip(commit.scores, accumulate(rows, initial=start), rows, strict=False)
            yield replace(commit, copies=tuple(ScoreFile(path, checkpoint, at, count) for path, at, count in places))
            start += sum(rows)


def read_plan(folder: RunFolder, planned: PlanFile) -> StepPlan:
    if (plan := read_struct(folder, planned.file, StepPlan)) is None:
        raise StorageError(f"{folder.uri}/{planned.file} is missing: restore it")
    return plan


def summary_of(folder: RunFolder, planned: PlanFile) -> PlanSummary:
    return planned.summary or msgspec.convert(read_plan(folder, planned), PlanSummary, from_attributes=True)


def with_summaries(folder: RunFolder, commit: Outline) -> Outline:
    return replace(commit, planned=tuple(replace(plan, summary=summary_of(folder, plan)) for plan in commit.planned))


def commit_path(number: int) -> str:
    return f"commits/{number:09}.json"
