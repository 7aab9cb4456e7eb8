import asyncio
import platform
import shutil
import socket
from contextlib import suppress

import psutil
import pytest

from rollout_farm.errors import ConfigError, Failure, Unexplained
from rollout_farm.runtimes.base import Evidence
from rollout_farm.runtimes.bubblewrap import Bubblewrap
from rollout_farm.runtimes.spec import SandboxSpec
from tests.fixtures.sandboxes import BASE_IMAGE, TINY_IMAGE, TOOLS, program
from tests.runtimes.registry import registry, shell_layer, write_oci_archive
from tests.runtimes.sandboxing import (
    AS_ORDINARY_USER,
    children,
    eventually,
    opened,
    server,
    sleepers,
    unique_seconds,
    worker,
)


@pytest.fixture
def daemonless(tmp_path, monkeypatch):
    """Parses a config whose folder is `tmp_path`, on a node with no engine and an empty cache."""
    program("bwrap")
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))
    return lambda **keys: Bubblewrap.parse({"host": f"unix://{tmp_path}/none", **keys}, tmp_path)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"compose": "compose.yaml"}, "'compose'"),
        ({"cpus": 1}, "'cpus'"),
        ({"memory_mb": 1}, "'memory_mb'"),
        ({"pids": 1}, "'pids'"),
        ({"image": "dir:/"}, "only the config may name"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(spec, message, monkeypatch):
    monkeypatch.setattr("rollout_farm.runtimes.bubblewrap.cgroups.find_parents", dict)
    with pytest.raises(ConfigError, match=message):
        Bubblewrap(image="debian").resolve(SandboxSpec(**spec))


async def test_an_archive_is_unpacked_once_for_all_its_sandboxes(daemonless, tmp_path):
    async def rollout():
        async with opened(runtime, image="task/image") as sandbox:
            return (await sandbox.exec("echo $PWD $A")).stdout

    write_oci_archive(tmp_path / "image.tar", [shell_layer()], {"WorkingDir": "/app", "Env": ["A=b=c", "odd.name=1"]})
    runtime = daemonless(images={"task/image": "archive:image.tar"})
    assert await asyncio.gather(rollout(), rollout(), rollout()) == ["/app b=c\n"] * 3
    assert len(list((tmp_path / "cache/roots").iterdir())) == 1


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("archive:missing.tar", "not on this node"),
        ("archive:junk.tar", "cannot unpack"),
        ("dir:empty", "must have /bin/sh"),
    ],
)
async def test_an_image_that_cannot_work_is_not_retried(daemonless, tmp_path, image, message):
    (tmp_path / "junk.tar").write_text("junk")
    (tmp_path / "empty").mkdir()
    with pytest.raises(Failure, match=message) as caught:
        async with opened(daemonless(image=image)):
            pass
    assert (caught.value.component, caught.value.retry) == ("image", False)


@pytest.mark.heavy
@pytest.mark.parametrize("puller", ["skopeo", "podman"])
async def test_with_no_engine_an_image_is_pulled_by_what_is_installed(daemonless, tmp_path, monkeypatch, puller):
    program(puller)
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: which(name) if name in (puller, "bwrap") else None)
    with registry(socket.socket()) as (address, _):
        (folder := tmp_path / ".config/containers").mkdir(parents=True)
        (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true')
        (folder / "storage.conf").write_text(f'[storage]\ndriver="vfs"\ngraphroot="{folder}/a"\nrunroot="{folder}/b"')
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        async with opened(daemonless(image=f"{address}/tiny")) as sandbox:
            assert (await sandbox.exec("echo $ORIGIN")).stdout == "registry\n"
        with pytest.raises(Failure, match="manifest unknown") as caught:
            async with opened(daemonless(image=f"{address}/missing")):
                pass
    assert not caught.value.retry


async def test_the_node_s_device_files_can_be_used_but_not_changed(bubblewrap_runtime):
    async with opened(bubblewrap_runtime) as sandbox:
        result = await sandbox.exec("echo x >/dev/null && python3 -c 'import os; os.openpty()' && chmod 666 /dev/null")
    assert "Read-only file system" in result.stderr


@pytest.mark.heavy
def test_without_root_on_the_node_other_users_are_refused(bubblewrap_runtime):
    body = "try:\n async with opened(runtime, user='nobody'): pass\nexcept Exception as error:\n print(error)"
    with worker(bubblewrap_runtime, body, AS_ORDINARY_USER) as process:
        assert "no user but root, so no 'nobody'" in process.stdout.read()


async def test_sandboxes_share_one_fork_server_which_ends_with_the_last(bubblewrap_runtime):
    async with opened(bubblewrap_runtime) as first:
        async with opened(bubblewrap_runtime):
            (fork_server,) = children("fork_server.py")
        assert (await first.exec("echo still")).stdout == "still\n"
        assert children("fork_server.py") == [fork_server]
    assert not fork_server.is_running()


async def test_a_command_holds_no_descriptor_of_the_fork_server_s_or_of_another_sandbox(bubblewrap_runtime):
    async with opened(bubblewrap_runtime) as other, other.spawn(["cat"]), opened(bubblewrap_runtime) as sandbox:
        assert (await sandbox.exec(["ls", "/proc/self/fd"])).stdout.split() == ["0", "1", "2", "3"]  # 3 is the folder


async def test_commands_go_on_when_the_fork_server_is_killed(bubblewrap_runtime):
    async with opened(bubblewrap_runtime) as sandbox, sandbox.spawn(["cat"]) as cat:
        (fork_server,) = children("fork_server.py")
        fork_server.kill()
        await eventually(lambda: fork_server.status() == psutil.STATUS_ZOMBIE)
        assert (await sandbox.exec("echo new")).stdout == "new\n"
        await cat.write(b"old")
        assert await cat.read() == b"old"


@pytest.mark.heavy
async def test_more_commands_at_once_than_the_fork_server_s_socket_holds_all_run(bubblewrap_runtime):
    async with opened(bubblewrap_runtime) as sandbox:
        (fork_server,) = children("fork_server.py")
        fork_server.suspend()
        asyncio.get_running_loop().call_later(0.3, fork_server.resume)
        results = await asyncio.gather(*(sandbox.exec(["echo", str(number)]) for number in range(120)))
    assert [int(result.stdout) for result in results] == list(range(120))


async def test_an_image_s_links_lead_the_workdir_and_the_way_to_mounts_into_the_sandbox(daemonless, tmp_path):
    (tmp_path / "node/mounted").mkdir(parents=True)
    (tmp_path / "node").chmod(0o700)
    shutil.copytree(TOOLS / "tiny", tmp_path / "image", symlinks=True)
    (tmp_path / "image/link").symlink_to(tmp_path / "node")
    spec = {"workdir": "/link/a/b", "mounts": [tmp_path / "node/mounted"]}
    async with opened(daemonless(image="dir:image"), **spec) as sandbox:
        assert (await sandbox.exec("pwd -P")).stdout == f"{tmp_path}/node/a/b\n"
        assert (await sandbox.exec(["ls", f"{tmp_path}/node/mounted"], user="nobody")).exit_code == 0
    assert [path.name for path in (tmp_path / "node").iterdir()] == ["mounted"]
    assert (tmp_path / "node").stat().st_mode & 0o777 == 0o700


async def test_a_workdir_that_cannot_be_made_is_not_retried(bubblewrap_runtime):
    with pytest.raises(Failure, match=r"cannot make the workdir /etc/passwd/a: .*Not a directory") as caught:
        async with opened(bubblewrap_runtime, workdir="/etc/passwd/a"):
            pass
    assert not caught.value.retry


@pytest.mark.parametrize("image", [None, BASE_IMAGE])
@pytest.mark.parametrize(
    "fill",
    [
        *(f"cat /dev/zero >{path}" for path in ("/tmp/a", "/usr/share/a", "/dev/shm/a", "/etc/hosts")),
        "cd /tmp; seq 9999 | xargs touch",
    ],
)
async def test_a_sandbox_that_fills_its_disk_harms_no_other(bubblewrap_runtime, image, fill):
    runtime = bubblewrap_runtime if image else Bubblewrap()
    async with opened(runtime, disk_mb=4) as greedy, opened(runtime, disk_mb=4) as modest:
        assert "No space left" in (await greedy.exec(fill)).stderr
        assert "Read-only" in (await greedy.exec("touch /dev/a")).stderr
        assert (await modest.exec("head -c 3000000 /dev/zero >/tmp/a")).exit_code == 0
        evidence = await greedy.evidence()
        assert "4 MB" in evidence.over_limit and not evidence.outside
        assert await modest.evidence() == Evidence()


async def test_with_no_limit_set_its_files_get_a_part_of_the_node_s_memory(bubblewrap_runtime):
    async with opened(bubblewrap_runtime) as sandbox:
        size = int((await sandbox.exec("df -B1 --output=size /tmp")).stdout.split()[1])
    assert 0 < size <= psutil.virtual_memory().total / 8


@pytest.mark.heavy
@pytest.mark.parametrize(
    "command",
    [
        "rm /bin/sh",
        "kill -9 -1",
        "kill -9 $PPID",
        "for signal in INT TERM KILL SEGV; do kill -$signal 1; done; kill -9 -1",
        "prlimit --pid 1 --cpu=0; kill -9 -1",
        "rm -rf /bin /etc /tmp",
    ],
)
async def test_nothing_that_a_command_does_is_evidence_of_a_fault_outside(bubblewrap_runtime, command):
    async with opened(bubblewrap_runtime, image=TINY_IMAGE if command.startswith("rm -rf") else None) as sandbox:
        for line in (command, "ls"):
            with suppress(Unexplained):
                await sandbox.exec(line)
        assert await sandbox.evidence() == Evidence()
    assert await sandbox.evidence() == Evidence()


async def test_the_first_process_and_the_user_s_key_rings_are_out_of_reach(bubblewrap_runtime):
    keyctl = {"x86_64": 250, "aarch64": 219}[platform.machine()]
    ask = f"import ctypes; print(ctypes.CDLL(None).syscall({keyctl}, 0, -4, 0))"  # For the user's ring's number.
    async with opened(bubblewrap_runtime) as sandbox:
        assert (await sandbox.exec(["python3", "-c", ask])).stdout == "-1\n"
        assert "not permitted" in (await sandbox.exec("prlimit --pid 1 --cpu=0")).stderr
        assert "denied" in (await sandbox.exec(": </proc/1/mem")).stderr
        assert (await sandbox.exec("prlimit --pid $$ --cpu=99")).exit_code == 0


@pytest.mark.parametrize("victim", ["our helper", "bwrap", "the first process"])
async def test_a_sandbox_that_is_killed_from_outside_says_so(bubblewrap_runtime, victim):
    async with opened(bubblewrap_runtime) as sandbox:
        (bwrap,) = children("--as-pid-1", recursive=True)
        seconds = unique_seconds()
        running = asyncio.create_task(sandbox.exec(["sleep", seconds]))
        await eventually(lambda: sleepers(seconds))
        {"our helper": bwrap.parent(), "bwrap": bwrap, "the first process": bwrap.children()[0]}[victim].kill()
        for command in (running, sandbox.exec("true")):
            with pytest.raises(Failure, match="killed from outside") as caught:
                await command
            assert not isinstance(caught.value, Unexplained)
    assert (await sandbox.evidence()).outside


@pytest.mark.heavy
async def test_a_build_reaches_only_what_the_set_up_policy_allows(bubblewrap_runtime, base_image, tmp_path):
    async with server("127.0.0.2") as (port, requests):
        runtime = bubblewrap_runtime.model_copy(update={"reachable": (f"127.0.0.2:{port}",)})
        for mode, got in (("none", ""), ("open", "hello")):
            (tmp_path / "Dockerfile").write_text(f"FROM {base_image}\nRUN curl -fs 127.0.0.2:{port}/{mode} >/got; :")
            async with opened(runtime, build=tmp_path, network={"setup": {"mode": mode}}) as sandbox:
                assert (await sandbox.exec("cat /got")).stdout == got
    assert len(requests) == 1


@pytest.mark.heavy
async def test_an_image_s_setuid_programs_work_and_gain_only_what_root_has(bubblewrap_runtime, base_image, tmp_path):
    (mounted := tmp_path / "mounted").mkdir()
    shutil.copy(TOOLS / "base/usr/bin/id", mounted)
    (mounted / "id").chmod(0o4755)
    (tmp_path / "Dockerfile").write_text(f"FROM {base_image}\nRUN cp /usr/bin/id /bin/grep / && chmod u+s /id /grep")
    async with opened(bubblewrap_runtime, build=tmp_path, user="nobody", mounts=[mounted]) as sandbox:
        assert (await sandbox.exec(f"id -u; /id -u; {mounted}/id -u")).stdout.split() == ["65534", "0", "65534"]
        powers = "-E 'CapEff|Seccomp:' /proc/self/status"
        assert (await sandbox.exec(f"/grep {powers}")).stdout == (await sandbox.exec(f"grep {powers}", user="0")).stdout


async def test_with_no_image_setuid_programs_gain_nothing_and_any_user_may_use_a_low_port(bubblewrap_runtime):
    async with opened(Bubblewrap()) as sandbox:
        assert (await sandbox.exec("grep NoNewPrivs /proc/self/status")).stdout.split() == ["NoNewPrivs:", "1"]
    async with opened(bubblewrap_runtime, user="nobody") as sandbox:
        assert (await sandbox.exec(["python3", "-c", "import socket; socket.socket().bind(('', 80))"])).exit_code == 0
