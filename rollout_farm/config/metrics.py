"""The `[metrics]` section."""

from pydantic import Field

from rollout_farm.settings import Settings


class Metrics(Settings):
    """Where a run's figures go while it runs."""

    port: int | None = Field(None, ge=1024, le=65535)
    """A Ray that the command starts itself serves Prometheus on this port of 127.0.0.1. A cluster
    has its own endpoint.
    """
    wandb_project: str | None = Field(None, pattern=r"^[^/\\#?%:]{1,128}$")
    """The run logs its figures to this Weights & Biases project. That needs the `wandb` extra."""
