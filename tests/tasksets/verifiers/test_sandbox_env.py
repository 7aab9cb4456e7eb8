"""An environment that runs its tests as it cleans up, with the real verifiers 0.3.1 and SDK, on Prime's stand-in."""

import pytest

from tests.conversations import call
from tests.fixtures.sandboxes import BASE_IMAGE

pytestmark = pytest.mark.heavy


@pytest.fixture
def play(start, classic_python, services):
    taskset = {"env": "repairs", "python": classic_python, "args": {"image": BASE_IMAGE}}

    async def play(*replies, **limits):
        said = iter(replies)
        run = await start(taskset, lambda _: next(said), limits=limits)
        [played] = await run.play()
        assert run.audit().ok
        assert {box["running"] for box in services.boxes("repairs")} == {False}
        return played

    return play


async def test_its_own_replies_keep_one_branch_and_its_tests_give_the_reward(play):
    right, trace = await play(
        call("edit", text="a") + call("edit", text="b"), call("edit", text="glue slowly"), "Done."
    )
    wrong, _ = await play(call("edit", text="tape"), "Done.")
    assert (right.reward, wrong.reward, len(trace.leaves)) == (1, 0, 1)
    assert [message.text for message in trace.conversation[2::2]] == ["One call at a time.", "Saved."]
    assert right.timing["run"] - right.timing["agent"] > 0.5  # Its tests are not the agent's time.


async def test_an_error_that_its_clean_up_only_notes_is_a_failure(play):
    outcome, _ = await play(call("edit", text="lost glue"), "Done.")
    assert outcome.reward is None and "SandboxError: the tests could not be uploaded" in outcome.error


async def test_its_tests_after_a_limit_do_not_use_up_the_time_for_rewards(play):
    outcome, _ = await play(call("edit", text="glue slowly"), max_turns=1, reward_timeout=3)
    assert (outcome.reward, outcome.stop) == (1, "max_turns")
