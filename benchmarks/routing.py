"""Synthetic routed experts, in the shape of GLM-4.5-Air's: 45 layers, each of which chooses 8 of 128.

The skew is the one figure that we found for 128 experts: a Gini coefficient of 0.76 for their loads, on Gemma 4 26B-A4B
(llama.cpp's issue 20757, as github.com/nibor1896/Crow/issues/23 quotes it). Each layer has other favourites. A token's
experts are listed best first, and do not depend on the token or its neighbours, so only the skew can be compressed.
"""

from statistics import NormalDist

import numpy as np

LAYERS, TOP_K, EXPERTS = 45, 8, 128
GINI = 0.76


def routes(tokens, gini=GINI):
    """Of shape (tokens, layers, top-k)."""
    draw, low, high = np.random.default_rng(0), 0.0, 8.0
    liking = np.array([NormalDist().inv_cdf((rank + 0.5) / EXPERTS) for rank in range(EXPERTS)], np.float32)
    noise = draw.gumbel(size=(max(tokens, 2048), EXPERTS)).astype(np.float32)

    def chosen(spread, count):
        return np.argsort(-(spread * liking + noise[:count]))[:, :TOP_K].astype(np.uint8)

    for _ in range(12):
        spread = (low + high) / 2
        low, high = (spread, high) if _gini(chosen(spread, 2048)) < gini else (low, spread)
    pool = chosen(spread, tokens)
    return np.stack([draw.permutation(EXPERTS).astype(np.uint8)[draw.permutation(pool)] for _ in range(LAYERS)], 1)


def _gini(ids):
    loads = np.bincount(ids.ravel(), minlength=EXPERTS)
    return np.abs(loads[:, None] - loads).mean() / (2 * loads.mean())
