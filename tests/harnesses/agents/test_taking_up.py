"""Real agents are cut off in a container, and go on in another from their recorded turns."""

import re

import pytest

from rollout_farm.testing.engine import Say
from rollout_farm.trace.prefix import Prefix
from tests.fixtures.agents import tool_call
from tests.fixtures.resuming import as_if_lost, take_up, tokens_of
from tests.harnesses.agents.chores import chore, only, soon

pytestmark = pytest.mark.heavy

DOCKER = {"id": "docker", "image": "debian:bookworm-slim"}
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
    """Gives `replies` in order from `turn` on, and is down from `dies_at` on."""

    def __init__(self, replies):
        self.replies, self.turn, self.dies_at = replies, 0, None

    def __call__(self, prompt):
        if self.turn == self.dies_at:
            return Say(status=500)
        reply, self.turn = self.replies[self.turn], self.turn + 1
        reply = reply(prompt) if callable(reply) else reply
        return f"<think>Seed {prompt.sampling.seed}.{reply if '</think>' in reply else f'</think>{reply}'}"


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
    look = agent.shell("echo F''rom $(date) $(ls -l up) on" + " >/dev/null" * (agent.id == "terminus-2"))
    idle = [agent.shell(f"echo {number} >>log") for number in range(6)]
    if agent.id == "codex":
        idle[0] = tool_call("exec_command", cmd="sleep 600", yield_time_ms=250)
    if agent.id == "claude-code":
        idle[:3] = filling(0.62, idle[0]), filling(0.82, idle[1]), "<summary>The server is up.</summary>"
    turns = [serve, agent.shell(soon("[ -e up ]")), ask("a"), *idle[:3], look, ask("b"), idle[3], ask("c"), idle[4]]
    if agent.id == "terminus-2":
        turns = [turn.replace('"duration": 1', '"duration": 0.1') for turn in turns]
    return [*turns[: 12 - len(agent.ending)], *agent.ending]


@only("codex", "claude-code", "kimi-code", "mini-swe-agent", "terminus-2")
async def test_cut_off_at_turn_8_of_12_it_ends_as_an_unbroken_play_does(agent, rig, base_image):
    model = Model(twelve_turns(agent))
    sections = {
        "model": {"context_window": WINDOW, "retries": 0},
        "sampling": {"max_tokens": WINDOW // 2},
        "tasksets": chore(
            spec={"workdir": "/srv"},
            prepare=PREPARE + BLANK_SCREEN * (agent.id == "terminus-2"),
            grade=soon("grep -q 3c served") + ' && [ "$(echo $(cat served))" = "1a 2b 3c" ]',
        ),
        "harnesses": [{"id": agent.id}],
        "runtime": DOCKER,
    }
    first = await rig(model, **sections)
    ((outcome, unbroken),) = await first.play()
    assert (outcome.error, outcome.reward, unbroken.num_turns) == (None, 1, 12), outcome.logs
    assert [call.kind for call in unbroken.calls].count("compaction") == (agent.id == "claude-code")

    model.turn, model.dies_at, run = 0, 8, await rig(model, **sections)
    lost, cut = await take_up(run, outcome, None)
    assert (lost.component, cut.num_turns) == ("engine", 8)

    model.dies_at = None
    run.engine.requests.clear()
    new, trace = await take_up(run, outcome, Prefix(cut, 8))
    assert (new.error, new.stop, new.reward) == (None, "done", 1), new.logs
    assert [call.replayed for call in trace.calls] == [1] * 8 + [0] * 4
    assert tokens_of(trace)[: len(cut.nodes)] == tokens_of(cut)
    assert [node.parent for node in trace.nodes] == [node.parent for node in unbroken.nodes]
    assert run.audit().problems == []

    asked, unbroken_asked = ([RANDOM.sub("", each.text) for each in rig.engine.requests] for rig in (run, first))
    assert asked == unbroken_asked[8:]
    for ours, theirs, node in zip(tokens_of(trace), tokens_of(unbroken), trace.nodes, strict=True):
        message = trace.messages[node.message]
        said = message.text + "".join(call.arguments for call in message.tool_calls)
        assert ours == theirs or RANDOM.search(said)


@only("codex", "claude-code", "kimi-code")
async def test_it_is_taken_up_inside_a_subagent_or_after_it(agent, rig, base_image):
    errand = "Errand: write the file."
    spawn = [tool_call("Agent", description="Write", prompt=errand, subagent_type="general-purpose")]
    if agent.id == "kimi-code":
        spawn = [tool_call("Agent", description="Write", prompt=errand, subagent_type="coder")]
    if agent.id == "codex":
        spawn = [tool_call("multi_agent_v1__spawn_agent", message=errand), "WAIT"]
    main = [*spawn, agent.shell("echo main >>log"), *agent.ending]
    helper = [agent.shell("echo one >>log"), agent.shell("echo two >>log"), "It is written, as the file log. " * 10]

    def script(prompt):
        reply = (main if "Do the chore." in prompt.text else helper)[prompt.text.count("<|im_start|>assistant") - 1]
        targets = re.findall(r'"agent_id":"([^"]+)"', prompt.text)
        return tool_call("multi_agent_v1__wait_agent", targets=targets) if reply == "WAIT" else reply

    grade = '[ "$(echo $(cat log))" = "one two main" ]'
    run = await rig(
        script, tasksets=chore(spec={"workdir": "/srv"}, grade=grade), harnesses=[{"id": agent.id}], runtime=DOCKER
    )
    ((outcome, whole),) = await run.play()
    assert (outcome.error, outcome.reward) == (None, 1)
    # Codex's notice that a subagent has ended races with its next call, so no prompt from then on is compared.
    for prefix in as_if_lost(whole, 2), (as_if_lost if agent.id == "codex" else Prefix)(whole, 5):
        run.engine.requests.clear()
        new, trace = await take_up(run, outcome, prefix)
        assert (new.error, new.reward, len(trace.leaves)) == (None, 1, 2), new.logs
        assert len(run.engine.requests) == whole.num_turns - prefix.turns
    assert run.audit().problems == []
