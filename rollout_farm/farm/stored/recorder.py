"""`rollout-farm proxy`: records an agent that somebody else runs, without Ray. A new NAME in a URL opens a trace."""

import asyncio
import os
import secrets
import time
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp

from rollout_farm.config.budget import Budget
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.replica import Replica, with_progress
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ApiError, ConfigError, Failure, RunError
from rollout_farm.farm.launch import adopt, manifest_of, on_signals
from rollout_farm.farm.plan import Group
from rollout_farm.farm.preflight import Survey, check_model
from rollout_farm.farm.report.logs import Log, replica_log, secrets_of
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.run_context import check_output
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.stored.output import OutputRun, open_output, stored_group
from rollout_farm.proxy.answerers import answerer_for, http_session
from rollout_farm.proxy.listening import listening
from rollout_farm.proxy.recording import Recording, Terms
from rollout_farm.proxy.rewriting import Rules
from rollout_farm.proxy.sampler import Sampler
from rollout_farm.proxy.server import agent_routes, same_key
from rollout_farm.proxy.turns import Answerer
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import write_manifest
from rollout_farm.store.spool import TraceSpool
from rollout_farm.store.turns import TurnLog, delete_log, log_names, read_log
from rollout_farm.trace.outcome import Identity, Outcome
from rollout_farm.trace.trace import Trace

KEY_VARIABLE = "ROLLOUT_FARM_PROXY_KEY"
_MOST_OPEN = 4096
_LONGEST_NAME = 200
_SECONDS_FOR_LAST_CALLS = 5


async def run_proxy(source: Source, port: int, reporter: Reporter) -> dict[str, Any]:
    """Serve until SIGINT or SIGTERM, and give the summary."""
    config = Config.load(source)
    if config.model is None:
        raise ConfigError("the config has no [model] section")
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        raise ConfigError(f"set {KEY_VARIABLE} to the key that agents must present")
    rules, found, folder = Rules(config.rewrites, source.folder), Survey(), RunFolder(config.run.output)
    await check_model(config.model, "model", True, found)
    manifest = manifest_of(config, source, "proxy", found.fingerprint)
    check_output(folder)
    manifest = adopt(folder, manifest)

    async with open_output(config, source, manifest, reporter) as output, AsyncExitStack() as stack:
        write_manifest(output.folder, adopt(folder, manifest))
        logs = log_names(folder)
        logged = (each for name in logs for each in read_log(folder, name, lambda who: who.harness == "proxy"))
        left = {each.identity: each.read(folder) for each in logged}
        run_state = await _replay(config, output, {identity.trace_id for identity in left})
        http = await stack.enter_async_context(http_session())
        log = stack.enter_context(replica_log(output.folder, "policy", "child0", secrets_of(config, source.values)))
        answerer, replicas = await _start_model(config.model, stack, http, log, output.log.say)
        max_turns = config.limits.max_turns if "max_turns" in config.limits.model_fields_set else None
        terms = Terms(
            answerer, config.proxy, config.sampling, rules, max_turns, config.limits.max_tokens, False, trains=True
        )
        spool = await stack.enter_async_context(TraceSpool(output.folder))
        turns = TurnLog(output.folder, spool)
        recorder = _Recorder(terms, key, spool, turns, run_state, output.log.say)
        stack.callback(lambda: None if recorder.has_uncommitted else delete_log(output.folder, turns.name))
        await stack.enter_async_context(turns)
        await recorder.take_over({who: trace for who, trace in left.items() if who.trace_id in run_state.unpaid})
        for name in logs:
            delete_log(output.folder, name)
        stack.enter_context(on_signals(recorder.stop))
        try:
            url = await stack.enter_async_context(
                listening(agent_routes(recorder.find, config.proxy), "127.0.0.1", port)
            )
        except OSError as error:
            raise ConfigError(f"cannot listen on port {port}: {error.strerror}") from None
        output.log.say(f"serving {url}/r/NAME/v1, and recording into {folder.uri}")
        watches = [asyncio.create_task(replica.watch()) for replica in replicas]
        for watch in watches:
            watch.add_done_callback(lambda _: recorder.stop())
            stack.callback(watch.cancel)
        await output.drive("eval", recorder)
        for watch in watches:
            if watch.done():
                raise RunError(str(watch.result()))
    return output.summary


async def _replay(config: Config, output: OutputRun, unpaid: set[str]) -> RunState:
    """Each trace is a group of its own, and no budget applies."""
    run = config.run.model_copy(update={"group_size": 1})
    run_state = RunState(config.model_copy(update={"run": run, "budget": Budget()}), "eval")
    run_state.unpaid = unpaid
    await output.replay(run_state)
    run_state.tally.plan("proxy", "proxy", len(output.count_committed()))
    return run_state


async def _start_model(
    model: Model, stack: AsyncExitStack, http: aiohttp.ClientSession, log: Log, say: Callable[[str], None]
) -> tuple[Answerer, list[Replica]]:
    """What answers the agents' calls, and the replica that was started for it if the model has no `base_url`."""
    api_key, urls, replicas, window = model.api_key(), model.base_url, [], None
    if not urls:
        api_key = secrets.token_hex(24)
        replicas = [await stack.enter_async_context(Replica(model, api_key=api_key, on_output=log.write))]
        await with_progress(replicas[0].ready(), replicas[0].last_line, model.name, say)
        urls = (replicas[0].url,)
    servers = {}
    if model.yields_tokens:
        servers = {url: await inspect_server(url, model, api_key, http) for url in urls}
        for url, server in servers.items():
            server.refuse_trained(url)
        window = min(server.context_window for server in servers.values())
    answerer = answerer_for(model, api_key, window, http)
    if isinstance(answerer, Sampler):
        answerer.engine.set_replicas(urls, {url: each.engines for url, each in servers.items() if each.engines > 1})
    return answerer, replicas


class _Recorder:
    """Holds the open traces by name. As the driver's task source, it gives each one out once it has been sealed."""

    def __init__(
        self, terms: Terms, key: str, spool: TraceSpool, turns: TurnLog, run_state: RunState, say: Callable[[str], None]
    ) -> None:
        self.ended = False
        self._terms, self._key, self._spool, self._turns, self._say = terms, key, spool, turns, say
        self._run_state = run_state
        self._left: dict[Identity, Trace] = {}
        self._sealed: list[Identity] = []
        """Those that are still in the log."""
        self._open: dict[str, Recording] = {}
        self._closing = False

    @property
    def has_uncommitted(self) -> bool:
        return bool(self._open or self._run_state.unpaid)

    async def take_over(self, left: dict[Identity, Trace]) -> None:
        """The traces that a killed proxy left. They are sealed as they are."""
        self._left = left
        for identity, trace in left.items():
            trace.stop = trace.stop or "idle"
            self._turns.follow(identity, trace)
        await self._turns.flush()
        await self._spool.flush()  # It raises if the log could not be written.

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
            self._turns.follow(self._open[name].identity, self._open[name].trace)
            self._open[name].park, self._open[name].write_ahead = self._turns.park, self._turns.write_ahead
        self._open[name].allowance.last_active = time.monotonic()
        return self._open[name]

    def stop(self) -> None:
        self._closing = True

    async def take(self, count: int) -> list[Group]:
        """The traces that have been idle for `proxy.seal_after`, or after `stop` all of them."""
        if closing := self._closing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_FOR_LAST_CALLS):
                    while any(recording.allowance.waiting for recording in self._open.values()):  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
        idle_since = time.monotonic() - self._terms.settings.seal_after
        names = [
            name
            for name, recording in self._open.items()
            if closing or (not recording.allowance.waiting and recording.allowance.last_active <= idle_since)
        ]
        recordings = [self._open.pop(name) for name in names]
        for recording in recordings:
            recording.end("idle")
            recording.transcript()  # It adds the messages that got no reply.
        traces, self._left = self._left | {each.identity: each.trace for each in recordings}, {}
        unpaid = self._run_state.unpaid
        self._turns.release(who.attempt_id for who in self._sealed if who.trace_id not in unpaid)
        self._sealed = [*(who for who in self._sealed if who.trace_id in unpaid), *traces]
        unpaid.update(who.trace_id for who, trace in traces.items() if trace.calls)
        outcomes = [await self._outcome(who, trace) for who, trace in traces.items() if trace.calls]
        await self._spool.flush()
        self._run_state.tally.plan("proxy", "proxy", len(outcomes))
        self.ended = closing
        return [stored_group([outcome]) for outcome in outcomes]

    async def _outcome(self, identity: Identity, trace: Trace) -> Outcome:
        try:
            self._turns.sealed(identity, receipt := await self._spool.add(identity, trace))
            return Outcome(identity, "unscored", stop=trace.stop, receipt=receipt)
        except Failure as failure:
            self._run_state.unpaid.discard(identity.trace_id)
            self._say(f"the trace {identity.task_id!r} is lost: {failure}")
            return Outcome(identity, "failed", stop=trace.stop, error=str(failure), component=failure.component)
