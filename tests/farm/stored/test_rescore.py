import asyncio
import os
import shutil
import signal
import sys

import pytest
import tomli_w

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm.stored.rescore import rescore
from rollout_farm.judges.review import Review
from rollout_farm.store.audit import audit
from rollout_farm.store.events import GroupsDropped, RunAgain
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.reader import open_run
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.messages import Message
from tests.cli.project import Project
from tests.judges.court import fair, models, policy, table

pytestmark = pytest.mark.heavy

POLITE = {"id": "rubric", "models": "gpt", "questions": ["Is it polite?"]}
TASKS = """
import rollout_farm as rf

class Old(rf.Taskset):
    name: str = "capitals"

    def tasks(self):
        yield rf.Task(id="France", prompt="Capital of France?", answer="Paris")

    def setup(self, state):
        state["seen"] = 3

    @rf.reward(isolated=False)
    def by_state(self, state):
        return rf.Score(state["seen"], {"detail": 7}, "a log", turns={1: -1})

    @rf.reward(isolated=False)
    def by_text(self, task, trace):
        return 0

class New(Old):
    @rf.reward(weight=10, isolated=False)
    def by_state(self, state):
        raise AssertionError

    @rf.reward
    def by_text(self, task, trace):
        return task.answer in trace.last_reply

class Needy(Old):
    @rf.reward
    async def by_files(self, sandbox):
        return 1

class Broken(rf.Taskset):
    name: str = "capitals"
    tasks = Old.tasks

    @rf.reward(isolated=False)
    def by_text(self, task, trace):
        raise ValueError("oops")

class Picky(Broken):
    def by_text(self, task, trace):
        return {"Paris": 1}[trace.last_reply]

class Mended(Broken):
    def by_text(self, task, trace):
        return 1
"""


class Quiet(list):
    say = list.append

    def show(self, progress):
        pass


@pytest.fixture
async def judge():
    """It mumbles about the texts in `confused_by`, and never answers about those in `hung_by`."""

    async def script(request):
        text = request.messages[1].text
        if any(word in text for word in endpoint.hung_by):
            await asyncio.Event().wait()
        return Message.of("assistant", "Hmm." if any(word in text for word in endpoint.confused_by) else fair(text))

    async with ScriptedEndpoint(script) as endpoint:
        endpoint.confused_by, endpoint.hung_by = [], []
        yield endpoint


@pytest.fixture
def again(tmp_path, judge):
    (tmp_path / "tasks.py").write_text(TASKS)

    async def run(old, *overrides, output="new", **sections):
        (tmp_path / "new.toml").write_text(tomli_w.dumps({"models": models(judge, gpt="messages")} | sections))
        run.said = Quiet()
        await rescore(old, RunFolder(tmp_path / output), tmp_path / "new.toml", overrides, run.said)
        return open_run(tmp_path / output)

    return run


@pytest.fixture
async def old(rig, tmp_path):
    script = policy("{city}", "{city}, please", "Bonn")
    made = await rig(script=script, tasksets=table(tmp_path, reward="exact"), run={"group_size": 3})
    await made.play()
    return made.run


def rewards(run):
    return {trace.last_reply: outcome.reward for outcome, trace in run.rollouts() if outcome.lead}


def files(run):
    return {path: run.folder.get(path) for path in run.folder.list()}


async def test_new_rewards_and_judges_make_a_run_that_is_whole_by_itself(old, again, tmp_path):
    Review(old).label(labelled := next(old.outcomes()).identity.trace_id, "good")
    before, tokens = files(old), {row["trace_id"]: row["token_ids"] for row in old.samples().to_pylist()}
    overrides = ("tasksets.reward=contains", "shards.groups_per_step=1", "shards.ranks=2")
    new = await again(old, *overrides, judges=[POLITE, {"id": "ranking", "models": "gpt", "weight": 10}])
    assert files(old) == before
    shutil.rmtree(old.folder.local)

    assert rewards(new) == {"Paris, please": 12, "Rome, please": 12, "Paris": 6, "Rome": 6, "Bonn": 0}
    assert {row["trace_id"]: row["token_ids"] for row in new.samples().to_pylist()} == tokens
    assert sorted(new.samples(1)["advantage"].to_pylist()) == [-6, 0, 6] and (new.steps, new.ranks(0)) == ([0, 1], 2)
    for each in (each for each in new.outcomes() if each.lead):
        assert each.reward == sum(each.weights[name] * value for name, value in each.rewards.items())
    report = audit(new)
    assert (report.problems, report.traces) == ([], 6 + 6 + 2)
    summary = new.summary
    assert (summary["state"], summary["scored"], summary["mean_reward"]) == ("finished", 6, 6)
    assert summary["spent"]["calls"] == 8 and summary["steps"][0]["metrics"]["rubric/yes/1"] == 1 / 3
    assert list(Review(new).labels) == [labelled] and new.config["harnesses"][0]["id"] == "chat"

    # The judges go as they came.
    bare = await again(new, "judges=[]", output="bare")
    assert rewards(bare) == {"Paris, please": 1, "Rome, please": 1, "Paris": 1, "Rome": 1, "Bonn": 0}
    assert all(each.lead and not each.verdicts and not each.metrics for each in bare.outcomes()) and audit(bare).ok


async def test_a_reward_that_needs_the_rollout_keeps_its_value_or_is_refused(rig, again):
    made = await rig(script=policy("{city}"), tasksets=[{"id": "tasks.py:Old"}])
    await made.play()
    (outcome,) = (await again(made.run, "tasksets.id=tasks.py:New")).outcomes(logs=True)
    assert (outcome.reward, outcome.rewards, outcome.metrics) == (31, {"by_state": 3, "by_text": 1}, {"detail": 7})
    assert outcome.reward_by_turn == {1: -10}
    assert outcome.logs["by_state"] == "a log" and "by_state needs more than the task and the trace" in again.said[0]
    with pytest.raises(ConfigError, match="by_files has no stored value, and needs the rollout's sandbox"):
        await again(made.run, "tasksets.id=tasks.py:Needy", output="other")


async def test_a_rollout_that_failed_only_in_being_scored_is_scored_anew(rig, again):
    made = await rig(script=policy("{city}"), tasksets=[{"id": "tasks.py:Broken"}])
    assert (await made.play())[0][0].status == "failed"
    (outcome,) = (await again(made.run, "tasksets.id=tasks.py:Mended")).outcomes()
    assert (outcome.status, outcome.reward, outcome.error) == ("scored", 1, None)


@pytest.mark.parametrize("failing", [POLITE, {"id": "ranking", "models": "gpt"}], ids=["rubric", "ranking"])
async def test_a_judges_failure_keeps_the_tasksets_rewards_for_a_rescore(rig, again, judge, failing):
    judge.confused_by.append("Paris")
    sections = {"models": models(judge, gpt="chat"), "judges": [failing], "run": {"group_size": 2}}
    made = await rig(script=policy("{city}", "{city}, please"), tasksets=[{"id": "tasks.py:Old"}], **sections)
    for outcome, _ in await made.play():
        assert (outcome.component, outcome.reward, outcome.rewards) == ("judge", None, {"by_state": 3, "by_text": 0})
    assert made.audit().ok and made.run.samples().num_rows == 0
    judge.confused_by.clear()
    assert rewards(await again(made.run)) == {"Paris": 3, "Paris, please": 4}


async def test_a_reply_that_breaks_the_new_reward_gets_the_floor_until_that_is_mended(rig, again):
    made = await rig(script=policy("{city}", "Bonn"), tasksets=[{"id": "tasks.py:Mended"}], run={"group_size": 2})
    await made.play()
    picky = await again(made.run, "tasksets.id=tasks.py:Picky")
    assert [(each.reward, each.floored) for each in sorted(picky.outcomes(), key=lambda each: each.reward)] == [
        (0, True),
        (1, False),
    ]
    mended = await again(picky, "tasksets.id=tasks.py:Mended", output="mended")
    assert [(each.reward, each.floored, each.blame) for each in mended.outcomes()] == [(1, False, None)] * 2


async def test_a_team_keeps_all_its_traces_and_its_programs_rewards(rig, again, tmp_path):
    made = await rig(
        script=policy("{city}", "Bonn, please"),
        tasksets=table(tmp_path, reward="exact", limit=1),
        program={"id": "best-of-n", "n": 2},
    )
    await made.play()
    new = await again(made.run, judges=[POLITE | {"weight": 0.25}])
    was, now = ({trace.last_reply: outcome for outcome, trace in run.rollouts()} for run in (made.run, new))
    assert (now["Paris"].reward, now["Bonn, please"].reward) == (was["Paris"].reward, was["Bonn, please"].reward + 0.25)
    assert new.samples().num_rows == made.run.samples().num_rows == 2 and audit(new).ok


async def test_a_ranking_takes_in_every_try_of_a_team(rig, again, tmp_path):
    sections = {"tasksets": table(tmp_path, reward="contains", limit=1), "program": {"id": "best-of-n", "n": 3}}
    made = await rig(script=policy("{city}", "Bonn", "{city}, please"), **sections)
    await made.play()
    new = await again(made.run, judges=[{"id": "ranking", "models": "gpt"}])
    ranks = {trace.last_reply: each.rewards["ranking"] for each, trace in new.rollouts() if each.trainable}
    assert ranks == {"Paris, please": 1, "Paris": 0.5, "Bonn": 0} and audit(new).ok


async def test_it_stops_at_its_budget_and_goes_on_with_a_larger_one(old, again, judge, rig):
    new = await again(old, "budget.calls=2", judges=[POLITE])
    assert (new.summary["state"], new.summary["budget_spent"], new.summary["scored"]) == ("stopped", True, 3)
    assert (await again(old, "budget.calls=3", judges=[POLITE])).summary["scored"] == len(judge.requests) == 3
    with pytest.raises(ConfigError, match=r"cannot resume .*weight was 1.0 and is now 2.0"):
        await again(old, judges=[POLITE | {"weight": 2}])
    for _ in range(2):
        new = await again(old, "budget.calls=9", judges=[POLITE])
        assert (new.summary["state"], new.summary["scored"], len(judge.requests)) == ("finished", 6, 6)
        assert new.steps == [0] and audit(new).ok


async def test_a_signal_keeps_what_is_done_and_a_source_that_grew_is_taken_as_it_was(rig, again, judge, tmp_path):
    made = await rig(script=policy("{city}"), tasksets=table(tmp_path))
    await made.play()
    judge.hung_by.append("Italy")
    work = asyncio.create_task(again(made.run, judges=[POLITE]))
    while not (work.done() or (tmp_path / "new/commits/000000000.json").exists()):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    assert not work.done()
    os.kill(os.getpid(), signal.SIGTERM)
    assert [(await work).summary[key] for key in ("state", "scored", "budget_spent")] == ["stopped", 1, False]
    judge.hung_by.clear()
    await made.play()
    new = await again(made.run, judges=[POLITE])
    assert (new.summary["state"], new.summary["scored"]) == ("finished", 2) and audit(new).ok


async def test_a_judge_that_fails_gives_no_reward_and_is_tried_again_by_the_same_command(old, again, judge, tmp_path):
    judge.confused_by.append("Italy")
    with pytest.raises(RunError, match=r"failed on 3 of 6 rollouts.*On 'Italy': judge: rubric: gpt gave no readable"):
        await again(old, judges=[POLITE])
    # Each of Italy's three is judged twice and the control twice, and each judging asks three times.
    assert open_run(tmp_path / "new").summary["spent"]["calls"] == len(judge.requests) == 3 + 4 * 2 * 3

    accepted = await again(old, "run.max_failed=0.5", judges=[POLITE], output="accepted")
    assert rewards(accepted)["Rome, please"] is None and accepted.samples().num_rows == 3 and audit(accepted).ok

    judge.confused_by.clear()
    new = await again(old, judges=[POLITE])
    assert rewards(new)["Rome, please"] == 1 and new.summary["spent"]["calls"] == 27 + 3 and audit(new).ok


async def test_an_answer_may_be_corrected_but_not_a_prompt(old, again, tmp_path):
    rows = [{"id": land, "prompt": f"Capital of {land}?", "answer": "Bonn"} for land in ("France", "Italy")]
    for changed, complaint in (
        (rows[:1], "the task 'Italy', which the taskset 'table' now lacks"),
        ([rows[0], rows[1] | {"prompt": "Capital of Spain?"}], "'Italy' of 'table' now has a prompt that its rollouts"),
    ):
        table(tmp_path, changed)
        with pytest.raises(ConfigError, match=complaint):
            await again(old)
    assert not (tmp_path / "new").exists()
    table(tmp_path, rows)
    new = await again(old)
    assert [reply for reply, reward in rewards(new).items() if reward] == ["Bonn"]
    assert [{each.answer for each in run.outcomes()} for run in (old, new)] == [{"Paris", "Rome"}, {"Bonn"}]


async def test_what_cannot_be_done_is_refused_and_nothing_is_written(old, again, rig, tmp_path):
    other = await rig(script=policy(""))
    before = files(old), files(other.run)
    for overrides, sections, complaint in (
        ((), {"output": old.folder.local}, "within the run itself"),
        ((), {"output": old.folder.local / "inner"}, "within the run itself"),
        ((), {"output": other.output.local}, "holds another run"),
        (("run.group_size=2",), {}, "cannot change how stored traces are scored"),
        (("tasksets.name=other",), {}, "rollouts of the taskset 'table'"),
        (("tasksets.path=gone.jsonl",), {}, "gone.jsonl.*relative paths start from"),
        ((), {"model": {"name": "another"}}, "made the traces"),
        ((), {"judge": [POLITE]}, "unknown section 'judge'"),
        ((), {"judges": [POLITE | {"source_key": "doc"}]}, "source_key is 'doc'"),
        ((), {"judges": [POLITE | {"name": "exact"}]}, "has the name of a reward"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            await again(old, *overrides, **sections)
    with pytest.raises(ConfigError, match="holds no rollout"):
        await again(other.run)
    assert (files(old), files(other.run)) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("unused", [{}, {"tasksets": [{"id": "arithmetic"}]}])
async def test_traffic_that_no_taskset_made_can_be_judged(rig, again, judge, unused):
    from tests.conversations import client_for

    async with ScriptedEndpoint(lambda _: Message.of("assistant", "Tea, please")) as endpoint:
        made = await rig(model=models(endpoint, live="chat")["live"], **unused)
        agent = await made.agent()
        async with client_for("chat", agent) as client:
            await client.chat.completions.create(model="live", messages=[{"role": "user", "content": "A drink?"}])
        await agent.seal(reward=0)
    new = await again(made.run, judges=[POLITE])
    assert rewards(new) == {"Tea, please": 1} and new.steps == [] and audit(new).ok


async def test_a_run_of_the_first_release_is_judged_anew(again, tmp_path, pytestconfig):
    old = open_run(shutil.copytree(pytestconfig.rootpath / "tests/store/format-1", tmp_path / "old"))
    (tmp_path / "tasks.csv").write_text("id,prompt,answer\nsum,What is 6 x 7? Ünïcode ✓,42\nbroken,Break.,0\n", "utf-8")
    new = await again(old, judges=[POLITE | {"name": "polite", "weight": 2}])
    assert sorted(new.samples()["reward"].to_pylist()) == [2, 2, 3]
    assert {each.identity.agent for each in new.outcomes()} == {"solver", "user", "polite"}
    assert (new.summary["scored"], new.summary["failed"], audit(new).problems) == (3, 3, [])


async def test_stale_and_struck_rollouts_stay_out_and_equal_rewards_are_the_new_ones(rig, again, tmp_path):
    rows = [{"id": land, "prompt": f"Capital of {land}?", "answer": "Paris"} for land in ("France", "Italy", "Spain")]
    sections = {"tasksets": table(tmp_path, rows, reward="exact"), "run": {"group_size": 2}}
    made = await rig(script=policy("Paris", "Paris, please"), **sections)
    await made.play()
    who = {each.identity.task_id: each.identity for each in made.run.outcomes()}
    events = [GroupsDropped({who["Italy"].group_id: "stale"}), RunAgain((who["Spain"].trace_id,))]
    made.journal.append(events=events)
    old = open_run(made.run.folder.uri)

    new = await again(old, "serve.drop_equal_rewards=true")
    assert new.samples()["task_id"].to_pylist() == ["France"] * 2 and new.summary["scored"] == 5
    equal = await again(new, "tasksets.reward=contains", output="equal")
    assert equal.steps == [] and audit(new).ok and audit(equal).ok
    assert (await again(equal, "serve.drop_equal_rewards=false", output="all")).samples().num_rows == 2


async def test_the_command_starts_a_judges_replica_on_the_farm(old, tmp_path, model_folder):
    project = Project(tmp_path, model_folder)
    (tmp_path / "script.py").write_text('answer = lambda p: "Verdict: " + ("yes" if "please" in p.text else "no")')
    project.config = {"models": {"gpt": project.config["model"]}, "judges": [POLITE]}
    (tmp_path / "new.toml").write_text(tomli_w.dumps(project.config))
    arguments = ["rescore", old.folder.uri, "--output", "new", "--config", "new.toml", "judges.weight=2"]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "rollout_farm", *arguments), cwd=tmp_path, stdout=-1, stderr=-2
    )
    said = (await process.communicate())[0].decode()
    assert process.returncode == 0 and "1 step holds 6 samples" in said, said
    new = open_run(tmp_path / "new")
    assert rewards(new) == {"Paris, please": 2, "Rome, please": 2, "Paris": 1, "Rome": 1, "Bonn": 0} and audit(new).ok
