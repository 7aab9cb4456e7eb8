"""The part of `audit` that holds steps against rollbacks and changes. It reads the notes itself, and uses no fold."""

from collections import defaultdict
from collections.abc import Iterator

from rollout_farm.store.commits import Commit
from rollout_farm.store.steps import StepPlan
from rollout_farm.trace.outcome import Outcome


class Lineage:
    """Give it every commit and every score first."""

    def __init__(self) -> None:
        self._rollbacks: dict[int, int] = {}
        """By commit: the step that the run went back to."""
        self._scored: dict[str, tuple[int, str, str | None]] = {}
        """By trace: its commit, its group, and the settings that it ran under."""

    def add_commit(self, commit: Commit) -> None:
        if "rolled_back" in commit.note:
            self._rollbacks[commit.number] = commit.note["rolled_back"]

    def add_outcome(self, commit: Commit, outcome: Outcome) -> None:
        group = outcome.identity.group_id
        self._scored[outcome.identity.trace_id] = commit.number, group, commit.note.get("ran_under", {}).get(group)

    def is_abandoned(self, commit: Commit, plan: StepPlan) -> bool:
        return any(number > commit.number and step <= plan.step for number, step in self._rollbacks.items())

    def check(self, commit: Commit, plan: StepPlan) -> Iterator[str]:
        rollback = max((number for number in self._rollbacks if number < commit.number), default=-1)
        settings: defaultdict[str, set[str]] = defaultdict(set)
        for trace_id in (each.trace_id for each in plan.traces if each.trace_id in self._scored):
            number, group, digest = self._scored[trace_id]
            if number < rollback:
                yield f"it holds trace {trace_id}, from before the rollback to step {self._rollbacks[rollback]}"
            settings[group].update([digest] if digest else [])
        yield from (f"the group {group} ran under two settings" for group in settings if len(settings[group]) > 1)
