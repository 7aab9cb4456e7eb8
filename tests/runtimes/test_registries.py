"""Logins, mirrors and rate limits, against a real registry."""

import asyncio
import base64
import json
import os
import tempfile
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import docker
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollout_farm.errors import BadImage, ConfigError, Failure
from rollout_farm.rollout.sandbox import Sandboxes
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.bubblewrap import Bubblewrap
from rollout_farm.runtimes.docker import Docker
from rollout_farm.runtimes.images import asking, pulling
from rollout_farm.runtimes.images.registries import Login, Reference, sources_of
from rollout_farm.runtimes.images.trial import try_images
from rollout_farm.runtimes.spec import SandboxSpec
from tests.fixtures.registry import PASSWORD, USER, real_registry
from tests.fixtures.sandboxes import dockerd_command, engine, program
from tests.runtimes.sandboxing import opened

heavy = pytest.mark.heavy
LOGIN = {"username": USER, "password_env": "REGISTRY_PASSWORD"}
ENCODED = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("REGISTRY_PASSWORD", PASSWORD)


@pytest.fixture(scope="module")
def mirror():
    with real_registry(password=False) as registry:
        yield registry


@pytest.fixture
def runtime_with(request, tmp_path, image_registry, mirror):
    """Makes a runtime from `runtime.registries`: docker, unless the test names another way to pull."""
    kind = getattr(request, "param", "docker")
    if kind == "skopeo":
        program("skopeo")
        runtime, keys = Bubblewrap, {"host": f"unix://{tmp_path}/none"}
    else:
        runtime, keys = Docker, {"host": request.getfixturevalue(f"{kind}_host")}
    for registry in (image_registry, mirror):
        registry.requests.clear()
        if kind != "skopeo":
            registry.reach_from(keys["host"])
    return lambda registries: runtime.parse(keys | {"registries": registries}, tmp_path)


both = pytest.mark.parametrize("runtime_with", ["docker", "skopeo"], indirect=True)


def fresh():
    return f"team/{uuid.uuid4().hex}:1"


async def name_inside(runtime, **spec):
    async with opened(runtime, **spec) as sandbox:
        return (await sandbox.exec("cat /name")).stdout


async def trial(runtime, image):
    return await try_images(runtime, runtime.resolve(SandboxSpec(image=image)), Owner(uuid.uuid4().hex, "worker"))


def logins_seen(registry):
    # skopeo sends an empty one when it has none.
    return {header for _, _, header, _ in registry.requests} - {None, "Basic Og=="}


@heavy
@both
async def test_the_config_s_login_is_used_and_is_written_nowhere(runtime_with, image_registry, tmp_path):
    image = image_registry.push(name := fresh())
    assert await name_inside(runtime_with({image_registry.address: LOGIN}), image=image) == name
    files = [path for path in tmp_path.rglob("*") if path.is_file() and not path.is_symlink()]
    assert files and not any(secret.encode() in path.read_bytes() for path in files for secret in (PASSWORD, ENCODED))


@heavy
@both
async def test_the_node_s_login_is_used_and_its_helper_is_asked_anew(
    runtime_with, image_registry, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps({"auths": {image_registry.address: {"auth": ENCODED}}}))
    assert await trial(runtime_with({}), image_registry.push(fresh())) is None

    (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {image_registry.address: "cloud"}}))
    (helper := tmp_path / "docker-credential-cloud").write_text(f"#!/bin/sh\ncat {tmp_path}/token")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "token").write_text(json.dumps({"Username": USER, "Secret": "expired-token"}))
    assert "refuses the password of 'farmer' from the node's Docker config" in await trial(
        runtime_with({}), image := image_registry.push(fresh())
    )
    (tmp_path / "token").write_text(json.dumps({"Username": USER, "Secret": PASSWORD}))
    assert await trial(runtime_with({}), image) is None
    (tmp_path / "token").unlink()
    assert "credential helper" in await trial(runtime_with({}), image)


@heavy
@both
async def test_each_refusal_says_whose_fault_it_is(runtime_with, image_registry, monkeypatch):
    async def failure_of(registries, image):
        with pytest.raises(Failure) as caught:
            async with opened(runtime_with(registries), run=uuid.uuid4().hex, image=image):
                pass
        return type(caught.value), caught.value.component, caught.value.retry, caught.value.message

    image, login = image_registry.push(fresh()), {image_registry.address: LOGIN}
    *kind, message = await failure_of(login, f"{image_registry.address}/access-denied:unauthorized")
    assert kind == [BadImage, "image", False] and "Check the name" in message
    *kind, message = await failure_of({}, image)
    assert kind == [BadImage, "image", False] and "without a login" in message and "runtime.registries" in message
    *kind, message = await failure_of({}, "127.0.0.1:1/not-found")
    assert kind == [Failure, "image", True] and "connection refused" in message
    monkeypatch.setenv("REGISTRY_PASSWORD", "wrong-horse")
    *kind, message = await failure_of(login, image)
    assert kind == [Failure, "account", False] and "refuses the password" in message and "horse" not in message
    monkeypatch.delenv("REGISTRY_PASSWORD")
    with pytest.raises(ConfigError, match="password_env names is not set on this node") as raised:
        await runtime_with(login).probe()
    assert str(raised.value).endswith("before Ray starts there")  # Ray shows a job's own variables to everyone.


@heavy
@pytest.mark.parametrize("runtime_with", ["docker", "podman", "skopeo"], indirect=True)
async def test_a_mirror_goes_first_and_never_sees_the_registry_s_login(runtime_with, image_registry, mirror):
    runtime = runtime_with({image_registry.address: LOGIN | {"mirrors": ["127.0.0.1:1", f"{mirror.address}/copies"]}})
    copy = mirror.push(f"copies/{(name := fresh())}")
    assert await name_inside(runtime, image=f"{image_registry.address}/{name}") == f"copies/{name}"
    pinned = mirror.push(f"copies/{(other := fresh())}")
    by_digest = f"{image_registry.address}/{other.partition(':')[0]}@{mirror.digests[pinned]}"
    assert await name_inside(runtime, image=by_digest) == f"copies/{other}"
    assert not image_registry.requests
    assert await trial(runtime, image_registry.push(fresh())) is None
    assert logins_seen(image_registry) == {f"Basic {ENCODED}"} and not logins_seen(mirror)
    if isinstance(runtime, Docker):
        with docker.APIClient(runtime.host) as client:
            assert not client.images(copy)


@heavy
async def test_a_mirror_that_takes_a_password_gets_its_own(runtime_with, image_registry, mirror):
    runtime = runtime_with({mirror.address: {"mirrors": [image_registry.address]}, image_registry.address: LOGIN})
    image_registry.push(name := fresh())
    assert await trial(runtime, f"{mirror.address}/{name}") is None
    assert "manifest unknown" in await trial(runtime, f"{mirror.address}/{fresh()}")
    assert mirror.requests and not logins_seen(mirror)


@heavy
async def test_the_engine_s_own_mirror_is_used_and_does_not_get_the_login_for_docker_hub(image_registry, tmp_path):
    """This engine's hosts file makes our registry Docker Hub's server. Its network has only loopback."""
    (tmp_path / "hosts").write_text("127.0.0.1 localhost registry-1.docker.io\n")
    with real_registry() as mirror, tempfile.TemporaryDirectory(prefix="dockerd-") as folder:
        command = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', tmp_path / "hosts"]
        command += dockerd_command(Path(folder), Path(folder, "data"))
        with engine([*command, f"--registry-mirror=http://{mirror.address}"], Path(folder)) as host:
            mirror.reach_from(host)
            image_registry.reach_from(host, port=80)
            image_registry.push(name := fresh())
            runtime = Docker.parse({"host": host, "registries": {"docker.io": LOGIN}}, tmp_path)
            assert await name_inside(runtime, image=name) == name
            assert mirror.requests and not logins_seen(mirror)

            # Left to itself, the engine does give it away.
            mirror.push(name := fresh())
            with docker.APIClient(host) as client:
                client.pull(name, auth_config={"username": USER, "password": PASSWORD})
            assert logins_seen(mirror) == {f"Basic {ENCODED}"}


@heavy
async def test_builds_and_sidecars_get_their_images_in_the_same_way(runtime_with, image_registry, mirror, tmp_path):
    runtime = runtime_with({image_registry.address: LOGIN | {"mirrors": [mirror.address]}})
    pinned = mirror.push(base := fresh())
    by_digest = f"{image_registry.address}/{base.partition(':')[0]}@{mirror.digests[pinned]}"
    tools, sidecar = image_registry.push(fresh(), {"tool": b"+tool"}), image_registry.push(fresh())
    (tmp_path / "task").mkdir()
    (tmp_path / "task/Dockerfile").write_text(f"FROM {by_digest}\nCOPY --from={tools} /tool /tool\n")
    services = {"main": {"build": "."}, "side": {"image": sidecar, "command": ["sleep", "600"]}}
    (tmp_path / "task/compose.yaml").write_text(json.dumps({"services": services}))
    async with opened(runtime, compose=tmp_path / "task/compose.yaml") as sandbox:
        assert (await sandbox.exec("cat /name /tool")).stdout == f"{base}+tool"
        assert sidecar.endswith((await sandbox.exec("cat /name", service="side")).stdout)
    assert not logins_seen(mirror)


@heavy
async def test_a_rate_limit_is_waited_out_for_as_long_as_the_registry_asks(runtime_with, image_registry):
    runtime, names = runtime_with({image_registry.address: LOGIN}), [fresh(), fresh()]
    first, second = map(image_registry.push, names)
    image_registry.limit(3)
    assert "rate limit" in await trial(runtime, first)
    image_registry.requests.clear()
    assert await asyncio.gather(name_inside(runtime, image=first), name_inside(runtime, image=second)) == names
    assert 429 not in {status for *_, status in image_registry.requests}


@heavy
async def test_waiting_for_an_image_does_not_use_up_the_time_for_set_up():
    @asynccontextmanager
    async def keep_images(spec, owner):
        deadlines.append(deadline.when())
        if len(deadlines) == 1:
            raise pulling.RateLimited("image", "not now")
        yield

    deadlines, context = [], SimpleNamespace(runtime=SimpleNamespace(keep_images=keep_images), owner=None)
    async with asyncio.timeout(600) as deadline, AsyncExitStack() as stack:
        due = deadline.when()
        await Sandboxes(context).keep_images(SandboxSpec(), stack, deadline)
        assert deadlines == [None, None] and deadline.when() > due + 0.9 * pulling.RateLimited.seconds


def test_without_retry_after_each_pause_is_longer(monkeypatch):
    monkeypatch.setattr(asking, "retry_after", lambda *_: None)
    monkeypatch.setattr(time, "time", lambda: now)
    now, waits, sources = 1e9, [], sources_of("127.0.0.1:1/image", {})
    for _ in range(9):
        with pytest.raises(pulling.RateLimited) as caught:
            pulling.pull("image", sources, {}, lambda *_: "toomanyrequests: Rate exceeded")
        waits.append(caught.value.seconds)
        now += waits[-1]
    assert waits == [1, 2, 4, 8, 16, 32, 64, 120, 120]


async def test_a_registry_with_tokens_is_asked_in_its_own_way():
    """As Docker Hub and most others do it. Debian's registry has no token service, so this is a stand-in."""

    async def answer(request):
        given = request.headers.get("Authorization")
        if request.path == "/token":
            assert request.query["service"] == "tests"
            return web.json_response({"token": "granted"}) if given == f"Basic {ENCODED}" else web.Response(status=401)
        if given != "Bearer granted":
            challenge = f'Bearer realm="http://{host}/token",service="tests"'
            return web.Response(status=401, headers={"WWW-Authenticate": challenge})
        return web.Response() if request.path == "/v2/" else web.Response(status=429, headers={"Retry-After": "77"})

    (app := web.Application()).router.add_get("/{path:.*}", answer)
    async with TestServer(app) as server:
        host, login = f"127.0.0.1:{server.port}", Login("here", USER, PASSWORD)
        assert not await asyncio.to_thread(asking.refuses, host, login)
        assert await asyncio.to_thread(asking.refuses, host, Login("here", USER, "wrong"))
        assert await asyncio.to_thread(asking.retry_after, Reference.of(f"{host}/image"), login) == 77


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("busybox", "docker.io/library/busybox:latest"),
        ("index.docker.io/team/image:1", "docker.io/team/image:1"),
        ("docker.io.example.com/image", "docker.io.example.com/image:latest"),
        ("localhost:5000/a/b:1@sha256:00", "localhost:5000/a/b@sha256:00"),
    ],
)
def test_a_name_is_read_as_docker_reads_it(name, full):
    assert str(Reference.of(name)) == full


@pytest.mark.parametrize(
    ("registries", "message"),
    [
        ({"docker.io": {"username": "me", "password": "hunter2"}}, "did you mean 'password_env'"),
        ({"docker.io": {"username": "me", "password_env": "hunter2"}}, "not the password"),
        ({"docker.io": {"username": "me"}}, "both username and password_env"),
        ({"docker.io": {"mirrors": ["https://me:hunter2@example.com"]}}, "no scheme and no password"),
        ({"https://example.com": {}}, "by its host alone"),
        ({"index.docker.io": {}}, "write 'docker.io'"),
    ],
)
def test_a_wrong_entry_is_refused_without_showing_a_password(registries, message, tmp_path):
    with pytest.raises(ConfigError, match=message) as caught:
        Docker.parse({"registries": registries}, tmp_path)
    assert "hunter2" not in str(caught.value)
