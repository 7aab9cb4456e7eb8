"""Real agents that have run a subagent go on in another container from their recorded turns."""

import re

import pytest

from rollout_farm.trace.prefix import Prefix
from tests.fixtures.agents import tool_call
from tests.fixtures.resuming import as_if_lost, take_up
from tests.harnesses.agents.chores import chore, only

pytestmark = pytest.mark.heavy

DOCKER = {"id": "docker", "image": "debian:bookworm-slim"}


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
    for prefix in as_if_lost(whole, 2), Prefix(whole, whole.num_turns - 1):
        run.engine.requests.clear()
        new, trace = await take_up(run, outcome, prefix)
        assert (new.error, new.reward, len(trace.leaves)) == (None, 1, 2), new.logs
        assert len(run.engine.requests) == whole.num_turns - prefix.turns
    assert run.audit().problems == []
