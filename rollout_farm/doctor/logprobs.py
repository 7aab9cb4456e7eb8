"""Has each replica read a stored rollout again, and compares its logprobs with those that were stored."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import aiohttp

from rollout_farm.engines.client import TokenEngine
from rollout_farm.engines.routing import Route
from rollout_farm.engines.settings import Model
from rollout_farm.farm.proxy_host import EngineAccess
from rollout_farm.trace.trace import TokenIds, Trace

TOLERANCE = 0.2
"""Of the mean difference. It leaves room for quantised kernels, which decode a little otherwise than they prefill."""
_ENOUGH_TOKENS = 8192


@dataclass(frozen=True, slots=True)
class Sampled:
    ids: TokenIds
    logprobs: dict[int, float]
    """By position, of the tokens that were drawn from the model's own distribution."""


def sampled_of(traces: Iterable[Trace]) -> Sampled | None:
    """The start of the first main branch that has such tokens. It ends before any image."""
    for trace in traces:
        ids, logprobs, end = array("i"), dict[int, float](), 0
        for node in (trace.nodes[index] for index in trace.path(trace.final_node)):
            if (tokens := node.tokens) is None or tokens.unexpanded is not None or end > _ENOUGH_TOKENS:
                break
            start = len(ids) + tokens.body_start
            ids += tokens.ids
            if tokens.logprobs and node.call is not None and not (tokens.forced or tokens.constrained):
                sampling = trace.calls[node.call].sampling
                if sampling.temperature in (None, 1) and not sampling.truncates:
                    logprobs |= enumerate(tokens.logprobs, start)
                    end = start + len(tokens.logprobs)
        if logprobs:
            return Sampled(ids[:end], logprobs)
    return None


async def difference(
    sampled: Sampled, url: str, model: Model, access: EngineAccess, http: aiohttp.ClientSession
) -> float:
    """The mean, over the sampled tokens, between their stored logprobs and those of the replica at `url`."""
    window = access.context_window or len(sampled.ids) + 1
    engine = TokenEngine(model.model_copy(update={"context_window": window, "retries": 0}), access.api_key, http)
    engine.set_replicas([url])
    engine.set_policy(access.policy)
    again = await engine.score(sampled.ids[: window - 1], Route(""))  # The question takes room for one more token.
    gaps = [abs(again[at] - stored) for at, stored in sampled.logprobs.items() if at < len(again)]
    return sum(gaps) / max(len(gaps), 1)
