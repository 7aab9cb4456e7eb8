"""What `modal` and `prime` promise beyond the contract. The SDKs are real, and the services are stand-ins."""

import asyncio
import hashlib
import os
import socket
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace

import pytest

from rollout_farm.cli.running import clean
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, Failure, Unexplained
from rollout_farm.farm.preflight import survey
from rollout_farm.runtimes.remote import bundles
from rollout_farm.runtimes.remote.modal import Modal
from rollout_farm.runtimes.remote.pacing import take_turn
from rollout_farm.runtimes.remote.prime import Prime
from rollout_farm.runtimes.spec import Network, SandboxSpec
from tests.fixtures.rig import RUN
from tests.fixtures.sandboxes import BASE_IMAGE, TINY_IMAGE
from tests.harnesses.agents.chores import ChoreWithTool, chore, play
from tests.runtimes.sandboxing import eventually, opened, sleepers, unique_seconds, worker

heavy = pytest.mark.heavy
OPEN, NONE = Network(mode="open"), Network(mode="none")
BLOCK = {"any": {"redirect": {"block": {}}}}
AS_SENT = {"modal": {"open": [{"any": {}}], "none": [BLOCK]}, "prime": {"open": None, "none": []}}

AGENT = """
import json, os, urllib.request

def post(url, body, **headers):
    headers |= {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    return json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)))

tools = json.load(open(os.environ["ROLLOUT_FARM_MCP_FILE"]))["mcpServers"]["task"]["url"]
call = {"name": "look_up", "arguments": {"word": "plum"}}
found = post(tools, {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})["result"]["content"][0]["text"]
request = {"model": os.environ["ROLLOUT_FARM_MODEL"], "messages": [{"role": "user", "content": found}]}
key = "Bearer " + os.environ["OPENAI_API_KEY"]
reply = post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", request, authorization=key)
open("/tmp/reply", "w").write(reply["choices"][0]["message"]["content"])
"""


@pytest.fixture(params=[pytest.param(name, marks=heavy) for name in ("modal", "prime")])
def runtime(request):
    return request.getfixturevalue(f"{request.param}_runtime")


@pytest.fixture
def run():
    return uuid.uuid4().hex


def allow(*hosts):
    return Network(mode="allowlist", hosts=hosts)


async def test_a_mounted_agent_reaches_its_tools_and_its_model_through_the_relay(runtime, services, rig, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/agent.py").write_text(AGENT)
    played = await rig(
        script=lambda prompt: "Yes.",
        tasksets=chore(ChoreWithTool, grade="grep -x Yes. /tmp/reply && ! grep -s dummy-key /proc/*/environ"),
        harnesses=[{"id": "command", "command": 'python3 "$ROLLOUT_FARM_PATH/agent.py"', "path": "mine", "mcp": True}],
        runtime={"id": runtime.id, "image": BASE_IMAGE},
    )
    _, trace = await play(played)
    assert [message.text for message in trace.conversation] == ["plum is number 4711", "Yes."]
    box = services.boxes(RUN)[-1]
    assert box["policies"] == [AS_SENT[runtime.id][mode] for mode in ("open", "none", "open")]
    assert not box["running"] and "dummy-key" not in str(box)


async def test_the_service_gets_the_limits_the_lifetime_and_each_change_of_policy(runtime, services, run):
    runtime = runtime.model_copy(update={"lifetime": 7200, "memory_mb": 512, "ceilings": {"setup": NONE}})
    async with opened(runtime, run, cpus=2, env={"TOKEN": "of-the-task"}) as sandbox:
        for network in (NONE, allow(), allow("*.Example.org.", "203.0.113.7/24"), OPEN, OPEN):
            await sandbox.set_network(network)
        with pytest.raises(Failure, match="cannot enforce this allowlist") as caught:
            await sandbox.set_network(allow("intranet", "2001:db8::1"))
        assert (caught.value.component, caught.value.retry) == ("sandbox", False)
    (box,) = services.boxes(run)
    if runtime.id == "modal":
        asked = box["asked"]["definition"]
        assert asked["resources"].items() >= {"milliCpuMax": 2000, "memoryMbMax": 512}.items()
        assert (asked["timeoutSecs"], asked["idleTimeoutSecs"]) == (7200, 600)
        listed = [{"tls": {"domains": ["*.example.org"]}}, {"ip": {"cidrs": ["203.0.113.0/24"]}}, BLOCK]
    else:
        assert box["asked"].items() >= {"cpu_cores": 2, "memory_gb": 0.5, "timeout_minutes": 120}.items()
        listed = ["*.example.org", "203.0.113.0/24"]
    assert box["policies"] == [AS_SENT[runtime.id]["none"], listed, AS_SENT[runtime.id]["open"]]
    assert "of-the-task" not in str(box)


async def test_a_public_url_is_handed_out_and_is_all_that_a_closed_sandbox_reaches(runtime, services, run):
    runtime = runtime.model_copy(update={"public_url": "https://farm.example.com/{host}/{port}/"})
    async with opened(runtime, run) as sandbox:
        await sandbox.set_network(NONE)
        assert await sandbox.expose("http://127.0.0.1:81/r/a?b") == "https://farm.example.com/127.0.0.1/81/r/a?b"
    only = [{"tls": {"domains": ["farm.example.com"]}}, BLOCK] if runtime.id == "modal" else ["farm.example.com"]
    assert services.boxes(run)[0]["policies"][-1] == only


async def test_any_user_runs_commands_and_reads_the_copy_of_a_mount(runtime, run, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(bundles, "PART", 9 << 19)  # Modal sends a file of over 4 MiB another way.
    (folder := tmp_path / "agent").mkdir()
    (folder / "large").write_bytes(data := os.urandom(5 << 20))
    (folder / "program").write_text('#!/bin/sh\nsha256sum <"${0%/*}/large"')
    (folder / "program").chmod(0o777)
    (folder / "link").symlink_to("program")
    async with opened(runtime, run, mounts=[folder], user="nobody", workdir="/a/b") as sandbox:
        assert (await sandbox.exec([f"{folder}/link"])).stdout.split()[0] == hashlib.sha256(data).hexdigest()
        assert "denied" in (await sandbox.exec(f"echo >>{folder}/program")).stderr
        who = "echo $(id -u) $(id -G) $HOME"
        assert (await sandbox.exec(f"touch mine && {who}")).stdout == "65534 65534 /nonexistent\n"
        assert (await sandbox.exec(who, user="root")).stdout == "0 0 /root\n"
        assert (await sandbox.exec(who, user="4321:daemon")).stdout == "4321 1 /\n"
        with pytest.raises(Failure, match="no user 'stranger'"):
            await sandbox.exec("true", user="stranger")


async def test_connections_carry_much_at_once_while_another_stream_is_not_read(runtime):
    async def echo(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.close()

    client = """
import os, socket, sys, threading
data, connection = os.urandom(3 << 20), socket.create_connection(("127.0.0.1", int(sys.argv[1])))
threading.Thread(target=lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR))).start()
print(connection.makefile("rb").read() == data)
"""
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server, opened(runtime) as sandbox:
        url = await sandbox.expose(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        async with sandbox.spawn(["yes"]):
            command = ["python3", "-c", client, url.rpartition(":")[2]]
            results = await asyncio.gather(*(sandbox.exec(command) for _ in range(3)))
    assert [result.stdout for result in results] == ["True\n"] * 3


async def test_a_sandbox_that_its_service_ends_is_a_failure_that_says_why(runtime, services, run):
    seconds = unique_seconds()
    for lifetime, reason in ((3600, f"{runtime.id.title()} ended it"), (0, "runtime.lifetime is 0 s")):
        with pytest.raises(Failure, match=f"ended while a command ran: {reason}") as caught:
            async with opened(runtime.model_copy(update={"lifetime": lifetime}), run) as sandbox:
                command = asyncio.create_task(sandbox.exec(["sleep", seconds]))
                await eventually(lambda: sleepers(seconds))
                services.end(services.boxes(run)[-1])
                await command
        assert caught.value.retry and type(caught.value) is Failure


async def test_a_relay_that_is_killed_from_inside_is_not_the_services_fault(runtime, run):
    async with opened(runtime, run) as sandbox:
        with pytest.raises(Unexplained):
            await sandbox.exec("pkill -9 -x rollout-farm; sleep 99")
        assert (await sandbox.evidence()).outside is None


async def test_an_image_that_is_missing_is_not_retried(runtime, run):
    with pytest.raises(Failure, match="was not found") as caught:
        async with opened(runtime, run, image="missing:1"):
            pass
    assert (caught.value.component, caught.value.retry) == ("image", False)


async def test_a_creation_that_is_cancelled_at_any_point_leaves_nothing(runtime, services, run):
    async def hold():
        async with opened(runtime, run):
            await asyncio.Future()

    for count in range(1, 4):
        task = asyncio.create_task(hold())
        while len(await asyncio.to_thread(services.boxes, run)) < count:  # noqa: ASYNC110
            await asyncio.sleep(0)
        await asyncio.sleep(0.03 * (count - 1))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    assert [box["running"] for box in services.boxes(run)] == [False] * 3


@heavy
async def test_modal_builds_a_dockerfile_and_keeps_its_user_but_not_its_entrypoint(modal_runtime, run, tmp_path):
    (tmp_path / "note").write_text("copied")
    (tmp_path / "Dockerfile").write_text(
        f'FROM {BASE_IMAGE}\nCOPY note /note\nENV FROM_IMAGE=yes\nWORKDIR /app\nUSER daemon\nENTRYPOINT ["false"]\n'
    )
    async with opened(modal_runtime, run, build=tmp_path) as sandbox:
        result = await sandbox.exec("echo $(id -un) $PWD $FROM_IMAGE $(cat /note)")
    assert result.stdout == "daemon /app yes copied\n"


@heavy
async def test_an_image_without_perl_is_named_and_stops_an_agents_probe(modal_runtime, services, run, tmp_path):
    for mounts, error in (((), Failure), ((tmp_path,), ConfigError)):
        with pytest.raises(error, match="takes perl"):
            async with opened(modal_runtime, run, image=TINY_IMAGE, mounts=mounts):
                pass
    assert [box["running"] for box in services.boxes(run)] == [False, False]


@heavy
async def test_prime_ends_the_holders_of_outward_connections_when_the_policy_tightens(prime_runtime, services, run):
    hold = """
import os, socket, sys
server = socket.create_server((sys.argv[1], 0))
client = socket.create_connection(server.getsockname(), source_address=("127.0.0.1", 0))
client.set_inheritable(True), server.set_inheritable(True)
os.execvp("sleep", ["sleep", sys.argv[2]])
"""
    outward, inward = unique_seconds(), unique_seconds()
    async with opened(prime_runtime, run, network={"setup": allow("example.org")}) as sandbox:
        # The address is given to the sandbox's own loopback, and stands for another machine's.
        inside = ["nsenter", "--target", str(services.boxes(run)[0]["pid"]), "--net"]
        await asyncio.to_thread(subprocess.check_call, [*inside, "ip", "address", "add", "192.0.2.1", "dev", "lo"])
        async with (
            sandbox.spawn(["python3", "-c", hold, "192.0.2.1", outward]) as holder,
            sandbox.spawn(["python3", "-c", hold, "127.0.0.2", inward]),
        ):
            await eventually(lambda: sleepers(outward) and sleepers(inward))
            await sandbox.set_network(OPEN)
            assert sleepers(outward)
            await sandbox.set_network(NONE)
            assert await holder.wait() == 137
            assert sleepers(inward)


@heavy
async def test_a_disk_of_primes_that_is_too_small_for_a_mount_is_not_retried(prime_runtime, run, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "agent").mkdir()
    (folder / "program").write_bytes(os.urandom(20_000))
    with pytest.raises(Failure, match=r"disk is full.*raise runtime\.disk_gb") as caught:
        async with opened(prime_runtime.model_copy(update={"disk_gb": 1e-5}), run, mounts=[folder]):
            pass
    assert not caught.value.retry


async def test_wrong_or_missing_credentials_and_a_silent_service_are_said_by_the_probe(runtime, monkeypatch):
    key, url = ("MODAL_TOKEN_SECRET", "MODAL_SERVER_URL")
    if runtime.id == "prime":
        key, url = ("PRIME_API_KEY", "PRIME_API_BASE_URL")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        # In a process of its own, since Modal's SDK keeps its client until it is told to forget it.
        body = f"""
import os, rollout_farm.runtimes.remote.runtime as remote
for name, value in (({key!r}, ""), ({key!r}, "wrong"), ({url!r}, "http://127.0.0.1:{closed.getsockname()[1]}")):
    os.environ[name] = value
    remote.PROBE_TIMEOUT = 1 if name == {url!r} else 60
    try:
        await runtime.probe()
    except Exception as error:
        print(type(error).__name__, error, flush=True)
    if runtime.id == "modal":
        sys.modules["modal"].Client._set_env_client(None)
"""
        with worker(runtime, body) as process:
            missing, wrong, down = [await asyncio.to_thread(process.stdout.readline) for _ in range(3)]
    assert all(line.startswith("ConfigError") for line in (missing, wrong, down))
    assert key in missing and key in wrong and key not in down
    assert "does not answer" in down or "ConnectError" in down


@pytest.mark.parametrize(("kind", "sdk"), [(Modal, "modal"), (Prime, "prime_sandboxes")])
async def test_a_missing_sdk_names_its_extra_and_is_not_needed_to_read_a_config(kind, sdk, monkeypatch):
    monkeypatch.setitem(sys.modules, sdk, None)
    runtime = kind(image="any")
    assert runtime.resolve(SandboxSpec()).image == "any"
    with pytest.raises(ConfigError, match=rf"pip install 'rollout-farm\[{runtime.id}\]'"):
        await runtime.probe()


def test_clean_without_a_config_asks_no_service(monkeypatch, capsys):
    entries = {"modal": SimpleNamespace(load=lambda: Modal), "prime": SimpleNamespace(load=lambda: Prime)}
    monkeypatch.setattr("rollout_farm.plugins.installed", lambda kind: entries)
    for sdk in ("modal", "prime_sandboxes"):
        monkeypatch.setitem(sys.modules, sdk, None)
    clean()
    assert capsys.readouterr().out.count("only for a config that names it") == 2


@pytest.mark.parametrize("kind", [Modal, Prime])
@pytest.mark.parametrize(
    "keys",
    [
        {"pids": 100},
        {"disk_mb": 100},
        {"deny": ["203.0.113.0/24"]},
        {"reachable": ["203.0.113.1:80"]},
        {"host": "unix:///socket"},
        {"build_network": "none"},
        {"lifetime": 90_000},
        {"public_url": "http://farm.example.com/{port}"},
        {"public_url": "https://farm.example.com"},
        {"public_url": "https://farm.example.com:{port}"},
        {"public_url": "https://203.0.113.1/{port}"},
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(kind, keys, tmp_path):
    assert kind.parse({"public_url": "https://farm.example.com/{port}", "cpus": 1}, tmp_path).is_remote
    with pytest.raises(ConfigError, match=f"^runtime.{next(iter(keys))}: "):
        kind.parse(keys, tmp_path, "runtime")


def test_a_task_that_cannot_be_honoured_is_refused_before_the_run(tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nUSER $WHO")
    for kind, spec, reason in (
        (Modal, {"compose": tmp_path}, "no compose file"),
        (Prime, {"pids": 9}, "'pids'"),
        (Prime, {"build": tmp_path}, "prime images push"),
        (Modal, {"build": tmp_path}, r"USER \$WHO"),
        (Prime, {"network": {"grading": allow("2001:db8::/32")}}, "2001:db8::/32 is IPv6"),
        (Modal, {"network": {"agent": allow("intranet")}}, "'intranet'"),
    ):
        with pytest.raises(ConfigError, match=reason):
            kind(image="any").resolve(SandboxSpec(**spec))


async def test_a_harbor_verifiers_own_sandbox_is_refused_before_the_run_too(tmp_path):
    manifest = "verifier.environment_mode = 'separate'\nenvironment.docker_image = 'any'"
    for name, text in {"task.toml": manifest, "instruction.md": "Do it.", "tests/Dockerfile": "FROM any"}.items():
        (path := tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def config(id):
        sections = {"tasksets": [{"id": "harbor", "path": "task"}], "harnesses": [{"id": "noop"}]}
        return Config.load(Source(sections | {"runtime": {"id": id}, "run": {"output": "out"}}, tmp_path))

    assert (await survey(config("modal"), tmp_path, "eval")).tasks == {"harbor": 1}
    with pytest.raises(ConfigError, match=r"push the image of \S+/task/tests"):
        await survey(config("prime"), tmp_path, "eval")


async def test_the_workers_of_a_node_share_one_pace(tmp_path, monkeypatch):
    async def turns():
        await asyncio.gather(*(take_turn("service", 50) for _ in range(5)))

    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path))
    started = time.time()
    await asyncio.gather(*(asyncio.to_thread(asyncio.run, turns()) for _ in range(3)))
    assert time.time() - started >= 14 / 50
