"""How a run's driver is doing, from the files that `status` reads."""

import time
from collections.abc import Mapping
from typing import Any

from rollout_farm.errors import FarmError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.status import SILENCE_SECONDS, read_status

_WATCH_SECONDS = 1.5


class DriverStatus:
    def __init__(self, folder: RunFolder) -> None:
        self.shown: dict[str, Any] = {"state": None}
        """The state is None while it is too soon to call a silent driver dead."""
        self._folder, self._last_alive = folder, time.monotonic()

    def watch(self) -> None:
        """Watch the driver's heartbeat for a moment, not as long as `status` does, which would delay Ctrl-C."""
        try:
            found = read_status(self._folder, _WATCH_SECONDS)
        except FarmError:
            self.shown, self._last_alive = {"state": None}, time.monotonic()
            return
        if found["state"] != "dead":
            self.shown, self._last_alive = _shown(found), time.monotonic()
        elif time.monotonic() - self._last_alive > SILENCE_SECONDS:
            self.shown = _shown(found)


def _shown(found: Mapping[str, Any]) -> dict[str, Any]:
    state, progress, summary = found["state"], found["progress"], found["summary"] or {}
    counts = progress or {
        "planned": None if found["command"] == "serve" else summary.get("planned"),
        "finished": sum(summary.get(status, 0) for status in ("scored", "failed", "unscored")),
    }
    live = progress if progress and state == "running" else {}
    # Until its first turn a driver reports no stages.
    starting = live.get("waiting_for") and not (live.get("stages") and live["finished"])
    return {
        "state": "starting" if starting else state,
        "planned": counts["planned"] or None,
        "finished": counts["finished"],
        "running": live.get("running"),
        "waiting_for": live.get("waiting_for"),
        "error": found["error"],
        "budget_spent": bool(summary.get("budget_spent")),
    }
