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
    """Tasks that name no image run in this one."""
    images: dict[str, str] = Field(default_factory=dict)
    """Where a task names an image that is a key of this table, the value is used in its place."""
    registries: dict[str, Registry] = Field(default_factory=dict)
    """The login and the mirrors of each registry, by its host. Docker Hub's is "docker.io"."""
    image_cache_gb: PositiveFloat | None = None
    """The images that the farm pulls or builds may take this many gigabytes on a node. By default they may take half of
    the room.
    """
    cpus: PositiveFloat | None = None
    """A sandbox or sidecar may use this many CPUs, unless its task sets a limit."""
    memory_mb: PositiveInt | None = None
    """A sandbox or sidecar may use this many megabytes of memory, unless its task sets a limit."""
    pids: PositiveInt | None = None
    """A sandbox may have this many processes, unless its task sets a limit."""
    disk_mb: PositiveInt | None = None
    """A sandbox may write this many megabytes, unless its task sets a limit."""
    ceilings: dict[Phase, Network] = Field(default_factory=dict, alias="network")
    """For each phase, this is the most that a sandbox may reach, whatever its task declares. A private range that is
    named here is open.
    """
    deny: tuple[str, ...] = ()
    """No policy reaches these addresses and ranges. List the public addresses of the cluster's nodes here."""
    reachable: tuple[str, ...] = ()
    """These services, each an `ADDRESS:PORT`, count as public wherever they are. Use it for a package mirror."""
    host: str | None = None
    """The socket of Docker or Podman, as `unix:///PATH`. By default it is `DOCKER_HOST`, or Docker's usual one."""
    build_network: str | None = None
    """Images are built on this network of the engine's, such as "host", under no policy. By default they are built
    under the policy of set-up.
    """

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
