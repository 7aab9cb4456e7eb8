"""`load_environment` environments, under the real verifiers 0.3.1."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from rollout_farm.tasksets.verifiers import connection
from tests.fixtures.agents import tool_call

pytestmark = pytest.mark.heavy

QUESTIONS = {"sums": "2 + 2", "guess": "Guess my", "tools": "Which colour", "box": "Build it"}
RIGHT = {
    "sums": ["4"],
    "guess": ["5", "6", "7"],
    "tools": [tool_call("look_up", key="colour"), "teal"],
    "box": [tool_call("bash", command="echo built"), "Done."],
}


def saying(**changes):
    """Each task's replies in turn, and the last of them from then on."""

    def script(prompt):
        replies = (RIGHT | changes)[next(kind for kind, words in QUESTIONS.items() if words in prompt.text)]
        return replies[min(prompt.text.count("assistant\n"), len(replies)) - 1]

    return script


@pytest.fixture
def bag(classic_python, tmp_path):
    (tmp_path / "events").write_text("")
    return {"env": "someone/mixed-bag", "python": classic_python}


@pytest.fixture
def play(start, bag):
    async def play(script, taskset=None, **sections):
        run = await start(bag | (taskset or {}), script, **sections)
        played = await run.play()
        assert run.audit().ok
        kinds = list(QUESTIONS)
        outcomes = {kinds[int(outcome.identity.task_id)]: outcome for outcome, _ in played}
        return outcomes, {kinds[int(outcome.identity.task_id)]: trace for outcome, trace in played}

    return play


def events(folder):
    return (folder / "events").read_text().splitlines()


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def test_right_answers_score_above_wrong_ones_in_one_branch(play, tmp_path):
    right, traces = await play(saying())
    assert {kind: outcome.reward for kind, outcome in right.items()} == {"sums": 1.25, "guess": 1, "tools": 1, "box": 1}
    assert [(trace.num_turns, len(trace.leaves)) for trace in traces.values()] == [(1, 1), (3, 1), (2, 1), (2, 1)]
    assert [message.text for message in traces["sums"].conversation] == ["Answer with a number.", "What is 2 + 2?", "4"]
    assert traces["tools"].conversation[2].text == "teal"
    assert right["sums"].metrics["on_time"] == 1  # A column that JSON cannot carry.
    assert right["guess"].logs["environment"] == "stop condition: guessed"
    assert events(tmp_path) == ["created", "deleted"]

    wrong, _ = await play(saying(sums=["5"], guess=["1"], tools=["red"], box=["No."]))
    assert {kind: outcome.reward for kind, outcome in wrong.items()} == {"sums": 0.25, "guess": 0, "tools": 0, "box": 0}
    assert wrong["sums"].metrics["process"] == right["sums"].metrics["process"]


async def test_errors_get_the_floor_where_others_are_graded_unless_they_are_outages(start, bag, tmp_path):
    outage, vanish = tool_call("look_up", key="outage"), tool_call("bash", command="vanish")
    bad = saying(sums=["break the rubric"], guess=["break the game"], tools=[outage, "teal"], box=[vanish])
    seen = set()

    def script(prompt):
        """The first rollout of each task goes wrong at once."""
        is_first = prompt.text.count("assistant\n") == 1 and prompt.text not in seen
        seen.add(prompt.text)
        return (bad if is_first else saying())(prompt)

    run = await start(bag, script, group_size=2)
    played = [outcome for outcome, _ in await run.play()]
    sums, guess, tools, box = (outcome for outcome in played if not outcome.reward)
    assert [(each.reward, each.floored, each.blame.on) for each in (sums, guess, box)] == [(0, True, "agent")] * 3
    assert "grader: the reward function correct raised ValueError: the checker is broken" in sums.blame.evidence
    assert "environment: ToolCallError, from ConnectionError: the sandbox is gone" in box.blame.evidence
    assert "KeyError: 'board'" in guess.blame.evidence and "mixed_bag.py" in guess.logs["traceback"]
    assert (tools.reward, tools.error) == (None, "environment: a tool raised InfraError: the index is down")
    assert sorted(events(tmp_path)) == ["created"] * 2 + ["deleted"] * 2 and run.audit().ok


async def test_a_rubric_whose_judge_is_away_is_asked_again_without_the_agent(play):
    outcomes, _ = await play(saying(sums=["outlast the judge"]), {"limit": 1}, limits={"outage_timeout": 60})
    assert (outcomes["sums"].reward, outcomes["sums"].floored) == (1.25, False)


async def test_an_engine_that_fails_is_no_reward(play):
    from rollout_farm.testing.engine import Say

    outcomes, _ = await play(lambda prompt: Say("no such model", status=404))
    assert {(outcome.status, outcome.component) for outcome in outcomes.values()} == {("failed", "engine")}


async def test_what_the_model_did_wrong_is_scored(play):
    script = saying(sums=[""], guess=["1 " * 200], tools=[tool_call("look_up", wrong=1)], box=[tool_call("no"), "No."])
    outcomes, _ = await play(script, model={"context_window": 1500})
    assert {kind: (outcome.reward, outcome.stop) for kind, outcome in outcomes.items()} == {
        "sums": (0, "done"),
        "guess": (0, "context_full"),
        "tools": (0, "done"),
        "box": (0, "done"),
    }
    assert "ToolCallError" in outcomes["tools"].logs["environment"]


async def test_work_done_before_the_turn_limit_earns_its_reward(play):
    outcomes, _ = await play(saying(box=[tool_call("bash", command="echo built")]), limits={"max_turns": 2})
    assert (outcomes["box"].stop, outcomes["box"].reward) == ("max_turns", 1)
    assert (outcomes["guess"].stop, outcomes["guess"].reward) == ("max_turns", 0)


async def test_a_command_that_hangs_is_scored_at_the_time_limit(play, tmp_path):
    box = [tool_call("bash", command="echo built"), tool_call("bash", command="hang")]
    outcomes, _ = await play(saying(box=box), limits={"timeout": 6})
    assert (outcomes["box"].stop, outcomes["box"].reward) == ("timeout", 1)
    assert events(tmp_path) == ["created", "hanging", "deleted"]


async def test_a_cancelled_rollout_is_cancelled_in_the_bridge(start, bag, tmp_path):
    run = await start(bag, saying(box=[tool_call("bash", command="hang")]))
    playing = asyncio.create_task(run.play())
    await until(lambda: "hanging" in events(tmp_path))
    playing.cancel()
    await asyncio.wait([playing])
    await until(lambda: "deleted" in events(tmp_path))


async def test_the_configs_system_prompt_replaces_the_environments(play):
    _, traces = await play(saying(), {"system_prompt": "Be kind.", "limit": 2})
    assert [message.text for message in traces["sums"].conversation[:2]] == ["Be kind.", "What is 2 + 2?"]
    assert [message.text for message in traces["guess"].conversation[:2]] == ["Be kind.", "Guess my number."]


async def test_a_bridge_that_dies_fails_its_rollouts_and_is_replaced(play):
    outcomes, _ = await play(saying(tools=[tool_call("look_up", key="crash")]))
    died = outcomes["tools"]
    assert (died.status, died.retry) == ("failed", True)
    assert "exit status 3" in died.error and "out of luck" in died.error
    outcomes, _ = await play(saying())
    assert outcomes["tools"].reward == 1


async def test_a_bridge_that_is_stuck_in_a_reward_is_given_up(play, monkeypatch):
    monkeypatch.setattr(connection, "_SECONDS_TO_CLOSE", 0.2)
    outcomes, _ = await play(saying(sums=["block the loop"]), {"limit": 1}, limits={"reward_timeout": 0.5})
    assert "did not finish in 0.5 s" in outcomes["sums"].error
    assert not any(bridge.alive for bridge in connection._connections.values())


async def test_the_bridge_ends_with_its_killed_parent(bag, tmp_path):
    folder = tmp_path / "killed"
    folder.mkdir()
    (folder / "mixed_bag.py").write_text((tmp_path / "mixed_bag.py").read_text())
    program = f"""
from rollout_farm.tasksets.verifiers import Verifiers
print(next(Verifiers(**{bag!r}, split="eval").tasks()).prompt[0].text, flush=True)
input()
"""

    def living():
        return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]

    command = [sys.executable, "-c", program]
    parent = await asyncio.create_subprocess_exec(*command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        assert await parent.stdout.readline() == b"What is 3 + 3?\n"
        assert len(living()) == 3
    finally:
        parent.kill()
        await parent.wait()
    await until(lambda: not living())
    assert events(folder) == ["torn down"]


async def test_a_task_column_of_free_text_reaches_the_rewards(start, classic_python):
    run = await start({"env": "fruits", "python": classic_python}, lambda prompt: "plum")
    assert [outcome.error or outcome.reward for outcome, _ in await run.play()] == [1]
