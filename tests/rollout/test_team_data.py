"""What several agents in one rollout mean for scores, for what a trainer gets, and for the checks before a run."""

import asyncio
import json

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.farm.preflight import survey
from rollout_farm.rollout import review
from rollout_farm.store.steps import has_equal_rewards, is_shardable
from rollout_farm.trainers import verl
from rollout_farm.trainers.export import Export
from rollout_farm.trainers.feed import Feed
from tests.rollout.test_team import TABLE, inspecting, program, rows, tasks  # noqa: F401

PARTS = """
import asyncio
from contextlib import asynccontextmanager
import rollout_farm as rf
from rollout_farm.errors import Failure
from rollout_farm.harnesses.oracle import Noop

seat = asyncio.Lock()

class Unscored(rf.Taskset):
    def tasks(self):
        yield rf.Task(id="a", prompt="Book my trip.")

class OneSeat(Unscored):
    @asynccontextmanager
    async def attend(self, attempt):
        async with seat:
            yield

    @rf.reward(isolated=False)
    async def there(self):
        return 1

class GradesApart(Unscored):
    @rf.reward(isolated=False)
    async def there(self, attempt):
        await attempt.close_sandbox()
        return 1

class Broken(Noop):
    async def run(self, assignment):
        raise Failure("sandbox", "it died")
"""


@pytest.fixture(autouse=True)
def parts(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)


@pytest.fixture
async def best_of_two(rig):
    """Two rollouts, each with a right try and a wrong one."""
    replies = iter(["Oslo", "Rome"] * 2)
    farm = await rig(lambda _: next(replies), tasksets=TABLE, program={"id": "best-of-n", "n": 2})
    [(first, _)], [(second, _)] = await farm.play(), await farm.play()
    return farm, [first, second]


async def test_a_group_whose_leads_tie_still_has_rewards_that_differ(best_of_two):
    _, group = best_of_two
    assert [lead.reward for lead in group] == [1, 1] and not has_equal_rewards(group)


async def test_roles_that_differ_only_from_each_other_have_equal_rewards(rig, program):  # noqa: F811
    body = """
        await team.join("host", self.one)
        for name, reward in (("a", 0), ("b", 1)):
            player = await team.join(name, self.one)
            await player.say("Go.")
            player.reward("fixed", reward)
    """
    farm = await rig(lambda _: "Hi", tasksets=TABLE, program=program(body), run={"group_size": 2})
    group = [lead for lead, _ in await farm.play()]
    assert has_equal_rewards(group)
    assert {lead.status for lead in group} == {"unscored"} and is_shardable(group, 2)


async def test_trainers_and_exports_compare_the_tries_of_one_role(best_of_two, tmp_path):
    farm, _ = best_of_two
    step = Feed(farm.output.uri, None).step(0)
    assert [sorted(rollout[0]["reward"] for rollout in group) for group in step.groups()] == [[0, 1]]
    assert [len(group) for group in step.groups(by="agent")] == [1, 1]
    uids = [key.rsplit("_", 2)[0] for key in verl.agent_loop_outputs(step)]
    assert (len(uids), len(set(uids))) == (2, 1)

    assert Export(farm.run, "preference").write(str(tmp_path / "pairs.jsonl")) == 2
    Export(farm.run, best=1).write(str(tmp_path / "best.jsonl"))
    assert [json.loads(line)["reward"] for line in (tmp_path / "best.jsonl").read_text().splitlines()] == [1, 1]


async def test_a_scored_try_gives_up_its_place_on_a_server_to_the_next(rig):
    sections = {"program": {"id": "best-of-n"}, "limits": {"setup_timeout": 30}}
    [(lead, _)] = await (await rig(lambda _: "Hi", tasksets=[{"id": "parts.py:OneSeat"}], **sections)).play()
    assert [each.reward for each in (lead, *lead.others)] == [1] * 4


@pytest.mark.parametrize(("verdict", "reward"), [("SCORE: {}", 1.8), ("SCORE: -{}", None), ("SCORE: .{}", None)])
async def test_an_agent_judge_follows_a_taskset_that_grades_elsewhere(rig, verdict, reward):
    sections = {"tasksets": [{"id": "parts.py:GradesApart"}], "harnesses": [{"id": "bash"}]}
    farm = await rig(inspecting(lambda found: verdict.format(8 * found)), program={"id": "agent-judge"}, **sections)
    [(lead, _)] = await farm.play()
    assert (lead.reward, lead.component) == (reward, None if reward else "judge")


@pytest.mark.parametrize("work", ["a.say('Go.')", "a.solve()"])
async def test_a_failure_that_the_program_catches_is_still_no_reward(rig, program, work):  # noqa: F811
    body = f"""
        a = await team.solver("a", self.one)
        try:
            await {work}
        except Exception:
            pass
    """
    farm = await rig(tasksets=TABLE, program=program(body), harnesses=[{"id": "parts.py:Broken"}], script=lambda _: "")
    [(lead, _)] = await farm.play()
    assert (lead.reward, lead.error) == (None, "sandbox: it died")


async def test_an_agent_that_is_cancelled_while_its_trace_opens_leaves_none_open(rig, program, monkeypatch):  # noqa: F811
    body = "await team.at_once(team.join('slow', self.one), team.join('broken', self.one))"
    farm = await rig(lambda _: "", tasksets=TABLE, program=program(body))
    opened, really_open = asyncio.Event(), type(farm.client).open

    async def open(client, order):
        if order.identity.agent == "broken":
            await opened.wait()
            raise ValueError("it broke")
        await really_open(client, order)
        opened.set()
        await asyncio.Future()

    monkeypatch.setattr(type(farm.client), "open", open)
    await farm.play()
    assert {name: (row.status, row.stop) for name, (row, _) in rows(farm).items()} == {
        "slow": ("failed", "failed"),
        "broken": ("failed", None),
    }


async def test_a_program_that_waits_for_a_stopped_agent_fails_and_does_not_hang(rig, program):  # noqa: F811
    body = """
        a = await team.join("a", self.one)
        while await a.say("Go on.") != "Bye":
            pass
    """
    [(lead, _)] = await (
        await rig(lambda _: "Hi", tasksets=TABLE, program=program(body), limits={"max_turns": 1})
    ).play()
    assert (lead.component, lead.retry) == ("program", False) and "has stopped (max_turns)" in lead.error


async def test_a_trace_that_cannot_be_read_for_ranking_is_the_stores_fault_and_costs_no_rollout(rig, monkeypatch):
    def unreadable(*_):
        raise OSError("the store is away")

    monkeypatch.setattr(review, "_read_trace", unreadable)
    farm = await rig(lambda _: "Hi", tasksets=TABLE, judges=[{"id": "ranking"}], run={"group_size": 2})
    with pytest.raises(StorageError, match="OSError: the store is away"):
        await farm.play()


async def test_best_of_n_with_nothing_to_choose_by_is_refused_before_the_run(tmp_path):
    values = {"tasksets": [{"id": "parts.py:Unscored"}], "harnesses": [{"id": "noop"}], "program": {"id": "best-of-n"}}
    with pytest.raises(ConfigError, match="best-of-n goes by rewards"):
        await survey(Config.load(Source(values | {"run": {"output": "out"}}, tmp_path)), tmp_path, "eval")
