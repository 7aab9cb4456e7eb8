import pickle
import subprocess
import sys

import pyarrow as pa
import pytest

from rollout_farm import FarmError, open_run
from rollout_farm.store.manifest import write_summary
from rollout_farm.store.samples import delete_step
from rollout_farm.store.scores import write_outcomes
from rollout_farm.store.traces import receipt_of, to_row, write_traces
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Trace
from tests.store.runs import RunBuilder, identity, one_turn, three_branches

TRACE_COLUMNS = """trace_id rollout_id attempt group_id task_id taskset harness agent status reward rewards metrics
    error stop num_turns num_branches last_reply messages nodes calls timing"""
SAMPLE_COLUMNS = """sample_id trace_id rollout_id agent group_id task_id step branch token_ids sampled_mask loss_mask
    logprobs reward advantage spans"""


def test_an_empty_run_gives_empty_tables_with_every_column(run_folder):
    RunBuilder(run_folder)
    run = open_run(run_folder.uri)
    assert (run.steps, run.summary, run.config, list(run.rollouts())) == ([], None, {"run": {"seed": 7}}, [])
    for table, columns in ((run.traces(), TRACE_COLUMNS), (run.samples(), SAMPLE_COLUMNS)):
        assert table.num_rows == 0
        assert set(columns.split()) <= set(table.column_names)


def test_scores_are_joined_to_their_traces_where_there_are_any(run_folder):
    builder = RunBuilder(run_folder)
    builder.store(identity("a", attempt=2), three_branches(), 0.5)
    builder.store(identity("a", attempt=2, agent="judge"), one_turn(), 0.25)
    builder.store(identity("a"), one_turn(), None, "failed")
    lost = builder.store(identity("b"), None, None, "failed")
    run = open_run(run_folder.uri)
    assert run.traces(["num_branches", "trace_id", "reward"]).to_pydict() == {
        "num_branches": [3, 1, None],
        "trace_id": ["a.2.main", "a.2.judge", "b.1.main"],
        "reward": [0.5, 0.25, None],
    }
    everything = run.traces(attempts="all")
    everything.validate(full=True)
    assert everything["last_reply"].to_pylist() == ["assistant 5", "assistant 1", "assistant 1", None]
    (first, trace), _, last = run.rollouts()
    assert (trace.nodes, last) == (three_branches().nodes, (lost, None))
    assert (run.trace(first), run.trace(first, tokens=False)) == (trace, trace.without_tokens())


def test_traces_scattered_over_files_and_batches_meet_their_own_scores(run_folder):
    builder, outcomes = RunBuilder(run_folder), []
    for file in ("traces/even", "traces/odd"):
        numbers = range(file == "traces/odd", 20, 2)
        traces = {n: Trace.of(Message.of("user", "x" * 80_000), Message.of("assistant", str(n))) for n in numbers}
        write_traces(run_folder, file, [to_row(identity(f"r{n}"), trace) for n, trace in traces.items()])
        outcomes += [Outcome(identity(f"r{n}"), "scored", n, receipt=receipt_of(traces[n], file)) for n in numbers]
    write_outcomes(run_folder, "scores/all", sorted(outcomes, key=lambda outcome: outcome.reward * 7 % 20))
    builder.journal.append(scores=("scores/all",))
    run = open_run(run_folder.uri)
    rows = pa.Table.from_batches(run.iter_traces(["reward", "last_reply"])).to_pylist()
    expected = [(number, str(number)) for number in range(20)]
    assert sorted((row["reward"], row["last_reply"]) for row in rows) == expected
    assert sorted((outcome.reward, trace.last_reply) for outcome, trace in run.rollouts()) == expected


def test_a_live_run_grows_by_commits_alone(run_folder):
    builder = RunBuilder(run_folder)
    run = open_run(run_folder.uri)
    builder.store(identity("uncommitted"), one_turn(), commit=False)
    builder.shard(0, [builder.store(identity("a"), three_branches())], ranks=2, commit=False)
    assert (run.steps, run.samples().num_rows, run.traces()["rollout_id"].to_pylist()) == ([], 0, ["a"])
    builder.journal.append(steps=(0,))
    builder.shard(1, [builder.store(identity("b"), one_turn())], ranks=2)
    write_summary(run_folder, {"scored": 2})
    assert (run.steps, run.ranks(1), run.summary["scored"]) == ([0, 1], 2, 2)
    assert run.samples()["step"].to_pylist() == [0, 0, 0, 1]
    assert [run.samples(*choice).num_rows for choice in [(0,), (0, 1), (1, 1), (None, 0)]] == [3, 1, 0, 3]
    assert pa.Table.from_batches(run.iter_samples()) == pickle.loads(pickle.dumps(run)).samples()


def test_what_is_not_there_is_refused_by_name(run_folder):
    with pytest.raises(FarmError, match="is not a run"):
        open_run(run_folder.uri)
    builder = RunBuilder(run_folder)
    for step in range(3):
        builder.shard(step, [builder.store(identity(f"r{step}"), one_turn())])
    builder.journal.append(pruned_before=1)
    delete_step(run_folder, 0)
    run_folder.delete("samples/step-000002/rank-00.arrow")
    run_folder.put("traces/1.arrow", b"not arrow")
    run = open_run(run_folder.uri)
    assert (run.steps, run_folder.list("samples")) == ([1, 2], ["samples/step-000001/rank-00.arrow"])
    for read, problem in [
        (lambda: run.samples(0), "step 0 .* was pruned; the first kept is 1"),
        (lambda: run.samples(3), r"no step 3 \(it has steps 1 to 2\)"),
        (lambda: run.samples(1, 1), "ranks 0 to 0, not 1"),
        (lambda: run.samples(2), "rank-00.arrow is missing"),
        (lambda: run.traces(), "1.arrow is damaged"),
        (lambda: run.traces(["rewrd"]), "no column 'rewrd'"),
        (lambda: run.traces(attempts="first"), "'last' or 'all'"),
    ]:
        with pytest.raises(FarmError, match=problem):
            read()


@pytest.mark.heavy
def test_reading_imports_neither_ray_nor_torch(run_folder):
    builder = RunBuilder(run_folder)
    builder.shard(0, [builder.store(identity("a"), one_turn())])
    program = """
import sys, rollout_farm
run = rollout_farm.open_run(sys.argv[1])
print(len(run.traces()), len(run.samples()), len(list(run.rollouts())), {"ray", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program, run_folder.uri], text=True) == "1 1 1 set()\n"
