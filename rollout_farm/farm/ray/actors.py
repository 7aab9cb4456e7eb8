"""What runs on the nodes. Each actor is a thin shell round a plain class, and imports only what it needs."""

import asyncio
import importlib
import os
import socket
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

from rollout_farm.errors import ConfigError, Failure, FarmError, RunError, describe
from rollout_farm.farm.ray.connect import this_host, this_node
from rollout_farm.farm.run_context import RunContext

if TYPE_CHECKING:
    from rollout_farm.engines.base import Stage
    from rollout_farm.engines.weights import Weights
    from rollout_farm.farm.messages import Assignment, Report
    from rollout_farm.farm.proxy_host import Engines
    from rollout_farm.proxy.control import Address
    from rollout_farm.runtimes.base import Runtime
    from rollout_farm.store.steps import StepPlan

_PROBE_PAUSES = (1, 2)
_FLUSH_SECONDS = 3


class Unfit(ConfigError):
    """This node cannot make sandboxes or install an agent, though another might."""


class _Actor:
    def __init__(self) -> None:
        self._stack = AsyncExitStack()

    async def node(self) -> str:
        return this_node()

    async def close(self) -> None:
        await self._stack.aclose()


class SandboxActor(_Actor):
    async def start(self, run_context: RunContext, name: str, sandboxed: set[str], probe: dict[str, bytes]) -> None:
        from rollout_farm.farm.contexts import contexts
        from rollout_farm.farm.worker import Worker
        from rollout_farm.proxy.answerers import http_session
        from rollout_farm.runtimes.base import Owner

        config = await asyncio.to_thread(run_context.config)
        await asyncio.to_thread(run_context.check_shared, this_host())
        for runtime in config.runtimes_of(sandboxed):
            await _probe(runtime)
            await runtime.reap(run_context.run_id)
        http = await self._stack.enter_async_context(http_session())
        installing = contexts(config, run_context.folder, Owner(run_context.run_id, name), http)
        try:
            made = await self._stack.enter_async_context(installing)
        except (ConfigError, Failure, OSError) as error:
            raise Unfit(describe(error)) from None
        self._worker = Worker(made, run_context.output)
        self._stack.push_async_callback(self._worker.close)
        await self._worker.probe(probe)

    async def submit(self, assignment: "Assignment", node_addresses: frozenset[str]) -> None:
        self._worker.deny(node_addresses)
        self._worker.submit(assignment)

    async def report(self, seconds: float) -> "Report":
        return await self._worker.report(seconds)

    async def halt(self) -> None:
        await self._worker.halt()


async def _probe(runtime: "Runtime") -> None:
    """On a node that has just started, Docker may be a moment behind Ray."""
    for pause in _PROBE_PAUSES:
        with suppress(ConfigError):
            return await runtime.probe()
        await asyncio.sleep(pause)
    try:
        await runtime.probe()
    except ConfigError as error:
        raise Unfit(str(error)) from None


class ProxyActor(_Actor):
    _engines_number = 0

    async def warm_up(self) -> None:
        """While it waits for a replica."""
        for name in ("rollout_farm.farm.proxy_host", "rollout_farm.tokens.load"):
            importlib.import_module(name)

    async def start(self, run_context: RunContext, engines: "Engines") -> "Address":
        from rollout_farm.farm.proxy_host import hosted_proxy
        from rollout_farm.process.memory import free_large_buffers_at_once
        from rollout_farm.store.spool import Batching

        config = await asyncio.to_thread(run_context.config)
        if config.model and config.model.routed_experts:
            free_large_buffers_at_once()
        self._run_id = run_context.run_id
        batching = Batching(unwritten_bytes=int(config.workers.max_unwritten_mb * 2**20))
        # Its rollouts are on this same node, so it need not listen beyond it.
        host = hosted_proxy(
            config,
            run_context.folder,
            run_context.output,
            engines,
            "127.0.0.1",
            batching,
            run_context.trains,
            run_context.logs_turns,
        )
        self._host = await self._stack.enter_async_context(host)
        return self._host.address

    async def update(self, number: int, engines: "Engines") -> None:
        """Ray may run an async actor's calls in any order, so the driver numbers its news."""
        if number > self._engines_number:
            self._engines_number = number
            self._host.update(engines)

    async def drop(self, worker: str) -> list[str]:
        """Gives the traces whose tasks' code the dead worker was in."""
        from rollout_farm.rollout.running_tasks import last_running
        from rollout_farm.runtimes.base import Owner

        self._host.proxy.drop(worker)
        if turns := self._host.proxy.turns:  # The driver is about to read them, but must hear from us in time.
            await asyncio.wait([asyncio.create_task(turns.flush())], timeout=_FLUSH_SECONDS)
        return last_running(Owner(self._run_id, worker))

    async def report(self, seconds: float, committed: list[str]) -> str | None:
        """A storage fault, if there has been one."""
        self._host.release(committed)
        await asyncio.sleep(seconds)
        return str(self._host.spool.error) if self._host.spool.error else None


class InferenceActor(_Actor):
    """It may outlive its driver. The next one makes the same calls, and finds the work done or under way."""

    def __init__(self) -> None:
        super().__init__()
        self._meeting: tuple[str, int] | None = None
        self._starting: asyncio.Task[str] | None = None
        self._watching: asyncio.Task[str] | None = None
        self._updating = asyncio.Lock()
        self._holds: list[Weights] | None = []
        """None after an update that failed."""

    async def rendezvous(self) -> tuple[str, int]:
        """Where the stages of a replica that spans nodes meet."""
        if self._meeting is None:
            with socket.socket() as listener:
                listener.bind((this_host(), 0))
                self._meeting = this_host(), listener.getsockname()[1]
        return self._meeting

    async def start(self, run_context: RunContext, role: str, api_key: str | None, stage: "Stage | None") -> str:
        if self._starting is None:
            self._output = run_context.output
            self._starting = asyncio.create_task(self._start(run_context, role, api_key, stage))
        self._output.anchor = run_context.output.anchor  # Its log goes on under the new driver's lease.
        url = await self._starting
        if self._watching and self._watching.done():
            raise RunError(self._watching.result())
        return url

    async def _start(self, run_context: RunContext, role: str, api_key: str | None, stage: "Stage | None") -> str:
        from rollout_farm.engines.replica import Replica
        from rollout_farm.farm.node_weights import NodeWeights
        from rollout_farm.farm.report.logs import replica_log, secrets_of

        config = await asyncio.to_thread(run_context.config)
        model = config.engine(role)
        model.plugin.check_installed()
        # Ray sets this to 1 for an actor that reserves no CPU, which would leave a model on one core.
        os.environ.pop("OMP_NUM_THREADS", None)
        hidden = secrets_of(config, run_context.source.values)
        log = self._stack.enter_context(replica_log(run_context.output, role, this_host(), hidden))
        self._weights = await self._stack.enter_async_context(NodeWeights(model, run_context.output))
        self._replica = await self._stack.enter_async_context(Replica(model, this_host(), api_key, stage, log.write))
        await self._replica.ready()
        return self._replica.url

    async def last_line(self) -> str:
        return await self._replica.last_line() if hasattr(self, "_replica") else ""

    async def fetch(self, weights: "Weights") -> "Weights":
        return await self._weights.fetch(weights)

    async def holds(self) -> list["Weights"]:
        """The last full weights that it has loaded, and the last adapter if it came after them."""
        async with self._updating:
            if self._holds is None:
                raise RunError("an update of its weights failed, so what it holds is not known")
            return self._holds

    async def update(self, weights: "Weights") -> list[str]:
        async with self._updating:
            before, self._holds = self._holds, None
            warnings = await self._replica.update(weights)
            if before is not None:
                self._holds = [*(each for each in before if each.kind != "lora" and weights.kind == "lora"), weights]
            return warnings

    async def watch(self) -> str:
        self._watching = self._watching or asyncio.create_task(self._replica.watch())
        return await self._watching


class WriterActor:
    def __init__(self, run_context: RunContext) -> None:
        import pyarrow as pa

        from rollout_farm.store.samples import write_shard
        from rollout_farm.store.signals import Signals

        pa.array([0])  # Its first array makes pyarrow import pandas, if that is installed.
        self._write_shard, self._output = write_shard, run_context.output
        self._signals = Signals(**run_context.source.values.get("signals", {}))

    def write(self, plan: "StepPlan", rank: int, metadata: Mapping[str, str]) -> None:
        self._write_shard(self._output, plan, rank, metadata, self._signals)


def check_node(run_context: RunContext, sandboxed: set[str]) -> None:
    run_context.check_shared(this_host())
    if sandboxed:
        # A driver that was killed leaves sandboxes on nodes that this command may never use.
        with suppress(FarmError):
            reap(run_context, sandboxed)


def reap(run_context: RunContext, sandboxed: set[str]) -> None:
    for runtime in run_context.config().runtimes_of(sandboxed):
        asyncio.run(runtime.reap(run_context.run_id))
