"""The Ray that a command starts for itself. It contacts nothing off the machine, and is gone at the end.

`ray.init` has no arguments for that, so this file alone reaches into Ray, and pyproject.toml allows only the releases
that it has been tested on. Only connect.py imports it, and only when there is no cluster to join.
"""

import fcntl
import json
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray._private import node, parameter, services, utils
from ray._private.parameter import RayParams
from ray._private.services import ProcessInfo, start_ray_process

from rollout_farm.errors import ConfigError, RunError, counted, describe

_OWNER_LOCK = "rollout-farm.lock"
_SETTINGS = {
    "worker_niceness": 0,  # At Ray's 15, any other busy process gets thirty times a worker's share of a core.
    "worker_register_timeout_seconds": 300,
}
_OBJECT_STORE = 2**28
_TRIES = 3
_AGENT_PORTS = range(20_000, 32_000)
"""Below those that the kernel hands out, and above those of a cluster's workers. An agent binds its port seconds after
it was chosen. If another has taken it by then, the node dies, and the driver with it, too late for another try."""


@cache
def size() -> tuple[float, float]:
    """The CPUs and MB that its node will have. The free memory is read once, so that a task that fitted still does."""
    cpus, memory = utils.get_num_cpus(True), max(utils.estimate_available_memory() - _OBJECT_STORE, _OBJECT_STORE)
    declared = json.loads(os.environ.get("RAY_OVERRIDE_RESOURCES") or "{}")
    return declared.get("CPU", cpus), declared.get("memory", memory) // 2**20


def start(folder: str, metrics_port: int | None) -> None:
    """It collects metrics only if it has a port to serve them on."""
    if metrics_port:
        _check_free(metrics_port)
        # A scraper cannot know our token, and should not: it would let it run anything.
        os.environ.setdefault("RAY_AUTH_SKIP_METRICS", "1")
    launcher = _Launcher(metrics_port)
    with (
        # Even without a dashboard its process starts, to ask cloud metadata addresses where it is running.
        _replaced(node.Node, "start_api_server", lambda *_, **__: None),
        # Told that its packages are missing, the node's agent loads only its core, which serves no metrics.
        _replaced(utils, "get_dashboard_dependency_error", lambda: None if metrics_port else ImportError()),
        _replaced(parameter, "RayParams", launcher.params),
        _replaced(services, "start_ray_process", launcher.process),
    ):
        for tries_left in reversed(range(_TRIES)):
            try:
                ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    object_store_memory=_OBJECT_STORE,
                    _memory=int(size()[1] * 2**20),
                    _temp_dir=folder,
                    _system_config=_SETTINGS | {"enable_metrics_collection": metrics_port is not None},
                )
                return
            except Exception as error:
                ray.shutdown()
                launcher.kill_all()
                if not tries_left:
                    raise RunError(_why_not(error, folder)) from error


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _check_free(port: int) -> None:
    """Ray's agent would die of it, and take the node along."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise ConfigError(f"metrics.port: cannot listen on 127.0.0.1:{port}: {os.strerror(error.errno or 0)}") from None


@contextmanager
def scratch_folder() -> Iterator[str]:
    """A short path, since it will hold sockets. A command that is killed leaves its folder for the next to remove."""
    for lock in Path("/tmp").glob(f"rf-*/{_OWNER_LOCK}"):
        with suppress(OSError), lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix="rf-", dir="/tmp"))
    with (folder / "unlocked").open("wb") as own:
        fcntl.flock(own, fcntl.LOCK_EX)
        Path(own.name).rename(folder / _OWNER_LOCK)
        try:
            yield str(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class _Launcher:
    """A raylet dies if its agents take over 15 s to choose their ports, as on a busy machine. So it is told them."""

    def __init__(self, metrics_port: int | None) -> None:
        self._metrics_port = metrics_port
        self._ports: dict[str, int] = {}
        self._started: list[ProcessInfo] = []

    def params(self, **params: Any) -> RayParams:
        names = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
        self._ports = dict(zip(names, (port for port in _free_ports() if port != self._metrics_port), strict=False))
        self._ports["metrics_export_port"] = self._metrics_port or self._ports["metrics_export_port"]
        params.update(self._ports, no_monitor=True)
        return RayParams(**params)

    def process(self, command: list[str], process_type: str, *arguments: Any, **options: Any) -> ProcessInfo:
        if process_type == "raylet":  # Ray passes the other three on by itself.
            command = [*command, f"--dashboard_agent_listen_port={self._ports['dashboard_agent_listen_port']}"]
        self._started.append(start_ray_process(command, process_type, *arguments, **options))
        return self._started[-1]

    def kill_all(self) -> None:
        """`ray.shutdown` knows nothing of the processes of a node that never came up."""
        while self._started:
            process = self._started.pop().process
            process.kill()
            process.wait()


def _free_ports() -> Iterator[int]:
    """In an order that no seed of the user's makes the same for two commands."""
    for port in secrets.SystemRandom().sample(_AGENT_PORTS, 100):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def _why_not(error: Exception, folder: str) -> str:
    # Its logs are about to be removed, and only they have the cause of a process's death.
    logs = Path(folder).glob("session_latest/logs/*.err")
    fatal = [line for log in logs for line in log.read_text(errors="replace").splitlines() if " C " in line[:40]]
    cause = fatal[-1].rpartition("Check failed: ")[2][:400] if fatal else describe(error)
    load = f"the load average is {os.getloadavg()[0]:.0f} on {counted(os.cpu_count() or 1, 'CPU')}"
    return f"cannot start Ray in {_TRIES} tries ({load}): {cause}"
