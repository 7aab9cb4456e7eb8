"""A source of rollouts for TRL's `GRPOTrainer`. One step of the run is one optimiser step."""

import os
import shutil
from pathlib import Path
from typing import Any

from datasets import Dataset  # type: ignore[import-untyped]
from transformers import TrainerCallback

from rollout_farm.errors import ConfigError
from rollout_farm.store.manifest import require_manifest
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.sample import Sample, final_branch

# Replicas hold on to the two adapters before the newest, and vLLM may read one from its folder again.
_VERSIONS_KEPT = 3


class TrlSource(TrainerCallback):  # type: ignore[misc]
    """With `weights`, each step's weights are saved in that folder and published.

    TRL takes every rollout as sampled by the weights that it is training. Older ones are refused, unless `off_policy`.
    """

    def __init__(self, feed: Feed, weights: str | os.PathLike[str] | None = None, *, off_policy: bool = False) -> None:
        self._off_policy = off_policy
        self._feed, self._weights = feed, None if weights is None else Path(weights)
        self._trainer: Any = None

    def trainer_arguments(self) -> dict[str, Any]:
        """For `GRPOTrainer(model, args=..., **source.trainer_arguments())`."""
        manifest = require_manifest(self._feed.run.folder)
        if manifest.get("command") == "serve" and (allowed := manifest["config"]["serve"].get("max_staleness", 0)) != 0:
            self._refuse_stale(f"serve.max_staleness is {allowed}")
        # The farm chooses the tasks. TRL's prompts only say how many rows it wants.
        prompts = Dataset.from_dict({"prompt": [""] * self._feed.run.config["shards"]["groups_per_step"]})
        return {"train_dataset": prompts, "rollout_func": self.rollouts, "reward_funcs": farm, "callbacks": [self]}

    def rollouts(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """TRL repeats each prompt `num_generations` times, and gives each process a slice of the result."""
        processes, config = trainer.accelerator.num_processes, self._feed.run.config
        self._check(trainer, len(prompts) * processes, config)
        number, size = trainer.state.global_step, config["run"]["group_size"]
        if self._trainer is None:
            self._trainer = trainer
            if number:  # It has resumed, and the farm may never have got these weights.
                self._publish(number)
        groups = self._feed.step(number).groups(by="agent")
        if len(groups) > config["shards"]["groups_per_step"]:
            raise ConfigError(f"step {number} has several agents in a rollout, and TRL has room for one")
        versions = [sample["policy_start"] for group in groups for rollout in group for sample in rollout]
        if (oldest := min(set(versions) - {None}, default=number)) < number:
            self._refuse_stale(f"step {number} has tokens from version {oldest} of the weights")
        places = [group[at] if at < len(group) else None for group in groups for at in range(size)]
        places += [None] * (len(prompts) * processes - len(places))
        first = trainer.accelerator.process_index * len(prompts)
        rows = [_row(rollout) for rollout in places[first : first + len(prompts)]]
        return {key: [row[key] for row in rows] for key in rows[0]}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._publish(state.global_step)

    def _publish(self, version: int) -> None:
        if self._weights is None:
            return
        folder = self._weights / f"version-{version}"
        self._trainer.save_model(str(folder))
        self._trainer.accelerator.wait_for_everyone()
        if self._trainer.accelerator.is_main_process:
            self._feed.publish(
                version, folder, kind="lora" if (folder / "adapter_config.json").exists() else "checkpoint"
            )
            shutil.rmtree(self._weights / f"version-{version - _VERSIONS_KEPT}", ignore_errors=True)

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


def farm(farm_reward: list[float | None], left_out: list[int], log_metric: Any, **_: Any) -> list[float | None]:
    """The reward function. TRL logs it under this name."""
    log_metric("farm/left_out_tokens", sum(left_out) / len(left_out))
    return farm_reward


def _row(rollout: list[Sample] | None) -> dict[str, Any]:
    if rollout is None:
        # TRL's groups have a fixed size. It keeps a row whose reward is None out of the baseline.
        row = {"prompt_ids": [0], "completion_ids": [0], "logprobs": [0.0], "env_mask": [0]}
        return row | {"farm_reward": None, "left_out": 0}
    sample, mask, left_out = final_branch(rollout)
    sample.refuse_images("TRL")
    ids, start = sample.array("token_ids"), sample["prompt_length"]
    return {
        "prompt_ids": ids[:start].tolist(),
        "completion_ids": ids[start:].tolist(),
        "logprobs": sample.array("logprobs")[start:].tolist(),
        "env_mask": mask[start:].astype(int).tolist(),
        "farm_reward": sample["reward"],
        "left_out": left_out,
    }
