"""What holds for all the agents. The programs, the containers and the proxy are real; the model is a script."""

import re
import sys
from pathlib import Path

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.plugins import load_plugin
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.runtimes.subprocess import Subprocess
from tests.fixtures.agents import in_turn, tool_call
from tests.harnesses.agents.chores import ChoreWithTool, causes, chore, only, play, soon, tool_names

heavy = pytest.mark.heavy

AWKWARD = "/compact --help \"a\" 'b' $(touch spliced) `id` ${cwd} {{ task }} {0} %s \\n @/etc/passwd <|im_end|> é\n"
LONG_PROMPT = "-" + AWKWARD + "hello world\n" * 12_000 + "The end."
BARE_IMAGE = """
FROM debian:bookworm-slim
RUN rm -rf /usr/bin/python* /usr/lib/python* /usr/bin/tmux && useradd -m worker && install -d -o worker /srv/job
ENV PATH=/opt/image/bin:/usr/bin:/bin PYTHONPATH=/srv/job PYTHONHOME=/nowhere
USER worker
WORKDIR /srv/job
ENTRYPOINT ["false"]
"""
BEAT = "sh -c 'while :; do touch beat; echo beat; sleep 0.1; done'"
STILL_BEATS = f"rm -f beat && {soon('[ -e beat ]')}"


def harness(id, **keys):
    return load_plugin("harnesses", id, Path.cwd()).parse({"id": id, **keys}, Path.cwd())


def write_skill(folder, name):
    (folder / name).mkdir(parents=True)
    (folder / name / "SKILL.md").write_text(f"---\nname: {name}\ndescription: A skill.\n---\nBe careful.\n")
    return folder


@heavy
async def test_it_solves_a_harbor_task_in_one_branch(agent, rig, base_image, tmp_path):
    check = soon("grep -sx hello /app/hello.txt")
    files = {
        "task.toml": 'version = "1.0"\n',
        "instruction.md": "Write the word hello to /app/hello.txt.",
        "environment/Dockerfile": f"FROM {base_image}\nWORKDIR /app\n",
        "tests/test.sh": f"#!/bin/sh\n{check}\necho $((! $?)) >/logs/verifier/reward.txt\n",
    }
    for name, text in files.items():
        (tmp_path / "hello" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "hello" / name).write_text(text)
    replies = [agent.shell("ls -a"), agent.shell("echo hello >hello.txt"), agent.shell("cat hello.txt"), *agent.ending]
    run = await rig(
        script=in_turn(*(f"<think>Step {n}.</think>{reply}" for n, reply in enumerate(replies))),
        tasksets=[{"id": "harbor", "path": "hello"}],
        harnesses=[{"id": agent.id}],
        runtime={"id": "docker"},
    )
    _, trace = await play(run)
    assert (len(trace.leaves), causes(trace)) == (1, [])
    assert [call.kind for call in trace.calls] == ["main"] * len(replies)


@heavy
async def test_it_works_in_a_bare_image_and_keeps_itself_out_of_the_shell(agent, rig, base_image, tmp_path):
    """No Python, Node or tmux, a user who is not root, and a prompt that is too long and too odd for a command line."""
    (tmp_path / "image").mkdir()
    (tmp_path / "image/Dockerfile").write_text(BARE_IMAGE)
    # Codex ends a command's process group with the command, and keeps a server as a command that is still running.
    serve = {
        "codex": tool_call("exec_command", cmd=BEAT, yield_time_ms=250),
        "qwen-code": tool_call("run_shell_command", command=BEAT, is_background=True),  # It refuses a last "&".
    }.get(agent.id, agent.shell(f"nohup {BEAT} >/dev/null 2>&1 &"))
    run = await rig(
        script=in_turn(agent.shell("(env; id -un; command -v python3 node) >seen"), serve, *agent.ending),
        tasksets=chore(
            prompt=LONG_PROMPT,
            system_prompt=AWKWARD + "Obey.",
            spec={"build": str(tmp_path / "image")},
            prepare="echo 'raise SystemExit(7)' >json.py",
            options={"env": {"FROM_TASK": "a b"}},
            grade=f"{STILL_BEATS} && cat seen && [ ! -e spliced ]",
        ),
        harnesses=[{"id": agent.id}],
        runtime={"id": "docker"},
    )
    outcome, trace = await play(run)
    assert any(LONG_PROMPT in message.text for message in trace.messages if message.role == "user")
    assert any(AWKWARD + "Obey." in message.text for message in trace.messages)
    assert not any("root:x:0" in message.text for message in trace.messages)

    seen = outcome.logs["grade"]
    assert seen.endswith("\nworker\n") and "FROM_TASK=a b\n" in seen
    assert trace.id not in seen
    assert not re.search(r"API_KEY|BASE_URL|LITELLM|MSWEA|XDG_C|XDG_DATA|BASH_ENV|VIRTUAL_ENV", seen)
    if agent.id != "terminus-2":  # Its shell is a login shell, for which Debian sets PATH afresh.
        path = re.search(r"^PATH=(.*)", seen, re.MULTILINE)[1].split(":")
        # Codex, Claude Code and Pi each put tools of their own in front.
        others = [entry for entry in path if not re.search(r"codex|rm-guard|\.agent-1/bin", entry)]
        assert others[:2] == ["/opt/image/bin", "/usr/bin"]


@heavy
async def test_without_a_container_it_uses_the_tasksets_tools_and_skills(agent, rig, tmp_path):
    if agent.id in ("mini-swe-agent", "terminus-2"):

        def look_up(prompt):
            bridge = re.search(r"`(sh \S+) list`", prompt.text)[1]
            return agent.shell(f"""{bridge} list && {bridge} call task look_up '{{"word": "plum"}}'""")
    else:
        look_up = tool_call(agent.mcp_tool("task", "look_up"), word="plum")

    def script(prompt):
        if len(run.engine.requests) == 1:
            return look_up(prompt) if callable(look_up) else look_up
        return agent.ending[0] if "plum is number 4711" in prompt.text else agent.shell("")

    has_skills, skills = agent.id != "mini-swe-agent", str(write_skill(tmp_path / "a", "knots"))
    run = await rig(
        script=script,
        tasksets=chore(ChoreWithTool, spec={"mounts": [skills]}, options={"skills": skills} if has_skills else {}),
        harnesses=[{"id": agent.id, "skills": [str(write_skill(tmp_path / "b", "sails"))] if has_skills else []}],
        limits={"max_turns": 60},
        runtime={},
    )
    _, trace = await play(run)
    assert len(trace.leaves) == 1
    assert "Find a word in the secret list." in run.engine.requests[-1].text
    assert [skill in run.engine.requests[0].text for skill in ("knots", "sails")] == [has_skills] * 2


ECHO_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("echo")
@server.tool()
def shout(text: str) -> str:
    return text.upper()
server.run()
"""


@heavy
@only("codex", "claude-code", "kimi-code", "opencode", "qwen-code", "openhands", "pi")
async def test_it_starts_the_tasks_own_mcp_server_and_leaves_out_disabled_tools(agent, rig):
    disabled = {
        "codex": {"view_image": "view_image", "goals": "goals__get_goal", "multi_agent": "multi_agent_v1__spawn_agent"},
        "claude-code": {"Agent": "Agent", "WebFetch": "WebFetch"},
        "kimi-code": {"Agent": "Agent", "FetchURL": "FetchURL"},
        "opencode": {"task": "task", "webfetch": "webfetch"},
        "qwen-code": {"agent": "agent", "web_fetch": "web_fetch"},
        "openhands": {"think": "think", "task_tracker": "task_tracker"},
        "pi": {"edit": "edit", "write": "write"},
    }[agent.id]
    server = {"name": "echo", "transport": "stdio", "command": sys.executable, "args": ["-c", ECHO_SERVER]}
    run = await rig(
        script=in_turn(tool_call(agent.mcp_tool("echo", "shout"), text="ahoy"), *agent.ending),
        tasksets=chore(servers=[server], system_prompt="Only this."),
        harnesses=[{"id": agent.id, "disabled_tools": list(disabled), "system_prompt_mode": "replace"}],
    )
    _, trace = await play(run)
    assert any("AHOY" in message.text for message in trace.messages if message.role == "tool")
    assert agent.mcp_tool("echo", "shout") in tool_names(trace) and not tool_names(trace) & set(disabled.values())
    assert "Only this." in trace.messages[0].text and len(trace.messages[0].text) < 5000


@heavy
@only("opencode", "qwen-code")
async def test_it_passes_the_probe_and_searches_with_a_ripgrep_that_the_image_lacks(agent, rig, docker_runtime):
    chosen = harness(agent.id)
    spec = docker_runtime.resolve(SandboxSpec(mounts=await chosen.install()))
    async with docker_runtime.open(spec, Owner("test", "test")) as sandbox:
        await chosen.probe(sandbox)
    run = await rig(
        script=in_turn(tool_call("grep" if agent.id == "opencode" else "grep_search", pattern="plum"), *agent.ending),
        tasksets=chore(spec={"image": spec.image, "workdir": "/srv"}, prepare="rm -f /usr/bin/rg; echo plum pie >a"),
        harnesses=[{"id": agent.id}],
        runtime={"id": "docker"},
    )
    outcome, trace = await play(run)
    assert any("plum pie" in message.text for message in trace.messages if message.role == "tool")
    assert "Ripgrep not available" not in outcome.logs["harness"]


@heavy
@only("codex")
async def test_the_log_of_an_agent_that_gave_up_ends_with_its_reason(agent, rig):
    run = await rig(
        script=lambda prompt: "word " * 50, tasksets=chore(), harnesses=[{"id": agent.id}], sampling={"max_tokens": 5}
    )
    ((outcome, _),) = await run.play()
    first, *_, last = outcome.logs["harness"].splitlines()
    assert (outcome.stop, first) == ("crashed", "codex exited with status 1")
    assert "max_output_tokens" in last and not last.startswith("{")


@heavy
@only("codex", "kimi-code")
async def test_an_image_that_cannot_run_it_is_named_before_any_rollout(agent, docker_runtime, tiny_image):
    """Codex is one static program, so a bare busybox will do for it."""
    chosen = harness(agent.id)
    spec = docker_runtime.resolve(SandboxSpec(image=tiny_image, mounts=await chosen.install()))
    async with docker_runtime.open(spec, Owner("test", "test")) as sandbox:
        if agent.id == "codex":
            assert await chosen.probe(sandbox) is None
            assert (await sandbox.exec(["touch", f"{chosen.folder}/x"])).exit_code != 0
            return
        with pytest.raises(ConfigError, match=r"'kimi-code' cannot run in this image: .*node exited with status 12"):
            await chosen.probe(sandbox)
        await sandbox.write_file("/lib/ld-musl-x86_64.so.1", "")
        with pytest.raises(ConfigError, match="the image has musl"):
            await chosen.probe(sandbox)


@heavy
@only("claude-code")
async def test_a_program_that_the_image_lacks_is_named(agent, docker_runtime):
    chosen = harness(agent.id)
    spec = docker_runtime.resolve(SandboxSpec(mounts=await chosen.install()))
    async with docker_runtime.open(spec, Owner("test", "test")) as sandbox:
        await chosen.probe(sandbox)
        await sandbox.exec("rm /bin/bash")
        with pytest.raises(ConfigError, match="it needs bash"):
            await chosen.probe(sandbox)


@heavy
async def test_terminus_needs_tmux_in_the_image_or_beside_itself(docker_runtime, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").write_text("#!/bin/sh\n")
    (tmp_path / "bin/python3").chmod(0o755)
    chosen = harness("terminus-2", path=str(tmp_path))
    spec = docker_runtime.resolve(SandboxSpec(mounts=await chosen.install()))
    async with docker_runtime.open(spec, Owner("test", "test")) as sandbox:
        await sandbox.exec("rm /usr/bin/tmux")
        with pytest.raises(ConfigError, match="it needs tmux"):
            await chosen.probe(sandbox)
        (tmp_path / "bin/tmux").touch()
        assert await chosen.probe(sandbox) is None


@heavy
@only("codex", "claude-code", "terminus-2")
async def test_it_works_under_bubblewrap(agent, rig, bubblewrap_runtime):
    run = await rig(
        script=in_turn(agent.shell("echo hello >hello.txt"), *agent.ending),
        tasksets=chore(grade=soon("grep -s hello hello.txt")),
        harnesses=[{"id": agent.id}],
        runtime=bubblewrap_runtime.model_dump(mode="json") | {"id": "bubblewrap"},
    )
    _, trace = await play(run)
    assert len(trace.leaves) == 1


@pytest.mark.parametrize(
    ("id", "keys", "message"),
    [
        ("codex", {"disabled_tools": ["Bash"]}, "cannot disable 'Bash', only exec_command"),
        ("mini-swe-agent", {"disabled_tools": ["bash"]}, "does not support disabled_tools"),
        ("mini-swe-agent", {"skills": ["."]}, "does not support skills"),
        ("terminus-2", {"disabled_tools": ["x"]}, "does not support disabled_tools"),
        ("terminus-2", {"system_prompt_mode": "replace"}, "does not support system_prompt_mode"),
        ("claude-code", {"skills": ["nowhere"]}, "skills names .*nowhere, which is not a folder"),
        ("kimi-code", {"path": "nowhere"}, "path names .*nowhere, which is not a folder"),
    ],
)
def test_what_an_agent_cannot_do_is_refused_by_name(id, keys, message):
    with pytest.raises(ConfigError, match=message):
        harness(id, **keys).check(Subprocess(), has_tools=False)
