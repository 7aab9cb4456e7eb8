"""The `bubblewrap` runtime. A sandbox lasts as long as its first process, which dies with its maker."""

import asyncio
import json
import os
import posixpath
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationInfo, field_validator

from rollout_farm.errors import ConfigError, Failure, describe
from rollout_farm.runtimes import leases
from rollout_farm.runtimes.base import Owner, Sandbox
from rollout_farm.runtimes.bubblewrap.roots import ARCHIVE, FOLDER, find_root
from rollout_farm.runtimes.bubblewrap.usher import Entrant, Usher
from rollout_farm.runtimes.channels import Channel, Child, output_of
from rollout_farm.runtimes.container import HOSTNAME, ROOT, ROOT_NAMES, Container, mounts_parents
from rollout_farm.runtimes.docker.engine import Engine
from rollout_farm.runtimes.gateway import Gateway
from rollout_farm.runtimes.init import INIT, Init
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.jobs import VARIABLE_NAME
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.settings import beside_config

TIMEOUT = 60
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n".encode()


class Bubblewrap(IsolatedRuntime):
    id: str = "bubblewrap"
    limits: Literal["refuse", "ignore"] = "refuse"
    """What to do about CPU, memory and pid limits, which bubblewrap cannot enforce."""

    @field_validator("image", "images")
    @classmethod
    def _anchor_paths(cls, value: Any, info: ValidationInfo) -> Any:
        def anchor(image: str | None) -> str | None:
            if image is None or not image.startswith((FOLDER, ARCHIVE)):
                return image
            kind, _, path = image.partition(":")
            return f"{kind}:{beside_config(Path(path), info)}"

        return {name: anchor(image) for name, image in value.items()} if isinstance(value, dict) else anchor(value)

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        if spec.compose:
            raise ConfigError("the bubblewrap runtime cannot honour the task's 'compose'; set runtime.id to 'docker'")
        spec = super().resolve(spec)
        on_node = spec.image and spec.image.startswith((FOLDER, ARCHIVE))
        if on_node and spec.image not in (self.image, *self.images.values()):
            raise ConfigError(
                f"the task's image {spec.image!r} is a path of the node's, which only the config may name"
            )
        for key in ("cpus", "memory_mb", "pids"):
            if getattr(spec, key) and self.limits == "refuse":
                raise ConfigError(
                    f"the bubblewrap runtime cannot enforce {key!r}; set runtime.limits to 'ignore' to go without"
                )
        return spec

    async def probe(self) -> None:
        with tempfile.TemporaryDirectory() as empty:
            overlay = ["--ro-bind", "/", "/", "--overlay-src", empty, "--tmp-overlay", empty]
            trial = [*_bwrap(), *overlay, "--proc", "/proc", "--dev", "/dev", "/bin/sh", "-c", "echo ok"]
            output = await output_of(trial, TIMEOUT)
        if output != "ok\n":
            raise ConfigError(
                f"bubblewrap does not work on this node ({output.strip() or 'no answer'}). It takes version "
                "0.11 or later, Linux 5.11 or later, and root or unprivileged user namespaces"
            )

    @asynccontextmanager
    async def open(self, spec: SandboxSpec, owner: Owner) -> AsyncIterator[Sandbox]:
        root, image = await find_root(spec, Engine(self.host), owner.run, self)
        stack = AsyncExitStack()
        try:
            usher = await stack.enter_async_context(Usher.shared())
            init, process = await _launch(root, spec, owner, stack)
            gateway = Gateway(partial(usher.sockets, process), self.firewall, self.network(spec, "setup"))
            stack.push_async_callback(gateway.close)
            # A shell cannot pass on a name such as `log.level`.
            inherited = {name: value for name, value in image.env.items() if VARIABLE_NAME.fullmatch(name)}
            env = {"PATH": PATH, **inherited, **spec.env, **await gateway.start([HOSTNAME])}
            workdir = posixpath.join(image.workdir, spec.workdir or image.workdir)
            sandbox = _Sandbox(workdir, env, spec.user or image.user or ROOT, init, gateway, usher, process)
            stack.push_async_callback(sandbox.close)
            await sandbox.prepare(spec)
            yield sandbox
        finally:
            await finish(stack.aclose())

    async def reap(self, run: str | None = None) -> int:
        return 0  # The kernel ends a sandbox with its maker, and its overlay is in memory: nothing can be left.


class _Sandbox(Container):
    def __init__(
        self, workdir: str, env: dict[str, str], user: str, init: Init, gateway: Gateway, usher: Usher, process: int
    ) -> None:
        super().__init__(workdir, env, user, init, gateway)
        self._usher = usher
        self._process: int | None = process
        self._entrants: set[Entrant] = set()

    async def prepare(self, spec: SandboxSpec) -> None:
        parents = mounts_parents(spec)
        if self._user not in ROOT_NAMES or self._process is None:
            await super().prepare(spec)
        elif parents or self.workdir != "/":  # The same as the shell would do, in a fraction of the time.
            await self._usher.prepare(self._process, self.workdir, parents)

    async def close(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._process, signal.SIGKILL)
        self._process = None
        if self._entrants:
            await asyncio.wait([entrant.ended for entrant in self._entrants], timeout=TIMEOUT)

    async def _start(self, argv: Sequence[str], user: str | None, service: str) -> Channel:
        if service != "main":
            raise Failure("sandbox", f"there is no service {service!r}", retry=False)
        if self._process is None:
            raise Failure("sandbox", "the sandbox is closed")
        try:
            entrant = await self._usher.run(self._process, user or self._user, argv)
        except OSError as error:
            raise Failure("sandbox", f"a command could not start: {describe(error)}") from error
        self._entrants.add(entrant)
        entrant.ended.add_done_callback(lambda _: self._entrants.discard(entrant))
        return entrant


def _bwrap() -> list[str]:
    if (program := shutil.which("bwrap")) is None:
        raise ConfigError("the bubblewrap runtime needs the program bwrap on PATH: install the package 'bubblewrap'")
    # Root makes no user namespace, and so keeps all of the image's users.
    user = [] if os.geteuid() == 0 else ["--unshare-user", "--uid", "0", "--gid", "0"]
    namespaces = [f"--unshare-{kind}" for kind in ("ipc", "net", "pid", "uts")]
    capabilities = ["--cap-drop", "ALL", "--cap-add", "CAP_KILL"]
    return [program, *user, *namespaces, "--die-with-parent", "--as-pid-1", *capabilities]


async def _launch(root: Path, spec: SandboxSpec, owner: Owner, stack: AsyncExitStack) -> tuple[Init, int]:
    """The sandbox's first process, and its open /proc folder, which unlike a pid can never come to mean another."""
    with tempfile.TemporaryFile(buffering=0) as hosts, tempfile.TemporaryFile(buffering=0) as info:
        os.pwrite(hosts.fileno(), _HOSTS, 0)
        options = ["--overlay-src", str(root), "--tmp-overlay", "/", "--proc", "/proc", "--dev", "/dev"]
        options += ["--perms", "1777", "--tmpfs", "/dev/shm", "--hostname", HOSTNAME, "--chdir", "/"]
        options += ["--perms", "644", "--bind-data", str(hosts.fileno()), "/etc/hosts", "--info-fd", str(info.fileno())]
        options += [word for mount in spec.mounts for word in ("--ro-bind", str(mount), str(mount))]
        label = f"rollout-farm run={owner.run} worker={owner.worker} maker={leases.maker()}"
        try:
            child = Child([*_bwrap(), *options, *INIT, label], {}, [hosts.fileno(), info.fileno()])
        except (OSError, ConfigError) as error:
            raise Failure("sandbox", f"bwrap did not start: {describe(error)}") from error
        stack.push_async_callback(child.kill)
        init = Init(child)
        stack.callback(init.close)
        if not await init.answers():
            if "execvp /bin/sh" in init.complaint:
                raise Failure("image", f"an image must have /bin/sh: {init.complaint}", retry=False)
            raise Failure("sandbox", f"the sandbox did not start: {init.complaint}")
        pid = json.loads(os.pread(info.fileno(), 4096, 0))["child-pid"]
    process = os.open(f"/proc/{pid}", os.O_RDONLY)
    stack.callback(os.close, process)
    return init, process
