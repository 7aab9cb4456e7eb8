"""A proxy's log of turns gives back the traces as they were, from few files."""

import asyncio

import pytest
from msgspec.structs import replace

from rollout_farm.errors import StorageError
from rollout_farm.store import turns
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.spool import TraceSpool
from rollout_farm.store.turns import TurnLog, read_log
from rollout_farm.trace.prefix import first_calls
from rollout_farm.trace.trace import Trace
from tests.store.runs import identity, long_trace, reply, say


def follow(log, name, trace):
    trace.id = identity(name).trace_id
    log.follow(identity(name), trace)
    return trace


def logged(folder, log):
    return [each.read(folder) for each in read_log(folder, log.name)]


async def test_files_do_not_grow_with_turns_and_go_with_the_commit(run_folder, monkeypatch):
    monkeypatch.setattr(turns, "_MOST_OBJECTS", 3)
    log = TurnLog(run_folder, spool := TraceSpool(run_folder))
    one, other, node = follow(log, "one", Trace("")), follow(log, "other", long_trace(2)), None
    for turn in range(8):
        node = reply(one, say(one, node, "tool", [turn]), [20, turn])
        await log.flush()
        assert logged(run_folder, log) == [one, other]
        assert len(run_folder.list("turns")) <= (1 if run_folder.local else 3)

    one.nodes[1].excluded, one.calls[0].kind = "side_call", "side"
    log.release([identity("other").attempt_id])
    await log.flush()
    assert logged(run_folder, log) == [one]

    log.sealed(identity("one"), receipt := await spool.add(identity("one"), one))
    await spool.flush()
    await log.flush()
    assert [(each.trace, each.receipt) for each in read_log(run_folder, log.name)] == [(None, receipt)]
    assert logged(run_folder, log) == [one]
    log.release([identity("one").attempt_id])
    await log.flush()
    assert run_folder.list("turns") == []


async def test_in_a_folder_a_call_is_written_ahead_even_while_the_log_begins_anew(tmp_path):
    log = TurnLog(folder := RunFolder(tmp_path), TraceSpool(folder))
    one, node = follow(log, "one", Trace("")), None
    for turn in range(4):
        if turn == 2:
            follow(log, "other", long_trace(400))
            await log.flush()
            log.release([identity("other").attempt_id])
            batch = asyncio.create_task(log.flush())
            await asyncio.sleep(0)
        node = reply(one, say(one, node, "tool", [turn]), [20, turn])
        await log.write_ahead(identity("one"))
        assert logged(folder, log) == [one]
    await batch
    assert folder.list("turns") == [f"turns/{log.name}/000000002-00.log"]


@pytest.mark.parametrize("tear", [lambda data: data[:-1], lambda data: data[:-300], lambda data: data[:-9] + bytes(9)])
async def test_a_torn_last_record_loses_that_turn_only(tmp_path, tear):
    log = TurnLog(folder := RunFolder(tmp_path), TraceSpool(folder))
    trace = follow(log, "one", long_trace(5))
    await log.flush()
    (file,) = folder.list("turns")
    folder.put(file, tear(folder.get(file)))
    assert logged(folder, log) == [first_calls(trace, 4)]


async def test_a_trace_that_cannot_be_written_spoils_no_other(tmp_path):
    log = TurnLog(folder := RunFolder(tmp_path), TraceSpool(folder))
    bad, good = follow(log, "bad", long_trace(1)), follow(log, "good", long_trace(1))
    bad.calls[0].sampling = replace(bad.calls[0].sampling, seed=2**70)
    await log.flush()
    assert logged(folder, log) == [good]


async def test_a_failed_write_is_a_storage_fault_of_the_proxy(tmp_path):
    (tmp_path / "turns").touch()
    log = TurnLog(folder := RunFolder(tmp_path), spool := TraceSpool(folder))
    follow(log, "one", long_trace(1))
    await log.flush()
    with pytest.raises(StorageError, match=r"cannot write .*turns"):
        await spool.flush()
