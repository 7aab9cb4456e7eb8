"""The client of `scripts/fork_server.py`. An event loop's open sandboxes share one, which ends with the last."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from rollout_farm.errors import Failure, describe
from rollout_farm.runtimes.bubblewrap.layout import Layout
from rollout_farm.runtimes.bubblewrap.seccomp import RULES
from rollout_farm.runtimes.channels import Descriptor, Pipes, exit_of, pipes, script

TIMEOUT = 120

Request = tuple[Any, ...]
_shared: dict[asyncio.AbstractEventLoop, "ForkServer"] = {}


class Confinement(NamedTuple):
    cgroups: list[str]
    """The files through which a command joins them."""
    setuid: bool
    """Whether the setuid programs of its root file system work, as in a container. It takes root on the node."""


class _Refused(OSError):
    pass


class ForkedProcess(Pipes):
    """A channel to a program that the fork server started. `ended` gives all that came on the lifeline."""

    def __init__(self, lifeline: int, stdin: int, stdout: int, stderr: int) -> None:
        super().__init__(stdin, stdout, stderr)
        self._lifeline = Descriptor(lifeline)
        self.ended = asyncio.create_task(self._read_lifeline())

    async def _read_lifeline(self) -> bytes:
        received = b""
        try:
            while data := await self._lifeline.read():
                received += data
            return received
        finally:
            self._lifeline.close()


class Bwrap(ForkedProcess):
    """A channel to a sandbox's first process."""

    @property
    def was_killed(self) -> bool:
        """Whether bwrap, its parent or the first process has died of a signal that only the node can send them."""
        if not self.ended.done():
            return False
        code = self.ended.result()
        return not code or int(code) < 0 or int(code) == 128 + signal.SIGKILL

    async def kill(self) -> None:
        self.close()
        if not self.ended.done():
            with socket.socket(fileno=os.dup(self._lifeline.fd)) as lifeline:
                lifeline.shutdown(socket.SHUT_WR)
            await asyncio.wait([self.ended], timeout=TIMEOUT)


class ForkServer:
    """Starts sandboxes, and commands in them. `process` is the open /proc folder of a sandbox's first process."""

    def __init__(self) -> None:
        self._sandboxes = 0
        self._lock = asyncio.Lock()
        self._process, self._requests = _start()

    @classmethod
    @asynccontextmanager
    async def shared(cls) -> AsyncIterator["ForkServer"]:
        loop = asyncio.get_running_loop()
        try:
            fork_server = _shared[loop] = _shared.get(loop) or cls()
        except OSError as error:
            raise Failure("sandbox", f"the sandbox did not start: {describe(error)}") from error
        fork_server._sandboxes += 1
        try:
            yield fork_server
        finally:
            fork_server._sandboxes -= 1
            if not fork_server._sandboxes:
                del _shared[loop]
                await fork_server._stop()

    async def launch(self, layout: Layout, argv: Sequence[str], info: int, archives: list[int]) -> Bwrap:
        """Start a sandbox. `argv` is bwrap's, and `info` the file for its `--info-fd`. Raises OSError.

        `archives` may have a file that `pack` wrote, which the sandbox then starts from.
        """
        scratch = (str(layout.scratch), layout.tmpfs_options, layout.folders, layout.files, layout.overlays)
        lifeline, far_end = socket.socketpair()
        with lifeline, far_end:
            with pipes(we_write=(True, False, False)) as (ours, theirs):
                await self._send(("launch", scratch, list(argv)), info, [far_end.fileno(), *theirs, *archives])
            return Bwrap(lifeline.detach(), *ours)

    async def run(self, process: int, user: str, argv: Sequence[str], confinement: Confinement) -> ForkedProcess:
        """Start a command in a sandbox. Raises OSError."""
        with pipes(we_write=(False, True, False, False)) as (ours, theirs):
            await self._send(("run", user, list(argv), RULES, *confinement), process, theirs)
        return ForkedProcess(*ours)

    async def prepare(self, process: int, workdir: str, parents: Sequence[str]) -> None:
        """Make the workdir as root, and let every user walk through `parents`."""
        try:
            await self._call(("prepare", workdir, list(parents)), process)
        except _Refused as error:
            raise Failure("sandbox", f"cannot make the workdir {workdir}: {error}", retry=False) from error
        except OSError as error:
            raise Failure("sandbox", f"cannot make the workdir {workdir}: {describe(error)}") from error

    async def pack(self, bwrap: int, layout: Layout, archive: int) -> None:
        """Write all that a sandbox has written to `archive`. `bwrap` is that program's /proc folder. Raises OSError."""
        await self._call(("pack", str(layout.scratch), layout.written), bwrap, archive)

    async def sockets(self, process: int) -> list[socket.socket]:
        """A few unbound sockets in the sandbox's network."""
        try:
            descriptors = await self._call(("send_sockets",), process)
        except OSError as error:
            raise Failure("sandbox", f"cannot listen in the sandbox's network: {describe(error)}") from error
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]

    async def _call(self, request: Request, process: int, *files: int) -> list[int]:
        """Send a request, and return the descriptors that come with its answer."""
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                await self._send(request, process, [theirs.fileno(), *files])
            loop.add_reader(ours.fileno(), answered.set)
            try:
                async with asyncio.timeout(TIMEOUT):
                    await answered.wait()
            finally:
                loop.remove_reader(ours.fileno())
            answer, descriptors, _, _ = socket.recv_fds(ours, 2000, 16)
        if answer != b".":
            raise _Refused(answer.decode(errors="replace").strip()) if answer else OSError("no answer")
        return descriptors

    async def _send(self, request: Request, process: int, descriptors: list[int]) -> None:
        # The sandbox may close while this waits, and the number `process` then come to mean another.
        process = os.dup(process)
        try:
            async with asyncio.timeout(TIMEOUT), self._lock:
                while True:
                    try:
                        socket.send_fds(self._requests, [marshal.dumps(request)], [process, *descriptors])
                        return
                    except BlockingIOError:
                        await asyncio.sleep(0.005)
                    except ConnectionError:  # It was killed. What it had started goes on.
                        await exit_of(self._process)
                        broken, (self._process, self._requests) = self._requests, _start()
                        broken.close()
        finally:
            os.close(process)

    async def _stop(self) -> None:
        async with self._lock:
            self._requests.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(exit_of(self._process), TIMEOUT)
            self._process.kill()


def _start() -> tuple["subprocess.Popen[bytes]", socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        process = subprocess.Popen(
            [*script("fork_server.py"), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        requests = socket.socket(fileno=ours.detach())
    requests.setblocking(False)
    return process, requests
