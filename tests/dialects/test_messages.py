import json

import pytest

from rollout_farm.dialects.messages import Messages
from rollout_farm.errors import ApiError
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.messages import Hosted, Message, ToolCall
from tests.dialects.wire import DIALECTS, QUESTION, answer, body, echo, parse, read_stream, sse

CACHED = {"cache_control": {"type": "ephemeral"}}


def translated(messages, model="claude-x", **fields):
    return json.loads(Messages.upstream().translate(parse("chat", **fields), messages, model, SamplingParams()))


def test_claude_codes_billing_line_cache_marks_and_later_system_messages_leave_one_growing_history():
    dialect, history, before = Messages(), [QUESTION], []
    for turn in range(5):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.358.{turn}; cch={turn}f;"},
            {"type": "text", "text": "You are an agent.", **CACHED},
        ]
        newest = {**history[-1], "content": [{"type": "text", "text": history[-1]["content"], **CACHED}]}
        messages = dialect.parse(body("messages", [*history[:-1], newest], system=system)).messages
        assert messages[: len(before)] == before
        before = messages
        history += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": f"t{turn}", "name": "Bash", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"t{turn}", "content": "ok"}]},
            {"role": "system", "content": f"Reminder {turn}"},
        ]
    assert [message.role for message in before] == ["system", "user", *["assistant", "tool", "system"] * 4]
    assert before[0] == Message.of("system", "You are an agent.")


def test_a_tool_reference_is_text():
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "Cron"}]}
    assert parse("messages", [{"role": "user", "content": [result]}]).messages == [
        Message.of("tool", "Tool loaded: Cron", tool_call_id="t")
    ]


def test_hosted_blocks_and_later_thinking_return_as_they_came_and_are_refused_elsewhere():
    blocks = [
        {"type": "thinking", "thinking": "Search.", "signature": "one"},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        {"type": "thinking", "thinking": "Nothing.", "signature": "two"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "No results."},
    ]
    items = [QUESTION, {"role": "assistant", "content": blocks}]
    request = parse("messages", items, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    message = request.messages[1]
    assert request.hosted_tools == ("web_search_20250305",) and not request.tools
    assert sum(isinstance(part, Hosted) for part in message.content) == 4
    assert echo("messages", answer("messages", message)) == items[1:]
    for refused, named in ((request, "web_search_20250305"), (parse("messages", items), "server_tool_use")):
        with pytest.raises(ApiError, match=named):
            DIALECTS["chat"].upstream().translate(refused, refused.messages, "m", SamplingParams())


def test_a_translated_history_obeys_anthropics_rules():
    messages = [
        Message.of("system", "First."),
        Message("user"),
        Message.of("assistant", "\n", reasoning="Unsigned.", tool_calls=(ToolCall("c", "f", "{}"),)),
        Message.of("system", "Later."),
        Message.of("tool", " ", tool_call_id="c"),
        Message("assistant"),
        Message.of("user", "Well?"),
    ]
    assert translated(messages, tools=[{"type": "function", "function": {"name": "f"}}], stop="END") == {
        "model": "claude-x",
        "max_tokens": 8192,
        "stop_sequences": ["END"],
        "system": [{"type": "text", "text": "First.", **CACHED}],
        "tools": [{"name": "f", "description": "", "input_schema": {"type": "object", "properties": {}}}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "(empty)", **CACHED}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c"},
                    {"type": "text", "text": "<system-reminder>\nLater.\n</system-reminder>"},
                    {"type": "text", "text": "Well?", **CACHED},
                ],
            },
        ],
    }


@pytest.mark.parametrize(("limit", "budget"), [(32000, 16000), (4096, 4095), (512, None)])
def test_the_thinking_budget_stays_below_the_runs_limit(limit, budget):
    request = parse("messages", max_tokens=32000, thinking={"type": "enabled", "budget_tokens": 16000})
    sent = json.loads(Messages.upstream().relay(request, "m", SamplingParams(max_tokens=limit)))
    assert sent.get("thinking", {}).get("budget_tokens") == budget


def test_a_streamed_signature_replaces_the_one_that_its_block_began_with():
    stream = sse(
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "signature": "old"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": "new"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    )
    assert read_stream("messages", stream)[1].message.signature == "new"


@pytest.mark.parametrize(("model", "temperature", "sent"), [("claude-x", 1, None), ("claude-x", 0, 0), ("qwen", 1, 1)])
def test_claude_is_sent_a_temperature_only_if_it_is_not_the_default(model, temperature, sent):
    request = parse("messages", temperature=temperature)
    relayed = Messages.upstream().relay(request, model, request.sampling)
    assert json.loads(relayed).get("temperature") == sent
