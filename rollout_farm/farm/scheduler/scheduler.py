"""What to admit, what to commit and when a run is done. It has no Ray, sockets or clock inside."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from rollout_farm.config.config import Config
from rollout_farm.config.tree import Tree
from rollout_farm.farm.plan import Group, Mode
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.forecast import Forecast
from rollout_farm.farm.scheduler.groups import OpenGroups
from rollout_farm.farm.scheduler.jobs import Job, ReviewJob
from rollout_farm.farm.scheduler.policy import policy_for
from rollout_farm.farm.scheduler.steps import StepPlanner
from rollout_farm.farm.task_source import TaskSource
from rollout_farm.store.events import Drop
from rollout_farm.store.steps import StepPlan, oldest_version
from rollout_farm.trace.outcome import Outcome

_UNWRITTEN_STEPS = 4
_UNCOMMITTED_ATTEMPTS = 4096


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
            self.open_groups.note_graded(outcome)
        self._upcoming: deque[Group] = deque()
        self.look_ahead = 0
        """How many groups to draw earlier than the policy would, so that their images can be pulled."""
        self._source_ended = self._source_idle = False
        self._config, self._run_state = config, run_state
        self.policy = policy_for(config, mode, run_state)
        self._planner = self.policy.planner
        self._alarm = run_state.alarm
        self._unplanned: list[list[Outcome]] = []
        """Whole groups. One that a bug may have struck stays here, and others are begun that show whether it did."""
        self.decision_due = False
        """Whether a group has become whole since `decide`, as one does on admission if it is committed already."""
        self._forecast, self._sorted_after = Forecast(), 0
        self._training: dict[str, tuple[Group, int]] = {}
        """The open groups that are not held out, each with the version that it began under."""
        self._busy = 0
        self._dropped: dict[str, Drop] = {}

    @property
    def upcoming(self) -> Iterable[Group]:
        """In the order in which they will begin."""
        return self._upcoming

    @property
    def evaluating(self) -> bool:
        return len(self.open_groups.open) > len(self._training)

    @property
    def done(self) -> bool:
        if self._run_state.draining:  # The groups that wait for a step stay for the next command.
            return not (self.open_groups.open or self.decision_due or self._run_state.unwritten) or self._finished
        return self._finished

    @property
    def _finished(self) -> bool:
        if self._run_state.unwritten or self._dropped or not self._ended or self._alarm.triggered(at_end=True):
            return False
        return not (self.policy.wants_steps and (self._unplanned or (self._planner and self._planner.waiting)))

    @property
    def drained(self) -> bool:
        """Whether every group of the task source is whole."""
        return self._source_ended and not self._upcoming and not self.open_groups.open

    @property
    def expects_steps(self) -> bool:
        return bool(self._planner and (self.open_groups.open or self._run_state.unwritten))

    @property
    def _none_to_begin(self) -> bool:
        """Whether waiting for further groups is useless. A trainer may ask for more only once it has its step."""
        return not self._upcoming and (self._source_ended or self._source_idle)

    @property
    def _seen_all(self) -> bool:
        return self._none_to_begin and not self.open_groups.open

    @property
    def _ended(self) -> bool:
        return self.policy.ended(self.drained)

    def nothing_left(self, groups: Iterator[Group]) -> bool:
        """Whether earlier commands have done all. It reads `groups` only up to the first that needs work."""
        if self.policy.has_trainer:
            return False
        while not (self.open_groups.ready or self._source_ended or self._upcoming):
            self._upcoming += islice(groups, 1)
            self._source_ended = not self._upcoming
            self._admit(1, 0, 0)
        return self.done

    def holding_for(self) -> str | None:
        """Why no more groups may begin, if that is so."""
        if self._alarm.triggered():
            return "the rollouts under way, as nearly all of the latest went wrong"
        if len(self._run_state.unwritten) >= _UNWRITTEN_STEPS:
            return "shards to be written"
        if self.open_groups.owed >= self._busy + _UNCOMMITTED_ATTEMPTS:
            return "results to be stored"
        return self.policy.holding_for()

    def waiting_for(self) -> str | None:
        """Why nothing is under way."""
        return self.holding_for() or self.policy.idle_for()

    async def next_jobs(self, source: TaskSource, room: int, now: float, under_way: int, uncommitted: int) -> list[Job]:
        """Up to `room` jobs to start. `uncommitted` counts all that were handed out, and are not committed or held."""
        self._admit(room, now, under_way)
        while not self._source_ended and (count := self._to_fetch()):
            self._add_upcoming(groups := await source.take(count))
            self._source_ended, self._source_idle = source.ended, not groups
            self._admit(room, now, under_way)
            if not groups:
                break
        ready, room = self.open_groups.ready, self._within_budget(room, uncommitted)
        return [ready.popleft() for _ in range(min(room, len(ready)))]

    def _to_fetch(self) -> int:
        return self.policy.to_fetch(max(len(self._upcoming) - self.look_ahead, 0))

    def _add_upcoming(self, groups: Sequence[Group]) -> None:
        """The longest of each step's worth go first. Sorting more would change what the steps hold."""
        if self._planner:
            self._planner.expect(groups)
        size = self._planner.size if self._planner else 1
        for first in range(0, len(groups), size):
            self._upcoming += self._forecast.longest_first(groups[first : first + size])

    def _sort_the_rest(self) -> None:
        """`eval` ends soonest if its last groups are short. But a budget might then leave out just those."""
        observed = self._forecast.observed
        if self._source_ended and observed >= self._sorted_after and not any(self._config.budget.limits):
            self._upcoming = deque(self._forecast.longest_first(self._upcoming))
            self._sorted_after = observed + 1 + len(self._upcoming) // 16

    def _admit(self, room: int, now: float, under_way: int) -> None:
        """Begin groups until `room` attempts are ready."""
        self.open_groups.wake(now)
        self._busy = under_way + room
        if not self._planner:
            self._sort_the_rest()
        while self._upcoming and len(self.open_groups.ready) < room and not self.holding_for():
            group = self._upcoming.popleft()
            if self.policy.skips(group):
                continue
            self._alarm.allow_for(group.size)
            earlier = self.policy.resumed(group, self._run_state.open_earlier.pop(group.id, {}).values())
            began = oldest_version(earlier)
            version = self.policy.sampling_version(self._run_state.version) if began is None else began
            self._training[group.id] = group, version
            if self._planner:
                self._planner.open_versions[version] += 1
            self._on_whole(self.open_groups.admit(group, earlier, self._tree_of(group)))
        if self.open_groups.stalled and (self.holding_for() or self._none_to_begin):
            self.open_groups.stop_waiting()

    def _tree_of(self, group: Group) -> Tree | None:
        """Only a training group branches: the rollouts of an evaluation must be independent."""
        config = group.revision.config if group.revision else self._config
        return config.of(group.taskset).tree if self._planner else None

    def _within_budget(self, room: int, under_way: int) -> int:
        """Reviews may always start, as they finish what has been paid for."""
        open_groups, run_state = self.open_groups, self._run_state
        if (allowed := run_state.meter.room(under_way, open_groups.held)) is None:
            return room
        if not (allowed or under_way):
            open_groups.stop_waiting()
        if reviews := [job for job in open_groups.ready if isinstance(job, ReviewJob)]:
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
            self._on_whole(self.open_groups.admit(group, self._run_state.open_earlier.pop(group.id, {}).values()))
        self.open_groups.ready.rotate(-behind)

    def settle(self, outcomes: Iterable[Outcome], now: float) -> list[Outcome]:
        """Take committed outcomes, and give the last of each rollout that ran now. Pass these on to `check`."""
        final = []
        for outcome in outcomes:
            self._run_state.count_attempt(outcome)
            ran_now = not self.open_groups.open[outcome.identity.group_id].group.stored
            last, group = self.open_groups.settle(outcome, now)
            final += [outcome] if last and ran_now else []
            self._on_whole(group)
        return final

    def skip(self, group_id: str) -> None:
        """Leave a stored group for the next command."""
        self.open_groups.skip(group_id)
        self._close(group_id)

    def check(self, final: Iterable[Outcome]) -> None:
        for outcome in final:
            self._alarm.observe(outcome)
        if self._alarm.triggered(at_end := self._ended or self._seen_all):
            under_way = {(state.group.taskset, state.group.harness) for state in self.open_groups.open.values()}
            self._alarm.raise_if_confirmed(under_way, at_end)
        self.policy.check()

    def decide(self, now: float) -> Decisions:
        decisions, self.decision_due = Decisions(), False
        if self._planner:
            self._offer_to_planner(self._planner)
        while self._planner and self.policy.wants_steps:
            for group in self._planner.expired():
                self._drop(group, "stale")
            if not (cut := self._planner.cut(now, last=self.drained)):
                break
            plan, groups = cut
            decisions.plans.append(plan)
            self._run_state.planned(plan, groups)
            for group in groups:
                self._run_state.spending.closed(group, "trained")
        if self._planner and self._planner.allow_spares(self._run_state.version, now):
            decisions.stragglers = [group.task.id for group, _ in self._training.values()]
        decisions.dropped, self._dropped = self._dropped, {}
        return decisions

    def _on_whole(self, outcomes: list[Outcome] | None) -> None:
        if outcomes is None:
            return
        self._run_state.count_group(outcomes)
        self.policy.observe(outcomes)
        if group := self._close(outcomes[0].identity.group_id):
            self._forecast.observe(group, outcomes)
            if group.dropped:
                self._run_state.spending.closed(outcomes, group.dropped)
                self._dropped[group.id], self.decision_due = group.dropped, True
            elif self._planner and group.trains:
                self._unplanned.append(outcomes)
                self.decision_due = True

    def _close(self, group_id: str) -> Group | None:
        """Gives the group, unless it is held out."""
        if not (training := self._training.pop(group_id, None)):
            return None
        if self._planner:
            self._planner.open_versions -= Counter([training[1]])
        return training[0]

    def _offer_to_planner(self, planner: StepPlanner) -> None:
        whole, self._unplanned = self._unplanned, []
        for group in whole:
            if self._alarm.suspects(group) and (self._alarm.triggered(at_end=True) or not self._seen_all):
                self._unplanned.append(group)
            elif drop := planner.add(group):
                self._drop(group, drop)
            else:
                self.policy.accepted()

    def _drop(self, group: list[Outcome], reason: Drop) -> None:
        self._run_state.spending.closed(group, reason)
        if self.policy.dropped(group, reason):
            self._dropped[group[0].identity.group_id] = reason
