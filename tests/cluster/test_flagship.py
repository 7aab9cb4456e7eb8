"""The flagship config, through `ray job submit` on nodes that share no folder: a whole run, and `doctor` before it."""

import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from benchmarks.local_cluster import until
from rollout_farm import open_run
from rollout_farm.store.audit import audit
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_summary
from tests.cluster.apart import SNAPSHOT, apart_cluster
from tests.doctor.reports import Report
from tests.tasksets.test_swe import FIX

pytestmark = pytest.mark.heavy
STEPS = 3
TRAINER = """
import sys
from pathlib import Path
from rollout_farm import Feed
from tests.cluster.apart import save_weights

feed = Feed(sys.argv[1], None)
for step in feed.steps():
    assert len(step.samples) == 2
    save_weights(folder := Path.home() / f"version-{step.number + 1}", step.number + 1)
    feed.publish(step.number + 1, folder)
"""


@pytest.fixture(scope="module")
def apart(tmp_path_factory, s3, image_registry, model_folder):
    with (
        apart_cluster(tmp_path_factory.mktemp("disks"), s3, image_registry, model_folder) as made,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3.env.items():
            patch.setenv(name, value)
        yield made


def beside(job):
    """The files in the bucket that are next to the job's output, or in it."""
    return RunFolder(job.output.rpartition("/")[0]).list()


def test_doctor_passes_a_healthy_cluster_and_leaves_nothing_behind(apart, image_registry):
    job = apart.job(2)
    report = Report(*job.run("doctor"))
    assert report.status == 0 and report.checks("problem") == set(), report.log
    assert report.checks("ok") == report.checks(), report.log
    assert "2 replicas took 40 MB" in report.of("weights") and "2 replicas read" in report.of("logprobs")
    assert any(status == 200 and "/blobs/" in path for _, path, _, status in image_registry.requests)
    assert beside(job) == []
    until(lambda: not list(apart.disks.glob("*/.cache/rollout-farm/weights/*/*")), "the weights to be deleted", 60)
    assert image_registry.password not in report.log


def test_the_flagship_config_trains_with_no_shared_folder_and_doctor_leaves_it_alone(apart):
    job, root = apart.job(STEPS), Path(__file__).parents[2]
    for node in "ab":
        (apart.disks / node / "loaded").unlink(missing_ok=True)
    with job.submitted("serve", f"serve.steps={STEPS}", "serve.max_staleness=0") as farm:

        def has_a_step():
            assert farm.poll() is None, farm.log.read_text()
            return (read_summary(RunFolder(job.output)) or {}).get("steps")

        until(has_a_step, "the first step", 400)
        report = Report(*job.run("doctor"))
        assert report.status == 0 and "is live" in report.of("weights") and "ok" in report.of("storage"), report.log

        command = [*apart.on("trainer"), sys.executable, "-c", TRAINER, job.output]
        env = apart.ray.env | {"PYTHONPATH": str(root)}
        trainer = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
        assert trainer.returncode == 0, trainer.stderr + farm.log.read_text()
        assert farm.wait(200) == 0, farm.log.read_text()

    run = open_run(job.output)
    assert audit(run).problems == [] and run.steps == list(range(STEPS))
    assert "out of service" not in farm.log.read_text()
    assert all(path.startswith("run/") for path in beside(job))
    rows = run.samples(columns=["step", "reward", "routed_experts"]).to_pylist()
    assert [(row["step"], row["reward"]) for row in rows] == [(step, 1) for step in range(STEPS) for _ in range(2)]
    assert all(row["routed_experts"] for row in rows)
    # A reply names the values in the weights that its replica has read from its own disk.
    said = {(outcome.receipt.policy_end, trace.last_reply) for outcome, trace in run.rollouts()}
    assert said == {(version, f"Done with the weights {version}.") for version in range(STEPS)}
    for node in "ab":
        loaded = [line.split()[0] for line in (apart.disks / node / "loaded").read_text().splitlines()]
        assert loaded[: STEPS - 1] == ["1", "2"]

    # Seen from inside each node's own processes, no other machine's files exist.
    assert (apart.disks / "trainer/version-1").is_dir()
    assert not (apart.ray.home / SNAPSHOT / "model.safetensors").exists()
    for raylet in apart.ray.processes("raylet"):
        view = Path(f"/proc/{raylet.pid}/root")
        home, node = view / apart.ray.home.relative_to("/"), apart.ray.node_of(raylet)
        assert list((view / apart.disks.relative_to("/")).iterdir()) == [] and not (home / "version-1").exists()
        assert home.samefile(apart.ray.home) == (node == "head")


def test_doctor_finds_a_cluster_that_is_too_small(apart):
    report = Report(*apart.job(1).run("doctor", "model.replicas=3", "workers.labels.sandboxes=elsewhere"))
    assert report.status == 1 and report.checks("problem") == {"tasks", "cluster", "gpus"}, report.log
    assert "elsewhere" in report.of("cluster") and "need 24 GPUs" in report.entries("gpus", "problem")[0], report.log


def test_doctor_finds_every_fault_of_a_node_at_once(apart):
    disk, home = apart.disks / "c", apart.ray.home
    (old := disk / "old/rollout_farm-0.0.1.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Name: rollout-farm\nVersion: 0.0.1\n")
    (old / "entry_points.txt").write_text(distribution("rollout-farm").read_text("entry_points.txt"))
    (disk / "old/nvidia-smi").write_text("#!/bin/sh\nyes 'NVIDIA H200, 580.95.05, 143000, 143771' | head -7\n")
    (disk / "old/nvidia-smi").chmod(0o755)
    (disk / "small").mkdir()
    apart.add_node(
        "c",
        {"sandboxes": "yes"},
        ["sh", "-c", 'mount -t tmpfs -o size=16m none "$HOME/small" && exec "$@"', "sh"],
        PYTHONPATH=home / "old",
        PATH=f"{home}/old:{apart.ray.env['PATH']}",
        ROLLOUT_FARM_CACHE=home / "small",
        AWS_SECRET_ACCESS_KEY="an-expired-secret",
        DOCKER_HOST=apart.docker,
        DOCKER_HUB_TOKEN="an-expired-token",
    )
    try:
        report = Report(*(job := apart.job(1)).run("doctor"))
    finally:
        apart.remove_node("c")
    assert report.checks("problem") == {"versions", "gpus", "disks", "storage", "images"}, report.log
    for check, words in {
        "versions": "it has rollout-farm 0.0.1",
        "gpus": "Ray gives out 8 GPUs, but nvidia-smi shows 7",
        "disks": "40 MB for a version of the weights",
        "storage": "403",
        "images": "refuses the password of 'farmer'",
    }.items():
        (problem,) = report.entries(check, "problem")
        assert f"on 127.0.0.1 ({apart.ray.node_ids['c'][:8]}): " in problem and words in problem and "fix: " in problem
    assert {"oracle", "rollout", "logprobs", "weights"} <= report.checks("skipped")
    assert "an-expired" not in report.log and beside(job) == []


def test_doctor_finds_every_fault_of_the_tasks_and_the_replicas_at_once(apart):
    job = apart.job(1, patch=FIX.replace("x * 2", "x * x"))
    report = Report(*job.run("doctor", "model.env.FAULTS=a:logprobs b:logprobs b:reload"))
    assert report.status == 1 and report.checks("problem") == {"oracle", "logprobs", "weights"}, report.log
    assert "task-0" in report.of("oracle") and "by 1.00 on average" in report.of("logprobs")
    assert "no room for the new weights" in report.of("weights")
    kept = beside(job)
    assert "runs and logs are in" in report.log and any("/logs/" in path for path in kept)
    assert not any(path.startswith("run/") or "safetensors" in path for path in kept)
