"""The scorer's handle on a process that runs isolated hooks. Killing it ends whatever a hook was doing."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from math import isfinite
from typing import Any

from rollout_farm.errors import describe
from rollout_farm.process import lifetime, rpc
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.scoring.messages import CODEC, HookReply, HookRequest, TasksetSpec, pack_state
from rollout_farm.scoring.result import HookResult, failed, not_run
from rollout_farm.tasksets.hooks import Hook

_LOAD_SECONDS = 300
_MAX_PRINTED = 16 << 10


class RewardProcess:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._output, output = os.pipe()
        try:
            self._process = subprocess.Popen(
                lifetime.watched([sys.executable, "-Pum", "rollout_farm.scoring.child", str(theirs.fileno())]),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                stdin=subprocess.PIPE,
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
        self._peer = rpc.Peer(CODEC, self._answer)
        self._running = asyncio.create_task(self._connect())
        self._running.add_done_callback(lambda _: self._socket.close())
        self._sandbox: Sandbox | None = None
        self._printed = b""
        self._killed = False
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read_output)

    @property
    def alive(self) -> bool:
        return not (self._killed or self._peer.closed) and self._process.poll() is None

    async def call(self, taskset: TasksetSpec, hook: Hook, arguments: dict[str, Any], timeout: float) -> HookResult:
        """If the hook does not come back, or this is cancelled, the process is killed."""
        state, sandbox = arguments.pop("state", None), arguments.pop("sandbox", None)
        try:
            packed = None if state is None else pack_state(state)
            request = HookRequest(
                taskset, hook.name, pickle.dumps(arguments), packed, sandbox.workdir if sandbox else None
            )
        except Exception as error:
            return not_run(hook, f"cannot be sent its task, which does not pickle: {describe(error)}", retry=False)
        self._printed = b""
        try:
            reply = await self._run(request, sandbox, timeout)
        except TimeoutError:
            self.kill()
            return failed(hook, f"did not finish in {timeout:g} s", self._log())
        except rpc.Closed:
            self.kill()
            return failed(hook, f"ended its process with status {await self.wait()}", self._log())
        except Exception as error:
            self.kill()
            return failed(hook, f"gave a result that cannot be passed on: {describe(error)}", self._log())
        except BaseException:
            self.kill()
            raise
        self._read_output()
        reply.result.log = "\n".join(filter(None, [reply.result.log, self._log()]))
        return reply.applied(hook, {} if state is None else state)

    async def _connect(self) -> None:
        # From here on the socket is the streams' to close.
        await self._peer.run(rpc.streams_of(socket.socket(fileno=self._socket.detach())))

    async def _run(self, request: HookRequest, sandbox: Sandbox, timeout: float) -> HookReply:
        self._sandbox, self._timeout = sandbox, timeout
        try:
            async with asyncio.timeout(_LOAD_SECONDS) as self._deadline:
                reply: HookReply = await self._peer.call("run", request)
                return reply
        finally:
            self._sandbox = None
            await self._peer.cancel_handlers()

    async def _answer(self, method: str, argument: Any) -> Any:
        if method == "started":
            now = asyncio.get_running_loop().time()
            return self._deadline.reschedule(now + self._timeout if isfinite(self._timeout) else None)
        args, options = argument
        return await getattr(self._sandbox, method)(*args, **options)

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
        self._running.cancel()
        assert self._process.stdin is not None
        self._process.stdin.close()

    async def wait(self) -> int | None:
        """After `kill`: its exit status, or None if the kernel has not let go of it after some seconds."""
        for _ in range(500):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.01)
        return self._process.returncode
