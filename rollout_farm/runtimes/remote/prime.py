"""The `prime` runtime, for Prime Intellect's sandboxes."""

import asyncio
import math
import shlex
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from pydantic import PositiveFloat

from rollout_farm.errors import ConfigError, Failure, describe
from rollout_farm.runtimes.base import Evidence, Sandbox
from rollout_farm.runtimes.container import ROOT
from rollout_farm.runtimes.remote.pacing import take_turn
from rollout_farm.runtimes.remote.relay import Link
from rollout_farm.runtimes.remote.runtime import Remote
from rollout_farm.runtimes.remote.service import (
    IDLE,
    TIMEOUT,
    Machine,
    SandboxRequest,
    SdkLink,
    Service,
    names_and_ranges,
)
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.spec import Network, SandboxSpec

if TYPE_CHECKING:
    from prime_sandboxes import AsyncSandboxClient, AsyncSandboxProcess

START_TIMEOUT = 900
MAX_HOSTS = 1024
MAX_UPLOADS = 4
_PATH = "/usr/bin:/bin:/usr/local/bin"

# Kills each process of a command's (it bears a mark: see jobs.py) that has a connection to another machine.
_HANG_UP = r"""
sub lines { open my $file, '<', shift or return; <$file> }
for (map { lines("/proc/net/$_") } qw(tcp tcp6 udp udp6)) {
    my ($here, $there, $inode) = (split)[1, 2, 9];
    s/:.*// for $here, $there;
    next if $there eq $here || $there =~ /^(0+|(0{16}FFFF0000)?.{6}7F|0{24}01000000)$/;
    $outward{"socket:[$inode]"} = 1;
}
for my $pid (map { m{(\d+)$} } glob '/proc/[0-9]*') {
    next if !grep { /^Max resident set +\d/ } lines("/proc/$pid/limits");
    kill KILL => $pid if grep { $outward{readlink $_} } glob "/proc/$pid/fd/*";
}
"""

_clients: "dict[asyncio.AbstractEventLoop, _Client]" = {}


class Prime(Remote):
    id: str = "prime"
    disk_gb: PositiveFloat | None = None
    """A sandbox's disk has this many gigabytes, unless its task sets `disk_mb`. By default it has the SDK's 5."""

    sdk, extra = "prime_sandboxes", "prime"
    credentials = "set PRIME_API_KEY, or run `prime login`"

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        spec = super().resolve(spec)
        if not spec.image:
            raise ConfigError(
                f"the prime runtime builds no Dockerfile: push the image of {spec.build} with `prime images push`, "
                "and name it in the task"
            )
        return spec

    def why_refused(self, network: Network) -> str | None:
        if len(network.hosts) > MAX_HOSTS:
            return f"Prime takes at most {MAX_HOSTS} hosts, not {len(network.hosts)}"
        return next((f"{host} is IPv6, which Prime does not take" for host in network.hosts if ":" in host), None)

    async def after_tightening(self, sandbox: Sandbox) -> None:
        result = await sandbox.exec(["perl", "-e", _HANG_UP], user=ROOT, workdir="/", env={"PATH": _PATH})
        if result.exit_code != 0:
            raise Failure("sandbox", f"cannot end the connections that the policy forbids: {result.stderr.strip()}")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Service]:
        """A worker's sandboxes share one client, which pools their connections and batches their polls."""
        import prime_sandboxes

        loop = asyncio.get_running_loop()
        if loop not in _clients:
            async with _calling("read its settings"):
                _clients[loop] = _Client(prime_sandboxes.AsyncSandboxClient())
        shared = _clients[loop]
        shared.users += 1
        try:
            yield _Service(self, shared)
        finally:
            shared.users -= 1
            if not shared.users:
                del _clients[loop]
                await finish(shared.sdk.aclose())


class _Client:
    def __init__(self, sdk: "AsyncSandboxClient") -> None:
        self.sdk = sdk
        self.users = 0
        self.uploads = asyncio.Semaphore(MAX_UPLOADS)


class _Service:
    def __init__(self, runtime: Prime, client: _Client) -> None:
        self._runtime = runtime
        self._sdk, self._uploads = client.sdk, client.uploads

    async def check(self) -> None:
        if not self._sdk.client.api_key:
            raise Failure("sandbox", "Prime has been given no API key", retry=False)
        async with _calling("list sandboxes"):
            await self._sdk.list(per_page=1)

    @asynccontextmanager
    async def create(self, request: SandboxRequest) -> AsyncIterator[Machine]:
        from prime_sandboxes import CreateSandboxRequest, StartCommand

        machine: _Machine | None = None

        async def ask() -> None:
            nonlocal machine
            async with _calling("create a sandbox"):
                machine = _Machine(self._sdk, (await self._sdk.create(body)).id)

        spec, runtime = request.spec, self._runtime
        body = CreateSandboxRequest(
            name=f"rollout-farm-{uuid.uuid4().hex[:12]}",
            docker_image=spec.image,
            checkpoint_id=None,
            start_command=StartCommand(executable=IDLE[0], args=list(IDLE[1:])),
            cpu_cores=spec.cpus or 1,
            memory_gb=(spec.memory_mb or 1024) / 1024,
            disk_size_gb=spec.disk_mb / 1024 if spec.disk_mb else runtime.disk_gb,
            timeout_minutes=math.ceil(runtime.lifetime / 60),
            labels=[f"{key}={value}" for key, value in request.labels.items()],
            network_allowlist=None if request.network.mode == "open" else _hosts(request.network),
        )
        await take_turn("prime", runtime.starts_per_second)
        try:
            await finish(ask())
            assert machine is not None
            await machine.wait(spec.build_timeout)
            for path, file in request.files.items():
                async with self._uploads, _calling("take a mount's files", START_TIMEOUT):
                    await self._sdk.upload_file(machine.id, path, str(file))
            yield machine
        finally:
            if machine is not None:
                await finish(self._discard(machine))

    async def find(self, key: str, value: str) -> AsyncIterator[tuple[str, Mapping[str, str]]]:
        cursor = None
        while True:
            async with _calling("list sandboxes"):
                page = await self._sdk.list(labels=[f"{key}={value}"], exclude_terminated=True, cursor=cursor)
            for sandbox in page.sandboxes:
                yield sandbox.id, dict(label.partition("=")[::2] for label in sandbox.labels)
            if not page.next_cursor or page.next_cursor == cursor:
                return
            cursor = page.next_cursor

    async def remove(self, id: str) -> None:
        try:
            async with _calling("remove a sandbox"):
                await self._sdk.delete(id)
        except Failure as failure:
            if "HTTP 404" not in failure.message:
                raise

    async def _discard(self, machine: "_Machine") -> None:
        try:
            if machine.process:
                async with _calling("let go of a sandbox"):
                    await machine.process.detach()
        finally:
            await self.remove(machine.id)


class _Machine:
    def __init__(self, sdk: "AsyncSandboxClient", id: str) -> None:
        self._sdk, self.id = sdk, id
        self.user: str | None = None
        self.process: AsyncSandboxProcess | None = None

    async def wait(self, build_timeout: float) -> None:
        """On its first use, Prime makes a machine's disk of an image."""
        async with _calling("start the sandbox", START_TIMEOUT + build_timeout):
            await self._sdk.wait_for_creation(self.id, 150, image_build_timeout_seconds=math.ceil(build_timeout))
            uid = int((await self._sdk.execute_command(self.id, "echo $UID")).stdout)
        self.user = str(uid) if uid else None

    async def start(self, argv: Sequence[str]) -> Link:
        async def ask() -> None:
            async with _calling("start the sandbox"):
                self.process = await self._sdk.open_process(self.id, f"exec {shlex.join(argv)}", user="root")

        await finish(ask())  # Cancelled halfway, the SDK keeps its connection.
        assert self.process is not None
        return SdkLink(self.process.write_stdin, self.process.stdout, self.process.stderr)

    async def set_network(self, network: Network) -> None:
        async with _calling("change the network policy"):
            if network.mode == "none":
                status = await self._sdk.set_network(self.id, deny=["*"])
            else:
                status = await self._sdk.set_network(self.id, allow=_hosts(network) or ["*"])
            pause = 0.1
            while not status.applied:
                await asyncio.sleep(pause := min(2 * pause, 5))
                status = await self._sdk.get_network(self.id)

    async def fault(self) -> Evidence | None:
        async with _calling("tell what became of the sandbox"):
            sandbox = await self._sdk.get(self.id)
        if sandbox.error_type == "OOM_KILLED":
            return Evidence(over_limit="Prime ended it at its memory limit")
        if sandbox.status == "RUNNING" or (sandbox.exit_code is not None and sandbox.status != "TIMEOUT"):
            return None
        return Evidence(f"Prime ended it ({sandbox.error_type or sandbox.status})")


@asynccontextmanager
async def _calling(purpose: str, seconds: float = TIMEOUT) -> AsyncIterator[None]:
    from prime_sandboxes import PaymentRequiredError, SandboxDiskFullError, SandboxImagePullError, UnauthorizedError

    try:
        async with asyncio.timeout(seconds):
            yield
    except SandboxImagePullError as error:
        raise Failure("image", f"Prime could not pull the image: {error}", retry=False) from error
    except SandboxDiskFullError as error:
        reason = "the sandbox's disk is full; raise runtime.disk_gb"
        raise Failure("sandbox", f"Prime could not {purpose}: {reason}", retry=False) from error
    except Exception as error:
        # The SDK has one class for most answers, and gives their status only in its text.
        refused = str(error).startswith(("HTTP 400", "HTTP 403", "HTTP 422"))
        lasting = refused or isinstance(error, PaymentRequiredError | UnauthorizedError)
        reason = f"not done after {seconds:g} s" if isinstance(error, TimeoutError) else describe(error)
        raise Failure("sandbox", f"Prime could not {purpose}: {reason}", not lasting) from error


def _hosts(network: Network) -> list[str]:
    names, ranges = names_and_ranges(network)
    return names + ranges
