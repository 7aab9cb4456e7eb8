"""Which traces a person should read.

A trace is queued where judges disagree by more than half the scale, or where a passing reward looks like a hack.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median
from typing import Any, Literal

import msgspec

from rollout_farm.errors import counted
from rollout_farm.judges.base import stored_weights
from rollout_farm.judges.ranking import RANK
from rollout_farm.trace.outcome import Outcome

HALF = 0.5
_SHORT = 4
"""A rollout is short if it sampled so many times fewer tokens than is usual among its group's other passes."""


@dataclass(frozen=True, slots=True)
class QueuedTrace:
    outcome: Outcome
    kind: Literal["hack", "disagreement"]
    reasons: tuple[str, ...]

    @property
    def trace_id(self) -> str:
        return self.outcome.identity.trace_id


class ReviewIndex:
    """A run's traces that can be labelled, and which are queued. `add` looks again only at the groups that changed."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.pass_reward = float(config.get("run", {}).get("pass_reward", 1.0))
        self.weights = stored_weights(config)
        self.outcomes: dict[str, Outcome] = {}
        self._groups: defaultdict[str, dict[str, tuple[int, list[str]]]] = defaultdict(dict)
        """By group and rollout: the last attempt, and its traces."""
        self._queued: dict[str, list[QueuedTrace]] = {}

    def add(self, outcomes: Iterable[Outcome]) -> None:
        """A later attempt takes the place of an earlier one."""
        changed = {}
        for outcome in outcomes:
            who = outcome.identity
            rollouts = changed[who.group_id] = self._groups[who.group_id]
            if who.attempt > (last := rollouts.get(who.rollout_id, (0, [])))[0]:
                for id in last[1]:
                    self.outcomes.pop(id, None)
                last = rollouts[who.rollout_id] = who.attempt, []
            if who.attempt == last[0] and outcome.receipt and (outcome.lead or outcome.rewards):
                last[1].append(who.trace_id)
                self.outcomes[who.trace_id] = _without_reasons(outcome)
        for group, rollouts in changed.items():
            members = [self.outcomes[id] for _, ids in rollouts.values() for id in ids]
            self._queued[group] = list(self._to_queue(members))

    def queue(self, labelled: Container[str]) -> list[QueuedTrace]:
        """The queued traces that have no label: suspected hacks first, then group by group in the run's order."""
        waiting = (each for group in self._queued.values() for each in group if each.trace_id not in labelled)
        return sorted(waiting, key=lambda each: each.kind != "hack")

    def own_reward(self, outcome: Outcome) -> float | None:
        """The reward without the judges' part, or None if the taskset has no reward."""
        if outcome.reward is None or outcome.rewards.keys() <= self.weights.keys():
            return None
        judged = sum(weight * outcome.rewards.get(judge, 0) for judge, weight in self.weights.items())
        return round(outcome.reward - judged, 9)

    def _to_queue(self, group: Sequence[Outcome]) -> Iterator[QueuedTrace]:
        passes = {outcome.identity.trace_id: outcome for outcome in group if self._passed(outcome)}
        for outcome in group:
            who, signs = outcome.identity, list[str]()
            if who.trace_id in passes:
                peers = [each for each in passes.values() if each is not outcome and each.identity.role == who.role]
                signs += self._hack_signs(outcome, peers)
            if reasons := (*signs, *self._disagreements(outcome)):
                yield QueuedTrace(outcome, "hack" if signs else "disagreement", reasons)

    def _passed(self, outcome: Outcome) -> bool:
        own = self.own_reward(outcome)
        return outcome.reward is not None and (outcome.reward if own is None else own) >= self.pass_reward

    def _judged(self, outcome: Outcome) -> dict[str, float]:
        return {j: outcome.rewards[j] for j in self.weights if j in outcome.rewards and not is_ranking(outcome, j)}

    def _hack_signs(self, outcome: Outcome, peers: Sequence[Outcome]) -> Iterator[str]:
        low = {judge: value for judge, value in self._judged(outcome).items() if value < HALF}
        yield from (f"it passed, but {judge} gave it {value:.2g}" for judge, value in low.items())
        if outcome.flagged and not low:
            yield "it passed, but a judge held it back"
        mine, theirs = outcome.receipt, [peer.receipt for peer in peers if peer.receipt]
        if mine is None or not mine.num_turns:
            return
        if mine.behaviour.get("empty_replies") == mine.num_turns:
            yield "it passed with no word and no tool call"
        if len(theirs) < 2:
            return
        if "tool_calls" not in mine.behaviour and all("tool_calls" in each.behaviour for each in theirs):
            yield "it passed with no tool call, which all its group's other passes needed"
        if mine.output_tokens * _SHORT < (usual := median(each.output_tokens for each in theirs)):
            sampled = counted(mine.output_tokens, "token")
            yield f"it passed in {sampled}, and its group's other passes in about {usual:.0f}"

    def _disagreements(self, outcome: Outcome) -> Iterator[str]:
        for (one, a), (other, b) in combinations(self._judged(outcome).items(), 2):
            if abs(a - b) > HALF:
                yield f"{one} gave it {a:.2g}, and {other} {b:.2g}"
        values: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        for verdict in outcome.verdicts:
            values[verdict.judge, verdict.question].append(verdict.value)
        for (judge, question), each in values.items():
            if max(each) - min(each) > HALF:
                yield f"the panel of {judge} is split on {question!r:.80}"


def is_ranking(outcome: Outcome, judge: str) -> bool:
    return any(verdict.judge == judge and verdict.question == RANK for verdict in outcome.verdicts)


def _without_reasons(outcome: Outcome) -> Outcome:
    """The judges' reasons take most of an outcome's memory, and the queue does not need them."""
    verdicts = tuple(msgspec.structs.replace(verdict, reason="") for verdict in outcome.verdicts)
    return msgspec.structs.replace(outcome, verdicts=verdicts, timing={})
