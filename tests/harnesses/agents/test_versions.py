"""An older release of an agent works, or is refused before anything starts."""

import re

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.agents.codex import Codex
from rollout_farm.harnesses.agents.install import is_installed
from rollout_farm.runtimes.subprocess import Subprocess
from tests.fixtures.agents import AGENTS, RealAgent, in_turn, tool_call
from tests.harnesses.agents.chores import chore, play
from tests.harnesses.agents.test_agents import BEAT, STILL_BEATS, harness
from tests.needs import need


def check(id, **keys):
    harness(id, **keys).check(Subprocess(), has_tools=False)


@pytest.mark.parametrize("id", AGENTS)
def test_a_release_before_the_lowest_is_refused_with_the_one_to_use(id):
    lowest = harness(id).lowest
    for version in (lowest, harness(id).version, "100.0.0"):
        check(id, version=version)
    for version in ("0.0.9", f"{lowest}-alpha.1"):
        with pytest.raises(ConfigError, match=f"version {version} is too old.* use {lowest} or later"):
            check(id, version=version)


def test_a_key_that_an_older_codex_cannot_honour_is_refused():
    check("codex", version="0.140.0", keep_commands=False)
    with pytest.raises(ConfigError, match="set keep_commands = false"):
        check("codex", version="0.140.0")
    with pytest.raises(ConfigError, match="disabled_tools needs version"):
        check("codex", version="0.116.0", disabled_tools=["multi_agent"])


@pytest.mark.heavy
async def test_the_lowest_codex_outlasts_its_subagent_and_keeps_its_server(rig, base_image):
    need(is_installed(Codex(version=Codex.lowest).folder), f"codex {Codex.lowest} (run .ci/install-agents)")
    agent = RealAgent("codex")
    main = in_turn(
        tool_call("spawn_agent", message="Errand: write the file."),
        lambda prompt: tool_call("wait_agent", ids=re.findall(r'"agent_id":"([^"]+)"', prompt.text)),
        tool_call("exec_command", cmd=BEAT, yield_time_ms=250),
        *agent.ending,
    )
    helper = in_turn(agent.shell("touch helped"), "It is written.")
    run = await rig(
        script=lambda prompt: (main if "Do the chore." in prompt.text else helper)(prompt),
        tasksets=chore(grade=f"[ -e helped ] && {STILL_BEATS}"),
        harnesses=[{"id": "codex", "version": Codex.lowest}],
        runtime={"id": "docker", "image": base_image},
    )
    _, trace = await play(run)
    assert (len(trace.leaves), trace.last_reply) == (2, "All done.")
