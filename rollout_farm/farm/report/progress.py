"""What a run tells whoever is watching it."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Progress:
    planned: int | None
    """None for `serve`."""
    finished: int
    failed: int
    mean_reward: float | None
    running: int
    workers: int
    proxies: int
    steps: int
    version: int
    waiting_for: str | None
    stages: dict[str, int] = field(default_factory=dict)
    """How many attempts are in each, from "queued" on."""


class Reporter(Protocol):
    def say(self, news: str) -> None: ...

    def show(self, progress: Progress) -> None: ...
