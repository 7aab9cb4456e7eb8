"""The Ray that a run uses: the cluster in `RAY_ADDRESS`, which `ray job submit` sets, or else one of our own."""

import asyncio
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from rollout_farm.errors import FarmError, RunError, describe

# Ray reads these when it is imported. Under `uv run` it would otherwise build a new environment for each worker.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
if EMBEDDED := not os.environ.get("RAY_ADDRESS"):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps every listener on loopback.
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

import ray
from ray._private.parameter import RayParams
from ray.exceptions import RayTaskError

NODE_ID = "ray.io/node-id"


@dataclass(frozen=True, slots=True)
class Node:
    cpus: float
    memory_mb: float
    gpus: float
    id: str | None = None
    """None for a kind of node that the autoscaler could add, whose labels Ray does not tell us."""
    address: str = ""
    labels: Mapping[str, str] | None = None
    count: int = 1

    def has(self, labels: Mapping[str, str]) -> bool:
        return self.labels is None or all(self.labels.get(key) == value for key, value in labels.items())


@contextmanager
def connected() -> Iterator[None]:
    """An embedded Ray contacts nothing off the machine, and is gone at the end. Call it on the main thread."""
    with ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR}
        if EMBEDDED:
            # A short path, since it will hold sockets.
            folder = tempfile.mkdtemp(prefix="rf-", dir="/tmp")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            options |= {"address": "local", "include_dashboard": False, "object_store_memory": 2**28}
            options |= {"_temp_dir": folder, "_system_config": {"enable_metrics_collection": False}}
        stack.callback(ray.shutdown)
        _init(options)
        yield


def _init(options: dict[str, Any]) -> None:
    """`ray.init` has no arguments for what is patched here, which is why Ray is held to one minor release."""
    with (
        # Even without a dashboard its process starts, to ask cloud metadata addresses where it is running.
        mock.patch("ray._private.node.Node.start_api_server"),
        # The node's metrics agent, with no dashboard to serve, then loads only its core.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
        mock.patch("ray._private.parameter.RayParams", _embedded_params if EMBEDDED else RayParams),
        # Ray's handler for SIGTERM would exit before we had committed.
        mock.patch.object(signal, "signal"),
    ):
        for tries_left in reversed(range(3 if EMBEDDED else 1)):
            try:
                ray.init(**options)
                return
            except Exception as error:
                ray.shutdown()
                if not tries_left:
                    what = "start Ray" if EMBEDDED else f"reach the Ray cluster at {os.environ['RAY_ADDRESS']}"
                    raise RunError(f"cannot {what}: {describe(error)}") from error


def _embedded_params(**params: Any) -> RayParams:
    """A raylet that has to wait for its agents to choose their ports dies after 15 s, which a busy machine can take."""
    names = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
    with ExitStack() as stack:
        for name in names:
            params[name] = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    return RayParams(**params | {"no_monitor": True})


def nodes() -> list[Node]:
    """The live nodes, then the kinds that the autoscaler may add. Blocks."""
    found = [
        Node(*_size(node["Resources"]), node["NodeID"], node["NodeManagerAddress"], node["Labels"])
        for node in ray.nodes()
        if node["Alive"]
    ]
    scaling = None if EMBEDDED else ray._private.state.state.get_cluster_config()
    for group in scaling.node_group_configs if scaling else ():
        if group.max_count:
            cpus, memory_mb, gpus = _size(group.resources)
            count = group.max_count if group.max_count > 0 else 1 << 20
            found.append(Node(cpus, memory_mb or float("inf"), gpus, count=count))
    return found


def _size(resources: Mapping[str, float]) -> tuple[float, float, float]:
    return resources.get("CPU", 0), resources.get("memory", 0) / 2**20, resources.get("GPU", 0)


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
    return describe(error) if isinstance(error, FarmError) else " ".join(str(error).split())[:300] or describe(error)
