import asyncio
import shutil
import socket

import pytest

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.bubblewrap import Bubblewrap
from rollout_farm.runtimes.spec import SandboxSpec
from tests.fixtures.sandboxes import program
from tests.runtimes.registry import registry, shell_layer, write_oci_archive
from tests.runtimes.sandboxing import AS_ORDINARY_USER, opened, worker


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
def test_what_it_cannot_honour_is_refused_by_name(spec, message):
    with pytest.raises(ConfigError, match=message):
        Bubblewrap(image="debian").resolve(SandboxSpec(**spec))


async def test_a_node_without_the_program_is_told_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="install the package 'bubblewrap'"):
        await Bubblewrap().probe()


async def test_an_archive_is_unpacked_once_for_all_its_sandboxes(daemonless, tmp_path):
    async def rollout():
        async with opened(runtime, image="task/image") as sandbox:
            return (await sandbox.exec("echo $PWD $A")).stdout

    write_oci_archive(tmp_path / "image.tar", [shell_layer()], {"WorkingDir": "/app", "Env": ["A=b=c"]})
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
