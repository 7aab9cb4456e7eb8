"""The engines' own limit: the least time in which any scheduler could get given rollouts out of them.

It grants all that could go right. Every token is computed once, and a group's prompt once for the whole group. New
weights cost nothing, no engine ever waits, and an agent that runs a tool takes no cache. What remains is the cost of
the tokens themselves, and of iterations. An iteration can decode only for contexts that are in the cache together, so
there are at least as many as it takes for every sampled token's own context to pass through a full cache.
"""

from typing import NamedTuple

import numpy as np


class Work(NamedTuple):
    """Seconds of one engine."""

    prefill: float
    decode: float
    iterations: float


def least_work(group, hardware):
    """`group` holds the scripts of one task's rollouts."""
    costs, prompt = hardware.costs, group[0].prompt_tokens
    prefill, decode, passed = prompt * (costs.prefill_token + costs.prefill_context * prompt / 2), 0, 0
    for script in group:
        replies, results, _ = np.array(script.turns).T
        ends = prompt + np.cumsum(replies + results)
        # No call reads the last result. A reply's first token comes with the prompt's last.
        prefill += (results * (costs.prefill_token + costs.prefill_context * (ends - results / 2)))[:-1].sum()
        decoded, context = replies - 1, ends - results - replies / 2
        decode += decoded @ (costs.decode_token + costs.decode_context * context)
        passed += decoded @ (context - prompt)
    return Work(float(prefill), float(decode), float(costs.iteration * passed / hardware.cache_tokens))
