"""The `[budget]` section."""

from pydantic import PositiveFloat, PositiveInt

from rollout_farm.settings import Settings


class Budget(Settings):
    """The most that a run may spend. It counts every command, model, agent, judge and failed attempt of the run."""

    calls: PositiveInt | None = None
    """The most model calls that the run may make."""
    tokens: PositiveInt | None = None
    """The most tokens that the run may use, prompts and replies together."""
    dollars: PositiveFloat | None = None
    """The most dollars that the run may spend on models. Each model that it calls then needs a `[prices.NAME]`."""

    @property
    def limits(self) -> tuple[int | None, int | None, float | None]:
        return self.calls, self.tokens, self.dollars
