"""One attempt's plain hooks share a thread."""

import asyncio
import subprocess
import sys
import threading

import pytest
from mcp import Client

import rollout_farm as rf
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.mcp import serve_tools
from rollout_farm.trace.messages import ToolCall
from tests.conversations import call, in_turn
from tests.rollout.test_attempt import play  # noqa: F401
from tests.tasksets.test_hooks import attempt

DATABASE = """
def setup(self, state):
    import sqlite3
    state["db"], state["plain"] = sqlite3.connect(":memory:"), 7
    state["db"].execute("create table notes (text)")

@rf.tool
def write(self, state, text: str):
    state["db"].execute("insert into notes values (?)", (text,))
    return "written"
"""
COUNT = 'state["db"].execute("select count(*) from notes").fetchone()[0]'
WRITE = call("write", text="a")


def hook_threads():
    return [thread for thread in threading.enumerate() if thread.name == "hooks"]


async def test_an_sqlite_connection_serves_tools_stops_and_rewards_and_spoils_no_isolated_reward(play):  # noqa: F811
    methods = f"""{DATABASE}
@rf.stop(isolated=False)
def full(self, state):
    return {COUNT} == 2

@rf.reward(isolated=False)
def notes(self, state):
    return {COUNT}

@rf.reward
def other(self, state):
    return state["plain"]
"""
    before = hook_threads()
    for outcome, _ in await play(lambda _: WRITE, methods, count=3):
        assert (outcome.stop, outcome.rewards) == ("condition", {"correct": 0, "notes": 2, "other": 7})
        assert not outcome.mishaps
    for thread in set(hook_threads()) - set(before):
        thread.join(30)
        assert not thread.is_alive()


async def test_an_isolated_reward_that_uses_the_connection_is_told_what_to_do(play):  # noqa: F811
    outcome, _ = await play(in_turn(WRITE, "Done."), f"{DATABASE}\n@rf.reward\ndef notes(self, state): return {COUNT}")
    assert "state['db'] does not pickle" in outcome.error
    assert "isolated=False" in outcome.error


async def test_an_attempt_without_plain_setup_or_tools_has_no_thread(play):  # noqa: F811
    methods = """
    @rf.reward(isolated=False)
    def in_the_loop(self, state, attempt):
        return asyncio.get_running_loop().is_running() and not attempt.thread.started
    """
    outcome, _ = await play(in_turn("Done."), methods)
    assert outcome.rewards["in_the_loop"] == 1


class Slow(rf.Taskset):
    def tasks(self):
        return []

    def setup(self, state):
        state["thread"], state["release"] = threading.current_thread(), threading.Event()

    @rf.tool
    def same_thread(self, state):
        return threading.current_thread() is state["thread"]

    @rf.tool
    def hang(self, state):
        state["release"].wait()


@pytest.mark.heavy
async def test_calls_that_come_at_once_over_mcp_run_on_the_thread_of_setup():
    hooks, one = Hooks(Slow()), attempt()
    await hooks.setup(one)
    async with serve_tools(hooks.toolbox(one)) as url, Client(url) as client:
        results = await asyncio.gather(*(client.call_tool("same_thread", {}) for _ in range(5)))
    assert [result.content[0].text for result in results] == ["true"] * 5


async def test_a_tool_that_hangs_times_out_and_others_go_round_it_until_it_returns():
    hooks, one = Hooks(Slow()), attempt()
    await hooks.setup(one)

    async def called(name, timeout=60):
        return (await hooks.toolbox(one, timeout).call(ToolCall("1", name, "{}"))).text

    assert await asyncio.gather(called("hang", 0.05), called("same_thread")) == [
        "Error: hang did not finish in 0.05 s.",
        "false",
    ]
    one.state["release"].set()
    async with asyncio.timeout(30):
        while await called("same_thread") != "true":  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def test_a_hook_that_hangs_does_not_hold_up_the_exit():
    program = """
import asyncio, threading
from rollout_farm.tasksets.thread import HookThread
asyncio.run(asyncio.wait_for(HookThread().run(threading.Event().wait), 0.05))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.stderr.endswith("TimeoutError\n")
