"""The `endpoint` engine's client: any hosted API, called in its own dialect, whichever one the harness spoke.

A refusal of the request itself raises ApiError. Anything else is a Failure of the engine or the account.
No message holds the key.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec
from msgspec.structs import replace

from rollout_farm.dialects.base import Reply, Request, StreamReader, Upstream
from rollout_farm.dialects.reading import Json, decode, take
from rollout_farm.dialects.sse import EventSplitter, Send
from rollout_farm.dialects.translation import PLAIN_ID
from rollout_farm.dialects.writing import new_id
from rollout_farm.engines.endpoint.estimate import estimate_tokens
from rollout_farm.engines.endpoint.provider_errors import ProviderErrors, is_refusal
from rollout_farm.engines.retrying import OUTAGE_STATUSES, Outage, Tries, retry_after, worth_retrying
from rollout_farm.engines.settings import Model
from rollout_farm.engines.throttle import HOLD_SECONDS, Throttle
from rollout_farm.errors import ApiError, ConfigError, counted, describe
from rollout_farm.plugins import load_plugin
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.messages import Message

T = TypeVar("T")

MAX_REPLY_BYTES = 256 << 20
_MOST_UNREAD = 256
_CONNECT_SECONDS = 30.0
_PROBE_SECONDS = 20.0
_NO_ROUTE = (404, 405, 501)


class ProviderReply(msgspec.Struct, frozen=True):
    id: str | None
    """The provider's id for the reply, if it spoke the harness's dialect."""
    reply: Reply
    body: bytes | None = None
    """The provider's own body, to pass on as it is, if it spoke the harness's dialect and did not stream."""


class RelayedStream:
    """After `pass_on`, `answer` is what to record, and `tail` what to send once it is recorded."""

    answer: ProviderReply
    tail: bytes

    def __init__(self, content: aiohttp.StreamReader, reader: StreamReader, errors: ProviderErrors) -> None:
        self._content, self._reader, self._errors = content, reader, errors
        self._splitter = EventSplitter()
        self._held: list[bytes] = []

    async def pass_on(self, send: Send) -> None:
        """Sends the bytes of the stream's events as they arrive, up to the first that ends the reply."""
        with self._errors.classified():
            try:
                # Each event wakes every coroutine of its task, so the events get a task with only one.
                unsent = await asyncio.create_task(self._pump(send))
            except (aiohttp.ClientError, TimeoutError):
                if not self._held:
                    raise
                unsent = None
            if unsent is None:
                reply_id, reply = self._reader.result()
        if unsent is not None:
            raise unsent
        self.answer, self.tail = ProviderReply(reply_id or None, reply), b"".join(self._held)

    async def _pump(self, send: Send) -> ApiError | None:
        """Gives the error of `send`, which is not the provider's.

        Reading an event costs several times more just after a wait. So plain deltas are sent at once, and read in bulk.
        """
        read, is_delta, size, between_events = self._content.readany, self._reader.is_delta, 0, True
        unread: list[bytes] = []
        while events := await read():
            if (size := size + len(events)) > MAX_REPLY_BYTES:
                raise _too_large()
            if between_events and is_delta(events) and events.find(b"\n\n") == len(events) - 2:
                unread.append(events)
                if len(unread) >= _MOST_UNREAD:
                    self._read(unread)
            else:
                self._read(unread)
                events = self._split_events(events)
                between_events = not self._held and self._splitter.is_empty
            try:
                if events and (sending := send(events)):
                    await sending
            except ApiError as error:
                return error
        self._read(unread)
        self._split_events(b"\n\n")  # Some servers close without the blank line after their last event.
        return None

    def _read(self, unread: list[bytes]) -> None:
        if unread:
            for event in self._splitter.feed(b"".join(unread)):
                if event.data:
                    self._reader.feed(event.name, event.data)
            unread.clear()

    def _split_events(self, chunk: bytes) -> bytes:
        early: list[bytes] = []
        reader, held = self._reader, self._held
        for event in self._splitter.feed(chunk):
            final = event.data and reader.feed(event.name, event.data)
            if not reader.unasked() if event.data else event.raw.strip():
                (held if final or held else early).append(event.raw)
        return b"".join(early)


class Endpoint:
    def __init__(self, model: Model, api_key: str | None, http: aiohttp.ClientSession) -> None:
        self._model = model
        self._api_key = api_key
        self._http = http
        self._upstream: Upstream = load_plugin("dialects", model.dialect, Path()).upstream()
        self._count_path = self._upstream.count_path
        url = model.base_url[0]
        self._url = url if re.search(r"/v\d[^/]*(/|$)", urlsplit(url).path) else f"{url}/{self._upstream.version}"
        self._errors = ProviderErrors(self._url, api_key, model.timeout)
        self._outage, self._throttle = Outage(), Throttle()

    def held_up_since(self, moment: float) -> bool:
        """Whether an outage or a rate limit has delayed calls since then, by the monotonic clock."""
        return self._outage.last_seen >= moment or self._throttle.holding

    async def probe(self) -> None:
        """Raises ConfigError if the API is not there, or refuses the key. Spends no tokens."""
        deadline = time.monotonic() + min(_PROBE_SECONDS, self._model.timeout)
        path = self._named(self._upstream.path)
        try:
            async with await self._send("/models", None, {}, deadline) as response:
                status = response.status
            if status != 200:
                # Not every API lists its models, or lets every key do so. A call with no prompt is refused for free.
                body = msgspec.json.encode({"model": self._model.name})
                async with await self._send(path, body, {}, deadline) as response:
                    status = response.status
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ConfigError(self._errors.clean(f"cannot reach {self._url}: {describe(error)}")) from None
        if status in (401, 403):
            advice = "refused the key that api_key_env names" if self._api_key else "needs a key: set api_key_env"
            raise ConfigError(f"{self._url} {advice} (HTTP {status})")
        if status in _NO_ROUTE or 300 <= status < 400:
            raise ConfigError(f"{self._url}{path} answers HTTP {status}: check the model's base_url, dialect and name")

    async def complete(
        self,
        request: Request,
        messages: Sequence[Message],
        sampling: SamplingParams,
        headers: Mapping[str, str],
        *,
        edited: bool,
    ) -> ProviderReply:
        """One whole reply. `edited` says that `messages` are not the request's own."""
        same = request.dialect == self._model.dialect

        def write() -> bytes:
            if same and not edited:
                return self._upstream.relay(replace(request, stream=False), self._model.name, sampling)
            return self._upstream.translate(request, messages, self._model.name, sampling)

        async def read(response: aiohttp.ClientResponse) -> tuple[bytes, str, Reply]:
            body = await _read_body(response)
            return body, *self._upstream.parse_reply(request, body)

        async with self._call(self._upstream.path, write, headers if same else {}, read) as (body, reply_id, reply):
            return (
                ProviderReply(reply_id or None, reply, body)
                if same
                else ProviderReply(None, _with_fresh_ids(reply, request.messages))
            )

    @asynccontextmanager
    async def stream(
        self, request: Request, sampling: SamplingParams, headers: Mapping[str, str]
    ) -> AsyncIterator[RelayedStream]:
        """For an unedited, streamed request in the provider's dialect. Retries end once the stream has begun."""

        def write() -> bytes:
            return self._upstream.relay(request, self._model.name, sampling)

        async def read(response: aiohttp.ClientResponse) -> RelayedStream:
            return RelayedStream(response.content, self._upstream.read_stream(request), self._errors)

        async with self._call(self._upstream.stream_path or self._upstream.path, write, headers, read) as relay:
            yield relay

    async def count_tokens(self, request: Request, headers: Mapping[str, str]) -> int:
        """The provider's count, or `estimate_tokens` if it gives none at the first try."""
        same = request.dialect == self._model.dialect

        def write() -> bytes:
            prompt = replace(request, stop=(), response_format=None)
            body = self._upstream.translate(prompt, request.messages, self._model.name, request.sampling)
            fields = decode(body, dict[str, msgspec.Raw])
            counted = {key: fields[key] for key in self._upstream.count_fields if key in fields}
            return msgspec.json.encode(self._upstream.count_request(counted, self._model.name))

        if self._count_path:
            deadline = time.monotonic() + min(_PROBE_SECONDS, self._model.timeout)
            with suppress(ApiError, aiohttp.ClientError, TimeoutError):
                async with await self._send(self._count_path, write(), headers if same else {}, deadline) as response:
                    if response.status == 200:
                        return take(decode(await _read_body(response), Json), self._upstream.count_key, int)
                    if response.status in _NO_ROUTE:
                        self._count_path = None
        return estimate_tokens(request.messages, request.tools)

    @asynccontextmanager
    async def _call(
        self,
        path: str,
        write: Callable[[], bytes],
        headers: Mapping[str, str],
        read: Callable[[aiohttp.ClientResponse], Awaitable[T]],
    ) -> AsyncIterator[T]:
        """Yields what `read` makes of the first good response, which stays open and keeps its slot meanwhile."""
        deadline, tries = time.monotonic() + self._model.timeout, Tries(self._model.retries, self._outage)
        async with AsyncExitStack() as held:
            with self._errors.classified():
                sent = self._with_effort(write())
                while True:
                    async with asyncio.timeout(deadline - time.monotonic()):
                        ticket = await held.enter_async_context(self._throttle.slot())
                    response = None
                    try:
                        response = await self._send(path, sent, headers, deadline)
                        await held.enter_async_context(response)
                        if response.status != 200:
                            raise self._upstream.parse_error(response.status, await _read_body(response))
                        result = await read(response)
                        break
                    except (ApiError, aiohttp.ClientError) as error:
                        if isinstance(error, ApiError) and is_refusal(error):
                            self._upstream.adapt(error)
                            if (adapted := self._with_effort(write())) == sent:
                                raise
                            sent, wait = adapted, 0.0
                        else:
                            wait = self._wait_after(error, response, tries, deadline)
                    if response and response.status == 429:
                        self._throttle.slow_down(ticket)
                    await asyncio.sleep(min(wait, HOLD_SECONDS))
                    await held.aclose()
                    await asyncio.sleep(max(wait - HOLD_SECONDS, 0))
            self._outage.end()
            self._throttle.speed_up()
            yield result

    def _with_effort(self, body: bytes) -> bytes:
        effort = self._model.reasoning_effort
        return _with_field(body, self._upstream.effort_field, effort) if effort else body

    def _wait_after(
        self, error: Exception, response: aiohttp.ClientResponse | None, tries: Tries, deadline: float
    ) -> float:
        """The seconds until the next try. Raises if there is to be none."""
        problem, outage, asked_wait = describe(error), response is None, None
        if response and isinstance(error, ApiError):
            status = response.status
            # The text of a 401 often quotes a part of the key.
            problem = f"HTTP {status}: {'the key was refused' if status == 401 else error.message}"
            if error.kind == "unauthorized":
                raise ApiError(error.kind, problem)
            if not worth_retrying(response):
                raise self._errors.failure(problem, retry=status >= 500)
            outage, asked_wait = status in OUTAGE_STATUSES, retry_after(response.headers)
        if (wait := tries.failed(outage=outage, asked_wait=asked_wait)) is None:
            raise self._errors.failure(
                f"gave up after {counted(tries.count, 'try', 'tries')}: {problem}", outage=outage
            )
        if time.monotonic() + wait >= deadline:
            raise self._errors.failure(
                f"waiting {wait:.1f} s to retry would pass model.timeout: {problem}", outage=True
            )
        return wait

    def _named(self, path: str) -> str:
        return path.replace("{model}", quote(self._model.name, safe="/:@"))

    async def _send(
        self, path: str, body: bytes | None, relayed: Mapping[str, str], deadline: float
    ) -> aiohttp.ClientResponse:
        return await self._http.request(
            "GET" if body is None else "POST",
            self._url + self._named(path),
            data=body,
            headers={"content-type": "application/json", **self._upstream.headers(self._api_key, relayed)},
            timeout=aiohttp.ClientTimeout(max(deadline - time.monotonic(), 0.001), sock_connect=_CONNECT_SECONDS),
            # A redirect would carry `x-api-key` to another host.
            allow_redirects=False,
        )


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    async for chunk in response.content.iter_any():
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise _too_large()
        chunks.append(chunk)
    return b"".join(chunks)


def _too_large() -> ApiError:
    return ApiError("unavailable", f"the reply is larger than {MAX_REPLY_BYTES} bytes")


def _with_fresh_ids(reply: Reply, history: Sequence[Message]) -> Reply:
    """Some providers number each turn's calls from zero. Claude Code drops a call whose id it has seen before."""
    used = {call.id for message in history for call in message.tool_calls}
    calls = []
    for call in reply.message.tool_calls:
        calls.append(call if PLAIN_ID.fullmatch(call.id) and call.id not in used else replace(call, id=new_id("call")))
        used.add(call.id)
    return replace(reply, message=replace(reply.message, tool_calls=tuple(calls)))


def _with_field(body: bytes, keys: Sequence[str], value: str) -> bytes:
    """The other fields keep their bytes."""
    if not keys:
        return msgspec.json.encode(value)
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw] | None) or {}
    inner = _with_field(bytes(fields.get(keys[0], b"null")), keys[1:], value)
    return msgspec.json.encode({**fields, keys[0]: msgspec.Raw(inner)})
