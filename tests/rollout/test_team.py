"""Several agents in one attempt: a trace and a reward for each, and one fate for all."""

import json
import re
import textwrap
from pathlib import Path

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.testing.engine import Say, ScriptedEngine
from tests.conversations import call

EXAMPLES = Path(__file__).parents[2] / "examples"
TABLE = [{"id": "table", "path": "tasks.jsonl"}]


@pytest.fixture(autouse=True)
def tasks(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Book my trip.", "answer": "Oslo", "user": "I go to Oslo."}')


@pytest.fixture
def program(tmp_path):
    def write(body, fields=""):
        source = f"import rollout_farm as rf\nclass Mine(rf.Program):\n    one: rf.Agent = rf.Agent()\n    {fields}\n"
        source += "    async def run(self, team):\n" + textwrap.indent(textwrap.dedent(body), " " * 8)
        (tmp_path / "mine.py").write_text(source)
        return {"id": "mine.py:Mine"}

    return write


def rows(farm):
    return {outcome.identity.agent: (outcome, trace) for outcome, trace in farm.run.rollouts()}


async def test_self_play_gives_each_player_one_branch_and_compares_like_roles(rig):
    def script(prompt):
        stones = int(re.findall(r"There are (\d+)", prompt.text)[-1])
        return "pass" if prompt.sampling.seed % 4 == 0 else str(stones % 4 or 1)

    tasksets = [{"id": f"{EXAMPLES}/self_play.py:Piles", "limit": 2}]
    farm = await rig(script, tasksets=tasksets, program={"id": f"{EXAMPLES}/self_play.py:Nim"}, run={"group_size": 8})
    played = await farm.play()
    assert {(lead.identity.agent, lead.reward + lead.others[0].reward) for lead, _ in played} == {("first", 1)}
    assert max(trace.num_turns for _, trace in played) > 1
    assert all(len(trace.leaves) == 1 for _, trace in played)

    outcomes = list(farm.run.outcomes())
    samples = farm.run.samples(columns=["group_id", "agent", "reward", "advantage"]).to_pylist()
    assert {sample["agent"] for sample in samples} == {"first", "second"}
    assert any(sample["advantage"] for sample in samples)
    for sample in samples:
        peers = [o.reward for o in outcomes if (o.identity.group_id, o.identity.agent) == (*sample.values(),)[:2]]
        assert sample["advantage"] == pytest.approx(sample["reward"] - sum(peers) / 8)
    assert farm.audit().ok


async def test_best_of_n_is_led_by_its_best_try_and_trains_them_all(rig):
    replies = iter(["Rome", "Rome", "Oslo", "Rome"])
    farm = await rig(lambda _: next(replies), tasksets=TABLE, program={"id": "best-of-n"})
    [(lead, trace)] = await farm.play()
    assert (lead.reward, trace.last_reply, [other.reward for other in lead.others]) == (1, "Oslo", [0, 0, 0])
    assert sorted(farm.run.samples()["advantage"].to_pylist()) == [-0.25, -0.25, -0.25, 0.75]
    assert len({trace.calls[0].sampling.seed for _, trace in farm.run.rollouts()}) == 4
    assert farm.audit().ok


async def test_a_simulated_user_of_another_model_tells_what_only_it_knows(rig, model_folder):
    def solver(prompt):
        return "Oslo" if "to Oslo" in prompt.text else "Where to?"

    def user(prompt):
        return "Thanks. [DONE]" if prompt.text.count("Oslo") > 1 else re.search(r"I go to \w+", prompt.text)[0]

    async with ScriptedEngine(model_folder, user) as engine:
        models = {"person": {"name": str(model_folder), "engine": "vllm", "base_url": engine.url}}
        program = {"id": "simulated-user", "user": {"model": "person"}}
        farm = await rig(solver, tasksets=TABLE, models=models, program=program)
        [(lead, trace)] = await farm.play()
    assert [message.text for message in trace.conversation] == ["Book my trip.", "Where to?", "I go to Oslo", "Oslo"]
    assert (lead.reward, len(trace.leaves)) == (1, 1)
    person, heard = rows(farm)["user"]
    assert (person.status, person.trainable, heard.num_turns, len(heard.leaves)) == ("unscored", False, 2, 1)
    assert farm.run.samples()["agent"].to_pylist() == ["solver"]
    assert farm.audit().ok


async def test_a_user_who_never_leaves_is_cut_off(rig):
    farm = await rig(lambda _: "More.", tasksets=TABLE, program={"id": "simulated-user", "max_replies": 2})
    [(lead, trace)] = await farm.play()
    assert (lead.reward, trace.num_turns) == (0, 3)


def inspecting(verdict):
    def script(prompt):
        judging, ran = "You grade" in prompt.text, "<tool_response>" in prompt.text
        if not ran:
            return call("bash", command="cat ticket" if judging else "echo seat-$((6*7)) > ticket")
        return verdict("seat-42" in prompt.text) if judging else "Oslo\nSCORE: 1"

    return script


async def test_an_agent_judge_inspects_the_sandbox_of_the_solver(rig):
    script = inspecting(lambda found: f"SCORE: 3 was my guess.\n**Score: {8 * found}/10**")
    farm = await rig(script, tasksets=TABLE, harnesses=[{"id": "bash"}], program={"id": "agent-judge", "weight": 0.5})
    await farm.play()
    solver, _ = rows(farm)["solver"]
    assert (solver.rewards["agent-judge"], solver.reward, solver.verdicts[0].value) == (0.8, 0.4, 0.8)
    assert farm.run.samples()["agent"].to_pylist() == ["solver"]
    assert farm.audit().ok


async def test_an_agent_judge_without_a_score_is_reminded_and_then_a_failure(rig):
    script = inspecting(lambda _: "It is fine.")
    farm = await rig(script, tasksets=TABLE, harnesses=[{"id": "bash"}], program={"id": "agent-judge"})
    await farm.play()
    assert {(o.component, o.reward) for o in farm.run.outcomes() if o.lead} == {("judge", None)}
    assert rows(farm)["judge"][1].num_turns == 4


async def test_agents_have_their_own_sandboxes_unless_they_share(rig, program):
    body = """
        host = await team.join("host", self.one, rf.SandboxSpec())
        await host.sandbox.exec("touch mark")
        for name, sandbox in (("guest", host), ("stranger", rf.SandboxSpec())):
            player = await team.join(name, self.one, sandbox)
            player.reward("sees", (await player.sandbox.exec("ls mark")).exit_code == 0)
    """
    farm = await rig(lambda _: "", tasksets=TABLE, program=program(body))
    await farm.play()
    assert {name: row.reward for name, (row, _) in rows(farm).items()} == {"host": None, "guest": 1, "stranger": 0}


async def test_one_agents_engine_fault_fails_them_all_and_leaves_no_trace_open(rig, program):
    body = """
        a, b = await team.solver("a", self.one), await team.join("b", self.one)
        a.reward("early", 1)
        await team.at_once(a.solve(), b.say("Break."))
    """
    script = lambda prompt: Say("down", 500) if "Break" in prompt.text else Say("Oslo", delay=60)  # noqa: E731
    farm = await rig(script, tasksets=TABLE, program=program(body), model={"retries": 0})
    await farm.play()
    assert [(o.component, o.reward, o.stop) for o in farm.run.outcomes()] == [("engine", None, "failed")] * 2
    assert farm.audit().ok


@pytest.mark.parametrize(
    ("body", "cause", "retry"),
    [
        ("1 / 0", "ZeroDivisionError", True),
        ("pass", "started no agent", False),
        ("await team.join('a', self.one); await team.join('a', self.one)", "two agents are called 'a'", False),
        ("await (await team.join('a', self.one)).solve()", "no task to solve", False),
        ("(await team.join('a', self.one)).reward('x', float('nan'))", "is nan", True),
    ],
)
async def test_a_mistake_in_a_program_is_a_failure_that_names_it(rig, program, body, cause, retry):
    [(lead, _)] = await (await rig(lambda _: "", tasksets=TABLE, program=program(body))).play()
    assert (lead.status, lead.component, lead.retry) == ("failed", "program", retry)
    assert cause in lead.error


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("first", "meanwhile"),
    [
        ("pass", "bidder.score()"),
        ("pass", "team.solver('late', self.one)"),
        ("await team.join('idle', self.one)", "asyncio.sleep(0)"),
    ],
    ids=["while it is sealed", "while another is set up", "before the lead has acted"],
)
async def test_a_reply_that_breaks_the_program_gets_the_floor(rig, program, tmp_path, first, meanwhile):
    (tmp_path / "slow.py").write_text(
        "import asyncio, rollout_farm as rf\n"
        "class Slow(rf.Taskset):\n"
        "    def tasks(self): return [rf.Task(id='1', prompt='')]\n"
        "    async def setup(self, attempt): await asyncio.sleep(0.1)\n"
    )
    body = f"""
        import asyncio
        async def read(reply):
            for _ in range(3):
                await asyncio.sleep(0)
            bidder.reward("bid", int(reply))
        {first}
        bidder = await team.join("bidder", self.one)
        reply = await bidder.say("Bid.")
        await team.at_once({meanwhile}, read(reply))
    """
    bids = iter(["much", "9"])
    tasksets = [{"id": "slow.py:Slow"}]
    farm = await rig(lambda _: next(bids), tasksets=tasksets, program=program(body), run={"group_size": 2})
    await farm.play()
    bidders = [each for each in farm.run.outcomes() if each.identity.agent == "bidder"]
    assert {(each.reward, each.floored) for each in bidders} == {(0, True), (9, False)}
    assert farm.run.samples().num_rows == 2
    assert farm.audit().ok


async def test_an_agent_past_its_limit_says_nothing_and_is_still_scored(rig, program):
    body = """
        a = await team.join("a", self.one)
        said = [await a.say(text) for text in "xyz"]
        a.reward("as_expected", said == ["Hi", "", ""] and a.stop == "max_turns")
    """
    farm = await rig(lambda _: "Hi", tasksets=TABLE, program=program(body), limits={"max_turns": 1})
    [(lead, _)] = await farm.play()
    assert (lead.reward, lead.stop) == (1, "max_turns")


async def test_a_harness_without_history_is_retold_the_conversation(rig, program, tmp_path):
    source = "from rollout_farm.harnesses.chat import Chat\nclass Plain(Chat):\n    takes_history = False\n"
    (tmp_path / "plain.py").write_text(source)
    section = program("a = await team.join('a', self.one); await a.say('x'); await a.say('y')")
    farm = await rig(lambda _: "Hi", tasksets=TABLE, program=section | {"one": {"harness": "plain.py:Plain"}})
    [(_, trace)] = await farm.play()
    told = json.loads(trace.conversation[0].text.partition("\n")[2])
    assert [message["text"] for message in told] == ["x", "Hi", "y"]


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"user": {"model": "nobody"}}, r"program.user.model is 'nobody', but there is no \[models.nobody\]"),
        ({"solver": {"model": "m", "trainable": True}}, r"only \[model\] is trained"),
        ({"solver": {"harness": "nope"}}, "'nope' is not among the installed harnesses"),
    ],
)
def test_a_bad_agent_is_refused_by_name(tmp_path, section, cause):
    with pytest.raises(ConfigError, match=cause):
        Config.load(Source({"run": {"output": "out"}, "program": {"id": "simulated-user"} | section}, tmp_path))
