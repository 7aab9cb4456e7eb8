"""A running container, with its sidecars."""

import errno
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from typing import IO
from weakref import WeakKeyDictionary

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.runtimes.base import Evidence
from rollout_farm.runtimes.channels import Channel
from rollout_farm.runtimes.container import ROOT, Container, NoTar
from rollout_farm.runtimes.docker.engine import Client, is_timeout, status
from rollout_farm.runtimes.docker.faults import Faults, was_dropped
from rollout_farm.runtimes.docker.project import Project, remove_snapshot
from rollout_farm.runtimes.docker.storage import lost_in_commit
from rollout_farm.runtimes.gateway import Gateway
from rollout_farm.runtimes.init import INIT, Init
from rollout_farm.runtimes.jobs import ShellJob
from rollout_farm.runtimes.snapshots import NotCopyable, Snapshot


class DockerSandbox(Container):
    def __init__(
        self, workdir: str, env: dict[str, str], user: str, init: Init, gateway: Gateway, project: Project
    ) -> None:
        super().__init__(workdir, env, user, init, gateway)
        self._project, self._gateway = project, gateway
        self._engine = project.engine
        self._faults = Faults(project)
        self._commands: WeakKeyDictionary[Channel, str] = WeakKeyDictionary()

    def with_agent(self) -> AbstractContextManager[None]:
        return self._idle.kept()

    async def _start(self, argv: Sequence[str], user: str | None, service: str) -> Channel:
        container = self._container(service)
        user = user or (self._user if service == "main" else "")

        def connect(client: Client) -> object:
            made.append(client.exec_create(container, list(argv), stdin=True, user=user)["Id"])
            return client.exec_start(made[0], socket=True)

        made: list[str] = []
        try:
            channel = await self._engine.attach(connect)
        except Failure as failure:
            raise self._classify(failure) from failure.__cause__
        self._commands[channel] = made[0]
        return channel

    def _classify(self, failure: Failure) -> Failure:
        """An engine that refuses, or is slow, may have met what the agent did, as to /etc/passwd or by a fork bomb."""
        if status(failure) or is_timeout(failure):
            return Unexplained("sandbox", failure.message)
        self._note(Evidence(f"the engine could not be reached ({failure.message})"))
        return failure

    async def _check_stream(self, channel: Channel) -> None:
        dropped = False
        with suppress(Failure):  # The sandbox is then gone too, which the caller finds.
            dropped = await self._engine.call(lambda client: was_dropped(client, self._commands[channel]))
        if dropped and await self.alive():
            self._note(Evidence("the engine dropped the stream of a command"))
            raise Failure("sandbox", "the engine dropped the stream of a command")

    async def _explain(self, failure: Unexplained) -> Failure:
        if not (self._evidence or self._init.lost or self._project.is_removed):
            self._note(await self._faults.of_main(is_lost=False))
            if not self._evidence:
                await self.alive()  # If it is just ending, this waits until we have heard.
        return await super()._explain(failure)

    async def _find_fault(self) -> Evidence | None:
        if self._project.is_removed:
            return None
        if self._init.lost:
            return await self._faults.of_main(is_lost=True)
        fault = None if self._init.closed else self._faults.of_memory() or await self._faults.of_sidecars()
        return Evidence(fault) if fault else None

    async def _snapshot(self) -> Snapshot:
        """An image with no name. It has the container's labels, by which `reap` finds it."""

        def commit(client: Client) -> str:
            if volumes := [mount["Destination"] for mount in client.inspect_container(name)["Mounts"] if mount["RW"]]:
                raise NotCopyable(f"its image has the volume {volumes[0]}")
            return str(client.commit(name, pause=False)["Id"])

        name, port = self._container("main"), self._gateway.port_for_copies()
        if path := await lost_in_commit(self._project):
            raise NotCopyable(f"an image cannot hold {path!r}, for its kind, its name or its extended attributes")
        image = await self._engine.call(commit)
        return Snapshot(image, port, partial(remove_snapshot, self._engine, image))

    async def _kill(self, job: ShellJob, service: str) -> None:
        if service == "main":
            await super()._kill(job, service)
            return
        with closing(Init(await self._start(INIT, ROOT, service))) as killer:
            if not await killer.kill(job.mark):
                raise Unexplained("sandbox", f"cannot end a command in the service {service!r}: {killer.error_output}")

    async def _extract(self, archive: IO[bytes], folder: str) -> None:
        try:
            await super()._extract(archive, folder)
        except NoTar:
            archive.seek(0)
            try:
                await self._engine.call(lambda client: client.put_archive(self._container("main"), folder, archive))
            except Failure as failure:
                async with self._explaining():
                    raise self._classify(failure) from failure.__cause__

    async def _archive(self, path: str, archive: IO[bytes], service: str, limit: int) -> None:
        def copy(client: Client) -> None:
            with closing(client.get_archive(container, path)[0]) as chunks:
                while archive.tell() < limit and (chunk := next(chunks, None)):
                    archive.write(chunk)

        # The engine's own copying is slower, and blind to tmpfs, but a sidecar may have stopped or have no shell.
        container = self._container(service)
        if service == "main":
            try:
                return await super()._archive(path, archive, service, limit)
            except NoTar:
                pass
        try:
            await self._engine.call(copy)
        except Failure as failure:
            if status(failure) == 404 and await self.alive():
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", path) from None
            async with self._explaining():
                raise self._classify(failure) from failure.__cause__

    def _container(self, service: str) -> str:
        if service not in self._project.containers:
            raise Failure("sandbox", f"there is no service {service!r}", retry=False)
        return self._project.containers[service]
