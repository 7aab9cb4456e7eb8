import asyncio
import errno
import json
import re
import urllib.request

import httpx
import pytest

import rollout_farm as rf
from rollout_farm.errors import Failure, Unexplained
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.trace.messages import ToolCall
from tests.tasksets.test_hooks import Empty, attempt


class Shop(Empty):
    @rf.tool
    def typo(self, item: str):
        return prise(item)  # noqa: F821

    @rf.tool
    def wrong_key(self, item: str, state):
        return state["crat"]

    @rf.tool
    def misuses_a_library(self, item: str):
        return json.loads("{oops")

    @rf.tool
    def unwritten(self, item: str):
        raise NotImplementedError

    @rf.tool
    async def hangs(self, item: str):
        await asyncio.sleep(999)

    @rf.tool
    async def refuses(self, item: str):
        raise ValueError("we do not sell that")

    @rf.tool
    def looks_up(self, item: str):
        return {"apple": 3}[item.lower()]

    @rf.tool
    def calculates(self, item: str):
        return eval(item)

    @rf.tool
    def parses(self, item: str):
        return json.loads(item)

    @rf.tool
    def asks_its_service(self, item: str):
        return urllib.request.urlopen(f"http://127.0.0.1:1/{item}")

    @rf.tool
    async def awaits_its_service(self, item: str):
        async with httpx.AsyncClient(trust_env=False) as client:
            return await client.get("http://127.0.0.1:1", params={"q": item})

    @rf.tool
    def fetches(self, item: str):
        return urllib.request.urlopen(item)

    @rf.tool
    def visits(self, item: str):
        return httpx.get(f"http://{item}", trust_env=False)

    @rf.tool
    def knocks(self, item: str):
        return urllib.request.urlopen(f"http://127.0.0.1:{item}")

    @rf.tool
    def fills_the_disk(self, item: str):
        raise OSError(errno.ENOSPC, "No space left on device")


async def called(name, item="Pear", one=None):
    one = one or attempt()
    toolbox = Hooks(Shop()).toolbox(one, timeout=0.01 if name == "hangs" else 60)
    await toolbox.call(ToolCall("1", name, json.dumps({"item": item})))
    return one


async def test_an_exception_is_noted_with_its_place_and_the_users_own_frames():
    one = await called("typo")
    (mishap,) = one.mishaps
    assert re.fullmatch(r"tool Shop\.typo: NameError at test_tool_errors\.py:\d+", mishap.cause)
    assert mishap.traceback.count("File ") == 1 and "return prise(item)" in mishap.traceback
    assert (mishap.kind, one.tools_returned) == ("tool_exception", set())
    assert "at test_tool_errors.py:" in (await called("misuses_a_library")).mishaps[0].cause


@pytest.mark.parametrize("name", ["typo", "wrong_key", "misuses_a_library", "unwritten", "hangs"])
async def test_what_the_arguments_do_not_explain_points_at_the_tool(name):
    assert [mishap.broken_tool for mishap in (await called(name)).mishaps] == [name]


@pytest.mark.parametrize(
    ("name", "item"),
    [("refuses", "Pear"), ("looks_up", "Pear"), ("calculates", "two"), ("calculates", "2 +"), ("parses", "{")],
)
async def test_a_refusal_of_the_agents_arguments_is_counted_and_does_not(name, item):
    assert [mishap.broken_tool for mishap in (await called(name, item)).mishaps] == [None]


async def test_a_tool_that_returns_is_known_to_work():
    one = await called("looks_up", "apple")
    assert (one.mishaps, one.tools_returned) == ([], {"looks_up"})


async def test_a_shortage_that_the_agent_may_have_caused_is_no_free_null():
    one = attempt()
    with pytest.raises(Unexplained, match="No space left"):
        await called("fills_the_disk", one=one)
    assert "OSError" in one.mishaps[0].cause


@pytest.mark.parametrize("name", ["asks_its_service", "awaits_its_service"])
async def test_a_tool_whose_service_is_down_gives_no_zero(name):
    with pytest.raises(Failure, match="could not reach its service") as raised:
        await called(name)
    assert raised.value.retry and not isinstance(raised.value, Unexplained)


@pytest.mark.parametrize(
    ("name", "item"), [("fetches", "http://127.0.0.1:1"), ("visits", "127.0.0.1:1"), ("knocks", "1")]
)
async def test_a_dead_address_that_the_agent_chose_is_only_an_error_for_it(name, item):
    assert [mishap.kind for mishap in (await called(name, item)).mishaps] == ["tool_exception"]
