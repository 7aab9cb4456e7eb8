"""The nodes that sandboxes may go to. It has no Ray, sockets or clock inside."""

from collections.abc import Mapping
from dataclasses import dataclass

from rollout_farm.errors import ConfigError
from rollout_farm.farm.scheduler.nodes import Node
from rollout_farm.farm.scheduler.placement import Need, Placement

_FIRST_EXCLUSION = 15
_LONGEST_EXCLUSION = 900


@dataclass(slots=True)
class Exclusion:
    reason: str
    seconds: float
    until: float


class SandboxNodes:
    """It keeps `placement` told of their sizes."""

    def __init__(self, labels: Mapping[str, str], placement: Placement) -> None:
        self._labels, self._placement = labels, placement
        self._nodes: list[Node] = []
        self.addresses: frozenset[str] = frozenset()
        """Of every node ever seen, suitable or not."""
        self.exclusions: dict[str, Exclusion] = {}
        """The latest of each node, even if it is over."""
        self.unfit: set[str] = set()

    @property
    def suitable(self) -> list[str]:
        return [node.id for node in self._nodes if node.id]

    def see(self, nodes: list[Node], now: float) -> bool:
        """Says whether an exclusion has ended."""
        if new := {node.address for node in nodes if node.address} - self.addresses:
            self.addresses |= new
        readmitted = {node for node in self.unfit if self.exclusions[node].until <= now}
        self.unfit -= readmitted
        self._keep(nodes)
        return bool(readmitted)

    def exclude(self, node: str, reason: str, now: float) -> float:
        """For a time that doubles with each failure, which it gives."""
        last = self.exclusions.get(node)
        seconds = min(2 * last.seconds, _LONGEST_EXCLUSION) if last else _FIRST_EXCLUSION
        self.exclusions[node] = Exclusion(reason, seconds, now + seconds)
        self.unfit.add(node)
        self._keep(self._nodes)
        return seconds

    def refuse_impossible(self, needs: Mapping[Need, str]) -> None:
        """`needs` names a task for each size of sandbox."""
        labels = f" with the labels {self._labels}" if self._labels else ""
        for need, task in needs.items():
            if not any(need.within(size) for size in self._placement.node_sizes):
                if self.unfit:
                    raise ConfigError(f"no node{labels} can run {task}: {self.exclusions[min(self.unfit)].reason}")
                raise ConfigError(f"{task} needs {describe_size(need)}, and {lacks(self._labels)}")

    def _keep(self, nodes: list[Node]) -> None:
        self._nodes = [node for node in nodes if is_suitable(node, self._labels) and node.id not in self.unfit]
        self._placement.node_sizes = list({Need(node.cpus, node.memory_mb) for node in self._nodes})
        self._placement.gaps = [Need(node.free_cpus, node.free_memory_mb) for node in self._nodes if node.id]


def is_suitable(node: Node, labels: Mapping[str, str]) -> bool:
    return node.cpus >= 1 and node.has(labels)


def describe_size(need: Need) -> str:
    cpus = f"{need.cpus:g} CPUs" if need.cpus > 1 else "1 CPU"
    return cpus + (f" and {need.memory_mb:.0f} MB" if need.memory_mb else "")


def lacks(labels: Mapping[str, str]) -> str:
    return "the cluster neither has nor can add such a node" + (f" with the labels {labels}" if labels else "")
