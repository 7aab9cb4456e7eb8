import random
from array import array

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.reader import Run
from rollout_farm.store.samples import write_shard
from rollout_farm.store.signals import Signals
from rollout_farm.store.steps import plan_step
from rollout_farm.store.traces import receipt_of
from rollout_farm.trace.experts import RoutedExperts
from rollout_farm.trace.messages import Image, Message
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Trace, VersionSpan
from tests.store.runs import RunBuilder, identity, one_turn, reply, say, three_branches


@pytest.fixture
def run(tmp_path):
    return RunBuilder(RunFolder(tmp_path))


def samples_of(run, trace, **options):
    run.shard(0, [run.store(identity("a"), trace)], **options)
    return sorted(Run(run.folder).samples().to_pylist(), key=lambda sample: sample["branch"])


def marked(sample, column):
    return [token for token, mark in zip(sample["token_ids"], sample[column], strict=True) if mark]


def test_position_i_describes_token_i(run):
    first, second, _ = samples_of(run, three_branches())
    assert second["token_ids"] == [1, 10, 2, 1, 20, 21, 1, 30, 31, 2, 1, 41]
    assert second["logprobs"] == [0, 0, 0, 0, -20 / 8, -21 / 8, 0, 0, 0, 0, 0, -41 / 8]
    assert marked(second, "sampled_mask") == [20, 21, 41]
    assert marked(second, "is_content") == [10, 20, 21, 30, 31, 41]
    assert (first["prompt_length"], first["rollout_loss_tokens"], first["branch_count"]) == (4, 5, 3)
    assert {first[name] for name in ("ce_weights", "ref_logprobs", "routed_experts", "images", "rl_weights")} == {None}


def test_a_shared_turn_takes_loss_once_and_its_rollout_counts_once(run):
    group = [run.store(identity("a"), three_branches(), 1.0), *(run.store(identity(n), one_turn(), 0.0) for n in "bcd")]
    run.shard(0, group, ranks=2, advantages=Advantages().compute(group))
    samples = sorted(Run(run.folder).samples().to_pylist(), key=lambda sample: sample["sample_id"])
    assert [sample["advantage"] for sample in samples] == [0.75] * 3 + [-0.25] * 3
    assert [marked(sample, "loss_mask") for sample in samples[:3]] == [[20, 21, 40], [41], [42]]
    assert [sample["is_final_branch"] for sample in samples] == [False, False, True, True, True, True]
    assert {sample["group_size"] for sample in samples} == {4}


def test_a_failed_rollout_gives_no_sample_even_with_a_trace(run):
    group = [run.store(identity("a"), one_turn()), run.store(identity("b"), one_turn(), None, "failed")]
    run.shard(0, group)
    assert Run(run.folder).samples(columns=["rollout_id", "group_size"]).to_pydict() == {
        "rollout_id": ["a"],
        "group_size": [1],
    }


def test_branches_without_loss_give_no_sample(run):
    trace = three_branches()
    trace.nodes[4].excluded = "undelivered"
    assert [sample["branch"] for sample in samples_of(run, trace)] == [0, 2]


def test_spans_tile_the_sample_and_split_where_the_weights_changed(run):
    trace = one_turn(5)
    trace.nodes[1].tokens.versions = (VersionSpan(3, 0, 2), VersionSpan(4, 2, 5))
    trace.calls[0].finish = "length"
    (sample,) = samples_of(run, trace)
    assert [tuple(span.values()) for span in sample["spans"]] == [
        (0, 0, 3, "user", None, None),
        (1, 3, 4, "assistant", None, None),
        (1, 4, 6, "assistant", 0.5, 3),
        (1, 6, 9, "assistant", 0.5, 4),
    ]
    assert (sample["policy_start"], sample["policy_end"], sample["truncated"]) == (3, 4, True)


def test_echo_weighs_what_came_after_the_first_reply_once_across_ranks(run):
    samples = samples_of(run, three_branches(), ranks=3, signals=Signals(echo={"tool": 0.25, "user": 1.0}))
    assert [marked(sample, "ce_weights") for sample in samples] == [[30, 31], [], []]
    assert set(samples[0]["ce_weights"]) == {0, 0.25}


def test_echo_is_not_spent_on_a_branch_that_gives_no_sample(run):
    trace = three_branches()
    trace.nodes[1].excluded = trace.nodes[3].excluded = "rewritten"
    samples = samples_of(run, trace, signals=Signals(echo={"tool": 0.25}))
    assert [marked(sample, "ce_weights") for sample in samples] == [[30, 31], []]


@pytest.mark.parametrize("echo", [{"tools": 0.1}, {"tool": -1}])
def test_bad_echo_settings_are_refused(tmp_path, echo):
    with pytest.raises(ConfigError, match=r"signals\.echo\.tool"):
        Signals.parse({"echo": echo}, tmp_path, "signals")


def test_a_teachers_logprobs_weigh_each_token_once(run):
    trace = three_branches()
    for node in (trace.nodes[index] for index in (1, 3, 4, 5)):
        node.tokens.ref_logprobs = array("f", [2 * value for value in node.tokens.logprobs])
    second = samples_of(run, trace)[1]
    assert second["ref_logprobs"] == [2 * value for value in second["logprobs"]]
    assert marked(second, "ref_kl_weights") == [41]


@pytest.mark.parametrize(("start", "real"), [(5, 11), (2, 11), (6, 5)])
def test_routed_experts_go_on_from_reply_to_reply(run, start, real):
    def rows(begin, end, mark):
        return np.repeat(np.arange(begin, end, dtype="int16") + mark, 6)

    trace = three_branches()
    trace.nodes[1].tokens.experts = RoutedExperts(0, 2, 3, "int16", rows(0, 5, 100).tobytes())
    for index in (3, 4, 5):
        trace.nodes[index].tokens.experts = RoutedExperts(start, 2, 3, "int16", rows(start, 11, 100 * index).tobytes())
    sample = samples_of(run, trace)[1]
    experts = np.frombuffer(sample["routed_experts"], sample["routed_experts_dtype"])
    assert (sample["routed_experts_shape"], sample["routed_experts_rows"]) == ([12, 2, 3], real)
    assert experts.tolist() == [*rows(0, 5, 100), *rows(5, real, 400), *[0] * 6 * (12 - real)]


def test_an_image_is_in_a_sample_once_and_its_tokens_are_marked(run):
    cat, dog = Image("data:image/png;base64,Y2F0"), Image("data:image/png;base64,ZG9n")
    trace, expanded = Trace(""), [8, 9, 9, 9, 9, 8]
    asked = say(trace, None, "user", [*expanded, 10], Message("user", (cat,)))
    shown = say(trace, reply(trace, asked, [20]), "tool", [*expanded, *expanded, 11], Message("tool", (dog, cat)))
    reply(trace, shown, [21])
    trace.nodes[asked].tokens.unexpanded = array("i", [1, 9, 10, 2])
    trace.nodes[shown].tokens.unexpanded = array("i", [1, 9, 9, 11, 2])
    (sample,) = samples_of(run, trace, signals=Signals(echo={"tool": 1.0}))
    assert (sample["images"], sample["image_order"]) == ([b"cat", b"dog"], [0, 1, 0])
    assert marked(sample, "mm_token_type_ids") == [9] * 12
    assert set(marked(sample, "ce_weights")) == {8, 11}


def test_ranks_are_balanced_by_tokens():
    chance = random.Random(0)
    receipts = [receipt_of(one_turn(chance.randint(1, 1000)), "file") for _ in range(64)]
    group = [(Outcome(identity(f"r{n}"), "scored", 1.0, receipt=each), 0.0) for n, each in enumerate(receipts)]
    plan = plan_step(3, [group], 4)
    samples = [sample for trace in plan.traces for sample in trace.samples]
    loads = [sum(sample.num_tokens for sample in samples if sample.rank == rank) for rank in range(4)]
    assert (plan.group_ids, plan.num_samples) == (("g",), 64)
    assert plan.num_tokens == sum(loads) == sum(receipt.branch_tokens[0] for receipt in receipts)
    assert max(loads) < 1.02 * min(loads)


def test_a_shard_is_the_same_whoever_writes_it_and_can_be_mapped(run, tmp_path):
    plan = run.shard(0, [run.store(identity("a"), one_turn(5000))], ranks=2)
    shard = tmp_path / "samples/step-000000/rank-00.arrow"
    before = shard.read_bytes()
    write_shard(run.folder, plan, 0, {"model": "tiny"}, Signals())
    assert shard.read_bytes() == before
    allocated = pa.total_allocated_bytes()
    tables = [pa.ipc.open_file(pa.memory_map(str(shard))).read_all(), Run(run.folder).samples(0, 0, ["token_ids"])]
    assert pa.total_allocated_bytes() <= allocated
    assert [table.schema.metadata[b"model"] for table in tables] == [b"tiny", b"tiny"]
    empty = pa.ipc.open_file(shard.with_name("rank-01.arrow")).read_all()
    assert (empty.num_rows, empty.schema) == (0, tables[0].schema)


def test_a_trace_that_is_not_the_planned_one_leaves_no_shard(run):
    outcome = run.store(identity("a"), one_turn())
    with pytest.raises(StorageError, match="does not match its receipt"):
        run.shard(0, [msgspec.structs.replace(outcome, receipt=receipt_of(one_turn(9), outcome.receipt.file))])
    assert run.folder.list("samples") == []
