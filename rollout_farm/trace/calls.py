"""One model call: how it was sampled, and what came of it."""

from typing import Literal

import msgspec

CallKind = Literal["main", "compaction", "subagent", "side"]
"""A side call (a title, a quota probe, the agent's own code) is recorded but takes no loss."""

Finish = Literal["stop", "tool_calls", "length", "refusal"]


class SamplingParams(msgspec.Struct, frozen=True):
    """None leaves a setting to whoever comes next."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_tokens: int | None = None
    seed: int | None = None


class Usage(msgspec.Struct, frozen=True):
    input_tokens: int = 0
    """The whole prompt, cached tokens included."""
    output_tokens: int = 0
    """All that was sampled, reasoning included."""
    cached_tokens: int = 0


class Call(msgspec.Struct):
    dialect: str
    kind: CallKind
    sampling: SamplingParams
    """What was really used."""
    started: float
    """Unix time."""
    seconds: float = 0.0
    node: int | None = None
    """The reply's node; None if the call was refused or failed."""
    finish: Finish | None = None
    usage: Usage = Usage()
    malformed_calls: int = 0
    """Tool calls in the reply that name no known tool, or whose arguments are not a JSON object."""
    prompt_digest: str = ""
    """`token_digest` of the prompt as the engine saw it, and below of what it sampled. `audit` checks both."""
    sampled_digest: str = ""
    error: str | None = None
