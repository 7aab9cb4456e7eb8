"""Which nodes get the images of the coming groups. It has no Ray, sockets or clock inside.

One worker of a node is told of a group before it begins, and keeps the image there until the group has ended.
"""

import math
from collections import defaultdict
from contextlib import suppress
from itertools import islice

from rollout_farm.errors import ConfigError
from rollout_farm.farm.messages import Assignment, ComingGroup
from rollout_farm.farm.scheduler.dispatch import Dispatcher
from rollout_farm.farm.scheduler.placement import Actor
from rollout_farm.farm.scheduler.requirements import RequirementsFinder
from rollout_farm.farm.scheduler.scheduler import Schedule

_SECONDS = 0.5
_FEWEST_AHEAD, _MOST_AHEAD = 4, 128
_JOBS_SAMPLED = 512


class Prefetcher:
    def __init__(self, schedule: Schedule, dispatcher: Dispatcher, requirements: RequirementsFinder) -> None:
        self._schedule, self._dispatcher, self._requirements = schedule, dispatcher, requirements
        self._told: dict[str, list[Actor]] = {}
        """By group."""
        self._due = -math.inf

    def plan(self, now: float) -> dict[Actor, Assignment]:
        """It looks half as many groups ahead as are under way, so a pull has about half a rollout's time."""
        placement, open_groups = self._dispatcher.placement, self._schedule.open_groups.open
        if now < self._due or not placement.has_images:
            return {}
        self._due = now + _SECONDS
        self._schedule.look_ahead = min(max(len(open_groups) // 2, _FEWEST_AHEAD), _MOST_AHEAD)
        coming = {group.id: group for group in islice(self._schedule.upcoming, _MOST_AHEAD)}
        assignments: defaultdict[Actor, Assignment] = defaultdict(Assignment)
        for id in self._told.keys() - coming.keys() - open_groups.keys():
            for worker in self._told.pop(id):
                assignments[worker].images[id] = None
        copies, alive = self._nodes_per_group(), set(placement.workers)
        for group in islice(coming.values(), self._schedule.look_ahead):
            if group.id in self._told and alive.issuperset(self._told[group.id]):
                continue
            told = self._told[group.id] = [worker for worker in self._told.get(group.id, ()) if worker in alive]
            with suppress(ConfigError):  # It is raised again when the group begins, if it does.
                if not group.stored and (found := self._requirements.of_group(group)).image:
                    for worker in set(placement.expect(found.image, found.need, copies)).difference(told):
                        told.append(worker)
                        assignments[worker].images[group.id] = ComingGroup(
                            group.taskset, group.harness, found.task, group.revision
                        )
        return assignments

    def _nodes_per_group(self) -> int:
        """The most that any of the latest groups is on. In a full cluster, a rollout goes where another ended."""
        nodes: defaultdict[str, set[str | None]] = defaultdict(set)
        for active in islice(reversed(self._dispatcher.jobs.values()), _JOBS_SAMPLED):
            if active.requirements.image and active.stage != "queued":
                nodes[active.job.group.id].add(active.actors[0].node)
        return max(map(len, nodes.values()), default=1)
