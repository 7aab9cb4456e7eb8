"""Scripted traces for the tests of a trace's page."""

import json

from rollout_farm.trace.messages import Message, ToolCall
from rollout_farm.trace.trace import Trace
from tests.store.runs import reply, say
from tests.view.runs import rollout

FAILING = (17, 63)
BURIED = "Needle in C:\\data"


def calling(name, arguments, said="", id="call"):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return Message.of("assistant", said, tool_calls=(ToolCall(id, name, written),))


def result(text, id="call"):
    return Message.of("tool", text, tool_call_id=id)


def extend(trace, node, *messages, kind="main", **first):
    """Add the messages after `node`, each with 40 tokens. `first` is for the first of them."""
    for message in messages:
        if message.role == "assistant":
            node = reply(trace, node, range(100, 140), message, **first)
            trace.calls[-1].kind = kind
        else:
            node = say(trace, node, message.role, range(100, 140), message, **first)
        first = {}
    return node


def of(*messages):
    extend(trace := Trace("", stop="done"), None, *messages)
    return trace


def scored(trace, task="task", member=0, reward=1.0, **fields):
    """Its id is TASK-MEMBER.1.main."""
    return rollout(task, member, reward, **fields)[0], trace


def hundred_turns():
    """Turn N runs `make step-N`. Those in FAILING fail, and BURIED is in the middle of turn 80's long result."""
    messages = [Message.of("user", "Build it.")]
    for turn in range(1, 100):
        lines = [f"line {number} of step {turn}" for number in range(400 if turn == 80 else 3)]
        lines += ["[exit status 2]"] * (turn in FAILING)
        lines[200:201] = [BURIED] * (turn == 80)
        messages += [calling("bash", {"command": f"make step-{turn}"}), result("\n".join(lines))]
    return of(*messages, Message.of("assistant", "It is built."))
