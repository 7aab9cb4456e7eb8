"""HTTP to an environment's server. What goes wrong is a `Failure`, and a server that is full or away is waited for."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Self, TypeVar
from weakref import WeakValueDictionary

import aiohttp
import msgspec

from rollout_farm.errors import Failure, describe
from rollout_farm.runtimes.shielding import finish
from rollout_farm.tasksets.servers.throttle import Throttle, throttle_of
from rollout_farm.tasksets.toolbox import clip

T = TypeVar("T")

MAX_BYTES = 64 << 20
"""The size of the server's largest answer."""
GRACE = 10
"""Seconds for each part of ending a session."""
_LONGEST_PAUSE = 30

_queues: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()


class Lost(Failure):
    """The server, or its session, is gone or out of reach. Any other failure in an action may be the agent's doing."""


class Full(Lost):
    """The server had no room for as long as we waited."""


class Busy(Exception):
    """The server did nothing, and wants to be asked again."""

    def __init__(self, reason: str, retry_after: str | None = None, too_many: bool = False) -> None:
        super().__init__(reason)
        self.too_many = too_many
        self.seconds: float | None = None
        with suppress(ValueError):
            self.seconds = min(_LONGEST_PAUSE, max(0.05, float(retry_after or "")))


@dataclass(frozen=True, slots=True)
class Answer:
    request: str
    """Such as "POST /verify"."""
    status: int
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class Connection:
    """Each episode has one, with its own cookies and headers. `waiting` is entered for each wait for capacity."""

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str],
        secrets: Iterable[str],
        request_timeout: float,
        capacity_timeout: float,
        outage_timeout: float = 0,
        waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.url = url
        self.headers = dict(headers)
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._request_timeout = request_timeout
        self._capacity_timeout = capacity_timeout
        self._outage_timeout = outage_timeout
        self._waiting = waiting
        self._throttle = throttle_of(url)
        self._unreachable_since: float | None = None
        self.has_session = False
        """Once it has, a call that may have arrived is never sent again."""

    async def __aenter__(self) -> Self:
        self.http = aiohttp.ClientSession(
            # An action cannot be sent twice, so none may race the server's closing of an idle connection.
            connector=aiohttp.TCPConnector(force_close=True),
            cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),  # "Unsafe" admits a host that is an address.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await finish(self.http.close())

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def stop_waiting(self) -> None:
        """Wait for no outage, and behind nobody, from now on."""
        self._outage_timeout, self._throttle = 0, Throttle()

    def failure(self, what: str, retry: bool = True, kind: type[Failure] = Failure) -> Failure:
        return kind("environment", clip(self.redact(f"{self.url} {what}"), 2000), retry)

    def lost(self, what: str) -> Failure:
        return self.failure(what, kind=Lost)

    def unreachable(self, what: str) -> Exception:
        """The exception for a call that did not reach the server, and so can be made again."""
        self._unreachable_since = self._unreachable_since or time.monotonic()
        if time.monotonic() - self._unreachable_since < self._outage_timeout:
            return Busy(what)
        waited = f" for {self._outage_timeout:g} s (limits.outage_timeout)" if self._outage_timeout else ""
        return self.lost(f"{what}{waited}")

    def refusal(self, answer: Answer) -> Failure:
        if answer.status in (401, 403):
            kind = Lost if answer.status == 401 else Failure
            return self.failure(f"refused {answer.request} with {answer.status}; see api_key_env", False, kind)
        what = f"answered {answer.request} with {answer.status}: {answer.text}"
        return self.lost(what) if answer.status == 502 else self.failure(what, answer.status != 422)

    def read(self, data: object, shape: type[T], request: str) -> T:
        """`data`, which is JSON text or its value, as `shape`."""
        try:
            return msgspec.json.decode(data, type=shape) if isinstance(data, bytes) else msgspec.convert(data, shape)
        except (ValueError, RecursionError) as error:
            problem = f"answered {request} in another form than expected ({error}): is it another version?"
            raise self.failure(problem, retry=False) from error

    def value(self, answer: Answer, shape: type[T]) -> T:
        if not 200 <= answer.status < 300:
            raise self.refusal(answer)
        return self.read(answer.body, shape, answer.request)

    async def ask(self, path: str, shape: type[T], body: object = None) -> T:
        """A POST if there is a body, and otherwise a GET."""
        return self.value(await self.request(path, body), shape)

    async def request(self, path: str, body: object = None) -> Answer:
        return await self.retry_while_busy(lambda: self.send(path, body))

    async def send(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Answer:
        """One try, which may raise `Busy`."""
        request = f"{'GET' if body is None else 'POST'} {path}"
        async with self.with_timeout(request), self.stream(path, body, headers) as response:
            return Answer(request, response.status, b"".join([chunk async for chunk in self.chunks(response)]))

    @asynccontextmanager
    async def stream(
        self, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self.http.request(
            "GET" if body is None else "POST",
            self.url + path,
            data=None if body is None else msgspec.json.encode(body),
            headers={"content-type": "application/json", **self.headers, **(headers or {})},
            allow_redirects=False,  # Keys would follow.
        ) as response:
            self.raise_if_busy(response.status, path, response.headers.get("retry-after"))
            yield response

    def raise_if_busy(self, status: int, path: str, retry_after: str | None) -> None:
        """Raises `Busy` if the status says to ask again."""
        if status == 502 and not self.has_session:
            raise self.unreachable(f"answered {path} with 502")
        self._unreachable_since = None
        if status in (429, 503):
            raise Busy(f"{status} for {path}", retry_after, too_many=status == 429)

    async def chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in response.content.iter_any():
            if (size := size + len(chunk)) > MAX_BYTES:
                raise self.failure(f"sent over {MAX_BYTES >> 20} MB for {response.url.path}")
            yield chunk

    @asynccontextmanager
    async def with_timeout(self, request: str) -> AsyncIterator[None]:
        deadline = asyncio.timeout(self._request_timeout)
        try:
            async with deadline:
                yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self.unreachable(f"did not answer {request}: {describe(error)}") from error
        except (aiohttp.ClientError, OSError) as error:
            if deadline.expired():
                late = f"did not answer {request} in {self._request_timeout:g} s (request_timeout)"
                raise self.failure(late) from error
            raise self.lost(f"did not answer {request}: {describe(error)}") from error

    async def retry_while_busy(self, call: Callable[[], Awaitable[T]]) -> T:
        """Call `call` until it is not `Busy`, among as many calls of this process as the server bears."""
        throttle, slowed = self._throttle, False

        async def throttled() -> T:
            nonlocal slowed
            async with throttle.slot(self._waiting):
                try:
                    answer = await call()
                except Busy as busy:
                    if busy.too_many and not slowed:  # Once, or one call that is always refused would slow all.
                        slowed = True
                        throttle.narrow()
                    raise
            throttle.widen()
            return answer

        return await self._retry_in_queue(throttled, asyncio.Lock())

    async def _retry_in_queue(self, call: Callable[[], Awaitable[T]], queue: asyncio.Lock) -> T:
        """Call `call` until it is not `Busy`. Of all who share a `queue`, only the first in it calls."""
        loop = asyncio.get_running_loop()
        deadline, pause, first = loop.time() + self._capacity_timeout, 0.05, False
        busy = Busy("others are waiting for it", "0") if queue.locked() else None

        def leave() -> None:
            nonlocal first
            if first:
                first = False
                queue.release()

        try:
            while True:
                if busy:
                    try:
                        with self._waiting():
                            async with asyncio.timeout_at(deadline):
                                first = first or await queue.acquire()
                                await asyncio.sleep(busy.seconds or pause * random.uniform(0.5, 1.5))
                    except TimeoutError:
                        bound = f"{self._capacity_timeout:g} s (capacity_timeout)"
                        raise self.failure(f"was still full or starting after {bound}: {busy}", kind=Full) from None
                # Refusals are quick. A slow answer is a session being made, which must not hold up the queue.
                timer = loop.call_later(1, leave)
                try:
                    return await call()
                except Busy as refused:
                    busy, pause = refused, min(2 * pause, 1)
                finally:
                    timer.cancel()
        finally:
            leave()

    async def open_in_turn(self, call: Callable[[], Awaitable[T]]) -> T:
        """Take a place on the server, after those of this process who came earlier.

        Without a queue, the rollout that replaces a finished one would always take its place from those who wait.
        """
        queue = _queues.setdefault((asyncio.get_running_loop(), self.url), asyncio.Lock())
        return await self._retry_in_queue(lambda: _finish_if_cancelled(call()), queue)


async def _finish_if_cancelled(work: Awaitable[T]) -> T:
    """A session that is being made when we are cancelled can only be ended once it exists."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await finish(asyncio.gather(asyncio.wait_for(task, GRACE), return_exceptions=True))
        raise
