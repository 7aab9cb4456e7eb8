"""Pulls or builds an image, unless the engine has it.

A build's commands join the network of an idle container, which has loopback and our gateway, as a sandbox has.
"""

import asyncio
import hashlib
import io
import json
import re
import subprocess
import tarfile
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any

from rollout_farm.errors import BadImage, Failure, describe
from rollout_farm.runtimes.base import Owner
from rollout_farm.runtimes.docker.buildkit import platform_arguments
from rollout_farm.runtimes.docker.dockerfile import Dockerfile, Fetch, may_download
from rollout_farm.runtimes.docker.engine import CALL_TIMEOUT, Client, Engine
from rollout_farm.runtimes.docker.images import Build, Image, follow, inspect, name_of
from rollout_farm.runtimes.docker.project import Project
from rollout_farm.runtimes.docker.pulls import MarkedImages, find, mark, mark_of, pull
from rollout_farm.runtimes.gateway import Gateway
from rollout_farm.runtimes.images import cache
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.once import once, once_blocking
from rollout_farm.runtimes.spec import Network, SandboxSpec
from rollout_farm.text_files import read_text

SHELL_IMAGE = "localhost/rollout-farm:shell"
MAX_REDIRECTS = 10
_REWRITTEN = ".rollout-farm.Dockerfile"


@asynccontextmanager
async def obtain(
    engine: Engine,
    source: str | Build,
    run: str,
    runtime: IsolatedRuntime,
    spec: SandboxSpec,
    ahead: asyncio.Semaphore | None = None,
) -> AsyncIterator[Image]:
    """The image stays until the context ends. Raises RateLimited, for the caller to wait out."""
    name = source if isinstance(source, str) else await asyncio.to_thread(name_of, source)

    def make() -> None:
        with engine.client() as client:
            if find(client, name) is not None:
                return
            with cache.room_for_one(MarkedImages(engine), runtime.image_cache_gb):
                if isinstance(source, str):
                    pull(client, name, runtime.registries)
                else:
                    # A loop of its own, since the build goes on for others when the rollout that began it is cancelled.
                    asyncio.run(_prepare_and_build(engine, run, source, name, runtime, spec))
                    mark(client, name, name)

    async with cache.kept(mark_of(name)):
        image = await engine.call(lambda client: find(client, name))
        if image is None:
            async with cache.turn_to_fetch(MarkedImages(engine), runtime.image_cache_gb, ahead):
                await once(f"{name} at {engine.host}", run, make)
            image = await engine.call(lambda client: find(client, name))
        if image is None:
            raise Failure("image", f"{name} was removed as soon as it was there")
        yield image


async def _prepare_and_build(
    engine: Engine, run: str, build: Build, name: str, runtime: IsolatedRuntime, spec: SandboxSpec
) -> None:
    project = Project(engine, Owner(run, "build"))
    dockerfile = Dockerfile(build, under_policy=not runtime.build_network)
    async with AsyncExitStack() as stack:
        proxy: Mapping[str, str] = {}
        network: tuple[str | None, dict[str, str]] = (runtime.build_network, {})
        text = dockerfile.text
        for base, platform in (dict.fromkeys(dockerfile.copied_from) | dockerfile.bases).items():
            await stack.enter_async_context(cache.kept(mark_of(base)))
            id = await asyncio.to_thread(_pull_base, engine, base, platform, run, runtime)
            if "@" in base:  # The engine does not know it by that name if it came from a mirror.
                text = (text or read_text(build.context / build.dockerfile)).replace(base, id)
            if base in dockerfile.bases and not runtime.build_network:
                await engine.call(partial(_check_triggers, base, id))
        if not runtime.build_network:
            proxy = await _start_gateway(project, runtime, spec, stack)
            network = await engine.call(partial(_network_of, project.containers["main"]))
        for fetch in dockerfile.fetches:
            await _fetch(project, fetch, proxy["http_proxy"], spec.build_timeout)
            stack.push_async_callback(engine.call, partial(_untag, fetch.image))
        for inline in dockerfile.inlines:
            await engine.call(partial(_import_file, io.BytesIO(inline.content), inline.name, inline.mode, inline.image))
            stack.push_async_callback(engine.call, partial(_untag, inline.image))
        for mode, image in dockerfile.contexts.items():
            await engine.call(partial(_import_context, build, mode, image))
            stack.push_async_callback(engine.call, partial(_untag, image))
        # Engines take the proxy variables as arguments that no Dockerfile declares, and keep them out of the image.
        build = replace(build, args={**platform_arguments(), **build.args, **proxy}, text=text)
        await asyncio.to_thread(_build, engine, build, name, spec.build_timeout, *network)


async def _start_gateway(
    project: Project, runtime: IsolatedRuntime, spec: SandboxSpec, stack: AsyncExitStack
) -> Mapping[str, str]:
    """Start the idle container. Returns the proxy's variables."""
    policy = runtime.tighten("setup", spec.build_policy or spec.network.get("setup") or Network(mode="open"))
    stack.push_async_callback(project.remove)
    await project.engine.call(_ensure_shell_image)
    await project.start_main(SHELL_IMAGE, {}, stack)
    gateway = Gateway(project.sockets, runtime.firewall, policy)
    stack.push_async_callback(gateway.close)
    return await gateway.start([])


def _build(
    engine: Engine, build: Build, name: str, timeout: float, network: str | None, query: Mapping[str, str] | None = None
) -> None:
    def start() -> Any:
        with _context(build) as context:
            return client.build(
                fileobj=context,
                custom_context=True,
                tag=name,
                dockerfile=build.dockerfile if build.text is None else _REWRITTEN,
                buildargs=dict(build.args),
                target=build.target,
                network_mode=network,
                timeout=timeout + CALL_TIMEOUT,
                rm=True,
                forcerm=True,
                decode=True,
                use_config_proxy="http_proxy" not in build.args,
            )

    with engine.client() as client:
        client.params = dict(query or {})
        log, problem = follow(client, start, timeout)
        if problem:
            log = re.sub(r"\x1b\[\d*m", "", log)
            client.ping()  # An engine that went away is not the Dockerfile's fault.
            raise BadImage("image", f"{build.context} does not build: {problem}\n{log}".strip(), retry=False)


def _context(build: Build) -> Any:
    """A tar file. The SDK adds a rewritten Dockerfile to `.dockerignore`, which keeps it out of `COPY .`."""
    from docker.utils import tar

    ignore = build.context / f"{build.dockerfile}.dockerignore"
    ignore = ignore if ignore.exists() else build.context / ".dockerignore"
    lines = map(str.strip, read_text(ignore).splitlines() if ignore.exists() else ())
    dockerfile = (build.dockerfile, None) if build.text is None else (_REWRITTEN, build.text)
    return tar(str(build.context), [line for line in lines if line and line[0] != "#"], dockerfile)


def _network_of(container: str, client: Client) -> tuple[str | None, dict[str, str]]:
    """The network mode and the further parameters with which a build joins a container. Podman ignores the mode."""
    if "Podman" not in str(client.version().get("Components")):
        return f"container:{container}", {}
    path = f"/proc/{client.inspect_container(container)['State']['Pid']}/ns/net"
    return None, {"nsoptions": json.dumps([{"Name": "user", "Host": True}, {"Name": "network", "Path": path}])}


def _pull_base(engine: Engine, name: str, platform: str | None, run: str, runtime: IsolatedRuntime) -> str:
    """Gives its id. The builder would pull it too, but with neither our logins nor our mirrors."""

    def make() -> None:
        image = find(client, name)
        if image is None or (platform and client.inspect_image(image.id)["Architecture"] not in platform.split("/")):
            pull(client, name, runtime.registries, platform)

    with engine.client() as client:
        once_blocking(f"{name}{f' for {platform}' if platform else ''} at {engine.host}", run, make)
        if (image := find(client, name)) is None:
            raise Failure("image", f"{name} was removed as soon as it was there")
        return image.id


def _check_triggers(name: str, id: str, client: Client) -> None:
    triggers = (client.inspect_image(id).get("Config") or {}).get("OnBuild") or ()
    if trigger := next(filter(may_download, triggers), None):
        problem = f"{name} has 'ONBUILD {trigger}', by which the engine may download under no policy"
        raise BadImage("image", f"{problem}. If you trust the task, set runtime.build_network", retry=False)


async def _fetch(project: Project, fetch: Fetch, proxy: str, timeout: float) -> None:
    """Download through the gateway, and make an image of the file."""
    import aiohttp

    async with AsyncExitStack() as stack:
        sockets: list[Any] = []
        while len(sockets) <= MAX_REDIRECTS:
            sockets += map(stack.enter_context, await project.sockets())
        content = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=lambda _: sockets.pop()),
            timeout=aiohttp.ClientTimeout(timeout),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
        )
        try:
            async with session, session.get(fetch.url, proxy=proxy, max_redirects=MAX_REDIRECTS) as response:
                if not response.ok:
                    reason = (await response.content.read(300)).decode(errors="replace").strip()
                    may_pass = response.status == 429 or response.status >= 500
                    raise Failure("image", f"cannot ADD {fetch.url}: {response.status} {reason}", may_pass)
                async for chunk in response.content.iter_any():
                    content.write(chunk)
        except (aiohttp.ClientError, OSError) as error:
            is_refused = getattr(error, "status", None) == 403
            raise Failure("image", f"cannot ADD {fetch.url}: {describe(error)}", not is_refused) from error
        content.seek(0)
        if fetch.sha256 and (found := hashlib.file_digest(content, "sha256").hexdigest()) != fetch.sha256:
            raise Failure("image", f"cannot ADD {fetch.url}: its checksum is sha256:{found}", retry=False)
        await project.engine.call(partial(_import_file, content, fetch.name, fetch.mode, fetch.image))


def _import_context(build: Build, mode: int, image: str, client: Client) -> None:
    with _context(build) as context, tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=context) as files, tarfile.open(fileobj=archive, mode="w") as tar:
            for entry in files:
                entry.mode, entry.uid, entry.gid, entry.uname, entry.gname = mode, 0, 0, "", ""
                entry.pax_headers = {}
                tar.addfile(entry, files.extractfile(entry) if entry.isreg() else None)
        _import(archive, image, client)


def _import_file(content: IO[bytes], name: str, mode: int, image: str, client: Client) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = content.seek(0, io.SEEK_END), mode
    content.seek(0)
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.addfile(entry, content)
        _import(archive, image, client)


def _ensure_shell_image(client: Client) -> None:
    """This node's own shell with its libraries, since no other image is sure to be there."""
    if inspect(client, SHELL_IMAGE) is None:
        libraries = subprocess.run(["ldd", "/bin/sh"], capture_output=True, text=True).stdout
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w", dereference=True) as tar:
            for path in {"/bin/sh", *re.findall(r"/\S+", libraries)}:
                tar.add(path)
        _import(archive, SHELL_IMAGE, client)


def _import(archive: IO[bytes], image: str, client: Client) -> None:
    archive.seek(0)
    # Tagged afterwards, since Podman's import ignores a tag.
    made = json.loads(client.import_image_from_data(archive).splitlines()[-1])
    if "error" in made:
        raise Failure("sandbox", f"the engine cannot import {image}: {made['error']}")
    client.tag(made["status"], *image.rsplit(":", 1), force=True)


def _untag(image: str, client: Client) -> None:
    with suppress(OSError):
        client.remove_image(image, force=True)
