"""A node whose disk fills, whose memory runs out, or whose engine dies. These have engines of their own."""

import asyncio
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import ClassVar

import psutil
import pytest

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes import disk
from rollout_farm.runtimes.base import Evidence
from rollout_farm.runtimes.docker import Docker
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import reward
from rollout_farm.tasksets.task import Task
from tests.fixtures.sandboxes import TINY_IMAGE, small_docker
from tests.runtimes.sandboxing import AS_ORDINARY_USER, eventually, opened, sleepers, unique_seconds, worker

pytestmark = pytest.mark.heavy
CGROUP = f"rollout-farm-test-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="module")
def runtime():
    try:
        with small_docker("--cgroup-parent", f"/{CGROUP}", "--exec-opt", "native.cgroupdriver=cgroupfs") as host:
            yield Docker(host=host, image=TINY_IMAGE, disk_mb=20)
    finally:
        for group in (*Path("/sys/fs/cgroup").glob(CGROUP), *Path("/sys/fs/cgroup").glob(f"*/{CGROUP}")):
            with suppress(OSError):
                group.rmdir()


class Neighbours(Taskset):
    """One task is graded, the agent of the next fills the disk, and then that of the last does what is right."""

    steps: ClassVar[dict[str, asyncio.Event]] = {}

    def tasks(self):
        return [Task(id=name, prompt="Write.", sandbox=SandboxSpec()) for name in ("control", "hog", "victim")]

    @asynccontextmanager
    async def attend(self, attempt):
        yield
        self.steps[f"{attempt.task.id} is over"].set()

    async def conduct(self, attempt):
        await attempt.run_agent(attempt.task.prompt)
        if attempt.task.id == "control":
            attempt.state["passed"] = True
        elif attempt.task.id == "hog":
            await self.steps["control is over"].wait()
            await self.steps["ready"].wait()
            await attempt.sandbox.exec("cat /dev/zero >/large")
            self.steps["full"].set()
            await self.steps["tried"].wait()
            attempt.state["passed"] = True
        else:
            self.steps["ready"].set()
            await self.steps["full"].wait()
            try:
                attempt.state["passed"] = not (await attempt.sandbox.exec("seq 999999 >/answer")).exit_code
            finally:
                self.steps["tried"].set()

    @reward(isolated=False)
    def passed(self, state):
        return float(state["passed"])


async def test_a_neighbour_that_fills_the_disk_gets_the_floor_and_its_victim_no_reward(runtime, rig, monkeypatch):
    monkeypatch.setattr(disk, "INTERVAL", 3600)
    monkeypatch.setattr(Neighbours, "steps", defaultdict(asyncio.Event))
    run = await rig(
        script=lambda prompt: "Done.",
        tasksets=[{"id": f"{__name__}:Neighbours"}],
        harnesses=[{"id": "bash"}],
        runtime={"id": "docker", "host": runtime.host, "image": TINY_IMAGE, "disk_mb": 20},
        run={"group_size": 1},
    )
    outcomes = {outcome.identity.task_id: outcome for outcome, _ in await run.play()}
    assert outcomes["victim"].reward is None and "disk was full" in outcomes["victim"].error
    hog = outcomes["hog"]
    assert (hog.reward, hog.floored) == (0, True), hog


async def test_a_full_disk_is_the_fault_of_the_sandbox_that_passed_its_limit(runtime, monkeypatch):
    monkeypatch.setattr(disk, "INTERVAL", 3600)  # As if it filled the disk between two looks.
    async with opened(runtime) as victim, opened(runtime) as hog:
        await hog.exec("cat /dev/zero >/large")
        with suppress(Failure):  # The engine itself may find no room to start it.
            assert "No space left" in (await victim.exec("dd if=/dev/zero of=/answer bs=1M count=9")).stderr
        with pytest.raises(Failure, match="disk was full") as caught:
            await victim.write_file("/tests/test.sh", bytes(9 << 20))
        assert type(caught.value) is Failure
        assert await hog.evidence() == Evidence(over_limit="it wrote more than its disk limit of 20 MB")
        found = await victim.evidence()
        assert "disk was full" in found.outside and not found.over_limit


@pytest.mark.parametrize(
    "command",
    [
        "head -c 30000000 /dev/zero >/large",
        "head -c 30000000 /dev/zero >/data/in-a-volume",
        "exec >/deleted; rm /deleted; head -c 30000000 /dev/zero",
        "mkdir /many; cd /many; seq 6000 | xargs touch",
    ],
)
async def test_a_sandbox_that_passes_its_limit_is_ended_and_its_neighbour_is_not(runtime, tmp_path, command):
    (compose := tmp_path / "compose.yaml").write_text("services: {main: {volumes: ['data:/data']}}")
    async with opened(runtime) as neighbour, opened(runtime, compose=compose) as hog:
        await neighbour.exec("truncate -s 1G /sparse; for i in 1 2; do head -c 12000000 /dev/zero >/file; done")
        with pytest.raises(Unexplained, match="disk limit of 20 MB"):
            await hog.exec(f"{command}; sleep 999")
        assert (await hog.evidence()).outside is None
        assert await neighbour.evidence() == Evidence()


async def test_the_limit_holds_without_root_on_the_node(runtime):
    body = """
from rollout_farm.runtimes import disk
disk.BLIND_INTERVAL = 0
async with opened(runtime) as sandbox:
    try:
        await sandbox.exec("head -c 30000000 /dev/zero >/large; sleep 999", timeout=60)
    except Exception as error:
        print(type(error).__name__, error)
"""
    with worker(runtime, body, AS_ORDINARY_USER) as process:
        said = await asyncio.to_thread(process.stdout.read)
    assert said.startswith("Unexplained") and "disk limit of 20 MB" in said


async def test_a_process_that_the_node_kills_for_memory_is_an_outside_fault(runtime):
    """A limit on the cgroup above the sandboxes stands for the node's memory."""
    async with opened(runtime, memory_mb=16) as greedy, opened(runtime, memory_mb=512) as modest:
        assert (await greedy.exec(["tail", "/dev/zero"])).exit_code == 137
        assert await greedy.evidence() == await modest.evidence() == Evidence()
        for name in ("limit_in_bytes", "memsw.limit_in_bytes", "max", "swap.max"):
            for path in Path("/sys/fs/cgroup").glob(f"{'memory/' * ('limit' in name)}{CGROUP}/memory.{name}"):
                path.write_text(str(64 << 20))
        assert (await modest.exec(["tail", "/dev/zero"])).exit_code == 137
        assert "node ran out of memory" in (await modest.evidence()).outside


async def test_an_engine_that_dies_is_an_outside_fault():
    seconds = unique_seconds()
    with small_docker() as host, pytest.raises(Failure, match="cannot remove the container"):
        async with opened(Docker(host=host, image=TINY_IMAGE)) as sandbox:
            command = asyncio.create_task(sandbox.exec(["sleep", seconds]))
            await eventually(lambda: sleepers(seconds))
            daemon = psutil.Process(int(Path(host.removeprefix("unix://")).with_name("pid").read_text()))
            daemon.terminate()
            for work in (command, sandbox.exec("true")):
                with pytest.raises(Failure) as caught:
                    await work
                assert type(caught.value) is Failure
            assert (await sandbox.evidence()).outside
            await eventually(lambda: daemon.status() == psutil.STATUS_ZOMBIE and daemon.num_threads() == 1)
