"""Starts one model's replicas as Ray actors, on the GPUs that they need, or claims those of a driver that has died."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import xxhash

from rollout_farm.engines.base import Stage
from rollout_farm.engines.replica import with_progress
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Weights
from rollout_farm.errors import ConfigError, FarmError, RunError, counted, describe
from rollout_farm.farm.ray.connect import RayError, brief, result
from rollout_farm.farm.ray.job import this_job
from rollout_farm.farm.ray.replica_keeper import ReplicaKeeper, ReplicaSpec, SupervisorsKeeper
from rollout_farm.farm.replica_pool import ReplicaLost, RunningReplica, first_reason
from rollout_farm.farm.run_context import RunContext
from rollout_farm.farm.scheduler.nodes import Node


class RayLauncher:
    def __init__(
        self,
        model: Model,
        role: str,
        run_context: RunContext,
        pending_timeout: float,
        say: Callable[[str], None] = print,
    ) -> None:
        self._say = say
        self._model, self._role, self._run_context, self._pending_timeout = model, role, run_context, pending_timeout
        self._gpus = 0
        self._keeper = SupervisorsKeeper(job) if (job := this_job()) else ReplicaKeeper()
        settings = json.dumps([run_context.run_id, model.model_dump(mode="json")], sort_keys=True)
        self._settings = xxhash.xxh3_128_hexdigest(settings.encode())

    def reserve(self, nodes: Sequence[Node], taken: int) -> int:
        """Settle how many GPUs a replica takes, and give the total. Refuses what the cluster can never hold."""
        model = self._model
        if model.base_url:
            return 0
        nodes = [node for node in nodes if node.has(model.labels)]
        where = f"node with the labels {model.labels}" if model.labels else "node"
        if not nodes:
            raise ConfigError(f"{model.name} cannot be placed: the cluster has no {where}")
        default = model.plugin.default_gpus(sum(node.gpus for node in nodes if node.id) >= taken + model.replicas)
        self._gpus = default if model.gpus is None else model.gpus
        if each := self._gpus // model.pipeline_parallel:
            room = sum(node.gpus // each * node.count for node in nodes) * each - taken
            if room < self._gpus * model.replicas:
                raise ConfigError(
                    f"the replicas of {model.name} need {counted(self._gpus * model.replicas, 'GPU')}, {each} to a "
                    f"{where}, but the cluster can give {max(room, 0):g} (for an engine on the CPU, set gpus = 0)"
                )
        return self._gpus * model.replicas

    @asynccontextmanager
    async def launch(self, index: int, api_key: str | None) -> AsyncIterator[RunningReplica]:
        name, stages = f"{self._role}-{index}", self._model.pipeline_parallel
        spec = ReplicaSpec(stages, self._gpus // stages, dict(self._model.labels), self._settings)
        actors, is_claimed = self._keeper.take(name, spec)
        try:
            async with self._launched(actors, index, api_key) as replica:
                yield replica
        except RayError as error:
            raise ReplicaLost(brief(error)) from None
        except FarmError as error:
            # What has befallen it since its driver died says nothing about the config.
            if is_claimed:
                raise ReplicaLost(describe(error)) from None
            raise
        finally:
            self._keeper.end(name)

    @asynccontextmanager
    async def _launched(self, actors: Sequence[Any], index: int, api_key: str | None) -> AsyncIterator[RunningReplica]:
        pending_timeout = self._pending_timeout
        async with AsyncExitStack() as stack:
            try:
                await asyncio.gather(*(result(actor.node.remote(), pending_timeout) for actor in actors))
            except TimeoutError:
                wanted = counted(self._gpus, "free GPU")
                raise RunError(f"no node had {wanted} in {pending_timeout:g} s (workers.pending_timeout)") from None
            stages: list[Stage | None] = [None]
            if len(actors) > 1:
                meeting = await result(actors[0].rendezvous.remote())
                stages = [Stage(rank, *meeting) for rank in range(len(actors))]
            stack.push_async_callback(_close, actors)
            starting = asyncio.gather(
                *(
                    result(actor.start.remote(self._run_context, self._role, api_key, stage))
                    for actor, stage in zip(actors, stages, strict=True)
                )
            )
            name = f"replica {index} of {self._model.name}"
            url, *_ = await with_progress(starting, lambda: result(actors[0].last_line.remote()), name, self._say)
            yield RunningReplica(
                index,
                url,
                update=lambda weights: _call(actors[0].update.remote(weights)),
                watch=lambda: first_reason([_call(actor.watch.remote()) for actor in actors]),
                fetch=lambda weights: _fetch(actors, weights),
                holds=await result(actors[0].holds.remote()),
            )


async def _call(reference: Any) -> Any:
    try:
        return await result(reference)
    except RayError as error:
        raise ReplicaLost(brief(error)) from None


async def _fetch(actors: Sequence[Any], weights: Weights) -> Weights:
    """Every stage reads the files, on its own node, but the engine takes one path for them all."""
    fetched: list[Weights] = await asyncio.gather(*(_call(actor.fetch.remote(weights)) for actor in actors))
    if len(folders := {each.folder for each in fetched}) > 1:
        raise ConfigError(
            f"a replica's stages keep weights in {sorted(folders)}; give their nodes one ROLLOUT_FARM_CACHE"
        )
    return fetched[0]


async def _close(actors: Sequence[Any]) -> None:
    """The actors are killed next, so even a run that is ending lets them delete their node's copy of the weights."""
    closing = asyncio.gather(*(result(actor.close.remote(), 15) for actor in actors), return_exceptions=True)
    try:
        await asyncio.shield(closing)
    finally:
        await closing
