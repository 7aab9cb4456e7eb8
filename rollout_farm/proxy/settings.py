"""The `[proxy]` and `[limits]` sections."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from rollout_farm.settings import Settings


class ProxySettings(Settings):
    rollouts: PositiveInt = 32
    """How many rollouts one proxy takes."""
    history: Literal["restored", "as-sent"] = "restored"
    """Where a harness tidies one of the model's replies: show the model what it sampled, or what was sent."""
    hosted_tools: tuple[str, ...] = ()
    """Provider-hosted tools that an `endpoint` may run, by the start of their type, such as "web_search"."""
    max_request_mb: PositiveFloat = 32
    """How much larger a request may be than the largest of its rollout so far. Beyond that it gets a 413."""
    seal_after: PositiveFloat = 300
    """For `rollout-farm proxy`: the idle seconds after which a trace is sealed."""


class Limits(Settings):
    """The limits on one attempt. An agent that reaches `max_turns`, `max_tokens` or `timeout` is stopped and scored."""

    max_turns: PositiveInt = 200
    """The most replies in one attempt, subagents' included."""
    max_tokens: PositiveInt | None = None
    """The most tokens that may be sampled for one attempt, over all its calls."""
    timeout: PositiveFloat | None = None
    """The agent's own seconds in each step, without its waits for the engine. By default the task's, or an hour."""
    setup_timeout: PositiveFloat = 1800
    """Seconds allowed for making the sandbox and running the taskset's `setup`. Getting its image is not counted."""
    tool_timeout: PositiveFloat = 600
    """Seconds allowed for one call of a taskset's tool."""
    reward_timeout: PositiveFloat = 120
    """Seconds allowed for one call of a reward, metric or stop condition."""
    outage_timeout: float = Field(60, ge=0)
    """How long grading is tried again while a service that it needs is down."""
