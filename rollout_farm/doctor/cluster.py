"""Checks that the cluster can hold the run, and has each node check itself."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rollout_farm.config.config import Config
from rollout_farm.doctor.findings import Findings
from rollout_farm.doctor.node import Duties, NodeReport, examine_node, versions
from rollout_farm.errors import counted
from rollout_farm.farm.preflight import need_of
from rollout_farm.farm.ray import connect
from rollout_farm.farm.ray.connect import RayError, ray
from rollout_farm.farm.ray.replica_launcher import RayLauncher
from rollout_farm.farm.run_context import RunContext
from rollout_farm.farm.scheduler.nodes import Node
from rollout_farm.farm.scheduler.placement import Need
from rollout_farm.farm.scheduler.sandbox_nodes import is_suitable, lacks
from rollout_farm.runtimes.spec import SandboxSpec

_NODE_SECONDS = 1800
"""It may pull an image of many gigabytes."""
_SAME_IMAGE = "start every node from the same image or environment"


class Cluster:
    def __init__(
        self,
        config: Config,
        run_context: RunContext,
        sandboxes: Mapping[str, Sequence[SandboxSpec]],
        takes_weights: bool,
        has_storage: bool,
        findings: Findings,
    ) -> None:
        """`takes_weights` says that weights will come through a bucket."""
        self._config, self._run_context, self._findings = config, run_context, findings
        self._sandboxes, self._takes_weights, self._has_storage = sandboxes, takes_weights, has_storage
        self._gpus: dict[str, int] = {}
        """By model: those of one stage of a replica."""
        self._examined: set[str] = set()
        self.gpus_are_taken = self.cpus_are_taken = False
        """Whether other work on the cluster holds what a rehearsal would need."""

    async def check_size(self) -> None:
        config, findings, nodes = self._config, self._findings, await asyncio.to_thread(connect.nodes)
        free, taken = await asyncio.to_thread(_free_gpus), 0
        for role, model in config.engines.items():
            if not model.yields_tokens or model.base_url:
                continue
            launcher = RayLauncher(model, role, self._run_context, 0)
            self._gpus[role] = int(any(node.gpus for node in nodes))  # Its nodes are checked even if they are too few.
            with findings.trying("gpus", "add nodes, or change the model's replicas, tensor_parallel or labels"):
                wanted = launcher.reserve(nodes, taken)
                self._gpus[role] = each = wanted // model.replicas // model.pipeline_parallel
                places = [node for node in nodes if node.id and node.has(model.labels)]
                if each and any(free.get(node.id, 0) < node.gpus for node in places):
                    room = sum(free.get(node.id, 0) // each * each for node in places)
                    self.gpus_are_taken |= room - taken < wanted
                taken += wanted
                findings.ok("gpus", f"the replicas of {model.name} take {counted(wanted, 'GPU')}")

        hosts = [node for node in nodes if is_suitable(node, config.workers.labels)]
        needs = [need_of(specs[0], config.of(label)) for label, specs in self._sandboxes.items()] or [Need()]
        rooms = [Need(node.free_cpus, node.free_memory_mb) for node in hosts if node.free_cpus >= 1]
        self.cpus_are_taken = all(node.id for node in hosts) and not all(any(map(n.within, rooms)) for n in needs)
        if hosts:
            findings.ok("cluster", f"{counted(sum(bool(node.id) for node in nodes), 'node is', 'nodes are')} up")
        else:
            why = f"rollouts need a node with a CPU, and {lacks(config.workers.labels)}"
            findings.problem("cluster", why, "start such a node, or change workers.labels")

    async def check_nodes(self, is_live: bool = False) -> None:
        """Those that have joined since the last call. Beside a run that `is_live`, no image is pulled."""
        nodes = [node for node in await asyncio.to_thread(connect.nodes) if node.id and node.id not in self._examined]
        free = await asyncio.to_thread(_free_gpus)
        duties = [self._duties(node, free.get(node.id, 0), is_live) for node in nodes]
        await asyncio.gather(*map(self._examine, nodes, duties))

    async def note_absent(self) -> None:
        kinds = [node for node in await asyncio.to_thread(connect.nodes) if not node.id]
        if kinds:
            self._findings.skip("cluster", "nodes that the autoscaler has yet to add cannot be checked")

    def _duties(self, node: Node, free_gpus: float, is_live: bool) -> Duties:
        config = self._config
        roles = [
            role for role, each in self._gpus.items() if node.has(config.engine(role).labels) and node.gpus >= each
        ]
        hosts = not is_live and is_suitable(node, config.workers.labels)
        return Duties(
            roles,
            int(node.gpus) if any(map(self._gpus.get, roles)) else 0,
            free_gpus >= node.gpus and not is_live,
            self._takes_weights,
            {label: specs for label, specs in self._sandboxes.items() if hosts},
        )

    async def _examine(self, node: Node, duties: Duties) -> None:
        self._examined.add(node_id := str(node.id))
        call = ray.remote(examine_node).options(max_retries=0, **connect.on_node(node_id))
        own = Findings()
        try:
            reference = call.remote(self._run_context, duties, self._has_storage)
            report: NodeReport = await connect.result(reference, _NODE_SECONDS)
        except (RayError, TimeoutError) as error:
            own.problem("versions", f"the checks do not run there: {connect.brief(error)}", _SAME_IMAGE)
        else:
            own.all = report.findings
            if report.versions == (ours := versions()):
                own.ok("versions", ours)
            else:
                own.problem("versions", f"it has {report.versions}, but the driver has {ours}", _SAME_IMAGE)
        for finding in own.all:
            self._findings.add(replace(finding, nodes=() if connect.EMBEDDED else (f"{node.address} ({node_id[:8]})",)))


def _free_gpus() -> dict[str | None, float]:
    return {node: resources.get("GPU", 0) for node, resources in connect.free_resources().items()}
