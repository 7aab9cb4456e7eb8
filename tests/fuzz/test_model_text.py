"""What models write: tool calls and judges' replies."""

import json
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollout_farm.judges.asking import fields
from rollout_farm.judges.panel import reason_of, yes_or_no
from rollout_farm.judges.ranking import places
from rollout_farm.tasksets.harbor.atif import to_atif
from rollout_farm.tokens.formats import installed_formats
from rollout_farm.tokens.formats.base import WrittenCall
from rollout_farm.trace.messages import Message, Tool, ToolCall, Tools
from rollout_farm.trace.outcome import Identity, Outcome
from rollout_farm.trace.trace import Node, Trace
from tests.fuzz.damage import HALF, HUGE, TEXTS, documents, fuzz, no_hang, spliced

FORMATS = {each.name: each for each in installed_formats()}
each = pytest.mark.parametrize("name", FORMATS)
ARGUMENTS = {"path": "a", "count": 1, "more": {"all": [True]}}
SCHEMA = {"properties": {"path": {"type": "string"}, "count": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"enum": [1]}}}
TOOLS = Tools((Tool("look", "", SCHEMA),))
MARKERS = [
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<function=", "</function>", "<parameter=a>"),
    *("</parameter>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<arg_key>a</arg_key>", '"name"'),
    *('{"name": "a", "arguments": {}}', '{"arguments": 1}', '{"a": ', ',"a":1', *' \n{}[]",\\'),
]


def read_calls(name, text, tools=TOOLS):
    with no_hang():
        prose, calls = FORMATS[name].read(text, tools)
        assert len(prose) <= len(text) and all(call.arguments for call in calls)
        assert FORMATS[name].write(calls) or not calls
    return calls


@each
@fuzz
@given(data=st.data())
def test_any_text_reads_as_prose_and_calls(name, data):
    sample = FORMATS[name].write([WrittenCall("look", json.dumps(ARGUMENTS))] * 2)
    read_calls(name, data.draw(spliced(sample, [*MARKERS, *TEXTS])))


@each
@fuzz
@given(documents(ARGUMENTS))
@example(b"[" * 5000)
@example(b"")
def test_any_arguments_can_be_written_and_read(name, raw):
    assert read_calls(name, FORMATS[name].write([WrittenCall("look", raw.decode(errors="replace"))]))


@each
@pytest.mark.heavy
def test_a_model_that_repeats_itself_to_its_limit_hangs_nothing(name):
    sample = FORMATS[name].write([WrittenCall("look", '{"path": "@"}')])
    for opening in sample.partition("@")[0], sample.partition("look")[0] + "look\n":
        for piece in " ", "\n", "<arg_key>a</arg_key>", "</parameter> ", '"name" ', "{":
            read_calls(name, opening + piece * (300_000 // len(piece)))


@pytest.mark.parametrize("name", ["glm", "qwen3-coder"])
def test_a_schema_that_refers_to_itself_hangs_nothing(name):
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"$ref": "#/$defs/b"}}}
    schema["properties"]["a"] = schema["$defs"]["a"] = {"anyOf": [{"$ref": "#/$defs/a"}] * 8000}
    call = WrittenCall("look", '{"a": 1}')
    assert read_calls(name, FORMATS[name].write([call]), Tools((Tool("look", "", schema),))) == [call]


@fuzz
@given(documents(ARGUMENTS))
@example(b'{"a": 1e999}')
@example(b'{"a": "\\ud83d"}')
def test_any_arguments_export_as_strict_json(raw):
    trace = Trace("t")
    trace.messages.append(Message("assistant", tool_calls=(ToolCall("c", "look", raw.decode(errors="replace")),)))
    trace.nodes.append(Node(None, 0))
    exported = to_atif(trace, Outcome(Identity("t", "r", 1, "g", "task", "", "harbor", "chat"), "scored", 1.0), "m")
    assert b'"look"' in json.dumps(exported, allow_nan=False, ensure_ascii=False).encode()


def read_ruling(reply):
    with no_hang():
        assert len(reason_of(reply)) <= len(reply)
        with suppress(ValueError):
            assert yes_or_no(reply) in (0, 1)
        with suppress(ValueError):
            assert len(found := places(reply, 3)) == 3 and min(found) == 0
        with suppress(ValueError):
            assert all(fields(reply, "Reason", "Verdict").values())


@pytest.mark.parametrize("verdict", ["yes", "Attempt 3 > 1 = 2"])
@fuzz
@given(data=st.data())
def test_a_judges_reply_is_read_or_found_unreadable(verdict, data):
    pieces = [*TEXTS, *">=,*_:\n0", "Verdict:", "Reason:", "\N{ARABIC-INDIC DIGIT ONE}"]
    read_ruling(data.draw(spliced(f"Reason: Fine.\n**Verdict:** {verdict}", pieces)))


@pytest.mark.parametrize("piece", [" ", "\n", "*", "_", "1 >", "1", "Verdict", "Verdict: ", "attempt ", HALF, HUGE[:9]])
def test_a_judge_that_repeats_itself_hangs_nothing(piece):
    read_ruling("Verdict: 1" + piece * (200_000 // len(piece)) + "!")
