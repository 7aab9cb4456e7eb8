"""The `bubblewrap` runtime. Every config loads it, as the default, so it imports the rest only to open a sandbox."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PrivateAttr, ValidationInfo, field_validator, model_validator

from rollout_farm.errors import ConfigError, Failure, describe
from rollout_farm.runtimes.base import Owner, Sandbox
from rollout_farm.runtimes.images.registries import check_passwords
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.settings import Settings, beside_config, config_folder

if TYPE_CHECKING:
    from rollout_farm.runtimes.images.cache import Store

FOLDER, ARCHIVE = "dir:", "archive:"
_LIMITS = ("cpus", "memory_mb", "pids")
_NO_PROGRAM = "the bubblewrap runtime needs the program bwrap on PATH"
_UNISOLATED = 'or set runtime.id = "subprocess" to run commands as you, with your files and keys in their reach'


class Bubblewrap(IsolatedRuntime):
    id: str = "bubblewrap"
    image: str | None = None
    """Tasks that name no image run in this one. By default they get the node's system folders."""
    limits: Literal["refuse", "ignore"] | None = None
    """By default, a CPU, memory or pid limit that the node cannot enforce is refused, except a task's own when there is
    no image. "refuse" refuses those too. "ignore" enforces none, though the CPUs and memory are still reserved on the
    node.
    """

    _config_folder: Path = PrivateAttr()
    _hidden: tuple[Settings, ...] = PrivateAttr(())

    @field_validator("image", "images")
    @classmethod
    def _anchor_paths(cls, value: Any, info: ValidationInfo) -> Any:
        def anchor(image: str | None) -> str | None:
            if image is None or not image.startswith((FOLDER, ARCHIVE)):
                return image
            kind, _, path = image.partition(":")
            return f"{kind}:{beside_config(Path(path), info)}"

        return {name: anchor(image) for name, image in value.items()} if isinstance(value, dict) else anchor(value)

    @model_validator(mode="after")
    def _note_folder(self, info: ValidationInfo) -> Self:
        self._config_folder = config_folder(info)
        return self

    def hide(self, sections: Iterable[Settings]) -> None:
        self._hidden = tuple(sections)

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        if spec.compose:
            raise ConfigError("the bubblewrap runtime cannot honour the task's 'compose'; set runtime.id to 'docker'")
        if spec.image or spec.build or self.image:
            spec = super().resolve(spec)
        else:
            self._check_mounts(spec)
            spec = super().resolve(spec.model_copy(update={"image": "none"})).model_copy(update={"image": None})
        on_node = spec.image and spec.image.startswith((FOLDER, ARCHIVE))
        if on_node and spec.image not in (self.image, *self.images.values()):
            raise ConfigError(
                f"the task's image {spec.image!r} is a path of the node's, which only the config may name"
            )
        for command in ("mknod", "setcap"):
            if path := spec.needs.get(command):
                raise ConfigError(f"the bubblewrap runtime allows no {command}, which {path} uses; choose 'docker'")
        if spec.build and not spec.image:
            from rollout_farm.runtimes.docker.dockerfile import check_dockerfile
            from rollout_farm.runtimes.docker.images import Build

            check_dockerfile(Build(spec.build), under_policy=not self.build_network)
        self._check_limits(spec)
        return spec

    def can_copy(self, spec: SandboxSpec) -> bool:
        return not spec.entrypoint

    async def probe(self) -> None:
        check_passwords(self.registries)
        if not shutil.which("bwrap"):
            raise ConfigError(f"{_NO_PROGRAM}: on Linux, install the package 'bubblewrap'; {_UNISOLATED}")
        try:
            async with self.open(SandboxSpec(), Owner("probe", "probe")) as sandbox:
                await sandbox.exec(["true"])
        except Failure as failure:
            raise ConfigError(
                f"bubblewrap does not work on this node ({failure.message}). It takes Linux 5.11 or later, and root or "
                f"unprivileged user namespaces, which most containers lack. Choose another runtime, {_UNISOLATED}"
            ) from failure

    def image_store(self) -> "Store":
        from rollout_farm.runtimes.bubblewrap.unpacked import UnpackedImages

        return UnpackedImages()

    def keep_images(
        self, spec: SandboxSpec, owner: Owner, ahead: asyncio.Semaphore | None = None
    ) -> AbstractAsyncContextManager[object]:
        from rollout_farm.runtimes.bubblewrap.roots import find_root

        return find_root(spec, owner.run, self, ahead) if spec.image or spec.build else nullcontext()

    @asynccontextmanager
    async def open(self, spec: SandboxSpec, owner: Owner) -> AsyncIterator[Sandbox]:
        from rollout_farm.runtimes.bubblewrap import system
        from rollout_farm.runtimes.bubblewrap.layout import Layout, show_image
        from rollout_farm.runtimes.bubblewrap.roots import find_root
        from rollout_farm.runtimes.bubblewrap.sandbox import open_sandbox
        from rollout_farm.runtimes.images.pulling import patiently

        if (program := shutil.which("bwrap")) is None:
            raise Failure("sandbox", _NO_PROGRAM)
        try:
            self._check_limits(spec)  # This may be another node than the one that resolved it.
        except ConfigError as error:
            raise Failure("sandbox", str(error)) from error
        if self.limits == "ignore":
            spec = spec.model_copy(update=dict.fromkeys(_LIMITS))
        try:
            layout = Layout(spec.disk_mb)
        except OSError as error:
            raise Failure("sandbox", f"cannot use the cache folder: {describe(error)}") from error
        async with AsyncExitStack() as stack:
            if spec.image or spec.build:
                root, image = await patiently(lambda: stack.enter_async_context(find_root(spec, owner.run, self)))
                show_image(layout, root, spec.mounts)
            else:
                self._check_mounts(spec)  # A harness's are added after `resolve`.
                system.show_system(layout, spec.mounts, self._config_folder, self._hidden)
                image = system.IMAGE
            yield await stack.enter_async_context(open_sandbox(program, self, layout, image, spec, owner))

    async def reap(self, run: str | None = None) -> int:
        from rollout_farm.runtimes.bubblewrap.cgroups import remove_orphans

        remove_orphans()
        return 0  # The kernel ends a sandbox with its maker, and its files are in memory.

    def _check_limits(self, spec: SandboxSpec) -> None:
        for key in _LIMITS:
            insists = self.limits == "refuse" if self.limits else spec.image or spec.build or getattr(self, key)
            if insists and getattr(spec, key):
                from rollout_farm.runtimes.bubblewrap import cgroups

                if key not in cgroups.find_parents():
                    raise ConfigError(
                        f"the bubblewrap runtime cannot enforce {key!r} on this node, where it may make no cgroup. Run "
                        "as root or under `systemd-run --user --scope`, or set runtime.limits to 'ignore' to go without"
                    )

    def _check_mounts(self, spec: SandboxSpec) -> None:
        for mount in spec.mounts:
            for what, folder in (("the config's folder", self._config_folder), ("your home", Path.home())):
                if folder.resolve().is_relative_to(mount.resolve()):
                    raise ConfigError(
                        f"mounting {mount} would show the agent {what}, with any answers and keys in it. Move what "
                        f"it needs into a folder of its own and name that, {_UNISOLATED}"
                    )
