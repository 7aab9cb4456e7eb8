"""The ids that top_p and top_k keep, from each kind of server. Real engines are in test_real_engines.py."""

import math
from array import array

import pytest

from rollout_farm.engines import wire
from rollout_farm.engines.settings import Model, Sampling
from rollout_farm.errors import ApiError, ConfigError
from rollout_farm.proxy.answerers import check_kept_ids
from rollout_farm.testing.engine import Say, ScriptedEngine
from rollout_farm.trace.calls import SamplingParams
from tests.engines.calls import client_of, sample, sample_to_train

PROMPT = array("i", [5, 6])


class LikeVllm(ScriptedEngine):
    """Tells kept ids as vLLM 0.32's source does: as a mask, or among the listed logprobs."""

    masks, max_logprobs, listed_mass, asked = False, 20, 1.0, 0

    async def generate(self, request):
        params, self.asked = request.sampling_params, self.asked + 1
        if params.logprobs > self.max_logprobs:
            raise ApiError("invalid", "Requested sample logprobs, which is greater than max allowed")
        if self.masks and not (params.top_k > 0 and params.temperature > 0):
            raise ValueError("sampling distribution replay requires top_k > 0")
        response = await super().generate(request)
        choice = response.choices[0]
        kept, choice.kept_ids = choice.kept_ids, None
        choice.sampling_mask = kept if self.masks else None
        for entry, ids in zip(choice.logprobs.content, kept, strict=True) if params.logprobs else ():
            entry.top_logprobs = [wire.Logprob(math.log(self.listed_mass / len(ids)), each) for each in ids]
            entry.top_logprobs.append(wire.Logprob(wire.LOGPROB_FLOOR, 0))
        return response


@pytest.fixture
async def server(model_folder):
    async with LikeVllm(model_folder, lambda prompt: [20, 30]) as server:
        server.model = Model(name=server.name, engine="vllm", base_url=server.url)
        yield server


@pytest.fixture
def engine(server, engine_http):
    return client_of(server.url, server.model, engine_http)


@pytest.mark.parametrize(("masks", "max_logprobs", "top_k"), [(True, 20, 512), (False, 104, 64)])
async def test_vllm_tells_them_under_a_top_k(server, engine, engine_http, masks, max_logprobs, top_k):
    server.masks, server.max_logprobs = masks, max_logprobs
    used, reply = await sample_to_train(engine, PROMPT, top_p=0.9, max_tokens=2)
    assert (used.top_p, used.top_k, server.requests[0].sampling.top_k) == (0.9, top_k, top_k)
    assert (list(reply.kept_ids), list(reply.kept_counts), reply.defect) == ([20, 21, 30, 31], [2, 2], None)
    assert f"top_k = {top_k}" in (await check_kept_ids(server.model, Sampling(top_p=0.9), engine_http))[0]
    assert await check_kept_ids(server.model, Sampling(top_k=20), engine_http) == []


async def test_a_server_that_cannot_tell_them_is_refused_and_failing_that_does_not_truncate(
    server, engine, engine_http
):
    with pytest.raises(ConfigError, match="--max-logprobs 38 or --return-sampling-mask"):
        await check_kept_ids(server.model, Sampling(top_k=20), engine_http)
    used, reply = await sample_to_train(engine, PROMPT, top_p=0.9, top_k=20)
    assert not (used.truncates or server.requests[0].sampling.truncates or reply.kept_ids or reply.defect)


async def test_replicas_that_the_farm_starts_are_checked_by_their_flags(engine_http):
    def check(*args, **sampling):
        return check_kept_ids(Model(name="m", engine="vllm", args=args), Sampling(**sampling), engine_http)

    assert "top_k = 64" in (await check(top_p=0.9))[0]
    assert await check(top_k=600) == await check("--return-sampling-mask", top_k=5000) == []
    with pytest.raises(ConfigError, match="start vLLM with --return-sampling-mask"):
        await check(top_k=5000)
    with pytest.raises(ConfigError, match="--max-logprobs 38"):
        await check("--max-logprobs=20", top_k=20)


async def test_no_request_asks_for_more_logprobs_than_a_vocabulary_has(server, engine):
    server.max_logprobs = 10**9
    used, _ = await sample_to_train(engine, PROMPT, top_k=10**6)
    assert (used.truncates, server.asked) == (False, 2)


async def test_a_list_that_lacks_much_of_the_probability_is_a_defect(server, engine):
    server.listed_mass = 0.9
    _, reply = await sample_to_train(engine, PROMPT, top_k=5)
    assert "listed only 90%" in reply.defect


async def test_they_are_joined_across_an_abort(server, engine):
    answers = iter([Say([20, 30], abort_after=1), [40]])
    server.script = lambda prompt: next(answers)
    _, reply = await sample_to_train(engine, PROMPT, top_k=5, max_tokens=2)
    assert (list(reply.ids), list(reply.kept_ids)) == ([20, 40], [20, 21, 40, 41])


async def test_a_call_that_needs_none_asks_for_nothing_more(server, engine):
    await sample_to_train(engine, PROMPT)
    await sample_to_train(engine, PROMPT, temperature=0, top_k=5)
    assert await engine.truncation.fit(SamplingParams(top_p=0.9), trains=False) == SamplingParams(top_p=0.9)
    await sample(engine, PROMPT, top_p=0.9)
    assert (server.asked, [each.request.sampling_params.logprobs for each in server.requests]) == (3, [0, 0, 0])


@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_vllm_that_returns_masks_gets_only_requests_that_it_takes(server, engine_http, temperature):
    server.masks = True
    engine = client_of(server.url, Model(name=server.name, engine="vllm", args=["--return-sampling-mask"]), engine_http)
    used, reply = await sample_to_train(engine, PROMPT, temperature=temperature)
    assert (used.top_k, reply.defect) == (512 if temperature else 1, None)
