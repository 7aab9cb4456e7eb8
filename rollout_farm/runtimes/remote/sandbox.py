"""A sandbox at a service. The service keeps its network policy, and all else goes through the relay."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Downloads, Evidence
from rollout_farm.runtimes.channels import Channel
from rollout_farm.runtimes.container import ROOT, Container
from rollout_farm.runtimes.init import INIT, Init
from rollout_farm.runtimes.remote.relay import Relay
from rollout_farm.runtimes.spec import Network

_UNPACK = 'mkdir -p "$1" && cd "$1" && shift && cat "$@" | tar -xzf - && chmod -R go-w . || exit; rm -f "$@"; :'
_IS_MARKED = 'while read -r line; do case $line in *resident*[0-9]*) exit 0;; esac; done <"$1"; exit 1'


class RemoteEgress:
    def __init__(self, relay: Relay, public_url: str | None, enforce: Callable[[Network], Awaitable[None]]) -> None:
        self._relay = relay
        self._public_url = public_url
        self._enforce = enforce
        self._ports: dict[tuple[str, int], int] = {}
        self._exposing, self._changing = asyncio.Lock(), asyncio.Lock()

    async def set_network(self, network: Network) -> None:
        async with self._changing:
            await self._enforce(network)

    def downloads(self) -> dict[str, Downloads]:
        return {}  # They do not pass through this node.

    async def expose(self, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme != "http" or not parts.hostname:
            raise Failure("sandbox", f"only an http:// URL can be exposed, not {url!r}", retry=False)
        host, port = parts.hostname, parts.port or 80
        if self._public_url:
            base = self._public_url.replace("{host}", host).replace("{port}", str(port))
            return base.rstrip("/") + parts._replace(scheme="", netloc="").geturl()
        async with self._exposing:
            if (host, port) not in self._ports:
                self._ports[host, port] = await self._relay.listen(host, port)
        return parts._replace(netloc=f"127.0.0.1:{self._ports[host, port]}").geturl()


class RemoteSandbox(Container):
    def __init__(
        self,
        workdir: str,
        env: dict[str, str],
        user: str,
        relay: Relay,
        egress: RemoteEgress,
        fault: Callable[[], Awaitable[Evidence | None]],
    ) -> None:
        super().__init__(workdir, env, user, Init(relay.run(INIT, ROOT)), egress)
        self._relay = relay
        self._fault = fault

    async def unpack(self, folder: Path, parts: Sequence[str]) -> None:
        try:
            await self._script(_UNPACK, [str(folder), *parts])
        except OSError as error:
            message = f"cannot copy a mount, which takes tar, gzip and room on the disk: {error}"
            raise Failure("image", message, retry=False) from error

    async def check_marks(self) -> None:
        """The kernel is the service's, and one that hid a job's mark would let it outlive its timeout."""
        try:
            await self._script(_IS_MARKED, ["/proc/self/limits"])
        except OSError as error:
            raise Failure("sandbox", f"its commands could not be killed: no limit shows in {error}", False) from error

    async def _find_fault(self) -> Evidence | None:
        return await self._fault()

    async def _start(self, argv: Sequence[str], user: str | None, service: str) -> Channel:
        if service != "main":
            raise Failure("sandbox", f"there is no service {service!r}", retry=False)
        return self._relay.run(argv, user or self._user)
