"""The `modal` runtime."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pydantic import PositiveFloat

from rollout_farm.errors import ConfigError, Failure, describe
from rollout_farm.runtimes.base import Evidence
from rollout_farm.runtimes.remote.pacing import take_turn
from rollout_farm.runtimes.remote.relay import IDLE_TIMEOUT, Link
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
from rollout_farm.text_files import read_text

if TYPE_CHECKING:
    import modal

APP = "rollout-farm"
START_TIMEOUT = 900
MAX_IMAGES = 1024

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = re.compile(rf"(\*\.)?({_LABEL}\.)+{_LABEL}")
_images: "WeakKeyDictionary[asyncio.AbstractEventLoop, dict[object, asyncio.Task[tuple[modal.App, modal.Image]]]]"
_images = WeakKeyDictionary()


class Modal(Remote):
    id: str = "modal"
    starts_per_second: PositiveFloat = 40
    """Each node asks for at most this many sandboxes in a second."""

    sdk = extra = "modal"
    credentials = "set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET, or run `modal token new`"

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        spec = super().resolve(spec)
        if spec.image or not spec.build:
            return spec
        return spec.model_copy(update={"user": spec.user or _last_user(spec.build / "Dockerfile")})

    def why_refused(self, network: Network) -> str | None:
        odd = [name for name in names_and_ranges(network)[0] if not _DOMAIN.fullmatch(name)]
        return f"Modal does not take {odd[0]!r} for a domain name" if odd else None

    def connect(self) -> AbstractAsyncContextManager[Service]:
        return nullcontext(_Service(self))  # The SDK keeps one client for the process.


class _Service:
    def __init__(self, runtime: Modal) -> None:
        self._runtime = runtime

    async def check(self) -> None:
        await _app()

    @asynccontextmanager
    async def create(self, request: SandboxRequest) -> AsyncIterator[Machine]:
        import modal

        sandbox: modal.Sandbox | None = None

        async def ask() -> None:
            nonlocal sandbox
            async with _calling("create a sandbox"):
                sandbox = await modal.Sandbox.create.aio(
                    *IDLE,
                    app=app,
                    image=image,
                    tags=dict(request.labels),
                    timeout=self._runtime.lifetime,
                    # The relay keeps it busy, and exits when its worker has gone.
                    idle_timeout=min(IDLE_TIMEOUT, self._runtime.lifetime),
                    # One number would be a request, with no limit.
                    cpu=(spec.cpus, spec.cpus) if spec.cpus else None,
                    memory=(spec.memory_mb, spec.memory_mb) if spec.memory_mb else None,
                    # Not `block_network`, which could never be lifted for a later phase.
                    outbound_policy=_policy(request.network),
                )

        spec, (app, image) = request.spec, await _image(request)
        await take_turn("modal", self._runtime.starts_per_second)
        try:
            await finish(ask())
            assert sandbox is not None
            yield _Machine(sandbox)
        finally:
            if sandbox is not None:
                await finish(_terminate(sandbox))

    async def find(self, key: str, value: str) -> AsyncIterator[tuple[str, Mapping[str, str]]]:
        import modal

        app = await _app()
        async with _calling("list sandboxes"):
            found = [sandbox async for sandbox in modal.Sandbox.list.aio(app_id=app.app_id, tags={key: value})]
        for start in range(0, len(found), 32):
            batch = found[start : start + 32]
            for sandbox, tags in zip(batch, await asyncio.gather(*map(_tags, batch)), strict=True):
                yield sandbox.object_id, tags

    async def remove(self, id: str) -> None:
        import modal

        await _terminate(modal.Sandbox.from_id(id))


class _Machine:
    user: str | None = None

    def __init__(self, sandbox: "modal.Sandbox") -> None:
        self._sandbox = sandbox

    async def start(self, argv: Sequence[str]) -> Link:
        async def write(data: bytes) -> None:
            process.stdin.write(data)
            await process.stdin.drain.aio()

        async with _calling("start the sandbox", START_TIMEOUT):
            process = await self._sandbox.exec.aio(*argv, text=False)
        return SdkLink(write, process.stdout, process.stderr)

    async def set_network(self, network: Network) -> None:
        async with _calling("change the network policy"):
            await self._sandbox.set_outbound_policy.aio(_policy(network))

    async def fault(self) -> Evidence | None:
        async with _calling("tell what became of the sandbox"):
            status = await self._sandbox.status.aio()
        reason = status.termination_reason.value if status.termination_reason else None
        if reason in ("memory_limit", "memory_thrashing"):
            return Evidence(over_limit="Modal ended it at its memory limit")
        if reason in (None, "exited", "failed", "security_policy", "unknown"):
            return None
        return Evidence(f"Modal ended it ({status.termination_reason_name})")


@asynccontextmanager
async def _calling(purpose: str, seconds: float = TIMEOUT) -> AsyncIterator[None]:
    from modal import exception

    try:
        async with asyncio.timeout(seconds):
            yield
    except exception.ImageBuildError as error:
        raise Failure("image", f"Modal could not {purpose}: {error}", retry="shut-down" in str(error)) from error
    except Exception as error:
        lasting = (exception.AuthError, exception.PermissionDeniedError, exception.InvalidError, exception.VersionError)
        retry = isinstance(error, exception.ConflictError) or not isinstance(error, lasting)
        reason = f"not done after {seconds:g} s" if isinstance(error, TimeoutError) else describe(error)
        raise Failure("sandbox", f"Modal could not {purpose}: {reason}", retry) from error


async def _app() -> "modal.App":
    import modal

    async with _calling(f"open the app {APP!r}"):
        return await modal.App.lookup.aio(APP, create_if_missing=True)


async def _image(request: SandboxRequest) -> "tuple[modal.App, modal.Image]":
    """A worker asks for an image once, however many rollouts want it. Modal keeps it, and the files, by content."""
    known = _images.setdefault(asyncio.get_running_loop(), {})
    key = (request.run, request.spec.image or request.spec.build, *request.files)
    if key not in known:
        if len(known) >= MAX_IMAGES:
            del known[next(iter(known))]
        known[key] = asyncio.create_task(_build(request))
        known[key].add_done_callback(lambda task: _is_final(task) or known.pop(key, None))
    return await asyncio.shield(known[key])


def _is_final(build: "asyncio.Task[Any]") -> bool:
    if build.cancelled():
        return False
    error = build.exception()
    return error is None or (isinstance(error, Failure) and not error.retry)


async def _build(request: SandboxRequest) -> "tuple[modal.App, modal.Image]":
    import modal

    spec, app = request.spec, await _app()
    async with _calling(f"build the image {spec.image or spec.build}", spec.build_timeout):
        if spec.image:
            image = modal.Image.from_registry(spec.image)
        else:
            assert spec.build is not None
            image = modal.Image.from_dockerfile(spec.build / "Dockerfile", context_dir=spec.build)
        image = image.entrypoint([])
        for path, file in request.files.items():
            image = image.add_local_file(file, path)
        return app, await image.build.aio(app)


async def _tags(sandbox: "modal.Sandbox") -> Mapping[str, str]:
    import modal

    async with _calling("read a sandbox's tags"):
        with suppress(modal.exception.NotFoundError):
            return await sandbox.get_tags.aio()
    return {}


async def _terminate(sandbox: "modal.Sandbox") -> None:
    import modal

    async with _calling("remove a sandbox"):
        try:
            with suppress(modal.exception.NotFoundError):
                await sandbox.terminate.aio()
        finally:
            await sandbox.detach.aio()  # type: ignore[no-untyped-call]


def _policy(network: Network) -> "modal.OutboundPolicy":
    from modal import OutboundPolicy, OutboundRoute

    names, ranges = names_and_ranges(network)
    routes = [OutboundRoute.tls(domains=names)] if names else []
    routes += [OutboundRoute.ip(cidrs=ranges)] if ranges else []
    rest = OutboundRoute.any()
    return OutboundPolicy(routes=[*routes, rest if network.mode == "open" else rest.block()])


def _last_user(dockerfile: Path) -> str | None:
    """Modal ignores USER, and would run as root what was meant for another."""
    try:
        steps = re.findall(r"(?im)^[ \t]*(FROM|USER)[ \t]+(\S+)", read_text(dockerfile))
    except OSError as error:
        raise ConfigError(f"cannot read {dockerfile}: {error.strerror}") from None
    # `from x import y` in a here-document looks like a stage, which is why a stage must be written in capitals.
    steps = [(word.upper(), value) for word, value in steps if word != "from"]
    user = steps[-1][1].strip("\"'") if steps and steps[-1][0] == "USER" else None
    if user and "$" in user:
        raise ConfigError(f"{dockerfile}: the modal runtime cannot tell who USER {user} is; name the user itself")
    return user
