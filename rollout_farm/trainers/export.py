"""Writes a run's conversations out as SFT data, preference pairs or ATIF. Memory holds scores, and two traces."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import pyarrow as pa

from rollout_farm.errors import ConfigError, counted
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.held_out import held_out_tasksets
from rollout_farm.store.reader import Run
from rollout_farm.trace.outcome import Identity, Outcome, capped_floors
from rollout_farm.trace.trace import Trace
from rollout_farm.trainers import chat
from rollout_farm.trainers.table_file import OBJECTS, to_json, write_jsonl, write_parquet

Format = Literal["sft", "preference", "atif"]

_TASK = dict.fromkeys(("task_id", "taskset", "harness", "group_id"), pa.string())
_SFT = pa.schema(
    {"messages": OBJECTS, "tools": OBJECTS, "reward": pa.float64(), "trace_id": pa.string()}
    | {"branch": pa.int32(), "truncated": pa.bool_(), **_TASK}
)
_PREFERENCE = pa.schema(
    dict.fromkeys(("prompt", "chosen", "rejected", "tools"), OBJECTS)
    | dict.fromkeys(("chosen_reward", "rejected_reward"), pa.float64())
    | dict.fromkeys(("chosen_trace_id", "rejected_trace_id"), pa.string())
    | _TASK
)
_WRITERS = {".jsonl": write_jsonl, ".parquet": write_parquet}


@dataclass
class Export:
    run: Run
    format: Format = "sft"
    min_reward: float | None = None
    best: int | None = None
    margin: float = 0.0
    final_only: bool = False
    _left_out: Counter[tuple[str, str]] = field(default_factory=Counter, init=False)
    """By a noun and what follows it."""
    _outranked: dict[str, Identity] = field(default_factory=dict, init=False)
    """The traces that were left out for their reward alone."""

    def __post_init__(self) -> None:
        if not math.isfinite(self.min_reward or 0) or not 0 <= self.margin < math.inf:
            raise ConfigError("--min-reward should be a finite number, and --margin a finite number from 0")
        for flag, given, formats in (
            ("--best", self.best is not None, ("sft", "atif")),
            ("--margin", self.margin, ("preference",)),
            ("--final-only", self.final_only, ("sft",)),
        ):
            if given and self.format not in formats:
                raise ConfigError(f"{flag} does not apply to --format {self.format}")

    def write(self, output: str, overwrite: bool = False) -> int:
        """Gives the number of rows, or for ATIF of files."""
        target = RunFolder(output)
        if self.format == "atif":
            return self._write_atif(target, overwrite)
        parent, _, name = target.uri.rpartition("/")
        if (writer := _WRITERS.get(Path(name).suffix.lower())) is None:
            raise ConfigError(f"--output {output} should end in .jsonl or .parquet")
        if target.local and target.local.is_dir():
            raise ConfigError(f"--output {output} is a folder; name a file")
        folder = RunFolder(parent or "/")
        if not overwrite and folder.has(name):
            raise ConfigError(f"{target.uri} exists: choose another --output, or pass --overwrite")
        rows, schema = (self._sft(), _SFT) if self.format == "sft" else (self._pairs(), _PREFERENCE)
        rows = self._at_least_one(rows)
        with folder.writing(name) as file:
            return writer(file, rows, schema)

    @property
    def left_out(self) -> list[str]:
        """After `write`: how many rollouts or groups gave nothing, for each reason."""
        return [f"{counted(count, noun)} {why}".strip() for (noun, why), count in (+self._left_out).most_common()]

    def _write_atif(self, folder: RunFolder, overwrite: bool) -> int:
        from rollout_farm.tasksets.harbor.atif import to_atif

        if folder.local and folder.local.is_file():
            raise ConfigError(f"{folder.uri} is a file, and ATIF needs a folder: it has a file for each trace")
        if not overwrite and folder.list():
            raise ConfigError(f"{folder.uri} is not empty: choose another --output, or pass --overwrite")
        model, count = (self.run.config.get("model") or {}).get("name", ""), 0
        for outcome in self._at_least_one(iter(self._selected())):
            document = to_atif(self._trace(outcome, tokens=True), outcome, model)
            folder.put(f"{quote(outcome.identity.trace_id, safe='')}.json", to_json(document).encode() + b"\n")
            count += 1
        return count

    def _sft(self) -> Iterator[dict[str, Any]]:
        taught: set[tuple[str, int]] = set()
        for outcome in list(self._selected()):
            inherited = set(_shared_turns(outcome.identity, self._outranked)) - taught
            taught |= inherited
            shared = _task(outcome) | {"reward": outcome.reward, "trace_id": outcome.identity.trace_id}
            rows = (row | shared for row in chat.conversations(self._owning(outcome, inherited), self.final_only))
            if first := next(rows, None):
                yield from itertools.chain([first], rows)
            else:
                self._left_out["rollout", "with no reply to learn from"] += 1

    def _pairs(self) -> Iterator[dict[str, Any]]:
        for group in _ranked_groups(self._candidates(needs_reward=True)):
            best, worst = group[0], group[-1]
            members = {each.identity.trace_id: each.identity for each in group}
            sides = (self._owning(each, _shared_turns(each.identity, members)) for each in (best, worst))
            if _reward(best) - _reward(worst) <= self.margin:
                self._left_out["group", "whose rewards differ too little"] += 1
            elif self.min_reward is not None and _reward(best) < self.min_reward:
                self._left_out["group", "below --min-reward"] += 1
            elif row := chat.pair(*sides):
                for side, outcome in (("chosen", best), ("rejected", worst)):
                    row |= {f"{side}_reward": outcome.reward, f"{side}_trace_id": outcome.identity.trace_id}
                yield row | _task(best)
            else:
                self._left_out["group", "without two different answers to one prompt"] += 1

    def _selected(self) -> Iterator[Outcome]:
        outcomes = self._candidates(needs_reward=self.min_reward is not None or self.best is not None)
        if self.best is not None:
            groups = _ranked_groups(outcomes)
            for outcome in (outcome for group in groups for outcome in group[self.best :]):
                self._pass_over(outcome, "beyond --best")
            outcomes = (outcome for group in groups for outcome in group[: self.best])
        for outcome in outcomes:
            if self.min_reward is not None and _reward(outcome) < self.min_reward:
                self._pass_over(outcome, "below --min-reward")
            else:
                yield outcome

    def _pass_over(self, outcome: Outcome, why: str) -> None:
        self._left_out["rollout", why] += 1
        self._outranked[outcome.identity.trace_id] = outcome.identity

    def _candidates(self, needs_reward: bool) -> Iterator[Outcome]:
        """ATIF is a record of what happened. The other formats are for training on."""
        held_out, training = held_out_tasksets(self.run), self.format != "atif"
        for outcome in self.run.outcomes():
            if outcome.receipt is None or (training and outcome.status == "failed"):
                self._left_out["failed rollout", ""] += 1
            elif training and not outcome.trainable:
                self._left_out["trace", "of judges and untrained agents"] += 1
            elif training and outcome.flagged:
                self._left_out["flagged rollout", ""] += 1
            elif training and outcome.identity.taskset in held_out:
                self._left_out["held-out rollout", ""] += 1
            elif training and self.run.history.dropped.get(outcome.identity.group_id) == "rolled_back":
                self._left_out["rollout", "that a rollback abandoned"] += 1
            elif training and not outcome.receipt.num_turns:
                self._left_out["rollout", "with no reply to learn from"] += 1
            elif needs_reward and outcome.reward is None:
                self._left_out["rollout", "without a reward"] += 1
            else:
                yield outcome

    def _trace(self, outcome: Outcome, tokens: bool = False) -> Trace:
        trace = self.run.trace(outcome, tokens)
        assert trace is not None
        return trace

    def _owning(self, outcome: Outcome, shared_turns: Iterable[tuple[str, int]]) -> Trace:
        """Its trace, as if it had sampled those turns itself."""
        trace = self._trace(outcome)
        replies = trace.turn_nodes
        for _, turn in shared_turns:
            if (node := trace.nodes[replies[turn]]).excluded == "replayed":
                node.excluded = None
        return trace

    def _at_least_one(self, items: Iterator[Any]) -> Iterator[Any]:
        """`datasets` cannot load an empty file."""
        if (first := next(items, None)) is None:
            reasons = ", ".join(self.left_out)
            raise ConfigError(f"there is nothing to export: {self.run.folder.uri} has {reasons or 'no rollouts'}")
        return itertools.chain([first], items)


def _shared_turns(branch: Identity, ancestors: Mapping[str, Identity]) -> Iterator[tuple[str, int]]:
    """The turns, from 0, that a tree's branch has from any of `ancestors`, each with the trace that sampled it."""
    end = branch.parent_turn or 0
    while branch.parent is not None and branch.parent in ancestors:
        branch = ancestors[branch.parent]
        start = min(branch.parent_turn or 0, end)
        yield from ((branch.trace_id, turn) for turn in range(start, end))
        end = start


def _ranked_groups(outcomes: Iterable[Outcome]) -> list[list[Outcome]]:
    """The best first. A floor comes after every grade, and of equal rewards the shorter rollout is the better."""
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.identity.group_id, outcome.identity.role].append(outcome)
    return [sorted(capped_floors(group), key=_rank) for group in groups.values()]


def _rank(outcome: Outcome) -> tuple[float, bool, int, str]:
    tokens = outcome.receipt.output_tokens if outcome.receipt else 0
    return -_reward(outcome), outcome.floored, tokens, outcome.identity.rollout_id


def _reward(outcome: Outcome) -> float:
    assert outcome.reward is not None
    return outcome.reward


def _task(outcome: Outcome) -> dict[str, str]:
    return {name: getattr(outcome.identity, name) for name in _TASK}
