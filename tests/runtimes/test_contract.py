"""What every runtime promises. Podman gets the tiny image, so the suite also runs on BusyBox with no Python."""

import asyncio
import itertools
import os
import resource
import tempfile
import uuid
from functools import partial
from pathlib import Path

import psutil
import pytest

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Result
from rollout_farm.runtimes.subprocess import Subprocess
from tests.runtimes.sandboxing import (
    cancel_at,
    containers,
    descriptors,
    eventually,
    opened,
    server,
    sleepers,
    timed_out,
    unique_seconds,
    worker,
)

HEAVY = [pytest.param(name, marks=pytest.mark.heavy) for name in ("bubblewrap", "docker", "podman", "modal", "prime")]


@pytest.fixture(params=["subprocess", pytest.param("default", marks=pytest.mark.heavy), *HEAVY])
def runtime(request):
    if request.param == "default":
        return request.getfixturevalue("bubblewrap_runtime").model_copy(update={"image": None})
    return Subprocess() if request.param == "subprocess" else request.getfixturevalue(f"{request.param}_runtime")


async def test_a_command_gives_its_output_and_exit_code(runtime):
    await runtime.probe()
    async with opened(runtime) as sandbox:
        assert await sandbox.exec("echo out; printf err >&2; exit 3") == Result(3, "out\n", "err")
        assert (await sandbox.exec(["no-such-program"])).exit_code == 127
        assert (await sandbox.exec("kill -9 $$")).exit_code == 137
        assert (await sandbox.exec("echo kept; kill 0")).stdout == "kept\n"
        for signal, code in (("HUP", 129), ("TERM", 143)):
            assert (await sandbox.exec(f"kill -{signal} $$; sleep 5")).exit_code == code
        assert await sandbox.exec("yes | head -n 1") == Result(0, "y\n", "")
        assert await sandbox.exec("wc -c", stdin=bytes(range(256)) * 4096) == Result(0, "1048576\n", "")
        for _ in range(3):
            assert await sandbox.exec("echo unread", stdin=bytes(4 << 20)) == Result(0, "unread\n", "")
        assert await sandbox.exec("cat") == Result(0, "", "")
        assert await sandbox.alive()
    assert not await sandbox.alive()
    with pytest.raises(Failure, match="sandbox"):
        await sandbox.exec("true")


async def test_arguments_and_variables_stay_text(runtime, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "secret")
    text = "a'b\"c $(touch x) `id` \\n\n\n é ; * \n"
    async with opened(runtime, env={"ONE": text, "TWO": "spec"}) as sandbox:
        assert (await sandbox.exec(["printf", "%s", text])).stdout == text
        result = await sandbox.exec('printf %s "$ONE|$TWO|$PROVIDER_KEY"', env={"TWO": "call", "PATH": "/none"})
        assert result.stdout == f"{text}|call|"
        assert "NUL" in (await sandbox.exec("echo \0")).stderr
        assert (await sandbox.exec("pwd")).stdout == f"{sandbox.workdir}\n"
        assert (await sandbox.exec("pwd", workdir="/tmp")).stdout == "/tmp\n"
        assert (await sandbox.exec("echo ran", workdir="missing")).stdout == ""
        with pytest.raises(Failure, match="no service 'db'"):
            await sandbox.exec("true", service="db")


async def test_variables_that_no_command_could_be_given_are_a_failure_and_not_a_result():
    for env, reason in (({"log.level": "debug"}, "'log.level' cannot be the name"), ({"A": "\0"}, "A holds a NUL")):
        async with opened(Subprocess(), env=env) as sandbox:
            with pytest.raises(Failure, match=reason) as caught:
                await sandbox.exec("true")
        assert not caught.value.retry


async def test_a_timeout_or_cancellation_kills_the_whole_tree_and_nothing_else(runtime):
    doomed, spared = unique_seconds(), unique_seconds()
    tree = f"trap '' TERM; (env -i setsid sleep {doomed} >/dev/null 2>&1 &); echo started; sleep {doomed}"
    async with opened(runtime) as sandbox:
        await sandbox.exec(f"sleep {spared} &")
        await timed_out(sandbox, tree, lambda result: result.stdout == "started\n")
        await eventually(lambda: not sleepers(doomed))

        command = asyncio.create_task(sandbox.exec(tree))
        await eventually(lambda: len(sleepers(doomed)) == 2)
        command.cancel()
        with pytest.raises(asyncio.CancelledError):
            await command
        await eventually(lambda: not sleepers(doomed))
        await eventually(lambda: len(sleepers(spared)) == 1)


async def test_a_background_child_outlives_its_command_but_not_the_sandbox(runtime):
    seconds = unique_seconds()
    chatty = "until [ -e go ]; do sleep 0.1; done; seq 200000 && seq 200000 >&2 && touch survived"
    async with opened(runtime) as sandbox:
        assert await sandbox.exec(f"setsid sleep {seconds} & ({chatty}) & echo done") == Result(0, "done\n", "")
        result = await sandbox.exec("touch go; until [ -e survived ]; do sleep 0.1; done", timeout=60)
        assert result.exit_code == 0
        await eventually(lambda: len(sleepers(seconds)) == 1)
    await eventually(lambda: not sleepers(seconds))


@pytest.mark.heavy
async def test_endless_output_is_cut_while_it_is_read(runtime):
    async with opened(runtime) as sandbox:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result = await sandbox.exec("printf first; head -c 100000000 /dev/zero; printf last", max_output=10)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 50_000
        assert result == Result(0, "first\n[... 99999999 bytes cut ...]\n\0last", "", truncated=True)
        assert (await sandbox.exec("printf ééééé", max_output=6)).stdout == "é\n[... 4 bytes cut ...]\né"
        assert (await sandbox.exec(r"printf 'a\377b\377'")).stdout == "a\ufffdb\ufffd"
        endless = await timed_out(sandbox, "yes >&2", lambda result: result.truncated, max_output=100)
        assert len(endless.stderr) < 200


async def test_a_spawned_command_talks_both_ways_and_ends_with_its_context(runtime):
    seconds = unique_seconds()
    async with opened(runtime) as sandbox:
        async with sandbox.spawn(["sh", "-c", "cat; exit 4"]) as process:
            for line in (b"one\n", b"two\n"):
                await process.write(line)
                assert await process.read() == line
            await process.close_stdin()
            assert (await process.read(), await process.wait()) == (b"", 4)
        async with sandbox.spawn(["sh", "-c", f"setsid sleep {seconds} & yes"]):
            await eventually(lambda: sleepers(seconds))
        await eventually(lambda: not sleepers(seconds))


async def test_files_go_in_and_come_out(runtime):
    data, name = os.urandom(300_000), "new folder/-it's $a\nfile"
    async with opened(runtime) as sandbox:
        await sandbox.write_file(name, data)
        assert await sandbox.read_file(name, limit=len(data)) == data
        await sandbox.write_file("program", "#!/bin/sh\necho é", mode=0o755)
        assert (await sandbox.exec(["./program"])).stdout == "é\n"
        await sandbox.exec("mkfifo pipe")
        with pytest.raises(FileNotFoundError):
            await sandbox.read_file("missing")
        for path, reason in ((name, "more than 9 bytes"), ("pipe", "not a plain"), ("new folder", "not a plain")):
            with pytest.raises(OSError, match=reason):
                await sandbox.read_file(path, limit=9)
        with pytest.raises(OSError, match="new folder"):
            await sandbox.write_file("new folder", "text")


async def test_folders_go_in_and_come_out_but_links_never_lead_outside(runtime, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    (source / "deep").mkdir(parents=True)
    (source / "deep/run").write_text("text")
    (source / "deep/run").chmod(0o755)
    async with opened(runtime) as sandbox:
        await sandbox.upload(source, "in/folder")
        await sandbox.upload(source / "deep/run", "in/folder/renamed")
        links = "ln -s deep/run near; ln renamed hard; ln -s /etc/passwd far; ln -s ../source up; mkfifo pipe"
        await sandbox.exec(links, workdir="in/folder")
        await sandbox.download("in/folder", out)
        await sandbox.download("in/folder/near", tmp_path / "new/single")
        with pytest.raises(FileNotFoundError):
            await sandbox.download("missing", tmp_path / "missing")
        with pytest.raises(OSError, match="more than 5 bytes"):
            await sandbox.download("in/folder", tmp_path / "large", limit=5)
    assert sorted(path.name for path in out.iterdir()) == ["deep", "hard", "near", "renamed"]
    for path in (out / "deep/run", out / "hard", out / "near", out / "renamed", tmp_path / "new/single"):
        assert path.read_text() == "text" and os.access(path, os.X_OK)


async def test_a_full_disk_on_the_node_is_a_failure_and_not_a_missing_file(runtime, tmp_path, monkeypatch):
    async with opened(runtime) as sandbox:
        await sandbox.write_file("answer", bytes(100_000))
        monkeypatch.setattr(tempfile, "TemporaryFile", partial(Path("/dev/full").open, "r+b", buffering=0))
        with pytest.raises(Failure, match="cannot keep a copy of answer: No space left"):
            await sandbox.download("answer", tmp_path / "answer")


async def test_an_exposed_service_answers_inside(runtime):
    async with server() as (port, requests), opened(runtime) as sandbox:
        url = await sandbox.expose(f"http://127.0.0.1:{port}/r/one")
        assert url == await sandbox.expose(f"http://127.0.0.1:{port}/r/one")
        result = await sandbox.exec(f"curl -s {url}/v1 || wget -q -O - {url}/v1")
    assert result.stdout == "hello" and requests[0].startswith("GET /r/one/v1 ")


async def test_a_killed_maker_leaves_nothing_once_reaped(runtime):
    run, seconds = uuid.uuid4().hex, unique_seconds()
    body = f"async with opened(runtime, {run!r}) as s:\n print(s.workdir, flush=True)\n await s.exec('sleep {seconds}')"
    with worker(runtime, body) as maker:
        workdir = Path(maker.stdout.readline().strip())
        await eventually(lambda: sleepers(seconds))
        assert await runtime.reap(run) == 0
    await eventually(lambda: runtime.is_remote or not sleepers(seconds))
    async with opened(runtime, run) as ours:
        assert await runtime.reap("another run") == 0
        assert await runtime.reap(run) == (0 if runtime.id == "bubblewrap" else 1)
        assert (await ours.exec("true")).exit_code == 0
    await eventually(lambda: not sleepers(seconds))
    assert runtime.isolates or not workdir.exists()
    assert runtime.id != "docker" or not containers(runtime, run)


@pytest.mark.heavy
async def test_nothing_is_left_however_sandboxes_end(runtime):
    async def rollout(number):
        async with slots, opened(runtime, run) as sandbox:
            await sandbox.expose("http://127.0.0.1:1")
            await asyncio.gather(sandbox.exec(f"setsid sleep {seconds} &"), sandbox.exec("sleep 99", timeout=0.01))
            if number % 2:
                raise KeyError(number)

    async def in_turn():
        async with opened(runtime, run) as sandbox:
            await sandbox.expose("http://127.0.0.1:1")
            await sandbox.exec(f"sleep {seconds}", timeout=0.01)

    run, seconds, slots = uuid.uuid4().hex, unique_seconds(), asyncio.Semaphore(8)
    await rollout(0)
    before, children = descriptors(), set(psutil.Process().children())
    count = int(os.environ.get("ROLLOUT_FARM_TEST_SANDBOXES", 32 if runtime.id in ("subprocess", "bubblewrap") else 8))
    outcomes = await asyncio.gather(*map(rollout, range(count)), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), KeyError] * (count // 2), outcomes
    for wait in itertools.count():
        if not await cancel_at(wait, in_turn()):
            break
    assert wait > 3
    await eventually(lambda: not sleepers(seconds))
    assert runtime.id != "docker" or not containers(runtime, run)
    await eventually(lambda: set(psutil.Process().children()) <= children)
    await eventually(lambda: descriptors() <= before)  # The SDKs' own threads close theirs a little later.
