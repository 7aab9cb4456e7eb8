"""The scheduler's real CPU time for each rollout, in simulated runs on 6 and on 512 nodes."""

from benchmarks.frame import Figure
from benchmarks.simulator import workload
from benchmarks.simulator.farm import HollowFarm, Setup


def driver_ms(nodes, quick):
    """CPU for each rollout, over the same stretch of a run. A small cluster is run more often, to finish enough."""
    seconds = finished = 0
    for seed in range(1 if quick else max(48 // nodes, 1)):
        farm = HollowFarm(Setup(nodes=nodes, seed=seed)).run(until=0 if quick else 650)
        seconds, finished = seconds - farm.driver_seconds, finished - farm.finished
        farm.run(until=300 if quick else 900)
        seconds, finished = seconds + farm.driver_seconds, finished + farm.finished
    return 1000 * seconds / finished


def figures(bench):
    small, large = (driver_ms(nodes, bench.quick) for nodes in (workload.NODES, 8 if bench.quick else 512))
    name = "Simulated: the scheduler's CPU for each rollout at 512 nodes"
    yield Figure(name, "ms", large, small, "6 nodes", within=True, reach=1.25)
