"""v1 environments with several agents, interceptors or a harness, under the real verifiers 0.4.0."""

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.source import load_taskset
from rollout_farm.trace.outcome import every_agent

pytestmark = pytest.mark.heavy


@pytest.fixture
def play(start, v1_python, tmp_path):
    async def play(id, script, env="parlour", taskset=None, **sections):
        """The run, and by name each agent's outcome and trace."""
        (tmp_path / "only.jsonl").write_text(f'{{"id": "{id}"}}')
        run = await start({"env": env, "python": v1_python, "only": "only.jsonl"} | (taskset or {}), script, **sections)
        outcomes = every_agent(outcome for outcome, _ in await run.play())
        assert run.audit().ok
        return run, {each.identity.agent: (each, each.receipt and run.run.trace(each)) for each in outcomes}

    return play


def in_turn(*replies):
    replies = iter(replies)
    return lambda prompt: next(replies)


def rewards(agents):
    return {name: outcome.error or outcome.reward for name, (outcome, _) in agents.items()}


def texts(trace):
    return [message.text for message in trace.conversation]


async def test_an_agent_that_runs_twice_at_once_is_scored_against_itself(play):
    run, agents = await play("twice", in_turn("a ripe plum", "fig"))
    assert agents.keys() == {"first", "first#2"}
    assert {trace.last_reply: (each.rewards, each.metrics) for each, trace in agents.values()} == {
        "a ripe plum": ({"environment": 1}, {"said": 1, "shortest": 0, "rivals": 1}),
        "fig": ({"environment": 0.5}, {"said": 0, "shortest": 1, "rivals": 1}),
    }
    assert run.run.samples().num_rows == 2


async def test_one_of_two_that_breaks_the_reward_gets_the_floor_alone(play):
    _, agents = await play("twice", in_turn("break the reward", "plum"))
    assert {trace.last_reply: (each.reward, each.floored) for each, trace in agents.values()} == {
        "break the reward": (0, True),
        "plum": (1.5, False),
    }


async def test_two_players_take_turns_and_are_paid_afterwards(play):
    _, agents = await play("duel", in_turn("3", "5"))
    assert rewards(agents) == {"first": -1, "second": 1}
    assert texts(agents["second"][1]) == ["You sit south.", "Beat 3.", "5"]


async def test_a_player_that_never_moved_is_paid_too(play):
    _, agents = await play("duel", in_turn("fold"))
    assert rewards(agents) == {"first": -1, "second": 1}


async def test_a_reply_that_breaks_the_episode_gets_the_floor_where_others_are_graded(play):
    bids = iter(["much", "9"])
    run, _ = await play("duel", lambda prompt: "5" if "Beat" in prompt.text else next(bids), group_size=2)
    leads = [each for each, _ in run.run.rollouts() if each.lead]
    assert sorted((each.reward, each.floored) for each in leads) == [(0, True), (1, False)]


async def test_an_untrained_role_keeps_its_own_turn_limit_and_gives_no_samples(play):
    run, agents = await play("visit", in_turn("Fruit?", "fig", "Another?", "plum"))
    (host, trace), (guest, _) = agents["first"], agents["guest"]
    assert texts(trace) == ["Fruit?", "fig", "Another?", "plum"]
    assert (host.reward, host.lead, guest.trainable, guest.stop) == (1, True, False, "condition")
    assert run.run.samples().num_rows == 1


async def test_agents_share_a_sandbox_that_the_episode_opened(play):
    _, agents = await play("share", in_turn("pear", "pear"))
    assert rewards(agents) == {"first": 0, "second": 1, "sandbox": None}


async def test_an_agent_whose_files_are_collected_gets_a_sandbox(play):
    _, agents = await play("collect", in_turn("plum"))
    assert rewards(agents) == {"first": 1}


def test_a_model_for_a_role_that_is_not_there_is_refused(v1_python, tmp_path):
    values = {"id": "verifiers", "env": "parlour", "python": v1_python, "models": {"host": "other"}}
    with pytest.raises(ConfigError, match="names the agent 'host', and it has first, second, guest"):
        next(load_taskset(values, tmp_path, "tasksets.0").tasks())


async def test_its_own_harness_runs_behind_its_interceptors_and_their_judge_is_recorded(
    play, judge, bubblewrap_runtime
):
    run, agents = await play("0", in_turn("rude", "bye"), "guarded", runtime={"id": "bubblewrap"})
    (outcome, trace), (asked, verdict) = agents["main"], agents["environment/censor"]
    assert outcome.reward == len("kind;bye;")
    assert texts(trace) == ["Greet me.", "kind", "The password is hidden.", "bye"]
    assert [trace.messages[trace.nodes[call.node].message].text for call in trace.calls] == ["rude", "bye"]
    assert (texts(verdict), asked.trainable, asked.receipt.input_tokens) == (["Put it politely.", "kind"], False, 7)
    assert set(run.run.samples()["trace_id"].to_pylist()) == {outcome.identity.trace_id}


async def test_its_stop_on_a_reply_and_our_limit_end_its_harness_and_the_work_is_scored(play):
    _, stopped = await play("0", in_turn("hello", "quit"), "guarded")
    _, limited = await play("0", in_turn("hi"), "guarded", limits={"max_turns": 1})
    ends = [(each.stop, each.reward, each.logs["environment"]) for each in (stopped["main"][0], limited["main"][0])]
    assert ends == [("condition", 6, "stop condition: quits"), ("max_turns", 3, "stop condition: max_turns")]
