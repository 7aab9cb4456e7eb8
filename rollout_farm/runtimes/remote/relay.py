"""Every command of a remote sandbox, and every connection from it to us, over the streams of one process there.

The services' own exec calls lack what a sandbox promises: Modal's has no user, and Prime's can neither end its input
nor hold back its output. And neither service gives a way back to us. `relay.pl` is the far end.

A frame is a kind, a stream's number, a length and a payload. Numbers in a payload are decimal.

    to the sandbox                                  from the sandbox
    R  run: the user and the arguments              H  hello, with the image's workdir; M if it has no Perl
    L  listen on a port of loopback                 L  the port
    C  close the stream                             N  a new connection, with the listener's number
    P  we are still here                            B  nobody reads the stream any more
    D  data, E  its end, A  so many bytes taken     D, E and A likewise, and X for data of stderr

At most `WINDOW` bytes of a stream are under way in each direction, so a slow reader holds up no other stream.
The sandbox's root can forge frames, so nothing in them is trusted.
"""

import asyncio
import itertools
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol

from rollout_farm.errors import Failure, Unexplained, describe
from rollout_farm.runtimes.channels import Sink
from rollout_farm.runtimes.gateway import CONNECT_TIMEOUT, MAX_CONNECTIONS
from rollout_farm.runtimes.output import Output

WINDOW = 1 << 20
BATCH = 1 << 19
TIMEOUT = 180
HEARTBEAT = 30
READER_GRACE = 5
IDLE_TIMEOUT = 600
"""Seconds without a frame after which the far end takes us for dead, and exits."""

_HEADER = struct.Struct(">cII")
_FIRST_CONNECTION = 1 << 31
_LAUNCH = r"""
perl=$(PATH=/usr/bin:$PATH; command -v perl) && exec "$perl" -e "$@"
printf 'M\000\000\000\000\000\000\000\000'
"""


class _ProtocolError(Exception):
    """The far end broke the protocol."""


class Link(Protocol):
    """The streams of the process that runs `command()`."""

    @property
    def write(self) -> Sink: ...

    async def pump(self, stdout: Sink, stderr: Sink) -> None:
        """Pass on the output, until its end."""


@cache
def command() -> tuple[str, ...]:
    source = Path(__file__).with_suffix(".pl").read_text()
    return ("/bin/sh", "-c", _LAUNCH, "sh", source, str(WINDOW), str(MAX_CONNECTIONS), str(IDLE_TIMEOUT))


class Stream:
    """A `Channel` to a command, or to a connection."""

    def __init__(self, send: Callable[[bytes, bytes], None], forget: Callable[[], object]) -> None:
        self._send, self._forget = send, forget
        self._arrived: asyncio.Queue[tuple[bytes, bytes]] = asyncio.Queue()
        self._held = self._unconfirmed = 0
        self._writable = self._open = True
        self._changed = asyncio.Event()
        self._writing = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        async with self._writing:
            for start in range(0, len(data), WINDOW // 4):
                piece = data[start : start + WINDOW // 4]
                await self.drain(WINDOW - len(piece))
                if not self._writable:
                    raise BrokenPipeError("nobody reads this stream")
                self._unconfirmed += len(piece)
                self._send(b"D", piece)

    async def drain(self, most: int = 0) -> None:
        """Wait until at most so many of the bytes written have yet to be delivered."""
        while self._writable and self._unconfirmed > most:
            self._changed.clear()
            await self._changed.wait()

    def close_stdin(self) -> None:
        self._writable = False
        self._send(b"E", b"")

    async def pump(self, stdout: Sink, stderr: Sink) -> None:
        taken = 0
        while (frame := await self._arrived.get())[0] != b"E":
            await (stdout if frame[0] == b"D" else stderr)(frame[1])
            taken += len(frame[1])
            if taken >= WINDOW // 2:  # Each frame of ours may cost a request.
                self._held -= taken
                self._send(b"A", b"%d" % taken)
                taken = 0

    def close(self) -> None:
        if self._forget():
            self._send(b"C", b"")
        self.deliver(b"B", b"")
        self.deliver(b"E", b"")

    def deliver(self, kind: bytes, payload: bytes) -> None:
        if kind in (b"A", b"B"):
            self._unconfirmed -= int(payload or 0)
            self._writable &= kind == b"A"
            self._changed.set()
        elif self._open and (payload or kind == b"E"):
            self._open = kind != b"E"
            self._held += len(payload)
            self._arrived.put_nowait((kind, payload))
            if self._held > WINDOW:
                raise ValueError("the relay sent more than it was allowed")


class Relay:
    def __init__(self, link: Link) -> None:
        self.end_reason: str | None = None
        """Why the relay no longer works. None while it does."""
        self.link_failed = False
        """Whether that was an error of the service's stream, and not something that the far end did."""
        self.closed = False
        self._link = link
        self._numbers = itertools.count(1)
        self._streams: dict[int, Stream] = {}
        self._targets: dict[int, tuple[str, int]] = {}
        self._answers: dict[int, bytes] = {}
        self._changed = asyncio.Event()
        self._lacks_perl = False
        self._inbox, self._outbox = bytearray(), bytearray()
        self._has_output = asyncio.Event()
        self._error_output = Output(1000)
        self._connections: set[asyncio.Task[None]] = set()
        self._tasks = [asyncio.create_task(self._until_it_ends(work)) for work in (self._read, self._write)]

    async def handshake(self) -> str:
        """Wait for the far end to start, and return the folder in which the service starts commands."""
        try:
            return (await self._answer(0)).decode(errors="replace") or "/"
        except Unexplained as failure:
            if self._lacks_perl:
                raise Failure("image", "a remote sandbox takes perl, which the image lacks", retry=False) from None
            raise Failure("sandbox", failure.message) from None

    def run(self, argv: Sequence[str], user: str) -> Stream:
        if self.end_reason:
            raise Unexplained("sandbox", "the sandbox has ended")
        number = next(self._numbers)
        self._send(b"R", number, "\0".join([user.replace("\0", " "), *argv]).encode(errors="replace"))
        return self._add(number)

    async def listen(self, host: str, port: int) -> int:
        """A port of the sandbox's loopback that leads to this address of ours."""
        number = next(self._numbers)
        self._targets[number] = (host, port)
        self._send(b"L", number, b"")
        return int(await self._answer(number))

    async def close(self) -> None:
        self.closed = True
        self._end("it was closed")
        await asyncio.gather(*self._tasks, *self._connections, return_exceptions=True)

    async def _answer(self, number: int) -> bytes:
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                while number not in self._answers and not self.end_reason:
                    self._changed.clear()
                    await self._changed.wait()
        if number not in self._answers:
            self._end(f"its relay was silent for {TIMEOUT} s")
            raise Unexplained("sandbox", "the sandbox does not answer")
        return self._answers[number]

    def _add(self, number: int) -> Stream:
        stream = Stream(lambda kind, data: self._send(kind, number, data), lambda: self._streams.pop(number, None))
        self._streams[number] = stream
        return stream

    def _send(self, kind: bytes, number: int, payload: bytes) -> None:
        if not self.end_reason:
            self._outbox += _HEADER.pack(kind, number, len(payload)) + payload
            self._has_output.set()

    def _end(self, reason: str) -> None:
        self.end_reason = self.end_reason or reason
        self._changed.set()
        for stream in list(self._streams.values()):
            stream.close()
        for task in (*self._tasks, *self._connections):
            task.cancel()

    async def _until_it_ends(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
            self._end(f"its relay has ended. {self._error_output.text()}".strip(". \n"))
        except _ProtocolError as error:
            self._end(f"its relay broke off ({error})")
        except Exception as error:
            if work == self._write:  # A write also fails if the relay was killed. Then the reader ends first.
                await asyncio.sleep(READER_GRACE)
            self.link_failed = True
            self._end(f"its relay broke off ({describe(error)})")

    async def _write(self) -> None:
        while not self.end_reason:
            try:
                async with asyncio.timeout(HEARTBEAT):
                    await self._has_output.wait()
            except TimeoutError:
                self._send(b"P", 0, b"")
            self._has_output.clear()
            while batch := bytes(self._outbox[:BATCH]):
                del self._outbox[:BATCH]
                async with asyncio.timeout(TIMEOUT):
                    await self._link.write(batch)

    async def _read(self) -> None:
        async def receive(data: bytes) -> None:
            try:
                self._receive(data)
            except (ValueError, KeyError) as error:
                raise _ProtocolError(describe(error)) from error

        await self._link.pump(receive, self._error_output.add)

    def _receive(self, data: bytes) -> None:
        self._inbox += data
        while len(self._inbox) >= _HEADER.size:
            kind, number, size = _HEADER.unpack_from(self._inbox)
            if kind not in b"HMLNBDEAX" or size > WINDOW:
                raise ValueError(f"the relay sent {bytes(self._inbox[:80])!r}, which is no frame")
            if len(self._inbox) < (end := _HEADER.size + size):
                return
            payload = bytes(self._inbox[_HEADER.size : end])
            del self._inbox[:end]
            self._dispatch(kind, number, payload)

    def _dispatch(self, kind: bytes, number: int, payload: bytes) -> None:
        if kind == b"M":
            self._lacks_perl = True
            self._end("the image has no Perl")
        elif kind in (b"H", b"L"):
            if number == 0 or number in self._targets:
                self._answers[number] = payload
                self._changed.set()
        elif kind == b"N":
            count = sum(other >= _FIRST_CONNECTION for other in self._streams)
            if number < _FIRST_CONNECTION or number in self._streams or count >= MAX_CONNECTIONS:
                raise ValueError("the relay announced a connection that it may not have")
            target = self._targets[int(payload)]
            task = asyncio.create_task(_forward(self._add(number), target))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)
        elif stream := self._streams.get(number):
            stream.deliver(kind, payload)


async def _forward(stream: Stream, target: tuple[str, int]) -> None:
    async def pass_on(data: bytes) -> None:
        writer.write(data)
        await writer.drain()

    async def send() -> None:
        # uvloop raises RuntimeError for a write to a closed connection.
        with suppress(OSError, RuntimeError):
            await stream.pump(pass_on, pass_on)
            writer.write_eof()

    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            reader, writer = await asyncio.open_connection(*target)
        sending = asyncio.create_task(send())
        try:
            while data := await reader.read(1 << 18):
                await stream.write(data)
            await stream.drain()
        finally:
            sending.cancel()
            writer.transport.abort()
    except OSError:
        pass  # The program inside sees its connection close.
    finally:
        stream.close()
