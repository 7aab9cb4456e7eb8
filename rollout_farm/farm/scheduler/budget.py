"""Keeps a run within its budget. It has no Ray, sockets or clock inside.

No rollout is cut short, as that would change its reward. Instead, only as many run at once as the rest of the budget
would pay for if each cost as much as the costliest so far. So a run ends about one rollout past its budget at most.
"""

from collections.abc import Iterable

from rollout_farm.config.budget import Budget
from rollout_farm.trace.outcome import Outcome, every_agent

_FIRST_GUESS = (200, 5_000_000)
"""Calls and tokens of one rollout, until one has ended."""


class BudgetMeter:
    def __init__(self, budget: Budget) -> None:
        self.spent = [0, 0]
        self._limits = (budget.calls, budget.tokens)
        self._highest_cost = [0, 0]

    def pay(self, outcome: Outcome) -> None:
        for at, cost in enumerate(_cost(outcome)):
            self.spent[at] += cost
            self._highest_cost[at] = max(self._highest_cost[at], cost)

    def room(self, under_way: int, unpaid: Iterable[Outcome] = ()) -> int | None:
        """How many more rollouts may start; None without a budget. `unpaid` have ended, but are not committed."""
        if not any(self._limits):
            return None
        costs, rooms = [_cost(outcome) for outcome in unpaid], []
        for at, limit in enumerate(self._limits):
            if limit is not None:
                left = limit - self.spent[at] - sum(cost[at] for cost in costs)
                highest = max([self._highest_cost[at], *(cost[at] for cost in costs)]) or _FIRST_GUESS[at]
                rooms.append(-(-left // highest) - under_way)
        return max(min(rooms), 0)


def _cost(outcome: Outcome) -> tuple[int, int]:
    receipts = [each.receipt for each in every_agent([outcome]) if each.receipt]
    return sum(r.calls for r in receipts), sum(r.input_tokens + r.output_tokens for r in receipts)
