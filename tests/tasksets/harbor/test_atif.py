from array import array

import pytest

from rollout_farm.tasksets.harbor.atif import to_atif
from rollout_farm.trace.calls import Call, SamplingParams, Usage
from rollout_farm.trace.messages import Image, Message, Text, Tool, ToolCall, Tools
from rollout_farm.trace.outcome import Identity, Outcome
from rollout_farm.trace.trace import Node, Tokens, Trace
from tests.tasksets.harbor.folders import ask_harbor

OUTCOME = Outcome(Identity("t", "r", 1, "g", "task", "", "harbor", "codex"), "scored", 1.0, stop="max_turns")


@pytest.fixture
def trace():
    """A tool call, a side call, two subagents with one prompt, a compaction, and a last result that got no reply."""
    trace = Trace("t", tool_lists=[Tools((Tool("run"),))])

    def add(parent, message, kind=None, **fields):
        trace.messages.append(message)
        node = Node(parent, len(trace.messages) - 1, **fields)
        if kind:
            node.call = len(trace.calls)
            trace.calls.append(Call("chat", kind, SamplingParams(), 1e9, node=len(trace.nodes), usage=Usage(10, 2)))
        trace.nodes.append(node)
        return len(trace.nodes) - 1

    system = add(None, Message.of("system", "Be brief."), tools=0)
    user = add(system, Message("user", (Text("Look"), Image("data:image/png;base64,AA=="))))
    calls = (ToolCall("a", "run", '{"x": 1}'), ToolCall("b", "run", '{"x": '))
    tokens = Tokens(array("i", [1, 2, 3]), 1, 3, array("f", [-0.5, -1]))
    reply = add(user, Message("assistant", reasoning="Hm.", tool_calls=calls), "main", tokens=tokens)
    add(add(None, Message.of("user", "Title?"), cause="side_call"), Message.of("assistant", "Title"), "side")
    errand = add(None, Message.of("user", "Errand"), cause="subagent")
    add(errand, Message.of("assistant", "First"), "subagent")
    add(errand, Message.of("assistant", "Second"), "subagent")
    result = add(add(reply, Message.of("tool", "A", tool_call_id="a")), Message.of("tool", "B", tool_call_id="b"))
    add(add(result, Message.of("user", "Summarise")), Message.of("assistant", "Summary"), "compaction")
    summary = add(system, Message.of("assistant", "Summary"), cause="compaction")
    add(summary, Message.of("assistant", "On", tool_calls=(ToolCall("c", "run", "{}"),)), "main")
    trace.messages.append(Message.of("tool", "C", tool_call_id="c"))
    trace.unanswered.append(len(trace.messages) - 1)
    return trace


def test_each_reply_appears_once_with_its_results(trace):
    atif = to_atif(trace, OUTCOME, "model")
    steps = atif["steps"]
    assert [step["source"] for step in steps] == ["system", "user", "agent", "user", "agent", "agent", "agent"]
    results = [result for step in steps for result in step.get("observation", {}).get("results", [])]
    assert [(result["source_call_id"], result["content"]) for result in results] == [("a", "A"), ("b", "B"), ("c", "C")]
    assert [call["arguments"] for call in steps[2]["tool_calls"]] == [{"x": 1}, {}]
    assert steps[2]["extra"] == {"raw_arguments": {"b": '{"x": '}}
    assert (steps[2]["metrics"]["completion_token_ids"], steps[2]["metrics"]["logprobs"]) == ([2, 3], [-0.5, -1])
    assert [step["step_id"] for step in steps if step.get("is_copied_context")] == [6]
    assert [[step["message"] for step in sub["steps"]] for sub in atif["subagent_trajectories"]] == [
        ["Errand", "First"],
        ["Errand", "Second"],
    ]
    assert (atif["final_metrics"]["total_completion_tokens"], atif["extra"]["side_calls"]) == (6, 1)


@pytest.mark.heavy
def test_harbors_own_model_accepts_the_export(trace):
    orphan = Trace.of(Message.of("tool", "?", tool_call_id="x"), Message("user", (Image("data:image/bmp;base64,"),)))
    exports = [to_atif(each, OUTCOME, "model") for each in (trace, orphan, Trace("empty"))]
    program = """
from harbor.models.trajectories.trajectory import Trajectory
answer = [len(Trajectory.model_validate(each).steps) for each in given]
"""
    assert ask_harbor(program, exports) == [7, 2, 1]
