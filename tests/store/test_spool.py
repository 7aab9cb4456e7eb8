import asyncio
import threading
from contextlib import contextmanager

import msgspec
import pytest

from rollout_farm.errors import Failure, RunError, StorageError
from rollout_farm.store.behaviour import behaviour
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import read_outcomes
from rollout_farm.store.spool import Batching, ScoreSpool, TraceSpool
from rollout_farm.store.traces import TraceFile
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.outcome import Outcome, Receipt
from tests.store.runs import identity, one_turn, three_branches

NEVER = 3600


async def test_traces_share_a_file_that_is_written_while_the_spool_is_open(run_folder):
    async with TraceSpool(run_folder, Batching(seconds=NEVER)) as spool:
        first, second = [await spool.add(identity(name), three_branches()) for name in "ab"]
        counts = 4, 4 + 3 * 11, 5, 0, (12, 12, 12), (3, 1, 1), 0, 0, None
        assert first == second == Receipt(first.file, *counts, behaviour(three_branches()), last_reply_cut=False)
        assert run_folder.list("traces") == []
        await spool.flush()
        await spool.stored(first.file)
        assert TraceFile(run_folder, first.file).read("b.1.main")[1].nodes == three_branches().nodes
        last = await spool.add(identity("c"), one_turn())
    assert run_folder.list("traces") == [first.file, last.file]


@pytest.mark.parametrize("batching", [Batching(seconds=0.01), Batching(seconds=NEVER, file_bytes=1)])
async def test_a_file_closes_by_age_or_by_size(tmp_path, batching):
    async with TraceSpool(RunFolder(tmp_path), batching) as spool:
        receipt = await spool.add(identity("a"), one_turn())
        await spool.stored(receipt.file)
        assert (tmp_path / receipt.file).exists()


async def test_a_slow_store_holds_back_new_traces(tmp_path):
    gate = threading.Event()

    class Slow(RunFolder):
        @contextmanager
        def writing(self, path):
            gate.wait(60)
            with super().writing(path) as file:
                yield file

    async with TraceSpool(Slow(tmp_path), Batching(seconds=NEVER, unwritten_bytes=10_000)) as spool:
        await spool.add(identity("a"), one_turn(2000))
        held, abandoned = (asyncio.create_task(spool.add(identity(name), one_turn())) for name in "bc")
        done, _ = await asyncio.wait([held, abandoned], timeout=0.2)
        abandoned.cancel()
        gate.set()
        assert not done
        receipt = await held
    assert TraceFile(RunFolder(tmp_path), receipt.file).read("b.1.main")[0] == identity("b")


async def test_a_failed_write_fails_its_traces_but_not_earlier_ones(tmp_path):
    spool = TraceSpool(RunFolder(tmp_path), Batching(seconds=NEVER))
    kept = await spool.add(identity("a"), one_turn())
    await spool.flush()
    lost = await spool.add(identity("b"), one_turn())
    (tmp_path / lost.file).mkdir()
    with pytest.raises(StorageError, match="cannot write"):
        async with spool:
            pass
    await spool.stored(kept.file)
    for attempt in (spool.stored(lost.file), spool.add(identity("c"), one_turn())):
        with pytest.raises(StorageError, match=lost.file):
            await attempt


async def test_a_trace_that_cannot_be_stored_fails_alone(tmp_path):
    odd = one_turn()
    odd.calls[0].sampling = SamplingParams(seed=10**30)
    async with TraceSpool(RunFolder(tmp_path)) as spool:
        with pytest.raises(Failure, match="cannot be stored"):
            await spool.add(identity("a"), odd)
        receipt = await spool.add(identity("b"), one_turn())
    assert (tmp_path / receipt.file).exists()


async def test_scores_are_announced_once_durable_and_come_back_exactly(run_folder):
    receipt = Receipt("traces/a.arrow", 1, 2, 3, 0, (5, 6), (3, 0), None, 4, "why")
    outcomes = [
        Outcome(identity("a"), "scored", 1, {"right": True}, {"\udc00": 0.5}, "done", receipt=receipt),
        Outcome(
            identity("b"), "failed", error="engine: \ud800", component="engine", retry=True, logs={"out": "\udfff"}
        ),
    ]
    seen = []

    async def on_stored(file, stored):
        seen.append((stored, read_outcomes(run_folder, file, logs=True), read_outcomes(run_folder, file)))

    async with ScoreSpool(run_folder, on_stored) as spool:
        for outcome in outcomes:
            await spool.add(outcome)
    assert seen == [(outcomes, outcomes, [msgspec.structs.replace(outcome, logs={}) for outcome in outcomes])]


async def test_a_refused_commit_stops_the_score_spool(tmp_path):
    async def on_stored(file, stored):
        raise RunError("another driver")

    spool = ScoreSpool(RunFolder(tmp_path), on_stored)
    await spool.add(Outcome(identity("a"), "unscored"))
    for attempt in (spool.flush(), spool.add(Outcome(identity("b"), "unscored"))):
        with pytest.raises(StorageError, match="another driver"):
            await attempt
    assert str(spool.error) == "another driver"
