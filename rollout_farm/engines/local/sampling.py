"""Samples a token for each row of logits, and gives its logprob under the distribution that it was drawn from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rollout_farm.engines import wire

_GREEDY_BELOW = 1e-5


class Drawn(NamedTuple):
    token: int
    logprob: float
    kept: list[int] | None
    """The ids that it was drawn among, under top_p or top_k."""


def sample(logits: torch.Tensor, params: Sequence[wire.Params], draws: Sequence[float]) -> list[Drawn]:
    """`draws` are uniform in [0, 1): each request brings its own, so that its batch does not change what it gets."""
    greedy = [each.temperature < _GREEDY_BELOW for each in params]
    temperatures = [1.0 if top else each.temperature for each, top in zip(params, greedy, strict=True)]
    logits = logits / logits.new_tensor(temperatures)[:, None]
    kept = [
        _truncate(row, each.top_k, each.top_p) if each.temperature and (each.top_k > 0 or each.top_p < 1) else None
        for row, each in zip(logits, params, strict=True)
    ]
    logprobs = logits.log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    targets = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True).clamp_(max=logits.shape[1] - 1)
    for index, top in enumerate(greedy):
        if top:
            tokens[index] = logits[index].argmax()
    return list(map(Drawn, tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), kept))


def _truncate(logits: torch.Tensor, top_k: int, top_p: float) -> list[int]:
    """In place. It gives the ids that are left."""
    if 0 < top_k < len(logits):
        logits.masked_fill_(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        logits[order[1:][probabilities.cumsum(-1)[:-1] >= top_p]] = -torch.inf
    return list(logits.isfinite().nonzero()[:, 0].tolist())
