"""Refuses the tasks that are too large for every node, so that they do not stop the others."""

from rollout_farm.config.config import Config
from rollout_farm.farm.preflight import Survey
from rollout_farm.farm.ray.session import with_ray
from rollout_farm.farm.scheduler.placement import Need
from rollout_farm.farm.scheduler.sandbox_nodes import describe_size, is_suitable, lacks
from rollout_farm.tasksets.source import none_usable
from rollout_farm.tasksets.task import Refused

_SMALLEST_NODE = Need(cpus=1)


def refuse_too_large(config: Config, found: Survey) -> None:
    """It asks the cluster in `RAY_ADDRESS`, or else measures this machine. Most runs need neither."""
    if not (large := [need for need in found.needs if not need.within(_SMALLEST_NODE)]):
        return
    from rollout_farm.farm.ray import connect as cluster

    if cluster.EMBEDDED:
        rooms = [Need(*cluster.size_here())]
        why = f"this machine has {describe_size(rooms[0])} to give; use a larger one, or a cluster"
    else:
        with with_ray():
            nodes, labels = cluster.nodes(), config.workers.labels
        rooms, why = [Need(node.cpus, node.memory_mb) for node in nodes if is_suitable(node, labels)], lacks(labels)
    for need in large:
        if not any(need.within(room) for room in rooms):
            for label, task_id in list(found.needs[need]):
                found.refuse(label, Refused(task_id, f"it needs {describe_size(need)}, and {why}"))
    for label, count in found.tasks.items():
        if count == 0 and found.refused[label]:
            raise none_usable(label, found.refused[label])
