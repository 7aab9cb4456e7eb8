"""The files of the scores table: one row per outcome."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from rollout_farm.store.arrow_file import ArrowFile, write_file
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.schemas import BULKY, SCORES
from rollout_farm.store.text import escape, unescaped_rows
from rollout_farm.trace.outcome import Identity, Outcome, every_agent

SLIM_COLUMNS = frozenset(SCORES.names) - BULKY - {"verdicts", "weights", "answer"}
_NUMBERS = ("rewards", "weights", "metrics", "timing")
_SINCE_FORMAT_2 = {"mishaps": (), "tools_returned": (), "node": "", "turn_rewards": ()}
_BATCH_BYTES = 16 * 2**20
"""Logs may be long, and a column of one batch cannot hold 2 GB of text."""


def write_outcomes(folder: RunFolder, file: str, outcomes: Sequence[Outcome]) -> None:
    write_file(folder, file, SCORES, _batches(every_agent(outcomes)), compress=True)


def size_of(outcome: Outcome) -> int:
    """About the bytes of its row."""
    texts = [outcome.error or "", outcome.answer or "", *outcome.logs.values()]
    texts += [outcome.blame.evidence] if outcome.blame else []
    texts += [verdict.reason for verdict in outcome.verdicts] + [mishap.traceback for mishap in outcome.mishaps]
    return 2048 + sum(map(len, texts)) + sum(map(len, outcome.artifacts.values()))


def score_batches(folder: RunFolder, file: str, columns: Collection[str] | None) -> ArrowFile:
    """The bulky columns are neither downloaded nor decompressed unless they are asked for."""
    return ArrowFile(folder, file, columns, sparse=columns is not None and not BULKY.issubset(columns))


def read_outcomes(folder: RunFolder, file: str, logs: bool = False) -> list[Outcome]:
    """One for each attempt, as they were written."""
    columns = None if logs else SLIM_COLUMNS
    return gathered(outcome for batch in score_batches(folder, file, columns) for outcome in to_outcomes(batch))


def gathered(rows: Iterable[Outcome]) -> list[Outcome]:
    """The leads among `rows`, each with its `others`, whose rows follow its own."""
    leads: list[Outcome] = []
    for row in rows:
        if row.lead:
            leads.append(row)
        else:
            leads[-1] = msgspec.structs.replace(leads[-1], others=(*leads[-1].others, row))
    return leads


def slim(outcome: Outcome) -> Outcome:
    """Without its text, of which the driver needs none."""
    others = tuple(map(slim, outcome.others))
    return msgspec.structs.replace(outcome, logs={}, artifacts={}, verdicts=(), weights={}, answer=None, others=others)


def to_outcomes(batch: pa.RecordBatch) -> list[Outcome]:
    outcomes = []
    for row in unescaped_rows(batch):
        row["identity"] = {name: row[name] for name in Identity.__struct_fields__}
        row.update({name: dict(row.get(name) or ()) for name in (*_NUMBERS, *BULKY)})
        row.update({name: row.get(name) or empty for name, empty in _SINCE_FORMAT_2.items()})
        if receipt := row.get("receipt"):
            receipt["behaviour"] = dict(receipt.get("behaviour", ()))
        outcomes.append(msgspec.convert(row, Outcome))
    return outcomes


def _batches(outcomes: Iterable[Outcome]) -> Iterator[pa.RecordBatch]:
    rows: list[Any] = []
    size = 0
    for outcome in outcomes:
        if size >= _BATCH_BYTES:
            yield pa.RecordBatch.from_pylist(rows, schema=SCORES)
            rows, size = [], 0
        rows.append(_to_row(outcome))
        size += size_of(outcome)
    yield pa.RecordBatch.from_pylist(rows, schema=SCORES)


def _to_row(outcome: Outcome) -> Any:
    row = msgspec.structs.asdict(outcome) | msgspec.structs.asdict(outcome.identity)
    del row["others"]
    row["verdicts"] = [msgspec.structs.asdict(verdict) for verdict in outcome.verdicts]
    row["blame"] = outcome.blame and msgspec.to_builtins(outcome.blame)
    row["mishaps"] = [msgspec.structs.asdict(mishap) for mishap in outcome.mishaps]
    row["turn_rewards"] = [msgspec.structs.asdict(each) for each in outcome.turn_rewards]
    row["floored"] = outcome.floored
    row["reward"] = None if outcome.reward is None else float(outcome.reward)
    row["receipt"] = outcome.receipt and msgspec.structs.asdict(outcome.receipt)
    if outcome.receipt and outcome.receipt.paid:
        row["receipt"]["paid"] = msgspec.structs.asdict(outcome.receipt.paid)
    row.update({name: {key: float(value) for key, value in row[name].items()} for name in _NUMBERS})
    return escape(row)
