"""Turns the rewards of one group into advantages: penalties, an estimator, a tree, turn rewards, masks, floors."""

import inspect
import math
from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace
from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.plugins import load_object
from rollout_farm.scoring.estimators import OF_A_GROUP, against_running_mean, by_user
from rollout_farm.scoring.tree import Segments, segments_of
from rollout_farm.settings import Settings, config_folder
from rollout_farm.trace.credit import Credit, values_of
from rollout_farm.trace.outcome import Outcome, capped_floors

_BUILT_IN = (*OF_A_GROUP, "rae")


class Overlong(Settings):
    """DAPO's soft penalty: nothing up to `max_tokens - buffer` sampled tokens, and all of it from `max_tokens`."""

    max_tokens: PositiveInt
    """A rollout that samples this many tokens gets the whole penalty. Tool results do not count."""
    buffer: PositiveInt
    """The penalty rises from nothing over this many tokens before `max_tokens`."""
    penalty: float = Field(1.0, ge=0, allow_inf_nan=False)
    """At most this much is taken from a reward."""

    @model_validator(mode="after")
    def _buffer_fits(self) -> Self:
        if self.buffer > self.max_tokens:
            raise ValueError(f"buffer ({self.buffer}) is the last part of max_tokens, so at most {self.max_tokens}")
        return self

    def of(self, tokens: int) -> float:
        return self.penalty * min(max(tokens - self.max_tokens + self.buffer, 0) / self.buffer, 1)


class Advantages(Settings):
    """The `[advantages]` section."""

    estimator: str = "mean"
    """`mean` subtracts the group's mean reward. `scaled` also divides by its standard deviation, and `max-rl` by the
    mean. `leave-one-out` subtracts the mean of the others, and `rae` a running mean of the role's rewards.
    `file.py:function` is called with (rewards, outcomes), and returns a number or an `rf.Credit` for each.
    """
    decay: float = Field(0.95, ge=0, lt=1)
    """After each reward, the running mean of `rae` keeps this share of itself, and takes the rest from the reward."""
    within_rollout: tuple[str, ...] = ()
    """Agents of these roles are compared only within their own rollout, as the solvers of one proposal should be."""
    length_penalty: float = Field(0.0, ge=0)
    """Before the estimator runs, this much is taken from the reward of the rollout that sampled the most tokens in its
    group, and from the others in proportion to their tokens.
    """
    overlong: Overlong | None = None
    """This is DAPO's penalty for coming near a limit of tokens, as in `{ max_tokens = 20480, buffer = 4096 }`."""
    mask_truncated: bool = False
    """If true, a rollout that a limit ended, or whose last reply was cut, gets the weight 0 and the advantage 0. Its
    reward still counts in the baseline.
    """

    @field_validator("estimator")
    @classmethod
    def _find_estimator(cls, estimator: str, info: ValidationInfo) -> str:
        if estimator in _BUILT_IN:
            return estimator
        source, _, name = estimator.rpartition(":")
        if not source:
            raise ValueError(f"{estimator!r} should be one of {', '.join(_BUILT_IN)}, or 'file.py:function'")
        try:
            function = load_object(estimator, config_folder(info))
        except ConfigError as error:
            raise ValueError(str(error)) from error
        if not callable(function):
            raise ValueError(f"{estimator} is not a function")
        try:
            inspect.signature(function).bind([], [])
        except TypeError as error:
            raise ValueError(f"{estimator} should take (rewards, outcomes): {error}") from None
        except ValueError:
            pass  # Some compiled functions have no signature.
        return f"{config_folder(info) / source}:{name}" if source.endswith(".py") else estimator

    def compute(self, outcomes: Sequence[Outcome], baselines: dict[str, float] | None = None) -> list[float | Credit]:
        """For each outcome of a group its advantage, or a Credit if that is not all. Agents of one role are compared.

        `baselines` holds the running means of `rae`, by taskset and role, and is updated.
        An outcome without a score, or held back, is in no baseline. Its place holds 0.0, and it gives no sample.
        One that got the floor is never ahead of one that was graded, whatever the settings and the estimator.
        """
        outcomes, baselines = capped_floors(outcomes), {} if baselines is None else baselines
        by_role: dict[str, list[int]] = {}
        for place, outcome in enumerate(outcomes):
            if outcome.competes and outcome.reward is not None:
                by_role.setdefault(outcome.identity.role, []).append(place)
        results: list[float | Credit] = [0.0] * len(outcomes)
        for places in by_role.values():
            credits = self._of_role([outcomes[place] for place in places], baselines)
            for place, credit in zip(places, credits, strict=True):
                results[place] = credit.advantage if credit == Credit(credit.advantage) else credit
        return results

    def _of_role(self, members: list[Outcome], baselines: dict[str, float]) -> list[Credit]:
        if len({(member.identity.rollout_id, member.identity.agent) for member in members}) < len(members):
            raise RunError(f"the group {members[0].identity.group_id} has two scores for one rollout")
        apart = members[0].identity.role in self.within_rollout
        peers: dict[str, list[int]] = {}
        for at, member in enumerate(members):
            peers.setdefault(member.identity.rollout_id if apart else "", []).append(at)
        rewards, credits = self._penalised(members), dict[int, Credit]()
        for places in peers.values():
            estimated = self._estimate([rewards[at] for at in places], [members[at] for at in places], baselines)
            credits.update(zip(places, estimated, strict=True))
        shaped = [self._shaped(credits[at], member) for at, member in enumerate(members)]
        for at, segments in enumerate(segments_of(members, [credits[at].advantage for at in sorted(credits)]) or ()):
            if credits[at].advantages is None:
                shaped[at] = self._by_segment(shaped[at], members[at], segments)
        return _floors_last(shaped, members)

    def _penalised(self, members: list[Outcome]) -> list[float]:
        lengths = [member.receipt.output_tokens if member.receipt else 0 for member in members]
        longest = max(*lengths, 1)
        rewards = [
            (member.reward or 0.0)
            - self.length_penalty * length / longest
            - (self.overlong.of(length) if self.overlong else 0.0)
            for member, length in zip(members, lengths, strict=True)
        ]
        pairs = list(zip(rewards, members, strict=True))
        least = min((reward for reward, member in pairs if not member.floored), default=math.inf)
        return [min(reward, least) if member.floored else reward for reward, member in pairs]

    def _estimate(self, rewards: list[float], members: list[Outcome], baselines: dict[str, float]) -> list[Credit]:
        if self.estimator in OF_A_GROUP:
            return list(map(Credit, OF_A_GROUP[self.estimator](rewards)))
        if self.estimator != "rae":
            return by_user(self.estimator, rewards, members)
        key = f"{members[0].identity.taskset}/{members[0].identity.role}"
        advantages, baselines[key] = against_running_mean(rewards, baselines.get(key, 0.0), self.decay)
        return list(map(Credit, advantages))

    def _shaped(self, credit: Credit, member: Outcome) -> Credit:
        if self._is_masked(member):
            # With no advantage either, it is masked even for a trainer that takes no weights.
            return Credit(0.0, weight=0.0)
        if credit.advantages is None and (turns := member.reward_by_turn):
            return replace(credit, advantages={turn: credit.advantage + reward for turn, reward in turns.items()})
        return credit

    def _by_segment(self, credit: Credit, member: Outcome, segments: Segments) -> Credit:
        """A mask spares the turns that other rollouts share, as they take loss only here."""
        masked, rewards = self._is_masked(member), member.reward_by_turn
        turns = segments.shared | ({} if masked else segments.own)
        credit = replace(credit, advantages={turn: own + rewards.get(turn, 0.0) for turn, own in turns.items()} or None)
        return replace(credit, weights=dict.fromkeys(turns, 1.0) or None) if masked else credit

    def _is_masked(self, member: Outcome) -> bool:
        return self.mask_truncated and member.truncated and not member.floored


def _floors_last(credits: list[Credit], members: list[Outcome]) -> list[Credit]:
    """No token of a floored rollout is ahead of any token of a graded one, with or without their weights."""
    graded = [credit for credit, member in zip(credits, members, strict=True) if not member.floored]
    if len(graded) in (0, len(credits)):
        return credits
    least = min(map(_least, graded))
    return [
        Credit(min(_least(credit), least)) if member.floored else credit
        for credit, member in zip(credits, members, strict=True)
    ]


def _least(credit: Credit) -> float:
    advantage, weights = min(values_of(credit.advantage, credit.advantages)), values_of(credit.weight, credit.weights)
    return min(advantage, advantage * min(weights), advantage * max(weights))
