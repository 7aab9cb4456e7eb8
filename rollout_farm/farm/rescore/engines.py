"""The judges' models behind a proxy in this process. Ray starts only if one of them needs replicas of ours."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp

from rollout_farm.config.config import Config
from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError
from rollout_farm.farm.preflight import Survey, check_model
from rollout_farm.farm.proxy_host import EngineAccess, ProxyHost, hosted_proxy
from rollout_farm.farm.run_context import RunContext, on_cluster
from rollout_farm.proxy.client import ProxyClient


def judges_models(config: Config) -> dict[str, Model]:
    """By the keys of `Config.engines`."""
    names = {name for judge in config.judges for name in judge.model_names()}
    if None in names and config.model is None:
        raise ConfigError("a judge names no `models`, and the run had no [model]")
    return {role: config.engine(role) for role in sorted("policy" if n is None else f"models.{n}" for n in names)}


async def check_models(config: Config) -> None:
    for role, model in judges_models(config).items():
        await check_model(model, role.replace("policy", "model"), not on_cluster(), Survey())


@asynccontextmanager
async def judges_proxy(
    config: Config,
    run_context: RunContext,
    http: aiohttp.ClientSession,
    tasks: asyncio.TaskGroup,
    say: Callable[[str], None],
) -> AsyncIterator[ProxyClient]:
    """The replicas are watched over by a task of `tasks`, which fails if they cannot be served."""
    models, engines = judges_models(config), {}
    for role, model in models.items():
        if model.base_url:
            urls, key = model.base_url if model.yields_tokens else (), model.api_key()
            windows = [(await inspect_server(url, model, key, http)).context_window for url in urls]
            engines[role] = EngineAccess(key, min(windows, default=None), urls)
    async with AsyncExitStack() as stack:
        hosts: list[ProxyHost] = []
        if ours := {role: model for role, model in models.items() if role not in engines}:
            from rollout_farm.farm.ray import connect as cluster
            from rollout_farm.farm.ray.replica_launcher import RayLauncher
            from rollout_farm.farm.replica_pool import ReplicaPool

            def changed() -> None:
                engines.update(
                    {role: access for role, replica_pool in replica_pools.items() if (access := replica_pool.access)}
                )
                for host in hosts:
                    host.update(engines)
                if len(engines) == len(models):
                    ready.set()

            say(f"starting {', '.join(model.name for model in ours.values())}")
            stack.enter_context(cluster.connected())
            ready, nodes, gpus = asyncio.Event(), await asyncio.to_thread(cluster.nodes), 0
            replica_pools: dict[str, ReplicaPool] = {}
            for role, model in ours.items():
                launcher = RayLauncher(model, role, run_context, config.workers.pending_timeout)
                gpus += launcher.reserve(nodes, gpus)
                replica_pools[role] = ReplicaPool(model, role, launcher.launch, [], http, changed, say)
                stack.push_async_callback(_end, tasks.create_task(replica_pools[role].run()))
            await ready.wait()
        host = hosted_proxy(config, run_context.folder, run_context.output, dict(engines), "127.0.0.1")
        hosts.append(await stack.enter_async_context(host))
        hosts[0].update(engines)
        yield ProxyClient(hosts[0].address)


async def _end(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
