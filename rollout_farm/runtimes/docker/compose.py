"""Reads a compose file. A key is honoured, has no effect on what runs, or is refused by name."""

import graphlib
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator

from rollout_farm.documents import flaw_in
from rollout_farm.errors import ConfigError, describe
from rollout_farm.runtimes.docker.images import Build
from rollout_farm.settings import Settings

# Ports are never published: all services share one loopback.
_NO_EFFECT = {"expose", "ports", "labels", "logging", "pull_policy", "stop_grace_period", "stop_signal", "tty"}
_UNSAFE = {
    *("privileged", "network_mode", "pid", "ipc", "uts", "userns_mode", "cgroup", "cgroup_parent", "cap_add"),
    *("security_opt", "sysctls", "devices", "device_cgroup_rules", "gpus", "runtime", "volumes_from", "env_file"),
    *("secrets", "configs", "extends", "external_links", "extra_hosts", "dns"),
}
_VARIABLE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?[-?+])((?:\$\{[^{}]*\}|[^}])*))?\})")
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def _words(value: Any) -> Any:
    if isinstance(value, list):
        return [str(word) for word in value]
    return shlex.split(value) if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    # A bare name would take the node's own value, which a task does not get.
    if isinstance(value, list):
        return dict(str(entry).split("=", 1) for entry in value if "=" in str(entry))
    if isinstance(value, dict):
        return {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in value.items() if v is not None}
    return value


def _seconds(value: Any) -> float:
    if not re.fullmatch(r"([\d.]+(us|ms|s|m|h))+", str(value)):
        raise ValueError(f"{value!r} is not a duration such as '1m30s'")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)(us|ms|s|m|h)", value))


def _bytes(value: Any) -> int:
    if not (match := re.fullmatch(r"([\d.]+)([kmg]?)b?", str(value).lower())):
        raise ValueError(f"{value!r} is not a size such as '512m'")
    return int(float(match[1]) * 1024 ** ("", "k", "m", "g").index(match[2]))


Words = Annotated[tuple[str, ...] | None, BeforeValidator(_words)]
Pairs = Annotated[dict[str, str], BeforeValidator(_pairs)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Size = Annotated[int, BeforeValidator(_bytes)]


class Healthcheck(Settings):
    test: Annotated[tuple[str, ...], BeforeValidator(lambda t: ("CMD-SHELL", t) if isinstance(t, str) else t)] = ()
    interval: Seconds = 30
    timeout: Seconds = 30
    start_period: Seconds = 0
    start_interval: Seconds = 5
    """No effect: we check at least twice a second from the start."""
    retries: int = 3
    disable: bool = False

    @field_validator("test")
    @classmethod
    def _names_its_kind(cls, test: tuple[str, ...]) -> tuple[str, ...]:
        if test and test[0] not in ("CMD", "CMD-SHELL", "NONE"):
            raise ValueError("a list must start with CMD, CMD-SHELL or NONE")
        return test

    @property
    def argv(self) -> list[str]:
        """Empty if there is nothing to check."""
        kind, *words = self.test or ("NONE",)
        if self.disable or kind == "NONE":
            return []
        return ["/bin/sh", "-c", *words] if kind == "CMD-SHELL" else words

    @property
    def patience(self) -> float:
        return self.start_period + self.interval * (self.retries + 1)

    def over(self, image: Mapping[str, Any]) -> Self:
        """With the keys that the file leaves out taken from an image's HEALTHCHECK, where 0 means unset."""
        times = {"interval": "Interval", "timeout": "Timeout", "start_period": "StartPeriod"}
        theirs = {key: image.get(name, 0) / 1e9 for key, name in times.items()}
        theirs |= {"test": tuple(image.get("Test") or ()), "retries": image.get("Retries")}
        return self.model_copy(
            update={key: theirs[key] for key in theirs.keys() - self.model_fields_set if theirs[key]}
        )


class _Build(Settings):
    context: str = "."
    dockerfile: str = "Dockerfile"
    args: Pairs = Field(default_factory=dict)
    target: str | None = None


class Dependency(Settings):
    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = "service_started"
    required: Literal[True] = True
    restart: bool = False
    """No effect: it is about `docker compose restart`."""


class Volume(Settings):
    type: Literal["volume"] = "volume"
    source: str | None = None
    target: str
    read_only: bool = False


class Service(Settings):
    image: str | None = None
    build: Annotated[_Build | None, BeforeValidator(lambda b: {"context": b} if isinstance(b, str) else b)] = None
    entrypoint: Words = None
    command: Words = None
    environment: Pairs = Field(default_factory=dict)
    working_dir: str | None = None
    user: str | None = Field(None, coerce_numbers_to_str=True)
    depends_on: dict[str, Dependency] = Field(default_factory=dict)
    healthcheck: Healthcheck | None = None
    volumes: tuple[Volume, ...] = ()
    tmpfs: Annotated[tuple[str, ...], BeforeValidator(lambda t: (t,) if isinstance(t, str) else t)] = ()
    networks: dict[str, dict[Literal["aliases"], list[str]] | None] = Field(default_factory=dict)
    hostname: str | None = None
    container_name: str | None = None
    restart: Annotated[str, BeforeValidator(lambda policy: policy or "no")] = "no"
    init: bool = False
    stdin_open: bool = False
    cap_drop: tuple[str, ...] = ()
    cpus: PositiveFloat | None = None
    mem_limit: Size | None = None
    pids_limit: PositiveInt | None = None
    shm_size: Size | None = None

    @property
    def aliases(self) -> list[str]:
        listed = [alias for network in self.networks.values() for alias in (network or {}).get("aliases", ())]
        return [name for name in (self.hostname, self.container_name, *listed) if name]

    def recipe(self, folder: Path) -> Build | None:
        if (build := self.build) is None:
            return None
        return Build((folder / build.context).resolve(), build.dockerfile, build.args, build.target)

    @field_validator("depends_on", "networks", mode="before")
    @classmethod
    def _as_table(cls, value: Any) -> Any:
        return {str(name): {} for name in value} if isinstance(value, list) else value

    @field_validator("volumes", mode="before")
    @classmethod
    def _no_host_paths(cls, entries: Any) -> Any:
        volumes = []
        for entry in entries if isinstance(entries, list) else [entries]:
            volume = entry
            if isinstance(entry, str):
                source, target, options = [*entry.split(":"), ""][:3] if ":" in entry else (None, entry, "")
                volume = {"source": source, "target": target, "read_only": "ro" in options.split(",")}
            if isinstance(volume, dict):
                named = volume.get("source") is None or re.fullmatch(r"\w[\w.-]*", str(volume["source"]))
                if volume.get("type") == "bind" or not named:
                    raise ValueError(f"{entry!r} mounts a path of the node's; COPY it into the image instead")
            volumes.append(volume)
        return volumes


def read_compose(path: Path, variables: Mapping[str, str]) -> dict[str, Service]:
    """The services, `main` included, each after those that it depends on. `variables` fill in `${NAME}`."""
    try:
        if flaw := flaw_in(written := yaml.safe_load(path.read_bytes())):
            raise ConfigError(flaw)
        document = _interpolate(written, {"CONTEXT_DIR": str(path.parent), **variables})
        if not isinstance(document, dict) or not isinstance(document.get("services"), dict):
            raise ConfigError("it has no table of 'services'")
        _check_top(document)
        bodies = {"main": {}, **document["services"]}
        services = {str(name): _service(str(name), body or {}, path.parent) for name, body in bodies.items()}
        if len({frozenset(service.networks or ["default"]) for service in services.values()}) > 1:
            raise ConfigError("'networks' keeps some services apart, but all services of a sandbox share one network")
        order = graphlib.TopologicalSorter({name: service.depends_on for name, service in services.items()})
        return {name: services[name] for name in order.static_order()}
    except KeyError as error:
        raise ConfigError(f"{path}: 'depends_on' names {error}, which is not a service") from None
    except graphlib.CycleError as error:
        raise ConfigError(f"{path}: 'depends_on' goes in a circle: {', '.join(error.args[1])}") from None
    except (ConfigError, OSError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {describe(error)}") from None


def _check_top(document: Mapping[str, Any]) -> None:
    for key, value in document.items():
        if key in ("volumes", "networks") and isinstance(value, dict):
            for name, options in value.items():
                if options not in (None, {}, {"driver": "local"}, {"driver": "bridge"}):
                    raise ConfigError(f"{key}.{name} has options, which are not supported: {options}")
        elif value and key not in ("services", "version", "name") and not str(key).startswith("x-"):
            raise ConfigError(f"the top-level key {key!r} is not supported")


def _service(name: str, body: Any, folder: Path) -> Service:
    where = f"services.{name}"
    if not isinstance(body, dict):
        raise ConfigError(f"{where} should be a table")
    if unsafe := sorted(key for key in _UNSAFE if body.get(key)):
        raise ConfigError(f"{where}.{unsafe[0]} is refused: it could reach outside the sandbox")
    keys = {key: value for key, value in body.items() if key not in _NO_EFFECT | _UNSAFE and str(key)[:2] != "x-"}
    match keys.pop("deploy", None):
        case None:
            pass
        case {"resources": {"limits": dict(limits), **others}, **rest} if not others and not rest:
            names = {"memory": "mem_limit", "pids": "pids_limit"}
            keys |= {names.get(key, key): limit for key, limit in limits.items() if limit != ""}  # An unset variable.
        case _:
            raise ConfigError(f"of {where}.deploy, only resources.limits is supported")
    service = Service.parse(keys, folder, where)
    if name != "main" and not (service.image or service.build):
        raise ConfigError(f"{where} needs an 'image' or a 'build'")
    if build := service.recipe(folder):
        paths = (build.context, (build.context / build.dockerfile).resolve())
        if not all(path.is_relative_to(folder.resolve()) for path in paths):
            raise ConfigError(f"{where}.build is refused: it is outside the compose file's folder")
    return service


def _interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    def fill(match: re.Match[str]) -> str:
        name, operator, word = match[1] or match[2], match[3] or "", match[4] or ""
        if name is None:
            return "$"
        present = bool(variables.get(name)) if operator.startswith(":") else name in variables
        if operator.endswith("+"):
            return _VARIABLE.sub(fill, word) if present else ""
        if not present and operator.endswith("?"):
            raise ConfigError(f"the variable {name} is not in the task's environment: {word}")
        return variables[name] if present else _VARIABLE.sub(fill, word)

    if isinstance(value, dict):
        return {key: _interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolate(item, variables) for item in value]
    return _VARIABLE.sub(fill, value) if isinstance(value, str) else value
