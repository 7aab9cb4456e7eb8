"""The `[proxy]` and `[limits]` sections."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from rollout_farm.settings import Settings


class ProxySettings(Settings):
    rollouts: PositiveInt = 32
    """One proxy process serves up to this many rollouts. The next starts while a quarter of the last is still free."""
    history: Literal["restored", "as-sent"] = "restored"
    """Harnesses often tidy a reply before they send it back. With "restored" the model then sees what it sampled, and
    with "as-sent" it sees the harness's version.
    """
    hosted_tools: tuple[str, ...] = ()
    """An `endpoint` may run the provider's own tools whose type starts with one of these, such as "web_search". Any
    other hosted tool is refused.
    """
    max_request_mb: PositiveFloat = 32
    """A request may be this many megabytes larger than its rollout's largest so far. Beyond that it gets a 413."""
    seal_after: PositiveFloat = 300
    """`rollout-farm proxy` ends and stores a trace that has had no call for this many seconds."""


class Limits(Settings):
    """The limits on one attempt. An agent that reaches `max_turns`, `max_tokens` or `timeout` is stopped and scored."""

    max_turns: PositiveInt = 200
    """An attempt may have this many replies of the model, its subagents' included."""
    max_tokens: PositiveInt | None = None
    """The model may sample this many tokens for one attempt, over all its calls."""
    timeout: PositiveFloat | None = None
    """The agent has this many seconds for each step of its task. Its waits for the engine are not counted. By default
    it has what the task allows, or else an hour.
    """
    setup_timeout: PositiveFloat = 1800
    """Making the sandbox and running the taskset's `setup` may take this many seconds. Getting the image is not
    counted.
    """
    tool_timeout: PositiveFloat = 600
    """One call of a taskset's tool may take this many seconds."""
    reward_timeout: PositiveFloat = 120
    """One call of a reward, a metric or a stop condition may take this many seconds."""
    outage_timeout: float = Field(60, ge=0)
    """While a service that grading needs is down, grading is tried again for this many seconds."""
