"""The only way out of a sandbox, whose network has nothing but loopback.

We hold listening sockets inside that network. Each exposed service has one, and one more is an HTTP proxy that
applies the network policy.
"""

import asyncio
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import ip_address
from urllib.parse import urlsplit

from rollout_farm.errors import Failure, describe
from rollout_farm.runtimes.base import Downloads
from rollout_farm.runtimes.downloads import Download, DownloadLog
from rollout_farm.runtimes.hosts import Hosts
from rollout_farm.runtimes.policy import NO_ROUTE, Address, Firewall, is_withheld, may_look_up
from rollout_farm.runtimes.snapshots import NotCopyable
from rollout_farm.runtimes.spec import Network

MAX_CONNECTIONS = 128
CONNECT_TIMEOUT = 30

Handler = Callable[[StreamReader, StreamWriter], Awaitable[None]]
SocketSource = Callable[[], Awaitable[list[socket.socket]]]
"""Makes a few unbound sockets in the sandbox's network."""


class _Refused(Exception):
    """Its arguments are an HTTP status line and the reason."""


class Gateway:
    def __init__(self, source: SocketSource, firewall: Firewall, network: Network) -> None:
        self._source = source
        self._firewall = firewall
        self._network = self._first_network = network
        self._port = 0
        self._spare: list[socket.socket] = []
        self._fetching = asyncio.Lock()
        self._local_names: list[str] = []
        self._servers: list[asyncio.Server] = []
        self._exposed: dict[tuple[str, int], int] = {}
        self._exposing = asyncio.Lock()
        self._connections: set[asyncio.Task[None]] = set()
        self._egress: dict[asyncio.Task[None], tuple[str, Address, int]] = {}
        self._downloads = DownloadLog()
        self.hosts: Hosts | None = None

    def downloads(self) -> dict[str, Downloads]:
        return self._downloads.snapshot()

    async def start(self, local_names: Sequence[str], port: int = 0) -> dict[str, str]:
        """Start the proxy, and return the environment that leads programs to it."""
        self._port = await self._listen(self._proxy, port)
        url = f"http://127.0.0.1:{self._port}"
        self._local_names = ["localhost", "127.0.0.1", "::1", "0.0.0.0", *(name.lower() for name in local_names)]
        env = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(self._local_names)}
        return env | {name.upper(): value for name, value in env.items()}

    def port_for_copies(self) -> int:
        """The proxy's port. Raises NotCopyable unless a new gateway on that port would be the same as this one."""
        if self._exposed or self._network != self._first_network:
            raise NotCopyable("it exposed a service, or changed the network policy")
        return self._port

    async def expose(self, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme != "http" or not parts.hostname:
            raise Failure("sandbox", f"only an http:// URL can be exposed, not {url!r}", retry=False)
        target = (parts.hostname, parts.port or 80)
        async with self._exposing:
            if target not in self._exposed:
                self._exposed[target] = await self._listen(partial(_forward, target))
        return parts._replace(netloc=f"127.0.0.1:{self._exposed[target]}").geturl()

    async def set_network(self, network: Network) -> None:
        self._network = network
        await _cancel([task for task, peer in self._egress.items() if self._firewall.why_refused(network, *peer)])

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        await _cancel(list(self._connections))
        for spare in self._spare:
            spare.close()

    async def _listen(self, handler: Handler, port: int = 0) -> int:
        def accept(reader: StreamReader, writer: StreamWriter) -> None:
            if len(ours) >= MAX_CONNECTIONS:
                writer.transport.abort()
                return
            task = asyncio.create_task(serve(reader, writer))
            for tasks in (ours, self._connections):
                tasks.add(task)
                task.add_done_callback(tasks.discard)
            task.add_done_callback(lambda _: writer.transport.abort())

        async def serve(reader: StreamReader, writer: StreamWriter) -> None:
            with suppress(OSError):
                await handler(reader, writer)
                writer.close()
                await writer.wait_closed()

        ours: set[asyncio.Task[None]] = set()
        listener = await self._socket()
        listener.bind(("127.0.0.1", port))
        port = int(listener.getsockname()[1])
        # Noted before it serves: starting is a wait, and a cancellation there would leave it listening for good.
        server = await asyncio.start_server(accept, sock=listener, start_serving=False)
        self._servers.append(server)
        await server.start_serving()
        return port

    async def _proxy(self, reader: StreamReader, writer: StreamWriter) -> None:
        task = asyncio.current_task()
        assert task is not None
        download = None
        try:
            host, port, request = await _read_request(reader)
            if host in self._local_names:
                upstream = await self._connect_inside(host, "127.0.0.1", port)
            elif (own := self.hosts and await self.hosts.look_up(host)) and (own.is_loopback or own.is_unspecified):
                upstream = await self._connect_inside(host, str(own) if own.version == 4 else "127.0.0.1", port)
            else:
                host = str(own or host)  # The policy judges the address, or an allowed name could be led anywhere.
                download = Download(self._downloads, f"{host[:255]}:{port}", reader, request)
                upstream = await self._connect(host, port, task, download)
        except _Refused as refusal:
            status, body = refusal.args[0], f"rollout-farm: {refusal.args[1]}\n".encode()
            head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
            writer.write(head.encode() + b"\r\n\r\n" + body)
            return
        if request is None:
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        else:
            upstream[1].write(request)
        await _splice((reader, writer), upstream, download)

    async def _connect(
        self, host: str, port: int, task: asyncio.Task[None], download: Download
    ) -> tuple[StreamReader, StreamWriter]:
        refusal, failure = f"the network policy is {self._network.mode!r}", None
        task.add_done_callback(lambda _: self._egress.pop(task, None))
        task.add_done_callback(lambda _: download.forget())
        try:
            addresses = await resolve(host) if may_look_up(self._network, host) else []
        except (OSError, ValueError) as error:
            addresses, failure = [], f"it does not resolve: {describe(error)}"
        # We connect to the very address that was judged, so a second look-up cannot give another.
        for address in addresses:
            if reason := self._firewall.why_refused(self._network, host, address, port):
                refusal, failure = reason, failure or (reason if reason == NO_ROUTE else None)
                continue
            download.begin()
            self._egress[task] = (host, address, port)
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    return await asyncio.open_connection(str(address), port)
            except OSError as error:
                failure = describe(error)
        if failure or is_withheld(self._network, host):
            download.fail(failure or f"the task allows it, but the config does not: {refusal}")
        status = "502 Bad Gateway" if failure else "403 Forbidden"
        raise _Refused(status, f"no connection to {host}:{port}: {failure or refusal}")

    async def _connect_inside(self, host: str, address: str, port: int) -> tuple[StreamReader, StreamWriter]:
        """Some clients, such as BusyBox's wget, do not read NO_PROXY."""
        with ExitStack() as unconnected:
            try:
                connection = unconnected.enter_context(await self._socket())
                connection.setblocking(False)
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    await asyncio.get_running_loop().sock_connect(connection, (address, port))
            except (OSError, Failure) as error:
                raise _Refused("502 Bad Gateway", f"no connection to {host}:{port}: {describe(error)}") from None
            unconnected.pop_all()
        return await asyncio.open_connection(sock=connection)

    async def _socket(self) -> socket.socket:
        async with self._fetching:
            self._spare = self._spare or await self._source()
            return self._spare.pop()


async def resolve(host: str) -> list[Address]:
    with suppress(ValueError):
        return [ip_address(host)]
    async with asyncio.timeout(CONNECT_TIMEOUT):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [ip_address(entry[4][0]) for entry in found]


async def _read_request(reader: StreamReader) -> tuple[str, int, bytes | None]:
    """Where the client wants to go, and the request to pass on there, which is None for a tunnel."""
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            first, *headers = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
        method, target, version = first.split(" ")
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        if not url.hostname or url.scheme != ("" if method == "CONNECT" else "http"):
            raise ValueError(target)
        if method == "CONNECT":
            return url.hostname, url.port or 443, None
        # One request a connection: the client's next may be for another host.
        kept = [line for line in headers if not line.lower().startswith(("proxy-", "connection:", "host:"))]
        path = (url.path or "/") + (f"?{url.query}" if url.query else "")
        lines = [f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}", *kept, "Connection: close"]
        return url.hostname, url.port or 80, "\r\n".join([*lines, "", ""]).encode("latin-1")
    except (ValueError, EOFError, asyncio.LimitOverrunError, TimeoutError):
        raise _Refused("400 Bad Request", "this is an HTTP proxy: send CONNECT, or a full http:// URL") from None


async def _forward(target: tuple[str, int], reader: StreamReader, writer: StreamWriter) -> None:
    async with asyncio.timeout(CONNECT_TIMEOUT):
        upstream = await asyncio.open_connection(*target)
    await _splice((reader, writer), upstream)


async def _splice(
    client: tuple[StreamReader, StreamWriter],
    upstream: tuple[StreamReader, StreamWriter],
    download: Download | None = None,
) -> None:
    async def copy(read: Callable[[int], Awaitable[bytes]], writer: StreamWriter) -> None:
        # uvloop raises RuntimeError for a write to a closed connection.
        with suppress(OSError, RuntimeError):
            while data := await read(1 << 16):
                writer.write(data)
                await writer.drain()
        with suppress(OSError, RuntimeError):
            writer.write_eof()

    sending = asyncio.create_task(copy(client[0].read, upstream[1]))
    try:
        await copy(partial(download.read, upstream[0]) if download else upstream[0].read, client[1])
    finally:
        sending.cancel()
        upstream[1].transport.abort()


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
