"""`nemo-gym` against the resources servers and rows that NeMo Gym ships."""

import asyncio
import json

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.servers import episode
from rollout_farm.tasksets.source import load_taskset
from tests.checking import checked_under_a_command
from tests.conversations import call, in_turn
from tests.fixtures.agents import installed
from tests.tasksets.servers.playing import (
    Stall,
    after_a_good_one,
    beside_a_good_one,
    failure,
    floored,
    play_one,
    refusal,
    results,
)

pytestmark = pytest.mark.heavy
EXAMPLES = {"multireward": "example_tool_call_multireward", "dialogue": "example_multi_turn_gymnasium"}


def add(count):
    return call("increment_counter", count=count)


@pytest.fixture
def peer(peers):
    peers["nemo-gym"].tap("troubled")
    return peers["nemo-gym"]


@pytest.fixture
def section(peer):
    def section(app):
        example = EXAMPLES.get(app, "example_session_state_mgmt")
        (path,) = peer.home.glob(f"lib/python3.13/site-packages/resources_servers/{example}/data/example.jsonl")
        return {"id": "nemo-gym", "url": peer[app], "path": str(path), "limit": 1}

    return section


@pytest.fixture
def start(section, rig):
    async def start(script, app="troubled", **sections):
        return await rig(script, tasksets=[section(app)], **sections)

    return start


async def test_a_right_answer_beats_a_wrong_one_and_each_rollout_has_its_own_state(start):
    def script(prompt):
        if "<tool_response>" in prompt.text:
            return "Done."
        return add(1) + add(second.pop()) + call("get_counter_value")

    second = [2, 2, 5]
    run = await start(script, "counter", run={"group_size": 3})
    played = sorted((outcome.reward, results(trace)[-1]) for outcome, trace in await run.play())
    assert played == [(0, '{"count":9}'), (1, '{"count":6}'), (1, '{"count":6}')]
    assert run.audit().ok


async def test_the_verifier_sees_what_the_agent_did_and_bad_calls_go_to_the_model(start, peer):
    outcome, trace = await play_one(await start(in_turn(add("three"), call("verify"), add(3), "Six.")))
    invalid, unknown, _ = results(trace)
    assert outcome.reward == 1 and "valid integer" in invalid and "no tool 'verify'" in unknown
    events = peer.tap("troubled")
    (output,) = [event for event in events if isinstance(event, list)]
    assert [item["type"] for item in output] == ["function_call", "function_call_output"] * 3 + ["message"]
    assert output[5]["output"] == '{"success":true}' and events[-1] == "closed"


async def test_reward_components_become_metrics(start):
    script = in_turn(call("get_weather", city="Paris"))
    outcome, _ = await play_one(await start(script, "multireward", limits={"max_turns": 1}))
    parts = {name: outcome.metrics[name] for name in ("correctness", "schema_valid", "format")}
    assert (outcome.reward, parts) == (2, {"correctness": 0, "schema_valid": 1, "format": 1})


RIGHT = [add(3), "Done."]


async def test_a_sample_that_is_masked_while_others_are_graded_gets_the_floor(start):
    outcome = await beside_a_good_one(start, RIGHT, [add(10), "Done."])
    assert "judge_failed: the judge is away" in floored(outcome)


@pytest.mark.parametrize(
    ("path", "status", "times"),
    [("/seed_session", 500, 1), ("/increment_counter", 502, 1), ("/increment_counter", 500, 2), ("/verify", 500, 2)],
)
async def test_an_error_that_is_not_this_episodes_alone_is_no_reward(start, peer, path, status, times):
    faults = [{"path": path, "status": status}] * times
    outcome = await after_a_good_one(start, RIGHT, RIGHT, between=lambda: peer.tap("troubled", *faults))
    assert str(status) in failure(outcome) and outcome.retry


@pytest.mark.parametrize(("mode", "errors"), [("unknown", 1), ("stateless", 2)])
async def test_a_verification_that_failed_is_repeated_without_the_agent(start, peer, mode, errors):
    faults = [{"path": "/verify", "status": 500}] * errors
    faults.append({"path": "/reverify_mode", "status": 200, "body": f'"{mode}"'})
    outcome = await after_a_good_one(start, RIGHT, RIGHT, between=lambda: peer.tap("troubled", *faults))
    assert (outcome.reward, outcome.floored) == (1, False)


async def test_a_restart_behind_a_proxy_is_seen_by_its_502(start, peer):
    faults = [{"path": "/health", "status": 502}]
    outcome = await after_a_good_one(start, RIGHT, RIGHT, between=lambda: peer.tap("troubled", *faults))
    assert "restarted" in failure(outcome) and outcome.retry


async def test_a_session_without_a_cookie_is_a_failure(start, peer):
    run = await start(in_turn(add(3), "Done."))
    list(run.config.tasksets[0].tasks())
    peer.tap("troubled", {"path": "/seed_session", "status": 200, "body": "{}"})
    assert "no session cookie" in failure((await play_one(run))[0])


@pytest.mark.parametrize("app", ["counter", "dialogue"])
async def test_a_server_that_restarts_in_a_session_gives_no_reward(start, peer, app):
    def script(prompt):
        if prompt.text.count("assistant\n") == 1:
            return add(3) if app == "counter" else "Paris."
        peer.restart(app)
        return "Done."

    outcome, _ = await play_one(await start(script, app, limits={"max_turns": 4}))
    assert "restarted" in failure(outcome) and outcome.retry


@pytest.mark.parametrize("restarts", [False, True])
async def test_the_server_is_watched_while_the_model_thinks(start, peer, monkeypatch, restarts):
    async def script(prompt):
        if "<tool_response>" not in prompt.text:
            return add(3)
        if restarts:
            peer.restart("counter")
            await asyncio.sleep(0.3)
        else:
            peer.tap("counter")
            while "/health" not in peer.tap("counter"):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return "Done."

    monkeypatch.setattr(episode, "KEEP_ALIVE", 0.05)
    outcome, _ = await play_one(await start(script, "counter"))
    assert "restarted" in failure(outcome) if restarts else outcome.reward == 1


async def test_a_cancelled_rollout_closes_its_session(start, peer):
    await (stall := Stall()).cancel(await start(stall))
    assert peer.tap("troubled")[-1] == "closed"


@pytest.mark.parametrize(("landmark", "reward"), [("The Eiffel Tower.", 1), ("Big Ben.", 0)])
async def test_a_gymnasium_server_answers_each_plain_reply_in_one_branch(start, landmark, reward):
    run = await start(in_turn("Paris.", "Two million.", landmark), "dialogue")
    outcome, trace = await play_one(run)
    assert (outcome.reward, trace.num_turns, len(trace.leaves)) == (reward, 3, 1)
    assert trace.conversation[-2].text == "Name one famous landmark there." and run.audit().ok


async def test_a_gymnasium_server_takes_tool_calls_as_steps(start, peer):
    outcome, trace = await play_one(await start(in_turn(add(1)), "stairs"))
    assert (outcome.reward, trace.stop, results(trace)) == (1, "condition", ['{"stair": 1}'])
    assert trace.conversation[1].text == "You are at the bottom." and peer.tap("stairs")[-1] == "closed"


async def test_a_real_agent_reaches_the_tools_over_mcp_and_the_verifier_sees_their_own_names(start, peer):
    agent = installed("codex")
    script = in_turn(call("mcp__task__increment_counter", count=3), *agent.ending)
    run = await start(script, harnesses=[{"id": agent.id}])
    outcome, _ = await play_one(run)
    (output,) = [event for event in peer.tap("troubled") if isinstance(event, list)]
    assert (outcome.reward, output[0]["name"]) == (1, "increment_counter") and run.audit().ok


def test_rows_without_tools_need_no_model_or_harness_that_has_them(section, tmp_path):
    has_tools = [Hooks(load_taskset(section(app), tmp_path, "")).has_tools for app in ("dialogue", "counter")]
    assert has_tools == [False, True]


@pytest.mark.parametrize(
    ("params", "said"),
    [
        ({"input": "Hi", "tools": [{"type": "function", "name": "verify"}]}, "a route of the server's own"),
        ({"input": "Hi", "tools": [{"type": "web_search"}]}, "a provider runs"),
        ({"input": []}, "input"),
        ("Hi", "must be an object"),
    ],
)
def test_a_bad_row_is_named_before_the_run(section, tmp_path, params, said):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"responses_create_params": params}))
    message = refusal(section("counter") | {"path": "rows.jsonl"}, tmp_path)
    assert said in message and "rows.jsonl" in message


async def test_an_agent_that_takes_one_text_is_refused_for_a_gymnasium_server(section, tmp_path):
    with pytest.raises(ConfigError, match="'command' takes its task as one text, but the environment holds a conv"):
        await checked_under_a_command(section("dialogue"), tmp_path)
