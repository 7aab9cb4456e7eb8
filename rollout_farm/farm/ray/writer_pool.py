"""The actors that write shards. They are kept, as starting a process costs far more than a typical shard.

A writer sits beside a sandbox actor: that node is known to see the output, and is held in any case.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollout_farm.errors import RunError
from rollout_farm.farm.ray.actors import WriterActor
from rollout_farm.farm.ray.connect import RayError, brief, on_node, ray, result
from rollout_farm.farm.run_context import RunContext
from rollout_farm.store.steps import StepPlan

_TRIES = 10
_SHARD_SECONDS = 3600
_QUEUE_SECONDS = 5
"""A shard that has waited this long for a writer gets another started, up to one for each rank."""


@dataclass(eq=False, slots=True)
class _Writer:
    handle: Any
    node: str | None
    busy: bool = False
    has_written: bool = False


class WriterPool:
    def __init__(self, run_context: RunContext, nodes: Callable[[], Sequence[str]]) -> None:
        """`nodes` gives the nodes that a writer may be on, best first."""
        self._run_context, self._nodes = run_context, nodes
        self._writers: list[_Writer] = []
        self._freed = asyncio.Condition()

    def resize(self, expects_steps: bool) -> None:
        """Have a writer warm before the first step, and hold no node that the sandboxes have left."""
        nodes = self._nodes()
        for writer in [each for each in self._writers if not each.busy and each.node not in nodes]:
            if nodes or not expects_steps:
                self._end(writer)
        if expects_steps and nodes and not self._writers:
            self._start()

    async def write(self, plan: StepPlan, rank: int, metadata: Mapping[str, str]) -> None:
        for tries_left in reversed(range(_TRIES)):
            writer = await self._take(plan.ranks)
            try:
                await result(writer.handle.write.remote(plan, rank, metadata), _SHARD_SECONDS)
                writer.has_written = True
                return
            except (RayError, TimeoutError) as error:
                self._end(writer)
                if not tries_left:
                    raise RunError(f"step {plan.step}, rank {rank} cannot be written: {brief(error)}") from None
            finally:
                writer.busy = False
                async with self._freed:
                    self._freed.notify_all()
            await asyncio.sleep(1)

    def close(self) -> None:
        for writer in list(self._writers):
            self._end(writer)

    async def _take(self, most: int) -> _Writer:
        since = time.monotonic()
        async with self._freed:
            while not (writer := next((each for each in self._writers if not each.busy), None)):
                late = time.monotonic() - since >= _QUEUE_SECONDS and all(each.has_written for each in self._writers)
                if not self._writers or (late and len(self._writers) < most):
                    self._start()
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(_QUEUE_SECONDS):
                        await self._freed.wait()
        writer.busy = True
        return writer

    def _start(self) -> None:
        node = min(self._nodes(), key=lambda node: sum(each.node == node for each in self._writers), default=None)
        place = on_node(node) if node else {"num_cpus": 0}
        handle = ray.remote(WriterActor).options(**place).remote(self._run_context)
        self._writers.append(_Writer(handle, node))

    def _end(self, writer: _Writer) -> None:
        self._writers.remove(writer)
        ray.kill(writer.handle)
