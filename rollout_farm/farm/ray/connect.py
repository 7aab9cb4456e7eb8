"""The Ray that a run uses: the cluster in `RAY_ADDRESS`, which `ray job submit` sets, or else one of our own.

This file keeps to Ray's public modules, since a cluster that we join is someone else's.
"""

import asyncio
import logging
import os
import re
import secrets
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from ipaddress import ip_address
from typing import Any, TextIO

from rollout_farm.errors import FarmError, RunError, describe
from rollout_farm.farm.scheduler.nodes import Node, addable, size_of

# Ray reads these when it is imported, so every other module takes Ray from here.
# Under `uv run` it would otherwise build a new environment for each worker.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # Each death is reported once, by us.
# Pass on every line that actors print, however alike, except complaints that we left out the metrics agent.
os.environ.setdefault("RAY_DEDUP_LOGS_ALLOW_REGEX", "^(?!.*metrics exporter agent)")
if EMBEDDED := os.environ.get("RAY_ADDRESS", "") in ("", "local"):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps every listener on loopback.
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "metrics exporter agent")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
# In a driver, Ray's native handler would abort at a SIGTERM that came while Ray started.
os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"

import ray as ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.exceptions import RayActorError, RayTaskError
from ray.exceptions import RayError as RayError
from ray.util.metrics import Counter as Counter
from ray.util.metrics import Gauge as Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as PlacementGroupSchedulingStrategy

del os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"]  # Actors keep theirs, which says where they crashed.

NODE_ID = "ray.io/node-id"
_ACTOR_LINE = re.compile(r"(\x1b\[\d+m)?\((.*?pid=\d+|raylet|autoscaler)")
_STATUS_SECONDS = 300


@contextmanager
def connected(metrics_port: int | None = None) -> Iterator[None]:
    """Join the cluster, or start a Ray that serves its metrics on `metrics_port`. Call it on the main thread."""
    with ExitStack() as stack:
        start = _join
        if EMBEDDED:
            from rollout_farm.farm.ray import embedded

            start = partial(embedded.start, stack.enter_context(embedded.scratch_folder()), metrics_port)
        stack.callback(_shut_down)
        with _sigterm_kept():
            start()
        yield


def _join() -> None:
    try:
        ray.init(logging_level=logging.ERROR)
    except Exception as error:
        raise RunError(f"cannot join the Ray cluster at {os.environ['RAY_ADDRESS']}: {describe(error)}") from error


def _shut_down() -> None:
    with _sigterm_kept():
        ray.shutdown()


@contextmanager
def _sigterm_kept() -> Iterator[None]:
    """Ray takes SIGTERM over twice, and either way would end the command before it had committed.

    Its Python handler exits at once, so it is never installed. Its native one aborts 3 s later. That one is
    there if the user imported Ray before we did, so ours is put back.
    """
    install, ours = signal.signal, signal.getsignal(signal.SIGTERM)

    def unless_sigterm(signalnum: int, handler: Any) -> Any:
        return ours if signalnum == signal.SIGTERM else install(signalnum, handler)

    signal.signal = unless_sigterm
    try:
        yield
    finally:
        signal.signal = install
        install(signal.SIGTERM, ours or signal.SIG_DFL)


@contextmanager
def actors_output(write: Callable[[str], None]) -> Iterator[None]:
    """Give `write` what this job's actors print. Ray reads it from their files, so a crash loses none of it."""
    out: Any = _Tee(sys.stdout, write)
    err: Any = _Tee(sys.stderr, write)
    with redirect_stdout(out), redirect_stderr(err):
        yield


class _Tee:
    """Ray prints each line of an actor's on the driver, after a prefix such as `(SandboxActor pid=12)`."""

    def __init__(self, stream: TextIO, copy: Callable[[str], None]) -> None:
        self._stream, self._copy = stream, copy

    def write(self, text: str) -> int:
        if _ACTOR_LINE.match(text):
            self._copy(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def nodes() -> list[Node]:
    """The live nodes, then the kinds that the autoscaler may add. Blocks."""
    free = free_resources()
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


def size_here() -> tuple[float, float]:
    """The CPUs and MB of a Ray of our own, whether or not it has started."""
    from rollout_farm.farm.ray import embedded

    return embedded.size()


def free_resources() -> dict[str, dict[str, float]]:
    """By node, as `ray status --verbose` has them."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address, _STATUS_SECONDS)
    return {
        node.node_id: {each.resource_name: each.total - each.used for each in node.resource_usage.usage}
        for node in status.active_nodes + status.idle_nodes
        if node.node_id and node.resource_usage
    }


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
