"""Decides what a step holds and which rank gets each sample, from receipts alone."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from rollout_farm.trace.credit import Credit, values_of
from rollout_farm.trace.outcome import Outcome, capped_floors, every_agent
from rollout_farm.trace.trace import Stop


class PlannedSample(msgspec.Struct, frozen=True):
    branch: int
    rank: int
    num_tokens: int
    num_loss_tokens: int


class PlannedTrace(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a shard needs of a trace beyond what its file says."""

    trace_id: str
    file: str
    group_size: int
    """How many rollouts of its group were scored."""
    reward: float
    advantage: float
    rewards: dict[str, float]
    metrics: dict[str, float]
    stop: Stop | None
    samples: tuple[PlannedSample, ...]
    floored: bool = False
    credit: Credit | None = None
    """None if every token that takes loss has `advantage`, and the weight 1."""


class PlanSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a reader needs of a plan, unless it writes shards."""

    step: int
    group_ids: tuple[str, ...]
    num_samples: int
    num_tokens: int
    mean_reward: float | None
    baselines: dict[str, float] = {}
    zero_advantage_tokens: dict[str, int] = {}


class StepPlan(msgspec.Struct, frozen=True, omit_defaults=True):
    step: int
    ranks: int
    group_ids: tuple[str, ...]
    """Every group that the step closes, even one that gave no sample."""
    traces: tuple[PlannedTrace, ...]
    baselines: dict[str, float] = {}
    """The estimator's running means after this step, from which a resumed run goes on."""
    has_experts: bool = False
    zero_advantage_tokens: dict[str, int] = {}
    """By taskset: the tokens sampled for traces that are in the step with the advantage 0 throughout."""

    @property
    def num_samples(self) -> int:
        return sum(len(trace.samples) for trace in self.traces)

    @property
    def num_tokens(self) -> int:
        return sum(sample.num_tokens for trace in self.traces for sample in trace.samples)

    @property
    def mean_reward(self) -> float | None:
        return sum(trace.reward for trace in self.traces) / len(self.traces) if self.traces else None


class RankSize(msgspec.Struct, frozen=True):
    """Each shard's metadata has this for every rank, so that ranks agree on a step's counts from one file each."""

    lengths: list[int]
    """Of its samples, shortest first."""
    loss_tokens: int


def rank_sizes(plan: StepPlan) -> list[RankSize]:
    ranks: list[list[PlannedSample]] = [[] for _ in range(plan.ranks)]
    for trace in plan.traces:
        for sample in trace.samples:
            ranks[sample.rank].append(sample)
    return [
        RankSize(sorted(sample.num_tokens for sample in samples), sum(sample.num_loss_tokens for sample in samples))
        for samples in ranks
    ]


def step_folder(step: int) -> str:
    return f"samples/step-{step:06}"


def shard_path(step: int, rank: int) -> str:
    return f"{step_folder(step)}/rank-{rank:02}.arrow"


def is_trainable(outcome: Outcome) -> bool:
    return outcome.competes and outcome.receipt is not None and any(outcome.receipt.branch_loss_tokens)


def is_shardable(group: Sequence[Outcome], min_group_size: int) -> bool:
    """A rollout counts if any of its agents competes, be it the lead or not."""
    scored = sum(any(agent.competes for agent in every_agent([outcome])) for outcome in group)
    return scored >= min(min_group_size, len(group)) and any(map(is_trainable, every_agent(group)))


def has_equal_rewards(group: Sequence[Outcome], name: bool | str = True) -> bool:
    """Whether no role has two different rewards among those that are compared, and no turn has one of its own.

    With the `name` of a reward only that is compared, in a group that has it.
    """
    members = [outcome for outcome in every_agent(group) if outcome.competes]
    rewards: set[tuple[str, float | None]]
    if isinstance(name, str) and (named := [outcome for outcome in members if name in outcome.rewards]):
        rewards = {(outcome.identity.role, outcome.rewards[name]) for outcome in named}
    elif any(outcome.reward_by_turn for outcome in members):
        return False
    else:
        rewards = {(outcome.identity.role, outcome.reward) for outcome in members}
    return len(rewards) == len({role for role, _ in rewards})


def oldest_version(outcomes: Iterable[Outcome]) -> int | None:
    """Of the weights that sampled any token of those that may be trained on."""
    receipts = (outcome.receipt for outcome in every_agent(outcomes) if outcome.competes and outcome.receipt)
    return min((receipt.policy_start for receipt in receipts if receipt.policy_start is not None), default=None)


def step_summary(plan: StepPlan | PlanSummary, groups: Sequence[Sequence[Outcome]]) -> dict[str, Any]:
    receipts = (outcome.receipt for group in groups for outcome in every_agent(group) if is_trainable(outcome))
    width = max((receipt.expert_bytes or 0 for receipt in receipts if receipt), default=0)
    return {
        "step": plan.step,
        "groups": len(groups),
        "samples": plan.num_samples,
        "tokens": plan.num_tokens,
        **({"expert_bytes": plan.num_tokens * width} if width else {}),
        "mean_reward": plan.mean_reward,
        "oldest_version": oldest_version(outcome for group in groups for outcome in group),
        **_behaviour([outcome for group in groups for outcome in group if outcome.status != "failed"]),
    }


def _behaviour(outcomes: Sequence[Outcome]) -> dict[str, dict[str, float]]:
    """Means: of behaviour over every rollout, and of a reward or metric over those that have it."""
    means = {}
    for table, rows in {
        "behaviour": [outcome.receipt.behaviour for outcome in outcomes if outcome.receipt],
        "rewards": [outcome.rewards for outcome in outcomes],
        "metrics": [outcome.metrics for outcome in outcomes],
    }.items():
        counts = Counter(name for row in rows for name in row)
        means[table] = {
            name: sum(row.get(name, 0) for row in rows) / (len(rows) if table == "behaviour" else count)
            for name, count in sorted(counts.items())
        }
    return means


def with_advantages(
    group: Sequence[Outcome], compute: Callable[[Sequence[Outcome]], list[float | Credit]]
) -> list[tuple[Outcome, float | Credit]]:
    """A group as `plan_step` takes it."""
    members = capped_floors(every_agent(group))
    return list(zip(members, compute(members), strict=True))


def plan_step(
    step: int,
    groups: Sequence[Sequence[tuple[Outcome, float | Credit]]],
    ranks: int,
    baselines: Mapping[str, float] = {},
) -> StepPlan:
    """One sample per branch that has loss tokens. A group lists its outcomes, each with its advantage."""
    traces: list[PlannedTrace] = []
    sizes: list[tuple[int, int, int, int]] = []
    for group in groups:
        group_size = len({outcome.identity.rollout_id for outcome, _ in group if outcome.competes})
        for outcome, advantage in group:
            receipt = outcome.receipt
            if not outcome.competes or outcome.reward is None or receipt is None:
                continue
            for branch, num_tokens in enumerate(receipt.branch_tokens):
                if num_loss_tokens := receipt.branch_loss_tokens[branch]:
                    sizes.append((num_tokens, num_loss_tokens, len(traces), branch))
            traces.append(
                PlannedTrace(
                    trace_id=outcome.identity.trace_id,
                    file=receipt.file,
                    group_size=group_size,
                    reward=float(outcome.reward),
                    advantage=float(advantage.advantage if isinstance(advantage, Credit) else advantage),
                    rewards={name: float(value) for name, value in outcome.rewards.items()},
                    metrics={name: float(value) for name, value in outcome.metrics.items()},
                    stop=outcome.stop,
                    samples=(),
                    floored=outcome.floored,
                    credit=advantage if isinstance(advantage, Credit) else None,
                )
            )

    # Longest first, each to the lightest rank: no two ranks then differ by more than one sample's length.
    loads = [(0, rank) for rank in range(ranks)]
    placed: list[list[PlannedSample]] = [[] for _ in traces]
    for num_tokens, num_loss_tokens, index, branch in sorted(sizes, key=lambda size: -size[0]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + num_tokens, rank))
        placed[index].append(PlannedSample(branch, rank, num_tokens, num_loss_tokens))

    return StepPlan(
        step,
        ranks,
        tuple(dict.fromkeys(outcome.identity.group_id for group in groups for outcome, _ in group)),
        tuple(
            msgspec.structs.replace(trace, samples=tuple(sorted(samples, key=lambda sample: sample.branch)))
            for trace, samples in zip(traces, placed, strict=True)
        ),
        dict(baselines),
        any(outcome.receipt.expert_bytes for group in groups for outcome, _ in group if outcome.receipt),
        _zero_advantage_tokens(pair for group in groups for pair in group),
    )


def _zero_advantage_tokens(scored: Iterable[tuple[Outcome, float | Credit]]) -> dict[str, int]:
    tokens: Counter[str] = Counter()
    for outcome, given in scored:
        if is_trainable(outcome) and outcome.receipt:
            values = values_of(given.advantage, given.advantages) if isinstance(given, Credit) else [given]
            # Equal rewards less their mean can leave a rounding error.
            tokens[outcome.identity.taskset] += outcome.receipt.output_tokens * all(abs(each) < 1e-9 for each in values)
    return dict(tokens)
