"""A `serve` whose latest weights came by NCCL, and so are lost to a replica that starts later."""

import asyncio
from types import SimpleNamespace

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.farm import weights as weight_watcher
from rollout_farm.farm.plan import split_group_id
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.rotation import Rotation
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.farm.weight_sender import WeightSender
from rollout_farm.farm.weights import WeightWatcher, current_weights
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import OfferAccepted
from rollout_farm.store.exchange import Offer, read_offer, write_offer
from rollout_farm.store.folder import RunFolder
from tests.cli.project import Project
from tests.cli.test_serve import checkpoint
from tests.engines.calls import until

HELD_OUT = {"held_out": [{"id": "arithmetic", "limit": 2}], "serve": {"eval_every": 1}}


def at_version_one(folder, kind):
    output = RunFolder(folder)
    Journal(output).append(events=[OfferAccepted(write_offer(output, Offer(1, kind=kind)), 1)])
    return output


class Served:
    """A weight watcher with two busy replicas and no workers, so an evaluation never ends. It resumes the folder."""

    def __init__(self, folder, model_folder, output=None, **sections):
        sections |= {"model": {"name": str(model_folder), "engine": "vllm", "lora": True}, "run": {"output": "out"}}
        config, self.output = Config.load(Source(sections, folder)), output or RunFolder(folder / "out")
        self.run_state, self.journal, self.loaded = RunState(config, "serve"), Journal(self.output), []
        self.run_state.replay(self.output, self.journal)
        self.run_state.steps += [{}, {}]
        self.schedule, self.path = Schedule(config, "serve", self.run_state), str(checkpoint(folder / "weights"))
        self.held = dict.fromkeys("ab", self.run_state.version)
        rotation = Rotation(config, self.schedule.policy, SimpleNamespace(agents_on=lambda url: 10_000))
        sender = WeightSender(rotation, lambda: self.held, self.update)
        self.weight_watcher = WeightWatcher(
            config, self.output, self.run_state, self.schedule, sender, self.commit, print
        )

    async def __aenter__(self):
        self.running = asyncio.create_task(self.weight_watcher.run())
        return self

    async def __aexit__(self, *_):
        self.running.cancel()

    async def update(self, weights, only):
        self.held |= dict.fromkeys(only or self.held, weights.version)
        self.loaded.append((weights.version, weights.kind))

    async def commit(self, **fields):
        self.run_state.committed(self.journal.append(**fields))

    async def publish(self, version, kind="checkpoint"):
        number = write_offer(self.output, Offer(version, kind, self.path))
        await until(lambda: self.run_state.offers_answered > number, 60)


@pytest.mark.parametrize(("kind", "loaded"), [("nccl", [(1, "checkpoint")]), ("checkpoint", [])])
async def test_a_checkpoint_of_the_present_version_is_loaded_only_after_nccl(tmp_path, model_folder, kind, loaded):
    output = at_version_one(tmp_path / "out", kind)
    async with Served(tmp_path, model_folder) as served:
        await served.publish(1)
        await served.publish(1)
    assert served.loaded == loaded
    (resumed := RunState(Config.load(Source({"run": {"output": "out"}}, tmp_path)), "serve")).replay(
        output, Journal(output)
    )
    assert [weights.kind for weights in current_weights(output, resumed)] == ["checkpoint"]


@pytest.mark.parametrize("version", [1, 2])
async def test_a_resumed_run_evaluates_the_first_checkpoint_that_comes(tmp_path, model_folder, version):
    at_version_one(tmp_path / "out", "nccl")
    async with Served(tmp_path, model_folder, **HELD_OUT) as served:
        await served.publish(version)
        await until(lambda: served.schedule.evaluating, 60)
    assert {split_group_id(id)[1] for id in served.schedule.open_groups.open} == {version}


async def test_an_evaluation_waits_until_every_replica_has_its_version(tmp_path, model_folder):
    async with Served(tmp_path, model_folder, **HELD_OUT | {"serve": {"eval_every": 2}}) as served:
        await until(lambda: served.schedule.evaluating, 60)
        served.schedule.open_groups.open.clear()
        await served.publish(1)
        assert served.held == {"a": 1, "b": 0}
        await served.publish(2)
        await until(lambda: served.schedule.evaluating, 60)
        assert served.held == {"a": 2, "b": 2}


async def test_an_evaluation_lets_its_own_version_be_restored_and_no_later_one_in(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(weight_watcher, "check_weights", lambda *_: None)
    async with Served(tmp_path, model_folder, **HELD_OUT) as served:
        await until(lambda: served.schedule.evaluating, 60)
        served.schedule.open_groups.open.clear()
        await served.publish(1, "nccl")
        await until(lambda: served.schedule.evaluating, 60)
        await served.publish(1)
        seen = []
        monkeypatch.setattr(weight_watcher, "read_offer", lambda *where: seen.append(read_offer(*where)) or seen[-1])
        write_offer(served.output, Offer(2, path=served.path))
        await until(lambda: sum(map(bool, seen)) > 1, 60)
    assert served.loaded == [(1, "nccl"), (1, "checkpoint")]


@pytest.mark.heavy
def test_the_wait_for_that_checkpoint_is_bounded(tmp_path, model_folder):
    project = Project(tmp_path, model_folder)
    at_version_one(project.output, "nccl")
    try:
        said = " ".join(project.run("serve", "serve.trainer_timeout=1", status=1).split())
    finally:
        project.close()
    assert "no checkpoint of version 1 or later has come in 1 s (serve.trainer_timeout)" in said
