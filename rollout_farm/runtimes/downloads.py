"""Tells which of the gateway's connections failed. TLS is not opened, so of HTTPS only the connection is seen."""

import re
from asyncio import StreamReader

from rollout_farm.runtimes.base import Downloads

MAX_HOSTS = 1024
_MAX_HEAD = 1 << 16
_LAST_CHUNK = re.compile(rb"(^|\n)0+(;.*)?\r\n(.+\r\n)*\r\n$")


class DownloadLog:
    """Those of one sandbox. Past `MAX_HOSTS`, the host that was tried longest ago is forgotten."""

    def __init__(self) -> None:
        self.under_way: set[Download] = set()
        self._hosts: dict[str, Downloads] = {}

    def count(self, target: str, tries: int = 0, fault: str | None = None) -> None:
        past = self._hosts.pop(target, Downloads())
        self._hosts[target] = Downloads(past.tries + tries, past.failures + bool(fault), fault or past.fault)
        if len(self._hosts) > MAX_HOSTS:
            del self._hosts[next(iter(self._hosts))]

    def snapshot(self) -> dict[str, Downloads]:
        # A client may give up on a silent server long before we do.
        for download in list(self.under_way):
            if download.abandoned and not download.complete:
                download.fail("the client gave up waiting")
        return dict(self._hosts)


class Download:
    """One connection, from the client's request on. `request` is None for a tunnel."""

    def __init__(self, log: DownloadLog, target: str, client: StreamReader, request: bytes | None) -> None:
        self._log, self._target, self._client, self._request = log, target, client, request
        self._head: bytes | None = b""
        self._missing: int | None = None
        self._tail = b""
        self._has_begun = False
        self.complete = False
        """Whether the answer could end here."""

    def begin(self) -> None:
        """Count it, once it is known that the policy allows it."""
        if not self._has_begun:
            self._has_begun = True
            self._log.under_way.add(self)
            self._log.count(self._target, tries=1)

    @property
    def abandoned(self) -> bool:
        return self._client.at_eof() or self._client.exception() is not None

    async def read(self, server: StreamReader, size: int) -> bytes:
        """The next bytes of the answer; empty at its end."""
        try:
            data, was_reset = await server.read(size), False
        except OSError:
            data, was_reset = b"", True
        # Servers often reset a connection that has done its work, but then the client has left, or has all the bytes.
        is_counted = self._missing is not None or bool(self._tail)
        if data:
            self._hear(data)
        elif not self.complete or (was_reset and not is_counted and not self.abandoned):
            self.fail("the connection broke off")
        return data

    def fail(self, reason: str) -> None:
        self.begin()
        if self in self._log.under_way:
            self._log.count(self._target, fault=f"{self._target}: {reason}")
        self.forget()

    def forget(self) -> None:
        self._log.under_way.discard(self)

    def _hear(self, data: bytes) -> None:
        if self._request is None:
            self.complete = True
        elif self._head is not None:
            head, gap, body = (self._head + data).partition(b"\r\n\r\n")
            self._head = None if gap or len(head) > _MAX_HEAD else head
            if self._head is None:
                self._read_head(head.lower())
                self._hear(body)
        elif self._missing is not None:
            self._missing -= len(data)
            self.complete = self._missing <= 0
        elif not self.complete:
            self._tail = (self._tail + data[-1024:])[-1024:]
            self.complete = bool(_LAST_CHUNK.search(self._tail))

    def _read_head(self, head: bytes) -> None:
        status = int(match[1]) if (match := re.match(rb"http/\S+ +(\d{3})", head)) else 0
        if status in (403, 408, 429) or status >= 500:
            self.fail(f"it answered {status}")
        if status in (204, 304) or (self._request or b"").startswith(b"HEAD "):
            self._missing = 0
        elif not re.search(rb"\ntransfer-encoding:.*chunked", head):
            length = re.search(rb"\ncontent-length: *(\d{1,18})", head)
            self._missing, self.complete = int(length[1]) if length else None, not length
