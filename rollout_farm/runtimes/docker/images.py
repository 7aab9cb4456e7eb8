"""Names and finds images. A built image is named after the content of its folder."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import xxhash

from rollout_farm.errors import BadImage, Failure, describe
from rollout_farm.runtimes.docker.engine import Client, explain, status

LOG_TAIL = 4000


@dataclass(frozen=True, slots=True)
class Build:
    context: Path
    dockerfile: str = "Dockerfile"
    args: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    text: str | None = None
    """A Dockerfile's text to build from, in place of the file's own."""


@dataclass(frozen=True, slots=True)
class Image:
    id: str
    user: str
    workdir: str
    env: dict[str, str]
    healthcheck: Mapping[str, Any]
    entrypoint: tuple[str, ...]

    @classmethod
    def of(cls, id: str, config: Mapping[str, Any]) -> Self:
        env = {name: value for name, _, value in (entry.partition("=") for entry in config.get("Env") or ())}
        user, workdir = config.get("User") or "", config.get("WorkingDir") or "/"
        return cls(id, user, workdir, env, config.get("Healthcheck") or {}, tuple(config.get("Entrypoint") or ()))


def inspect(client: Client, name: str) -> Image | None:
    try:
        details = client.inspect_image(name)
    except OSError as error:
        if status(error) == 404:
            return None
        if status(error) == 400 or "invalid reference" in explain(error):
            raise BadImage("image", f"{name!r} is not an image's name: {explain(error)}", retry=False) from error
        raise
    return Image.of(details["Id"], details.get("Config") or {})


def name_of(build: Build) -> str:
    if not (build.context / build.dockerfile).is_file():
        raise Failure("image", f"{build.context / build.dockerfile} does not exist", retry=False)
    digest = xxhash.xxh3_128(repr((build.dockerfile, sorted(build.args.items()), build.target)).encode())
    try:
        for path in [build.context / build.dockerfile, *sorted(build.context.rglob("*"))]:
            link = path.readlink() if path.is_symlink() else None
            size = path.stat().st_size if path.is_file() and not link else None
            digest.update(ascii((os.path.relpath(path, build.context), path.lstat().st_mode, link, size)).encode())
            if size:
                with path.open("rb") as file:
                    while chunk := file.read(1 << 20):
                        digest.update(chunk)
    except OSError as error:
        raise Failure("image", f"cannot read {build.context}: {describe(error)}", retry=False) from error
    return f"localhost/rollout-farm:{digest.hexdigest()}"


def follow(client: Client, start: Callable[[], Iterable[Mapping[str, Any]]], timeout: float) -> tuple[str, str | None]:
    """The tail of the log, and what went wrong. Hanging up is what makes the engine stop the work."""

    def hang_up() -> None:
        late.set()
        for response in responses:
            with suppress(OSError, ValueError, RuntimeError):
                response.raw.shutdown()

    log, problem, late = "", None, threading.Event()
    responses: list[Any] = []
    client.hooks["response"].append(lambda response, **_: responses.append(response))
    timer = threading.Timer(timeout, hang_up)
    timer.start()
    try:
        for event in start():
            log = (log + event.get("stream", ""))[-LOG_TAIL:]
            problem = problem or event.get("error")
            if late.is_set():
                break
    except Exception as error:  # The SDK lets through those of requests, urllib3 and http.client.
        problem = explain(error)
    finally:
        timer.cancel()
        for response in responses:
            response.close()
    return log, f"not done in {timeout:g} s" if late.is_set() else problem
