"""A sandbox with a file system and a network of its own, whichever runtime made it."""

import asyncio
import errno
import posixpath
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Protocol

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes.archives import copying_out, pack, unpack
from rollout_farm.runtimes.base import Downloads, Evidence
from rollout_farm.runtimes.channels import Sink
from rollout_farm.runtimes.disk import DiskWatch
from rollout_farm.runtimes.init import Init
from rollout_farm.runtimes.jobs import KILLED, ShellJob, job_line
from rollout_farm.runtimes.output import Output
from rollout_farm.runtimes.shell import ShellSandbox
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.snapshots import LEFT_OUT, SETTLE_SECONDS, NotCopyable, Snapshot, snapshot_of
from rollout_farm.runtimes.spec import Network, SandboxSpec

HOSTNAME = "sandbox"
ROOT = "0:0"
ROOT_NAMES = (ROOT, "0", "root")
FILE_TIMEOUT = 600
TAR_OVERHEAD = 64 << 20

# Scripts that run as root, with the sandbox's user as $0.
_PRELUDE = r"""
PATH=/usr/bin:/bin:$PATH
folders() { [ -d "$1/" ] || { folders "${1%/*}" && { mkdir "$1" && chown "$0" "$1" || [ -d "$1" ]; }; }; }
"""
_PREPARE = 'folders "$1" || exit; shift; for parent; do chmod a+x "$parent" 2>/dev/null; done; :'
_WRITE = 'folders "${1%/*}" && rm -f "$1" && cat >"$1" && chown "$0" "$1" && chmod "$2" "$1"'
_READ = '[ -e "$1" ] || exit 44; [ -f "$1" ] || { echo "it is not a plain file" >&2; exit 1; }; head -c "$2" "$1"'
_EXTRACT = 'folders "$1" && cd "$1" || exit; command -v tar >/dev/null || exit 45; tar -xf -'
_ARCHIVE = r"""
[ -e "$1" ] || exit 44
command -v tar >/dev/null || exit 45
if [ -d "$1" ]; then cd "$1" && tar -cf - .; else cd "${1%/*}/" && tar -chf - -- "${1##*/}"; fi | head -c "$2"
"""
_MISSING, _NO_TAR = 44, 45


class NoTar(Unexplained):
    pass


class Egress(Protocol):
    """How a sandbox reaches the outside: its network policy, and the services that we expose to it."""

    async def set_network(self, network: Network) -> None: ...

    async def expose(self, url: str) -> str: ...

    def downloads(self) -> Mapping[str, Downloads]: ...


class Container(ShellSandbox):
    def __init__(self, workdir: str, env: dict[str, str], user: str, init: Init, egress: Egress) -> None:
        super().__init__(workdir, env)
        self._user = user
        self._init = init
        self._egress = egress
        self._ids = (0, 0)
        self._evidence: Evidence | None = None
        self.disk: DiskWatch | None = None

    async def prepare(self, spec: SandboxSpec) -> None:
        """Check the user, make the workdir, and let every user walk to the mounts, which may be under /root."""
        if self._user not in ROOT_NAMES:
            try:
                ids = await self.exec(["/bin/sh", "-c", "PATH=/usr/bin:/bin:$PATH; id -u; id -g"], workdir="/")
                uid, gid = map(int, ids.stdout.split())
            except (Failure, ValueError) as error:
                message = f"cannot run as the user {self._user!r}: {getattr(error, 'message', error)}"
                raise Failure("sandbox", message, retry=not await self.alive()) from error
            self._ids = (uid, gid)
        parents = mounts_parents(spec)
        if (parents or self.workdir != "/") and not snapshot_of(spec):
            try:
                await self._script(_PREPARE, [self.workdir, *parents])
            except OSError as error:
                retry = bool((await self.evidence()).outside)
                raise Failure("sandbox", f"cannot make the workdir {error}", retry) from error
            except Unexplained as failure:  # Nothing of the agent's has run here yet.
                raise Failure("sandbox", failure.message) from failure

    async def write_file(self, path: str, data: bytes | str, *, mode: int = 0o644) -> None:
        await self._script(_WRITE, [self._path(path), f"{mode:o}"], [data.encode() if isinstance(data, str) else data])

    async def read_file(self, path: str, *, limit: int = 64 << 20) -> bytes:
        async def keep(data: bytes) -> None:
            content.extend(data[: limit + 1 - len(content)])

        content = bytearray()
        await self._script(_READ, [self._path(path), str(limit + 1)], stdout=keep)
        if len(content) > limit:
            raise OSError(f"{path} holds more than {limit} bytes")
        return bytes(content)

    async def upload(self, source: Path, destination: str) -> None:
        target = posixpath.normpath(self._path(destination))
        folder, name = (target, "") if source.is_dir() else posixpath.split(target)
        with tempfile.TemporaryFile() as archive:
            await finish(asyncio.to_thread(pack, source, name, archive, *self._ids))
            await self._extract(archive, folder)

    async def download(self, source: str, destination: Path, *, service: str = "main", limit: int = 1 << 30) -> None:
        with copying_out(source), tempfile.TemporaryFile() as archive:
            await self._archive(self._path(source), archive, service, limit + TAR_OVERHEAD)
            if archive.tell() >= limit + TAR_OVERHEAD:
                raise OSError(f"{source} holds more than {limit} bytes")
            await finish(asyncio.to_thread(unpack, archive, destination, limit))

    async def set_network(self, network: Network) -> None:
        await self._egress.set_network(network)

    async def expose(self, url: str) -> str:
        return await self._egress.expose(url)

    async def alive(self) -> bool:
        return await self._init.answers()

    async def evidence(self) -> Evidence:
        if self.disk:
            await self.disk.check()
            if self.disk.over_limit:  # All else follows from that, our own ending of the sandbox included.
                self._evidence = Evidence(over_limit=self.disk.over_limit)
            elif self.disk.outside:
                self._note(Evidence(self.disk.outside))
        if not self._evidence:
            self._note(await self._find_fault())
        return replace(self._evidence or Evidence(), downloads=self._egress.downloads())

    async def left_out(self) -> tuple[int, str]:
        """How many processes its commands have left running, and the other state that no snapshot holds."""
        result = await self.exec(["/bin/sh", "-c", LEFT_OUT], user=ROOT, workdir="/", timeout=FILE_TIMEOUT)
        count, _, rest = result.stdout.partition("\n")
        return int(count) if count.isdecimal() else -1, rest

    async def snapshot(self, before: tuple[int, str]) -> Snapshot:
        """`before` is what `left_out` gave when the sandbox was new. Raises NotCopyable or Failure."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            is_last, (processes, rest) = time.monotonic() > deadline, await self.left_out()
            if not processes:
                break
            if is_last:
                raise NotCopyable("it left a process running")
            await asyncio.sleep(SETTLE_SECONDS / 4)
        if rest != before[1]:
            raise NotCopyable("it changed /dev, /etc/hosts, /etc/hostname, /etc/resolv.conf or shared memory")
        evidence = await self.evidence()
        faults = (each.fault for each in evidence.downloads.values() if each.failures)
        if fault := evidence.outside or evidence.over_limit or next(faults, None):
            raise NotCopyable(f"something went wrong while it ran: {fault}")
        return await self._snapshot()

    async def _snapshot(self) -> Snapshot:
        raise NotCopyable("this runtime makes no copies")

    def _note(self, found: Evidence | None) -> None:
        """Record evidence of a fault, unless there is some already."""
        self._evidence = self._evidence or found

    async def _find_fault(self) -> Evidence | None:
        """Look for a fault outside, or a limit passed. It is cheap while all is well, and never raises."""
        return None

    async def _run(
        self,
        line: bytes,
        stdin: Iterable[bytes],
        stdout: Sink,
        stderr: Sink,
        timeout: float | None,
        user: str | None,
        service: str = "main",
    ) -> int | None:
        code = await super()._run(line, stdin, stdout, stderr, timeout, user, service)
        if self.disk:
            self.disk.sample()
        return code

    async def _kill(self, job: ShellJob, service: str) -> None:
        if not await self._init.kill(job.mark):
            # The sandbox is gone, or else must go: a command that we cannot kill may not run on into grading.
            self._init.close()

    async def _extract(self, archive: IO[bytes], folder: str) -> None:
        await self._script(_EXTRACT, [folder], iter(partial(archive.read, 1 << 18), b""))

    async def _archive(self, path: str, archive: IO[bytes], service: str, limit: int) -> None:
        """Write at most about `limit` bytes of a tar archive of `path`."""

        async def keep(data: bytes) -> None:
            if archive.tell() < limit:
                archive.write(data)

        await self._script(_ARCHIVE, [path, str(limit)], stdout=keep, service=service)

    async def _script(
        self,
        script: str,
        arguments: Sequence[str],
        stdin: Iterable[bytes] = (),
        stdout: Sink | None = None,
        service: str = "main",
    ) -> None:
        """The first argument is the path that an error names."""
        path, output = arguments[0], Output(2000)
        line = job_line(["/bin/sh", "-c", _PRELUDE + script, "{}:{}".format(*self._ids), *arguments], {}, "/")
        code = await self._run(line, stdin, stdout or output.add, output.add, FILE_TIMEOUT, ROOT, service)
        if code in (None, KILLED):
            what = "broke off" if code else f"took over {FILE_TIMEOUT} s"
            raise await self._explain(Unexplained("sandbox", f"{path}: its transfer {what}"))
        if code == _MISSING:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        if code == _NO_TAR:
            raise NoTar("image", f"{path}: copying it takes tar, which the image lacks", retry=False)
        if code != 0:
            if self.disk and (await self.evidence()).outside and self.disk.outside:
                raise Failure("sandbox", f"{path}: {output.text().strip()}: {self.disk.outside}")
            raise OSError(f"{path}: {output.text().strip()}")


def mounts_parents(spec: SandboxSpec) -> list[str]:
    return sorted({str(parent) for mount in spec.mounts for parent in mount.parents})
