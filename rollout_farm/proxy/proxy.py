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
from rollout_farm.proxy.control import (
    CODEC,
    Address,
    Keep,
    Open,
    Opened,
    Peek,
    Seal,
    Sealed,
    Sighting,
    Steer,
    Stored,
    Watch,
)
from rollout_farm.proxy.controls import is_agents
from rollout_farm.proxy.gate import Gate
from rollout_farm.proxy.listening import listening
from rollout_farm.proxy.recording import Observer, Recording, Terms
from rollout_farm.proxy.replay import Replay
from rollout_farm.proxy.rewriting import Rules
from rollout_farm.proxy.sampler import Sampler
from rollout_farm.proxy.server import agent_routes, same_key
from rollout_farm.proxy.turns import Answerer
from rollout_farm.store.spool import TraceSpool
from rollout_farm.store.turns import TurnLog
from rollout_farm.trace.outcome import Receipt
from rollout_farm.trace.prefix import Prefix
from rollout_farm.trace.secrets import Secrets
from rollout_farm.trace.trace import Stop, Trace

# An agent that crashes on hanging up after so many seconds has met its client's timeout.
_SHORTEST_CLIENT_TIMEOUT = 25


@dataclass(frozen=True, slots=True)
class _OpenTrace:
    recording: Recording
    worker: str
    gate: Gate
    gets_teacher: bool


class Proxy:
    def __init__(
        self,
        terms: Terms,
        spool: TraceSpool,
        teacher: Sampler | None = None,
        others: Mapping[str, Answerer] | None = None,
        dialects: Mapping[str | None, str] | None = None,
        turns: TurnLog | None = None,
    ) -> None:
        """`others` are the `[models]` that answer calls, by name. `dialects` says what each model speaks best."""
        self._dialects, self.turns = dialects or {}, turns
        self._terms, self._spool, self._teacher, self._others = terms, spool, teacher, others or {}
        self._open_traces: dict[str, _OpenTrace] = {}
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
            "keep": (Keep, self._keep),
            "stored": (Stored, self._stored),
        }

        async def answer(method: str, body: bytes) -> object:
            request, handler = methods[method]
            return await handler(msgspec.msgpack.decode(body, type=request))

        async with (
            listening(agent_routes(self._find, self._terms.settings), host) as agents,
            rpc.listen(host, secret, CODEC, answer) as port,
        ):
            yield Address(agents, (host, port), secret, self.turns.name if self.turns else "")

    def drop(self, worker: str) -> None:
        """Forget the open traces of a worker that has died. Their keys stop working."""
        for trace_id in [trace_id for trace_id, entry in self._open_traces.items() if entry.worker == worker]:
            entry = self._open_traces.pop(trace_id)
            entry.recording.end("failed")
            entry.gate.decide(True)
            if self.turns:
                self.turns.parking.close(trace_id, None)

    def _find(self, name: str, key: str) -> Recording:
        entry = self._open_traces.get(name)
        if entry is None or not same_key(key, entry.recording.key):
            raise ApiError("unauthorized", "this key does not belong to this rollout, or the rollout has ended")
        return entry.recording

    def _entry(self, trace_id: str) -> _OpenTrace:
        if trace_id not in self._open_traces:
            raise FarmError(f"the trace {trace_id} is not open")
        return self._open_traces[trace_id]

    async def _open(self, request: Open) -> Opened:
        terms = self._terms_for(request)
        replay = Replay(Prefix.unpack(request.prefix), request.pauses) if request.prefix else None
        if replay:  # Of the record, only the kept turns need their tokens.
            replay.prefix.trace.nodes = replay.prefix.trace.without_tokens().nodes
        recording = Recording(request.identity, f"rf-{secrets.token_hex(20)}", terms, request.seed, replay)
        entry = self._open_traces[request.identity.trace_id] = _OpenTrace(
            recording, request.worker, Gate(), request.part == "trained"
        )
        recording.gate = entry.gate.halts if request.gated else None
        recording.observer = self.observer
        if self.turns:
            for node in recording.trace.nodes:
                await self.turns.park(request.identity, node.tokens)
            if not recording.ended.is_set():  # Its worker may have died meanwhile.
                self.turns.follow(request.identity, recording.trace)
            recording.park, recording.write_ahead = self.turns.park, self.turns.write_ahead
        max_tokens = terms.sampling.max_tokens if terms.sampling else None
        dialect = self._dialects.get(request.model, "chat")
        window = (replay and replay.prefix.context_window) or terms.answerer.context_window
        return Opened(recording.key, recording.model, window, max_tokens, dialect)

    def _terms_for(self, request: Open) -> Terms:
        terms = replace(
            self._terms, trains=self._terms.trains and request.part == "trained", shares_key=request.shares_key
        )
        if request.secrets:
            terms = replace(terms, secrets=Secrets(request.secrets))
        if request.limits:
            terms = replace(terms, max_turns=request.limits[0], max_tokens=request.limits[1])
        if request.model is not None:
            if request.model not in self._others:
                raise FarmError(f"models.{request.model} was not started, as no `model_names` or `Agent` names it")
            terms = replace(terms, answerer=self._others[request.model], role=f"models.{request.model}", sampling=None)
        if request.part == "consultation":
            terms = replace(
                terms, sampling=None, rules=Rules((), Path()), max_turns=None, max_tokens=None, consults=True
            )
        return terms if request.sampling is None else replace(terms, sampling=Sampling(**request.sampling))

    async def _peek(self, request: Peek) -> Trace:
        return self._entry(request.trace_id).recording.transcript()

    async def _steer(self, request: Steer) -> bool:
        self._entry(request.trace_id).recording.route.replica = root_url(request.replica)
        return True

    async def _watch(self, request: Watch) -> Sighting:
        entry = self._entry(request.trace_id)
        recording = entry.recording
        if request.halt is not None:
            entry.gate.decide(request.halt)
        events = [asyncio.create_task(event.wait()) for event in (recording.ended, entry.gate.reached)]
        replay = recording.replay
        seconds = min(request.seconds, 0.5) if replay and replay.sets_clock() else request.seconds
        try:
            await asyncio.wait(events, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for event in events:
                event.cancel()
        at_gate = recording.transcript() if entry.gate.reached.is_set() else None
        waited = recording.allowance.waited + (replay.clock_credit if replay else 0)
        return Sighting(waited, recording.trace.stop, at_gate, recording.overflowed, replay.state if replay else None)

    async def _seal(self, request: Seal) -> Sealed:
        entry = self._entry(request.trace_id)
        del self._open_traces[request.trace_id]
        recording, refusal = entry.recording, entry.recording.refusal
        if (replay := recording.replay) and not replay.done and request.stop != "failed":
            unfinished = replay.failure(f"the agent ended ({request.stop}), where the record goes on")
            recording.end("failed")
            recording.failure = recording.failure or unfinished  # Even if a limit had ended the trace.
        if not request.wrecked and (cause := _cause_of_end(recording, request.stop)):
            recording.fail(cause)
        recording.end("context_full" if recording.overflowed and request.stop in ("done", "crashed") else request.stop)
        entry.gate.decide(True)
        if request.conversation:
            recording.add_conversation(request.conversation)
        failure = recording.failure
        if self._teacher and entry.gets_teacher and recording.trace.stop != "failed":
            try:
                await self._teacher.teach(recording.trace, Route(recording.identity.group_id))
            except (Failure, ApiError) as error:
                failure = Failure("engine", f"the teacher gave no logprobs: {error}", isinstance(error, Failure))
        transcript, receipt = recording.transcript(), await self._spool.add(recording.identity, recording.trace)
        if self.turns:
            self.turns.sealed(recording.identity, receipt)
        return Sealed(
            trace=transcript,
            receipt=receipt,
            waited=recording.allowance.waited,
            failure=(failure.component, failure.message, failure.retry) if failure else None,
            refusal=refusal.message if refusal else None,
            unexplained=isinstance(failure, Unexplained),
        )

    async def _keep(self, request: Keep) -> Receipt:
        return await self._spool.add(request.identity, request.trace)

    async def _stored(self, request: Stored) -> bool:
        await self._spool.stored(request.file)
        return True


def _cause_of_end(recording: Recording, stop: Stop) -> Failure | None:
    """The fault of ours that may have ended the agent. It is `Unexplained` if the agent could have staged it."""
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
