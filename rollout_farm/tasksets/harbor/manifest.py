"""task.toml, in every schema version. A key that Harbor knows is honoured or refused by name."""

import re
import tomllib
from collections.abc import Sequence
from ipaddress import ip_network
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rollout_farm.documents import flaw_in
from rollout_farm.errors import ConfigError
from rollout_farm.runtimes.spec import Network
from rollout_farm.settings import Settings
from rollout_farm.tasksets.harbor.files import read_text
from rollout_farm.tasksets.task import McpServer

_HOST = re.compile(r"(\*\.)?[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]*)?) *([KMG])")
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}


def _host(entry: str) -> str:
    entry = entry.strip().lower().rstrip(".")
    if _HOST.fullmatch(entry):
        return entry
    try:
        network = ip_network(entry)
    except ValueError:
        raise ValueError(
            f"{entry!r} is not a host name, *.suffix, address or CIDR range; give no port or URL"
        ) from None
    return str(network if "/" in entry else network.network_address)


def _megabytes(key: str, size: object) -> int:
    if not (found := _SIZE.fullmatch(str(size).strip().upper())):
        raise ValueError(f"{key} must be a size such as '2G' or '512M', not {size!r}")
    return int(float(found[1]) * _MEGABYTES[found[2]])


def _plain_path(path: str) -> str:
    if ".." in PurePosixPath(path).parts:
        raise ValueError(f"{path!r} may not hold '..'")
    if "\0" in path:
        raise ValueError(f"{path!r} may not hold NUL")
    return path


User = Annotated[str, BeforeValidator(lambda user: str(user) if type(user) is int else user)]
Env = dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str]


class Table(Settings):
    """Harbor ignores the keys that it does not know, and published tasks have many."""

    model_config = ConfigDict(extra="ignore")


class Policy(Table):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: tuple[Annotated[str, AfterValidator(_host)], ...] = ()

    @model_validator(mode="after")
    def _hosts_suit_mode(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError("allowed_hosts needs network_mode = 'allowlist'")
        return self

    @property
    def network(self) -> Network | None:
        if self.network_mode is None:
            return None
        if self.allowed_hosts:
            return Network(mode="allowlist", hosts=self.allowed_hosts)
        return Network(mode="open" if self.network_mode == "public" else "none")


class Healthcheck(Table):
    command: str
    interval_sec: NonNegativeFloat = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: NonNegativeFloat = 0
    start_interval_sec: NonNegativeFloat = 5
    retries: NonNegativeInt = 3


class Server(McpServer):
    model_config = Table.model_config

    transport: Literal["sse", "streamable-http", "stdio"] = "sse"

    @field_validator("transport", mode="before")
    @classmethod
    def _alias(cls, transport: object) -> object:
        return "streamable-http" if transport == "http" else transport

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if not getattr(self, key := "command" if self.transport == "stdio" else "url"):
            raise ValueError(f"the transport {self.transport!r} needs `{key}`")
        return self


class Environment(Policy):
    docker_image: str | None = None
    build_timeout_sec: PositiveFloat = 600
    os: str = "linux"
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: NonNegativeInt | None = None
    gpus: NonNegativeInt | None = None
    gpu_types: tuple[str, ...] = ()
    tpu: dict[str, Any] | None = None
    workdir: str | None = None
    env: Env = Field(default_factory=dict)
    skills_dir: str | None = None
    healthcheck: Healthcheck | None = None
    mcp_servers: tuple[Server, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _old_spellings(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for key in ("memory", "storage"):
            if key in values:
                size = _megabytes(key, values.pop(key))
                if values.setdefault(f"{key}_mb", size) != size:
                    raise ValueError(f"{key} and {key}_mb disagree")
        if not isinstance(internet := values.pop("allow_internet", True), bool):
            raise ValueError(f"allow_internet must be true or false, not {internet!r}")
        values.setdefault("network_mode", "public" if internet else "no-network")
        return values

    @field_validator("os")
    @classmethod
    def _linux(cls, os: str) -> str:
        if os.lower() != "linux":
            raise ValueError(f"only Linux tasks can run, not {os!r}")
        return "linux"

    @field_validator("gpus", "tpu")
    @classmethod
    def _no_accelerator(cls, value: object) -> object:
        if value:
            raise ValueError("sandboxes have no accelerators")
        return value

    @property
    def baseline(self) -> Network:
        return self.network or Network(mode="open")


class Agent(Policy):
    timeout_sec: PositiveFloat | None = None
    user: User | None = None


class Collect(Table):
    command: str
    service: str = "main"
    timeout_sec: PositiveFloat = 60
    user: User | None = None


class Verifier(Policy):
    timeout_sec: PositiveFloat = 600
    env: Env = Field(default_factory=dict)
    user: User | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: tuple[Collect, ...] = ()

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError("environment_mode = 'shared' contradicts having an `environment`")
        return self

    @property
    def mode(self) -> str | None:
        return "separate" if self.environment else self.environment_mode


class Artifact(Table):
    source: Annotated[str, Field(min_length=1), AfterValidator(_plain_path)]
    destination: Annotated[str, AfterValidator(_plain_path)] | None = None
    exclude: tuple[str, ...] = ()
    service: str = "main"


Artifacts = tuple[Annotated[Artifact, BeforeValidator(lambda a: {"source": a} if isinstance(a, str) else a)], ...]


class Step(Table):
    name: Annotated[str, Field(pattern=r"^[^/\\]+$"), AfterValidator(_plain_path)]
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: Artifacts = ()


class Package(Settings):
    """Like `metadata`, it only describes the task."""

    model_config = ConfigDict(extra="allow")

    name: str


class Solution(Table):
    env: Env = Field(default_factory=dict)


class Manifest(Table):
    schema_version: str | float | None = None
    version: str | float | None = None
    source: str | None = None
    task: Package | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    environment: Environment = Environment()
    solution: Solution = Solution()
    artifacts: Artifacts = ()
    steps: tuple[Step, ...] = ()
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @field_validator("steps")
    @classmethod
    def _distinct(cls, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        if len({step.name.casefold() for step in steps}) < len(steps):
            raise ValueError("two steps have the same name")
        return steps


def read_manifest(folder: Path, ignored: Sequence[str] = ()) -> Manifest:
    """`ignored` are dotted keys to read the file without."""
    text = read_text(folder / "task.toml")
    try:
        values = tomllib.loads(text)
        if flaw := flaw_in(values):
            raise ConfigError(flaw)
        for key in ignored:
            for spelling in (key, key.removesuffix("_mb")):
                _drop(values, spelling.split("."))
        return Manifest.parse(values, folder)
    except (ValueError, RecursionError, ConfigError) as error:
        raise ConfigError(f"{folder / 'task.toml'}: {error}") from None


def _drop(table: object, key: list[str]) -> None:
    if isinstance(table, list):
        for item in table:
            _drop(item, key)
    elif isinstance(table, dict) and len(key) == 1:
        table.pop(key[0], None)
    elif isinstance(table, dict):
        _drop(table.get(key[0]), key[1:])
