"""format-1/ is a run as the first release stored it, with a scripted model. Never write it again: migrate instead.

format-1.json holds what that release read from it. Columns and fields may be added, but these must stay as they are.
"""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import rollout_farm as rf
from rollout_farm.farm.report.progress import NewsOnly
from rollout_farm.farm.stored.reshard import SampleSettings, reshard
from rollout_farm.judges.review import Review
from rollout_farm.store.audit import audit
from rollout_farm.store.folder import RunFolder
from rollout_farm.trainers.packing import Packing

STORED = Path(__file__).with_name("format-1")


@pytest.fixture
def run(tmp_path):
    return rf.open_run(shutil.copytree(STORED, tmp_path / "run"))


def contents(run):
    tables = {
        "traces": run.traces(attempts="all").sort_by("trace_id").to_pylist(),
        "samples": run.samples().sort_by("sample_id").to_pylist(),
    }
    return json.loads(json.dumps(tables, default=bytes.hex))


def as_far_as(old, new):
    """`new` without what a later release has added."""
    if isinstance(old, dict):
        return {key: as_far_as(value, new[key]) for key, value in old.items()}
    return [as_far_as(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_every_stored_value_is_read_as_it_was(run):
    old = json.loads(STORED.with_suffix(".json").read_text())
    assert as_far_as(old, contents(run)) == old


def test_it_opens_whole(run):
    report = audit(run)
    assert (report.problems, report.samples, run.steps, run.ranks(0)) == ([], 3, [0], 2)
    assert (run.summary["scored"], run.summary["failed"], run.config["program"]["id"]) == (3, 3, "simulated-user")
    assert {outcome.identity.agent for outcome, trace in run.rollouts() if trace} == {"solver", "user", "rubric"}
    assert len(Review(run).labels) == 1


async def test_it_can_be_trained_on_and_resharded(run, tmp_path):
    loss_tokens = sum(map(sum, run.samples()["loss_mask"].to_pylist()))
    assert {(each.count, each.loss_tokens) for each in (Packing(run, 0, rank, 400, "error") for rank in (0, 1))} == {
        (2, loss_tokens)
    }
    await reshard(run, RunFolder(tmp_path / "new"), SampleSettings(), NewsOnly(print))
    assert audit(rf.open_run(tmp_path / "new")).samples == 3


def widened(kind):
    if pa.types.is_struct(kind):
        return pa.struct([*((field.name, widened(field.type)) for field in kind), ("later", pa.int8())])
    return pa.list_(widened(kind.value_type)) if pa.types.is_list(kind) else kind


def rewrite_tables(run, change):
    for path in run.folder.local.rglob("*.arrow"):
        file = pa.ipc.open_file(path.read_bytes())
        kind = change(pa.struct(file.schema))
        with pa.ipc.new_file(path, pa.schema(list(kind), file.schema.metadata)) as writer:
            for batch in map(file.get_batch, range(file.num_record_batches)):
                writer.write_batch(pa.RecordBatch.from_struct_array(batch.to_struct_array().cast(kind)))
    return rf.open_run(run.folder.uri)


def test_what_a_later_release_adds_is_passed_over(run):
    before, rollouts = contents(run), list(run.rollouts("all"))
    for path in run.folder.local.glob("*/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"later": 1}))
    later = rewrite_tables(run, widened)
    assert (contents(later), list(later.rollouts("all")), audit(later).problems) == (before, rollouts, [])
    assert len(Review(later).labels) == 1


def test_a_column_that_an_earlier_release_lacked_is_null(run):
    earlier = rewrite_tables(run, lambda kind: pa.struct(f for f in kind if f.name not in ("last_reply", "truncated")))
    assert set(earlier.traces(["last_reply"])["last_reply"].to_pylist()) == {None}
    assert earlier.samples()["truncated"].null_count == earlier.samples(0, None, ["truncated"])[0].null_count == 3
