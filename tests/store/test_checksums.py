import random

import pyarrow as pa
import pytest
from msgspec.structs import replace

from rollout_farm.errors import StorageError
from rollout_farm.store.arrow_file import ArrowFile, copy_file
from rollout_farm.store.audit import audit
from rollout_farm.store.exchange import Offer, read_offer, write_offer
from rollout_farm.store.folder import Ranges, RunFolder
from rollout_farm.store.format import read_record
from rollout_farm.store.labels import Label, add_label, read_labels
from rollout_farm.store.reader import Run
from rollout_farm.store.scores import read_outcomes, write_outcomes
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trainers.feed import Feed
from rollout_farm.view.detail import detail
from rollout_farm.view.index import Index
from tests.store.runs import identity, one_turn
from tests.trainers.played import Farm

SHARD = "samples/step-000000/rank-00.arrow"


def flip(folder, path, bit):
    data = bytearray(folder.get(path))
    data[bit // 8] ^= 1 << bit % 8
    if folder.local:
        (folder.local / path).write_bytes(data)
    else:
        folder.put(path, bytes(data))


@pytest.fixture
def folder(tmp_path):
    Farm(folder := RunFolder(tmp_path / "run")).step()
    add_label(folder, Label("g0_0-0.1.main", "good"))
    write_offer(folder, Offer(1))
    return folder


def view(folder):
    (index := Index(Run(folder))).advance()
    if index.fault:
        raise StorageError(index.fault)
    return detail(index, "g0_0-0.1.main")


@pytest.mark.parametrize(
    ("kind", "readers"),
    [
        (
            "samples",
            [lambda folder: Feed(folder.uri).step(0).samples, lambda folder: Run(folder).samples(0, 0, ["step"])],
        ),
        ("traces", [lambda folder: Run(folder).traces(), view]),
        ("scores", [lambda folder: Run(folder).traces(["reward"]), view]),
        ("commits", [lambda folder: Feed(folder.uri).step(0), view]),
        ("plans", [view]),
        ("labels", [read_labels, view]),
        ("weights", [lambda folder: read_offer(folder, 0)]),
    ],
)
def test_a_flipped_bit_is_an_error_that_names_the_file(folder, kind, readers):
    path = folder.list(kind)[0]
    flip(folder, path, 4 * len(folder.get(path)))
    for read in readers:
        with pytest.raises(StorageError, match=f"{path} is damaged"):
            read(folder)
    assert f"{path} is damaged" in audit(Run(folder)).problems[0]


@pytest.mark.heavy
@pytest.mark.parametrize(("path", "read"), [(SHARD, ArrowFile), ("commits/000000000.json", read_record)])
def test_no_bit_and_no_cut_goes_unnoticed(folder, path, read):
    data = folder.get(path)
    # Every bit of the end, where the checksums themselves are.
    end = range(max(8 * len(data) - 1200, 0), 8 * len(data))
    for bit in (*range(0, end.start, 499), *end):
        flip(folder, path, bit)
        with pytest.raises(StorageError, match=path):
            read(folder, path)
        flip(folder, path, bit)
    read(folder, path)
    for length in (0, 7, len(data) // 2, len(data) - 1):
        (folder.local / path).write_bytes(data[:length])
        with pytest.raises(StorageError, match=path):
            read(folder, path)


def test_some_columns_of_a_large_shard_are_checked_without_the_others(run_folder, tmp_path):
    Farm(run_folder).step([(one_turn(200_000), 1.0), (one_turn(), 0.0)])
    data, run = run_folder.get(SHARD), Run(run_folder)
    assert pa.ipc.open_file(data).read_all() == run.samples()
    assert pa.ipc.open_stream(data[8:]).read_all() == run.samples()
    flip(run_folder, SHARD, 8 * data.index((100_000).to_bytes(4, "little")))
    assert run.samples(columns=["advantage"])["advantage"].to_pylist() == [0.5, -0.5]
    for read in (lambda: run.samples(columns=["token_ids"]), lambda: copy_file(run_folder, RunFolder(tmp_path), SHARD)):
        with pytest.raises(StorageError, match=f"{SHARD} is damaged"):
            read()


def test_long_logs_are_kept_whole_and_read_only_by_those_who_ask(run_folder, monkeypatch):
    monkeypatch.setattr("rollout_farm.store.scores._BATCH_BYTES", 8_000_000)
    logs = [{"tests": random.Random(size).randbytes(size // 2).hex()} for size in (8_000_000, 1_200_000)]
    outcomes = [Outcome(identity(str(at)), "scored", 1.0, logs=log) for at, log in enumerate(logs)]
    write_outcomes(run_folder, "scores/a", outcomes)
    Farm(run_folder).journal.append(scores=("scores/a",))
    assert list(Run(run_folder).outcomes(logs=True)) == outcomes

    flip(run_folder, "scores/a", 8 * 2_000_000)
    fetched, fetch = [], Ranges.__getitem__
    monkeypatch.setattr(Ranges, "__getitem__", lambda *call: fetched.append(fetch(*call)) or fetched[-1])
    assert read_outcomes(run_folder, "scores/a") == [replace(outcome, logs={}) for outcome in outcomes]
    assert run_folder.local or 0 < sum(map(len, fetched)) < 1_200_000
    assert Run(run_folder).traces(["reward"])["reward"].to_pylist() == [1.0, 1.0]
    with pytest.raises(StorageError, match="scores/a is damaged"):
        read_outcomes(run_folder, "scores/a", logs=True)
