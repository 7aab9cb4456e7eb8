"""Under top_p or top_k, a trainer needs the ids that each token was drawn among. Servers tell them in three ways.

| Server | Gives | Needs |
|---|---|---|
| Ours | `kept_ids` | Nothing |
| vLLM with --return-sampling-mask | `sampling_mask` | A top_k and a temperature in every request |
| Any other vLLM | The likeliest tokens, with no logprob if not kept | A top_k, and --max-logprobs |
"""

import math
import uuid
from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec.structs import replace

from rollout_farm.engines import wire
from rollout_farm.errors import ApiError, Failure
from rollout_farm.trace.calls import SamplingParams

MASK_FLAG = "--return-sampling-mask"
MASKED_TOP_K, LISTED_TOP_K = 512, 64
"""The top_k of a call that has none, where vLLM needs one. A listed id costs far more than one in a mask."""
MOST_LISTED = 1024
"""vLLM does not check a count of logprobs against its vocabulary, and each costs it time."""
_LEAST_MASS = 0.98


def listed_for(top_k: int) -> int:
    """How many logprobs to ask for. vLLM also keeps all that tie with the last, as many do in bfloat16."""
    return top_k + top_k // 2 + 8


class Truncation:
    """What one model's servers can do. It asks them on the first call that is truncated and will be trained on."""

    def __init__(self, ask: Callable[[wire.Request], Awaitable[wire.Response]], masks: bool) -> None:
        self._ask = ask
        self._way: Literal["ours", "mask", "list"] | None = "mask" if masks else None
        self._can_list: dict[int, bool] = {}

    async def fit(self, sampling: SamplingParams, trains: bool) -> SamplingParams:
        """The settings to sample with. What will be trained on is not truncated unless its kept ids can be had."""
        needs_ids = trains and sampling.truncates
        if needs_ids and self._way is None:
            try:
                choice = await self._probe(0)
            except ApiError as refusal:
                raise Failure("engine", f"it refused a request of ours: {refusal}") from refusal
            self._way = "ours" if choice.kept_ids else "mask" if choice.sampling_mask else "list"
        if self._way == "mask":
            if sampling.temperature == 0:
                return replace(sampling, temperature=1.0, top_k=1)
            return replace(sampling, top_k=sampling.top_k or MASKED_TOP_K)
        if not needs_ids or self._way == "ours":
            return sampling
        top_k = sampling.top_k or LISTED_TOP_K
        if top_k not in self._can_list and listed_for(top_k) <= MOST_LISTED:
            self._can_list[top_k] = await self._lists(listed_for(top_k))
        if self._can_list.get(top_k):
            return replace(sampling, top_k=top_k)
        return replace(sampling, top_p=None, top_k=None)

    def listed(self, sampling: SamplingParams) -> int:
        """How many logprobs of each token give the kept ids, under settings that `fit` gave."""
        return listed_for(sampling.top_k) if self._way == "list" and sampling.top_k else 0

    async def _lists(self, count: int) -> bool:
        try:
            logprobs = (await self._probe(count)).logprobs
        except ApiError:
            return False
        return bool(logprobs and logprobs.content and logprobs.content[0].top_logprobs)

    async def _probe(self, listed: int) -> wire.Choice:
        params = wire.Params(max_tokens=1, top_k=1, logprobs=listed)
        return (await self._ask(wire.Request([41], params, request_id=wire.PROBE_PREFIX + uuid.uuid4().hex))).choices[0]


def kept_in(choice: wire.Choice, listed: bool) -> list[list[int]] | None:
    """For each sampled token, or None if the server told none. Raises ValueError if they do not fit the tokens."""
    ids, kept = choice.token_ids or [], choice.kept_ids or choice.sampling_mask
    if kept is None and listed:
        kept = [_kept_of(entry) for entry in (choice.logprobs and choice.logprobs.content) or ()]
    if kept is None:
        return None
    if len(kept) != len(ids) or not all(token in among for token, among in zip(ids, kept, strict=True)):
        raise ValueError("the engine's kept ids do not hold the tokens that it sampled")
    return kept


def _kept_of(entry: wire.Logprob) -> list[int]:
    kept = {
        each.token_id: each.logprob
        for each in entry.top_logprobs or ()
        if each.token_id is not None and each.logprob is not None and each.logprob > wire.LOGPROB_FLOOR
    }
    if not (mass := sum(math.exp(min(logprob, 0)) for logprob in kept.values())) >= _LEAST_MASS:
        raise ValueError(f"the engine listed only {mass:.0%} of the probability among which it drew a token")
    return list(kept)
