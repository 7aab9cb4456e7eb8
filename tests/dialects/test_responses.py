import json

import pytest

from rollout_farm.dialects.base import Reply
from rollout_farm.dialects.continuations import MAX_REMEMBERED
from rollout_farm.dialects.responses import Responses
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.messages import Message, ToolCall
from tests.dialects.wire import QUESTION, SCHEMA, USAGE, answer, body, parse

GRAMMAR = 'start: "*** Begin Patch" LF hunk+'
CODEX_TOOLS = [
    {"type": "function", "name": "exec_command", "parameters": SCHEMA, "strict": False},
    {
        "type": "custom",
        "name": "apply_patch",
        "description": "Edits files.",
        "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
    },
    {
        "type": "namespace",
        "name": "agents",
        "description": "Subagents.",
        "tools": [{"type": "function", "name": "spawn", "description": "Starts one.", "parameters": SCHEMA}],
    },
    {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA},
    {"type": "web_search", "external_web_access": False},
]
CODEX_CALLS = [
    (
        ToolCall("c1", "apply_patch", '{"input": "*** Begin Patch\\n+é"}'),
        {"type": "custom_tool_call", "call_id": "c1", "name": "apply_patch", "input": "*** Begin Patch\n+é"},
    ),
    (
        ToolCall("c2", "agents__spawn", "{}"),
        {"type": "function_call", "call_id": "c2", "namespace": "agents", "name": "spawn", "arguments": "{}"},
    ),
    (
        ToolCall("c3", "tool_search", '{"query": "mail"}'),
        {"type": "tool_search_call", "call_id": "c3", "execution": "client", "arguments": {"query": "mail"}},
    ),
]
FOUND = {
    "type": "tool_search_output",
    "call_id": "c3",
    "execution": "client",
    "tools": [{"type": "namespace", "name": "mcp__mail__", "tools": [{"type": "function", "name": "send"}]}],
}
HELLO, HI = Message.of("user", "Hello"), Message.of("assistant", "Hi")


def as_codex_replays(items):
    return [{**{k: v for k, v in item.items() if k not in ("id", "status")}, "novel": None} for item in items]


def test_every_kind_of_codex_tool_is_a_plain_function():
    request = parse("responses", tools=CODEX_TOOLS)
    tools = {tool.name: tool for tool in request.tools.items}
    assert list(tools) == ["exec_command", "apply_patch", "agents__spawn", "tool_search"]
    assert tools["apply_patch"].parameters["required"] == ["input"] and GRAMMAR in tools["apply_patch"].description
    assert request.hosted_tools == ("web_search",)


def test_a_codex_session_gets_its_own_kinds_of_call_and_replays_them_without_ids():
    history, expected = [QUESTION], [HELLO]
    for call, item in CODEX_CALLS:
        message = Message("assistant", reasoning="Next.", tool_calls=(call,))
        replayed = as_codex_replays(answer("responses", message, tools=CODEX_TOOLS)["output"])
        assert replayed[1] == {**item, "novel": None}
        searched = call.name == "tool_search"
        result = FOUND if searched else {"type": f"{item['type']}_output", "call_id": call.id, "output": "ok"}
        history += [*replayed, result]
        text = "Tool loaded: mcp__mail__send" if searched else "ok"
        expected += [message, Message.of("tool", text, tool_call_id=call.id)]
        request = parse("responses", history, tools=CODEX_TOOLS)
        assert request.messages == expected
    assert request.tools.items[-1].name == "mcp__mail__send"


@pytest.mark.parametrize("name", ["apply_patch", "tool_search"])
@pytest.mark.parametrize("written", ['{"input": "*** Beg', '{"input": 5}', "", '{"_malformed_arguments": "x"}'])
def test_broken_arguments_survive_every_kind_of_call(name, written):
    message = Message("assistant", tool_calls=(ToolCall("c", name, written),))
    output = answer("responses", message, "length", tools=CODEX_TOOLS)["output"]
    assert output[0]["type"] != "function_call" and parse("responses", output).messages == [message]


def test_tools_and_a_task_may_arrive_as_items():
    tools = [{"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}]
    task = [{"type": "encrypted_content", "encrypted_content": "Fix it."}]
    raw = body(
        "responses",
        [
            {"type": "additional_tools", "role": "developer", "tools": tools},
            {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": task},
        ],
    )
    dialect = Responses()
    request = dialect.parse(raw)
    assert [(m.role, m.text) for m in request.messages] == [("user", "Message from /root:\nFix it.")]
    assert [tool.name for tool in request.tools.items] == ["exec"] and dialect.parse(raw).tools is request.tools
    edited = Responses.upstream().translate(request, [HELLO], "m", SamplingParams())
    assert dialect.parse(edited).tools == request.tools


def test_tools_whose_flat_names_collide_are_refused():
    with pytest.raises(ApiError, match="agents__spawn"):
        parse("responses", tools=[*CODEX_TOOLS, {"type": "function", "name": "agents__spawn"}])


def test_hosted_items_and_later_reasoning_keep_their_order():
    items = [
        {"type": "reasoning", "summary": [], "encrypted_content": "one"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "q"}},
        {"type": "reasoning", "summary": [], "encrypted_content": "two"},
    ]
    (message,) = parse("responses", items).messages
    output = answer("responses", message)["output"]
    assert as_codex_replays(output) == as_codex_replays(items) and output[1] == items[1]
    assert parse("responses", output).messages == [message]


def test_a_previous_response_stands_for_its_history_but_not_its_instructions():
    dialect = Responses()
    first = dialect.parse(json.dumps({"input": "Hello", "instructions": "Old."}).encode())
    dialect.remember(first, "resp_1", Reply(HI, "stop", USAGE))
    second = dialect.parse(body("responses", instructions="New.", previous_response_id="resp_1"))
    assert second.messages == [Message.of("system", "New."), HELLO, HI, HELLO]
    assert second.messages[1] is first.messages[1] and second.messages[2] is HI


def test_tools_found_earlier_carry_over_and_reach_the_provider_in_their_own_kinds():
    dialect, (patch, _), (_, search) = Responses(), CODEX_CALLS[0], CODEX_CALLS[2]
    first = dialect.parse(body("responses", [QUESTION, search, FOUND], tools=CODEX_TOOLS))
    dialect.remember(first, "resp_1", Reply(Message("assistant", tool_calls=(patch,)), "tool_calls", USAGE))
    result = {"type": "custom_tool_call_output", "call_id": "c1", "output": "ok"}
    second = dialect.parse(body("responses", [result], tools=CODEX_TOOLS, previous_response_id="resp_1"))
    assert second.tools == first.tools
    sent = json.loads(dialect.upstream().relay(second, "m", SamplingParams()))
    assert sent["input"][1:] == [search, FOUND, CODEX_CALLS[0][1], result] and "previous_response_id" not in sent


@pytest.mark.parametrize("unknown", ["resp_of_another_trace", "resp_not_stored", "resp_0"])
def test_an_unknown_previous_response_gets_openais_error(unknown):
    dialect, reply, request = Responses(), Reply(HI, "stop", USAGE), parse("responses")
    for n in range(MAX_REMEMBERED + 1):
        dialect.remember(request, f"resp_{n}", reply)
    dialect.remember(parse("responses", store=False), "resp_not_stored", reply)
    Responses().remember(request, "resp_of_another_trace", reply)
    with pytest.raises(ApiError) as caught:
        dialect.parse(body("responses", previous_response_id=unknown))
    status, raw = dialect.error_body(caught.value)
    assert status == 400 and json.loads(raw)["error"] == {
        "message": f"Previous response with id '{unknown}' not found.",
        "type": "invalid_request_error",
        "param": "previous_response_id",
        "code": "previous_response_not_found",
    }


@pytest.mark.parametrize("item", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
def test_a_reference_to_an_unknown_item_is_refused(item):
    with pytest.raises(ApiError, match="item_reference"):
        parse("responses", [item])


def test_stop_strings_are_refused_by_name():
    request = parse("chat", stop=["END"])
    with pytest.raises(ApiError, match="`stop`"):
        Responses.upstream().translate(request, request.messages, "m", SamplingParams())
