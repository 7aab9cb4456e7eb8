import json
import random
import re
from array import array

import pytest

from rollout_farm.trace.messages import Message, Tool, Tools
from tests.tokens.real_templates import NO_TOOLS, TOOLS, Model, ids_of, user

ARGUMENTS = {"command": 'echo "1"\n  ls', "timeout": 5}
JSON = json.dumps(ARGUMENTS)
XML = (
    '<tool_call>\n<function=bash>\n<parameter=command>\necho "1"\n  ls\n</parameter>\n'
    "<parameter=timeout>\n5\n</parameter>\n</function>\n</tool_call>"
)
CALLS = {
    "qwen3": f'<tool_call>\n{{"name": "bash", "arguments": {JSON}}}\n</tool_call>',
    "qwen3_coder": XML,
    "nemotron_3_ultra": f"</think>{XML}\n",
    "glm4moe": '\n<tool_call>bash\n<arg_key>command</arg_key>\n<arg_value>echo "1"\n  ls</arg_value>\n'
    "<arg_key>timeout</arg_key>\n<arg_value>5</arg_value>\n</tool_call>",
    "llama3_1": f'<|python_tag|>{{"name": "bash", "parameters": {JSON}}}',
    "granite": f'<|tool_call|>[{{"arguments": {JSON}, "name": "bash"}}]',
}


@pytest.fixture(scope="module")
def granite_model(granite):
    return Model(granite)


@pytest.fixture(params=CALLS)
def writer(request, templated):
    """A model, and a call as it writes one."""
    name = request.param
    return request.getfixturevalue("granite_model") if name == "granite" else templated(name), CALLS[name]


def parse(model, text, tools=TOOLS, *, finished=True, stop=()):
    sampled = model.sample(text) if isinstance(text, str) else text
    ending = array("i", [min(model.renderer.stop_ids)] if finished else [])
    return model.renderer.parse(model.renderer.render([user("Hi")], tools).opener, sampled + ending, tools, stop)


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def test_a_call_is_read_with_a_fresh_plain_id(writer):
    first, second = parse(*writer), parse(*writer)
    assert (first.text, first.reasoning, calls_of(first)) == ("", "", [("bash", ARGUMENTS)])
    assert re.fullmatch("call_[0-9a-f]+", first.tool_calls[0].id)
    assert first.tool_calls[0].id != second.tool_calls[0].id


def test_an_unknown_tool_is_still_a_call(writer):
    model, text = writer
    assert calls_of(parse(model, text.replace("bash", "fish"))) == [("fish", ARGUMENTS)]


def test_a_call_cut_inside_its_arguments_is_broken_json_and_the_history_still_renders(writer):
    model, text = writer
    reply = parse(model, text[: text.index("echo") + 4], finished=False)
    [made] = reply.tool_calls
    assert made.arguments == '{"command": "echo'

    history = [user("Hi"), reply, Message.of("tool", "Invalid JSON.", tool_call_id=made.id)]
    assert "echo" in model.renderer.decode(ids_of(model.renderer.render(history, TOOLS)))


def test_no_cut_yields_a_runnable_call_with_part_of_its_arguments(writer):
    model, text = writer
    sampled = model.sample(text)
    for length in range(len(sampled)):
        for made in parse(model, sampled[:length], finished=False).tool_calls:
            try:
                arguments = json.loads(made.arguments)
            except ValueError:
                continue
            assert arguments == ARGUMENTS


def test_any_ids_parse_to_a_message_that_can_be_stored(writer):
    model, text = writer
    rng = random.Random(0)
    tokens = [*model.sample(text + '"\\ud800"'), *range(0, 300, 9), model.tokenizer.get_vocab_size(), 999_999]
    for _ in range(100):
        start = model.sample(text)[: rng.randrange(40)]
        assert parse(model, start + array("i", rng.choices(tokens, k=rng.randrange(20)))).digest


def test_broken_json_is_passed_on_as_written(templated):
    reply = parse(templated("qwen3"), '<tool_call>\n{"name": "bash", "arguments": {command: ls}}\n</tool_call>')
    assert reply.tool_calls[0].name == "bash"
    assert reply.tool_calls[0].arguments.startswith("{command: ls}")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe"])
def test_prose_and_several_calls(templated, name):
    reply = parse(templated(name), f"Let me look.\n{CALLS[name]}\n{CALLS[name]}")
    assert (reply.text, calls_of(reply)) == ("Let me look.", [("bash", ARGUMENTS)] * 2)


@pytest.mark.parametrize("marker", ["<|tool_call|>", "<tool_call>", ""])
def test_granite_writes_its_marker_in_several_ways(granite_model, marker):
    one = f'{{"name": "bash", "arguments": {JSON}}}'
    assert calls_of(parse(granite_model, f"{marker}[{one}, {one}]")) == [("bash", ARGUMENTS)] * 2


def test_json_that_is_an_answer_is_no_call(templated, granite_model):
    assert parse(templated("llama3_1"), '{"name": "Ada", "age": 36}').text == '{"name": "Ada", "age": 36}'
    assert parse(granite_model, '[{"name": "Ada"}]').text == '[{"name": "Ada"}]'


def test_only_the_real_token_is_a_marker(templated):
    model = templated("qwen3")
    spelled = (
        model.sample("<") + model.sample("think>Use <") + model.sample("tool_call> and <") + model.sample("|im_end|>")
    )
    assert parse(model, spelled) == Message.of("assistant", "<think>Use <tool_call> and <|im_end|>")

    sampled = model.sample('<tool_call>{"name": "bash", "arguments": {"command": "<')
    sampled += model.sample('/tool_call>"}}</tool_call>')
    assert calls_of(parse(model, sampled)) == [("bash", {"command": "</tool_call>"})]


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "\n a </parameter> b\n", "\n a </parameter> b\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "null"]}, "null", None),
        ({"$ref": "#/$defs/Version"}, "1.10", "1.10"),
        (True, "1.5", 1.5),
    ],
)
def test_tagged_values_are_typed_by_the_schema(templated, schema, written, expected):
    tools = Tools((Tool("f", "", {"properties": {"x": schema}, "$defs": {"Version": {"enum": ["1.10"]}}}),))
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert calls_of(parse(templated("qwen3_coder"), text, tools)) == [("f", {"x": expected})]


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "answer"),
    [
        ("qwen3", "<think>\nHmm.\n</think>\n\nYes.", "Hmm.", "Yes."),
        ("qwen3", "<think>\nI could <tool_call>", "I could <tool_call>", ""),
        ("qwen3", " Plain.\n", "", " Plain.\n"),
        ("glm4moe", "\n<think>Hmm.</think>\nYes.", "Hmm.", "Yes."),
        ("nemotron_3_ultra", "Hmm.\n</think>\nYes.", "Hmm.", "Yes."),
        ("nemotron_3_ultra", "Still thinking", "Still thinking", ""),
    ],
)
def test_reasoning_is_split_from_the_answer(templated, name, text, reasoning, answer):
    assert parse(templated(name), text) == Message.of("assistant", answer, reasoning=reasoning)


def test_an_opener_that_closed_the_reasoning_leaves_an_answer(templated):
    model = templated("nemotron_3_ultra", template_args={"enable_thinking": False})
    assert parse(model, "Yes.") == Message.of("assistant", "Yes.")


def test_text_ends_at_the_first_stop_string(templated):
    model = templated("qwen3")
    sampled = model.sample("a <") + model.sample("think> b END c STOP")
    assert parse(model, sampled, NO_TOOLS, finished=False, stop=["STOP", "END"]).text == "a <think> b "


@pytest.mark.parametrize(
    ("name", "text", "answer"),
    [
        ("gptoss", "<|channel|>analysis<|message|>5?<|end|><|start|>assistant<|channel|>final<|message|>4", "4"),
        ("gptoss", "<|channel|>analysis<|message|>5?", ""),
        ("gemma4", "<|channel>thought\n5?\n<channel|>4", "4"),
    ],
)
def test_a_channel_of_thought_is_no_part_of_the_answer(templated, name, text, answer):
    reply = parse(templated(name), text, NO_TOOLS)
    assert (reply.reasoning, reply.text) == ("5?", answer)
