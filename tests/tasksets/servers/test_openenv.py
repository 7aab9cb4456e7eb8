"""`openenv` against OpenEnv's own server."""

import asyncio
import re

import pytest

from rollout_farm.tasksets.servers import episode
from rollout_farm.tasksets.servers.connection import Connection
from rollout_farm.tasksets.servers.openenv_socket import Socket
from rollout_farm.tasksets.source import load_taskset
from rollout_farm.testing.engine import Say
from rollout_farm.trace.messages import Image
from tests.conversations import call, in_turn
from tests.tasksets.servers.playing import (
    Stall,
    beside_a_good_one,
    failure,
    floored,
    play_one,
    refusal,
    results,
    tasks_of,
)

pytestmark = pytest.mark.heavy


@pytest.fixture
def peer(peers):
    peers["openenv"].tap("guessing")
    return peers["openenv"]


@pytest.fixture
def start(peer, rig):
    async def start(script, app="guessing", keys=None, **sections):
        keys = keys or {}
        source = {} if "split" in keys else {"seeds": 1, "first_seed": 7}
        return await rig(script, tasksets=[{"id": "openenv", "url": peer[app], **source, **keys}], **sections)

    return start


def obedient(prompt):
    return call("step", number=int(re.search(r"Guess (\d+)", prompt.text)[1]))


async def test_a_right_answer_beats_a_wrong_one_and_the_end_of_the_episode_stops_the_agent(start, peer):
    def script(prompt):
        return call("step", number=7) if "Wrong." not in prompt.text else "I give up."

    run = await start(script, keys={"seeds": 2})
    (right, won), (wrong, lost) = await run.play()
    assert (right.reward, won.stop, won.num_turns) == (1, "condition", 1)
    assert (wrong.reward, lost.stop, results(lost)) == (-0.25, "done", ["Wrong."])
    assert (right.metrics, wrong.metrics) == ({"steps": 1, "finished": 1}, {"steps": 1, "finished": 0})
    assert len(run.engine.requests) == 3 and run.audit().ok
    assert won.conversation[0].text == "Guess 7."
    (tool,) = won.tool_lists[0].items
    assert list(tool.parameters["properties"]) == ["number"] and "Guess the number." in tool.description
    assert peer.tap("guessing").count("closed") == 2


@pytest.mark.parametrize(("how", "reward"), [("sum", 0.5), ("last", 1)])
async def test_the_rewards_of_steps_are_summed_or_the_last_counts(start, how, reward):
    guesses = [call("step", number=number) for number in (1, 2, 7)]
    outcome, _ = await play_one(await start(in_turn(*guesses), keys={"step_rewards": how}))
    assert outcome.reward == reward and "[-0.25, -0.25, 1.0]" in outcome.logs["environment"]


async def test_no_action_is_taken_after_the_end(start):
    outcome, _ = await play_one(await start(in_turn(call("step", number=7) + call("step", number=-1))))
    assert (outcome.reward, outcome.metrics["steps"]) == (1, 1)


async def test_tasks_come_from_a_split_with_the_configs_arguments(start):
    run = await start(obedient, "listed", {"split": "test", "reset": {"offset": 1000}})
    played = [(outcome.identity.task_id, trace.conversation[0].text) for outcome, trace in await run.play()]
    assert played == [("test-0", "Guess 1100."), ("test-1", "Guess 1101.")]


async def test_a_bad_action_goes_back_to_the_model(start):
    bad = [call("step", number="seven"), call("step"), call("step", number=7, flair=1), call("leap")]
    outcome, trace = await play_one(await start(in_turn(*bad, call("step", number=7))))
    assert outcome.reward == 1
    causes = ("number: Input should be a valid integer", "number: Field required", "flair: Extra", "no tool 'leap'")
    assert all(cause in result for cause, result in zip(causes, results(trace), strict=True))


@pytest.mark.parametrize(("number", "cause"), [(-1, "the dice are lost"), (-2, "hint"), (-3, "hint")])
async def test_an_action_that_crashes_an_environment_that_works_for_others_gets_the_floor(start, peer, number, cause):
    outcome = await beside_a_good_one(start, [call("step", number=7)], [call("step", number=number)], "single")
    assert cause in floored(outcome)
    assert [event for event in peer.tap("single") if event in ("reset", "closed")][-10:] == ["reset", "closed"] * 5


async def test_an_environment_that_works_for_nobody_gives_no_reward(start):
    assert "the dice are lost" in failure((await play_one(await start(in_turn(call("step", number=-1)))))[0])


async def test_an_action_that_hangs_past_the_agents_time_gets_the_floor(start):
    bounds = {"keys": {"request_timeout": 5}, "limits": {"timeout": 4}}
    outcome = await beside_a_good_one(start, [call("step", number=7)], [call("step", number=-4)], **bounds)
    assert "'step' in 5 s (request_timeout)" in floored(outcome)


async def test_mcp_tools_are_offered_and_their_refusals_go_to_the_model(start):
    codes = [call("dial", code=code) for code in ("many", -1, 1, 42)]
    outcome, trace = await play_one(await start(in_turn(*codes), "safe"))
    assert (outcome.reward, trace.stop, trace.conversation[0].text) == (1, "condition", "Open the safe.")
    assert [tool.name for tool in trace.tool_lists[0].items] == ["dial", "look"]
    invalid, refused, shut = results(trace)
    assert "valid integer" in invalid and (refused, shut) == ("Error: Codes are positive.", "Shut.")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (call("dial", code=13), "tumbler not found"),
        (call("drill", depth=0), "by zero"),
        (call("look"), "the lamp is out"),
        (call("pry", force=1), "the crowbar snapped"),
    ],
    ids=["FastMCP's", "of one mode", "of one mode, over FastMCP's", "of no mode"],
)
async def test_an_mcp_tool_that_crashes_gets_the_floor_however_it_is_registered(start, reply, cause):
    right = call("dial", code=42)
    assert cause in floored(await beside_a_good_one(start, [right], [reply, right], "rehearsed"))


async def test_bad_arguments_for_a_tool_of_one_mode_go_to_the_model(start):
    bad = [call("drill"), call("drill", depth="deep"), call("drill", depth=1, speed=2), call("dial", code=-1)]
    outcome, trace = await play_one(await start(in_turn(*bad, call("drill", depth=10)), "rehearsed"))
    assert outcome.reward == 1
    causes = ("missing 1 required", "unsupported operand", "unexpected keyword", "Codes are positive")
    assert all(cause in result for cause, result in zip(causes, results(trace), strict=True))


def connection(url):
    return Connection(url, headers={}, secrets=(), request_timeout=120, capacity_timeout=120)


async def test_an_mcp_tools_image_stays_an_image(peer, tmp_path):
    values = {"id": "openenv", "url": peer["safe"], "seeds": 1}
    async with connection(peer["safe"]) as server:
        played = load_taskset(values, tmp_path, "").episode(server, tasks_of(values, tmp_path)[0])
        await played.open()
        assert (await played.call("look", {})).content == [Image("data:image/png;base64,cGl4ZWxz")]
        assert await played.end() is None


async def test_rollouts_take_turns_on_a_server_with_one_place(start, peer):
    run = await start(obedient, "single", {"seeds": 2}, run={"group_size": 3})
    assert [outcome.reward for outcome, _ in await run.play()] == [1] * 6
    assert [event for event in peer.tap("single") if event in ("reset", "closed")] == ["reset", "closed"] * 6


async def test_the_wait_for_a_place_is_bounded(start, peer):
    async with connection(peer["single"]) as server:
        await server.open_in_turn((holder := Socket(server)).open)
        outcome, _ = await play_one(await start(obedient, "single", {"capacity_timeout": 0.5}))
        await holder.close()
    assert "capacity_timeout" in failure(outcome) and "CAPACITY_REACHED" in outcome.error


async def test_a_cancelled_rollout_gives_back_its_place(start, peer):
    await (stall := Stall()).cancel(await start(stall, "single"))
    assert peer.tap("single")[-2:] == ["reset", "closed"]


async def test_an_episode_is_kept_alive_while_the_model_thinks(start, peer, monkeypatch):
    async def script(prompt):
        await asyncio.sleep(8.5)  # The server looks every 5 s for sessions that have been idle for 3.
        seen.extend(peer.tap("impatient"))
        return Say(obedient(prompt))

    seen = []
    monkeypatch.setattr(episode, "KEEP_ALIVE", 0.1)
    outcome, _ = await play_one(await start(script, "impatient"))
    assert outcome.reward == 1 and "reset" in seen and "closed" not in seen[seen.index("reset") :]


def test_a_split_that_the_server_lacks_is_said_before_the_run(peer, tmp_path):
    assert "its splits are test" in refusal({"id": "openenv", "url": peer["listed"], "split": "dev"}, tmp_path)
    assert "give `seeds`" in refusal({"id": "openenv", "url": peer["guessing"], "split": "dev"}, tmp_path)
