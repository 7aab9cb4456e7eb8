"""Tools that are known only once an attempt is set up."""

from types import SimpleNamespace

import pytest

import rollout_farm as rf
from rollout_farm.errors import Failure, Unexplained
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.tools import ToolSource
from rollout_farm.trace.messages import Tool, ToolCall
from tests.tasksets.test_hooks import recorder


class Dealt(rf.Taskset, ToolSource):
    def tasks(self):
        return []

    @rf.tool
    def fixed(self) -> str:
        return "always here"

    def tools_of(self, attempt):
        return [Tool(attempt.state["name"])]

    async def call_tool(self, attempt, name, arguments):
        return 6 / arguments["by"]


def toolbox(name):
    return Hooks(Dealt()).toolbox(SimpleNamespace(state={"name": name}, **recorder()))


async def test_they_stand_beside_the_tasksets_own():
    tools = toolbox("divide")
    assert [tool.name for tool in tools.tools] == ["fixed", "divide"]
    calls = [ToolCall("a", "fixed", ""), ToolCall("b", "divide", '{"by": 3}')]
    assert [(await tools.call(call)).text for call in calls] == ["always here", "2.0"]


@pytest.mark.parametrize(
    "arguments", ["[3]", '{"by":', '{"by": NaN}', '{"by": "\\ud800"}', "[" * 100_000], ids=range(5)
)
async def test_arguments_that_are_no_json_object_go_back_to_the_model(arguments):
    assert "must be a JSON object" in (await toolbox("divide").call(ToolCall("a", "divide", arguments))).text


async def test_an_exception_may_be_the_agents_doing():
    with pytest.raises(Unexplained, match="tool: divide raised ZeroDivisionError"):
        await toolbox("divide").call(ToolCall("a", "divide", '{"by": 0}'))


def test_a_name_may_be_used_once():
    with pytest.raises(Failure, match="named 'fixed'"):
        toolbox("fixed")
