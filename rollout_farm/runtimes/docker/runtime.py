"""The `docker` runtime. No container gets a network of the engine's: sidecars join the loopback of `main`."""

import asyncio
import posixpath
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from rollout_farm.errors import ConfigError
from rollout_farm.runtimes import leases
from rollout_farm.runtimes.base import Owner, Sandbox
from rollout_farm.runtimes.container import HOSTNAME, ROOT
from rollout_farm.runtimes.docker import storage
from rollout_farm.runtimes.docker.builds import obtain
from rollout_farm.runtimes.docker.compose import Service, read_compose
from rollout_farm.runtimes.docker.dockerfile import check_dockerfile
from rollout_farm.runtimes.docker.engine import MAKER_LABEL, RUN_LABEL, Engine
from rollout_farm.runtimes.docker.images import Build, Image
from rollout_farm.runtimes.docker.project import (
    NO_HEALTHCHECK,
    SERVICE_LABEL,
    Project,
    bind,
    remove_container,
    remove_snapshot,
    remove_volume,
)
from rollout_farm.runtimes.docker.pulls import MarkedImages
from rollout_farm.runtimes.docker.sandbox import DockerSandbox
from rollout_farm.runtimes.entrypoint import run_entrypoint
from rollout_farm.runtimes.gateway import Gateway
from rollout_farm.runtimes.hosts import Hosts
from rollout_farm.runtimes.images.pulling import patiently
from rollout_farm.runtimes.images.registries import check_passwords
from rollout_farm.runtimes.init import Init
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.shielding import finish
from rollout_farm.runtimes.snapshots import snapshot_of
from rollout_farm.runtimes.spec import SandboxSpec

CPU_PERIOD = 100_000


class Docker(IsolatedRuntime):
    id: str = "docker"
    pids: PositiveInt | None = 4096
    """A sandbox or sidecar may have this many processes, unless its task sets a limit."""
    disk_mb: PositiveInt | None = 10240
    """A sandbox that writes more than this many megabytes is ended, unless its task sets a limit."""

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        resolved = super().resolve(spec)
        for source in self._sources(resolved, _services(resolved)).values():
            if isinstance(source, Build):
                check_dockerfile(source, under_policy=not self.build_network)
        return resolved

    def can_copy(self, spec: SandboxSpec) -> bool:
        return not (spec.compose or spec.entrypoint)

    async def probe(self) -> None:
        check_passwords(self.registries)
        await Engine(self.host).probe()

    def image_store(self) -> MarkedImages:
        return MarkedImages(Engine(self.host))

    @asynccontextmanager
    async def keep_images(
        self, spec: SandboxSpec, owner: Owner, ahead: asyncio.Semaphore | None = None
    ) -> AsyncIterator[dict[str, Image]]:
        """By service."""
        async with AsyncExitStack() as stack:
            yield {
                name: await stack.enter_async_context(obtain(Engine(self.host), source, owner.run, self, spec, ahead))
                for name, source in self._sources(spec, _services(spec)).items()
            }

    @asynccontextmanager
    async def open(self, spec: SandboxSpec, owner: Owner) -> AsyncIterator[Sandbox]:
        project, services, stack = Project(Engine(self.host), owner), _services(spec), AsyncExitStack()
        images = await patiently(lambda: stack.enter_async_context(self.keep_images(spec, owner)))
        stack.push_async_callback(project.remove)
        try:
            yield await self._start(spec, project, services, images, stack)
        finally:
            await finish(stack.aclose())

    async def reap(self, run: str | None = None) -> int:
        engine = Engine(self.host)
        labels = {"label": MAKER_LABEL if run is None else f"{RUN_LABEL}={run}"}

        def orphans(things: list[Any] | None) -> list[Any]:
            return [thing for thing in things or () if leases.is_dead(thing["Labels"].get(MAKER_LABEL, ""))]

        containers = orphans(await engine.call(lambda client: client.containers(all=True, filters=labels)))
        mains = [container for container in containers if container["Labels"].get(SERVICE_LABEL) == "main"]
        for container in [container for container in containers if container not in mains] + mains:
            await remove_container(engine, container["Id"])
        for volume in orphans((await engine.call(lambda client: client.volumes(labels)))["Volumes"]):
            await remove_volume(engine, volume["Name"])
        for image in orphans(await engine.call(lambda client: client.images(filters=labels))):
            # One with a name is the user's own `docker commit` of a sandbox.
            has_name = any(tag != "<none>:<none>" for tag in image["RepoTags"] or ())
            if image["Labels"].get(SERVICE_LABEL) == "main" and not has_name:
                await remove_snapshot(engine, image["Id"])
        return len(mains)

    def _sources(self, spec: SandboxSpec, services: Mapping[str, Service]) -> dict[str, str | Build]:
        sources: dict[str, str | Build] = {}
        for name, service in services.items():
            source = spec.compose and service.recipe(spec.compose.parent)
            image = service.image and self.images.get(service.image, service.image)
            if name != "main":
                found = source or image
            else:
                found = spec.image or source or (spec.build and Build(spec.build)) or image or self.image
            if not found:
                raise ConfigError(f"{spec.compose}: services.main has no image, nor has the task: set runtime.image")
            sources[name] = found
        return sources

    async def _start(
        self,
        spec: SandboxSpec,
        project: Project,
        services: Mapping[str, Service],
        images: Mapping[str, Image],
        stack: AsyncExitStack,
    ) -> Sandbox:
        main, image = services["main"], images["main"]
        names = [HOSTNAME, *(alias for name, service in services.items() for alias in (name, *service.aliases))]
        if snapshot := snapshot_of(spec):
            image = replace(image, id=snapshot.files)
        init = await self._start_main(spec, project, main, image, names, stack)
        gateway = Gateway(project.sockets, self.firewall, self.network(spec, "setup"))
        stack.push_async_callback(gateway.close)
        proxy = await gateway.start(names, snapshot.proxy_port if snapshot else 0)
        workdir = posixpath.join(image.workdir, spec.workdir or main.working_dir or image.workdir)
        user = spec.user or main.user or image.user or ROOT
        sandbox = DockerSandbox(workdir, main.environment | spec.env | proxy, user, init, gateway, project)
        sandbox.disk = await storage.watch(project, spec.disk_mb)
        stack.push_async_callback(sandbox.disk.close)
        gateway.hosts = stack.enter_context(Hosts.opened(sandbox, project.process))
        await sandbox.prepare(spec)

        once_only = {
            name
            for service in services.values()
            for name, dependency in service.depends_on.items()
            if dependency.condition == "service_completed_successfully"
        }
        for name, service in services.items():
            if name != "main":
                await self._start_sidecar(project, name, service, images[name], proxy)
            else:
                await stack.enter_async_context(run_entrypoint(sandbox, spec, image, main))
            if name in once_only:
                await project.await_completion(name)
            elif name != "main" or service.healthcheck:
                await project.await_health(name, service, images[name])
        return sandbox

    async def _start_main(
        self, spec: SandboxSpec, project: Project, main: Service, image: Image, names: list[str], stack: AsyncExitStack
    ) -> Init:
        host = await _host_config(project, main, spec.cpus, spec.memory_mb, spec.pids)
        host["Mounts"] += [bind(str(path)) for path in dict.fromkeys(spec.mounts)]
        host["ExtraHosts"] = [f"{name}:127.0.0.1" for name in dict.fromkeys(names)]
        host["StorageOpt"] = await storage.quota(project, image.id, spec.disk_mb)
        return await project.start_main(image.id, host, stack)

    async def _start_sidecar(
        self, project: Project, name: str, service: Service, image: Image, proxy: Mapping[str, str]
    ) -> None:
        host = await _host_config(project, service, self.cpus, self.memory_mb, self.pids)
        policy, _, retries = service.restart.partition(":")
        host |= {
            "NetworkMode": f"container:{project.containers['main']}",
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}},
            "RestartPolicy": {"Name": policy, "MaximumRetryCount": int(retries) if retries.isdecimal() else 0},
            "Init": service.init,
        }
        config = {
            "Image": image.id,
            "Entrypoint": service.entrypoint,
            "Cmd": service.command,
            "Env": [f"{key}={value}" for key, value in {**service.environment, **proxy}.items()],
            "User": service.user or "",
            "WorkingDir": service.working_dir or "",
            "OpenStdin": service.stdin_open,
            "Healthcheck": NO_HEALTHCHECK,
            "HostConfig": host,
        }
        container = await project.create(name, config)
        await project.engine.call(lambda client: client.start(container))


def _services(spec: SandboxSpec) -> dict[str, Service]:
    return read_compose(spec.compose, spec.env | spec.compose_variables) if spec.compose else {"main": Service()}


async def _host_config(
    project: Project, service: Service, cpus: float | None, memory_mb: int | None, pids: int | None
) -> dict[str, Any]:
    """The limits apply where the compose file sets none."""
    cpus, memory = service.cpus or cpus, service.mem_limit or (memory_mb or 0) << 20
    mounts = []
    for volume in service.volumes:
        source = await project.volume(volume.source or f"anonymous-{uuid.uuid4().hex[:8]}")
        mounts.append({"Type": "volume", "Source": source, "Target": volume.target, "ReadOnly": volume.read_only})
    return {
        # A quota, since the engine refuses NanoCpus beyond the node's own count.
        "CpuPeriod": CPU_PERIOD if cpus else 0,
        "CpuQuota": max(1000, round(cpus * CPU_PERIOD)) if cpus else 0,
        "Memory": memory,
        "MemorySwap": memory,
        "PidsLimit": service.pids_limit or pids,
        "ShmSize": service.shm_size or 0,
        "CapDrop": list(service.cap_drop),
        "Tmpfs": {path: options for path, _, options in (entry.partition(":") for entry in service.tmpfs)},
        "Mounts": mounts,
    }
