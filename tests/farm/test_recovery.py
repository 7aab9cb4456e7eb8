"""A command is stopped or killed in the middle of its rollouts, and the next one pays for no turn again."""

import asyncio
from contextlib import nullcontext

import pytest

from rollout_farm import open_run
from rollout_farm.config.prices import PriceList
from rollout_farm.config.source import Source
from rollout_farm.farm import launch
from rollout_farm.forge.runner import spent_in
from rollout_farm.store import turns
from rollout_farm.store.audit import audit
from rollout_farm.testing.engine import ScriptedEngine
from tests.conversations import call
from tests.fixtures.resuming import COUNTING_TASKS

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]


class Counting:
    """A rollout has five turns. While `holds` is above 0, so many calls for a fourth turn get no answer."""

    def __init__(self, served):
        self.served, self.config, self.answered, self.holds, self.held = served, served.config, 0, 2, 0
        (served.folder / "counting.py").write_text(COUNTING_TASKS)
        self.config |= {"tasksets": [{"id": "counting.py:Count"}], "serve": {}, "shards": {}}
        self.config["run"] |= {"group_size": 2, "attempts": 1}

    async def answer(self, prompt):
        turn = prompt.text.count("<tool_response>")
        if turn == 3 and self.held < self.holds:
            self.held += 1
            await self.over.wait()
            return "Nobody hears this."
        self.answered += 1
        return call("add") if turn < 4 else "Done."

    def run(self):
        return launch.launch(Source(self.config, self.served.folder), "generate", self.served)

    async def interrupt(self, how, ready=lambda: True):
        self.over, farm = asyncio.Event(), asyncio.create_task(self.run())
        async with asyncio.timeout(120):
            while not (self.held == self.holds and self.durable() == self.answered and ready()):
                assert not farm.done(), farm.result()
                await asyncio.sleep(0.02)
        self.stop() if how == "stop" else farm.cancel()
        await asyncio.wait([farm])
        self.over.set()
        return None if farm.cancelled() else farm.result()

    def durable(self):
        return sum(trace.num_turns for _, trace in open_run(self.served.output).running())


@pytest.fixture
async def counting(served, model_folder, monkeypatch):
    made = Counting(served)
    monkeypatch.setattr(turns, "BATCH_SECONDS", 0.02)
    monkeypatch.setattr(launch, "on_signals", lambda stop: nullcontext(setattr(made, "stop", stop)))
    async with ScriptedEngine(model_folder, made.answer) as engine:
        made.config["model"]["base_url"] = engine.url
        yield made


def check(counting, summary, calls, rewards=(4, 4)):
    run = open_run(counting.served.output)
    assert summary["spent"]["calls"] == counting.answered == calls
    assert spent_in(run, PriceList.of(run.config, counting.served.folder)) == summary["spent"]
    assert tuple(each.reward for each in run.outcomes("all")) == rewards
    assert audit(run).problems == [] and run.folder.list("turns") == run.folder.list("held") == []


@pytest.mark.parametrize("how", ["stop", "kill"])
async def test_the_next_command_goes_on_from_the_last_turn(counting, how):
    counting.config["prices"] = {counting.config["model"]["name"]: {"input": 2, "output": 10}}
    stopped = await counting.interrupt(how)
    assert spent_in(open_run(counting.served.output), PriceList())["calls"] == 6
    assert how == "kill" or (stopped["state"], stopped["spent"]["calls"]) == ("stopped", 6)
    check(counting, summary := await counting.run(), calls=10)
    assert (summary["resumed"], summary["started_afresh"]) == (2, {})
    assert summary["spent"]["tokens"] == summary["input_tokens"] + summary["output_tokens"]
    once = (2 * summary["input_tokens"] + 10 * summary["output_tokens"]) / 1e6
    assert summary["spent"]["dollars"] == pytest.approx(once)
    again = await counting.run()
    assert (again["spent"], again["resumed"]) == (summary["spent"], 2)


@pytest.mark.parametrize(
    ("keys", "later", "cause"),
    [
        ({"secret": True}, {}, "world_differs"),
        ({"outside_effects": True}, {}, "not_replayable"),
        ({}, {"sampling": {"temperature": 0.5}}, "changed"),
        ({}, {"tasksets": [{"id": "counting.py:Count", "prompt": "Count again."}]}, "changed"),
    ],
)
async def test_what_cannot_go_on_starts_afresh_and_is_counted(counting, keys, later, cause):
    counting.config["tasksets"][0] |= keys
    await counting.interrupt("kill")
    counting.config |= later
    check(counting, summary := await counting.run(), calls=16)
    assert (summary["resumed"], summary["started_afresh"]) == (0, {cause: 2})


async def test_a_replay_that_is_given_up_says_why_and_its_own_calls_count(counting):
    counting.config["tasksets"] = [{"id": "counting.py:Consulting"}]
    await counting.interrupt("kill")
    summary, run = await counting.run(), open_run(counting.served.output)
    assert summary["spent"]["calls"] == counting.answered == 2 * (1 + 3) + 2 * 1 + 2 * (1 + 5)
    said = [each.logs["replay"] for each in run.outcomes(logs=True) if each.lead]
    assert len(said) == 2 and all("the world differs from the record after turn 1" in each for each in said)


async def test_a_torn_last_record_costs_one_turn(counting):
    await counting.interrupt("kill")
    (log,) = counting.served.output.glob("turns/*/*.log")
    log.write_bytes(log.read_bytes()[:-20])
    summary = await counting.run()
    assert (summary["resumed"], summary["mean_reward"], counting.answered) == (2, 4, 11)


async def test_turns_whose_file_is_gone_are_sampled_afresh(counting):
    await counting.interrupt("stop")
    for file in counting.served.output.glob("traces/interrupted-*"):
        file.unlink()
    summary = await counting.run()
    assert (summary["started_afresh"], summary["mean_reward"], summary["spent"]["calls"]) == ({"unreadable": 2}, 4, 16)


async def test_the_budget_counts_cancelled_attempts(counting):
    await counting.interrupt("stop")
    counting.config["budget"] = {"calls": 6}
    assert (await counting.run())["budget_spent"] and counting.answered == 6


@pytest.mark.parametrize("how", ["stop", "kill"])
async def test_a_rollout_that_waits_for_its_ranking_is_not_run_again(counting, how):
    counting.config["tasksets"], counting.holds = [{"id": "counting.py:Ranked", "outside_effects": True}], 1
    await counting.interrupt(how, lambda: any(counting.served.output.glob("held/*.arrow")))
    check(counting, summary := await counting.run(), calls=5 + 3 + 5, rewards=(20, 20))
    assert summary["started_afresh"] == {"not_replayable": 1}


async def test_a_requested_group_goes_on_whatever_has_changed_for_other_steps(counting):
    served, counting.over = counting.served, asyncio.Event()
    counting.config["serve"], counting.holds = {"tasks": "requested"}, 0

    def ask():
        feed = served.feed(None)
        feed.request(0, ["count"])
        feed.step(0)
        counting.holds = 2
        feed.change({"sampling.temperature": 0.5}, 1)
        feed.request(1, ["count"])
        feed.change({"sampling.temperature": 0.25}, 2)

    async with served.running(), asyncio.timeout(120):
        await asyncio.to_thread(ask)
        while counting.held < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    counting.over.set()
    step = await served.train(lambda: served.feed(None).step(1))
    assert counting.answered == 20
    assert {span["temperature"] for spans in step.samples["spans"].to_pylist() for span in spans} - {None} == {0.5}
