"""Calls in both directions over one socket, many at once. Cancelling a call cancels its handler at the other end."""

import asyncio
import itertools
import json
import socket
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

Json = dict[str, Any]
Handler = Callable[[str, Json], Awaitable[Any]]

_MOST_BYTES = 256 << 20


class Fault(Exception):
    """An error that crosses the channel. `blame` is a component, or "config". `ours` says that no agent caused it."""

    def __init__(self, blame: str, message: str, retry: bool = True, details: str = "", ours: bool = False) -> None:
        super().__init__(message)
        self.blame, self.message, self.retry, self.details, self.ours = blame, message, retry, details, ours

    @classmethod
    def of(cls, blame: str, error: BaseException, where: str = "") -> "Fault":
        """Names the first and the last of a chain of exceptions, as verifiers wraps them in ones without a message."""
        chain = causes(error)
        if fault := next((link for link in chain if isinstance(link, Fault)), None):
            return fault
        named = (f"{type(link).__name__}: {link}".removesuffix(": ") for link in (error, chain[-1]))
        message = ", from ".join(dict.fromkeys(named))
        details = "".join(traceback.format_exception(error))
        ours = any(_is_outage(link, blame) for link in chain)
        return cls(blame, f"{where} raised {message}" if where else message, details=details, ours=ours)


class Closed(Exception):
    """The other end has gone."""


def _is_outage(error: BaseException, blame: str) -> bool:
    """A remote sandbox that the agent has wrecked may answer 502, so that counts only from a grader's service."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return (
        status in ((429, 502, 503, 504) if blame == "grader" else (429,))
        or bool(kinds & {"ConnectionRefusedError", "gaierror", "ConnectError", "ClientConnectorError"})
        or ("InfraError" in kinds and "SandboxError" not in kinds)  # By which an environment itself says so.
    )


def causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


class Channel:
    def __init__(self, connection: socket.socket, handle: Handler) -> None:
        self.closed = False
        self._connection, self._handle = connection, handle
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Json]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._connected = asyncio.Event()

    async def run(self) -> None:
        """Until either end closes."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connection)
        self._connected.set()
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    size = int.from_bytes(await reader.readexactly(4), "big")
                    self._receive(json.loads(await reader.readexactly(size)))
        finally:
            self.closed = True
            self._writer.transport.abort()
            for task in self._answering.values():
                task.cancel()
            for reply in self._asked.values():
                if not reply.done():
                    reply.set_exception(Closed())

    async def call(self, method: str, **arguments: Any) -> Any:
        await self._connected.wait()
        if self.closed:
            raise Closed
        number = next(self._numbers)
        self._send({"call": number, "method": method, "arguments": arguments})
        answered = self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            reply = await answered
        except asyncio.CancelledError:
            self._send({"cancel": number})
            raise
        finally:
            del self._asked[number]
        if "fault" in reply:
            raise Fault(*reply["fault"])
        return reply["result"]

    def _send(self, message: Json) -> None:
        """Each call has one message under way, so the callers bound what waits here."""
        data = json.dumps(message).encode()
        if len(data) > _MOST_BYTES:
            raise Fault("environment", f"it would pass {len(data) >> 20} MB at once; the limit is {_MOST_BYTES >> 20}")
        if not self.closed:
            self._writer.write(len(data).to_bytes(4, "big") + data)

    def _receive(self, message: Json) -> None:
        if "call" in message:
            task = self._answering[message["call"]] = asyncio.create_task(self._answer(message))
            task.add_done_callback(lambda _: self._answering.pop(message["call"]))
        elif "cancel" in message:
            if answering := self._answering.get(message["cancel"]):
                answering.cancel()
        elif (reply := self._asked.get(message["reply"])) and not reply.done():
            reply.set_result(message)

    async def _answer(self, call: Json) -> None:
        try:
            self._send({"reply": call["call"], "result": await self._handle(call["method"], call["arguments"])})
        except BaseException as error:
            # A cancellation too: one that the caller did not ask for would leave it waiting.
            fault = Fault.of("environment", error)
            fields = [fault.blame, fault.message, fault.retry, fault.details, fault.ours]
            self._send({"reply": call["call"], "fault": fields})
