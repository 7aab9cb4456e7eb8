"""Gives stored rollouts their new scores, under the same rules of blame as a run.

The old judges' rulings are removed, and every judge of the config rules again. If the run had a `[program]`, nothing
else changes, since a program acts on its agents' rewards and adds its own.
"""

import asyncio
from collections.abc import Iterator, Mapping

import xxhash
from msgspec.structs import replace

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError, Failure
from rollout_farm.farm.stored.old_run import OldRun, task_of
from rollout_farm.farm.task_index import task_key
from rollout_farm.judges.base import Case, stored_weights
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.consultations import Consultations
from rollout_farm.scoring import blame
from rollout_farm.scoring.group import GroupScorer
from rollout_farm.scoring.pipeline import Pipeline, without_judges
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome, every_agent
from rollout_farm.trace.trace import Trace


class Rescorer:
    def __init__(
        self, config: Config, old: OldRun, tasks: Mapping[tuple[str, str], Task], scorers: Mapping[float, Scorer]
    ) -> None:
        """`scorers` has one for each `reward_timeout`."""
        self._config, self._old, self._tasks, self._scorers = config, old, tasks, scorers
        self._old_judges = stored_weights(old.run.config)
        self._has_program = bool(old.run.config.get("program"))
        self._pipelines: dict[str, Pipeline] = {}
        self._reading = asyncio.Lock()
        self._latest_graded: dict[str, Outcome] = {}
        """By taskset. It is the control for a group of which nothing could be graded."""
        self._grading = 0
        """How many groups are at work on their own rollouts, and so may yet give such a control."""
        self._news = asyncio.Condition()

    def _pipeline(self, label: str) -> Pipeline:
        if label not in self._pipelines:
            config = self._config.of(label)
            tasksets = () if self._has_program else (*config.tasksets, *config.held_out)
            taskset = next((each for each in tasksets if each.label == label), None)
            self._pipelines[label] = Pipeline(
                taskset,
                config.judges_of(label),
                self._scorers[config.limits.reward_timeout],
                config.limits.outage_timeout,
            )
        return self._pipelines[label]

    @property
    def _labels(self) -> list[str]:
        return [taskset.label for taskset in (*self._config.tasksets, *self._config.held_out)]

    def remarks(self) -> Iterator[str]:
        if self._has_program:
            yield "the run had a [program], so only the judges' part of each reward can change"
        for hook in (hook for label in self._labels for hook in self._pipeline(label).live_only):
            yield f"{hook.title} needs more than the task and the trace, so its stored value stands"

    def check(self) -> None:
        """Raise ConfigError for a reward or a judge that cannot be applied to these rollouts."""
        outcomes = every_agent(outcome for group in self._old.groups.values() for outcome in group)
        for outcome in filter(self._can_grade, filter(self._gets_new_score, outcomes)):
            kept = self._pipeline(outcome.identity.taskset).live_only_rewards
            for hook in (hook for hook in kept if hook.name not in outcome.rewards):
                needs = " and ".join(name for name in hook.wants if name not in ("task", "trace"))
                raise ConfigError(f"{hook.title} has no stored value, and needs the rollout's {needs}, which is gone")
        for label in self._labels:
            hooks = self._pipeline(label).hooks
            for name in {judge.label for judge in self._config.judges_of(label)} & {hook.name for hook in hooks}:
                raise ConfigError(f"the judge {name!r} has the name of a reward of {label!r}; give it another")
        for (label, _), task in self._tasks.items():
            try:
                for judge in self._config.judges_of(label):
                    judge.check(task)
            except ConfigError as error:
                raise ConfigError(f"taskset {label!r}, task {task.id!r}: {error}") from error

    def _gets_new_score(self, outcome: Outcome) -> bool:
        """The lead does. Under a program, every agent does that ran the task."""
        if outcome.receipt is None or not ("run" in outcome.timing if self._has_program else outcome.lead):
            return False
        return outcome.status != "failed" or self._can_grade(outcome)

    def _can_grade(self, outcome: Outcome) -> bool:
        """A failed or floored one can be graded if only its scoring failed, and no stored value is missing."""
        if outcome.status != "failed" and not outcome.floored:
            return True
        kept, blamed = self._pipeline(outcome.identity.taskset).live_only_rewards, outcome.component or "grader"
        # A judge whose server is down blames the engine.
        in_judging = blamed == "judge" or "judge" in outcome.timing or (bool(outcome.rewards) and not outcome.floored)
        in_rewards = blamed == "grader" and "score" in outcome.timing and not kept
        has_values = {hook.name for hook in kept} <= outcome.rewards.keys()
        return (in_judging or in_rewards) and has_values and not self._has_program

    async def rescore(self, id: str, proxy: ProxyClient) -> tuple[list[Outcome], list[Outcome]]:
        """Gives the group with its new scores and judges' traces, and its rollouts on which the scoring failed."""
        self._grading += 1
        try:
            async with self._reading:
                old, cases = await asyncio.to_thread(self._read, id)
            calls = [Consultations(each.identity, self._seed(each), proxy, "rescore") for each in old]
            async with asyncio.TaskGroup() as tasks:
                scoring = [tasks.create_task(self._score(*pair, cases)) for pair in zip(old, calls, strict=True)]
        finally:
            self._grading -= 1
        async with self._news:
            self._news.notify_all()
        group = [task.result() for task in scoring]
        group = await self._review(group, calls[0], cases) if cases else group
        taken = {outcome.identity.rollout_id for outcome in every_agent(old) if outcome.identity.trace_id in cases}
        group = [replace(each, others=(*each.others, *made.outcomes)) for each, made in zip(group, calls, strict=True)]
        return group, [each for each in group if each.status == "failed" and each.identity.rollout_id in taken]

    def _read(self, id: str) -> tuple[list[Outcome], dict[str, Case]]:
        """The group, and by trace a case for each agent that gets a new score."""
        group, cases = self._old.in_full(id), {}
        for outcome in filter(self._gets_new_score, every_agent(group)):
            who, trace = outcome.identity, self._read_trace(outcome)
            cases[who.trace_id] = Case(self._tasks.get((who.taskset, task_key(who))) or task_of(outcome, trace), trace)
        return group, cases

    def _read_trace(self, outcome: Outcome) -> Trace:
        trace = self._old.run.trace(outcome, tokens=False)
        assert trace is not None
        return trace

    def _seed(self, outcome: Outcome) -> int:
        return xxhash.xxh3_64_intdigest(outcome.identity.rollout_id.encode(), self._config.run.seed) >> 1

    async def _score(self, old: Outcome, calls: Consultations, cases: Mapping[str, Case]) -> Outcome:
        """Every agent of one rollout."""
        agents = [replace(old, others=()), *(other for other in old.others if not self._is_old_judge(other))]
        try:
            lead, *others = [await self._score_agent(each, calls, cases.get(each.identity.trace_id)) for each in agents]
        except Failure as failure:
            lead, *others = (replace(each, rewards={}, weights={}, metrics={}, verdicts=()) for each in agents)
            return blame.voided(replace(lead, others=tuple(others)), failure)
        return replace(lead, others=tuple(others))

    async def _score_agent(self, old: Outcome, calls: Consultations, case: Case | None) -> Outcome:
        if case is None or not self._can_grade(old):
            return old
        label, bare = old.identity.taskset, without_judges(old, self._old_judges)
        outcome = await self._pipeline(label).score_again(bare, case, calls.open, calls.seed)
        if blame.is_graded(outcome):
            self._latest_graded[label] = outcome
        return outcome

    async def _review(self, group: list[Outcome], calls: Consultations, cases: Mapping[str, Case]) -> list[Outcome]:
        """Settle the group's doubts, and rank it."""

        async def trace_of(outcome: Outcome) -> Trace:
            if case := cases.get(outcome.identity.trace_id):
                return case.trace
            async with self._reading:
                return await asyncio.to_thread(self._read_trace, outcome)

        label, task = group[0].identity.taskset, next(iter(cases.values())).task
        scorer = GroupScorer(self._pipeline(label), task, trace_of, calls.open, calls.seed, self._has_program)
        if any(map(blame.doubts_in, group)):
            async with self._news:
                await self._news.wait_for(lambda: label in self._latest_graded or not self._grading)
            members = [each for each in every_agent(group) if each.identity.trace_id in cases]
            peers = blame.Peers(members, self._latest_graded.get(label), last_chance=True)
            try:
                group = [await scorer.settle(each, blame.doubts_in(each), peers) for each in group]
            except Failure as failure:
                group = [blame.voided(each, failure) if blame.doubts_in(each) else each for each in group]
        leads = [each for each in group if each.identity.trace_id in cases and each.status != "failed"]
        try:
            leads = await scorer.rank(leads)
        except Failure as failure:
            leads = [blame.voided(lead, failure) for lead in leads]
        ranked = {lead.identity: lead for lead in leads}
        return [ranked.get(each.identity, each) for each in group]

    def _is_old_judge(self, outcome: Outcome) -> bool:
        is_consultation = not outcome.trainable and "agent" not in outcome.timing
        return is_consultation and outcome.identity.agent.partition("/")[0] in self._old_judges
