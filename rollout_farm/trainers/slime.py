"""A step in the shape of slime's samples, and the two hooks through which slime takes it.

ROLLOUT_FARM_RUN=runs/first
--rollout-function-path rollout_farm.trainers.slime.generate_rollout
--custom-reward-post-process-path rollout_farm.trainers.slime.post_process_rewards
"""

import itertools
import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from rollout_farm.errors import ConfigError
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.step import Step

_feed = cache(Feed)


def sample_fields(step: Step) -> list[list[list[dict[str, Any]]]]:
    """For `Sample.from_dict`: by group, then rollout, then branch. A rollout's branches share its `rollout_id`."""
    rollout_ids, indexes = itertools.count(), itertools.count()
    return [
        [
            [
                _fields(sample) | {"group_index": group_index, "rollout_id": rollout_id, "index": next(indexes)}
                for sample in rollout
            ]
            for rollout, rollout_id in zip(group, rollout_ids, strict=False)
        ]
        for group_index, group in enumerate(step.groups())
    ]


def generate_rollout(args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> list[list[list[Any]]]:
    """Here slime's `rollout_id` counts its steps."""
    if evaluation:
        raise ConfigError("slime cannot evaluate through the farm: use [[held_out]] tasksets")
    if not (run := os.environ.get("ROLLOUT_FARM_RUN")):
        raise ConfigError("set ROLLOUT_FARM_RUN, in the environment of slime's Ray job, to the run's output")
    if not args.custom_reward_post_process_path:
        raise ConfigError(
            f"pass --custom-reward-post-process-path {__name__}.post_process_rewards: without it, slime takes "
            "the whole batch as one group whenever a rollout has failed or has several branches"
        )
    make = import_module("slime.utils.types").Sample.from_dict
    groups = sample_fields(_feed(run, None).step(rollout_id))
    return [[[make(fields) for fields in rollout] for rollout in group] for group in groups]


def post_process_rewards(args: Any, samples: Sequence[Any]) -> tuple[list[float], list[float]]:
    """The rewards, and the farm's advantages in place of slime's own normalisation."""
    return [sample.reward for sample in samples], [sample.metadata["advantage"] for sample in samples]


def _fields(sample: Sample) -> dict[str, Any]:
    sample.refuse_images("slime")
    ids, start = sample.array("token_ids"), sample["prompt_length"]
    versions = sorted({span["policy_version"] for span in sample["spans"]} - {None})
    return {
        "tokens": ids.tolist(),
        "response_length": len(ids) - start,
        "loss_mask": sample.array("loss_mask")[start:].astype(int).tolist(),
        "rollout_log_probs": sample.array("logprobs")[start:].tolist(),
        "teacher_log_probs": sample.array("ref_logprobs")[start:].tolist() if sample.has("ref_logprobs") else None,
        # slime wants no row for the last token.
        "rollout_routed_experts": sample.experts()[:-1].astype(np.int32) if sample.has("routed_experts") else None,
        "weight_versions": [str(version) for version in versions],
        "reward": sample["reward"],
        "status": "truncated" if sample["truncated"] else "completed",
        "metadata": {
            "advantage": sample["advantage"],
            "sample_id": sample["sample_id"],
            "source_name": sample["taskset"],
        },
    }
