"""A real Ray cluster of several nodes on this machine, with declared GPUs. It keeps to loopback and to a home folder.

Every process of the cluster inherits that folder as HOME, or as the start of it. That is how they are found, so no
process of anyone else's is ever signalled.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

_HEAD_ID = "f" * 51 + "00000"
_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
_STORE_BYTES = 100 * 2**20
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
# Unless it is told this port, a raylet dies if its agent takes over 15 s to start, as on a busy machine.
_TELL_PORT = """
import re
from ray._private import services
def start(command, kind, *arguments, start=services.start_ray_process, **options):
    ports = re.findall(r"--listen-port=(\\d+)", " ".join(command)) if kind == "raylet" else []
    return start([*command, *(f"--dashboard_agent_listen_port={port}" for port in ports)], kind, *arguments, **options)
services.start_ray_process = start
"""
_RAY = (sys.executable, "-c", _TELL_PORT + "from ray.scripts.scripts import main; main()")
# `ray start --address` refuses to run in the mode that keeps Ray on loopback.
_JOIN = """
import json, sys, time
from unittest import mock
from ray._private.node import Node
from ray._private.parameter import RayParams
with mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()):
    node = Node(RayParams(**json.loads(sys.argv[1])), head=False, shutdown_at_exit=False, spawn_reaper=False)
print(node.node_id)
"""
_ROLES = {
    "ray::SandboxActor": "sandbox actor",
    "ray::ProxyActor": "proxy",
    "ray::InferenceActor": "inference actor",
    "ray::WriterActor": "shard writer",
    "-m rollout_farm.testing.engine": "replica",
    "bin/rollout-farm ": "driver",
    "raylet/raylet ": "raylet",
}


def until(condition, what, seconds=240):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.2)
    return value


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def processes_under(home):
    found = []
    for process in map(_process, psutil.pids()):
        with suppress(psutil.Error):
            if process and f"{process.environ().get('HOME')}/".startswith(f"{home}/"):
                found.append(process)
    return found


def _process(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None


class LocalCluster:
    """A head without CPUs. `addable` is the autoscaler's `available_node_types`; `jobs` starts the jobs API.

    `wrapper` is a command that runs the rest of its arguments, which start the head.
    """

    def __init__(self, addable=None, jobs=False, env=None, wrapper=()):
        self.node_ids, self._wrapper = {}, wrapper
        self._addable, self._jobs, self._env, self._nodes = addable, jobs, env or {}, {}

    def __enter__(self):
        with ExitStack() as stack:
            self.home = Path(tempfile.mkdtemp(prefix="lc-", dir="/tmp"))  # Short, as it will hold sockets.
            stack.callback(shutil.rmtree, self.home, ignore_errors=True)
            stack.callback(self._end, self.processes)
            # It never listens, so a usage report is refused without leaving this machine.
            self.closed_socket = stack.enter_context(socket.socket())
            self.closed_socket.bind(("127.0.0.1", 0))
            self._start_head()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def add_node(self, name, cpus, gpus=0, labels=None, wrapper=()):
        """`wrapper` is a command that runs the rest of its arguments."""
        self._nodes[name] = (cpus, gpus, labels, wrapper)
        params = {
            **dict(zip(_AGENT_PORTS, free_ports(4), strict=True)),
            "gcs_address": self.address,
            "node_ip_address": "127.0.0.1",
            "include_log_monitor": False,  # The head's reads the folder that all nodes share.
            "num_cpus": cpus,
            "num_gpus": gpus,
            "labels": labels or {},
            "memory": 4 * 2**30,
            "object_store_memory": _STORE_BYTES,
            "min_worker_port": 0,
            "max_worker_port": 0,
        }
        said = self._run([*wrapper, sys.executable, "-c", _TELL_PORT + _JOIN, json.dumps(params)], {"LOCAL_NODE": name})
        self.node_ids[name] = said.split()[-1]

    def kill_node(self, name):
        self._end(lambda: [process for process in self.processes() if self.node_of(process) == name])

    def replace_node(self, name):
        self.add_node(name, *self._nodes[name])

    def processes(self, role=None):
        """Live processes: all, or those of one of the roles that `role_of` gives."""
        return [each for each in processes_under(self.home) if role is None or self.role_of(each) == role]

    def leftovers(self):
        """What belongs to a run and not to Ray. Between runs there should be nothing."""
        found = [str(folder) for folder in (self.home / "tmp").glob("rollout-farm.*")]
        for process in self.processes():
            with suppress(psutil.Error):
                line = " ".join(process.cmdline())
                in_sandbox = process.environ().get("HOME", str(self.home)) != str(self.home)
                if in_sandbox or "rollout_farm" in line or self.role_of(process) not in (None, "raylet"):
                    found.append(f"{process.pid} {line}")
        return found

    def sweep(self):
        """Remove what `leftovers` lists."""
        pids = {left.partition(" ")[0] for left in self.leftovers()}
        kill(process for process in self.processes() if str(process.pid) in pids)
        for folder in (self.home / "tmp").glob("rollout-farm.*"):
            shutil.rmtree(folder, ignore_errors=True)

    @staticmethod
    def role_of(process):
        with suppress(psutil.Error):
            line = " ".join(process.cmdline())
            if "lifetime.py" not in line:
                return next((role for mark, role in _ROLES.items() if mark in line), None)
        return None

    @staticmethod
    def node_of(process):
        with suppress(psutil.Error):
            env = process.environ()
            return env.get("RAY_NODE_TYPE_NAME") or env.get("LOCAL_NODE")
        return None

    def get(self, route):
        """From the dashboard."""
        request = urllib.request.Request(self.dashboard + route)
        request.add_header("Authorization", f"Bearer {self.env['RAY_AUTH_TOKEN']}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    def _start_head(self):
        gcs, dashboard, client, *agents = free_ports(7)
        self.address, self.dashboard = f"127.0.0.1:{gcs}", f"http://127.0.0.1:{dashboard}"
        (self.home / "tmp").mkdir()
        self.env = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "RAY_TMPDIR": str(self.home),
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "LANG": "C.UTF-8",
            "HF_HUB_OFFLINE": "1",
            "SPT_NOENV": "1",  # Otherwise a process's title overwrites its environment.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{self.closed_socket.getsockname()[1]}",
            "RAY_JOB_STOP_WAIT_TIME_S": "300",
            "RAY_enable_metrics_collection": "0",
            "RAY_DEDUP_LOGS_SKIP_REGEX": "metrics exporter agent",  # Ray 2.54 complains that we left it out.
            "RAY_enable_worker_prestart": "0",
            "RAY_raylet_start_wait_time_s": "180",
            "RAY_worker_niceness": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_timeout_ms": "30000",
            **self._env,
        }
        self.env = {name: value for name, value in self.env.items() if value}
        # As `ray up` leaves it. Without this file, Ray asks cloud metadata addresses where it is running.
        bootstrap = self.home / "ray_bootstrap_config.yaml"
        bootstrap.write_text(json.dumps(self._autoscaling() if self._addable else {}))
        flags = {
            **{name.replace("_", "-"): port for name, port in zip(_AGENT_PORTS[1:], agents, strict=False)},
            "dashboard-agent-grpc-port": agents[-1],
            "port": gcs,
            "dashboard-port": dashboard,
            "include-dashboard": self._jobs,
            "num-cpus": 0,
            "num-gpus": 0,
            "object-store-memory": _STORE_BYTES,
            "min-worker-port": 0,
            "max-worker-port": 0,
        }
        flags |= {"ray-client-server-port": client} if self._jobs else {}
        env, scaling = {"LOCAL_NODE": "head"}, "--no-monitor"
        if self._addable:
            scaling = f"--autoscaling-config={bootstrap}"
            env |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            env |= {"RAY_CLOUD_INSTANCE_ID": _HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID}
        words = [f"--{name}={value}" for name, value in flags.items()]
        self._run([*self._wrapper, *_RAY, "start", "--head", scaling, *words], env)

    def _autoscaling(self):
        switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
        provider = {"type": "external", "module": _PROVIDER, "head_node_id": _HEAD_ID, "gcs_address": self.address}
        kinds = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}}
        for name, kind in self._addable.items():
            kinds[name] = kind | {"resources": kind["resources"] | {"object_store_memory": _STORE_BYTES}}
        return {
            "cluster_name": "local",
            "provider": provider | dict.fromkeys(switches, True),
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "upscaling_speed": 1.0,
            **{f"{stage}_commands": [] for stage in _COMMANDS},
            "max_workers": sum(kind["max_workers"] for kind in kinds.values()),
            "idle_timeout_minutes": 0.1,
            "head_node_type": "ray.head.default",
            "available_node_types": {name: kind | {"node_config": {}} for name, kind in kinds.items()},
        }

    def _run(self, command, env):
        # Not a pipe, which the daemons that it leaves would hold open.
        with tempfile.TemporaryFile("w+") as log:
            options = {"cwd": self.home, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "timeout": 400}
            status = subprocess.run(command, env=self.env | env, start_new_session=True, **options).returncode
            log.seek(0)
            said = log.read()
        if status:
            logs = (self.home / "ray").glob("session_2*/logs/*")
            tails = [f"{log.name}: {log.read_text()[-1500:]}" for log in logs if log.stem in ("raylet", "monitor")]
            raise RuntimeError("\n".join(["a node did not start:", said[-1000:], *tails]))
        return said

    @staticmethod
    def _end(find):
        def gone():
            kill(left := find())
            return not left

        until(gone, "the processes to end")
