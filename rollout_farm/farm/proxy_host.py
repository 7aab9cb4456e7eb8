"""Sets a proxy up from a config, and keeps it told of its engines. `ProxyActor` is a shell round it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from rollout_farm.config.config import Config
from rollout_farm.engines.settings import Model, Sampling
from rollout_farm.engines.weights import Policy
from rollout_farm.proxy.answerers import answerer_for, http_session
from rollout_farm.proxy.control import Address
from rollout_farm.proxy.no_model import NoModel
from rollout_farm.proxy.proxy import Proxy
from rollout_farm.proxy.recording import Terms
from rollout_farm.proxy.relay import Relay
from rollout_farm.proxy.rewriting import Rules
from rollout_farm.proxy.sampler import Sampler
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.spool import Batching, TraceSpool
from rollout_farm.store.turns import TurnLog


@dataclass(frozen=True, slots=True)
class EngineAccess:
    """What a proxy needs to know of one model's engine, beyond the config."""

    api_key: str | None = field(repr=False)
    context_window: int | None = None
    replicas: tuple[str, ...] = ()
    policy: Policy = field(default_factory=Policy)
    other_policies: Mapping[str, Policy] = field(default_factory=dict)
    """By URL, of the replicas that have newer or older weights than those."""
    engine_counts: Mapping[str, int] = field(default_factory=dict)
    """By URL, of the replicas that are data-parallel."""


Engines = Mapping[str, EngineAccess]
"""By the keys of `Config.engines`."""


@dataclass(frozen=True, slots=True)
class ProxyHost:
    address: Address
    proxy: Proxy
    spool: TraceSpool
    samplers: dict[str, Sampler]

    def update(self, engines: Engines) -> None:
        for role, sampler in self.samplers.items():
            sampler.engine.set_replicas(engines[role].replicas, engines[role].engine_counts)
            sampler.engine.set_policy(engines[role].policy, engines[role].other_policies)

    def release(self, attempt_ids: list[str]) -> None:
        if self.proxy.turns:
            self.proxy.turns.release(attempt_ids)


@asynccontextmanager
async def hosted_proxy(
    config: Config,
    folder: Path,
    output: RunFolder,
    engines: Engines,
    host: str,
    batching: Batching | None = None,
    trains: bool = True,
    logs_turns: bool = False,
) -> AsyncIterator[ProxyHost]:
    """A proxy that stores its traces in `output`."""
    async with (
        TraceSpool(output, batching) as spool,
        TurnLog(output, spool) if logs_turns else nullcontext() as turns,
        serving_proxy(config, folder, spool, engines, host, trains, turns) as hosted,
    ):
        yield hosted


@asynccontextmanager
async def serving_proxy(
    config: Config,
    folder: Path,
    spool: TraceSpool,
    engines: Engines,
    host: str,
    trains: bool = False,
    turns: TurnLog | None = None,
) -> AsyncIterator[ProxyHost]:
    async with http_session() as http:
        answerers = {role: await _answerer(config.engine(role), access, http) for role, access in engines.items()}
        samplers = {role: answerer for role, answerer in answerers.items() if isinstance(answerer, Sampler)}
        terms = Terms(
            answerer=answerers.get("policy") or NoModel(),
            settings=config.proxy,
            # Tokens to train on must not depend on what a harness asks for, even where the config is silent.
            sampling=config.sampling or (Sampling() if "policy" in samplers else None),
            rules=Rules(config.rewrites, folder),
            max_turns=config.limits.max_turns,
            max_tokens=config.limits.max_tokens,
            trains=trains,
        )
        others = {name: answerers[f"models.{name}"] for name in config.models if f"models.{name}" in answerers}
        dialects = {name: model.dialect for name, model in ((None, config.model), *config.models.items()) if model}
        proxy = Proxy(terms, spool, samplers.get(f"models.{config.signals.teacher}"), others, dialects, turns)
        async with proxy.serving(host) as address:
            hosted = ProxyHost(address, proxy, spool, samplers)
            hosted.update(engines)
            yield hosted


async def _answerer(model: Model, access: EngineAccess, http: aiohttp.ClientSession) -> Sampler | Relay:
    return await asyncio.to_thread(answerer_for, model, access.api_key, access.context_window, http)
