"""Which tasks run in a worker of their own, as they may be what killed one. It has no Ray, sockets or clock inside."""

from collections import Counter
from collections.abc import Collection, Sequence

from rollout_farm.trace.outcome import Identity

_DEATHS = 3
"""A task that has been in so many dead workers is a suspect, though its own code was never running at the time."""


class Quarantine:
    def __init__(self) -> None:
        self._suspects: set[str] = set()
        self._confirmed: set[str] = set()
        self._deaths: Counter[str] = Counter()

    def solo_task(self, identity: Identity) -> str:
        """What marks the workers that may host it: nothing, for a task that may share one."""
        return _task(identity) if self._suspects and _task(identity) in self._suspects else ""

    def worker_died(self, solo_task: str, lost: Sequence[Identity], running: Collection[str]) -> None:
        """`running` are the traces whose tasks' own code it was in."""
        if solo_task:
            self._confirmed.add(solo_task)
            self._suspects.add(solo_task)
            return
        self._deaths.update({_task(each) for each in lost})
        self._suspects |= {
            _task(each) for each in lost if each.trace_id in running or self._deaths[_task(each)] >= _DEATHS
        }

    def survived(self, identity: Identity, solo_task: str) -> None:
        """An attempt has ended in a worker that still lives."""
        if self._deaths and (solo_task or not self.solo_task(identity)):
            self._deaths.pop(_task(identity), None)
        if solo_task and solo_task not in self._confirmed:
            self._suspects.discard(solo_task)


def _task(identity: Identity) -> str:
    return f"{identity.taskset}/{identity.task_id}"
