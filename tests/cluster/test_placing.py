"""Where actors go, how the pools and the cluster change size, and what is refused."""

import subprocess
import sys

import pytest

from tests.needs import need

pytestmark = pytest.mark.heavy

TRAINER = """
import ray
ray.init()
held = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"rack": "a"}])
print(held.wait(240), flush=True)
input()
"""


def nodes_of(cluster, role):
    return sorted(filter(None, map(cluster.node_of, cluster.processes(role))))


def test_actors_go_by_labels_and_gpus_and_the_proxy_pool_grows_and_shrinks(cluster, on_cluster):
    run = on_cluster(
        6,
        model={"replicas": 2, "labels": {"rack": "a"}},
        workers={"labels": {"rack": "b"}, "idle_seconds": 1},
        proxy={"rollouts": 4},
        run={"concurrency": 12},
    )
    run.hold(*range(6))
    run.start()
    run.until(lambda: len(run.notes("attempts")) == 12, "every rollout")
    run.until(lambda: len(cluster.processes("replica")) == 2 and cluster.processes("shard writer"), "the rest")
    assert nodes_of(cluster, "replica") == ["a", "a"]
    assert sorted(each.environ()["CUDA_VISIBLE_DEVICES"] for each in cluster.processes("replica")) == ["0", "1"]
    assert nodes_of(cluster, "sandbox actor") == nodes_of(cluster, "shard writer") == ["b"]
    assert nodes_of(cluster, "proxy") == ["b"] * 3

    first = run.notes("attempts")[0]["task"]
    for task in set(range(6)) - {first}:
        (run.control / f"hold-{task}").unlink()
    # The oldest stays too, if the held task is on another that was ready before it.
    run.until(lambda: len(cluster.processes("proxy")) in (1, 2), "an idle proxy to end")
    run.release()
    run.wait()
    run.check()
    assert len(run.outcomes()) == 12


def test_a_replica_spans_nodes_and_restarts_whole_when_a_stage_dies(cluster, on_cluster):
    run = on_cluster(2, model={"tensor_parallel": 2, "pipeline_parallel": 2})
    run.hold()
    run.start()
    run.until(lambda: run.notes("calls") and len(cluster.processes("replica")) == 2, "both stages")
    stages = cluster.processes("replica")
    assert nodes_of(cluster, "replica") == ["a", "b"]
    assert [stage.environ()["CUDA_VISIBLE_DEVICES"] for stage in stages] == ["0,1"] * 2
    (headless,) = [stage for stage in stages if "--headless" in stage.cmdline()]
    headless.kill()
    run.until(lambda: len({call["pid"] for call in run.notes("calls")}) == 2, "calls to a new replica")
    assert not set(stages) & set(cluster.processes("replica"))
    run.release()
    run.wait()
    run.check()


def test_the_autoscaler_adds_a_node_for_waiting_work_and_removes_it_when_idle(cluster, on_cluster):
    run = on_cluster(
        2,
        taskset={"cpus": [2]},
        model={"labels": {"role": "inference"}},
        workers={"labels": {"pool": "elastic"}, "idle_seconds": 1},
        run={"group_size": 1},
    )
    run.hold(0, 1)
    run.start()
    run.until(lambda: len(run.notes("attempts")) == 2, "a second node")
    tasks = {note["node"]: note["task"] for note in run.notes("attempts")}
    assert sorted(tasks) == nodes_of(cluster, "proxy") == ["b", "burst"]
    (run.control / f"hold-{tasks['burst']}").unlink()
    run.until(lambda: "burst" not in nodes_of(cluster, "raylet"), "the new node to go")
    run.release()
    run.wait()
    run.check()
    assert len(run.outcomes()) == 2


def test_sandboxes_of_two_shapes_share_a_node_of_which_someone_else_holds_part(cluster, on_cluster):
    run = on_cluster(4, taskset={"cpus": [0.5, 1]}, workers={"labels": {"rack": "a"}})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRAINER], env=run.env, **pipes) as other:
        try:
            assert other.stdout.readline() == b"True\n"
            run.start()
            run.wait()
        finally:
            other.kill()
    run.check()


@pytest.mark.parametrize(("part", "reason"), [("docker", "Docker does not answer"), ("npm", "`npm ci` failed")])
def test_a_node_whose_runtime_or_installer_was_down_is_used_once_it_is_back(moody, part, reason):
    run = moody(1, taskset={"cpus": [2]}, harnesses=[{"id": "moody.py:Fetched", "control": "../control"}])
    run.hold(0, f"{part}-b")
    run.start()
    run.until(lambda: reason in run.log, "the node to be left out")
    assert {note["node"] for note in run.notes("attempts")} <= {"a"}
    (run.control / f"hold-{part}-b").unlink()
    run.until(lambda: {note["node"] for note in run.notes("attempts")} == {"a", "b"}, "the node to be used")
    run.release()
    run.wait()
    run.check()


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("tasksets.cpus=[7]", "needs 7 CPUs, and the cluster neither has nor can add such a node"),
        ("workers.labels={rack='c'}", "neither has nor can add such a node with the labels {'rack': 'c'}"),
        ("model.tensor_parallel=4", "need 4 GPUs, 4 to a node, but the cluster can give 0"),
        ("model.replicas=5", "need 5 GPUs, 1 to a node, but the cluster can give 4"),
    ],
)
def test_an_impossible_request_is_refused_with_the_reason(on_cluster, override, reason):
    run = on_cluster(2)
    run.start(override)
    run.wait(2)
    assert reason in run.log


def test_a_runtime_that_works_on_no_node_is_refused(moody):
    run = moody(1, taskset={"cpus": [1]}, workers={"labels": {"rack": "a"}})
    run.hold("docker-a")
    run.start()
    run.wait(2)
    assert "can run task '0' of 'Known': Docker does not answer" in run.log


def test_a_node_that_does_not_see_the_output_is_refused(cluster, on_cluster):
    need(cluster.unshared, "the right to mount")
    run = on_cluster(2, run={"output": str(cluster.unshared / "run")})
    run.start()
    run.wait(2)
    assert f"does not see the driver's {run.output}" in run.log
    assert run.notes("attempts") == []
