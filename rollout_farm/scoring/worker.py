"""A worker process, as its scorer holds it. Killing it ends whatever a hook was doing."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from rollout_farm.errors import describe
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.scoring.channel import Call, Channel, Done, Recipe, SandboxCall, SandboxReply, Started, pack_state
from rollout_farm.scoring.result import Result, failed, not_run
from rollout_farm.tasksets.hooks import Hook

_LOAD_SECONDS = 300
_MAX_PRINTED = 16 << 10


class Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._output, output = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-Pum", "rollout_farm.scoring.child", str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except OSError:
            self._socket.close()
            os.close(self._output)
            raise
        finally:
            theirs.close()
            os.close(output)
        self._channel: Channel | None = None
        self._printed = b""
        self._killed = False
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read_output)

    @property
    def alive(self) -> bool:
        return not self._killed and self._process.poll() is None

    async def call(self, recipe: Recipe, hook: Hook, arguments: dict[str, Any], timeout: float) -> Result:
        """If the hook does not come back, or this is cancelled, the worker is killed."""
        state, sandbox = arguments.pop("state", None), arguments.pop("sandbox", None)
        try:
            packed = None if state is None else pack_state(state)
            call = Call(recipe, hook.name, pickle.dumps(arguments), packed, sandbox.workdir if sandbox else None)
        except Exception as error:
            return not_run(hook, f"cannot be sent its task, which does not pickle: {describe(error)}", retry=False)
        self._printed = b""
        try:
            done = await self._exchange(call, sandbox, timeout)
        except TimeoutError:
            self.kill()
            return failed(hook, f"did not finish in {timeout:g} s", self._log())
        except (EOFError, ConnectionError):
            self.kill()
            return failed(hook, f"ended its process with status {await self.wait()}", self._log())
        except BaseException:
            self.kill()
            raise
        self._read_output()
        done.result.log = "\n".join(filter(None, [done.result.log, self._log()]))
        if state is not None:
            try:
                state.update({key: pickle.loads(data) for key, data in done.changed.items()})
            except Exception as error:
                return failed(hook, f"left a value in its state that cannot be read back: {describe(error)}")
            for key in done.removed:
                state.pop(key, None)
        return done.result

    async def _exchange(self, call: Call, sandbox: Sandbox, timeout: float) -> Done:
        channel = self._channel = self._channel or await Channel.open(self._socket)
        forwarded: dict[int, asyncio.Task[None]] = {}
        channel.post(call)
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                message = await channel.receive()
            async with asyncio.timeout(None if timeout == float("inf") else timeout):
                while isinstance(message, Started | SandboxCall):
                    if isinstance(message, SandboxCall) and message.method:
                        forwarded = {key: task for key, task in forwarded.items() if not task.done()}
                        forwarded[message.id] = asyncio.create_task(_forward(channel, sandbox, message))
                    elif isinstance(message, SandboxCall) and message.id in forwarded:
                        forwarded[message.id].cancel()
                    message = await channel.receive()
        finally:
            for task in forwarded.values():
                task.cancel()
            await asyncio.gather(*forwarded.values(), return_exceptions=True)
        assert isinstance(message, Done)
        return message

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._output, 1 << 20)
            self._printed = (self._printed + data)[-_MAX_PRINTED:]
            if not data:
                asyncio.get_running_loop().remove_reader(self._output)

    def _log(self) -> str:
        return self._printed.decode(errors="replace")

    def kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._read_output()
        asyncio.get_running_loop().remove_reader(self._output)
        os.close(self._output)
        (self._channel or self._socket).close()

    async def wait(self) -> int | None:
        """After `kill`: its exit status, or None if the kernel has not let go of it after some seconds."""
        for _ in range(500):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.01)
        return self._process.returncode


async def _forward(channel: Channel, sandbox: Sandbox, call: SandboxCall) -> None:
    try:
        result = await getattr(sandbox, str(call.method))(*call.args, **call.options)
        channel.post(SandboxReply(call.id, result, None))
    except Exception as error:
        try:
            channel.post(SandboxReply(call.id, None, pickle.loads(pickle.dumps(error))))
        except Exception:
            channel.post(SandboxReply(call.id, None, RuntimeError(describe(error))))
