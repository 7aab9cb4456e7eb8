import asyncio
import json
import socket
import time
from contextlib import AsyncExitStack
from email.utils import formatdate
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rollout_farm.engines import retrying
from rollout_farm.engines.endpoint import client as module
from rollout_farm.engines.endpoint.client import Endpoint
from rollout_farm.engines.endpoint.estimate import estimate_tokens
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ApiError, ConfigError, Failure
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.messages import Message, ToolCall
from tests.dialects.samples import CUT_MESSAGE, HISTORY, REPLIES, STREAMS
from tests.dialects.wire import DIALECTS, QUESTION, USAGE, answer, body, parse, sse

KEY = "sk-very-secret"
SAMPLING = SamplingParams(temperature=0.7, max_tokens=50)
HELLO, HI = Message.of("user", "Hello"), Message.of("assistant", "Hi")
each = pytest.mark.parametrize("name", DIALECTS)
each_target = pytest.mark.parametrize("target", DIALECTS)


@pytest.fixture
async def connect():
    async with aiohttp.ClientSession() as http:
        yield lambda url, dialect="chat", **keys: Endpoint(
            Model(name="theirs", engine="endpoint", base_url=url, dialect=dialect, **keys), KEY, http
        )


@pytest.fixture
async def provider(connect):
    """Starts a server that gives each answer in turn, and then repeats the last."""
    async with AsyncExitStack() as stack:

        async def start(*answers, dialect="chat", path="", **keys):
            seen = []

            async def handle(request):
                raw = await request.read()
                seen.append(SimpleNamespace(path=request.path, headers=request.headers, body=json.loads(raw or "{}")))
                return await answers[min(len(seen), len(answers)) - 1](request)

            server = await stack.enter_async_context(RawTestServer(handle, host="127.0.0.1"))
            return connect(f"http://127.0.0.1:{server.port}{path}", dialect, **keys), seen

        yield start


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which are noted in place of being taken."""
    noted = []

    async def sleep(seconds):
        noted.extend([seconds] if seconds else [])

    monkeypatch.setattr(module, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    monkeypatch.setattr(module, "HOLD_SECONDS", 0)
    return noted


def says(status, content="", headers=None):
    async def handle(_):
        return web.Response(
            status=status, text=content if isinstance(content, str) else json.dumps(content), headers=headers
        )

    return handle


def streams(*steps):
    """Each step is bytes to send, an Event to wait for, or None to drop the connection."""

    async def handle(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if step is None:
                request.transport.close()
            else:
                await (response.write(step) if isinstance(step, bytes) else step.wait())
        return response

    return handle


OK = says(200, REPLIES["chat"])


async def complete(endpoint, request=None, headers=None):
    request = request or parse("chat")
    return await endpoint.complete(request, request.messages, SAMPLING, headers or {}, edited=False)


async def relayed(endpoint, request):
    async with endpoint.stream(request, SAMPLING, {}) as relay:
        await relay.pass_on((passed := []).append)
        return b"".join(passed), relay


@each
@each_target
@pytest.mark.parametrize("edited", [False, True])
async def test_any_harness_reaches_any_provider(name, target, edited, connect):
    request = parse(name, stream=True, temperature=0.1, top_p=0.5)
    messages = [Message.of("user", "Edited.")] if edited else request.messages
    async with ScriptedEndpoint(lambda _: HISTORY[2]) as api:
        got = await connect(api.url, target).complete(request, messages, SAMPLING, {}, edited=edited)
    (sent,) = api.requests
    assert (sent.dialect, sent.model, sent.stream) == (target, "theirs", False)
    assert (sent.messages, sent.sampling) == (messages, SAMPLING)
    assert (got.reply.message, got.reply.finish) == (HISTORY[2], "tool_calls")
    key = "responseId" if name == "gemini" else "id"
    assert json.loads(got.body)[key] == got.id if name == target else (got.id, got.body) == (None, None)


@each_target
async def test_previous_response_id_works_with_any_provider_and_never_reaches_it(target, connect):
    dialect = DIALECTS["responses"]()
    async with ScriptedEndpoint(lambda _: HI) as api:
        endpoint, previous = connect(api.url, target), None
        for _ in range(3):
            request = dialect.parse(body("responses", previous_response_id=previous))
            got = await complete(endpoint, request)
            previous = got.id or dialect.new_id()
            dialect.remember(request, previous, got.reply)
    assert api.requests[-1].messages == [HELLO, HI, HELLO, HI, HELLO]
    assert not any(b"previous_response_id" in request.body for request in api.requests)


async def test_a_translated_reply_never_repeats_a_call_id(provider):
    calls = tuple(ToolCall(call_id, "f", "{}") for call_id in ("call_0", "functions.f:1", "fine", "fine"))
    endpoint, _ = await provider(says(200, answer("chat", Message("assistant", tool_calls=calls))))
    earlier = {"role": "assistant", "content": [{"type": "tool_use", "id": "call_0", "name": "f", "input": {}}]}
    ids = [call.id for call in (await complete(endpoint, parse("messages", [earlier]))).reply.message.tool_calls]
    assert len({*ids, "call_0", "functions.f:1"}) == 6 and ids[2] == "fine"


@pytest.mark.parametrize(("path", "root"), [("", "/v1"), ("/v1/", "/v1"), ("/api", "/api/v1"), ("/v1beta/openai",) * 2])
async def test_base_url_works_with_or_without_a_version(path, root, provider):
    endpoint, seen = await provider(OK, path=path)
    await complete(endpoint)
    assert seen[0].path == f"{root}/chat/completions"


async def test_gemini_is_called_under_its_own_version_and_key_header(provider):
    endpoint, seen = await provider(says(200, REPLIES["gemini"]), says(200, {"totalTokens": 77}), dialect="gemini")
    await complete(endpoint)
    assert await endpoint.count_tokens(parse("chat"), {}) == 77
    assert [each.path for each in seen] == [
        f"/v1beta/models/theirs:{end}" for end in ("generateContent", "countTokens")
    ]
    assert seen[0].headers["x-goog-api-key"] == KEY and "authorization" not in seen[0].headers
    assert seen[1].body == {"generateContentRequest": {"model": "models/theirs", "contents": seen[0].body["contents"]}}


async def test_the_provider_gets_our_key_and_only_feature_headers_of_the_harness(provider):
    endpoint, seen = await provider(says(200, REPLIES["messages"]), dialect="messages")
    theirs = {
        "Anthropic-Beta": "b",
        "x-api-key": "rollout-key",
        "Authorization": "rollout-key",
        "Cookie": "rollout-key",
    }
    await complete(endpoint, parse("messages"), theirs)
    assert (seen[0].headers["anthropic-beta"], seen[0].headers["x-api-key"]) == ("b", KEY)
    assert "rollout-key" not in seen[0].headers.values()


@each
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_a_relay_passes_events_on_as_they_arrive_and_holds_the_final_ones(name, newline, provider):
    early, final = (sse(*events).replace(b"\n", newline) for events in STREAMS[name])
    received = asyncio.Event()
    endpoint, _ = await provider(streams(early + final[:9], received, final[9:]), dialect=name, timeout=10)
    passed = []
    async with endpoint.stream(parse(name, stream=True, stream_options={"include_usage": True}), SAMPLING, {}) as relay:
        await relay.pass_on(lambda events: passed.append(events) or received.set())
    assert (b"".join(passed), relay.tail, relay.answer.id) == (early, final, "theirs")
    assert (relay.answer.reply.message, relay.answer.reply.usage) == (CUT_MESSAGE, USAGE)


@each
@pytest.mark.parametrize("most_unread", [1, 256])
async def test_events_that_trickle_in_each_leave_before_the_next_comes(name, most_unread, provider, monkeypatch):
    monkeypatch.setattr(module, "_MOST_UNREAD", most_unread)
    early, final = [sse(event) for event in STREAMS[name][0]], sse(*STREAMS[name][1])
    received, passed = [asyncio.Event() for _ in early], []
    steps = [step for pair in zip(early, received, strict=True) for step in pair]
    endpoint, _ = await provider(streams(*steps, final), dialect=name, timeout=60)
    async with endpoint.stream(parse(name, stream=True, stream_options={"include_usage": True}), SAMPLING, {}) as relay:
        await relay.pass_on(lambda events: received[len(passed)].set() or passed.append(events))
    assert (passed, relay.tail, relay.answer.reply.message, relay.answer.reply.usage) == (
        early,
        final,
        CUT_MESSAGE,
        USAGE,
    )


@pytest.mark.parametrize(
    ("last", "cause", "sent"),
    [
        (b'data: {"choices":[{"finish_reason":null}],"error":{"message":"Overloaded"}}\n\n', "Overloaded", 1),
        (b'data: {"choices":[{"finish_reason":null,"delta":7}]}\n\n', "cannot be read", 2),
    ],
)
async def test_a_fault_in_what_looks_like_a_delta_fails_the_reply(last, cause, sent, provider):
    delta = b'data: {"choices":[{"delta":{"content":"Hi"},"finish_reason":null}]}\n\n'
    received, passed = [asyncio.Event(), asyncio.Event()], []
    steps = (delta, received[0], last, *received[1:sent], sse(*STREAMS["chat"][1]))
    endpoint, _ = await provider(streams(*steps), timeout=60)
    with pytest.raises(Failure, match=cause):
        async with endpoint.stream(parse("chat", stream=True), SAMPLING, {}) as relay:
            await relay.pass_on(lambda events: received[len(passed)].set() or passed.append(events))
    assert passed == [delta, last][:sent]


async def test_a_chat_stream_yields_usage_that_the_client_did_not_ask_for_and_does_not_see(provider):
    early, (finish, usage, done) = STREAMS["chat"]
    endpoint, seen = await provider(streams(sse(*early, finish, usage, done)))
    _, relay = await relayed(endpoint, parse("chat", stream=True))
    assert seen[0].body["stream_options"] == {"include_usage": True}
    assert (relay.answer.reply.usage, relay.tail) == (USAGE, sse(finish, done))


@each
@pytest.mark.parametrize(
    "ending", [None, b"", b"data: {broken\n\n", sse({"type": "error", "error": {"message": f"Overloaded, {KEY}"}})]
)
async def test_a_broken_stream_is_the_engines_failure(name, ending, provider):
    endpoint, _ = await provider(streams(sse(*STREAMS[name][0]), ending), dialect=name)
    with pytest.raises(Failure) as caught:
        await relayed(endpoint, parse(name, stream=True))
    assert caught.value.component == "engine" and KEY not in str(caught.value)


async def test_overflow_inside_a_stream_is_still_overflow(provider):
    failed = {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded", "message": "Long"}}}
    endpoint, _ = await provider(streams(sse(failed)), dialect="responses")
    with pytest.raises(ApiError) as caught:
        await relayed(endpoint, parse("responses", stream=True))
    assert caught.value.kind == "overflow"


async def test_retries_wait_as_long_as_the_provider_asks_and_otherwise_back_off(provider, waits):
    endpoint, seen = await provider(
        says(500),
        streams(b"{", None),
        says(429, headers={"Retry-After": "7"}),
        says(429, headers={"Retry-After": "1", "retry-after-ms": "250"}),
        says(503, headers={"Retry-After": formatdate(time.time() + 300, usegmt=True)}),
        says(529, headers={"Retry-After": "nan"}),
        OK,
        retries=6,
    )
    assert (await complete(endpoint)).reply.message == CUT_MESSAGE
    assert waits == [pytest.approx(wait, rel=0.25) for wait in (0.5, 1, 7, 0.25, 300, 16)] and waits[2:4] == [7, 0.25]
    assert all(request.body == seen[0].body for request in seen)


@pytest.mark.parametrize(
    ("reply", "tries", "retry", "words"),
    [
        (says(500, f"<html>\n{KEY}</html>"), 3, True, "gave up after 3 tries: HTTP 500"),
        (says(429, headers={"Retry-After": "86400"}), 1, True, "would pass model.timeout"),
        (says(404, {"detail": "No such model"}), 1, False, "No such model"),
        (says(307, headers={"Location": "/elsewhere"}), 1, False, "HTTP 307"),
        (says(400, {"error": {"message": "Provider returned error"}}), 3, True, "Provider returned error"),
        (says(500, "Leave it", {"x-should-retry": "false"}), 1, True, "Leave it"),
        (says(404, "Not yet", {"x-should-retry": "true"}), 3, True, "Not yet"),
        (says(200, "<html>"), 3, True, "cannot be read"),
        (says(200, {"error": {"message": "Upstream died"}}), 3, True, "Upstream died"),
        (says(200, {"choices": [{"message": {}, "finish_reason": "abort"}]}), 3, True, "cut the reply short"),
    ],
)
async def test_the_engines_faults_are_failures_without_the_key(reply, tries, retry, words, provider, waits):
    endpoint, seen = await provider(reply, retries=2)
    with pytest.raises(Failure) as caught:
        await complete(endpoint)
    assert (caught.value.component, caught.value.retry, len(seen)) == ("engine", retry, tries)
    assert words in str(caught.value) and KEY[:9] not in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (401, {"message": f"Wrong key {KEY[:9]}***"}),
        (402, {"message": f"Insufficient credits for {KEY}"}),
        (400, {"message": "Your credit balance is too low"}),
        (400, {"message": "You have reached your specified API usage limits."}),
        (429, {"message": "No quota", "code": "insufficient_quota"}),
    ],
)
async def test_a_spent_or_refused_account_is_not_tried_again(status, error, provider):
    endpoint, seen = await provider(says(status, {"error": error}))
    with pytest.raises(Failure) as caught:
        await complete(endpoint)
    assert (caught.value.component, caught.value.retry, len(seen)) == ("account", False, 1)
    assert KEY[:9] not in str(caught.value)


@pytest.mark.parametrize(
    ("dialect", "reply", "known"),
    [
        ("chat", lambda why: {"choices": [{"message": {"content": None}, "finish_reason": why}]}, "stop"),
        ("messages", lambda why: {"content": [], "stop_reason": why}, "end_turn"),
        (
            "responses",
            lambda why: {"output": [], "status": "incomplete", "incomplete_details": {"reason": why}},
            "max_output_tokens",
        ),
    ],
)
async def test_an_empty_reply_is_the_models_only_if_it_ended_for_a_known_reason(dialect, reply, known, provider):
    answers = [says(200, reply(why)) for why in ("network_error", None, known)]
    endpoint, _ = await provider(*answers, dialect=dialect, retries=0)
    for _ in range(2):
        with pytest.raises(Failure, match="unknown reason"):
            await complete(endpoint)
    assert (await complete(endpoint)).reply.message.text == ""


@pytest.mark.parametrize("status", [429, 503])
async def test_an_outage_costs_no_retry_and_is_waited_out_only_so_long(status, provider, waits):
    endpoint, _ = await provider(*[says(status)] * 9, OK, says(status), retries=1)
    await complete(endpoint)
    assert sum(waits) > 60
    waits.clear()
    with pytest.raises(Failure, match=f"gave up after .* HTTP {status}"):
        await complete(endpoint)
    assert sum(waits[:-1]) < retrying.OUTAGE_SECONDS <= sum(waits)


@pytest.mark.heavy
async def test_under_a_rate_limit_fewer_calls_go_at_once_and_more_again_afterwards(provider, monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_BACKOFF", 0.002)
    allowed, at_once, most, refused = 4, 0, 0, 0

    async def limited(request):
        nonlocal at_once, most, refused
        if at_once >= allowed:
            refused += 1
            return web.Response(status=429)
        at_once += 1
        most = max(most, at_once)
        await asyncio.sleep(0.02)
        at_once -= 1
        return await OK(request)

    async def agent():
        for _ in range(4):
            await complete(endpoint)

    endpoint, _ = await provider(limited, retries=1)
    await asyncio.gather(*(agent() for _ in range(32)))
    assert 0 < refused < 128 and endpoint._throttle.limit < 32
    allowed = 32
    await asyncio.gather(*(agent() for _ in range(32)))
    assert most > 8 and endpoint._throttle.limit > 32


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, {"error": {"message": f"Bad tool, {KEY}"}}, "invalid"),
        (200, {"error": {"message": "Not a picture", "code": "invalid_base64_image"}}, "invalid"),
        (413, "Too large", "too_large"),
        (403, {"error": f"Not for {KEY}"}, "invalid"),
        (400, {"error": {"message": "No tool is named 'Your credit balance is too low'"}}, "invalid"),
        (400, {"error": {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}}, "overflow"),
        (400, {"error": {"message": "Too much", "code": "context_length_exceeded"}}, "overflow"),
        (400, {"error": {"message": "prompt is too long: 9 tokens > 8 maximum"}}, "overflow"),
        (400, {"object": "error", "message": "This model's maximum context length is 8 tokens."}, "overflow"),
        (400, {"error": {"message": "The prompt is longer than the maximum model length of 8."}}, "overflow"),
        (500, {"error": {"message": "the request exceeds the available context size"}}, "overflow"),
    ],
)
async def test_a_refusal_of_the_request_is_not_retried(status, error, kind, provider):
    endpoint, seen = await provider(says(status, error))
    with pytest.raises(ApiError) as caught:
        await complete(endpoint)
    assert (caught.value.kind, len(seen)) == (kind, 1) and KEY not in caught.value.message


async def test_a_provider_that_asks_for_no_wait_is_not_hammered(provider, waits):
    endpoint, _ = await provider(says(429, headers={"Retry-After": "0"}), OK)
    await complete(endpoint)
    assert waits == [pytest.approx(0.5, rel=0.25)]


async def test_a_reply_that_anthropic_says_to_discard_gives_no_calls(provider):
    withdrawn = {**REPLIES["messages"], "stop_reason": "schema_enforcement_failed"}
    endpoint, _ = await provider(says(200, withdrawn), dialect="messages", retries=0)
    with pytest.raises(Failure, match="withdrew the reply"):
        await complete(endpoint)


@pytest.mark.heavy
async def test_a_silent_or_endless_provider_is_given_up_on(provider, monkeypatch):
    monkeypatch.setattr(module, "MAX_REPLY_BYTES", 100)
    silent, _ = await provider(streams(b"{", asyncio.Event()), timeout=0.05)
    endless, _ = await provider(streams(b" " * 101, asyncio.Event()))
    for endpoint, words in ((silent, "model.timeout"), (endless, "larger than 100 bytes")):
        with pytest.raises(Failure, match=words):
            await complete(endpoint)
        with pytest.raises(Failure, match=words):
            await relayed(endpoint, parse("chat", stream=True))


async def test_a_provider_that_names_what_it_wants_instead_gets_it_from_then_on(provider):
    rename = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    )
    refusals = [
        says(400, {"error": {"message": text}}) for text in (rename, "System message must be at the beginning.")
    ]
    endpoint, seen = await provider(*refusals, OK, retries=0)
    for _ in range(2):
        await complete(endpoint, parse("messages", [QUESTION, {"role": "system", "content": "Later."}]))
    assert len(seen) == 4 and seen[3].body["max_completion_tokens"] == 50 and "max_tokens" not in seen[3].body
    assert [seen[n].body["messages"][1]["role"] for n in (0, 3)] == ["system", "user"]


@pytest.mark.parametrize("name", ["responses", "messages"])
@pytest.mark.parametrize(("target", "route"), [("responses", "input_tokens"), ("messages", "count_tokens")])
async def test_tokens_are_counted_by_the_provider(name, target, route, provider):
    endpoint, seen = await provider(says(200, {"input_tokens": 77}), dialect=target)
    assert await endpoint.count_tokens(parse(name, temperature=1), {}) == 77
    assert seen[0].path == f"/v1/{target}/{route}"
    assert seen[0].body.keys() == {"model", "input" if target == "responses" else "messages"}


@pytest.mark.parametrize(("target", "asked"), [("chat", 0), ("messages", 1)])
async def test_tokens_are_estimated_where_the_provider_cannot_count(target, asked, provider):
    endpoint, seen = await provider(says(404), dialect=target)
    request = parse("messages", [{"role": "user", "content": "word" * 100}])
    assert [await endpoint.count_tokens(request, {}) for _ in range(2)] == [104, 104] and len(seen) == asked
    assert estimate_tokens(HISTORY[1:2]) == 1008


@pytest.mark.parametrize("statuses", [(200,), (404, 400), (403, 422)])
async def test_a_probe_passes_without_sending_a_prompt(statuses, provider):
    endpoint, seen = await provider(*map(says, statuses))
    await endpoint.probe()
    assert [request.body for request in seen] == [{}, {"model": "theirs"}][: len(statuses)]


@pytest.mark.parametrize(
    ("statuses", "words"), [((401,), "refused the key"), ((404, 403), "key"), ((404,), "base_url")]
)
async def test_a_probe_says_what_is_wrong(statuses, words, provider):
    endpoint, _ = await provider(*(says(status, KEY) for status in statuses))
    with pytest.raises(ConfigError, match=words) as caught:
        await endpoint.probe()
    assert KEY not in str(caught.value)


async def test_a_closed_port_fails_the_probe_and_the_call(connect, waits):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        endpoint = connect(f"http://127.0.0.1:{reserved.getsockname()[1]}")
        with pytest.raises(ConfigError, match=r"cannot reach http://127\.0\.0\.1"):
            await endpoint.probe()
        with pytest.raises(Failure, match=r"gave up after \d\d tries"):
            await complete(endpoint)
