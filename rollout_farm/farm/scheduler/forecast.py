"""Guesses which groups will take longest, so that they can start first. It has no Ray, sockets or clock inside."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from rollout_farm.farm.plan import Group, split_group_id
from rollout_farm.trace.outcome import Outcome

_REMEMBERED = 100_000


class Forecast:
    def __init__(self) -> None:
        self.observed = 0
        self._tasks: OrderedDict[str, float] = OrderedDict()
        self._pairs: dict[tuple[str, str], tuple[float, float]] = {}
        """By taskset and harness: the seconds that its groups took, and those that their tasks expected."""

    def observe(self, group: Group, outcomes: Sequence[Outcome]) -> None:
        """A group takes as long as its slowest rollout."""
        seconds = max(each.timing.get("total", 0) - each.timing.get("slot", 0) for each in outcomes)
        if group.stored or not seconds:
            return
        self.observed += 1
        task, pair = _task(group), (group.taskset, group.harness)
        self._tasks[task] = (self._tasks.pop(task, seconds) + seconds) / 2
        if len(self._tasks) > _REMEMBERED:
            self._tasks.popitem(last=False)
        took, expected = self._pairs.get(pair, (0, 0))
        self._pairs[pair] = took + seconds, expected + (group.task.expected_seconds or 1)

    def longest_first(self, groups: Iterable[Group]) -> list[Group]:
        """Equals keep their order."""
        return sorted(groups, key=self._length, reverse=True)

    def _length(self, group: Group) -> tuple[bool, float]:
        """A taskset and harness of which nothing has ended yet may be the longest of all."""
        if group.stored:
            return False, 0
        if seconds := self._tasks.get(_task(group)):
            return False, seconds
        measured = self._pairs.get((group.taskset, group.harness))
        return not measured, (group.task.expected_seconds or 1) * (measured[0] / measured[1] if measured else 1)


def _task(group: Group) -> str:
    """The same in every round, and at any place in a request."""
    return split_group_id(group.id)[0].partition(".")[0]
