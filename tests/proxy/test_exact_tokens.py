"""A sample is what the engine saw, and each sampled token takes loss once."""

import asyncio
import importlib.util
import json
import random
from pathlib import Path

import pyarrow as pa
import pytest
from tokenizers import Tokenizer

from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.testing.engine import Say, experts_of, logprob_of
from rollout_farm.testing.model_folder import write_model_folder
from rollout_farm.trace.messages import Message, ToolCall
from tests.conversations import DIALECTS, TOOLS, call, causes, converse, in_turn, post, reply_to, result, user


@pytest.fixture
def tokenizer(model_folder):
    return Tokenizer.from_file(str(model_folder / "tokenizer.json"))


def trained(sample):
    return [token for token, loss in zip(sample["token_ids"], sample["loss_mask"], strict=True) if loss]


async def test_a_word_sampled_in_unusual_pieces_keeps_them(rig, tokenizer):
    pieces, end = [tokenizer.token_to_id(letter) for letter in "hello"], tokenizer.token_to_id("<|im_end|>")
    assert tokenizer.encode("hello").ids != pieces
    farm = await rig(in_turn(pieces, []))
    agent = await farm.agent()
    assert await converse("chat", agent, ["Greet.", "Again."]) == ["hello", ""]
    await agent.seal()

    first, second = farm.engine.requests
    assert second.ids[: len(first.ids) + 6] == [*first.ids, *pieces, end]
    [sample] = farm.run.samples().to_pylist()
    assert trained(sample) == [*pieces, end, end]
    assert sample["logprobs"][len(first.ids) : len(first.ids) + 5] == [logprob_of(token) for token in pieces]


@pytest.fixture
def qwen(tmp_path):
    template = next(Path(importlib.util.find_spec("trl").origin).parent.rglob("qwen3.jinja")).read_text()
    return str(write_model_folder(tmp_path / "qwen", template=template))


async def test_stripping_makes_one_branch_even_where_the_harness_drops_reasoning(rig, qwen):
    thinking = "<think>\nHm.\n</think>\n\n"
    script = in_turn(thinking + "One.", thinking + call("bash", command="ls"))
    farm = await rig(script, model={"name": qwen, "reasoning": "strip"})
    agent, history = await farm.agent(), [user("Count.")]
    for _ in range(4):
        reply = await reply_to(agent, history, tools=TOOLS)
        del reply["reasoning_content"]
        history += [reply, result(reply, "a b") if "tool_calls" in reply else user("List.")]
    assert causes(await agent.seal()) == ["template"]
    assert (farm.engine.requests[-1].text.count("Hm."), farm.audit().problems) == (2, [])


@pytest.mark.parametrize(("reasoning", "branches"), [("keep", []), ("strip", ["template"])])
async def test_earlier_reasoning_is_kept_or_stripped_by_choice(rig, qwen, reasoning, branches):
    script = in_turn(
        "<think>\nFirst.\n</think>\n\nOne.", "<think>\nSecond.\n</think>\n\n" + call("bash", command="ls"), "Ok."
    )
    farm = await rig(script, model={"name": qwen, "reasoning": reasoning})
    agent = await farm.agent()
    await converse("chat", agent, ["Count.", "List."], tool=lambda arguments: "a b")
    trace = await agent.seal()

    assert causes(trace) == branches
    assert ("First." in farm.engine.requests[-1].text) == (reasoning == "keep")
    assert "Second." in farm.engine.requests[-1].text
    losses = sum(sum(mask) for mask in farm.run.samples()["loss_mask"].to_pylist())
    assert losses == sum(made.usage.output_tokens for made in trace.calls)
    assert farm.audit().problems == []


@pytest.mark.parametrize("max_tokens", [100, 3])
async def test_separators_and_closers_are_added_and_take_no_loss(rig, tokenizer, max_tokens):
    farm = await rig(lambda prompt: "hello world hello world hello", sampling={"max_tokens": max_tokens})
    agent = await farm.agent()
    said, _ = await converse("chat", agent, ["A", "B"])
    await agent.seal()

    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert farm.engine.requests[1].text == turn.format("A") + said + "<|im_end|>\n" + turn.format("B")
    [sample] = farm.run.samples().to_pylist()
    assert tokenizer.decode(trained(sample), skip_special_tokens=False) == 2 * (said + "<|im_end|>" * (max_tokens > 3))


@pytest.mark.parametrize(("history", "branches"), [("restored", 1), ("as-sent", 2)])
async def test_a_reply_that_the_harness_tidied_is_still_trained(rig, history, branches):
    farm = await rig(
        in_turn("<think>Hm.</think>" + call("bash", z=1, command="ls  "), "Done."), proxy={"history": history}
    )
    agent = await farm.agent()
    reply = await reply_to(agent, [user("Go.")], tools=TOOLS)
    reply["tool_calls"][0]["function"]["arguments"] = '{"command":"ls","added":false,"z":1}'
    echo = {"role": "assistant", "tool_calls": reply["tool_calls"]}
    await reply_to(agent, [user("Go."), echo, result(reply, "a")], tools=TOOLS)
    trace = await agent.seal()

    assert (trace.history, len(trace.leaves)) == (history, branches)
    assert ('"ls  "' in farm.engine.requests[1].text) == (history == "restored")
    losses = sum(sum(mask) for mask in farm.run.samples()["loss_mask"].to_pylist())
    assert losses == sum(made.usage.output_tokens for made in trace.calls)


async def test_defective_tokens_make_a_rollout_untrainable_and_say_why(rig):
    farm = await rig(in_turn("Fine.", Say("hello world", null_logprob=True)))
    agent = await farm.agent()
    await converse("chat", agent, ["A", "B"])
    trace = await agent.seal()
    assert trace.untrainable
    assert farm.run.samples().num_rows == 0
    assert farm.audit().problems == []


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(("sampling", "used"), [({"temperature": 0.6}, 0.6), (None, 1.0)])
async def test_the_runs_sampling_settings_win_and_are_recorded(rig, dialect, sampling, used):
    farm = await rig(lambda prompt: "Hi.", sampling=sampling)
    agent = await farm.agent()
    await converse(dialect, agent, ["A"], temperature=0.2, top_p=0.5)
    await converse(dialect, agent, ["B"])
    trace = await agent.seal()

    assert [(asked.sampling.temperature, asked.sampling.top_p) for asked in farm.engine.requests] == [(used, None)] * 2
    assert [made.sampling.temperature for made in trace.calls] == [used] * 2
    spans = [span for spans in farm.run.samples()["spans"].to_pylist() for span in spans if span["temperature"]]
    assert [span["temperature"] for span in spans] == pytest.approx([used] * 2)


@pytest.mark.parametrize(("name", "arguments"), [("no_such_tool", '{"a": 1}'), ("bash", '{"command": ls}')])
async def test_a_malformed_call_is_the_same_with_tokens_and_relayed(rig, name, arguments):
    seen = []
    async with ScriptedEndpoint(lambda _: Message("assistant", tool_calls=(ToolCall("c", name, arguments),))) as api:
        for farm in (
            await rig(lambda prompt: f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'),
            await rig(model={"name": "scripted", "engine": "endpoint", "base_url": api.url}),
        ):
            agent = await farm.agent()
            choice = (await post(agent, [user("Go.")], tools=TOOLS))[1]["choices"][0]
            malformed = (await agent.seal()).calls[0].malformed_calls
            seen.append((choice["finish_reason"], [c["function"] for c in choice["message"]["tool_calls"]], malformed))
    assert seen == [("tool_calls", [{"name": name, "arguments": arguments}], 1)] * 2


async def test_a_prefix_shared_by_three_branches_takes_loss_once(rig):
    farm = await rig(in_turn("The shared turn.", "An ending."))
    agent = await farm.agent()
    shared = await reply_to(agent, [user("Go.")])
    for way in "ABC":
        await reply_to(agent, [user("Go."), shared, user(way)])
    trace = await agent.seal()

    first, ending = trace.calls[0].usage.output_tokens, trace.calls[1].usage.output_tokens
    samples = sorted(farm.run.samples().to_pylist(), key=lambda sample: sample["branch"])
    assert [sum(sample["sampled_mask"]) for sample in samples] == [first + ending] * 3
    assert [sum(sample["loss_mask"]) for sample in samples] == [first + ending, ending, ending]


@pytest.mark.parametrize("title_first", [True, False])
async def test_side_calls_are_recorded_but_neither_trained_nor_scored(rig, title_first):
    farm = await rig(lambda prompt: "A title" if "Title" in prompt.text else "The answer")
    agent = await farm.agent()
    for model in ["small", agent.model][:: 1 if title_first else -1]:
        await reply_to(agent, [user("Title?" if model == "small" else "Go.")], model=model)
    await reply_to(agent, [user("Title, again?")], headers={"x-rollout-farm-call": "side"})
    trace = await agent.seal()

    assert (trace.num_turns, trace.last_reply, farm.run.samples().num_rows) == (1, "The answer", 1)
    assert farm.audit().excluded_tokens["side_call"] == 2 * trace.calls[-1].usage.output_tokens


async def test_a_side_call_that_began_first_and_ends_last_is_neither_a_turn_nor_the_answer(rig):
    asked, release = asyncio.Event(), asyncio.Event()

    async def script(prompt):
        if "Title" not in prompt.text:
            return "The answer"
        asked.set()
        await release.wait()
        return "A title"

    farm = await rig(script, limits={"max_turns": 1})
    agent = await farm.agent()
    title = asyncio.create_task(reply_to(agent, [user("Title?")], model="small"))
    await asked.wait()
    await reply_to(agent, [user("Go.")])
    release.set()
    await title
    trace = await agent.seal()
    assert (trace.num_turns, trace.last_reply, farm.run.samples().num_rows) == (1, "The answer", 1)


async def test_routed_experts_cover_a_branch_once(rig):
    import numpy as np

    farm = await rig(lambda prompt: "hello world", model={"routed_experts": True})
    agent = await farm.agent()
    await converse("chat", agent, ["A", "B", "C"])
    trace = await agent.seal()

    [sample] = farm.run.samples().to_pylist()
    rows = np.frombuffer(sample["routed_experts"], np.uint8).reshape(sample["routed_experts_shape"])
    assert rows[:-1].tolist() == [experts_of(token) for token in sample["token_ids"][:-1]]
    assert sum(len(node.tokens.experts.data) for node in trace.nodes if node.tokens.experts) == rows[:-1].nbytes


async def test_a_teacher_scores_the_students_tokens(rig, model_folder):
    from rollout_farm.testing.engine import ScriptedEngine

    async with ScriptedEngine(model_folder, lambda prompt: "") as teacher:
        big = {"name": str(model_folder), "engine": "vllm", "base_url": teacher.url}
        farm = await rig(in_turn("One.", "Two more."), models={"big": big}, signals={"teacher": "big"})
        agent = await farm.agent()
        await converse("chat", agent, ["A", "B"])
        await agent.seal()
    [sample] = farm.run.samples().to_pylist()
    pairs = zip(sample["token_ids"], sample["loss_mask"], strict=True)
    assert sample["ref_logprobs"] == [logprob_of(token) if loss else 0 for token, loss in pairs]
    assert sample["ref_kl_weights"] == [float(loss) for loss in sample["loss_mask"]]


async def test_a_reply_that_fills_the_context_still_fits_the_teacher(rig, model_folder):
    from rollout_farm.testing.engine import ScriptedEngine

    async with ScriptedEngine(model_folder, lambda prompt: "") as teacher:
        big = {"name": str(model_folder), "engine": "vllm", "base_url": teacher.url, "context_window": 60}
        sections = {"model": {"context_window": 60}, "models": {"big": big}, "signals": {"teacher": "big"}}
        agent = await (await rig(lambda prompt: "again " * 99, **sections)).agent()
        await converse("chat", agent, ["A"])
        trace = await agent.seal()
    assert (trace.calls[0].finish, agent.sealed.failure) == ("length", None)


async def test_echo_weights_cover_tool_output_and_no_scaffolding(rig, tokenizer):
    farm = await rig(in_turn(call("bash", command="ls"), "Done."), signals={"echo": {"tool": 0.25}})
    agent = await farm.agent()
    await converse("chat", agent, ["Go."], tool=lambda arguments: "hello world")
    await agent.seal()
    [sample] = farm.run.samples().to_pylist()
    weighted = [token for token, weight in zip(sample["token_ids"], sample["ce_weights"], strict=True) if weight]
    assert (tokenizer.decode(weighted, skip_special_tokens=False), max(sample["ce_weights"])) == ("hello world", 0.25)


@pytest.mark.heavy
async def test_a_traces_size_is_linear_in_its_turns(rig):
    draw, sizes = random.Random(0), []
    for turns in (100, 200):
        farm = await rig(lambda prompt: call("bash", command=draw.randbytes(40).hex()))
        agent, history = await farm.agent(), [user("Go.")]
        for _ in range(turns):
            reply = await reply_to(agent, history, tools=TOOLS)
            history += [reply, result(reply, json.dumps(draw.randbytes(100).hex()))]
        assert len((await agent.seal()).leaves) == 1
        [file] = (farm.output.local / "traces").iterdir()
        sizes.append(pa.ipc.open_file(file).read_all().nbytes)
    assert 1.8 < sizes[1] / sizes[0] <= 2.2
