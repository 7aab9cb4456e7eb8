"""`serve` as a real command, with a scripted engine and a trainer that only reads and publishes."""

import json
import signal
import struct

import pytest

from rollout_farm import FarmError, Feed
from rollout_farm.store.audit import audit
from rollout_farm.store.exchange import Offer, write_offer
from rollout_farm.store.folder import RunFolder

pytestmark = pytest.mark.heavy


def checkpoint(folder):
    header = json.dumps({"weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    return folder


def temperature(row):
    return next(span["temperature"] for span in row["spans"] if span["temperature"])


def versions(project, step):
    return set(project.opened().samples(step)["policy_start"].to_pylist())


def test_a_trainer_and_the_farm_take_turns_across_a_restart(project):
    project.config["tasksets"] = [{"id": "tasks.py:Endless"}]
    project.config["held_out"] = [{"id": "tasks.py:Addition", "count": 3}]
    project.config["serve"] = {
        "steps": 4,
        "max_staleness": 0,
        "eval_every": 2,
        "prune": True,
        "drop_equal_rewards": True,
    }
    weights = checkpoint(project.folder / "weights")

    first = project.start("serve")
    feeds = [Feed(project.output, rank, timeout=400) for rank in (0, 1)]
    feeds[0].step(0)
    with pytest.raises(FarmError, match="safetensors"):
        feeds[0].publish(1, project.folder)
    feeds[0].publish(1, weights)
    feeds[0].step(1)
    assert (versions(project, 0), versions(project, 1)) == ({0}, {1})
    step_one = project.opened().samples(1).to_pylist()
    first.send_signal(signal.SIGTERM)
    project.finish(first)

    # The trainer goes on while the farm is down, so the second command resumes at step 2 with no lag allowed.
    write_offer(RunFolder(project.output), Offer(2, path=str(weights)))
    second = project.start("serve")
    project.until(lambda: 2 in project.opened().steps, second)
    assert project.opened().samples(1).to_pylist() == step_one
    feeds[0].release(2)
    feeds[1].release(1)
    project.until(lambda: project.opened().pruned_before == 1, second)
    feeds[0].publish(1, weights)
    feeds[0].publish(3, weights)
    feeds[0].step(3)
    feeds[0].publish(4, weights)
    project.finish(second)

    run, summary = project.opened(), project.summary
    assert (run.steps, (project.output / "samples/step-000000").exists()) == ([1, 2, 3], False)
    assert [versions(project, step) for step in run.steps] == [{1}, {2}, {3}]
    assert [(row["version"], row["scored"]) for row in summary["held_out"]] == [(0, 3), (2, 3), (4, 3)]
    assert all(sample["advantage"] and sample["task_id"] > "add-100" for sample in run.samples().to_pylist())
    spent = {row["fate"]: row["rollouts"] for row in summary["spending"]}
    assert (spent["trained"], spent["held_out"], summary["scored"]) == (48, 9, 48 + spent.get("equal_rewards", 0))
    assert audit(run).problems == []


WARNS = """
from rollout_farm.testing.engine import ScriptedEngine

async def reload(engine, path):
    print("WARNING 01-02 03:04:05 [gpu_model_runner.py:1] Following weights were not loaded", flush=True)

ScriptedEngine.reload = reload
"""
IMPATIENT = """
from rollout_farm.engines import replica

replica._PROGRESS_SECONDS = 0.05
"""


def test_weights_come_through_the_bucket_and_a_restart_needs_no_folder_of_the_trainers(project, in_s3):
    project.config["run"]["output"] = project.output = in_s3
    project.config["tasksets"] = [{"id": "tasks.py:Endless"}]
    project.config["model"]["replicas"] = 2
    project.config["serve"] = {"first_step": 1, "checkpoint": "weights", "steps": 4, "max_staleness": 0}
    weights, cache = checkpoint(project.folder / "weights"), project.folder / "cache"
    feed = Feed(in_s3, timeout=400)
    for name, more in {"script.py": WARNS, "tasks.py": IMPATIENT}.items():
        with (project.folder / name).open("a") as file:
            file.write(more)

    def publish(version):
        feed.publish(version, checkpoint(weights), wait=False)
        (weights / "model.safetensors").unlink()
        feed.wait_for_weights()

    first = project.start("serve", ROLLOUT_FARM_CACHE=str(cache))
    feed.step(1)
    (weights / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(FarmError, match=f"{weights}/model.safetensors is truncated"):
        feed.publish(2, weights)
    publish(2)
    feed.step(2)
    first.send_signal(signal.SIGTERM)
    said = project.finish(first)
    assert "is still starting" in said and said.count("Following weights were not loaded") == 1

    second = project.start("serve", ROLLOUT_FARM_CACHE=str(cache))
    project.until(lambda: list(cache.glob("weights/*/.whole")), second)
    publish(3)
    project.finish(second)
    assert [versions(project, step) for step in (1, 2, 3)] == [{1}, {2}, {3}]
    assert {path.split("/")[1][:9] for path in RunFolder(in_s3).list("weight-copies")} == {"000000003"}
    assert not list(cache.glob("weights/*/*"))
    assert audit(project.opened()).problems == []


def test_a_trainer_that_never_answers_ends_the_run_with_what_was_awaited(project):
    project.config["serve"] = {"max_staleness": 1, "trainer_timeout": 2}
    said = project.run("serve", status=1)
    assert "step 1 is written, but no weights after version 0 have come in 2 s" in said
    assert project.opened().steps == [0, 1]


def test_a_run_gains_a_taskset_and_a_rank_goes_back_and_drains(project):
    project.config["serve"] = {"max_staleness": 0}
    weights, farm = checkpoint(project.folder / "weights"), project.start("serve")
    feed = Feed(project.output, None, timeout=400)
    feed.step(0)
    own = {"runtime": "subprocess", "harnesses": ["bash"], "group_size": 2, "sampling": {"temperature": 0.5}}
    feed.change({"tasksets.more": {"id": "tasks.py:Endless", "run": own}, "shards": {"ranks": 3, "groups_per_step": 2}})
    feed.publish(1, weights)
    abandoned = feed.step(1).samples.to_pylist()
    feed.roll_back(1, weights)
    again = feed.step(1).samples.to_pylist()
    feed.drain()
    project.finish(farm)

    for rows in (abandoned, again):
        ran = [(row["taskset"], row["harness"], temperature(row), row["policy_start"]) for row in rows]
        assert sorted(ran) == [("Addition", "chat", 1, 1)] * 4 + [("more", "bash", 0.5, 1)] * 2
        assert {row["rank"] for row in rows} == {0, 1, 2}
    assert not {row["trace_id"] for row in abandoned} & {row["trace_id"] for row in again}
    assert (project.summary["state"], audit(project.opened()).problems) == ("stopped", [])
