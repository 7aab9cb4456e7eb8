"""A run's scores as they stood at one commit: a few flat columns, with one row for each trace."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollout_farm.errors import ConfigError
from rollout_farm.store.events import SettingsChanged
from rollout_farm.store.state import counting_rows

Mask = NDArray[np.bool_]

_KEPT = (
    *("trace_id", "rollout_id", "attempt", "group_id", "task_id", "task_digest", "taskset", "harness", "agent"),
    *("status", "reward", "stop", "component", "lead", "flagged", "trainable", "parent", "parent_turn"),
)
READ_COLUMNS = frozenset({*_KEPT, "error", "receipt", "timing", "floored", "mishaps"})
_ERROR_CHARACTERS = 300


def flatten(scores: pa.RecordBatch) -> pa.RecordBatch:
    """From `READ_COLUMNS` of the scores table to the columns of a snapshot."""
    receipt = dict(zip(scores["receipt"].type.names, scores["receipt"].flatten(), strict=True))
    mishaps, loss_tokens = scores["mishaps"].flatten(), receipt["branch_loss_tokens"]
    raised = mishaps.field("count").to_numpy() * mask_of(pc.equal(mishaps.field("kind"), "tool_exception"))
    return pa.record_batch(
        {name: scores[name] for name in _KEPT}
        | {name: receipt[name] for name in ("file", "num_turns", "input_tokens", "output_tokens", "policy_start")}
        | {
            "branches": pc.list_value_length(receipt["branch_tokens"]),
            "error": pc.utf8_slice_codeunits(scores["error"], 0, _ERROR_CHARACTERS),
            "seconds": pc.map_lookup(scores["timing"], "total", "first"),
            "floored": mask_of(scores["floored"]),
            "loss_tokens": _sums_by_row(loss_tokens, loss_tokens.flatten().to_numpy()),
            "tool_errors": pc.add(receipt["malformed_calls"], _sums_by_row(scores["mishaps"], raised)),
        }
    )


def _sums_by_row(lists: pa.ListArray, values: NDArray[Any]) -> NDArray[np.float64]:
    """`values` has a number for each item of the lists."""
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    return np.bincount(rows, values, len(lists)).astype(np.float64)


class Coded(NamedTuple):
    names: list[Any]
    """A column's distinct values, in the order in which they first appear."""
    codes: NDArray[np.int32]
    """For each row, an index into `names`."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    rows: pa.RecordBatch
    files: Sequence[tuple[int, str]] = ()
    """Each score file, after the number of its first row."""
    steps: Sequence[dict[str, Any]] = ()
    step_of: Mapping[str, int] = field(default_factory=dict)
    dropped: Mapping[str, str] = field(default_factory=dict)
    """Both by group: the step that took it, or why none did."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """By stage, over every attempt."""
    run_again: Sequence[str] = ()
    dropped_at: Mapping[str, int] = field(default_factory=dict)
    """By group: the step that was being filled when it was dropped."""
    changes: Sequence[SettingsChanged] = ()
    _coded: dict[str, Coded] = field(default_factory=dict)

    def __len__(self) -> int:
        return int(self.rows.num_rows)

    def coded(self, column: str) -> Coded:
        if column not in self._coded:
            encoded = self.rows[column].dictionary_encode("encode")
            self._coded[column] = Coded(encoded.dictionary.to_pylist(), encoded.indices.to_numpy())
        return self._coded[column]

    def numbers(self, column: str) -> NDArray[np.float64]:
        """NaN for null."""
        return np.asarray(self.rows[column].to_numpy(zero_copy_only=False), np.float64)

    def flags(self, column: str) -> Mask:
        return np.asarray(self.rows[column].to_numpy(zero_copy_only=False), np.bool_)

    def equals(self, column: str, value: str) -> Mask:
        return mask_of(pc.equal(self.rows[column], value))

    @cached_property
    def last(self) -> Mask:
        """The rows of the attempts that count."""
        return counting_rows(self.rows, self.run_again)

    @cached_property
    def last_leads(self) -> Mask:
        """One row for each rollout: the lead agent of the attempt that counts."""
        return self.last & self.flags("lead")

    def values(self, mask: Mask, *columns: str) -> Iterable[tuple[Any, ...]]:
        chosen = self.rows.select(columns).filter(mask)
        return zip(*(column.to_pylist() for column in chosen.columns), strict=True)

    def records(self, rows: NDArray[np.intp]) -> list[dict[str, Any]]:
        return [row | {"step": self.step_of.get(row["group_id"])} for row in self.rows.take(rows).to_pylist()]

    def score_file(self, trace_id: str) -> str:
        found = np.flatnonzero(self.equals("trace_id", trace_id))
        if not len(found):
            raise ConfigError(f"there is no trace {trace_id!r:.80} among the {len(self):,} that have been read")
        return self.files[bisect_right(self.files, found[-1], key=lambda file: file[0]) - 1][1]


def mask_of(flags: pa.BooleanArray) -> Mask:
    """False for null."""
    return np.asarray(pc.and_kleene(flags, flags.is_valid()).to_numpy(zero_copy_only=False))
