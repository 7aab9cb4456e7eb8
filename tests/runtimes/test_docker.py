import asyncio
import os
import signal
import uuid
from pathlib import Path

import pytest

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.docker import Docker
from rollout_farm.runtimes.namespaces import sockets_of
from rollout_farm.runtimes.spec import SandboxSpec
from tests.runtimes.registry import registry
from tests.runtimes.sandboxing import (
    containers,
    engine,
    eventually,
    opened,
    sleepers,
    timed_out,
    unique_seconds,
    worker,
)

heavy = pytest.mark.heavy


def test_the_config_fills_in_what_a_task_leaves_open():
    runtime = Docker(image="default", images={"theirs": "ours"}, cpus=2, memory_mb=512)
    assert runtime.resolve(SandboxSpec(cpus=1)) == SandboxSpec(
        image="default", cpus=1, memory_mb=512, pids=4096, disk_mb=10240
    )
    assert runtime.resolve(SandboxSpec(image="theirs")).image == "ours"
    assert runtime.resolve(SandboxSpec(build="folder")).image is None
    with pytest.raises(ConfigError, match=r"set runtime\.image"):
        Docker().resolve(SandboxSpec())


async def test_a_missing_engine_is_said_plainly(tmp_path):
    with pytest.raises(ConfigError, match=f"no Docker engine answers at unix://{tmp_path}/none .*Start Docker"):
        await Docker(host=f"unix://{tmp_path}/none").probe()
    with pytest.raises(ConfigError, match="must be on this node"):
        await Docker(host="tcp://127.0.0.1:1").probe()


@heavy
async def test_limits_hold_and_a_timeout_works_when_no_pid_is_left(docker_runtime):
    seconds, run, secret = unique_seconds(), uuid.uuid4().hex, uuid.uuid4().hex
    async with opened(docker_runtime, run, cpus=0.5, memory_mb=64, pids=40, env={"KEY": secret}) as sandbox:
        quota = await sandbox.exec("cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu*/cpu.cfs_quota_us")
        assert quota.stdout.split()[0] == "50000"
        assert (await sandbox.exec(["python3", "-c", "b'x' * (200 << 20)"])).exit_code == 137
        bomb = f"while :; do sleep {seconds} & done"
        await timed_out(sandbox, bomb, lambda result: "Resource temporarily unavailable" in result.stderr)
        await eventually(lambda: not sleepers(seconds))
        assert (await sandbox.exec("true")).exit_code == 0
        with engine(docker_runtime) as client:
            details = client.inspect_container(containers(docker_runtime, run)[0])
        assert secret not in str(details) and details["HostConfig"]["NetworkMode"] == "none"


@heavy
async def test_more_long_commands_than_threads_run_at_once(docker_runtime):
    seconds = unique_seconds()
    async with opened(docker_runtime) as sandbox:
        commands = asyncio.gather(*(sandbox.exec(["sleep", seconds]) for _ in range(40)))
        await eventually(lambda: len(sleepers(seconds)) == 40)
        await sandbox.exec("pkill -x sleep")
        assert {result.exit_code for result in await commands} == {143}


@heavy
async def test_an_image_is_built_once_by_content_whoever_asks(docker_runtime, tiny_image, tmp_path):
    async def stamp(folder):
        async with opened(docker_runtime, build=tmp_path / folder) as sandbox:
            return (await sandbox.exec("cat /stamp")).stdout.strip()

    for folder, data in (("one", "same"), ("copy", "same"), ("other", "else")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "data").write_text(data + str(tmp_path))
        recipe = f"FROM {tiny_image}\nCOPY data /\nRUN sleep 1; cat /proc/sys/kernel/random/uuid >/stamp"
        (tmp_path / folder / "Dockerfile").write_text(recipe)
    body = f"async with opened(runtime, build='{tmp_path}/one') as s:\n print((await s.exec('cat /stamp')).stdout)"
    with worker(docker_runtime, body) as process:
        one, copy, other = await asyncio.gather(stamp("one"), stamp("copy"), stamp("other"))
        assert process.stdout.read().strip() == one == copy != other


@heavy
async def test_a_broken_image_fails_with_its_log_and_is_built_once_a_run(docker_runtime, tiny_image, tmp_path):
    async def failure(run, **spec):
        with pytest.raises(Failure) as caught:
            async with opened(docker_runtime, run, build=tmp_path, **spec):
                pass
        assert (caught.value.component, caught.value.retry) == ("image", False)
        return caught.value.message

    assert "Dockerfile does not exist" in await failure("run")
    recipe = f"FROM {tiny_image}\nRUN echo $((6 * 7)) $(cat /proc/sys/kernel/random/uuid); exit 9"
    (tmp_path / "Dockerfile").write_text(recipe)
    first = await failure("run")
    assert "\n42 " in first and "code: 9" in first
    body = (
        f"try:\n async with opened(runtime, 'run', build='{tmp_path}'): pass\nexcept Exception as e: print(e.message)"
    )
    with worker(docker_runtime, body) as process:
        assert process.stdout.read().strip() == first == await failure("run")
    assert await failure("next run") != first

    seconds = unique_seconds()
    (tmp_path / "Dockerfile").write_text(f"FROM {tiny_image}\nRUN sleep {seconds}")
    assert "not done in 1 s" in await failure("run", build_timeout=1)
    await eventually(lambda: not sleepers(seconds))


@heavy
async def test_an_image_is_pulled_once_and_needs_no_tar(docker_runtime, docker_host, tmp_path):
    async def round_trip(name):
        async with opened(docker_runtime, image=f"{address}/tiny") as sandbox:
            await sandbox.upload(tmp_path / "in", "/folder")
            await sandbox.download("/folder", tmp_path / name)
        return (tmp_path / name / "file").read_text()

    (tmp_path / "in").mkdir()
    (tmp_path / "in/file").write_text("text")
    dockerd = os.open(f"/proc/{Path(docker_host.removeprefix('unix://')).with_name('pid').read_text()}", os.O_RDONLY)
    listener, *spare = await sockets_of(dockerd)
    os.close(dockerd)
    for unused in spare:
        unused.close()
    with registry(listener) as (address, asked):
        assert await asyncio.gather(round_trip("a"), round_trip("b")) == ["text"] * 2
        assert len(asked) == len(set(asked)) == 2
        for image, message in ((f"{address}/missing", "manifest unknown"), (f"{address}/Bad Name", "not an image's")):
            with pytest.raises(Failure, match=message) as caught:
                async with opened(docker_runtime, image=image):
                    pass
            assert (caught.value.component, caught.value.retry) == ("image", False)


@heavy
async def test_reaping_finds_a_half_made_sandbox_and_spares_strangers(docker_runtime, base_image):
    await docker_runtime.reap()  # What other tests' killed workers have left.
    run = uuid.uuid4().hex
    body = f"""
import os
from rollout_farm.runtimes.docker.engine import Engine
Engine.attach = lambda *_: os.kill(os.getpid(), 9)
async with opened(runtime, {run!r}): pass
"""
    with worker(docker_runtime, body) as process:
        assert process.wait() == -signal.SIGKILL
    with engine(docker_runtime) as client:
        labels = [{}, {"rollout-farm.run": run}, {"rollout-farm.run": run, "rollout-farm.maker": "elsewhere-1-a"}]
        strangers = {client.create_container(base_image, "true", labels=each)["Id"] for each in labels}
        assert await docker_runtime.reap() == 1
        assert {container["Id"] for container in client.containers(all=True)} >= strangers
        assert len(containers(docker_runtime, run)) == 2
        for stranger in strangers:
            client.remove_container(stranger)
