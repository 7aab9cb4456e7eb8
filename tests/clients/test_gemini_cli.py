"""Gemini CLI, run as the manual says."""

import re
import shutil
import tomllib

import pytest

from tests.fixtures.agents import in_turn, tool_call
from tests.harnesses.agents.chores import ChoreWithTool, causes, chore, play, tool_names
from tests.needs import TOOLS, need

pytestmark = pytest.mark.heavy


async def test_it_uses_its_shell_and_the_tasksets_tools_in_one_branch(rig, tmp_path, pytestconfig):
    need((TOOLS / "clients-npm/installed").exists(), "Gemini CLI (run .ci/install-clients)")
    manual = (pytestconfig.rootpath / "docs/harnesses.md").read_text().partition("## Gemini CLI")[2]
    (harness,) = tomllib.loads(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])["harnesses"]
    folder = shutil.copytree(pytestconfig.rootpath / "examples/gemini-cli", tmp_path / harness["path"])
    installed = [TOOLS / "node", TOOLS / "clients-npm/node_modules"]
    for part in installed:
        (folder / part.name).symlink_to(part)

    calls = tool_call("run_shell_command", command="echo hello >hello.txt") + tool_call("list_directory", dir_path=".")
    replies = [f"Both at once.{calls}", tool_call("mcp_task_look_up", word="plum"), "All done."]
    run = await rig(
        script=in_turn(*(f"<think>Step {n}.</think>{reply}" for n, reply in enumerate(replies))),
        tasksets=chore(
            ChoreWithTool,
            system_prompt="Be thorough.",
            spec={"mounts": [*map(str, installed)]},
            grade="grep -x hello hello.txt",
        ),
        harnesses=[harness],
        runtime={},
    )
    _, trace = await play(run)
    assert (len(trace.leaves), causes(trace)) == (1, [])
    assert [(call.dialect, call.kind) for call in trace.calls] == [("gemini", "main")] * 3
    last = run.engine.requests[-1].text
    assert all(text in last for text in ("Be thorough.", "Do the chore.", "Step 0.", "plum is number 4711"))
    assert "google_web_search" not in tool_names(trace)
