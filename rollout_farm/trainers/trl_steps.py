"""What the adapters for TRL share."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from rollout_farm.errors import ConfigError
from rollout_farm.trainers.link import Link, prune_versions, version_folder
from rollout_farm.trainers.prompts import Prompt
from rollout_farm.trainers.sample import Sample


class WeightSender(TrainerCallback):  # type: ignore[misc]
    """Saves the weights in `weights` after each optimiser step, and publishes them."""

    def __init__(self, link: Link, trainer: Any, weights: str | os.PathLike[str], *, draws: bool = False) -> None:
        self._link, self._trainer, self._weights, self._draws = link, trainer, Path(weights), draws

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._link.must_begin(version := state.global_step):
            folder = self._save(version)
            if self._trainer.accelerator.is_main_process:
                self._link.begin(version, folder, draws=self._draws)
        self._trainer.accelerator.wait_for_everyone()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._link.takes_weights:
            folder = self._save(version := state.global_step)
            if self._trainer.accelerator.is_main_process:
                self._link.publish(version, folder)
                prune_versions(self._weights, version)

    def _save(self, version: int) -> Path:
        folder, accelerator = version_folder(self._weights, version), self._trainer.accelerator
        if accelerator.is_main_process:
            shutil.rmtree(folder, ignore_errors=True)
        accelerator.wait_for_everyone()
        self._trainer.save_model(str(folder), _internal_call=True)  # Or it would push to the Hub.
        accelerator.wait_for_everyone()
        return folder


def refusals(link: Link, args: Any, arguments: Mapping[str, Any]) -> list[tuple[object, str]]:
    """For `Link.refuse`, from a trainer's config and its other arguments."""
    has_dataset = arguments.get("train_dataset") is not None
    theirs = [key for key in ("reward_funcs", "tools", "environment_factory", "eval_dataset") if arguments.get(key)]
    return [
        (link.takes_requests and not has_dataset, 'serve.tasks = "requested" needs a train_dataset'),
        (has_dataset and not link.takes_requests, 'a train_dataset needs serve.tasks = "requested"'),
        (theirs, f"leave out {' and '.join(theirs)}, as the farm's tasksets play, score and evaluate"),
        (args.max_steps <= 0, "set max_steps"),
        (
            link.steps is not None and args.max_steps > link.steps,
            f"set max_steps={link.steps} at most, as serve.steps is",
        ),
    ]


def check_samples(link: Link, samples: Sequence[Sample], temperature: float) -> None:
    link.check(samples, temperature, ["kept_ids"])
    if any(sample.has("kept_ids") for sample in samples):
        for sample in samples:
            if not sample.kept()[1][sample.rl_weights() != 0].all():
                raise ConfigError(
                    f"TRL needs kept ids for every token or for none, and sample {sample['sample_id']} lacks some: "
                    "give every taskset a sampling.top_k, or none a top_k or top_p"
                )


def prompt_of_row(row: Mapping[str, Any]) -> Prompt:
    info = {key: value for key, value in row.items() if key not in ("prompt", "answer", "image", "images")}
    prompt, images = row.get("prompt"), row.get("images") or ([row["image"]] if row.get("image") else [])
    if images:
        from trl.data_utils import prepare_multimodal_messages

        prompt = prepare_multimodal_messages(prompt, images=images)
    return Prompt(prompt, row.get("answer"), info)


def token_fields(row: Sample | None) -> dict[str, Any]:
    """What a rollout function gives for a sample, or for a filler that takes no loss."""
    if row is None:
        return {"prompt_ids": [0], "completion_ids": [0], "logprobs": [0.0], "env_mask": [0]}
    ids, start = row.array("token_ids"), row["prompt_length"]
    return {
        "prompt_ids": ids[:start].tolist(),
        "completion_ids": ids[start:].tolist(),
        "logprobs": row.array("logprobs")[start:].tolist(),
        "env_mask": row.weighted_advantages()[0][start:].astype(int).tolist(),
    }


def farm(farm_reward: list[float | None], **_: Any) -> list[float | None]:
    """The reward function. TRL logs it under this name."""
    return farm_reward
