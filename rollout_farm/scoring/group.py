"""The part of scoring that needs a whole group: doubts are settled against controls, and the group is ranked."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from rollout_farm.judges.base import Case, Consult
from rollout_farm.scoring import blame
from rollout_farm.scoring.blame import Peers, Trial
from rollout_farm.scoring.pipeline import Pipeline, without_judges
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome, every_agent
from rollout_farm.trace.trace import Trace


class GroupScorer:
    """Of one group. It is `blame.Controls` without a sandbox, and tries each control once."""

    def __init__(
        self,
        pipeline: Pipeline,
        task: Task,
        trace_of: Callable[[Outcome], Awaitable[Trace]],
        consult: Consult,
        seed: int,
        has_program: bool,
    ) -> None:
        self._pipeline, self._task, self._trace_of = pipeline, task, trace_of
        self._consult, self._seed, self._has_program = consult, seed, has_program
        self._tried: dict[tuple[str | None, str | None], str | None] = {}

    async def settle(self, outcome: Outcome, doubts: Sequence[Outcome], peers: Peers) -> Outcome:
        """`outcome` with a verdict on each of `doubts`, which are agents of it. Raises Failure."""
        verdicts = {doubt.identity.trace_id: await blame.verdict(doubt, peers, self) for doubt in doubts}
        verdict = verdicts.get(outcome.identity.trace_id)
        if verdict and verdict.on == "agent" and outcome.floored and self.can_replay(outcome) and not self._has_program:
            # The control shows only that the grader works now, so it is now that the work must fail.
            bare = without_judges(outcome, {judge.label: judge.weight for judge in self._pipeline.judges})
            case = Case(self._task, await self._trace_of(outcome))
            again = await self._pipeline.score_again(bare, case, self._consult, self._seed)
            outcome = outcome if again.floored else again
        return blame.ruled(outcome, verdicts, self._pipeline.reward_names)

    async def rank(self, leads: Sequence[Outcome]) -> list[Outcome]:
        """Every agent in the role of the leads is ranked, since all of them will be compared. Raises Failure."""
        if not self._pipeline.group_judges:
            return list(leads)
        roles = {lead.identity.role for lead in leads}
        members = [each for each in every_agent(leads) if each.identity.role in roles and each.status != "failed"]
        cases = {each.identity.trace_id: Case(self._task, await self._trace_of(each)) for each in members}
        ranked = {each.identity: each for each in await self._pipeline.rank(members, cases, self._consult, self._seed)}
        return [
            replace(ranked.get(lead.identity, lead), others=tuple(ranked.get(o.identity, o) for o in lead.others))
            for lead in leads
        ]

    # What follows is `blame.Controls`.

    async def solution(self) -> Trial | None:
        return None

    async def spares_the_idle(self, doubt: Outcome) -> bool:
        return False

    def can_replay(self, doubt: Outcome) -> bool:
        return self._pipeline.can_replay(doubt)

    async def failure_on(self, doubt: Outcome, other: Outcome | None) -> str | None:
        if (key := (doubt.component, other.identity.trace_id if other else None)) not in self._tried:
            trace = await self._trace_of(other) if other else None
            self._tried[key] = await self._pipeline.failure_on(doubt, self._task, trace, self._consult, self._seed)
        return self._tried[key]
