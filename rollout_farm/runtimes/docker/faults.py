"""Asks the engine and the kernel whether something outside a sandbox has harmed it."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Evidence
from rollout_farm.runtimes.docker.engine import Client, status
from rollout_farm.runtimes.docker.project import Project
from rollout_farm.runtimes.jobs import KILLED

EXIT_TIMEOUT = 3.0
"""Seconds that the engine gets to record the end of a process whose stream has closed."""
FAIR_SHARE = 1 / 8
"""A share of the node's memory. A sandbox with no limit that takes more may be why the node ran out."""

# No signal from inside reaches a first process. It exits with 0 only when its stream is cut, and an engine that has
# been restarted records 255.
_EXIT_CAUSES = {
    0: "the engine dropped its stream",
    KILLED: "it was killed from outside",
    255: "the engine was restarted",
}


class Faults:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._oom_kills = _oom_kills()

    async def of_main(self, is_lost: bool) -> Evidence | None:
        """`is_lost` says that the stream of its first process has ended."""

        def inspect(client: Client) -> Any:
            deadline = time.monotonic() + (EXIT_TIMEOUT if is_lost else 0)
            while (details := client.inspect_container(name))["State"]["Running"] and time.monotonic() < deadline:
                time.sleep(0.05)
            return details

        name = self._project.containers["main"]
        try:
            details = await self._project.engine.call(inspect)
        except Failure as failure:
            is_gone = status(failure) == 404
            return Evidence("its container was removed" if is_gone else f"the engine fails ({failure.message})")
        state, limit = details["State"], details["HostConfig"]["Memory"]
        if state["Paused"]:
            return Evidence("its container was paused")
        if state["Running"] and state["Pid"] != self._project.first_pid:
            return Evidence("its container was restarted")
        if state["Running"] or not is_lost or state["ExitCode"] not in _EXIT_CAUSES:
            return None
        # The engine sets OOMKilled for any process that was killed so, however long ago.
        if state["ExitCode"] == KILLED and (state["OOMKilled"] or (not limit and _oom_kills() > self._oom_kills)):
            with suppress(Failure):
                if await self._project.engine.call(lambda client: self._was_killed(client, name)):
                    return Evidence(_EXIT_CAUSES[KILLED])
            return Evidence(over_limit=f"it was killed at its memory limit of {limit >> 20} MB") if limit else None
        return Evidence(_EXIT_CAUSES[state["ExitCode"]])

    async def of_sidecars(self) -> str | None:
        """An agent can make a service exit with any status, but cannot make the engine kill or remove it."""

        def look(client: Client) -> str | None:
            listed = client.containers(all=True, filters={"name": self._project.name})
            states = {container["Names"][0].lstrip("/"): container["State"] for container in listed}
            for service, name in sidecars.items():
                if name not in states:
                    return f"the container of the service {service!r} was removed"
                if states[name] != "running" and self._was_killed(client, name):
                    return f"the service {service!r} was killed from outside"
            return None

        if sidecars := self._project.sidecars:
            with suppress(Failure):
                return await self._project.engine.call(look)
        return None

    def of_memory(self) -> str | None:
        if _oom_kills() == self._oom_kills or (group := self._memory_group()) is None:
            return None
        with suppress(OSError, ValueError, KeyError):
            if (group / "memory.events").exists():
                events = _table(group / "memory.events")
                limit, peak = (group / "memory.max").read_text(), group / "memory.peak"
            else:
                events = _table(group / "memory.oom_control")
                limit, peak = (group / "memory.limit_in_bytes").read_text(), group / "memory.max_usage_in_bytes"
            node = psutil.virtual_memory().total
            if limit.strip() == "max" or int(limit) >= node:
                is_within_share = int(peak.read_text()) < FAIR_SHARE * node
            else:
                is_within_share = not events["oom"] if "oom" in events else int(peak.read_text()) < 0.95 * int(limit)
            if events["oom_kill"] and is_within_share:
                return "the node ran out of memory and killed one of its processes"
        return None

    def _was_killed(self, client: Client, name: str) -> bool:
        since, until = int(self._project.began), f"{time.time():.9f}"
        return any(client.events(since, until, {"container": name, "event": "kill"}))

    def _memory_group(self) -> Path | None:
        """As the sandbox has it mounted, or else, for a user who may not look there, as the node has."""
        with suppress(OSError):
            if process := self._project.process:
                groups = dict(line.split(":", 2)[1:] for line in (process / "cgroup").read_text().splitlines())
                mount = "sys/fs/cgroup/memory" if "memory" in groups else "sys/fs/cgroup"
                with suppress(PermissionError):
                    (process / "root" / mount).stat()
                    return process / "root" / mount
                return Path(f"/{mount}{groups.get('memory', groups.get(''))}")
        return None


def was_dropped(client: Client, command: str) -> bool:
    """Whether the engine, and not the death of the shell, ended an exec's stream before its token (see jobs.py)."""
    deadline = time.monotonic() + EXIT_TIMEOUT
    while (state := client.exec_inspect(command))["Running"] and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(state["Running"] or (state["ExitCode"] or 0) < 128)


def _oom_kills() -> int:
    with suppress(OSError):
        return _table(Path("/proc/vmstat")).get("oom_kill", 0)
    return 0


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
