"""One request on its way through the batch."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from rollout_farm.engines import wire
from rollout_farm.engines.local.adapter import Adapter
from rollout_farm.engines.local.cache import Row
from rollout_farm.engines.server import Completion


@dataclass(eq=False)
class ActiveSequence:
    request: wire.Request
    completion: Completion
    limit: int
    """The most tokens to sample."""
    stop_ids: frozenset[int]
    decode: Callable[[list[int]], str]
    result: "asyncio.Future[None]"
    """Cancelled when the client hangs up."""
    adapter: Adapter | None
    scope: tuple[object, ...]
    """Sequences share a cached prefix only within one scope."""
    embeddings: dict[int, torch.Tensor]
    """The embeddings of its image tokens, by position."""
    row: Row | None = None
    computed: int = 0
    """How many of `tokens` are in the row."""
    experts: list[torch.Tensor] = field(default_factory=list)
    """One of shape (layers, top_k) for each position, from the first time that it was computed."""

    def __post_init__(self) -> None:
        self.params = self.request.sampling_params
        self.tokens = list(self.completion.prompt)
        self.random = random.Random(self.params.seed)

    def append(self, token: int, logprob: float, label: str, kept: list[int] | None) -> None:
        completion = self.completion
        self.tokens.append(token)
        completion.append(token, logprob, label, kept)
        if token in self.stop_ids or self._ends_with_stop_string():
            completion.finish = "stop"
        elif len(completion.ids) >= self.limit:
            completion.finish = "length"

    def _ends_with_stop_string(self) -> bool:
        if not self.params.stop:
            return False
        # A token holds at least one byte.
        tail = self.decode(self.completion.ids[-max(len(stop.encode()) for stop in self.params.stop) - 1 :])
        return any(stop in tail for stop in self.params.stop)
