import asyncio
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Result
from rollout_farm.scoring.scorer import Scorer, Scores
from rollout_farm.tasksets.source import load_taskset
from rollout_farm.tasksets.task import Task
from rollout_farm.tasksets.thread import HookThread
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Trace

TASKSETS = """
import asyncio, os, signal, sys, time
import rollout_farm as rf
from rollout_farm.tasksets.hooks import Score

class Empty(rf.Taskset):
    def tasks(self):
        return []

class Weighted(Empty):
    bonus: float = 0

    @rf.reward
    def correct(self, task, trace, state):
        print("checking")
        state["seen"].append(trace.last_reply)
        del state["old"]
        return trace.last_reply == task.answer

    @rf.reward(weight=0.5)
    async def style(self):
        return Score(self.bonus, {"words": 3}, "fine")

    @rf.metric(isolated=False)
    def seen(self, state):
        return len(state["seen"])

    @rf.stop
    def gave_up(self, trace):
        return "give up" in trace.last_reply

class Obedient(Empty):
    @rf.reward
    async def obey(self, trace, state):
        return eval(trace.last_reply)

class Hasty(Empty):
    @rf.reward(timeout=1)
    def obey(self, trace):
        return eval(trace.last_reply)

class Inline(Empty):
    @rf.reward(isolated=False)
    async def obey(self, trace):
        return await asyncio.sleep(999) if trace.last_reply == "hang" else eval(trace.last_reply)

class Boxed(Empty):
    @rf.reward
    async def files(self, sandbox):
        first, second = await asyncio.gather(sandbox.exec("wait"), sandbox.exec("release", timeout=3))
        try:
            await sandbox.read_file("missing")
        except FileNotFoundError:
            return Score(1, log=f"{sandbox.workdir} {first.stdout} {second.stdout}")

class Careless(Empty):
    @rf.reward
    async def late(self, sandbox):
        earlier, sys.kept = getattr(sys, "kept", sandbox), sandbox
        return (await earlier.exec("true")).exit_code
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "mine.py").write_text(TASKSETS)
    return lambda name, **values: load_taskset({"id": f"mine.py:{name}", **values}, tmp_path, "tasksets.0")


def attempt(sandbox=None, **state):
    task = Task(id="t", prompt="2+2?", answer="4")
    return SimpleNamespace(task=task, state=state, logs={}, sandbox=sandbox, thread=HookThread())


def workers():
    children = psutil.Process().children()
    return {
        each.pid
        for each in psutil.process_iter(["cmdline"])
        if each in children and "rollout_farm.scoring.child" in (each.info["cmdline"] or ())
    }


def replying(text):
    return Trace.of(Message.of("user", "2+2?"), Message.of("assistant", text))


async def test_rewards_are_weighted_and_later_hooks_see_changes_to_the_state(load, tmp_path):
    taskset, lock, untouched = load("Weighted", bonus=3), threading.Lock(), []
    one = attempt(seen=[], old=1, lock=lock, untouched=untouched)
    async with Scorer(tmp_path, 60) as scorer:
        scores = await scorer.score(taskset, one, replying("4"))
        assert await scorer.should_stop(taskset, one, replying("I give up")) == "gave_up"
        assert await scorer.should_stop(taskset, one, replying("4")) is None
        assert await scorer.score(load("Empty"), one, replying("4")) == Scores(None, {}, {})
    assert scores == Scores(2.5, {"correct": 1.0, "style": 3.0}, {"words": 3.0, "seen": 1.0})
    assert one.logs == {"correct": "checking\n", "style": "fine"}
    assert one.state == {"seen": ["4"], "lock": lock, "untouched": []}
    assert one.state["untouched"] is untouched


@pytest.mark.heavy
async def test_a_reward_that_misbehaves_fails_its_own_rollout_and_is_never_zero(load, tmp_path):
    faults = {
        "1 / 0": "raised ZeroDivisionError",
        "None": "returned None",
        "float('nan')": "returned nan",
        "'1'": "returned '1'",
        "Score(1, {'x': float('inf')})": "only finite numbers",
        "sys.exit(0)": "raised SystemExit",
        "os._exit(3)": "ended its process with status 3",
        "state['lock']": "does not pickle",
        "state.get('lock')": "does not pickle",
        "sum(iter(int, 1))": "did not finish in 1 s",
        "time.sleep(999)": "did not finish in 1 s",
        "any(print('x' * 999) for _ in iter(int, 1))": "did not finish in 1 s",
    }
    sound = ["signal.signal(signal.SIGALRM, print) is not None", "os.write(1, b'x')", *["1"] * 200]
    patient, hasty, earlier = load("Obedient"), load("Hasty"), workers()
    attempts = [attempt(lock=threading.Lock()) for _ in (*faults, *sound)]
    async with Scorer(tmp_path, 120, processes=3) as scorer:
        calls = [
            scorer.score(hasty if "did not finish" in faults.get(code, "") else patient, one, replying(code))
            for one, code in zip(attempts, [*faults, *sound], strict=True)
        ]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert 1 <= len(workers() - earlier) <= 3
    for result, expected in zip(results, faults.values(), strict=False):
        assert isinstance(result, Failure)
        assert result.component == "grader"
        assert ".obey" in result.message
        assert expected in result.message
    assert [result.reward for result in results[len(faults) :]] == [1.0] * len(sound)
    assert "Traceback" in attempts[0].logs["obey"]
    assert max(len(one.logs.get("obey", "")) for one in attempts) < 20_000
    assert workers() <= earlier


@pytest.mark.parametrize(("reply", "said"), [("hang", "did not finish"), ("1 / 0", "raised Zero"), ("None", "None")])
async def test_a_reward_in_the_loop_fails_in_the_same_ways(load, tmp_path, reply, said):
    async with Scorer(tmp_path, 0.05) as scorer:
        with pytest.raises(Failure, match=f"grader: reward Inline.obey .*{said}"):
            await scorer.score(load("Inline"), attempt(), replying(reply))


async def test_sandbox_calls_are_forwarded_with_their_errors(load, tmp_path):
    class Sandbox:
        workdir, released, dead = "/app", asyncio.Event(), False

        async def exec(self, command, timeout=None):
            if self.dead:
                raise Failure("sandbox", "gone")
            await self.released.wait() if command == "wait" else self.released.set()
            return Result(0, f"{command}:{timeout}", "")

        async def read_file(self, path):
            raise FileNotFoundError(path)

    taskset, one = load("Boxed"), attempt(Sandbox())
    async with Scorer(tmp_path, 60) as scorer:
        assert (await scorer.score(taskset, one, replying(""))).reward == 1
        assert one.logs == {"files": "/app wait:None release:3"}
        one.sandbox.dead = True
        with pytest.raises(Failure, match="sandbox: gone"):
            await scorer.score(taskset, one, replying(""))


async def test_a_sandbox_that_a_hook_kept_does_not_lead_to_the_next_attempts(load, tmp_path):
    class Sandbox:
        workdir, used = "/app", False

        async def exec(self, command):
            self.used = True
            return Result(0, "", "")

    taskset, first, second = load("Careless"), Sandbox(), Sandbox()
    async with Scorer(tmp_path, 60) as scorer:
        await scorer.score(taskset, attempt(first), replying(""))
        with pytest.raises(Failure, match="was given this sandbox has returned"):
            await scorer.score(taskset, attempt(second), replying(""))
    assert (first.used, second.used) == (True, False)


@pytest.mark.heavy
async def test_a_worker_is_reused_until_its_call_is_cancelled(load, tmp_path):
    taskset, started = load("Obedient"), tmp_path / "started"
    async with Scorer(tmp_path, 60) as scorer:
        pids = [(await scorer.score(taskset, attempt(), replying("os.getpid()"))).reward for _ in range(2)]
        code = f"(os.mkdir({str(started)!r}), time.sleep(999))"
        call = asyncio.create_task(scorer.score(taskset, attempt(), replying(code)))
        while not started.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        assert pids[0] == pids[1]
        assert not psutil.pid_exists(int(pids[0]))
        assert (await scorer.score(taskset, attempt(), replying("1"))).reward == 1


@pytest.mark.heavy
def test_a_spinning_worker_dies_with_its_parent(load, tmp_path):
    spin = f"(os.write(os.open({str(tmp_path / 'pid')!r}, os.O_WRONLY), b'%d' % os.getpid()), sum(iter(int, 1)))"
    program = f"""
import asyncio, pathlib, uvloop
from tests.scoring.test_scorer import *
folder = pathlib.Path({str(tmp_path)!r})
async def main():
    async with Scorer(folder, 600) as scorer:
        await scorer.score(load_taskset({{"id": "mine.py:Obedient"}}, folder, ""), attempt(), replying({spin!r}))
uvloop.run(main())
"""
    subprocess.run(["mkfifo", tmp_path / "pid"], check=True)
    with subprocess.Popen([sys.executable, "-c", program]) as parent, (tmp_path / "pid").open("rb", 0) as pipe:
        worker = psutil.Process(int(pipe.read(20)))
        parent.kill()
    with suppress(psutil.NoSuchProcess):
        for _ in range(1200):
            if psutil.wait_procs([worker], 0.05)[0] or worker.status() == psutil.STATUS_ZOMBIE:
                return
        worker.kill()
        pytest.fail("the worker outlived its parent")
