"""Gives stored rollouts their new scores, under the same rules of blame as a run.

Under a `[program]`, which acts on rewards and adds its own, all but the judges' part stands. The old judges' rulings
go, and every judge of the config rules afresh.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash
from msgspec.structs import replace

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError, Failure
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

_WORKER = "rescore"


@dataclass(frozen=True, slots=True)
class Marked:
    group: list[Outcome]
    consultations: list[Outcome]
    """The new judges' own traces, of every try. They are among the `others` of `group` too."""
    failures: list[Outcome]
    """Those that the new scoring failed on."""


class Marker:
    def __init__(self, config: Config, stored: Mapping[str, Any], scorer: Scorer) -> None:
        self._config, self._scorer = config, scorer
        self._old_judges = stored_weights(stored)
        self._has_program = bool(stored.get("program"))
        self._pipelines: dict[str, Pipeline] = {}
        self._strangers: dict[str, tuple[Outcome, Case]] = {}
        """The latest graded rollout of each taskset."""
        self._grading = 0
        """How many groups are at work on their own rollouts, and so may yet give one."""
        self._news = asyncio.Condition()

    def _pipeline(self, label: str) -> Pipeline:
        if label not in self._pipelines:
            config = self._config
            tasksets = () if self._has_program else (*config.tasksets, *config.held_out)
            taskset = next((each for each in tasksets if each.label == label), None)
            self._pipelines[label] = Pipeline(
                taskset, config.judges_of(label), self._scorer, config.limits.outage_timeout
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

    def check(self, outcomes: Iterable[Outcome], tasks: Mapping[tuple[str, str], Task]) -> None:
        for outcome in filter(self._can_grade, filter(self.takes, every_agent(outcomes))):
            kept = self._pipeline(outcome.identity.taskset).live_only_rewards
            for hook in (hook for hook in kept if hook.name not in outcome.rewards):
                needs = " and ".join(name for name in hook.wants if name not in ("task", "trace"))
                raise ConfigError(f"{hook.title} has no stored value, and needs the rollout's {needs}, which is gone")
        for label in self._labels:
            hooks = (*self._pipeline(label).replayable, *self._pipeline(label).live_only)
            for name in {judge.label for judge in self._config.judges_of(label)} & {hook.name for hook in hooks}:
                raise ConfigError(f"the judge {name!r} has the name of a reward of {label!r}; give it another")
        for (label, id), task in tasks.items():
            try:
                for judge in self._config.judges_of(label):
                    judge.check(task)
            except ConfigError as error:
                raise ConfigError(f"taskset {label!r}, task {id!r}: {error}") from error

    def takes(self, outcome: Outcome) -> bool:
        """Whether it gets a new score. Of a program's agents, those do that ran the task."""
        if outcome.receipt is None or not ("run" in outcome.timing if self._has_program else outcome.lead):
            return False
        return outcome.status != "failed" or self._can_grade(outcome)

    def _can_grade(self, outcome: Outcome) -> bool:
        """One without a score can get one, if it failed only in being scored and lacks no stored value."""
        if outcome.status != "failed" and not outcome.floored:
            return True
        kept, blamed = self._pipeline(outcome.identity.taskset).live_only_rewards, outcome.component or "grader"
        # A judge whose server is down blames the engine.
        in_judging = blamed == "judge" or "judge" in outcome.timing or (bool(outcome.rewards) and not outcome.floored)
        in_rewards = blamed == "grader" and "score" in outcome.timing and not kept
        has_values = {hook.name for hook in kept} <= outcome.rewards.keys()
        return (in_judging or in_rewards) and has_values and not self._has_program

    async def mark(self, group: Sequence[Outcome], cases: Mapping[str, Case], proxy: ProxyClient) -> Marked:
        """`cases` are by trace, for each outcome that it `takes`."""
        seeds = [
            xxhash.xxh3_64_intdigest(each.identity.rollout_id.encode(), self._config.run.seed) >> 1 for each in group
        ]
        desks = [Consultations(each.identity, seed, proxy, _WORKER) for each, seed in zip(group, seeds, strict=True)]
        self._grading += 1
        try:
            async with asyncio.TaskGroup() as tasks:
                marking = [tasks.create_task(self._rollout(*pair, cases)) for pair in zip(group, desks, strict=True)]
        finally:
            self._grading -= 1
        marked = await self._settled([task.result() for task in marking], desks[0], cases)
        ranked = [at for at, each in enumerate(marked) if each.identity.trace_id in cases and each.status != "failed"]
        if ranked:
            outcomes = await self._rank([marked[at] for at in ranked], desks[ranked[0]], cases)
            for at, outcome in zip(ranked, outcomes, strict=True):
                marked[at] = outcome
        failures = [
            new
            for old, new in zip(group, marked, strict=True)
            if new.status == "failed" and any(each.identity.trace_id in cases for each in every_agent([old]))
        ]
        marked = [
            replace(each, others=(*each.others, *desk.outcomes)) for each, desk in zip(marked, desks, strict=True)
        ]
        return Marked(marked, [outcome for desk in desks for outcome in desk.outcomes], failures)

    async def _rollout(self, old: Outcome, desk: Consultations, cases: Mapping[str, Case]) -> Outcome:
        agents = [replace(old, others=()), *(other for other in old.others if not self._of_old_judge(other))]
        try:
            lead, *others = [await self._agent(each, desk, cases.get(each.identity.trace_id)) for each in agents]
        except Failure as failure:
            lead, *others = (replace(each, rewards={}, metrics={}, verdicts=()) for each in agents)
            return blame.voided(replace(lead, others=tuple(others)), failure)
        return replace(lead, others=tuple(others))

    async def _agent(self, old: Outcome, desk: Consultations, case: Case | None) -> Outcome:
        if case is None or not self._can_grade(old):
            return old
        label = old.identity.taskset
        outcome = await self._pipeline(label).score_again(
            without_judges(old, self._old_judges), case, desk.open, desk.seed
        )
        if blame.is_graded(outcome):
            self._strangers[label] = outcome, case
        return outcome

    async def _settled(self, group: list[Outcome], desk: Consultations, cases: Mapping[str, Case]) -> list[Outcome]:
        label, doubts = group[0].identity.taskset, [doubt for each in group for doubt in blame.doubts_in(each)]
        async with self._news:
            self._news.notify_all()
            await self._news.wait_for(lambda: not doubts or label in self._strangers or not self._grading)
        if not doubts:
            return group
        stranger, strange = self._strangers.get(label, (None, None))

        async def trace_of(outcome: Outcome) -> Trace:
            return (strange if strange and outcome is stranger else cases[outcome.identity.trace_id]).trace

        scorer = self._group_scorer(doubts[0], desk, cases, trace_of)
        peers = blame.Peers([each for each in every_agent(group) if each.identity.trace_id in cases], stranger, True)
        try:
            return [await scorer.settle(each, blame.doubts_in(each), peers) for each in group]
        except Failure as failure:
            return [blame.voided(each, failure) if blame.doubts_in(each) else each for each in group]

    async def _rank(self, outcomes: list[Outcome], desk: Consultations, cases: Mapping[str, Case]) -> list[Outcome]:
        async def trace_of(outcome: Outcome) -> Trace:
            return cases[outcome.identity.trace_id].trace

        try:
            return await self._group_scorer(outcomes[0], desk, cases, trace_of).rank(outcomes)
        except Failure as failure:
            return [blame.voided(outcome, failure) for outcome in outcomes]

    def _group_scorer(
        self,
        member: Outcome,
        desk: Consultations,
        cases: Mapping[str, Case],
        trace_of: Callable[[Outcome], Awaitable[Trace]],
    ) -> GroupScorer:
        pipeline, task = self._pipeline(member.identity.taskset), cases[member.identity.trace_id].task
        return GroupScorer(pipeline, task, trace_of, desk.open, desk.seed, self._has_program)

    def _of_old_judge(self, outcome: Outcome) -> bool:
        is_consultation = not outcome.trainable and "agent" not in outcome.timing
        return is_consultation and outcome.identity.agent.partition("/")[0] in self._old_judges
