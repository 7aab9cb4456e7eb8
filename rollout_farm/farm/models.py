"""All the models that a command calls, each behind a pool of replicas."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

import aiohttp

from rollout_farm.config.config import Config
from rollout_farm.engines.replica import Replica, with_progress
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Weights
from rollout_farm.errors import first_of
from rollout_farm.farm.node_weights import NodeWeights
from rollout_farm.farm.proxy_host import Engines, ProxyHost, serving_proxy
from rollout_farm.farm.replica_pool import Launcher, ReplicaPool, RunningReplica
from rollout_farm.farm.report.logs import Log
from rollout_farm.proxy.answerers import http_session
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.spool import TraceSpool


class Models:
    def __init__(
        self,
        models: Mapping[str, Model],
        launcher: Callable[[str], Launcher],
        weights: Sequence[Weights],
        http: aiohttp.ClientSession,
        changed: Callable[[], None],
        say: Callable[[str], None],
        api_key: str | None = None,
    ) -> None:
        """The policy's replicas load `weights` first. `changed` is called whenever `engines` may have changed."""
        self.pools = {
            role: ReplicaPool(
                model, role, launcher(role), weights if role == "policy" else [], http, changed, say, api_key
            )
            for role, model in models.items()
        }

    @property
    def engines(self) -> Engines | None:
        """None until each model has had a replica."""
        engines = {role: access for role, pool in self.pools.items() if (access := pool.access)}
        return engines if len(engines) == len(self.pools) else None

    @property
    def serving(self) -> bool:
        return all(pool.serving for pool in self.pools.values())

    async def run(self) -> None:
        """Until it is cancelled. Raises if a model cannot be served at all."""
        async with asyncio.TaskGroup() as group:
            for pool in self.pools.values():
                group.create_task(pool.run())


@asynccontextmanager
async def child_replica(
    model: Model,
    say: Callable[[str], None],
    index: int,
    api_key: str | None,
    output: RunFolder | None = None,
    log: Callable[[int], Log] | None = None,
) -> AsyncIterator[RunningReplica]:
    """With all but `index` and `api_key` given, a `Launcher` of replicas that are children of this process."""
    async with starting_child(model, say, index, api_key, output, log) as ready:
        yield await ready()


@asynccontextmanager
async def starting_child(
    model: Model,
    say: Callable[[str], None],
    index: int,
    api_key: str | None,
    output: RunFolder | None,
    log: Callable[[int], Log] | None,
) -> AsyncIterator[Callable[[], Awaitable[RunningReplica]]]:
    """Starts the process, and gives a function that waits until it serves."""

    async def ready() -> RunningReplica:
        await with_progress(replica.ready(), replica.last_line, f"replica {index} of {model.name}", say)
        return RunningReplica(index, replica.url, replica.update, replica.watch, weights.fetch)

    with log(index) if log else nullcontext() as kept:
        replica = Replica(model, api_key=api_key, on_output=kept.write if kept else None)
        async with NodeWeights(model, output) as weights, replica:
            yield ready


@asynccontextmanager
async def local_proxy(
    config: Config, folder: Path, spool: TraceSpool, say: Callable[[str], None], roles: Collection[str] | None = None
) -> AsyncIterator[ProxyHost]:
    """A proxy in this process for use without a driver, once the config's models, or those of `roles`, are serving."""
    host: ProxyHost | None = None
    news = asyncio.Event()

    def changed() -> None:
        news.set()
        if host and models.engines:
            host.update(models.engines)

    try:
        async with http_session() as http, asyncio.TaskGroup() as group:
            wanted = {role: model for role, model in config.engines.items() if roles is None or role in roles}
            models = Models(
                wanted, lambda role: partial(child_replica, config.engine(role), say), [], http, changed, say
            )
            running = group.create_task(models.run())
            while (engines := models.engines) is None:
                await news.wait()
                news.clear()
            async with serving_proxy(config, folder, spool, engines, "127.0.0.1") as host:
                changed()
                yield host
            running.cancel()
    except BaseExceptionGroup as errors:
        raise first_of(errors) from None
