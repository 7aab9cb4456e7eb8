"""Which tasks run in a worker of their own, as they may be what killed one. It has no Ray, sockets or clock inside.

Most workers die of something else, such as a lost node. So one death never costs a task more than a rollout in a worker
of its own, unless the task was alone there and its own code was running.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from rollout_farm.trace.outcome import Identity

_DEATHS = 3
"""A task that has been in so many dead workers in a row is a suspect, though its own code was never running."""
_ROLLOUTS_AFTER_BLAME = 32
"""A task may kill its worker only now and then, so one that was blamed must end so many rollouts alone."""


class Quarantine:
    def __init__(self) -> None:
        self.tasks: dict[str, int] = {}
        """Those in quarantine, each with how many more rollouts it must end alone."""
        self._died_alone: set[str] = set()
        self._deaths: Counter[str] = Counter()

    def solo_task(self, identity: Identity) -> str:
        """What marks the workers that may host it: nothing, for a task that may share one."""
        return _task(identity) if self.tasks and _task(identity) in self.tasks else ""

    def worker_died(self, solo_task: str, lost: Sequence[Identity], running: Collection[str]) -> bool:
        """Says whether `solo_task` is to blame. `running` are the traces whose tasks' own code the worker was in."""
        if solo_task:
            blamed = bool(running) or solo_task in self._died_alone
            self._died_alone.add(solo_task)
            self.tasks[solo_task] = _ROLLOUTS_AFTER_BLAME if blamed else 1
            return blamed
        self._deaths.update({_task(each) for each in lost})
        for each in lost:
            if each.trace_id in running or self._deaths[_task(each)] >= _DEATHS:
                self.tasks.setdefault(_task(each), 1)
        return False

    def survived(self, identity: Identity, solo_task: str) -> None:
        """An attempt has ended in a worker that still lives."""
        if self._deaths and (solo_task or not self.solo_task(identity)):
            self._deaths.pop(_task(identity), None)
        if solo_task in self.tasks:
            self.tasks[solo_task] -= 1
            if not self.tasks[solo_task]:
                del self.tasks[solo_task]
                self._died_alone.discard(solo_task)


def _task(identity: Identity) -> str:
    return f"{identity.taskset}/{identity.task_id}"
