"""Reads a run, finished or live. But for `running` it sees commits only, and imports neither Ray nor torch."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Literal

import pyarrow as pa

from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.store import sample_experts
from rollout_farm.store.arrow_file import ArrowFile, merged
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import CHECKED_FORMAT
from rollout_farm.store.manifest import read_manifest, read_summary, require_manifest
from rollout_farm.store.schemas import SAMPLES, SCORES, TRACES
from rollout_farm.store.scores import to_outcomes
from rollout_farm.store.state import History
from rollout_farm.store.steps import shard_path
from rollout_farm.store.text import unescape
from rollout_farm.store.traces import TOKEN_COLUMNS, TraceFile, with_experts_unpacked
from rollout_farm.trace.outcome import Identity, Outcome
from rollout_farm.trace.trace import Trace

Attempts = Literal["last", "all"]

_JOINED = pa.schema(
    [*SCORES, *(field for field in TRACES if field.name not in (*SCORES.names, "packed_experts"))],
    {"format": str(CHECKED_FORMAT)},
)
_BATCH_BYTES = 16 * 2**20


def open_run(path: str | os.PathLike[str]) -> "Run":
    """Open the run in a folder, or at an s3:// or gs:// URI."""
    return Run(RunFolder(path))


class Run:
    """Calls look for new commits, so a live run grows from one call to the next."""

    def __init__(self, folder: RunFolder) -> None:
        require_manifest(folder)
        folder.anchor = folder.anchor or "run.json"  # For the labels and offers that readers write.
        self.folder = folder
        self.history = History(folder)
        self._trace_file = lru_cache(16)(partial(TraceFile, folder))

    def __repr__(self) -> str:
        return f"Run({self.folder.uri!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.folder,)

    @property
    def config(self) -> dict[str, Any]:
        return dict((read_manifest(self.folder) or {}).get("config", {}))

    @property
    def summary(self) -> dict[str, Any] | None:
        """summary.json, or None before the first is written."""
        return read_summary(self.folder)

    @property
    def steps(self) -> list[int]:
        """The steps that can be read: committed, and not pruned."""
        pruned_before = self.pruned_before
        return sorted(step for step in list(self.history.ranks) if step >= pruned_before)

    @property
    def pruned_before(self) -> int:
        self.history.refresh()
        return self.history.pruned_before

    def ranks(self, step: int) -> int:
        """How many shards a step has."""
        steps, first = self.steps, self.history.pruned_before
        if 0 <= step < self.history.first_step:
            raise ConfigError(f"{self.folder.uri} begins at step {self.history.first_step}, so it has no step {step}")
        if 0 <= step < first:
            raise ConfigError(f"step {step} of {self.folder.uri} was pruned; the first kept is {first}")
        if step not in steps:
            held = (
                f"it has steps {steps[0]} to {steps[-1]}" if steps else "it has none; `generate` and `serve` make them"
            )
            raise ConfigError(f"{self.folder.uri} has no step {step!r} ({held})")
        return self.history.ranks[step]

    def traces(self, columns: Sequence[str] | None = None, attempts: Attempts = "last") -> pa.Table:
        """One row per trace, with its score. The trace's own columns are null where an attempt left none."""
        return pa.Table.from_batches(self.iter_traces(columns, attempts), _select(_JOINED, columns))

    def iter_traces(
        self, columns: Sequence[str] | None = None, attempts: Attempts = "last"
    ) -> Iterator[pa.RecordBatch]:
        schema = _select(_JOINED, columns)
        scores = self._scores({*schema.names, "trace_id", "receipt"}, attempts)
        return merged((joined for batch in scores for joined in self._join(batch, schema)), _BATCH_BYTES)

    def outcomes(self, attempts: Attempts = "last", logs: bool = False, artifacts: bool = False) -> Iterator[Outcome]:
        """The scores alone, in the order of their commits."""
        unwanted = {name for name, wanted in (("logs", logs), ("artifacts", artifacts)) if not wanted}
        for batch in self._scores(set(SCORES.names) - unwanted, attempts):
            yield from to_outcomes(batch)

    def rollouts(self, attempts: Attempts = "last", tokens: bool = True) -> Iterator[tuple[Outcome, Trace | None]]:
        for batch in self._scores(SCORES.names, attempts):
            outcomes = to_outcomes(batch)
            for file, rows in self._locate(batch, _trace_columns(tokens)):
                for outcome in (outcomes[row] for row in rows):
                    yield outcome, file.read(outcome.identity.trace_id)[1] if file else None

    def trace(self, outcome: Outcome, tokens: bool = True) -> Trace | None:
        """The trace of one outcome, without reading the rest of its file."""
        if outcome.receipt is None:
            return None
        return self._trace_file(outcome.receipt.file, _trace_columns(tokens)).read(outcome.identity.trace_id)[1]

    def running(self) -> Iterator[tuple[Identity, Trace]]:
        """The traces that are not yet committed, as they were a few seconds ago at most."""
        from rollout_farm.store.turns import running  # A feed needs neither it nor asyncio.

        return running(self.folder)

    def samples(
        self,
        step: int | None = None,
        rank: int | None = None,
        columns: Sequence[str] | None = None,
        unpack: bool = True,
    ) -> pa.Table:
        """Mapped into memory, if the run is on disk. The table's metadata is what its shards have in common.

        Without `unpack`, experts that a shard holds packed stay in `packed_experts`, where a `Sample` finds them.
        """
        schema = _select(SAMPLES, columns)
        shards = list(self._shards(step, rank, columns))
        if shards:
            first, *others = (shard.metadata for shard in shards)
            common = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
            schema = schema.with_metadata(common)
        return pa.Table.from_batches(_narrowed(shards, columns, unpack), schema)

    def iter_samples(
        self, step: int | None = None, rank: int | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        return _narrowed(self._shards(step, rank, columns), columns, unpack=True)

    def _shards(self, step: int | None, rank: int | None, columns: Sequence[str] | None) -> Iterator[ArrowFile]:
        if columns and "routed_experts" in columns:
            columns = [*columns, *sample_experts.COLUMNS]
        for number in self.steps if step is None else [step]:
            # A committed step never changes, so there is no need to look for new commits.
            known = number in self.history.ranks and number >= self.history.pruned_before
            ranks = self.history.ranks[number] if known else self.ranks(number)
            if rank is not None and rank not in range(ranks):
                raise ConfigError(f"step {number} of {self.folder.uri} has ranks 0 to {ranks - 1}, not {rank!r}")
            for each in range(ranks) if rank is None else [rank]:
                try:
                    yield ArrowFile(self.folder, shard_path(number, each), columns, sparse=columns is not None)
                except StorageError:
                    self.ranks(number)  # says so if it has just been pruned
                    raise

    def _scores(self, columns: Collection[str], attempts: Attempts) -> Iterator[pa.RecordBatch]:
        if attempts not in ("last", "all"):
            raise ConfigError(f"attempts should be 'last' or 'all', not {attempts!r}")
        self.history.refresh()
        yield from self.history.scores(columns, last=attempts == "last")

    def _locate(self, scores: pa.RecordBatch, columns: Collection[str]) -> Iterator[tuple[TraceFile | None, list[int]]]:
        """Groups the rows of `scores` by the record batch that holds their traces."""
        trace_ids = _trace_ids(scores)
        by_file: dict[str | None, list[int]] = defaultdict(list)
        for row, receipt in enumerate(scores["receipt"]):
            by_file[receipt["file"].as_py() if receipt.is_valid else None].append(row)
        for name, rows in by_file.items():
            file = None if name is None else TraceFile(self.folder, name, columns)
            by_batch: dict[int, list[int]] = defaultdict(list)
            for row in rows:
                by_batch[file.place(trace_ids[row])[0] if file else 0].append(row)
            yield from ((file, group) for group in by_batch.values())

    def _join(self, scores: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        wanted = [field for field in schema if field.name not in SCORES.names]
        if not wanted:
            yield scores.select(schema.names)
            return
        trace_ids = _trace_ids(scores)
        unpacks = ["packed_experts", "nodes"] if "routed_experts" in schema.names else []
        for file, rows in self._locate(scores, [*(field.name for field in wanted), *unpacks]):
            left = scores.take(rows)
            if file:
                places = [file.place(trace_ids[row]) for row in rows]
                right = file.batch(places[0][0]).take([row for _, row in places])
                right = with_experts_unpacked(right) if unpacks else right
            else:
                right = {field.name: pa.nulls(len(rows), field.type) for field in wanted}
            yield pa.record_batch([(left if name in SCORES.names else right)[name] for name in schema.names], schema)


def _select(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    if isinstance(columns, str) or not columns:
        raise ConfigError(f"columns should be a list of one or more names, not {columns!r}")
    for name in columns:
        if not isinstance(name, str) or schema.get_field_index(name) < 0:
            raise ConfigError(f"there is no column {name!r}; the columns are {', '.join(schema.names)}")
    return pa.schema([schema.field(name) for name in dict.fromkeys(columns)], schema.metadata)


def _narrowed(shards: Iterable[ArrowFile], columns: Sequence[str] | None, unpack: bool) -> Iterator[pa.RecordBatch]:
    names = None if columns is None else _select(SAMPLES, columns).names
    batches: Iterator[pa.RecordBatch] = (batch for shard in shards for batch in shard)
    if unpack and (names is None or "routed_experts" in names):
        batches = map(sample_experts.unpacked, batches)
    return (batch.select(names) if names else batch for batch in batches)


def _trace_columns(tokens: bool) -> frozenset[str]:
    return frozenset(TRACES.names) - (frozenset() if tokens else TOKEN_COLUMNS)


def _trace_ids(scores: pa.RecordBatch) -> list[str]:
    return list(unescape(scores["trace_id"].to_pylist()))
