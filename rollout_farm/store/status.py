"""status.json, a driver's latest report. The lease, and no clock, says whether that driver is still alive."""

import time
from collections.abc import Mapping
from typing import Any

from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_record, read_record
from rollout_farm.store.lease import newest_lease
from rollout_farm.store.manifest import read_summary, require_manifest

SILENCE_SECONDS = 10.0


def write_status(folder: RunFolder, holder: str, status: Mapping[str, Any]) -> None:
    folder.put("status.json", encode_record({**status, "holder": holder}))


def read_status(folder: RunFolder, patience: float = SILENCE_SECONDS) -> dict[str, Any]:
    """Blocks until the driver renews its lease, or for `patience` seconds, after which its `state` is "dead".

    `progress` is None unless the latest driver wrote a status: `proxy` and `rescore` write none.
    """
    manifest = require_manifest(folder)
    lease, alive = _watch_lease(folder, patience)
    status, summary = read_record(folder, "status.json") or {}, read_summary(folder)
    if status.get("holder") != lease.get("holder"):
        status = {}
    state = status.get("state")
    if state is None and (not lease or lease.get("released")):
        state = (summary or {}).get("state")
    if state in (None, "running"):
        state = "running" if alive else "dead"
    return {
        "state": state,
        "command": manifest.get("command"),
        "host": lease.get("host"),
        **{key: status.get(key) for key in ("time", "error", "progress")},
        "failed_attempts": status.get("failed_attempts", {}),
        "latest_failures": status.get("latest_failures", []),
        "news": status.get("news", []),
        **_spent(status, summary),
        "summary": summary,
    }


def read_spent(folder: RunFolder) -> dict[str, Any]:
    """`spent` and `spent_on`, as the latest driver last reported them. A live or killed run's summary is older."""
    return _spent(read_record(folder, "status.json") or {}, read_summary(folder))


def _spent(status: Mapping[str, Any], summary: Mapping[str, Any] | None) -> dict[str, Any]:
    report = status if "spent" in status else summary or {}
    return {"spent": report.get("spent", {}), "spent_on": report.get("spent_on", [])}


def _watch_lease(folder: RunFolder, patience: float) -> tuple[dict[str, Any], bool]:
    first = lease = newest_lease(folder)
    deadline = time.monotonic() + patience
    while lease and not lease.get("released"):
        if lease != first:
            return lease, True
        if time.monotonic() > deadline:
            break
        time.sleep(0.25)
        lease = newest_lease(folder)
    return lease or {}, False
