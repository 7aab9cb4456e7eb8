"""The `[prices.NAME]` sections. Traces hold tokens and never dollars, so a price may change at any time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeFloat

from rollout_farm.settings import Settings
from rollout_farm.trace.calls import Usage


class Price(Settings):
    """What the model with this `name` costs, in dollars for a million tokens."""

    input: NonNegativeFloat
    """The dollars for a million tokens of prompts."""
    cached_input: NonNegativeFloat | None = None
    """The dollars for a million tokens of prompts that were read from the provider's cache. By default, `input`."""
    cache_write: NonNegativeFloat | None = None
    """The dollars for a million tokens of prompts that were written to the provider's cache. By default, `input`."""
    output: NonNegativeFloat
    """The dollars for a million tokens of replies, reasoning included."""

    def dollars(self, usage: Usage) -> float:
        plain = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
        cached, write = (self.input if each is None else each for each in (self.cached_input, self.cache_write))
        prompts = max(plain, 0) * self.input + usage.cached_tokens * cached + usage.cache_write_tokens * write
        return (prompts + usage.output_tokens * self.output) / 1e6


@dataclass(frozen=True, slots=True)
class PriceList:
    names: Mapping[str, str] = field(default_factory=dict)
    """The name of each model, by the keys of `Config.engines`."""
    prices: Mapping[str, Price] = field(default_factory=dict)
    """By name."""

    @classmethod
    def of(cls, config: Mapping[str, Any], folder: Path) -> Self:
        """From the values of a valid or a stored config, whose paths start from `folder`."""
        sections = {f"models.{name}": each for name, each in config.get("models", {}).items()}
        sections["policy"] = config.get("model")
        return cls(
            {role: short_name(each["name"], folder) for role, each in sections.items() if each},
            {short_name(name, folder): Price(**each) for name, each in config.get("prices", {}).items()},
        )


def short_name(model: str, folder: Path) -> str:
    """One spelling for all the paths to a model's folder."""
    path, folder = folder / model, folder.resolve()
    if not (path.is_dir() and any(path.glob("*.json"))):
        return model
    return str(path.relative_to(folder) if (path := path.resolve()).is_relative_to(folder) else path)


def no_price(model: str) -> str:
    return f'budget.dollars is set, but the model {model!r} has no price; add [prices."{model}"] with input and output'
