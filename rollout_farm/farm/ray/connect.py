"""The Ray that a run uses: the cluster in `RAY_ADDRESS`, which `ray job submit` sets, or else one of our own."""

import asyncio
import fcntl
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from unittest import mock

from rollout_farm.errors import ConfigError, FarmError, RunError, counted, describe
from rollout_farm.farm.scheduler.nodes import Node, addable, size_of

# Ray reads these when it is imported, so every other module takes Ray from here.
# Under `uv run` it would otherwise build a new environment for each worker.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # Each death is reported once, by us.
if EMBEDDED := not os.environ.get("RAY_ADDRESS"):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps every listener on loopback.
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "metrics exporter agent")  # We left it out on purpose.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

import ray as ray
from ray._private.parameter import RayParams
from ray._private.ray_logging import global_worker_stdstream_dispatcher
from ray._private.services import ProcessInfo, start_ray_process
from ray.exceptions import RayActorError, RayTaskError
from ray.exceptions import RayError as RayError
from ray.util.metrics import Counter as Counter
from ray.util.metrics import Gauge as Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as PlacementGroupSchedulingStrategy

NODE_ID = "ray.io/node-id"
_OWNER_LOCK = "rollout-farm.lock"
_EMBEDDED_SETTINGS = {
    "worker_niceness": 0,  # At Ray's 15, any other busy process gets thirty times a worker's share of a core.
    "worker_register_timeout_seconds": 300,
}
_TRIES = 3
_AGENT_PORTS = range(20_000, 32_000)
"""Below those that the kernel hands out, and above those of a cluster's workers. An agent binds its port seconds after
it was chosen. If another has taken it by then, the node dies, and the driver with it, too late for another try."""


@contextmanager
def connected(metrics_port: int | None = None) -> Iterator[None]:
    """An embedded Ray contacts nothing off the machine, and is gone at the end. Call it on the main thread.

    It collects metrics only if it has a port to serve them on.
    """
    with ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR}
        if EMBEDDED:
            settings = _EMBEDDED_SETTINGS | {"enable_metrics_collection": metrics_port is not None}
            if metrics_port:
                _check_free(metrics_port)
                # A scraper cannot know our token, and should not: it would let it run anything.
                os.environ.setdefault("RAY_AUTH_SKIP_METRICS", "1")
            folder = stack.enter_context(_scratch_folder())
            options |= {"address": "local", "include_dashboard": False, "object_store_memory": 2**28}
            options |= {"_temp_dir": folder, "_system_config": settings}
        stack.callback(ray.shutdown)
        _init(options, metrics_port)
        yield


@contextmanager
def actors_output(write: Callable[[str], None]) -> Iterator[None]:
    """Give `write` what this job's actors print. Ray reads it from their files, so a crash loses none of it."""

    def receive(batch: dict[str, Any]) -> None:
        who = f"({batch.get('actor_name') or batch.get('task_name') or 'ray'} {batch['pid']} on {batch['ip']})"
        write("\n".join(f"{who} {line}" for line in batch["lines"]))

    global_worker_stdstream_dispatcher.add_handler(__name__, receive)
    try:
        yield
    finally:
        global_worker_stdstream_dispatcher.remove_handler(__name__)


def _check_free(port: int) -> None:
    """Ray's agent would die of it, and take the node along."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise ConfigError(f"metrics.port: cannot listen on 127.0.0.1:{port}: {os.strerror(error.errno or 0)}") from None


@contextmanager
def _scratch_folder() -> Iterator[str]:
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


def _init(options: dict[str, Any], metrics_port: int | None) -> None:
    """`ray.init` has no arguments for what is patched here, which is why Ray is held to one minor release."""
    start = _Start(metrics_port)
    with (
        # Even without a dashboard its process starts, to ask cloud metadata addresses where it is running.
        mock.patch("ray._private.node.Node.start_api_server"),
        # Told that its packages are missing, the node's agent loads only its core, which serves no metrics.
        mock.patch(
            "ray._private.utils.get_dashboard_dependency_error", lambda: None if metrics_port else ImportError()
        ),
        mock.patch("ray._private.parameter.RayParams", start.params if EMBEDDED else RayParams),
        mock.patch("ray._private.services.start_ray_process", start.process),
        # Ray's handler for SIGTERM would exit before we had committed.
        mock.patch.object(signal, "signal"),
        # Its native handler takes SIGTERM for a crash: it calls ours, but sets an alarm that aborts us 3 s later.
        # The environment variable of this name would also cost the workers their stack traces.
        mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        for tries_left in reversed(range(_TRIES if EMBEDDED else 1)):
            try:
                ray.init(**options)
                return
            except Exception as error:
                ray.shutdown()
                start.abandon()
                if not tries_left:
                    raise RunError(_why_not(error, options)) from error


class _Start:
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

    def abandon(self) -> None:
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


def _why_not(error: Exception, options: dict[str, Any]) -> str:
    if not EMBEDDED:
        return f"cannot reach the Ray cluster at {os.environ['RAY_ADDRESS']}: {describe(error)}"
    # Its logs are about to be removed, and only they have the cause of a process's death.
    logs = Path(options["_temp_dir"]).glob("session_latest/logs/*.err")
    fatal = [line for log in logs for line in log.read_text(errors="replace").splitlines() if " C " in line[:40]]
    cause = fatal[-1].rpartition("Check failed: ")[2][:400] if fatal else describe(error)
    load = f"the load average is {os.getloadavg()[0]:.0f} on {counted(os.cpu_count() or 1, 'CPU')}"
    return f"cannot start Ray in {_TRIES} tries ({load}): {cause}"


def nodes() -> list[Node]:
    """The live nodes, then the kinds that the autoscaler may add. Blocks."""
    free = ray._private.state.available_resources_per_node()
    live = [
        Node(
            *size_of(node["Resources"]),
            node["NodeID"],
            _numeric(node["NodeManagerAddress"]),
            node["Labels"],
            1,
            *size_of(free.get(node["NodeID"], {}))[:2],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return live if EMBEDDED else live + addable(live)


def _numeric(host: str) -> str:
    with suppress(ValueError):
        return str(ip_address(host))
    with suppress(OSError):
        return socket.gethostbyname(host)
    return ""


def on_node(node: str, soft: bool = False) -> dict[str, Any]:
    """The options of an actor or a task that reserves nothing. Ray ignores a `soft` wish for such an actor."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=soft)}


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def this_host() -> str:
    return str(ray.util.get_node_ip_address())


async def result(reference: Any, seconds: float | None = None) -> Any:
    """The value of a Ray call. One of our own errors comes back as itself."""
    try:
        async with asyncio.timeout(seconds):
            return await reference
    except RayTaskError as error:
        if isinstance(error.cause, FarmError):
            raise error.cause from None
        raise


def brief(error: BaseException) -> str:
    """Ray's errors are paragraphs."""
    if isinstance(error, RayTaskError):
        return describe(error.cause)
    if isinstance(error, TimeoutError):
        return "it stopped answering"
    if isinstance(error, RayActorError) and not error.actor_init_failed:
        return "its process was killed, ran out of memory or lost its node"
    return describe(error) if isinstance(error, FarmError) else " ".join(str(error).split())[:300] or describe(error)
