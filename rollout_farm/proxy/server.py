"""The routes that agents call: `/r/NAME/v1/...` in every dialect. A reply is recorded before its last byte leaves."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from aiohttp import web

from rollout_farm.dialects.base import Dialect, Reply, Request, StreamWriter
from rollout_farm.dialects.reading import Unsupported
from rollout_farm.dialects.refusals import Provoked
from rollout_farm.errors import ApiError
from rollout_farm.plugins import installed
from rollout_farm.proxy.hints import read_hint
from rollout_farm.proxy.masking import masked_body
from rollout_farm.proxy.recording import RecordedReply, Recording
from rollout_farm.proxy.settings import ProxySettings
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.messages import Message

Find = Callable[[str, str], Recording]
"""From the NAME in a URL and a key to the recording that they open. Raises ApiError."""
Handler = Callable[[web.Request, type[Dialect], Recording], Awaitable[web.StreamResponse]]
HEARTBEAT_SECONDS = 5.0
_BEATS_TO_A_COMMENT = 12
"""A relayed stream gets no events of ours. While its provider is silent, a comment now and then keeps it open."""
_LARGEST_REQUEST = 256 << 20
# The agent's clock stands still during a call, so a client that stops reading a relayed stream must not prolong one.
_SECONDS_TO_READ = 300
# With less than this unsent, a write need not wait.
_UNSENT_BYTES = 8192


def same_key(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def agent_routes(find: Find, settings: ProxySettings) -> web.Application:
    dialects: dict[str, type[Dialect]] = {name: entry.load() for name, entry in installed("dialects").items()}

    async def dispatch(handler: Handler, dialect: type[Dialect] | None, http: web.Request) -> web.StreamResponse:
        dialect = dialect or dialects["messages" if "anthropic-version" in http.headers else "chat"]
        try:
            bearer = http.headers.get("authorization", "").partition(" ")[2].strip()
            key = http.headers.get("x-api-key") or http.headers.get("x-goog-api-key") or bearer
            recording = find(http.match_info.get("name", ""), key)
            return await handler(http, dialect, recording)
        except ApiError as refusal:
            error = refusal
        except ConnectionError:
            raise
        except Exception as fault:
            error = recording.fail(fault)
        status, body = dialect.error_body(error)
        # SDKs retry a 5xx by themselves; once the rollout has ended, that only delays the agent's exit.
        headers = {"x-should-retry": "false"} if status >= 500 and recording.ended.is_set() else None
        return web.Response(status=status, body=body, content_type="application/json", headers=headers)

    app = web.Application(client_max_size=int(settings.max_request_mb * 2**20))
    for dialect in dialects.values():
        for route in (dialect.route, *dialect.other_routes):
            app.router.add_post("/r/{name}" + route, partial(dispatch, _complete, dialect))
        if dialect.count_route:
            app.router.add_post("/r/{name}" + dialect.count_route, partial(dispatch, _count, dialect))
    app.router.add_get("/r/{name}/v1/models", partial(dispatch, _models, None))
    app.router.add_get("/r/{name}/v1/models/{model:.+}", partial(dispatch, _models, None))
    app.router.add_route("*", "/r/{name}/{rest:.*}", partial(dispatch, _unknown, None))
    app.router.add_route("*", "/{rest:.*}", partial(dispatch, _unknown, None))
    return app


async def _complete(http: web.Request, kind: type[Dialect], recording: Recording) -> web.StreamResponse:
    dialect = recording.dialect(kind)
    try:
        request = dialect.parse_call(await _body(http, recording), {**http.query, **http.match_info})
    except ApiError as refusal:
        # No harness writes a malformed request, or one that grows by so much, unless the model has had a hand in it.
        if isinstance(refusal, Unsupported) or not recording.terms.shares_key:
            recording.note_refusal(refusal, read_hint(http.headers).kind)
        raise
    if request.sampling.max_tokens == 0:
        return _empty_reply(dialect, request)
    if request.stream:
        return await _Stream(http, dialect, request, recording).run()
    answer = await recording.answer(request, http.headers, None)
    id = answer.id or dialect.new_id()
    _remember(dialect, request, id, answer, recording)
    body = answer.body or dialect.reply_body(request, id, answer.reply)
    response = web.Response(body=body, content_type="application/json")
    await _deliver(recording, answer, _finish(http, response))
    return response


def _remember(dialect: Dialect, request: Request, id: str, answer: RecordedReply, recording: Recording) -> None:
    dialect.remember(request, id, recording.masked(answer.reply))
    if sent := answer.body or answer.tail:
        secrets = recording.terms.secrets
        dialect.remember_relayed(request, secrets.mask(sent.decode(errors="replace")).encode() if secrets else sent)


async def _body(http: web.Request, recording: Recording) -> bytes:
    """The request's body. Every call repeats the history, so the size limit is on what a request adds to it."""
    step = http.client_max_size
    limit = min(recording.largest_request + step, max(step, _LARGEST_REQUEST))
    if limit > step and (http.content_length is None or http.content_length > step):
        http = http.clone(client_max_size=limit)
    try:
        body = await http.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError("too_large", f"the request is over {limit:,} bytes (see proxy.max_request_mb)") from None
    except web.RequestPayloadError:
        raise ApiError("invalid", "the request's body cannot be decoded") from None
    return masked_body(body, secrets) if (secrets := recording.terms.secrets) else body


def _empty_reply(dialect: Dialect, request: Request) -> web.Response:
    """The client only wants a cache warmed, which its next call will do."""
    id, reply = dialect.new_id(), Reply(Message("assistant"), "length", Usage())
    if request.stream:
        writer = dialect.stream(request, id)
        return web.Response(body=writer.open() + writer.reply(reply), content_type="text/event-stream")
    return web.Response(body=dialect.reply_body(request, id, reply), content_type="application/json")


async def _finish(http: web.Request, response: web.StreamResponse, last: bytes = b"") -> None:
    if http.transport is None or http.transport.is_closing():
        raise ConnectionResetError
    await response.prepare(http)
    await response.write_eof(last)


async def _deliver(recording: Recording, answer: RecordedReply, sending: Awaitable[None]) -> None:
    try:
        await sending
    except ConnectionError:
        recording.mark_delivered(answer, False)


class _Stream:
    """Headers wait for the first heartbeat, so that a prompt refusal is an HTTP error, which clients act on."""

    def __init__(self, http: web.Request, dialect: Dialect, request: Request, recording: Recording) -> None:
        self._http, self._dialect, self._request, self._recording = http, dialect, request, recording
        self._response = web.StreamResponse(headers={"content-type": "text/event-stream", "cache-control": "no-cache"})
        self._chunked: asyncio.Transport | None = None
        """The client's connection, once the head of a chunked response has left."""

    async def run(self) -> web.StreamResponse:
        recording, dialect, request = self._recording, self._dialect, self._request
        id = dialect.new_id()
        writer = dialect.stream(request, id)
        try:
            answer = await self._answer_with_heartbeats(writer)
        except ApiError as error:
            if not self._response.prepared:
                raise
            await self._response.write_eof(writer.error(error))
            return self._response
        except ConnectionError:
            return self._response

        if answer.tail is not None:
            id, last = answer.id or id, answer.tail
        else:
            last = (b"" if self._response.prepared else writer.open()) + writer.reply(answer.reply)
        _remember(dialect, request, id, answer, recording)
        await _deliver(recording, answer, _finish(self._http, self._response, last))
        return self._response

    async def _answer_with_heartbeats(self, writer: StreamWriter) -> RecordedReply:
        recording, beats = self._recording, 0
        relay = self._relay if recording.relays(self._request) else None
        answering = asyncio.create_task(recording.answer(self._request, self._http.headers, relay))
        try:
            while not (await asyncio.wait([answering], timeout=HEARTBEAT_SECONDS))[0]:
                if not relay:
                    await self._send(writer.heartbeat() if self._response.prepared else writer.open())
                elif (beats := beats + 1) % _BEATS_TO_A_COMMENT == 0:
                    await self._relay_when_read(writer.filler)
        except BaseException:
            if not answering.cancel() and not answering.cancelled() and not answering.exception():
                recording.mark_delivered(answering.result(), False)
            raise
        return answering.result()

    async def _send(self, events: bytes) -> None:
        if not self._response.prepared:
            await self._response.prepare(self._http)
        await self._response.write(events)

    def _relay(self, events: bytes) -> Awaitable[None] | None:
        """aiohttp's own write goes through four more calls, which is a tenth of relaying a token."""
        transport = self._chunked
        if transport and transport.get_write_buffer_size() + len(events) < _UNSENT_BYTES and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(events), events))
            return None
        return self._relay_when_read(events)

    async def _relay_when_read(self, events: bytes) -> None:
        try:
            async with asyncio.timeout(_SECONDS_TO_READ):
                await self._send(events)
            if self._response.headers.get("transfer-encoding") == "chunked":
                self._chunked = self._http.transport
        except (ConnectionError, TimeoutError):
            raise Provoked("invalid", "the client hung up, or stopped reading") from None


async def _count(http: web.Request, kind: type[Dialect], recording: Recording) -> web.StreamResponse:
    dialect = recording.dialect(kind)
    request = dialect.parse_call(await _body(http, recording), {**http.query, **http.match_info})
    tokens = await recording.count(request, http.headers)
    return web.Response(body=dialect.count_body(tokens), content_type="application/json")


async def _models(http: web.Request, kind: type[Dialect], recording: Recording) -> web.StreamResponse:
    """One shape with the fields of both OpenAI's and Anthropic's."""
    name, window = recording.model, recording.terms.answerer.context_window
    model = {"id": name, "object": "model", "created": 0, "owned_by": "rollout-farm", "max_model_len": window}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "max_input_tokens": window}
    if http.match_info.get("model", name) != name:
        raise ApiError("not_found", f"the only model here is {name!r}", "model")
    listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    body = msgspec.json.encode(model if "model" in http.match_info else listing)
    return web.Response(body=body, content_type="application/json")


async def _unknown(http: web.Request, kind: type[Dialect], recording: Recording) -> web.StreamResponse:
    raise ApiError("not_found", f"the proxy does not serve {http.method} /{http.match_info['rest']}")
