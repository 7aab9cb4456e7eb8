"""A served run that begins at a checkpoint, or goes back to one."""

import asyncio
import json
import shutil

import pytest

from rollout_farm import ConfigError, FarmError, Task, open_run
from rollout_farm.cli import steering
from rollout_farm.farm.stored.rescore import rescore
from rollout_farm.farm.stored.reshard import SampleSettings, reshard
from rollout_farm.store.audit import audit
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import GroupsDropped, RanUnder, RolledBack
from rollout_farm.store.folder import RunFolder
from rollout_farm.trainers.export import Export
from tests.engines.calls import until
from tests.farm.test_changes import EASY, farm, groups, refused  # noqa: F401

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]


def weights(served, name):
    return shutil.copytree(served.weights, served.folder / name, dirs_exist_ok=True)


def column(run, name, step=None):
    return set(run.samples(step)[name].to_pylist())


@pytest.fixture
def telling(farm):  # noqa: F811
    """Its engine replies with the name of the folder that it has loaded last."""
    farm.engine.script = lambda _: farm.engine.reloads[-1].rpartition("/")[2] if farm.engine.reloads else "model"
    return farm


def replies(run, step):
    traces = column(run, "trace_id", step)
    return {trace.last_reply for outcome, trace in run.rollouts() if outcome.identity.trace_id in traces}


async def test_after_a_rollback_no_step_holds_anything_of_the_abandoned_weights(telling, monkeypatch):
    served = telling
    served.config["serve"] = {"max_staleness": 1, "eval_every": 1, "prune": True}
    served.config["held_out"] = [EASY | {"name": "test", "count": 2, "digits": 9}]

    def trainer():
        feed, other = served.feed(), served.feed()
        for step in range(4):
            feed.step(step)
            feed.publish(step + 1, weights(served, "good" if step == 0 else "bad"))
        assert "bad" in replies(other.run, other.step(5).number)
        feed.release(3)
        asyncio.run(until(lambda: feed.run.pruned_before == 3, 120))
        for step, cause in ((9, "step 6 at most"), (-1, "steps count from 0"), (1, "safetensors")):
            with pytest.raises(ConfigError, match=cause):
                feed.roll_back(step, served.folder)
        feed.change({"run.group_size": 3})
        steering.roll_back(str(served.output), 1, served.folder / "good")
        assert [replies(other.run, other.step(step).number) for step in (1, 2)] == [{"good"}] * 2
        feed.publish(2, weights(served, "better"))
        assert "bad" not in replies(other.run, other.step(3).number)
        feed.publish(3, served.folder / "better")
        feed.step(4)

    await served.train(trainer)
    run = open_run(served.output)
    assert (run.steps, column(run, "policy_start", 1), groups(served, 1)) == ([1, 2, 3, 4], {1}, [("easy", 3, 1.0)] * 2)
    assert not (served.output / "samples/step-000005").exists() and audit(run).problems == []
    assert [step["step"] for step in run.summary["steps"]] == [0, 1, 2, 3, 4]
    assert [(row["version"], row["planned"]) for row in run.summary["held_out"]][:3] == [(0, 2), (1, 2), (2, 2)]

    kept = {"model", "good", "better"}
    Export(run).write(str(exported := served.folder / "sft.jsonl"))
    assert {json.loads(row)["messages"][-1]["content"] for row in exported.read_text().splitlines()} <= kept

    monkeypatch.chdir(served.folder)
    await reshard(run, RunFolder(served.folder / "resharded"), SampleSettings(), served)
    await rescore(run, RunFolder(served.folder / "rescored"), None, [], served)
    for new in (open_run(served.folder / name) for name in ("resharded", "rescored")):
        assert replies(new, None) <= kept and column(run, "trace_id") <= column(new, "trace_id")


async def test_the_steps_after_a_rollback_may_be_requested_anew(served):
    def trainer():
        feed = served.feed()
        for step in (0, 1):
            feed.request(step, ["add-1"])
        before = feed.step(1).samples["trace_id"].to_pylist() + feed.step(0).samples["trace_id"].to_pylist()
        for _ in range(2):
            feed.roll_back(0, served.weights)
            feed.request(0, ["add-1"])
            feed.request(1, ["add-2"])
            assert feed.step(1).samples and not column(feed.run, "trace_id") & set(before)
            before += column(feed.run, "trace_id")

    await served.train(trainer)
    run = open_run(served.output)
    assert [column(run, "task_id", step) for step in run.steps] == [{"add-1"}, {"add-2"}]
    assert len(run.samples()) == 8 and audit(run).problems == []


async def test_a_rollback_takes_the_running_baselines_back_too(served):
    served.config["advantages"], served.engine.script = {"estimator": "rae", "decay": 0.5}, lambda _: "1"

    def trainer():
        feed = served.feed()

        def advantages(step):
            feed.request(step, [Task(id="one", prompt="?", answer="1")], group_size=1)
            return feed.step(step).samples["advantage"].to_pylist()

        assert [advantages(step) for step in range(3)] == [[1], [0.5], [0.25]]
        feed.roll_back(1, served.weights)
        assert advantages(1) == [0.5]
        feed.roll_back(0, served.weights)
        assert advantages(0) == [1]

    await served.train(trainer)


async def test_a_rollback_waits_for_a_farm_that_has_finished(telling):
    served = telling
    served.config["serve"] = {"steps": 2}
    async with served.running() as running:
        await running
    with pytest.raises(FarmError, match="start `serve` again"):
        served.feed().roll_back(1, weights(served, "again"))
    async with served.running() as running:
        assert (await running)["state"] == "finished"
    run = open_run(served.output)
    assert (replies(run, 0), replies(run, 1)) == ({"model"}, {"again"})


async def test_readers_leave_out_what_a_rollback_abandoned_before_the_farm_takes_the_run_up(telling, monkeypatch):
    served = telling
    served.config["serve"] = {"steps": 2}
    async with served.running() as running:
        await running
    run, journal = open_run(served.output), Journal(RunFolder(served.output))
    kept, abandoned = column(run, "group_id", 0), column(run, "group_id", 1)
    list(journal.outlines())
    journal.append(events=[GroupsDropped({"late-0": "equal_rewards"})])
    journal.append(events=[RolledBack(1)])

    Export(run).write(str(exported := served.folder / "sft.jsonl"))
    written = {json.loads(row)["group_id"] for row in exported.read_text().splitlines()}
    assert kept <= written and abandoned and not abandoned & written
    assert {run.history.dropped[id] for id in (*abandoned, "late-0")} == {"rolled_back"}
    monkeypatch.chdir(served.folder)
    await reshard(run, RunFolder(served.folder / "resharded"), SampleSettings(), served)
    await rescore(run, RunFolder(served.folder / "rescored"), None, [], served)
    for name in ("resharded", "rescored"):
        written = column(open_run(served.folder / name), "group_id")
        assert kept <= written and not abandoned & written


async def test_a_run_begins_at_a_later_step_from_its_checkpoint(telling):
    served = telling
    served.config["serve"] |= {"first_step": 100, "checkpoint": "missing", "steps": 102}
    await refused(served, "serve.checkpoint should name the weights of step 100")
    served.config["serve"]["checkpoint"] = weights(served, "hundred").name
    assert (await served.train(lambda: next(served.feed().steps()))).number == 100
    async with served.running() as running:
        await asyncio.to_thread(served.feed().publish, 101, weights(served, "next"))
        summary = await running
    run = open_run(served.output)
    assert [(replies(run, step), column(run, "policy_start", step)) for step in run.steps] == [
        ({"hundred"}, {100}),
        ({"next"}, {101}),
    ]
    assert [step["step"] for step in summary["steps"]] == [100, 101] and audit(run).problems == []
    with pytest.raises(ConfigError, match="begins at step 100"):
        served.feed().step(0)
    served.config["serve"]["first_step"] = 101
    await refused(served, "serve.first_step is for a new run")


async def test_the_audit_finds_data_from_before_a_rollback_and_a_group_of_two_settings(farm):  # noqa: F811
    farm.config["run"]["concurrency"], farm.config["serve"]["steps"] = 1, 1
    async with farm.running() as running:
        await running
    copy = RunFolder(shutil.copytree(farm.output, farm.folder / "copy", ignore=shutil.ignore_patterns("lease")))
    shutil.rmtree(copy.local / "commits"), (copy.local / "summary.json").unlink()
    journal = Journal(copy)
    for commit in Journal(RunFolder(farm.output)).read():
        if commit.planned:
            journal.append(events=[RolledBack(0)])
        ran_under = RanUnder(dict.fromkeys(commit.note.get("ran_under", ()), str(commit.number)))
        journal.append(commit.planned, [ran_under], scores=commit.scores, traces=commit.traces, steps=commit.steps)
    said = "\n".join(audit(open_run(copy.uri)).problems)
    assert said.count("from before the rollback to step 0") == 4 and "ran under two settings" in said
