import asyncio
import itertools
import shutil
from contextlib import suppress

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import RunError, StorageError
from rollout_farm.farm.launch import launch
from rollout_farm.farm.run_state import RunState
from rollout_farm.store import checkpointer as writing
from rollout_farm.store.audit import audit
from rollout_farm.store.audit_checkpoints import check_checkpoints
from rollout_farm.store.checkpointer import Checkpointer
from rollout_farm.store.checkpoints import INDEX, Checkpoint, read_index
from rollout_farm.store.commits import Journal, commit_path
from rollout_farm.store.events import GroupsDropped, OfferAccepted, RunAgain
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import write_manifest
from rollout_farm.store.reader import Run
from rollout_farm.store.scores import write_outcomes
from rollout_farm.store.steps import plan_step
from rollout_farm.trace.outcome import Outcome, Receipt
from rollout_farm.view.index import Index
from rollout_farm.view.overview import overview
from tests.store.runs import identity
from tests.store.test_format_1 import STORED, contents

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def small_checkpoints(monkeypatch):
    monkeypatch.setattr(writing, "_FEWEST_FILES", 4)
    monkeypatch.setattr(writing, "_MERGED_AT_ONCE", 2)
    monkeypatch.setattr(writing, "_BATCH_BYTES", 4096)


class Counting(RunFolder):
    reads = 0

    def get(self, path):
        self.reads += 1
        return super().get(path)

    def content(self, path, sparse=False):
        self.reads += 1
        return super().content(path, sparse)

    def list(self, prefix="", after=""):
        self.reads += 1
        return super().list(prefix, after)


def add_groups(folder, numbers, after_each=lambda: None):
    """Each has a retry, and then goes into a step, is dropped, or has a rollout that is to run again."""
    write_manifest(folder, {"config": {"run": {}}})
    list((journal := Journal(folder)).outlines())
    for n in numbers:
        receipt = Receipt("traces/none.arrow", 1, 20, 10, 0, (30,), (10,), 0, 0, None)
        failed = Outcome(identity(f"{n}a", 1, f"g-{n}"), "failed", error="half a pair: \ud83d", logs={"x": "log"})
        group = [Outcome(identity(f"{n}{m}", 2, f"g-{n}"), "scored", n / 8, receipt=receipt) for m in "ab"]
        for name, outcomes in (("first", [failed]), ("second", group)):
            write_outcomes(folder, f"scores/{n}-{name}.arrow", outcomes)
        journal.append(scores=(f"scores/{n}-first.arrow", f"scores/{n}-second.arrow"))
        if n % 3 == 0:
            journal.append(planned=(plan_step(n // 3, [[(each, 0.0) for each in group]], 1),))
            journal.append(steps=(n // 3,), pruned_before=n // 6, events=[OfferAccepted(n // 3, n // 3 + 1)])
        elif n % 3 == 1:
            journal.append(events=[GroupsDropped({f"g-{n}": "equal_rewards"})])
        else:
            journal.append(events=[RunAgain((group[0].identity.trace_id,))])
        after_each()


def checkpointed(folder, groups):
    add_groups(folder, range(groups), Checkpointer(folder).advance)
    return folder


def index_of(folder):
    return read_index(folder, folder.get(commit_path(0)))


def as_read(folder):
    run = Run(folder)
    rows = [run.traces(["trace_id", "reward", "error"], attempts).to_pylist() for attempts in ("last", "all")]
    return rows, run.steps, run.history.version, run.history.dropped, run.history.groups()


def as_viewed(folder):
    index = Index(Run(folder))
    while index.advance():
        pass
    return index.fault, overview(index), index.snapshot.files


def as_resumed(folder):
    values = {"tasksets": [{"id": "arithmetic"}], "run": {"output": folder.uri, "group_size": 2}}
    state = RunState(Config.load(Source(values, STORED)), "generate")
    state.replay(folder, Journal(folder))
    return state.summary(), state.accepted_offers, state.open_earlier, state.closed_earlier, state.unwritten


def seen(uri):
    return [look(RunFolder(uri)) for look in (as_read, as_viewed, as_resumed)]


def seen_without_checkpoints(folder):
    index = folder.get(INDEX)
    folder.delete(INDEX)
    try:
        return seen(folder.uri)
    finally:
        if index:
            folder.put(INDEX, index)


def test_checkpoints_give_what_the_journal_gives(run_folder):
    checkpointed(run_folder, 11)
    assert len(index_of(run_folder)) > 1
    assert seen(run_folder.uri) == seen_without_checkpoints(run_folder)
    assert list(check_checkpoints(run_folder)) == []


@pytest.mark.parametrize("look", [as_read, as_viewed, as_resumed])
def test_a_run_eight_times_as_long_takes_few_more_reads(tmp_path, look):
    short, long = (Counting(checkpointed(RunFolder(tmp_path / str(groups)), groups).uri) for groups in (6, 48))
    look(short), look(long)
    assert long.reads <= short.reads + 12 < len(long.list("commits")) / 2


def test_merging_keeps_the_checkpoints_few_at_every_length(monkeypatch):
    monkeypatch.undo()
    checkpoints, most = [], 0
    for first in range(0, 200_000, writing._FEWEST_FILES):
        checkpoints.append(Checkpoint(first, first + writing._FEWEST_FILES, writing._FEWEST_FILES, 0))
        while (at := writing._next_merge(checkpoints)) is not None:
            whole = Checkpoint(checkpoints[at].first, checkpoints[-1].end, sum(c.files for c in checkpoints[at:]), 0)
            checkpoints[at:] = [whole]
        most = max(most, len(checkpoints))
    assert most == 28


def test_a_crash_before_any_write_loses_nothing_and_the_next_driver_goes_on(tmp_path):
    class Crash(Exception):
        pass

    class Crashing(RunFolder):
        def check(self):
            self.writes_left -= 1
            if self.writes_left < 0:
                raise Crash

    folder = checkpointed(RunFolder(tmp_path / "run"), 2)
    add_groups(folder, range(2, 5))
    expected = seen_without_checkpoints(folder)
    for writes in itertools.count():
        crashing = Crashing(shutil.copytree(folder.local, tmp_path / str(writes)))
        crashing.writes_left, crashing.commits = writes, folder.commits
        with suppress(Crash):
            Checkpointer(crashing).advance()
            break
        assert seen(crashing.uri) == expected
        (again := RunFolder(crashing.uri)).commits = folder.commits
        assert Checkpointer(again).advance() and index_of(again)[-1].end == folder.commits
        assert (seen(again.uri), list(check_checkpoints(again))) == (expected, [])
    assert writes == 5, "two new files, two merged ones, and the index"


def test_a_reader_is_not_disturbed_by_merges_under_it(run_folder):
    checkpointed(run_folder, 7)
    before, follower = index_of(run_folder), Run(RunFolder(run_folder.uri))
    commits, outcomes = Journal(RunFolder(run_folder.uri)).outlines(), follower.outcomes("all")
    first_commit, first_outcome = next(commits), next(outcomes)
    add_groups(run_folder, range(7, 20), Checkpointer(run_folder).advance)
    assert not set(before) & set(index_of(run_folder))
    assert [each.number for each in (first_commit, *commits)] == list(range(run_folder.commits))
    whole = list(Run(RunFolder(run_folder.uri)).outcomes("all"))
    assert ([first_outcome, *outcomes], list(follower.outcomes("all"))) == (whole[: 7 * 3], whole)


def test_a_driver_that_was_taken_over_can_only_write_checkpoints_that_are_true(run_folder):
    add_groups(run_folder, range(3))
    list((old_journal := Journal(run_folder)).outlines())
    old = Checkpointer(run_folder)
    old._first_commit = run_folder.get(commit_path(0))  # It has started, and stalls before its first checkpoint.
    new = Checkpointer(new_folder := RunFolder(run_folder.uri))
    add_groups(new_folder, range(3, 9), new.advance)
    expected = seen(run_folder.uri)

    write_outcomes(run_folder, "scores/late.arrow", [Outcome(identity("late"), "scored", 1.0)])
    with pytest.raises(RunError, match="taken over"):
        old_journal.append(scores=("scores/late.arrow",))
    assert old.advance() and index_of(run_folder)[-1].end == run_folder.commits < new_folder.commits
    assert seen(run_folder.uri) == expected

    add_groups(new_folder, range(9, 11), new.advance)
    assert index_of(new_folder)[-1].end == new_folder.commits
    assert list(check_checkpoints(new_folder)) == []


async def test_nothing_is_written_into_a_folder_that_was_replaced(tmp_path):
    async with Lease(folder := RunFolder(tmp_path / "run")):
        add_groups(folder, range(3))
        folder.local.rename(tmp_path / "old")
        add_groups(RunFolder(folder.uri), range(3))
        with pytest.raises(StorageError, match="deleted or replaced"):
            Checkpointer(folder).advance()
    assert folder.list("checkpoints") == []


def test_the_checkpoints_of_a_deleted_journal_are_not_believed(tmp_path):
    folder = checkpointed(RunFolder(tmp_path), 4)
    shutil.rmtree(tmp_path / "commits")
    add_groups(RunFolder(tmp_path), range(1))
    assert len(list(Run(folder).outcomes("all"))) == 3


@pytest.mark.parametrize("part", ["commits", "scores", "index"])
@pytest.mark.parametrize("lost", [True, False])
def test_a_bad_checkpoint_is_passed_over_reported_and_written_again(tmp_path, part, lost):
    folder = checkpointed(RunFolder(tmp_path), 7)
    expected, path = seen(tmp_path), INDEX if part == "index" else getattr(index_of(folder)[0], part)
    data = folder.get(path)
    folder.delete(path) if lost else folder.put(path, data[:20] + bytes([data[20] ^ 1]) + data[21:])
    assert seen(tmp_path) == expected
    assert any(path in problem for problem in audit(Run(folder)).problems) != (lost and part == "index")
    as_resumed(resumed := RunFolder(tmp_path))
    assert Checkpointer(resumed).advance()
    assert (index_of(resumed)[-1].end, list(check_checkpoints(resumed))) == (folder.commits, [])


def test_audit_finds_a_checkpoint_that_differs_from_its_files(tmp_path):
    folder = checkpointed(RunFolder(tmp_path), 2)
    write_outcomes(folder, "scores/0-first.arrow", [Outcome(identity("0a", 1, "g-0"), "failed", error="another")])
    assert "differs from scores/0-first.arrow" in next(check_checkpoints(folder))


async def test_a_run_of_format_1_gains_checkpoints_on_the_thread_and_reads_the_same(tmp_path):
    folder = RunFolder(shutil.copytree(STORED, tmp_path / "run"))
    before = contents(Run(RunFolder(folder.uri))), list(Run(RunFolder(folder.uri)).outcomes("all"))
    async with Lease(folder), Checkpointer(folder):
        list(Journal(folder).outlines())
    run = Run(RunFolder(folder.uri))
    assert (contents(run), list(run.outcomes("all")), audit(run).problems) == (*before, [])
    assert all(file.checkpoint for file in run.history.score_files) and not run.folder.unreadable


async def test_a_resume_spends_no_read_on_checkpoints_before_its_first_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_POLL_SECONDS", 0.001)
    add_groups(RunFolder(tmp_path), range(3))
    async with Lease(folder := Counting(tmp_path)), Checkpointer(folder):
        list((journal := Journal(folder)).outlines())
        reads = folder.reads
        await asyncio.sleep(0.05)
        assert folder.reads == reads
        journal.append()
        async with asyncio.timeout(60):
            while not folder.has(INDEX):  # noqa: ASYNC110
                await asyncio.sleep(0.01)


async def test_a_run_writes_checkpoints_unasked_and_resumes_from_them(forge, tmp_path):
    async def generate(tasks):
        values = {"model": forge.model, "tasksets": [{"id": "arithmetic", "limit": tasks}]}
        values |= {"run": {"output": "out", "group_size": 2}, "shards": {"groups_per_step": 1}}
        return await launch(Source(values, tmp_path), "generate", forge)

    forge.script = lambda prompt: "4"
    await generate(4)
    folder = RunFolder(tmp_path / "out")
    assert index_of(folder)
    summary = await generate(6)
    assert (summary["scored"], len(summary["steps"]), len(forge.engine.requests)) == (12, 6, 12)
    assert audit(Run(folder)).problems == []
