"""Notices that a server has restarted, where its protocol does not say so."""

import asyncio
from urllib.parse import SplitResult, quote, urlsplit

from rollout_farm.tasksets.servers.connection import Connection


class RestartDetector:
    """An idle connection, which ends with the server's process. It is renewed before any proxy would time it out."""

    def __init__(self, server: Connection) -> None:
        self._server = server
        self._held: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._same_server = True
        self._lock = asyncio.Lock()

    async def renew(self) -> None:
        """Raises unless one process has served since the first call. Each connection answers once the next is open."""
        url = urlsplit(f"{self._server.url}/health")
        secure = url.scheme == "https"
        async with self._lock, self._server.with_timeout("GET /health"):
            if self._same_server:
                fresh = await asyncio.open_connection(url.hostname, url.port or (443 if secure else 80), ssl=secure)
                old, self._held = self._held, fresh
                if old:
                    self._same_server = False
                    self._same_server = await _answers(*old, url)
        if not self._same_server:
            raise self._server.lost("dropped an open connection, so it may have restarted and lost this session")

    def close(self) -> None:
        if self._held:
            self._held[1].transport.abort()


async def _answers(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, url: SplitResult) -> bool:
    """Whether the connection answers, with any status but a proxy's for a server that is down."""
    try:
        writer.write(f"GET {quote(url.path, safe='/%')} HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode())
        status = (await reader.read(1 << 16)).split()[1:2]
        return bool(status) and status[0] not in (b"502", b"503", b"504")
    except OSError:
        return False
    finally:
        writer.transport.abort()
