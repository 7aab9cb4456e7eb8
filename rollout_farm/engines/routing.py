"""Which replica takes a call. No sockets and no clock: callers pass the time in.

In a farm the driver chooses an agent's replica. This chooses for all other calls, and after a replica has failed one.
"""

import math
from collections import Counter
from collections.abc import KeysView, Sequence

import xxhash

SUSPECT_SECONDS = 10.0
"""How long a replica that failed a call is passed over, where there is another."""
_OVERLOAD = 1.25
_SLACK = 8
"""Calls above its share that a replica takes, so that a group is not split while the load is light."""


class Route:
    """Remembers which replica has one rollout's prefix in its cache, so that its next call goes there."""

    def __init__(self, group: str) -> None:
        self.group = group
        self.replica: str | None = None


class Router:
    """Rendezvous hashing with bounded load, so that proxies agree on a group's replica without talking."""

    def __init__(self) -> None:
        self.replicas: KeysView[str] = dict[str, None]().keys()
        self._calls: Counter[str] = Counter()
        self._failed_at: dict[str, float] = {}

    def set_replicas(self, replicas: Sequence[str]) -> None:
        self.replicas = dict.fromkeys(replicas).keys()
        self._failed_at = {replica: when for replica, when in self._failed_at.items() if replica in self.replicas}

    def begin(self, route: Route, now: float) -> str:
        """Choose a replica, of which there must be one, and count a call on it until `end`."""
        if route.replica is None or route.replica not in self.replicas:
            route.replica = self._choose(route.group, now)
        self._calls[route.replica] += 1
        return route.replica

    def end(self, replica: str) -> None:
        self._calls[replica] -= 1
        if not self._calls[replica]:
            del self._calls[replica]

    def fail(self, route: Route, replica: str, now: float) -> None:
        route.replica = None
        self._failed_at[replica] = now

    def trusted(self, now: float) -> list[str]:
        return [each for each in self.replicas if now - self._failed_at.get(each, -math.inf) >= SUSPECT_SECONDS]

    def _choose(self, group: str, now: float) -> str:
        if not (candidates := self.trusted(now)):
            return min(self.replicas, key=self._failed_at.__getitem__)
        limit = _OVERLOAD * sum(self._calls[each] for each in candidates) / len(candidates) + _SLACK
        return max(
            (each for each in candidates if self._calls[each] < limit),
            key=lambda each: xxhash.xxh3_64_intdigest(f"{group}\0{each}".encode(errors="replace")),
        )
