"""A real pool of scripted replicas, all of them busy, takes weights in turn."""

# ruff: noqa: F401, F811

from types import SimpleNamespace

from rollout_farm.errors import StorageError
from rollout_farm.farm.scheduler.rotation import Rotation
from rollout_farm.farm.weight_sender import WeightSender
from tests.farm.scheduler.test_scheduler import Simulation
from tests.farm.test_updates import by_nccl, failing, fleet


async def started(fleet):
    await fleet.start(3)
    run, agents = Simulation("serve"), dict.fromkeys(fleet.pool.versions, 100)
    rotation = Rotation(run.config, run.schedule.policy, SimpleNamespace(agents_on=agents.get))
    return WeightSender(rotation, lambda: fleet.pool.versions, fleet.pool.update), run.schedule.policy, agents


async def sampled(fleet):
    return sorted([(await fleet.ask(index)).versions[0].version for index in range(3)])


async def test_tokens_have_the_version_of_their_own_replica(fleet):
    sender, policy, agents = await started(fleet)
    for version, expected in [(1, [0, 0, 1]), (2, [0, 1, 2]), (3, [1, 2, 3])]:
        assert await sender.send(fleet.checkpoint(version)) is None
        await sender.catch_up()
        assert (await sampled(fleet), policy.sampling_version(version)) == (expected, expected[0])
    agents[min(agents, key=fleet.pool.versions.get)] = 0
    await sender.catch_up()
    assert (await sampled(fleet), policy.sampling_version(3)) == ([2, 3, 3], 2)
    assert await sender.level() and await sampled(fleet) == [3, 3, 3]


async def test_a_version_is_not_refused_because_the_replica_in_turn_cannot_fetch_it(fleet):
    sender, _, _ = await started(fleet)
    fleet.before = dict.fromkeys([("fetch", n) for n in range(3)], failing(StorageError("the disk is full")))
    assert await sender.send(fleet.checkpoint(1)) is None
    assert await sampled(fleet) == [0, 1, 1]


async def test_a_transfer_by_nccl_finds_the_last_checkpoint_on_every_replica(fleet):
    sender, _, _ = await started(fleet)
    await sender.send(fleet.checkpoint(1))
    assert await sender.send(by_nccl(2, {"rank_offset": 1})) is None
    assert [len(server.reloads) for server in fleet.servers.values()] == [1, 1, 1] and fleet.versions == [2, 2, 2]


async def test_nothing_newer_is_brought_back_after_a_rollback(fleet):
    sender, _, agents = await started(fleet)
    await sender.send(fleet.checkpoint(2))
    await sender.send(fleet.checkpoint(1), to_all=True)
    agents |= dict.fromkeys(agents, 0)
    await sender.catch_up()
    assert await sender.level() and await sampled(fleet) == [1, 1, 1]
