"""Keys, refusals, retries and streams."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web

from rollout_farm.dialects.base import Reply
from rollout_farm.process import rpc
from rollout_farm.proxy import server
from rollout_farm.proxy.recording import Recording
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.testing.engine import Say
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.messages import Message
from tests.conversations import (
    DIALECTS,
    TOOLS,
    call,
    causes,
    client_for,
    converse,
    hosted,
    in_turn,
    post,
    reply_to,
    user,
)

ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def raw(agent, dialect, stream=False, data=None):
    body = {"model": agent.model, "max_tokens": 99, "stream": stream}
    body["input" if dialect == "responses" else "messages"] = [user("Go.")]
    return agent.rig.http.post(
        agent.url + ROUTES[dialect], data=data or json.dumps(body), headers={"x-api-key": agent.key}
    )


@each_dialect
async def test_a_key_opens_its_own_rollout_only_and_only_until_the_seal(rig, dialect):
    farm = await rig(lambda prompt: "Hi.")
    agent, other = await farm.agent(), await farm.agent()
    assert await converse(dialect, agent, ["Go."]) == ["Hi."]
    other.key = agent.key
    await agent.seal()
    for refused in (other, agent):
        with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
            await converse(dialect, refused, ["Go."])
    assert len(farm.engine.requests) == 1


async def test_an_agents_key_does_not_open_the_control_routes(rig):
    farm = await rig(lambda prompt: "Hi.")
    agent = await farm.agent()
    async with farm.http.post(f"{farm.host.address.agents}/open", headers={"authorization": agent.key}) as response:
        assert response.status == 401
    with pytest.raises(ConnectionRefusedError, match="did not accept the secret"):
        await rpc.connect(*farm.host.address.control, agent.key)


@each_dialect
@pytest.mark.parametrize(
    ("data", "status"),
    [(b"{", 400), (b"[]", 400), (b'{"messages": 3, "input": 3}', 400), (b"\xff\xfe", 400), (b" " * 200_000, 413)],
    ids=["cut", "list", "wrong-type", "not-utf8", "oversized"],
)
async def test_a_bad_request_gets_its_dialects_error_and_harms_nobody(rig, dialect, data, status):
    agent = await (await rig(lambda prompt: "Hi.", proxy={"max_request_mb": 0.1})).agent()
    async with raw(agent, dialect, data=data) as response:
        body = await response.json()
    assert response.status == status
    assert body["error"]["message"]
    assert (body.get("type") == "error") == (dialect == "messages")
    assert await converse(dialect, agent, ["Go."]) == ["Hi."]


async def test_text_with_half_a_surrogate_pair_is_answered_and_stored(rig):
    farm = await rig(lambda prompt: "Hi.")
    agent = await farm.agent()
    await reply_to(agent, [user("cut \ud83d")])
    assert (await agent.seal()).conversation[0].text.startswith("cut ")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "n"),
        ({"web_search_options": {}}, "tools"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(rig, fields, named):
    farm = await rig(lambda prompt: "Hi.")
    status, body = await post(await farm.agent(), [user("Go.")], **fields)
    assert (status, body["error"]["param"], farm.engine.requests) == (400, named, [])


async def test_a_stop_string_that_cuts_a_call_is_given_as_the_reason(rig):
    agent = await (await rig(lambda prompt: call("bash", command="a END b"))).agent()
    tools = [{"name": "bash", "input_schema": {"type": "object"}}]
    _, body = await post(agent, [user("Go.")], "/v1/messages", max_tokens=999, tools=tools, stop_sequences=["END"])
    assert (body["stop_reason"], body["stop_sequence"]) == ("stop_sequence", "END")
    assert "_malformed_arguments" in body["content"][-1]["input"]


async def test_stop_strings_and_tool_choice_none_are_honoured(rig):
    agent = await (await rig(lambda prompt: call("bash") if "Call" in prompt.text else "one END two")).agent()
    _, body = await post(agent, [user("Go.")], "/v1/messages", max_tokens=99, stop_sequences=["END"])
    assert (body["content"][0]["text"].strip(), body["stop_reason"], body["stop_sequence"]) == (
        "one",
        "stop_sequence",
        "END",
    )
    reply = await reply_to(agent, [user("Call.")], tools=TOOLS, tool_choice="none")
    assert not reply.get("tool_calls")
    assert reply["content"] == call("bash")


@each_dialect
@streamed_or_not
async def test_a_call_cut_by_the_token_limit_says_so_and_can_be_replayed(rig, dialect, stream):
    farm = await rig(in_turn(call("bash", command="echo " * 99), "Sorry."), sampling={"max_tokens": 40})
    agent = await farm.agent()
    texts = await converse(dialect, agent, ["Go."], stream=stream, tool=lambda arguments: "Error: broken JSON")
    trace = await agent.seal()
    assert texts[-1] == "Sorry."
    assert [(made.finish, made.malformed_calls) for made in trace.calls] == [("length", 1), ("stop", 0)]
    assert len(trace.leaves) == 1


@each_dialect
@streamed_or_not
async def test_output_is_clamped_and_overflow_is_the_dialects_own_error(rig, dialect, stream):
    farm = await rig(lambda prompt: "Hi.", model={"context_window": 200})
    agent = await farm.agent()
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
        await converse(dialect, agent, ["Short.", "long " * 200], stream=stream)
    [asked] = farm.engine.requests
    assert asked.sampling.max_tokens == 200 - len(asked.ids)
    assert ("prompt is too long" if dialect == "messages" else "context_length_exceeded") in str(refusal.value.body)
    trace = await agent.seal()
    assert (trace.stop, trace.last_reply, trace.conversation[-1].text[:4]) == ("context_full", "Hi.", "long")


@each_dialect
async def test_a_reply_is_recorded_before_any_of_it_is_sent(rig, dialect, monkeypatch):
    order, record = [], Recording.answer

    async def slow_to_return(*arguments):
        answer = await record(*arguments)
        await asyncio.sleep(0.05)
        order.append("recorded")
        return answer

    monkeypatch.setattr(Recording, "answer", slow_to_return)
    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.01)
    agent = await (await rig(lambda prompt: "Finished")).agent()
    async with raw(agent, dialect, stream=True) as response:
        async for line in response.content:
            if b"Finished" in line:
                order.append("seen")
                break
    assert order == ["recorded", "seen"]
    assert (await agent.seal()).last_reply == "Finished"


@pytest.mark.heavy
@each_dialect
async def test_a_silent_engine_is_covered_by_events_of_the_protocol(rig, dialect, monkeypatch):
    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.01)
    release = asyncio.Event()

    async def script(prompt):
        await release.wait()
        return "Late."

    agent = await (await rig(script)).agent()
    async with raw(agent, dialect, stream=True) as response:
        events = 0
        async for line in response.content:
            if (events := events + line.startswith(b"data:")) == 5:
                release.set()
    assert (await agent.seal()).last_reply == "Late."

    slow = await (await rig(lambda prompt: Say("Late.", delay=0.1))).agent()
    assert await converse(dialect, slow, ["Go."], stream=True) == ["Late."]


async def test_only_an_explicit_retry_gets_the_same_reply(rig):
    replies = iter(["First.", "Second.", "Third."])
    farm = await rig(lambda prompt: next(replies))
    agent = await farm.agent()
    tries = [await reply_to(agent, [user("Go.")], headers={"x-stainless-retry-count": count}) for count in "0101"]
    assert [reply["content"] for reply in tries] == ["First.", "First.", "Second.", "Second."]
    assert causes(await agent.seal()) == ["resampled"]


@pytest.mark.parametrize("sdk_retries", [True, False])
async def test_a_reply_lost_after_recording_is_replayed_or_takes_no_loss(rig, monkeypatch, sdk_retries):
    finish, drops = server._finish, [True]

    async def drop_once(http, *arguments):
        if drops and drops.pop():
            http.transport.abort()
        await finish(http, *arguments)

    monkeypatch.setattr(server, "_finish", drop_once)
    replies = iter(["Lost.", "Fresh."])
    farm = await rig(lambda prompt: next(replies))
    agent = await farm.agent()
    async with client_for("chat", agent, max_retries=int(sdk_retries)) as client:
        if not sdk_retries:
            with pytest.raises(openai.APIConnectionError):
                await client.chat.completions.create(model=agent.model, messages=[user("Go.")])
        await client.chat.completions.create(model=agent.model, messages=[user("Go.")])
    trace = await agent.seal()

    assert trace.last_reply == ("Lost." if sdk_retries else "Fresh.")
    assert [node.excluded for node in trace.nodes[1:]] == ([None] if sdk_retries else ["undelivered", None])
    assert farm.run.samples().num_rows == 1


@streamed_or_not
async def test_a_client_that_hangs_up_frees_the_engine_and_leaves_no_turn(rig, stream):
    asked, freed = asyncio.Event(), asyncio.Event()

    async def script(prompt):
        asked.set()
        try:
            await asyncio.Event().wait()
        finally:
            freed.set()

    agent = await (await rig(script)).agent()
    calling = asyncio.ensure_future(raw(agent, "chat", stream))
    await asked.wait()
    calling.cancel()
    await asyncio.wait_for(freed.wait(), 60)
    assert (await agent.seal()).nodes == []


async def test_concurrent_calls_cannot_pass_the_turn_limit_together(rig):
    farm = await rig(lambda prompt: Say("Hi.", delay=0.05), limits={"max_turns": 2})
    agent = await farm.agent()
    answers = await asyncio.gather(*(post(agent, [user(str(n))]) for n in range(6)))
    trace = await agent.seal()
    assert sorted(status for status, _ in answers) == [200, 200, 400, 400, 400, 400]
    assert (trace.stop, trace.num_turns) == ("max_turns", 2)


@pytest.mark.heavy
async def test_a_client_that_stops_reading_a_relayed_stream_does_not_hold_its_call_open(rig, monkeypatch):
    monkeypatch.setattr(server, "_SECONDS_TO_READ", 0.01)
    async with ScriptedEndpoint(lambda _: Message.of("assistant", "x" * (24 << 20))) as api:
        farm = await rig(model=hosted(api))
        agent = await farm.agent()
        body = {"model": agent.model, "messages": [user("Go.")], "stream": True}
        calls = farm.host.proxy._find(agent.identity.trace_id, agent.key).trace.calls
        url, headers = f"{agent.url}/v1/chat/completions", {"authorization": f"Bearer {agent.key}"}
        async with farm.http.post(url, json=body, headers=headers), asyncio.timeout(120):
            while not calls:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    assert "stopped reading" in calls[0].error


@streamed_or_not
async def test_a_request_that_only_warms_the_cache_gets_an_empty_reply_and_is_no_turn(rig, stream):
    farm = await rig(lambda prompt: "Hi.", sampling={"max_tokens": 40})
    agent = await farm.agent()
    asked = {"model": agent.model, "messages": [user("Go.")], "max_tokens": 0}
    async with client_for("messages", agent) as client:
        if stream:
            async with client.messages.stream(**asked) as events:
                message = await events.get_final_message()
        else:
            message = await client.messages.create(**asked)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert (farm.engine.requests, (await agent.seal()).calls) == ([], [])


async def test_a_large_token_limit_is_not_asked_of_a_hosted_api_in_one_reply(rig):
    async with ScriptedEndpoint(lambda _: Reply(Message.of("assistant", "Hi."), "stop", Usage(1, 49_000))) as api:
        farm = await rig(model=hosted(api), limits={"max_tokens": 100_000})
        agent = await farm.agent()
        await converse("chat", agent, ["A", "B", "C"])
    assert [request.sampling.max_tokens for request in api.requests] == [None, None, 2000]


async def test_a_count_that_the_provider_fails_to_give_is_estimated(rig, monkeypatch):
    async def overloaded(*_):
        return web.Response(status=529)

    monkeypatch.setattr(ScriptedEndpoint, "_count", overloaded)
    async with ScriptedEndpoint(lambda _: Message.of("assistant", "Hi.")) as api:
        agent = await (await rig(model=hosted(api, "messages") | {"retries": 0})).agent()
        assert await post(agent, [user("x" * 40)], "/v1/messages/count_tokens") == (200, {"input_tokens": 14})


async def test_each_streamed_response_takes_one_place_among_those_that_can_be_continued(rig, monkeypatch):
    monkeypatch.setattr("rollout_farm.dialects.continuations.MAX_REMEMBERED", 2)
    agent = await (await rig(lambda prompt: "Hi.")).agent()
    async with client_for("responses", agent) as client:
        ids = []
        for text in "AB":
            events = await client.responses.create(model=agent.model, input=text, stream=True)
            ids.append([event async for event in events][-1].response.id)
        await client.responses.create(model=agent.model, input="C", previous_response_id=ids[0])
    assert [message.text for message in (await agent.seal()).conversation] == ["A", "Hi.", "C", "Hi."]
