"""New weights, and how a replica takes them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Policy:
    """What calls ask for."""

    version: int = 0
    adapter: str | None = None
