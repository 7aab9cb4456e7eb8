"""Images are pulled ahead of need and evicted, with real engines and a real registry."""

import asyncio
import random
import shutil
import uuid
from types import SimpleNamespace

import docker
import pytest

from rollout_farm.config.source import Source
from rollout_farm.errors import RunError
from rollout_farm.farm.launch import launch
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.bubblewrap import Bubblewrap
from rollout_farm.runtimes.docker import Docker
from rollout_farm.runtimes.spec import SandboxSpec
from tests.fixtures.registry import PASSWORD, USER
from tests.fixtures.sandboxes import program
from tests.runtimes.registry import shell_layer, write_oci_archive
from tests.runtimes.sandboxing import opened, worker

pytestmark = pytest.mark.heavy

IMAGE_GB = 2 / 1024
"""About what busybox takes."""
TASKS = """
import rollout_farm as rf

class Named(rf.Taskset):
    names: list[str]

    def tasks(self):
        return [rf.Task(id=str(n), prompt="Hello.", sandbox={"image": name}) for n, name in enumerate(self.names)]

    @rf.reward(isolated=False)
    async def right_image(self, task, sandbox):
        return task.sandbox.image.endswith((await sandbox.exec("cat /name")).stdout)
"""


class Node:
    """Its budget has room for two images."""

    def __init__(self, kind, registry, request, tmp_path):
        self.registry, self.kind, self.cache = registry, kind, tmp_path / "cache"
        self.keys = {"id": "bubblewrap" if kind == "skopeo" else "docker", "image_cache_gb": 2.6 * IMAGE_GB}
        self.keys["registries"] = {registry.address: {"username": USER, "password_env": "REGISTRY_PASSWORD"}}
        if kind == "skopeo":
            program("skopeo")
            self.runtime = Bubblewrap.parse(self.keys | {"host": f"unix://{tmp_path}/none"}, tmp_path)
        else:
            self.runtime = Docker.parse(self.keys | {"host": request.getfixturevalue(f"{kind}_host")}, tmp_path)
            registry.reach_from(self.runtime.host)
            for mark in (store := self.runtime.image_store()).sizes():  # What other tests have pulled or built.
                store.remove(mark)
        self.keys["host"], self.prefix = self.runtime.host, uuid.uuid4().hex

    def name(self, letter):
        return f"{self.registry.address}/{self.prefix}:{letter}"

    def push(self, letters):
        return [self.registry.push(f"{self.prefix}:{letter}") for letter in letters]

    def keep(self, letter, ahead=None):
        return self.runtime.keep_images(SandboxSpec(image=self.name(letter)), Owner(self.prefix, "worker"), ahead)

    async def use(self, letters):
        for letter in letters:
            async with self.keep(letter):
                pass

    @property
    def images(self):
        if self.kind == "skopeo":
            return "".join(sorted(path.read_text()[-1] for path in self.cache.glob("roots/*/root/name")))
        with docker.APIClient(self.runtime.host) as client:
            tags = [tag for image in client.images() for tag in image["RepoTags"] or ()]
        return "".join(sorted(tag[-1] for tag in tags if self.prefix in tag))


@pytest.fixture
def node(request, image_registry, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("REGISTRY_PASSWORD", PASSWORD)
    return Node(getattr(request, "param", "docker"), image_registry, request, tmp_path)


both = pytest.mark.parametrize("node", ["docker", "skopeo"], indirect=True)


@pytest.mark.parametrize("node", ["docker", "podman", "skopeo"], indirect=True)
async def test_the_image_that_was_used_longest_ago_goes_first(node):
    node.push("abc")
    await node.use("abac")
    assert node.images == "ac"
    async with opened(node.runtime, run=node.prefix, image=node.name("b")) as sandbox:
        assert (await sandbox.exec("cat /name")).stdout.endswith(":b")
    assert node.images == "bc" and len(node.runtime.image_store().sizes()) == 2


async def test_an_image_stays_for_as_long_as_a_snapshot_is_built_on_it(node):
    node.push("abcd")
    async with opened(node.runtime, run=node.prefix, image=node.name("a")) as sandbox:
        snapshot = await sandbox.snapshot(await sandbox.left_out())
    await node.use("bc")
    assert node.images == "ac"
    await snapshot.remove()
    await node.use("d")
    assert node.images == "cd"


@both
async def test_an_image_that_another_run_is_using_stays_until_its_worker_is_killed(node):
    node.push("abcd")
    body = (
        f"async with opened(runtime, 'other', image={node.name('a')!r}):\n print(flush=True)\n await asyncio.Future()"
    )
    with worker(node.runtime, body) as process:
        assert await asyncio.to_thread(process.stdout.readline) == "\n"
        await node.use("bc")
        assert node.images == "ac"
    await node.runtime.reap()
    await node.use("d")
    assert node.images == "cd"


@both
async def test_a_pull_ahead_waits_for_room_and_one_that_is_needed_does_not(node):
    async def ahead():
        async with node.keep("c", turn):
            return node.images

    node.push("abcd")
    turn = asyncio.Semaphore(1)
    async with node.keep("a"):
        async with node.keep("b"):
            pulling = asyncio.create_task(ahead())
            await node.use("d")
            assert turn.locked() and "c" not in node.images and {*"ab"} <= {*node.images}
        assert await pulling == "ac"


@both
async def test_by_default_images_take_half_of_the_room(node, monkeypatch):
    def disk_usage(_):
        return SimpleNamespace(free=(5.2 * IMAGE_GB * 2**30) - sum(node.runtime.image_store().sizes().values()))

    node.runtime = node.runtime.model_copy(update={"image_cache_gb": None})
    node.push("abcd")
    await node.use("abc")
    assert node.images == "abc"
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    await node.use("d")
    assert node.images == "cd"


async def test_what_the_farm_did_not_pull_is_never_removed(node, tmp_path):
    a, b, c, d, *_ = node.push("abcdefg")
    auth = {"username": USER, "password": PASSWORD}
    with docker.APIClient(node.runtime.host) as client:
        client.pull(a, auth_config=auth)
        client.pull(pinned := f"{b[:-2]}@{node.registry.digests[b]}", auth_config=auth)
        await node.use("abc")
        client.tag(c, "localhost/mine", "1")
        await node.use("d")
        stranger = client.create_container(d, "true")
        await node.use("efg")
        assert node.images == "abdg" and client.inspect_image(pinned) and client.inspect_image("localhost/mine:1")
        client.remove_container(stranger)


async def test_built_and_pinned_images_are_evicted_whole(node, tmp_path):
    a, b, *_ = node.push("abcd")
    (tmp_path / "task").mkdir()
    (tmp_path / "task/Dockerfile").write_text(f"FROM {a}\nENV BUILT=1")
    with docker.APIClient(node.runtime.host) as client:
        before = set(client.images(all=True, quiet=True))
        for spec in (SandboxSpec(build=tmp_path / "task"), SandboxSpec(image=f"{b}@{node.registry.digests[b]}")):
            async with node.runtime.keep_images(spec, Owner("run", "worker")):
                pass
        await node.use("cd")
        left = (
            set(client.images(all=True, quiet=True)) - before - {client.inspect_image(node.name(x))["Id"] for x in "cd"}
        )
        assert [client.inspect_image(id)["RepoTags"] for id in left] in ([], [["localhost/rollout-farm:shell"]])


@pytest.mark.parametrize("node", ["skopeo"], indirect=True)
async def test_shared_layers_and_what_a_killed_worker_left_go_too(node, tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_farm.runtimes.bubblewrap.layers.LARGE_LAYER", 10_000)
    (node.cache / "roots/v2-00.partial/scratch").mkdir(parents=True)
    first, second = shell_layer(), shell_layer()
    for number, (base, bases) in enumerate([(first, 1), (first, 1), (second, 2), (second, 1)]):
        write_oci_archive(file := tmp_path / f"{number}.tar", [base, {"own": random.randbytes(9)}], {})
        async with node.runtime.keep_images(SandboxSpec(image=f"archive:{file}"), Owner("run", "worker")):
            assert len(list(node.cache.glob("bases/*"))) == bases
    assert len(list(node.cache.glob("roots/*"))) == 2


async def run(served, node, names, **sections):
    (served.folder / "tasks.py").write_text(TASKS)
    config = {"model": served.config["model"], "runtime": node.keys, "harnesses": [{"id": "bash"}]} | sections
    config["tasksets"] = [{"id": "tasks.py:Named", "names": names}]
    config["run"] = {"output": "run", "group_size": 1, "concurrency": 1}
    return await launch(Source(config, served.folder), "eval", served)


async def test_a_run_pulls_ahead_within_its_budget_and_sets_aside_a_task_without_an_image(served, node):
    async def answer(prompt):
        """The first rollout goes on only once the image of a later one is there."""
        while len(seen := node.images) < 2 and not counts:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        counts.append(len(seen))
        return "Hello."

    counts, names = [], [*node.push("abcde"), node.name("z")]
    served.engine.script = answer
    node.registry.limit(2)
    node.keys["image_cache_gb"] = 3.6 * IMAGE_GB
    summary = await asyncio.wait_for(run(served, node, names), 240)
    assert (summary["scored"], summary["mean_reward"], summary["failed"]) == (5, 1, 1)
    assert [(task["task_id"], "manifest unknown" in task["evidence"]) for task in summary["set_aside"]] == [("5", True)]
    assert len(counts) == 5 and len(node.images) < 5
    stored = [path.read_bytes() for path in served.output.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in content for content in stored)


async def test_a_wrong_password_stops_a_run_with_one_error(served, node, monkeypatch):
    monkeypatch.setenv("REGISTRY_PASSWORD", "wrong-horse")
    with pytest.raises(RunError, match=f"the registry {node.registry.address} refuses the password of 'farmer'"):
        await run(served, node, node.push("ab"))
