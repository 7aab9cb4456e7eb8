"""ASGI middleware for `vllm serve --middleware`. It may import nothing of rollout_farm."""

import asyncio
import hmac
import importlib
import os
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

ADAPTER_HEADER = "x-rollout-farm-adapter"
_GENERATE = "/inference/v1/generate"
_OPEN = ("/health", "/metrics")


class RequireKey:
    """vLLM's own check leaves out the routes that pause it, load weights or call its workers."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._key = os.environ.get("VLLM_API_KEY", "")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not self._key or scope["path"] in _OPEN or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error": {"message": "wrong or missing API key"}}'})

    def _has_key(self, scope: Message) -> bool:
        given = dict(scope["headers"]).get(b"authorization", b"")
        return hmac.compare_digest(given, f"Bearer {self._key}".encode())


class SeparateAdapters:
    """On a CPU, requests with an adapter and those without take turns.

    In one batch, vLLM's CPU kernels read "no adapter" (index -1) as "the adapter in the last slot".
    """

    def __init__(self, app: App) -> None:
        self._app = app
        self._on_cpu = importlib.import_module("vllm.platforms").current_platform.is_cpu()
        self._entrance = asyncio.Lock()
        self._empty = asyncio.Event()
        self._inside = 0
        self._adapted = False

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if not self._on_cpu or scope.get("path") != _GENERATE:
            await self._app(scope, receive, send)
            return
        adapted = ADAPTER_HEADER.encode() in dict(scope["headers"])
        # Whoever waits holds the entrance, so that a steady flow of the other kind cannot keep it out.
        async with self._entrance:
            if self._inside and adapted != self._adapted:
                await self._empty.wait()
            self._inside, self._adapted = self._inside + 1, adapted
            self._empty.clear()
        try:
            await self._app(scope, receive, send)
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()
