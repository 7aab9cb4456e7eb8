"""The last stage of a rollout that cannot be scored alone: its doubts are settled, and its group is ranked."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from rollout_farm.errors import Failure
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.attempt import LiveAttempt
from rollout_farm.rollout.context import RolloutContext
from rollout_farm.rollout.group_rewards import with_group_rewards, without_note
from rollout_farm.rollout.outcomes import blaming
from rollout_farm.runtimes.base import Evidence
from rollout_farm.scoring import blame
from rollout_farm.scoring.blame import Peers, Trial
from rollout_farm.scoring.group import GroupScorer
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.traces import TraceFile
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome, every_agent
from rollout_farm.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class GroupReview:
    """Some rollouts of one group to review. They come back all held again, or all final."""

    held: tuple[Outcome, ...]
    done: tuple[Outcome, ...] = ()
    """The group's other rollouts that have ended."""
    node: str | None = None
    """Whose doubts to settle. A control must run where its doubt arose."""
    stranger: Outcome | None = None
    last_chance: bool = True
    """These two are as in `Peers`."""
    may_be_lost: bool = False
    """Whether it will be ordered again if its worker or its proxy dies."""


def is_held(outcome: Outcome, context: RolloutContext) -> bool:
    """Whether it awaits a review before it is stored."""
    by_group = context.taskset.scores_groups or any(judge.ranks_groups for judge in context.judges)
    return (by_group and outcome.status != "failed") or bool(blame.doubts_in(outcome))


class _SandboxedScorer(GroupScorer):
    """Adds the controls that need a sandbox, which it opens in the name of `attempt`."""

    def __init__(self, attempt: LiveAttempt, trace_of: Callable[[Outcome], Awaitable[Trace]]) -> None:
        context = attempt.context
        super().__init__(context.pipeline, attempt.task, trace_of, attempt.consult, attempt.seed, bool(context.program))
        self._attempt, self._controls = attempt, context.controls

    async def solution(self) -> Trial | None:
        if self._controls is None:
            return None
        await self._attempt.localize()
        return await self._controls.solution(self._attempt)

    async def spares_the_idle(self, doubt: Outcome) -> bool:
        idle = await self._controls.idle(self._attempt) if self._controls else None
        return idle is not None and idle.status != "failed" and idle.component != doubt.component

    def can_replay(self, doubt: Outcome) -> bool:
        return not self._has_program and super().can_replay(doubt)


async def review(
    work: GroupReview, task: Task, seed: int, context: RolloutContext, proxy: ProxyClient, output: RunFolder
) -> tuple[list[Outcome], bool]:
    """Gives the outcomes, and whether they are final. What the review itself costs goes with the first.

    Raises Failure only if the proxy is gone.
    """
    attempt = LiveAttempt(work.held[0].identity, task, seed, context, proxy)

    async def trace_of(outcome: Outcome) -> Trace:
        with blaming("store"):
            return await asyncio.to_thread(_read_trace, output, outcome)

    scorer = _SandboxedScorer(attempt, trace_of)
    peers = Peers(every_agent((*work.done, *work.held)), work.stranger, work.last_chance)
    outcomes = []
    for outcome in work.held:
        doubts = [doubt for doubt in blame.doubts_in(outcome) if doubt.node == work.node]
        try:
            outcome = await scorer.settle(outcome, doubts, peers)
        except Failure as failure:
            outcome = _voided(outcome, failure)
        if doubts and "control" in attempt.logs:
            outcome = replace(outcome, logs=outcome.logs | {"control": attempt.logs["control"]})
        outcomes.append(outcome)
    if final := not any(map(blame.doubts_in, outcomes)):
        try:
            if context.taskset.scores_groups:
                outcomes = await with_group_rewards(outcomes, attempt)
            outcomes = await scorer.rank(outcomes)
        except Failure as failure:
            outcomes = [outcome if outcome.status == "failed" else _voided(outcome, failure) for outcome in outcomes]
        outcomes = list(map(without_note, outcomes))
    first, spent = outcomes[0], attempt.timing
    timing = first.timing | {name: first.timing.get(name, 0) + seconds for name, seconds in spent.items()}
    outcomes[0] = replace(first, timing=timing, others=(*first.others, *attempt.consultations.outcomes))
    return outcomes, final


def _voided(outcome: Outcome, failure: Failure) -> Outcome:
    if blame.loses_the_work(failure, Evidence()):
        raise failure
    failure.retry = False
    return blame.voided(outcome, failure)


def _read_trace(output: RunFolder, outcome: Outcome) -> Trace:
    assert outcome.receipt is not None
    return TraceFile(output, outcome.receipt.file).read(outcome.identity.trace_id)[1].without_tokens()
