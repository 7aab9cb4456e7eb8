"""Pulls an image into an archive, on a node with no engine."""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

from rollout_farm.errors import Failure
from rollout_farm.runtimes.images.pulling import PULL_TIMEOUT, pull
from rollout_farm.runtimes.images.registries import Login, Registries, Source, is_loopback, sources_of


def pull_archive(name: str, registries: Registries, scratch: Path) -> Path:
    def copy(source: Source, login: Login | None) -> str | None:
        archive.unlink(missing_ok=True)
        # A file in memory, so that the password is in no argument list and on no disk.
        with os.fdopen(os.memfd_create("login"), "w") as file:
            options = ["--quiet"]
            if login:
                json.dump({"auths": {source.reference.host: _entry(login)}}, file)
                file.flush()
                options.append(f"--authfile=/proc/self/fd/{file.fileno()}")
            return program(source, options, archive, file.fileno())

    archive = scratch / "image.tar"
    program = _skopeo if shutil.which("skopeo") else _podman
    if program is _podman and not shutil.which("podman"):
        remedy = "install skopeo or podman, or map it to 'archive:FILE' or 'dir:FOLDER' in runtime.images"
        raise Failure("image", f"nothing on this node can pull {name}: {remedy}", retry=False)
    pull(name, sources_of(name, registries), registries, copy)
    return archive


def _entry(login: Login) -> dict[str, str]:
    pair = f"{login.username}:{'' if login.is_token else login.password}"
    return {"auth": base64.b64encode(pair.encode()).decode(), "identitytoken": login.password if login.is_token else ""}


def _skopeo(source: Source, options: list[str], archive: Path, login: int) -> str | None:
    options += ["--src-tls-verify=false"] * is_loopback(source.reference.host)
    # It stages the layers in /var/tmp, unless it is told otherwise.
    command = ["skopeo", "--tmpdir", str(archive.parent), "copy", *options]
    return _run([*command, f"docker://{source.reference}", f"docker-archive:{archive}"], login)


def _podman(source: Source, options: list[str], archive: Path, login: int) -> str | None:
    name = str(source.reference)
    options += ["--tls-verify=false"] * is_loopback(source.reference.host)
    is_new = _run(["podman", "image", "exists", "--", name]) is not None
    if problem := _run(["podman", "pull", *options, "--", name], login):
        return problem
    problem = _run(["podman", "save", "-o", str(archive), "--", name])
    if is_new:
        _run(["podman", "rmi", "--", name])
    return problem


def _run(command: list[str], *files: int) -> str | None:
    """What went wrong, if anything."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PULL_TIMEOUT, pass_fds=files
        )
    except subprocess.TimeoutExpired:
        return f"not done in {PULL_TIMEOUT} s"
    if not done.returncode:
        return None
    return done.stderr[-2000:].decode(errors="replace").strip() or f"{command[0]} ended with {done.returncode}"
