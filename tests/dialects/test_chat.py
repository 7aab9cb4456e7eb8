import json

from rollout_farm.dialects.chat import Chat
from rollout_farm.trace.calls import SamplingParams
from tests.dialects.samples import HISTORY
from tests.dialects.wire import PNG, parse, read_stream, sse


def translated(model):
    return json.loads(Chat.upstream().translate(parse("messages"), HISTORY, model, SamplingParams(max_tokens=5)))


def test_a_tools_image_follows_all_results_of_its_turn():
    first, second, moved, _ = translated("m")["messages"][3:]
    assert first == {"role": "tool", "content": "A picture:", "tool_call_id": "call_1"}
    assert second == {"role": "tool", "content": "", "tool_call_id": "call_2"}
    assert moved["role"] == "user" and moved["content"][1] == {"type": "image_url", "image_url": {"url": PNG}}


def test_openais_models_get_only_openais_fields():
    theirs, open_model = translated("gpt-5"), translated("openai/gpt-oss-120b")
    assert theirs.keys() == {"model", "messages", "max_completion_tokens"}
    assert theirs["messages"][2].keys() == {"role", "content", "tool_calls"}
    assert open_model["max_tokens"] == 5 and open_model["messages"][2]["reasoning_content"] == "I should look."


def test_streamed_calls_without_an_index_stay_apart():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    _, reply = read_stream("chat", sse({"choices": [{"delta": {"tool_calls": calls}, "finish_reason": "stop"}]}))
    assert [(call.name, call.arguments) for call in reply.message.tool_calls] == [("a", "{}"), ("b", "{}")]
