"""Where an image can be had, and with which login. A login is only ever looked up by the host that gets it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from pydantic import field_validator, model_validator

from rollout_farm.errors import ConfigError, Failure, describe
from rollout_farm.settings import Settings

HUB, HUB_SERVER = "docker.io", "registry-1.docker.io"
_HOST = re.compile(r"localhost(:\d+)?|[a-z0-9-]+((\.[a-z0-9-]+)+(:\d+)?|:\d+)|\[[0-9a-f:]+\](:\d+)?")


class Registry(Settings):
    """One entry of `runtime.registries`."""

    username: str | None = None
    """The user to log in as. Without it, the login is the one in the node's Docker config, if there is one."""
    password_env: str | None = None
    """The name of the environment variable that holds the password or token, on every node that runs sandboxes."""
    mirrors: tuple[str, ...] = ()
    """These registries are tried first, in order. Each is `HOST` or `HOST/PREFIX`, and gets only its own host's login.
    """

    @field_validator("password_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("it takes the name of an environment variable, in capitals, and not the password")
        return name

    @field_validator("mirrors")
    @classmethod
    def _are_hosts(cls, mirrors: tuple[str, ...]) -> tuple[str, ...]:
        for host, _, prefix in (mirror.partition("/") for mirror in mirrors):
            if not (_HOST.fullmatch(host) and re.fullmatch(r"([a-z0-9][a-z0-9._-]*/?)*+", prefix)):
                raise ValueError("write each as HOST or HOST/PREFIX, with no scheme and no password")
        return mirrors

    @model_validator(mode="after")
    def _has_both(self) -> Self:
        if (self.username is None) != (self.password_env is None):
            raise ValueError("a login takes both username and password_env")
        return self


Registries = Mapping[str, Registry]


def check_hosts(registries: Registries) -> None:
    for host in registries:
        if not _HOST.fullmatch(host):
            raise ValueError("name each registry by its host alone, as in 'docker.io' or 'registry.example.com:5000'")
        if host != _usual(host):
            raise ValueError(f"write {HUB!r} for {host!r}")


@dataclass(frozen=True, slots=True)
class Reference:
    """An image's name in full."""

    host: str
    path: str
    version: str
    """`:TAG` or `@DIGEST`."""

    @classmethod
    def of(cls, name: str) -> Self:
        """As Docker reads it."""
        name, _, digest = name.partition("@")
        host, slash, rest = name.partition("/")
        if not slash or not ("." in host or ":" in host or host == "localhost"):
            host, rest = HUB, name
        path, _, tag = rest.partition(":")
        path = f"library/{path}" if _usual(host) == HUB and "/" not in path else path
        return cls(_usual(host), path, f"@{digest}" if digest else f":{tag or 'latest'}")

    @property
    def is_digest(self) -> bool:
        return self.version.startswith("@")

    def __str__(self) -> str:
        return f"{self.host}/{self.path}{self.version}"


@dataclass(frozen=True, slots=True)
class Login:
    origin: str
    """Where it is set, for messages."""
    username: str
    password: str = field(repr=False)
    is_token: bool = False
    """Whether `password` is an OAuth refresh token, which Docker calls an identity token."""


@dataclass(frozen=True, slots=True)
class Source:
    reference: Reference
    is_anonymous: bool = False
    """Whether it is asked without a login, even if there is one."""


def sources_of(name: str, registries: Registries) -> list[Source]:
    """The mirrors of its registry, and then that registry."""
    reference = Reference.of(name)
    mirrors = (each.partition("/") for each in registries.get(reference.host, Registry()).mirrors)
    copies = (
        replace(reference, host=host, path=f"{prefix.strip('/')}/{reference.path}".lstrip("/"))
        for host, _, prefix in mirrors
    )
    return [*map(Source, copies), Source(reference)]


def login_for(host: str, registries: Registries) -> Login | None:
    """The config's, or else the node's. A credential helper is asked each time, since its tokens expire."""
    host = _usual(host)
    registry = registries.get(host)
    if not (registry and registry.username and registry.password_env):
        return _docker_login(host)
    origin = f'runtime.registries."{host}"'
    if not (password := os.environ.get(registry.password_env, "").strip()):
        raise ConfigError(
            f"the environment variable that {origin}.password_env names is not set on this node. "
            "Set it on every node that runs sandboxes, before Ray starts there"
        )
    return Login(origin, registry.username, password)


def check_passwords(registries: Registries) -> None:
    """Raise ConfigError if this node lacks one."""
    for host, registry in registries.items():
        if registry.password_env:
            login_for(host, registries)


def _docker_login(host: str) -> Login | None:
    from docker.auth import load_config
    from docker.errors import DockerException

    try:
        found = {key.lower(): value for key, value in (load_config().resolve_authconfig(host) or {}).items()}
    except (DockerException, ValueError, KeyError) as error:
        remedy = "Its credential helper must be on the worker's PATH, and must work for the worker's user"
        raise Failure(
            "image", f"the node's Docker config gives no login for {host}: {describe(error)}. {remedy}"
        ) from None
    origin = "the node's Docker config"
    if token := found.get("identitytoken"):
        return Login(origin, "<token>", token, is_token=True)
    return Login(origin, found["username"], found["password"]) if found.get("username") else None


def is_loopback(host: str) -> bool:
    """Docker takes plain HTTP from such a registry, and so do we."""
    return re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", host) is not None


def _usual(host: str) -> str:
    return HUB if host in (HUB_SERVER, "index.docker.io") else host
