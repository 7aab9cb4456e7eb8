"""The tasks that are in no score: refused before they ran, or found broken when they did."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from rollout_farm.trace.outcome import Outcome, every_agent

_LISTED = 1000


class SetAside:
    def __init__(self) -> None:
        self.totals: dict[str, int | None] = {}
        """How many tasks each taskset has, these included. None if it has no fixed number."""
        self._refused: Counter[str] = Counter()
        self._broken: dict[str, set[str]] = {}
        self._listed: list[dict[str, Any]] = []

    def refuse(self, taskset: str, task_id: str, cause: str) -> None:
        """Call it once for a task."""
        self._refused[taskset] += 1
        self._list(taskset, task_id, cause, refused=True)

    def add(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in every_agent(outcomes):
            taskset, task_id = outcome.identity.taskset, outcome.identity.task_id
            if outcome.blame and outcome.blame.on == "task" and task_id not in self._broken.setdefault(taskset, set()):
                self._broken[taskset].add(task_id)
                self._list(taskset, task_id, outcome.blame.evidence, refused=False)

    def inherit(self, summary: Mapping[str, Any]) -> None:
        """For a run made of another's rollouts, which lacks the tasks that the other refused."""
        for row in (*summary.get("results", ()), *summary.get("held_out", ())):
            self.totals[row["taskset"]], self._refused[row["taskset"]] = row.get("tasks"), row.get("refused_tasks", 0)
        refused = [task for task in summary.get("set_aside", ()) if task.get("refused")]
        self._listed = refused + [task for task in self._listed if not task["refused"]]

    def counts(self, *tasksets: str) -> dict[str, int | None]:
        totals = [self.totals.get(taskset) for taskset in tasksets]
        return {
            "tasks": None if None in totals or not totals else sum(filter(None, totals)),
            "refused_tasks": sum(self._refused[taskset] for taskset in tasksets),
            "broken_tasks": sum(len(self._broken.get(taskset, ())) for taskset in tasksets),
        }

    def as_rows(self) -> list[dict[str, Any]]:
        return list(self._listed)

    def _list(self, taskset: str, task_id: str, why: str, refused: bool) -> None:
        if len(self._listed) < _LISTED:
            self._listed.append({"taskset": taskset, "task_id": task_id, "evidence": why[:1000], "refused": refused})
