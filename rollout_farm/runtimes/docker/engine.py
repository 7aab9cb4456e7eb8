"""The docker SDK, off the event loop. A thread serves one short call; streams are read on the loop."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from rollout_farm.errors import ConfigError, Failure, describe
from rollout_farm.runtimes.channels import Descriptor, Sink
from rollout_farm.runtimes.shielding import finish

T = TypeVar("T")
Client = Any
"""A `docker.APIClient`. The SDK has no type annotations."""

CALL_TIMEOUT = 300
RUN_LABEL, WORKER_LABEL, MAKER_LABEL = "rollout-farm.run", "rollout-farm.worker", "rollout-farm.maker"

_threads = ThreadPoolExecutor(32, "docker")


class Engine:
    def __init__(self, host: str | None) -> None:
        self.host = host or os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"

    async def probe(self) -> None:
        if not self.host.startswith("unix://"):
            raise ConfigError(f"the Docker engine must be on this node, behind a unix:// socket, not at {self.host}")
        try:
            await self.call(lambda client: client.ping())
        except Failure as failure:
            raise ConfigError(
                f"no Docker engine answers at {self.host} ({failure.message}). Start Docker or `podman system "
                "service` and give this user its socket, name the socket in runtime.host or DOCKER_HOST, or set "
                "runtime.id to 'bubblewrap'"
            ) from None

    @contextmanager
    def client(self) -> Iterator[Client]:
        """A client of its own for each use: a shared one keeps a connection for every URL that it has called."""
        import docker

        try:
            with docker.APIClient(self.host, _version(self.host), timeout=CALL_TIMEOUT) as client:
                client.trust_env = False
                yield client
        except (docker.errors.DockerException, OSError) as error:
            raise Failure("sandbox", explain(error)) from error

    async def call(self, work: Callable[[Client], T]) -> T:
        """A cancellation waits for the call, so that whatever it makes can be removed afterwards."""

        def run() -> T:
            with self.client() as client:
                return work(client)

        return await finish(asyncio.get_running_loop().run_in_executor(_threads, run))

    async def attach(self, connect: Callable[[Client], Any]) -> "Attachment":
        """The channel of an SDK call that returns a socket."""

        def take(client: Client) -> bytes:
            stream = connect(client)
            with closing(stream._response) as response:
                taken.append(os.dup(stream.fileno()))
                # The SDK leaves whatever came right after the headers in its HTTP buffer.
                stream._sock.setblocking(False)
                return bytes(response.raw._fp.fp.read1())

        taken: list[int] = []
        try:
            early = await self.call(take)
            return Attachment(taken.pop(), early)
        finally:
            for descriptor in taken:
                os.close(descriptor)


class Attachment:
    """A channel to a process in a container. The engine sends both output streams in frames."""

    def __init__(self, descriptor: int, early: bytes) -> None:
        self._stream = Descriptor(descriptor)
        self._early = early

    async def write(self, data: bytes) -> None:
        await self._stream.write(data)

    def close_stdin(self) -> None:
        with suppress(OSError), socket.fromfd(self._stream.fd, socket.AF_UNIX, socket.SOCK_STREAM) as connection:
            connection.shutdown(socket.SHUT_WR)

    async def pump(self, stdout: Sink, stderr: Sink) -> None:
        buffer = bytearray()
        while data := self._early or await self._stream.read():
            self._early = b""
            buffer += data
            while len(buffer) >= 8:
                kind, size = struct.unpack_from(">BxxxL", buffer)
                if kind > 3:  # Not a frame: the engine's own error message.
                    await stderr(bytes(buffer))
                    return
                if len(buffer) < 8 + size:
                    break
                await (stdout if kind == 1 else stderr)(bytes(buffer[8 : 8 + size]))
                del buffer[: 8 + size]

    def close(self) -> None:
        self._stream.close()


def explain(error: BaseException) -> str:
    if explanation := getattr(error, "explanation", None):
        return str(explanation)
    # The SDK wraps a socket's error in three others.
    while error.__context__ is not None:
        error = error.__context__
    return describe(error)


def status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the SDK's, or behind the Failure made of it."""
    return getattr(error.__cause__ if isinstance(error, Failure) else error, "status_code", None)


def is_timeout(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, TimeoutError) or is_timeout(error.__context__))


@cache
def _version(host: str) -> str:
    import docker

    with docker.APIClient(host, "auto", timeout=30) as client:
        return str(client.api_version)
