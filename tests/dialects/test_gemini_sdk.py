"""Google's own SDK against the `gemini` dialect."""

import asyncio
import json
import ssl

import pydantic
import pytest
from google import genai
from google.genai import errors, types

from rollout_farm.dialects.gemini import Gemini
from rollout_farm.dialects.gemini.spelling import json_schema
from rollout_farm.errors import ApiError
from rollout_farm.proxy import server
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.calls import SamplingParams, Thinking
from rollout_farm.trace.messages import Message, ToolCall
from tests.conversations import call, causes, hosted, in_turn, post
from tests.dialects.samples import HISTORY, REQUESTS
from tests.dialects.wire import parse

TASKSETS = [{"id": "arithmetic"}]
each_way = pytest.mark.parametrize("stream", [False, True])


class Count(pydantic.BaseModel):
    number: int
    note: str | None = None


def stock(fruit: str) -> str:
    """Says how many of a fruit are in stock."""
    return f"{fruit}: {len(fruit)}"


def client(url, key="key"):
    no_certificates = {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
    options = {"base_url": url, "client_args": no_certificates, "async_client_args": no_certificates}
    return genai.Client(api_key=key, http_options=options)


async def chat(agent, stream, *prompts, **config):
    """The text of the last reply to each prompt. The SDK runs the tools."""

    def say(session, prompt):
        chunks = session.send_message_stream(prompt) if stream else [session.send_message(prompt)]
        return list(chunks)[-1].text

    with client(agent.url, agent.key) as sdk:
        session = sdk.chats.create(model=agent.model, config=config)
        return [await asyncio.to_thread(say, session, prompt) for prompt in prompts]


@pytest.mark.heavy
@each_way
async def test_a_chat_with_parallel_calls_is_one_branch_of_exact_tokens(stream, rig, monkeypatch):
    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.001)
    calls = call("stock", fruit="fig") + call("stock", fruit="plum")
    run = await rig(script=in_turn(f"<think>Look.</think>{calls}", "<think>Add.</think>7", "Bye."), tasksets=TASKSETS)
    agent = await run.agent()
    config = {"tools": [stock], "system_instruction": "Be brief.", "top_k": 40}
    assert await chat(agent, stream, "How many?", "Thanks.", **config) == ["7", "Bye."]
    trace = await agent.seal()
    assert (len(trace.calls), len(trace.leaves), causes(trace), run.audit().problems) == (3, 1, [], [])
    system, _, asking, *results = trace.messages[:5]
    assert (system.text, asking.reasoning) == ("Be brief.", "Look.")
    assert [(m.tool_call_id, json.loads(m.text)["result"]) for m in results] == [
        (asking.tool_calls[0].id, "fig: 3"),
        (asking.tool_calls[1].id, "plum: 4"),
    ]
    assert trace.tool_lists[0].items[0].parameters["properties"]["fruit"]["type"] == "string"


@pytest.mark.heavy
@each_way
@pytest.mark.parametrize(("provider", "signature"), [("gemini", "c2ln+/8="), ("messages", "not base64!")])
async def test_a_providers_signature_survives_the_sdk(provider, signature, stream, rig):
    first = Message("assistant", tool_calls=(ToolCall("c1", "stock", '{"fruit": "fig"}'),), signature=signature)
    async with ScriptedEndpoint(lambda r: first if len(r.messages) == 1 else Message.of("assistant", "3")) as api:
        agent = await (await rig(model=hosted(api, provider), tasksets=TASKSETS)).agent()
        assert await chat(agent, stream, "How many?", tools=[stock]) == ["3"]
    assert api.requests[1].messages[1].signature.replace("-", "+").replace("_", "/") == signature
    assert api.requests[1].stream == (stream and provider == "gemini") and api.requests[1].model == "scripted"
    assert causes(await agent.seal()) == []


async def test_a_schema_arrives_as_json_schema_and_the_answer_is_parsed():
    config = {"response_mime_type": "application/json", "response_schema": Count}
    async with ScriptedEndpoint(lambda _: Message.of("assistant", '{"number": 3}', reasoning="Hm.")) as api:
        with client(api.url.removesuffix("/v1")) as sdk:
            reply = await asyncio.to_thread(sdk.models.generate_content, model="a/b:7", contents="Go.", config=config)
    (request,) = api.requests
    assert (reply.parsed, request.model) == (Count(number=3), "a/b:7")
    assert [each["type"] for each in request.response_format["properties"].values()] == ["integer", ["string", "null"]]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("asked", "thinking"),
    [
        ({"include_thoughts": True}, Thinking()),
        ({"thinking_budget": 0}, Thinking(enabled=False)),
        ({"thinking_budget": -1}, Thinking(enabled=True)),
        ({"thinking_budget": 512}, Thinking(enabled=True, budget=512)),
        ({"thinking_level": "LOW"}, Thinking(effort="low")),
    ],
)
async def test_no_option_is_dropped_unseen(asked, thinking):
    config = {"thinking_config": asked, "presence_penalty": 0.5, "frequency_penalty": 0, "temperature": 1}
    async with ScriptedEndpoint(lambda _: Message.of("assistant", "Hi")) as api:
        with client(api.url.removesuffix("/v1")) as sdk:
            await asyncio.to_thread(sdk.models.generate_content, model="m", contents="Go.", config=config)
    (request,) = api.requests
    assert (request.thinking, request.other_options) == (thinking, {"generationConfig.presencePenalty": "0.5"})


async def test_a_last_content_of_the_models_is_continued(rig):
    run = await rig(script=lambda _: "The answer is 4.", tasksets=TASKSETS)
    agent = await run.agent()
    contents = ["Add.", types.ModelContent("The answer is")]
    with client(agent.url, agent.key) as sdk:
        await asyncio.to_thread(sdk.models.generate_content, model="m", contents=contents)
    assert run.engine.requests[-1].text.endswith("assistant\nThe answer is")


def test_googles_schemas_become_json_schemas():
    tags = {"type": "ARRAY", "max_items": "3", "items": {"any_of": [{"type": "STRING"}], "nullable": True}}
    given = {"type": "OBJECT", "properties": {"type": {"ref": "#/defs/a"}, "a_b": tags}, "propertyOrdering": ["a_b"]}
    properties = json_schema(given)["properties"]
    assert list(properties.items()) == [
        ("a_b", {"type": "array", "maxItems": 3, "items": {"anyOf": [{"type": "string"}, {"type": "null"}]}}),
        ("type", {"$ref": "#/$defs/a"}),
    ]


async def test_tokens_are_counted_as_the_prompt_will_be_by_an_engine_and_by_a_provider(rig):
    async with ScriptedEndpoint(lambda _: Message.of("assistant", "Hi")) as api:
        for engine in ({"script": lambda _: "Hi"}, {"model": hosted(api, "gemini")}):
            agent = await (await rig(tasksets=TASKSETS, **engine)).agent()
            with client(agent.url, agent.key) as sdk:
                counted = await asyncio.to_thread(sdk.models.count_tokens, model="m", contents="Hello there")
                reply = await asyncio.to_thread(sdk.models.generate_content, model="m", contents="Hello there")
            assert counted.total_tokens == reply.usage_metadata.prompt_token_count > 0


def test_a_count_may_hold_a_whole_request():
    wrapped = json.dumps({"generateContentRequest": REQUESTS["gemini"]}).encode()
    assert Gemini().parse(wrapped).messages == HISTORY


@pytest.mark.parametrize("delay", [0, 0.05])
async def test_an_overflow_reaches_the_sdk_before_or_inside_a_stream(delay, rig, monkeypatch):
    async def script(_):
        await asyncio.sleep(delay)
        raise ApiError("overflow", "prompt is too long")

    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.01 if delay else 60)
    async with ScriptedEndpoint(script) as api:
        agent = await (await rig(model=hosted(api), tasksets=TASKSETS)).agent()
        with pytest.raises(errors.ClientError, match=r"400 INVALID_ARGUMENT.*The input token count exceeds"):
            await chat(agent, True, "Hello")


async def test_a_stream_that_is_not_events_is_refused_with_what_to_do(rig):
    agent = await (await rig(script=lambda _: "Hi", tasksets=TASKSETS)).agent()
    status, said = await post(agent, [], "/v1beta/models/m:streamGenerateContent")
    assert status == 400 and "?alt=sse" in said["error"]["message"]


def test_a_translation_fits_the_sdks_types_and_marks_calls_that_gemini_did_not_make():
    request = Gemini().parse(json.dumps(REQUESTS["gemini"]).encode())
    request.dialect = "chat"
    sent = json.loads(Gemini.upstream().translate(request, HISTORY, "gemini-3", SamplingParams(max_tokens=5)))
    contents = [types.Content.model_validate_json(json.dumps(content)) for content in sent.pop("contents")]
    config = types.GenerateContentConfig.model_validate(sent.pop("generationConfig") | sent)
    assert (config.max_output_tokens, config.tools[0].function_declarations[0].name) == (5, "look")
    assert [bool(part.thought_signature) for part in contents[1].parts] == [False, True, False]
    assert [part.function_response.name for part in contents[2].parts] == ["look", "look"]


def test_calls_and_results_without_ids_are_paired_by_tool_and_order():
    calls = [{"functionCall": {"name": name}} for name in "aba"]
    results = [{"parts": [{"functionResponse": {"name": name, "response": {}}}]} for name in "baa"]
    asking, *answers = parse("gemini", [{"role": "model", "parts": calls}, *results]).messages
    ids = [each.id for each in asking.tool_calls]
    assert len(set(ids)) == 3 and [answer.tool_call_id for answer in answers] == [ids[1], ids[0], ids[2]]


def test_a_blocked_prompt_is_a_refusal():
    blocked = json.dumps({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}).encode()
    assert Gemini.upstream().parse_reply(parse("gemini"), blocked)[1].finish == "refusal"
