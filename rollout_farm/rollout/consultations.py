"""Model calls that a rollout makes for itself, as for a judge. Each consultation is a trace, never trained on."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import msgspec
import xxhash

from rollout_farm.errors import Failure
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.proxy.control import Keep, Open, Seal
from rollout_farm.runtimes.shielding import finish
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.outcome import Identity, Outcome
from rollout_farm.trace.trace import Stop, Trace


def another_agent(identity: Identity, seed: int, name: str) -> tuple[Identity, int]:
    """Who another agent of the same attempt is, and its seed."""
    another = msgspec.structs.replace(identity, trace_id=uuid.uuid4().hex, agent=name)
    return another, xxhash.xxh3_64_intdigest(name.encode(errors="replace"), seed) >> 1


@dataclass(slots=True)
class Consultations:
    identity: Identity
    seed: int
    proxy: ProxyClient
    worker: str
    outcomes: list[Outcome] = field(default_factory=list)
    _opened: int = 0

    @asynccontextmanager
    async def open(self, name: str, model: str | None = None) -> AsyncIterator[ModelAccess]:
        self._opened += 1
        identity, seed = another_agent(self.identity, self.seed + self._opened, name)
        started = time.monotonic()
        opened = await self.proxy.open(Open(identity, seed, self.worker, model=model, part="consultation"))
        stop: Stop = "failed"
        try:
            yield self.proxy.access(identity.trace_id, opened)
            stop = "done"
        finally:
            # The proxy knows the cause better than the client that it refused.
            if (failure := await finish(self._close(identity, stop, started))) and not is_cancelled():
                raise failure

    async def _close(self, identity: Identity, stop: Stop, started: float) -> Failure | None:
        sealed = await self.proxy.seal(Seal(identity.trace_id, stop))
        timing = {"total": time.monotonic() - started, "engine": sealed.waited}
        outcome = Outcome(identity, "unscored", stop=sealed.trace.stop, timing=timing, receipt=sealed.receipt)
        self.outcomes.append(msgspec.structs.replace(outcome, trainable=False, lead=False))
        return sealed.error

    async def keep(self, name: str, trace: Trace) -> None:
        """Store calls that did not pass through the proxy."""
        identity, _ = another_agent(self.identity, self.seed, name)
        receipt = await self.proxy.keep(Keep(identity, msgspec.structs.replace(trace, id=identity.trace_id)))
        timing = {"total": sum(call.seconds for call in trace.calls)}
        outcome = Outcome(identity, "unscored", stop=trace.stop, timing=timing, receipt=receipt)
        self.outcomes.append(msgspec.structs.replace(outcome, trainable=False, lead=False))


def is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
