"""What every dialect promises."""

import copy
import json
import random
import re
from typing import get_args

import pytest
from msgspec.structs import replace

from rollout_farm.dialects.base import Reply
from rollout_farm.dialects.reading import Memo
from rollout_farm.errors import ApiError, ApiErrorKind
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.messages import Image, Message, Text, ToolCall
from tests.dialects.samples import CUT_MESSAGE, HISTORY, REPLIES, REQUESTS, STREAMS, TOOLS
from tests.dialects.wire import (
    DIALECTS,
    HISTORY_FIELD,
    PNG,
    QUESTION,
    SCHEMA,
    USAGE,
    answer,
    body,
    echo,
    parse,
    read_stream,
    spelled,
    sse,
)

each = pytest.mark.parametrize("name", DIALECTS)
each_target = pytest.mark.parametrize("target", DIALECTS)

WORDS = ["a", "é", "😀", '"', "\\", "\n\n", "data: [DONE]", "<|im_end|>", "\u2028", " ", "\r", "\0"]
BROKEN = ["", '{"path": "a', "[1]", "null", '{"n": NaN}', '{"n": 1e999}', '{"_malformed_arguments": "x"}', "[" * 5000]
JUNK = [None, True, -1, 1.5, 2**70, "", "x", "text", "tool", [], [[]], [None], ["x"], {}, {"type": []}, {"type": "x"}]


def sample(name, **changes):
    return DIALECTS[name]().parse(json.dumps({**REQUESTS[name], **changes}).encode())


def text(rng):
    return "x" + "".join(rng.choices(WORDS, k=rng.randrange(5)))


def assistant(rng, broken=()):
    choices = [json.dumps({"z": text(rng), "a": [1, 2.5, None]}, ensure_ascii=False), "{}", *broken]
    calls = tuple(ToolCall(f"c{rng.getrandbits(40)}", "look", rng.choice(choices)) for _ in range(rng.randrange(3)))
    return Message.of("assistant", rng.choice(["", text(rng)]), reasoning=rng.choice(["", text(rng)]), tool_calls=calls)


def conversation(rng):
    messages = [Message.of("system", text(rng))] * rng.randrange(2) + [Message("user", (Text(text(rng)), Image(PNG)))]
    for _ in range(rng.randrange(4)):
        reply = assistant(rng)
        messages.append(reply if reply != Message("assistant") else Message.of("assistant", "x"))
        messages += [Message.of("tool", rng.choice(["", text(rng)]), tool_call_id=call.id) for call in reply.tool_calls]
        if not reply.tool_calls or rng.random() < 0.3:
            messages.append(Message.of("user", text(rng)))
    return messages


def translate(request, messages, target):
    return DIALECTS[target].upstream().translate(request, messages, "theirs", request.sampling)


def mutated(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.12:
        return rng.choice(JUNK)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value


@each
def test_one_conversation_reads_the_same_in_every_dialect(name):
    request = sample(name)
    assert request.messages == HISTORY
    assert request.tools.digest == TOOLS.digest
    assert request.sampling == SamplingParams(temperature=0.5, top_p=0.9, max_tokens=64)
    assert (request.tool_choice, request.forced_tool, request.response_format) == ("required", "look", SCHEMA)


@each
def test_known_items_and_tools_come_back_as_the_same_objects(name):
    dialect, key = DIALECTS[name](), HISTORY_FIELD[name]
    first = dialect.parse(json.dumps(REQUESTS[name]).encode())
    second = dialect.parse(
        json.dumps({**REQUESTS[name], key: [*REQUESTS[name][key], spelled(name, QUESTION)]}).encode()
    )
    assert [id(message) for message in second.messages[:-1]] == [id(message) for message in first.messages]
    assert second.tools is first.tools


def test_the_memo_keeps_what_is_in_use_and_forgets_the_rest():
    memo = Memo(limit=10_000)
    used, unused = memo.get(b"used", 1000, object), memo.get(b"unused", 1000, object)
    for n in range(100):
        memo.get(b"%d" % n, 1000, object)
        assert memo.get(b"used", 1000, object) is used
    assert memo.get(b"unused", 1000, object) is not unused


@each
def test_the_echo_of_any_reply_is_the_reply(name):
    rng = random.Random(1)
    for _ in range(150):
        message = assistant(rng, BROKEN)
        if name != "chat":
            message = replace(message, signature=rng.choice(["", "c2lnbmVk"]))
        assert parse(name, [QUESTION, *echo(name, answer(name, message))]).messages[1:] == [message]


@each
def test_a_reply_reads_back_the_same_streamed_or_not(name):
    rng, dialect = random.Random(2), DIALECTS[name]()
    request = parse(name, stream_options={"include_usage": True})
    for _ in range(100):
        message = assistant(rng, BROKEN)
        reply = Reply(message, rng.choice(["length", "refusal", "tool_calls" if message.tool_calls else "stop"]), USAGE)
        writer = dialect.stream(request, "id_1")
        assert read_stream(name, writer.open() + writer.heartbeat() + writer.reply(reply)) == ("id_1", reply)
        assert dialect.upstream().parse_reply(request, dialect.reply_body(request, "id_1", reply)) == ("id_1", reply)


@each
@each_target
def test_any_history_survives_translation(name, target):
    rng, request = random.Random(3), sample(name)
    for _ in range(60):
        messages = conversation(rng)
        arrived = DIALECTS[target]().parse(translate(request, messages, target))
        assert arrived.messages == messages
        assert (arrived.tools, arrived.sampling, arrived.forced_tool) == (TOOLS, request.sampling, "look")
        assert (arrived.model, arrived.response_format) == ("" if target == "gemini" else "theirs", SCHEMA)


@each
def test_a_providers_call_cut_by_the_limit_ends_with_length_streamed_or_not(name):
    expected = ("theirs", Reply(CUT_MESSAGE, "length", USAGE))
    assert DIALECTS[name].upstream().parse_reply(parse(name), json.dumps(REPLIES[name]).encode()) == expected
    assert read_stream(name, sse(*STREAMS[name][0], *STREAMS[name][1])) == expected


@each
@each_target
def test_a_history_with_a_cut_call_is_sent_on_as_valid_json(name, target):
    request = parse(name, [QUESTION, *echo(name, answer(name, CUT_MESSAGE, "length"))])
    sent = translate(request, [*request.messages, Message.of("tool", "Bad JSON.", tool_call_id="c1")], target)
    (call,) = DIALECTS[target]().parse(sent).messages[1].tool_calls
    if target in (name, "messages", "interactions", "gemini"):
        assert call == CUT_MESSAGE.tool_calls[0]
    else:
        assert json.loads(call.arguments) == {"_malformed_arguments": CUT_MESSAGE.tool_calls[0].arguments}


@each
def test_a_call_to_an_unknown_tool_is_still_a_call_whatever_the_provider_names_the_stop(name):
    message = Message("assistant", tool_calls=(ToolCall("c1", "no_such_tool", "{}"),))
    sent = json.dumps(answer(name, message)).replace('"finish_reason": "tool_calls"', '"finish_reason": "stop"')
    sent = sent.replace('"stop_reason": "tool_use"', '"stop_reason": "from_next_year"')
    sent = sent.replace('"status": "requires_action"', '"status": "completed"')
    assert DIALECTS[name].upstream().parse_reply(parse(name), sent.encode())[1] == Reply(message, "tool_calls", USAGE)


@each
def test_a_relay_changes_only_the_model_and_the_sampling(name):
    sent = json.loads(DIALECTS[name].upstream().relay(sample(name), "gpt-5", SamplingParams(1.0, max_tokens=9)))
    limit = {"chat": "max_completion_tokens", "messages": "max_tokens"}.get(name, "max_output_tokens")
    expected = {**copy.deepcopy(REQUESTS[name]), "model": "gpt-5"}
    settings, top_p = expected.get("generation_config", expected), "top_p"
    if name == "gemini":  # Its model is in the URL.
        settings, top_p, limit, _ = expected["generationConfig"], "topP", "maxOutputTokens", expected.pop("model")
    settings |= {"temperature": 1.0, limit: 9}
    del settings[top_p]
    assert sent == expected


@each
def test_an_edit_leaves_the_other_fields_and_items_as_they_came(name):
    request, key = sample(name, **({} if name == "gemini" else {"stream": True})), HISTORY_FIELD[name]
    edited = [HISTORY[0], Message.of("user", "Edited."), *HISTORY[2:]]
    sent = json.loads(translate(request, edited, name))
    assert DIALECTS[name]().parse(json.dumps(sent).encode()).messages == edited
    assert sum(ours != theirs for ours, theirs in zip(sent[key], REQUESTS[name][key], strict=True)) == 1
    assert sent["from_next_year"] == {"kept": [1]} and "stream" not in sent


@each
def test_an_edit_can_replace_or_remove_the_system_prompt(name):
    for edited in ([Message.of("system", "Be long."), *HISTORY[1:]], HISTORY[1:]):
        assert DIALECTS[name]().parse(translate(sample(name), edited, name)).messages == edited


@each_target
def test_odd_and_repeated_call_ids_become_plain_and_stay_paired(target):
    messages = [HISTORY[1]]
    for odd in ("functions.bash:0", "call_0", "call_0", "x" * 90, ""):
        messages += [Message("assistant", tool_calls=(ToolCall(odd, "look", "{}"),) * 2)]
        messages += [Message.of("tool", "ok", tool_call_id=odd)] * 2
    request = parse("messages" if target == "chat" else "chat")
    arrived = DIALECTS[target]().parse(translate(request, messages, target)).messages
    ids = [call.id for message in arrived for call in message.tool_calls]
    assert len(set(ids)) == 10 and all(re.fullmatch(r"[\w-]{1,40}", one) for one in ids)
    assert [message.tool_call_id for message in arrived if message.role == "tool"] == ids
    assert DIALECTS[target]().parse(translate(request, messages[:7], target)).messages == arrived[:7]


@pytest.mark.heavy
@each
def test_a_damaged_request_is_refused_or_fully_usable(name):
    rng, refused = random.Random(4), 0
    key = HISTORY_FIELD[name]
    for n in range(1200):
        whole = REQUESTS[name]
        raw = json.dumps(mutated(whole, rng) if n % 2 else {**whole, key: mutated(whole[key], rng)}).encode()
        if n % 10 == 0:
            at = rng.randrange(len(raw))
            raw = raw[:at] + rng.randbytes(1) + raw[at + rng.randrange(3) :]
        dialect = DIALECTS[name]()
        try:
            request = dialect.parse(raw)
            dialect.stream(request, "id").reply(Reply(CUT_MESSAGE, "length", USAGE))
            dialect.upstream().relay(request, "m", request.sampling)
            translate(request, request.messages, rng.choice(list(DIALECTS)))
        except ApiError as error:
            assert dialect.error_body(error)[0] == 400
            refused += 1
    assert 400 < refused < 1150


@pytest.mark.heavy
@each
def test_a_damaged_reply_is_never_blamed_on_the_harness(name):
    rng, request, kinds = random.Random(5), parse(name), set()
    for n in range(1200):
        try:
            if n % 2:
                DIALECTS[name].upstream().parse_reply(request, json.dumps(mutated(REPLIES[name], rng)).encode())
            else:
                events = mutated([*STREAMS[name][0], *STREAMS[name][1]], rng)
                read_stream(name, sse(*events) if isinstance(events, list) else sse(events), request)
        except ApiError as error:
            kinds.add(error.kind)
    assert kinds == {"unavailable"}


@each
@pytest.mark.parametrize("raw", [b"", b"[]", b"{}", b"\xff\xfe", b'{"model": "\xff"}', b'{"x": ' + b"[" * 100_000])
def test_a_body_that_is_no_request_is_refused(name, raw):
    with pytest.raises(ApiError) as caught:
        DIALECTS[name]().parse(raw)
    assert caught.value.kind == "invalid"


@each
def test_a_refusal_names_the_item_and_the_fault(name):
    with pytest.raises(ApiError, match=r"(input|messages|contents)\[1\]: `text` must be a string, not 5"):
        parse(name, [QUESTION, {"role": "user", "content": [{"type": "text", "text": 5}]}])


@each
def test_half_an_emoji_costs_one_character_and_not_the_request(name):
    assert parse(name, [{"role": "user", "content": "😀 \\ud83d \ud83d"}]).messages[0].text == "😀 \\ud83d \ufffd"


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("chat", {"n": 2}),
        ("chat", {"logprobs": True}),
        ("chat", {"functions": [{"name": "f"}]}),
        ("chat", {"tool_choice": "required"}),
        ("chat", {"tool_choice": {"type": "allowed_tools"}}),
        ("chat", {"response_format": {"type": "grammar"}}),
        ("chat", {"max_tokens": 0}),
        ("chat", {"tools": [{"function": {"name": "f", "parameters": json.loads('{"a":' * 200 + "1" + "}" * 200)}}]}),
        ("responses", {"background": True}),
        ("responses", {"conversation": "conv_1"}),
        ("responses", {"temperature": -1}),
        ("messages", {"tool_choice": {"type": "tool", "name": "missing"}}),
        ("gemini", {"cachedContent": "cachedContents/1"}),
        ("gemini", {"generationConfig": {"candidateCount": 2}}),
        ("gemini", {"generationConfig": {"response_logprobs": True}}),
        ("gemini", {"generationConfig": {"responseModalities": ["IMAGE"]}}),
        ("gemini", {"generationConfig": {"responseMimeType": "text/x.enum"}}),
        ("gemini", {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}),
        ("interactions", {"agent": "deep-research"}),
        ("interactions", {"background": True}),
        ("interactions", {"environment": "remote"}),
        ("interactions", {"continuation_token": "t"}),
        ("interactions", {"response_modalities": ["text", "image"]}),
        ("interactions", {"response_format": {"type": "audio"}}),
        ("interactions", {"generation_config": {"tool_choice": "any"}}),
        ("interactions", {"generation_config": {"max_output_tokens": 0}}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, fields):
    with pytest.raises(ApiError) as caught:
        DIALECTS[name]().parse(body(name, **fields))
    assert [caught.value.param] == list(fields) and caught.value.param in caught.value.message


def test_an_image_may_not_name_a_local_file():
    with pytest.raises(ApiError, match="an image must be"):
        parse("chat", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a.png"}}]}])


@each
@pytest.mark.parametrize("kind", get_args(ApiErrorKind))
def test_an_error_keeps_its_kind_over_the_wire(name, kind):
    error = DIALECTS[name].upstream().parse_error(*DIALECTS[name].error_body(ApiError(kind, "Why.")))
    assert error.kind == kind and error.message.endswith("Why.")


@each
def test_overflow_has_the_words_and_code_that_harnesses_look_for(name):
    status, raw = DIALECTS[name].error_body(ApiError("overflow", "9000 tokens > 8192 maximum"))
    error = json.loads(raw)["error"]
    assert status == 400 and "maximum context length" in error["message"]
    if name == "messages":
        assert re.match(r"prompt is too long\D*9000 tokens > 8192", error["message"])
    elif name in ("interactions", "gemini"):
        assert error["message"].startswith("The input token count exceeds")
    else:
        assert error["code"] == "context_length_exceeded"
