"""TRL's `GRPOTrainer`, on every branch that the farm makes. One step of the run is one optimiser step."""

import math
import os
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset  # type: ignore[import-untyped]
from trl import GRPOTrainer

from rollout_farm.errors import ConfigError
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link, rollouts_of
from rollout_farm.trainers.prompts import request_prompts
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.trl_steps import WeightSender, check_samples, farm, prompt_of_row, refusals, token_fields


class FarmGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """Its loss takes the farm's advantages, and the farm's logprobs as those of the old policy."""

    def __init__(
        self, model: Any, *, feed: Feed, args: Any, weights: str | os.PathLike[str] | None = None, **arguments: Any
    ) -> None:
        self._link = link = Link(feed, "TRL")
        link.refuse(
            *refusals(link, args, arguments),
            (args.use_vllm, "set use_vllm=False, as the farm has the engines"),
            (args.loss_type not in ("dapo", "cispo"), "use loss_type 'dapo' or 'cispo', which count tokens, not rows"),
            (
                args.mask_truncated_completions,
                "mask rollouts in the farm's [advantages], not mask_truncated_completions",
            ),
            (
                args.num_iterations != 1 or args.steps_per_generation != args.gradient_accumulation_steps,
                "leave num_iterations and steps_per_generation unset, for one update a step",
            ),
        )
        if not link.takes_requests:
            arguments["train_dataset"] = Dataset.from_dict({"prompt": [""] * args.generation_batch_size})
        super().__init__(model, args=args, **arguments | {"reward_funcs": farm, "rollout_func": self._rollouts})
        self.add_callback(WeightSender(link, self, weights or Path(args.output_dir) / "farm", draws=True))
        self._rows: list[Sample | None] = []
        """This process's share of the step. None is a filler."""

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        """TRL is given a row for each branch, in place of its own prompts."""
        link, number, processes = self._link, self.state.global_step, self.accelerator.num_processes
        if link.takes_requests:
            drawn = gather_object(inputs)[:: self.num_generations]
            if self.accelerator.is_main_process:
                request_prompts(link.feed, number, [prompt_of_row(row) for row in drawn], self.num_generations)
        rollouts = rollouts_of(link.feed.step(number))
        samples = [sample for rollout in rollouts for sample in rollout]
        check_samples(link, samples, self.temperature)
        if not self._is_vlm and any(sample.has("image_order") for sample in samples):
            raise ConfigError(f"step {number} has images, so give TRL the model's processor as processing_class")
        unit = math.lcm(processes * self.args.steps_per_generation, self.num_generations)
        rows = [*samples, *[None] * (-len(samples) % unit if samples else unit)]
        self._rows = rows[self.accelerator.process_index :: processes]
        reward = statistics.fmean(rollout[-1]["reward"] for rollout in rollouts) if rollouts else 0.0
        batch: dict[str, Any] = super()._generate_and_score_completions([_input(row, reward) for row in self._rows])
        self._metrics["train"]["reward"][-1] = reward  # TRL's would count a rollout once for each branch.
        batch["old_per_token_logps"] = logprobs = batch["sampling_per_token_logps"]
        batch["advantages"] = torch.zeros_like(logprobs)
        for at, row in enumerate(self._rows):
            if row is not None:
                advantages = row.weighted_advantages()[1][row["prompt_length"] :]
                batch["advantages"][at, : len(advantages)] = torch.from_numpy(advantages)
        return batch

    def _rollouts(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        rows = [token_fields(row) for row in self._rows]
        return {key: [row[key] for row in rows] for key in rows[0]}

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        """TRL takes no kept ids from a rollout function. They are the sixth of what this returns."""
        generated = list(super()._generate(prompts))
        if any(row and row.has("kept_ids") for row in self._rows):
            generated[5] = [_kept_ids(row) for row in self._rows]
        return tuple(generated)

    def _get_per_token_logps_and_entropies(self, model: Any, input_ids: Any, *args: Any, **inputs: Any) -> Any:
        """TRL has marked the image tokens of its stand-in for the prompt, and not those of our rows."""
        for key in ("token_type_ids", "mm_token_type_ids"):
            if inputs.get(key) is not None:
                inputs[key] = (input_ids == self.processing_class.image_token_id).long()
        return super()._get_per_token_logps_and_entropies(model, input_ids, *args, **inputs)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        """TRL trims a micro-batch's padding, but not from advantages for single tokens."""
        advantages = inputs["advantages"][:, : inputs["completion_ids"].shape[1]]
        return super()._compute_loss(model, inputs | {"advantages": advantages})


def _input(row: Sample | None, mean_reward: float) -> dict[str, Any]:
    images, reward = (row.open_images(), row["reward"]) if row else ([], mean_reward)
    return {"prompt": [{"role": "user", "content": ""}], "images": images, "farm_reward": reward}


def _kept_ids(row: Sample | None) -> list[list[int]]:
    """For each token of the completion. One that was not sampled keeps itself."""
    if row is None:
        return [[0]]
    ids, counts = row.kept()
    pairs = zip(np.split(ids, counts.cumsum()[:-1]), row.array("token_ids").tolist(), strict=True)
    return [kept.tolist() or [token] for kept, token in pairs][row["prompt_length"] :]
