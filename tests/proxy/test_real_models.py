"""The whole path, from an SDK to a shard, with real models on `local` and on real vLLM."""

import asyncio
import base64
import io

import pytest

from rollout_farm.engines.weights import Weights, update_replica
from rollout_farm.testing.model_folder import TEMPLATE
from tests.conversations import DIALECTS, TOOLS, converse, reply_to, user
from tests.engines.calls import metric, until
from tests.engines.reference import write_changed_checkpoint
from tests.fixtures.engines import running

pytestmark = pytest.mark.heavy
each_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@pytest.fixture(scope="module")
def reference(smollm):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)


def mean_error(model, ids, sample, temperature, column="logprobs"):
    import torch

    ids, mask = torch.tensor(ids), torch.tensor(sample["loss_mask"])[1:]
    with torch.inference_mode():
        logprobs = torch.log_softmax(model(ids[None]).logits[0, :-1] / temperature, -1).gather(1, ids[1:, None])[:, 0]
    return (logprobs - torch.tensor(sample[column])[1:])[mask].abs().mean().item()


@each_dialect
@pytest.mark.parametrize("engine", ["local_smollm", "vllm_smollm"])
async def test_the_shards_logprobs_follow_from_the_stored_ids_alone(rig, request, reference, engine, dialect):
    farm = await rig(model=request.getfixturevalue(engine).attached, sampling={"temperature": 0.6, "max_tokens": 20})
    farm.host.samplers["policy"].engine._takes_seeds = True  # Safe with one short prompt, and the test then repeats.
    agent = await farm.agent()
    await converse(dialect, agent, ["Tell me about cats.", "And dogs?", "Which is better?"], stream=dialect != "chat")
    assert (await agent.seal()).num_turns == 3

    [sample] = farm.run.samples().to_pylist()
    ids = sample["token_ids"]
    assert mean_error(reference, ids, sample, 0.6) < 0.05
    assert mean_error(reference, [ids[0], *ids[:-1]], sample, 0.6) > 0.5
    assert mean_error(reference, ids, sample, 1.0) > 0.05
    assert farm.audit().problems == []


async def test_a_real_teachers_logprobs_follow_from_the_ids(rig, reference, local_smollm):
    sections = {"models": {"big": local_smollm.attached}, "signals": {"teacher": "big"}}
    farm = await rig(model=local_smollm.attached, sampling={"temperature": 0.5, "max_tokens": 12}, **sections)
    agent = await farm.agent()
    await converse("chat", agent, ["Tell me about cats.", "And dogs?"])
    await agent.seal()
    [sample] = farm.run.samples().to_pylist()
    assert mean_error(reference, sample["token_ids"], sample, 1.0, "ref_logprobs") < 0.01
    assert mean_error(reference, sample["token_ids"], sample, 1.0) > 0.05


async def test_smolvlm_images_have_the_tokens_that_it_saw(rig, smolvlm):
    from PIL import Image
    from tokenizers import Tokenizer

    file = io.BytesIO()
    Image.new("RGB", (256, 32), "red").save(file, "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    with running(name=smolvlm) as server:
        farm = await rig(model=server.attached, sampling={"temperature": 0, "max_tokens": 8})
        agent = await farm.agent()
        texts = await converse("chat", agent, [[image, {"type": "text", "text": "What colour is this?"}], "Sure?"])
    trace = await agent.seal()

    assert "red" in texts[0].lower()
    [sample] = farm.run.samples().to_pylist()
    placeholder = Tokenizer.from_file(f"{smolvlm}/tokenizer.json").token_to_id("<image>")
    assert sample["mm_token_type_ids"] == [int(token == placeholder) for token in sample["token_ids"]]
    assert sum(sample["mm_token_type_ids"]) >= 64
    assert (sample["images"], trace.untrainable, farm.audit().problems) == ([file.getvalue()], None, [])


async def test_vllm_for_the_cpu_gets_no_seed_and_so_survives_a_prompt_of_several_chunks(rig, vllm_smollm):
    agent = await (await rig(model=vllm_smollm.attached, sampling={"max_tokens": 2})).agent()
    await converse("chat", agent, ["word " * 600])
    [call] = (await agent.seal()).calls
    assert (call.usage.input_tokens > 512, call.sampling.seed) == (True, None)


async def test_a_reload_of_real_vllm_in_the_middle_of_a_reply_gives_one_sample_with_two_version_spans(
    rig, vllm_smollm, smollm, tmp_path
):
    server, weights = vllm_smollm, Weights(1, path=str(write_changed_checkpoint(smollm, tmp_path)))
    farm = await rig(model=server.attached, sampling={"temperature": 0, "max_tokens": 64})
    agent, before = await farm.agent(), await metric(server.url, "generation_tokens_total", farm.http)

    async def under_way():
        return await metric(server.url, "generation_tokens_total", farm.http) >= before + 4

    talking = asyncio.create_task(converse("messages", agent, ["Write a long story about a lighthouse."], stream=True))
    await until(under_way)
    try:
        await update_replica(server.url, weights, server.model, server.key, farm.http)
        await talking
    finally:
        await update_replica(server.url, Weights(0, path=smollm), server.model, server.key, farm.http)
    await agent.seal()

    [sample] = farm.run.samples().to_pylist()
    old, new = (span for span in sample["spans"] if span["policy_version"] is not None)
    assert (old["policy_version"], new["policy_version"], old["end"]) == (0, 1, new["start"])
    assert new["end"] - old["start"] == sum(sample["loss_mask"])
    assert farm.audit().problems == []


@pytest.fixture
def reasoning_template(tmp_path):
    """SmolLM2 has seen neither these tools nor reasoning, so whatever order there is in its reply is our doing."""
    text = TEMPLATE.replace("assistant\\n' }}{% endif %}", "assistant\\n<think>' }}{% endif %}")
    (file := tmp_path / "template.jinja").write_text(text)
    return {"chat_template": str(file)}


@pytest.mark.parametrize("engine", ["local_smollm", "vllm_smollm"])
async def test_a_forced_call_follows_reasoning_and_only_sampled_tokens_take_loss(
    rig, request, reference, reasoning_template, engine
):
    model = request.getfixturevalue(engine).attached | reasoning_template
    farm = await rig(model=model, sampling={"temperature": 0.6, "max_tokens": 16})
    agent = await farm.agent()
    reply = await reply_to(agent, [user("List files.")], tools=TOOLS, tool_choice="required", thinking_token_budget=6)
    trace = await agent.seal()

    [sample] = farm.run.samples().to_pylist()
    assert reply["tool_calls"][0]["function"]["name"] == "bash"
    assert sum(sample["loss_mask"]) == trace.calls[0].usage.output_tokens <= 16
    assert mean_error(reference, sample["token_ids"], sample, 0.6) < 0.1
    assert (sample["constrained_mask"], farm.audit().problems) == (None, [])


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "with tools"])
async def test_vllm_holds_only_the_answer_to_a_schema(rig, vllm_smollm, reference, reasoning_template, tools):
    farm = await rig(model=vllm_smollm.attached | reasoning_template, sampling={"temperature": 0, "max_tokens": 32})
    agent, schema = await farm.agent(), {"type": "string", "enum": ["teal", "mauve"]}
    form = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
    reply = await reply_to(agent, [user("Name a colour.")], tools=tools, response_format=form, thinking_token_budget=6)
    await agent.seal()

    called = [call["function"]["name"] for call in reply.get("tool_calls", ())]
    assert (tools and called[:1] == ["bash"]) or reply["content"].strip() in ('"teal"', '"mauve"')
    [sample] = farm.run.samples().to_pylist()
    free = [loss > marked for loss, marked in zip(sample["loss_mask"], sample["constrained_mask"], strict=True)]
    assert mean_error(reference, sample["token_ids"], sample | {"loss_mask": free}, 1.0) < 0.1
    assert mean_error(reference, sample["token_ids"], sample | {"loss_mask": sample["constrained_mask"]}, 1.0) > 0.2
    assert (bool(reply["reasoning_content"]), farm.audit().problems) == (True, [])
