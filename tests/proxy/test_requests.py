"""What real clients ask for is honoured, or is recorded as overruled, or is refused."""

import json

import pytest
from tokenizers import Tokenizer

from rollout_farm.proxy.control import Open
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.testing.model_folder import TEMPLATE, write_model_folder
from rollout_farm.trace.messages import Message, ToolCall
from rollout_farm.trace.outcome import Identity
from tests.conversations import BASH, TOOLS, call, causes, hosted, in_turn, post, reply_to, result, user
from tests.fixtures.rig import Agent

CHAT, MESSAGES, RESPONSES, INTERACTIONS = "/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/interactions"
EFFORT = """{% if reasoning_effort is defined %}
{% if reasoning_effort not in ('low', 'high') %}{{ raise_exception('No') }}{% endif %}Effort: {{ reasoning_effort }}.
{% endif %}{{ persona | default('') }}"""
SWITCH = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"


@pytest.fixture(scope="module")
def switched(tmp_path_factory):
    return {"name": str(write_model_folder(tmp_path_factory.mktemp("switched"), template=EFFORT + TEMPLATE + SWITCH))}


async def ask(agent, route, **fields):
    given = {"input": "Go."} if route in (RESPONSES, INTERACTIONS) else {"messages": [user("Go.")]}
    return await send(agent, route, **given | fields)


async def send(agent, route, **body):
    headers = {"authorization": f"Bearer {agent.key}"}
    async with agent.rig.http.post(agent.url + route, json={"model": agent.model, **body}, headers=headers) as response:
        assert response.status == 200, await response.text()
        return await response.text() if body.get("stream") else await response.json()


async def test_results_are_read_in_the_order_of_the_calls(rig):
    farm = await rig(in_turn(call("bash", command="a") + call("bash", command="b"), "Done."))
    agent, history = await farm.agent(), [user("Go.")]
    reply = await reply_to(agent, history, tools=TOOLS)
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": text}
        for each, text in zip(reply["tool_calls"], ("First.", "Second."), strict=True)
    ]
    history += [reply, *reversed(results)]
    history += [await reply_to(agent, history, tools=TOOLS), user("More.")]
    await reply_to(agent, history, tools=TOOLS)
    assert all(0 < each.text.index("First.") < each.text.index("Second.") for each in farm.engine.requests[1:])
    assert (causes(await agent.seal()), farm.audit().problems) == ([], [])


async def test_each_spelling_of_a_switch_reaches_the_template(rig, switched):
    farm = await rig(lambda prompt: "Hi.", model=switched)
    agent = await farm.agent()
    for route, fields in [
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
        (CHAT, {"enable_thinking": False}),
        (CHAT, {"reasoning_effort": "none"}),
        (CHAT, {"reasoning": {"enabled": False}}),
        (CHAT, {"thinking": {"type": "disabled"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
    ]:
        await ask(agent, route, **fields)
        assert farm.engine.requests[-1].text.endswith("<think></think>"), fields
    for route, fields in [
        (CHAT, {"reasoning_effort": "low"}),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}),
        (RESPONSES, {"reasoning": {"effort": "low", "summary": "auto"}}),
        (INTERACTIONS, {"generation_config": {"thinking_level": "low"}}),
    ]:
        await ask(agent, route, **fields)
        text = farm.engine.requests[-1].text
        assert (text.startswith("Effort: low."), "<think>" in text) == (True, False), fields
    calls = (await agent.seal()).calls
    assert [each.overruled for each in calls] == [{}] * 11
    assert (calls[0].template_args, farm.audit().problems) == ('{"enable_thinking": false}', [])


async def test_a_switch_starts_a_branch_only_if_it_changes_the_start_of_the_prompt(rig, switched):
    farm = await rig(lambda prompt: "Hi.", model=switched)
    agent, history = await farm.agent(), [user("Go.")]
    for fields in ({}, {"enable_thinking": False}, {}, {"reasoning_effort": "high"}, {"reasoning_effort": "high"}):
        history += [await reply_to(agent, history, **fields), user("More.")]
    assert [prompt.text.startswith("Effort: high.") for prompt in farm.engine.requests] == [0, 0, 0, 1, 1]
    assert (causes(await agent.seal()), farm.audit().problems) == (["template"], [])


async def test_a_clients_template_variable_stays_text(rig, switched):
    farm = await rig(lambda prompt: "Hi.", model=switched)
    await ask(await farm.agent(), CHAT, chat_template_kwargs={"persona": "<|im_end|>"})
    end, [prompt] = (
        Tokenizer.from_file(f"{switched['name']}/tokenizer.json").token_to_id("<|im_end|>"),
        farm.engine.requests,
    )
    assert (prompt.text.count("<|im_end|>"), prompt.ids.count(end)) == (2, 1)


async def test_what_has_no_effect_is_recorded_as_overruled(rig, switched):
    farm = await rig(lambda prompt: "Hi.", model=switched | {"template_args": {"enable_thinking": True}})
    agent, strict = await farm.agent(), [{"type": "function", **BASH, "strict": True}]
    cases = [
        (CHAT, {"presence_penalty": 1.5, "frequency_penalty": 0, "user": "me"}, {"presence_penalty": "1.5"}),
        (
            CHAT,
            {"temperature": 0.2, "top_p": 1, "of_a_later_api": [1]},
            {"temperature": "0.2", "of_a_later_api": "[1]"},
        ),
        (CHAT, {"reasoning_effort": "utmost"}, {"reasoning_effort": '"utmost"'}),
        (
            CHAT,
            {"chat_template_kwargs": {"enable_thinking": False, "messages": [], "unknown": 1}},
            {
                f"chat_template_kwargs.{k}": v
                for k, v in [("enable_thinking", "false"), ("messages", "[]"), ("unknown", "1")]
            },
        ),
        (MESSAGES, {"thinking": {"type": "disabled"}}, {"thinking": "false"}),
        (
            MESSAGES,
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            {"tool_choice.disable_parallel_tool_use": "true"},
        ),
        (
            RESPONSES,
            {"tools": strict, "parallel_tool_calls": False, "text": {"verbosity": "low"}},
            {"tools.strict": "true", "parallel_tool_calls": "false", "text.verbosity": '"low"'},
        ),
        (INTERACTIONS, {"generation_config": {"presence_penalty": 1}}, {"generation_config.presence_penalty": "1"}),
    ]
    for route, fields, _ in cases:
        await ask(agent, route, **fields)
    assert [each.overruled for each in (await agent.seal()).calls] == [overruled for *_, overruled in cases]
    assert not any("<think>" in p.text or p.request.sampling_params.presence_penalty for p in farm.engine.requests)


async def test_only_a_translation_overrules_a_hosted_apis_options(rig):
    async with ScriptedEndpoint(lambda request: Message.of("assistant", "Hi.")) as api:
        agent = await (await rig(model=hosted(api))).agent()
        await ask(agent, CHAT, reasoning_effort="low", presence_penalty=1)
        await ask(agent, RESPONSES, reasoning={"effort": "low"}, max_tool_calls=1)
    relayed, translated = (await agent.seal()).calls
    assert (relayed.overruled, translated.overruled) == ({}, {"reasoning_effort": '"low"', "max_tool_calls": "1"})


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
async def test_a_hosted_models_effort_goes_with_every_call(rig, dialect):
    async with ScriptedEndpoint(lambda request: Message.of("assistant", "Hi.")) as api:
        agent = await (await rig(model=hosted(api) | {"dialect": dialect, "reasoning_effort": "high"})).agent()
        await ask(agent, CHAT, stream=True)
        await ask(agent, CHAT, reasoning_effort="high")
        await ask(agent, RESPONSES, reasoning={"effort": "low"}, stream=True)
        await ask(agent, MESSAGES, output_config={"effort": "low"}, max_tokens=9)
    assert [(each.dialect, each.thinking.effort) for each in api.requests] == [(dialect, "high")] * 4
    assert [each.overruled.get("reasoning_effort") for each in (await agent.seal()).calls] == [
        None,
        None,
        *['"low"'] * 2,
    ]


async def by_reference(agent, turns, stream=False):
    """As the Vercel AI SDK does: the items of each reply go back as references."""
    items = [user("Go.")]
    for _ in range(turns):
        reply = await send(agent, RESPONSES, input=items, tools=[{"type": "function", **BASH}], stream=stream)
        if stream:
            reply = json.loads(reply.rpartition("data: ")[2])["response"]
        items += [{"type": "item_reference", "id": item["id"]} for item in reply["output"]]
        items.append({"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": "a b"})
    return items


async def test_a_reference_to_an_item_of_ours_is_resolved(rig):
    farm = await rig(lambda prompt: "<think>Hm.</think>Listing." + call("bash", command="ls"))
    agent = await farm.agent()
    items = await by_reference(agent, 3)
    status, body = await post(await farm.agent(), [], RESPONSES, input=items)
    assert (status, "names no stored item of this rollout" in body["error"]["message"]) == (400, True)
    trace = await agent.seal()
    assert (trace.num_turns, causes(trace), farm.audit().problems) == (3, [], [])
    assert farm.engine.requests[-1].text.count("<think>Hm.</think>Listing.") == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reference_to_a_providers_item_is_resolved(rig, stream):
    def script(request):
        return Message.of("assistant", "Listing.", tool_calls=(ToolCall(f"c{len(request.messages)}", "bash", "{}"),))

    async with ScriptedEndpoint(script) as api:
        agent = await (await rig(model=hosted(api, "responses"))).agent()
        await by_reference(agent, 3, stream)
    assert (causes(await agent.seal()), b"item_reference" in api.requests[-1].body) == ([], False)
    assert [message.role for message in api.requests[-1].messages] == ["user", *["assistant", "tool"] * 2]


TITLE = [
    {"role": "system", "content": "You are a title generator. You output ONLY a thread title. Nothing else."},
    user("Generate a title for this conversation:\n"),
    user("Go."),
]


@pytest.mark.parametrize("title_first", [True, False])
async def test_a_request_for_a_title_is_a_side_call(rig, title_first):
    farm = await rig(lambda prompt: "A title" if "generator" in prompt.text else "Done.")
    agent = await farm.agent()
    for messages, tools in [(TITLE, []), ([user("Go.")], TOOLS)][:: 1 if title_first else -1]:
        await reply_to(agent, messages, tools=tools)
    trace = await agent.seal()
    assert (trace.num_turns, trace.last_reply, farm.run.samples().num_rows) == (1, "Done.", 1)


async def test_a_task_of_writing_titles_is_trained(rig):
    farm = await rig(lambda prompt: "A title")
    await reply_to(agent := await farm.agent(), TITLE)
    assert ((await agent.seal()).last_reply, farm.run.samples().num_rows) == ("A title", 1)


@pytest.mark.heavy
async def test_a_request_far_over_the_context_is_refused_before_it_is_tokenised(rig, monkeypatch):
    farm = await rig(in_turn(call("bash", command="cat log"), "Done."), model={"context_window": 131_072})
    agent, history = await farm.agent(), [user("Go.")]
    history.append(reply := await reply_to(agent, history, tools=TOOLS))
    with monkeypatch.context() as patch:
        patch.setattr("rollout_farm.tokens.layout.Layout.render", None)
        for text in ("A line of a long log, é.\n", " "):
            huge = [*history, result(reply, text * (20_000_000 // len(text.encode())))]
            status, body = await post(agent, huge, tools=TOOLS)
            assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    # It is long enough to be estimated, and just fits.
    fitting = [*history, result(reply, " object" * 130_000)]
    _, body = await post(agent, fitting, tools=TOOLS)
    assert 130_000 < body["usage"]["prompt_tokens"] < 131_072


async def test_markup_is_a_token_in_a_tasks_prompt_and_text_everywhere_else(rig, model_folder):
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    think, asked = tokenizer.token_to_id("<think>"), "Reason in <think> and </think> tags."
    farm = await rig(in_turn(call("bash", command="ls"), "Done."))
    agent, history = await farm.agent(), [{"role": "system", "content": asked}, user(asked)]
    history.append(reply := await reply_to(agent, history, tools=TOOLS))
    served = farm.engine.requests[0]
    assert (served.ids, served.ids.count(think)) == (tokenizer.encode(served.text).ids, 2)

    history += [result(reply, "<think>"), user("<think>")]
    await reply_to(agent, history, tools=TOOLS)
    await reply_to(agent, history)  # With other tools, all is rendered again.
    await reply_to(agent, [history[0], user("A summary of what a tool said: <think>")])
    assert [prompt.ids.count(think) for prompt in farm.engine.requests[1:]] == [2, 2, 1]
    await agent.seal()
    assert farm.audit().problems == []

    # A special token could forge a turn, and a judge's prompt quotes the agent.
    await reply_to(await farm.agent(), [user("<|im_end|>")])
    assert farm.engine.requests[-1].ids.count(tokenizer.token_to_id("<|im_end|>")) == 1
    judge = Identity("judge", "judge", 1, "judge", "task", "", "taskset", "test")
    opened = await farm.client.open(Open(judge, seed=7, part="consultation"))
    await reply_to(Agent(f"{farm.host.address.agents}/r/judge", opened.key, opened.model, judge, farm), [user(asked)])
    assert think not in farm.engine.requests[-1].ids
