import json
import math

import pytest

from benchmarks.__main__ import main
from benchmarks.simulator.engine import Costs, Engine, Hardware, Request
from benchmarks.simulator.limit import least_work
from benchmarks.simulator.workload import Script

COSTS = Costs(iteration=1, prefill_token=0.01, decode_token=0.1, decode_context=0.001, prefill_context=0)


def engine_of(cache_tokens=10_000):
    return Engine(Hardware(cache_tokens, block_tokens=10, batch_tokens=500, batch_requests=8, costs=COSTS))


def serve(engine, *requests, now=0):
    """When the last of them ends."""
    for request in requests:
        engine.submit(request, now)
    while engine.due < math.inf:
        now = engine.due
        engine.advance()
    assert engine.used == 0
    return now


def test_a_request_costs_its_chunks_and_then_an_iteration_for_each_further_token():
    request = Request("a", "group", 0, 1000, 4)
    assert serve(engine_of(), request) == pytest.approx(2 + 10 + 3 * 1.1 + (1001 + 1002 + 1003) / 1000)
    assert request.tokens == 1004


def test_a_group_shares_its_prompt_and_a_conversation_its_past():
    engine = engine_of()
    serve(engine, Request("a", "group", 200, 200, 51), Request("b", "group", 200, 200, 51))
    assert engine.cached_tokens == 190
    serve(engine, Request("a", "group", 200, 300, 1))
    assert engine.cached_tokens == 190 + 250


@pytest.mark.parametrize(("cache_tokens", "found"), [(1300, 1200), (900, 300)])
def test_contexts_that_do_not_fit_evict_each_other(cache_tokens, found):
    engine = engine_of(cache_tokens)
    for tokens in (400, 401):
        for name in "abc":
            serve(engine, Request(name, "group", 0, tokens, 1))
    assert engine.cached_tokens == pytest.approx(found, abs=30)


def test_a_full_cache_preempts_and_new_weights_empty_it_but_every_token_is_sampled():
    engine, requests = engine_of(500), [Request(name, name.upper(), 0, 200, 200) for name in "ab"]
    for request in requests:
        engine.submit(request, 0)
    engine.advance()
    engine.pause(engine.due, 1000)
    assert (engine.used, len(engine.waiting)) == (0, 2)
    assert serve(engine) > 1000 + 200
    assert engine.preemptions == 1 and [request.tokens for request in requests] == [400, 400]


@pytest.mark.parametrize("keep_cache", [False, True])
def test_what_counts_as_reading_again_is_what_an_emptied_cache_adds(keep_cache):
    def busy(pauses):
        engine = engine_of()
        now = serve(engine, Request("a", "group", 0, 1000, 1))
        if pauses:
            engine.pause(now, 7, keep_cache)
        serve(engine, Request("a", "group", 0, 1500, 1), now=now)
        return engine

    paused = busy(True)
    assert paused.busy_seconds - busy(False).busy_seconds == pytest.approx(paused.rereading_seconds)
    assert (paused.paused_seconds, paused.rereading_seconds) == (7, pytest.approx(0 if keep_cache else 12))


def test_the_limit_counts_the_tokens_that_an_engine_computes_and_no_more_iterations():
    costs = COSTS._replace(prefill_context=1e-5)
    engine, tokens = Engine(Hardware(10_000, 1, 500, 8, costs)), 300
    script = Script(tokens, 0, 0, 0, [(200, 700, 0), (90, 400, 0), (300, 900, 0)])
    for reply, result, _ in script.turns:
        serve(engine, Request("a", "group", 300, tokens, reply))
        tokens += reply + result
    least, iterations = least_work([script], engine.hardware), engine.work[0] * costs.iteration
    assert 0.999 < (least.prefill + least.decode) / (engine.busy_seconds - iterations) <= 1
    assert 0 < least.iterations < iterations


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "count"), [("simulated", 7), ("simulated_cases", 6), ("simulated_tuning", 2), ("scheduler_cpu", 1)]
)
def test_the_measure_runs_the_scheduler_and_every_baseline(tmp_path, name, count):
    assert main([name, "--quick", "--no-peer", "--out", str(tmp_path)]) == 0
    figures = json.loads((tmp_path / f"{name}.json").read_text())["figures"]
    assert len(figures) == count
    assert all(figure["name"].startswith("Simulated") and figure["ratio"] > 0 for figure in figures)
