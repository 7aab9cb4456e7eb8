"""Where the tokens and the sandbox time went, and whether the drops fall on long or on hard tasks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from rollout_farm.store.events import Drop
from rollout_farm.store.steps import is_trainable
from rollout_farm.trace.outcome import Outcome, every_agent

Fate = Drop | Literal["trained", "held_out"]
_CUT_SHORT = ("max_turns", "max_tokens", "timeout", "context_full")


class Spending:
    """Each attempt is in one row. `truncated` rollouts were trained too, but met a limit or had a reply cut off."""

    def __init__(self) -> None:
        self._rows: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))

    def failed(self, outcome: Outcome) -> None:
        self._add("failed", outcome)

    def closed(self, group: Iterable[Outcome], fate: Fate) -> None:
        for outcome in group:
            if outcome.status == "failed":
                continue
            if fate == "trained" and outcome.flagged:
                self._add("flagged", outcome)
            elif fate == "trained" and not any(map(is_trainable, every_agent([outcome]))):
                self._add("untrainable", outcome)
            else:
                self._add("truncated" if fate == "trained" and _is_truncated(outcome) else fate, outcome)

    def _add(self, fate: str, outcome: Outcome) -> None:
        row = self._rows[outcome.identity.taskset, fate]
        row["rollouts"] += 1
        row["seconds"] += outcome.timing.get("total", 0)
        row["tokens"] += sum(each.receipt.output_tokens for each in every_agent([outcome]) if each.receipt)
        row["scored"] += outcome.reward is not None
        row["reward"] += outcome.reward or 0

    def as_rows(self) -> list[dict[str, Any]]:
        return [
            {
                "taskset": taskset,
                "fate": fate,
                "rollouts": int(row["rollouts"]),
                "output_tokens": int(row["tokens"]),
                "sandbox_seconds": round(row["seconds"], 3),
                "mean_output_tokens": row["tokens"] / row["rollouts"],
                "mean_seconds": row["seconds"] / row["rollouts"],
                "mean_reward": row["reward"] / row["scored"] if row["scored"] else None,
            }
            for (taskset, fate), row in sorted(self._rows.items())
        ]


def _is_truncated(outcome: Outcome) -> bool:
    return outcome.stop in _CUT_SHORT or any(
        m.kind == "cut_off" for each in every_agent([outcome]) for m in each.mishaps
    )
