import pytest

from rollout_farm.errors import RunError, StorageError
from rollout_farm.store.audit import audit
from rollout_farm.store.commits import Commit, Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import write_summary
from rollout_farm.store.reader import Run
from rollout_farm.store.steps import StepPlan
from tests.store.runs import RunBuilder, identity, three_branches


def test_each_read_gives_the_commits_since_the_last(run_folder):
    writer, reader = Journal(run_folder), Journal(run_folder)
    assert list(reader.read()) == []
    made = [writer.append(scores=(f"scores/{number}",), note={"text": "\ud83d"}) for number in range(12)]
    assert list(reader.read()) == made
    writer.append(pruned_before=0)
    assert list(reader.read()) == [Commit(12, pruned_before=0)]
    assert list(reader.read()) == list(writer.read()) == []


def test_a_plan_survives_its_commit(run_folder):
    run = RunBuilder(run_folder)
    plan = run.shard(0, [run.store(identity("a"), three_branches())], ranks=2)
    assert [commit.planned for commit in Journal(run_folder).read()] == [(), (plan,), ()]


@pytest.mark.parametrize("awkward", ["plain", "\ud83d", float("inf")])
def test_an_outline_says_what_the_whole_commit_does(run_folder, awkward):
    run = RunBuilder(run_folder)
    run.shard(0, [run.store(identity("a"), three_branches())], ranks=2)
    run.journal.append(scores=(f"scores/{awkward}",), pruned_before=1, note={"value": awkward})

    def gist(commit):
        plans = [(plan.step, plan.ranks) for plan in commit.planned]
        return commit.number, commit.scores, plans, commit.steps, commit.pruned_before

    assert list(map(gist, Journal(run_folder).outlines())) == list(map(gist, Journal(run_folder).read()))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b'{"number":0,"format":99}', "upgrade it"),
        (b'{"number":"another shape","format":99}', "upgrade it"),
        (b'{"number":0}', "no format version"),
        (b'{"number":0,"format":1,"steps":["a"]}', "damaged"),
        (b'{"number":0,"format":1,"planned":[{"traces":[', "damaged"),
    ],
)
def test_a_commit_that_cannot_be_read_is_refused_in_outline_too(tmp_path, data, problem):
    (folder := RunFolder(tmp_path)).put("commits/000000000.json", data)
    for read in (Journal.read, Journal.outlines):
        with pytest.raises(StorageError, match=problem):
            list(read(Journal(folder)))


def test_a_second_driver_fences_off_the_first_even_with_the_same_content(run_folder):
    first, second = Journal(run_folder), Journal(run_folder)
    first.append()
    list(second.read())
    assert second.append(steps=(0,)).number == 1
    for _ in range(2):
        with pytest.raises(RunError, match="another driver"):
            first.append(steps=(0,))
    assert len(run_folder.list("commits")) == 2


def test_a_driver_that_was_taken_over_replaces_no_plan(run_folder):
    first, second = Journal(run_folder), Journal(run_folder)
    made = second.append(planned=(StepPlan(0, 1, ("second",), ()),))
    with pytest.raises(RunError, match="another driver"):
        first.append(planned=(StepPlan(0, 1, ("first",), ()),))
    assert list(Journal(run_folder).read()) == [made]


def test_our_own_retried_request_is_not_another_driver(run_folder):
    class Retrying(RunFolder):
        def create(self, path, data):
            super().create(path, data)
            return super().create(path, data)

    journal = Journal(Retrying(run_folder.uri))
    assert [journal.append(), journal.append()] == list(Journal(run_folder).read()) == [Commit(0), Commit(1)]


def test_a_commit_that_arrived_despite_an_error_is_not_another_driver(tmp_path):
    class LosesOneAnswer(RunFolder):
        lost = False

        def create(self, path, data):
            created = super().create(path, data)
            if not self.lost:
                self.lost = True
                raise StorageError("timed out")
            return created

    journal = Journal(LosesOneAnswer(tmp_path))
    with pytest.raises(StorageError):
        journal.append(scores=("a",))
    assert journal.append(scores=("b",)).number == 1


def test_a_lost_commit_is_not_taken_for_the_end(run_folder):
    journal = Journal(run_folder)
    for _ in range(3):
        journal.append()
    run_folder.delete("commits/000000001.json")
    with pytest.raises(StorageError, match=r"000000001\.json is missing"):
        list(Journal(run_folder).read())


def lose(folder, *numbers):
    for number in numbers:
        folder.delete(f"commits/{number:09}.json")


@pytest.mark.parametrize("lost", [(1, 2), (0, 1, 2), range(1, 39)])
def test_a_gap_of_any_length_is_an_error_for_every_reader(run_folder, lost):
    run = RunBuilder(run_folder)
    for _ in range(40):
        run.journal.append()
    lose(run_folder, *lost)
    missing = f"{lost[0]:09}.json is missing"
    for read in (lambda: list(Journal(run_folder).read()), Run(run_folder).traces, lambda: Run(run_folder).steps):
        with pytest.raises(StorageError, match=missing):
            read()
    assert missing in audit(Run(run_folder)).problems[0]


async def test_the_lease_proves_a_lost_end_even_after_another_driver_has_come_and_gone(run_folder):
    journal, follower = Journal(run_folder), Journal(RunFolder(run_folder.uri))
    async with Lease(run_folder):
        journal.append()
        assert len(list(follower.read())) == 1
        for _ in range(3):
            journal.append()
    lose(run_folder, 1, 2, 3)
    async with Lease(RunFolder(run_folder.uri)):
        pass
    for reader in (follower, Journal(run_folder)):
        with pytest.raises(StorageError, match=r"000000001\.json is missing, though .* counts 4 commits"):
            list(reader.read())


def test_the_summary_proves_a_lost_end_where_there_is_no_lease(run_folder):
    run = RunBuilder(run_folder)
    run.shard(0, [run.store(identity("a"), three_branches())])
    write_summary(run_folder, {"steps": [{"step": 0}]})
    assert Run(run_folder).steps == [0]
    lose(run_folder, 1, 2)
    with pytest.raises(StorageError, match=r"000000001\.json is missing, though summary\.json has step 0"):
        Run(run_folder).traces()


async def test_polling_a_live_run_lists_its_commits_once(tmp_path):
    listed = []

    class Watched(RunFolder):
        def list(self, prefix="", after=""):
            listed.append(prefix)
            return super().list(prefix, after)

    async with Lease(folder := RunFolder(tmp_path)):
        writer, reader = Journal(folder), Journal(Watched(tmp_path))
        for _ in range(5):
            assert [writer.append()] == list(reader.read())
            assert list(reader.read()) == []
    assert listed.count("commits") == 1


def test_a_journal_that_was_cut_or_begun_again_stops_its_driver_and_its_readers(run_folder):
    writer, reader = Journal(run_folder), Journal(run_folder)
    assert [writer.append(), writer.append()] == list(reader.read())
    lose(run_folder, 0, 1)
    with pytest.raises(StorageError, match=r"000000001\.json was deleted during the run"):
        writer.append()
    another = Journal(run_folder)
    for _ in range(3):
        another.append()
    with pytest.raises(StorageError, match="deleted or replaced"):
        list(reader.read())
