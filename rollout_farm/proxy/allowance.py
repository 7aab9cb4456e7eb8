"""What is left of one agent's limits, and how long it has waited for the engine."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import Call, CallKind
from rollout_farm.trace.trace import Stop

MAX_CALLS_AT_ONCE = 64
# Side calls and refused calls are not turns, but an agent must not make them without end.
_CALLS_PER_TURN = 10


class Allowance:
    def __init__(self, max_turns: int | None, max_tokens: int | None) -> None:
        self._max_turns = max_turns
        self._calls = 0
        # Not a count, as a call may turn out later to have been a side call.
        self._taken: list[Call] = []
        self._finished = asyncio.Event()
        self._reserved = 0
        self.tokens_left = max_tokens
        self.waiting = 0
        self._waited = self._waiting_since = 0.0
        self.last_active = time.monotonic()

    async def exhausted(self, kind: CallKind, tokens: int) -> Stop | None:
        """The limit that forbids a call for up to `tokens`, if any. It waits for calls that may use up what is left."""
        while self.waiting and (self._reached(kind) or not self._can_spare(tokens)):
            await self._finished.wait()
        return self._reached(kind)

    def _can_spare(self, tokens: int) -> bool:
        return self.tokens_left is None or self._reserved + min(tokens, self.tokens_left) <= self.tokens_left

    def _reached(self, kind: CallKind) -> Stop | None:
        if self.tokens_left is not None and self.tokens_left <= 0:
            return "max_tokens"
        if (limit := self._max_turns) is None:
            return None
        at_risk = kind != "side" and len(self._taken) >= limit
        out_of_turns = at_risk and sum(call.kind != "side" for call in self._taken) >= limit
        return "max_turns" if out_of_turns or self._calls >= _CALLS_PER_TURN * limit + MAX_CALLS_AT_ONCE else None

    def take_over(self, calls: list[Call]) -> None:
        """Count the calls that an earlier attempt made."""
        self._calls += len(calls)
        self._taken += [call for call in calls if call.node is not None]
        self.spend(sum(call.usage.output_tokens for call in calls))

    def spend(self, tokens: int) -> None:
        if self.tokens_left is not None:
            self.tokens_left -= tokens

    @property
    def waited(self) -> float:
        """Seconds during which at least one call was with the engine."""
        return self._waited + (time.monotonic() - self._waiting_since if self.waiting else 0)

    @contextmanager
    def call(self, call: Call, tokens: int) -> Iterator[None]:
        """Holds a turn and `tokens` while the call is under way, so that calls cannot pass a limit together."""
        if self.waiting >= MAX_CALLS_AT_ONCE:
            raise ApiError("rate_limited", f"a rollout may have {MAX_CALLS_AT_ONCE} calls under way at once")
        if not self.waiting:
            self._waiting_since = time.monotonic()
        self.waiting += 1
        self._reserved += tokens
        self._calls += 1
        self._taken.append(call)
        try:
            yield
        except BaseException:
            self._taken = [other for other in self._taken if other is not call]
            raise
        finally:
            self.waiting -= 1
            self._reserved -= tokens
            self.last_active = time.monotonic()
            if not self.waiting:
                self._waited += self.last_active - self._waiting_since
            self._finished.set()
            self._finished.clear()
