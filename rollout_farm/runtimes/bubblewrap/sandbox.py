"""One bubblewrap sandbox. It lasts as long as its first process, which dies with its maker."""

import asyncio
import json
import os
import posixpath
import signal
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import psutil

from rollout_farm.errors import Failure, describe
from rollout_farm.runtimes import leases
from rollout_farm.runtimes.base import Evidence, Owner, Sandbox
from rollout_farm.runtimes.bubblewrap.cgroups import limited
from rollout_farm.runtimes.bubblewrap.fork_server import Bwrap, Confinement, ForkedProcess, ForkServer
from rollout_farm.runtimes.bubblewrap.layout import Layout
from rollout_farm.runtimes.channels import Channel
from rollout_farm.runtimes.container import HOSTNAME, ROOT, ROOT_NAMES, Container, mounts_parents
from rollout_farm.runtimes.docker.compose import Service
from rollout_farm.runtimes.docker.images import Image
from rollout_farm.runtimes.entrypoint import run_entrypoint
from rollout_farm.runtimes.gateway import Gateway
from rollout_farm.runtimes.hosts import Hosts
from rollout_farm.runtimes.init import INIT, Init
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.jobs import VARIABLE_NAME
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.snapshots import Snapshot, snapshot_of
from rollout_farm.runtimes.spec import SandboxSpec

TIMEOUT = 60
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OPTIONS = (
    *(f"--unshare-{kind}" for kind in ("ipc", "net", "pid", "uts")),
    *("--die-with-parent", "--as-pid-1", "--hostname", HOSTNAME, "--chdir", "/"),
    # The first process never uses CAP_SETFCAP. As commands lack it, they cannot trace that process or end it.
    *("--cap-drop", "ALL", "--cap-add", "CAP_KILL", "--cap-add", "CAP_SETFCAP"),
)


@asynccontextmanager
async def open_sandbox(
    program: str, runtime: IsolatedRuntime, layout: Layout, image: Image, spec: SandboxSpec, owner: Owner
) -> AsyncIterator[Sandbox]:
    """`program` is the path of bwrap."""
    label = f"rollout-farm run={owner.run} worker={owner.worker} maker={leases.maker()}"
    stack, snapshot, archive = AsyncExitStack(), snapshot_of(spec), None
    if snapshot:
        archive, first_layout = snapshot.files
        if vars(first_layout) != vars(layout):
            raise Failure("sandbox", "its image or the node's folders have changed since the snapshot")
    try:
        fork_server = await stack.enter_async_context(ForkServer.shared())
        confinement = Confinement(
            await stack.enter_async_context(limited(spec, layout.size_mb)), setuid=bool(spec.image or spec.build)
        )
        bwrap, init, process = await _launch(
            fork_server, layout, [program, *_OPTIONS, *layout.options, *INIT, label], archive, stack
        )
        gateway = Gateway(partial(fork_server.sockets, process), runtime.firewall, runtime.network(spec, "setup"))
        stack.push_async_callback(gateway.close)
        # A shell cannot pass on a name such as `log.level`.
        inherited = {name: value for name, value in image.env.items() if VARIABLE_NAME.fullmatch(name)}
        proxy = await gateway.start([HOSTNAME], snapshot.proxy_port if snapshot else 0)
        env = {"PATH": PATH, **inherited, **spec.env, **proxy}
        workdir = posixpath.join(image.workdir, spec.workdir or image.workdir)
        user = spec.user or image.user or ROOT
        sandbox = _Sandbox(workdir, env, user, init, gateway, fork_server, bwrap, process, confinement, layout)
        stack.push_async_callback(sandbox.close)
        gateway.hosts = stack.enter_context(Hosts.opened(sandbox, Path(f"/proc/self/fd/{process}")))
        await sandbox.prepare(spec)
        await stack.enter_async_context(run_entrypoint(sandbox, spec, image, Service()))
        yield sandbox
    finally:
        await finish(stack.aclose())


class _Sandbox(Container):
    def __init__(
        self,
        workdir: str,
        env: dict[str, str],
        user: str,
        init: Init,
        gateway: Gateway,
        fork_server: ForkServer,
        bwrap: Bwrap,
        process: int,
        confinement: Confinement,
        layout: Layout,
    ) -> None:
        super().__init__(workdir, env, user, init, gateway)
        self._fork_server = fork_server
        self._bwrap = bwrap
        self._process: int | None = process
        self._confinement, self._gateway, self._layout = confinement, gateway, layout
        self._children: set[ForkedProcess] = set()

    async def prepare(self, spec: SandboxSpec) -> None:
        parents = mounts_parents(spec)
        if self._user not in ROOT_NAMES or self._process is None:
            await super().prepare(spec)
        elif (parents or self.workdir != "/") and not snapshot_of(spec):
            # The same as the shell would do, in a fraction of the time.
            await self._fork_server.prepare(self._process, self.workdir, parents)

    async def close(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._process, signal.SIGKILL)
        self._process = None
        if self._children:
            await asyncio.wait([child.ended for child in self._children], timeout=TIMEOUT)

    async def _find_fault(self) -> Evidence | None:
        if self._process is None:
            return None
        try:
            disk = os.statvfs(f"/proc/self/fd/{self._process}/root")
        except OSError:  # It has ended, and bwrap is about to say how.
            await asyncio.wait([self._bwrap.ended], timeout=TIMEOUT)
            is_killed = self._process is not None and self._bwrap.was_killed
            return Evidence(outside="it was killed from outside") if is_killed else None
        # A command that failed for want of room has often removed a small file on its way out.
        if disk.f_bavail <= min(256, disk.f_blocks // 100) or not disk.f_favail:
            size_mb = disk.f_blocks * disk.f_frsize >> 20
            return Evidence(over_limit=f"it filled its disk, which holds {size_mb:,} MB or {disk.f_files:,} files")
        return None

    async def _snapshot(self) -> Snapshot:
        """An archive of the scratch, in a file with no name, which is gone when we are."""

        async def remove() -> None:
            archive.close()

        port = self._gateway.port_for_copies()
        try:
            with ExitStack() as unless_kept, ExitStack() as stack:
                archive = unless_kept.enter_context(tempfile.TemporaryFile(dir=self._layout.scratch))
                first = psutil.Process(int(Path(f"/proc/self/fd/{self._process}").readlink().name))
                stack.callback(os.close, bwrap := os.open(f"/proc/{first.ppid()}", os.O_RDONLY))
                await self._fork_server.pack(bwrap, self._layout, archive.fileno())
                unless_kept.pop_all()
        except (OSError, ValueError, psutil.Error) as error:
            raise Failure("sandbox", f"cannot archive the sandbox's files: {error}") from error
        return Snapshot((archive, self._layout), port, remove)

    async def _start(self, argv: Sequence[str], user: str | None, service: str) -> Channel:
        if service != "main":
            raise Failure("sandbox", f"there is no service {service!r}", retry=False)
        if self._process is None:
            raise Failure("sandbox", "the sandbox is closed")
        try:
            child = await self._fork_server.run(self._process, user or self._user, argv, self._confinement)
        except OSError as error:
            raise Failure("sandbox", f"a command could not start: {describe(error)}") from error
        self._children.add(child)
        child.ended.add_done_callback(lambda _: self._children.discard(child))
        return child


async def _launch(
    fork_server: ForkServer, layout: Layout, argv: list[str], archive: IO[bytes] | None, stack: AsyncExitStack
) -> tuple[Bwrap, Init, int]:
    """Start bwrap. The int is its first process's open /proc folder, which unlike a pid is never reused."""
    try:
        with os.fdopen(os.memfd_create("bwrap"), "rb") as info, ExitStack() as opened:
            # Opened anew, so that each copy reads it from its own position.
            archives = [os.open(f"/proc/self/fd/{archive.fileno()}", os.O_RDONLY)] if archive else []
            for descriptor in archives:
                opened.callback(os.close, descriptor)
            bwrap = await fork_server.launch(layout, argv, info.fileno(), archives)
            stack.push_async_callback(bwrap.kill)
            init = Init(bwrap)
            stack.callback(init.close)
            if not await init.answers():
                if "execvp /bin/sh" in init.error_output:
                    raise Failure("image", f"an image must have /bin/sh: {init.error_output}", retry=False)
                raise Failure("sandbox", f"the sandbox did not start: {init.error_output}")
            pid = json.loads(os.pread(info.fileno(), 4096, 0))["child-pid"]
        process = os.open(f"/proc/{pid}", os.O_RDONLY)
    except OSError as error:
        raise Failure("sandbox", f"the sandbox did not start: {describe(error)}") from error
    stack.callback(os.close, process)
    return bwrap, init, process
