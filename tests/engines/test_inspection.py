import socket

import pytest

from rollout_farm.engines import wire
from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.settings import Model, Sampling
from rollout_farm.errors import ConfigError
from rollout_farm.testing.engine import ScriptedEngine


@pytest.fixture
async def server(model_folder):
    async with ScriptedEngine(model_folder, lambda prompt: "", api_key="right", context_window=500) as server:
        yield server


@pytest.fixture
def inspect(server, engine_http):
    def inspect(key="right", url=server.url, **settings):
        return inspect_server(url, Model(name=server.name, engine="vllm", **settings), key, engine_http)

    return inspect


async def test_the_smaller_context_window_counts(inspect, server):
    assert [(await inspect(context_window=asked)).context_window for asked in (None, 100, 900)] == [500, 100, 500]
    assert "takes only 500" in (await inspect(context_window=900)).warnings[0]
    assert not server.requests


async def test_a_wrong_key_is_named_but_not_shown(inspect):
    with pytest.raises(ConfigError, match="refused the key") as refused:
        await inspect(key="wrong-secret")
    assert "wrong-secret" not in str(refused.value)


async def test_an_unreachable_server_is_refused(inspect):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="cannot reach"):
            await inspect(url=f"http://127.0.0.1:{closed.getsockname()[1]}")


async def test_a_server_without_the_token_route_is_refused(inspect, monkeypatch):
    monkeypatch.setattr(wire, "GENERATE", "/inference/v1/absent")
    with pytest.raises(ConfigError, match="--enable-scale-out"):
        await inspect()


async def test_raw_logprobs_are_refused(inspect, server, monkeypatch):
    generate = server.generate

    def ignoring_top_k(request):
        request.sampling_params.top_k = 0
        return generate(request)

    monkeypatch.setattr(server, "generate", ignoring_top_k)
    with pytest.raises(ConfigError, match="--logprobs-mode processed_logprobs"):
        await inspect()


async def test_a_server_that_cannot_report_experts_or_versions_is_refused(inspect, server):
    with pytest.raises(ConfigError, match="--enable-return-routed-experts"):
        await inspect(routed_experts=True)
    server.label = "nightly"
    with pytest.raises(ConfigError, match="'nightly', which is not a version number"):
        await inspect()


def test_truncated_sampling_gets_a_warning():
    assert not Sampling(temperature=0.6).warnings
    assert "importance ratios" in Sampling(top_p=0.9).warnings[0]
    assert Sampling(top_k=20).warnings == Sampling(top_p=0.9).warnings
