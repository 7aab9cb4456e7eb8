"""Drives a `ReplicaKeeper` on the cluster in RAY_ADDRESS. A test runs it, as it must not join Ray itself."""

import time
from dataclasses import replace

from rollout_farm.farm.ray.connect import RayError, connected, ray
from rollout_farm.farm.ray.replica_keeper import ReplicaKeeper, ReplicaSpec


def has_ended(actor):
    for _ in range(600):
        try:
            ray.get(actor.node.remote())
        except RayError:
            return True
        time.sleep(0.1)
    return False


with connected():
    keeper, spec = ReplicaKeeper(claim_seconds=0), ReplicaSpec(1, 1, {}, "settings")
    first = {name: keeper.take(name, spec)[0] for name in ("claimed", "changed", "unclaimed")}
    keeper.end_unclaimed()
    ray.get([actor.node.remote() for (actor,) in first.values()])

    keeper.await_claims()
    assert keeper.take("claimed", spec) == (first["claimed"], True)
    assert keeper.take("changed", replace(spec, settings="others"))[1] is False
    keeper.end_unclaimed()
    assert has_ended(*first["changed"]) and has_ended(*first["unclaimed"])
    ray.get(first["claimed"][0].node.remote())
