import asyncio
import errno
import itertools
import threading
from types import SimpleNamespace
from typing import Literal

import pytest

import rollout_farm as rf
from rollout_farm.errors import ConfigError, Failure
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.thread import HookThread
from rollout_farm.trace.messages import Image, Text, Tool, ToolCall


class Empty(rf.Taskset):
    def tasks(self):
        return []


class Shop(Empty):
    def setup(self, task, state):
        state["cart"] = [int(task.answer)]

    @rf.tool
    def add(self, state, count: int, json: Literal["a", "b"] = "a"):
        """Put things in the cart.

        Args:
            count: How many,
                at most.
        """
        state["cart"].append(count)
        return {"cart": state["cart"], "on_main_thread": threading.current_thread() is threading.main_thread()}

    @rf.tool
    async def act(self, how: "str"):
        if how == "hang":
            await asyncio.sleep(999)
        if how == "die":
            raise Failure("sandbox", "gone")
        if how == "run out":
            raise OSError(errno.EMFILE, "Too many open files")
        return {"long": "a" * 10**6 + "\ud800z", "see": ["look", Image("data:image/png;base64,AA==")]}[how]

    @rf.tool
    def leave(self):
        return next(itertools.repeat(0, 0))


def attempt(answer="1"):
    return SimpleNamespace(task=rf.Task(id="t", prompt="", answer=answer), state={}, logs={}, **recorder())


def recorder():
    mishaps = []
    return {"mishaps": mishaps, "note": mishaps.append, "tools_returned": set(), "thread": HookThread()}


async def call(name, arguments):
    hooks, one = Hooks(Shop()), attempt()
    await hooks.setup(one)
    return await hooks.toolbox(one, timeout=0.05 if "hang" in arguments else 60).call(ToolCall("c1", name, arguments))


def test_a_tool_is_described_by_its_signature_and_docstring():
    properties = {
        "count": {"type": "integer", "description": "How many, at most."},
        "json": {"type": "string", "enum": ["a", "b"], "default": "a"},
    }
    schema = {"type": "object", "additionalProperties": False, "properties": properties, "required": ["count"]}
    assert Hooks(Shop()).toolbox(attempt()).tools[0] == Tool("add", "Put things in the cart.", schema)


async def test_a_sync_tool_runs_off_the_loop_with_the_state_from_setup():
    result = await call("add", '{"count": 2}')
    assert (result.role, result.tool_call_id, result.text) == ("tool", "c1", '{"cart":[1,2],"on_main_thread":false}')


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("nope", "{}", "no tool 'nope'. The tools are: add, act, leave"),
        ("add", '{"count": ', "Invalid JSON"),
        ("add", "[]", "should be an object"),
        ("add", "", "count: Field required"),
        ("add", '{"count": 1, "state": {}}', "state: Extra inputs"),
        ("act", '{"how": "other"}', "KeyError: 'other'"),
        ("act", '{"how": "hang"}', "did not finish in 0.05 s"),
        ("leave", "", "StopIteration"),
    ],
)
async def test_a_bad_call_comes_back_as_text(name, arguments, said):
    assert said in (await call(name, arguments)).text


async def test_results_are_bounded_and_may_hold_images():
    text = (await call("act", '{"how": "long"}')).text
    assert len(text.encode()) < 66_000
    assert text.endswith("a?z")
    assert (await call("act", '{"how": "see"}')).content == (Text("look"), Image("data:image/png;base64,AA=="))


@pytest.mark.parametrize(("how", "said"), [("die", "sandbox: gone"), ("run out", "tool: act .*Too many open files")])
async def test_a_failure_that_may_be_ours_is_not_shown_to_the_model(how, said):
    with pytest.raises(Failure, match=said):
        await call("act", f'{{"how": "{how}"}}')


async def test_an_exception_in_setup_is_a_setup_failure():
    with pytest.raises(Failure, match=r"setup: Shop\.setup raised ValueError"):
        await Hooks(Shop()).setup(attempt("x"))


def test_hooks_are_inherited_and_an_override_keeps_its_role():
    class Base(Empty):
        @rf.reward(weight=2)
        def correct(self):
            return 0

    class Derived(Base):
        async def correct(self, sandbox):
            return 1

    hooks = Hooks(Derived())
    assert [(hook.name, hook.role.weight) for hook in hooks.of("reward")] == [("correct", 2)]
    assert (hooks.has_rewards, hooks.needs_sandbox, hooks.has_tools, hooks.has_stops) == (True, True, False, False)
    assert not Hooks(Base()).needs_sandbox


@pytest.mark.parametrize(
    ("method", "said"),
    [
        (rf.reward(lambda self, completion: 0), "nothing can be passed as 'completion'; it may take task, trace"),
        (rf.reward(lambda self, attempt: 0), r"needs @reward\(isolated=False\)"),
        (rf.reward(lambda self, sandbox: 0), "make it `async def`"),
        (rf.metric(lambda self, **rest: 0), "passed by name"),
        (rf.tool(lambda self, trace: 0), "nothing can be passed as 'trace'"),
    ],
)
def test_a_bad_signature_is_refused_by_name(method, said):
    with pytest.raises(ConfigError, match=f"Bad.hook: .*{said}"):
        Hooks(type("Bad", (Empty,), {"hook": method, "__module__": __name__})())
