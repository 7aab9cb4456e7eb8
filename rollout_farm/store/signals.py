"""What a shard holds for a trainer beyond rewards."""

from typing import Annotated

from pydantic import Field

from rollout_farm.settings import Settings
from rollout_farm.trace.messages import Role


class Signals(Settings):
    """The `[signals]` section."""

    echo: dict[Role, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """By role, the weight in `ce_weights` of text that the model read after its first reply: `{ tool = 0.1 }`."""
    teacher: str | None = None
    """The `[models.NAME]` whose logprobs for the sampled tokens fill `ref_logprobs`."""
    pack_experts: bool = True
    """Compress the routed experts in shards. Turn it off for a trainer that reads them with plain pyarrow."""
