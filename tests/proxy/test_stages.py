"""Forced calls, schemas, prefill and stop strings act on the part of a reply that a hosted API applies them to."""

import json
from itertools import compress

import msgspec
import pytest
from tokenizers import Tokenizer

from rollout_farm.store.audit import _check_calls
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.testing.engine import Say, experts_of, logprob_of
from rollout_farm.testing.model_folder import TEMPLATE, write_model_folder
from tests.conversations import BASH, TOOLS, call, causes, hosted, post, reply_to, result, user
from tests.tokens.real_templates import stand_in

SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
TWO_TOOLS = [*TOOLS, {"type": "function", "function": {**BASH, "name": "python"}}]
THOUGHT, JSON, CALL = "Six sevens, as I have always known.</think>", '{"answer": 42}', call("bash", command="ls")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its prompts end inside `<think>`."""
    template = TEMPLATE.replace("assistant\\n' }}{% endif %}", "assistant\\n<think>' }}{% endif %}")
    return {"name": str(write_model_folder(tmp_path_factory.mktemp("thinker"), template=template))}


def turn_of(prompt):
    return prompt.text.rpartition("<|im_start|>assistant\n")[2]


def grammars(farm):
    return [prompt.request.sampling_params.structured_outputs for prompt in farm.engine.requests]


async def sealed(farm, agent):
    """The trace, and the text under each mask of its one sample, which is checked against what the engine saw."""
    trace = await agent.seal()
    [sample] = farm.run.samples().to_pylist()
    ids, last = sample["token_ids"], farm.engine.requests[-1].ids
    assert (ids[: len(last)], farm.audit().problems) == (last, [])
    assert sample["logprobs"] == [logprob_of(t) * on for t, on in zip(ids, sample["sampled_mask"], strict=True)]
    versioned = [s["policy_version"] is not None for s in sample["spans"] for _ in range(s["start"], s["end"])]
    assert versioned == sample["sampled_mask"] == sample["loss_mask"]
    assert sum(sample["loss_mask"]) == sample["rollout_loss_tokens"] == sum(c.usage.output_tokens for c in trace.calls)
    tokenizer = Tokenizer.from_file(f"{agent.model}/tokenizer.json")
    masked = (list(compress(ids, sample[mask] or ())) for mask in ("loss_mask", "constrained_mask"))
    return trace, *(tokenizer.decode(each, skip_special_tokens=False) for each in masked)


FORCED = {
    "/v1/chat/completions": {"tools": TWO_TOOLS, "tool_choice": {"type": "function", "function": {"name": "bash"}}},
    "/v1/messages": {"tools": [{"name": "bash", "input_schema": BASH["parameters"]}], "tool_choice": {"type": "any"}},
    "/v1/responses": {"input": "Go.", "tools": [{"type": "function", **BASH}], "tool_choice": "required"},
    "/v1/interactions": {
        "input": "Go.",
        "tools": [{"type": "function", **BASH}],
        "generation_config": {"tool_choice": "any"},
    },
}


@pytest.mark.parametrize("route", FORCED)
async def test_a_forced_call_follows_the_reasoning_and_its_start_takes_no_loss(rig, thinker, route):
    farm = await rig(lambda p: THOUGHT + (CALL if "<tool_call>" in turn_of(p) else "No."), model=thinker)
    agent = await farm.agent()
    assert (await post(agent, [user("Go.")], route, **FORCED[route]))[0] == 200
    trace, trained, constrained = await sealed(farm, agent)
    reply = trace.conversation[-1]
    assert [(each.name, each.arguments) for each in reply.tool_calls] == [("bash", '{"command": "ls"}')]
    assert (reply.reasoning, reply.text, constrained) == (THOUGHT.removesuffix("</think>"), "", "")
    assert trained.startswith(THOUGHT)
    assert trained.endswith('"ls"}}</tool_call><|im_end|>')
    assert "bash" not in trained


async def test_with_several_tools_the_model_chooses_and_the_branch_goes_on(rig, thinker):
    farm = await rig(lambda p: THOUGHT + call("python", command="1"), model=thinker | {"routed_experts": True})
    agent, history = await farm.agent(), [user("Go.")]
    for _ in range(2):
        reply = await reply_to(agent, history, tools=TWO_TOOLS, tool_choice="required")
        history += [reply, result(reply, "1")]
    trace, trained, _ = await sealed(farm, agent)
    assert (trained.count("python"), "<tool_call>" in trained, causes(trace)) == (2, False, [])
    [sample] = farm.run.samples().to_pylist()
    routed = [expert for token in sample["token_ids"][:-1] for layer in experts_of(token) for expert in layer]
    assert list(sample["routed_experts"])[: len(routed)] == routed

    # The audit sees a forced token that passes for a sampled one.
    node = trace.nodes[trace.calls[0].node]
    node.tokens = msgspec.structs.replace(node.tokens, forced=())
    assert "the reply of call 0 is not what the engine sampled" in _check_calls(trace)


async def test_a_grammar_makes_the_model_name_a_tool_where_an_answer_begins_as_a_call_does(rig, tmp_path):
    muse = stand_in("muse_spark", tmp_path / "muse")
    farm = await rig(lambda prompt: "Well.", model={"name": str(muse.folder)})
    await reply_to(await farm.agent(), [user("Go.")], tools=TWO_TOOLS, tool_choice="required")
    names, rest = json.loads(grammars(farm)[-1]["structural_tag"])["format"]["elements"]
    assert ([each["elements"][0]["value"] for each in names["elements"]], rest) == (
        ["bash", "python"],
        {"type": "any_tokens"},
    )


@pytest.mark.parametrize("thinks", [True, False])
async def test_a_model_that_may_reason_does_so_or_not_as_it_likes(rig, thinks):
    thought = f"<think>{THOUGHT}" * thinks
    farm = await rig(lambda p: thought + (JSON if p.request.sampling_params.structured_outputs else "Well, 42."))
    agent = await farm.agent()
    assert (await reply_to(agent, [user("Go.")], response_format=FORMAT))["content"] == JSON
    assert (await sealed(farm, agent))[1:] == (f"{thought}{JSON}<|im_end|>", f"{JSON}<|im_end|>")


@pytest.mark.parametrize(("asked", "schema"), [(FORMAT, SCHEMA), ({"type": "json_object"}, {"type": "object"})])
async def test_a_schema_holds_the_answer_and_not_the_reasoning(rig, thinker, asked, schema):
    farm = await rig(lambda prompt: THOUGHT + JSON, model=thinker)
    agent = await farm.agent()
    reply = await reply_to(agent, [user("Go.")], response_format=asked)
    assert (reply["content"], reply["reasoning_content"] + "</think>") == (JSON, THOUGHT)
    assert grammars(farm) == [None, {"json": schema}]
    assert (await sealed(farm, agent))[1:] == (f"{THOUGHT}{JSON}<|im_end|>", f"{JSON}<|im_end|>")


async def test_a_schema_leaves_room_for_a_call(rig, thinker):
    farm = await rig(lambda prompt: THOUGHT + (JSON if "<tool_response>" in prompt.text else CALL), model=thinker)
    agent, history = await farm.agent(), [user("Go.")]
    first = await reply_to(agent, history, tools=TOOLS, response_format=FORMAT)
    second = await reply_to(agent, [*history, first, result(first, "42")], tools=TOOLS, response_format=FORMAT)
    assert (first["tool_calls"][0]["function"]["name"], second["content"]) == ("bash", JSON)
    as_json, as_call = json.loads(grammars(farm)[-1]["structural_tag"])["format"]["elements"]
    assert as_json["elements"] == [{"type": "json_schema", "json_schema": SCHEMA}]
    assert as_call["elements"][-1] == {"type": "any_tokens"}
    assert (await sealed(farm, agent))[2] == f"{CALL}<|im_end|>{JSON}<|im_end|>"


async def test_a_model_that_ends_inside_its_reasoning_still_answers(rig, thinker):
    farm = await rig(lambda p: JSON if "</think>" in turn_of(p) else "Hm.", model=thinker | {"routed_experts": True})
    agent = await farm.agent()
    reply = await reply_to(agent, [user("Go.")], response_format=FORMAT)
    assert (reply["reasoning_content"], reply["content"]) == ("Hm.", JSON)
    assert (await sealed(farm, agent))[1] == f"Hm.{JSON}<|im_end|>"


async def test_the_token_limit_covers_all_stages_and_nothing_is_forced_after_it(rig, thinker):
    farm = await rig(lambda prompt: THOUGHT + CALL, model=thinker)
    agent = await farm.agent()
    _, body = await post(agent, [user("Go.")], tools=TOOLS, tool_choice="required", max_tokens=5)
    assert (body["choices"][0]["finish_reason"], body["usage"]["completion_tokens"]) == ("length", 5)
    assert (await sealed(farm, agent))[0].nodes[-1].tokens.forced == ()


async def test_a_pause_under_a_grammar_keeps_the_reasoning(rig, thinker):
    replies = iter([THOUGHT, Say(JSON, abort_after=2), JSON])
    farm = await rig(lambda prompt: next(replies), model=thinker)
    agent = await farm.agent()
    await reply_to(agent, [user("Go.")], response_format=FORMAT)
    assert [turn_of(prompt) for prompt in farm.engine.requests] == ["<think>", *[f"<think>{THOUGHT}"] * 2]
    assert (await sealed(farm, agent))[1] == f"{THOUGHT}{JSON}<|im_end|>"


async def test_a_stop_string_acts_only_after_the_reasoning(rig, thinker):
    replies = iter(["Write END", " last.</think>", "One END two"])
    farm = await rig(lambda prompt: next(replies), model=thinker)
    agent = await farm.agent()
    reply = await reply_to(agent, [user("Go.")], stop=["END"])
    assert (reply["reasoning_content"], reply["content"]) == ("Write END last.", "One ")
    await sealed(farm, agent)


@pytest.mark.parametrize(("thought", "forced"), [("~" * 50, 1), ("~", 0)])
async def test_a_budget_ends_the_reasoning_and_not_the_reply(rig, thinker, thought, forced):
    replies = iter([f"{thought}</think>^^^^^^^^", "^^"])
    farm = await rig(lambda prompt: next(replies), model=thinker)
    agent = await farm.agent()
    _, body = await post(agent, [user("Go.")], "/v1/messages", thinking={"type": "enabled", "budget_tokens": 8})
    assert (body["content"][0]["thinking"], body["stop_reason"]) == (thought[:8], "end_turn")
    assert body["content"][1]["text"] == ("^^" if forced else "^" * 8)
    assert (await sealed(farm, agent))[0].nodes[-1].tokens.num_forced == forced


async def test_tokens_that_we_wrote_between_sampled_ones_have_no_kept_ids(rig, thinker):
    replies = iter(["~" * 50, "^^"])
    farm = await rig(lambda prompt: next(replies), model=thinker, sampling={"top_k": 5})
    agent = await farm.agent()
    await post(agent, [user("Go.")], "/v1/messages", thinking={"type": "enabled", "budget_tokens": 8})
    trace = await agent.seal()
    [sample] = farm.run.samples().to_pylist()
    assert trace.nodes[-1].tokens.forced and farm.audit().problems == []
    assert sample["kept_counts"] == [2 * sampled for sampled in sample["sampled_mask"]]


@pytest.mark.parametrize(
    ("route", "marks", "fields"),
    [
        ("/v1/messages", {}, {}),
        ("/v1/chat/completions", {"prefix": True}, {}),
        ("/v1/chat/completions", {"partial": True}, {}),
        ("/v1/chat/completions", {}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
async def test_a_reply_that_the_client_began_is_continued(rig, thinker, route, marks, fields):
    farm = await rig(lambda prompt: " blue.", model=thinker)
    agent, begun = await farm.agent(), {"role": "assistant", "content": "The sky is"}
    _, body = await post(agent, [user("Go."), begun | marks], route, **fields)
    assert (body["content"][0]["text"] if "content" in body else body["choices"][0]["message"]["content"]) == " blue."
    assert farm.engine.requests[0].text.endswith("Go.<|im_end|>\n<|im_start|>assistant\n<think></think>The sky is")
    await post(agent, [user("Go."), begun | {"content": "The sky is blue."}, user("And the sea?")], route)
    trace, trained, _ = await sealed(farm, agent)
    assert (trace.conversation[1].text, trained, causes(trace)) == ("The sky is blue.", " blue.<|im_end|>" * 2, [])
    assert trace.calls[0].overruled == {}


async def test_our_own_cut_reply_can_be_continued(rig):
    farm = await rig(lambda prompt: "~~~~")
    agent = await farm.agent()
    _, cut = await post(agent, [user("Go.")], "/v1/messages", max_tokens=2)
    await post(agent, [user("Go."), {"role": "assistant", "content": cut["content"]}], "/v1/messages")
    assert farm.engine.requests[1].text == farm.engine.requests[0].text + "~~"
    assert ((await agent.seal()).last_reply, farm.audit().problems) == ("~" * 6, [])


async def test_reasoning_that_the_client_began_is_continued(rig):
    farm = await rig(lambda prompt: " see.</think>4")
    _, body = await post(
        await farm.agent(), [user("Go."), {"role": "assistant", "content": "<think>I"}], "/v1/messages"
    )
    assert turn_of(farm.engine.requests[0]) == "<think>I"
    assert body["content"][-1]["text"] == "4"


async def test_a_begun_reply_is_refused_where_it_cannot_be_continued(rig):
    messages = [user("Go."), {"role": "assistant", "content": "{", "prefix": True}]
    status, body = await post(await (await rig(lambda prompt: "")).agent(), messages, response_format=FORMAT)
    assert (status, body["error"]["param"]) == (400, "prefill")
    async with ScriptedEndpoint(lambda request: None) as api:
        status, body = await post(await (await rig(model=hosted(api))).agent(), messages, "/v1/messages")
    assert (status, "the start of a reply" in body["error"]["message"], api.requests) == (400, True, [])


async def test_tool_choice_none_keeps_reasoning_apart(rig, thinker):
    agent = await (await rig(lambda prompt: THOUGHT + CALL, model=thinker)).agent()
    reply = await reply_to(agent, [user("Go.")], tools=TOOLS, tool_choice="none")
    assert (reply["content"], reply["reasoning_content"] + "</think>") == (CALL, THOUGHT)
