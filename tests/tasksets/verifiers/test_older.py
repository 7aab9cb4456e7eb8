"""An environment of before 0.1.8, under the real verifiers 0.1.5."""

import pytest

from tests.tasksets.verifiers.conftest import interpreter

pytestmark = pytest.mark.heavy


@pytest.fixture
def play(start):
    async def play(script, **sections):
        run = await start({"env": "elder", "python": interpreter("0.1.5")}, script, **sections)
        played = await run.play()
        assert run.audit().ok
        return played

    return play


def count_up(prompt):
    return str(prompt.text.count("assistant\n"))


async def test_it_runs_in_one_branch(play):
    [(outcome, trace)] = await play(count_up)
    assert (outcome.reward, outcome.metrics["hints"], trace.num_turns, len(trace.leaves)) == (1, 3, 4, 1)


async def test_work_done_before_a_limit_or_a_full_context_is_scored(play):
    [(limited, _)] = await play(count_up, limits={"max_turns": 2})
    assert (limited.stop, limited.reward) == ("max_turns", 0.5)
    [(full, _)] = await play(lambda _: "1", model={"context_window": 300})
    assert (full.stop, full.reward) == ("context_full", 0.25)


async def test_a_reply_that_breaks_the_reward_is_no_silent_0(play):
    [(outcome, _)] = await play(lambda _: "many", limits={"max_turns": 1})
    assert outcome.reward is None and "the reward function close raised ValueError" in outcome.error
