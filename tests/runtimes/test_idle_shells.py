"""Commands that follow one another on one stream of the engine's, as they do while an agent is at work."""

import pytest

from rollout_farm.runtimes.base import Result
from rollout_farm.runtimes.docker.sandbox import DockerSandbox
from tests.runtimes.sandboxing import eventually, opened, sleepers, unique_seconds

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["docker", "podman"])
def runtime(request):
    return request.getfixturevalue(f"{request.param}_runtime")


@pytest.fixture
async def sandbox(runtime, monkeypatch):
    async def start(self, *arguments):
        self.streams += 1
        return await real(self, *arguments)

    real = DockerSandbox._start
    monkeypatch.setattr(DockerSandbox, "_start", start)
    monkeypatch.setattr(DockerSandbox, "streams", 0, raising=False)
    monkeypatch.setattr("rollout_farm.runtimes.idle_shells._SETTLE_SECONDS", 3)
    async with opened(runtime) as sandbox:
        sandbox.streams = 0
        yield sandbox


async def test_commands_share_a_stream_and_nothing_else(sandbox):
    text = "a'b\"c $(touch x) `id` \\n %s\n\n é \x01\x7f\x81 ; * \n\n"
    with sandbox.with_agent():
        first = "cd /tmp; export A=1; umask 0; ulimit -n 99; echo out; printf err >&2; exit 3"
        assert await sandbox.exec(first, env={"B": "2"}) == Result(3, "out\n", "err")
        state = 'echo "$PWD|$A|$B|$(umask)|$(ulimit -n)"; grep SigIgn /proc/self/status'
        after = await sandbox.exec(state)
        assert await sandbox.exec("cat", stdin=text.encode()) == Result(0, text, "")
        assert await sandbox.exec("true", stdin=b"unread\n" * 2000) == Result(0, "", "")
        assert await sandbox.exec("test -p /dev/stdin && cat") == Result(0, "", "")
        assert (await sandbox.exec("kill -9 $$")).exit_code == 137
        assert await sandbox.exec("trap '' TERM; kill 0; echo kept") == Result(0, "kept\n", "")
        assert len((await sandbox.exec("seq 100000", max_output=1 << 20)).stdout) == 588895
        assert await sandbox.exec("wc -c", stdin=bytes(range(256)) * 4096) == Result(0, "1048576\n", "")
        assert sandbox.streams == 1
    assert after == await sandbox.exec(state)


async def test_each_user_has_a_stream_and_none_outlasts_the_agent(sandbox):
    before = await sandbox.left_out()
    with sandbox.with_agent():
        for user in ("0", "65534") * 2:
            assert (await sandbox.exec("id -u", user=user)).stdout == f"{user}\n"
        assert sandbox.streams == 3
    await sandbox.exec("true")
    assert sandbox.streams == 4
    await (await sandbox.snapshot(before)).remove()  # It refuses while any process is left.


async def test_what_a_command_left_running_is_not_heard_or_ended_by_the_next(sandbox):
    quiet, loud, slow = unique_seconds(), unique_seconds(), unique_seconds()
    with sandbox.with_agent():
        await sandbox.exec(f"sleep {quiet} >/dev/null 2>&1 &")
        await sandbox.exec("kill 0")
        for _ in range(5):
            assert await sandbox.exec(f"sleep {slow}", timeout=0.2) == Result(137, "", "", timed_out=True)
        await sandbox.exec(f"(while :; do echo noise; echo noise >&2; sleep 0.01; done) & sleep {loud} &")
        assert await sandbox.exec("sleep 0.2; echo mine") == Result(0, "mine\n", "")
        await sandbox.exec("kill 0")
    await eventually(lambda: not sleepers(slow))
    assert len(sleepers(quiet)) == len(sleepers(loud)) == 1


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
async def test_a_shell_that_the_agent_has_harmed_costs_the_next_command_nothing(sandbox, signal):
    seconds = unique_seconds()
    with sandbox.with_agent():
        shells = "$(grep -l '_rf_[n]ewline' /proc/[0-9]*/cmdline | cut -d/ -f3)"
        await sandbox.exec(f"(sleep 2; kill -{signal} {shells}; exec sleep {seconds}) >/dev/null 2>&1 &")
        await eventually(lambda: sleepers(seconds))
        assert await sandbox.exec("echo once >>/tmp/count; cat /tmp/count") == Result(0, "once\n", "")
        assert sandbox.streams == 2


async def test_commands_run_where_setsid_is_missing_or_broken(sandbox):
    for change in (
        """f=$(command -v setsid); rm $f; printf '#!/bin/sh\\nexit 1' >$f; chmod +x $f""",
        "rm $(command -v setsid)",
    ):
        assert (await sandbox.exec(change)).exit_code == 0
        with sandbox.with_agent():
            for word in ("one", "two"):
                assert await sandbox.exec("cat", stdin=word.encode()) == Result(0, word, "")
