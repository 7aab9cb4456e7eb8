"""The executor of every run: workers, proxies, replicas and shard writers as actors on a Ray cluster."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.executor import Listener
from rollout_farm.farm.lone_replica import LoneReplica
from rollout_farm.farm.messages import Assignment
from rollout_farm.farm.preflight import Survey
from rollout_farm.farm.proxy_host import Engines
from rollout_farm.farm.ray import actors
from rollout_farm.farm.ray import connect as cluster
from rollout_farm.farm.ray.connect import RayError, ray
from rollout_farm.farm.ray.job import this_job
from rollout_farm.farm.ray.replica_launcher import RayLauncher
from rollout_farm.farm.ray.worker_pool import WorkerPool
from rollout_farm.farm.ray.writer_pool import WriterPool
from rollout_farm.farm.replica_pool import Launcher
from rollout_farm.farm.run_context import RunContext
from rollout_farm.farm.scheduler.dispatch import Dispatcher
from rollout_farm.farm.scheduler.nodes import Node
from rollout_farm.farm.scheduler.placement import Actor
from rollout_farm.store.manifest import shard_metadata
from rollout_farm.store.steps import StepPlan

_NODE_CHECK_SECONDS = 180
_NODE_POLL_SECONDS = 5


class RayExecutor:
    def __init__(
        self,
        config: Config,
        run_context: RunContext,
        manifest: Mapping[str, Any],
        survey: Survey,
        lone: LoneReplica | None = None,
    ) -> None:
        self.models = config.engines
        self.replica_key = job.state.replica_key if (job := this_job()) else lone.api_key if lone else None
        self._config, self._run_context, self._survey = config, run_context, survey
        self._writers, self._metadata = WriterPool(run_context, self._nodes_for_writers), shard_metadata(manifest)
        self._launchers: dict[str, Launcher] = {lone.role: lone.launch} if lone else {}
        self._watching: asyncio.Task[None] | None = None
        self._shards_due = 0

    async def start(self, dispatcher: Dispatcher, listener: Listener) -> None:
        self._workers = WorkerPool(self._config, self._run_context, self._survey, dispatcher, listener)
        self._workers.see_nodes(nodes := await asyncio.to_thread(cluster.nodes))
        self._workers.sandbox_nodes.refuse_impossible(self._survey.sizes)
        gpus = 0
        for role, model in self.models.items():
            launcher = RayLauncher(model, role, self._run_context, self._config.workers.pending_timeout, listener.say)
            gpus += launcher.reserve(nodes, gpus)
            self._launchers.setdefault(role, launcher.launch)
        if not cluster.EMBEDDED:
            await asyncio.gather(*(self._check_node(node) for node in nodes if node.id))
        self._watching = asyncio.create_task(self._watch_nodes(listener))

    def launcher(self, role: str) -> Launcher:
        return self._launchers[role]

    def set_engines(self, engines: Engines) -> None:
        self._workers.set_engines(engines)

    async def engines_heard(self) -> None:
        await self._workers.engines_heard()

    def send(self, worker: Actor, assignment: Assignment) -> None:
        self._workers.send(worker, assignment)

    def release(self, proxy: Actor, attempt_id: str) -> None:
        self._workers.release(proxy, attempt_id)

    def resize(self, now: float) -> None:
        self._workers.resize(now)

    def expect_steps(self, expected: bool) -> None:
        self._writers.resize(expected)

    def expect_sandboxes(self, values: dict[str, Any], tasksets: set[str]) -> None:
        source = Source(values, self._run_context.source.folder)
        self._workers.expect_sandboxes(replace(self._run_context, source=source), tasksets)

    def set_manifest(self, manifest: Mapping[str, Any]) -> None:
        self._metadata = shard_metadata(manifest)

    async def write_shard(self, plan: StepPlan, rank: int) -> None:
        self._shards_due += 1
        try:
            await self._writers.write(plan, rank, self._metadata)
        finally:
            self._shards_due -= 1

    async def halt(self) -> None:
        await self._workers.halt()

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        await self._workers.close()
        self._writers.close()

    def _nodes_for_writers(self) -> list[str]:
        return self._workers.used_nodes or (self._workers.sandbox_nodes.suitable if self._shards_due else [])

    async def _check_node(self, node: Node) -> None:
        reaps = self._survey.sandboxed if node.id in self._workers.sandbox_nodes.suitable else set()
        call = ray.remote(actors.check_node).options(**cluster.on_node(str(node.id))).remote(self._run_context, reaps)
        try:
            await cluster.result(call, _NODE_CHECK_SECONDS)
        except (RayError, TimeoutError) as error:
            if any(alive.id == node.id for alive in await asyncio.to_thread(cluster.nodes)):
                raise ConfigError(
                    f"rollout_farm does not run on the node {node.address}: {cluster.brief(error)}"
                ) from None

    async def _watch_nodes(self, listener: Listener) -> None:
        try:
            while True:
                await asyncio.sleep(_NODE_POLL_SECONDS)
                self._workers.see_nodes(await asyncio.to_thread(cluster.nodes))
        except Exception as error:
            listener.fail(error)
