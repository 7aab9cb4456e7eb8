"""Rollouts lose their driver or their node in the middle of their work, and go on from their turns.

The commands, Ray, Docker and the agents are real. The model is scripted, and each kill comes while it holds a call.
"""

import asyncio
import re
import shutil
from collections import defaultdict
from contextlib import AsyncExitStack

import docker
import pytest

from rollout_farm import open_run
from rollout_farm.settings import cache_folder
from rollout_farm.store.audit import audit
from rollout_farm.testing.engine import Say, ScriptedEngine
from tests.fixtures import forks
from tests.fixtures.agents import installed, tool_call
from tests.fixtures.resuming import COUNTING_TASKS, SHELL_PROGRAM, tokens_of
from tests.harnesses.agents import chores
from tests.harnesses.agents.chores import soon

pytestmark = pytest.mark.heavy

WINDOW = 100_000
# The server counts in its memory, so only one that was started again and asked all again gives the right numbers.
PREPARE = """
mkfifo pipe
echo 'stty -echo 2>/dev/null; : >up; n=0; while read word; do n=$((n + 1)); echo $n$word >>served; done' >serve
"""
# Terminus 2 looks at its screen after a set time, so on a busy machine only a blank screen is the same twice.
BLANK_SCREEN = "echo 'stty -echo; PS1=' | tee -a ~/.bashrc ~/.bash_profile >/dev/null"
# Two unbroken plays differ in these too.
RANDOM = re.compile(
    r'(Chunk ID:|Wall time:?|session ID|session_id":) [\w.]+|<command_sessions>[^<]*|From .*? on|\d+-\d\d-\d\d'
)


class Model:
    """A prompt names its script, as in `[codex]`. Once a script has given `holds[name]` replies, its calls hang."""

    def __init__(self, scripts):
        self.scripts, self.holds, self.held, self.answered = scripts, {}, set(), defaultdict(list)
        self.over = asyncio.Event()

    async def __call__(self, prompt):
        name = next(name for name in self.scripts if f"[{name}]" in prompt.text)
        turn = len(self.answered[name])
        if self.holds.get(name) == turn:
            self.held.add(name)
            await self.over.wait()
            return Say(status=500)
        self.answered[name].append(prompt)
        script = self.scripts[name]
        reply = script if callable(script) else script[turn]
        reply = reply(prompt) if callable(reply) else reply
        return f"<think>Seed {prompt.sampling.seed}.{reply if '</think>' in reply else f'</think>{reply}'}"


class Farm:
    """A run on the node "a" with one attempt for each rollout, so an interruption must not use one up."""

    def __init__(self, cluster, run, model):
        self.cluster, self.run, self.model = cluster, run, model

    async def interrupt(self, death, holds, start):
        """`start` starts the command, and starts it again after its own death. Gives what was durable, by harness."""
        run, model, cluster = self.run, self.model, self.cluster
        model.holds, model.held = holds, set()
        start()
        await asyncio.to_thread(run.until, lambda: len(model.held) == len(holds), "the calls to hold")
        durable = {who.harness: trace for who, trace in open_run(run.output).running()}
        if death == "node":
            await asyncio.to_thread(cluster.kill_node, "a")
        else:
            run.driver.kill() if death == "driver" else run.driver.terminate()
            await asyncio.to_thread(run.driver.wait, 240)
        model.holds = {}
        if death == "node":
            await asyncio.to_thread(cluster.replace_node, "a")
        else:
            start()
        return durable

    async def finish(self, output=None):
        """The stored run, in which every call is counted once and nothing began afresh."""
        await asyncio.to_thread(self.run.wait)
        stored = open_run(output or self.run.output)
        assert stored.summary["started_afresh"] == {}, [each.logs.get("replay") for each in stored.outcomes(logs=True)]
        assert stored.summary["spent"]["calls"] == sum(map(len, self.model.answered.values()))
        assert audit(stored).problems == [] and stored.folder.list("turns") == []
        return stored


@pytest.fixture
async def farm(cluster, on_cluster, model_folder):
    if not (agents := cluster.home / ".cache/rollout-farm/agents").is_symlink():
        shutil.rmtree(agents, ignore_errors=True)
        agents.parent.mkdir(parents=True, exist_ok=True)
        agents.symlink_to(cache_folder("agents"))

    async def make(scripts, **sections):
        engine = await stack.enter_async_context(ScriptedEngine(model_folder, model := Model(scripts)))
        stack.callback(model.over.set)
        run = on_cluster(
            0,
            model={"name": str(model_folder), "engine": "vllm", "base_url": engine.url, "context_window": WINDOW},
            run={"group_size": 1, "attempts": 1, "concurrency": 16},
            shards={"ranks": 1, "min_group_size": 1},
            workers={"labels": {"rack": "a"}},
            **sections,
        )
        return Farm(cluster, run, model)

    async with AsyncExitStack() as stack:
        yield make


def in_containers(docker_host, image, keys):
    """The sections that give each agent a chore of its own, with these keys."""
    tasksets = [
        {"id": f"{chores.__file__}:Chore", "name": id, "prompt": f"Do the chore [{id}].", "spec": {"workdir": "/srv"}}
        | {"run": {"harnesses": [id]}, **own}
        for id, own in keys.items()
    ]
    return {
        "tasksets": tasksets,
        "harnesses": [{"id": id} for id in keys],
        "runtime": {"id": "docker", "host": docker_host, "image": image},
        "sampling": {"max_tokens": WINDOW // 2},
    }


def filling(share, reply):
    return lambda prompt: f"{'~' * (int(WINDOW * share) - len(prompt.ids))}</think>{reply}"


def twelve_turns(agent):
    def ask(word):
        if agent.id != "codex":
            return agent.shell(f"echo {word} >pipe")
        return lambda prompt: tool_call(
            "write_stdin", session_id=int(re.search(r"session ID (\d+)", prompt.text)[1]), chars=f"{word}\n"
        )

    serve = agent.shell("(nohup sh serve <>pipe >/dev/null 2>&1 &)")
    if agent.id == "codex":
        serve = tool_call("exec_command", cmd="sh serve", tty=True, yield_time_ms=250)
    if agent.id == "qwen-code":
        serve = tool_call("run_shell_command", command="sh serve <>pipe", is_background=True)
    look = agent.shell("echo F''rom $(date) $(ls -l up) on" + " >/dev/null" * (agent.id == "terminus-2"))
    idle = [agent.shell(f"echo {number} >>log") for number in range(6)]
    if agent.id == "codex":
        idle[0] = tool_call("exec_command", cmd="sleep 600", yield_time_ms=250)
    if agent.id == "claude-code":
        idle[:3] = filling(0.62, idle[0]), filling(0.82, idle[1]), "<summary>[claude-code] The server is up.</summary>"
    turns = [serve, agent.shell(soon("[ -e up ]")), ask("a"), *idle[:3], look, ask("b"), idle[3], ask("c"), idle[4]]
    if agent.id == "terminus-2":
        turns = [turn.replace('"duration": 1', '"duration": 0.1') for turn in turns]
    return [*turns[: 12 - len(agent.ending)], *agent.ending]


async def test_killed_at_turn_8_of_12_agents_end_as_unbroken_plays_do(farm, rig, docker_host, base_image):
    compared = ["codex", "claude-code", "kimi-code", "mini-swe-agent", "terminus-2"]
    others = ["opencode", "qwen-code", "openhands", "pi"]
    scripts = {id: twelve_turns(installed(id)) for id in compared + others}
    grade = soon("grep -q 3c served") + ' && [ "$(echo $(cat served))" = "1a 2b 3c" ]'
    keys = {id: {"prepare": PREPARE + BLANK_SCREEN * (id == "terminus-2"), "grade": grade} for id in scripts}
    farm = await farm(scripts, **in_containers(docker_host, base_image, keys))
    durable = await farm.interrupt("driver", dict.fromkeys(scripts, 8), farm.run.start)
    sections = in_containers(docker_host, base_image, {id: keys[id] for id in compared})
    unbroken = await rig(model := Model(scripts), model={"context_window": WINDOW}, **sections)
    stored, wholes = await asyncio.gather(farm.finish(), unbroken.play())
    with docker.APIClient(docker_host, "auto") as client:
        assert client.containers(all=True) == []

    traces = {}
    for outcome, trace in stored.rollouts():
        id = outcome.identity.harness
        traces[id], asked = trace, farm.model.answered[id]
        assert (outcome.error, outcome.stop, outcome.reward) == (None, "done", 1), outcome
        assert [call.replayed for call in trace.calls] == [1] * 8 + [0] * 4
        assert [call.kind for call in trace.calls].count("compaction") == (id == "claude-code")
        assert durable[id].num_turns == 8
        assert [node.tokens for node in durable[id].nodes] == [
            node.tokens for node in trace.nodes[: len(durable[id].nodes)]
        ]
        for call, prompt in zip(trace.calls, asked, strict=True):
            ids = [token for at in trace.path(call.node) for token in trace.nodes[at].tokens.ids]
            assert ids[: call.usage.input_tokens] == prompt.ids
    assert traces.keys() == scripts.keys() and stored.summary["resumed"] == len(scripts)

    assert len(wholes) == len(compared)
    for outcome, whole in wholes:
        trace = traces[id := outcome.identity.harness]
        ours, theirs = ([RANDOM.sub("", prompt.text) for prompt in each.answered[id]] for each in (farm.model, model))
        assert ours == theirs
        assert [node.parent for node in trace.nodes] == [node.parent for node in whole.nodes]
        for ours, theirs, node in zip(tokens_of(trace), tokens_of(whole), trace.nodes, strict=True):
            message = trace.messages[node.message]
            assert ours == theirs or RANDOM.search(message.text + "".join(c.arguments for c in message.tool_calls))


async def test_tools_with_state_a_command_and_a_branch_outlive_their_node_and_a_fork_sigterm(farm):
    scripts = {
        "tools": [tool_call("add")] * 4 + ["Done."],
        "command": ["$ echo a >>log; date", "$ echo b >>log; pwd", "$ echo c >>log", "Done."],
        "tree": lambda prompt: forks.agent(prompt, lambda: False),
    }
    command = ["python3", "-c", SHELL_PROGRAM.replace("Count.", "[command]")]
    farm = await farm(
        scripts,
        harnesses=[{"id": "chat"}, {"id": "bash"}, {"id": "command", "command": command}],
        tasksets=[
            {"id": "counting.py:Count", "prompt": "[tools]", "run": {"harnesses": ["chat"]}},
            {"id": f"{chores.__file__}:Chore", "grade": '[ "$(echo $(cat log))" = "a b c" ]'}
            | {"spec": {}, "run": {"harnesses": ["command"]}},
            {"id": "tidy.py:Tidy", "prompt": "[tree]"}
            | {"run": {"harnesses": ["bash"], "group_size": 2, "tree": {"turns": [2]}}},
        ],
    )
    run = farm.run
    (run.folder / "counting.py").write_text(COUNTING_TASKS)
    (run.folder / "tidy.py").write_text(forks.TASKS)
    await farm.interrupt("node", {"tools": 3, "command": 2, "tree": forks.TURNS + 2}, run.start)
    stored = await farm.finish()
    found = {(each.identity.harness, each.identity.parent_turn): (each, trace) for each, trace in stored.rollouts()}
    assert {key: (each.reward, [call.replayed for call in trace.calls]) for key, (each, trace) in found.items()} == {
        ("chat", None): (4, [1, 1, 1, 0, 0]),
        ("command", None): (1, [1, 1, 0, 0]),
        ("bash", None): (1, [0] * 6),
        ("bash", 2): (1, [2, 2, 1, 1, 0, 0]),
    }
    branch, trace = found["bash", 2]
    assert [trace.nodes[at].excluded for at in trace.turn_nodes] == ["replayed"] * 2 + [None] * 4

    farm.model.answered.clear()
    forked = f"{run.output}-forked"
    arguments = ("fork", run.output, branch.identity.trace_id, "--turn", "3", "--count", "1", "--output", forked)
    await farm.interrupt("SIGTERM", {"tree": 1}, lambda: run.spawn("rollout-farm", *arguments))
    ((ending, trace),) = (await farm.finish(forked)).rollouts()
    assert (ending.reward, ending.identity.parent, len(farm.model.answered["tree"])) == (1, branch.identity.trace_id, 3)
    assert [trace.nodes[at].excluded for at in trace.turn_nodes] == ["replayed"] * 3 + [None] * 3
