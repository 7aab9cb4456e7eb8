"""The settings of verl's that the launcher changes, and those that it refuses."""

from pathlib import Path
from typing import Any

from rollout_farm.trainers.link import Link

_AGENT_LOOP = "rollout_farm"
DEFAULTS = (
    "algorithm.adv_estimator=grpo",
    "algorithm.norm_adv_by_std_in_grpo=False",
    # verl wants these even when it neither samples nor validates.
    "actor_rollout_ref.rollout.name=hf",
    "data.val_files=${data.train_files}",
    "data.val_max_samples=1",
    f"actor_rollout_ref.rollout.agent.default_agent_loop={_AGENT_LOOP}",
    f"actor_rollout_ref.rollout.agent.agent_loop_config_path='{Path(__file__).with_name('agent_loop.yaml')}'",
    "reward.num_workers=0",
    "trainer.val_before_train=False",
)
"""Hydra overrides, which the user's come after."""


def check_settings(config: Any, link: Link) -> None:
    algorithm, trainer, model = config.algorithm, config.trainer, config.actor_rollout_ref.model
    agent, ours = config.actor_rollout_ref.rollout.agent, algorithm.adv_estimator != "gae"
    link.refuse(
        (not link.takes_requests, 'verl chooses the tasks, so run `serve` with serve.tasks = "requested"'),
        (not trainer.use_v1 or trainer.v1.trainer_mode != "sync", "use trainer.use_v1, and its trainer_mode=sync"),
        (
            algorithm.adv_estimator not in ("grpo", "gae") or (ours and algorithm.norm_adv_by_std_in_grpo),
            "set the estimator in the farm's [advantages], not in algorithm.adv_estimator or norm_adv_by_std_in_grpo",
        ),
        (ours and algorithm.use_kl_in_reward, "use actor.use_kl_loss, not algorithm.use_kl_in_reward"),
        (
            (algorithm.get("filter_groups") or {}).get("enable") or trainer.v1.sampler.get("sync_refill_failed_groups"),
            "turn off algorithm.filter_groups and sync_refill_failed_groups, as a step is requested once",
        ),
        (
            trainer.val_before_train or trainer.test_freq > 0,
            "evaluate with [[held_out]] tasksets, not trainer.val_before_train or trainer.test_freq",
        ),
        (
            config.reward.reward_model.enable or config.reward.custom_reward_function.path,
            "score in the farm's tasksets, not with reward.reward_model or reward.custom_reward_function",
        ),
        (config.distillation.enabled, "turn off distillation, which sees only a rollout's last branch"),
        (
            agent.default_agent_loop != _AGENT_LOOP or agent.get("agent_loop_manager_class"),
            "choose a harness in the farm, not an agent loop in rollout.agent",
        ),
        (
            (model.lora_rank or model.lora.get("rank") or model.lora_adapter_path) and not model.lora.get("merge"),
            "set model.lora.merge=True, as whole weights go back",
        ),
    )


def uses_our_logprobs(config: Any) -> bool:
    correction = config.algorithm.get("rollout_correction") or {}
    return any(correction.get(key) for key in ("rollout_is", "rollout_rs", "bypass_mode"))
