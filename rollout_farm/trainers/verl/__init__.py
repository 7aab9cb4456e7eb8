"""A step in the shape of verl's agent loop outputs. `python -m rollout_farm.trainers.verl` trains on them."""

from typing import Any

import numpy as np

from rollout_farm.trace.outcome import role_of
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.step import Step


def agent_loop_outputs(step: Step) -> dict[str, dict[str, Any]]:
    """The fields of an `AgentLoopOutput` for each sample, under a key of verl's form `{uid}_{session}_{index}`."""
    return {
        f"{sample['group_id']}-{role_of(sample['agent'])}_{session}_{index}": output_fields(sample)
        for group in step.groups()
        for session, rollout in enumerate(group)
        for index, sample in enumerate(rollout)
    }


def sessions_of(step: Step) -> dict[tuple[int, int], list[Sample]]:
    """By place in the request and member of the group: every branch, under every harness. Empty if it failed."""
    sessions: dict[tuple[int, int], list[Sample]] = {}
    for group in step.requested():
        for member, rollout in enumerate(group.rollouts):
            sessions.setdefault((group.position, member), []).extend(rollout)
    return sessions


def output_fields(sample: Sample) -> dict[str, Any]:
    ids, start, images = sample.array("token_ids"), sample["prompt_length"], sample.open_images()
    return {
        "prompt_ids": ids[:start].tolist(),
        "response_ids": ids[start:].tolist(),
        "response_mask": sample.weighted_advantages()[0][start:].astype(int).tolist(),
        "response_logprobs": sample.array("logprobs")[start:].tolist(),
        "routed_experts": sample.experts().astype(np.int16) if sample.has("routed_experts") else None,
        "multi_modal_data": {"images": images} if images else None,
        "reward_score": sample["reward"],
        # verl counts everybody's messages as turns.
        "num_turns": len({span["node"] for span in sample["spans"] if span["role"] != "system"}),
        "metrics": {},
        "extra_fields": {
            "min_global_steps": sample["policy_start"],
            "max_global_steps": sample["policy_end"],
            "reward_extra_info": dict(sample["rewards"]),
        },
    }
