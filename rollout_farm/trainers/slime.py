"""The three hooks through which slime gives the farm its prompts and weights, and takes its steps.

ROLLOUT_FARM_RUN=runs/first
--data-source-path rollout_farm.trainers.slime.DataSource
--rollout-function-path rollout_farm.trainers.slime.generate_rollout
--custom-reward-post-process-path rollout_farm.trainers.slime.post_process_rewards

slime's `rollout_id` counts its steps in these hooks, and tells rollouts apart in a sample.
"""

import itertools
import os
import statistics
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from rollout_farm.errors import ConfigError
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link, rollouts_of
from rollout_farm.trainers.prompts import Prompt, request_prompts
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.step import Step

_DATA_SOURCE = f"--data-source-path {__name__}.DataSource"


class DataSource:
    """slime makes it before it loads a model, and calls `save` after each checkpoint and `load` at its start."""

    def __init__(self, args: Any) -> None:
        if not (run := os.environ.get("ROLLOUT_FARM_RUN")):
            raise ConfigError("set ROLLOUT_FARM_RUN, in the environment of slime's Ray job, to the run's output")
        self._args, self._link, self._version = args, Link(Feed(run, None), "slime"), 0
        _check_arguments(args, self._link)
        self._prompts = import_module("slime.rollout.data_source").RolloutDataSource(args)

    def __len__(self) -> int:
        return len(self._prompts)

    def load(self, rollout_id: int) -> None:
        self._prompts.load(rollout_id)
        self._version = rollout_id + 1
        if self._link.must_begin(self._version):
            self._link.begin(self._version, self._weights(rollout_id), draws=True)

    def save(self, rollout_id: int) -> None:
        self._prompts.save(rollout_id)
        if self._link.takes_weights:
            self._link.publish(rollout_id + 1, self._weights(rollout_id))
        self._version = rollout_id + 1

    def rollouts(self, number: int) -> list[list[dict[str, Any]]]:
        """For `Sample.from_dict`: by rollout, then branch."""
        args, link = self._args, self._link
        if number - self._version > link.lead:
            raise ConfigError(
                f"slime wants step {number} before it has saved version {number - link.lead:g}, which the farm would "
                "wait for: lower --save-interval, raise serve.max_staleness, or use train.py"
            )
        if link.takes_requests:
            drawn = [group[0] for group in self._prompts.get_samples(args.rollout_batch_size)]
            prompts = [Prompt(each.prompt, each.label, each.metadata) for each in drawn]
            request_prompts(link.feed, number, prompts, args.n_samples_per_prompt)
        return _numbered(_filled(self._real_rollouts(link.feed.step(number)), args))

    def _real_rollouts(self, step: Step) -> list[list[dict[str, Any]]]:
        args, rollouts = self._args, rollouts_of(step)
        takes = ["kept_ids"] * (args.rollout_top_p != 1) + ["ref_logprobs"] * _takes_teacher(args)
        self._link.check(itertools.chain(*rollouts), args.rollout_temperature, takes)
        groups = {id: at for at, id in enumerate(dict.fromkeys(rollout[0]["group_id"] for rollout in rollouts))}
        return [
            [_fields(each, args) | self._images(each) | {"group_index": groups[each["group_id"]]} for each in rollout]
            for rollout in rollouts
        ]

    def _images(self, sample: Sample) -> dict[str, Any]:
        if not (images := sample.open_images()):
            return {}
        return {"multimodal_train_inputs": dict(self._processor.image_processor(images=images, return_tensors="pt"))}

    @cached_property
    def _processor(self) -> Any:
        load = import_module("slime.utils.processing_utils").load_processor
        if (processor := load(self._args.hf_checkpoint, trust_remote_code=True)) is None:
            raise ConfigError(f"the rollouts have images, but {self._args.hf_checkpoint} has no processor")
        return processor

    def _weights(self, rollout_id: int) -> Path:
        args = self._args
        return Path(args.hf_checkpoint if rollout_id < 0 else args.save_hf.format(rollout_id=rollout_id))


def generate_rollout(args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> list[list[list[Any]]]:
    if evaluation:
        raise ConfigError("slime cannot evaluate through the farm: use [[held_out]] tasksets")
    if not isinstance(data_source, DataSource):
        raise ConfigError(f"pass {_DATA_SOURCE}, which checks slime's other flags and sends its weights back")
    make = import_module("slime.utils.types").Sample.from_dict
    return [[[make(fields) for fields in rollout] for rollout in data_source.rollouts(rollout_id)]]


def post_process_rewards(args: Any, samples: Sequence[Any]) -> tuple[list[float], list[float]]:
    """The rewards, and the farm's advantages in place of slime's own normalisation."""
    return [sample.reward for sample in samples], [sample.metadata["advantage"] for sample in samples]


def _check_arguments(args: Any, link: Link) -> None:
    rollouts, lead, interval = args.rollout_batch_size * args.n_samples_per_prompt, link.lead, args.save_interval
    ours = link.config["shards"]["groups_per_step"] * link.config["run"]["group_size"]
    weights, requested = link.takes_weights, link.takes_requests
    link.refuse(
        *(
            (getattr(args, name) != path, f"pass --{name.replace('_', '-')} {path}")
            for name, path in (
                ("rollout_function_path", f"{__name__}.generate_rollout"),
                ("custom_reward_post_process_path", f"{__name__}.post_process_rewards"),
            )
        ),
        (not args.debug_train_only, "pass --debug-train-only, or it starts engines of its own"),
        (not args.use_dynamic_batch_size, "pass --use-dynamic-batch-size, as the number of branches varies"),
        (
            link.max_staleness != 0 and not (args.use_rollout_logprobs or args.use_tis),
            "pass --use-tis or --use-rollout-logprobs, or it takes rollouts from older weights as on-policy",
        ),
        (args.advantage_estimator not in ("grpo", "gspo", "cispo"), "use --advantage-estimator grpo, gspo or cispo"),
        (args.dynamic_sampling_filter_path, "drop groups with the farm's [shards], not --dynamic-sampling-filter-path"),
        (args.eval_interval, "evaluate with [[held_out]] tasksets, not --eval-interval"),
        (rollouts % args.global_batch_size, f"make --global-batch-size divide the {rollouts} rollouts of a step"),
        (
            not requested and rollouts != ours,
            f"make --rollout-batch-size times --n-samples-per-prompt {ours}, the rollouts of the farm's step",
        ),
        (requested and not args.prompt_data, 'serve.tasks = "requested" needs --prompt-data'),
        (args.prompt_data and not requested, '--prompt-data needs serve.tasks = "requested"'),
        (requested and args.apply_chat_template, "leave out --apply-chat-template, as the farm applies it"),
        (link.steps is not None and (args.num_rollout or 0) > link.steps, f"pass --num-rollout {link.steps} at most"),
        (weights and not args.rollout_global_dataset, "leave out --disable-rollout-global-dataset"),
        (weights and "{rollout_id}" not in (args.save_hf or ""), "pass --save-hf 'FOLDER/{rollout_id}'"),
        (weights and not 0 < (interval or 0) <= lead + 1, f"pass --save-interval {lead + 1} at most"),
        (
            args.use_rollout_routing_replay and not link.config["model"].get("routed_experts"),
            "--use-rollout-routing-replay needs the farm's model.routed_experts",
        ),
    )


def _takes_teacher(args: Any) -> bool:
    return bool(args.use_opd and args.opd_type == "sglang")


def _fields(sample: Sample, args: Any) -> dict[str, Any]:
    ids, start = sample.array("token_ids"), sample["prompt_length"]
    mask, advantages = sample.weighted_advantages()
    if len(distinct := np.unique(advantages[mask])) > 1:
        raise ConfigError(
            f"sample {sample['sample_id']} has advantages or weights that differ between its tokens, and slime takes "
            "one for a sample: train without rewards for single turns, or with another trainer"
        )
    fields = {
        "tokens": ids.tolist(),
        "response_length": len(ids) - start,
        "loss_mask": mask[start:].astype(int).tolist(),
        "rollout_log_probs": sample.array("logprobs")[start:].tolist(),
        "weight_versions": [str(each) for each in np.unique(sample.policy_versions()) if each >= 0],
        "reward": sample["reward"],
        "status": "truncated" if sample["truncated"] else "completed",
        "metadata": {
            "advantage": float(distinct.sum()),
            "sample_id": sample["sample_id"],
            "source_name": sample["taskset"],
        },
    }
    if sample.has("ref_logprobs"):
        fields["teacher_log_probs"] = sample.array("ref_logprobs")[start:].tolist()
    if args.use_rollout_routing_replay:
        # slime wants no row for the last token.
        fields["rollout_routed_experts"] = sample.experts()[:-1].astype(np.int32)
    if args.rollout_top_p != 1:
        kept, counts = sample.kept()
        fields["rollout_top_p_token_ids"] = kept.tolist()
        fields["rollout_top_p_token_offsets"] = [0, *counts[start:].cumsum().tolist()]
    return fields


def _filled(rollouts: list[list[dict[str, Any]]], args: Any) -> list[list[dict[str, Any]]]:
    """slime drops the rollouts that do not fill an optimiser step. Fillers are spread over those steps."""
    size = args.global_batch_size
    steps = max(1, -(-len(rollouts) // size))
    filler = _filler(statistics.fmean(rollout[-1]["reward"] for rollout in rollouts) if rollouts else 0.0, args)
    shares = [rollouts[at * len(rollouts) // steps : (at + 1) * len(rollouts) // steps] for at in range(steps)]
    return [rollout for share in shares for rollout in share + [[filler]] * (size - len(share))]


def _filler(reward: float, args: Any) -> dict[str, Any]:
    """It takes no loss. With the mean reward, it leaves the one that slime logs as it is."""
    fields = {"tokens": [0, 0], "response_length": 1, "loss_mask": [0], "rollout_log_probs": [0.0], "group_index": -1}
    fields |= {"reward": reward, "status": "failed", "metadata": {"advantage": 0.0, "source_name": "filler"}}
    if _takes_teacher(args):
        fields["teacher_log_probs"] = [0.0]
    if args.use_rollout_routing_replay:
        fields["rollout_routed_experts"] = np.tile(np.arange(args.moe_router_topk), (1, args.num_layers, 1))
    if args.rollout_top_p != 1:
        fields |= {"rollout_top_p_token_ids": [0], "rollout_top_p_token_offsets": [0, 1]}
    return fields


def _numbered(rollouts: list[list[dict[str, Any]]]) -> list[list[dict[str, Any]]]:
    """A rollout's branches share its `rollout_id`, so that it counts once."""
    indexes = itertools.count()
    return [
        [fields | {"rollout_id": at, "index": next(indexes)} for fields in rollout]
        for at, rollout in enumerate(rollouts)
    ]
