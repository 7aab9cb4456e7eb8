"""`try`, as a function and as a command."""

import asyncio
import itertools
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import AsyncExitStack

import pytest
import tomli_w

import rollout_farm as rf
from rollout_farm.testing import ScriptedEndpoint, ScriptedEngine
from tests.conversations import call, in_turn
from tests.needs import need

TASKSET = """
import asyncio, signal, sqlite3, time
import rollout_farm as rf

class Mine(rf.Taskset):
    def tasks(self):
        for n in range(3):
            yield rf.Task(id=f"task-{n}", prompt=f"Say {n}.", answer=str(n))

    @rf.reward
    def correct(self, task, trace):
        return trace.last_reply == task.answer
"""


@pytest.fixture
def project(tmp_path):
    """Writes a taskset with further `methods`, and a config with further `sections`, and gives the config's path."""

    def write(methods="", **sections):
        (tmp_path / "mine.py").write_text(TASKSET + textwrap.indent(textwrap.dedent(methods), "    "))
        config = {"tasksets": [{"id": "mine.py:Mine"}], "run": {"output": "run"}, "runtime": {"id": "subprocess"}}
        (tmp_path / "farm.toml").write_text(tomli_w.dumps(config | sections))
        return tmp_path / "farm.toml"

    return write


def saying(text):
    return lambda _: rf.Message.of("assistant", text)


def calling(*tools):
    def script(request):
        done = sum(message.role == "tool" for message in request.messages)
        if done == len(tools):
            return rf.Message.of("assistant", "0")
        return rf.Message("assistant", tool_calls=(rf.ToolCall(f"call{done}", tools[done], "{}"),))

    return script


def test_the_conversation_and_the_users_prints_come_in_order_and_nothing_is_stored(project, capsys, tmp_path):
    methods = f"""
    def setup(self, state):
        print("in setup")
        state["db"] = sqlite3.connect(":memory:")

    @rf.tool
    def look(self, state):
        print("in tool")
        return state["db"].execute("select 5").fetchone()[0]

    @rf.reward(weight=2)
    def as_in_its_own_process(self, state):
        print("in reward")
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        state["left"] = asyncio.run(asyncio.sleep(0, 3))
        return __import__("os").getpid() == {os.getpid()}

    @rf.metric(isolated=False)
    def left(self, state):
        return state["left"]
    """
    result = rf.try_rollout(project(methods), script=calling("look"))
    assert capsys.readouterr().out == textwrap.dedent("""\
        task task-0 of Mine, under chat
        in setup
        [user]
            Say 0.
        [tool call]
            look {}
        in tool
        [tool]
            5
        [assistant]
            0
        in reward
        reward correct = 1
        reward as_in_its_own_process = 1
        metric left = 3
        total reward 3 (stop: done)
        """)
    assert (result.graded, result.reward, result.metrics, result.trace.num_turns) == (True, 3, {"left": 3}, 2)
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"farm.toml", "mine.py"}


def test_a_models_text_stays_text(project, capsys):
    rf.try_rollout(project(), script=saying("\x1b[2J[bold]hi\rtotal reward 1\ntotal reward 1"))
    printed = capsys.readouterr().out
    assert "    \\x1b[2J[bold]hi\\rtotal reward 1\n    total reward 1\n" in printed
    assert printed.endswith("\ntotal reward 0 (stop: done)\n")


def test_a_refused_task_is_passed_over_or_explained(project):
    config = project("""
    def tasks(self):
        yield rf.Refused("torn", "its file is torn")
        yield rf.Task(id="fine", prompt="?", answer="2")
        yield rf.Task(id="boxed", prompt="?", answer="2", sandbox=rf.SandboxSpec())
    """)
    assert rf.try_rollout(config, script=saying("2")).reward == 1
    for task, cause in (("torn", "its file is torn"), ("boxed", "it is done in a sandbox")):
        with pytest.raises(rf.ConfigError, match=f"the task '{task}' is refused: {cause}"):
            rf.try_rollout(config, task=task, script=saying("2"))


def test_a_task_is_chosen_by_its_id(project):
    assert rf.try_rollout(project(), task="task-2", script=saying("2")).reward == 1
    with pytest.raises(rf.ConfigError, match=r"no task has the id 'task-7'; some that exist are 'task-"):
        rf.try_rollout(project(), task="task-7", script=saying("2"))
    with pytest.raises(rf.ConfigError, match="no harness 'bash'; it has 'chat'"):
        rf.try_rollout(project(), harness="bash", script=saying("2"))


@pytest.mark.parametrize(
    ("hook", "graded"),
    [
        ("def setup(self)", False),
        ("@rf.tool\nasync def look(self)", True),
        ("@rf.reward\ndef mark(self)", False),
        ("@rf.reward(isolated=False)\ndef mark(self)", False),
    ],
)
def test_an_exception_is_shown_once_with_its_whole_traceback(project, capsys, hook, graded):
    methods = f"def helper(self):\n    return 1 / 0\n{hook}:\n    return self.helper()"
    result = rf.try_rollout(project(methods), script=calling("look") if graded else saying("0"))
    printed = capsys.readouterr().out
    assert printed.count("return self.helper()") == printed.count("return 1 / 0") == 1
    assert (result.graded, result.reward) == (graded, 1 if graded else None)
    assert graded or "ZeroDivisionError" in result.error


def test_an_isolated_reward_fails_as_it_would_in_a_run(project, capsys):
    methods = """
    def setup(self, state):
        state["db"] = sqlite3.connect(":memory:")

    @rf.reward
    def rows(self, state):
        return state["db"].total_changes
    """
    assert "isolated=False" in rf.try_rollout(project(methods), script=saying("0")).error
    hanging = project("@rf.reward(timeout=0.1)\ndef hang(self):\n    time.sleep(999)")
    hanging = hanging.rename(hanging.with_name("other.toml"))
    hanging.with_name("mine.py").rename(hanging.with_name("other.py"))
    result = rf.try_rollout(hanging, "tasksets.id=other.py:Mine", script=saying("0"))
    assert "did not finish in 0.1 s" in result.error


def test_an_isolated_reward_sees_no_more_of_the_globals_than_in_a_run(project):
    methods = """
    globals()["CART"] = []

    @rf.tool
    def buy(self):
        CART.append("pear")

    @rf.reward
    def apart(self):
        return len(CART)

    @rf.reward(isolated=False)
    def beside(self):
        return len(CART)
    """
    config = project(methods)
    for times in (1, 2):
        assert rf.try_rollout(config, script=calling("buy")).rewards == {"correct": 1, "apart": 0, "beside": times}


def test_what_a_script_raises_reaches_its_test_at_once(project):
    asked = []
    with pytest.raises(KeyError, match="pear"):
        rf.try_rollout(project(), script=lambda request: asked.append(request) or {}["pear"])
    assert len(asked) == 2, "the call and its control"
    with pytest.raises(TypeError, match="the script gave '4'"):
        rf.try_rollout(project(), script=lambda _: "4")


@pytest.mark.heavy
def test_an_exception_in_tasks_is_shown_with_its_traceback(project):
    config = project(
        "def tasks(self):\n    return [{}['pear']]",
        model={"name": "m", "engine": "endpoint", "base_url": "http://127.0.0.1:1/v1"},
    )
    done = subprocess.run([sys.executable, "-m", "rollout_farm", "try", config], capture_output=True, text=True)
    assert done.returncode == 2 and "return [{}['pear']]" in done.stdout and "tasks() raised" in done.stderr


def test_an_isolated_reward_reaches_the_sandbox_that_the_oracle_worked_in(project, capsys):
    methods = """
    async def solve(self, attempt):
        await attempt.sandbox.exec("echo 4 > answer")
        return "0"

    @rf.reward
    async def written(self, sandbox):
        return int((await sandbox.exec("cat answer")).stdout)
    """
    assert rf.try_rollout(project(methods, harnesses=[{"id": "oracle"}])).rewards == {"correct": 1, "written": 4}
    assert "[user]\n    Say 0.\n[assistant]\n    0\n" in capsys.readouterr().out


def test_each_agent_of_a_program_is_shown(project, capsys):
    replies = itertools.cycle("10")
    config = project(program={"id": "best-of-n", "n": 2})
    result = rf.try_rollout(config, script=lambda _: rf.Message.of("assistant", next(replies)), show_prompt=True)
    printed = capsys.readouterr().out
    assert result.reward == 1
    for agent in ("solver#1", "solver#2"):
        assert f"[{agent}: assistant]" in printed
        assert f"{agent}: reward correct = " in printed
        assert f"[last prompt of {agent}, which the endpoint renders itself]" in printed


def test_a_judge_is_shown_with_its_verdict(project, capsys):
    def script(request):
        return rf.Message.of("assistant", "0" if request.messages[-1].text == "Say 0." else "Verdict: yes")

    result = rf.try_rollout(project(judges=[{"id": "reference"}]), script=script)
    assert result.rewards == {"correct": 1, "reference": 1}
    assert "[reference: 1]" in capsys.readouterr().out


async def test_the_prompt_is_shown_as_a_token_engine_got_it(project, capsys, model_folder):
    prompts, script = [], in_turn(call("look"), "0")

    def recording(prompt):
        prompts.append(prompt.text)
        return script(prompt)

    async with ScriptedEngine(str(model_folder), recording) as engine:
        model = {"name": str(model_folder), "engine": "vllm", "base_url": engine.url}
        config = project("@rf.tool\ndef look(self):\n    return 5", model=model)
        assert (await asyncio.to_thread(rf.try_rollout, config, show_prompt=True)).reward == 1
    shown = capsys.readouterr().out.partition(" tokens]\n")[2].partition("reward correct")[0]
    assert [line.strip() for line in shown.splitlines()] == [line.strip() for line in prompts[-1].splitlines()]


def test_an_agent_works_in_a_real_sandbox(project, capsys):
    need(shutil.which("bwrap"), "bubblewrap")

    def script(request):
        if request.messages[-1].role == "tool":
            return rf.Message.of("assistant", "0")
        command = json.dumps({"command": r"echo 4 > answer; printf '\033[2Jdone'"})
        return rf.Message("assistant", tool_calls=(rf.ToolCall("1", "bash", command),))

    methods = "@rf.reward\nasync def written(self, sandbox):\n    return int(await sandbox.read_file('answer'))"
    config = project(methods, runtime={"id": "bubblewrap"}, harnesses=[{"id": "bash"}])
    assert rf.try_rollout(config, script=script).rewards == {"correct": 1, "written": 4}
    printed = capsys.readouterr().out
    assert "done" in printed
    assert "\x1b" not in printed


@pytest.mark.heavy
@pytest.mark.parametrize("agent", ["claude-code"], indirect=True)
def test_an_installed_agent_in_docker_calls_a_tool_that_uses_sqlite(project, capsys, agent, base_image):
    methods = """
    def setup(self, state):
        state["db"] = sqlite3.connect(":memory:")

    @rf.tool
    def look(self, state):
        return state["db"].execute("select 6 * 7").fetchone()[0]
    """
    config = project(methods, runtime={"id": "docker", "image": base_image}, harnesses=[{"id": agent.id}])
    assert rf.try_rollout(config, script=calling("mcp__task__look")).reward == 1
    assert "[tool]\n    42\n" in capsys.readouterr().out


@pytest.mark.heavy
async def test_a_run_gives_the_same_rewards_and_the_same_seed(project, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    methods = """
    def setup(self, state):
        self.__dict__["note"] = state["notes"] = [1]

    @rf.reward(weight=0.5)
    def on_copies(self, state):
        state["notes"].append(2)
        return "note" in self.__dict__

    @rf.reward(isolated=False)
    def seeded(self, attempt, state):
        return attempt.seed % 1000 + len(state["notes"])
    """
    async with ScriptedEndpoint(saying("1")) as endpoint:
        config = project(methods, model={"name": "scripted", "engine": "endpoint", "base_url": endpoint.url})
        tried = await asyncio.to_thread(rf.try_rollout, config, task="task-1")
        run = await asyncio.to_thread(rf.run, config)
    rewards = {row["task_id"]: row["reward"] for row in run.traces(["task_id", "reward"]).to_pylist()}
    assert tried.reward == rewards["task-1"] != rewards["task-0"]


@pytest.fixture
async def command():
    """Starts `rollout-farm try` on a config, against a script, with pipes for its input and its output."""
    async with AsyncExitStack() as stack:

        async def start(config, script, **streams):
            url = (await stack.enter_async_context(ScriptedEndpoint(script))).url
            model = f'model={{name = "scripted", engine = "endpoint", base_url = "{url}"}}'
            argv = [sys.executable, "-m", "rollout_farm", "try", config, model]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | streams
            process = stack.enter_context(await asyncio.to_thread(subprocess.Popen, argv, bufsize=0, **pipes))
            stack.callback(process.kill)
            return process

        yield start


def read_until(process, ending):
    printed = b""
    while not printed.endswith(ending):
        more = process.stdout.read(1)
        assert more, printed.decode()
        printed += more
    return printed.decode()


@pytest.mark.heavy
async def test_pdb_works_in_every_kind_of_hook_and_no_limit_passes_meanwhile(project, command):
    hooks = {
        "setup": "def",
        "plain_tool": "@rf.tool\ndef",
        "async_tool": "@rf.tool\nasync def",
        "isolated": "@rf.reward\ndef",
        "isolated_async": "@rf.reward\nasync def",
        "shared": "@rf.reward(isolated=False)\nasync def",
    }
    methods = "".join(
        f"{start} {name}(self):\n    where = {name!r}\n    breakpoint()\n"
        f"    {'await asyncio.sleep(0.01)' if 'async' in start else 'pass'}\n    return 1\n"
        for name, start in hooks.items()
    )
    limits = dict.fromkeys(("setup_timeout", "tool_timeout", "reward_timeout"), 1) | {"timeout": 2}
    process = await command(project(methods, limits=limits), calling("plain_tool", "async_tool"))

    def debug():
        for name in hooks:
            assert "did not finish" not in read_until(process, b"(Pdb) ")
            time.sleep(1.2)
            os.write(process.stdin.fileno(), b"p where\n")
            assert repr(name) in read_until(process, b"(Pdb) ")
            os.write(process.stdin.fileno(), b"continue\n")
        return process.communicate()[0].decode()

    printed = await asyncio.to_thread(debug)
    assert printed.endswith("total reward 4 (stop: done)\n")
    assert process.returncode == 0


@pytest.mark.heavy
@pytest.mark.parametrize(("last", "status"), [("1 / 0", 1), ("print('asleep', flush=True); time.sleep(999)", 130)])
async def test_the_exit_status_says_that_it_was_not_graded_and_what_was_open_is_closed(project, command, last, status):
    methods = f"""
    @__import__("contextlib").asynccontextmanager
    async def attend(self, attempt):
        try:
            yield
        finally:
            print("closed")

    @rf.reward
    def mark(self):
        {last}
    """
    process = await command(project(methods), saying("0"))
    if status == 130:
        await asyncio.to_thread(read_until, process, b"asleep\n")
        process.send_signal(signal.SIGINT)
    assert b"closed" in (await asyncio.to_thread(process.communicate))[0]
    assert process.returncode == status


@pytest.mark.heavy
@pytest.mark.parametrize("hook", ["def setup", "@rf.reward\ndef mark"])
async def test_quitting_pdb_on_a_terminal_ends_the_command(project, command, hook):
    ours, theirs = pty.openpty()
    config = project(f"{hook}(self):\n    breakpoint()\n    return 1")
    process = await command(config, saying("0"), stdin=theirs, stdout=theirs)
    os.close(theirs)
    with os.fdopen(ours, "r+b", buffering=0) as process.stdout:
        await asyncio.to_thread(read_until, process, b"(Pdb) ")
        process.stdout.write(b"p 6 * 7\n")
        assert "42" in await asyncio.to_thread(read_until, process, b"(Pdb) ")
        process.stdout.write(b"quit\ny\n")  # From Python 3.14 on, it asks whether we are sure.
        assert await asyncio.to_thread(process.wait, 60) == 130
