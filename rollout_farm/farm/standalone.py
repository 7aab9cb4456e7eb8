"""The proxy alone, without Ray, for an agent that somebody else runs. A new NAME in a URL opens a trace."""

import asyncio
import os
import secrets
import time
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.replica import Replica
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ApiError, ConfigError, Failure, RunError
from rollout_farm.farm.launch import adopt, manifest_of, on_signals
from rollout_farm.farm.preflight import Survey, check_model
from rollout_farm.farm.report.summary import Tally
from rollout_farm.farm.run_context import check_output
from rollout_farm.proxy.answerers import answerer_for, http_session
from rollout_farm.proxy.listening import listening
from rollout_farm.proxy.recording import Recording, Terms
from rollout_farm.proxy.rewriting import Rules
from rollout_farm.proxy.sampler import Sampler
from rollout_farm.proxy.server import agent_routes, same_key
from rollout_farm.proxy.turns import Answerer
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import write_manifest, write_summary
from rollout_farm.store.scores import read_outcomes, write_outcomes
from rollout_farm.store.spool import TraceSpool
from rollout_farm.trace.outcome import Identity, Outcome

KEY_VARIABLE = "ROLLOUT_FARM_PROXY_KEY"
_MOST_OPEN = 4096
_LONGEST_NAME = 200
_SECONDS_FOR_LAST_CALLS = 5


async def run_proxy(source: Source, port: int, say: Callable[[str], None]) -> dict[str, Any]:
    """Serve until SIGINT or SIGTERM, and give the summary."""
    config = Config.load(source)
    if config.model is None:
        raise ConfigError("the config has no [model] section")
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        raise ConfigError(f"set {KEY_VARIABLE} to the key that agents must present")
    rules, found, output = Rules(config.rewrites, source.folder), Survey(), RunFolder(config.run.output)
    await check_model(config.model, "model", True, found)
    manifest = manifest_of(config, source, "proxy", found.fingerprint)
    check_output(output)
    adopt(output, manifest)

    stop = asyncio.Event()
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(Lease(output))
        write_manifest(output, adopt(output, manifest))
        http = await stack.enter_async_context(http_session())
        answerer, replicas = await _engine(config.model, stack, http)
        max_turns = config.limits.max_turns if "max_turns" in config.limits.model_fields_set else None
        terms = Terms(answerer, config.proxy, config.sampling, rules, max_turns, config.limits.max_tokens, False)
        desk = _Desk(terms, key, output, await stack.enter_async_context(TraceSpool(output)), say)
        stack.enter_context(on_signals(stop.set))
        try:
            url = await stack.enter_async_context(listening(agent_routes(desk.find, config.proxy), "127.0.0.1", port))
        except OSError as error:
            raise ConfigError(f"cannot listen on port {port}: {error.strerror}") from None
        say(f"serving {url}/r/NAME/v1, and recording into {output.uri}")

        endings = [asyncio.create_task(ending) for ending in (stop.wait(), *(each.watch() for each in replicas))]
        while not (
            await asyncio.wait(endings, timeout=min(config.proxy.seal_after / 2, 1), return_when="FIRST_COMPLETED")
        )[0]:
            await desk.seal(idle_for=config.proxy.seal_after)
        deaths = [ending.result() for ending in endings[1:] if ending.done()]
        for ending in endings:
            ending.cancel()
        await desk.close()
        if deaths:
            raise RunError(str(deaths[0]))
        return desk.tally.as_dict()


async def _engine(model: Model, stack: AsyncExitStack, http: aiohttp.ClientSession) -> tuple[Answerer, list[Replica]]:
    api_key, urls, replicas, window = model.api_key(), model.base_url, [], None
    if not urls:
        api_key = secrets.token_hex(24)
        replicas = [await stack.enter_async_context(Replica(model, api_key=api_key))]
        await replicas[0].ready()
        urls = (replicas[0].url,)
    if model.yields_tokens:
        servers = {url: await inspect_server(url, model, api_key, http) for url in urls}
        for url, server in servers.items():
            server.refuse_trained(url)
        window = min(server.context_window for server in servers.values())
    answerer = answerer_for(model, api_key, window, http)
    if isinstance(answerer, Sampler):
        answerer.engine.set_replicas(urls)
    return answerer, replicas


class _Desk:
    """The open traces, by name."""

    def __init__(
        self, terms: Terms, key: str, output: RunFolder, spool: TraceSpool, say: Callable[[str], None]
    ) -> None:
        self._terms, self._key, self._output, self._spool, self._say = terms, key, output, spool, say
        self._open: dict[str, Recording] = {}
        self._closing = False
        self._journal = Journal(output)
        self.tally = Tally(1.0, 1)
        for file in (file for commit in self._journal.read() for file in commit.scores):
            self._count(read_outcomes(output, file))

    def find(self, name: str, key: str) -> Recording:
        if not same_key(key, self._key):
            raise ApiError("unauthorized", f"the key is not the value of {KEY_VARIABLE}")
        if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
            raise ApiError("not_found", f"use the base URL /r/NAME/v1, with a NAME of up to {_LONGEST_NAME} characters")
        if self._closing or (name not in self._open and len(self._open) >= _MOST_OPEN):
            raise ApiError("rate_limited", f"the proxy is stopping, or has {_MOST_OPEN} traces open")
        if name not in self._open:
            id = uuid.uuid4().hex
            self._open[name] = Recording(Identity(id, id, 1, id, name, "", "proxy", "proxy"), key, self._terms)
        self._open[name].allowance.last_active = time.monotonic()
        return self._open[name]

    async def close(self) -> None:
        self._closing = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_LAST_CALLS):
                while any(recording.allowance.waiting for recording in self._open.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        await self.seal(idle_for=None)
        await asyncio.to_thread(write_summary, self._output, self.tally.as_dict() | {"state": "finished"})

    async def seal(self, idle_for: float | None) -> None:
        """Commit the traces that have been idle for so long, or with None all of them."""
        now = time.monotonic()
        names = [
            name
            for name, recording in self._open.items()
            if idle_for is None
            or (not recording.allowance.waiting and now - recording.allowance.last_active >= idle_for)
        ]
        recordings = [self._open.pop(name) for name in names]
        for recording in recordings:
            recording.end("idle")
        outcomes = [await self._outcome(recording) for recording in recordings if recording.trace.calls]
        if outcomes:
            await self._spool.flush()
            await asyncio.to_thread(self._commit, outcomes)

    async def _outcome(self, recording: Recording) -> Outcome:
        identity, stop = recording.identity, recording.transcript().stop
        try:
            return Outcome(identity, "unscored", stop=stop, receipt=await self._spool.add(identity, recording.trace))
        except Failure as failure:
            self._say(f"the trace {identity.task_id!r} is lost: {failure}")
            return Outcome(identity, "failed", stop=stop, error=str(failure), component=failure.component)

    def _commit(self, outcomes: list[Outcome]) -> None:
        file = f"scores/{uuid.uuid4().hex}.arrow"
        write_outcomes(self._output, file, outcomes)
        self._journal.append(scores=(file,), traces=tuple({o.receipt.file for o in outcomes if o.receipt}))
        self._count(outcomes)
        write_summary(self._output, self.tally.as_dict() | {"state": "running"})

    def _count(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self.tally.plan("proxy", "proxy", 1)
            self.tally.add([outcome])
