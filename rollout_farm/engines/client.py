"""The one client of vLLM's token route, which every engine that yields tokens serves."""

import asyncio
import itertools
import json
import random
import time
from array import array
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

import aiohttp
import msgspec

from rollout_farm.engines import wire
from rollout_farm.engines.generation import Generation, GenerationBuilder, prompt_logprobs
from rollout_farm.engines.grammars import Grammar
from rollout_farm.engines.inspection import takes_seeds
from rollout_farm.engines.retrying import OUTAGE_STATUSES, Outage, Tries, Unavailable, backoff
from rollout_farm.engines.routing import Route, Router
from rollout_farm.engines.settings import Model
from rollout_farm.engines.throttle import HOLD_SECONDS, Throttle
from rollout_farm.engines.truncation import Truncation
from rollout_farm.engines.vllm.middleware.rollout_farm_middleware import ADAPTER_HEADER
from rollout_farm.engines.weights import Policy
from rollout_farm.errors import ApiError, Failure, describe
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.trace import TokenIds

_PAUSE_POLL = 0.2
_UNLIMITED = 1 << 24
"""As `max_tokens`: the engine stops at the end of its context."""
_OVERFLOW_PHRASES = ("maximum model length", "maximum context length")
"""vLLM has no error code for an overflow."""
_CONNECT_ONLY = aiohttp.ClientTimeout(total=None, sock_connect=10)
_RANK_HEADER = "X-data-parallel-rank"
_RESPONSE = msgspec.json.Decoder(wire.Response)


class _ReplicaFault(Exception):
    """The replica failed this call, and another might not."""

    def __init__(self, problem: str, status: int | None = 200) -> None:
        super().__init__(problem)
        self.status = status
        """The HTTP status, or None if the replica did not answer."""


class _Paused(Exception):
    """The replica is paused, as it is while it loads new weights."""


class _Busy(Exception):
    """vLLM's admission control turned the call away."""


@dataclass(slots=True)
class _CallState:
    """What lasts over all the tries of one call."""

    route: Route
    encoder: wire.RequestEncoder
    tries: Tries
    awaiting: str = "a replica"


@dataclass(frozen=True, slots=True)
class _CachePlace:
    """Where in a replica a rollout's context is cached. It is settled by the rollout's first call."""

    version: int
    number: int
    """It chooses among the engines of a data-parallel replica, which each have a cache of their own."""


class TokenEngine:
    """`http` should have no limit on connections: each call holds one until it is answered."""

    def __init__(self, model: Model, api_key: str | None, http: aiohttp.ClientSession) -> None:
        self._model = model
        self._http, self._api_key = http, api_key
        self._headers = {"Content-Type": "application/json", **wire.authorization(api_key)}
        self._router = Router()
        self._policy = Policy()
        self._other_policies: dict[str, Policy] = {}
        self._engine_counts: dict[str, int] = {}
        self._places: WeakKeyDictionary[Route, _CachePlace] = WeakKeyDictionary()
        self._numbers = itertools.count(random.randrange(1 << 16))
        self._empties_cache = model.plugin.empties_cache
        self._outage, self._throttle = Outage(), Throttle()
        self._has_replicas = asyncio.Event()
        self._takes_seeds, self.takes_grammars = model.plugin.takes_seeds, model.plugin.takes_schemas
        self._in_flight: dict[str, set[asyncio.Timeout]] = {}
        self.truncation = Truncation(self._ask, model.returns_masks)

    def set_replicas(self, urls: Sequence[str], engine_counts: Mapping[str, int] | None = None) -> None:
        """Calls in flight on a replica that is left out are sent again. While there is none, calls wait."""
        self._router.set_replicas([wire.root_url(url) for url in urls])
        self._engine_counts = {wire.root_url(url): count for url, count in (engine_counts or {}).items()}
        for url in self._in_flight.keys() - self._router.replicas:
            for interrupt in self._in_flight.pop(url):
                interrupt.reschedule(0)
        if urls:
            self._has_replicas.set()
        else:
            self._has_replicas.clear()

    def set_policy(self, policy: Policy, others: Mapping[str, Policy] | None = None) -> None:
        """`others` are those of single replicas, by URL."""
        self._policy = policy
        self._other_policies = {wire.root_url(url): each for url, each in (others or {}).items()}

    def held_up_since(self, moment: float) -> bool:
        """Whether an outage or a rate limit has delayed calls since then, by the monotonic clock."""
        return self._outage.last_seen >= moment or self._throttle.holding

    async def takes_seeds(self) -> bool:
        """Whether a request may carry a seed. It is false, to be safe, until some replica has said so."""
        for url in list(self._router.replicas) if self._takes_seeds is None else ():
            with suppress(aiohttp.ClientError, OSError):
                self._takes_seeds = await asyncio.wait_for(takes_seeds(url, self._api_key, self._http), 30)
                break
        return bool(self._takes_seeds)

    def require_grammars(self) -> None:
        if not self.takes_grammars:
            problem = f"the {self._model.engine!r} engine cannot hold a reply to a JSON schema"
            raise ApiError("invalid", problem, "response_format")

    async def generate(
        self,
        prompt: TokenIds,
        sampling: SamplingParams,
        route: Route,
        *,
        stop_ids: Collection[int],
        stop: Sequence[str] = (),
        images: Sequence[str] = (),
        grammar: Grammar | None = None,
        experts_from: int | None = None,
        encoder: wire.RequestEncoder | None = None,
        trains: bool = False,
    ) -> Generation:
        """`prompt` holds one placeholder for each image. `experts_from` counts positions with images expanded.

        A rollout that gives the same `encoder` with each call has its history encoded only once.
        With `trains`, `sampling` must come from `truncation.fit`, and a truncated reply has its kept ids or a defect.
        """
        if grammar is not None:
            self.require_grammars()
        budget = min(sampling.max_tokens or _UNLIMITED, self._tokens_left_after(prompt))
        parts = _image_parts(images)
        needs_kept_ids = trains and sampling.truncates
        builder = GenerationBuilder(experts_from, needs_kept_ids)

        def remainder() -> wire.Request:
            done = builder.generation.ids
            params = wire.Params(
                max_tokens=budget - len(done),
                temperature=1.0 if sampling.temperature is None else sampling.temperature,
                top_p=sampling.top_p or 1.0,
                top_k=sampling.top_k or 0,
                # The same seed again would repeat the random numbers of the part already sampled.
                seed=None if sampling.seed is None else (sampling.seed + len(done)) % 2**63,
                stop=[text for text in stop if text],
                stop_token_ids=sorted(stop_ids),
                logprobs=self.truncation.listed(sampling) if needs_kept_ids else 0,
                structured_outputs=grammar,
                routed_experts_prompt_start=len(prompt) if builder.experts_from is None else builder.experts_from,
            )
            return _request(prompt + done if done else prompt, params, parts)

        async with self._with_timeout(route, encoder) as call:
            while len(builder.generation.ids) < budget:
                try:
                    request, response, policy = await self._send(call, remainder)
                except ApiError as error:
                    if error.kind == "overflow" and builder.generation.ids:
                        break
                    raise
                choice = response.choices[0]
                if choice.finish_reason != "abort":
                    builder.add(request, response, policy)
                    return builder.generation
                # A grammar cannot be entered in the middle, so what is under one starts again.
                if choice.token_ids and grammar is None:
                    builder.add(request, response, policy)
                else:
                    await asyncio.sleep(_PAUSE_POLL)
        builder.generation.finish = "length"
        return builder.generation

    async def score(self, ids: TokenIds, route: Route, *, images: Sequence[str] = ()) -> "array[float]":
        """The logprob of each token given those before it, at temperature 1, with images expanded. The first is 0."""
        self._tokens_left_after(ids)
        parts = _image_parts(images)
        params = wire.Params(max_tokens=1, prompt_logprobs=0, routed_experts_prompt_start=len(ids))
        question = _request(ids, params, parts)
        try:
            return prompt_logprobs(question, await self._ask(question, route))
        except ValueError as defect:
            raise Failure("engine", str(defect)) from None

    async def _ask(self, request: wire.Request, route: Route | None = None) -> wire.Response:
        """Sends it again for as long as the engine aborts it."""
        async with self._with_timeout(route or Route("")) as call:
            while True:
                _, response, _ = await self._send(call, lambda: request)
                if response.choices[0].finish_reason != "abort":
                    return response
                await asyncio.sleep(_PAUSE_POLL)

    def _tokens_left_after(self, prompt: TokenIds) -> int:
        window = self._model.context_window or _UNLIMITED
        if len(prompt) >= window:
            raise ApiError("overflow", f"the prompt has {len(prompt)} tokens, and the context window is {window}")
        return window - len(prompt)

    @asynccontextmanager
    async def _with_timeout(
        self, route: Route, encoder: wire.RequestEncoder | None = None
    ) -> AsyncIterator[_CallState]:
        call = _CallState(route, encoder or wire.RequestEncoder(), Tries(self._model.retries, self._outage))
        try:
            async with asyncio.timeout(self._model.timeout):
                yield call
        except TimeoutError:
            problem = f"gave up after {self._model.timeout:g} s (model.timeout), awaiting {call.awaiting}"
            raise Unavailable("engine", problem) from None

    async def _send(
        self, call: _CallState, build: Callable[[], wire.Request]
    ) -> tuple[wire.Request, wire.Response, Policy]:
        while True:
            async with self._throttle.slot() as ticket:
                while not self._router.replicas:
                    call.awaiting = "a replica, as none is running"
                    try:
                        await self._has_replicas.wait()
                    finally:
                        self._outage.last_seen = time.monotonic()
                request, url = build(), self._router.begin(call.route, time.monotonic())
                policy = self._other_policies.get(url, self._policy)
                headers = self._address(request, call.route, url, policy)
                call.awaiting, wait = f"a reply from {url}", 0.0
                try:
                    async with self._until_removed(url):
                        response = await self._post(url, call.encoder.encode(request), headers)
                except TimeoutError:
                    pass  # The replica was removed.
                except _Paused:
                    call.awaiting, wait = f"the end of a pause at {url}", _PAUSE_POLL
                except _Busy:
                    call.awaiting, wait = f"room in the queue at {url}", backoff(2)
                    self._router.fail(call.route, url, time.monotonic())
                except _ReplicaFault as fault:
                    wait = self._wait_after(fault, call, url)
                    if fault.status == 429:
                        self._throttle.slow_down(ticket)
                else:
                    self._outage.end()
                    self._throttle.speed_up()
                    return request, response, policy
                await asyncio.sleep(min(wait, HOLD_SECONDS))
            await asyncio.sleep(max(wait - HOLD_SECONDS, 0))

    def _address(self, request: wire.Request, route: Route, url: str, policy: Policy) -> dict[str, str]:
        """Names the weights and the cache that the request is for, and gives its headers."""
        if (place := self._places.get(route)) is None:
            place = self._places[route] = _CachePlace(policy.version, next(self._numbers))
        request.model = policy.adapter or self._model.name
        # A reply that was under way at a switch has read its context again, and a new salt would waste that.
        keeps_salt = self._empties_cache and not policy.adapter
        request.cache_salt = f"policy-{place.version if keeps_salt else policy.version}"
        headers = self._headers | {ADAPTER_HEADER: policy.adapter} if policy.adapter else self._headers
        return headers | {_RANK_HEADER: str(place.number % n)} if (n := self._engine_counts.get(url)) else headers

    def _wait_after(self, fault: _ReplicaFault, call: _CallState, url: str) -> float:
        self._router.fail(call.route, url, time.monotonic())
        outage = fault.status in (None, *OUTAGE_STATUSES)
        if (wait := call.tries.failed(outage=outage)) is None:
            kind = Unavailable if outage else Failure
            raise kind("engine", f"{url} {fault} (try {call.tries.count} of {call.tries.count})") from None
        call.awaiting = f"another try, as {url} {fault}"
        return 0 if self._router.trusted(time.monotonic()) else wait

    @asynccontextmanager
    async def _until_removed(self, url: str) -> AsyncIterator[None]:
        calls = self._in_flight.setdefault(url, set())
        async with asyncio.timeout(None) as interrupt:
            calls.add(interrupt)
            try:
                yield
            finally:
                calls.discard(interrupt)
                self._router.end(url)

    async def _post(self, url: str, data: bytes, headers: dict[str, str]) -> wire.Response:
        try:
            try:
                status, body = await self._exchange(url, data, headers)
            except (aiohttp.ServerDisconnectedError, ConnectionResetError):
                # The server may have closed an idle connection just as we took it up, which is no fault.
                status, body = await self._exchange(url, data, headers)
        except (aiohttp.ClientError, OSError) as error:
            raise _ReplicaFault(f"did not answer: {describe(error)}", None) from None
        if status == 200:
            return _parse(body)
        message = wire.error_message(body)
        if status == 413:
            raise ApiError("too_large", message)
        if status in (400, 422):
            raise ApiError("overflow" if any(each in message for each in _OVERFLOW_PHRASES) else "invalid", message)
        if status == 503 and "pause" in message.lower():
            raise _Paused
        if status == 503 and "try again later or on a different instance" in message:
            raise _Busy
        raise _ReplicaFault(f"answered {status}: {message}", status)

    async def _exchange(self, url: str, data: bytes, headers: dict[str, str]) -> tuple[int, bytes]:
        async with self._http.post(
            url + wire.GENERATE, data=data, headers=headers, timeout=_CONNECT_ONLY, allow_redirects=False
        ) as response:
            return response.status, await response.read()


def _request(ids: TokenIds, params: wire.Params, parts: list[wire.ImagePart]) -> wire.Request:
    # Only a `RequestEncoder` encodes it. A list of the ids would cost more than all the rest of a long rollout's turn.
    return wire.Request(cast("list[int]", ids), params, content_parts=parts, return_token_ids=bool(parts))


def _image_parts(images: Sequence[str]) -> list[wire.ImagePart]:
    # The engine would fetch any other URL from inside the cluster, on behalf of a sandbox.
    if not all(url.startswith("data:") for url in images):
        raise ApiError("invalid", "an image must be a data: URL; this engine does not fetch images")
    return [wire.ImagePart(url) for url in images]


def _parse(body: bytes) -> wire.Response:
    try:
        try:
            response = _RESPONSE.decode(body)
        except msgspec.DecodeError:
            response = msgspec.convert(json.loads(body), wire.Response)  # Python's JSON admits NaN.
    except (ValueError, RecursionError) as error:
        raise _ReplicaFault(f"sent a reply that cannot be read: {error}") from None
    if (reason := response.choices[0].finish_reason) not in ("stop", "length", "abort"):
        raise _ReplicaFault(f"ended a reply with finish_reason {reason!r}")
    # Part of a reply would be scored as if the model had said no more. Only an aborted reply can be empty.
    returned, counted = len(response.choices[0].token_ids or ()), response.usage and response.usage.completion_tokens
    if counted and returned < counted:
        raise _ReplicaFault(f"returned {returned} token ids but counted {counted}")
    if not returned and reason != "abort":
        raise _ReplicaFault("returned no token ids")
    return response
