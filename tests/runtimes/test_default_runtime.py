"""With no [runtime], commands run in bubblewrap over the node's system folders."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.runtimes import scripts
from rollout_farm.runtimes.bubblewrap import Bubblewrap
from rollout_farm.runtimes.spec import SandboxSpec
from tests.conversations import call, in_turn
from tests.fixtures.sandboxes import program
from tests.runtimes.sandboxing import opened, worker

SECRET = "the-answer-is-4217"
ROW = json.dumps({"prompt": "Go", "answer": SECRET})
TASKS = """
import rollout_farm as rf
class Mine(rf.Taskset):  # the-answer-is-4217
    data: str
    def tasks(self): ...
"""


@pytest.fixture(autouse=True)
def _bwrap():
    program("bwrap")


@pytest.fixture
def under():
    """Makes a folder inside one of the node's."""
    made = []

    def make(parent):
        made.append(Path(tempfile.mkdtemp(prefix="rollout-farm-test-", dir=parent)))
        made[-1].chmod(0o755)
        return made[-1]

    yield make
    for folder in made:
        shutil.rmtree(folder)


def default_runtime(folder, **sections):
    return Config.load(Source({"run": {"output": "run"}} | sections, folder)).runtime


async def test_a_bash_agent_has_the_node_s_programs_but_not_the_answers_or_keys(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", SECRET)
    (tmp_path / "tasks.jsonl").write_text(ROW)
    look = f"cat {tmp_path}/tasks.jsonl /etc/shadow /proc/*/environ; env; ls -A ~ /home; python3 -c 'print(6 * 7)'"
    tasksets = [{"id": "table", "path": "tasks.jsonl"}]
    farm = await rig(
        in_turn(call("bash", command=look), "No."), tasksets=tasksets, harnesses=[{"id": "bash"}], runtime={}
    )
    [(outcome, trace)] = await farm.play()
    seen = next(message.text for message in trace.conversation if message.role == "tool")
    assert outcome.reward == 0 and "42\n" in seen and SECRET not in seen
    assert "tasks.jsonl: No such file" in seen and "/etc/shadow: No such file" in seen


@pytest.mark.parametrize("parent", ["/usr", "/usr/src", "/usr/share", "/usr/local/lib", "/opt"])
async def test_nothing_of_the_user_s_is_shown_though_it_lies_in_a_system_folder(under, parent, monkeypatch):
    top = under(parent)
    for name in ("home", "cwd", "config", "run", "code", "cache", "venv"):
        (top / name).mkdir()
        (top / name / ".env").write_text(SECRET)
    (top / "code/tasks.py").write_text(TASKS)
    for name in ("answers.jsonl", "held-out.json", "not-named"):
        (top / name).write_text(ROW)
    (top / "config/link.jsonl").symlink_to(top / "answers.jsonl")
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(top / "cache"))
    monkeypatch.setattr(sys, "prefix", str(top / "venv"))
    monkeypatch.chdir(top / "cwd")
    runtime = default_runtime(
        top / "config",
        tasksets=[{"id": "table", "path": "link.jsonl"}],
        held_out=[{"id": "../code/tasks.py:Mine", "data": str(top / "held-out.json")}],
        run={"output": "../run"},
    )
    async with opened(runtime) as sandbox:
        found = (await sandbox.exec(["grep", "-rls", SECRET, str(top)])).stdout.split()
    # That one shows that the search works.
    assert found == ([str(top / "not-named")] if parent in ("/usr/share", "/usr/local/lib") else [])


async def test_writes_are_thrown_away_and_a_config_in_a_system_folder_does_not_take_it_away(under):
    (file := under("/usr/share") / "file").write_text("the node's")
    runtime = default_runtime(Path("/usr/bin"), run={"output": "/tmp/unused"})
    async with opened(runtime, workdir="project") as sandbox, opened(runtime) as other:
        result = await sandbox.exec(f"echo mine >{file} && touch a ~/a /tmp/a /etc/a && cat {file} && pwd && id -un")
        assert result.stdout.split() == ["mine", "/sandbox/project", "root"]
        assert (await other.exec(f"cat {file}; ls -A . /tmp ~ | grep -x a")).stdout == "the node's"
    assert file.read_text() == "the node's"


async def test_a_mount_is_shown_without_the_task_data_in_it_and_never_with_the_config(tmp_path):
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/main.py").write_text("print('hello')")
    (tmp_path / "agent/tasks.jsonl").write_text(ROW)
    runtime = default_runtime(tmp_path, tasksets=[{"id": "table", "path": "agent/tasks.jsonl"}])
    async with opened(runtime, mounts=[tmp_path / "agent"]) as sandbox:
        result = await sandbox.exec("python3 main.py; cat tasks.jsonl", workdir=str(tmp_path / "agent"))
    assert result.stdout == "hello\n"
    for folder, what in ((tmp_path, "the config's folder"), (tmp_path.parent, "the config's"), (Path.home(), "")):
        with pytest.raises(ConfigError, match=f"would show the agent {what}.*a folder of its own"):
            runtime.resolve(SandboxSpec(mounts=[folder]))


async def test_a_command_whose_path_is_the_config_s_folder_is_refused_before_the_run(rig, tmp_path):
    from rollout_farm.farm.preflight import pickled
    from rollout_farm.farm.worker import Worker

    harnesses = [{"id": "command", "command": "true", "path": "."}]
    farm = await rig(in_turn("Ok"), tasksets=[{"id": "arithmetic"}], harnesses=harnesses, runtime={})
    first = pickled(next(iter(farm.config.tasksets[0].tasks())))
    with pytest.raises(ConfigError, match=r'a folder of its own.*runtime.id = "subprocess"'):
        await Worker(farm.contexts, farm.output).probe({"arithmetic": first})


def test_with_no_cgroups_a_task_s_limits_are_ignored_unless_the_config_insists(monkeypatch):
    monkeypatch.setattr("rollout_farm.runtimes.bubblewrap.cgroups.find_parents", dict)
    assert Bubblewrap().resolve(SandboxSpec(cpus=2)).cpus == 2
    for runtime in (Bubblewrap(limits="refuse"), Bubblewrap(cpus=1)):
        with pytest.raises(ConfigError, match="cannot enforce 'cpus'"):
            runtime.resolve(SandboxSpec(cpus=2))


async def test_a_node_where_it_cannot_work_is_told_of_subprocess(monkeypatch, tmp_path):
    await Bubblewrap().probe()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"install the package 'bubblewrap'.*runtime.id = \"subprocess\""):
        await Bubblewrap().probe()


def test_so_is_a_user_who_may_make_no_namespace():
    # The limit is that of a user namespace of the test's own.
    forbid = 'echo 1 >/proc/sys/user/max_user_namespaces && exec unshare --map-user=1000 --map-group=1000 "$@"'
    body = "try: await runtime.probe()\nexcept Exception as error: print(repr(error))"
    with worker(Bubblewrap(), body, ["unshare", "--map-root-user", "sh", "-c", forbid, "sh"]) as process:
        said = process.stdout.read()
    assert "ConfigError" in said and "cannot make a namespace" in said and 'runtime.id = "subprocess"' in said


AS_NOBODY = """
import os
from rollout_farm.runtimes.bubblewrap import fork_server
await runtime.probe()  # It imports all that it needs, from folders that only root may read.
fork_server.script = lambda name: ["/usr/bin/python3", "-I", "-S", "{home}/" + name]
os.environ.update(HOME="{home}", ROLLOUT_FARM_CACHE="{home}/cache")
os.setgroups([]), os.setgid(65534), os.setuid(65534)
await runtime.probe()
async with opened(runtime, disk_mb=4) as sandbox:
    print((await sandbox.exec("cat {home}/key; touch a ~/a /usr/a && python3 -c 'print(6 * 7)'")).stdout.strip())
    print(await sandbox.evidence())
    await sandbox.exec("cat /dev/zero >big")
    print((await sandbox.evidence()).over_limit)
"""


@pytest.mark.heavy
def test_it_works_for_an_ordinary_user(under):
    home = under("/usr/share")
    shutil.copy(Path(scripts.__file__).with_name("fork_server.py"), home)
    (home / "key").write_text(SECRET)
    os.chown(home, 65534, 65534)
    with worker(Bubblewrap(), AS_NOBODY.format(home=home)) as process:
        output, healthy, full = process.stdout.read().splitlines()
    assert output == "42" and "outside=None, over_limit=None" in healthy and "filled its disk" in full


def test_a_system_folder_with_mounts_in_it_is_shown_whole_and_read_only(under):
    folder = under("/usr/share")
    mount = f'mount -t tmpfs none {folder} && echo mounted >{folder}/file && exec "$@"'
    body = f"async with opened(runtime) as s: print((await s.exec('cat {folder}/file; touch /usr/a 2>&1')).stdout)"
    with worker(Bubblewrap(), body, ["unshare", "--mount", "sh", "-c", mount, "sh"]) as process:
        said = process.stdout.read()
    assert said.startswith("mounted\n") and "Read-only file system" in said


@pytest.mark.heavy
def test_a_config_that_needs_no_sandbox_loads_nothing_that_makes_one(tmp_path):
    load = "from rollout_farm.config.config import *; Config.parse({'run': {'output': 'out'}}, Path())"
    command = [sys.executable, "-c", f"{load}; import sys; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert {name.rpartition(".")[2] for name in loaded if ".bubblewrap." in name} == {"runtime"}
