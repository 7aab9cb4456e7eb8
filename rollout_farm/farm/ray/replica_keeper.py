"""Makes and ends the replicas' actors. Ray ends an actor with its maker, so in a job the supervisor does this."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf
from typing import Any

from rollout_farm.farm.ray.actors import InferenceActor
from rollout_farm.farm.ray.connect import PlacementGroupSchedulingStrategy, ray
from rollout_farm.farm.ray.job import Job

CLAIM_SECONDS = 600


@dataclass(frozen=True, slots=True)
class ReplicaSpec:
    """A driver gets an earlier driver's replica only if it asks for an equal one."""

    stages: int
    gpus: int
    """For each stage."""
    labels: Mapping[str, str]
    settings: str
    """A digest of the run's id, and of the model's settings."""


@dataclass(slots=True)
class _Kept:
    spec: ReplicaSpec
    actors: list[Any]
    stack: ExitStack
    ends_at: float = inf


class ReplicaKeeper:
    def __init__(self, claim_seconds: float = CLAIM_SECONDS) -> None:
        self._claim_seconds = claim_seconds
        self._kept: dict[str, _Kept] = {}

    def take(self, name: str, spec: ReplicaSpec) -> tuple[list[Any], bool]:
        """An actor for each stage, and whether they are an earlier driver's."""
        if (kept := self._kept.get(name)) and kept.spec == spec:
            kept.ends_at = inf
            return kept.actors, True
        self.end(name)
        with ExitStack() as stack:
            self._kept[name] = _Kept(spec, actors := _actors(spec, stack), stack.pop_all())
        return actors, False

    def end(self, name: str) -> None:
        if kept := self._kept.pop(name, None):
            kept.stack.close()

    def await_claims(self) -> None:
        """The driver has died. A second death does not put off a replica's end."""
        for kept in self._kept.values():
            kept.ends_at = min(kept.ends_at, time.monotonic() + self._claim_seconds)

    def end_unclaimed(self) -> None:
        for name in [name for name, kept in self._kept.items() if kept.ends_at <= time.monotonic()]:
            self.end(name)


class SupervisorsKeeper:
    """The `ReplicaKeeper` in a job's supervisor, as the driver calls it."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def take(self, name: str, spec: ReplicaSpec) -> tuple[list[Any], bool]:
        actors, is_claimed = self._job.ask("take", name, spec)
        return actors, is_claimed

    def end(self, name: str) -> None:
        self._job.ask("end", name)


def _actors(spec: ReplicaSpec, stack: ExitStack) -> list[Any]:
    """They get their GPUs together or not at all, so two replicas cannot deadlock."""
    stages, gpus, labels = spec.stages, spec.gpus, dict(spec.labels)
    places: list[dict[str, Any]] = [{"label_selector": labels, "scheduling_strategy": "SPREAD"}] * stages
    if stages > 1 and gpus:
        selectors = [labels] * stages if labels else None
        group = ray.util.placement_group([{"GPU": gpus}] * stages, "PACK", bundle_label_selector=selectors)
        stack.callback(ray.util.remove_placement_group, group)
        places = [{"scheduling_strategy": PlacementGroupSchedulingStrategy(group, at)} for at in range(stages)]
    actors: list[Any] = [
        ray.remote(InferenceActor).options(num_cpus=0, num_gpus=gpus, **place).remote() for place in places
    ]
    for actor in actors:
        stack.callback(ray.kill, actor)
    return actors
