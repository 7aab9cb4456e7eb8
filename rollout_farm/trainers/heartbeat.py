"""Tells from a run's files whether more is to come, without comparing clocks or process ids."""

import time
from typing import Any

from rollout_farm.errors import RunError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import newest_lease
from rollout_farm.store.manifest import read_summary


class Heartbeat:
    """For one wait. A farm that is gone gets `grace` seconds to come back, as its command may be starting again."""

    def __init__(self, folder: RunFolder, grace: float) -> None:
        self._folder, self._grace = folder, grace
        self._lease: dict[str, Any] | None = None
        self._changed_at = time.monotonic()

    def finished(self) -> bool:
        """Raises RunError if the farm has stopped, failed or died."""
        lease = newest_lease(self._folder)
        if lease != self._lease:
            self._lease, self._changed_at = lease, time.monotonic()
        if lease and not lease.get("released"):
            what_happened = f"has died: its driver on {lease.get('host')} has been silent for {self._grace:g} s"
        else:
            # While a lease is held, the summary may still be an earlier command's.
            state = (read_summary(self._folder) or {}).get("state")
            if state == "finished":
                return True
            what_happened = {"stopped": "was stopped", "failed": "has failed"}.get(str(state), "is not running")
        if time.monotonic() - self._changed_at > self._grace:
            raise RunError(f"the farm {what_happened}. Its output says why, and the same command resumes it")
        return False
