"""Calls in both directions over one connection, many at once. Cancelling a call cancels its handler at the other end.

A worker calls its proxy this way, a scorer its reward processes, and the `verifiers` taskset its bridge. The bridge
loads this file into another interpreter, so it uses only the standard library of Python 3.10.
"""

import asyncio
import hashlib
import hmac
import itertools
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

Handler = Callable[[str, Any], Awaitable[Any]]
"""Takes the name of a method and its argument, and gives the result."""
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_HEADER = struct.Struct("!BQBQ")
"""A frame's kind, its call's number, and the lengths of the method's name and of the body, which follow."""
_CALL, _CANCEL, _RESULT, _ERROR = range(4)
_ACCEPTED = b"+"
_CONNECT_SECONDS = 600
_BUFFER_BYTES = 1 << 22


class Closed(Exception):
    """The connection has ended, or could not be made. The message says why."""


@dataclass(frozen=True)
class Codec:
    """How values and errors become bytes and back. Only a pair of sockets that we made may carry pickles."""

    dump: Callable[[Any], bytes]
    load: Callable[[bytes], Any]
    dump_error: Callable[[BaseException], bytes]
    load_error: Callable[[bytes], BaseException]
    max_bytes: int
    """The size of the largest argument or result. A larger one fails its own call, and no other."""


class Peer:
    """One end of a connection. Calls that are made before `run` has connected wait for it."""

    def __init__(self, codec: Codec, handle: Handler | None = None) -> None:
        self.closed: str | None = None
        """Why the connection has ended, if it has."""
        self._codec, self._handle = codec, handle
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[tuple[int, bytes]]] = {}
        self._handlers: dict[int, asyncio.Task[None]] = {}
        self._unsent: list[bytes] = []
        self._writer: asyncio.StreamWriter | None = None

    async def call(self, method: str, argument: Any = None) -> Any:
        """Raises what the other end's handler raised, as the codec carries it, or Closed."""
        if self.closed:
            raise Closed(self.closed)
        number, body = next(self._numbers), self._codec.dump(argument)
        if len(body) > self._codec.max_bytes:
            raise self._codec.load_error(self._too_large(body))
        self._send(_CALL, number, body, method.encode())
        reply = self._calls[number] = asyncio.get_running_loop().create_future()
        try:
            kind, body = await reply
        finally:
            if self._calls.pop(number, None):
                self._send(_CANCEL, number)
        if kind == _ERROR:
            raise self._codec.load_error(body)
        return self._codec.load(body)

    async def run(self, connecting: Awaitable[Streams]) -> None:
        """Serve until the other end closes or this is cancelled. Our calls then fail, and our handlers are ended."""
        reason = "the connection has closed"
        try:
            reader, self._writer = await connecting
            self._flush()
            while True:
                kind, number, name_size, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
                if size > self._codec.max_bytes:
                    raise ConnectionError(f"the other end announced {size:,} bytes, which is over the limit")
                name = await reader.readexactly(name_size) if name_size else b""
                self._receive(kind, number, name, await reader.readexactly(size))
        except asyncio.IncompleteReadError:
            pass
        except OSError as error:
            reason = f"{type(error).__name__}: {error}"
        finally:
            self.closed = reason
            if self._writer:
                self._writer.transport.abort()
            while self._handlers:
                self._handlers.popitem()[1].cancel()
            while self._calls:
                if not (reply := self._calls.popitem()[1]).done():
                    reply.set_exception(Closed(reason))

    async def cancel_handlers(self) -> None:
        """Stop answering the calls that are under way, and wait until their handlers have ended."""
        if handlers := [handler for handler in self._handlers.values() if handler.cancel()]:
            await asyncio.wait(handlers)

    def _receive(self, kind: int, number: int, name: bytes, body: bytes) -> None:
        if kind == _CALL:
            handler = self._handlers[number] = asyncio.create_task(self._answer(number, name, body))
            handler.add_done_callback(lambda _: self._handlers.pop(number, None))
        elif kind == _CANCEL:
            if number in self._handlers:
                self._handlers[number].cancel()
        elif (reply := self._calls.pop(number, None)) and not reply.done():
            reply.set_result((kind, body))

    async def _answer(self, number: int, name: bytes, body: bytes) -> None:
        try:
            if self._handle is None:
                raise LookupError("this end takes no calls")
            kind, body = _RESULT, self._codec.dump(await self._handle(name.decode(), self._codec.load(body)))
        except BaseException as error:  # A cancellation too: unless the caller asked for it, the caller still waits.
            kind, body = _ERROR, self._codec.dump_error(error)
        if len(body) > self._codec.max_bytes:
            kind, body = _ERROR, self._too_large(body)
        self._send(kind, number, body)

    def _too_large(self, body: bytes) -> bytes:
        reason = f"{len(body):,} bytes are too many to pass between processes; the limit is {self._codec.max_bytes:,}"
        return self._codec.dump_error(ValueError(reason))

    def _send(self, kind: int, number: int, body: bytes = b"", name: bytes = b"") -> None:
        """Frames that are ready together share one system call. A call sends at most two, which bounds what waits."""
        if not self.closed:
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._flush)
            self._unsent += _HEADER.pack(kind, number, len(name), len(body)), name, body

    def _flush(self) -> None:
        # uvloop raises RuntimeError for a write to a closed connection.
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(self._unsent))
            self._unsent.clear()


async def streams_of(end: socket.socket) -> Streams:
    """For `Peer.run`, from one of a pair of sockets."""
    return await asyncio.open_unix_connection(sock=end, limit=_BUFFER_BYTES)


async def connect(host: str, port: int, secret: str) -> Streams:
    """For `Peer.run`, to a port that `listen` has opened."""
    reader, writer = await asyncio.open_connection(host, port, limit=_BUFFER_BYTES)
    try:
        writer.write(_digest(secret))
        if await asyncio.wait_for(reader.read(1), _CONNECT_SECONDS) != _ACCEPTED:
            raise ConnectionRefusedError(f"{host}:{port} did not accept the secret")
    except BaseException:
        writer.transport.abort()
        raise
    return reader, writer


@asynccontextmanager
async def listen(host: str, secret: str, codec: Codec, handle: Handler, port: int = 0) -> AsyncIterator[int]:
    """Answer calls on a port, and yield its number. Nothing is decoded until a client has given the secret."""
    expected = _digest(secret)
    clients: dict[asyncio.Task[None], asyncio.StreamWriter] = {}

    async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Streams:
        given = await asyncio.wait_for(reader.readexactly(len(expected)), _CONNECT_SECONDS)
        if not hmac.compare_digest(given, expected) or writer.is_closing():
            raise ConnectionRefusedError
        writer.write(_ACCEPTED)
        return reader, writer

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def serve() -> None:
            await Peer(codec, handle).run(admit(reader, writer))

        if not server.is_serving():
            writer.transport.abort()
            return
        client = asyncio.create_task(serve())
        clients[client] = writer
        client.add_done_callback(lambda _: clients.pop(client).transport.abort())

    server = await asyncio.start_server(accept, host, port, limit=_BUFFER_BYTES, backlog=1024, start_serving=False)
    try:
        await server.start_serving()
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for client in clients:
            client.cancel()
        await asyncio.gather(*clients, return_exceptions=True)


def _digest(secret: str) -> bytes:
    """Of a fixed length, so that the listener knows how much to read."""
    return hashlib.sha256(secret.encode()).digest()
