"""A trainer that chooses its tasks, against the real driver."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import rollout_farm as rf
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm import task_index
from rollout_farm.farm.stored.old_run import OldRun
from rollout_farm.store.audit import audit
from rollout_farm.store.requests import write_request
from rollout_farm.tasksets.source import load_taskset
from rollout_farm.trainers.requests import request_of

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]

BROUGHT = """
class Brought(rf.Taskset):
    def tasks(self):
        return []

    @rf.reward(isolated=False)
    def worth(self, task):
        return task.info.get("worth", 0)
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def rewards(group):
    return [rollout[-1]["reward"] if rollout else None for rollout in group.rollouts]


async def test_a_step_holds_just_what_was_requested_in_its_order_with_failed_and_equal_groups(served):
    asked = ["add-3", "add-7", "add-0", "add-3", "add-6"]
    new = rf.Task(id="add-3", prompt=[rf.Message.of("user", "What is 0 + 0?")], answer="0", info={"extra": np.int64(2)})

    def trainer():
        feed = served.feed()
        feed.request(2, ["add-7"])
        feed.request(1, [new, {"id": "mine", "prompt": "What is 0 + 0?", "answer": "0", "bonus": 4}], group_size=2)
        feed.request(0, asked, group_size=8)
        return [feed.step(number) for number in range(3)]

    first, second, third = await served.train(trainer)
    groups = first.requested()
    assert [(group.position, group.task_id, len(group.rollouts)) for group in groups] == [
        (position, id, 8) for position, id in enumerate(asked)
    ]
    assert [set(rewards(group)) for group in groups] == [{0, 1}, {None}, {1}, {0, 1}, {1, None}]
    assert len({group.group_id for group in groups}) == 5
    assert sum(len(rollout) for group in groups for rollout in group.rollouts) == first.run.samples(0).num_rows
    assert [rewards(group) for group in second.requested()] == [[3, 3], [5, 5]]
    assert ([rewards(group) for group in third.requested()], third.samples.num_rows) == ([[None] * 4], 0)
    assert len(list(first.run.outcomes())) == 40 + 4 + 4
    assert audit(first.run).problems == []


async def test_requests_outlast_both_sides_and_each_group_arrives_once(served):
    new = rf.Task(id="new", prompt="What is 9 + 9?", answer="18")
    served.held.add(2)

    def ask(rank):
        served.feed(rank).request(0, ["add-1", new])
        served.feed(rank).request(1, ["add-2", "add-1", new])

    def before():
        with ThreadPoolExecutor() as ranks:
            list(ranks.map(ask, [0, 1, 0, 1]))
        run = served.feed().step(0).run
        until(lambda: len(list(run.outcomes())) == 16)

    await served.train(before)
    assert len(list((served.output / "requests").iterdir())) == 2
    served.held.clear()
    served.feed().request(2, ["add-4"], wait=False)
    served.config["serve"]["tasks"] = "farm"
    async with served.running() as farm:
        with pytest.raises(ConfigError, match="step 1 has been requested"):
            await farm
    served.config["serve"]["tasks"] = "requested"

    def after():
        ask(1)
        return [served.feed().step(number) for number in range(3)]

    steps = await served.train(after)
    held = [[group.task_id for group in step.requested()] for step in steps]
    assert held == [["add-1", "new"], ["add-2", "add-1", "new"], ["add-4"]]
    assert len(list(steps[0].run.outcomes("all"))) == steps[0].run.samples().num_rows == 24
    assert audit(steps[0].run).problems == []


async def test_a_bad_request_is_refused_with_its_cause_and_the_run_goes_on(served):
    served.config["tasksets"] += [{"id": "tasks.py:Sums", "name": "more", "limit": 3}]
    served.config["held_out"] = [{"id": "arithmetic", "count": 1}]
    served.config["serve"]["steps"] = 3
    held_out = next(iter(load_taskset(served.config["held_out"][0], served.folder, "").tasks()))
    composed = rf.Task(id="x", prompt="?", sandbox=rf.SandboxSpec(compose="/compose.yaml"))
    refusals = {
        "there is no task 'add-99' in 'Sums', 'more'": (1, ["add-5", "add-99"]),
        "there is no task 'add-5' in 'more'": (1, ["add-5"], "more"),
        "'Sums' and 'more' each have a task 'add-1'": (1, ["add-1"]),
        "'torn' of 'Sums' cannot be run: its file is torn": (1, ["torn"], "Sums"),
        "does not train on a taskset 'arithmetic'": (1, ["add-1"], "arithmetic"),
        "the new task 'x' needs a taskset": (1, [composed]),
        "'x' of 'Sums' cannot be run": (1, [composed], "Sums"),
        "did you mean 'bonus'": (1, [{"id": "x", "prompt": "?", "bonsu": 1}], "Sums"),
        "a message that cannot be read": (1, [{"id": "x", "prompt": [{"role": "king"}]}], "Sums"),
        "is the same as the held-out task": (1, [rf.Task(id="x", prompt=held_out.prompt)], "Sums"),
        "surrogate": (1, [{"id": "x", "prompt": "?", "info": {"text": "\ud800"}}], "Sums"),
        "a step holds 1,000,000 at most": (1, ["add-5"], None, 10**9),
        "the last step is 2": (3, ["add-5"]),
        "step 0: that step has a different request": (0, ["add-5"], None, 2),
    }

    def trainer():
        feed = served.feed()
        feed.request(0, ["add-5"])
        for cause, arguments in refusals.items():
            with pytest.raises(ConfigError, match=cause):
                feed.request(*arguments)
        # As when two ranks ask at once, and neither has seen the other's request.
        number = write_request(feed.run.folder, request_of(0, ["add-4"], None, None), 0)
        feed.request(1, ["add-1", "add-1"], ["more", "Sums"])
        assert "a different request" in feed.run.history.refused_requests[number]
        feed.request(2, ["add-99"], wait=False)
        with pytest.raises(ConfigError, match="request for step 2: there is no task"):
            feed.step(2)
        return [[(group.taskset, group.task_id) for group in feed.step(number).requested()] for number in (0, 1)]

    assert await served.train(trainer) == [[("Sums", "add-5")], [("more", "add-1"), ("Sums", "add-1")]]


async def test_a_step_that_is_requested_ahead_waits_for_weights_that_are_new_enough(served):
    served.config["serve"] |= {"max_staleness": 0, "steps": 3}

    def trainer():
        feed = served.feed(None)
        for number in range(3):
            feed.request(number, ["add-1"])
        for step in feed.steps():
            yield set(step.samples["policy_start"].to_pylist())
            feed.publish(step.number + 1, served.weights)

    assert await served.train(lambda: list(trainer())) == [{0}, {1}, {2}]


async def test_rollouts_too_old_for_a_lowered_max_staleness_run_again(served):
    served.held.add(2)

    def before():
        (feed := served.feed()).request(0, ["add-1"])
        feed.request(1, ["add-1", "add-2"])
        until(lambda: len(list(feed.run.outcomes())) == 8)
        feed.step(0)

    await served.train(before)
    served.held.clear()
    served.config["serve"]["max_staleness"] = 0

    def after():
        (feed := served.feed(None)).publish(1, served.weights)
        return feed.step(1)

    step = await served.train(after)
    assert step.samples["policy_start"].to_pylist() == [1] * 8
    assert audit(step.run).problems == []


async def test_a_trainer_that_asks_for_nothing_ends_the_run_with_what_was_awaited(served):
    served.config["serve"]["trainer_timeout"] = 0.2
    async with served.running() as farm:
        with pytest.raises(RunError, match="no request for step 0 has come"):
            await asyncio.wait_for(farm, 120)


async def test_a_run_whose_farm_chooses_takes_no_requests(served):
    served.config["serve"] = {"steps": 1}
    with pytest.raises(ConfigError, match=r'serve\.tasks = "requested"'):
        await served.train(lambda: served.feed().request(0, ["add-1"]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((-1, ["a"]), "a step is a whole number"),
        ((True, ["a"]), "a step is a whole number"),
        ((0, "add-1"), "should be a list"),
        ((0, {"a", "b"}), "should be a list"),
        ((0, rf.Task(id="a", prompt="")), "should be a list"),
        ((0, []), "has no tasks"),
        ((0, [3]), "an id, which is a text"),
        ((0, ["a", "b"], ["one"]), "one name for each of the 2 tasks"),
        ((0, ["a"], None, 0), "group_size is a whole number from 1"),
        ((0, [rf.Task(id="a", prompt="", info={"map": {1: "b"}})]), r"task\.info\.map holds"),
        ((0, [rf.Task(id="a", prompt="", info={"data": b"b"})]), r"task\.info\.data holds"),
    ],
)
def test_arguments_that_make_no_request_are_refused_before_any_wait(tmp_path, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        rf.Feed(tmp_path, timeout=0).request(*arguments)


async def test_a_taskset_may_leave_all_tasks_to_the_trainer_and_rescoring_finds_them(served):
    file = served.folder / "tasks.py"
    file.write_text(file.read_text() + BROUGHT)
    served.config |= {"tasksets": [{"id": "tasks.py:Brought"}], "held_out": [{"id": "arithmetic", "count": 1}]}
    tasks = [rf.Task(id="same", prompt="What is 0 + 0?", info={"worth": worth}) for worth in (2, 3)]

    def trainer():
        (feed := served.feed()).request(0, tasks, group_size=2)
        return feed.step(0)

    step = await served.train(trainer)
    assert [rewards(group) for group in step.requested()] == [[2, 2], [3, 3]]
    config, old = Config.load(Source(served.config, served.folder)), OldRun(step.run)
    found = old.tasks(config)
    assert [found["Brought", group.group_id] for group in step.requested()] == tasks


def test_an_endless_taskset_is_searched_only_so_far_and_a_growing_one_again(monkeypatch):
    monkeypatch.setattr(task_index, "_SEARCHED_OF_ENDLESS", 10)
    ids = ["a"]

    class Endless(rf.Taskset):
        endless = True

        def tasks(self):
            return (rf.Task(id=str(n), prompt="") for n in itertools.count(1))

    class Growing(rf.Taskset):
        grows = True

        def tasks(self):
            return [rf.Task(id=id, prompt="") for id in ids]

    with closing(task_index.TaskIndex(Endless(), 0, threading.Event())) as index:
        assert [bool(index.find(id)) for id in ("11", "10", "20", "3", "31")] == [False, True, True, True, False]
    with closing(task_index.TaskIndex(Growing(), 0, threading.Event())) as index:
        assert index.find("b") is None
        ids.append("b")
        assert index.find("b").id == "b"
