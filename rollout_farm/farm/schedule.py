"""What to admit, what to commit and when a run is done. It has no Ray, sockets or clock inside."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from rollout_farm.config.config import Config
from rollout_farm.errors import RunError
from rollout_farm.farm.alarm import Alarm
from rollout_farm.farm.batcher import Batcher, Drop
from rollout_farm.farm.books import Books
from rollout_farm.farm.ledger import Ledger
from rollout_farm.farm.plan import Group, Mode
from rollout_farm.store.steps import StepPlan, oldest_version
from rollout_farm.trace.outcome import Outcome

_UNWRITTEN_STEPS = 4
_UNCOMMITTED_ATTEMPTS = 4096
_STEPS_OF_DROPS = 20
BYTES_PER_TOKEN = 9
"""About what a shard's columns of ids, logprobs and masks take."""


@dataclass(slots=True)
class Decisions:
    """To be committed."""

    plans: list[StepPlan] = field(default_factory=list)
    dropped: dict[str, Drop] = field(default_factory=dict)


class Schedule:
    def __init__(self, config: Config, mode: Mode, books: Books) -> None:
        self.ledger = Ledger(config.run.attempts, config.run.seed)
        self.upcoming: deque[Group] = deque()
        self.supply_ended = False
        self._config, self._books = config, books
        self._serve = config.serve if mode == "serve" else None
        self._batcher = (
            None if mode == "eval" else Batcher(config.shards, config.advantages, self._serve, len(books.steps))
        )
        self._alarm = Alarm(config.run)
        self._versions: dict[str, int] = {}
        """Of the open training groups: the version that each began under."""
        self._dropped: dict[str, Drop] = {}
        self._drops_in_a_row = 0

    @property
    def evaluating(self) -> bool:
        return len(self.ledger.open) > len(self._versions)

    @property
    def done(self) -> bool:
        if self._books.unwritten or self._dropped:
            return False
        if self._serve:
            return self._serve.steps is not None and len(self._books.steps) >= self._serve.steps
        return self._drained and not (self._batcher and self._batcher.waiting)

    @property
    def _drained(self) -> bool:
        return self.supply_ended and not self.upcoming and not self.ledger.open

    def holding_for(self) -> str | None:
        """Why no more groups may begin, if that is so."""
        books = self._books
        if len(books.unwritten) >= _UNWRITTEN_STEPS:
            return "shards to be written"
        if self.ledger.owed >= self._config.run.concurrency + _UNCOMMITTED_ATTEMPTS:
            return "results to be stored"
        if self._serve and self._batcher:
            unread = sum(step["tokens"] for step in books.steps[books.version :]) * BYTES_PER_TOKEN
            if unread > self._serve.max_unread_mb * 2**20 or not self._batcher.has_room(
                len(self._versions), books.version
            ):
                return f"the trainer's weights after version {books.version}"
        return None

    def admit(self, room: int, now: float) -> None:
        """Begin groups until `room` attempts are ready."""
        self.ledger.wake(now)
        while self.upcoming and len(self.ledger.ready) < room and not self.holding_for():
            group = self.upcoming.popleft()
            earlier = self._books.open_earlier.pop(group.id, {}).values()
            began = oldest_version(earlier)
            self._versions[group.id] = self._books.version if began is None else began
            self._whole(self.ledger.admit(group, earlier))

    def evaluate(self, groups: Iterable[Group]) -> None:
        """Held-out groups go before all else, as the next weights wait for them."""
        behind = len(self.ledger.ready)
        for group in groups:
            self._whole(self.ledger.admit(group, self._books.open_earlier.pop(group.id, {}).values()))
        self.ledger.ready.rotate(-behind)

    def settle(self, outcomes: Iterable[Outcome], now: float) -> list[Outcome]:
        """Take committed outcomes, and give those that are their rollout's last. Pass these on to `check`."""
        final = []
        for outcome in outcomes:
            self._books.attempted(outcome)
            last, group = self.ledger.settle(outcome, now)
            final += [outcome] if last else []
            self._whole(group)
        return final

    def check(self, final: Iterable[Outcome]) -> None:
        for outcome in final:
            self._alarm.observe(outcome)
        if self._drops_in_a_row >= max(_STEPS_OF_DROPS * self._config.shards.groups_per_step, 100):
            raise RunError(
                f"the last {self._drops_in_a_row} groups were all dropped, so there is nothing to train on; "
                "`spending` in summary.json says why"
            )

    def decide(self, now: float) -> Decisions:
        decisions = Decisions()
        while self._batcher and not (self._serve and len(self._books.steps) >= (self._serve.steps or float("inf"))):
            for group in self._batcher.expired():
                self._drop(group, "stale")
            if not (cut := self._batcher.cut(self._versions.values(), now, last=self._drained)):
                break
            plan, groups = cut
            decisions.plans.append(plan)
            self._books.planned(plan, groups)
            for group in groups:
                self._books.spending.closed(group, "trained")
        decisions.dropped, self._dropped = self._dropped, {}
        return decisions

    def _whole(self, group: list[Outcome] | None) -> None:
        if group is None:
            return
        self._books.whole(group)
        if self._versions.pop(group[0].identity.group_id, None) is not None and self._batcher:
            if drop := self._batcher.add(group):
                self._drop(group, drop)
            else:
                self._drops_in_a_row = 0

    def _drop(self, group: list[Outcome], reason: Drop) -> None:
        self._books.spending.closed(group, reason)
        # Outside `serve`, a group with too few scores stays open, so that the next command can complete it.
        if self._serve:
            self._dropped[group[0].identity.group_id] = reason
            self._drops_in_a_row += 1
