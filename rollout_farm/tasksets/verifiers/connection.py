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
from rollout_farm.process import lifetime, rpc
from rollout_farm.tasksets.verifiers.bridge import start
from rollout_farm.tasksets.verifiers.bridge.messages import CODEC, Fault, Json

_TRACEBACK_CHARACTERS = 8000
_SECONDS_TO_LOAD = 1800
_SECONDS_TO_CLOSE = 60
_GRACE_SECONDS = 30
"""After we hang up or die, a bridge has this long to delete what it holds at services."""
_MAX_PRINTED = 2000
_NO_REPORTING = {
    "PRIME_RUNS_MODE": "disabled",
    "WANDB_MODE": "disabled",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "ANONYMIZED_TELEMETRY": "false",
}


@dataclass(frozen=True, slots=True)
class BridgeSpec:
    python: Path
    folder: Path
    environment: str
    """The arguments of `bridge.loading.load`, as JSON."""


class Connection:
    def __init__(self, spec: BridgeSpec) -> None:
        self._listeners: dict[str, tuple[asyncio.AbstractEventLoop, rpc.Handler]] = {}
        (ours, theirs), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        with theirs, their_lifeline:
            try:
                process = _start(spec, theirs, their_lifeline)
            except OSError as error:
                ours.close()
                lifeline.close()
                env = json.loads(spec.environment)["env"]
                raise ConfigError(
                    f"cannot run {spec.python}: {error.strerror}. `python` names an interpreter that has verifiers "
                    f"and {env}. Set `package` in its place, or run: uv venv DIR && uv pip install --python DIR PACKAGE"
                ) from None
        self._peer = rpc.Peer(CODEC, self._dispatch)
        self._running = asyncio.run_coroutine_threadsafe(self._peer.run(rpc.streams_of(ours)), _background_loop())
        self._running.add_done_callback(lambda _: _shut_down(lifeline))
        self._exit_report: Future[str] = Future()
        self._exit_report.set_running_or_notify_cancel()
        threading.Thread(target=self._await_end, args=(process, lifeline), daemon=True).start()

    @property
    def alive(self) -> bool:
        return not (self._peer.closed or self._running.done())

    def hang_up(self) -> None:
        self._running.cancel()

    def ask(self, method: str, **arguments: Any) -> Any:
        """A blocking call, for what happens before rollouts. Raises ConfigError."""
        try:
            return self._submit(method, arguments).result(_SECONDS_TO_LOAD)
        except Fault as fault:
            raise ConfigError(fault.message) from None
        except rpc.Closed:
            raise ConfigError(self._why_ended()) from None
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
            failure = kind(component, fault.message, fault.retry)
            if component == "grader" and fault.details:
                failure.cause = f"the environment's grader: {fault.message.partition(':')[0]:.200}"
                failure.traceback = fault.details[-_TRACEBACK_CHARACTERS:]
            raise failure from None
        except rpc.Closed:
            raise Failure("environment", await asyncio.to_thread(self._why_ended)) from None

    def tell(self, method: str, **arguments: Any) -> None:
        """A call whose answer nobody awaits."""
        self._submit(method, arguments)

    async def close(self, name: str) -> list[Json]:
        """End an episode, and give the model calls that it made by itself.

        A bridge that then answers nothing is stuck in someone's code, and is replaced.
        """
        for method in ("close", "describe"):
            try:
                async with asyncio.timeout(_SECONDS_TO_CLOSE):
                    answer = await self.call(method, {}, name=name)
                return answer if isinstance(answer, list) else []
            except Failure:
                return []
            except TimeoutError:
                continue
        self.hang_up()
        return []

    @contextmanager
    def listening(self, name: str, handler: rpc.Handler) -> Iterator[None]:
        """`handler` answers, on the caller's event loop, what the episode `name` asks of us."""
        self._listeners[name] = asyncio.get_running_loop(), handler
        try:
            yield
        finally:
            del self._listeners[name]

    def _submit(self, method: str, arguments: Json) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._peer.call(method, arguments), _background_loop())

    async def _dispatch(self, method: str, arguments: Json) -> Any:
        loop, handler = self._listeners[arguments.pop("name")]

        async def answer() -> Any:
            return await handler(method, arguments)

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(answer(), loop))

    def _await_end(self, process: subprocess.Popen[bytes], lifeline: socket.socket) -> None:
        """Reports the bridge's exit status and the last that it printed."""
        with process, lifeline:
            assert process.stdout is not None
            process.wait()  # It only forks the supervisor.
            tail = b""
            while printed := os.read(process.stdout.fileno(), 1 << 16):
                tail = (tail + printed)[-_MAX_PRINTED:]
            status = lifeline.recv(16).decode() or "unknown"
            self._exit_report.set_result(f"exit status {status}\n{tail.decode(errors='replace')}".strip())

    def _why_ended(self) -> str:
        if self._running.cancelled():
            return "the environment's process stopped answering, and was ended"
        with suppress(TimeoutError):
            return f"the environment's process ended: {self._exit_report.result(5)}"
        return "the environment's process ended"


def connect(spec: BridgeSpec) -> Connection:
    with _connecting:
        if spec not in _connections or not _connections[spec].alive:
            _connections[spec] = Connection(spec)
        return _connections[spec]


def _start(spec: BridgeSpec, connection: socket.socket, lifeline: socket.socket) -> subprocess.Popen[bytes]:
    (spec.folder / spec.python).stat()  # So that a missing interpreter raises here, and not in the supervisor.
    # It gets our variables, since it may need keys for its judges and sandboxes, but not those that choose our modules.
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    variables["PATH"] = os.pathsep.join([str(spec.python.parent), os.environ.get("PATH", os.defpath)])
    return subprocess.Popen(
        lifetime.supervised([str(spec.python), start.__file__], lifeline.fileno(), _GRACE_SECONDS),
        stdin=connection.fileno(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lifeline.fileno()],
        cwd=spec.folder,
        env=variables | _NO_REPORTING | {"ROLLOUT_FARM_ENVIRONMENT": spec.environment},
        start_new_session=True,
    )


def _shut_down(lifeline: socket.socket) -> None:
    """Start the grace period. The exit status can still be read."""
    with suppress(OSError):
        lifeline.shutdown(socket.SHUT_WR)


@functools.cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="verifiers", daemon=True).start()
    return loop


_connections: dict[BridgeSpec, Connection] = {}
_connecting = threading.Lock()
