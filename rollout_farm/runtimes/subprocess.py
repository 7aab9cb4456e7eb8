"""Commands as plain processes of this node, in a private folder. It is no isolation."""

import asyncio
import errno
import os
import pwd
import shutil
import stat
import tarfile
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import ClassVar

import xxhash

from rollout_farm.errors import ConfigError, Failure, Unexplained, describe
from rollout_farm.runtimes import leases
from rollout_farm.runtimes.archives import copying_out, unpack
from rollout_farm.runtimes.base import Evidence, Owner, Runtime, Sandbox
from rollout_farm.runtimes.channels import Channel, Supervised
from rollout_farm.runtimes.disk import DiskWatch, space_taken
from rollout_farm.runtimes.jobs import ShellJob
from rollout_farm.runtimes.shell import ShellSandbox
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.spec import Network, SandboxSpec

KILL_TIMEOUT = 30
LEAST_DISK_MB = 1024
PREFIX = "rollout-farm."


class Subprocess(Runtime):
    id: str = "subprocess"
    isolates: ClassVar[bool] = False

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        for key in ("image", "build", "compose", "network", "user"):
            if getattr(spec, key):
                raise ConfigError(
                    f"the task's sandbox sets {key!r}, which the subprocess runtime cannot honour; "
                    "set runtime.id to 'docker' or 'bubblewrap'"
                )
        if spec.workdir and (Path(spec.workdir).is_absolute() or ".." in Path(spec.workdir).parts):
            raise ConfigError(
                f"the task's 'workdir' {spec.workdir!r} is outside the subprocess runtime's private folder; "
                "make it relative, or set runtime.id to 'docker' or 'bubblewrap'"
            )
        return spec

    @asynccontextmanager
    async def open(self, spec: SandboxSpec, owner: Owner) -> AsyncIterator[Sandbox]:
        try:
            folder = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{_label(owner.run)}.{leases.maker()}.")).resolve()
        except OSError as error:
            raise Failure("sandbox", f"cannot make a folder: {describe(error)}") from error
        sandbox = _Folder(folder, spec)
        try:
            for path in (folder / "home", folder / "tmp", Path(sandbox.workdir)):
                path.mkdir(parents=True)
            yield sandbox
        finally:
            await finish(sandbox.close())

    async def reap(self, run: str | None = None) -> int:
        # A dead maker's processes are gone already: their supervisors saw it hang up.
        folders = Path(tempfile.gettempdir()).glob(f"{PREFIX}{'*' if run is None else _label(run)}.*.*")
        orphans = [folder for folder in folders if leases.is_dead(folder.name.split(".")[2])]
        for folder in orphans:
            await asyncio.to_thread(_remove, folder)
        return len(orphans)


class _Folder(ShellSandbox):
    def __init__(self, folder: Path, spec: SandboxSpec) -> None:
        super().__init__(str(folder / "work" / (spec.workdir or "")), spec.env)
        self._folder = folder
        self._supervisors: set[Supervised] = set()
        self._closed = False
        # With no limit, one that fills the disk could not be told from its victims.
        disk_mb = spec.disk_mb or max(LEAST_DISK_MB, shutil.disk_usage(folder).free // 2 >> 20)
        self._disk = DiskWatch(disk_mb, folder, partial(space_taken, [folder]), self._end_commands)

    async def write_file(self, path: str, data: bytes | str, *, mode: int = 0o644) -> None:
        def write(file: Path) -> None:
            file.parent.mkdir(parents=True, exist_ok=True)
            if not file.is_dir():
                file.unlink(missing_ok=True)
            file.write_bytes(data.encode() if isinstance(data, str) else data)
            file.chmod(mode)

        await finish(asyncio.to_thread(write, Path(self._path(path))))

    async def read_file(self, path: str, *, limit: int = 64 << 20) -> bytes:
        def read(file: Path) -> bytes:
            if not stat.S_ISREG(file.stat().st_mode):
                raise OSError(f"{path} is not a plain file")
            with file.open("rb") as stream:
                data = stream.read(limit + 1)
            if len(data) > limit:
                raise OSError(f"{path} holds more than {limit} bytes")
            return data

        with copying_out(path):
            return await asyncio.to_thread(read, Path(self._path(path)))

    async def upload(self, source: Path, destination: str) -> None:
        def copy(target: Path) -> None:
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.copy(source, target)

        await finish(asyncio.to_thread(copy, Path(self._path(destination))))

    async def download(self, source: str, destination: Path, *, service: str = "main", limit: int = 1 << 30) -> None:
        def copy(origin: Path) -> None:
            size = 0

            def bounded(entry: tarfile.TarInfo) -> tarfile.TarInfo:
                nonlocal size
                if (size := size + entry.size) > limit:
                    raise OSError(f"{source} holds more than {limit} bytes")
                return entry

            with tempfile.TemporaryFile() as archive:
                with tarfile.open(fileobj=archive, mode="w") as tar:
                    tar.add(origin.resolve(), "top", filter=bounded)
                unpack(archive, destination, limit)

        self._check(None, service)
        with copying_out(source):
            await finish(asyncio.to_thread(copy, Path(self._path(source))))

    async def set_network(self, network: Network) -> None:
        pass

    async def expose(self, url: str) -> str:
        return url

    async def alive(self) -> bool:
        return not self._closed

    async def evidence(self) -> Evidence:
        # A supervisor's death is none: the commands can kill it, and go on without it.
        if not self._closed:
            await self._disk.check()
        return Evidence(self._disk.outside, self._disk.over_limit)

    async def close(self) -> None:
        self._closed = True
        try:
            await self._disk.close()
            await self._end_commands()
        finally:
            await asyncio.to_thread(_remove, self._folder)

    async def _end_commands(self) -> None:
        await _end(list(self._supervisors))

    async def _start(self, argv: Sequence[str], user: str | None, service: str) -> Channel:
        self._check(user, service)
        try:
            supervisor = Supervised(argv, self._clean_environment())
        except OSError as error:
            # Earlier commands may have used up the user's processes or memory.
            kind = Unexplained if error.errno in (errno.EAGAIN, errno.ENOMEM) else Failure
            raise kind("sandbox", f"a command could not start: {describe(error)}") from error
        self._supervisors.add(supervisor)
        supervisor.ended.add_done_callback(lambda _: self._supervisors.discard(supervisor))
        supervisor.ended.add_done_callback(lambda _: self._disk.sample())
        return supervisor

    async def _kill(self, job: ShellJob, service: str) -> None:
        await _end([supervisor for supervisor in self._supervisors if supervisor is job.channel])

    def _check(self, user: str | None, service: str) -> None:
        if self._closed:
            raise Failure("sandbox", "the sandbox is closed")
        if service != "main":
            raise Failure("sandbox", f"there is no service {service!r}", retry=False)
        if user is not None and user not in (str(os.getuid()), _login()):
            raise Failure("sandbox", f"the subprocess runtime cannot run a command as {user!r}", retry=False)

    def _clean_environment(self) -> Mapping[str, str]:
        return {
            "PATH": os.environ.get("PATH", os.defpath),
            "LANG": "C.UTF-8",
            "HOME": str(self._folder / "home"),
            "TMPDIR": str(self._folder / "tmp"),
        }


async def _end(supervisors: Sequence[Supervised]) -> None:
    for supervisor in supervisors:
        supervisor.hang_up()
    if supervisors and (await asyncio.wait([supervisor.ended for supervisor in supervisors], timeout=KILL_TIMEOUT))[1]:
        raise Unexplained("sandbox", f"a command's processes were still there {KILL_TIMEOUT} s after SIGKILL")


def _login() -> str | None:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return None


def _label(run: str) -> str:
    return xxhash.xxh3_64_hexdigest(run.encode())


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Some tools, such as Go, leave folders that their owner may not write to.
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)
