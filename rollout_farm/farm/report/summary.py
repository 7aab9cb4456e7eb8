"""A run's summary, kept as running sums. A failure is counted, and is in no mean."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout_farm.farm.report.mishaps import KINDS, Mishaps
from rollout_farm.farm.report.set_aside import SetAside
from rollout_farm.trace.outcome import Outcome, every_agent

_Z = 1.96
_LISTED = 100


@dataclass(slots=True)
class Results:
    """Of some set of groups."""

    planned: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    stops: Counter[str] = field(default_factory=Counter)
    mishaps: Counter[str] = field(default_factory=Counter)
    behaviour: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _passes: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))
    _named: defaultdict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))
    _within_unit: bool = True

    def add(self, outcomes: Sequence[Outcome], pass_reward: float, group_size: int) -> None:
        for mishap in (mishap for outcome in every_agent(outcomes) for mishap in outcome.mishaps):
            self.mishaps[mishap.kind] += mishap.count
        for outcome in outcomes:
            self.counts[outcome.status] += 1
            if outcome.status == "failed":
                continue
            self.counts["flagged"] += outcome.flagged
            self.stops[outcome.stop or "done"] += 1
            for table, values in (("rewards", outcome.rewards), ("metrics", outcome.metrics)):
                for name, value in values.items():
                    _observe(self._named[table, name], value)
            if receipt := outcome.receipt:
                self.counts["turns"] += receipt.num_turns
                self.counts["branches"] += len(receipt.branch_tokens)
                self.counts["input_tokens"] += receipt.input_tokens
                self.counts["output_tokens"] += receipt.output_tokens
                self.counts["malformed_calls"] += receipt.malformed_calls
                self.counts["untrainable"] += receipt.untrainable is not None
                for name, value in receipt.behaviour.items():
                    self.behaviour[name] += value
        if rewards := [outcome.reward for outcome in outcomes if outcome.reward is not None]:
            n, total, passed = len(rewards), sum(rewards), sum(reward >= pass_reward for reward in rewards)
            for name, value in {"g": 1, "s": total, "ss": total * total, "sn": total * n, "nn": n * n}.items():
                self._sums[name] += value
            self._within_unit &= all(0 <= reward <= 1 for reward in rewards)
            for k in {group_size, *(2**power for power in range(n.bit_length()))}:
                if k <= n:
                    _observe(self._passes[k], 1 - math.comb(n - passed, k) / math.comb(n, k))

    @property
    def mean(self) -> float | None:
        return self._sums["s"] / self.counts["scored"] if self.counts["scored"] else None

    def interval(self) -> tuple[float, float] | None:
        """At 95%, taking groups and not rollouts as independent: the rollouts of one task resemble each other."""
        sums, mean, n = self._sums, self.mean, self.counts["scored"]
        if mean is None or (groups := sums["g"]) < 2:
            return None
        variance = max(sums["ss"] - 2 * mean * sums["sn"] + mean**2 * sums["nn"], 0) / n**2 * groups / (groups - 1)
        if not self._within_unit:
            # Groups whose means happen to be equal do not make the mean certain.
            return (mean - _Z * math.sqrt(variance), mean + _Z * math.sqrt(variance)) if variance > 1e-12 else None
        # Wilson's interval at the effective sample size stays inside 0 to 1, and is not empty when all fail.
        size = mean * (1 - mean) / variance if variance > 1e-12 else groups
        centre = (mean + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
        half = _Z * math.sqrt(mean * (1 - mean) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
        return max(min(centre - half, mean), 0), min(max(centre + half, mean), 1)

    def as_dict(self) -> dict[str, Any]:
        counts = self.counts
        finished = counts["scored"] + counts["unscored"]
        return {
            "planned": self.planned,
            **{status: counts[status] for status in ("scored", "failed", "unscored", "untrainable", "flagged")},
            "mean_reward": self.mean,
            "interval": self.interval(),
            "pass_at_k": {str(k): total / n for k, (total, n) in sorted(self._passes.items())},
            **{
                table: {name: total / n for (kind, name), (total, n) in self._named.items() if kind == table}
                for table in ("rewards", "metrics")
            },
            "behaviour": {name: total / finished for name, total in sorted(self.behaviour.items())},
            "stops": dict(self.stops),
            "mishaps": {kind: self.mishaps[kind] for kind in KINDS},
            "turns_per_rollout": counts["turns"] / finished if finished else None,
            "branches_per_rollout": counts["branches"] / finished if finished else None,
            "malformed_calls_per_turn": counts["malformed_calls"] / counts["turns"] if counts["turns"] else None,
            "input_tokens": counts["input_tokens"],
            "output_tokens": counts["output_tokens"],
        }


def _observe(total_and_count: list[float], value: float) -> None:
    total_and_count[0] += value
    total_and_count[1] += 1


class Tally:
    def __init__(self, pass_reward: float, group_size: int) -> None:
        self.total = Results()
        self.mishaps = Mishaps()
        self.set_aside = SetAside()
        self.components: Counter[str] = Counter()
        self._pass_reward, self._group_size = pass_reward, group_size
        self._pairs: defaultdict[tuple[str, str], Results] = defaultdict(Results)
        self._roles: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._failed_tasks: dict[tuple[str, str], dict[str, Any]] = {}

    @property
    def tasksets(self) -> set[str]:
        return {taskset for taskset, _ in self._pairs}

    def plan(self, taskset: str, harness: str, rollouts: int) -> None:
        self.total.planned += rollouts
        self._pairs[taskset, harness].planned += rollouts

    def add(self, group: Sequence[Outcome], size: int | None = None) -> None:
        """Take the last outcomes of one group's rollouts. `size` is that of its taskset's groups."""
        identity = group[0].identity
        self.total.add(group, self._pass_reward, self._group_size)
        self._pairs[identity.taskset, identity.harness].add(group, self._pass_reward, size or self._group_size)
        self.mishaps.add(group)
        self.set_aside.add(group)
        for outcome in every_agent(group):
            role, receipt = self._roles[outcome.identity.role], outcome.receipt
            role["traces"] += 1
            role["scored"] += outcome.reward is not None
            role["reward"] += outcome.reward or 0
            role["input_tokens"] += receipt.input_tokens if receipt else 0
            role["output_tokens"] += receipt.output_tokens if receipt else 0
        for outcome in group:
            if outcome.status != "failed":
                continue
            self.components[outcome.component or "worker"] += 1
            key = (identity.taskset, identity.task_id)
            if key in self._failed_tasks or len(self._failed_tasks) < _LISTED:
                first = {"taskset": key[0], "task_id": key[1], "failed": 0, "error": (outcome.error or "")[:1000]}
                self._failed_tasks.setdefault(key, first)["failed"] += 1

    def as_dict(self) -> dict[str, Any]:
        return {
            **self.total.as_dict(),
            **self.set_aside.counts(*self.tasksets),
            "results": [
                {"taskset": taskset, "harness": harness, **results.as_dict(), **self.set_aside.counts(taskset)}
                for (taskset, harness), results in self._pairs.items()
            ],
            "agents": {
                name: {key: int(role[key]) for key in ("traces", "input_tokens", "output_tokens")}
                | {"mean_reward": role["reward"] / role["scored"] if role["scored"] else None}
                for name, role in sorted(self._roles.items())
            },
            "failures": dict(self.components),
            "failed_tasks": [dict(task) for task in self._failed_tasks.values()],
            **self.mishaps.as_dict(),
            "set_aside": self.set_aside.as_rows(),
        }
