"""The values here are those that prime-rl's own receiver decoded, at the commits in docs/compatibility.md."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.store.signals import Signals
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.prime_rl import follow, follow_trainer
from rollout_farm.trainers.prime_rl_batches import write_step
from rollout_farm.trainers.waiting import waiting
from tests.store.runs import one_turn, three_branches
from tests.trainers.played import Farm, with_image

FIELDS = (
    "input_ids loss_mask advantages inference_logprobs position_ids sequence_lengths temperatures env_names seq_lens "
    "ref_logprobs routed_experts mm_refs mm_token_type_ids rl_weights ce_weights ref_kl_weights sampling_mask"
)


def received(output, step, rank):
    batches = msgspec.msgpack.decode((output / "batches" / f"step_{step}" / f"rank_{rank}.bin").read_bytes())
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


def test_the_trainers_ranks_get_the_whole_step_padded_for_context_parallelism(folder, tmp_path):
    Farm(folder, ranks=3, group_size=4).branching_step()
    write_step(Feed(folder.uri, None).step(0), tmp_path, seq_len=16, ranks=2, pad_to=4)
    assert sorted(file.name for file in (tmp_path / "batches/step_1").iterdir()) == ["rank_0.bin", "rank_1.bin"]
    first, second = (received(tmp_path, 1, rank) for rank in range(2))
    assert len(first) == len(second)
    trained = []
    for batch in first + second:
        assert len(batch["input_ids"]) == len(batch["env_names"]) == sum(batch["seq_lens"])
        assert len(batch["input_ids"]) % 4 == 0 and 0 not in batch["temperatures"]
        trained += [token for token, loss in zip(batch["input_ids"], batch["loss_mask"], strict=True) if loss]
    assert sorted(trained) == [20, 20, 20, 21, 21, 21, 22, 40, 41, 42]


def test_ranks_run_images_side_by_side(folder, tmp_path):
    Farm(folder).step([(with_image(), 1.0), (one_turn(5), 0.0)])
    write_step(Feed(folder.uri, None).step(0), tmp_path, seq_len=12, ranks=2)
    (real, text), (filler, text_filler) = (received(tmp_path, 1, rank) for rank in range(2))
    (((url, offset, length),),) = real["mm_refs"]
    assert url.startswith("data:image/*;base64,iVBORw0KGgo") and (offset, length) == (1, 3)
    assert real["mm_token_type_ids"] == [0, 1, 1, 1, 0, 0, 0, 0, 0]
    assert filler == real | {"loss_mask": [False] * 9, "advantages": [0] * 9}
    assert not {"mm_refs", "mm_token_type_ids"} & (text.keys() | text_filler.keys())


def broadcast(output, version, weights=None):
    """The trainer's side of the handshake."""
    shutil.rmtree(folder := output / "broadcasts" / f"step_{version}", ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / ".sender_ready").touch()
    wait_for(folder / ".receiver_ready")
    (folder / ".started").touch()
    if weights:
        shutil.copy(weights, folder)
    (folder / ".finished").touch()
    return folder


@pytest.mark.heavy
def test_each_broadcast_is_answered_and_then_published(folder, tmp_path):
    farm = Farm(folder, steps=2)
    farm.step()
    farm.step()
    (adapter := tmp_path / "adapter_config.json").touch()
    config = f'output_dir = "{tmp_path}"\nmax_steps = 2\nrollout_transport.type = "filesystem"\nmodel.cp = 4'
    (tmp_path / "trainer.toml").write_text(config)
    with farm.answering(), ThreadPoolExecutor() as pool:
        following = pool.submit(follow_trainer, Feed(folder.uri, None, timeout=30), tmp_path / "trainer.toml", gpus=8)
        broadcast(tmp_path, 0)
        wait_for(tmp_path / "batches/step_1/rank_1.bin")
        assert not folder.list("weights")
        first = broadcast(tmp_path, 1)
        wait_for(tmp_path / "batches/step_2/rank_1.bin")
        second = broadcast(tmp_path, 2, adapter)
        following.result()
    offers = [(offer.version, offer.kind, offer.path) for offer in farm.offers]
    assert offers == [(1, "checkpoint", str(first)), (2, "lora", str(second))]
    assert [len(received(tmp_path, 1, rank)[0]["input_ids"]) for rank in range(2)] == [12, 12]


def test_an_overlong_sample_is_refused_and_another_runs_weights_are_not_taken(folder, tmp_path):
    Farm(folder, steps=1).step()
    with pytest.raises(ConfigError, match=r"has 6 tokens, which is over .* limit of 5"):
        write_step(Feed(folder.uri, None).step(0), tmp_path, 5)
    (earlier := tmp_path / "broadcasts/step_1").mkdir(parents=True)
    for marker in (".sender_ready", ".receiver_ready", ".finished"):
        (earlier / marker).touch()
    with pytest.raises(RunError, match="waiting for prime-rl to broadcast"):
        follow(Feed(folder.uri, None, timeout=0), tmp_path, 16)
    assert not folder.list("weights") and not (tmp_path / "batches").exists()


def test_a_resumed_trainers_first_broadcast_is_published_before_its_step_is_awaited(folder, tmp_path):
    farm = Farm(folder, steps=2)
    farm.step()

    def sample_only_from_fresh_weights(offer):
        if offer.version == 1:
            farm.step()
        return {"version": offer.version}

    with farm.answering(sample_only_from_fresh_weights), ThreadPoolExecutor() as pool:
        following = pool.submit(follow, Feed(folder.uri, None, timeout=30), tmp_path, 16, start=1)
        broadcast(tmp_path, 1)
        wait_for(tmp_path / "batches/step_2/rank_0.bin")
        broadcast(tmp_path, 2)
        following.result()
    assert [path.name for path in (tmp_path / "batches").iterdir()] == ["step_2"]


@pytest.mark.heavy
async def test_a_trainer_that_restarts_from_a_checkpoint_finds_no_batch_from_the_weights_that_it_lost(served, tmp_path):
    served.config["serve"], served.config["tasksets"][0]["limit"] = {"max_staleness": 0}, 6
    served.config["shards"], output = {"groups_per_step": 1}, tmp_path / "trainer"

    def train(versions):
        for version in versions:
            broadcast(output, version, served.weights / "model.safetensors")
            if version < 3:
                wait_for(output / f"batches/step_{version + 1}/rank_0.bin")

    def crash_and_resume():
        with ThreadPoolExecutor() as pool:
            following = pool.submit(follow, served.feed(None), output, 512, last=3)
            train(range(3))
            shutil.rmtree(output / "broadcasts/step_2")
            train([1])
            assert not (output / "batches/step_3").exists()
            train([2, 3])
            following.result()

    await served.train(crash_and_resume)
    assert [path[-1] for path, _ in itertools.groupby(served.engine.reloads)] == ["1", "2", "1", "2", "3"]


def test_settings_that_would_hang_or_lose_data_are_refused(folder, tmp_path):
    Farm(folder, steps=3)
    config = 'output_dir = "out"\nenable_router_replay = true\nweight_broadcast.type = "nccl"\nmodel.cp = 4'
    (tmp_path / "trainer.toml").write_text(config)
    words = r"rollout_transport.*weight_broadcast.*max_steps = 3.*multiple of model\.cp.*routed_experts"
    with pytest.raises(ConfigError, match=words):
        follow_trainer(Feed(folder.uri, None), tmp_path / "trainer.toml", gpus=6)
