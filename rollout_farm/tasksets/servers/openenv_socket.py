"""The WebSocket that is one OpenEnv episode. The server's HTTP /reset and /step keep no state."""

import asyncio
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from rollout_farm.tasksets.servers.connection import GRACE, MAX_BYTES, Busy, Connection


class Frame(Struct):
    type: str
    data: dict[str, Any]

    @property
    def error(self) -> str | None:
        return str(self.data.get("code")) if self.type == "error" else None

    def __str__(self) -> str:
        return f"{self.error or self.type}: {self.data.get('errors') or self.data.get('message')}"


class Socket:
    def __init__(self, server: Connection) -> None:
        self._server = server
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._reader: asyncio.Task[None] | None = None
        self._frames: asyncio.Queue[str | None] = asyncio.Queue(16)
        self._lock = asyncio.Lock()
        self._in_step = True
        self._was_too_big = False

    async def open(self) -> None:
        """Raises `Busy` if the server is full, which it says only after it has accepted the socket."""
        server = self._server
        async with server.with_timeout("the opening of /ws"):
            try:
                socket = await server.http.ws_connect(
                    f"{server.url}/ws", headers=server.headers, max_msg_size=MAX_BYTES
                )
            except aiohttp.WSServerHandshakeError as error:
                server.raise_if_busy(error.status, "/ws", error.headers.get("retry-after") if error.headers else None)
                # 403 is also what a server says to a WebSocket that it has no route for.
                hint = ": is it an older OpenEnv, or does it need api_key_env?" if error.status < 500 else ""
                raise server.failure(f"refused the WebSocket /ws with {error.status}{hint}", not hint) from None
        self._socket, self._frames = socket, asyncio.Queue(16)
        self._reader = asyncio.create_task(self._read(socket))
        frame = await self.ping()
        if frame.error == "CAPACITY_REACHED":
            await self.close()
            raise Busy(str(frame))
        if frame.error not in (None, "UNKNOWN_TYPE"):
            raise server.failure(f"could not make an environment: {frame}")

    async def ping(self) -> Frame:
        """No environment's code runs for it, yet it counts as activity, which a WebSocket ping does not."""
        return await self.mcp("ping")

    async def mcp(self, method: str) -> Frame:
        return await self.exchange({"type": "mcp", "data": {"jsonrpc": "2.0", "id": 0, "method": method}})

    async def exchange(self, message: dict[str, Any]) -> Frame:
        assert self._socket is not None
        request = f"the message {message['type']!r}"
        async with self._lock, self._server.with_timeout(request):
            # Frames carry no ids, so after one answer is missed, the next could be taken for it.
            if not self._in_step:
                raise self._server.lost("has lost this episode's WebSocket")
            self._in_step = False
            with suppress(aiohttp.ClientError, ConnectionError):  # Its last frame may say why it has closed.
                await self._socket.send_str(msgspec.json.encode(message).decode())
            if (text := await self._frames.get()) is None:
                if self._was_too_big:
                    raise self._server.failure(f"answered {request} with over {MAX_BYTES >> 20} MB")
                raise self._server.lost(f"closed the WebSocket instead of answering {request}")
            self._in_step = True
        return self._server.read(text.encode(), Frame, request)

    async def close(self) -> None:
        socket, reader, self._socket = self._socket, self._reader, None
        if socket is None or reader is None:
            return
        try:
            if self._in_step:
                with suppress(aiohttp.ClientError, ConnectionError):
                    await socket.send_str('{"type": "close"}')
                    await asyncio.wait([reader], timeout=GRACE)  # It hangs up once the place is free.
        finally:
            reader.cancel()
            await socket.close()

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        """Always reading, as only that answers the server's pings while the model thinks."""
        async for message in socket:
            if message.type is not aiohttp.WSMsgType.TEXT:
                self._was_too_big = getattr(message.data, "code", None) == aiohttp.WSCloseCode.MESSAGE_TOO_BIG
                break
            await self._frames.put(message.data)
        await self._frames.put(None)
