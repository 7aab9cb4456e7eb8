"""`openreward` against OpenReward's own server, with its bundled template and an environment that has everything."""

import asyncio
import re

import pytest

from rollout_farm.tasksets.servers import episode
from tests.conversations import call, in_turn
from tests.tasksets.servers.playing import (
    Stall,
    after_a_good_one,
    beside_a_good_one,
    failure,
    floored,
    play_one,
    refusal,
    results,
    tasks_of,
)

pytestmark = pytest.mark.heavy
CALL = "/workshop/call"


@pytest.fixture
def peer(peers):
    peers["openreward"].tap("both")
    return peers["openreward"]


@pytest.fixture
def workshop(peer):
    return {"id": "openreward", "url": peer["both"], "env": "Workshop", "limit": 1}


@pytest.fixture
def start(workshop, rig):
    async def start(*replies, keys=None, **sections):
        # The prompt has an assistant turn of its own.
        script = replies[0] if callable(replies[0]) else in_turn("", *replies)
        return await rig(script, tasksets=[workshop | (keys or {})], **sections)

    return start


async def test_a_right_answer_beats_a_wrong_one_on_the_makers_template(start):
    run = await start(lambda _: call("answer", answer=answers.pop()), keys={"env": "basicenvironment", "split": "test"})
    answers = ["9", "8"]
    (right, trace), (wrong, _) = await play_one(run), await play_one(run)
    assert (right.reward, wrong.reward, trace.stop, trace.num_turns) == (1, 0, "condition", 1)
    assert trace.conversation[0].text == "What is 2*4?" and "Correct!" in right.logs["environment"]
    assert run.audit().ok


async def test_a_conversation_tools_of_the_task_step_rewards_and_a_terminal_tool(start, peer):
    def script(prompt):
        return re.search(r"Say (\d)", prompt.text)[1] if "Done." in prompt.text else call("work", text="hard")

    run = await start(script, keys={"limit": 2})
    for n, (outcome, trace) in enumerate(await run.play()):
        assert (outcome.reward, outcome.metrics) == (1.25, {"steps": 2, "finished": 1})
        assert [tool.name for tool in trace.tool_lists[0].items] == ["work", f"only_{n}"]
        assert [(message.role, message.text) for message in trace.conversation[:5]] == [
            ("system", "Be brief."),
            ("user", "Warm up."),
            ("assistant", ""),
            ("tool", "Warm."),
            ("user", f"Say {n}."),
        ]
    assert run.audit().ok and peer.tap("both").count("closed") == 2


async def test_the_configs_system_prompt_replaces_the_environments(start):
    _, trace = await play_one(await start("0", keys={"system_prompt": "Be kind."}))
    assert [message.text for message in trace.conversation if message.role == "system"] == ["Be kind."]


async def test_the_terminal_tool_is_hidden_and_gets_no_reply_that_calls_a_tool(start):
    outcome, trace = await play_one(await start("0" + call("submit", text="0"), limits={"max_turns": 1}))
    assert (outcome.reward, outcome.metrics["steps"]) == (0, 0) and "no tool 'submit'" in results(trace)[-1]


async def test_a_long_result_is_joined_and_bad_arguments_go_to_the_model(start):
    outcome, trace = await play_one(await start(call("work", text="long"), call("work", words=1), "0"))
    _, long, bad = results(trace)
    assert outcome.reward == 1 and long == "é  " * 5000 and bad.startswith("Error:") and "text" in bad


@pytest.mark.parametrize(("reply", "cause"), [(call("work", text="crash"), "lathe broke"), ("crash", "judge is out")])
async def test_a_reply_that_crashes_a_tool_or_the_grading_gets_the_floor(start, peer, reply, cause):
    assert cause in floored(await beside_a_good_one(start, ["0"], [reply]))
    assert peer.tap("both")[-1] == "closed"


async def test_an_error_in_the_set_up_is_no_reward(start, peer):
    assert "bench" in failure((await play_one(await start("0", keys={"split": "broken"})))[0])
    assert "closed" in peer.tap("both")


async def test_a_session_that_the_server_has_lost_is_no_reward(start, peer):
    faults = [{"path": path, "status": 404} for path in (CALL, "/ping")]
    outcome = await after_a_good_one(start, ["0"], ["0"], between=lambda: peer.tap("both", *faults))
    assert "404" in failure(outcome) and outcome.retry


async def test_grading_that_fails_for_all_for_a_while_is_repeated_without_the_agent(start, peer):
    faults = [{"path": CALL, "status": 500}] * 2
    outcome = await after_a_good_one(start, ["0"], ["0"], between=lambda: peer.tap("both", *faults))
    assert (outcome.reward, outcome.metrics["steps"]) == (1, 1)


async def test_a_broken_stream_is_taken_up_again_and_the_tool_runs_once(start, peer):
    peer.tap("both", {"path": CALL, "cut": True})
    outcome, _ = await play_one(await start(call("work", text="hard"), "0"))
    events = peer.tap("both")
    assert (outcome.reward, events.count("worked"), events.count(CALL)) == (1.25, 1, 3)


async def test_a_slow_set_up_and_a_full_server_are_waited_for(start, peer):
    peer.tap("both", {"path": "/create", "status": 503}, {"path": "/create", "status": 429})
    outcome, _ = await play_one(await start("0", keys={"split": "slow"}))
    events = peer.tap("both")
    assert outcome.reward == 1 and events.count("/create") == 3 and events.count("/workshop/messages") > 1


async def test_a_wait_in_the_middle_of_an_episode_is_not_the_agents_time(start, peer):
    peer.tap("both", {"path": CALL, "status": 503, "retry_after": "4"})
    outcome, trace = await play_one(await start(call("work", text="hard"), "0", limits={"timeout": 3}))
    assert (outcome.reward, trace.stop) == (1.25, "done")


async def test_a_server_without_messages_gives_its_prompt(start, peer):
    peer.tap("both", {"path": "/basicenvironment/messages", "status": 404})
    _, trace = await play_one(await start(lambda _: "Four.", keys={"env": "basicenvironment"}))
    assert trace.conversation[0].text == "What is 2+2?"


async def test_a_secret_reaches_the_environment_and_is_never_stored(start, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKSHOP_KEY", "sesame-4711")
    keys = {"secrets_env": {"key": "WORKSHOP_KEY"}}
    outcome, trace = await play_one(await start(call("work", text="key"), "wrong", keys=keys))
    assert outcome.reward == 1 and results(trace)[-1] == "The key is [secret]."
    crashed, _ = await play_one(await start(call("work", text="crash"), keys=keys))
    assert "with the key [secret]" in failure(crashed)
    assert "sesame" not in repr((outcome, crashed)) + (tmp_path / "run-0/run.json").read_text()


async def test_a_session_is_pinged_while_the_model_thinks(start, peer, monkeypatch):
    async def script(prompt):
        while "/ping" not in peer.tap("both"):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return "0"

    monkeypatch.setattr(episode, "KEEP_ALIVE", 0.05)
    assert (await play_one(await start(script)))[0].reward == 1


async def test_a_cancelled_rollout_deletes_its_session(start, peer):
    await (stall := Stall()).cancel(await start(stall))
    assert peer.tap("both")[-2:] == ["/delete", "closed"]


async def test_a_session_that_cannot_be_deleted_takes_nothing_from_the_score(start, peer):
    peer.tap("both", {"path": "/delete", "status": 500})
    outcome, _ = await play_one(await start("0"))
    assert outcome.reward == 1 and "may still be open" in outcome.logs["clean_up"]


def test_tasks_are_fetched_a_page_at_a_time_as_far_as_needed(workshop, peer, tmp_path):
    tasks = tasks_of(workshop | {"split": "many", "limit": None}, tmp_path)
    assert [(task.id, task.info["spec"]["n"]) for task in tasks] == [(f"many-{n}", n) for n in range(300)]
    assert peer.tap("both").count("/workshop/task_range") == 2
    tasks_of(workshop | {"split": "many"}, tmp_path)
    assert peer.tap("both").count("/workshop/task_range") == 1


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"env": None}, "basicenvironment, workshop"),
        ({"split": "dev"}, "its splits are train, many"),
        ({"secrets_env": {"key": "NO_SUCH_VARIABLE"}}, "secrets_env.key names is not set"),
    ],
)
def test_what_is_missing_is_said_before_the_run(workshop, tmp_path, keys, said):
    assert said in refusal(workshop | keys, tmp_path)


def test_an_answer_of_another_version_is_said_before_the_run(workshop, peer, tmp_path):
    peer.tap("both", {"path": "/workshop/tools", "status": 200, "body": '{"functions": []}'})
    assert "another version" in refusal(workshop, tmp_path)
