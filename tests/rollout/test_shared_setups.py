"""A group's shared set-up, through the driver, in real sandboxes."""

import asyncio
import json
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import rollout_farm as rf
from rollout_farm.errors import ConfigError, Failure
from rollout_farm.rollout import sandbox as sandboxes
from rollout_farm.rollout import shared_setups
from rollout_farm.runtimes.container import Container
from rollout_farm.tasksets.hooks import Hooks
from tests.runtimes.sandboxing import AS_ORDINARY_USER, engine, eventually, worker

pytestmark = pytest.mark.heavy

BUILD = """
set -e; mkdir -p /made/empty; cd /made
echo text >file; ln file hard; ln -s /nowhere/else soft; mkfifo pipe; echo odd >'a b
c'
chown 1234:99 file; chmod 4751 file; chmod 1700 empty; touch -d '2001-02-03 04:05:06' file
rm /usr/bin/tac; rm -r /usr/share/git-core; mkdir /usr/share/git-core; echo new >/usr/share/git-core/only
echo more >>/etc/passwd; chmod 700 /usr/bin/rev; echo "$http_proxy" >proxy
"""
LOOK = """
cd /made; stat -c '%N %F %a %u:%g %h' * /usr/bin/rev; stat -c %Y file; ls /usr/bin/tac /usr/share/git-core 2>&1
cat file; tail -n2 /etc/passwd; [ "$(cat proxy)" = "$http_proxy" ] && echo the proxy is there
echo work >>file; touch mine; rm soft
"""
calls = []


class Built(rf.Taskset):
    build: str = BUILD
    look: str = LOOK
    count: int = 1
    spec: dict = {}

    def tasks(self):
        return [rf.Task(id=f"t{n}", prompt="", sandbox=rf.SandboxSpec(**self.spec)) for n in range(self.count)]

    @rf.shared_setup
    async def install(self, task, state, sandbox):
        calls.append(task.id)
        result = await sandbox.exec(self.build, env={"TASK": task.id})
        assert result.exit_code == 0, result
        state["seen"] = [task.id]

    async def solve(self, attempt):
        attempt.state["seen"].append("solved")
        result = await attempt.sandbox.exec(self.look)
        attempt.logs["look"] = result.stdout + result.stderr + json.dumps(attempt.state["seen"])

    @rf.reward(isolated=False)
    def done(self):
        return 1


class WithSecret(Built):
    async def setup(self, sandbox):
        await sandbox.exec("test -e /made/file && cat /proc/sys/kernel/random/uuid >/secret")


class Overriding(Built):
    async def install(self, task, state, sandbox):
        await super().install(task, state, sandbox)


class WithLock(Built):
    @rf.shared_setup
    async def lock(self, state, sandbox):
        state["held"] = {"lock": threading.Lock()}


class Exposing(Built):
    @rf.shared_setup
    async def expose(self, sandbox):
        await sandbox.expose("http://127.0.0.1:1/")


class FailingOnce(Built):
    @rf.shared_setup
    async def fail(self, sandbox):
        if len(calls) == 1:
            raise ValueError("the first time")


@pytest.fixture(params=["bubblewrap", "docker"])
def runtime(request):
    return request.getfixturevalue(f"{request.param}_runtime")


@pytest.fixture
def play(rig):
    async def play(runtime, taskset=Built, size=3, run=None, limits=None, **keys):
        calls.clear()
        made = await rig(
            lambda prompt: "",
            tasksets=[{"id": f"{__name__}:{taskset.__name__}", **keys}],
            harnesses=[{"id": "oracle"}],
            runtime=runtime.model_dump(exclude_none=True),
            run={"group_size": size, **(run or {})},
            limits=limits or {},
        )
        return [outcome for outcome, _ in await made.play()]

    return play


def looks(outcomes):
    assert [outcome.error for outcome in outcomes if outcome.reward != 1] == []
    return [outcome.logs["look"] for outcome in outcomes]


def snapshots(runtime):
    if runtime.id == "docker":
        with engine(runtime) as client:
            return client.images(filters={"label": "rollout-farm.service=main"})
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found += [link] if "/scratch/#" in str(link.readlink()) else []
    return found


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_each_member_finds_what_a_fresh_set_up_leaves_and_no_work_of_another(runtime, play, concurrency):
    (fresh,) = looks(await play(runtime, size=1))
    assert "'file' regular file 4751 1234:99 2" in fresh and "the proxy is there" in fresh
    assert looks(await play(runtime, run={"concurrency": concurrency})) == [fresh] * 3
    assert calls == ["t0"]
    await eventually(lambda: not snapshots(runtime))


async def test_tasks_share_nothing_and_setup_still_runs_for_each_rollout(bubblewrap_runtime, play):
    build = f"{BUILD}echo $TASK >/task"
    seen = looks(await play(bubblewrap_runtime, WithSecret, size=2, count=2, build=build, look="cat /task /secret"))
    assert sorted(calls) == ["t0", "t1"]
    assert [text.split()[0] for text in seen] == ["t0", "t0", "t1", "t1"]
    assert len({text.split()[1] for text in seen}) == 4


@pytest.mark.parametrize(
    ("build", "look", "reason"),
    [
        ("setsid sleep 987 >/dev/null 2>&1 &", "pgrep -fx 'sleep 987'", "left a process running"),
        ("echo 1 >/dev/shm/held", "cat /dev/shm/held", "shared memory"),
        ("echo 127.0.0.1 db >>/etc/hosts", "grep db /etc/hosts", "/etc/hosts"),
    ],
)
async def test_what_no_copy_would_hold_is_set_up_for_each_member(runtime, play, build, look, reason):
    outcomes = await play(runtime, size=2, build=build, look=f"{look} >/dev/null && echo found")
    assert all(text.startswith("found") for text in looks(outcomes)) and len(calls) == 2
    assert all(reason in outcome.logs[shared_setups.LOG] for outcome in outcomes)


@pytest.mark.parametrize("taskset", [Overriding, WithLock, Exposing])
async def test_nor_is_an_undeclared_override_a_live_object_or_a_service_shared(bubblewrap_runtime, play, taskset):
    assert len(set(looks(await play(bubblewrap_runtime, taskset, size=2)))) == 1 and len(calls) == 2


@pytest.mark.parametrize("kind", ["volume", "compose"])
async def test_nor_a_volume_or_a_project(docker_runtime, tiny_image, play, tmp_path, kind):
    (folder := tmp_path / "task").mkdir()
    (folder / "Dockerfile").write_text(f"FROM {tiny_image}\nVOLUME /data\n")
    (folder / "compose.yaml").write_text(f"services:\n  main:\n    image: {tiny_image}\n    tmpfs: [/data]\n")
    spec = {"build": str(folder)} if kind == "volume" else {"compose": str(folder / "compose.yaml")}
    outcomes = await play(docker_runtime, size=2, spec=spec, build="echo kept >/data/x", look="cat /data/x")
    assert all(text.startswith("kept") for text in looks(outcomes)) and len(calls) == 2


@pytest.mark.parametrize(
    ("build", "look"),
    [
        ("os.setxattr('/etc/passwd', 'user.a', b'b')", "os.getxattr('/etc/passwd', 'user.a')"),
        ("os.setxattr('/', 'user.a', b'b')", "os.getxattr('/', 'user.a')"),
        ("socket.socket(socket.AF_UNIX).bind('/tmp/s')", "os.stat('/tmp/s')"),
        ("open('/tmp/.wh.a', 'w')", "os.stat('/tmp/.wh.a')"),
    ],
)
async def test_files_that_an_image_cannot_hold_are_there_all_the_same(docker_runtime, play, build, look):
    build, look = (f'python3 -c "import os, socket; {code}" && echo found' for code in (build, look))
    assert all(text.startswith("found") for text in looks(await play(docker_runtime, size=2, build=build, look=look)))


def test_set_ups_keep_their_order_when_an_override_may_not_be_shared():
    class Longer(WithSecret):
        @rf.shared_setup
        async def second(self, sandbox): ...

        @rf.shared_setup
        async def third(self, sandbox): ...

    class Changed(Longer):
        async def second(self, sandbox): ...

    hooks = Hooks(Changed())
    assert [hook.name for hook in hooks.of("shared_setup")] == ["install"]
    assert [hook.name for hook in hooks.of("setup")] == ["second", "third", "setup"]


async def test_a_snapshot_that_is_lost_costs_only_a_fresh_set_up(runtime, play, monkeypatch):
    async def follow(self, setup, shared, stack):
        if runtime.id == "docker":
            await shared.snapshot.remove()
        else:
            shared.snapshot.files[0].truncate(700)
        return await real(self, setup, shared, stack)

    real = shared_setups.Group._follow
    monkeypatch.setattr(shared_setups.Group, "_follow", follow)
    outcomes = await play(runtime, size=2, run={"concurrency": 1})
    assert len(set(looks(outcomes))) == 1 and len(calls) == 2
    assert any("did not open" in outcome.logs.get(shared_setups.LOG, "") for outcome in outcomes)


async def test_a_slow_snapshot_that_fails_is_not_charged_to_any_member(bubblewrap_runtime, play, monkeypatch):
    async def snapshot(self, before):
        await eventually(lambda: [deadline.when() for deadline in set(deadlines)] == [None, None])
        raise Failure("sandbox", "no room")

    deadlines, paused = [], sandboxes._paused
    monkeypatch.setattr(sandboxes, "_paused", lambda deadline: deadlines.append(deadline) or paused(deadline))
    monkeypatch.setattr(Container, "snapshot", snapshot)
    outcomes = await play(bubblewrap_runtime, size=2)
    assert len(set(looks(outcomes))) == 1 and len(calls) == 2
    assert all("no room" in outcome.logs[shared_setups.LOG] for outcome in outcomes)


async def test_a_set_up_that_fails_fails_only_the_member_that_ran_it(bubblewrap_runtime, play):
    outcomes = await play(bubblewrap_runtime, FailingOnce)
    (failed,) = [outcome for outcome in outcomes if outcome.reward != 1]
    assert failed.reward is None and "FailingOnce.fail raised ValueError" in failed.error


async def test_snapshots_go_when_the_rest_of_the_group_never_comes(monkeypatch):
    async def remove(self):
        removed.set()

    removed, setups = asyncio.Event(), shared_setups.SharedSetups()
    monkeypatch.setattr(shared_setups, "LINGER_SECONDS", 0.01)
    monkeypatch.setattr(shared_setups.Group, "remove", remove)
    async with setups.member(shared_setups.Identity("a", "a", 1, "group", "t", "", "", ""), 16):
        await asyncio.sleep(0.05)
        assert not removed.is_set()
    await asyncio.wait_for(removed.wait(), 60)


COPYING = """
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.snapshots import CopySpec
from rollout_farm.runtimes.spec import SandboxSpec
async with opened(runtime, "copying") as first:
    before = await first.left_out()
    await first.exec("echo kept >/tmp/closed; chmod 0 /tmp/closed; rm /usr/bin/tac /bin/vi")
    spec = CopySpec.of(runtime.resolve(SandboxSpec()), await first.snapshot(before))
async with runtime.open(spec, Owner("copying", "worker")) as copy:
    print((await copy.exec("cat /tmp/closed; ls /usr/bin/tac /bin/vi")).stdout.split(), flush=True)
await asyncio.sleep(600)
"""


@pytest.mark.parametrize("name", ["docker", "podman"])
async def test_the_snapshot_of_a_killed_worker_is_reaped_and_that_of_a_live_one_is_not(request, name):
    runtime = request.getfixturevalue(f"{name}_runtime")
    with worker(runtime, COPYING) as process:
        assert await asyncio.to_thread(process.stdout.readline) == "['kept']\n"
        await runtime.reap()
        assert len(snapshots(runtime)) == 1
    await runtime.reap("copying")
    assert not snapshots(runtime)


async def test_the_users_own_image_of_a_sandbox_is_not_reaped(docker_runtime):
    with engine(docker_runtime) as client:
        with worker(docker_runtime, COPYING) as process:
            await asyncio.to_thread(process.stdout.readline)
            (image,) = snapshots(docker_runtime)
            client.tag(image["Id"], "mine", "1")
        await docker_runtime.reap("copying")
        assert client.images("mine")
        client.remove_image("mine:1")


@pytest.mark.parametrize("image", [True, False])
async def test_an_ordinary_user_copies_a_bubblewrap_sandbox(bubblewrap_runtime, image):
    runtime = bubblewrap_runtime if image else bubblewrap_runtime.model_copy(update={"image": None})
    with worker(runtime, COPYING.replace(" /bin/vi", ""), AS_ORDINARY_USER) as process:
        assert await asyncio.to_thread(process.stdout.readline) == "['kept']\n"


async def test_an_ordinary_user_copies_a_podman_sandbox(podman_runtime):
    with worker(podman_runtime, COPYING, AS_ORDINARY_USER) as process:
        assert await asyncio.to_thread(process.stdout.readline) == "['kept']\n"
    await podman_runtime.reap("copying")


ODD_FILES = """
from rollout_farm.runtimes.snapshots import NotCopyable
for code in (
    "open('/tmp/plain', 'w')",
    "os.setxattr('/etc/passwd', 'user.a', b'b')",
    "os.mkdir('/tmp/closed', 0); socket.socket(socket.AF_UNIX).bind('/tmp/closed/s')",
    "open('/tmp/.wh.a', 'w')",
):
    async with opened(runtime) as sandbox:
        before = await sandbox.left_out()
        assert (await sandbox.exec(["python3", "-c", f"import os, socket; {code}"])).exit_code == 0
        try:
            await (await sandbox.snapshot(before)).remove()
            print("copied")
        except NotCopyable as error:
            print(str(error).split("'")[1])
"""


async def test_an_ordinary_user_finds_the_files_that_an_image_cannot_hold(docker_runtime):
    with worker(docker_runtime, ODD_FILES, AS_ORDINARY_USER) as process:
        said = await asyncio.to_thread(process.stdout.read)
    assert said.split() == ["copied", "/etc/passwd", "/tmp/closed/s", "/tmp/.wh.a"]


def test_a_shared_set_up_has_a_sandbox_and_no_attempt():
    class Greedy(Built):
        @rf.shared_setup
        async def install(self, sandbox, attempt): ...

    class Idle(Built):
        @rf.shared_setup
        def install(self, state): ...

    with pytest.raises(ConfigError, match="serves a whole group"):
        Hooks(Greedy())
    with pytest.raises(ConfigError, match="takes `sandbox`"):
        Hooks(Idle())
