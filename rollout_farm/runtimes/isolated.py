"""The config keys that the runtimes with images share."""

from ipaddress import ip_network
from typing import TYPE_CHECKING

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, field_validator

from rollout_farm.errors import ConfigError
from rollout_farm.runtimes.base import Runtime
from rollout_farm.runtimes.images.registries import Registry, check_hosts
from rollout_farm.runtimes.policy import Firewall, narrow, parse_service
from rollout_farm.runtimes.spec import Network, Phase, SandboxSpec

if TYPE_CHECKING:
    from rollout_farm.runtimes.images.cache import Store


class IsolatedRuntime(Runtime):
    model_config = ConfigDict(serialize_by_alias=True)

    image: str | None = None
    """The image of tasks that name none."""
    images: dict[str, str] = Field(default_factory=dict)
    """Images to use in place of those that tasks name."""
    registries: dict[str, Registry] = Field(default_factory=dict)
    """The login and the mirrors of each registry, by its host. Docker Hub's is "docker.io"."""
    image_cache_gb: PositiveFloat | None = None
    """The most that the images which the farm pulls or builds may take on a node. By default, half of the room."""
    cpus: PositiveFloat | None = None
    """The limit on a sandbox's CPUs. Like `memory_mb`, `pids` and `disk_mb`, it is for tasks that set none."""
    memory_mb: PositiveInt | None = None
    """The limit on a sandbox's memory."""
    pids: PositiveInt | None = None
    """The limit on a sandbox's processes."""
    disk_mb: PositiveInt | None = None
    """The limit on what a sandbox writes."""
    ceilings: dict[Phase, Network] = Field(default_factory=dict, alias="network")
    """The most that a sandbox may reach in a phase, whatever its task declares. A private range named here is open."""
    deny: tuple[str, ...] = ()
    """Addresses and ranges that no policy reaches, such as the cluster's nodes."""
    reachable: tuple[str, ...] = ()
    """`ADDRESS:PORT` of services that count as public wherever they are, such as a package mirror."""
    host: str | None = None
    """The socket of Docker or Podman, as `unix:///PATH`. By default DOCKER_HOST, or Docker's usual one."""
    build_network: str | None = None
    """A network of the engine's, such as "host", on which to build under no policy. By default, set-up's holds."""

    @field_validator("registries")
    @classmethod
    def _are_hosts(cls, registries: dict[str, Registry]) -> dict[str, Registry]:
        check_hosts(registries)
        return registries

    @field_validator("deny")
    @classmethod
    def _are_ranges(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            ip_network(entry, strict=False)
        return entries

    @field_validator("reachable")
    @classmethod
    def _are_services(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            parse_service(entry)
        return entries

    @property
    def firewall(self) -> Firewall:
        deny = tuple(ip_network(entry, strict=False) for entry in self.deny)
        return Firewall(deny, tuple(map(parse_service, self.reachable)))

    def resolve(self, spec: SandboxSpec) -> SandboxSpec:
        image = spec.image or (None if spec.build or spec.compose else self.image)
        if not (image or spec.build or spec.compose):
            raise ConfigError(f"the task names no image, and the {self.id} runtime needs one: set runtime.image")
        limits = {key: getattr(spec, key) or getattr(self, key) for key in ("cpus", "memory_mb", "pids", "disk_mb")}
        return spec.model_copy(update={"image": image and self.images.get(image, image), **limits})

    def image_store(self) -> "Store | None":
        """The images that this runtime has put on this node, if it keeps any here."""
        return None

    def tighten(self, phase: Phase, network: Network) -> Network:
        return narrow(network, self.ceilings.get(phase), phase)
