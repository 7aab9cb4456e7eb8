"""The official SDKs, through each dialect, against each kind of engine."""

import json

import pytest

from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.messages import Message, ToolCall
from tests.conversations import DIALECTS, call, client_for, converse, hosted, in_turn

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def shell(arguments):
    return f"ran {json.loads(arguments)['command']}"


@pytest.mark.heavy
@each_dialect
@streamed_or_not
async def test_a_tool_conversation_is_one_branch_of_exact_tokens(rig, dialect, stream):
    two_calls = "Both." + call("bash", command="pwd") + call("bash", command="id")
    farm = await rig(in_turn("<think>Look.</think>" + call("bash", command="ls"), two_calls, "Done.", "Welcome."))
    agent = await farm.agent()
    texts = await converse(dialect, agent, ["Look around.", "Thanks."], stream=stream, tool=shell)
    trace = await agent.seal()

    assert texts == ["", "Both.", "Done.", "Welcome."]
    assert [m.text for m in trace.conversation if m.role == "tool"] == ["ran ls", "ran pwd", "ran id"]
    [sample] = farm.run.samples().to_pylist()
    for asked, made in zip(farm.engine.requests, trace.calls, strict=True):
        assert sample["token_ids"][: len(asked.ids)] == asked.ids
        assert made.usage.input_tokens == len(asked.ids)
    assert sum(sample["loss_mask"]) == sum(made.usage.output_tokens for made in trace.calls)
    assert "<think>Look.</think>" in farm.engine.requests[-1].text
    assert farm.audit().problems == []


@each_dialect
@streamed_or_not
@pytest.mark.parametrize("provider", DIALECTS)
async def test_a_tool_conversation_with_a_hosted_api_is_one_branch(rig, dialect, stream, provider):
    def script(request):
        if (turn := sum(message.role == "tool" for message in request.messages)) < 2:
            return Message("assistant", tool_calls=(ToolCall(f"call_{turn}", "bash", f'{{"command": "ls {turn}"}}'),))
        return Message.of("assistant", "Done.")

    async with ScriptedEndpoint(script) as api:
        farm = await rig(model=hosted(api, provider))
        agent = await farm.agent()
        texts = await converse(dialect, agent, ["Look around."], stream=stream, tool=shell)
    trace = await agent.seal()

    assert texts == ["", "", "Done."]
    assert {request.dialect for request in api.requests} == {provider}
    assert [m.text for m in api.requests[-1].messages if m.role == "tool"] == ["ran ls 0", "ran ls 1"]
    assert (len(trace.leaves), trace.num_turns, trace.last_reply) == (1, 3, "Done.")
    assert farm.audit().problems == []


@streamed_or_not
async def test_previous_response_id_continues_the_branch(rig, stream):
    farm = await rig(in_turn("One.", "Two."))
    agent, stranger = await farm.agent(), await farm.agent()
    async with client_for("responses", agent) as client:
        first = await client.responses.create(model=agent.model, input="Count.", stream=stream)
        first = [event async for event in first][-1].response if stream else first
        second = await client.responses.create(model=agent.model, input="More.", previous_response_id=first.id)
    async with client_for("responses", stranger) as client:
        with pytest.raises(Exception, match="not found"):
            await client.responses.create(model=agent.model, input="More.", previous_response_id=first.id)
    trace = await agent.seal()
    assert second.output_text == "Two."
    assert [message.text for message in trace.conversation] == ["Count.", "One.", "More.", "Two."]


async def test_count_tokens_is_what_the_call_then_uses(rig):
    agent = await (await rig(lambda prompt: "Hi.")).agent()
    asked = {"model": agent.model, "system": "Be brief.", "messages": [{"role": "user", "content": "Hello there."}]}
    async with client_for("messages", agent) as client:
        counted = await client.messages.count_tokens(**asked)
        usage = (await client.messages.create(**asked, max_tokens=10)).usage
    assert counted.input_tokens == usage.input_tokens + (usage.cache_read_input_tokens or 0) > 5
    assert len((await agent.seal()).calls) == 1


@pytest.mark.parametrize("dialect", ["chat", "messages"])
async def test_models_are_listed_for_both_sdks(rig, dialect):
    agent = await (await rig(lambda prompt: "Hi.")).agent()
    async with client_for(dialect, agent) as client:
        assert [model.id async for model in client.models.list()] == [agent.model]


@each_dialect
async def test_an_image_is_stored_with_the_tokens_that_the_engine_gave_it(rig, dialect):
    url = "data:image/png;base64,AAAA"
    text = {"type": "input_text" if dialect == "responses" else "text", "text": "What is this?"}
    image = {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    }[dialect]
    farm = await rig(in_turn("A dot.", "Again a dot."))
    agent = await farm.agent()
    await converse(dialect, agent, [[image, text], [text, image]])
    trace = await agent.seal()

    [sample] = farm.run.samples().to_pylist()
    sent = farm.engine.requests[-1]
    assert [part.url for part in sent.request.content_parts] == [url, url]
    assert trace.calls[-1].usage.input_tokens == len(sent.ids) - 2 + sum(sample["mm_token_type_ids"])
    assert sum(sample["mm_token_type_ids"]) >= 8
    assert len(sample["images"]) == 1
    assert farm.audit().problems == []
