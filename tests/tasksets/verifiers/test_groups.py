"""Rewards of a whole group, and an environment's own judges, under the real verifiers 0.3.1."""

import pytest

from rollout_farm.trace.outcome import every_agent

pytestmark = pytest.mark.heavy


@pytest.fixture
def play(start, classic_python, judge):
    async def play(*replies):
        left = list(replies)
        run = await start({"env": "contest", "python": classic_python}, lambda _: left.pop(), group_size=len(left))
        played = await run.play()
        assert run.audit().ok
        return run, {trace.last_reply: outcome for outcome, trace in played}

    return play


async def test_a_groups_reward_sees_every_state_and_its_judges_are_asked_once_and_counted(play, judge):
    run, outcomes = await play("a long reply", "short", "a longer reply")
    assert {text: (each.reward, each.metrics["shortest"]) for text, each in outcomes.items()} == {
        "a long reply": (0.04, 0),
        "short": (pytest.approx(1.04), 2),
        "a longer reply": (0.04, 0),
    }
    assert sorted(judge) == ["critic", "critic", "critic", "jury"]
    judges = [each for each in every_agent(outcomes.values()) if not each.trainable]
    assert sorted(each.identity.agent for each in judges) == [f"environment/{model}" for model in sorted(judge)]
    assert {(each.receipt.input_tokens, each.receipt.output_tokens) for each in judges} == {(7, 3)}
    assert {run.run.trace(each).last_reply for each in judges} == {"kind"}
    assert run.run.samples().num_rows == 3
    assert all(each.logs.keys() == {"environment"} for each in outcomes.values())


async def test_a_reply_that_breaks_the_groups_reward_gets_the_floor_and_the_rest_are_scored(play):
    _, outcomes = await play("break the group", "short", "a long reply")
    assert {text: (round(each.reward, 2), each.floored) for text, each in outcomes.items()} == {
        "break the group": (0, True),
        "short": (1.04, False),
        "a long reply": (0.04, False),
    }
