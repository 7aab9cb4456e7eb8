"""The one way from a trace to its reward: the taskset's rewards, then each judge, and last the judges of whole groups.

A live attempt and a stored one differ only in what their hooks can be given. Of a stored one, only the task and the
trace are left. So a reward that takes `sandbox`, `state` or `attempt` keeps its stored value, under its present weight.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar, cast

from msgspec.structs import replace

from rollout_farm.errors import Component, Failure, Unexplained
from rollout_farm.judges.base import Case, Consult, Judge, judged
from rollout_farm.runtimes.base import Evidence
from rollout_farm.scoring import blame
from rollout_farm.scoring.repeating import repeated
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets.base import Attempt, Taskset
from rollout_farm.tasksets.hooks import Hook, Hooks
from rollout_farm.tasksets.task import Task
from rollout_farm.tasksets.toolbox import clip
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Blame, Mishap, Outcome
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Trace

_ANSWER_CHARACTERS = 2000

T = TypeVar("T")
Stage = Callable[[Component, Callable[[], Awaitable[Outcome]]], Awaitable[Outcome]]
"""Runs the "grader" or one "judge", and repeats it for as long as that could help. Raises Failure."""


class RunningAttempt(Attempt, Protocol):
    seed: int


@dataclass(slots=True)
class StoredAttempt:
    """All that is left of an attempt. `consult` and `seed` are for its judges."""

    task: Task
    consult: Consult
    seed: int
    logs: dict[str, str] = field(default_factory=dict)
    mishaps: list[Mishap] = field(default_factory=list)

    def note(self, mishap: Mishap) -> None:
        self.mishaps.append(mishap)


class Pipeline:
    """Of one taskset. With None for that, the stored rewards stand as they are, and only the judges rule."""

    def __init__(
        self,
        taskset: Taskset | None,
        judges: Sequence[Judge],
        scorer: Scorer,
        outage_timeout: float,
        hooks: Hooks | None = None,
    ) -> None:
        """`hooks` are the taskset's, if they are at hand."""
        self._taskset, self._scorer, self._outage_timeout = taskset, scorer, outage_timeout
        hooks = hooks or (Hooks(taskset) if taskset else None)
        self.hooks = [*hooks.of("reward"), *hooks.of("metric")] if hooks else []
        self.replayable = [hook for hook in self.hooks if set(hook.wants) <= {"task", "trace"}]
        self.live_only = [hook for hook in self.hooks if hook not in self.replayable]
        self.live_only_rewards = _rewards(self.live_only)
        self.judges = [judge for judge in judges if not judge.ranks_groups]
        self.group_judges = [judge for judge in judges if judge.ranks_groups]
        self.reward_names = [*(hook.name for hook in _rewards(self.hooks)), *(j.label for j in judges if j.weight)]

    async def score(
        self, outcome: Outcome, attempt: RunningAttempt | StoredAttempt, trace: Trace, stage: Stage
    ) -> Outcome:
        """Raises what `stage` raises."""
        if self.hooks or (self._taskset and isinstance(attempt, StoredAttempt)):
            outcome = await stage("grader", partial(self._with_rewards, outcome, attempt, trace))
        for judge in self.judges:
            outcome = await stage("judge", partial(_with_ruling, judge, outcome, attempt, trace))
        return outcome

    def floored(self, outcome: Outcome, failure: Failure) -> Outcome:
        """At the taskset's floor, until a control has shown whose fault `failure` is."""
        return blame.ungraded(outcome, failure, self._taskset.floor if self._taskset else 0.0)

    async def score_again(self, stored: Outcome, case: Case, consult: Consult, seed: int) -> Outcome:
        """`stored` has no judge's ruling. It comes back floored if it cannot be graded. Raises our own Failure."""
        mishaps = tuple(mishap for mishap in stored.mishaps if mishap.kind not in ("floor", "grader_exception"))
        outcome = replace(stored, error=None, component=None, retry=False, blame=None, mishaps=mishaps)
        if self._taskset:
            outcome = replace(outcome, answer=answer_to_store(self._taskset, case.task))
        so_far = replace(outcome, rewards=self._live_only_values(outcome)) if self._taskset else outcome

        async def stage(component: Component, grade: Callable[[], Awaitable[Outcome]]) -> Outcome:
            nonlocal so_far
            so_far = await self._repeated(component, grade)
            return so_far

        try:
            return await self.score(outcome, StoredAttempt(case.task, consult, seed), case.trace, stage)
        except Unexplained as failure:
            # `can_replay` tells from the timing that the rewards were reached.
            return self.floored(replace(so_far, timing={"score": 0.0} | so_far.timing), failure)

    def can_replay(self, doubt: Outcome) -> bool:
        """Whether the stage that failed on `doubt` needs only a task and a trace."""
        if doubt.component == "judge":
            return bool(self.judges)
        return doubt.component == "grader" and "score" in doubt.timing and not self.live_only_rewards

    async def failure_on(
        self, doubt: Outcome, task: Task, trace: Trace | None, consult: Consult, seed: int
    ) -> str | None:
        """Why the stage that failed on `doubt` fails on `trace`, if it does; with None, on a plain answer."""
        if trace is None and task.answer is None and doubt.component != "judge":
            return "the task has no answer"

        async def stage(component: Component, grade: Callable[[], Awaitable[Outcome]]) -> Outcome:
            return await self._repeated(component, grade) if component == doubt.component else blank

        blank = Outcome(doubt.identity, "unscored")
        try:
            await self.score(blank, StoredAttempt(task, consult, seed), trace or _answered(task, task.answer), stage)
        except Unexplained as failure:
            return blame.cause_of(failure)
        return None

    async def rank(
        self, members: Sequence[Outcome], cases: Mapping[str, Case], consult: Consult, seed: int
    ) -> list[Outcome]:
        """Apply each judge of whole groups. A member whose own text stops a judge gets the floor. Raises Failure."""
        outcomes = {member.identity.trace_id: member for member in members}

        async def rule(judge: Judge, ids: Sequence[str], shown: Sequence[Case]) -> list[Outcome]:
            ruling = partial(judged, judge, [outcomes[id] for id in ids], shown, consult, seed)
            return await self._repeated("judge", ruling) if ids else []

        async def works(judge: Judge, id: str, case: Case) -> bool:
            try:
                return bool(await rule(judge, [id, id], [case, Case(case.task, _answered(case.task, "I give up."))]))
            except Unexplained:
                return False

        for judge in self.group_judges:
            ids = [id for id, outcome in outcomes.items() if not outcome.floored]
            try:
                rulings = await rule(judge, ids, [cases[id] for id in ids])
            except Unexplained as failure:
                fine = [id for id in ids if await works(judge, id, cases[id])]
                task = cases[ids[0]].task
                if fine == ids or not (fine or await works(judge, ids[0], Case(task, _answered(task, task.answer)))):
                    raise
                for id in (id for id in ids if id not in fine):
                    verdict = Blame("agent", "the same judge works on other text")
                    outcomes[id] = blame.ruled(self.floored(outcomes[id], failure), {id: verdict}, self.reward_names)
                rulings = await rule(judge, fine, [cases[id] for id in fine])
            outcomes |= {outcome.identity.trace_id: outcome for outcome in rulings}
        return list(outcomes.values())

    async def _with_rewards(self, outcome: Outcome, attempt: RunningAttempt | StoredAttempt, trace: Trace) -> Outcome:
        taskset = self._taskset
        assert taskset is not None
        outcome = replace(outcome, weights={hook.name: hook.role.weight for hook in _rewards(self.hooks)})
        if not isinstance(attempt, StoredAttempt):
            scores = await self._scorer.score(taskset, attempt, trace, self.hooks)
            outcome = replace(outcome, metrics=scores.metrics, turn_rewards=scores.turns)
            return _with_reward(outcome, scores.reward or 0.0, scores.rewards)
        # Each try starts with no logs and no mishaps.
        attempt = StoredAttempt(attempt.task, attempt.consult, attempt.seed)
        if self.replayable and type(taskset).localize is not Taskset.localize:
            attempt.task = await asyncio.to_thread(taskset.localize, attempt.task)
        scores = await self._scorer.score(taskset, cast(Attempt, attempt), trace, self.replayable)
        kept, replayed = self._live_only_values(outcome), {hook.name for hook in self.replayable}
        reward = sum(hook.role.weight * kept[hook.name] for hook in self.live_only_rewards) + (scores.reward or 0.0)
        weights = {hook.name: hook.role.weight for hook in self.live_only_rewards}
        kept_turns = [replace(each, weight=weights[each.name]) for each in outcome.turn_rewards if each.name in weights]
        return replace(
            _with_reward(outcome, reward, kept | scores.rewards),
            turn_rewards=(*kept_turns, *scores.turns),
            metrics=(outcome.metrics if self.live_only else {}) | scores.metrics,
            logs={name: log for name, log in outcome.logs.items() if name not in replayed} | attempt.logs,
            mishaps=(*outcome.mishaps, *attempt.mishaps),
        )

    def _live_only_values(self, outcome: Outcome) -> dict[str, float]:
        return {
            hook.name: outcome.rewards[hook.name] for hook in self.live_only_rewards if hook.name in outcome.rewards
        }

    async def _repeated(self, component: Component, grade: Callable[[], Awaitable[T]]) -> T:
        """A stage of a stored attempt, which has no sandbox to give evidence."""

        async def once() -> T:
            try:
                return await grade()
            except Exception as error:
                failure = blame.of_exception(component, error)
                raise blame.with_evidence(failure, Evidence()) or failure from error.__cause__

        return await repeated(once, self._outage_timeout)


def answer_to_store(taskset: Taskset, task: Task) -> str | None:
    """As text, since a subclass of Task may give it another type."""
    return None if task.answer is None else clip(Secrets(taskset.secrets()).mask(str(task.answer)), _ANSWER_CHARACTERS)


def without_judges(outcome: Outcome, weights: Mapping[str, float]) -> Outcome:
    """Without the rulings of the judges that have these `weights`, by name."""
    rewards = {name: value for name, value in outcome.rewards.items() if name not in weights}
    reward = (outcome.reward or 0.0) - sum(weight * outcome.rewards.get(name, 0) for name, weight in weights.items())
    # Rounded, so that equal rewards are equal again once the judges' different parts are taken out.
    reward = round(reward, 12) if rewards != outcome.rewards else reward
    return replace(
        _with_reward(outcome, reward, rewards),
        weights={name: weight for name, weight in outcome.weights.items() if name not in weights},
        metrics={name: value for name, value in outcome.metrics.items() if name.partition("/")[0] not in weights},
        verdicts=tuple(verdict for verdict in outcome.verdicts if verdict.judge not in weights),
        flagged=False,
    )


def _with_reward(outcome: Outcome, reward: float, rewards: dict[str, float]) -> Outcome:
    status, total = ("scored", reward) if rewards else ("unscored", None)
    return replace(outcome, status=status, reward=total, rewards=rewards)


async def _with_ruling(
    judge: Judge, outcome: Outcome, attempt: RunningAttempt | StoredAttempt, trace: Trace
) -> Outcome:
    return (await judged(judge, [outcome], [Case(attempt.task, trace)], attempt.consult, attempt.seed))[0]


def _rewards(hooks: Sequence[Hook]) -> list[Hook]:
    return [hook for hook in hooks if hook.role.kind == "reward"]


def _answered(task: Task, reply: str | None) -> Trace:
    prompt = [Message.of("user", task.prompt)] if isinstance(task.prompt, str) else task.prompt
    return Trace.of(*prompt, Message.of("assistant", reply or "I do not know."))
