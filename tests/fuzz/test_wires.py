"""What harnesses, providers and engines send."""

from contextlib import suppress
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_farm.dialects.base import Reply
from rollout_farm.dialects.sse import EventSplitter
from rollout_farm.engines import client, wire
from rollout_farm.engines.generation import GenerationBuilder, prompt_logprobs
from rollout_farm.engines.weights import Policy
from rollout_farm.errors import ApiError
from tests.dialects.samples import CUT_MESSAGE, REPLIES, REQUESTS, STREAMS
from tests.dialects.wire import DIALECTS, HISTORY_FIELD, USAGE, parse
from tests.fuzz.damage import Verbatim, as_json, documents, fuzz, nested, no_hang, spliced

each = pytest.mark.parametrize("name", DIALECTS)
RARER_ITEMS = {
    "chat": [
        {"role": "assistant", "refusal": "No.", "tool_calls": [{"function": {"name": "a", "arguments": {"b": 1}}}]},
        {"role": "user", "content": [{"type": "file", "file": {"file_data": "AA=="}}]},
    ],
    "responses": [
        {"type": "additional_tools", "tools": [{"type": "custom", "name": "patch", "format": {"definition": "a"}}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "secret"},
        {"type": "web_search_call", "id": "w", "action": {"query": "a"}},
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "text"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_file", "file_data": "AA=="}]},
        {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "a"}},
        {
            "type": "tool_search_output",
            "call_id": "s",
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
        },
        {"type": "agent_message", "author": "a", "content": [{"type": "encrypted_content", "encrypted_content": "b"}]},
    ],
    "messages": [
        {"role": "system", "content": "x-anthropic-billing-header: 1\nLater."},
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "a"},
                {"type": "thinking", "thinking": "b", "signature": "c"},
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "a"}},
            ],
        },
    ],
    "gemini": [
        {"parts": [{"inlineData": {"mimeType": "application/pdf", "data": "YQ=="}}]},
        {"role": "model", "parts": [{"executableCode": {"code": "1"}, "thoughtSignature": "b3BhcXVlYQ=="}]},
        {"role": "model", "parts": [{"functionCall": {"name": "f"}}]},
        {"role": "function", "parts": [{"functionResponse": {"name": "f", "response": {"error": 1}}}]},
    ],
    "interactions": [
        {"type": "user_input", "content": [{"type": "document", "uri": "https://example.com/a.pdf"}]},
        {"type": "thought", "signature": "a"},
        {"type": "google_search_call", "id": "g", "arguments": {"queries": ["a"]}},
    ],
}


def read_request(dialect, raw):
    """What it says, once it has been put to every use; or the refusal."""
    try:
        request = dialect.parse(raw)
    except ApiError as error:
        assert dialect.error_body(error)[0] == 400
        return error.kind
    assert request.tools.digest and all(message.digest for message in request.messages)
    reply = Reply(CUT_MESSAGE, "length", USAGE)
    assert dialect.reply_body(request, "id", reply) and dialect.stream(request, "id").reply(reply)
    for target in DIALECTS.values():
        with suppress(ApiError):
            sent = target.upstream().translate(request, request.messages, "m", request.sampling)
            assert msgspec.json.decode(sent, type=dict[str, msgspec.Raw])
    try:
        relayed = dialect.upstream().relay(request, "m", request.sampling)
    except ApiError:
        relayed = None
    return request.messages, request.tools, request.sampling, relayed


@pytest.mark.heavy
@each
@pytest.mark.parametrize("rare", [False, True])
@fuzz
@given(data=st.data())
def test_a_request_is_refused_or_usable_and_the_one_before_changes_nothing(name, rare, data):
    sample = {HISTORY_FIELD[name]: RARER_ITEMS[name]} if rare else REQUESTS[name]
    raw, warm = data.draw(documents(sample)), DIALECTS[name]()
    with no_hang():
        warm.parse(as_json(sample))
        assert read_request(warm, raw) == read_request(DIALECTS[name](), raw)


def pass_on(read):
    try:
        _, reply = read()
    except ApiError as error:
        assert all(dialect.error_body(error)[1] for dialect in DIALECTS.values())
        return
    assert reply.message.digest and 0 <= reply.usage.cached_tokens <= reply.usage.input_tokens
    for name, dialect in DIALECTS.items():
        assert dialect().reply_body(parse(name), "id", reply) and dialect().stream(parse(name), "id").reply(reply)


@each
@fuzz
@given(data=st.data())
def test_a_reply_is_refused_or_can_be_passed_on(name, data):
    raw = data.draw(documents(REPLIES[name]))
    with no_hang():
        pass_on(lambda: DIALECTS[name].upstream().parse_reply(parse(name), raw))


def test_cached_tokens_that_a_server_left_out_of_the_prompt_are_put_back():
    usage = {"prompt_tokens": 20, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 100}}
    _, reply = DIALECTS["chat"].upstream().parse_reply(parse("chat"), as_json({**REPLIES["chat"], "usage": usage}))
    assert reply.usage == USAGE


def as_stream(events):
    events = events if isinstance(events, list) else [events]
    return b"".join(b"data: %b\n\n" % as_json(Verbatim(e) if e == "[DONE]" else e) for e in events)


@each
@fuzz
@given(data=st.data(), piece=st.sampled_from([61, 1000, 1 << 20]))
def test_a_stream_is_refused_or_can_be_passed_on(name, data, piece):
    raw = data.draw(documents([*STREAMS[name][0], *STREAMS[name][1]], as_stream))

    def read():
        reader, splitter = DIALECTS[name].upstream().read_stream(parse(name)), EventSplitter()
        for start in range(0, len(raw), piece):
            for event in splitter.feed(raw[start : start + piece]):
                if event.data:
                    reader.feed(event.name, event.data)
        return reader.result()

    with no_hang():
        pass_on(read)


@fuzz
@given(
    spliced(b"event: a\ndata: 1\n\n: b\r\n\r\ndata: 2\ndata: 3\n\n", [b"\n", b"\r", b"\r\n", b"\0", b"\xff", b":"]),
    st.lists(st.integers(0, 50), max_size=6),
)
def test_splitting_events_loses_no_byte(stream, cuts):
    stream, splitter = stream + b"data: end\n\n", EventSplitter()
    ends = [0, *sorted(cuts), None]
    assert b"".join(event.raw for a, b in pairwise(ends) for event in splitter.feed(stream[a:b])) == stream


@each
@fuzz
@given(documents({"error": {"message": "No.", "type": "a", "code": 400, "param": "b"}}), st.sampled_from([400, 500]))
def test_any_error_body_becomes_a_refusal(name, raw, status):
    with no_hang():
        assert DIALECTS[name].error_body(DIALECTS[name].upstream().parse_error(status, raw))[1]
        assert len(wire.error_message(raw)) <= 500


GENERATED = {
    "choices": [
        {
            "token_ids": [5, 6],
            "logprobs": {"content": [{"logprob": -0.5, "token_id": 5}, {"logprob": -1.0}]},
            "finish_reason": "stop",
            "weight_versions": [{"version": "1", "start": 0, "end": 1}, {"version": "2", "start": 1, "end": 2}],
        }
    ],
    "usage": {"prompt_tokens": 2, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}},
    "prompt_token_ids": [1, 2],
    "prompt_logprobs": [None, {"2": {"logprob": -1.0}}],
    "mm_placeholders": {"image": [{"offset": 0, "length": 1}]},
}


def read_generated(raw):
    request, builder = (
        wire.Request([1, 2], wire.Params(), content_parts=[wire.ImagePart("data:,")]),
        GenerationBuilder(None),
    )
    try:
        response = client._parse(raw)
    except client._ReplicaFault:
        return "fault"
    with suppress(ValueError):
        assert len(prompt_logprobs(request, response)) == len(response.prompt_logprobs)
    builder.add(request, response, Policy())
    made = builder.generation
    if made.defect:
        return "defect"
    assert len(made.logprobs) == len(made.ids) and min(made.ids) >= 0 and 0 <= made.cached_tokens < 2**31
    assert [at for span in made.versions for at in range(span.start, min(span.end, 9))] == [*range(len(made.ids))]
    assert all(0 <= span.version < 2**63 for span in made.versions)
    return "sound"


@fuzz
@given(documents(GENERATED))
def test_an_engines_reply_is_sound_or_known_not_to_be(raw):
    with no_hang():
        read_generated(raw)


@pytest.mark.parametrize(
    ("choice", "verdict"),
    [
        ({}, "sound"),
        ({"token_ids": [5, 2**31]}, "fault"),
        ({"token_ids": [5, -1]}, "fault"),
        ({"more": nested(5000)}, "fault"),
        ({"weight_versions": [{"version": "1", "start": 0, "end": 1}]}, "defect"),
        ({"weight_versions": [{"version": "1", "start": 1, "end": 2}]}, "defect"),
        ({"weight_versions": [{"version": "9" * 400, "start": 0, "end": 2}]}, "defect"),
    ],
)
def test_ids_and_versions_that_cannot_be_right_are_not_trusted(choice, verdict):
    assert read_generated(as_json({**GENERATED, "choices": [GENERATED["choices"][0] | choice]})) == verdict
