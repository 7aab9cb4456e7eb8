"""Weights on their way from a trainer, through a real S3 server, to a replica's node."""

import asyncio
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.farm import node_weights
from rollout_farm.farm.node_weights import NodeWeights
from rollout_farm.farm.ray import replica_launcher
from rollout_farm.farm.weights import _weights
from rollout_farm.store import weight_copies
from rollout_farm.store.exchange import Offer, write_offer
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.weight_copies import with_copy
from tests.engines.calls import until
from tests.engines.test_weights import A, B, save
from tests.farm.test_weights import Served

pytestmark = pytest.mark.heavy


@pytest.fixture
def bucket(in_s3, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_FARM_CACHE", str(tmp_path / "node"))
    monkeypatch.setattr(weight_copies, "PART_BYTES", 1000)
    return RunFolder(in_s3)


@pytest.fixture
def model(model_folder):
    return Model(name=str(model_folder), engine="vllm", lora=True)


@pytest.fixture
def publish(bucket, tmp_path):
    def publish(version, kind="checkpoint", **fields):
        (folder := tmp_path / f"{kind}-{version}").mkdir(exist_ok=True)
        if kind == "lora":
            save(folder / "adapter_model.safetensors", {A: (2, 4), B: (6, 2)})
            (folder / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
        else:
            save_file({"weight": np.random.default_rng(version).random(333)}, folder / "model.safetensors")
            (folder / "optimizer.pt").write_text("not for replicas")
        offer = with_copy(bucket, Offer(version, kind, str(folder), **fields), own_replicas=True)
        return _weights(write_offer(bucket, offer), offer)

    return publish


def numbers(names):
    return sorted({int(name[:9]) for name in names})


def on_node(tmp_path):
    return numbers(path.name for path in (tmp_path / "node/weights").glob("0*"))


def in_bucket(bucket):
    return numbers(path.split("/")[1] for path in bucket.list("weight-copies"))


async def test_replicas_of_a_node_share_a_copy_until_the_last_has_moved_on(
    bucket, model, publish, tmp_path, monkeypatch
):
    downloads, download = [], node_weights.download
    monkeypatch.setattr(node_weights, "download", lambda *given: downloads.append(1) or download(*given))
    (tmp_path / "node/weights/000000099-left-by-a-kill").mkdir(parents=True)
    first, second = publish(1), publish(2)
    async with NodeWeights(model, bucket) as one, NodeWeights(model, bucket) as other:
        fetched, _ = await asyncio.gather(one.fetch(first), other.fetch(first))
        copied = {path.name: path.read_bytes() for path in Path(fetched.folder).glob("[!.]*")}
        assert copied == {"model.safetensors": Path(first.path, "model.safetensors").read_bytes()}
        assert (len(downloads), on_node(tmp_path)) == (1, [0])
        await one.fetch(second)
        assert on_node(tmp_path) == [0, 1]
        await other.fetch(second)
        assert on_node(tmp_path) == [1]
        for version in range(3, 9):
            await one.fetch(publish(version, "lora"))
        assert on_node(tmp_path) == [1, 4, 5, 6, 7]
    assert on_node(tmp_path) == []


@pytest.mark.parametrize(("fault", "said"), [("flip", "checksum"), ("lose", "is missing"), ("full", "GB free")])
async def test_a_fault_on_the_way_is_named_and_leaves_nothing(
    bucket, model, publish, tmp_path, monkeypatch, fault, said
):
    weights = publish(1)
    part = bucket.list("weight-copies")[1]
    if fault == "flip":
        bucket.put(part, bucket.get(part)[::-1])
    elif fault == "lose":
        bucket.delete(part)
    else:
        usage = shutil.disk_usage(tmp_path)._replace(free=2000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    async with NodeWeights(model, bucket) as node:
        with pytest.raises(StorageError, match=said):
            await node.fetch(weights)
        assert on_node(tmp_path) == []


async def test_a_replica_that_ends_stops_its_download_and_leaves_nothing(bucket, model, publish, tmp_path, monkeypatch):
    begun, download = threading.Event(), node_weights.download

    def slowly(output, copy, folder, stop):
        begun.set()
        stop.wait(60)
        download(output, copy, folder, stop)

    monkeypatch.setattr(node_weights, "download", slowly)
    async with NodeWeights(model, bucket) as node:
        fetching = asyncio.create_task(node.fetch(publish(1)))
        await until(begun.is_set)
    with pytest.raises(StorageError, match="was stopped"):
        await fetching
    assert on_node(tmp_path) == []


async def test_a_run_that_ends_while_a_failed_replica_closes_lets_it_delete_its_copy(bucket, model, publish, tmp_path):
    node, asked, engine_ended = NodeWeights(model, bucket), asyncio.Event(), asyncio.Event()
    await node.fetch(publish(1))

    async def close():
        async with node:
            asked.set()
            await engine_ended.wait()

    actor = SimpleNamespace(close=SimpleNamespace(remote=lambda: asyncio.shield(close())))
    closing = asyncio.create_task(replica_launcher._close([actor]))
    await asked.wait()
    closing.cancel()
    assert (await asyncio.wait([closing], timeout=0.05))[1] and on_node(tmp_path) == [0]
    engine_ended.set()
    await asyncio.wait([closing])
    assert closing.cancelled() and on_node(tmp_path) == []


def test_a_folder_that_is_not_there_is_named_and_a_users_server_gets_no_copy(bucket, tmp_path):
    offer = Offer(1, path=str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"absent.*No such file"):
        with_copy(bucket, offer, own_replicas=True)
    assert with_copy(bucket, offer, own_replicas=False) == offer


@pytest.mark.parametrize(("copy", "file"), [("..", "a.json"), ("0-a", "../a.json"), ("0-a", ".whole")])
def test_an_offer_names_no_path_outside_its_copy(copy, file):
    files = [{"name": file, "size": 0, "checksums": []}]
    with pytest.raises(msgspec.ValidationError, match="name"):
        msgspec.convert({"version": 1, "copy": {"name": copy, "part_bytes": 1, "files": files}}, Offer)


async def test_the_bucket_keeps_what_a_restart_or_a_rollback_needs(bucket, publish, model_folder, tmp_path):
    served = Served(tmp_path, model_folder, bucket)
    served.run_state.steps += [{}] * 9
    served.run_state.planned_ranks |= dict.fromkeys(range(9), 1)

    async def answered():
        await until(lambda: served.run_state.offers_answered == len(bucket.list("weights")))
        await until(lambda: not served.weight_watcher._has_old_copies)
        return in_bucket(bucket)

    with_copy(bucket, Offer(1, path=served.path), own_replicas=True)  # Its trainer died before it made the offer.
    publish(1)
    async with served:
        await answered()
        assert len({path.split("/")[1] for path in bucket.list("weight-copies")}) == 1
        for version, kind in [(2, "checkpoint"), (3, "lora"), (4, "lora"), (99, "checkpoint")]:
            publish(version, kind)
        assert await answered() == [1, 3]
        publish(5)
        publish(6)
        uploading = with_copy(bucket, Offer(7, path=served.path), own_replicas=True)
        assert await answered() == [1, 6, 7]
    assert uploading.copy.name.startswith("000000007")
