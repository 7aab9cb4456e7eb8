"""The images that the farm has put into an engine.

Each has a second tag, its *mark*, made from its name. Only a marked image is ever removed, and only that name and the
mark are taken from it. The engine keeps the marks, so they outlast our cache folder.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from rollout_farm.runtimes.docker.engine import MAKER_LABEL, Client, Engine
from rollout_farm.runtimes.docker.images import Image, follow, inspect
from rollout_farm.runtimes.images import pulling
from rollout_farm.runtimes.images.registries import (
    HUB,
    HUB_SERVER,
    Login,
    Reference,
    Registries,
    Source,
    login_for,
    sources_of,
)
from rollout_farm.settings import cache_folder

MARKS = "localhost/rollout-farm-cache"


def mark_of(name: str) -> str:
    return f"{MARKS}:{xxhash.xxh3_128_hexdigest(str(Reference.of(name)).encode())}"


def find(client: Client, name: str) -> Image | None:
    """A digest cannot be given to an image as a name, so one that came from a mirror has only its mark."""
    return inspect(client, name) or (inspect(client, mark_of(name)) if "@" in name else None)


def mark(client: Client, image: str, name: str) -> None:
    client.tag(image, *mark_of(name).rsplit(":", 1), force=True)


def pull(client: Client, name: str, registries: Registries, platform: str | None = None) -> None:
    def copy(source: Source, login: Login | None) -> str | None:
        address = name if source.reference == reference else str(source.reference)
        was_named, auth = inspect(client, address), _auth(source, login)
        before = {image["Id"] for each in {address, name} for image in client.images(_repository(each))}
        _, problem = follow(
            client,
            lambda: client.pull(address, stream=True, decode=True, platform=platform, auth_config=auth),
            pulling.PULL_TIMEOUT,
        )
        if problem:
            return problem
        pulled = client.inspect_image(address)
        # The user may have had this very image under its digest, which would go with the last tag.
        is_users = pulled["Id"] in before and not any(tag.startswith(MARKS) for tag in pulled["RepoTags"] or ())
        if not is_users or (reference.is_digest and address != name):
            mark(client, pulled["Id"], name)
        if address != name:
            if not reference.is_digest:
                client.tag(pulled["Id"], _repository(name), reference.version[1:], force=True)
            if not (was_named or is_users or (reference.is_digest and "Podman" in str(client.version()))):
                client.remove_image(address)
        return None

    reference, sources = Reference.of(name), sources_of(name, registries)
    if reference.host == HUB and (client.info().get("RegistryConfig") or {}).get("Mirrors"):
        # The engine would give Docker Hub's login to its mirrors. It has none for Hub's server under its own name.
        sources[-1] = Source(reference, is_anonymous=True)
        sources += [Source(replace(reference, host=HUB_SERVER))] if login_for(HUB, registries) else []
    pulling.pull(name, sources, registries, copy)


def _auth(source: Source, login: Login | None) -> dict[str, str]:
    if login is None:
        return {}
    secret = {"identitytoken": login.password} if login.is_token else {"password": login.password}
    return {"serveraddress": source.reference.host, "username": login.username, **secret}


def _repository(name: str) -> str:
    head, slash, last = name.partition("@")[0].rpartition("/")
    return head + slash + last.partition(":")[0]


class MarkedImages:
    """A `Store` whose keys are marks."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def sizes(self) -> dict[str, int]:
        with self._engine.client() as client:
            images = client.images(MARKS)
        marks = [[tag for tag in image["RepoTags"] or () if tag.startswith(f"{MARKS}:")] for image in images]
        return {tag: image["Size"] // len(tags) for image, tags in zip(images, marks, strict=True) for tag in tags}

    def folder(self) -> Path:
        """A worker in a container may not see the engine's folder. Its cache folder is the node's, though."""
        with self._engine.client() as client:
            folder = Path(client.info()["DockerRootDir"])
        return folder if os.access(folder, os.F_OK) else cache_folder("locks")

    def remove(self, key: str) -> bool:
        with self._engine.client() as client, suppress(OSError):
            image = client.inspect_image(key)
            # Someone who holds no lock of ours is using it. The engine would refuse only its last name.
            if client.containers(all=True, quiet=True, filters={"ancestor": image["Id"]}):
                return False
            # Under a snapshot it would only lose its names, and then stay for good.
            if any(each["ParentId"] == image["Id"] for each in client.images(filters={"label": MAKER_LABEL})):
                return False
            for name in (*image["RepoTags"], *(image["RepoDigests"] or ())):
                if mark_of(name) == key:
                    client.remove_image(name)
            if inspect(client, key):
                client.remove_image(key)
            return True
        return False
