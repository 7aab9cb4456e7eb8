"""Whose doing it is when grading fails, from real attempts through their reviews."""

import asyncio
import itertools
import re
import textwrap
from collections import defaultdict

import pytest

from rollout_farm.errors import ApiError
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.testing.engine import Say
from rollout_farm.trace.messages import Message
from tests.conversations import call
from tests.judges.court import fair, models

pytestmark = pytest.mark.heavy

TASKSET = """
import asyncio, json, os, socket
from pathlib import Path
import rollout_farm as rf

def times(name):
    "How often this has been called with `name`, this time included."
    with Path(__file__).with_name(name).open("a") as file:
        file.write(".")
        return file.tell()

def shortest(rewards, outcomes):
    return [-each.receipt.output_tokens for each in outcomes]

class Picky(rf.Harness):
    needs_sandbox = False

    async def run(self, assignment):
        from rollout_farm.harnesses.model import ask
        from rollout_farm.trace.messages import Tools
        json.loads((await ask(assignment, assignment.prompt, Tools())).message.text)

class Mine(rf.Taskset):
    ids: list[str]
    answer: str | None = None

    def tasks(self):
        return [rf.Task(id=id, prompt=f"Task {id}.", answer=self.answer) for id in self.ids]
"""
PARSES = """
@rf.reward(isolated=False)
def correct(self, task, trace):
    if task.id == "broken":
        raise KeyError("expected")
    return float(trace.last_reply) == 4
"""


@pytest.fixture
def play(rig, tmp_path):
    """`replies` are each task's, one for each rollout. Gives the outcomes by task and reply."""

    async def play(methods, replies, harness="chat", keys=None, **sections):
        (tmp_path / "mine.py").write_text(TASKSET + textwrap.indent(textwrap.dedent(methods), "    "))
        left = {id: itertools.cycle(each) for id, each in replies.items()}

        def script(prompt):
            if "<|im_start|>assistant" in prompt.text.rpartition("<|im_start|>assistant")[0]:
                return "Done."
            reply = next(left[re.search(r"Task (\w+)\.", prompt.text)[1]])
            return call("bash", command=reply) if harness == "bash" else reply

        size = max(map(len, replies.values()))
        tasksets = [{"id": "mine.py:Mine", "ids": list(replies), **(keys or {})}]
        play.farm = await rig(
            script, tasksets=tasksets, harnesses=[{"id": harness}], run={"group_size": size}, **sections
        )
        outcomes = defaultdict(dict)
        for outcome, trace in await play.farm.play():
            first = next(message for message in trace.conversation if message.role == "assistant")
            said = first.tool_calls[0].arguments[13:-2] if first.tool_calls else first.text
            outcomes[outcome.identity.task_id][said] = outcome
        assert play.farm.audit().problems == []
        return outcomes

    play.count = lambda name: (tmp_path / name).stat().st_size if (tmp_path / name).exists() else 0
    return play


def verdicts(outcomes):
    return {said: (each.reward, each.blame and each.blame.on) for said, each in outcomes.items()}


def advantages(play):
    replies = {outcome.identity.trace_id: trace.last_reply for outcome, trace in play.farm.run.rollouts()}
    return {replies[row["trace_id"]]: row["advantage"] for row in play.farm.run.samples().to_pylist()}


async def test_a_reply_that_breaks_the_reward_gets_the_floor_and_is_sampled_once(play):
    outcomes = await play(PARSES, {"a": ["4", "5", "no idea", "none"]})
    assert verdicts(outcomes["a"]) == {"4": (1, None), "5": (0, None), "no idea": (0, "agent"), "none": (0, "agent")}
    assert advantages(play) == {"4": 0.75, "5": -0.25, "no idea": -0.25, "none": -0.25}
    junk = outcomes["a"]["no idea"]
    assert (junk.floored, junk.rewards, len(play.farm.engine.requests)) == (True, {"correct": 0}, 4)
    assert [mishap.kind for mishap in junk.mishaps] == ["grader_exception", "floor"]
    assert "could not convert string to float: 'no idea'" in junk.mishaps[0].traceback


async def test_other_tasks_tell_a_group_of_junk_from_a_broken_task(play):
    outcomes = await play(PARSES, {"a": ["4", "5"], "junk": ["no", "none"], "broken": ["4", "no"]})
    assert verdicts(outcomes["junk"]) == {"no": (0, "agent"), "none": (0, "agent")}
    assert verdicts(outcomes["broken"]) == {"4": (None, "task"), "no": (None, "task")}
    broken = outcomes["broken"]["4"]
    assert not broken.retry and "KeyError" in broken.error and [m.kind for m in broken.mishaps] == ["grader_exception"]


async def test_another_tasks_reply_that_fails_in_another_way_does_not_condemn_the_task(play):
    methods = """
    @rf.reward(isolated=False)
    def correct(self, task, trace):
        return json.loads(trace.last_reply)[task.id] == 4
    """
    outcomes = await play(methods, {"a": ['{"a": 4}'], "junk": ["no"]})
    assert verdicts(outcomes["junk"]) == {"no": (0, "agent")}
    assert re.fullmatch(r"reward Mine.correct: JSONDecodeError at mine.py:\d+", outcomes["junk"]["no"].mishaps[0].cause)


async def test_a_name_error_in_the_agents_own_code_is_the_agents(play):
    methods = """
    @rf.reward(isolated=False)
    def correct(self, trace):
        return eval(trace.last_reply) == 4
    """
    outcomes = await play(methods, {"a": ["4", "four", "__import__('four')"]})
    assert verdicts(outcomes["a"]) == {"4": (1, None), "four": (0, "agent"), "__import__('four')": (0, "agent")}


@pytest.mark.parametrize(("answer", "verdict"), [("4", (0, "agent")), ("four", (None, "task")), (None, (None, "task"))])
async def test_with_nothing_else_graded_the_tasks_answer_is_the_control(play, answer, verdict):
    assert verdicts((await play(PARSES, {"a": ["no"]}, keys={"answer": answer}))["a"]) == {"no": verdict}


async def test_an_answer_that_the_reward_cannot_read_does_not_condemn_the_task(play):
    outcomes = await play(PARSES, {"a": ["4"], "junk": ["no"]}, keys={"answer": "four"})
    assert verdicts(outcomes["junk"]) == {"no": (0, "agent")}


@pytest.mark.parametrize("estimator", ["mean", "scaled", "leave-one-out", "mine.py:shortest"])
async def test_the_floor_is_never_ahead_of_a_graded_rollout(play, estimator):
    methods = """
    @rf.reward(isolated=False)
    def correct(self, trace):
        return 1 if float(trace.last_reply) == 4 else -1
    """
    await play(methods, {"a": ["4", "5.00000000", "x"]}, advantages={"estimator": estimator, "length_penalty": 0.5})
    assert advantages(play)["x"] <= advantages(play)["5.00000000"] < advantages(play)["4"]
    assert sorted(play.farm.run.samples()["reward"].to_pylist()) == [-1, -1, 1]


async def test_a_taskset_declares_its_floor(play):
    assert (await play(PARSES, {"a": ["4", "no"]}, keys={"floor": -2}))["a"]["no"].reward == -2


@pytest.mark.parametrize(
    "fault",
    [
        "raise rf.Failure('grader', 'its service is down')",
        "socket.create_connection(('127.0.0.1', 1))",
        "raise RuntimeError('no answer') from ConnectionResetError()",
    ],
)
@pytest.mark.parametrize(("failures", "verdict"), [(3, (1, None)), (10**6, (None, "farm"))])
async def test_an_outage_in_grading_is_waited_out_and_is_never_the_floor(play, monkeypatch, fault, failures, verdict):
    monkeypatch.setattr("rollout_farm.scoring.repeating._FIRST_PAUSE", 0.001)
    methods = f"""
    @rf.reward(isolated=False)
    def correct(self, trace):
        if trace.last_reply == "4" and times("calls") <= {failures}:
            {fault}
        return trace.last_reply == "4"
    """
    outcomes = await play(methods, {"a": ["4", "5"]}, limits={"outage_timeout": 60 if failures == 3 else 0.01})
    assert verdicts(outcomes["a"])["4"] == verdict
    assert (outcomes["a"]["4"].retry, len(play.farm.engine.requests)) == (False, 2)


@pytest.mark.parametrize(("failing", "verdict"), [("2, 3", (1, None)), ("*range(2, 99),", (None, "farm"))])
async def test_a_grader_that_fails_for_a_while_with_no_sign_of_why_floors_nobody(play, failing, verdict):
    methods = f"""
    @rf.reward(isolated=False)
    async def correct(self, trace):
        while trace.last_reply == "4" and not Path(__file__).with_name("calls").exists():
            await asyncio.sleep(0.01)
        if times("calls") in ({failing}):
            raise RuntimeError("the model of the checker is being reloaded")
        return trace.last_reply == "4"
    """
    assert verdicts((await play(methods, {"a": ["4", "5"]}))["a"]) == {"4": verdict, "5": (0, None)}


@pytest.mark.parametrize("harm", ["os._exit(1)", "while True: pass", "return float('nan')"])
async def test_a_reply_that_ends_or_hangs_the_rewards_process_gets_the_floor(play, harm):
    methods = f"""
    @rf.reward(timeout=1)
    def correct(self, trace):
        if trace.last_reply == "harm":
            {harm}
        return 1
    """
    assert verdicts((await play(methods, {"a": ["4", "harm"]}))["a"]) == {"4": (1, None), "harm": (0, "agent")}


async def test_a_metric_that_raises_costs_no_reward_and_is_noted(play):
    outcome = (await play(PARSES + "@rf.metric(isolated=False)\ndef size(self):\n    1 / 0", {"a": ["4"]}))["a"]["4"]
    assert (outcome.reward, outcome.metrics, outcome.floored) == (1, {}, False)
    assert re.fullmatch(r"metric Mine.size: ZeroDivisionError at mine.py:\d+", outcome.mishaps[0].cause)


async def test_a_reply_that_makes_the_harness_raise_gets_the_floor_if_others_get_through(play):
    outcomes = await play(PARSES, {"a": ["4", "{"]}, "mine.py:Picky")
    assert verdicts(outcomes["a"]) == {"4": (1, None), "{": (0, "agent")}
    assert verdicts((await play(PARSES, {"a": ["{"]}, "mine.py:Picky", {"answer": "4"}))["a"]) == {"{": (None, "task")}


IN_A_SANDBOX = """
async def solve(self, attempt):
    times("solutions")
    await attempt.sandbox.exec("echo 5 >out" if attempt.task.id == "broken" else "echo 4 >out")

@rf.reward(isolated=False)
async def correct(self, sandbox):
    return int(await sandbox.read_file("out")) == 4
"""
RIGHT, WRONG, NOTHING = "echo 4 >out", "echo 5 >out", "true"


async def test_a_rollout_that_earns_something_saves_the_control(play):
    outcomes = await play(IN_A_SANDBOX, {"a": [WRONG, RIGHT, NOTHING]}, "bash")
    assert {said: each.reward for said, each in outcomes["a"].items()} == {RIGHT: 1, WRONG: 0, NOTHING: 0}
    assert (outcomes["a"][NOTHING].floored, play.count("solutions")) == (True, 0)


async def test_a_group_that_earns_nothing_is_checked_against_the_solution_once(play):
    outcomes = await play(IN_A_SANDBOX, {"a": [WRONG, NOTHING]}, "bash")
    assert verdicts(outcomes["a"]) == {WRONG: (0, "agent"), NOTHING: (0, "agent")}
    assert "own solution scores 1" in outcomes["a"][WRONG].blame.evidence
    assert sum("control" in each.timing for each in outcomes["a"].values()) == 1
    await play.farm.play()
    assert (play.count("solutions"), play.farm.run.traces().num_rows) == (1, 4)


async def test_where_the_solution_scores_nothing_nobodys_zero_counts(play):
    outcomes = await play(IN_A_SANDBOX, {"a": [RIGHT, WRONG], "broken": [WRONG, NOTHING]}, "bash")
    assert verdicts(outcomes["broken"]) == {WRONG: (None, "task"), NOTHING: (None, "task")}
    assert "own solution scores 0" in outcomes["broken"][WRONG].error


async def test_a_broken_solution_does_not_void_the_zeros_beside_a_rollout_that_passed(play):
    outcomes = await play(IN_A_SANDBOX, {"broken": [WRONG, RIGHT]}, "bash")
    assert {said: each.reward for said, each in outcomes["broken"].items()} == {RIGHT: 1, WRONG: 0}


@pytest.fixture
async def judge():
    """Its filter refuses "forbidden", and "gibberish" leaves it without a verdict."""

    def script(request):
        if len(request.messages) == 1:
            return Message.of("assistant", "OK")
        if "forbidden" in (text := request.messages[1].text):
            raise ApiError("invalid", "The response was filtered due to the prompt triggering our content policy.")
        return Message.of("assistant", "Hm." if "gibberish" in text else fair(text))

    async with ScriptedEndpoint(script) as endpoint:
        yield endpoint


JUDGES = {
    "rubric": {"id": "rubric", "models": "gpt", "questions": ["Is it polite?"]},
    "ranking": {"id": "ranking", "models": "gpt"},
}


@pytest.mark.parametrize("kind", JUDGES)
async def test_a_reply_that_stops_the_judge_is_judged_again_and_then_gets_the_floor(play, judge, kind):
    replies = {"a": ["please", "no", "forbidden", "gibberish"]}
    outcomes = await play("", replies, models=models(judge, gpt="chat"), judges=[JUDGES[kind]])
    assert verdicts(outcomes["a"]) == {
        "please": (1, None),
        "no": (0, None),
        "forbidden": (0, "agent"),
        "gibberish": (0, "agent"),
    }
    assert len(play.farm.engine.requests) == 4


@pytest.mark.parametrize("kind", JUDGES)
async def test_a_task_whose_own_text_stops_the_judge_has_no_rewards(play, judge, kind):
    replies = {"a": ["please", "no"], "gibberish": ["please", "no"]}
    outcomes = await play("", replies, models=models(judge, gpt="chat"), judges=[JUDGES[kind]])
    assert [each.reward for each in outcomes["gibberish"].values()] == [None, None]
    assert not any(each.retry for each in outcomes["gibberish"].values())


async def test_one_try_of_a_team_gets_the_floor_and_the_others_their_grades(rig, tmp_path):
    (tmp_path / "mine.py").write_text(TASKSET + textwrap.indent(PARSES, "    "))
    replies = iter(["junk", "4", "5"])
    run = await rig(
        lambda _: next(replies), tasksets=[{"id": "mine.py:Mine", "ids": ["a"]}], program={"id": "best-of-n", "n": 3}
    )
    await run.play()
    got = {trace.last_reply: (each.reward, each.floored, each.lead) for each, trace in run.run.rollouts()}
    assert got == {"junk": (0, True, False), "4": (1, False, True), "5": (0, False, False)}


async def test_with_no_solution_and_no_peer_an_idle_agent_is_the_control_for_a_wrecked_sandbox(
    play, bubblewrap_runtime
):
    methods = IN_A_SANDBOX[IN_A_SANDBOX.index("@rf.reward") :]
    hog = "head -c 9M /dev/zero >big"
    outcomes = await play(methods, {"a": [hog]}, "bash", runtime={"id": "bubblewrap", "disk_mb": 4})
    assert verdicts(outcomes["a"]) == {hog: (0, "agent")}


async def test_an_outage_does_not_excuse_an_agent_that_wrecks_its_sandbox_while_it_waits(
    rig, tmp_path, bubblewrap_runtime
):
    (tmp_path / "mine.py").write_text(
        TASKSET + textwrap.indent(IN_A_SANDBOX[IN_A_SANDBOX.index("@rf.reward") :], "    ")
    )
    turned_away = asyncio.Event()

    async def script(prompt):
        if "Busy" in prompt.text:
            turned_away.set()
            return Say(status=503)
        await turned_away.wait()
        return "Fill it."

    agent = """
    ask() {
        exec curl -s "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" \\
            --json '{"model": "'$ROLLOUT_FARM_MODEL'", "messages": [{"role": "user", "content": "'$1'"}]}'
    }
    ask Busy & (ask Next); head -c 9M /dev/zero >big; kill $!; sleep 0.5; exit 1
    """
    farm = await rig(
        script,
        tasksets=[{"id": "mine.py:Mine", "ids": ["a"]}],
        harnesses=[{"id": "command", "command": ["sh", "-c", agent]}],
        runtime={"id": "bubblewrap", "disk_mb": 4},
        model={"retries": 1},
    )
    [(outcome, _)] = await farm.play()
    assert (outcome.reward, outcome.component, outcome.blame.on) == (0, "sandbox", "agent"), outcome.blame
