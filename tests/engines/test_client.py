import asyncio
import socket
from array import array
from contextlib import AsyncExitStack

import aiohttp
import numpy as np
import pytest
from tokenizers import Tokenizer

from rollout_farm.engines import retrying, wire
from rollout_farm.engines.client import TokenEngine
from rollout_farm.engines.routing import Route
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Policy
from rollout_farm.errors import ApiError, Failure
from rollout_farm.testing.engine import Say, ScriptedEngine, experts_of, logprob_of
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.trace import VersionSpan
from tests.engines.calls import until

PROMPT = array("i", [10, 11, 12])
WORDS = list(range(100, 120))


@pytest.fixture
def tokenizer(model_folder):
    return Tokenizer.from_file(str(model_folder / "tokenizer.json"))


@pytest.fixture
def end(tokenizer):
    return tokenizer.token_to_id("<|im_end|>")


@pytest.fixture
async def start(model_folder, engine_http, monkeypatch):
    """Gives a client, then one scripted server for each script."""
    monkeypatch.setattr(retrying, "FIRST_BACKOFF", 0.001)
    async with AsyncExitStack() as stack:

        async def start(*scripts, options=None, **settings):
            servers = [
                await stack.enter_async_context(ScriptedEngine(model_folder, script, **options or {}))
                for script in scripts
            ]
            engine = TokenEngine(Model(**{"name": str(model_folder), "engine": "vllm", **settings}), None, engine_http)
            engine.set_replicas([server.url + "/v1" for server in servers])
            return engine, *servers

        yield start


def ask(engine, prompt=PROMPT, route=None, sampling=None, **options):
    return engine.generate(prompt, sampling or SamplingParams(), route or Route("g"), stop_ids=(), **options)


def route_to(server):
    route = Route("g")
    route.replica = server.url
    return route


def the_rest(prompt):
    return WORDS[len(prompt.ids) - len(PROMPT) :]


async def test_ids_and_logprobs_arrive_untouched(start, end):
    engine, _ = await start(lambda prompt: WORDS)
    reply = await ask(engine)
    assert list(reply.ids) == [*WORDS, end]
    assert list(reply.logprobs) == [logprob_of(token) for token in reply.ids]
    assert (reply.finish, reply.defect, reply.versions) == ("stop", None, (VersionSpan(0, 0, 21),))


async def test_scripted_text_is_tokenised_and_cut(start, tokenizer):
    engine, _ = await start(lambda prompt: "<tool_call>hello world")
    reply = await ask(engine, sampling=SamplingParams(max_tokens=1))
    assert (list(reply.ids), reply.finish) == ([tokenizer.token_to_id("<tool_call>")], "length")
    assert tokenizer.decode((await ask(engine, stop=["llo"])).ids) == "<tool_call>hello"


async def test_no_sampling_field_is_left_to_the_models_own_defaults(start, monkeypatch):
    engine, _ = await start(lambda prompt: "")
    sent, exchange = [], engine._exchange
    monkeypatch.setattr(
        engine, "_exchange", lambda url, data, headers: sent.append(data) or exchange(url, data, headers)
    )
    await ask(engine)
    for field in b'"temperature":1.0', b'"top_p":1.0', b'"top_k":0', b'"min_p":0.0', b'"repetition_penalty":1.0':
        assert field in sent[0]
    assert b'"max_tokens":16777213' in sent[0]


async def test_a_doubtful_reply_has_a_defect_and_no_logprobs(start):
    engine, _ = await start(lambda prompt: Say(WORDS, null_logprob=True))
    reply = await ask(engine)
    assert "token 20 is null" in reply.defect
    assert reply.logprobs is None


@pytest.mark.parametrize(
    "fault", [Say(WORDS, missing_ids=2), Say(WORDS, missing_ids=21), Say(WORDS, missing_ids=2, abort_after=5)]
)
async def test_a_reply_that_lacks_token_ids_is_asked_for_again(start, end, fault):
    replies = iter([fault, WORDS])
    engine, _ = await start(lambda prompt: next(replies))
    reply = await ask(engine)
    assert (list(reply.ids), reply.defect) == ([*WORDS, end], None)


async def test_an_engine_that_keeps_losing_token_ids_fails(start, monkeypatch):
    async def exchange(url, data, headers):
        return 200, b'{"choices":[{"finish_reason":"stop"}]}'

    engine, server = await start(lambda prompt: Say(WORDS, missing_ids=2), retries=2)
    with pytest.raises(Failure, match=r"19 token ids but counted 21 \(try 3 of 3\)") as failure:
        await ask(engine)
    assert failure.value.retry and len(server.requests) == 3
    monkeypatch.setattr(engine, "_exchange", exchange)
    with pytest.raises(Failure, match="returned no token ids"):
        await ask(engine)


@pytest.mark.parametrize("value", [b"NaN", b"-Infinity", b"-9999.0", b"3.5"])
async def test_a_logprob_that_is_no_logprob_is_a_defect(start, monkeypatch, value):
    async def exchange(url, data, headers):
        choice = b'{"token_ids":[5],"finish_reason":"stop","logprobs":{"content":[{"logprob":%s}]}}' % value
        return 200, b'{"choices":[%s]}' % choice

    engine, _ = await start(lambda prompt: "")
    monkeypatch.setattr(engine, "_exchange", exchange)
    reply = await ask(engine)
    assert reply.logprobs is None
    assert "logprob of sampled token 0" in reply.defect


async def test_refusals_are_named_and_not_retried(start):
    engine, server = await start(lambda prompt: Say("bad schema", status=400), options={"context_window": 8})
    with pytest.raises(ApiError, match="bad schema") as invalid:
        await ask(engine)
    with pytest.raises(ApiError, match="length of 8") as overflow:
        await ask(engine, array("i", range(8)))
    assert (invalid.value.kind, overflow.value.kind, len(server.requests)) == ("invalid", "overflow", 1)


async def test_a_smaller_context_window_than_the_servers_is_kept(start):
    engine, _ = await start(lambda prompt: WORDS, context_window=5)
    reply = await ask(engine)
    assert (list(reply.ids), reply.finish) == (WORDS[:2], "length")
    with pytest.raises(ApiError, match="context window is 5"):
        await ask(engine, PROMPT + reply.ids)


async def test_what_an_engine_cannot_do_is_refused_before_it_is_asked(start):
    engine, server = await start(lambda prompt: "", engine="local")
    with pytest.raises(ApiError, match="JSON schema"):
        await ask(engine, grammar={"json": {"type": "object"}})
    with pytest.raises(ApiError, match="data: URL"):
        await ask(engine, images=[server.url + "/picture.png"])
    assert not server.requests


async def test_a_rollout_leaves_a_failing_replica_for_good(start):
    engine, broken, sound = await start(lambda prompt: Say(status=500), lambda prompt: "")
    route = route_to(broken)
    for _ in range(3):
        await ask(engine, route=route)
    assert (len(broken.requests), len(sound.requests)) == (1, 3)


@pytest.mark.parametrize("status", [500, 404])
async def test_retries_are_bounded(start, status):
    engine, server = await start(lambda prompt: Say("out of memory", status=status), retries=2)
    with pytest.raises(Failure, match=f"engine: .* answered {status}: out of memory"):
        await ask(engine)
    assert len(server.requests) == 3


async def test_a_full_queue_costs_no_retry(start, end):
    full = Say("The engine is currently busy. Please try again later or on a different instance.", status=503)
    answers = iter([full, full, WORDS])
    engine, _ = await start(lambda prompt: next(answers), retries=0)
    assert list((await ask(engine)).ids) == [*WORDS, end]


@pytest.mark.parametrize("status", [429, 503])
async def test_an_outage_costs_no_retry(start, end, status):
    answers = iter([*[Say(status=status)] * 6, WORDS])
    engine, _ = await start(lambda prompt: next(answers), retries=1)
    assert list((await ask(engine)).ids) == [*WORDS, end]


async def test_an_engine_that_is_gone_for_good_fails_the_call(start, monkeypatch):
    monkeypatch.setattr(retrying, "OUTAGE_SECONDS", 0.05)
    (engine,) = await start()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        engine.set_replicas([f"http://127.0.0.1:{closed.getsockname()[1]}"])
        with pytest.raises(Failure, match="did not answer"):
            await ask(engine)


async def test_a_wait_that_times_out_says_what_it_awaited(start):
    engine, server = await start(lambda prompt: Say(delay=60), timeout=0.1)
    with pytest.raises(Failure, match=f"awaiting a reply from {server.url}"):
        await ask(engine)
    engine.set_replicas([])
    with pytest.raises(Failure, match="none is running"):
        await ask(engine)


async def test_calls_on_a_removed_replica_wait_for_the_next(start):
    engine, hung, sound = await start(lambda prompt: Say(delay=600), lambda prompt: WORDS, retries=0)
    call = asyncio.create_task(ask(engine, route=route_to(hung)))
    await until(lambda: hung.requests)
    engine.set_replicas([])
    await asyncio.sleep(0.02)
    engine.set_replicas([sound.url])
    assert list((await call).ids[:-1]) == WORDS


async def test_cancelling_a_call_ends_it_in_the_engine(start):
    ended = asyncio.Event()

    async def script(prompt):
        try:
            await asyncio.sleep(600)
        finally:
            ended.set()

    engine, server = await start(script)
    call = asyncio.create_task(ask(engine))
    await until(lambda: server.requests)
    call.cancel()
    await asyncio.wait_for(ended.wait(), 30)
    assert call.cancelled()


async def test_an_aborted_reply_is_continued_unseen(start, end):
    engine, server = await start(lambda prompt: Say(the_rest(prompt), abort_after=8), options={"routed_experts": True})
    reply = await ask(engine, sampling=SamplingParams(max_tokens=50, seed=1), experts_from=1)
    assert list(reply.ids) == [*WORDS, end]
    assert list(reply.logprobs) == [logprob_of(token) for token in reply.ids]
    assert reply.versions == (VersionSpan(0, 0, 21),)
    assert [(each.sampling.max_tokens, each.sampling.seed) for each in server.requests] == [(50, 1), (42, 9), (34, 17)]
    rows = np.frombuffer(reply.experts.data, reply.experts.dtype).reshape(-1, 3, 2)
    assert (reply.experts.start, rows.tolist()) == (1, [experts_of(token) for token in [*PROMPT[1:], *WORDS]])


@pytest.mark.heavy
async def test_a_pause_that_aborts_and_refuses_costs_no_retry(start, engine_http, end):
    engine, server = await start(lambda prompt: Say(the_rest(prompt), token_delay=0.02), retries=0)
    call = asyncio.create_task(ask(engine))
    await until(lambda: server.generation_tokens)
    await engine_http.post(server.url + "/pause?mode=abort")
    await engine_http.post(server.url + "/update_weight_version", json={"new_version": "7"})
    await asyncio.sleep(0.1)
    await engine_http.post(server.url + "/resume")
    reply = await call
    assert list(reply.ids) == [*WORDS, end]
    old, new = reply.versions
    assert (old.version, old.start, new.version, new.start, new.end) == (0, 0, 7, old.end, 21)


async def test_each_policy_has_its_own_cache_and_an_adapter_its_own_version(start):
    engine, server = await start(lambda prompt: "")
    await ask(engine)
    server.adapters["third"] = "folder"
    engine.set_policy(Policy(3, "third"))
    assert (await ask(engine)).versions == (VersionSpan(3, 0, 1),)
    before, after = (prompt.request for prompt in server.requests)
    assert before.cache_salt != after.cache_salt
    assert (before.model, after.model) == (server.name, "third")


async def test_images_come_back_expanded_also_across_an_abort(start, tokenizer):
    image = tokenizer.token_to_id("<|image|>")
    engine, _ = await start(lambda prompt: Say(WORDS, abort_after=2) if len(prompt.ids) == 3 else "")
    reply = await ask(engine, array("i", [10, image, 12]), images=["data:image/png;base64,AAAA"])
    ((offset, length),) = reply.image_spans
    assert (offset, list(reply.expanded), reply.defect) == (1, [10, *[image] * length, 12], None)
    assert length > 1


async def test_missing_experts_are_a_defect(start):
    engine, _ = await start(lambda prompt: "")
    assert "no routed experts" in (await ask(engine, experts_from=0)).defect


async def test_score_gives_each_position_its_own_tokens_logprob(start):
    engine, _ = await start(lambda prompt: "")
    assert list(await engine.score(PROMPT, Route("g"))) == [0.0, logprob_of(11), logprob_of(12)]


async def test_the_sessions_own_timeout_does_not_cut_a_long_reply(model_folder):
    async with (
        ScriptedEngine(model_folder, lambda prompt: Say(WORDS, delay=0.1)) as server,
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=0.01)) as http,
    ):
        engine = TokenEngine(Model(name=server.name, retries=0), None, http)
        engine.set_replicas([server.url])
        assert len((await ask(engine)).ids) == 21


async def test_a_malformed_request_gets_a_400(start, engine_http):
    _, server = await start(lambda prompt: "")
    for body in b"{", b'{"token_ids": [], "sampling_params": {}}':
        assert (await engine_http.post(server.url + wire.GENERATE, data=body)).status == 400
