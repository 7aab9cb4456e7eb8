"""The containers and volumes of one sandbox, from their creation to their removal."""

import asyncio
import itertools
import os
import socket
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from typing import Any

from rollout_farm.errors import Failure, describe
from rollout_farm.runtimes import leases
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.channels import script
from rollout_farm.runtimes.container import HOSTNAME, ROOT
from rollout_farm.runtimes.docker.compose import Healthcheck, Service
from rollout_farm.runtimes.docker.engine import MAKER_LABEL, RUN_LABEL, WORKER_LABEL, Client, Engine, status
from rollout_farm.runtimes.docker.images import Image
from rollout_farm.runtimes.init import INIT, Init
from rollout_farm.runtimes.namespaces import receive_sockets, sockets_of
from rollout_farm.runtimes.output import Output
from rollout_farm.runtimes.shielding import finish

SERVICE_LABEL = "rollout-farm.service"
NO_HEALTHCHECK = {"Test": ["NONE"]}
COMPLETION_TIMEOUT = 600
REMOVAL_ATTEMPTS = 20
EMPTY_IMAGE = "localhost/rollout-farm:empty"
_EMPTY_TAR = bytes(10240)
_SCRIPT = "(script)"


class Project:
    def __init__(self, engine: Engine, owner: Owner) -> None:
        self.engine = engine
        self.name = f"rollout-farm-{uuid.uuid4().hex[:16]}"
        self.containers: dict[str, str] = {}
        self._numbers = itertools.count()
        self._volumes: set[str] = set()
        self.labels = {RUN_LABEL: owner.run, WORKER_LABEL: owner.worker, MAKER_LABEL: leases.maker()}
        self.began, self.is_removed = time.time(), False
        self.first_pid: int | None = None
        """Of `main`, as the engine counts them."""
        self.process: Path | None = None
        """The /proc folder of the first process of `main`, once `sockets` has found it among ours."""

    @property
    def sidecars(self) -> dict[str, str]:
        return {service: name for service, name in self.containers.items() if service not in ("main", _SCRIPT)}

    async def create(self, service: str, config: Mapping[str, Any]) -> str:
        """`config` is the body of the engine's own request, since the SDK's keywords cover only part of it."""
        # Named and noted beforehand, so that it is removed even if we never hear that it was made.
        name = self.containers[service] = f"{self.name}-{next(self._numbers)}"
        body = {**config, "Labels": {**self.labels, SERVICE_LABEL: service}}
        await self.engine.call(lambda client: client.create_container_from_config(body, name))
        return name

    async def start_main(self, image: str, host: Mapping[str, Any], stack: AsyncExitStack) -> Init:
        """Start `main`, with loopback as its only network. `stack` hangs up on its first process."""
        host = {**host, "NetworkMode": "none", "LogConfig": {"Type": "none"}, "Init": False}
        # With StdinOnce, the container stops by itself when this process dies.
        streams = dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True)
        config = {"Image": image, "Entrypoint": INIT, "Cmd": [self.name], "User": ROOT, "WorkingDir": "/"}
        config["StopSignal"] = "SIGKILL"  # It ignores all others, and an engine that shuts down would wait for it.
        name = await self.create(
            "main", {**config, **streams, "Hostname": HOSTNAME, "Healthcheck": NO_HEALTHCHECK, "HostConfig": host}
        )
        wanted = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
        init = Init(await self.engine.attach(lambda client: client.attach_socket(name, wanted)))
        stack.callback(init.close)
        try:
            await self.engine.call(lambda client: client.start(name))
        except Failure as failure:
            if status(failure) and "/bin/sh" in failure.message:
                raise Failure("image", f"an image must have /bin/sh: {failure.message}", retry=False) from failure
            raise
        if not await init.answers():
            raise Failure("sandbox", f"the container did not start: {init.error_output}")
        return init

    async def volume(self, source: str) -> str:
        name = f"{self.name}-{source}"
        if name not in self._volumes:
            self._volumes.add(name)
            await self.engine.call(lambda client: client.create_volume(name, labels=self.labels))
        return name

    async def remove(self) -> None:
        self.is_removed = True
        # Last in, first out: Podman keeps a container for as long as others use its network.
        async with AsyncExitStack() as removals:
            for name in self._volumes:
                removals.push_async_callback(remove_volume, self.engine, name)
            for name in self.containers.values():
                removals.push_async_callback(remove_container, self.engine, name)

    async def sockets(self) -> list[socket.socket]:
        """New sockets in the network of `main`."""
        pid = (await self._state("main"))["Pid"]
        self.first_pid = self.first_pid or pid
        with suppress(OSError, Failure):
            process = os.open(f"/proc/{pid}", os.O_RDONLY)
            try:
                # The engine's pids may not be ours. The first process has the project's name in its arguments.
                if self.name.encode() in Path(f"/proc/self/fd/{process}/cmdline").read_bytes():
                    self.process = Path(f"/proc/{pid}")
                    os.stat("ns/net", dir_fd=process)
                    return await sockets_of(process)
            finally:
                os.close(process)
        return await receive_sockets(self._send_from_container)

    async def await_health(self, name: str, service: Service, image: Image) -> None:
        """We run the check ourselves: the engine would first wait a whole interval, and Podman needs systemd."""
        check = (service.healthcheck or Healthcheck()).over(image.healthcheck)
        argv, patience = check.argv, check.patience
        if not argv:
            return
        deadline = asyncio.get_running_loop().time() + patience
        while (await self._state(name))["Running"]:
            try:
                async with asyncio.timeout(check.timeout):
                    code, output = await self._check(name, argv)
                if code == 0:
                    return
                verdict = f"its check ended with status {code}: {output}"
            except (TimeoutError, Failure) as error:
                verdict = f"its check did not run to its end: {describe(error)}"
            if asyncio.get_running_loop().time() > deadline:
                raise await self._failure(name, f"is not healthy after {patience:g} s; {verdict}")
            await asyncio.sleep(min(check.interval, 0.5))
        raise await self._failure(name, "ended before it was healthy")

    async def await_completion(self, name: str) -> None:
        try:
            async with asyncio.timeout(COMPLETION_TIMEOUT):
                while (state := await self._state(name))["Running"]:  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
        except TimeoutError:
            raise await self._failure(name, f"has not completed after {COMPLETION_TIMEOUT} s") from None
        if state["ExitCode"]:
            raise await self._failure(name, f"ended with status {state['ExitCode']}")

    async def _state(self, service: str) -> Any:
        return (await self.engine.call(lambda client: client.inspect_container(self.containers[service])))["State"]

    async def _check(self, service: str, argv: list[str]) -> tuple[int, str]:
        """Run a health check without a shell, which a sidecar's image may lack."""
        output = Output(500)
        made = await self.engine.call(lambda client: client.exec_create(self.containers[service], argv))
        with closing(await self.engine.attach(lambda client: client.exec_start(made, socket=True))) as channel:
            await channel.pump(output.add, output.add)
        while True:
            state = await self.engine.call(lambda client: client.exec_inspect(made))
            if not state["Running"] and state["ExitCode"] is not None:
                return state["ExitCode"], output.text().strip()
            await asyncio.sleep(0.05)

    async def _failure(self, service: str, what: str) -> Failure:
        log = b""
        with suppress(Failure):
            log = await self.engine.call(lambda client: client.logs(self.containers[service], tail=30))
        return Failure("sandbox", f"the service {service!r} {what}\n{log[-2000:].decode(errors='replace')}".strip())

    async def _send_from_container(self, mailbox: Path) -> str:
        """For a user who may call the engine but not enter its namespaces."""
        host = {"NetworkMode": f"container:{self.containers['main']}", "CapDrop": ["ALL"]}
        user = f"{os.getuid()}:{os.getgid()}"
        return await self.run_script("sockets.py", [str(mailbox)], user, host, str(mailbox.parent))

    async def run_script(self, file: str, arguments: list[str], user: str, host: dict[str, Any], *seen: str) -> str:
        """What one of our scripts prints, run by our Python in an empty container that can also read `seen`."""

        def ensure_image(client: Client) -> None:
            if not client.images(EMPTY_IMAGE):
                client.import_image_from_data(_EMPTY_TAR, EMPTY_IMAGE)  # Podman ignores a tag that is given apart.

        def run(client: Client) -> str:
            client.start(name)
            client.wait(name, timeout=120)
            return str(client.logs(name).decode(errors="replace"))

        argv = script(file)
        paths = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", os.path.realpath(sys.base_prefix), argv[-1], *seen]
        host = host | {"Mounts": [bind(path) for path in dict.fromkeys(paths) if Path(path).exists()]}
        await self.engine.call(ensure_image)
        config = {"Image": EMPTY_IMAGE, "Entrypoint": [*argv, *arguments], "User": user, "HostConfig": host}
        name = await self.create(_SCRIPT, config)
        try:
            return await self.engine.call(run)
        finally:
            await finish(remove_container(self.engine, name))


def bind(path: str) -> dict[str, Any]:
    return {"Type": "bind", "Source": path, "Target": path, "ReadOnly": True}


async def remove_container(engine: Engine, name: str) -> None:
    for attempts_left in reversed(range(REMOVAL_ATTEMPTS)):
        try:
            await engine.call(lambda client: client.remove_container(name, force=True, v=True))
            return
        except Failure as failure:
            if status(failure) == 404:
                return
            # The engine refuses while another removal is under way, or while the container is stopping by itself.
            if status(failure) is None or not attempts_left:
                raise Failure("sandbox", f"cannot remove the container {name}: {failure.message}") from failure
            await asyncio.sleep(0.25)


async def remove_snapshot(engine: Engine, image: str) -> None:
    try:
        # Pruning would take the task's own image too, if that has lost its name.
        await engine.call(lambda client: client.remove_image(image, noprune=True))
    except Failure as failure:
        if status(failure) != 404:
            raise


async def remove_volume(engine: Engine, name: str) -> None:
    try:
        await engine.call(lambda client: client.remove_volume(name))
    except Failure as failure:
        if status(failure) != 404:
            raise
