"""v1 tasksets, under the real verifiers 0.4.0."""

import re

import pytest

from rollout_farm.errors import ConfigError
from tests.checking import checked_under_a_command
from tests.fixtures.agents import tool_call

pytestmark = pytest.mark.heavy


def saying(*replies):
    return lambda prompt: replies[min(prompt.text.count("assistant\n"), len(replies)) - 1]


@pytest.fixture
def play(start, v1_python):
    async def play(script, taskset=None, **sections):
        taskset = taskset or {"env": "vault", "args": {"treasure": "gold"}}
        run = await start({"python": v1_python, **taskset}, script, **sections)
        played = await run.play()
        assert run.audit().ok
        return played

    return play


async def test_a_right_answer_scores_above_a_wrong_one_and_each_rollout_has_its_own_state(play):
    played = await play(saying(tool_call("doors_open", door="north"), "gold"), group_size=3)
    for outcome, trace in played:
        assert (outcome.identity.task_id, outcome.reward) == ("vault", 2)
        assert outcome.metrics == {"named": 1, "carried": 0, "doors": 1, "results": 1, "turns": 2}
        texts = [message.text for message in trace.conversation]
        assert texts == ["You are a thief.", "What is inside?", "", "Behind north lies gold.", "gold"]
        assert len(trace.leaves) == 1
    [(wrong, _)] = await play(saying(tool_call("doors_open", gate=1), "silver"))
    assert (wrong.reward, wrong.metrics["doors"]) == (0, 0)


async def test_a_reward_sees_what_our_harness_did_in_the_sandbox(play):
    script = saying(tool_call("bash", command='touch "$LOOT"'), tool_call("doors_open", door="south"), "gold")
    [(outcome, _)] = await play(script, harnesses=[{"id": "bash"}])
    assert (outcome.reward, outcome.metrics["doors"]) == (2.5, 1)


async def test_the_oracle_gives_the_tasks_answer(play):
    played = await play(None, harnesses=[{"id": "oracle"}, {"id": "noop"}])
    assert {outcome.identity.harness: outcome.reward for outcome, _ in played} == {"oracle": 2, "noop": 0}


async def test_its_stop_conditions_and_our_limits_end_a_rollout_that_is_then_scored(play):
    [(stopped, _)] = await play(saying(tool_call("doors_open", door="trapdoor")))
    assert (stopped.stop, stopped.reward, stopped.logs["environment"]) == ("condition", 0, "stop condition: gave_up")
    [(limited, _)] = await play(saying(tool_call("doors_open", door="north")), limits={"max_turns": 3})
    assert (limited.stop, limited.reward, limited.metrics["turns"]) == ("max_turns", 0, 3)


async def test_a_reply_that_breaks_the_reward_gets_the_floor_if_others_are_graded(play):
    [(alone, _)] = await play(saying("break the reward"))
    assert (alone.reward, alone.component) == (None, "grader") and "the checker is broken" in alone.error
    assert [mishap.kind for mishap in alone.mishaps] == ["grader_exception"]
    replies = ["gold", "break the reward"]
    played = await play(lambda _: replies.pop(), group_size=2)
    assert sorted((outcome.reward, outcome.floored) for outcome, _ in played) == [(0, True), (2, False)]


async def test_a_reward_whose_judge_is_away_is_asked_again_without_the_agent(play):
    [(outcome, _)] = await play(saying("outlast the judge"), limits={"outage_timeout": 60})
    assert (outcome.reward, outcome.floored) == (2, False)


def echo(prompt):
    return re.findall(r"Say (\w+)\.", prompt.text)[-1].replace("w1", "what?")


@pytest.mark.parametrize("harness", ["chat", "bash"])
async def test_an_env_that_plays_the_user_makes_one_branch(play, harness):
    played = await play(echo, {"env": "echoes", "limit": 2}, harnesses=[{"id": harness}])
    (right, trace), (half, _) = played
    assert (right.reward, half.reward, len(trace.leaves)) == (1, 0.5, 1)
    assert [message.text for message in trace.conversation] == ["Repeat.", "Say w0.", "w0", "Say again.", "again"]


async def test_a_limit_ends_the_exchange_with_the_user(play):
    [(outcome, _)] = await play(echo, {"env": "echoes", "limit": 1}, limits={"max_turns": 1})
    assert (outcome.stop, outcome.reward) == ("max_turns", 0.5)


async def test_a_set_up_that_raises_is_a_failure(start, v1_python):
    from rollout_farm.rollout import team
    from rollout_farm.trace.outcome import Identity

    run = await start({"env": "echoes", "python": v1_python}, echo)
    context = run.contexts["echoes", "chat"]
    assert context.taskset.endless
    task = next(task for task in context.taskset.tasks() if task.id == "2")
    outcome = await team.play(Identity("t", "r", 1, "g", "2", "", "echoes", "chat"), task, 0, context, run.client)
    assert (outcome.reward, outcome.component) == (None, "setup")
    assert "the word list is missing" in outcome.error


async def test_an_agent_that_takes_one_text_is_refused_for_an_env_that_plays_the_user(v1_python, tmp_path):
    with pytest.raises(ConfigError, match="the environment holds a conversation"):
        await checked_under_a_command({"id": "verifiers", "env": "echoes", "python": v1_python, "limit": 1}, tmp_path)
