"""The Chrome DevTools Protocol over a pipe: JSON messages, each ended by a zero byte."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, Self

import msgspec

from rollout_farm.dialects.reading import Json, decode
from rollout_farm.errors import ApiError, describe
from rollout_farm.runtimes.base import Process

SECONDS_TO_ANSWER = 120.0
EXITED = "exited"
_LARGEST_MESSAGE = 128 << 20


class BrowserDied(Exception):
    """The browser is of no more use. The message completes "Chromium ..."."""


class CommandRefused(Exception):
    """The browser answered a command with an error."""


class DevTools:
    def __init__(self, process: Process) -> None:
        self.listener: Callable[[str, Json, str], None] = lambda *_: None
        """Is given each event's method, parameters and session. It may raise BrowserDied."""
        self._process = process
        self._numbers = itertools.count(1)
        self._waiting: dict[int, tuple[str, asyncio.Future[Json]]] = {}
        self._notices: set[asyncio.Task[Json]] = set()

    async def __aenter__(self) -> Self:
        self._reading = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in (self._reading, *self._notices):
            task.cancel()

    async def call(self, method: str, session: str = "", /, **params: Any) -> Json:
        """Raises BrowserDied or CommandRefused."""
        number, answer = next(self._numbers), asyncio.get_running_loop().create_future()
        message = {"id": number, "method": method, "params": params} | ({"sessionId": session} if session else {})
        self._waiting[number] = session, answer
        try:
            async with asyncio.timeout(SECONDS_TO_ANSWER):
                await self._process.write(msgspec.json.encode(message) + b"\0")
                await asyncio.wait([answer, self._reading], return_when=asyncio.FIRST_COMPLETED)
        except BrokenPipeError:
            raise BrowserDied(EXITED) from None
        except TimeoutError:
            raise BrowserDied(f"did not answer {method} within {SECONDS_TO_ANSWER:g} s") from None
        finally:
            del self._waiting[number]
        if not answer.done():
            raise BrowserDied(self._reading.result())
        reply: Json = answer.result()
        if "error" in reply:
            raise CommandRefused(reply["error"].get("message"))
        return reply.get("result") or {}

    def notify(self, method: str, session: str, /, **params: Any) -> None:
        """For a listener, which cannot wait. Whatever goes wrong, the next call meets it."""
        notice = asyncio.create_task(self.call(method, session, **params))
        self._notices.add(notice)
        notice.add_done_callback(self._notices.discard)
        notice.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _read(self) -> str:
        """Says why it ended."""
        held = bytearray()
        try:
            while chunk := await self._process.read():
                *ends, rest = chunk.split(b"\0")
                for end in ends:
                    self._receive(decode(bytes(held + end), Json))
                    held.clear()
                held += rest
                if len(held) > _LARGEST_MESSAGE:
                    return f"sent a message of over {_LARGEST_MESSAGE} bytes"
        except BrowserDied as death:
            return str(death)
        except (ApiError, LookupError, TypeError) as error:
            return f"sent what cannot be read: {describe(error)}"
        return EXITED

    def _receive(self, message: Json) -> None:
        if "method" in message:
            params = message.get("params") or {}
            self.listener(message["method"], params, message.get("sessionId", ""))
            if message["method"] == "Target.detachedFromTarget":
                # What a closed tab was asked is never answered.
                for session, answer in self._waiting.values():
                    if session == params["sessionId"] and not answer.done():
                        answer.set_result({"error": {"message": "the tab has closed"}})
        elif (waiting := self._waiting.get(message["id"])) and not waiting[1].done():
            waiting[1].set_result(message)
