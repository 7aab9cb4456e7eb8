"""One contract for `local` and for real vLLM, held to plain transformers."""

import asyncio
import itertools
import shutil
from array import array
from functools import partial

import pytest
from tokenizers import Tokenizer

from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.load import read_load
from rollout_farm.engines.routing import Route
from rollout_farm.engines.weights import Weights, check_weights, policy_of, update_replica
from rollout_farm.errors import ApiError, ConfigError
from rollout_farm.farm.node_weights import NodeWeights
from rollout_farm.farm.updates import RunningReplica, Updates
from rollout_farm.farm.weights import _weights
from rollout_farm.store.exchange import read_offer
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_record
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.trace import VersionSpan
from rollout_farm.trainers.feed import Feed
from tests.engines import reference
from tests.engines.calls import client_of, metric, sample, sample_to_train, until
from tests.engines.reference import chat, logprobs, mean_error
from tests.engines.test_weights import save

pytestmark = pytest.mark.heavy

TOLERANCE = {"local": 1e-3, "vllm": 0.07}
"""Of the mean error over one short reply. vLLM computes in bfloat16 here."""
STORY = "Write a long story about a lighthouse keeper."
LONG_STORY = "The keeper climbed the stairs, lit the lamp, and wrote the weather in his book. " * 9 + STORY
"""Longer than a block of vLLM's prefix cache."""


@pytest.fixture(params=["local_smollm", "vllm_smollm"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def engine(server, engine_http):
    return client_of(server.url, server.model, engine_http, server.key)


@pytest.fixture
def tolerance(server):
    return TOLERANCE[server.model.engine]


@pytest.fixture(scope="module")
def base(smollm):
    return reference.load(smollm)


@pytest.fixture(scope="module")
def changed(smollm, tmp_path_factory):
    folder = reference.write_changed_checkpoint(smollm, tmp_path_factory.mktemp("changed"))
    return folder, reference.load(folder)


async def test_our_replicas_pass_inspection(server, engine_http):
    info = await inspect_server(server.url + "/v1", server.model, server.key, engine_http)
    assert info.context_window == (server.model.context_window or 8192)
    assert ["no seeds" in warning for warning in info.warnings] == [True] * (server.model.engine == "vllm")
    with pytest.raises(ConfigError, match="does not serve 'other'"):
        await inspect_server(server.url, server.model.model_copy(update={"name": "other"}), server.key, engine_http)


async def test_logprobs_are_those_of_the_distribution_that_was_sampled(engine, base, smollm, tolerance):
    prompt = chat(smollm, STORY)
    reply = await sample(engine, prompt, temperature=0.6, max_tokens=32, seed=1)
    assert (reply.defect, reply.finish, reply.versions) == (None, "length", (VersionSpan(0, 0, 32),))
    assert mean_error(reply.logprobs, logprobs(base, prompt, reply.ids, 0.6)) < tolerance
    assert mean_error(reply.logprobs, logprobs(base, prompt, reply.ids, 1.0)) > 0.15


@pytest.mark.parametrize("truncation", [{"top_p": 0.9}, {"top_k": 5}])
async def test_among_the_kept_ids_the_on_policy_ratio_is_1(engine, base, smollm, tolerance, truncation):
    import torch

    from rollout_farm import sampled_logprobs

    prompt = chat(smollm, STORY)
    _, reply = await sample_to_train(engine, prompt, temperature=1.2, max_tokens=24, seed=1, **truncation)
    ids, at = [*prompt, *reply.ids], torch.arange(len(reply.ids)) + len(prompt)
    whole = {"input_ids": torch.tensor([ids]), "temperatures": torch.full((1, len(ids)), 1.2)}
    kept = {"kept_ids": [reply.kept_ids], "kept_counts": [[0] * len(prompt) + list(reply.kept_counts)]}
    logits = base(whole["input_ids"], logits_to_keep=at - 1).logits[0]
    among_kept = sampled_logprobs(logits, whole | {name: torch.tensor(each) for name, each in kept.items()}, at)
    assert reply.defect is None
    assert mean_error(reply.logprobs, among_kept.tolist()) < tolerance
    assert (sampled_logprobs(logits, whole, at) - among_kept).mean() < -0.02


async def test_score_matches_transformers(engine, base, smollm, tolerance):
    ids = chat(smollm, LONG_STORY)
    await sample(engine, ids, max_tokens=1)  # A cached prefix must not cost it any logprob.
    scores = await engine.score(ids, Route("group"))
    assert scores[0] == 0
    assert mean_error(scores[1:], logprobs(base, ids[:1], ids[1:])) < tolerance


async def test_a_reply_ends_at_a_stop_token_or_string_and_keeps_it(engine, smollm):
    prompt, tokenizer = chat(smollm, "What is the capital of France?"), Tokenizer.from_file(f"{smollm}/tokenizer.json")
    whole = await sample(engine, prompt, temperature=0)
    assert (whole.finish, whole.ids[-1]) == ("stop", tokenizer.token_to_id("<|im_end|>"))
    by_id = await sample(engine, prompt, temperature=0, stop_ids=[whole.ids[2]])
    by_text = await sample(engine, prompt, temperature=0, stop=["tal o"])
    assert (by_id.finish, by_id.ids, by_id.defect) == ("stop", whole.ids[:3], None)
    assert (by_text.finish, tokenizer.decode(by_text.ids), by_text.defect) == ("stop", "The capital of", None)


async def test_a_seed_repeats_a_reply(engine, smollm):
    replies = [await sample(engine, chat(smollm, STORY), max_tokens=8, seed=seed) for seed in (1, 1, 2)]
    assert replies[0].ids == replies[1].ids != replies[2].ids


@pytest.mark.parametrize("excess", [0, 50])
async def test_the_engines_own_overflow_is_recognised(server, engine_http, excess):
    engine = client_of(server.url, server.model.model_copy(update={"context_window": None}), engine_http, server.key)
    with pytest.raises(ApiError) as refused:
        await sample(engine, array("i", [100]) * ((server.model.context_window or 8192) + excess))
    assert refused.value.kind == "overflow"


async def test_no_token_limit_means_the_rest_of_the_context(server, engine_http, smollm):
    engine = client_of(server.url, server.model.model_copy(update={"context_window": None}), engine_http, server.key)
    assert (await sample(engine, chat(smollm, "What is the capital of France?"), temperature=0)).finish == "stop"


async def test_a_token_outside_the_vocabulary_is_refused(engine):
    with pytest.raises(ApiError, match="vocabulary") as refused:
        await sample(engine, array("i", [5, 10**6]), max_tokens=1)
    assert refused.value.kind == "invalid"


async def test_cancelling_a_call_frees_the_engine(server, engine, smollm, engine_http):
    async def running(count):
        return await metric(server.url, "num_requests_running", engine_http) == count

    async def holds_its_prompt():
        load = await read_load(server.url, server.key, engine_http)
        return 40 <= load.used_tokens < load.cache_tokens / 2 and (load.running, load.waiting) == (1, 0)

    before = await metric(server.url, "generation_tokens_total", engine_http)
    call = asyncio.create_task(sample(engine, array("i", [100, 200] * 20), temperature=0, max_tokens=2000))
    await until(lambda: running(1))
    await until(holds_its_prompt)
    call.cancel()
    await until(lambda: running(0))
    await sample(engine, chat(smollm, STORY), max_tokens=2)
    idle = await metric(server.url, "generation_tokens_total", engine_http)
    await sample(engine, chat(smollm, STORY), max_tokens=2)
    assert await metric(server.url, "generation_tokens_total", engine_http) == idle + 2 < before + 2000


async def test_a_reload_in_the_middle_of_a_reply(server, engine, engine_http, smollm, base, changed, tolerance):
    folder, new = changed
    prompt, weights = chat(smollm, LONG_STORY), Weights(3, "checkpoint", str(folder))
    check_weights(weights, server.model)
    await sample(engine, prompt, max_tokens=1)
    assert (await sample(engine, prompt, max_tokens=1)).cached_tokens >= 128
    before = await metric(server.url, "generation_tokens_total", engine_http)

    async def under_way():
        return await metric(server.url, "generation_tokens_total", engine_http) >= before + 16

    call = asyncio.create_task(sample(engine, prompt, max_tokens=128, temperature=0.8, seed=3))
    await until(under_way)
    try:
        await update_replica(server.url, weights, server.model, server.key, engine_http)
        reply = await call
        # The client has not heard of the new version, so the cache's salt does not help here.
        later = await sample(engine, prompt, max_tokens=24, seed=4)
    finally:
        await update_replica(server.url, Weights(0, "checkpoint", smollm), server.model, server.key, engine_http)

    cut = reply.versions[0].end
    assert reply.versions == (VersionSpan(0, 0, cut), VersionSpan(3, cut, len(reply.ids)))
    by_old, by_new = (logprobs(model, prompt, reply.ids, 0.8) for model in (base, new))
    assert mean_error(reply.logprobs[:cut], by_old[:cut]) < tolerance
    assert mean_error(reply.logprobs[cut:], by_new[cut:]) < tolerance
    assert mean_error(reply.logprobs[cut:], by_old[cut:]) > 0.15
    assert later.versions == (VersionSpan(3, 0, len(later.ids)),)
    assert mean_error(later.logprobs, logprobs(new, prompt, later.ids)) < tolerance


async def test_weights_from_a_bucket_reach_vllm(
    vllm_smollm, engine_http, in_s3, smollm, base, changed, tmp_path, monkeypatch
):
    """The trainer's folders are gone before the replica's node hears of them."""
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "node"))
    server, (whole, new), output, said = vllm_smollm, changed, RunFolder(in_s3), []
    model, trainers = server.model, tmp_path / "trainer"
    output.put("run.json", encode_record({"command": "serve", "config": {"model": {"name": smollm}}}))
    feed, engine = Feed(in_s3), client_of(server.url, model, engine_http, server.key)
    prompt = chat(smollm, LONG_STORY)

    async def publish(version, write):
        write(trainers)
        feed.publish(version, trainers, wait=False)
        shutil.rmtree(trainers)
        return await updates.offer(_weights(version - 1, read_offer(output, version - 1)))

    async def errors():
        reply = await sample(engine, prompt, max_tokens=24, seed=4)
        by_each = (mean_error(reply.logprobs, logprobs(each, prompt, reply.ids)) for each in (base, new))
        return {span.version for span in reply.versions}, *by_each

    async def update(weights):
        await update_replica(server.url, weights, model, server.key, engine_http)

    async with NodeWeights(model, output) as node:
        updates = Updates(model, [], lambda: None, said.append)
        running = RunningReplica(0, server.url, update, None, node.fetch)
        following = asyncio.create_task(updates.follow(running, lambda: asyncio.sleep(0, True), asyncio.Event()))
        try:
            one_tensor = {"model.norm.weight": (576,)}
            assert "it lacks" in await publish(1, lambda folder: save(folder / "model.safetensors", one_tensor))
            versions, from_base, from_new = await errors()
            assert versions == {0} and from_base < TOLERANCE["vllm"] and from_new > 0.15
            assert await publish(2, partial(shutil.copytree, whole)) is None
            versions, from_base, from_new = await errors()
            assert versions == {2} and from_base > 0.15 and from_new < TOLERANCE["vllm"]
        finally:
            following.cancel()
            await update(Weights(0, "checkpoint", smollm))


async def test_each_adapter_and_the_base_keep_their_own_logprobs(
    server, engine_http, smollm, base, tmp_path, tolerance
):
    prompt = chat(smollm, LONG_STORY)
    engines, models = [client_of(server.url, server.model, engine_http, server.key)], [base]
    for version in 9001, 9002:
        models.append(reference.with_changes(base, reference.write_adapter(base, tmp_path / str(version), version)))
        weights = Weights(version, "lora", str(tmp_path / str(version)))
        check_weights(weights, server.model)
        await update_replica(server.url, weights, server.model, server.key, engine_http)
        engines.append(client_of(server.url, server.model, engine_http, server.key))
        engines[-1].set_policy(policy_of(weights))

    replies = await asyncio.gather(*(sample(engine, prompt, max_tokens=24, seed=5) for engine in engines))
    assert [reply.versions[0].version for reply in replies] == [0, 9001, 9002]
    for reply, model in zip(replies, models, strict=True):
        assert mean_error(reply.logprobs, logprobs(model, prompt, reply.ids)) < tolerance
    assert mean_error(replies[2].logprobs, logprobs(models[1], prompt, replies[2].ids)) > 0.15

    # The next run against the same server counts its versions from the start again.
    await update_replica(
        server.url, Weights(9001, "lora", str(tmp_path / "9002")), server.model, server.key, engine_http
    )
    again = await sample(engines[1], prompt, max_tokens=24, seed=5)
    assert mean_error(again.logprobs, logprobs(models[2], prompt, again.ids)) < tolerance


async def test_vllm_obeys_nobody_without_its_key(vllm_smollm, engine_http):
    url, key = vllm_smollm.url, {"Authorization": f"Bearer {vllm_smollm.key}"}
    routes = (await (await engine_http.get(url + "/openapi.json", headers=key)).json())["paths"]
    assert {"/pause", "/collective_rpc", "/update_weights", "/update_weight_version"} <= routes.keys()
    for path, methods in routes.items():
        for method, headers in itertools.product(methods, [{}, {"Authorization": "Bearer wrong"}]):
            async with engine_http.request(method, url + path, headers=headers) as response:
                assert response.status == (200 if path in ("/health", "/metrics") else 401), path
    assert await (await engine_http.get(url + "/is_paused", headers=key)).json() == {"is_paused": False}


async def test_vllm_holds_a_reply_to_a_schema(vllm_smollm, engine_http, smollm):
    engine = client_of(vllm_smollm.url, vllm_smollm.model, engine_http, vllm_smollm.key)
    schema = {"type": "string", "enum": ["teal", "mauve"]}
    sampling = SamplingParams(max_tokens=16)
    reply = await engine.generate(chat(smollm, STORY), sampling, Route("group"), stop_ids=(), grammar={"json": schema})
    assert Tokenizer.from_file(f"{smollm}/tokenizer.json").decode(reply.ids).strip() in ('"teal"', '"mauve"')
    assert reply.defect is None
