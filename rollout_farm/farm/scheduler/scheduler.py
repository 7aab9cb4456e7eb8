"""What to admit, what to commit and when a run is done. It has no Ray, sockets or clock inside."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rollout_farm.config.config import Config
from rollout_farm.errors import RunError
from rollout_farm.farm.plan import Group, Mode
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.forecast import Forecast
from rollout_farm.farm.scheduler.groups import OpenGroups
from rollout_farm.farm.scheduler.steps import Drop, StepPlanner
from rollout_farm.store.steps import StepPlan, oldest_version
from rollout_farm.trace.outcome import Outcome

_UNWRITTEN_STEPS = 4
_UNCOMMITTED_ATTEMPTS = 4096
_STEPS_OF_DROPS = 20
_LOOK_AHEAD = 256
BYTES_PER_TOKEN = 9
"""About what a shard's columns of ids, logprobs and masks take."""


@dataclass(slots=True)
class Decisions:
    """To be committed."""

    plans: list[StepPlan] = field(default_factory=list)
    dropped: dict[str, Drop] = field(default_factory=dict)
    stragglers: list[str] = field(default_factory=list)
    """To be told: the tasks that the next step may now go without."""


class Schedule:
    def __init__(self, config: Config, mode: Mode, run_state: RunState) -> None:
        self.open_groups = OpenGroups(config.run.attempts, config.run.seed, config.ranked_tasksets)
        for outcome in run_state.graded.values():
            self.open_groups.witness(outcome)
        self.upcoming: deque[Group] = deque()
        self.supply_ended = False
        self._config, self._run_state = config, run_state
        self._serve = config.serve if mode == "serve" else None
        terms = config.shards, config.advantages, self._serve, config.serve.drop_equal_rewards
        self._planner = None if mode == "eval" else StepPlanner(*terms, len(run_state.steps))
        self._alarm = run_state.alarm
        self._unbatched: list[list[Outcome]] = []
        """Whole groups. One that a bug may have struck stays here, and others are begun that show whether it did."""
        self._forecast, self._sorted_after = Forecast(), 0
        self._training: dict[str, tuple[Group, int]] = {}
        """The open groups that are not held out, each with the version that it began under."""
        self._busy = 0
        self._dropped: dict[str, Drop] = {}
        self._drops_in_a_row = 0

    @property
    def evaluating(self) -> bool:
        return len(self.open_groups.open) > len(self._training)

    @property
    def done(self) -> bool:
        if self._run_state.unwritten or self._dropped or not self._ended or self._alarm.worried(at_end=True):
            return False
        return bool(self._serve) or not (self._unbatched or (self._planner and self._planner.waiting))

    @property
    def _ended(self) -> bool:
        """Whether no more groups will begin."""
        if self._serve:
            return self._serve.steps is not None and len(self._run_state.steps) >= self._serve.steps
        return self._drained

    @property
    def _drained(self) -> bool:
        return self.supply_ended and not self.upcoming and not self.open_groups.open

    def holding_for(self) -> str | None:
        """Why no more groups may begin, if that is so."""
        run_state = self._run_state
        if self._alarm.worried():
            return "the rollouts under way, as nearly all of the latest went wrong"
        if len(run_state.unwritten) >= _UNWRITTEN_STEPS:
            return "shards to be written"
        if self.open_groups.owed >= self._busy + _UNCOMMITTED_ATTEMPTS:
            return "results to be stored"
        if self._serve and self._planner:
            unread = sum(step["tokens"] for step in run_state.steps[run_state.version :]) * BYTES_PER_TOKEN
            if unread > self._serve.max_unread_mb * 2**20 or not self._planner.has_room(run_state.version):
                return f"the trainer's weights after version {run_state.version}"
        return None

    @property
    def wants(self) -> int:
        """How many groups to fetch from the supply, and pass to `expect`."""
        step = self._config.shards.groups_per_step
        # `serve` looks only a little ahead, so that the curriculum acts on recent rewards.
        least, count = (1, step) if self._serve else (_LOOK_AHEAD, -(-_LOOK_AHEAD // step) * step)
        return 0 if self.supply_ended or len(self.upcoming) >= least else count

    def expect(self, groups: Sequence[Group], last: bool) -> None:
        """The longest of each step's worth go first. Sorting more would change what the steps hold."""
        size = self._config.shards.groups_per_step if self._planner else 1
        for first in range(0, len(groups), size):
            self.upcoming += self._forecast.longest_first(groups[first : first + size])
        self.supply_ended = last

    def _sort_the_rest(self) -> None:
        """`eval` ends soonest if its last groups are short. But a budget might then leave out just those."""
        budget, observed = self._config.budget, self._forecast.observed
        if self.supply_ended and observed >= self._sorted_after and not (budget.calls or budget.tokens):
            self.upcoming = deque(self._forecast.longest_first(self.upcoming))
            self._sorted_after = observed + 1 + len(self.upcoming) // 16

    def admit(self, room: int, now: float, under_way: int = 0) -> None:
        """Begin groups until `room` attempts are ready."""
        self.open_groups.wake(now)
        self._busy = under_way + room
        if not self._planner:
            self._sort_the_rest()
        while self.upcoming and len(self.open_groups.ready) < room and not self.holding_for():
            group = self.upcoming.popleft()
            if self._serve and (group.taskset, group.task.id) in self._run_state.set_aside:
                continue
            earlier = self._run_state.open_earlier.pop(group.id, {}).values()
            began = oldest_version(earlier)
            version = self._run_state.version if began is None else began
            self._training[group.id] = group, version
            if self._planner:
                self._planner.open_versions[version] += 1
            self._whole(self.open_groups.admit(group, earlier))
        if self.open_groups.stalled and (self.holding_for() or (self.supply_ended and not self.upcoming)):
            self.open_groups.stop_waiting()

    def within_budget(self, room: int, under_way: int) -> int:
        """`under_way` counts all that has left the ledger and is not committed. Reviews finish what is paid for."""
        open_groups, run_state = self.open_groups, self._run_state
        if (allowed := run_state.meter.room(under_way, open_groups.held)) is None:
            return room
        if not (allowed or under_way):
            open_groups.stop_waiting()
        if reviews := [job for job in open_groups.ready if job.review]:
            for job in reviews:
                open_groups.ready.remove(job)
            open_groups.ready.extendleft(reviews)
        elif not (allowed or under_way or run_state.unwritten or self.done):
            run_state.budget_spent = True
        return min(room, allowed + len(reviews))

    def evaluate(self, groups: Iterable[Group]) -> None:
        """Held-out groups go before all else, as the next weights wait for them."""
        behind = len(self.open_groups.ready)
        for group in groups:
            self._whole(self.open_groups.admit(group, self._run_state.open_earlier.pop(group.id, {}).values()))
        self.open_groups.ready.rotate(-behind)

    def settle(self, outcomes: Iterable[Outcome], now: float) -> list[Outcome]:
        """Take committed outcomes, and give those that are their rollout's last. Pass these on to `check`."""
        final = []
        for outcome in outcomes:
            self._run_state.attempted(outcome)
            last, group = self.open_groups.settle(outcome, now)
            final += [outcome] if last else []
            self._whole(group)
        return final

    def check(self, final: Iterable[Outcome]) -> None:
        for outcome in final:
            self._alarm.observe(outcome)
        if self._alarm.worried(self._ended):
            under_way = {(state.group.taskset, state.group.harness) for state in self.open_groups.open.values()}
            self._alarm.ring(under_way, self._ended)
        if self._drops_in_a_row >= max(_STEPS_OF_DROPS * self._config.shards.groups_per_step, 100):
            raise RunError(
                f"the last {self._drops_in_a_row} groups were all dropped, so there is nothing to train on; "
                "`spending` in summary.json says why"
            )

    def decide(self, now: float) -> Decisions:
        decisions = Decisions()
        if self._planner:
            self._batch(self._planner)
        while self._planner and not (self._serve and len(self._run_state.steps) >= (self._serve.steps or float("inf"))):
            for group in self._planner.expired():
                self._drop(group, "stale")
            if not (cut := self._planner.cut(now, last=self._drained)):
                break
            plan, groups = cut
            decisions.plans.append(plan)
            self._run_state.planned(plan, groups)
            for group in groups:
                self._run_state.spending.closed(group, "trained")
        if self._planner and self._planner.watch(self._run_state.version, now):
            decisions.stragglers = [group.task.id for group, _ in self._training.values()]
        decisions.dropped, self._dropped = self._dropped, {}
        return decisions

    def _whole(self, group: list[Outcome] | None) -> None:
        if group is None:
            return
        self._run_state.whole(group)
        for outcome in group if self._serve else ():
            if outcome.blame and outcome.blame.on == "task":
                self._run_state.set_aside[outcome.identity.taskset, outcome.identity.task_id] = outcome.blame.evidence
        if not (training := self._training.pop(group[0].identity.group_id, None)):
            return
        self._forecast.observe(training[0], group)
        if self._planner:
            self._planner.open_versions -= Counter([training[1]])
            self._unbatched.append(group)

    def _batch(self, planner: StepPlanner) -> None:
        whole, self._unbatched = self._unbatched, []
        for group in whole:
            if self._alarm.suspects(group) and (self._alarm.worried(at_end=True) or not self._drained):
                self._unbatched.append(group)
            elif drop := planner.add(group):
                self._drop(group, drop)
            else:
                self._drops_in_a_row = 0

    def _drop(self, group: list[Outcome], reason: Drop) -> None:
        self._run_state.spending.closed(group, reason)
        # Outside `serve`, a group that lacks scores stays open, so that the next command can complete it.
        if self._serve or (reason == "equal_rewards" and all(outcome.status != "failed" for outcome in group)):
            self._dropped[group[0].identity.group_id] = reason
        self._drops_in_a_row += bool(self._serve)
