"""One model call: how it was sampled, and what came of it."""

import operator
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

    @property
    def truncates(self) -> bool:
        """Whether tokens are drawn among only the likeliest. A greedy one is not drawn."""
        return self.temperature != 0 and bool(self.top_k or (self.top_p or 1) < 1)


def overruled_settings(asked: SamplingParams, used: SamplingParams) -> dict[str, str]:
    """For `Call.overruled`. A `top_p` of 1 is the same as none."""
    pairs = zip(asked.__struct_fields__, msgspec.structs.astuple(asked), msgspec.structs.astuple(used), strict=True)
    return {
        name: str(one)
        for name, one, other in pairs
        if one not in (None, other) and (name, one, other) != ("top_p", 1, None)
    }


class Thinking(msgspec.Struct, frozen=True):
    """What a request asks of the model's reasoning. None leaves it to the chat template."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None
    """The most tokens of reasoning."""
    template_args: str = ""
    """Variables for the chat template, as a JSON object."""


class Usage(msgspec.Struct, frozen=True):
    input_tokens: int = 0
    """The whole prompt, cached tokens included, and any tokens of the reply that we forced."""
    output_tokens: int = 0
    """All that was sampled, reasoning included."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    """Those of the prompt that a provider wrote to its cache, and may charge more for."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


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
    """`token_digest` of all that the engine was given, and below of what it sampled. `audit` checks both."""
    sampled_digest: str = ""
    error: str | None = None
    template_args: str = ""
    """The variables that the request set in the chat template, as a JSON object."""
    overruled: dict[str, str] = {}
    """Each option that the request set in vain, with the start of its value as JSON."""
    replayed: int = 0
    """Above 0 if an earlier attempt paid for it: how many attempts have taken it over since."""
