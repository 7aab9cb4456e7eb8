"""The sections that the driver reads."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from rollout_farm.settings import ConfigPath, Settings, beside_config

_STEPS_AHEAD = 4


class RunSettings(Settings):
    output: str = Field(min_length=1)
    """The run is stored in this folder, or under this s3:// or gs:// URI. A command with the same output resumes it."""
    group_size: PositiveInt = 1
    """Each task is run this many times under each harness. Those rollouts are a group, whose rewards are compared."""
    concurrency: PositiveInt | None = None
    """At most this many rollouts are under way, from set-up to grading. By default the replicas' caches and queues
    decide, and an `endpoint` gets 64 agents at once.
    """
    seed: int = Field(0, ge=0, lt=2**63)
    """This seed decides the order of the tasks, and each rollout's sampling."""
    attempts: PositiveInt = 3
    """One command tries a rollout up to this many times, if its work is lost through no fault of the agent's."""
    max_failed: float = Field(0.1, ge=0, le=1)
    """The command exits with status 1 if more than this share of the rollouts fail. With 0, the first failure stops the
    run. With 1, the run goes on even if nearly all fail.
    """
    pass_reward: float = 1.0
    """A rollout counts as a pass, as in `pass_at_k`, if its reward is at least this."""

    @field_validator("output")
    @classmethod
    def _beside_config(cls, output: str, info: ValidationInfo) -> str:
        return output if "://" in output else str(beside_config(Path(output), info).resolve())


class Shards(Settings):
    groups_per_step: PositiveInt = 16
    """This many groups make one training step. The last step of `generate` may hold fewer."""
    ranks: int = Field(1, gt=0, le=100_000)
    """A step is split into this many shards of about equal tokens, one for each data-parallel rank of the trainer."""
    min_group_size: PositiveInt = 2
    """A group goes into a step only if this many of its rollouts were scored, or all of them if it is smaller."""


class Serve(Settings):
    steps: PositiveInt | None = None
    """The run ends before the step of this number, counting from 0. By default it never ends."""
    first_step: int = Field(0, ge=0)
    """A new run begins at this step, and its first weights have this version."""
    checkpoint: ConfigPath | None = None
    """A new run begins with the checkpoint or LoRA adapter in this folder, and by default with `model.name`."""
    tasks: Literal["farm", "requested"] = "farm"
    """With "farm", the farm draws each step's tasks. With "requested", the trainer asks for them by `feed.request`."""
    max_staleness: int | None = Field(None, ge=0)
    """Step N holds only tokens from weights of version N - max_staleness or later, and waits for slow groups, so 0 is
    strictly on-policy. By default the farm works 4 steps ahead, and a slow group goes into a later step, however old it
    is by then.
    """
    replica_lag: int | None = Field(None, ge=0)
    """A busy replica may be this many versions behind the newest checkpoint. With 0, all take every version. By
    default, `max_staleness` or the 4 steps ahead are the only limit.
    """
    straggler_seconds: float | None = Field(None, ge=0)
    """Under `max_staleness`, a step waits this many seconds for its slow groups, and then drops them. That biases
    training against long rollouts, so by default it waits until they end.
    """
    drop_equal_rewards: bool | str = False
    """If true, a group whose rewards are all the same goes into no step, and `serve` begins another. Give the name of a
    reward to compare that one, and not the sum.
    """
    curriculum: bool = False
    """If true, a task is drawn half as often after each of its groups in a row whose rewards were equal, down to a
    tenth of its first chance.
    """
    eval_every: PositiveInt = 10
    """The `[[held_out]]` tasksets are evaluated once in this many steps."""
    prune: bool = False
    """If true, a step's shards are deleted once every rank has given them up with `feed.release`."""
    max_unread_mb: PositiveFloat = 65_536
    """No rollout starts while the shards that the trainer has yet to train on add up to this many megabytes. Routed
    experts count at their unpacked size.
    """
    trainer_timeout: PositiveFloat = 3600
    """The run fails if it has had nothing to do for this many seconds but wait for the trainer's next weights or
    request.
    """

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
    """Workers run only on nodes that have these Ray labels."""
    rollouts: PositiveInt = 256
    """One worker runs up to this many rollouts at once."""
    cpus: PositiveFloat = 8
    """One worker reserves a block of up to this many CPUs for its sandboxes."""
    overcommit: float = Field(1, ge=1)
    """Each of those CPUs is given to sandboxes this many times over. Agents mostly wait for the model, so 4 is often
    safe. Memory is never shared.
    """
    idle_seconds: PositiveFloat = 60
    """A worker or a proxy ends after this many seconds without work, so that Ray may remove its node."""
    pending_timeout: PositiveFloat = 1800
    """Work may wait this many seconds for a node that fits it. The run then stops, and says what it needed."""
    max_unwritten_mb: PositiveFloat = 128
    """A proxy's rollouts wait while it holds this many megabytes of traces that storage has yet to take."""
    silence_timeout: PositiveFloat = 300
    """A worker or a proxy that answers nothing for this many seconds is killed and replaced."""
