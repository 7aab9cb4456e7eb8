import asyncio

import pytest

from rollout_farm.engines import wire
from rollout_farm.engines.load import Load, parse_load, read_load
from rollout_farm.testing.engine import ScriptedEngine

# In the shape of vLLM 0.32's page, with fewer labels.
PAGE = """# HELP vllm:num_requests_running Number of requests.
vllm:num_requests_running{engine="0",model_name="a} 7"} 3.0
vllm:num_requests_waiting{engine="0",model_name="m"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.25
vllm:cache_config_info{block_size="128",engine="0",hash_block_size="4",kv_cache_size_tokens="8000",num_gpu_blocks="64"} 1.0
"""  # noqa: E501


def test_the_page_gives_queue_and_cache():
    assert parse_load(PAGE) == Load(3, 2, 2000, 8000)
    assert parse_load(PAGE.replace('"8000"', '"None"')) == Load(3, 2, 2048, 8192)


def test_data_parallel_engines_count_as_one():
    assert parse_load(PAGE + PAGE.replace("0.25", "0.75").replace('"0"', '"1"')) == Load(6, 4, 8000, 16_000)


def test_an_engine_that_has_had_no_work_yet_is_counted():
    load = parse_load(PAGE + PAGE.splitlines()[-1].replace('"0"', '"1"'))
    assert (load, load.engines) == (Load(3, 2, 2000, 16_000), 2)


@pytest.mark.parametrize(
    "page", ["", "<html>", PAGE.replace("0.25", "NaN"), PAGE.replace("3.0", "x"), PAGE.partition("vllm:cache")[0]]
)
def test_a_page_that_does_not_tell_gives_nothing(page):
    assert parse_load(page) is None


@pytest.mark.parametrize("cache_tokens", [None, 1000])
async def test_the_scripted_engine_reports_a_cache_only_if_it_is_given_one(model_folder, engine_http, cache_tokens):
    arrived, replies = asyncio.Event(), asyncio.Queue()
    async with ScriptedEngine(model_folder, lambda _: arrived.set() or replies.get(), cache_tokens=cache_tokens) as it:
        call = asyncio.create_task(engine_http.post(it.url + wire.GENERATE, json=request(250)).__aenter__())
        await arrived.wait()
        assert await read_load(it.url + "/v1", None, engine_http) == (cache_tokens and Load(1, 0, 250, 1000))
        replies.put_nowait("Done.")
        (await call).release()
        assert await read_load(it.url, None, engine_http) == (cache_tokens and Load(0, 0, 0, 1000))
    assert await read_load(it.url, None, engine_http) is None


def request(tokens, **params):
    return {"token_ids": [40] * tokens, "sampling_params": params}
