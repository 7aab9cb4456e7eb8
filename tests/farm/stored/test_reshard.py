import asyncio
import shutil

import pytest
from typer.testing import CliRunner

from rollout_farm.cli import app
from rollout_farm.errors import ConfigError
from rollout_farm.store.audit import audit
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.labels import Label, add_label, read_labels
from rollout_farm.store.reader import open_run
from rollout_farm.store.samples import delete_step
from rollout_farm.trainers.feed import Feed
from tests.store.runs import identity, one_turn
from tests.trainers.played import Farm


@pytest.fixture
def farm(tmp_path):
    return Farm(RunFolder(tmp_path / "old"), group_size=4)


def reshard(old, new, *overrides):
    result = CliRunner().invoke(app, ["reshard", str(old), "--output", str(new), *overrides], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return open_run(new)


def column(run, name):
    return run.samples().sort_by("sample_id")[name].to_pylist()


def test_the_new_run_has_the_new_layout_and_needs_nothing_from_the_old(farm, run_folder):
    farm.branching_step()
    farm.step()
    changes = ["shards.ranks=3", "shards.groups_per_step=2", "advantages.estimator=leave-one-out"]
    new = reshard(farm.folder.uri, run_folder.uri, *changes, "signals.echo.tool=0.25")
    shutil.rmtree(farm.folder.uri)
    report = audit(new)
    assert (report.problems, report.traces, report.samples) == ([], 5, 7)
    assert [(step.number, step.ranks) for step in Feed(run_folder.uri, timeout=0).steps()] == [(0, 3)]
    assert column(new, "advantage") == pytest.approx([1, 1, 1, -0.5, -0.5, 1, -1])
    assert sum(map(sum, column(new, "ce_weights"))) == 0.5
    assert new.samples().schema.metadata[b"advantage_estimator"] == b"leave-one-out"
    assert new.summary["steps"][0]["samples"] == 7


def test_unchanged_settings_bring_back_pruned_steps_as_they_were(farm, tmp_path):
    farm.branching_step()
    farm.step()
    before = open_run(farm.folder.uri).samples().to_pylist()
    farm.journal.append(pruned_before=1)
    delete_step(farm.folder, 0)
    assert reshard(farm.folder.uri, tmp_path / "new").samples().to_pylist() == before


def test_only_whole_groups_that_were_not_dropped_are_sharded_by_their_last_attempts(farm, tmp_path):
    whole = [(one_turn(), 1.0)] * 4
    farm.group("stale", whole)
    farm.journal.append(note={"dropped": {"stale": "stale"}})
    farm.group("open", whole[:3])
    farm.group("one survivor", [whole[0], *[(None, None)] * 3])
    farm.group("retried", [(None, None), *whole[:3]])
    farm.store(identity("retried-0", attempt=2, group="retried"), one_turn(), 0.0)
    new = reshard(farm.folder.uri, tmp_path / "new")
    assert column(new, "group_id") == ["retried"] * 4
    assert column(new, "advantage") == [-0.75, 0.25, 0.25, 0.25]


def test_labels_and_dropped_groups_outlive_one_reshard_after_another(farm, tmp_path):
    for name in ("kept", "stale", "equal"):
        farm.group(name, [(one_turn(), 1.0)] * 4)
    farm.group("few", [(one_turn(), 1.0), *[(None, None)] * 3])
    farm.journal.append(note={"dropped": {"stale": "stale", "equal": "equal_rewards", "few": "too_few"}})
    for grade in ("good", "hack"):
        add_label(farm.folder, Label("kept-0.1.main", grade, "why"))
    once = reshard(farm.folder.uri, tmp_path / "once")
    twice = reshard(once.folder.uri, tmp_path / "twice", "shards.min_group_size=1")
    assert [set(column(run, "group_id")) for run in (once, twice)] == [{"kept"}, {"kept", "few"}]
    assert read_labels(twice.folder) == read_labels(farm.folder) != {}
    assert next(Journal(twice.folder).read()).note == {"dropped": {"stale": "stale", "equal": "equal_rewards"}}


def test_an_attempt_that_is_to_run_again_is_neither_sharded_nor_the_last(farm, tmp_path):
    for name in ("mended", "waiting"):
        farm.group(name, [(one_turn(), 0.0)] * 4)
    farm.journal.append(note={"run_again": ["mended-0.1.main", "waiting-0.1.main"]})
    farm.store(identity("mended-0", attempt=2, group="mended"), one_turn(), 1.0)
    new = reshard(farm.folder.uri, tmp_path / "new")
    assert (column(new, "group_id"), column(new, "reward")) == (["mended"] * 4, [1, 0, 0, 0])
    assert {outcome.identity.trace_id for outcome in new.outcomes() if outcome.identity.rollout_id.endswith("0")} == {
        "mended-0.2.main"
    }
    assert audit(new).problems == []


def test_held_out_rollouts_are_never_sharded(tmp_path):
    farm = Farm(RunFolder(tmp_path / "old"), group_size=1, held_out=[{"id": "arithmetic", "name": "sums"}])
    farm.group("g", [(one_turn(), 1.0)])
    with pytest.raises(ConfigError, match="has no group to shard"):
        reshard(farm.folder.uri, tmp_path / "new")


@pytest.mark.heavy
async def test_a_users_estimator_is_applied_to_a_real_run(rig, tmp_path, monkeypatch):
    made = await rig(lambda prompt: "7", tasksets=[{"id": "arithmetic", "count": 2}], run={"group_size": 2})
    await made.play()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def shifted(rewards, outcomes):\n    return [r + 3 for r in rewards]\n")
    new = await asyncio.to_thread(reshard, made.output.uri, tmp_path / "new", "advantages.estimator=mine.py:shifted")
    assert column(new, "advantage") == [3] * 4
    assert audit(new).ok


@pytest.mark.parametrize(
    ("output", "override", "words"),
    [
        ("new", "run.group_size=2", r"only keys of \[shards\]"),
        ("new", "shards.rank=2", "did you mean 'ranks'"),
        ("new", "signals.teacher=big", "teacher cannot change"),
        ("old/inside", "shards.ranks=2", "within the run itself"),
        (".", "shards.ranks=2", "is not empty"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(farm, tmp_path, output, override, words):
    farm.step()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ConfigError, match=words):
        reshard(farm.folder.uri, tmp_path / output, override)
    assert sorted(tmp_path.rglob("*")) == before
