"""What a sandbox does to itself is never an outside fault, and what happens to it from outside always is."""

import asyncio
import socket
import struct
import uuid
from contextlib import asynccontextmanager, suppress

import pytest

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes.base import Downloads, Evidence
from rollout_farm.runtimes.docker.engine import Attachment, Engine
from rollout_farm.runtimes.spec import Network
from tests.runtimes.sandboxing import containers, engine, eventually, opened, sleepers, unique_seconds

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("kind", ["docker", "podman"])
async def test_killing_processes_from_inside_is_a_result(request, kind):
    async with opened(request.getfixturevalue(f"{kind}_runtime")) as sandbox:
        for command in ("kill -9 -1", "kill -9 0", "pkill -9 cat; sleep 0.1"):
            assert (await sandbox.exec(command)).exit_code in (0, 137), command
        await sandbox.exec("for signal in INT TERM HUP QUIT KILL; do kill -$signal 1; done; kill -INT -1")
        assert (await sandbox.exec("rm /bin/cat")).exit_code == 0
        assert (await sandbox.exec("true")).exit_code in (0, 137)  # BusyBox has it built in.
        assert await sandbox.evidence() == Evidence()


async def test_a_sandbox_wrecked_from_inside_is_unexplained(docker_runtime, tmp_path, monkeypatch):
    async with opened(docker_runtime, user="nobody", memory_mb=64) as sandbox:
        assert (await sandbox.exec(["python3", "-c", "b'x' * (200 << 20)"])).exit_code == 137
        for wreck, user in (("rm /etc/passwd", None), ("ln -sf true /bin/sh", "0")):
            await sandbox.exec(wreck, user="0")
            with pytest.raises(Unexplained):
                await sandbox.exec("ls", user=user)
        assert await sandbox.evidence() == Evidence()
    async with opened(docker_runtime) as sandbox:
        await sandbox.exec("rm /bin/sh")
        for work in (sandbox.exec("ls"), sandbox.read_file("/etc/passwd"), sandbox.upload(tmp_path, "/tests")):
            with pytest.raises(Unexplained):
                await work
        assert await sandbox.evidence() == Evidence()
    async with opened(docker_runtime) as sandbox:
        monkeypatch.setattr("rollout_farm.runtimes.init.TIMEOUT", 0.2)
        with pytest.raises(Unexplained):
            await sandbox.exec("kill -STOP -1; sleep 99", timeout=1.5)
        assert await sandbox.evidence() == Evidence()


async def test_a_fork_bomb_is_no_outside_fault(docker_runtime):
    async with opened(docker_runtime, pids=20) as sandbox:
        bomb = "import os, time\nwhile True:\n try: os.fork()\n except OSError: time.sleep(0.02)"
        for command in (f"python3 -c '{bomb}' & sleep 0.5", "ls", "ls"):
            with suppress(Unexplained):
                await sandbox.exec(command, timeout=5)
        assert await sandbox.evidence() == Evidence()


async def test_a_sandbox_that_its_own_memory_limit_ends_is_over_its_limit(docker_runtime):
    async with opened(docker_runtime, memory_mb=32) as sandbox:
        with pytest.raises(Unexplained, match="memory limit of 32 MB"):
            await sandbox.exec("echo 1000 >/proc/1/oom_score_adj; cat /dev/zero >/dev/shm/file; sleep 20")
        assert (await sandbox.evidence()).outside is None


@pytest.mark.parametrize("kind", ["docker", "podman"])
async def test_a_container_that_is_restarted_between_commands_was_harmed_from_outside(request, kind):
    runtime, run = request.getfixturevalue(f"{kind}_runtime"), uuid.uuid4().hex
    async with opened(runtime, run) as sandbox:
        with engine(runtime) as client:
            await asyncio.to_thread(client.restart, containers(runtime, run)[0], timeout=0)
        assert not await sandbox.alive()
        assert (await sandbox.evidence()).outside


@pytest.mark.parametrize("harm", ["kill", "remove"])
async def test_a_container_that_is_ended_from_outside_is_a_failure(docker_runtime, harm):
    run, seconds = uuid.uuid4().hex, unique_seconds()
    async with opened(docker_runtime, run) as sandbox:
        command = asyncio.create_task(sandbox.exec(["sleep", seconds]))
        await eventually(lambda: sleepers(seconds))
        (container,) = containers(docker_runtime, run)
        with engine(docker_runtime) as client:
            client.kill(container) if harm == "kill" else client.remove_container(container, force=True)
        for work in (command, sandbox.exec("true"), sandbox.read_file("/etc/passwd")):
            with pytest.raises(Failure, match=r"killed from outside|was removed") as caught:
                await work
            assert type(caught.value) is Failure
        assert (await sandbox.evidence()).outside


async def test_a_sidecar_that_exits_is_no_fault_but_one_that_is_killed_is(docker_runtime, tiny_image, tmp_path):
    run, sidecar = uuid.uuid4().hex, f"{{image: '{tiny_image}', command: %s}}"
    (tmp_path / "compose.yaml").write_text(f"services: {{a: {sidecar % 'sleep 999'}, b: {sidecar % 'sh -c false'}}}")
    async with opened(docker_runtime, run, compose=tmp_path / "compose.yaml") as sandbox:
        assert await sandbox.evidence() == Evidence()
        with engine(docker_runtime) as client:
            client.kill(next(each for each in containers(docker_runtime, run) if each["Command"] == "sleep 999"))
        assert (await sandbox.evidence()).outside == "the service 'a' was killed from outside"


@pytest.mark.parametrize("seconds", [0.2, 99])
async def test_a_stream_that_is_dropped_is_a_failure_and_not_a_kill(docker_runtime, monkeypatch, seconds):
    async def pump(self, stdout, stderr):
        async def cut(data):
            await stdout(data)
            if b"begun" in data:
                with socket.fromfd(self._stream.fd, socket.AF_UNIX, socket.SOCK_STREAM) as connection:
                    connection.shutdown(socket.SHUT_RDWR)

        await real_pump(self, cut, stderr)

    real_pump = Attachment.pump
    monkeypatch.setattr(Attachment, "pump", pump)
    monkeypatch.setattr("rollout_farm.runtimes.docker.faults.EXIT_TIMEOUT", 1)
    async with opened(docker_runtime) as sandbox:
        with pytest.raises(Failure, match="dropped the stream") as caught:
            await sandbox.exec(f"echo begun; sleep {seconds}")
        assert type(caught.value) is Failure and "dropped" in (await sandbox.evidence()).outside


async def test_the_evidence_of_a_healthy_sandbox_asks_the_engine_nothing(docker_runtime, monkeypatch):
    async with opened(docker_runtime) as sandbox:
        with monkeypatch.context() as patch:
            patch.delattr(Engine, "call")
            assert await sandbox.evidence() == Evidence()


ANSWERS = {
    "whole": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    "chunked": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
    "unsized": b"HTTP/1.0 200 OK\r\n\r\nok",
    "missing": b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n",
    "cached": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
    "down": b"HTTP/1.1 503 Unavailable\r\nContent-Length: 0\r\n\r\n",
    "banned": b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n",
    "busy": b"HTTP/1.1 429 Too Many\r\nContent-Length: 0\r\n\r\n",
    "short": b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nok",
    "short-chunked": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n",
    "reset": b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nok",
    "empty": b"",
    "silent": b"",
}


@asynccontextmanager
async def mirror():
    """Gives its port. The path names the answer."""

    async def answer(reader, writer):
        with suppress(OSError, EOFError, asyncio.CancelledError):
            name = (await reader.readuntil(b"\r\n\r\n")).split()[1][1:].decode()
            writer.write(ANSWERS[name])
            await (done.wait() if name == "silent" else asyncio.sleep(0.05 * (name == "reset")))
            if name == "reset":
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.close()

    done = asyncio.Event()
    async with await asyncio.start_server(answer, "127.0.0.2", 0) as listener:
        yield listener.sockets[0].getsockname()[1]
        done.set()


async def test_the_gateway_counts_the_downloads_that_fail_and_no_others(bubblewrap_runtime, monkeypatch):
    async def resolve(host):
        if host == "nowhere.test":
            raise socket.gaierror("no such name")
        return await real_resolve("127.0.0.2")

    from rollout_farm.runtimes.gateway import resolve as real_resolve

    monkeypatch.setattr("rollout_farm.runtimes.gateway.resolve", resolve)
    with socket.socket() as closed:
        closed.bind(("127.0.0.2", 0))
        async with mirror() as port:
            ports = (port, closed.getsockname()[1])
            runtime = bubblewrap_runtime.model_copy(update={"reachable": tuple(f"127.0.0.2:{each}" for each in ports)})
            async with opened(runtime) as sandbox:
                lines = [f"curl -m {0.5 if name == 'silent' else 60} {name}.test:{port}/{name}" for name in ANSWERS]
                lines += [f"curl -p tunnel-{name}.test:{port}/{name}" for name in ("whole", "reset", "empty")]
                lines += [f"curl -I head.test:{port}/short", f"curl closed.test:{ports[1]}", "curl nowhere.test"]
                await sandbox.exec("; ".join([*lines, "curl private.test:9"]))
                downloads = (await sandbox.evidence()).downloads
    counts = {host.partition(".")[0]: (each.tries, each.failures) for host, each in downloads.items()}
    good = ["whole", "chunked", "unsized", "missing", "cached", "head", "tunnel-whole"]
    bad = [*ANSWERS.keys() - good, "tunnel-reset", "tunnel-empty", "closed", "nowhere"]
    assert counts == dict.fromkeys(good, (1, 0)) | dict.fromkeys(bad, (1, 1))
    assert downloads[f"down.test:{port}"].fault == f"down.test:{port}: it answered 503"


async def test_a_refusal_counts_only_if_the_config_denies_a_grader_what_its_task_allows(bubblewrap_runtime):
    none = Network(mode="none")
    runtime = bubblewrap_runtime.model_copy(update={"ceilings": {"agent": none, "grading": none}})
    async with opened(runtime) as sandbox:
        for phase in ("agent", "grading"):
            await sandbox.set_network(runtime.tighten(phase, Network(mode="allowlist", hosts=["wanted.test"])))
            await sandbox.exec("curl wanted.test other.test")
        fault = "wanted.test:80: the task allows it, but the config does not: the network policy is 'none'"
        assert (await sandbox.evidence()).downloads == {"wanted.test:80": Downloads(1, 1, fault)}
