"""The simulated work and hardware: GLM-4.5-Air on Scale-SWE, on six nodes of eight H200s.

A value marked "published" is that run's, as reported by its makers or set in prime-rl's example config. The rest are
assumptions. They are sized so that a turn takes about 10 s, which is what 512 rollouts in flight (the example's) and
1,000 steps in two days imply. None of them may be changed to suit a scheduler.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.simulator.engine import Costs, Hardware

# Published.
NODES = 6
"""One is the trainer's, and each other holds one replica."""
GROUP_SIZE = 16
GROUPS_PER_STEP = 16
MEAN_TURNS = 35
CONTEXT_WINDOW = 131_072
MAX_STALENESS = 32
TASKS = 20_000
"""Each has an image of its own."""

# Assumed.
TRAINING_SECONDS = 120
"""For one step. The published steps took 173 s on average, so it was less than that."""
UPDATE_SECONDS = 10
"""The pause of every replica for new weights. It empties the prefix cache, as `engines/weights.py` does."""
ACTOR_SECONDS = 5
"""For a sandbox actor or a proxy to start."""
SANDBOX_NODE = (64, 458_752)
"""CPUs and megabytes, as in clusters/aws.yaml. There are as many such nodes as the run asks for."""
SANDBOX = (2, 4096)
OVERCOMMIT = 4
MAX_TURNS = 100
LONG_SHARE = 0.04
LONG_SECONDS = 15 * (TRAINING_SECONDS + UPDATE_SECONDS)
"""In the case of long rollouts, that share of them on any task wait for a tool as long as 15 of the trainer's steps."""

# The model has 46 layers, 96 heads and 8 key heads of width 128, and 12 billion active weights of 106 billion. A token
# takes 188,416 bytes of cache in bfloat16. A node reads 27 TB/s, which is 70% of its peak.
H200 = Hardware(
    cache_tokens=4_500_000,  # 90% of 8 x 141 GB, less 106 GB of FP8 weights and 60 GB to work in.
    block_tokens=16,  # These three are vLLM's defaults on an H200.
    batch_tokens=8192,
    batch_requests=1024,
    costs=Costs(
        iteration=10e-3,  # 4 ms to read the weights, and 6 for kernel launches and the latency of 92 all-reduces.
        prefill_token=18e-6,  # 24 GFLOP at 10% of the FP8 peak, and 3 microseconds of all-reduce traffic.
        decode_token=18e-6,
        decode_context=7e-9,  # Reading one token's cache.
        prefill_context=0.57e-9,  # 2.26 MFLOP of attention at 50% of the bfloat16 peak.
    ),
)
TIGHT = replace(H200, cache_tokens=H200.cache_tokens // 4)


@dataclass(frozen=True)
class LogNormal:
    mean: float
    sigma: float
    most: float = math.inf

    def draw(self, chance, count=None):
        return np.minimum(chance.lognormal(math.log(self.mean) - self.sigma**2 / 2, self.sigma, count), self.most)


# Assumed, for each task.
PROMPT_TOKENS = LogNormal(3000, 0.3)
TASK_TURNS = LogNormal(MEAN_TURNS, 0.4)
PULL_SECONDS = LogNormal(60, 0.8, 900)
"""On a node that lacks the task's image."""
TASK_GRADING_SECONDS = LogNormal(45, 1.0, 900)

# Assumed, for each rollout.
SPREAD = LogNormal(1, 0.3)
"""Of its turns and its grading time, round its task's."""
SETUP_SECONDS = LogNormal(10, 0.5)

# Assumed, for each turn.
REPLY_TOKENS = LogNormal(250, 1.0, 8192)
RESULT_TOKENS = LogNormal(600, 1.2, 8192)
TOOL_SECONDS = LogNormal(3, 1.5, 600)


@dataclass(frozen=True, slots=True)
class Script:
    """What one rollout will do. It is the same under every scheduler."""

    prompt_tokens: int
    pull_seconds: float
    setup_seconds: float
    grading_seconds: float
    turns: list[tuple[int, int, float]]
    """The tokens of the reply and of the tool's result, and the tool's seconds."""


def script_of(seed, task, member):
    of_task, own = np.random.default_rng([seed, task, 0]), np.random.default_rng([seed, task, 1 + member])
    prompt, turns, pull, grading = (
        float(each.draw(of_task)) for each in (PROMPT_TOKENS, TASK_TURNS, PULL_SECONDS, TASK_GRADING_SECONDS)
    )
    count = min(max(round(turns * SPREAD.draw(own)), 1), MAX_TURNS)
    replies, results = (np.ceil(each.draw(own, count)).astype(int) for each in (REPLY_TOKENS, RESULT_TOKENS))
    fitting = int(np.searchsorted(prompt + np.cumsum(replies + results), CONTEXT_WINDOW))
    every = list(zip(replies.tolist(), results.tolist(), TOOL_SECONDS.draw(own, count).tolist(), strict=True))
    setup, spread = float(SETUP_SECONDS.draw(own)), float(SPREAD.draw(own))
    return Script(round(prompt), pull, setup, grading * spread, every[:fitting])
