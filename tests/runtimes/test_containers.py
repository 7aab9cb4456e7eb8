"""What the runtimes with images promise beyond the contract."""

import asyncio
import uuid
from ipaddress import ip_address

import psutil
import pytest

from rollout_farm.errors import Failure
from rollout_farm.runtimes.init import INIT
from rollout_farm.runtimes.spec import Network
from rollout_farm.runtimes.subprocess import Subprocess
from tests.runtimes.sandboxing import AS_ORDINARY_USER, eventually, opened, server, sleepers, unique_seconds, worker

pytestmark = pytest.mark.heavy

OPEN, NONE = Network(mode="open"), Network(mode="none")


@pytest.fixture(params=["bubblewrap", "docker"])
def runtime(request):
    return request.getfixturevalue(f"{request.param}_runtime")


def allow(*hosts):
    return Network(mode="allowlist", hosts=hosts)


async def test_a_sandbox_shares_no_file_with_the_node_or_the_next_sandbox(runtime, tmp_path):
    (tmp_path / "answer").write_text("42")
    async with opened(runtime) as first, opened(runtime) as second:
        assert (await first.exec("rm /usr/bin/git && touch /mine")).exit_code == 0
        assert (await first.exec("test -e /mine")).exit_code == 0
        assert (await second.exec(f"test -e /usr/bin/git -a ! -e /mine -a ! -e {tmp_path}")).exit_code == 0
        capabilities = int((await first.exec("grep CapEff /proc/self/status")).stdout.split()[1], 16)
        assert capabilities and not capabilities & (1 << 21 | 1 << 12 | 1 << 19)  # SYS_ADMIN, NET_ADMIN, SYS_PTRACE


async def test_an_image_keeps_its_user_workdir_and_variables_but_not_its_entrypoint(runtime, tiny_image, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        f"FROM {tiny_image}\nRUN echo agent:x:1234:1234::/home/agent:/bin/sh >>/etc/passwd && rm /bin/vi\n"
        "ENV FROM_IMAGE=yes\nWORKDIR /home/agent\n"
        'USER agent\nENTRYPOINT ["sh", "-c", "exit 1"]\n'
    )
    async with opened(runtime, build=tmp_path) as sandbox:
        result = await sandbox.exec("echo $(id -un) $PWD $HOME $FROM_IMAGE; ls /bin/vi; command -v python3")
        assert result.stdout == "agent /home/agent /home/agent yes\n"
        assert (await sandbox.exec("echo $(id -u) $HOME", user="root")).stdout == "0 /root\n"
        await sandbox.write_file("/new/folder/file", "text")
        await sandbox.upload(tmp_path, "/tests")
        owners = await sandbox.exec("stat -c %u /new /new/folder/file /tests /tests/Dockerfile /etc")
        assert owners.stdout.split() == ["1234"] * 4 + ["0"]
        for _ in range(5):
            with pytest.raises(Failure, match="stranger"):
                await sandbox.exec("true", user="stranger")


async def test_any_user_reads_a_mount_under_a_private_folder_and_none_writes_it(runtime, tiny_image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {tiny_image}\nRUN mkdir -p {tmp_path} && chmod 700 {tmp_path}\n")
    (harness := tmp_path / "harness").mkdir()
    (harness / "program").write_text("text")
    async with opened(runtime, build=tmp_path, mounts=[harness], user="nobody", workdir="/a/b") as sandbox:
        assert (await sandbox.exec(f"touch mine && pwd && cat {harness}/program")).stdout == "/a/b\ntext"
        assert "Read-only" in (await sandbox.exec(f"touch {harness}/program", user="root")).stderr


async def test_a_user_that_the_image_lacks_is_not_retried(runtime):
    with pytest.raises(Failure, match="user 'stranger'") as caught:
        async with opened(runtime, user="stranger"):
            pass
    assert not caught.value.retry


async def test_a_sandbox_survives_a_command_that_kills_all_it_can(runtime):
    async with opened(runtime) as sandbox:
        await sandbox.exec("kill -9 -1")
        assert (await sandbox.exec("sleep 99", timeout=0.1)).timed_out
        orphan = int((await sandbox.exec("sleep 0.1 & echo $!")).stdout)
        reaped = await sandbox.exec(f"while [ -e /proc/{orphan} ]; do sleep 0.05; done", timeout=60)
        assert reaped.exit_code == 0


async def test_a_sandbox_that_dies_is_a_failure_and_not_a_result(runtime):
    orphan, seconds = unique_seconds(), unique_seconds()
    async with opened(runtime) as sandbox:
        await sandbox.exec(f"sleep {orphan} &")
        command = asyncio.create_task(sandbox.exec(["sleep", seconds]))
        await eventually(lambda: sleepers(orphan) and sleepers(seconds))
        first = sleepers(orphan)[0].parent()
        assert first.cmdline()[:3] == list(INIT)
        first.kill()
        with pytest.raises(Failure, match="ended while a command ran"):
            await command
        assert not await sandbox.alive()


async def test_a_transfer_that_stalls_or_breaks_is_a_failure_and_not_a_missing_file(runtime, monkeypatch):
    async with opened(runtime) as sandbox:
        await sandbox.write_file("/usr/bin/head", "#!/bin/sh\nkill -9 0", mode=0o755)
        with pytest.raises(Failure, match="/etc/passwd: its transfer broke off"):
            await sandbox.read_file("/etc/passwd")
        await sandbox.write_file("/usr/bin/head", "#!/bin/sh\nsleep 999", mode=0o755)
        monkeypatch.setattr("rollout_farm.runtimes.container.FILE_TIMEOUT", 0.1)
        with pytest.raises(Failure, match=r"/etc/passwd: its transfer took over 0\.1 s"):
            await sandbox.read_file("/etc/passwd")


async def test_secrets_are_in_no_argument_list(runtime):
    secret, seconds = uuid.uuid4().hex, unique_seconds()
    async with (
        opened(runtime, env={"ONE": secret}) as sandbox,
        sandbox.spawn(["sleep", seconds], env={"TWO": secret}),
    ):
        await eventually(lambda: [list(p.environ().values()).count(secret) for p in sleepers(seconds)] == [2])
        assert not [p for p in psutil.process_iter(["cmdline"]) if secret in str(p.info["cmdline"])]


async def test_the_policy_changes_on_a_live_sandbox(runtime, monkeypatch):
    async def resolve(host):
        looked_up.append(host)
        return [ip_address("127.0.0.2")]

    async def get(host, *options):
        return (await sandbox.exec(["curl", "-s", *options, f"http://{host}:{port}/answer?q=1"])).stdout

    looked_up = []
    monkeypatch.setattr("rollout_farm.runtimes.gateway.resolve", resolve)
    async with server("127.0.0.2") as (port, requests), server() as (proxy_port, _):
        runtime = runtime.model_copy(update={"reachable": (f"127.0.0.2:{port}",)})
        async with opened(runtime) as sandbox:
            proxy = await sandbox.expose(f"http://127.0.0.1:{proxy_port}")
            assert await get("answers.test") == await get("answers.test", "--proxytunnel") == "hello"
            assert requests[0].startswith(f"GET /answer?q=1 HTTP/1.1\r\nHost: answers.test:{port}\r\n")
            assert await get("127.0.0.2", "--noproxy", "*") == ""

            await sandbox.set_network(allow("*.mirror.test"))
            assert await get("pypi.mirror.test") == "hello"
            requests.clear(), looked_up.clear()
            assert "the network policy is 'allowlist'" in await get("answers.test")
            assert await get("evilmirror.test", "--proxytunnel") == ""

            await sandbox.set_network(NONE)
            assert "the network policy is 'none'" in await get("pypi.mirror.test")
            assert not requests and not looked_up
            assert (await sandbox.exec(["curl", "-s", proxy])).stdout == "hello"
            assert (await sandbox.exec(["curl", "-s", "--noproxy", "", proxy])).stdout == "hello"

            await sandbox.set_network(allow("127.0.0.0/24"))
            assert await get("127.0.0.2") == "hello"


async def test_tightening_the_policy_cuts_open_connections(runtime):
    async with server("127.0.0.2") as (port, _):
        runtime = runtime.model_copy(update={"reachable": (f"127.0.0.2:{port}",)})
        async with (
            opened(runtime) as sandbox,
            sandbox.spawn(["curl", "-sN", f"http://127.0.0.2:{port}/hold"]) as download,
        ):
            assert await download.read() == b"held"
            await sandbox.set_network(NONE)
            assert await download.wait() in (18, 56)


async def test_the_config_tightens_the_set_up_policy_and_open_leaves_out_the_node(runtime):
    async with server("127.0.0.2") as (port, requests):
        runtime = runtime.model_copy(update={"ceilings": {"setup": NONE}})
        async with opened(runtime, network={"setup": OPEN}) as sandbox:
            command = f"curl -s http://127.0.0.2:{port}"
            assert "the network policy is 'none'" in (await sandbox.exec(command)).stdout
            for network in (OPEN, allow("127.0.0.2")):
                await sandbox.set_network(network)
                assert "no connection to 127.0.0.2" in (await sandbox.exec(command)).stdout
            assert "this is an HTTP proxy" in (await sandbox.exec("curl -s $http_proxy")).stdout
    assert not requests


async def test_exposing_works_without_root_on_the_node(runtime):
    async with server() as (port, _):
        body = f"""
async with opened(runtime, workdir="/app") as sandbox:
    await sandbox.write_file("file", "text")
    urls = [await sandbox.expose(f"http://127.0.0.1:{{port}}") for port in (1, 2, 3, {port})]
    print((await sandbox.exec(f"curl -s {{urls[-1]}}; cat file; id -u")).stdout)
"""
        with worker(runtime, body, AS_ORDINARY_USER) as process:
            assert (await asyncio.to_thread(process.stdout.read)).strip() == "hellotext0"


async def test_names_in_the_sandboxs_hosts_file_hold_through_the_proxy(runtime, tiny_image):
    async with server("127.0.0.2") as (port, requests):
        runtime = runtime.model_copy(update={"reachable": (f"127.0.0.2:{port}",)})
        async with opened(runtime, image=tiny_image, network={"setup": allow("shop.test")}) as sandbox:
            await sandbox.exec("echo plum >/tmp/fruit; httpd -p 127.0.0.3:8123 -h /tmp")
            get = "wget -q -O - http://orchard.test:8123/fruit"
            assert "403" in (await sandbox.exec(get)).stderr
            lines = "# 127.0.0.9 orchard.test\n127.0.0.3 a Orchard.test\n127.0.0.2 blocked.test\n192.0.2.1 shop.test"
            await sandbox.exec(f"echo '{lines}' >>/etc/hosts")
            assert (await sandbox.exec(get)).stdout == "plum\n"
            # Its loopback is not the node's, and an allowed name opens no other address.
            assert "502" in (await sandbox.exec(f"wget -q http://blocked.test:{port}")).stderr
            assert "403" in (await sandbox.exec("wget -q http://shop.test")).stderr
    assert not requests


async def test_root_has_the_capabilities_that_servers_need(runtime):
    async with opened(runtime) as sandbox:
        capabilities = int((await sandbox.exec("grep CapEff /proc/self/status")).stdout.split()[1], 16)
        assert capabilities | 1 << 27 | 1 << 31 == 0xA80425FB  # Docker's, with or without MKNOD and SETFCAP.
        # As sshd does before a login, and ping.
        steps = "socket.socket(type=socket.SOCK_RAW, proto=1); os.chroot('/tmp'); os.setgroups([]); os.setuid(65534)"
        assert (await sandbox.exec(["python3", "-c", f"import os, socket; {steps}"])).exit_code == 0


@pytest.mark.parametrize("kind", ["bubblewrap", "subprocess"])
def test_the_workers_signals_and_limits_do_not_reach_commands(bubblewrap_runtime, kind):
    body = """
import os, resource, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
os.umask(0o077)
for kind, soft in ((resource.RLIMIT_NOFILE, 256), (resource.RLIMIT_STACK, 4 << 20), (resource.RLIMIT_CPU, 999)):
    resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
async with opened(runtime) as sandbox:
    print((await sandbox.exec(["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"])).stdout)
    print((await sandbox.exec("umask; ulimit -s; ulimit -t; ulimit -n")).stdout)
"""
    with worker(bubblewrap_runtime if kind == "bubblewrap" else Subprocess(), body) as process:
        _, blocked, _, ignored, *limits, files = process.stdout.read().split()
    assert int(blocked, 16) == 0 == int(ignored, 16) & 0x7FFFFFFF  # The C library keeps the next two for itself.
    assert kind == "subprocess" or (limits == ["0022", "8192", "unlimited"] and int(files) > 256)
