"""Counts what a run spends, and keeps it within its budget. It has no Ray, sockets or clock inside.

No rollout is cut short, as that would change its reward. Instead, only as many run at once as the rest of the budget
would pay for if each cost as much as the costliest so far. So a run ends about one rollout past its budget at most.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import asdict

from rollout_farm.config.budget import Budget
from rollout_farm.config.prices import PriceList, no_price
from rollout_farm.errors import ConfigError
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.outcome import Outcome, Receipt, every_agent


class Cost(NamedTuple):
    calls: int = 0
    tokens: int = 0
    dollars: float = 0.0


_FIRST_CALLS, _FIRST_TOKENS = 200, Usage(4_900_000, 100_000)
"""What one rollout is taken to cost, until one has ended."""
_DECIMALS = 9
"""Dollars are rounded to this many decimals, which hides the noise of adding floats."""


class BudgetMeter:
    def __init__(self, budget: Budget, price_list: PriceList) -> None:
        self._limits = budget.limits
        self._names, self._prices = price_list.names, price_list.prices
        self._calls = self._tokens = 0
        self._usage: defaultdict[tuple[str, str, str | None], Usage] = defaultdict(Usage)
        """By taskset, harness and the model's name, which format 1 did not record."""
        self._highest_cost = Cost()
        dearest = max((price.dollars(_FIRST_TOKENS) for price in self._prices.values()), default=0)
        self._first_guess = Cost(_FIRST_CALLS, _FIRST_TOKENS.input_tokens + _FIRST_TOKENS.output_tokens, dearest)
        self._prepaid: set[str] = set()
        """The traces of interrupted attempts. One that awaited its ranking is committed later."""

    @property
    def spent(self) -> Cost:
        dollars = math.fsum(self._dollars(model, usage) or 0 for (_, _, model), usage in self._usage.items())
        return Cost(self._calls, self._tokens, round(dollars, _DECIMALS))

    def pay(self, outcome: Outcome) -> None:
        self._charge(outcome)
        whole = self._cost(_receipts(every_agent([outcome])), with_replayed=True)
        self._highest_cost = Cost._make(map(max, self._highest_cost, whole))

    def pay_interrupted(self, outcome: Outcome) -> None:
        """It says nothing of what a whole rollout costs."""
        self._charge(outcome)
        self._prepaid.add(outcome.identity.trace_id)

    def room(self, under_way: int, unpaid: Iterable[Outcome] = ()) -> int | None:
        """How many more rollouts may start; None without a budget. `unpaid` have ended, but are not committed."""
        if not any(self._limits):
            return None
        # Only a call that an environment made with a client of its own can get this far without a price.
        for _, _, model in self._usage if self._limits[-1] else ():
            if model is not None and model not in self._prices:
                raise ConfigError(no_price(model))
        costs, rooms = [self._cost(self._due(outcome)) for outcome in unpaid], []
        for at, (limit, spent) in enumerate(zip(self._limits, self.spent, strict=True)):
            highest = max(cost[at] for cost in (self._highest_cost, *costs)) or self._first_guess[at]
            if limit is not None and highest:
                left = limit - spent - sum(cost[at] for cost in costs)
                rooms.append(math.ceil(round(left / highest, _DECIMALS)) - under_way)
        return max(min(rooms), 0) if rooms else None

    def as_dict(self) -> dict[str, Any]:
        """The summary's `spent`, which has dollars if the config has prices, and its `spent_on`."""
        rows = [
            {"taskset": taskset, "harness": harness, "model": model, **asdict(usage)}
            | {"dollars": self._dollars(model, usage)}
            for (taskset, harness, model), usage in sorted(self._usage.items(), key=lambda item: str(item[0]))
        ]
        spent = {key: value for key, value in self.spent._asdict().items() if key != "dollars" or self._prices}
        return {"spent": spent, "spent_on": rows}

    def catch_up(self, summary: Mapping[str, Any]) -> None:
        """Take the sums of an earlier `as_dict`, if they are ahead of these."""
        if (spent := summary.get("spent")) and spent["calls"] > self._calls:
            self._calls, self._tokens = spent["calls"], spent["tokens"]
            for row in summary.get("spent_on", ()):
                usage = Usage(*(row[name] for name in Usage.__struct_fields__))
                self._usage[row["taskset"], row["harness"], row["model"]] = usage

    def _charge(self, outcome: Outcome) -> None:
        for receipt in self._due(outcome):
            calls, tokens, _ = self._cost([receipt])
            self._calls, self._tokens = self._calls + calls, self._tokens + tokens
            if tokens:
                usage = receipt.paid or Usage(receipt.input_tokens, receipt.output_tokens)
                self._usage[outcome.identity.taskset, outcome.identity.harness, self._model(receipt)] += usage

    def _due(self, outcome: Outcome) -> list[Receipt]:
        return _receipts(each for each in every_agent([outcome]) if each.identity.trace_id not in self._prepaid)

    def _cost(self, receipts: Iterable[Receipt], with_replayed: bool = False) -> Cost:
        calls, tokens, dollars = Cost()
        for receipt in receipts:
            whole = receipt.input_tokens + receipt.output_tokens
            own = whole - (receipt.replayed_tokens or 0)
            calls += receipt.calls - (0 if with_replayed else receipt.replayed_calls or 0)
            tokens += whole if with_replayed else own
            if receipt.paid and own and (paid := self._dollars(self._model(receipt), receipt.paid)):
                dollars += paid * whole / own if with_replayed else paid
        return Cost(calls, tokens, dollars)

    def _model(self, receipt: Receipt) -> str | None:
        return receipt.model and self._names.get(receipt.model, receipt.model)

    def _dollars(self, model: str | None, usage: Usage) -> float | None:
        return round(price.dollars(usage), _DECIMALS) if (price := self._prices.get(model or "")) else None


def _receipts(agents: Iterable[Outcome]) -> list[Receipt]:
    return [each.receipt for each in agents if each.receipt]
