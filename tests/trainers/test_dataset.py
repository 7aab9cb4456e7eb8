import pickle
import random
from itertools import islice

import numpy as np
import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.store.signals import Signals
from rollout_farm.store.steps import shard_path
from rollout_farm.testing.engine import experts_of
from rollout_farm.trace.trace import Stretch
from rollout_farm.trainers.feed import Feed
from tests.store.runs import one_turn, three_branches
from tests.trainers.played import Farm

pytestmark = pytest.mark.heavy

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def batches_of(folder, rank=0, max_tokens=64, **options):
    return Feed(folder.uri, rank).step(0).micro_batches(max_tokens, **options)


def test_samples_are_packed_with_every_column_aligned(folder):
    from torch.utils.data import DataLoader

    Farm(folder).step([(one_turn(1), 0.0), (one_turn(2), 1.0)])
    (batch,) = DataLoader(batches_of(folder), batch_size=None)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "input_ids": [[1, 10, 2, 1, 20, 21, 1, 10, 2, 1, 20]],
        "position_ids": [[0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4]],
        "loss_mask": [[0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 1]],
        "advantages": [[0, 0, 0, 0, 0.5, 0.5, 0, 0, 0, 0, -0.5]],
        "logprobs": [[0, 0, 0, 0, -2.5, -2.625, 0, 0, 0, 0, -2.5]],
        "temperatures": [[1, 1, 1, 1, 0.5, 0.5, 1, 1, 1, 1, 0.5]],
        "policy_versions": [[-1, -1, -1, -1, 0, 0, -1, -1, -1, -1, 0]],
        "sequence_lengths": [6, 5],
    }


def test_constrained_tokens_are_marked_beside_samples_that_have_none(folder):
    marked = one_turn(2)
    marked.nodes[-1].tokens.constrained = (Stretch(1, 2),)
    Farm(folder).step([(one_turn(1), 0.0), (marked, 1.0)])
    [batch] = batches_of(folder)
    assert batch["constrained_mask"].tolist() == [[0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize(("ranks", "samples"), [(3, 20), (4, 2)])
def test_ranks_agree_on_the_counts_and_each_token_takes_loss_once(run_folder, ranks, samples):
    chance = random.Random(samples)
    lengths = [chance.randint(1, 28) for _ in range(samples)]
    Farm(run_folder, ranks=ranks).step([(one_turn(length), length % 2) for length in lengths])
    datasets = [batches_of(run_folder, rank, 32) for rank in range(ranks)]
    batches = [batch for dataset in datasets for batch in dataset]
    assert len({len(dataset) for dataset in datasets}) == 1
    assert {dataset.loss_tokens for dataset in datasets} == {sum(lengths)}
    assert sum(int(batch["loss_mask"].sum()) for batch in batches) == sum(lengths)
    assert all(batch["input_ids"].shape[1] == batch["sequence_lengths"].sum() <= 32 for batch in batches)


def test_a_rank_needs_no_shard_but_its_own_and_no_plan(run_folder):
    Farm(run_folder, ranks=3).step([(one_turn(length), length % 2) for length in range(1, 9)])
    counts = [(len(each), each.loss_tokens) for each in (batches_of(run_folder, rank, 16) for rank in range(3))]
    for path in [*run_folder.list("plans"), shard_path(0, 0), shard_path(0, 2)]:
        run_folder.delete(path)
    alone = batches_of(run_folder, 1, 16)
    assert counts == [(len(list(alone)), alone.loss_tokens)] * 3 == [(2, 36)] * 3


@pytest.mark.parametrize("seed", range(4))
def test_each_piece_is_the_start_of_its_sample_over_several_record_batches(folder, monkeypatch, seed):
    monkeypatch.setattr("rollout_farm.store.samples._BATCH_BYTES", 900)
    chance = random.Random(seed)
    traces = [chance.choice([three_branches(), one_turn(chance.randint(1, 14))]) for _ in range(12)]
    for trace in traces[::3]:
        trace.nodes[1].tokens.ref_logprobs = trace.nodes[1].tokens.logprobs
    Farm(folder, ranks=2).step([(trace, chance.random()) for trace in traces], signals=Signals(echo={"tool": 0.5}))
    keys = ("input_ids", "loss_mask", "logprobs", "ce_weights", "ref_logprobs", "policy_versions", "advantages")
    expected, found = [], []
    for row in Feed(folder.uri, None).step(0).samples.to_pylist():
        columns = [row[name] or [0] * 99 for name in ("token_ids", *keys[1:5])]
        columns.append([0 if sampled else -1 for sampled in row["sampled_mask"]])
        columns.append([np.float32(row["advantage"]) * loss for loss in row["loss_mask"]])
        expected.append(list(zip(*columns, strict=False))[:13])
    for batch in (batch for rank in range(2) for batch in batches_of(folder, rank, 13, overlong="truncate")):
        tokens = zip(*(batch.get(key, 0 * batch["logprobs"])[0].tolist() for key in keys), strict=True)
        found += [list(islice(tokens, length)) for length in batch["sequence_lengths"] if batch["loss_mask"].any()]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    ("overlong", "max_tokens", "counts"),
    [("truncate", 8, (1, 0, 6, 6)), ("drop", 8, (0, 1, 2, 10)), ("truncate", 4, (0, 2, 0, 12))],
)
def test_an_overlong_sample_is_counted_on_every_rank(run_folder, overlong, max_tokens, counts):
    Farm(run_folder, ranks=2).step([(one_turn(10), 1.0), (one_turn(2), 0.0)])
    datasets = [batches_of(run_folder, rank, max_tokens, overlong=overlong) for rank in range(2)]
    assert {(each.truncated, each.dropped, each.loss_tokens, each.lost_loss_tokens) for each in datasets} == {counts}
    assert sum(int(batch["loss_mask"].sum()) for dataset in datasets for batch in dataset) == counts[2]


def test_an_overlong_sample_is_by_default_an_error_on_every_rank(folder):
    Farm(folder, ranks=2).step([(one_turn(10), 1.0), (one_turn(2), 0.0)])
    for rank in range(2):
        with pytest.raises(ConfigError, match=r"has 14 tokens, which is over .* limit of 8"):
            batches_of(folder, rank, 8)


def test_a_filler_has_the_signal_columns_and_no_weight(folder):
    Farm(folder, ranks=4).step([(three_branches(), 1.0)], signals=Signals(echo={"tool": 0.25}))
    first, idle = batches_of(folder, 0), batches_of(folder, 3)
    assert first[0]["input_ids"][first[0]["ce_weights"] == 0.25].tolist() == [30, 31]
    assert first.ce_tokens == idle.ce_tokens == 2
    assert idle[0].keys() == first[0].keys()
    assert not any(idle[0][name].any() for name in ("loss_mask", "advantages", "ce_weights"))


async def test_routed_experts_stay_with_their_tokens(rig):
    tasks = [{"id": "arithmetic", "count": 3}]
    made = await rig(lambda prompt: "It is 7.", tasksets=tasks, model={"routed_experts": True})
    await made.play()
    (batch,) = batches_of(made.output, max_tokens=512)
    real = batch["routed_mask"]
    assert int((~real).sum()) == 3
    assert batch["routed_experts"][real].tolist() == [experts_of(token) for token in batch["input_ids"][real].tolist()]


async def test_images_come_with_their_tokens_and_are_never_cut(rig):
    import base64

    made = await rig(lambda prompt: "A dot, and then some more words.")
    agent = await made.agent()
    content = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}]
    body = {"model": agent.model, "messages": [{"role": "user", "content": content}]}
    headers = {"Authorization": f"Bearer {agent.key}"}
    async with made.http.post(f"{agent.url}/v1/chat/completions", json=body, headers=headers) as response:
        assert response.status == 200
    await agent.seal()
    (batch,) = batches_of(made.output, max_tokens=4096)
    assert batch["images"] == [base64.b64decode(PIXEL)]
    assert batch["mm_token_type_ids"].any()
    assert batches_of(made.output, max_tokens=batch["input_ids"].shape[1] - 1, overlong="truncate").dropped == 1


def test_it_can_be_sent_to_a_loaders_worker(folder):
    Farm(folder).step([(one_turn(1), 0.0), (one_turn(2), 1.0)])
    batches = batches_of(folder)
    assert pickle.loads(pickle.dumps(batches))[0]["input_ids"].tolist() == batches[0]["input_ids"].tolist()


def test_padding_for_context_parallelism_is_a_further_sample_that_takes_no_loss(folder):
    Farm(folder).step([(one_turn(1), 0.0), (one_turn(2), 1.0)])
    step = Feed(folder.uri).step(0)
    (plain,), (batch,) = step.micro_batches(32), step.micro_batches(32, pad_to=8)
    assert batch.pop("sequence_lengths").tolist() == [6, 5, 5]
    assert all(values[:, :11].equal(plain[name]) for name, values in batch.items())
    tails = {name: values[0, 11:].tolist() for name, values in batch.items() if values[0, 11:].any()}
    assert tails == {"position_ids": [0, 1, 2, 3, 4], "temperatures": [1] * 5, "policy_versions": [-1] * 5}
    with pytest.raises(ConfigError, match="multiple of 8 could exceed 30"):
        step.micro_batches(30, pad_to=8)
