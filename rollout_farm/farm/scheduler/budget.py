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
        self._prepaid: set[str] = set()
        """The traces of interrupted attempts. One that awaited its ranking is committed later."""

    def pay(self, outcome: Outcome) -> None:
        for at, (cost, whole) in enumerate(zip(self._due(outcome), _cost(every_agent([outcome])), strict=True)):
            self.spent[at] += cost
            self._highest_cost[at] = max(self._highest_cost[at], whole)

    def pay_interrupted(self, outcome: Outcome) -> None:
        """It says nothing of what a whole rollout costs."""
        self.spent = [spent + cost for spent, cost in zip(self.spent, self._due(outcome), strict=True)]
        self._prepaid.add(outcome.identity.trace_id)

    def _due(self, outcome: Outcome) -> tuple[int, int]:
        agents = [each for each in every_agent([outcome]) if each.identity.trace_id not in self._prepaid]
        calls, tokens = _cost(agents)
        for receipt in (each.receipt for each in agents if each.receipt):
            calls, tokens = calls - (receipt.replayed_calls or 0), tokens - (receipt.replayed_tokens or 0)
        return calls, tokens

    def room(self, under_way: int, unpaid: Iterable[Outcome] = ()) -> int | None:
        """How many more rollouts may start; None without a budget. `unpaid` have ended, but are not committed."""
        if not any(self._limits):
            return None
        costs, rooms = [self._due(outcome) for outcome in unpaid], []
        for at, limit in enumerate(self._limits):
            if limit is not None:
                left = limit - self.spent[at] - sum(cost[at] for cost in costs)
                highest = max([self._highest_cost[at], *(cost[at] for cost in costs)]) or _FIRST_GUESS[at]
                rooms.append(-(-left // highest) - under_way)
        return max(min(rooms), 0)


def _cost(agents: Iterable[Outcome]) -> tuple[int, int]:
    receipts = [each.receipt for each in agents if each.receipt]
    return sum(r.calls for r in receipts), sum(r.input_tokens + r.output_tokens for r in receipts)
