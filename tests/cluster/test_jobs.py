"""Runs that go in through `ray job submit`, as the manual writes it."""

import importlib.util
import re
import shlex
import subprocess
import sys
import urllib.request
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks import known_tasks
from benchmarks.local_cluster import free_ports, until
from rollout_farm import Feed, open_run
from tests.cluster.user_package import write_package, write_wheel
from tests.fixtures.cluster import PROVIDER_KEY

pytestmark = pytest.mark.heavy
MANUAL = Path(__file__).parents[2] / "docs/cluster.md"


def ray_client(cluster):
    return cluster.env | {"RAY_API_SERVER_ADDRESS": cluster.dashboard}


def submit(cluster, run, *overrides, command="generate"):
    (line,) = re.findall(r"^ray job submit .* generate CONFIG$", MANUAL.read_text(), re.MULTILINE)
    run.spawn(
        *shlex.split(line.replace("generate CONFIG", f"{command} config.toml")), *overrides, env=ray_client(cluster)
    )


def job_id(run):
    return run.until(lambda: re.findall(r"Job '(\w+)' submitted", run.log), "the job's id")[-1]


def places_of(key, cluster, run):
    """Where `key` can be read: in the run, in what Ray shows of its jobs and actors, or in any node's logs."""
    texts = {"the job's log": run.log, "the traces": str(open_run(run.output).traces().to_pylist())}
    texts |= {route: str(cluster.get(route)) for route in ("/api/jobs/", "/api/v0/actors?detail=1")}
    files = [*Path(run.output).rglob("*"), *(cluster.home / "ray/session_latest/logs").rglob("*")]
    assert len(files) > 20
    texts |= {str(file): file.read_text(errors="replace") for file in files if file.is_file()}
    return [place for place, text in texts.items() if key in text]


@pytest.mark.lowest
def test_a_job_runs_from_the_users_folder_and_leaves_its_outputs_behind(cluster, on_cluster):
    run = on_cluster(6, harnesses=[{"id": "bash"}])
    (run.folder / "runs").mkdir()
    with (run.folder / "runs/checkpoint.bin").open("wb") as file:
        file.truncate(2**30)
    (run.folder / ".gitignore").write_text("runs/\n")
    run.hold()
    submit(cluster, run)
    run.until(lambda: run.notes("calls"), "a model call")
    copy = Path(cluster.processes("sandbox actor")[0].cwd())
    assert copy != run.folder and (copy / "known_tasks.py").exists() and not (copy / "runs").exists()
    replica_key = cluster.processes("replica")[0].environ()["VLLM_API_KEY"]
    run.release()
    run.wait()
    run.check()

    log = cluster.get(f"/api/jobs/{job_id(run)}/logs")["logs"]
    assert re.search(r"^0:\d\d:\d\d \d+/12 rollouts", log, re.MULTILINE) and f"the run is in {run.output}" in log
    assert not re.search(r"\x1b|\r|Traceback|WARNING|pid=", log), log
    for key in (replica_key, cluster.env["RAY_AUTH_TOKEN"]):
        assert places_of(key, cluster, run) == []


def test_stopping_a_job_commits_and_cleans_up_and_the_same_command_resumes(cluster, on_cluster):
    run = on_cluster(6, harnesses=[{"id": "bash"}])
    run.hold(0)
    submit(cluster, run)
    run.until(lambda: len(run.scored()) == 10, "all but the held task")
    assert any("rollout-farm." in left for left in cluster.leftovers())
    stop = [Path(sys.executable).with_name("ray"), "job", "stop", job_id(run)]
    subprocess.run(stop, env=ray_client(cluster), check=True, capture_output=True, timeout=300)
    run.driver.wait(120)
    assert "stopped before the end" in run.log
    assert [open_run(run.output).summary[key] for key in ("state", "scored", "failed")] == ["stopped", 10, 0]
    assert not any((cluster.home / "tmp").glob("rollout-farm.*"))
    assert "started again" not in run.log and cluster.processes("replica") == []

    run.release()
    before = len(run.notes("attempts"))
    submit(cluster, run)
    run.wait()
    run.check()
    assert [note["task"] for note in run.notes("attempts")[before:]] == [0, 0]


def requests_on(replica):
    port = replica.cmdline()[replica.cmdline().index("--port") + 1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        return float(re.search(r"^vllm:num_requests_running\S* (\S+)", page.read().decode(), re.MULTILINE)[1])


def test_a_killed_driver_starts_again_and_its_replica_serves_on(cluster, on_cluster, tmp_path):
    from safetensors.numpy import save_file

    save_file({"weight": np.zeros(2, np.float32)}, tmp_path / "model.safetensors")
    run = on_cluster(2, harnesses=[{"id": "bash"}], serve={"steps": 2, "max_staleness": 0})
    submit(cluster, run, "--fresh", command="serve")
    feed = Feed(run.output, timeout=240, grace=240)
    run.until(run.commits, "a commit")
    feed.step(0)
    run.hold("second")
    feed.publish(1, tmp_path)
    run.until(lambda: len(run.notes("calls")) == 16, "the second turns of step 1")
    (replica,), (driver,) = cluster.processes("replica"), cluster.processes("driver")
    replica_key = replica.environ()["VLLM_API_KEY"]
    (tmp_path / "model.safetensors").unlink()  # Only this replica has version 1 now.

    driver.kill()
    run.until(lambda: len(run.notes("calls")) == 20, "those turns again")
    run.until(lambda: requests_on(replica) == 4, "the dead driver's requests to end")
    assert cluster.processes("replica") == [replica]
    run.release()
    run.wait()

    stored = open_run(run.output)
    assert {call["pid"] for call in run.notes("calls")} == {replica.pid}
    versions = Counter((each.receipt.policy_start, each.receipt.policy_end) for each in run.scored())
    assert versions == {(0, 0): 4, (1, 1): 4} and stored.summary["resumed"] == 4
    assert list(Path(run.output).parent.glob("*-old-*")) == []
    assert run.log.count("the driver died of signal 9") == 1 and "Traceback" not in run.log
    assert places_of(replica_key, cluster, run) == []


def test_a_replica_that_died_unclaimed_is_replaced_and_all_ends_with_a_killed_job(cluster, on_cluster):
    run = on_cluster(2)
    run.hold()
    submit(cluster, run)
    run.until(lambda: run.notes("calls"), "a model call")
    (replica,), (driver,) = cluster.processes("replica"), cluster.processes("driver")
    supervisor = driver.parent()
    driver.kill()
    replica.kill()
    run.until(lambda: run.notes("calls")[-1]["pid"] != replica.pid, "a call to a new replica")

    supervisor.kill()
    run.wait(1)
    until(lambda: not cluster.leftovers(), "the driver and the replica to end")


def test_a_kept_replica_goes_only_to_an_equal_claim_and_ends_without_one(cluster):
    env = cluster.env | {"RAY_ADDRESS": cluster.address}
    subprocess.run([sys.executable, Path(__file__).with_name("claims.py")], env=env, check=True, timeout=400)


def test_a_package_runs_in_a_job_with_a_library_that_no_node_has(cluster, on_cluster):
    run = on_cluster(2, taskset={"id": "squares.env:Squares"}, model={"engine": "squares/engine.py:Scripted"})
    write_package(run.folder, "from far_library import ONE as WEIGHT")
    (run.folder / "requirements.txt").write_text(f"--no-index\n./{write_wheel(run.folder).name}\n")
    (line,) = re.findall(r"^ray job submit [^\n]*\\\n.*?CONFIG$", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    run.spawn(*shlex.split(line.replace("\\\n", "").replace("CONFIG", "config.toml")), env=ray_client(cluster))
    run.wait()
    run.check()
    assert importlib.util.find_spec("far_library") is None


def test_an_output_in_the_jobs_folder_is_refused(cluster, on_cluster):
    run = on_cluster(2)
    submit(cluster, run, "run.output=runs/first")
    run.wait(1)
    assert "run.output is inside the job's working folder" in run.log and "started again" not in run.log


def test_a_sandbox_gets_no_key_and_no_way_to_a_node(cluster, on_cluster, model_folder, bubblewrap_runtime):
    """The task allows the range that the nodes are in, and its agent prints all that it can see."""
    (port,) = free_ports(1)
    node = f"http://127.0.0.1:{cluster.closed_socket.getsockname()[1]}"
    task = {"network": {"agent": {"mode": "allowlist", "hosts": ["127.0.0.0/8"]}}}
    run = on_cluster(
        1,
        taskset={"sandbox": task},
        model={
            "name": str(model_folder),
            "engine": "vllm",
            "base_url": f"http://127.0.0.1:{port}",
            "api_key_env": "PROVIDER_KEY",
        },
        harnesses=[{"id": "bash"}],
        runtime=bubblewrap_runtime.model_dump(include={"image", "images", "limits"}) | {"id": "bubblewrap"},
    )
    # The gateway takes 127.0.0.1 for the sandbox's own loopback, so the node is named in IPv6's form.
    look = f"env; cat /proc/[0-9]*/environ; curl -gs --noproxy '' {node.replace('127.0.0.1', '[::ffff:7f00:1]')}"
    engine = [sys.executable, "-m", "rollout_farm.testing.engine", "serve", model_folder, "--port", str(port)]
    with psutil.Popen(
        [*engine, "--script", f"{known_tasks.__file__}:script"], env={"VLLM_API_KEY": PROVIDER_KEY, "COMMAND": look}
    ) as provider:
        try:
            until(lambda: any(each.status == "LISTEN" for each in provider.net_connections()), "the engine")
            submit(cluster, run)
            run.wait()
        finally:
            provider.kill()
    run.check()
    seen = str(open_run(run.output).traces().to_pylist())
    assert "PATH=" in seen and "it is in runtime.deny" in seen
    for key in (PROVIDER_KEY, cluster.env["RAY_AUTH_TOKEN"]):
        assert places_of(key, cluster, run) == []
