"""A taskset's own reward of a whole group. Each attempt leaves a note in its logs, which the review removes."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from rollout_farm.errors import Unexplained
from rollout_farm.rollout.attempt import LiveAttempt
from rollout_farm.scoring import blame
from rollout_farm.scoring.repeating import repeated
from rollout_farm.tasksets.base import GROUP_NOTE, GroupScore
from rollout_farm.trace.outcome import Blame, Outcome


async def with_group_rewards(outcomes: Sequence[Outcome], review: LiveAttempt) -> list[Outcome]:
    """A member whose own work breaks the reward gets the floor, and the rest are scored. Raises Failure."""
    pipeline, by_place = review.context.pipeline, dict(enumerate(outcomes))
    members = [at for at, each in by_place.items() if blame.is_graded(each) and GROUP_NOTE in each.logs]

    async def score(places: Sequence[int]) -> Sequence[GroupScore]:
        notes = [outcomes[at].logs[GROUP_NOTE] for at in places]
        return await repeated(partial(review.context.taskset.score_group, review, notes), review.outage_timeout)

    async def works(at: int) -> bool:
        try:
            return bool(await score([at, at]))
        except Unexplained:
            return False

    try:
        scores = await score(members) if members else []
    except Unexplained as failure:
        fine = [at for at in members if await works(at)]
        if not fine or fine == members:
            raise
        for at in set(members) - set(fine):
            verdict = {outcomes[at].identity.trace_id: Blame("agent", "the same reward works on other rollouts")}
            by_place[at] = blame.ruled(pipeline.floored(outcomes[at], failure), verdict, pipeline.reward_names)
        members, scores = fine, await score(fine)
    for at, scored in zip(members, scores, strict=True):
        outcome = outcomes[at]
        by_place[at] = replace(
            outcome,
            reward=(outcome.reward or 0.0) - outcome.rewards[scored.name] + scored.value,
            rewards=outcome.rewards | {scored.name: scored.value},
            metrics=outcome.metrics | dict(scored.metrics),
        )
    return list(by_place.values())


def without_note(outcome: Outcome) -> Outcome:
    return replace(outcome, logs={name: log for name, log in outcome.logs.items() if name != GROUP_NOTE})
