"""All that a run knows of its own past. A resumed run rebuilds it by reading the same commits again."""

import asyncio
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import xxhash
from msgspec.structs import replace

from rollout_farm.config.config import Config
from rollout_farm.config.revisions import Revision, Revisions
from rollout_farm.farm.plan import Mode, has_new_task, requested_step, split_group_id
from rollout_farm.farm.report.spending import Fate, Spending
from rollout_farm.farm.report.summary import Results, Tally
from rollout_farm.farm.scheduler.alarm import Alarm, symptoms
from rollout_farm.farm.scheduler.budget import BudgetMeter
from rollout_farm.scoring.blame import is_graded
from rollout_farm.store.checkpoints import ScoreReader
from rollout_farm.store.commits import Commit, Journal, Outline, PlanFile, read_plan, summary_of
from rollout_farm.store.events import Drop, GroupsDropped, Interrupted, RanUnder, RolledBack, RunAgain, TakenUp
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import SLIM_COLUMNS, read_outcomes
from rollout_farm.store.state import JournalState
from rollout_farm.store.steps import StepPlan, step_summary
from rollout_farm.tasksets.task import Refused
from rollout_farm.trace.outcome import Outcome, every_agent

if TYPE_CHECKING:
    from rollout_farm.farm.proxy_host import Engines


class RunState(JournalState):
    """The state of the journal, and the sums and open groups that the driver keeps of its scores."""

    def __init__(self, config: Config, mode: Mode) -> None:
        super().__init__()
        self._mode, self._config, self._run = mode, config, config.run
        self.revisions = Revisions(config)
        """The settings of each step."""
        self.draining = self.interrupted = False
        self.engines: Engines = {}
        """How to call the replicas that serve now. It is never stored."""
        self.rollback: int | None = None
        """The offer to roll back to. The driver then stops, and the run is taken up again from its journal."""
        self._curriculum = mode == "serve" and config.serve.curriculum
        self.held_out_labels = {taskset.label for taskset in config.held_out}
        self.tally = Tally(config.run.pass_reward, config.largest_group)
        self.spending = Spending()
        self.alarm = Alarm(config.run)
        self.set_aside: dict[tuple[str, str], str] = {}
        """By taskset and task: why `serve` draws it no more in this command."""
        self.refused: set[tuple[str, str]] = set()
        """By taskset and task: those that are not run at all."""
        self.graded: dict[tuple[str, str], Outcome] = {}
        """The latest graded rollout of each taskset and harness."""
        self.meter = BudgetMeter(config.budget, config.price_list)
        self.budget_spent = False
        self.unpaid: set[str] = set()
        """Traces whose commit somebody awaits. Each leaves as it is counted."""
        self.interrupted_rollouts: dict[str, tuple[Outcome, str]] = {}
        """By rollout: the lost attempt to go on from, and the digest of its settings."""
        self.taken_up: Counter[str] = Counter()
        self.failed_attempts: Counter[str] = Counter()
        """By component. The tally knows of a failure only once its retries and its group have ended."""
        self.latest_failures: deque[dict[str, Any]] = deque(maxlen=5)
        self.held_out: defaultdict[tuple[int, str], Results] = defaultdict(Results)
        """By version and taskset."""
        self.steps: list[dict[str, Any]] = []
        self.unwritten: dict[int, StepPlan] = {}
        self.equal_streaks: Counter[str] = Counter()
        """For the curriculum: how many of a task's latest groups had equal rewards."""
        self.answering = asyncio.Lock()
        """Held from the check of what a trainer asks until the commit of the answer."""

        # Only a resumed run has these, and the first two shrink as it goes.
        self.closed_earlier: set[str] = set()
        self.open_earlier: dict[str, dict[str, Outcome]] = {}
        self.baselines: dict[str, float] = {}
        self.task_digests: dict[tuple[str, str], str] = {}
        self.abandoned: set[str] = set()
        """The groups that a rollback, or a restart with other settings, has put out of use."""
        self._ran_under: dict[str, str] = {}
        """For the open ones: the digest of their settings."""
        self._evaluated: defaultdict[int, list[str]] = defaultdict(list)
        """The held-out groups of each version."""
        self._rolled_back: set[str] = set()
        """Abandoned, but not yet dropped in a commit."""

    def replay(self, folder: RunFolder, journal: Journal) -> None:
        """Fold the commits. If a likely bug struck rollouts that are in no step, commit a `RunAgain` for them."""
        scores, plans = ScoreReader(folder, SLIM_COLUMNS), dict[int, PlanFile]()
        for commit in journal.outlines():
            for file in commit.score_files:
                self._replay_outcomes(scores.outcomes(file))
            for event in commit.events:
                if isinstance(event, RunAgain):
                    self.alarm.start_over(())
                    self._mark_to_run_again(set(event.trace_ids))
                elif isinstance(event, GroupsDropped):
                    for id, reason in event.reasons.items():
                        self._close_earlier(id, reason)
                        self._rolled_back.discard(id)
                elif isinstance(event, RanUnder):
                    self._ran_under |= {id: each for id, each in event.digests.items() if id in self.open_earlier}
                elif isinstance(event, Interrupted):
                    self.count_interrupted(read_outcomes(folder, event.file), event.settings)
                elif isinstance(event, RolledBack):
                    abandoned = [plans.pop(step) for step in list(plans) if step >= event.step]
                    self._abandon(event.step, (id for each in abandoned for id in summary_of(folder, each).group_ids))
                    self.baselines = summary_of(folder, plans[max(plans)]).baselines if plans else {}
            for planned in commit.planned:
                plans[planned.step], plan = planned, summary_of(folder, planned)
                self.baselines = plan.baselines
                self.steps.append(step_summary(plan, [self._close_earlier(id, "trained") for id in plan.group_ids]))
            self.committed(commit)
        self.unwritten = {step: read_plan(folder, plan) for step, plan in plans.items() if step not in self.ranks}
        if again := tuple(outcome.identity.trace_id for outcome in self.alarm.start_over(self._scored_earlier())):
            self.committed(journal.append(events=[RunAgain(again)]))
            self._mark_to_run_again(set(again))
        self._close_finished(list(self.open_earlier))
        self.alarm.failed_earlier = {
            id for id, group in self.open_earlier.items() if any(each.status == "failed" for each in group.values())
        }

    def drop_outdated(self, edited: bool) -> GroupsDropped:
        """After `replay`: the groups that a rollback abandoned, and the open ones that cannot end as they began."""
        reasons: dict[str, Drop] = dict.fromkeys(sorted(self._rolled_back), "rolled_back")
        for id, group in list(self.open_earlier.items()):
            taskset, step = next(iter(group.values())).identity.taskset, requested_step(id)
            digest = self.revisions.at(self.next_step if step is None else step).digest(taskset)
            # An earlier release recorded no settings.
            is_same = self._ran_under[id] == digest if id in self._ran_under else not edited
            if not is_same and taskset not in self.held_out_labels:
                reasons[id] = "changed"
                self._close_earlier(id, "changed")
        return GroupsDropped(reasons)

    def refuse(self, taskset: str, refused: Refused) -> None:
        if (taskset, refused.id) not in self.refused:
            self.refused.add((taskset, refused.id))
            self.tally.set_aside.refuse(taskset, refused.id, refused.cause)

    def count_interrupted(self, lost: Iterable[Outcome], settings: str) -> None:
        for outcome in lost:
            self.meter.pay_interrupted(outcome)
            self.unpaid.discard((who := outcome.identity).trace_id)
            if who.agent == "main" or who.rollout_id not in self.interrupted_rollouts:
                self.interrupted_rollouts[who.rollout_id] = outcome, settings

    def count_attempt(self, outcome: Outcome) -> None:
        self.meter.pay(outcome)
        if self.unpaid:
            self.unpaid -= {each.identity.trace_id for each in every_agent([outcome]) if each.receipt}
        if outcome.receipt:
            self.interrupted_rollouts.pop(outcome.identity.rollout_id, None)
        if is_graded(outcome):
            self.graded[outcome.identity.taskset, outcome.identity.harness] = outcome
        if outcome.status == "failed":
            self.spending.failed(outcome)
            identity, component = outcome.identity, outcome.component or "worker"
            self.failed_attempts[component] += 1
            which = {"taskset": identity.taskset, "task_id": identity.task_id, "attempt": identity.attempt}
            self.latest_failures.append(which | {"component": component, "error": (outcome.error or "")[:300]})

    def count_group(self, group: Sequence[Outcome]) -> None:
        identity = group[0].identity
        if identity.taskset in self.held_out_labels:
            results = self.held_out[split_group_id(identity.group_id)[1], identity.taskset]
            results.planned += len(group)
            results.add(group, self._run.pass_reward, len(group))
            self.tally.mishaps.add(group)
            self.tally.set_aside.add(group)
            self.spending.closed(group, "held_out")
            return
        if self._mode == "serve":
            self.tally.plan(identity.taskset, identity.harness, len(group))
        self.tally.add(group, self.revision.config.of(identity.taskset).run.group_size)
        if self._curriculum:
            pair, rewards = split_group_id(identity.group_id)[0], {outcome.reward for outcome in group} - {None}
            self.equal_streaks[pair] = 0 if len(rewards) > 1 else self.equal_streaks[pair] + len(rewards)

    def planned(self, plan: StepPlan, groups: Sequence[Sequence[Outcome]]) -> None:
        self.unwritten[plan.step], self.planned_ranks[plan.step] = plan, plan.ranks
        self.steps.append(step_summary(plan, groups))

    def committed(self, commit: Commit | Outline) -> None:
        super().committed(commit)
        for step in commit.steps:
            self.unwritten.pop(step, None)
        for event in commit.events:
            if isinstance(event, TakenUp):
                self.taken_up.update(event.counts)
            elif isinstance(event, RolledBack):
                self.interrupted_rollouts.clear()

    @property
    def steps_written(self) -> int:
        return min(self.unwritten, default=self.next_step)

    @property
    def next_step(self) -> int:
        """The first that has no plan."""
        return self.first_step + len(self.steps)

    @property
    def revision(self) -> Revision:
        """The settings of the next step."""
        return self.revisions.at(self.next_step)

    def steps_from(self, step: int) -> list[dict[str, Any]]:
        return self.steps[max(step - self.first_step, 0) :]

    def unused_id(self, group_id: str) -> str:
        """For a group that must run even if an earlier one of its id was abandoned."""
        while group_id in self.abandoned:
            group_id = re.sub(r"^\w+", lambda head: xxhash.xxh3_64_hexdigest(head[0].encode()), group_id)
        return group_id

    def summary(self) -> dict[str, Any]:
        summary = self.tally.as_dict() | self.meter.as_dict() | {"budget_spent": self.budget_spent}
        afresh = {cause: count for cause, count in sorted(self.taken_up.items()) if cause != "resumed"}
        summary |= {"resumed": self.taken_up["resumed"], "started_afresh": afresh}
        if self._mode != "eval":
            summary |= {
                "steps": self.steps[: self.steps_written - self.first_step],
                "spending": self.spending.as_rows(),
            }
        if self._mode == "serve":
            summary["version"] = self.version
            summary["held_out"] = [
                {"version": version, "taskset": taskset, **results.as_dict(), **self.tally.set_aside.counts(taskset)}
                for (version, taskset), results in sorted(self.held_out.items())
            ]
        return summary

    def _replay_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Those of one file together, since a ranked group that ran again replaces all of its earlier scores."""
        for outcome in outcomes:
            identity = outcome.identity
            self.count_attempt(outcome)
            if not has_new_task(identity.group_id):
                self.task_digests[identity.taskset, identity.task_id] = identity.task_digest
            self.open_earlier.setdefault(identity.group_id, {})[identity.rollout_id] = outcome
            if outcome.status != "failed":
                self.alarm.observe(outcome)
        ids = dict.fromkeys(outcome.identity.group_id for outcome in outcomes)
        self._close_finished(id for id in ids if not any(map(symptoms, self.open_earlier[id].values())))

    def _close_finished(self, ids: Iterable[str]) -> None:
        """A group that no step will take is closed once none of it can be run again."""
        for id in ids:
            members = list(self.open_earlier[id].values())
            held_out = members[0].identity.taskset in self.held_out_labels
            done = sum(member.status != "failed" for member in members)
            size = 1 if held_out else self._config.of(members[0].identity.taskset).run.group_size
            if (held_out or self._mode == "eval") and done == size:
                self._close_earlier(id, None)
                if held_out and self._mode == "serve":
                    self._evaluated[split_group_id(id)[1]].append(id)

    def _abandon(self, step: int, in_steps: Iterable[str]) -> None:
        ids = {*in_steps, *self.open_earlier}
        for id in list(self.open_earlier):
            self._close_earlier(id, "rolled_back")
        for version in [each for each in self._evaluated if each >= step]:
            ids.update(self._evaluated.pop(version))
        for key in [key for key in self.held_out if key[0] >= step]:
            del self.held_out[key]
        self.steps = [each for each in self.steps if each["step"] < step]
        self.abandoned |= ids
        self._rolled_back |= ids

    def _scored_earlier(self) -> list[Outcome]:
        return [each for group in self.open_earlier.values() for each in group.values() if each.status != "failed"]

    def _mark_to_run_again(self, trace_ids: Collection[str]) -> None:
        for outcome in self._scored_earlier():
            if (identity := outcome.identity).trace_id in trace_ids:
                error = "harness: it was struck by what looks like a bug, and is to run again"
                failed = replace(outcome, status="failed", reward=None, error=error, component="harness")
                self.open_earlier[identity.group_id][identity.rollout_id] = failed
                self.spending.failed(failed)

    def _close_earlier(self, id: str, fate: Fate | None) -> list[Outcome]:
        self.closed_earlier.add(id)
        self._ran_under.pop(id, None)
        if fate == "changed":
            self.abandoned.add(id)
        group = list(self.open_earlier.pop(id, {}).values())
        if group:
            self.count_group(group)
            if fate:
                self.spending.closed(group, fate)
        return group
