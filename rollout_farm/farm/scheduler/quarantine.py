"""Which tasks run in a worker of their own, as they may be what killed one. It has no Ray, sockets or clock inside."""

from collections import Counter
from collections.abc import Collection, Sequence

from rollout_farm.trace.outcome import Identity

_DEATHS = 3
"""A task that has been in so many dead workers is a suspect, though it was never caught in the act."""


class Quarantine:
    def __init__(self) -> None:
        self._suspects: set[str] = set()
        self._convicted: set[str] = set()
        self._deaths: Counter[str] = Counter()

    def lane(self, identity: Identity) -> str:
        """What marks the workers that may host it: nothing, for a task that may share one."""
        return _task(identity) if self._suspects and _task(identity) in self._suspects else ""

    def worker_died(self, lane: str, lost: Sequence[Identity], running: Collection[str]) -> None:
        """`running` are the traces whose tasks' own code it was in."""
        if lane:
            self._convicted.add(lane)
            self._suspects.add(lane)
            return
        self._deaths.update({_task(each) for each in lost})
        self._suspects |= {
            _task(each) for each in lost if each.trace_id in running or self._deaths[_task(each)] >= _DEATHS
        }

    def survived(self, identity: Identity, lane: str) -> None:
        """An attempt has ended in a worker that still lives."""
        if self._deaths and (lane or not self.lane(identity)):
            self._deaths.pop(_task(identity), None)
        if lane and lane not in self._convicted:
            self._suspects.discard(lane)


def _task(identity: Identity) -> str:
    return f"{identity.taskset}/{identity.task_id}"
