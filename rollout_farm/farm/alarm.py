"""Notices when nearly everything fails, so that the run stops before it has spent its plan on failures."""

from collections import Counter, deque

from rollout_farm.config.sections import RunSettings
from rollout_farm.errors import RunError
from rollout_farm.trace.outcome import Outcome

_NEARLY_ALL = 0.9
# A broken task fails its whole group at once, which says nothing of the other tasks.
_TASKS = 8


class Alarm:
    def __init__(self, run: RunSettings) -> None:
        self._max_failed = run.max_failed
        self._recent: deque[tuple[str, str] | None] = deque(maxlen=max(32, _TASKS * run.group_size))
        self._failed = 0

    def observe(self, outcome: Outcome) -> None:
        """Take a rollout's last outcome. Raises RunError if the run should stop."""
        recent, failed = self._recent, outcome.status == "failed"
        if failed and self._max_failed == 0:
            raise RunError(f"task {outcome.identity.task_id!r} failed, and run.max_failed is 0: {outcome.error}")
        self._failed += failed - (len(recent) == recent.maxlen and recent[0] is not None)
        recent.append((outcome.identity.group_id, outcome.error or "") if failed else None)
        if self._max_failed == 1 or len(recent) != recent.maxlen or self._failed < _NEARLY_ALL * len(recent):
            return
        failures = [failure for failure in recent if failure]
        if len({group for group, _ in failures}) >= _TASKS:
            error = Counter(error for _, error in failures).most_common(1)[0][0]
            raise RunError(f"{len(failures)} of the last {len(recent)} rollouts failed, most often with: {error}")
