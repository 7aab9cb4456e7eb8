"""This process's bridges: one for each environment, started when first needed and again after it dies.

Their sockets are served by a thread of their own, as a taskset is asked things both with and without an event loop.
"""

import asyncio
import functools
import json
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from rollout_farm.errors import Component, ConfigError, Failure, Unexplained
from rollout_farm.tasksets.verifiers.bridge import start
from rollout_farm.tasksets.verifiers.bridge.channel import Channel, Closed, Fault, Handler, Json

_SECONDS_TO_LOAD = 1800
_SECONDS_TO_CLOSE = 60
_NO_REPORTING = {
    "PRIME_RUNS_MODE": "disabled",
    "WANDB_MODE": "disabled",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "ANONYMIZED_TELEMETRY": "false",
}


@dataclass(frozen=True, slots=True)
class Recipe:
    python: Path
    folder: Path
    environment: str
    """The arguments of `bridge.loading.load`, as JSON."""


class Connection:
    def __init__(self, recipe: Recipe) -> None:
        self._listeners: dict[str, tuple[asyncio.AbstractEventLoop, Handler]] = {}
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                process = _start(recipe, theirs)
            except OSError as error:
                ours.close()
                env = json.loads(recipe.environment)["env"]
                raise ConfigError(
                    f"cannot run {recipe.python}: {error.strerror}. `python` names an interpreter that has verifiers "
                    f"and {env}. Make one with: uv venv DIR && uv pip install --python DIR verifiers PACKAGE"
                ) from None
        self._channel = Channel(ours, self._dispatch)
        self._running = asyncio.run_coroutine_threadsafe(self._channel.run(), _portal())
        self._last_words: Future[str] = Future()
        self._last_words.set_running_or_notify_cancel()
        threading.Thread(target=self._await_end, args=(process,), daemon=True).start()

    @property
    def alive(self) -> bool:
        return not (self._channel.closed or self._running.done())

    def hang_up(self) -> None:
        self._running.cancel()

    def ask(self, method: str, **arguments: Any) -> Any:
        """A blocking call, for what happens before rollouts. Raises ConfigError."""
        try:
            return self._submit(method, arguments).result(_SECONDS_TO_LOAD)
        except Fault as fault:
            raise ConfigError(fault.message) from None
        except Closed:
            raise ConfigError(self._obituary()) from None
        except TimeoutError:
            self.hang_up()
            raise ConfigError(f"the environment was not loaded after {_SECONDS_TO_LOAD} s") from None

    async def call(self, method: str, logs: dict[str, str], **arguments: Any) -> Any:
        """Raises Failure, and leaves the environment's traceback in `logs`."""
        try:
            return await asyncio.wrap_future(self._submit(method, arguments))
        except Fault as fault:
            logs["traceback"] = fault.details
            component = cast(Component, "environment" if fault.blame == "config" else fault.blame)
            kind = Failure if fault.ours or fault.blame in ("config", "setup") else Unexplained
            raise kind(component, fault.message, fault.retry) from None
        except Closed:
            raise Failure("environment", await asyncio.to_thread(self._obituary)) from None

    def forget(self, name: str) -> None:
        self._submit("close", {"name": name})

    async def close(self, name: str, logs: dict[str, str]) -> None:
        """End an episode. A bridge that then answers nothing is stuck in someone's code, and is replaced."""
        for method in ("close", "describe"):
            try:
                async with asyncio.timeout(_SECONDS_TO_CLOSE):
                    with suppress(Failure):
                        await self.call(method, logs, name=name)
                return
            except TimeoutError:
                continue
        self.hang_up()

    @contextmanager
    def listening(self, name: str, handler: Handler) -> Iterator[None]:
        """`handler` answers, on the caller's event loop, what the episode `name` asks of us."""
        self._listeners[name] = asyncio.get_running_loop(), handler
        try:
            yield
        finally:
            del self._listeners[name]

    def _submit(self, method: str, arguments: Json) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._channel.call(method, **arguments), _portal())

    async def _dispatch(self, method: str, arguments: Json) -> Any:
        loop, handler = self._listeners[arguments.pop("name")]

        async def answer() -> Any:
            return await handler(method, arguments)

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(answer(), loop))

    def _await_end(self, process: subprocess.Popen[bytes]) -> None:
        with process:
            assert process.stderr is not None
            process.wait()
            self._last_words.set_result(process.stderr.read(1 << 16).decode(errors="replace").strip())

    def _obituary(self) -> str:
        if self._running.cancelled():
            return "the environment's process stopped answering, and was ended"
        with suppress(TimeoutError):
            return f"the environment's process ended: {self._last_words.result(5)}"
        return "the environment's process ended"


def connect(recipe: Recipe) -> Connection:
    with _connecting:
        if recipe not in _connections or not _connections[recipe].alive:
            _connections[recipe] = Connection(recipe)
        return _connections[recipe]


def _start(recipe: Recipe, connection: socket.socket) -> subprocess.Popen[bytes]:
    # It gets our variables, since it may need keys for its judges and sandboxes, but not those that choose our modules.
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    variables["PATH"] = os.pathsep.join([str(recipe.python.parent), os.environ.get("PATH", os.defpath)])
    return subprocess.Popen(
        [recipe.python, start.__file__],
        stdin=connection.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd=recipe.folder,
        env=variables | _NO_REPORTING | {"ROLLOUT_FARM_ENVIRONMENT": recipe.environment},
        start_new_session=True,
    )


@functools.cache
def _portal() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="verifiers", daemon=True).start()
    return loop


_connections: dict[Recipe, Connection] = {}
_connecting = threading.Lock()
