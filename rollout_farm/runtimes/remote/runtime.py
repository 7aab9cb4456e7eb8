"""What the runtimes of all services share: their keys, a sandbox's life, and sweeping."""

import asyncio
import importlib
import posixpath
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, ClassVar, get_args
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator

from rollout_farm.errors import ConfigError, Failure, install_command
from rollout_farm.runtimes import leases
from rollout_farm.runtimes.base import Evidence, Owner, Sandbox
from rollout_farm.runtimes.container import ROOT
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.policy import intersect
from rollout_farm.runtimes.remote.bundles import bundle
from rollout_farm.runtimes.remote.relay import Relay, command
from rollout_farm.runtimes.remote.sandbox import RemoteEgress, RemoteSandbox
from rollout_farm.runtimes.remote.service import Machine, SandboxRequest, Service, names_and_ranges
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.spec import Network, Phase, SandboxSpec

RUN_LABEL, NODE_LABEL, MAKER_LABEL = "rollout-farm.run", "rollout-farm.node", "rollout-farm.maker"
PROBE_TIMEOUT = 30

_REFUSED = {
    "pids": "the service cannot limit the number of processes",
    "disk_mb": "the service sizes the disk; under prime, set runtime.disk_gb",
    "deny": "the service cannot keep a denied address out of every policy; use an allowlist in runtime.network",
    "reachable": "a remote sandbox has no way into this node's network",
    "host": "a remote sandbox takes no Docker engine",
    "registries": "the service pulls images by itself",
    "image_cache_gb": "the service keeps the images",
    "build_network": "the service builds images on a network of its own",
}


class Remote(IsolatedRuntime):
    lifetime: int = Field(4 * 3600, ge=60, le=24 * 3600)
    """The service ends a sandbox after this many seconds, whatever has become of its worker. It may be up to a day."""
    starts_per_second: PositiveFloat = 10
    """Each node asks for at most this many sandboxes in a second."""
    public_url: str | None = None
    """Sandboxes reach our proxy and tools at this URL, which has `{host}` and `{port}` in its path. By default they go
    through the relay, and no port of yours is open.
    """

    is_remote = True
    _refused = tuple(_REFUSED)
    sdk: ClassVar[str]
    """The module that `extra` installs."""
    extra: ClassVar[str]
    credentials: ClassVar[str]
    """How a user gives this service's credentials, for an error message."""

    @field_validator(*_REFUSED)
    @classmethod
    def _is_unset(cls, value: Any, info: ValidationInfo) -> Any:
        if value:
            raise ValueError(f"remove this key, as {_REFUSED[str(info.field_name)]}")
        return value

    @field_validator("public_url")
    @classmethod
    def _is_https(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            # An address could be let through only with all its ports.
            names, _ = names_and_ranges(Network.model_construct(mode="allowlist", hosts=(parts.netloc,)))
            is_name = names and "." in parts.netloc and parts.netloc.replace(".", "").replace("-", "").isalnum()
            if parts.scheme != "https" or not is_name or "{port}" not in parts.path or parts.query or parts.fragment:
                example = "https://farm.example.com/{host}/{port}"
                raise ValueError(f"{url!r} should have https, a host name, no port and '{{port}}', as in {example!r}")
        return url

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Service]:
        """Connect to the service. The SDK has been imported by now."""

    @abstractmethod
    def why_refused(self, network: Network) -> str | None:
        """Why the service cannot enforce this policy."""

    async def after_tightening(self, sandbox: Sandbox) -> None:
        """End the connections that the service leaves open."""

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        if spec.compose:
            raise ConfigError(f"the {self.id} runtime runs no compose file, and the task has {spec.compose}")
        if dockerfile := spec.needs.get("ENTRYPOINT"):
            raise ConfigError(f"the {self.id} runtime runs no ENTRYPOINT, and {dockerfile} has one")
        if spec.pids:
            raise ConfigError(f"the {self.id} runtime cannot enforce the task's 'pids'")
        for phase in get_args(Phase):
            self._policy(self.network(spec, phase))
        return super().resolve(spec)

    async def probe(self) -> None:
        deadline = asyncio.timeout(PROBE_TIMEOUT)
        await self._import_sdk()
        try:
            async with deadline, self.connect() as service:
                await service.check()
        except TimeoutError:
            raise ConfigError(f"the {self.id} service does not answer within {PROBE_TIMEOUT} s") from None
        except Failure as failure:
            advice = "" if failure.retry else f" To give this node credentials, {self.credentials}."
            raise ConfigError(f"{failure.message.rstrip('.')}.{advice}") from failure

    @asynccontextmanager
    async def open(self, spec: SandboxSpec, owner: Owner) -> AsyncIterator[Sandbox]:
        await self._import_sdk()
        copies = {mount: await bundle(mount, owner.run) for mount in spec.mounts}
        request = SandboxRequest(
            spec=spec,
            run=owner.run,
            network=self._policy(self.network(spec, "setup")),
            labels={RUN_LABEL: owner.run, NODE_LABEL: leases.node(), MAKER_LABEL: leases.maker()},
            files={path: part for parts in copies.values() for path, part in parts.items()},
        )
        stack, relay, started = AsyncExitStack(), None, time.monotonic()

        def expired() -> str | None:
            return f"runtime.lifetime is {self.lifetime} s" if time.monotonic() - started >= self.lifetime else None

        try:
            service = await stack.enter_async_context(self.connect())
            machine = await stack.enter_async_context(service.create(request))
            relay = Relay(await machine.start(command()))
            stack.push_async_callback(relay.close)
            yield await self._set_up(request, machine, relay, copies, expired)
        except Failure as failure:
            if failure.component != "sandbox" or not (relay and relay.end_reason):
                raise
            reason = expired() or relay.end_reason
            if reason in failure.message:
                raise
            raise type(failure)("sandbox", f"{failure.message}: {reason}", failure.retry) from failure
        finally:
            await finish(stack.aclose())

    async def reap(self, run: str | None = None) -> int:
        await self._import_sdk()
        async with self.connect() as service:
            orphans = [
                id
                async for id, labels in service.find(NODE_LABEL, leases.node())
                if run in (None, labels.get(RUN_LABEL)) and leases.is_dead(labels.get(MAKER_LABEL, ""))
            ]
            for start in range(0, len(orphans), 16):
                await asyncio.gather(*map(service.remove, orphans[start : start + 16]))
        return len(orphans)

    async def _set_up(
        self,
        request: SandboxRequest,
        machine: Machine,
        relay: Relay,
        copies: Mapping[Path, Iterable[str]],
        expired: Callable[[], str | None],
    ) -> Sandbox:
        in_force: Network | None = request.network

        async def enforce(network: Network) -> None:
            nonlocal in_force
            try:
                before, policy = in_force, self._policy(network)
            except ConfigError as error:
                raise Failure("sandbox", str(error), retry=False) from error
            if policy != before:  # Modal limits the rate of changes.
                in_force = None
                await machine.set_network(policy)
                if before is None or (before.mode != "none" and intersect(before, policy) != before):
                    await self.after_tightening(sandbox)
                in_force = policy

        async def fault() -> Evidence | None:
            """Root can kill or garble the relay, so its end alone shows nothing."""
            if not relay.end_reason or relay.closed:
                return None
            if reason := expired():
                return Evidence(reason)
            try:
                return await machine.fault() or (Evidence(relay.end_reason) if relay.link_failed else None)
            except Failure as failure:
                return Evidence(failure.message)

        spec = request.spec
        try:
            workdir = posixpath.join(start := await relay.handshake(), spec.workdir or start)
            egress = RemoteEgress(relay, self.public_url, enforce)
            sandbox = RemoteSandbox(workdir, spec.env, spec.user or machine.user or ROOT, relay, egress, fault)
            for folder, parts in copies.items():
                await sandbox.unpack(folder, list(parts))
        except Failure as failure:
            if failure.component == "image" and spec.mounts:  # So that an agent's probe stops the run.
                raise ConfigError(f"{spec.image or spec.build}: {failure.message}") from failure
            raise
        await sandbox.check_marks()
        await sandbox.prepare(spec)
        return sandbox

    def _policy(self, network: Network) -> Network:
        """What the service is to enforce: `network`, and the way to our proxy."""
        network = Network(mode=network.mode, hosts=network.hosts)
        if self.public_url and network.mode != "open":
            network = Network(mode="allowlist", hosts=(*network.hosts, urlsplit(self.public_url).netloc))
        if reason := self.why_refused(network):
            raise ConfigError(f"the {self.id} runtime cannot enforce this allowlist: {reason}")
        return network if network.hosts or network.mode == "open" else Network(mode="none")

    async def _import_sdk(self) -> None:
        try:
            # It takes a second, and other rollouts are running.
            await asyncio.to_thread(importlib.import_module, self.sdk)
        except ImportError as error:
            raise ConfigError(f"the {self.id} runtime needs its SDK ({error}): {install_command(self.extra)}") from None
