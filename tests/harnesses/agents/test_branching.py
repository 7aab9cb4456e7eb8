"""Real agents compact, start subagents, tidy replies and wait, and the trace stays trainable."""

import asyncio
import json
import re

import pytest

from rollout_farm.testing.engine import Say
from tests.fixtures.agents import in_turn, tool_call
from tests.harnesses.agents.chores import causes, chore, only, play

pytestmark = pytest.mark.heavy

DOCKER = {"id": "docker", "image": "debian:bookworm-slim"}
WINDOW = 100_000


def kinds(trace):
    return [call.kind for call in trace.calls]


def filling(share, reply):
    """`reply`, after enough reasoning to fill that share of the window."""
    return lambda prompt: f"<think>{'~' * (int(WINDOW * share) - len(prompt.ids))}</think>{reply}"


@only("codex", "claude-code")
async def test_it_compacts_as_the_real_window_fills(agent, rig, base_image):
    run = await rig(
        script=in_turn(
            filling(0.62, agent.shell("echo one >>log")),
            agent.shell("echo two >>log"),
            filling(0.82, agent.shell("echo three >>log")),
            "<summary>Three lines are written.</summary>",
            agent.shell("echo four >>log"),
            *agent.ending,
        ),
        model={"context_window": WINDOW},
        sampling={"max_tokens": WINDOW // 2},
        tasksets=chore(grade='[ "$(echo $(cat log))" = "one two three four" ]'),
        harnesses=[{"id": agent.id}],
        runtime=DOCKER,
    )
    _, trace = await play(run)
    assert kinds(trace) == ["main", "main", "main", "compaction", "main", "main"]
    assert causes(trace) == ["compaction", "compaction"]
    assert len(run.run.samples()) == 3
    assert "Three lines are written." in run.engine.requests[-1].text
    assert trace.last_reply == "All done."


@only("codex", "claude-code", "opencode")
async def test_a_subagent_is_a_labelled_branch(agent, rig, base_image):
    errand = "Errand: write the file."
    if agent.id == "codex":
        spawn = [
            tool_call("multi_agent_v1__spawn_agent", message=errand),
            lambda prompt: tool_call(
                "multi_agent_v1__wait_agent", targets=re.findall(r'"agent_id":"([^"]+)"', prompt.text)
            ),
        ]
    elif agent.id == "opencode":
        spawn = [tool_call("task", description="Write", prompt=errand, subagent_type="general")]
    else:
        spawn = [tool_call("Agent", description="Write", prompt=errand, subagent_type="general-purpose", model="haiku")]
    main = in_turn(*spawn, agent.shell("echo main >>log"), *agent.ending)
    helper = in_turn(agent.shell("echo helper $ANTHROPIC_BASE_URL $ANTHROPIC_API_KEY >>log"), "It is written.")
    run = await rig(
        script=lambda prompt: (main if "Do the chore." in prompt.text else helper)(prompt),
        tasksets=chore(grade='[ "$(echo $(cat log))" = "helper main" ]'),
        harnesses=[{"id": agent.id}],
        runtime=DOCKER,
    )
    _, trace = await play(run)
    assert sorted(kinds(trace)) == ["main"] * (len(spawn) + 2) + ["subagent"] * 2
    assert causes(trace) == ["subagent"]
    assert len(run.run.samples()) == 2
    assert trace.last_reply == "All done."


@only("kimi-code")
async def test_kimi_code_labels_nothing_and_its_subagent_and_summary_still_train(agent, rig):
    run = await rig(
        script=in_turn(
            tool_call("Agent", description="Write", prompt="Write the file.", subagent_type="coder"),
            agent.shell("echo helper >>log"),
            "It is written, as the file log. " * 10,
            filling(0.8, agent.shell("echo main >>log")),
            "A summary.",
            *agent.ending,
        ),
        model={"context_window": WINDOW},
        sampling={"max_tokens": WINDOW // 2},
        tasksets=chore(grade='[ "$(echo $(cat log))" = "helper main" ]'),
        harnesses=[{"id": agent.id}],
    )
    _, trace = await play(run)
    assert (trace.num_turns, len(trace.leaves), trace.last_reply) == (6, 3, "All done.")
    assert "A summary." in run.engine.requests[-1].text


@only("opencode", "openhands", "pi")
async def test_a_summary_is_labelled_and_is_not_taken_for_the_last_reply(agent, rig):
    """OpenHands counts tokens its own way, so it is told to summarise by the number of events."""
    after = ["All done.", "A summary."] if agent.id == "pi" else [agent.shell("echo two"), "A summary.", "All done."]
    config = {"condenser": {"max_size": 5, "keep_first": 1}} if agent.id == "openhands" else {}
    run = await rig(
        script=in_turn(filling(0.5, agent.shell("echo one")), filling(0.88, after[0]), *after[1:]),
        model={"context_window": WINDOW},
        sampling={"max_tokens": WINDOW // 2},
        tasksets=chore(),
        harnesses=[{"id": agent.id, "config": config}],
    )
    _, trace = await play(run)
    assert kinds(trace)[:3] == ["main", "main", "compaction"]
    assert (set(causes(trace)), trace.last_reply) == ({"compaction"}, "All done.")


@only("terminus-2")
async def test_the_summary_of_terminus_is_labelled(agent, rig):
    def chatty(prompt):
        return json.dumps(json.loads(agent.shell("true")) | {"analysis": "hello world " * 5000})

    run = await rig(
        script=in_turn(chatty, "A summary.", "Questions?", "Answers.", *agent.ending),
        model={"context_window": WINDOW},
        tasksets=chore(),
        harnesses=[{"id": agent.id, "config": {"proactive_summarization_threshold": WINDOW - 8000}}],
    )
    _, trace = await play(run)
    assert kinds(trace) == ["main", "compaction", "compaction", "compaction", "main", "main"]
    assert set(causes(trace)) == {"compaction"}


@only("claude-code")
async def test_replies_that_claude_code_tidies_stay_as_sampled_and_take_loss(agent, rig, base_image):
    replies = [
        tool_call("Write", content="one  \ntwo\n", file_path="/srv/a.txt"),
        tool_call("Edit", new_string="three  \n", old_string="two\n", file_path="/srv/a.txt"),
        agent.shell("cd /srv && cat a.txt"),
    ]
    run = await rig(
        script=in_turn(*replies, *agent.ending),
        tasksets=chore(spec={"workdir": "/srv"}, grade="grep three a.txt"),
        harnesses=[{"id": agent.id}],
        runtime=DOCKER,
    )
    _, trace = await play(run)
    assert len(trace.leaves) == 1
    assert all(reply in run.engine.requests[-1].text for reply in replies)


@only("codex", "claude-code")
async def test_an_engine_that_is_silent_for_longer_than_the_idle_limit_causes_no_retry(agent, rig, monkeypatch):
    monkeypatch.setattr("rollout_farm.proxy.server.HEARTBEAT_SECONDS", 0.2)
    run = await rig(
        script=in_turn(Say("At last.", delay=10)),
        tasksets=chore(),
        harnesses=[{"id": agent.id, "idle_timeout": 5}],
    )
    _, trace = await play(run)
    assert (len(run.engine.requests), kinds(trace), trace.last_reply) == (1, ["main"], "At last.")


@only("codex")
async def test_the_last_turn_is_in_the_trace_though_recording_is_slow_and_codex_leaves_at_once(agent, rig, monkeypatch):
    from rollout_farm.proxy.recording import Recording

    ask = Recording._ask

    async def slowly(*arguments):
        turn = await ask(*arguments)
        await asyncio.sleep(1)
        return turn

    monkeypatch.setattr(Recording, "_ask", slowly)
    monkeypatch.setattr("rollout_farm.proxy.server.HEARTBEAT_SECONDS", 0.2)
    run = await rig(
        script=in_turn("The answer."),
        tasksets=chore(),
        harnesses=[{"id": agent.id, "keep_commands": False}],
    )
    _, trace = await play(run)
    assert trace.last_reply == "The answer."


@only("codex")
async def test_codex_finds_the_patch_tool_that_its_prompt_promises(agent, rig, base_image):
    patch = "*** Begin Patch\n*** Add File: new.txt\n+patched\n*** End Patch"
    run = await rig(
        script=in_turn(agent.shell(f"true; apply_patch '{patch}'"), *agent.ending),
        tasksets=chore(grade="grep patched new.txt"),
        harnesses=[{"id": agent.id}],
        runtime=DOCKER,
    )
    await play(run)


@only("codex", "claude-code")
async def test_an_agent_at_its_turn_limit_is_stopped_and_scored(agent, rig):
    run = await rig(
        script=lambda prompt: agent.shell("echo again"),
        tasksets=chore(),
        harnesses=[{"id": agent.id}],
        limits={"max_turns": 3},
    )
    _, trace = await play(run, stop="max_turns")
    assert (trace.num_turns, len(trace.leaves)) == (3, 1)
