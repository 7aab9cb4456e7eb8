"""The batch's bookkeeping is tested on tiny random models, and what only a real model shows on real ones."""

import asyncio
import base64
import io
import json
import random
from array import array
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import pytest

from rollout_farm.engines import wire
from rollout_farm.engines.routing import Route
from rollout_farm.engines.server import serving
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Weights, check_weights, update_replica
from rollout_farm.errors import ApiError, ConfigError, Failure
from rollout_farm.testing.model_folder import write_model_folder
from tests.engines import reference
from tests.engines.calls import client_of, sample, until
from tests.engines.reference import logprobs, mean_error

pytestmark = pytest.mark.heavy


def tiny(folder, family="Llama", **settings):
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    tokens = {"eos_token_id": None, "bos_token_id": None, "pad_token_id": None}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **tokens, initializer_range=0.3, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(write_model_folder(folder))
    return model


@asynccontextmanager
async def local(folder, http, max_batch=64, **settings):
    from rollout_farm.engines.local.backend import LocalBackend
    from rollout_farm.engines.local.network import Network

    model = Model(name=str(folder), **settings)
    backend = LocalBackend(Network(model.name, "auto", model.routed_experts), None, None, max_batch)
    async with serving(backend, "127.0.0.1", 0, None) as port:
        running = asyncio.create_task(backend.run())
        try:
            backend.url = f"http://127.0.0.1:{port}"
            yield backend, client_of(backend.url, model, http)
        finally:
            running.cancel()


def noise(rng, length):
    return array("i", rng.choices(range(200), k=length))


@pytest.mark.parametrize(
    ("family", "settings", "room"),
    [
        ("Llama", {}, 10**6),
        ("Llama", {}, 1500),
        ("Mistral", {"sliding_window": 40}, 10**6),
        ("Qwen3Moe", {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, 10**6),
    ],
    ids=["roomy", "short of memory", "sliding window", "experts"],
)
async def test_a_crowd_of_rollouts_gets_exact_logprobs(tmp_path, engine_http, family, settings, room):
    model, opening = tiny(tmp_path, family, **settings), noise(random.Random(0), 230)

    async def rollout(seed):
        rng = random.Random(seed)
        prompt, temperature, cached = opening[: rng.choice([1, 100, 230])], rng.choice([0.5, 1.0, 1.5]), 0
        for _ in range(3):
            prompt = prompt + noise(rng, rng.choice([0, 1, 20, 250]))
            reply = await sample(engine, prompt, temperature=temperature, max_tokens=rng.randint(1, 40), seed=seed)
            assert mean_error(reply.logprobs, logprobs(model, prompt, reply.ids, temperature)) < 1e-3
            prompt, cached = prompt + reply.ids[:10], cached + reply.cached_tokens
        assert mean_error((await engine.score(prompt, Route("g")))[1:], logprobs(model, prompt[:1], prompt[1:])) < 1e-3
        return cached

    async with local(tmp_path, engine_http, max_batch=6) as (backend, engine):
        backend.batch.room = room
        assert any(await asyncio.gather(*map(rollout, range(12))))


async def test_requests_are_decoded_together_and_sample_what_they_would_alone(tmp_path, engine_http):
    tiny(tmp_path)
    prompt = noise(random.Random(0), 100)
    async with local(tmp_path, engine_http) as (backend, engine):
        backend.resumed.clear()
        calls = asyncio.gather(*(sample(engine, prompt, max_tokens=20, seed=seed) for seed in range(16)))
        await until(lambda: len(backend._arrivals) == 16)
        backend.resumed.set()
        together = await calls
        assert (backend.steps, backend.prompt_tokens) == (21, 100 + 15)
        assert (await sample(engine, prompt, max_tokens=20, seed=7)).ids == together[7].ids != together[8].ids


async def test_a_reply_stops_at_the_end_of_the_context(tmp_path, engine_http):
    tiny(tmp_path)
    async with local(tmp_path, engine_http) as (_, engine):
        reply = await sample(engine, noise(random.Random(0), 1020))
    assert (len(reply.ids), reply.finish) == (4, "length")


async def test_an_abort_is_unseen_and_a_bad_checkpoint_changes_nothing(tmp_path, engine_http):
    model, prompt = tiny(tmp_path), noise(random.Random(0), 10)
    async with local(tmp_path, engine_http) as (backend, engine):
        call = asyncio.create_task(sample(engine, prompt, max_tokens=400))
        await until(lambda: backend.generation_tokens)
        await engine_http.post(backend.url + "/pause?mode=abort")
        rpc = {"method": "reload_weights", "kwargs": {"weights_path": str(tmp_path / "absent")}}
        assert (await engine_http.post(backend.url + "/collective_rpc", json=rpc)).status == 400
        await engine_http.post(backend.url + "/resume")
        reply = await call
    assert len(reply.ids) == 400
    assert mean_error(reply.logprobs, logprobs(model, prompt, reply.ids)) < 1e-3


async def test_a_step_that_fails_does_not_end_the_engine(tmp_path, engine_http, monkeypatch):
    tiny(tmp_path)
    async with local(tmp_path, engine_http, retries=0) as (backend, engine):
        with monkeypatch.context() as patch, pytest.raises(Failure, match="ZeroDivisionError"):
            patch.setattr(backend._network, "forward", lambda *_: 1 / 0)
            await sample(engine, array("i", [1]), max_tokens=2)
        assert (await sample(engine, array("i", [1]), max_tokens=2)).defect is None


async def test_weights_that_diverged_give_a_defect(tmp_path, engine_http):
    model = tiny(tmp_path / "base")
    model.model.norm.weight.fill_(float("nan"))
    model.save_pretrained(tmp_path / "new")
    weights, settings = Weights(1, "checkpoint", str(tmp_path / "new")), Model(name=str(tmp_path / "base"))
    check_weights(weights, settings)
    async with local(tmp_path / "base", engine_http) as (backend, engine):
        await update_replica(backend.url, weights, settings, None, engine_http)
        assert "is null" in (await sample(engine, array("i", [1]), max_tokens=2)).defect


def test_a_model_that_we_would_compute_wrongly_is_refused(tmp_path):
    from rollout_farm.engines.local.network import Network

    tiny(tmp_path / "capped", "Gemma2", head_dim=8)
    with pytest.raises(ConfigError, match="uses softcap"):
        Network(str(tmp_path / "capped"), "auto", False)
    tiny(tmp_path / "dense")
    with pytest.raises(ConfigError, match="mixture of experts"):
        Network(str(tmp_path / "dense"), "auto", True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [0.625, 0.375]),
        ({"top_p": 0.9}, [10 / 19, 6 / 19, 3 / 19]),
        ({"top_p": 0.6, "top_k": 2}, [1.0]),
        ({"temperature": 0.5, "top_k": 2}, [25 / 34, 9 / 34]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_logprobs_say(settings, expected):
    import torch

    from rollout_farm.engines.local.sampling import sample

    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(1000, 1)
    drawn = sample(logits, [wire.Params(**settings)] * 1000, [n / 1000 for n in range(1000)])
    counts = Counter((token, logprob) for token, logprob, _ in drawn)
    assert [count / 1000 for count in counts.values()] == pytest.approx(expected, abs=0.002)
    assert [np.exp(logprob) for _, logprob in counts] == pytest.approx(expected, abs=1e-5)
    assert all(each.kept == (list(range(len(expected))) if settings else None) for each in drawn)


async def test_granite_reports_the_experts_that_transformers_chooses(local_granite, granite, engine_http):
    from tokenizers import Tokenizer

    engine = client_of(local_granite.url, local_granite.model, engine_http)
    text = "A lighthouse is a tower with a lamp at its top, built to warn ships of rocks. The first one"
    prompt = array("i", Tokenizer.from_file(f"{granite}/tokenizer.json").encode(text).ids)
    first = await sample(engine, prompt, max_tokens=4, seed=0, experts_from=0)
    prompt += first.ids + prompt[:3]
    second = await sample(engine, prompt, max_tokens=4, seed=0, experts_from=len(prompt) - 4)
    assert (first.defect, second.defect, second.cached_tokens) == (None, None, len(prompt) - 4)
    assert (second.experts.layers, second.experts.top_k, second.experts.dtype) == (24, 8, "uint8")

    model, chosen = reference.load(granite), []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(lambda module, inputs, output: chosen.append(output[0]))
    assert mean_error(second.logprobs, logprobs(model, prompt, second.ids)) < 0.01
    expected = np.stack([logits.topk(8).indices.numpy() for logits in chosen], 1)[:-1]
    reported = np.frombuffer(first.experts.data + second.experts.data, np.uint8).reshape(-1, 24, 8)
    assert (np.sort(reported) == np.sort(expected)).mean() > 0.99


async def test_smolvlm_sees_an_image_as_its_own_processor_gives_it(smolvlm, tmp_path, engine_http):
    import PIL.Image
    import transformers

    for file in Path(smolvlm).iterdir():
        if file.name == "preprocessor_config.json":  # One tile in place of seventeen.
            (tmp_path / file.name).write_text(
                json.dumps({**json.loads(file.read_text()), "size": {"longest_edge": 512}})
            )
        else:
            (tmp_path / file.name).symlink_to(file)
    image, png = PIL.Image.new("RGB", (64, 48), "red"), io.BytesIO()
    image.save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    text = "<|im_start|>User:<image>What colour is this?<end_of_utterance>\nAssistant:"
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    prompt = array("i", processor.tokenizer.encode(text))
    model = reference.load(tmp_path, "AutoModelForImageTextToText")

    async with local(tmp_path, engine_http) as (_, engine):
        reply = await sample(engine, prompt, temperature=0, max_tokens=8, images=[url])
        scores = await engine.score(prompt + reply.ids, Route("g"), images=[url])
        for images, message in ([url[:60]], "not a whole PNG"), ([url, url], "2 images came with 1"):
            with pytest.raises(ApiError, match=message):
                await sample(engine, prompt, images=images)

    inputs = processor(text=[text], images=[[image]], return_tensors="pt")
    ((offset, length),) = reply.image_spans
    assert list(reply.expanded) == inputs["input_ids"][0].tolist()
    assert reply.expanded[:offset] + reply.expanded[offset + length :] == prompt[:offset] + prompt[offset + 1 :]
    assert "red" in processor.decode(list(reply.ids)).lower()
    pixels = {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}
    assert mean_error(reply.logprobs, logprobs(model, reply.expanded, reply.ids, **pixels)) < 1e-3
    assert mean_error(reply.logprobs, scores[len(reply.expanded) :]) < 1e-3
