"""The limits of a bubblewrap sandbox: on this node's own cgroups, and on folders that imitate other nodes'."""

import pytest

from rollout_farm.errors import Failure
from rollout_farm.runtimes import leases
from rollout_farm.runtimes.base import Evidence, Owner
from rollout_farm.runtimes.bubblewrap import Bubblewrap, cgroups
from rollout_farm.runtimes.bubblewrap.cgroups import Group, find_parents
from rollout_farm.runtimes.spec import SandboxSpec
from tests.needs import need
from tests.runtimes.sandboxing import eventually, opened, worker

HOLD = "import time; held = b'x' * ({} << 20); time.sleep({})"
FORK = """
import os, time
for count in range(99):
    try:
        os.fork() or (time.sleep(999), os._exit(0))
    except BlockingIOError:
        break
print(count)
"""


@pytest.fixture
def runtime(bubblewrap_runtime):
    need(len(find_parents()) == 3, "cgroups that this user may make")
    return bubblewrap_runtime.model_copy(update={"limits": None})


def groups(maker):
    return [folder for parent in set(find_parents().values()) for folder in parent.folder.glob(f"*.{maker}.*")]


@pytest.mark.heavy
async def test_a_process_over_the_memory_limit_is_killed_and_files_do_not_count(runtime):
    async with opened(runtime, memory_mb=64, disk_mb=256) as sandbox:
        assert (await sandbox.exec("head -c 150M /dev/zero >/tmp/file")).exit_code == 0
        assert (await sandbox.exec(["python3", "-c", HOLD.format(20, 0.2)])).exit_code == 0
        result = await sandbox.exec(f'python3 -c "{HOLD.format(100, 999)}"; echo $?', timeout=120)
        assert result.stdout == "137\n"
        assert await sandbox.evidence() == Evidence()
    assert not groups(leases.maker())


async def test_the_kernel_bounds_memory_when_the_worker_is_too_busy_to_look(runtime, monkeypatch):
    monkeypatch.setattr(cgroups, "_LEAST_PAUSE", 999)
    async with opened(runtime, memory_mb=32, disk_mb=8) as sandbox:
        assert (await sandbox.exec(["python3", "-c", HOLD.format(200, 0)])).exit_code == 137
        monkeypatch.undo()


async def test_cpu_and_pid_limits_hold_for_one_sandbox_alone(runtime):
    async with opened(runtime, cpus=0.05, pids=20) as sandbox, opened(runtime) as other:
        assert 5 < int((await sandbox.exec(["python3", "-c", FORK])).stdout) < 20
        assert (await other.exec("for i in $(seq 30); do sleep 999 & done")).stderr == ""
        [counts] = [text for path in groups(leases.maker()) for text in _read(path / "cpu.stat") if "nr_thr" in text]
        assert int(dict(map(str.split, counts.splitlines()))["nr_throttled"]) > 0
        assert await sandbox.alive()


def _read(path):
    return [path.read_text()] if path.exists() else []


async def test_ignored_limits_make_no_group(runtime):
    async with opened(runtime.model_copy(update={"limits": "ignore"}), cpus=1, memory_mb=64, pids=20):
        assert not groups(leases.maker())


@pytest.mark.heavy
async def test_the_groups_of_a_killed_worker_are_swept(runtime):
    body = """
from rollout_farm.runtimes import leases
async with opened(runtime, pids=20):
    print(leases.maker(), flush=True)
    await asyncio.sleep(999)
"""
    with worker(runtime, body) as process:
        maker = process.stdout.readline().strip()
        await runtime.reap()
        assert groups(maker)
        process.kill()
        process.wait()
    await eventually(lambda: cgroups.remove_orphans() or not groups(maker))


async def test_a_node_without_cgroups_runs_no_task_that_another_accepted(runtime, monkeypatch):
    spec = runtime.resolve(SandboxSpec(pids=20))
    monkeypatch.setattr(cgroups, "find_parents", dict)
    with pytest.raises(Failure, match="cannot enforce 'pids' on this node"):
        async with runtime.open(spec, Owner("test", "worker")):
            pass
    async with opened(Bubblewrap(), pids=20) as sandbox:
        assert await sandbox.alive()


def test_in_version_2_groups_go_beside_the_workers_unless_that_would_escape_its_limit(tmp_path):
    def found(name, files):
        (process := tmp_path / name).mkdir()
        (process / "cgroup").write_text("0::/slice/job\n")
        (process / "mountinfo").write_text(f"30 24 0:26 / {process} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n")
        (process / "slice/job").mkdir(parents=True)
        enabled = {"": "cpu memory pids", "slice": "memory pids", "slice/job": ""}
        for path, text in (
            {f"./{path}/cgroup.subtree_control": text for path, text in enabled.items()} | files
        ).items():
            (process / path).write_text(text)
        return {key: str(group.folder.relative_to(process)) for key, group in find_parents(process).items()}

    assert found("free", {"slice/job/memory.max": "max\n"}) == {"cpus": ".", "memory_mb": ".", "pids": "."}
    assert found("capped", {"slice/cpu.max": "50000 100000\n"}) == {"memory_mb": "slice", "pids": "slice"}
    assert found("held", {"slice/job/memory.max": "1073741824\n"}) == {}


def test_in_a_container_of_version_1_the_mount_is_the_workers_own_group(tmp_path):
    (tmp_path / "cgroup").write_text("3:cpu,cpuacct:/docker/a\n2:memory:/docker/a\n0::/\n")
    (tmp_path / "mountinfo").write_text(f"30 24 0:26 /docker/a {tmp_path} rw - cgroup cgroup rw,cpu,cpuacct\n")
    assert find_parents(tmp_path) == {"cpus": Group(tmp_path, 1)}
