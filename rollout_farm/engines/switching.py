"""The order in which serving replicas take one version of the weights. No sockets and no clock: callers pass the time.

All fetch the weights at once, while they serve. Loading pauses a replica, so those that have work load in turn.
"""

import math
from collections.abc import Iterable

GRACE_SECONDS = 60.0
"""What a replica may take to fetch or to load, beyond twice the time of the slowest that has done so."""
_PAUSED_SHARE = 0.2


class Switching:
    """Replicas are known by their index. Call `due` and `finished` after every event, and as time passes."""

    def __init__(self, replicas: Iterable[int], now: float) -> None:
        self._fetching = dict.fromkeys(replicas, now)
        self._loading: dict[int, float] = {}
        """Both hold the time at which each replica began."""
        self._fetched: dict[int, bool] = {}
        self._switched = 0
        self._longest_fetch = self._longest_load = 0.0
        self._at_once = math.ceil(len(self._fetching) * _PAUSED_SHARE)

    def add(self, replica: int, now: float) -> None:
        """It has begun to serve the old weights since the update began."""
        self._fetching.setdefault(replica, now)
        self._at_once = max(self._at_once, 1)

    def fetched(self, replica: int, now: float, takes_turn: bool = True) -> None:
        """It need not take a turn if it is idle, or if these weights do not pause it."""
        self._longest_fetch = max(self._longest_fetch, now - self._fetching.pop(replica))
        self._fetched[replica] = takes_turn

    def due(self, now: float) -> list[int]:
        """The replicas that begin to load now. One that is overdue no longer holds the others up."""
        free = self._at_once - len(self._in_time(self._loading, self._longest_load, now))
        due = [replica for replica, takes_turn in self._fetched.items() if not takes_turn]
        due += [replica for replica, takes_turn in self._fetched.items() if takes_turn][: max(free, 0)]
        for replica in due:
            del self._fetched[replica]
            self._loading[replica] = now
        return due

    def switched(self, replica: int, now: float) -> None:
        self._longest_load = max(self._longest_load, now - self._loading.pop(replica))
        self._switched += 1

    def remove(self, replica: int) -> None:
        """It has failed or gone."""
        for stage in (self._fetching, self._fetched, self._loading):
            stage.pop(replica, None)

    def finished(self, now: float) -> bool:
        """Once half have switched, those that are overdue are not waited for. They must then stop serving."""
        return not (
            self._fetched
            or self._switched < len(self._fetching) + len(self._loading)
            or self._in_time(self._fetching, self._longest_fetch, now)
            or self._in_time(self._loading, self._longest_load, now)
        )

    def _in_time(self, began: dict[int, float], longest: float, now: float) -> list[int]:
        return [replica for replica, since in began.items() if now - since < GRACE_SECONDS + 2 * longest]
