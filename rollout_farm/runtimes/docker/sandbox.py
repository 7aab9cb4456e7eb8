"""A running container, with its sidecars."""

import errno
from collections.abc import Sequence
from contextlib import closing
from typing import IO

from rollout_farm.errors import Failure
from rollout_farm.runtimes.channels import Channel
from rollout_farm.runtimes.container import ROOT, Container, NoTar
from rollout_farm.runtimes.docker.engine import Client, status
from rollout_farm.runtimes.docker.project import Project
from rollout_farm.runtimes.gateway import Gateway
from rollout_farm.runtimes.init import INIT, Init
from rollout_farm.runtimes.jobs import Job


class DockerSandbox(Container):
    def __init__(
        self, workdir: str, env: dict[str, str], user: str, init: Init, gateway: Gateway, project: Project
    ) -> None:
        super().__init__(workdir, env, user, init, gateway)
        self._project = project
        self._engine = project.engine

    async def _start(self, argv: Sequence[str], user: str | None, service: str) -> Channel:
        container = self._container(service)
        user = user or (self._user if service == "main" else "")

        def connect(client: Client) -> object:
            return client.exec_start(client.exec_create(container, list(argv), stdin=True, user=user), socket=True)

        return await self._engine.attach(connect)

    async def _kill(self, job: Job, service: str) -> None:
        if service == "main":
            await super()._kill(job, service)
            return
        with closing(Init(await self._start(INIT, ROOT, service))) as killer:
            if not await killer.kill(job.mark):
                raise Failure("sandbox", f"cannot end a command in the service {service!r}: {killer.complaint}")

    async def _extract(self, archive: IO[bytes], folder: str) -> None:
        try:
            await super()._extract(archive, folder)
        except NoTar:
            archive.seek(0)
            await self._engine.call(lambda client: client.put_archive(self._container("main"), folder, archive))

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
            raise

    def _container(self, service: str) -> str:
        if service not in self._project.containers:
            raise Failure("sandbox", f"there is no service {service!r}", retry=False)
        return self._project.containers[service]
