"""Our own loops against providers that keep state between turns. Each reply is written as its provider writes it."""

import json
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.messages import Message, ToolCall
from tests.conversations import causes, converse, hosted
from tests.dialects.wire import DIALECTS, read_stream, sse
from tests.harnesses.agents.chores import ChoreWithTool, chore

WORD = {"word": "plum"}
SIGNED = {"extra_content": {"google": {"thought_signature": "c2lnbmVk"}}}
DETAILS = [
    {"type": "reasoning.text", "text": "Hm.", "signature": "a", "format": "anthropic-claude-v1", "index": 0},
    {"type": "reasoning.encrypted", "data": "b", "id": "c1", "format": "google-gemini-v1", "index": 1},
]
THINKING = [{"type": "thinking", "thinking": "Hm.", "signature": "a"}, {"type": "redacted_thinking", "data": "b"}]
UNSIGNED = [{"error": {"code": 400, "message": "Function call is missing a thought_signature in functionCall parts."}}]


def call(id="c1", name="look_up"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(WORD)}}


def completion(**message):
    return {"choices": [{"message": {"role": "assistant", "content": None, **message}, "finish_reason": "stop"}]}


@pytest.fixture
async def provider():
    """Starts a server that answers each body with `answer(body)`, a list being an error. Gives its URL and bodies."""
    async with AsyncExitStack() as stack:

        async def start(answer):
            bodies = []

            async def handle(request):
                bodies.append(await request.json())
                said = answer(bodies[-1])
                return web.json_response(said, status=400 if isinstance(said, list) else 200)

            server = await stack.enter_async_context(RawTestServer(handle, host="127.0.0.1"))
            return f"http://127.0.0.1:{server.port}", bodies

        yield start


async def rollout(rig, url, dialect="chat", harness="chat", name="theirs", **sections):
    model = {"name": name, "engine": "endpoint", "base_url": url, "dialect": dialect}
    run = await rig(model=model, tasksets=chore(ChoreWithTool), harnesses=[{"id": harness}], **sections)
    ((outcome, trace),) = await run.play()
    return outcome, trace


@pytest.mark.parametrize("harness", ["chat", "bash"])
@pytest.mark.parametrize(
    "state",
    [
        {"tool_calls": [call() | SIGNED, call("c2")]},
        {"tool_calls": [call()], **SIGNED},
        {"tool_calls": [call()], "reasoning_details": DETAILS},
        {
            "tool_calls": [call() | {"provider_specific_fields": {"thought_signature": "a"}}],
            "thinking_blocks": THINKING,
        },
    ],
    ids=["gemini-call", "gemini-message", "openrouter", "litellm"],
)
async def test_a_chat_providers_state_goes_back(state, harness, rig, provider):
    url, bodies = await provider(lambda _: completion(**state) if len(bodies) == 1 else completion(content="Done."))
    outcome, trace = await rollout(rig, url, harness=harness, proxy={"history": "as-sent"})
    (echo,) = (message for message in bodies[1]["messages"] if message["role"] == "assistant")
    assert echo == {"role": "assistant", "content": None, **state}
    assert (outcome.stop, causes(trace)) == ("done", [])


async def test_state_goes_back_with_a_reply_that_a_rule_changed(rig, provider):
    first = completion(tool_calls=[call() | SIGNED], reasoning_details=DETAILS)
    url, bodies = await provider(lambda _: first if len(bodies) == 1 else completion(content="Done."))
    await rollout(rig, url, rewrites=[{"on": "tool_call", "pattern": "plum", "replace": "pear"}])
    echo = bodies[1]["messages"][1]
    assert "pear" in echo["tool_calls"][0]["function"]["arguments"]
    assert (echo["tool_calls"][0]["extra_content"], echo["reasoning_details"]) == (SIGNED["extra_content"], DETAILS)


@pytest.mark.parametrize("dialect", ["messages", "responses"])
async def test_it_goes_back_from_a_harness_of_another_dialect_and_follows_a_new_call_id(dialect, rig, provider):
    odd = "functions.bash:0"
    first = completion(tool_calls=[call(odd, "bash") | SIGNED], reasoning_details=[DETAILS[1] | {"id": odd}])
    url, bodies = await provider(lambda _: first if len(bodies) == 1 else completion(content="Done."))
    run = await rig(model={"name": "m", "engine": "endpoint", "base_url": url}, tasksets=chore())
    await converse(dialect, await run.agent(), ["Go."], tool=lambda _: "ok")
    echo = bodies[1]["messages"][1]
    (sent,) = echo["tool_calls"]
    assert sent["id"] != odd and sent["extra_content"] == SIGNED["extra_content"]
    assert echo["reasoning_details"] == [DETAILS[1] | {"id": sent["id"]}]


RESPONSES_ITEMS = [
    {"type": "reasoning", "summary": [], "encrypted_content": "a"},
    {"type": "message", "role": "assistant", "content": "Looking.", "phase": "commentary"},
    {"type": "function_call", "call_id": "c1", "name": "look_up", "arguments": json.dumps(WORD)},
]
MESSAGES_BLOCKS = [*THINKING, {"type": "tool_use", "id": "c1", "name": "look_up", "input": WORD}]
STEPS = [
    {"type": "thought", "signature": "a"},
    {"type": "function_call", "id": "c1", "name": "look_up", "arguments": WORD},
]
PARTS = [{"functionCall": {"id": "c1", "name": "look_up", "args": WORD}, "thoughtSignature": "c2ln+/=="}]
OTHERS = {
    "responses": ("gpt-5", {"output": RESPONSES_ITEMS}, lambda body: body["input"][1:-1], RESPONSES_ITEMS),
    "messages": ("claude", {"content": MESSAGES_BLOCKS}, lambda body: body["messages"][1]["content"], MESSAGES_BLOCKS),
    "interactions": ("gemini-3", {"status": "completed", "steps": STEPS}, lambda body: body["input"][1:-1], STEPS),
    "gemini": (
        "gemini-3",
        {"candidates": [{"content": {"parts": PARTS}, "finishReason": "STOP"}]},
        lambda body: body["contents"][1]["parts"],
        PARTS,
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("dialect", OTHERS)
async def test_the_state_of_every_other_dialect_goes_back(dialect, rig, provider):
    name, reply, echo_in, expected = OTHERS[dialect]
    url, bodies = await provider(lambda _: reply)
    await rollout(rig, url, dialect, name=name, limits={"max_turns": 2})
    assert echo_in(bodies[1]) == expected


def test_a_streamed_replys_state_is_recorded_as_a_whole_ones_is():
    pieces = [{"text": "H", "signature": ""}, {"text": "m.", "signature": None}, {"text": "", "signature": "a"}]
    deltas = [{"reasoning_details": [DETAILS[0] | piece]} for piece in pieces]
    deltas += [{"reasoning_details": DETAILS[1:], **SIGNED}, {"tool_calls": [call() | SIGNED, call("c2")]}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    whole = completion(reasoning_details=DETAILS, tool_calls=[call() | SIGNED, call("c2")], **SIGNED)
    _, expected = DIALECTS["chat"].upstream().parse_reply(None, json.dumps(whole).encode())
    _, streamed = read_stream("chat", sse(*chunks, {"choices": [{"finish_reason": "stop"}]}))
    assert streamed == expected and json.loads(streamed.message.signature)["reasoning_details"][0] == DETAILS[0]


async def test_gemini_takes_a_control_so_the_agents_text_is_still_found_at_fault(rig, provider):
    def answer(body):
        if any("extra_content" not in m["tool_calls"][0] for m in body["messages"] if "tool_calls" in m):
            return UNSIGNED
        if "4711" in json.dumps(body):
            return [{"error": {"code": 400, "message": "Request contains an invalid argument."}}]
        return completion(tool_calls=[call() | SIGNED])

    outcome, _ = await rollout(rig, (await provider(answer))[0])
    assert (outcome.error, outcome.stop, outcome.status) == (None, "crashed", "scored")


def two_rounds(request):
    rounds = sum(message.role == "assistant" for message in request.messages)
    calls = tuple(ToolCall(f"c{rounds}_{n}", "look_up", json.dumps(WORD)) for n in range(12))
    return Message("assistant", tool_calls=calls) if rounds < 2 else Message.of("assistant", "Done.")


def marked_prefixes(body):
    """What Anthropic caches of a request: its blocks up to each mark."""
    blocks = [*body.get("tools", ()), *body.get("system", ()), *(b for m in body["messages"] for b in m["content"])]
    marks = [at for at, block in enumerate(blocks) if block.pop("cache_control", None) == {"type": "ephemeral"}]
    return [blocks[: at + 1] for at in marks], blocks


@pytest.mark.parametrize("harness", ["chat", "bash"])
async def test_anthropic_reads_each_turns_whole_prompt_from_its_cache_on_the_next(harness, rig):
    async with ScriptedEndpoint(two_rounds) as api:
        await rollout(rig, api.url, "messages", harness)
    turns = [marked_prefixes(json.loads(request.body)) for request in api.requests]
    assert len(turns) == 3 and all(len(marked) <= 4 and marked[-1] == whole for marked, whole in turns)
    assert turns[0][1] in turns[1][0] and turns[1][1] in turns[2][0]
    assert turns[0][0][0] == turns[0][1][:-1], "other tasks share all but the task's own words"


@pytest.mark.parametrize(("name", "asks"), [("anthropic/claude-sonnet-4.5", True), ("mistral-large", False)])
async def test_openrouter_is_asked_to_cache_for_anthropics_models(name, asks, rig):
    async with ScriptedEndpoint(two_rounds) as api:
        await rollout(rig, api.url, name=name)
    assert ["cache_control" in json.loads(request.body) for request in api.requests] == [asks] * 3


async def test_a_lone_question_does_not_pay_to_be_cached(rig):
    async with ScriptedEndpoint(lambda _: Message.of("assistant", "4")) as api:
        run = await rig(model=hosted(api, "messages"), tasksets=chore(), harnesses=[{"id": "chat"}])
        await run.play()
    assert [b"cache_control" in request.body for request in api.requests] == [False]
