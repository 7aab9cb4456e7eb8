"""Grades rollouts of which only the task and the trace are left: for a group's review, and for a rescore.

A reward or metric that takes only `task` and `trace` is run again. One that takes `sandbox`, `state` or `attempt`
cannot be, so its stored value stands, under its present weight.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, cast

from msgspec.structs import replace

from rollout_farm.errors import Component, Unexplained
from rollout_farm.judges.base import Case, Judge, judged
from rollout_farm.rollout.grading import repeated
from rollout_farm.rollout.side_calls import Consultations
from rollout_farm.runtimes.base import Evidence
from rollout_farm.scoring import blame
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets.base import Attempt, Taskset
from rollout_farm.tasksets.hooks import Hook, Hooks
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Blame, Mishap, Outcome
from rollout_farm.trace.trace import Trace

T = TypeVar("T")
_OF_GRADING = ("floor", "grader_exception")


@dataclass(slots=True)
class _Past:
    """All that is left of an attempt."""

    task: Task
    logs: dict[str, str] = field(default_factory=dict)
    mishaps: list[Mishap] = field(default_factory=list)

    def note(self, mishap: Mishap) -> None:
        self.mishaps.append(mishap)


class Regrader:
    """Of one taskset. With None for that, its rewards stand as they are, and only the judges rule."""

    def __init__(self, taskset: Taskset | None, judges: Sequence[Judge], scorer: Scorer, outage_timeout: float) -> None:
        self._taskset, self._judges, self._scorer, self._outage_timeout = taskset, judges, scorer, outage_timeout
        hooks = [*(found := Hooks(taskset)).of("reward"), *found.of("metric")] if taskset else []
        self.again = [hook for hook in hooks if set(hook.wants) <= {"task", "trace"}]
        self.kept = [hook for hook in hooks if hook not in self.again]
        self.kept_rewards = _rewards(self.kept)
        self._floor = taskset.floor if taskset else 0.0
        self.parts = [*(hook.name for hook in _rewards(hooks)), *(judge.label for judge in judges if judge.weight)]

    async def graded(self, outcome: Outcome, case: Case, desk: Consultations) -> Outcome:
        """`outcome` has no judge's ruling. It comes back in doubt if it cannot be graded. Raises our own Failure."""
        mishaps = tuple(mishap for mishap in outcome.mishaps if mishap.kind not in _OF_GRADING)
        outcome = replace(outcome, error=None, component=None, retry=False, blame=None, mishaps=mishaps)
        try:
            outcome = await self._repeated("grader", partial(self._rewarded, outcome, case))
        except Unexplained as failure:
            kept = {hook.name: outcome.rewards[hook.name] for hook in self.kept_rewards}
            return blame.ungraded(replace(outcome, rewards=kept), failure, self._floor)
        try:
            for judge in (judge for judge in self._judges if not judge.ranks_groups):
                rule = partial(judged, judge, [outcome], [case], desk.open, desk.seed)
                [outcome] = await self._repeated("judge", rule)
        except Unexplained as failure:
            return blame.ungraded(outcome, failure, self._floor)
        return outcome

    def can_replay(self, doubt: Outcome) -> bool:
        if doubt.component == "judge":
            return any(not judge.ranks_groups for judge in self._judges)
        return doubt.component == "grader" and "score" in doubt.timing and not self.kept_rewards

    async def grades(self, doubt: Outcome, task: Task, trace: Trace | None, desk: Consultations) -> bool:
        """Whether the stage that failed on `doubt` works on `trace`; with None, on a plain answer to the task."""
        if trace is None and task.answer is None and doubt.component != "judge":
            return False
        case, blank = Case(task, trace or _answered(task, task.answer)), Outcome(doubt.identity, "unscored")
        try:
            if doubt.component != "judge":
                await self._repeated("grader", partial(self._rewarded, blank, case))
            for judge in self._judges if doubt.component == "judge" else ():
                if not judge.ranks_groups:
                    await self._repeated("judge", partial(judged, judge, [blank], [case], desk.open, desk.seed))
        except Unexplained:
            return False
        return True

    async def ranked(self, rivals: Sequence[Outcome], cases: Mapping[str, Case], desk: Consultations) -> list[Outcome]:
        """Under each judge of whole groups. One whose own text stops a judge gets the floor. Raises Failure."""
        outcomes = {rival.identity.trace_id: rival for rival in rivals}

        async def rule(judge: Judge, ids: Sequence[str], shown: Sequence[Case]) -> list[Outcome]:
            ruling = partial(judged, judge, [outcomes[id] for id in ids], shown, desk.open, desk.seed)
            return await self._repeated("judge", ruling) if ids else []

        async def works(judge: Judge, id: str, case: Case) -> bool:
            try:
                return bool(await rule(judge, [id, id], [case, Case(case.task, _answered(case.task, "I give up."))]))
            except Unexplained:
                return False

        for judge in (judge for judge in self._judges if judge.ranks_groups):
            ids = [id for id, outcome in outcomes.items() if not outcome.floored]
            try:
                rulings = await rule(judge, ids, [cases[id] for id in ids])
            except Unexplained as failure:
                fine = [id for id in ids if await works(judge, id, cases[id])]
                task = cases[ids[0]].task
                if fine == ids or not (fine or await works(judge, ids[0], Case(task, _answered(task, task.answer)))):
                    raise
                for id in (id for id in ids if id not in fine):
                    floored = blame.ungraded(outcomes[id], failure, self._floor)
                    outcomes[id] = blame.ruled(
                        floored, {id: Blame("agent", "the same judge works on other text")}, self.parts
                    )
                rulings = await rule(judge, fine, [cases[id] for id in fine])
            outcomes |= {outcome.identity.trace_id: outcome for outcome in rulings}
        return list(outcomes.values())

    async def _repeated(self, component: Component, grade: Callable[[], Awaitable[T]]) -> T:
        async def once() -> T:
            try:
                return await grade()
            except Exception as error:
                failure = blame.of_exception(component, error)
                raise blame.weighed(failure, Evidence()) or failure from error.__cause__

        return await repeated(once, self._outage_timeout)

    async def _rewarded(self, outcome: Outcome, case: Case) -> Outcome:
        if (taskset := self._taskset) is None:
            return outcome
        past = _Past(case.task)
        if self.again and type(taskset).localize is not Taskset.localize:
            past.task = await asyncio.to_thread(taskset.localize, case.task)
        scores = await self._scorer.score(taskset, cast(Attempt, past), case.trace, only=self.again)
        rewards = {hook.name: outcome.rewards[hook.name] for hook in self.kept_rewards} | scores.rewards
        reward = sum(hook.role.weight * rewards[hook.name] for hook in self.kept_rewards) + (scores.reward or 0.0)
        gone = {hook.name for hook in self.again}
        return replace(
            outcome,
            status="scored" if rewards else "unscored",
            reward=reward if rewards else None,
            rewards=rewards,
            metrics=(outcome.metrics if self.kept else {}) | scores.metrics,
            logs={name: log for name, log in outcome.logs.items() if name not in gone} | past.logs,
            mishaps=(*outcome.mishaps, *past.mishaps),
        )


def unjudged(outcome: Outcome, weights: Mapping[str, float]) -> Outcome:
    """Without the rulings of the judges that have these `weights`, by name."""
    rewards = {name: value for name, value in outcome.rewards.items() if name not in weights}
    reward = (outcome.reward or 0.0) - sum(weight * outcome.rewards.get(name, 0) for name, weight in weights.items())
    # Rounded, so that equal rewards are equal again once the judges' different parts are taken out.
    reward = round(reward, 12) if rewards != outcome.rewards else reward
    return replace(
        outcome,
        status="scored" if rewards else "unscored",
        reward=reward if rewards else None,
        rewards=rewards,
        metrics={name: value for name, value in outcome.metrics.items() if name.partition("/")[0] not in weights},
        verdicts=tuple(verdict for verdict in outcome.verdicts if verdict.judge not in weights),
        flagged=False,
    )


def _rewards(hooks: Sequence[Hook]) -> list[Hook]:
    return [hook for hook in hooks if hook.role.kind == "reward"]


def _answered(task: Task, reply: str | None) -> Trace:
    prompt = [Message.of("user", task.prompt)] if isinstance(task.prompt, str) else task.prompt
    return Trace.of(*prompt, Message.of("assistant", reply or "I do not know."))
