"""A source of rollouts for an unchanged `GRPOTrainer`, whose hook takes one row of text for each rollout."""

import os
from typing import Any

from datasets import Dataset  # type: ignore[import-untyped]
from transformers import TrainerCallback

from rollout_farm.errors import ConfigError
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.trl_steps import WeightSender, farm, token_fields

_INSTEAD = "rollout_farm.trainers.trl_grpo.FarmGRPOTrainer"


class TrlSource(TrainerCallback):  # type: ignore[misc]
    """With `weights`, each step's weights are saved in that folder and published.

    TRL takes every rollout as sampled by the weights that it is training. Older ones are refused, unless `off_policy`.
    """

    def __init__(self, feed: Feed, weights: str | os.PathLike[str] | None = None, *, off_policy: bool = False) -> None:
        self._feed, self._weights, self._off_policy = feed, weights, off_policy
        self._sender: WeightSender | None = None

    def trainer_arguments(self) -> dict[str, Any]:
        """For `GRPOTrainer(model, args=..., **source.trainer_arguments())`."""
        self._link = link = Link(self._feed, "TrlSource")
        if link.takes_weights and link.max_staleness != 0:
            self._refuse_stale(
                f"serve.max_staleness is {'unset' if link.max_staleness is None else link.max_staleness}"
            )
        sections = [link.config, *(taskset.get("run", {}) for taskset in link.config.get("tasksets", ()))]
        shaped = any(_is_shaped(Advantages.model_construct(**each.get("advantages") or {})) for each in sections)
        link.refuse(
            (link.takes_requests, f"use {_INSTEAD} to request tasks"),
            (shaped, f"use {_INSTEAD}, as TRL would work out advantages without the farm's [advantages]"),
        )
        # The farm chooses the tasks. TRL's prompts only say how many rows it wants.
        prompts = Dataset.from_dict({"prompt": [""] * self._feed.run.config["shards"]["groups_per_step"]})
        return {"train_dataset": prompts, "rollout_func": self.rollouts, "reward_funcs": farm, "callbacks": [self]}

    def rollouts(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """TRL repeats each prompt `num_generations` times, and gives each process a slice of the result."""
        processes, config = trainer.accelerator.num_processes, self._feed.run.config
        self._check(trainer, len(prompts) * processes, config)
        number, size = trainer.state.global_step, config["run"]["group_size"]
        if self._sender is None and self._weights is not None:
            self._sender = WeightSender(self._link, trainer, self._weights)
            self._sender.on_train_begin(trainer.args, trainer.state, trainer.control)
        groups = self._feed.step(number).groups(by="agent")
        if len(groups) > config["shards"]["groups_per_step"] or any(len(group) > size for group in groups):
            raise ConfigError(f"step {number} has more agents or rollouts than TRL's hook has rows: use {_INSTEAD}")
        samples = [sample for group in groups for rollout in group for sample in rollout]
        self._link.check(samples, trainer.args.temperature, ["kept_ids"])
        if any(each["branch_count"] > 1 or each.has("image_order") or not each.is_uniform() for each in samples):
            raise ConfigError(f"step {number} has branches, images or rewards for single turns: use {_INSTEAD}")
        versions = [sample["policy_start"] for sample in samples]
        if (oldest := min(set(versions) - {None}, default=number)) < number:
            self._refuse_stale(f"step {number} has tokens from version {oldest} of the weights")
        places = [group[at] if at < len(group) else None for group in groups for at in range(size)]
        places += [None] * (len(prompts) * processes - len(places))
        first = trainer.accelerator.process_index * len(prompts)
        rows = [_row(rollout) for rollout in places[first : first + len(prompts)]]
        return {key: [row[key] for row in rows] for key in rows[0]}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._sender:
            self._sender.on_step_end(args, state, control)

    def _refuse_stale(self, finding: str) -> None:
        if not self._off_policy:
            raise ConfigError(
                f"{finding}, but TRL does not correct for rollouts from older weights: use `serve` with "
                "serve.max_staleness = 0, or accept the bias with TrlSource(..., off_policy=True)"
            )

    def _check(self, trainer: Any, rows: int, config: dict[str, Any]) -> None:
        if not trainer.model.training:
            raise ConfigError("TRL cannot evaluate through the farm: use [[held_out]] tasksets")
        args, size = trainer.args, config["run"]["group_size"]
        for name, found, needed, reason in (
            ("num_generations", args.num_generations, size, "run.group_size"),
            ("generation_batch_size", rows, size * config["shards"]["groups_per_step"], "the rollouts of a step"),
            ("temperature", args.temperature, (config["sampling"] or {}).get("temperature", 1.0), "the run's"),
            ("steps_per_generation", args.steps_per_generation, args.gradient_accumulation_steps, "one update a step"),
            ("num_iterations", args.num_iterations, 1, "one update a step"),
        ):
            if found != needed:
                raise ConfigError(f"GRPOConfig.{name} is {found}, but must be {needed} ({reason})")


def _is_shaped(advantages: Advantages) -> bool:
    """Whether they are more than TRL makes of the rewards. Masks show in the samples."""
    plain = advantages.estimator in ("mean", "scaled", "leave-one-out")
    return bool(not plain or advantages.length_penalty or advantages.overlong or advantages.within_rollout)


def _row(rollout: list[Sample] | None) -> dict[str, Any]:
    # TRL's groups have a fixed size. It keeps a row whose reward is None out of the baseline.
    sample = rollout[0] if rollout else None
    return token_fields(sample) | {"farm_reward": sample and sample["reward"]}
