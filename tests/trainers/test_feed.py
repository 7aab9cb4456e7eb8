import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.store.exchange import read_offer, read_released
from rollout_farm.store.format import encode_record
from rollout_farm.store.lease import Lease
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.heartbeat import Heartbeat
from tests.trainers.played import Farm


def test_a_trainer_that_starts_first_waits_for_the_run_and_for_each_step(run_folder):
    with ThreadPoolExecutor() as pool:
        read = pool.submit(lambda: [step.samples for step in Feed(run_folder.uri, rank=1, timeout=60).steps()])
        time.sleep(0.1)
        farm = Farm(run_folder, ranks=2)
        farm.step()
        time.sleep(0.1)
        farm.step()
        assert not read.done()
        farm.end()
        shards = read.result()
    assert [(shard["step"].to_pylist(), shard["rank"].to_pylist()) for shard in shards] == [([0], [1]), ([1], [1])]


def test_a_restart_gets_the_same_data_from_any_step_that_is_not_pruned(folder):
    farm = Farm(folder, steps=3)
    for _ in range(3):
        farm.step()
    first = [step.samples for step in Feed(folder.uri).steps()]
    farm.journal.append(pruned_before=1)
    assert len(first) == 3
    assert [step.samples for step in Feed(folder.uri).steps(start=1)] == first[1:]
    with pytest.raises(ConfigError, match="pruned; the first kept is 1"):
        next(Feed(folder.uri).steps())


def test_every_wait_ends_and_says_what_it_was_for(folder):
    with pytest.raises(RunError, match="waiting for a run to appear"):
        next(Feed(folder.uri, timeout=0.1).steps())
    Farm(folder).step()
    with pytest.raises(RunError, match=r"waiting for step 1 of .* after 0\.1 s"):
        list(Feed(folder.uri, timeout=0.1).steps())
    with pytest.raises(RunError, match="waiting for an answer to version 1"):
        Feed(folder.uri, timeout=0.1).publish(1, "weights")


@pytest.mark.parametrize(("state", "words"), [("failed", "has failed"), ("stopped", "was stopped")])
def test_a_farm_that_ended_early_is_an_error_after_its_last_step(folder, state, words):
    farm = Farm(folder)
    farm.step()
    farm.end(state)
    steps = Feed(folder.uri, grace=0).steps()
    assert next(steps).number == 0
    with pytest.raises(RunError, match=f"step 1 of .*the farm {words}"):
        next(steps)


def test_a_killed_farm_is_noticed_by_its_silent_lease(folder):
    Farm(folder).end("running")
    folder.put("lease/000000.json", encode_record({"host": "node-7", "beat": 3, "released": False}))
    folder.put("lease/witness.json", encode_record({"nonce": "not a lease"}))
    with pytest.raises(RunError, match="has died: its driver on node-7"):
        next(Feed(folder.uri, grace=0.1).steps())


async def test_a_held_lease_outweighs_the_summary_of_an_earlier_command(folder):
    Farm(folder).end("finished")
    async with Lease(folder):
        with pytest.raises(RunError, match="gave up waiting for step 0"):
            next(Feed(folder.uri, grace=600, timeout=0.1).steps())


def test_each_beat_renews_the_grace(folder):
    heartbeat = Heartbeat(folder, grace=600)
    for beat in range(3):
        folder.put("lease/000000.json", encode_record({"beat": beat, "released": False}))
        heartbeat._changed_at -= 601
        assert not heartbeat.finished()
    heartbeat._changed_at -= 601
    with pytest.raises(RunError, match="has died"):
        heartbeat.finished()


def test_publishing_returns_once_the_farm_has_the_weights(run_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    (tmp_path / "adapter/adapter_model.safetensors").write_bytes(b"weights")
    farm = Farm(run_folder)
    with farm.answering():
        Feed(run_folder.uri).publish(1, "adapter", kind="lora")
        assert [(offer.version, offer.kind, offer.path) for offer in farm.offers] == [
            (1, "lora", str(tmp_path / "adapter"))
        ]


def test_a_refusal_is_raised_whether_or_not_the_trainer_waited(folder):
    farm, feed = Farm(folder), Feed(folder.uri)
    with farm.answering(lambda offer: {"refused": "it lacks lm_head"}):
        with pytest.raises(ConfigError, match="refused version 1 of the weights: it lacks lm_head"):
            feed.publish(1, "weights")
        feed.publish(2, kind="nccl", transfer={"update_info": {}}, wait=False)
        with pytest.raises(ConfigError, match="refused version 2"):
            next(feed.steps())


def test_weights_for_a_finished_run_are_not_waited_for(folder):
    Farm(folder).end()
    Feed(folder.uri, timeout=0).publish(1, "weights")
    assert read_offer(folder, 0).version == 1


@pytest.mark.parametrize(
    "fields", [{"version": "1"}, {"version": 1.5}, {"kind": "full"}, {"transfer": {"a": object()}}]
)
def test_an_offer_that_the_farm_could_not_parse_is_never_written(folder, fields):
    Farm(folder)
    with pytest.raises(ConfigError, match="cannot publish"):
        Feed(folder.uri).publish(**{"version": 1, "path": "weights"} | fields)
    assert not folder.list("weights")


def test_a_step_is_released_once_every_rank_has_released_it(folder):
    Farm(folder, ranks=2)
    Feed(folder.uri, 0).release(3)
    assert read_released(folder, 2) == 0
    Feed(folder.uri, 1).release(2)
    assert read_released(folder, 2) == 2
    Feed(folder.uri, None).release(5)
    assert read_released(folder, 2) == 5


def test_the_wrong_rank_or_kind_of_run_is_refused_without_waiting(folder):
    Farm(folder, ranks=2, command="eval").end()
    with pytest.raises(ConfigError, match=r"shards\.ranks = 2, so it has no rank 2"):
        next(Feed(folder.uri, rank=2).steps())
    with pytest.raises(ConfigError, match="has no steps"):
        next(Feed(folder.uri).steps())
    with pytest.raises(ConfigError, match="only `serve` takes weights"):
        Feed(folder.uri).publish(1, "weights")


@pytest.mark.heavy
def test_reading_steps_imports_neither_ray_nor_torch(folder):
    Farm(folder, steps=1).step()
    code = (
        "import sys; from rollout_farm.trainers.feed import Feed;"
        "print([len(step.samples) for step in Feed(sys.argv[1]).steps()], {'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder.uri], text=True) == "[2] set()\n"
