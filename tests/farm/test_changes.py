"""A served run whose settings change from one step to the next, live and by restarting."""

import asyncio
from collections import Counter, defaultdict
from itertools import islice

import pytest

from rollout_farm import ConfigError, Task, open_run
from rollout_farm.cli import steering
from rollout_farm.config.config import Config
from rollout_farm.config.revisions import Revisions
from rollout_farm.config.source import Source
from rollout_farm.farm.plan import split_group_id
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.dispatch import Dispatcher
from rollout_farm.farm.task_source import training_groups
from rollout_farm.store.audit import audit
from rollout_farm.store.events import SettingsChanged
from tests.engines.calls import until

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]

EASY = {"id": "arithmetic", "name": "easy", "count": 1000}


@pytest.fixture
def farm(served):
    """The farm chooses the tasks, and keeps in step with the trainer."""
    served.config |= {"tasksets": [EASY], "shards": {"groups_per_step": 2}, "serve": {"max_staleness": 0}}
    served.config["run"]["group_size"] = 2
    return served


def groups(served, step):
    """Each group of a step as its taskset, size and temperatures."""
    found = defaultdict(list)
    for row in open_run(served.output).samples(step).to_pylist():
        temperatures = {span["temperature"] for span in row["spans"]} - {None}
        found[row["group_id"], row["taskset"]].append(temperatures)
    return sorted((taskset, len(rows), *sorted(set().union(*rows))) for (_, taskset), rows in found.items())


async def refused(served, cause):
    async with served.running() as running:
        with pytest.raises(ConfigError, match=cause):
            await running


def changes(served):
    (history := open_run(served.output).history).refresh()
    return [(change.step, change.settings, change.edited) for change in history.changes]


async def test_every_kind_of_setting_changes_between_two_steps(farm, monkeypatch):
    concurrencies, reconfigure = [], Dispatcher.reconfigure
    monkeypatch.setattr(
        Dispatcher, "reconfigure", lambda *a: concurrencies.append(a[1].run.concurrency) or reconfigure(*a)
    )
    (farm.folder / "seven.py").write_text("def seven(rewards, outcomes):\n    return [7.0] * len(rewards)\n")
    change = {
        "tasksets.easy.weight": 3,
        "tasksets.hard": {"id": "arithmetic", "digits": 3, "run": {"group_size": 5, "sampling": {"temperature": 0.25}}},
        "sampling.temperature": 0.5,
        "limits.max_tokens": 1,
        "run": {"group_size": 3, "concurrency": 2},
        "shards": {"groups_per_step": 4, "ranks": 3},
        "advantages.estimator": "seven.py:seven",
    }

    def trainer():
        feed = farm.feed()
        feed.step(0)
        assert (feed.change(change), feed.ranks) == (1, 3)
        assert feed.change({"tasksets.easy": None}, step=2) == 2
        feed.publish(1, farm.weights)
        assert farm.feed(rank=2).step(1).ranks == 3
        with pytest.raises(ConfigError, match=r"step 0 was made with shards.ranks = 1, so it has no rank 2"):
            farm.feed(rank=2).step(0)
        feed.publish(2, farm.weights)
        feed.step(2)

    await farm.train(trainer)
    run = open_run(farm.output)
    assert groups(farm, 0) == [("easy", 2, 1.0)] * 2
    assert groups(farm, 1) == [("easy", 3, 0.5)] * 3 + [("hard", 5, 0.25)]
    assert groups(farm, 2) == [("hard", 5, 0.25)] * 4
    assert set(run.samples(1)["advantage"].to_pylist()) == {7} and 2 in concurrencies
    assert {sum(mask) for mask in run.samples(1)["sampled_mask"].to_pylist()} == {1}
    assert b"sampling" in run.samples(0).schema.metadata and b"sampling" not in run.samples(1).schema.metadata
    assert [step for step, *_ in changes(farm)] == [1, 2] and audit(run).problems == []


async def test_a_group_under_way_ends_as_it_began(farm):
    farm.config["run"]["concurrency"], farm.config["shards"]["groups_per_step"] = 1, 1
    asked, go = asyncio.Event(), asyncio.Event()

    async def script(prompt):
        asked.set()
        await go.wait()
        return "1"

    farm.engine.script = script
    async with farm.running():
        feed = farm.feed()
        await asked.wait()
        await asyncio.to_thread(feed.change, {"sampling.temperature": 0.5, "run.group_size": 3})
        go.set()
        await asyncio.to_thread(lambda: (feed.step(0), feed.publish(1, farm.weights), feed.step(1)))
    assert (groups(farm, 0), groups(farm, 1)) == ([("easy", 2, 1.0)], [("easy", 3, 0.5)])


async def test_changes_outlive_a_restart_and_are_safe_to_repeat(farm):
    def trainer(last):
        feed = farm.feed()
        assert feed.change({"sampling.temperature": 0.5}, step=1) == 1
        assert feed.change({"sampling.temperature": 0.25}, step=2) == 2
        for step in range(last):
            feed.step(step)
            feed.change({"tasksets.more": {"id": "arithmetic", "digits": 1}})
            feed.publish(step + 1, farm.weights)
        feed.step(last)

    await farm.train(lambda: trainer(1))
    before = changes(farm)
    await farm.train(lambda: trainer(2))
    assert farm.feed().change({"sampling.temperature": 0.5}, step=1) == 1  # It needs no farm.
    assert changes(farm) == before and len(before) == 3
    assert (groups(farm, 1), groups(farm, 2)) == tuple([("easy", 2, t), ("more", 2, t)] for t in (0.5, 0.25))


async def test_an_edit_of_the_config_is_a_change_and_wins_over_a_live_one(farm):
    def first():
        (feed := farm.feed()).step(0)
        feed.change({"sampling.temperature": 0.5, "run.group_size": 3})

    await farm.train(first)
    farm.config["tasksets"] = [{"id": "arithmetic", "name": "hard", "digits": 3}, EASY]
    farm.config |= {"sampling": {"temperature": 0.25}, "shards": {"groups_per_step": 2, "ranks": 2}}
    await farm.train(lambda: (farm.feed().publish(1, farm.weights), farm.feed().step(1)))
    assert (groups(farm, 1), open_run(farm.output).ranks(1)) == ([("easy", 3, 0.25), ("hard", 3, 0.25)], 2)
    edit = {"tasksets": {"hard": farm.config["tasksets"][0]}, "sampling": {"temperature": 0.25}, "shards": {"ranks": 2}}
    assert changes(farm)[1:] == [(1, edit, True)]

    farm.config["tasksets"] = [EASY | {"digits": 4}]
    await refused(farm, "tasksets.0.digits was")


@pytest.mark.parametrize("tasks", ["farm", "requested"])
@pytest.mark.parametrize("edited", [True, False])
async def test_a_restart_never_tops_up_a_group_under_other_settings(farm, tasks, edited):
    farm.config["run"]["concurrency"], farm.config["shards"]["groups_per_step"] = 1, 1
    farm.config["serve"]["tasks"], calls, go = tasks, [], asyncio.Event()

    async def script(prompt):
        calls.append(prompt)
        if len(calls) > 1:
            await go.wait()
        return "1"

    farm.engine.script = script
    async with farm.running():
        feed = farm.feed()
        if tasks == "requested":
            await asyncio.to_thread(feed.request, 0, [Task(id="new", prompt="?", answer="1")])
        await until(lambda: calls and len(list(feed.run.outcomes())) == 1, 120)
    go.set()
    (begun,) = feed.run.outcomes()
    farm.config |= {"sampling": {"temperature": 0.5}} if edited else {"workers": {"idle_seconds": 5}}
    step = await farm.train(lambda: farm.feed().step(0))
    assert groups(farm, 0) == [("easy", 2, 0.5 if edited else 1.0)]
    assert (begun.identity.trace_id in step.samples["trace_id"].to_pylist()) != edited
    assert list(step.run.history.dropped.values()) == ["changed"] * edited and audit(step.run).problems == []


async def test_requested_steps_get_the_settings_of_their_own_step(served):
    def trainer():
        feed = served.feed()
        feed.request(0, ["add-1"])
        with pytest.raises(ConfigError, match=r"step 0 is already .*; the first that can still change is 1"):
            feed.change({"run.group_size": 2}, step=0)
        new = {"tasksets.more": {"id": "tasks.py:Sums"}, "sampling.temperature": 0.5, "run.group_size": 2}
        assert feed.change(new) == 1
        feed.request(1, ["add-2", "add-3"], taskset="more")
        feed.step(1)

    await served.train(trainer)
    assert (groups(served, 0), groups(served, 1)) == ([("Sums", 4, 1.0)], [("more", 2, 0.5)] * 2)


async def test_an_edit_wins_over_a_live_change_that_waits_behind_requested_steps(served):
    def first():
        (feed := served.feed()).pause()
        feed.request(0, ["add-1"])
        assert feed.change({"sampling.temperature": 0.5, "run.group_size": 2}) == 1

    def second():
        (feed := served.feed()).resume()
        feed.request(1, ["add-2"])
        feed.step(1)

    await served.train(first)
    served.config["sampling"] = {"temperature": 0.25}
    await served.train(second)
    assert (groups(served, 0), groups(served, 1)) == ([("Sums", 4, 0.25)], [("Sums", 2, 0.25)])


IMPOSSIBLE = [
    ({"model.name": "other"}, "model.name cannot change while the farm runs"),
    ({"run.group_size": 0}, "run.group_size: input should be greater than 0"),
    ({"shards.ranks": 10**9}, "shards.ranks: input should be less than or equal to 100000"),
    ({"advantages.estimator": "broken.py:of_rewards"}, r"should take \(rewards, outcomes\)"),
    ({"sampling.temprature": 1}, "did you mean 'temperature'"),
    ({"tasksets.easy": None}, "it would leave no taskset"),
    ({"tasksets.eazy": None}, "there is no taskset 'eazy' among easy"),
    ({"tasksets.0.weight": 2}, "there is no taskset '0' among easy"),
    ({"tasksets": [EASY]}, "a change names each taskset"),
    ({"tasksets.easy": 3}, "tasksets.easy should be a table"),
    ({"tasksets.easy.digits": 5}, "can change only its weight and its `run` table"),
    ({"tasksets.new": {"id": "missing.py:New"}}, "missing.py"),
    ({"tasksets.new": {"id": "broken.py:Broken"}}, "tasks.. raised ZeroDivisionError"),
    ({"tasksets.new": {"id": "broken.py:Consults"}}, r"it needs \[models.other\]"),
    ({"tasksets.new": EASY | {"name": "new", "count": 3, "digits": 9}}, "held-out task"),
    ({"tasksets.new": {"id": "x", "env": {"TOKEN": "secret-text"}}}, "tasksets.new.env.TOKEN may hold a key"),
    ({"harnesses": [{"id": "nope"}]}, "'nope' is not among the installed harnesses"),
    ({"sampling.temperature": float("nan")}, "only what a config file could"),
    ({}, "a change is a dict of settings"),
]
BROKEN = """
import rollout_farm as rf
from tasks import Sums

class Broken(Sums):
    def tasks(self):
        yield 1 / 0

def of_rewards(rewards):
    return rewards

class Consults(Sums):
    def model_names(self):
        return ["other"]
"""


async def test_an_impossible_change_is_refused_with_its_cause_and_the_run_goes_on(farm):
    (farm.folder / "broken.py").write_text(BROKEN)
    farm.config["models"] = {"other": farm.config["model"]}
    farm.config["held_out"] = [EASY | {"name": "test", "count": 3, "digits": 9}]

    def trainer():
        (feed := farm.feed()).step(0)
        for change, cause in IMPOSSIBLE:
            with pytest.raises(ConfigError, match=cause):
                feed.change(change)
        feed.publish(1, farm.weights)
        feed.step(1)

    await farm.train(trainer)
    assert groups(farm, 1) == groups(farm, 0) and changes(farm) == []
    assert not any(b"secret-text" in file.read_bytes() for file in farm.output.rglob("*.json"))


async def test_a_pause_holds_through_a_restart_until_it_is_ended(farm):
    waits = []
    farm.show = lambda progress: waits.append((progress.version, progress.waiting_for))
    run = str(farm.output)
    await farm.train(lambda: (farm.feed().step(0), steering.pause(run)))
    with pytest.raises(ConfigError, match="no farm is running"):
        steering.resume(run)
    calls = len(farm.engine.requests)
    async with farm.running():
        await asyncio.to_thread(farm.feed().publish, 1, farm.weights)
        await until(lambda: sum(version == 1 and "paused" in str(why) for version, why in waits) > 2, 120)
        assert len(farm.engine.requests) == calls
        await asyncio.to_thread(steering.change, run, ["tasksets.easy.run.group_size=3"], None)
        await asyncio.to_thread(lambda: (steering.resume(run), farm.feed().step(1)))
    assert groups(farm, 1) == [("easy", 3, 1.0)] * 2


async def test_a_drain_finishes_what_is_under_way_and_loses_nothing(farm):
    farm.config["serve"], farm.config["run"]["concurrency"] = {}, 5
    calls, go = [], asyncio.Event()

    async def script(prompt):
        calls.append(prompt)
        await go.wait()
        return "1"

    farm.engine.script = script
    async with farm.running() as running:
        await until(lambda: len(calls) == 5, 120)
        await asyncio.to_thread(steering.drain, str(farm.output))
        await until(lambda: any("draining" in news for news in farm.said), 120)
        go.set()
        summary = await running
    assert (summary["state"], summary["scored"], len(summary["steps"]), len(calls)) == ("stopped", 6, 1, 6)
    drained = {outcome.identity.trace_id for outcome in open_run(farm.output).outcomes()}
    await farm.train(lambda: farm.feed().step(1))
    assert drained <= set(open_run(farm.output).samples()["trace_id"].to_pylist())


def served_state(folder, closed=(), **sections):
    source = Source({"run": {"output": "out"}} | sections, folder)
    run_state = RunState(config := Config.load(source), "serve")
    run_state.revisions, run_state.closed_earlier = Revisions(config, source), {group.id for group in closed}
    return run_state, training_groups(config, "serve", run_state)


def test_what_joins_at_a_restart_gets_its_share_and_no_backlog(tmp_path):
    small = EASY | {"count": 10}
    earlier = list(islice(served_state(tmp_path, tasksets=[small])[1], 50))
    harnesses = [{"id": "chat"}, {"id": "chat", "name": "new"}]
    _, drawn = served_state(tmp_path, earlier, tasksets=[small, small | {"name": "more"}], harnesses=harnesses)
    shares = Counter((group.taskset, group.harness, split_group_id(group.id)[1]) for group in islice(drawn, 20))
    assert shares == {(name, each, round): 5 for name, round in (("easy", 5), ("more", 0)) for each in ("chat", "new")}


def test_a_taskset_that_is_written_into_the_config_is_as_it_stands_there(tmp_path):
    written = {"id": "arithmetic", "name": "more"}
    source = Source({"run": {"output": "out"}, "tasksets": [EASY, written]}, tmp_path)
    live = SettingsChanged(1, {"tasksets": {"easy": {"weight": 2}, "more": written | {"run": {"runtime": "gone"}}}})
    edit = SettingsChanged(2, {"tasksets": {"more": written}}, edited=True)
    config = Revisions(Config.load(source), source, [live, edit], 2).first.config
    assert (config.taskset("easy").weight, config.of("more").runtime.id) == (2, "bubblewrap")


def test_a_rare_taskset_keeps_its_share_and_its_place_however_often_settings_change(tmp_path):
    run_state, drawn = served_state(tmp_path, tasksets=[EASY | {"weight": 19}, EASY | {"name": "rare"}])
    seen = []
    for number in range(50):
        change = SettingsChanged(0, {"run": {"group_size": number + 1}})
        run_state.revisions = run_state.revisions.plus(change, 0)
        seen += islice(drawn, 2)
        assert seen[-1].size == number + 1
    assert Counter(group.taskset for group in seen) == {"easy": 95, "rare": 5}
    assert len({group.id for group in seen}) == 100
