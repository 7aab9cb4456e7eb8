"""verl's synchronous trainer, with the farm in the place of its engines."""

import itertools
from pathlib import Path
from typing import Any, Self

import ray
import torch
import transfer_queue
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, PPOTrainer, trainer_base
from verl.utils.debug import marked_timer

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link, prune_versions, version_folder
from rollout_farm.trainers.prompts import Prompt, request_prompts
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.verl import sessions_of
from rollout_farm.trainers.verl.settings import uses_our_logprobs
from rollout_farm.trainers.verl.worker import FarmWorker


class FarmTrainer(PPOTrainer):  # type: ignore[misc]
    _enable_hybrid_replicas = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._link, self._weights = Link(Feed(config.farm.run, None), "verl"), Path(config.farm.weights)
        self._samples: dict[str, Sample] = {}
        """Those of the step, by verl's keys."""

    def on_init_end(self) -> None:
        last = self._link.steps
        self._link.refuse((last and self.total_training_steps > last, f"set trainer.total_training_steps={last}"))
        if self._link.must_begin(self.global_steps):
            self._link.begin(self.global_steps, self._save(), draws=True)

    def on_sample_end(self) -> None:
        """There are no engines to put to sleep."""

    def on_step_end(self) -> None:
        with marked_timer("update_weights", self.timing_raw):
            self._link.publish(self.global_steps, self._save())
            prune_versions(self._weights, self.global_steps)

    def _save(self) -> Path:
        folder = version_folder(self._weights, self.global_steps)
        self.actor_rollout_wg.save_for_farm(str(folder))
        return folder

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        self.role_worker_mapping[Role.Actor] = ray.remote(FarmWorker)

    def _submit_batch_to_rollout(self, batch: TensorDict) -> int:
        """The step is awaited and checked here, as verl only logs what an agent loop raises."""
        number, rollout, feed = self.global_steps - 1, self.config.actor_rollout_ref.rollout, self._link.feed
        with marked_timer("farm", self.timing_raw):
            request_prompts(feed, number, _prompts(batch), rollout.n)
            sessions = sessions_of(feed.step(number))
        uids = list(batch["uid"])
        self._samples = {
            f"{uids[position]}_{session}_{index}": sample
            for (position, session), samples in sessions.items()
            for index, sample in enumerate(samples)
        }
        self._check(number, list(itertools.chain(*sessions.values())))
        batch.pop("agent_name", None)
        batch["farm_position"] = torch.arange(len(batch))
        return int(super()._submit_batch_to_rollout(batch))

    def _check(self, number: int, samples: list[Sample]) -> None:
        if not samples:
            raise RunError(f"every rollout of step {number} failed. The farm's output says why; then start verl again")
        takes = () if uses_our_logprobs(self.config) else ("kept_ids",)
        self._link.check(samples, self.config.actor_rollout_ref.rollout.temperature, takes)
        if self.processor is None and any(sample.has("image_order") for sample in samples):
            raise ConfigError(f"step {number} has images, but verl has no processor for this model")
        if self.config.algorithm.adv_estimator == "gae" and not all(sample.is_uniform() for sample in samples):
            raise ConfigError(f"step {number} has advantages for single tokens, which adv_estimator=gae would ignore")

    def _balance_batch(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if lost := self._samples.keys() - set(batch.keys):
            raise RunError(f"verl's agent loop workers lost {len(lost)} samples of the step; their log says why")
        return super()._balance_batch(batch, *args, **kwargs)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        """The farm's take the place of GRPO's, which miss its penalties, roles and single turns."""
        done = super()._compute_advantage(batch, metrics)
        if self.config.algorithm.adv_estimator == "gae":
            return done
        rows = [self._advantages(key, tag) for key, tag in zip(batch.keys, batch.tags, strict=True)]
        values = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        fields = TensorDict({"advantages": values, "returns": values}, batch_size=len(batch))
        return transfer_queue.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)

    def _advantages(self, key: str, tag: dict[str, Any]) -> torch.Tensor:
        if tag.get("is_padding"):
            return torch.zeros(tag["response_len"])
        return torch.from_numpy(self._samples[key].weighted_advantages()[1][tag["prompt_len"] :])


def _prompts(batch: TensorDict) -> list[Prompt]:
    names = ("raw_prompt", "reward_model", "data_source", "extra_info")
    columns = [list(batch[name]) if name in batch else [None] * len(batch) for name in names]
    return [
        Prompt(list(messages), (reward or {}).get("ground_truth"), {"data_source": source, **info})
        for messages, reward, source, info in zip(*columns, strict=True)
    ]


class _NoEngines:
    """verl's manager of engines imports vLLM or SGLang and starts a router, even when it has none."""

    @classmethod
    def create_empty(cls, config: Any) -> Self:
        return cls()

    def get_replicas(self) -> list[Any]:
        return []

    def start_profile(self) -> None:
        pass

    stop_profile = start_profile


@ray.remote
class TaskRunner:
    """What verl's own runner does, with our trainer."""

    def run(self, config: Any) -> None:
        trainer_base.LLMServerManager = _NoEngines
        config.transfer_queue.enable = True
        OmegaConf.resolve(config)
        transfer_queue.init(config.transfer_queue)
        try:
            trainer = FarmTrainer(config)
            trainer.init()
            manager = AgentLoopManagerTQ.create(config=config, llm_client=None)
            trainer.fit(manager)
            trainer.logger.finish(exit_code=0)
        finally:
            transfer_queue.close()
