"""What a run tells whoever is watching it."""

from collections.abc import Callable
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


class NewsOnly:
    """A `Reporter` that shows no progress."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    def say(self, news: str) -> None:
        self._say(news)

    def show(self, progress: Progress) -> None:
        pass
