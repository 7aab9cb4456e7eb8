"""Sees the model calls that an environment makes with clients of its own, as for a judge, and changes none of them."""

import contextvars
import functools
import importlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from .messages import Json

_DIALECTS = {"/chat/completions": "chat", "/responses": "responses", "/messages": "messages"}


@dataclass
class CallLog:
    """Of one episode."""

    agents_urls: set[str] = field(default_factory=set)
    """What is sent to these reaches our proxy, which records it."""
    _calls: list[Json] = field(default_factory=list)

    def take(self) -> list[Json]:
        calls, self._calls = self._calls, []
        return [call | {"reply": call["reply"].decode(errors="replace")} for call in calls]

    def watch(self, request: Any, response: Any, started: float, is_streamed: bool) -> None:
        url = str(request.url)
        dialect = next((name for end, name in _DIALECTS.items() if urlsplit(url).path.endswith(end)), None)
        if request.method != "POST" or not dialect or url.startswith(tuple(self.agents_urls)):
            return
        with suppress(ValueError, TypeError, KeyError, RuntimeError):  # Then it was no call of a model.
            body = json.loads(request.body if hasattr(request, "body") else request.content)
            call = {"dialect": dialect, "model": str(body["model"]), "request": body, "status": response.status_code}
            self._calls.append(
                call := call | {"started": started, "seconds": time.time() - started, "reply": bytearray()}
            )
            if not is_streamed:
                call["reply"] = response.content
            elif hasattr(response, "aiter_bytes"):
                _copy_stream(response, call)


current: contextvars.ContextVar[CallLog] = contextvars.ContextVar("calls")


def watch() -> None:
    """Wraps the HTTP libraries that the makers' SDKs use, for the whole process."""
    for name in ("httpx", "httpx2", "requests"):
        with suppress(ImportError):
            library = importlib.import_module(name)
            if name == "requests":
                library.Session.send = _watched(library.Session.send)
            else:
                library.Client.send = _watched(library.Client.send)
                library.AsyncClient.send = _watched_async(library.AsyncClient.send)
    submit = ThreadPoolExecutor.submit

    def submit_in_context(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, contextvars.copy_context().run, function, *args, **kwargs)

    # A blocking judge is often run in a pool, whose threads would not know the episode.
    ThreadPoolExecutor.submit = submit_in_context  # type: ignore[method-assign]


def _watched(send: Any) -> Any:
    @functools.wraps(send)
    def watched(client: Any, request: Any, **options: Any) -> Any:
        started = time.time()
        response = send(client, request, **options)
        if log := current.get(None):
            log.watch(request, response, started, bool(options.get("stream")))
        return response

    return watched


def _watched_async(send: Any) -> Any:
    @functools.wraps(send)
    async def watched(client: Any, request: Any, **options: Any) -> Any:
        started = time.time()
        response = await send(client, request, **options)
        if log := current.get(None):
            log.watch(request, response, started, bool(options.get("stream")))
        return response

    return watched


def _copy_stream(response: Any, call: Json) -> None:
    """The reply grows as the environment reads it."""
    read, read_async = response.iter_bytes, response.aiter_bytes

    def copied(chunk: bytes) -> bytes:
        call["reply"].extend(chunk)
        call["seconds"] = time.time() - call["started"]
        return chunk

    async def copy_async(*args: Any, **kwargs: Any) -> Any:
        async for chunk in read_async(*args, **kwargs):
            yield copied(chunk)

    response.iter_bytes = lambda *args, **kwargs: map(copied, read(*args, **kwargs))
    response.aiter_bytes = copy_async
