"""Nothing outlives a rollout, however it ends, nor a dead run once it is cleaned up."""

import gc
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from rollout_farm.runtimes.subprocess import Subprocess
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import reward
from rollout_farm.tasksets.task import Task
from tests.fixtures.rig import RUN
from tests.runtimes.sandboxing import containers, engine, eventually, opened, sleepers, unique_seconds, worker

pytestmark = pytest.mark.heavy

# For 200 under Docker alone: ROLLOUT_FARM_TEST_DOCKER_ROLLOUTS=200 pytest -k "rollouts and docker"
ROLLOUTS = {"subprocess": 140, "bubblewrap": 40, "docker": int(os.environ.get("ROLLOUT_FARM_TEST_DOCKER_ROLLOUTS", 20))}
STOPS = {"finishes": "done", "crashes": "crashed", "hangs": "timeout", "bad-setup": "failed", "bad-grader": "done"}

# One model call, whose connection a process that ignores SIGTERM then keeps open.
AGENT = r"""
read -r ending seconds
IFS=/: read -r _ _ _ host port path <<<"$ROLLOUT_FARM_URL"
body='{"model": "'$ROLLOUT_FARM_MODEL'", "messages": [{"role": "user", "content": "Hello"}]}'
exec 3<>"/dev/tcp/$host/$port"
printf 'POST /%s/v1/chat/completions HTTP/1.1\r\nHost: proxy\r\nAuthorization: Bearer %s\r\n' $path $OPENAI_API_KEY >&3
printf 'Content-Length: %s\r\n\r\n%s' ${#body} "$body" >&3
read -r _ <&3
trap '' TERM
setsid sleep "$seconds" &
case $ending in crashes) exit 1;; hangs) sleep "$seconds";; esac
"""


class Endings(Taskset):
    seconds: str

    def tasks(self):
        return (Task(id=ending, prompt=f"{ending} {self.seconds}\n") for ending in STOPS)

    async def conduct(self, attempt):
        if attempt.task.id == "bad-setup":
            await attempt.sandbox.exec(f"setsid sleep {self.seconds} &")
            raise KeyError
        await attempt.run_agent(attempt.task.prompt, timeout=1 if attempt.task.id == "hangs" else None)

    @reward(isolated=False)
    def graded(self, task):
        return 1 / (task.id != "bad-grader")


@pytest.mark.parametrize("kind", ROLLOUTS)
async def test_no_container_process_or_descriptor_is_left_after_200_rollouts(rig, request, kind, tmp_path, monkeypatch):
    async def play():
        outcomes = [outcome for outcome, _ in await run.play()]
        assert {(outcome.identity.task_id, outcome.stop) for outcome in outcomes} == set(STOPS.items()), outcomes
        assert {outcome.reward for outcome in outcomes} == {1, None}
        return len(outcomes)

    def descriptors():
        """But for the pooled connections to the engine and to the proxy's control port."""
        gc.collect()
        pooled = [c for c in us.net_connections("tcp") if c.raddr and agents_port not in (c.laddr.port, c.raddr.port)]
        return us.num_fds() - len(pooled)

    runtime = Subprocess() if kind == "subprocess" else request.getfixturevalue(f"{kind}_runtime")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    seconds, us = unique_seconds(), psutil.Process()
    run = await rig(
        script=lambda prompt: "Hello.",
        tasksets=[{"id": f"{__name__}:Endings", "seconds": seconds}],
        harnesses=[{"id": "command", "command": AGENT}],
        runtime=runtime.model_dump(mode="json", exclude_unset=True) | {"id": kind},
        run={"group_size": 2},
    )
    agents_port, children = int(run.host.address.agents.rpartition(":")[2]), set(us.children())
    played, before = await play(), descriptors()
    while played < ROLLOUTS[kind]:
        played += await play()

    await eventually(lambda: not sleepers(seconds))
    await eventually(lambda: set(us.children()) <= children)
    assert kind != "docker" or not containers(runtime, RUN)
    assert [path.suffix for path in scratch.iterdir()] == [".running"], "only the live worker has a file"
    await eventually(lambda: descriptors() <= before)


async def test_clean_removes_what_a_killed_run_left_and_nothing_else(docker_runtime, tmp_path, monkeypatch):
    def clean(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "rollout_farm", "clean", *arguments], capture_output=True, text=True
        )

    await docker_runtime.reap()  # What other tests' killed workers have left.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    dead, live = uuid.uuid4().hex, uuid.uuid4().hex
    for runtime in (docker_runtime, Subprocess()):
        body = f"async with opened(runtime, {dead!r}) as s:\n print(s.workdir, flush=True)\n await asyncio.sleep(600)"
        with worker(runtime, body) as maker:
            folder = Path(maker.stdout.readline().strip())
    assert folder.is_relative_to(tmp_path) and folder.exists() and containers(docker_runtime, dead)

    (tmp_path / "run.toml").write_text(
        f'runtime = {{ id = "docker", host = "unix://{tmp_path}/none" }}\nrun.output = "o"'
    )
    assert "docker: skipped, as no Docker engine answers" in clean(tmp_path / "run.toml").stdout
    with engine(docker_runtime) as client:
        stranger = client.create_container(docker_runtime.image, "true")
        async with opened(docker_runtime, live) as sandbox:
            said = clean()
            assert (await sandbox.exec("true")).exit_code == 0
        client.remove_container(stranger)
    assert said.returncode == 0, said.stderr
    assert {"docker: removed 1 sandbox", "subprocess: removed 1 sandbox"} <= set(said.stdout.splitlines())
    assert not folder.exists() and not containers(docker_runtime, dead)
