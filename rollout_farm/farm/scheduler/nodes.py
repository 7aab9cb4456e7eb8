"""The nodes that a cluster has, and those that its autoscaler may add. It has no Ray inside."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_UNLIMITED = 1 << 30


@dataclass(frozen=True, slots=True)
class Node:
    cpus: float
    memory_mb: float
    gpus: float
    id: str | None = None
    """None for a kind of node, of which `count` more could be added."""
    address: str = ""
    labels: Mapping[str, str] | None = None
    """None if they are unknown."""
    count: int = 1
    free_cpus: float = 0
    free_memory_mb: float = 0

    def has(self, labels: Mapping[str, str]) -> bool:
        # Ray sets its own labels only when a node starts.
        known = {key: value for key, value in labels.items() if self.id or not key.startswith("ray.io/")}
        return self.labels is None or known.items() <= self.labels.items()


def size_of(resources: Mapping[str, float]) -> tuple[float, float, float]:
    return resources.get("CPU", 0), resources.get("memory", 0) / 2**20, resources.get("GPU", 0)


def addable(live: Sequence[Node]) -> list[Node]:
    """Ray has no call for this. `ray up` leaves its config on the head, and KubeRay tells only that it is there."""
    if "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ:
        return [Node(_UNLIMITED, _UNLIMITED, _UNLIMITED)]
    if not (file := Path.home() / "ray_bootstrap_config.yaml").exists():
        return []
    import yaml

    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError):
        return []
    return list(_kinds(config, list(live))) if isinstance(config, dict) else []


def _kinds(config: Mapping[str, Any], uncounted: list[Node]) -> Iterator[Node]:
    for name, kind in config.get("available_node_types", {}).items():
        cpus, memory_mb, gpus = size_of(kind.get("resources") or {})
        labels = kind.get("labels") or {}
        most = kind.get("max_workers", 0 if name == config.get("head_node_type") else config.get("max_workers", 0))
        there = [node for node in uncounted if (node.cpus, node.gpus) == (cpus, gpus) and node.has(labels)][:most]
        uncounted = [node for node in uncounted if node not in there]
        if most > len(there):
            memory_mb = memory_mb or min((node.memory_mb for node in there), default=_UNLIMITED)
            yield Node(cpus, memory_mb, gpus, labels=labels, count=most - len(there))
