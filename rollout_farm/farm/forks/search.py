"""What the endings from a turn say of it, and the search by halves for the turn at which a rollout was lost."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollout_farm.trace.outcome import Outcome


@dataclass(frozen=True, slots=True)
class TurnValue:
    turn: int
    scored: int
    failed: int
    passed: int
    value: float | None
    """The mean reward of the scored endings."""

    @classmethod
    def of(cls, turn: int, endings: Sequence[Outcome], pass_reward: float) -> "TurnValue":
        scored = [(each.reward, each.flagged) for each in endings if each.reward is not None]
        passed = sum(reward >= pass_reward and not flagged for reward, flagged in scored)
        value = statistics.mean(reward for reward, _ in scored) if scored else None
        return cls(turn, len(scored), sum(each.status == "failed" for each in endings), passed, value)


@dataclass(frozen=True, slots=True)
class Search:
    """A rollout is lost at the first turn after which no ending passes."""

    next_turn: int | None = None
    """The turn to measure next, or None if the search is over."""
    lost_at: int | None = None
    """None too if no ending passes even from the start, or if a turn on the way has no scored ending."""

    @classmethod
    def after(cls, values: Mapping[int, TurnValue], turns: int) -> "Search":
        """For a rollout of so many turns that did not pass. Turn 0 costs most, so it is measured only if need be."""
        winnable, lost = 0, turns
        while True:
            turn = (winnable + lost) // 2
            if (known := values.get(turn)) is None:
                return cls(next_turn=turn)
            if not known.scored or (turn == 0 and not known.passed):
                return cls()
            winnable, lost = (turn, lost) if known.passed else (winnable, turn)
            if lost - winnable == 1 and winnable in values:
                return cls(lost_at=lost) if values[winnable].passed else cls()
