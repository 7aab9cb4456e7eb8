"""The `[budget]` section."""

from pydantic import PositiveInt

from rollout_farm.settings import Settings


class Budget(Settings):
    """The most that a run may spend. It counts every command, model, agent, judge and failed attempt of the run."""

    calls: PositiveInt | None = None
    """The most model calls that the run may make."""
    tokens: PositiveInt | None = None
    """The most tokens that the run may use, prompts and replies together."""
