"""A proxy for the farm's rollouts: opens a trace for each, serves its agent, and stores it at the seal."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from rollout_farm.engines.routing import Route
from rollout_farm.engines.settings import Sampling
from rollout_farm.engines.wire import root_url
from rollout_farm.errors import ApiError, Failure, FarmError, Unexplained
from rollout_farm.process import rpc
from rollout_farm.proxy.control import CODEC, Address, Open, Opened, Peek, Seal, Sealed, Sighting, Steer, Stored, Watch
from rollout_farm.proxy.controls import is_agents
from rollout_farm.proxy.gate import Gate
from rollout_farm.proxy.listening import listening
from rollout_farm.proxy.recording import Observer, Recording, Terms
from rollout_farm.proxy.rewriting import Rules
from rollout_farm.proxy.sampler import Sampler
from rollout_farm.proxy.server import agent_routes, same_key
from rollout_farm.proxy.turns import Answerer
from rollout_farm.store.spool import TraceSpool
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Stop, Trace

# An agent that crashes on hanging up after so many seconds has met its client's timeout.
_SHORTEST_CLIENT_TIMEOUT = 25


@dataclass(frozen=True, slots=True)
class _Slot:
    recording: Recording
    worker: str
    gate: Gate
    taught: bool


class Proxy:
    def __init__(
        self,
        terms: Terms,
        spool: TraceSpool,
        teacher: Sampler | None = None,
        others: Mapping[str, Answerer] | None = None,
        dialects: Mapping[str | None, str] | None = None,
    ) -> None:
        """`others` are the `[models]` that answer calls, by name. `dialects` says what each model speaks best."""
        self._dialects = dialects or {}
        self._terms, self._spool, self._teacher, self._others = terms, spool, teacher, others or {}
        self._slots: dict[str, _Slot] = {}
        self.observer: Observer | None = None
        """Given to each trace that it opens."""
        if teacher and isinstance(terms.answerer, Sampler):
            terms.answerer.fit_to(teacher)

    @asynccontextmanager
    async def serving(self, host: str = "127.0.0.1") -> AsyncIterator[Address]:
        secret = secrets.token_urlsafe(24)
        methods: dict[str, tuple[type, Callable[[Any], Awaitable[object]]]] = {
            "open": (Open, self._open),
            "watch": (Watch, self._watch),
            "peek": (Peek, self._peek),
            "steer": (Steer, self._steer),
            "seal": (Seal, self._seal),
            "stored": (Stored, self._stored),
        }

        async def answer(method: str, body: bytes) -> object:
            request, handler = methods[method]
            return await handler(msgspec.msgpack.decode(body, type=request))

        async with (
            listening(agent_routes(self._find, self._terms.settings), host) as agents,
            rpc.listen(host, secret, CODEC, answer) as port,
        ):
            yield Address(agents, (host, port), secret)

    def drop(self, worker: str) -> None:
        """Forget the open traces of a worker that has died. Their keys stop working."""
        for trace_id in [trace_id for trace_id, slot in self._slots.items() if slot.worker == worker]:
            slot = self._slots.pop(trace_id)
            slot.recording.end("failed")
            slot.gate.decide(True)

    def _find(self, name: str, key: str) -> Recording:
        slot = self._slots.get(name)
        if slot is None or not same_key(key, slot.recording.key):
            raise ApiError("unauthorized", "this key does not belong to this rollout, or the rollout has ended")
        return slot.recording

    def _slot(self, trace_id: str) -> _Slot:
        if trace_id not in self._slots:
            raise FarmError(f"the trace {trace_id} is not open")
        return self._slots[trace_id]

    async def _open(self, order: Open) -> Opened:
        terms = self._terms_for(order)
        recording = Recording(order.identity, f"rf-{secrets.token_hex(20)}", terms, order.seed)
        slot = self._slots[order.identity.trace_id] = _Slot(recording, order.worker, Gate(), order.part == "trained")
        recording.gate = slot.gate.halts if order.gated else None
        recording.observer = self.observer
        max_tokens = terms.sampling.max_tokens if terms.sampling else None
        dialect = self._dialects.get(order.model, "chat")
        return Opened(recording.key, terms.answerer.name, terms.answerer.context_window, max_tokens, dialect)

    def _terms_for(self, order: Open) -> Terms:
        terms = replace(self._terms, shares_key=order.shares_key)
        if order.secrets:
            terms = replace(terms, secrets=Secrets(order.secrets))
        if order.model is not None:
            if order.model not in self._others:
                raise FarmError(f"models.{order.model} was not started, as no `model_names` or `Agent` names it")
            terms = replace(terms, answerer=self._others[order.model], sampling=None)
        if order.part == "consultation":
            terms = replace(
                terms, sampling=None, rules=Rules((), Path()), max_turns=None, max_tokens=None, consults=True
            )
        return terms if order.sampling is None else replace(terms, sampling=Sampling(**order.sampling))

    async def _peek(self, order: Peek) -> Trace:
        return self._slot(order.trace_id).recording.transcript()

    async def _steer(self, order: Steer) -> bool:
        self._slot(order.trace_id).recording.route.replica = root_url(order.replica)
        return True

    async def _watch(self, order: Watch) -> Sighting:
        slot = self._slot(order.trace_id)
        recording = slot.recording
        if order.halt is not None:
            slot.gate.decide(order.halt)
        events = [asyncio.create_task(event.wait()) for event in (recording.ended, slot.gate.reached)]
        try:
            await asyncio.wait(events, timeout=order.seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for event in events:
                event.cancel()
        at_gate = recording.transcript() if slot.gate.reached.is_set() else None
        return Sighting(recording.allowance.waited, recording.trace.stop, at_gate, recording.overflowed)

    async def _seal(self, order: Seal) -> Sealed:
        slot = self._slot(order.trace_id)
        del self._slots[order.trace_id]
        recording, refusal = slot.recording, slot.recording.refusal
        if cause := _cause_of_end(recording, order.stop):
            recording.fail(cause)
        recording.end("context_full" if recording.overflowed and order.stop in ("done", "crashed") else order.stop)
        slot.gate.decide(True)
        if order.conversation:
            recording.add_conversation(order.conversation)
        failure = recording.failure
        if self._teacher and slot.taught and recording.trace.stop != "failed":
            try:
                await self._teacher.teach(recording.trace, Route(recording.identity.group_id))
            except (Failure, ApiError) as error:
                failure = Failure("engine", f"the teacher gave no logprobs: {error}", isinstance(error, Failure))
        return Sealed(
            trace=recording.transcript(),
            receipt=await self._spool.add(recording.identity, recording.trace),
            waited=recording.allowance.waited,
            failure=(failure.component, failure.message, failure.retry) if failure else None,
            refusal=refusal.message if refusal else None,
            unexplained=isinstance(failure, Unexplained),
        )

    async def _stored(self, order: Stored) -> bool:
        await self._spool.stored(order.file)
        return True


def _cause_of_end(recording: Recording, stop: Stop) -> Failure | None:
    """What of ours may have ended the agent. One that can call by hand could have staged it, and gains no null so."""
    shares_key, waited, refusal = recording.terms.shares_key, recording.gave_up_after, recording.refusal
    kind = Unexplained if shares_key else Failure
    if stop == "crashed" and recording.gave_up_in_outage:
        return Failure("engine", f"the agent crashed after waiting {waited:.0f} s for the end of an outage")
    if stop == "crashed" and waited > _SHORTEST_CLIENT_TIMEOUT:
        return kind("engine", f"the agent crashed after waiting {waited:.0f} s in vain for a reply")
    ended_there = stop == "crashed" or (stop == "done" and not shares_key)
    if refusal and ended_there and recording.trace.num_turns and not is_agents(refusal):
        return kind("engine", f"the agent's last call was refused: {refusal}", retry=False)
    return None
