"""The last stage of a rollout that cannot be scored alone: its doubts are settled, and its group is ranked."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rollout_farm.errors import Failure
from rollout_farm.judges.base import Case
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.rollout.context import RolloutContext
from rollout_farm.rollout.live import LiveAttempt
from rollout_farm.rollout.regrading import Regrader, unjudged
from rollout_farm.rollout.side_calls import Consultations
from rollout_farm.rollout.stages import blaming
from rollout_farm.runtimes.base import Evidence
from rollout_farm.scoring import blame
from rollout_farm.scoring.blame import Peers, Trial
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.traces import TraceFile
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome, every_agent
from rollout_farm.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class Review:
    """An order to review some rollouts of one group. They come back all held again, or all final."""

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
    ranked = outcome.status != "failed" and any(judge.ranks_groups for judge in context.judges)
    return ranked or bool(blame.doubts_in(outcome))


class GroupControls:
    """The controls of one task. Each is tried once."""

    def __init__(
        self,
        task: Task,
        regrader: Regrader,
        desk: Consultations,
        trace_of: Callable[[Outcome], Awaitable[Trace]],
        attempt: LiveAttempt | None = None,
    ) -> None:
        """Without an `attempt` in whose name to open one, there are none that need a sandbox."""
        self._task, self._regrader, self._desk, self._trace_of = task, regrader, desk, trace_of
        self._attempt = attempt
        self._graded: dict[tuple[str | None, str | None], bool] = {}

    async def solution(self) -> Trial | None:
        if not ((attempt := self._attempt) and attempt.context.controls):
            return None
        await attempt.localize()
        return await attempt.context.controls.solution(attempt)

    async def spares_the_idle(self, doubt: Outcome) -> bool:
        idle = (
            await attempt.context.controls.idle(attempt)
            if (attempt := self._attempt) and attempt.context.controls
            else None
        )
        return idle is not None and idle.status != "failed" and idle.component != doubt.component

    def can_replay(self, doubt: Outcome) -> bool:
        return not (self._attempt and self._attempt.context.program) and self._regrader.can_replay(doubt)

    async def grades(self, doubt: Outcome, other: Outcome | None) -> bool:
        if (key := (doubt.component, other.identity.trace_id if other else None)) not in self._graded:
            trace = await self._trace_of(other) if other else None
            self._graded[key] = await self._regrader.grades(doubt, self._task, trace, self._desk)
        return self._graded[key]


async def review(
    order: Review, task: Task, seed: int, context: RolloutContext, proxy: ProxyClient, output: RunFolder
) -> tuple[list[Outcome], bool]:
    """Gives the outcomes, and whether they are final. What the review itself costs goes with the first.

    Raises Failure only if the proxy is gone.
    """
    attempt = LiveAttempt(order.held[0].identity, task, seed, context, proxy)
    desk, regrader = (
        attempt.consultations,
        Regrader(context.taskset, context.judges, context.scorer, context.limits.outage_timeout),
    )

    async def trace_of(outcome: Outcome) -> Trace:
        with blaming("store"):
            return await asyncio.to_thread(_read_trace, output, outcome)

    controls = GroupControls(task, regrader, desk, trace_of, attempt)
    peers = Peers(every_agent((*order.done, *order.held)), order.stranger, order.last_chance)

    async def settled(outcome: Outcome) -> Outcome:
        doubts = [doubt for doubt in blame.doubts_in(outcome) if doubt.node == order.node]
        verdicts = {doubt.identity.trace_id: await blame.verdict(doubt, peers, controls) for doubt in doubts}
        verdict = verdicts.get(outcome.identity.trace_id)
        if verdict and verdict.on == "agent" and outcome.floored and controls.can_replay(outcome):
            # The control shows only that the grader works now, so it is now that the work must fail.
            bare = unjudged(outcome, {judge.label: judge.weight for judge in context.judges})
            again = await regrader.graded(bare, Case(task, await trace_of(outcome)), desk)
            outcome = outcome if again.floored else again
        if doubts and "control" in attempt.logs:
            outcome = replace(outcome, logs=outcome.logs | {"control": attempt.logs["control"]})
        return blame.ruled(outcome, verdicts, regrader.parts)

    outcomes = []
    for outcome in order.held:
        try:
            outcomes.append(await settled(outcome))
        except Failure as failure:
            outcomes.append(_voided(outcome, failure))
    final = not any(map(blame.doubts_in, outcomes))
    if final and any(judge.ranks_groups for judge in context.judges):
        rivals = rivals_in(outcomes)
        try:
            cases = {rival.identity.trace_id: Case(task, await trace_of(rival)) for rival in rivals}
            outcomes = with_rivals(outcomes, await regrader.ranked(rivals, cases, desk))
        except Failure as failure:
            outcomes = [outcome if outcome.status == "failed" else _voided(outcome, failure) for outcome in outcomes]
    first, spent = outcomes[0], attempt.stage.timing
    timing = first.timing | {name: first.timing.get(name, 0) + seconds for name, seconds in spent.items()}
    outcomes[0] = replace(first, timing=timing, others=(*first.others, *desk.outcomes))
    return outcomes, final


def _voided(outcome: Outcome, failure: Failure) -> Outcome:
    if blame.loses_the_work(failure, Evidence()):
        raise failure
    failure.retry = False
    return blame.voided(outcome, failure)


def rivals_in(leads: Sequence[Outcome]) -> list[Outcome]:
    """Every agent in the role of the leads is ranked, since all of them will be compared."""
    roles = {lead.identity.role for lead in leads}
    return [each for each in every_agent(leads) if each.identity.role in roles and each.status != "failed"]


def with_rivals(leads: Sequence[Outcome], rivals: Sequence[Outcome]) -> list[Outcome]:
    """`leads`, with the ranked `rivals` in the places that they had."""
    revised = {rival.identity: rival for rival in rivals}
    return [
        replace(revised.get(lead.identity, lead), others=tuple(revised.get(o.identity, o) for o in lead.others))
        for lead in leads
    ]


def _read_trace(output: RunFolder, outcome: Outcome) -> Trace:
    assert outcome.receipt is not None
    return TraceFile(output, outcome.receipt.file).read(outcome.identity.trace_id)[1].without_tokens()
