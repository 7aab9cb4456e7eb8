"""One running copy of a model: its engine's server, as a process tree that cannot outlive us."""

import asyncio
import errno
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from rollout_farm.engines import wire
from rollout_farm.engines.base import Stage
from rollout_farm.engines.gpus import wait_for_gpus
from rollout_farm.engines.health import Health
from rollout_farm.engines.settings import Model
from rollout_farm.engines.vllm.load_warnings import worth_saying
from rollout_farm.engines.weights import Weights, update_replica
from rollout_farm.errors import RunError
from rollout_farm.process import lifetime

T = TypeVar("T")

_GRACE_SECONDS = 5
_PROGRESS_SECONDS = 120
_WARNINGS_SAID = 4
_ERROR_LINE = re.compile(r"(\w+(Error|Exception)|\berror): .*")
_WARNING_LINE = re.compile(r"\bWARNING [\d:. -]+\[[^]]*\] (.*)")
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

log = logging.getLogger(__name__)


async def with_progress(
    starting: Awaitable[T], last_line: Callable[[], Awaitable[str]], name: str, say: Callable[[str], None]
) -> T:
    """A large model takes up to an hour to download and load. Meanwhile, say what its replica last printed."""
    start, said = asyncio.ensure_future(starting), None
    try:
        while not (await asyncio.wait([start], timeout=_PROGRESS_SECONDS))[0]:
            if (line := await last_line()) != said:
                say(f"{name} is still starting, and " + (f"its log says: {line}" if line else "has printed nothing"))
            said = line
        return start.result()
    finally:
        start.cancel()


class Replica:
    """Entering starts the process; `ready` waits until it serves.

    `on_output` gets each line that it prints, with the key blanked, on another thread.
    """

    url: str
    """Where it serves. Of a pipeline's stages, only stage 0 listens."""
    pid: int

    def __init__(
        self,
        model: Model,
        host: str = "127.0.0.1",
        api_key: str | None = None,
        stage: Stage | None = None,
        on_output: Callable[[str], object] | None = None,
    ) -> None:
        self._on_output = on_output
        self._model = model
        self._host = host
        self._api_key = api_key
        self._stage = stage
        self._serves = stage is None or stage.rank == 0
        self._updates = 0
        self._mark = uuid.uuid4().hex
        self._port_closed = False
        self._lines: deque[str] = deque(maxlen=5)
        self._errors: deque[str] = deque(maxlen=4)
        self._warnings: deque[str] = deque(maxlen=100)
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        engine = self._model.plugin
        env = engine.environment(self._host)
        env.pop("VLLM_API_KEY", None)
        env |= {"VLLM_API_KEY": self._api_key} if self._api_key else {}
        await wait_for_gpus(engine.gpu_memory_share, env)
        async with AsyncExitStack() as stack:
            port = self._reserve_port(stack)
            self.url = f"http://[{self._host}]:{port}" if ":" in self._host else f"http://{self._host}:{port}"
            self._http = await stack.enter_async_context(aiohttp.ClientSession())
            self._spawn(engine.command(self._host, port, self._stage), env)
            # Shielded, as a cancellation would withdraw the work while it waits for a thread.
            stack.push_async_callback(lambda: asyncio.shield(asyncio.to_thread(self._terminate)))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def ready(self) -> None:
        deadline = time.monotonic() + self._model.start_timeout
        while not (exit_reason := await self._exit_reason()):
            if not self._serves or await self._request("/health", 5) is not None:
                return
            if time.monotonic() >= deadline:
                seconds = self._model.start_timeout
                raise RunError(
                    f"{self._name} was not ready after {seconds:g} s (model.start_timeout){self._log_tail()}"
                )
            await asyncio.sleep(0.1)
        raise RunError(f"{self._name} did not start: it {exit_reason}")

    async def update(self, weights: Weights) -> list[str]:
        """Load new weights, and give what it warned of. Meanwhile `watch` does not take its silence for a hang."""
        self._warnings.clear()
        self._updates += 1
        try:
            await update_replica(self.url, weights, self._model, self._api_key, self._http)
        finally:
            self._updates -= 1
        warnings = await asyncio.to_thread(worth_saying, list(self._warnings), weights, self._model)
        return warnings[-_WARNINGS_SAID:]

    async def last_line(self) -> str:
        return self._lines[-1] if self._lines else ""

    async def watch(self) -> str:
        """After `ready`: returns, with the reason, once the replica has died or hung."""
        hanging = asyncio.create_task(self._wait_for_hang() if self._serves else asyncio.Event().wait())
        try:
            self._port_closed = False
            while not (exit_reason := await self._exit_reason()):
                # After a crash of its engine, vLLM closes its port at once, but can take minutes to exit.
                if self._port_closed:
                    await asyncio.sleep(1)
                    return f"{self._name} {await self._exit_reason() or f'stopped listening{self._log_tail()}'}"
                if (await asyncio.wait([hanging], timeout=0.1))[0]:
                    return f"{self._name} hung: it made no progress for {hanging.result():.0f} s{self._log_tail()}"
            return f"{self._name} {exit_reason}"
        finally:
            hanging.cancel()

    async def _wait_for_hang(self) -> float:
        health = Health(self._model.hang_timeout, self._model.start_timeout)
        timeout = min(10, self._model.hang_timeout / 4)
        probe: asyncio.Task[str | None] | None = None
        try:
            while not health.hung:
                started = time.monotonic()
                await asyncio.sleep(timeout / 4)
                metrics, state = await asyncio.gather(
                    self._request("/metrics", timeout), self._request("/is_paused", timeout)
                )
                paused = True if self._updates else None if state is None else "true" in state
                answered = False
                if probe and probe.done():
                    answered, probe = probe.result() is not None, None
                health.observe(time.monotonic() - started, metrics, paused, answered)
                if health.wants_probe and probe is None:
                    request = wire.Request([1], wire.Params(max_tokens=1), None, wire.PROBE_PREFIX + uuid.uuid4().hex)
                    probe = asyncio.create_task(self._request(wire.GENERATE, None, msgspec.to_builtins(request)))
            return health.quiet
        finally:
            if probe:
                probe.cancel()

    async def _request(self, path: str, seconds: float | None, body: Any = None) -> str | None:
        try:
            async with self._http.request(
                "POST" if body else "GET",
                self.url + path,
                json=body,
                headers=wire.authorization(self._api_key),
                timeout=aiohttp.ClientTimeout(total=seconds),
            ) as response:
                return await response.text() if response.status == 200 else None
        except (aiohttp.ClientError, OSError) as error:
            self._port_closed |= getattr(error, "errno", None) == errno.ECONNREFUSED
            return None

    @property
    def _name(self) -> str:
        stage = f"stage {self._stage.rank} of " if self._stage else ""
        return f"{stage}the {self._model.engine} replica of {self._model.name}"

    def _reserve_port(self, stack: AsyncExitStack) -> int:
        holder = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((self._host, 0))
        port: int = holder.getsockname()[1]
        # A server takes long to bind. Linux lets it bind beside a socket that does not listen, and gives no one else
        # the port meanwhile.
        if sys.platform != "linux":
            holder.close()
        return port

    def _spawn(self, command: list[str], env: dict[str, str]) -> None:
        # Not asyncio's subprocess: that one is not seen to exit while a grandchild holds its output open.
        self._process = subprocess.Popen(
            lifetime.watched(command, self._mark),
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._reader = threading.Thread(target=self._read_output, name="replica-output", daemon=True)
        self._reader.start()

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while raw := output.readline(1 << 16):
                line = _ESCAPES.sub("", raw.decode(errors="replace")).rstrip().rpartition("\r")[2]
                line = line.replace(self._api_key, "[key]") if self._api_key else line
                if line:
                    self._lines.append(line[:500])
                    if (error := _ERROR_LINE.search(line)) and error[0][:500] not in self._errors:
                        self._errors.append(error[0][:500])
                    if (warning := _WARNING_LINE.search(line)) and warning[1][:500] not in list(self._warnings):
                        self._warnings.append(warning[1][:500])
                    if self._on_output:
                        # Were this thread to end, the replica would block on its next line.
                        with suppress(OSError, ValueError):
                            self._on_output(line)

    async def _exit_reason(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        await asyncio.to_thread(self._reader.join, 0.5)
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        hint = " (as when the node runs out of memory)" if status == -signal.SIGKILL else ""
        return how + hint + self._log_tail()

    def _log_tail(self) -> str:
        """vLLM ends with a traceback that says only "see root cause above", so earlier errors come first."""
        lines = list(self._lines)
        causes = [error for error in list(self._errors) if not any(error in line for line in lines)]
        shown = [*causes, *(["..."] if causes else []), *lines]
        return "; its log says:\n  " + "\n  ".join(shown) if shown else ""

    def _terminate(self) -> None:
        # SIGTERM first, since vLLM then removes its shared memory.
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        if stuck := lifetime.end_session(self.pid, self._mark):
            log.warning("processes %s of %s outlast SIGKILL, and may still hold its GPUs", stuck, self._name)
        self._process.poll()
        assert self._process.stdin is not None
        self._process.stdin.close()
