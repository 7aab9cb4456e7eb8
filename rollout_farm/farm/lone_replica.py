"""A run on one machine whose only replica needs no GPU has nothing for Ray to place, so the two start side by side."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from rollout_farm.config.config import Config
from rollout_farm.farm.models import starting_child
from rollout_farm.farm.replica_pool import Launcher, RunningReplica
from rollout_farm.farm.report.logs import replica_log, secrets_of
from rollout_farm.farm.run_context import RunContext, on_cluster


@dataclass(frozen=True, slots=True)
class LoneReplica:
    role: str
    api_key: str
    launch: Launcher
    """Its first call takes over the process that has been started already."""


@asynccontextmanager
async def lone_replica(
    config: Config, run_context: RunContext, say: Callable[[str], None]
) -> AsyncIterator[LoneReplica | None]:
    """Starts it as a child of this process, if the run has such a replica."""
    if (role := _role(config)) is None:
        yield None
        return
    output, hidden, key = run_context.output, secrets_of(config, run_context.source.values), secrets.token_hex(24)
    start = partial(
        starting_child,
        config.engine(role),
        say,
        output=output,
        log=lambda _: replica_log(output, role, "child", hidden),
    )
    async with AsyncExitStack() as first:
        started = [await first.enter_async_context(start(0, key))]

        @asynccontextmanager
        async def launch(index: int, api_key: str | None) -> AsyncIterator[RunningReplica]:
            async with first.pop_all() as stack:
                ready = started.pop() if started else await stack.enter_async_context(start(index, api_key))
                yield await ready()

        yield LoneReplica(role, key, launch)


def _role(config: Config) -> str | None:
    own = [(role, model) for role, model in config.engines.items() if model.yields_tokens and not model.base_url]
    if on_cluster() or len(own) != 1:
        return None
    [(role, model)] = own
    gpus = model.plugin.default_gpus(available=False) if model.gpus is None else model.gpus
    return None if gpus or model.labels or model.replicas * model.pipeline_parallel > 1 else role
