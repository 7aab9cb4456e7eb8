"""What a shard holds for a trainer beyond rewards."""

from typing import Annotated

from pydantic import Field

from rollout_farm.settings import Settings
from rollout_farm.trace.messages import Role


class Signals(Settings):
    """The `[signals]` section."""

    echo: dict[Role, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """With `{ tool = 0.1 }`, the text of tool results after the first reply gets the weight 0.1 in `ce_weights`, so
    that a trainer can teach the model to predict it. Each key is a role.
    """
    teacher: str | None = None
    """The model of this name in `[models]` reads the sampled tokens, and its logprobs fill `ref_logprobs`."""
    pack_experts: bool = True
    """If true, shards hold routed experts compressed. Turn it off for a trainer that reads them with plain pyarrow."""
