"""What became of an attempt: who it was, how it scored, and where its trace lies."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from rollout_farm.errors import Component
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.trace import LIMITS, Stop

Status = Literal["scored", "failed", "unscored"]


class Identity(msgspec.Struct, frozen=True):
    trace_id: str
    rollout_id: str
    attempt: int
    """From 1."""
    group_id: str
    task_id: str
    task_digest: str
    """Of the task's content, so that a resumed run notices an edit."""
    taskset: str
    harness: str
    agent: str = "main"
    parent: str | None = None
    parent_turn: int | None = None
    """For a fork's ending or a tree's branch: the trace that it was taken up from, and how many replies it kept."""

    @property
    def attempt_id(self) -> str:
        """The same for all the agents of one attempt."""
        return f"{self.rollout_id}/{self.attempt}"

    @property
    def role(self) -> str:
        return role_of(self.agent)


def role_of(agent: str) -> str:
    """The agents "solver#1" and "solver#2" have one role, and so are compared."""
    return agent.partition("#")[0]


class Receipt(msgspec.Struct, frozen=True):
    """All that the driver needs to know of a stored trace, without its text or tokens."""

    file: str
    """Relative to the run folder."""
    num_turns: int
    input_tokens: int
    output_tokens: int
    malformed_calls: int
    branch_tokens: tuple[int, ...]
    """The length of each branch, and below how many of its tokens take loss."""
    branch_loss_tokens: tuple[int, ...]
    policy_start: int | None
    """The oldest and the newest weights that sampled any of it."""
    policy_end: int | None
    untrainable: str | None
    behaviour: dict[str, float] = {}
    """Counts of what the agent did, such as its calls of each tool."""
    side_calls: int = 0
    """Answered calls that were no turns, such as for a title."""
    last_reply_cut: bool | None = None
    """Whether the main agent's last reply reached its limit of tokens. None in format 1."""
    replayed_calls: int | None = None
    replayed_tokens: int | None = None
    """How many of its calls and tokens another attempt paid for, if any."""
    expert_bytes: int | None = None
    """What each token's routed experts take in a sample, if it has them."""
    model: str | None = None
    paid: Usage | None = None
    """The trace's `model`, and the tokens of its calls that were not replayed. None if it names no model."""

    @property
    def loss_tokens(self) -> int:
        return sum(self.branch_loss_tokens)

    @property
    def calls(self) -> int:
        return self.num_turns + self.side_calls


class Verdict(msgspec.Struct, frozen=True):
    """One model's answer to one question of a judge's."""

    judge: str
    model: str
    question: str
    value: float
    reason: str = ""
    turn: int | None = None
    """The turn that it points to, from 1."""
    input_tokens: int = 0
    output_tokens: int = 0


class TurnReward(msgspec.Struct, frozen=True):
    """What one reward function gave one turn."""

    name: str
    turn: int
    """From 1."""
    value: float
    weight: float
    """That of the reward function."""


class Blame(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whose doing it was that an attempt could not be graded, or that its score was in doubt."""

    on: Literal["agent", "task", "grader", "farm", "unknown"]
    """The agent gets a reward. With a broken task, a bug in the grader, or a fault of ours or a service's, there is
    none. "unknown" awaits a control, and is never stored."""
    evidence: str
    typo: bool = False
    """While it is unknown: whether the reward named something that does not exist."""


class Mishap(msgspec.Struct, frozen=True):
    """Something that went wrong in an attempt, and that its reward would not show."""

    kind: Literal["tool_exception", "crash", "cut_off", "floor", "grader_exception"]
    cause: str
    """One line, the same wherever one bug strikes, such as "tool Shop.buy: NameError at shop.py:12"."""
    traceback: str = ""
    """Of its first time in the attempt."""
    count: int = 1
    broken_tool: str | None = None
    """The tool's name, if nothing shows that the agent's arguments caused its exception."""


class Outcome(msgspec.Struct, frozen=True):
    """One row of the scores table. A failure has no reward."""

    identity: Identity
    status: Status
    reward: float | None = None
    rewards: dict[str, float] = {}
    """Each reward function's value, before weighting."""
    metrics: dict[str, float] = {}
    stop: Stop | None = None
    error: str | None = None
    """"component: what went wrong", on a failure."""
    component: Component | None = None
    retry: bool = False
    """Whether another attempt might not fail."""
    timing: dict[str, float] = {}
    """Seconds by stage."""
    logs: dict[str, str] = {}
    """Bounded text from the harness and the graders, by name."""
    receipt: Receipt | None = None
    """None if the trace was lost with its proxy, or was never opened."""
    verdicts: tuple[Verdict, ...] = ()
    trainable: bool = True
    """False for a judge, and for an agent that is not being trained."""
    flagged: bool = False
    """A judge has held it back from training."""
    lead: bool = True
    """Whether it stands for its rollout, as one row of each attempt does."""
    blame: Blame | None = None
    mishaps: tuple[Mishap, ...] = ()
    node: str = ""
    """The name of the machine that ran it."""
    tools_returned: tuple[str, ...] = ()
    """The names of the taskset's tools that gave a result at least once."""
    turn_rewards: tuple[TurnReward, ...] = ()
    """They are no part of `reward`."""
    artifacts: dict[str, bytes] = {}
    """Files that the taskset kept, such as the agent's patch, by name."""
    weights: dict[str, float] = {}
    """What each of `rewards` was multiplied by in `reward`."""
    answer: str | None = None
    """The task's, with the middle of a long one left out."""
    others: tuple["Outcome", ...] = ()
    """Of a lead, inside the farm: the attempt's other agents. Stored, they are rows of their own."""

    @property
    def competes(self) -> bool:
        """Whether it has a place in its group's baseline and in a step."""
        return self.status == "scored" and self.trainable and not self.flagged

    @property
    def floored(self) -> bool:
        """Whether its reward is the taskset's floor, in place of a grade."""
        return self.status == "scored" and any(mishap.kind == "floor" for mishap in self.mishaps)

    @property
    def truncated(self) -> bool:
        """Whether a limit ended the rollout, or cut its last reply."""
        if (receipt := self.receipt) and receipt.last_reply_cut is None:
            return self.stop in LIMITS or "cut_off_replies" in receipt.behaviour
        return self.stop in LIMITS or bool(receipt and receipt.last_reply_cut)

    @property
    def reward_by_turn(self) -> dict[int, float]:
        """The weighted sum of each turn's rewards, where that is not 0. A floor stands in for these too."""
        sums: dict[int, float] = {}
        for each in () if self.floored else self.turn_rewards:
            sums[each.turn] = sums.get(each.turn, 0.0) + each.weight * each.value
        return {turn: total for turn, total in sorted(sums.items()) if total}


def every_agent(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return [each for outcome in outcomes for each in (outcome, *outcome.others)]


def capped_floors(group: Sequence[Outcome]) -> list[Outcome]:
    """`group`, with no floor above the least reward that an agent of the same role was graded."""
    least: dict[str, float] = {}
    for each in group:
        if each.competes and each.reward is not None and not each.floored:
            least[each.identity.role] = min(each.reward, least.get(each.identity.role, each.reward))
    return [
        msgspec.structs.replace(each, reward=min(each.reward, least.get(each.identity.role, each.reward)))
        if each.floored and each.reward is not None
        else each
        for each in group
    ]
