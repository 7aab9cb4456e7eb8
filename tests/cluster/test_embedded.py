"""The Ray that a command starts for itself."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from benchmarks.known_run import KnownRun
from benchmarks.local_cluster import kill, processes_under, until
from rollout_farm import open_run
from tests.cluster.user_package import write_package
from tests.needs import need

pytestmark = pytest.mark.heavy

HOOK = """
import json, sys

def note(*facts):
    with open({log!r}, "a") as log:
        log.write(json.dumps(facts, default=str) + "\\n")

def hook(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        note("host", arguments[1][0])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        note("host", arguments[0])

note("program", " ".join(sys.orig_argv))
sys.addaudithook(hook)
"""
SLOW_AGENT = """
import pathlib, sys, time

if any(argument.endswith("dashboard/agent.py") for argument in sys.orig_argv):
    (pathlib.Path.home() / "stalled").touch()
    time.sleep(600)
"""
NODES = """
import pathlib, time
from rollout_farm.farm.ray import connect as cluster

with cluster.connected():
    while not (pathlib.Path.home() / "stalled").exists():
        time.sleep(0.05)
    print(len(cluster.nodes()), cluster.ray.nodes()[0]["RuntimeEnvAgentPort"])
"""


@pytest.fixture
def embedded(tmp_path, model_folder):
    home = tmp_path / "home"
    home.mkdir()
    runs = []

    def make(tasks, env, **sections):
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "SPT_NOENV": "1", "HF_HUB_OFFLINE": "1", **env}
        runs.append(KnownRun(tmp_path / "run", model_folder, env, tasks, model={"gpus": 0}, **sections))
        return runs[-1]

    yield make
    for run in runs:
        run.kill()
    kill(processes_under(home))


def ray_folder(run):
    lines = (" ".join(process.cmdline()) for process in processes_under(run.env["HOME"]))
    return Path(next(line for line in lines if "--temp_dir=" in line).partition("--temp_dir=")[2].split()[0])


@pytest.mark.lowest
def test_it_tries_to_reach_nothing_off_the_machine_and_leaves_nothing(embedded, tmp_path):
    need(subprocess.run(["unshare", "--net", "ip", "link", "set", "lo", "up"]).returncode == 0, "a network namespace")
    (tmp_path / "sitecustomize.py").write_text(HOOK.format(log=str(tmp_path / "audit")))
    run = embedded(2, {"PYTHONPATH": str(tmp_path)}, harnesses=[{"id": "bash"}])
    # The kernel counts what finds no route, which covers the native code that a hook cannot see.
    inside = 'ip link set lo up && "$@" && cat /proc/net/snmp /proc/net/snmp6 >../counters'
    command = [str(Path(sys.executable).with_name("rollout-farm")), "generate", "config.toml"]
    run.hold()
    run.spawn("unshare", "--net", "sh", "-c", inside, "sh", *command)
    run.until(lambda: run.notes("calls"), "a model call")
    folder = ray_folder(run)
    run.release()
    run.wait()
    run.check()
    until(lambda: not processes_under(run.env["HOME"]), "its processes to end", 20)
    assert not folder.exists() and not Path(run.env["HOME"], ".ray").exists()

    notes = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    programs = " ".join(fact for kind, fact in notes if kind == "program")
    assert all(name in programs for name in ("rollout-farm", "default_worker.py", "agent.py", "testing.engine"))
    assert {fact for kind, fact in notes if kind == "host"} - {"localhost", "::1"} == {"127.0.0.1"}
    lines = [line.split() for line in (run.folder.parent / "counters").read_text().splitlines()]
    counters = dict(zip(*lines[:2], strict=True)) | dict(line for line in lines if len(line) == 2)
    assert (counters["OutNoRoutes"], counters.get("Ip6OutNoRoutes", "0")) == ("0", "0")


def test_it_starts_however_long_rays_agent_takes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_AGENT)
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    try:
        done = subprocess.run([sys.executable, "-c", NODES], env=env, capture_output=True, text=True, timeout=300)
    finally:
        kill(processes_under(tmp_path))
    assert (done.returncode, (tmp_path / "stalled").exists()) == (0, True), done.stderr
    nodes, port = map(int, done.stdout.split())
    # Meanwhile the kernel could have given the agent's port to any process that asked for a free one.
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    assert nodes == 1 and port > 0 and not first <= port <= last


def test_a_killed_run_in_s3_resumes_and_its_ray_is_cleared_away(embedded, s3, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    run = embedded(5, s3.env, run={"output": f"{s3.uri}/{uuid.uuid4().hex}"})
    run.hold(0, 1)
    run.start()
    run.until(lambda: len(run.scored()) == 6, "all but the held tasks")
    folder = ray_folder(run)
    run.kill()
    until(lambda: not processes_under(run.env["HOME"]), "its processes to end with it", 90)

    run.release()
    begun = len(run.notes("attempts"))
    run.start()
    run.wait()
    run.check()
    assert sorted(note["task"] for note in run.notes("attempts")[begun:]) == [0, 0, 1, 1]
    assert not folder.exists()


def test_a_package_beside_the_config_runs_is_fingerprinted_and_rescores(embedded):
    run = embedded(2, {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}, taskset={"id": "squares/env.py:Squares"})
    write_package(run.folder)
    run.start()
    run.wait()
    run.check()

    write_package(run.folder, "WEIGHT = 0.5")
    run.start()
    run.wait(2)
    assert "squares/weights.py" in run.log and "would now be" in run.log
    run.spawn("rollout-farm", "rescore", run.output, "--output", "halved", "tasksets.0.id=squares.env:Squares")
    run.wait()
    assert sorted(each.reward for each in open_run(run.folder / "halved").outcomes()) == [0.125, 0.125, 0.25, 0.25]
