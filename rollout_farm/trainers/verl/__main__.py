"""`python -m rollout_farm.trainers.verl +farm.run=RUN ...` takes the place of `python -m verl.trainer.main_ppo ...`."""

import sys
from pathlib import Path
from typing import Any

import hydra
from omegaconf import OmegaConf
from verl.trainer.main_ppo import run_ppo
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config
from verl.utils.device import auto_set_device

from rollout_farm.errors import ConfigError
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link
from rollout_farm.trainers.verl.settings import DEFAULTS, check_settings
from rollout_farm.trainers.verl.trainer import TaskRunner


@hydra.main(config_path="pkg://verl.trainer.config", config_name="ppo_trainer", version_base=None)  # type: ignore[untyped-decorator]
def main(config: Any) -> None:
    try:
        if not (run := OmegaConf.select(config, "farm.run")):
            raise ConfigError("give the output of `serve` as +farm.run=FOLDER")
        feed = Feed(str(run), None)
        check_settings(config, Link(feed, "verl"))
    except ConfigError as error:
        sys.exit(f"error: {error}")
    # Ray's workers may have another working folder.
    weights = Path(config.farm.get("weights") or Path(config.trainer.default_local_dir) / "farm").absolute()
    OmegaConf.update(config, "farm", {"run": feed.run.folder.uri, "weights": str(weights)}, force_add=True)
    auto_set_device(config)
    validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=need_critic(config))
    run_ppo(config, task_runner_class=TaskRunner)


if __name__ == "__main__":
    # Hydra wants its overrides side by side, after any flags.
    first = next((at for at, word in enumerate(sys.argv) if "=" in word and word[0] != "-"), len(sys.argv))
    sys.argv[first:first] = DEFAULTS
    main()
