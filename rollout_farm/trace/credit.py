"""How much a rollout's tokens count in training, where one number does not say it."""

import msgspec

Parts = dict[int, float] | list[float]
"""By turn, counted from 1; or one for each token that takes loss, in the order of the turns."""


class Credit(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an estimator may return for a rollout in place of a number."""

    advantage: float
    weight: float = 1.0
    """What the rollout's policy-gradient loss is multiplied by."""
    advantages: Parts | None = None
    """In place of `advantage`, for the turns or the tokens that it has; and below, of `weight`."""
    weights: Parts | None = None


def values_of(whole: float, parts: Parts | None) -> list[float]:
    """Every value that the rollout or one of its tokens gets."""
    return [whole, *(parts.values() if isinstance(parts, dict) else parts or ())]
