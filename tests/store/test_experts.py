"""Routed experts come back as they went in, wherever they have been: packed, parked, in a log, a trace or a shard."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

import rollout_farm as rf
from rollout_farm.errors import StorageError
from rollout_farm.farm import proxy_host
from rollout_farm.store import layout, parking, turns
from rollout_farm.store.audit import audit
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import write_outcomes
from rollout_farm.store.signals import Signals
from rollout_farm.store.spool import Batching, TraceSpool
from rollout_farm.store.steps import shard_path, step_summary
from rollout_farm.store.traces import TraceFile, receipt_of, to_row, write_traces
from rollout_farm.store.turns import TurnLog, delete_log, log_names, read_log, running
from rollout_farm.testing.engine import experts_of
from rollout_farm.trace.experts import Parked, RoutedExperts
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.prefix import Prefix
from rollout_farm.trace.trace import Trace
from rollout_farm.trainers.collation import Collation
from rollout_farm.trainers.packing import Packing
from rollout_farm.trainers.step import Step
from tests.conversations import call
from tests.fixtures.resuming import take_up
from tests.store.runs import RunBuilder, identity, reply, say

ROUTES = np.random.default_rng(0).integers(128, size=(400, 45, 8), dtype=np.uint8)
WHO = identity("one")


def routed_trace(overlap=0, packs=True):
    """Three turns of 100 tokens. Each call but the first reports `overlap` positions again, as zeros."""
    trace, node = Trace(WHO.trace_id), None
    for turn in range(3):
        node = reply(trace, say(trace, node, "user", [turn] * 90), [20, turn])
        tokens = [trace.nodes[index].tokens for index in trace.path(node)]
        start, end = max(sum(len(each.ids) for each in tokens[:-2]) - 1, 0), sum(len(each.ids) for each in tokens) - 1
        again = min(start, overlap)
        experts = RoutedExperts(start - again, 45, 8, "uint8", bytes(360 * again) + ROUTES[start:end].tobytes())
        tokens[-1].experts = experts.pack() if packs else experts
    return trace


async def park(log, trace):
    for node in trace.nodes:
        await log.park(WHO, node.tokens)


def in_memory(trace):
    return [node for node in trace.nodes if node.tokens.experts and not isinstance(node.tokens.experts.packed, Parked)]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
@pytest.mark.parametrize("shape", [(0, 3, 2), (1, 1, 1), (700, 5, 6)])
def test_packing_keeps_every_id_in_its_place(dtype, shape):
    rows = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    packed = RoutedExperts(7, *shape[1:], dtype, rows.tobytes()).pack()
    assert (packed.start, packed.array().shape, packed.data) == (7, shape, rows.tobytes())


def test_packing_finds_the_favourites_of_each_layer():
    rows = (ROUTES % 16 + np.arange(45)[:, None] * 5).astype(np.uint8)
    assert len(RoutedExperts(0, 45, 8, "uint8", rows.tobytes()).pack().packed) < 0.55 * rows.nbytes


async def test_parked_experts_reach_a_resume_and_the_trace_and_go_with_the_commit(run_folder, monkeypatch):
    monkeypatch.setattr(turns, "BATCH_SECONDS", 0.01)
    trace, spool = routed_trace(), TraceSpool(run_folder, Batching(seconds=600))
    async with TurnLog(run_folder, spool) as log:
        await park(log, trace)
        log.follow(WHO, trace)
        await log.flush()
        assert not in_memory(trace)
        assert sum(len(run_folder.get(file)) for file in run_folder.list(f"turns/{log.name}")) < 10_000
        ((_, found),) = running(run_folder)
        assert Prefix.unpack(Prefix(found, 3).pack()).trace == routed_trace()

        (lost,) = read_log(run_folder, log.name)
        write_traces(run_folder, "traces/lost.arrow", [to_row(WHO, lost.trace)])
        assert TraceFile(run_folder, "traces/lost.arrow").read(WHO.trace_id)[1] == routed_trace()

        # The attempt gives up on its seal, and is committed before the trace is written.
        log.release([WHO.attempt_id])
        assert log.parking.take_unneeded(spool.has_stored) == []
        log.sealed(WHO, receipt := await spool.add(WHO, trace))
        assert log.parking.take_unneeded(spool.has_stored) == []
        await spool.flush()
    assert run_folder.list("turns") == []
    assert TraceFile(run_folder, receipt.file).read(WHO.trace_id)[1] == routed_trace()


async def test_a_damaged_file_is_named_and_a_dead_proxy_leaves_none(tmp_path):
    log, trace = TurnLog(folder := RunFolder(tmp_path), TraceSpool(folder)), routed_trace()
    await park(log, trace)
    first, _, _ = folder.list("turns")
    assert log_names(folder) == [log.name]
    async with log:
        log.follow(WHO, trace)
    folder.put(first, folder.get(first)[:-1])
    with pytest.raises(StorageError, match=f"{first} is damaged"):
        list(running(folder))
    delete_log(folder, log.name)
    assert list((tmp_path / "turns").iterdir()) == []


async def test_experts_that_cannot_be_parked_are_kept_and_the_fault_is_the_proxys(tmp_path):
    (tmp_path / "turns").touch()
    log, trace = TurnLog(folder := RunFolder(tmp_path), spool := TraceSpool(folder)), routed_trace()
    await park(log, trace)
    assert trace == routed_trace() and "cannot write" in str(spool.error)


async def test_a_proxy_holds_none_and_a_rollout_that_is_taken_up_from_its_log_keeps_them(rig, monkeypatch):
    def script(prompt):
        (entry,) = farm.host.proxy._open_traces.values()
        held.append(in_memory(entry.recording.trace))
        if (turn := prompt.text.count("Turn ")) == 2 and not logged:
            logged.extend(trace for _, trace in farm.run.running())
        return f"Turn {turn}. {call('bash', command='true') if turn < 3 else 'Done.'}"

    monkeypatch.setattr(parking, "_LEAST_BYTES", 0)
    monkeypatch.setattr(proxy_host, "hosted_proxy", partial(proxy_host.hosted_proxy, logs_turns=True))
    held, logged, tasks = [], [], [{"id": "arithmetic", "count": 1}]
    farm = await rig(script, tasksets=tasks, harnesses=[{"id": "bash"}], model={"routed_experts": True})
    ((outcome, _),) = await farm.play()
    _, trace = await take_up(farm, outcome, Prefix(logged[0], 2))
    assert ([each.replayed for each in trace.calls], held) == ([1, 1, 0, 0], [[]] * 6)
    for sample in (samples := farm.run.samples().to_pylist()):
        experts = np.frombuffer(sample["routed_experts"], np.uint8).reshape(-1, 3, 2)
        assert experts[:-1].tolist() == [experts_of(token) for token in sample["token_ids"][:-1]]
    assert (len(samples), farm.audit().problems) == (2, [])


def sharded(path, trace, packs):
    builder, plain = RunBuilder(RunFolder(path)), Trace(identity("plain").trace_id)
    reply(plain, say(plain, None, "user", [1]), [2])
    pairs = (WHO, trace), (identity("plain"), plain)
    write_traces(builder.folder, "traces/a.arrow", [to_row(*pair) for pair in pairs])
    outcomes = [Outcome(who, "scored", 1.0, receipt=receipt_of(each, "traces/a.arrow")) for who, each in pairs]
    write_outcomes(builder.folder, "scores/a.arrow", outcomes)
    builder.journal.append(scores=("scores/a.arrow",), traces=("traces/a.arrow",))
    plan = builder.shard(0, outcomes, signals=Signals(pack_experts=packs))
    assert step_summary(plan, [outcomes])["expert_bytes"] == 360 * plan.num_tokens
    return rf.open_run(path)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("trace", [routed_trace(), routed_trace(overlap=9), routed_trace(packs=False)])
def test_every_reader_gets_the_same_experts(tmp_path, trace, packs):
    run = sharded(tmp_path, trace, packs)
    length = len(run.samples()["token_ids"][0])
    true = np.concatenate([ROUTES[: length - 1], np.zeros((1, 45, 8), np.uint8)])
    step = Step(run, 0, 0)
    for table in (step.samples, run.samples(columns=["routed_experts"]), *run.iter_samples()):
        assert table["routed_experts"].to_pylist() == [true.tobytes(), None]
    sample, plain = (samples[0] for group in step.groups() for samples in group)
    assert (sample["routed_experts"], sample.experts().tolist()) == (true.tobytes(), true.tolist())
    assert (sample.has("routed_experts"), plain.has("routed_experts")) == (True, False)
    for limit in (length, 150):
        arrays = Collation(Packing(run, 0, 0, limit, "truncate"), 0).arrays(0)
        assert np.array_equal(arrays["routed_experts"], true[:limit])
        assert arrays["routed_mask"].sum() == min(limit, length - 1)
    by_node = [node.tokens.experts and node.tokens.experts.data for node in trace.nodes]
    assert run.traces(["routed_experts"])["routed_experts"].to_pylist() == [by_node, [None, None]]
    assert audit(run).problems == []

    stored = pa.ipc.open_file(tmp_path / shard_path(0, 0)).read_all().to_pylist()[0]
    if packs:  # As docs/run-format.md says.
        assert "routed_experts" not in stored
        parts = [
            np.frombuffer(pa.decompress(each["data"], each["rows"] * 360, "zstd"), np.uint8).reshape(45, -1, 8)
            for each in stored["packed_experts"]
        ]
        assert np.array_equal(np.concatenate(parts, 1).swapaxes(0, 1), true[:-1])
    else:
        assert stored["routed_experts"] == true.tobytes()


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("fault", ["another order", "lost"])
def test_the_audit_finds_experts_that_are_not_the_traces(tmp_path, monkeypatch, packs, fault):
    def spoiled(placed, *rest):
        at, start, tokens = placed[1]
        other = RoutedExperts(0, 45, 8, "uint8", tokens.experts.array()[..., ::-1].tobytes())
        placed = [placed[0], (at, start, replace(tokens, experts=other)), *placed[2:]]
        return {} if fault == "lost" else lay_out(placed, *rest)

    lay_out = layout._routed_experts
    monkeypatch.setattr(layout, "_routed_experts", lambda placed, *rest: spoiled(placed, *rest) if placed[2:] else {})
    (problem,) = audit(sharded(tmp_path, routed_trace(), packs)).problems
    assert "the routed experts of branch 0 are not the trace's" in problem
