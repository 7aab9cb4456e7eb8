"""The executor without Ray: one worker and one proxy in this process and loop, and replicas as its children."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.engines.settings import Model
from rollout_farm.farm.contexts import contexts
from rollout_farm.farm.executor import Listener
from rollout_farm.farm.messages import Assignment
from rollout_farm.farm.models import child_replica
from rollout_farm.farm.proxy_host import Engines, ProxyHost, hosted_proxy
from rollout_farm.farm.replica_pool import Launcher
from rollout_farm.farm.report.logs import Log, replica_log, secrets_of
from rollout_farm.farm.run_context import RunContext
from rollout_farm.farm.scheduler.dispatch import Dispatcher
from rollout_farm.farm.scheduler.placement import Actor
from rollout_farm.farm.worker import Worker
from rollout_farm.proxy.answerers import http_session
from rollout_farm.runtimes.base import Owner
from rollout_farm.store.manifest import shard_metadata
from rollout_farm.store.samples import write_shard
from rollout_farm.store.signals import Signals
from rollout_farm.store.spool import Batching
from rollout_farm.store.steps import StepPlan

_REPORT_SECONDS = 2


class InProcess:
    """The worker and the proxy start when the first job needs them, so a command that only writes steps has neither."""

    replica_key = None

    def __init__(
        self,
        config: Config,
        run_context: RunContext,
        manifest: Mapping[str, Any],
        models: Mapping[str, Model] | None = None,
        batching: Batching | None = None,
    ) -> None:
        self.models = config.engines if models is None else models
        self._config, self._run_context, self._manifest, self._batching = config, run_context, manifest, batching
        self._engines: Engines = {}
        self._engines_known = asyncio.Event()
        self._host: ProxyHost | None = None
        self._worker: Worker | None = None
        self._serving: asyncio.Task[None] | None = None

    async def start(self, dispatcher: Dispatcher, listener: Listener) -> None:
        self._dispatcher, self._listener = dispatcher, listener

    def launcher(self, role: str) -> Launcher:
        output, values = self._run_context.output, self._run_context.source.values

        def log(index: int) -> Log:
            return replica_log(output, role, f"child{index}", secrets_of(self._config, values))

        return partial(child_replica, self.models[role], self._listener.say, output=output, log=log)

    def set_engines(self, engines: Engines) -> None:
        self._engines = engines
        self._engines_known.set()
        if self._host:
            self._host.update(engines)

    async def engines_heard(self) -> None:
        pass

    def send(self, worker: Actor, assignment: Assignment) -> None:
        assert self._worker is not None
        self._worker.submit(assignment)

    def release(self, proxy: Actor, attempt_id: str) -> None:
        assert self._host is not None
        self._host.release([attempt_id])

    def resize(self, now: float) -> None:
        if self._dispatcher.queues and not self._serving:
            self._serving = asyncio.create_task(self._serve())

    def expect_steps(self, expected: bool) -> None:
        pass

    def expect_sandboxes(self, values: dict[str, Any], tasksets: set[str]) -> None:
        pass

    def set_manifest(self, manifest: Mapping[str, Any]) -> None:
        self._manifest = manifest

    async def write_shard(self, plan: StepPlan, rank: int) -> None:
        metadata, signals = shard_metadata(self._manifest), Signals(**self._manifest["config"].get("signals", {}))
        await asyncio.to_thread(write_shard, self._run_context.output, plan, rank, metadata, signals)

    async def halt(self) -> None:
        if self._worker:
            await self._worker.halt()
        elif self._serving:
            self._serving.cancel()
        await self.close()

    async def close(self) -> None:
        if self._serving:
            await asyncio.wait([self._serving])

    async def _serve(self) -> None:
        try:
            async with self._open() as (worker, host):
                self._worker = worker
                self._dispatcher.placement.add_unlimited(host.address, time.monotonic())
                self._listener.wake()
                while not (report := await worker.report(_REPORT_SECONDS)).last:
                    self._listener.hear(report)
                self._listener.hear(report)
                await worker.close()
        except Exception as error:
            self._listener.fail(error)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[Worker, ProxyHost]]:
        config, folder, output = self._config, self._run_context.folder, self._run_context.output
        trains, logs_turns = self._run_context.trains, self._run_context.logs_turns
        await self._engines_known.wait()
        async with (
            http_session() as http,
            hosted_proxy(
                config, folder, output, self._engines, "127.0.0.1", self._batching, trains, logs_turns
            ) as self._host,
            contexts(config, folder, Owner(self._run_context.run_id, "worker-0"), http) as made,
        ):
            self._host.update(self._engines)
            yield Worker(made, output, self._batching), self._host
