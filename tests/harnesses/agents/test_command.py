import sys

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.agents.command import Command
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.runtimes.subprocess import Subprocess
from tests.harnesses.agents.chores import causes, chore, play

pytestmark = pytest.mark.heavy

PROMPT = "-n \"a\" 'b' $(touch spliced) `touch spliced`; é\n" + "hello world\n" * 12_000 + "The end."
PROGRAM = """
import json, os, sys, urllib.request

def ask(text, **headers):
    system = open(os.environ["ROLLOUT_FARM_SYSTEM_PROMPT_FILE"]).read()
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    body = json.dumps({"model": os.environ["ROLLOUT_FARM_MODEL"], "messages": messages}).encode()
    headers["authorization"] = "Bearer " + os.environ["OPENAI_API_KEY"]
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))

prompt = sys.stdin.read()
assert prompt == open(os.environ["ROLLOUT_FARM_PROMPT_FILE"]).read()
ask(prompt)
if "title" in sys.argv:
    ask("Give this a title.", **{"x-rollout-farm-call": "side"})
if "crash" in sys.argv:
    sys.exit("gave up, with the key " + os.environ["ROLLOUT_FARM_KEY"])
"""


@pytest.fixture
def start(rig, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/agent.py").write_text(PROGRAM)

    def start(command, prompt="Say yes.", **sections):
        tasksets = chore(prompt=prompt, system_prompt="Be brief.", grade="[ ! -e spliced ]")
        harnesses = [{"id": "command", "command": command, "path": "mine"}]
        return rig(script=lambda prompt: "Yes.", tasksets=tasksets, harnesses=harnesses, **sections)

    return start


async def test_a_shell_line_runs_a_mounted_program_in_a_container_and_the_prompt_stays_text(start, base_image):
    run = await start('python3 "$ROLLOUT_FARM_PATH/agent.py"', PROMPT, runtime={"id": "docker", "image": base_image})
    _, trace = await play(run)
    assert [message.text for message in trace.conversation] == ["Be brief.", PROMPT, "Yes."]


async def test_a_side_call_is_recorded_but_takes_no_loss(start):
    run = await start([sys.executable, "-c", PROGRAM, "title"])
    _, trace = await play(run)
    assert ([call.kind for call in trace.calls], causes(trace)) == (["main", "side"], ["side_call"])


async def test_skills_may_be_named_one_by_one_or_by_their_folder(rig, tmp_path):
    for skill in ("knots", "more/sails"):
        (tmp_path / skill).mkdir(parents=True)
        (tmp_path / skill / "SKILL.md").touch()
    program = PROGRAM + "import glob; os.chdir(os.environ['ROLLOUT_FARM_SKILLS']); ask(str(sorted(glob.glob('*/*'))))"
    harness = {"id": "command", "command": [sys.executable, "-c", program], "skills": ["knots", "more"]}
    run = await rig(script=lambda prompt: "Yes.", tasksets=chore(), harnesses=[harness])
    await play(run)
    assert "['knots/SKILL.md', 'sails/SKILL.md']" in run.engine.requests[-1].text


async def test_a_program_that_gives_up_is_scored_and_its_log_has_no_key(start):
    outcome, _ = await play(await start([sys.executable, "-c", PROGRAM, "crash"]), stop="crashed")
    assert outcome.logs["harness"] == "command exited with status 1\ngave up, with the key [key]"


async def test_a_program_that_is_stopped_at_a_limit_gives_its_log(start):
    program = f"import os, time; print('at work with', os.environ['OPENAI_API_KEY'], flush=True)\n{PROGRAM}"
    program += "try: ask('More.')\nfinally: time.sleep(600)"
    outcome, _ = await play(await start([sys.executable, "-c", program], limits={"max_turns": 1}), stop="max_turns")
    assert outcome.logs["harness"] == "at work with [key]"


async def test_a_program_that_never_calls_the_model_is_a_failure(start):
    ((outcome, _),) = await (await start("echo no such flag >&2; exit 2")).play()
    assert (outcome.status, outcome.reward, outcome.component) == ("failed", None, "harness")
    assert "no such flag" in outcome.error


async def test_a_missing_program_is_named_by_the_probe_which_opens_no_folder_of_the_node(tmp_path):
    (folder := tmp_path / "private/mine").mkdir(parents=True)
    folder.parent.chmod(0o700)
    async with Subprocess().open(SandboxSpec(), Owner("test", "test")) as sandbox:
        await Command(command=("true",)).probe(sandbox)
        with pytest.raises(ConfigError, match="has no 'no-such-agent'"):
            await Command(command=("no-such-agent", "--go"), path=folder).probe(sandbox)
    assert folder.parent.stat().st_mode & 0o777 == 0o700


async def test_a_file_of_the_node_that_the_sandbox_does_not_see_is_named_by_the_probe(docker_runtime):
    async with docker_runtime.open(docker_runtime.resolve(SandboxSpec()), Owner("test", "test")) as sandbox:
        await Command(command="/bin/sh -c 'echo >/nowhere'").probe(sandbox)
        with pytest.raises(ConfigError, match=r"test_command\.py, which the sandbox does not see"):
            await Command(command=f"python3 {__file__}").probe(sandbox)


def test_a_tasksets_tools_are_refused_unless_the_program_reads_the_mcp_file():
    Command(command="true", mcp=True).check(Subprocess(), has_tools=True)
    with pytest.raises(ConfigError, match="set mcp = true"):
        Command(command="true").check(Subprocess(), has_tools=True)


@pytest.mark.parametrize("command", ["", []])
def test_an_empty_command_is_refused(command, tmp_path):
    with pytest.raises(ConfigError, match="command"):
        Command.parse({"command": command}, tmp_path)
