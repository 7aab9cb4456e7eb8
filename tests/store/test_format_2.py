"""format-2/ is a run as the first writers of that format stored it. Never write it again: migrate instead.

format-2.json holds what was read from it then. One shard is padded, so that it has several blocks to check.
"""

import json
import shutil
from pathlib import Path

import pytest

import rollout_farm as rf
from rollout_farm.store.audit import audit
from rollout_farm.store.exchange import Offer, read_offer, read_released
from rollout_farm.store.labels import read_labels
from tests.store.test_format_1 import as_far_as, contents

STORED = Path(__file__).with_name("format-2")


@pytest.fixture
def run(tmp_path):
    return rf.open_run(shutil.copytree(STORED, tmp_path / "run"))


def test_every_stored_value_is_read_as_it_was(run):
    old = json.loads(STORED.with_suffix(".json").read_text())
    assert as_far_as(old, contents(run)) == old


def test_it_opens_whole(run):
    report = audit(run)
    assert (report.problems, report.samples, run.steps, run.ranks(0)) == ([], 10, [0, 1], 2)
    assert [outcome.blame.on for outcome, _ in run.rollouts() if outcome.blame] == ["agent", "farm"]
    assert (read_offer(run.folder, 0), read_released(run.folder, 1)) == (Offer(1, path="/weights/1"), 1)
    assert read_labels(run.folder)["g-0.1.main"].grade == "good"


def test_its_second_step_has_what_a_trainer_weighs_tokens_by(run):
    sample = run.samples(1).sort_by("sample_id").to_pylist()[0]
    assert [value for value, loss in zip(sample["advantages"], sample["loss_mask"], strict=True) if loss] == [1, 1, 0.5]
    assert (sample["kept_ids"], sum(sample["kept_counts"])) == ([20, 7, 21, 7, 40, 7], 6)
    assert run.samples(0)["advantages"].null_count == 5


def test_its_lease_proves_a_lost_end(run):
    run.folder.delete(last := run.folder.list("commits")[-1])
    assert f"{last} is missing" in audit(run).problems[0]
