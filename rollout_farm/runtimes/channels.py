"""The standard streams of a process, on the event loop: a command that runs for hours holds no thread."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from rollout_farm.process import lifetime
from rollout_farm.runtimes.output import Output
from rollout_farm.runtimes.shielding import finish

Sink = Callable[[bytes], Awaitable[None]]


class Channel(Protocol):
    async def write(self, data: bytes) -> None:
        """Raises OSError once nobody reads."""

    def close_stdin(self) -> None: ...

    async def pump(self, stdout: Sink, stderr: Sink) -> None:
        """Pass on the output, until its end."""

    def close(self) -> None: ...


class Descriptor:
    """Owns a pipe's end or a socket. Closing it wakes whoever waits on it."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self._loop = asyncio.get_running_loop()
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writing = asyncio.Lock()

    async def read(self) -> bytes:
        while self.fd >= 0:
            # Waiting first gives other tasks a turn, however fast the writer is.
            await self._wait(self._readable, self._loop.add_reader, self._loop.remove_reader)
            try:
                return os.read(self.fd, 1 << 18)
            except BlockingIOError:
                continue
            except OSError:
                break
        return b""

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        async with self._writing:
            while rest:
                try:
                    rest = rest[os.write(self.fd, rest) :]
                except BlockingIOError:
                    await self._wait(self._writable, self._loop.add_writer, self._loop.remove_writer)

    def close(self) -> None:
        if self.fd >= 0:
            self._loop.remove_reader(self.fd)
            self._loop.remove_writer(self.fd)
            os.close(self.fd)
            self.fd = -1
            self._readable.set()
            self._writable.set()

    async def until_hung_up(self) -> None:
        """Wait until the other end of a lifeline closes. Nothing is written to one."""
        try:
            await self.read()
        finally:
            self.close()

    async def _wait(self, event: asyncio.Event, add: Callable[..., object], remove: Callable[[int], object]) -> None:
        event.clear()
        add(self.fd, event.set)
        try:
            await event.wait()
        finally:
            if self.fd >= 0:
                remove(self.fd)


class Pipes:
    """A channel over our ends of three pipes."""

    def __init__(self, stdin: int, stdout: int, stderr: int) -> None:
        self._stdin, self._stdout, self._stderr = map(Descriptor, (stdin, stdout, stderr))

    async def write(self, data: bytes) -> None:
        await self._stdin.write(data)

    def close_stdin(self) -> None:
        self._stdin.close()

    async def pump(self, stdout: Sink, stderr: Sink) -> None:
        async def copy(source: Descriptor, sink: Sink) -> None:
            while data := await source.read():
                await sink(data)

        await asyncio.gather(copy(self._stdout, stdout), copy(self._stderr, stderr))

    def close(self) -> None:
        for stream in (self._stdin, self._stdout, self._stderr):
            stream.close()


class Child(Pipes):
    """A channel to a process of this node's."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], pass_fds: Sequence[int] = ()) -> None:
        with pipes(we_write=(True, False, False)) as (ours, (stdin, stdout, stderr)):
            # Popen uses vfork, where uvloop's subprocesses would fork the whole worker.
            self.process = subprocess.Popen(
                argv, stdin=stdin, stdout=stdout, stderr=stderr, env=env, pass_fds=pass_fds, start_new_session=True
            )
        super().__init__(*ours)

    async def kill(self) -> None:
        self.close()
        self.process.kill()
        await finish(exit_of(self.process))


class Supervised(Child):
    """A channel to a program under a supervisor. `hang_up` kills all its processes, and `ended` waits for them."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            super().__init__(lifetime.supervised(list(argv), theirs.fileno()), env, [theirs.fileno()])
            self._lifeline = Descriptor(ours.detach())
        self.ended = asyncio.create_task(self._watch())

    def hang_up(self) -> None:
        self._lifeline.close()

    async def _watch(self) -> None:
        await self._lifeline.until_hung_up()
        await exit_of(self.process)


@contextmanager
def pipes(we_write: Sequence[bool]) -> Iterator[tuple[list[int], list[int]]]:
    """Our ends of new pipes, and the others. Those are closed after the block, and ours too if it raises."""
    ours, theirs = [], []
    with ExitStack() as sent, ExitStack() as kept:
        for outward in we_write:
            reading, writing = os.pipe()
            ours.append(writing if outward else reading)
            theirs.append(reading if outward else writing)
            kept.callback(os.close, ours[-1])
            sent.callback(os.close, theirs[-1])
        yield ours, theirs
        kept.pop_all()


async def exit_of(process: "subprocess.Popen[bytes]") -> None:
    """Wait for a process that is about to end."""
    pause = 0.0005
    while process.poll() is None:
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.5)


async def output_of(argv: Sequence[str], seconds: float, pass_fds: Sequence[int] = ()) -> str:
    """What a short program of this node's prints on either stream."""
    child, output = Child(argv, {}, pass_fds), Output(1000)
    try:
        async with asyncio.timeout(seconds):
            await child.pump(output.add, output.add)
    except TimeoutError:
        return f"no answer in {seconds:g} s"
    finally:
        await child.kill()
    return output.text()


def script(name: str) -> list[str]:
    """The command line of a script. They use the standard library alone, and start in about ten milliseconds."""
    return [os.path.realpath(sys.executable), "-I", "-S", str(Path(__file__).resolve().parent / "scripts" / name)]
