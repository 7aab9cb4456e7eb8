"""The sections that the driver reads."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from rollout_farm.settings import ConfigPath, Settings, beside_config

_STEPS_AHEAD = 4


class RunSettings(Settings):
    output: str = Field(min_length=1)
    """A folder, or an s3:// or gs:// URI. Running again with the same output resumes."""
    group_size: PositiveInt = 1
    """Rollouts of each task under each harness."""
    concurrency: PositiveInt | None = None
    """The most rollouts under way at once. By default, as many as the replicas' caches and queues allow."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the order of the tasks, and each rollout's sampling."""
    attempts: PositiveInt = 3
    """How often one command samples a rollout whose work is lost through no fault of the agent's."""
    max_failed: float = Field(0.1, ge=0, le=1)
    """The share of rollouts that may fail before the exit status is 1. At 0 the first stops the run; at 1 none."""
    pass_reward: float = 1.0
    """The reward from which a rollout counts as a pass."""

    @field_validator("output")
    @classmethod
    def _beside_config(cls, output: str, info: ValidationInfo) -> str:
        return output if "://" in output else str(beside_config(Path(output), info).resolve())


class Shards(Settings):
    groups_per_step: PositiveInt = 16
    """How many groups make one training step. The last step of `generate` may hold fewer."""
    ranks: int = Field(1, gt=0, le=100_000)
    """How many shards a step is split into, one for each rank of the trainer. They are balanced by tokens."""
    min_group_size: PositiveInt = 2
    """A group with fewer scored rollouts is not sharded, unless `run.group_size` itself is smaller."""


class Serve(Settings):
    steps: PositiveInt | None = None
    """End after this many steps. By default, never."""
    first_step: int = Field(0, ge=0)
    """A new run begins at this step, and its weights have this version."""
    checkpoint: ConfigPath | None = None
    """The weights that a new run begins with: a checkpoint or a LoRA adapter. By default, the folder `model.name`."""
    tasks: Literal["farm", "requested"] = "farm"
    """Who chooses the tasks of each step: the farm, or the trainer with `feed.request`."""
    max_staleness: int | None = Field(None, ge=0)
    """Step N holds only tokens from weights of version N - max_staleness or later, and waits for slow groups. By
    default the farm works 4 steps ahead, and a slow group goes into a later step, however old it is by then.
    """
    replica_lag: int | None = Field(None, ge=0)
    """The most versions that a busy replica may be behind the newest checkpoint. With 0, all take every version. By
    default, `max_staleness` or the 4 steps ahead are the only limit.
    """
    straggler_seconds: float | None = Field(None, ge=0)
    """The longest that a step waits for slow groups. Setting it biases training against them."""
    drop_equal_rewards: bool | str = False
    """Replace a group whose rewards are all the same. The name of a reward compares that one, and not the sum."""
    curriculum: bool = False
    """Halve a task's chance for each of its groups in a row with equal rewards, down to a tenth."""
    eval_every: PositiveInt = 10
    """Steps between evaluations on the `[[held_out]]` tasksets."""
    prune: bool = False
    """Delete the shards of steps that every rank has released."""
    max_unread_mb: PositiveFloat = 65_536
    """No rollout starts while the shards that the trainer has yet to train on are this large, experts unpacked."""
    trainer_timeout: PositiveFloat = 3600
    """Seconds to wait, with nothing else to do, for the trainer's next weights or request."""

    @model_validator(mode="after")
    def _requests_decide(self) -> Self:
        for key in ("drop_equal_rewards", "curriculum") if self.tasks == "requested" else ():
            if getattr(self, key):
                raise ValueError(f'with tasks = "requested" a step holds just what was asked for, so remove {key}')
        return self

    @model_validator(mode="after")
    def _has_a_step(self) -> Self:
        if self.steps is not None and self.steps <= self.first_step:
            raise ValueError(f"steps counts from step 0, so it must be above first_step ({self.first_step})")
        return self

    @property
    def steps_ahead(self) -> int:
        """The groups of step N may begin once the weights are of version N - steps_ahead."""
        return _STEPS_AHEAD if self.max_staleness is None else self.max_staleness


class Workers(Settings):
    """The sandbox actors."""

    labels: dict[str, str] = {}
    """Ray node labels that their nodes must have."""
    rollouts: PositiveInt = 256
    """The most rollouts that one actor runs at once."""
    cpus: PositiveFloat = 8
    """The largest block of CPUs that one actor reserves for its sandboxes."""
    overcommit: float = Field(1, ge=1)
    """How many times over those CPUs are given out. Agents mostly wait for the model, so 4 is often safe."""
    idle_seconds: PositiveFloat = 60
    """After this long without work, a sandbox actor or a proxy lets its node go."""
    pending_timeout: PositiveFloat = 1800
    """Seconds that work may wait for a node, where the cluster has or may get one that fits."""
    max_unwritten_mb: PositiveFloat = 128
    """While a proxy holds this much of sealed traces that storage has yet to take, its rollouts wait."""
    silence_timeout: PositiveFloat = 300
    """An actor that answers nothing for this long is replaced."""
