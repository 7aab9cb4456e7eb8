"""TRL's `AsyncGRPOTrainer`, on the farm's steps. The farm plays the next ones while it trains.

TRL's queue would cut optimiser steps wherever its token budget ends. Here one step of the run is one optimiser step,
in as many micro-batches as it takes, so that versions and checkpoints mean the same to both sides.
"""

import itertools
import os
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from datasets import Dataset  # type: ignore[import-untyped]
from torch.utils.data import DataLoader
from trl import AsyncGRPOTrainer
from trl.trainer.async_grpo_trainer import DataCollatorForRollout, TreeRow, _TrainBeginCallback

from rollout_farm.errors import ConfigError
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link, rollouts_of
from rollout_farm.trainers.prompts import request_prompts
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.trl_steps import WeightSender, check_samples, prompt_of_row, refusals


class FarmAsyncGRPOTrainer(AsyncGRPOTrainer):  # type: ignore[misc]
    # TRL sets up NCCL to a vLLM of its own unless it thinks that it sends adapters.
    _lora_sync = property(lambda self: True, lambda self, value: None)

    def __init__(
        self, model: Any, *, feed: Feed, args: Any, weights: str | os.PathLike[str] | None = None, **arguments: Any
    ) -> None:
        self._link = link = Link(feed, "TRL's asynchronous trainer")
        link.refuse(
            *refusals(link, args, arguments),
            (args.score_centering, "set score_centering=False, as shards lack the sampler's other logprobs"),
            (args.token_budget is None, "set token_budget to the most tokens of a micro-batch"),
            (
                args.gradient_accumulation_steps != 1,
                "leave gradient_accumulation_steps at 1: a step takes what it needs",
            ),
            (args.weight_sync_steps != 1, "leave weight_sync_steps at 1"),
        )
        self._tasks: Any = arguments.get("train_dataset")
        self._next_request = 0
        stand_ins = {"train_dataset": Dataset.from_dict({"prompt": [""]}), "reward_funcs": _unused}
        super().__init__(model, args=args, **arguments | stand_ins)
        link.refuse((self.is_deepspeed_enabled, "use FSDP or DDP: DeepSpeed would update after each micro-batch"))
        self.remove_callback(_TrainBeginCallback)
        self.add_callback(WeightSender(link, self, weights or Path(args.output_dir) / "farm"))
        self._rollout_dataset = SimpleNamespace(wait_s=0.0, step_tokens=0)

    def _init_lora_sync(self, model: Any) -> bool:
        return True

    def _sync_weight(self) -> None:
        """`WeightSender` does that."""

    def get_train_dataloader(self) -> Any:
        return DataLoader(range(self.args.max_steps))

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> tuple[list[Any], Any]:
        if (number := self.state.global_step) >= self.args.max_steps:
            return [], None
        if self._tasks is not None and self.accelerator.is_main_process:
            self._request_ahead(number)
        began, rollouts = time.monotonic(), rollouts_of(self._link.feed.step(number))
        self._rollout_dataset.wait_s = time.monotonic() - began
        check_samples(self._link, list(itertools.chain(*rollouts)), self.temperature)
        self._metrics["train"]["reward"] += [rollout[-1]["reward"] for rollout in rollouts]
        groups: dict[str, int] = {}
        examples = [
            self._example(sample, number << 32 | groups.setdefault(sample["group_id"], len(groups)))
            for sample in itertools.chain(*rollouts)
            if sample.rl_weights().any()
        ]
        tokens = sum(len(example["advantage"]) for example in examples)
        return [{"rows": self._packed(examples)}], torch.tensor(float(tokens), device=device)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any) -> Any:
        processes, mine = self.accelerator.num_processes, self.accelerator.process_index
        collate = DataCollatorForRollout(
            self.processing_class.pad_token_id,
            processes,
            metrics=self._metrics["train"],
            token_budget=self.args.token_budget,
        )
        loss = 0.0
        for first in range(0, len(inputs["rows"]), processes):
            batch = collate([inputs["rows"][first : first + processes]])
            own = {key: values[mine : mine + 1] for key, values in batch.items()}
            loss += super().training_step(model, own, num_items_in_batch)
        return loss

    def _request_ahead(self, number: int) -> None:
        """The dataset is shuffled for each epoch, by the seed alone, so that a restart asks for the same."""
        link, count = self._link, len(self._tasks)
        size, end = link.config["shards"]["groups_per_step"], min(number + int(link.lead) + 1, self.args.max_steps)
        for step in range(max(number, self._next_request), end):
            places = [divmod(at, count) for at in range(step * size, (step + 1) * size)]
            epochs = {epoch for epoch, _ in places}
            orders = {epoch: np.random.default_rng([self.args.seed, epoch]).permutation(count) for epoch in epochs}
            prompts = [prompt_of_row(self._tasks[int(orders[epoch][at])]) for epoch, at in places]
            request_prompts(link.feed, step, prompts, self.args.num_generations)
        self._next_request = end

    def _example(self, sample: Sample, group: int) -> dict[str, Any]:
        sample.refuse_images(self._link.name)
        ids, (mask, advantages) = sample.array("token_ids"), sample.weighted_advantages()
        if len(ids) > self.args.token_budget:
            raise ConfigError(
                f"sample {sample['sample_id']} has {len(ids)} tokens, which is over token_budget "
                f"({self.args.token_budget}): raise that, or lower model.context_window"
            )
        return _example(ids, mask, sample.array("logprobs"), advantages, sample.kept(), group)

    def _packed(self, examples: list[dict[str, Any]]) -> list[Any]:
        """A row for each process in each micro-batch. Branches and rollouts in one row share their common start."""
        processes, rows = self.accelerator.num_processes, [TreeRow()]
        for example in examples:
            if not rows[-1].fits(example, self.args.token_budget):
                rows.append(TreeRow())
            rows[-1].add(example)
        rows += [TreeRow() for _ in range(-len(rows) % processes)]
        for row in rows:
            if not row.samples:  # TRL's loss needs a token.
                zeros = np.zeros(2)
                row.add(_example(zeros, np.array([False, True]), zeros, zeros, (zeros[:0], zeros), -1))
        return sorted(rows, key=lambda row: -row.load)


def _example(ids: Any, mask: Any, logprobs: Any, advantages: Any, kept: tuple[Any, Any], group: int) -> dict[str, Any]:
    return {
        "input_ids": ids.astype(np.int64),
        "completion_mask": mask,
        "old_log_probs": logprobs,
        "advantage": advantages[mask],
        "sampling_mask": kept[0].astype(np.int64),
        "sampling_mask_counts": kept[1].astype(np.int64),
        "sampler_ids": np.zeros((len(ids), 0), np.int64),
        "sampler_log_probs": np.zeros((len(ids), 0), np.float32),
        "group_id": group,
        "metrics": {},
    }


def _unused(**_: Any) -> None:
    """TRL wants a reward function, for a worker that is never started."""
