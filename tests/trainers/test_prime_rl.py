from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.store.signals import Signals
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.prime_rl import follow, write_step
from rollout_farm.trainers.waiting import waiting
from tests.store.runs import one_turn, three_branches
from tests.trainers.played import Farm

FIELDS = (
    "input_ids loss_mask advantages inference_logprobs position_ids sequence_lengths temperatures env_names seq_lens "
    "ref_logprobs routed_experts mm_kwargs mm_token_type_ids rl_weights ce_weights ref_kl_weights"
)


def received(output, step, rank):
    batches = msgspec.msgpack.decode((output / "rollouts" / f"step_{step}" / f"rank_{rank}.bin").read_bytes())
    named = [dict(zip(FIELDS.split(), batch, strict=True)) for batch in batches]
    return [{name: value for name, value in batch.items() if value is not None} for batch in named]


def wait_for(path):
    next(True for _ in waiting(str(path), 30, 0.01) if path.exists())


def test_a_rank_gets_its_micro_batches_in_prime_rls_field_order(folder, tmp_path):
    Farm(folder, ranks=2).step([(one_turn(2), 1.0), (one_turn(1), 0.0)])
    write_step(Feed(folder.uri, None).step(0), tmp_path, seq_len=16)
    assert received(tmp_path, 1, 1) == [
        {
            "input_ids": [1, 10, 2, 1, 20],
            "loss_mask": [False, False, False, False, True],
            "advantages": [0, 0, 0, 0, -0.5],
            "inference_logprobs": [0, 0, 0, 0, -2.5],
            "position_ids": [0, 1, 2, 3, 4],
            "sequence_lengths": [5],
            "temperatures": [1, 1, 1, 1, 0.5],
            "env_names": ["sums"] * 5,
            "seq_lens": [5],
        }
    ]


def test_ranks_get_equally_many_micro_batches_with_their_echo_weights(folder, tmp_path):
    Farm(folder, ranks=2).step([(three_branches(), 1.0)], signals=Signals(echo={"tool": 0.25}))
    write_step(Feed(folder.uri, None).step(0), tmp_path, seq_len=16)
    ranks = [received(tmp_path, 1, rank) for rank in range(2)]
    assert [len(batches) for batches in ranks] == [2, 2]
    assert sum(sum(batch["ce_weights"]) for batches in ranks for batch in batches) == 0.5


def test_a_broadcast_is_published_only_once_it_is_stable(folder, tmp_path):
    farm = Farm(folder, steps=2)
    farm.step()
    farm.step()
    first, second = (tmp_path / "broadcasts" / f"step_{version}" for version in (1, 2))
    first.mkdir(parents=True)
    second.mkdir()
    (second / "adapter_config.json").touch()
    with farm.answering(), ThreadPoolExecutor() as pool:
        following = pool.submit(follow, Feed(folder.uri, None, timeout=30), tmp_path, 16)
        for step, broadcast in enumerate((first, second), 1):
            wait_for(tmp_path / "rollouts" / f"step_{step}" / "rank_0.bin")
            assert len(folder.list("weights")) == step - 1
            (broadcast / "STABLE").touch()
        following.result()
    offers = [(offer.version, offer.kind, offer.path) for offer in farm.offers]
    assert offers == [(1, "checkpoint", str(first)), (2, "lora", str(second))]


def broadcast_of(output_dir, version):
    (output_dir / "broadcasts" / f"step_{version}").mkdir(parents=True)
    (output_dir / "broadcasts" / f"step_{version}" / "STABLE").touch()


def test_an_overlong_sample_and_an_earlier_trainers_weights_are_refused(folder, tmp_path):
    Farm(folder, steps=1).step()
    with pytest.raises(ConfigError, match=r"has 6 tokens, which is over .* limit of 5"):
        follow(Feed(folder.uri, None, timeout=0), tmp_path, 5)
    broadcast_of(tmp_path, 1)
    with pytest.raises(ConfigError, match="step_1 holds weights from after step 0"):
        follow(Feed(folder.uri, None, timeout=0), tmp_path, 16)
    assert not folder.list("weights") and not (tmp_path / "rollouts").exists()


def test_a_resumed_trainers_first_broadcast_is_published_before_its_step_is_awaited(folder, tmp_path):
    farm = Farm(folder, steps=2)
    farm.step()
    broadcast_of(tmp_path, 1)

    def sample_only_from_fresh_weights(offer):
        if offer.version == 1:
            farm.step()
            broadcast_of(tmp_path, 2)
        return {"version": offer.version}

    with farm.answering(sample_only_from_fresh_weights):
        follow(Feed(folder.uri, None, timeout=30), tmp_path, 16, start=1)
    assert [path.name for path in (tmp_path / "rollouts").iterdir()] == ["step_2"]
